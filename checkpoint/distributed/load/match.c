#include "checkpoint/distributed/load/load.h"
#include "checkpoint/format/format.h"

#include <fnmatch.h>

static bool selected(tess_load *load, const char *name) {
    uint8_t *patterns = load->used + tess_reader_info(load->reader)->tensor_count;
    bool any = load->opts.only_count == 0;
    for (int64_t i = 0; i < load->opts.only_count; i++) {
        if (fnmatch(load->opts.only[i], name, 0) != 0) continue;
        patterns[i] = true;
        any = true;
    }
    return any;
}

static tess_status add_name(tess_load *load, tess_stored_names *names, const char *stored,
                            int64_t index, int64_t count) {
    const char *prefix = "";
    for (int64_t i = 0; i < load->opts.rename_count; i++) {
        const tess_rename *rename = &load->opts.renames[i];
        if (strncmp(stored, rename->from, strlen(rename->from)) != 0) continue;
        prefix = rename->to;
        stored += strlen(rename->from);
        break;
    }
    TESS_TRY(TESS_RESERVE(names->items, names->capacity, names->count + 1));
    char *name;
    TESS_TRY(tess_string_format(&name, "%s%s", prefix, stored));
    if (selected(load, name)) {
        names->items[names->count++] = (tess_stored_name){name, index, count};
    } else {
        free(name);
    }
    return TESS_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const tess_stored_name *)a)->name, ((const tess_stored_name *)b)->name);
}

static tess_status sort_names(tess_stored_names *names) {
    if (names->count == 0) return TESS_OK;
    qsort(names->items, (size_t)names->count, sizeof *names->items, compare_names);
    for (int64_t i = 1; i < names->count; i++) {
        const tess_stored_name *name = &names->items[i];
        if (name[-1].index != name->index && compare_names(name - 1, name) == 0) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "the renames give two entries the name '%s'",
                             name->name);
        }
    }
    return TESS_OK;
}

static const tess_stored_name *find_name(const tess_stored_names *names, const char *name) {
    const tess_stored_name key = {.name = (char *)name};
    if (names->count == 0) return NULL;
    return bsearch(&key, names->items, (size_t)names->count, sizeof key, compare_names);
}

static tess_status list_names(tess_load *load) {
    const tess_file_info *info = tess_reader_info(load->reader);
    for (int64_t t = 0; t < info->tensor_count; t++) {
        const tess_stored_tensor *tensor = tess_reader_tensor(load->reader, t);
        TESS_TRY(add_name(load, &load->tensors, tensor->name, t, 1));
        for (int32_t i = 0; i < tensor->alias_count; i++) {
            TESS_TRY(add_name(load, &load->tensors, tensor->aliases[i], t, 1));
        }
    }
    for (int64_t first = 0, end = 0; first < info->value_count; first = end) {
        const char *name = tess_reader_value(load->reader, first)->name;
        while (end < info->value_count &&
               !strcmp(tess_reader_value(load->reader, end)->name, name)) {
            end++;
        }
        TESS_TRY(add_name(load, &load->values, name, first, end - first));
    }
    TESS_TRY(sort_names(&load->tensors));
    return sort_names(&load->values);
}

static tess_status note_missing(tess_load *load, const char *name) {
    const tess_skipped_entry *skipped;
    for (int64_t i = 0; (skipped = tess_reader_skipped(load->reader, i)); i++) {
        if (strcmp(skipped->name, name) != 0) continue;
        return tess_load_note(load, TESS_KEY_MISSING, name, "unreadable: %s", skipped->reason);
    }
    return tess_load_note(load, TESS_KEY_MISSING, name, "not in the checkpoint");
}

/* PyTorch keeps step counts in floats, so scalars convert between any types. */
static bool fits(const tess_stored_tensor *stored, const tess_sharded_tensor *held) {
    return tess_shape_equal(&stored->shape, &held->shape) &&
           (stored->dtype == held->dtype || held->shape.ndim == 0 ||
            (tess_dtype_is_float(stored->dtype) && tess_dtype_is_float(held->dtype)));
}

