/* The container: its settings, its names, and the life of its entries. */
#include "dtensor/core/util.h"
#include "shard/state/entries.h"

#include <stdlib.h>
#include <string.h>

static tess_status check_settings(const tess_state_dict_opts *opts) {
    if ((unsigned)opts->kind > TESS_STATE_FULL) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is not a kind of state dict", (int)opts->kind);
    }
    if ((unsigned)opts->optim_keys > TESS_KEYS_BY_INDEX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "optim_keys is %d", (int)opts->optim_keys);
    }
    if (opts->offload_to_cpu && opts->kind != TESS_STATE_FULL &&
        opts->kind != TESS_STATE_SHARD_LIST) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "offload_to_cpu needs a FULL or SHARD_LIST state dict");
    }
    if (opts->rank0_only && opts->kind != TESS_STATE_FULL) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "rank0_only needs a FULL state dict");
    }
    return TESS_OK;
}

tess_status tess_state_dict_create(tess_context *context, const tess_state_dict_opts *opts,
                                   tess_state_dict **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(context);
    tess_state_dict_opts ours;
    TESS_TRY(TESS_IMPORT(tess_state_dict_opts, &ours, opts));
    TESS_TRY(check_settings(&ours));

    tess_state_dict *dict = NULL;
    char *model_prefix = NULL;
    char *optim_prefix = NULL;
    TESS_TRY(TESS_NEW(dict, 1));
    tess_status status =
        tess_string_copy(ours.model_prefix ? ours.model_prefix : "model/", &model_prefix);
    if (status == TESS_OK) {
        status = tess_string_copy(ours.optim_prefix ? ours.optim_prefix : "optim/", &optim_prefix);
    }
    dict->context = context;
    dict->opts = ours;
    dict->opts.model_prefix = model_prefix;
    dict->opts.optim_prefix = optim_prefix;
    if (status != TESS_OK) tess_state_dict_release(&dict);
    *out = dict;
    return status;
}

void tess_state_dict_settings(const tess_state_dict *dict, tess_state_dict_opts *opts) {
    if (dict && opts) tess_opts_export(opts, &dict->opts, sizeof dict->opts);
}

const tess_sharded_tensor *tess_state_owner_tensor(const tess_state_owner *owner) {
    return owner->dtensor ? tess_dtensor_sharded(owner->dtensor) : &owner->shards.tensor;
}

void tess_state_owner_release(tess_context *context, tess_state_owner **owner) {
    tess_state_owner *last = *owner;
    *owner = NULL;
    if (!last || --last->references > 0) return;
    tess_shard_list_clear(context, &last->shards);
    tess_dtensor_release(&last->dtensor);
    free(last);
}

static void free_entry(tess_state_dict *dict, tess_state_key key) {
    if (key.kind == TESS_STATE_KEY_TENSOR) {
        tess_state_tensor *entry = (tess_state_tensor *)key.name;
        tess_state_owner_release(dict->context, &entry->owner);
        free((void *)entry->tensor.pieces);
    } else if (key.kind == TESS_STATE_KEY_VALUE) {
        free((void *)((tess_state_value *)key.name)->value.data);
    }
    free(*key.name);
    free((void *)key.name);
}

void tess_state_dict_release(tess_state_dict **dict) {
    if (!dict || !*dict) return;
    tess_state_dict *last = *dict;
    *dict = NULL;
    for (size_t i = 0; i < last->key_count; i++) free_entry(last, last->keys[i]);
    free(last->keys);
    free((void *)last->tensors);
    free((void *)last->aliases);
    free((void *)last->values);
    free((void *)last->opts.model_prefix);
    free((void *)last->opts.optim_prefix);
    free(last);
}

