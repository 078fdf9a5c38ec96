/* What a run is trained with: compared among the ranks, stored in checkpoints, and compared with
 * those on resume. A set of settings is a JSON object from their names to their values as text. */
#include "report.h"
#include "trainer.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/state_dict.h>

#define NO_MEMORY FAIL(TESS_ERR_MEMORY, "no memory for the settings")
#define LIST_BYTES 1600

static const char *text_in(const json_t *settings, const char *name) {
    const char *text = json_string_value(json_object_get(settings, name));
    return text ? text : "none";
}

/* Appends "name: value here, value there" for each name whose values differ. */
static void list_differences(char *list, json_t *ours, const char *here, json_t *theirs,
                             const char *there) {
    json_t *const sides[] = {ours, theirs};
    for (int side = 0; side < 2; side++) {
        for (void *at = json_object_iter(sides[side]); at;
             at = json_object_iter_next(sides[side], at)) {
            const char *name = json_object_iter_key(at);
            const char *a = text_in(ours, name), *b = text_in(theirs, name);
            if (strcmp(a, b) == 0 || (side == 1 && json_object_get(ours, name))) continue;
            const size_t used = strlen(list);
            snprintf(list + used, LIST_BYTES - used, "%s%s is %.200s %s and %.200s %s",
                     used ? "; " : "", name, a, here, b, there);
        }
    }
}

/* Fails on all ranks, naming the differences, unless all have rank 0's `own`, which it frees. */
static tess_status agree_on(tess_group *everyone, tess_status status, json_t *own) {
    char *text = own ? json_dumps(own, 0) : NULL;
    size_t bytes = text ? strlen(text) + 1 : 0;
    status = tess_group_agree(everyone, status != TESS_OK || text ? status : NO_MEMORY);
    if (status == TESS_OK) status = tess_group_host_broadcast(everyone, &bytes, sizeof bytes, 0);
    if (status == TESS_OK && tess_group_rank(everyone) > 0) {
        free(text);
        text = malloc(bytes + 1);
    }
    if (status == TESS_OK) status = tess_group_agree(everyone, text ? TESS_OK : NO_MEMORY);
    if (status == TESS_OK) status = tess_group_host_broadcast(everyone, text, bytes, 0);
    if (status == TESS_OK) {
        json_t *first = json_loads(text, 0, NULL);
        char list[LIST_BYTES] = "";
        list_differences(list, own, "here", first, "on rank 0");
        json_decref(first);
        if (*list) status = FAIL(TESS_ERR_MISMATCH, "the ranks disagree: %s", list);
        status = tess_group_agree(everyone, status);
    }
    free(text);
    json_decref(own);
    return status;
}

tess_status llama_settings_agree_on_flags(tess_group *everyone, const llama_options *options,
                                          tess_status parsed) {
    return agree_on(everyone, parsed, llama_options_describe(options, false));
}

/* Hashes all of up to 2^22 entries, and of more that many, evenly spread. */
static tess_status hash_array(const llama_data *data, llama_array array, uint64_t *hash) {
    enum { WINDOW = 1 << 14, MAX_WINDOWS = 256 };
    const int64_t count = array == LLAMA_TOKENS ? data->tokens : data->set.numel[array];
    const int64_t size = min64(WINDOW, count),
                  windows = min64(MAX_WINDOWS, ceil_div(count, WINDOW));
    llama_data unchecked = *data;
    unchecked.vocab = INT64_MAX;
    for (int64_t w = 0; w < windows; w++) {
        int32_t tokens[WINDOW];
        int64_t others[WINDOW];
        const int64_t first = w * (count - size) / max64(1, windows - 1);
        TRY(array == LLAMA_TOKENS ? llama_data_tokens(&unchecked, first, size, tokens)
                                  : llama_dataset_read(&data->set, array, first, size, others));
        for (int64_t i = 0; i < size; i++) {
            const int64_t entry = array == LLAMA_TOKENS ? tokens[i] : others[i];
            *hash += (array == LLAMA_MASK ? entry != 0 : (uint64_t)entry) + 1;
            *hash *= 0x9e3779b97f4a7c15;
            *hash ^= *hash >> 32;
        }
    }
    return TESS_OK;
}

/* The same tokens have the same fingerprint under any name and in any format. */
static tess_status add_fingerprint(json_t *settings, const char *name, const llama_data *data) {
    if (!data->path) return TESS_OK;
    uint64_t hash = 0;
    for (llama_array array = 0; array < LLAMA_ARRAYS; array++) TRY(hash_array(data, array, &hash));
    json_t *text = json_sprintf("%lld tokens with the hash %016llx", (long long)data->tokens,
                                (unsigned long long)hash);
    return json_object_set_new(settings, name, text) == 0 ? TESS_OK : NO_MEMORY;
}

