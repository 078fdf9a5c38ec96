/* Writes one safetensors file, or a folder that transformers loads. */
#include "checkpoint/foreign/safetensors/hf_config.h"
#include "checkpoint/foreign/safetensors/safetensors.h"
#include "checkpoint/format/format.h"
#include "checkpoint/io/draft.h"
#include "checkpoint/io/spool.h"

#include <stdio.h>
#include <stdlib.h>

#define COPY_BYTES (1 << 20)

typedef struct output_file {
    char name[64];
    int64_t first, end; /* its entries */
    int64_t payload_position;
} output_file;

/* A tensor has one entry, or one for each of its names if ties are written as copies. */
typedef struct placed_tensor {
    int64_t file, first, end;
} placed_tensor;

typedef struct writer {
    const tess_write_plan *plan;
    tess_draft draft;
    const char *config; /* goes to config.json; NULL without one, and in a single file */
    bool untied;
    tess_safetensors_entry *entries;
    placed_tensor *tensors;
    output_file *files;
    int64_t entry_count, file_count, total_bytes;
    json_t *weight_map, *aliases, *verbatim;
    tess_spool *spool;
    tess_io_file current;
    int64_t current_index;
} writer;

static tess_status check_name(const char *name) {
    if (tess_text_is_utf8(name, strlen(name))) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "safetensors needs UTF-8 names, which '%s' is not", name);
}

static tess_status add_entry(writer *w, const tess_stored_tensor *tensor, const char *name) {
    const bool in_model = tess_starts_with(name, TESS_MODEL_PREFIX);
    const char *key = in_model ? name + strlen(TESS_MODEL_PREFIX) : name;
    if (tensor->opaque_type && strstr(tensor->opaque_type, "_x2") && !tensor->shape.ndim) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "safetensors cannot hold '%s', a packed scalar",
                         name);
    }
    if (strcmp(key, "__metadata__") == 0 || json_object_get(w->weight_map, key)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "tensor '%s' would be stored as '%s', which is taken",
                         name, key);
    }
    TESS_TRY(tess_json_put(w->weight_map, key, json_null()));
    if (!in_model) TESS_TRY(tess_json_put(w->verbatim, key, json_true()));
    w->entries[w->entry_count++] = (tess_safetensors_entry){
        .name = key, .type = {tensor->dtype, tensor->opaque_type}, .shape = tensor->shape};
    return TESS_OK;
}

/* transformers wants a tied tensor once, under the embedding's name rather than the head's, unless
 * the config denies the tie. */
static tess_status add_entries(writer *w, const tess_stored_tensor *tensor) {
    const char *kept = tensor->name;
    for (int32_t i = 0; i < tensor->alias_count && strstr(kept, "lm_head"); i++) {
        if (!strstr(tensor->aliases[i], "lm_head")) kept = tensor->aliases[i];
    }
    for (int32_t i = -1; i < tensor->alias_count; i++) {
        const char *name = i < 0 ? tensor->name : tensor->aliases[i];
        TESS_TRY(check_name(name));
        if (name == kept || w->untied) {
            TESS_TRY(add_entry(w, tensor, name));
        } else {
            TESS_TRY(check_name(kept));
            TESS_TRY(tess_json_put(w->aliases, name, json_string(kept)));
        }
    }
    return TESS_OK;
}

static tess_status assign_files(writer *w) {
    const tess_catalog *catalog = &w->plan->catalog;
    const int64_t count = catalog->info.tensor_count;
    TESS_TRY(TESS_NEW(w->entries, count + catalog->alias_count + 1));
    TESS_TRY(TESS_NEW(w->tensors, count + 1));
    TESS_TRY(TESS_NEW(w->files, count + 1));
    w->file_count = 1;
    for (int64_t i = 0, used = 0; i < count; i++) {
        const tess_stored_tensor *tensor = &catalog->tensors[i].stored;
        const int64_t first = w->entry_count;
        TESS_TRY(add_entries(w, tensor));
        int64_t bytes = tess_shape_numel(&tensor->shape) * (int64_t)tess_dtype_bytes(tensor->dtype);
        if (__builtin_mul_overflow(bytes, w->entry_count - first, &bytes) ||
            bytes > INT64_MAX / 2 - w->total_bytes) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "the tensors are too large for any file");
        }
        if (w->draft.is_folder && !w->plan->adapter && used > 0 &&
            bytes > w->plan->max_file_bytes - used) {
            w->files[w->file_count++].first = first;
            used = 0;
        }
        used += bytes;
        w->total_bytes += bytes;
        w->files[w->file_count - 1].end = w->entry_count;
        w->tensors[i] = (placed_tensor){w->file_count - 1, first, w->entry_count};
    }
    for (int64_t i = 0; i < w->file_count; i++) {
        snprintf(w->files[i].name, sizeof w->files[i].name,
                 w->file_count > 1  ? "model-%05" PRId64 "-of-%05" PRId64 ".safetensors"
                 : w->plan->adapter ? "adapter_model.safetensors"
                                    : TESS_SAFETENSORS_SINGLE,
                 i + 1, w->file_count);
    }
    return TESS_OK;
}