/* Whether two stored tensors would give this rank's pieces the same bits. */
static tess_status compare_stored(tess_load *load, const tess_sharded_tensor *held, const char *a,
                                  const char *b, bool *equal) {
    const int64_t size = (int64_t)tess_dtype_bytes(held->dtype), step = TESS_SLAB_BYTES / size;
    *equal = true;
    for (int64_t i = 0; i < held->piece_count; i++) {
        const tess_box *box = &held->pieces[i].box;
        for (int64_t begin = 0; begin < tess_box_numel(box) && *equal; begin += step) {
            const int64_t end = tess_min(tess_box_numel(box), begin + step);
            char *first, *second;
            TESS_TRY(tess_load_slab(load, a, held->dtype, box, begin, end, &first));
            TESS_TRY(tess_load_slab(load, b, held->dtype, box, begin, end, &second));
            *equal = memcmp(first, second, (size_t)((end - begin) * size)) == 0;
        }
    }
    return TESS_OK;
}

/* Tries one of the names of the dict's tensor `t`. Sets *found if the checkpoint has it. */
static tess_status match_name(tess_load *load, size_t t, const char *name, bool *wanted,
                              bool *found) {
    const tess_state_tensor *entry = load->state->tensors[t];
    tess_sharded_tensor values = {.dtype = TESS_F32};
    if (load->from_values[t]) values.shape = tess_state_values_shape(entry);
    const tess_sharded_tensor *held = load->from_values[t] ? &values : &entry->tensor;
    *wanted |= selected(load, name);
    const tess_stored_name *match = find_name(&load->tensors, name);
    if (!match) return TESS_OK;
    *found = true;
    load->used[match->index] = true;
    const tess_stored_tensor *stored = tess_reader_tensor(load->reader, match->index);
    if (!fits(stored, held)) {
        return tess_load_note(load, TESS_KEY_MISMATCHED, entry->name,
                              "stored as %s %s, expected %s %s", tess_dtype_name(stored->dtype),
                              tess_shape_format(&stored->shape).text, tess_dtype_name(held->dtype),
                              tess_shape_format(&held->shape).text);
    }
    if (!load->sources[t]) load->sources[t] = stored;
    if (load->sources[t] == stored) return TESS_OK;
    /* PyTorch stores tied weights under each of their names. */
    bool equal;
    TESS_TRY(compare_stored(load, held, load->sources[t]->name, stored->name, &equal));
    if (equal) return TESS_OK;
    return tess_load_note(load, TESS_KEY_MISMATCHED, entry->name,
                          "tied to '%s', which has other values in the checkpoint", name);
}

/* With from_values, tries the name without its ".<wire name>". */
static tess_status match_stem(tess_load *load, size_t t, const char *name, bool *wanted,
                              bool *found) {
    if (!load->from_values[t]) return match_name(load, t, name, wanted, found);
    const char *suffix = load->state->tensors[t]->wire->name;
    const int length = (int)strlen(name) - (int)strlen(suffix) - 1;
    if (length < 1 || name[length] != '.' || strcmp(name + length + 1, suffix) != 0) return TESS_OK;
    char *stem;
    TESS_TRY(tess_string_format(&stem, "%.*s", length, name));
    const tess_status status = match_name(load, t, stem, wanted, found);
    free(stem);
    return status;
}

static tess_status match_names(tess_load *load, size_t t, bool *wanted, bool *found) {
    const tess_state_dict *state = load->state;
    TESS_TRY(match_stem(load, t, state->tensors[t]->name, wanted, found));
    for (size_t i = 0; i < state->alias_count; i++) {
        if (state->aliases[i]->target != state->tensors[t]) continue;
        TESS_TRY(match_stem(load, t, state->aliases[i]->name, wanted, found));
    }
    return TESS_OK;
}