static tess_status add_config(json_t *settings, const char *text) {
    json_t *config = json_loads(text, 0, NULL);
    int failed = config ? 0 : json_object_set_new(settings, "the config", json_string(text));
    for (void *at = json_object_iter(config); at; at = json_object_iter_next(config, at)) {
        char name[256];
        snprintf(name, sizeof name, "the config's \"%s\"", json_object_iter_key(at));
        char *value = json_dumps(json_object_iter_value(at), JSON_ENCODE_ANY | JSON_SORT_KEYS);
        failed |= json_object_set_new(settings, name, json_string(value));
        free(value);
    }
    json_decref(config);
    return failed ? NO_MEMORY : TESS_OK;
}

tess_status llama_settings_agree_on_config(const llama_trainer *t) {
    json_t *config = json_object();
    return agree_on(t->everyone, add_config(config, t->config.text), config);
}

/* What the bits of an exact run depend on beside its flags and config. */
static json_t *describe_arithmetic(const llama_trainer *t) {
    static const char *const isas[] = {"baseline", "AVX2", "AVX-512"};
    const char *isa = isas[tess_cpu_best_isa()];
    if (t->options->device == LLAMA_CPU)
        return json_sprintf("Tessera %s on %s", tess_version(), isa);
    const char *gpu = strstr(tess_context_describe(t->context), ", ") + 2; /* after its number */
    const char *end = strstr(gpu, "cuBLAS");
    return json_sprintf("Tessera %s on %.*sAdamW on %s", tess_version(), end ? (int)(end - gpu) : 0,
                        gpu, t->options->offload ? isa : "the GPU");
}

static tess_status describe_training(llama_trainer *t) {
    t->settings = llama_options_describe(t->options, true);
    if (!t->settings) return NO_MEMORY;
    if (t->options->exact &&
        json_object_set_new(t->settings, "the arithmetic", describe_arithmetic(t)) != 0) {
        return NO_MEMORY;
    }
    if (!t->options->shuffle) json_object_del(t->settings, "--seed"); /* it has done its part */
    if (t->options->balance < 0) json_object_del(t->settings, "--balance"); /* the config has it */
    return add_fingerprint(t->settings, "--data", &t->data);
}

tess_status llama_settings_agree_on_data(llama_trainer *t) {
    TRY(tess_group_agree(t->everyone, describe_training(t)));
    json_t *all = json_copy(t->settings);
    return agree_on(t->everyone, add_fingerprint(all, "--val-data", &t->val_data), all);
}

static tess_status read_stored(llama_trainer *t) {
    tess_reader *reader = NULL;
    TRY(tess_reader_create(t->resumed->path, NULL, &reader));
    const tess_stored_value *stored = tess_reader_find_value(reader, "settings", 0);
    if (stored && stored->value.kind == TESS_VALUE_STRING) {
        t->stored_settings = json_loads(stored->value.data, 0, NULL);
    }
    tess_reader_release(&reader);
    return TESS_OK;
}

/* Another optimizer has other states, so there is nothing to continue. */
static tess_status check_optimizer(const llama_trainer *t) {
    if (!t->resumed || !t->stored_settings) return TESS_OK;
    const char *stored = json_string_value(json_object_get(t->stored_settings, "--optimizer"));
    const bool muon = stored && strcmp(stored, "muon") == 0;
    if (muon == (t->options->optimizer == LLAMA_MUON)) return TESS_OK;
    return FAIL(TESS_ERR_MISMATCH,
                "%s was trained with --optimizer %s; resume with that, or start from its weights "
                "alone with --model",
                t->resumed->path, muon ? "muon" : "adamw");
}

tess_status llama_settings_restore(llama_trainer *t, llama_options *options) {
    if (t->resumed) TRY(tess_group_agree(t->everyone, read_stored(t)));
    if (!options->stored_settings) return check_optimizer(t);
    if (t->resumed && !t->stored_settings) {
        llama_warn(t, "%s has no stored settings: flags that are not given have their defaults",
                   t->resumed->path);
    }
    TRY(tess_group_agree(t->everyone,
                         tess_error_wrap(llama_options_restore(options, t->stored_settings),
                                         "with --stored-settings")));
    return check_optimizer(t);
}

tess_status llama_settings_store(const llama_trainer *t) {
    if (t->step >= llama_last_step(t)) return TESS_OK;
    char list[LIST_BYTES] = "";
    if (t->stored_settings) list_differences(list, t->settings, "now", t->stored_settings, "there");
    if (*list) {
        llama_warn(t, "%s was trained with other settings: %s%s", t->resumed->path, list,
                   t->options->stored_settings
                       ? ""
                       : " (--stored-settings takes the flags that are not given from there)");
    }
    const bool was_exact = strcmp(text_in(t->stored_settings, "--exact"), "on") == 0;
    if (t->resumed && (t->options->exact || was_exact) && (*list || !was_exact)) {
        llama_warn(t, "this run will not have the bits of an unbroken --exact one");
    }
    char *text = json_dumps(t->settings, JSON_SORT_KEYS);
    const tess_status status =
        text ? tess_state_dict_set_string(t->state, "settings", text, TESS_SCOPE_REPLICATED)
             : NO_MEMORY;
    free(text);
    return tess_group_agree(t->everyone, status);
}