static tess_status note_side_files(const tess_write_plan *plan, json_t *notes) {
    for (int64_t i = 0; i < plan->file_count; i++) {
        const tess_side_file *file = &plan->files[i];
        if (file->is_usual || !tess_text_is_utf8(file->name, strlen(file->name))) continue;
        if (!json_object_get(notes, "files"))
            TESS_TRY(tess_json_put(notes, "files", json_object()));
        TESS_TRY(tess_json_put(json_object_get(notes, "files"), file->name, json_true()));
    }
    return TESS_OK;
}

/* Fills a file's metadata and notes. The first file has the values, aliases and side files. */
static tess_status describe(const writer *w, int64_t index, json_t *metadata, json_t *notes) {
    const tess_catalog *catalog = &w->plan->catalog;
    json_t *verbatim = json_object_get(notes, "verbatim"),
           *values = json_object_get(notes, "values");
    for (int64_t i = w->files[index].first; i < w->files[index].end; i++) {
        const char *name = w->entries[i].name;
        if (json_object_get(w->verbatim, name))
            TESS_TRY(tess_json_put(verbatim, name, json_true()));
    }
    for (int64_t i = 0; index == 0 && i < catalog->info.value_count; i++) {
        const tess_stored_value *value = &catalog->values[i];
        if (w->config && value->value.data == w->config) continue;
        TESS_TRY(check_name(value->name));
        TESS_TRY(tess_safetensors_notes_put(value, metadata, values));
    }
    const bool has_aliases = index == 0 && json_object_size(w->aliases) > 0;
    if (has_aliases) TESS_TRY(tess_json_put(notes, "aliases", json_incref(w->aliases)));
    if (index == 0) TESS_TRY(note_side_files(w->plan, notes));
    if (json_object_size(notes) == 2 && !json_object_size(verbatim) && !json_array_size(values))
        return TESS_OK;
    char *text = NULL;
    TESS_TRY(tess_json_format(notes, 0, &text));
    const tess_status status = tess_json_put(metadata, TESS_SAFETENSORS_NOTES, json_string(text));
    free(text);
    return status;
}

static tess_status open_output(const writer *w, const char *name, bool create, tess_io_file *file) {
    TESS_TRY(w->draft.is_folder ? tess_io_open_output(w->draft.temporary, name, create, file)
                                : tess_io_open_output(NULL, w->draft.temporary, false, file));
    if (w->plan->skip_sync) tess_io_skip_sync(file);
    return TESS_OK;
}

/* Creates a file of `file_bytes` that starts with `data`. */
static tess_status create_file(const writer *w, const char *name, const void *data, int64_t bytes,
                               int64_t file_bytes) {
    tess_io_file file = {0};
    tess_status status;
    TESS_TRY_GOTO(open_output(w, name, true, &file));
    if (file_bytes > bytes) TESS_TRY_GOTO(tess_io_reserve(&file, file_bytes));
    TESS_TRY_GOTO(tess_io_write(&file, data, bytes, 0));
    status = tess_io_finish(&file);
cleanup:
    tess_io_close(&file);
    return status;
}

static tess_status lay_out_file(writer *w, int64_t index) {
    output_file *file = &w->files[index];
    const int64_t count = file->end - file->first;
    json_t *metadata = json_pack("{s:s}", "format", "pt");
    json_t *notes = json_pack("{s:{}, s:[]}", "verbatim", "values");
    tess_safetensors_entry **order = NULL;
    char *header = NULL;
    tess_status status;
    TESS_TRY_GOTO(describe(w, index, metadata, notes));
    TESS_TRY_GOTO(TESS_NEW(order, count + 1));
    for (int64_t i = 0; i < count; i++) {
        order[i] = &w->entries[file->first + i];
        TESS_TRY_GOTO(tess_json_put(w->weight_map, order[i]->name, json_string(file->name)));
    }
    TESS_TRY_GOTO(
        tess_safetensors_header_write(order, count, metadata, &header, &file->payload_position));
    status = create_file(w, file->name, header, file->payload_position,
                         file->payload_position + (count ? order[count - 1]->end : 0));
cleanup:
    free(header);
    free((void *)order);
    json_decref(notes);
    json_decref(metadata);
    return status;
}

/* Creates a text file, and frees the text. */
static tess_status create_text(const writer *w, const char *name, char *text) {
    const tess_status status = create_file(w, name, text, (int64_t)strlen(text), 0);
    free(text);
    return status;
}

static tess_status write_index(const writer *w) {
    json_t *index = json_pack("{s:{s:I}, s:O}", "metadata", "total_size",
                              (json_int_t)w->total_bytes, "weight_map", w->weight_map);
    char *text = NULL;
    const tess_status status = tess_json_format(index, 2, &text);
    json_decref(index);
    return status == TESS_OK ? create_text(w, TESS_SAFETENSORS_INDEX, text) : status;
}