static tess_status match_tensor(tess_load *load, size_t t) {
    const tess_state_tensor *entry = load->state->tensors[t];
    bool wanted = false, found = false;
    TESS_TRY(match_names(load, t, &wanted, &found));
    load->from_values[t] = entry->wire && !found;
    if (load->from_values[t]) TESS_TRY(match_names(load, t, &wanted, &found));
    return wanted && !found ? note_missing(load, entry->name) : TESS_OK;
}

static int64_t saving_ranks(const tess_load *load, const tess_stored_name *name) {
    const tess_stored_value *last = tess_reader_value(load->reader, name->index + name->count - 1);
    if (last->rank == TESS_EVERY_RANK) return load->rank_count;
    return tess_max(tess_reader_info(load->reader)->rank_count, last->rank + 1);
}

const tess_stored_value *tess_load_value(const tess_load *load, const tess_stored_name *name) {
    if (saving_ranks(load, name) != load->rank_count) return NULL;
    const char *stored = tess_reader_value(load->reader, name->index)->name;
    return tess_reader_find_value(load->reader, stored, load->rank);
}

static tess_status match_value(tess_load *load, const tess_state_value *held) {
    static const char *const kinds[] = {"", "an integer", "a float", "a string", "bytes"};
    if (!selected(load, held->name)) return TESS_OK;
    const tess_stored_name *match = find_name(&load->values, held->name);
    if (match && saving_ranks(load, match) != load->rank_count) {
        return tess_load_note(load, TESS_KEY_MISMATCHED, held->name,
                              "stored for each of %" PRId64 " ranks, expected %d",
                              saving_ranks(load, match), load->rank_count);
    }
    const tess_stored_value *stored = match ? tess_load_value(load, match) : NULL;
    if (!stored) return note_missing(load, held->name);
    if (stored->value.kind == held->value.kind) return TESS_OK;
    return tess_load_note(load, TESS_KEY_MISMATCHED, held->name, "stored as %s, expected %s",
                          kinds[stored->value.kind], kinds[held->value.kind]);
}

tess_status tess_load_match(tess_load *load) {
    const tess_state_dict *state = load->state;
    TESS_TRY(tess_reader_create(load->path, NULL, &load->reader));
    load->used_count = tess_reader_info(load->reader)->tensor_count + load->opts.only_count + 1;
    TESS_TRY(TESS_NEW(load->used, load->used_count));
    TESS_TRY(TESS_NEW(load->sources, state->tensor_count));
    TESS_TRY(TESS_NEW(load->from_values, state->tensor_count));
    TESS_TRY(list_names(load));
    for (size_t t = 0; t < state->tensor_count; t++) TESS_TRY(match_tensor(load, t));
    for (size_t i = 0; i < state->value_count; i++) TESS_TRY(match_value(load, state->values[i]));
    return TESS_OK;
}

tess_status tess_load_check_files(tess_load *load) {
    for (size_t t = 0; t < load->state->tensor_count; t++) {
        const tess_sharded_tensor *held = &load->state->tensors[t]->tensor;
        if (!load->sources[t]) continue;
        const tess_piece whole = {.box = tess_box_whole(&load->sources[t]->shape)};
        const bool all = load->from_values[t];
        TESS_TRY(tess_reader_check(load->reader, load->sources[t]->name,
                                   all ? &whole : held->pieces, all ? 1 : held->piece_count));
    }
    return TESS_OK;
}

static void free_names(tess_stored_names *names) {
    for (int64_t i = 0; i < names->count; i++) free(names->items[i].name);
    free(names->items);
}

void tess_load_close(tess_load *load) {
    tess_transfer_close(&load->transfer);
    tess_reader_release(&load->reader);
    free_names(&load->tensors);
    free_names(&load->values);
    free((void *)load->sources);
    free(load->from_values);
    free(load->used);
    tess_bytes_free(&load->problems);
}