/* The position of the first key that is not before `name`. */
static size_t lower_bound(const tess_state_dict *dict, const char *name) {
    size_t low = 0;
    size_t high = dict->key_count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (strcmp(*dict->keys[middle].name, name) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

const tess_state_key *tess_state_find_key(const tess_state_dict *dict, const char *name) {
    const size_t at = lower_bound(dict, name);
    return at < dict->key_count && strcmp(*dict->keys[at].name, name) == 0 ? &dict->keys[at] : NULL;
}

static void insert_key(tess_state_dict *dict, tess_state_key key) {
    const size_t at = lower_bound(dict, *key.name);
    memmove(dict->keys + at + 1, dict->keys + at, (dict->key_count++ - at) * sizeof key);
    dict->keys[at] = key;
}

static tess_state_key take_key(tess_state_dict *dict, const char *name) {
    const size_t at = lower_bound(dict, name);
    const tess_state_key key = dict->keys[at];
    memmove(dict->keys + at, dict->keys + at + 1, (--dict->key_count - at) * sizeof key);
    return key;
}

static tess_status taken(const char *name) {
    return TESS_FAIL(TESS_ERR_EXISTS, "the state dict already has \"%s\"", name);
}

static tess_status check_new_name(const tess_state_dict *dict, const char *name) {
    if (!*name) return TESS_FAIL(TESS_ERR_ARGUMENT, "a name in a state dict is empty");
    return tess_state_find_key(dict, name) ? taken(name) : TESS_OK;
}

static tess_status check_known_name(const tess_state_dict *dict, const char *name) {
    if (tess_state_find_key(dict, name)) return TESS_OK;
    return TESS_FAIL(TESS_ERR_NOT_FOUND, "the state dict has no \"%s\"", name);
}

tess_status tess_state_add_key(tess_state_dict *dict, tess_state_key_kind kind, char **name,
                               const char *text) {
    TESS_TRY(check_new_name(dict, text));
    TESS_TRY(TESS_RESERVE(dict->keys, dict->key_capacity, dict->key_count + 1));
    TESS_TRY(tess_string_copy(text, name));
    insert_key(dict, (tess_state_key){name, kind});
    return TESS_OK;
}

/* Takes `entry` out of a list of pointers, searching from the end. */
#define UNLIST(list, count, entry)                                                                 \
    do {                                                                                           \
        size_t at = --(count);                                                                     \
        while ((void *)(list)[at] != (void *)(entry)) at--;                                        \
        memmove((void *)((list) + at), (void *)((list) + at + 1), ((count)-at) * sizeof *(list));  \
    } while (0)

static void remove_entry(tess_state_dict *dict, const char *name) {
    const tess_state_key key = take_key(dict, name);
    switch (key.kind) {
    case TESS_STATE_KEY_ALIAS: UNLIST(dict->aliases, dict->alias_count, key.name); break;
    case TESS_STATE_KEY_VALUE: UNLIST(dict->values, dict->value_count, key.name); break;
    case TESS_STATE_KEY_TENSOR:
        UNLIST(dict->tensors, dict->tensor_count, key.name);
        for (size_t i = dict->alias_count; i-- > 0;) {
            const tess_state_alias *alias = dict->aliases[i];
            if (&alias->target->name == key.name) remove_entry(dict, alias->name);
        }
        break;
    }
    free_entry(dict, key);
}

tess_status tess_state_dict_remove(tess_state_dict *dict, const char *name) {
    TESS_REQUIRE(dict);
    TESS_REQUIRE(name);
    TESS_TRY(check_known_name(dict, name));
    remove_entry(dict, name);
    return TESS_OK;
}

void tess_state_truncate(tess_state_dict *dict, size_t count) {
    while (dict->tensor_count > count) {
        remove_entry(dict, dict->tensors[dict->tensor_count - 1]->name);
    }
}

tess_status tess_state_dict_rename(tess_state_dict *dict, const char *name, const char *new_name) {
    TESS_REQUIRE(dict);
    TESS_REQUIRE(name);
    TESS_REQUIRE(new_name);
    TESS_TRY(check_known_name(dict, name));
    if (strcmp(name, new_name) == 0) return TESS_OK;
    char *copy = NULL;
    TESS_TRY(check_new_name(dict, new_name));
    TESS_TRY(tess_string_copy(new_name, &copy));
    const tess_state_key key = take_key(dict, name);
    free(*key.name);
    *key.name = copy;
    insert_key(dict, key);
    return TESS_OK;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(*((const tess_state_key *)a)->name, *((const tess_state_key *)b)->name);
}

static void swap_and_sort(tess_state_dict *dict, tess_state_tensor *const *tensors, char **names,
                          size_t count) {
    for (size_t i = 0; i < count; i++) {
        char *former = tensors[i]->name;
        tensors[i]->name = names[i];
        names[i] = former;
    }
    qsort(dict->keys, dict->key_count, sizeof *dict->keys, compare_keys);
}

tess_status tess_state_swap_names(tess_state_dict *dict, tess_state_tensor *const *tensors,
                                  char **names, size_t count) {
    if (count == 0) return TESS_OK;
    swap_and_sort(dict, tensors, names, count);
    for (size_t i = 1; i < dict->key_count; i++) {
        if (compare_keys(&dict->keys[i - 1], &dict->keys[i]) != 0) continue;
        const tess_status status = taken(*dict->keys[i].name);
        swap_and_sort(dict, tensors, names, count);
        return status;
    }
    return TESS_OK;
}