/* The type of the model's floating-point tensors; DEFAULT if they have several. */
static tess_dtype model_dtype(const tess_catalog *catalog) {
    tess_dtype dtype = TESS_DTYPE_DEFAULT;
    for (int64_t i = 0; i < catalog->info.tensor_count; i++) {
        const tess_stored_tensor *tensor = &catalog->tensors[i].stored;
        if (!tess_starts_with(tensor->name, TESS_MODEL_PREFIX)) continue;
        if (!tess_dtype_is_float(tensor->dtype)) continue;
        if (dtype && dtype != tensor->dtype) return TESS_DTYPE_DEFAULT;
        dtype = tensor->dtype;
    }
    return dtype;
}

static tess_status copy_file(const writer *w, const tess_side_file *file) {
    tess_io_file from = {0}, to = {0};
    char *path = NULL, *folder = NULL, *name = NULL, *buffer = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_io_join(w->draft.temporary, file->name, &path));
    TESS_TRY_GOTO(tess_io_split(path, &folder, &name));
    TESS_TRY_GOTO(tess_io_make_folders(folder, NULL));
    TESS_TRY_GOTO(TESS_NEW(buffer, COPY_BYTES));
    TESS_TRY_GOTO(tess_io_open(NULL, file->path, &from));
    TESS_TRY_GOTO(open_output(w, file->name, true, &to));
    for (int64_t at = 0; at < from.bytes; at += COPY_BYTES) {
        const int64_t bytes = tess_min(COPY_BYTES, from.bytes - at);
        TESS_TRY_GOTO(tess_io_read(&from, buffer, bytes, at));
        TESS_TRY_GOTO(tess_io_write(&to, buffer, bytes, at));
    }
    TESS_TRY_GOTO(tess_io_finish(&to));
    if (strchr(file->name, '/') && !w->plan->skip_sync) status = tess_io_sync_folder(folder);
cleanup:
    tess_io_close(&to);
    tess_io_close(&from);
    free(buffer);
    free(name);
    free(folder);
    free(path);
    return status;
}

static tess_status begin(const tess_write_plan *plan, void **state) {
    writer *w = NULL;
    TESS_TRY(TESS_NEW(w, 1));
    *state = w;
    w->plan = plan;
    w->weight_map = json_object();
    w->aliases = json_object();
    w->verbatim = json_object();
    const bool is_folder = !tess_ends_with(plan->path, ".safetensors");
    const tess_stored_value *config =
        tess_catalog_find_value(&plan->catalog, "config", TESS_EVERY_RANK);
    if (is_folder && config && config->value.kind == TESS_VALUE_STRING) {
        w->config = config->value.data;
        TESS_TRY(tess_hf_config_check(w->config, &w->untied));
    }
    TESS_TRY(tess_draft_begin(plan->path, is_folder, plan->overwrite, &w->draft));
    TESS_TRY(assign_files(w));
    for (int64_t i = 0; i < w->file_count; i++) TESS_TRY(lay_out_file(w, i));
    if (w->file_count > 1) TESS_TRY(write_index(w));
    if (w->config) {
        char *text = NULL;
        TESS_TRY(tess_hf_config_with_dtype(w->config, model_dtype(&plan->catalog), &text));
        TESS_TRY(create_text(w, plan->adapter ? "adapter_config.json" : "config.json", text));
    }
    for (int64_t i = 0; i < plan->file_count; i++) TESS_TRY(copy_file(w, &plan->files[i]));
    return tess_spool_create(&w->spool);
}

static tess_status finish_current(writer *w) {
    if (!w->current.path) return TESS_OK;
    TESS_TRY(tess_spool_drain(w->spool));
    return tess_io_finish(&w->current);
}

static tess_status append(void *state, int64_t index, int64_t begin_numel, const void *data,
                          int64_t numel) {
    writer *w = state;
    const placed_tensor *tensor = &w->tensors[index];
    const output_file *file = &w->files[tensor->file];
    if (!w->current.path || w->current_index != tensor->file) {
        TESS_TRY(finish_current(w));
        TESS_TRY(open_output(w, file->name, false, &w->current));
        w->current_index = tensor->file;
    }
    for (int64_t i = tensor->first; i < tensor->end; i++) {
        const tess_safetensors_entry *entry = &w->entries[i];
        const int64_t item_bytes = (int64_t)tess_dtype_bytes(entry->type.dtype);
        TESS_TRY(
            tess_spool_write(w->spool, &w->current, data, numel * item_bytes,
                             file->payload_position + entry->begin + begin_numel * item_bytes));
    }
    return TESS_OK;
}

static tess_status publish(void *state) {
    writer *w = state;
    TESS_TRY(finish_current(w));
    return tess_draft_publish(&w->draft);
}

static void close_writer(void *state) {
    writer *w = state;
    tess_spool_release(&w->spool);
    tess_io_close(&w->current);
    tess_draft_close(&w->draft);
    json_decref(w->weight_map);
    json_decref(w->aliases);
    json_decref(w->verbatim);
    free(w->entries);
    free(w->tensors);
    free(w->files);
    free(w);
}

const tess_writer_format tess_safetensors_writer = {.opaque_type = tess_safetensors_opaque_type,
                                                    .begin = begin,
                                                    .append = append,
                                                    .publish = publish,
                                                    .close = close_writer};
