/* Writes a folder that torch.distributed.checkpoint.load reads. Tied names share their archives. */
#include "checkpoint/foreign/torch/dcp_metadata.h"
#include "checkpoint/format/format.h"
#include "checkpoint/format/text.h"
#include "checkpoint/io/draft.h"
#include "checkpoint/io/spool.h"

#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

/* Each rank of a load reads whole chunks, so large tensors are cut by rows into about this much. */
#define CHUNK_BYTES (32 << 20)

typedef struct writer {
    const tess_write_plan *plan;
    tess_draft draft;
    tess_dcp_item *items; /* the tensors, then the values */
    tess_dcp_entry *entries;
    tess_dcp_place *places;
    int64_t entry_count, place_count;
    size_t place_capacity;
    tess_pickler pickle, wrapper; /* of the open archive */
    int64_t storage_bytes, written_bytes;
    uint32_t crc;
    tess_spool *spool;
    tess_io_file current;
    int64_t file_count, position;
} writer;

static tess_status open_output(const writer *w, const char *name, tess_io_file *file) {
    TESS_TRY(tess_io_open_output(w->draft.temporary, name, true, file));
    if (w->plan->skip_sync) tess_io_skip_sync(file);
    return TESS_OK;
}

static tess_status finish_file(writer *w) {
    if (!w->current.path) return TESS_OK;
    TESS_TRY(tess_spool_drain(w->spool));
    return tess_io_finish(&w->current);
}

static tess_status emit(writer *w, const void *data, int64_t bytes) {
    w->position += bytes;
    w->places[w->place_count - 1].bytes += bytes;
    return tess_spool_write(w->spool, &w->current, data, bytes, w->position - bytes);
}

static tess_status add_place(writer *w, tess_dcp_item *item, int64_t bytes) {
    if (!w->current.path || bytes > w->plan->max_file_bytes - w->position) {
        char name[48];
        snprintf(name, sizeof name, TESS_DCP_FILE, w->file_count++);
        TESS_TRY(finish_file(w));
        TESS_TRY(open_output(w, name, &w->current));
        w->position = 0;
    }
    TESS_TRY(TESS_RESERVE(w->places, w->place_capacity, w->place_count + 1));
    if (!item->count++) item->first = w->place_count;
    w->places[w->place_count++] =
        (tess_dcp_place){.file = w->file_count - 1, .position = w->position};
    return TESS_OK;
}

static tess_status emit_wrapper(writer *w) {
    TESS_TRY(w->wrapper.status);
    return emit(w, w->wrapper.data, (int64_t)w->wrapper.bytes);
}

/* Goes on with the storage of the open archive, and ends the archive when that is full. */
static tess_status fill_archive(writer *w, const void *data, int64_t bytes) {
    if (bytes) {
        w->crc = (uint32_t)crc32_z(w->crc, data, (size_t)bytes);
        w->written_bytes += bytes;
        TESS_TRY(emit(w, data, bytes));
    }
    if (w->written_bytes < w->storage_bytes) return TESS_OK;
    tess_archive_tail(&w->wrapper, &w->pickle, w->storage_bytes, w->crc);
    return emit_wrapper(w);
}

static tess_status open_archive(writer *w, tess_dcp_item *item, int64_t storage_bytes) {
    TESS_TRY(add_place(w, item, storage_bytes));
    w->storage_bytes = storage_bytes;
    w->written_bytes = w->crc = 0;
    tess_archive_head(&w->wrapper, &w->pickle);
    TESS_TRY(emit_wrapper(w));
    return fill_archive(w, NULL, 0);
}

static tess_status open_chunk(writer *w, tess_dcp_item *item) {
    const tess_dcp_place *last = item->count ? &w->places[w->place_count - 1] : NULL;
    const int64_t first_row = last ? last->first_row + last->rows : 0;
    tess_shape shape = item->shape;
    int64_t bytes = tess_shape_numel(&shape) * (int64_t)tess_dtype_bytes(item->type->dtype)
                    << item->type->paired;
    if (shape.ndim && bytes > CHUNK_BYTES) {
        const int64_t row_bytes = bytes / shape.dims[0];
        shape.dims[0] = tess_min(tess_max(1, CHUNK_BYTES / row_bytes), shape.dims[0] - first_row);
        bytes = shape.dims[0] * row_bytes;
    }
    tess_pickle_tensor(&w->pickle, item->type, &shape, bytes);
    TESS_TRY(open_archive(w, item, bytes));
    w->places[w->place_count - 1].first_row = first_row;
    w->places[w->place_count - 1].rows = shape.dims[0];
    return TESS_OK;
}

static tess_status write_value(writer *w, const tess_stored_value *stored, tess_dcp_item *item) {
    const tess_value *value = &stored->value;
    /* The DCP reader keeps a Python object as its archive. */
    if (value->kind == TESS_VALUE_BYTES && tess_starts_with(value->data, "PK\3\4") &&
        memmem(value->data, (size_t)value->bytes, "/data.pkl", 9)) {
        TESS_TRY(add_place(w, item, value->bytes));
        return emit(w, value->data, value->bytes);
    }
    tess_pickle_value(&w->pickle, stored->name, value);
    return open_archive(w, item, 0);
}

static tess_status add_entry(writer *w, const char *name, int64_t rank, const tess_dcp_item *item) {
    tess_dcp_entry *entry = &w->entries[w->entry_count++];
    entry->item = item;
    return tess_dcp_path(name, rank, &entry->path);
}

/* transformers' files leave out a tied head, and its state dicts have one. */
static tess_status add_tied_head(writer *w) {
    const tess_catalog *catalog = &w->plan->catalog;
    const tess_stored_value *config = tess_catalog_find_value(catalog, "config", TESS_EVERY_RANK);
    const tess_catalog_tensor *embedding =
        tess_catalog_find(catalog, "model/model.embed_tokens.weight");
    const char *head = "model/lm_head.weight";
    if (!config || config->value.kind != TESS_VALUE_STRING || !embedding ||
        tess_catalog_find(catalog, head))
        return TESS_OK;
    char *text = NULL;
    json_t *json = NULL;
    tess_status status = tess_config_to_json(config->value.data, &text);
    if (status == TESS_OK) status = tess_json_parse(text, strlen(text), 0, "the config", &json);
    const json_t *flag = json_object_get(json, "tie_word_embeddings");
    const char *family = json_string_value(json_object_get(json, "model_type"));
    const bool tied = flag ? json_is_true(flag) : family && tess_starts_with(family, "gemma");
    json_decref(json);
    free(text);
    if (status == TESS_ERR_MEMORY) return status;
    return tied ? add_entry(w, head, TESS_EVERY_RANK, &w->items[embedding->id]) : TESS_OK;
}

static tess_status add_tensor(writer *w, const tess_stored_tensor *tensor, tess_dcp_item *item) {
    item->type = tess_torch_type_of((tess_foreign_type){tensor->dtype, tensor->opaque_type});
    item->shape = tensor->shape;
    if (item->type->paired && (!item->shape.ndim || item->shape.dims[--item->shape.ndim] != 2)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "'%s' is %s, so its last extent must be 2",
                         tensor->name, item->type->name);
    }
    for (int32_t i = -1; i < tensor->alias_count; i++)
        TESS_TRY(add_entry(w, i < 0 ? tensor->name : tensor->aliases[i], TESS_EVERY_RANK, item));
    return tess_shape_numel(&item->shape) ? TESS_OK : open_chunk(w, item);
}

static tess_status begin(const tess_write_plan *plan, void **state) {
    const tess_catalog *catalog = &plan->catalog;
    const int64_t tensors = catalog->info.tensor_count, values = catalog->info.value_count;
    writer *w = NULL;
    TESS_TRY(TESS_NEW(w, 1));
    *state = w;
    w->plan = plan;
    TESS_TRY(TESS_NEW(w->items, tensors + values + 1));
    TESS_TRY(TESS_NEW(w->entries, tensors + values + catalog->alias_count + 1));
    TESS_TRY(tess_draft_begin(plan->path, true, plan->overwrite, &w->draft));
    TESS_TRY(tess_spool_create(&w->spool));
    for (int64_t i = 0; i < tensors; i++)
        TESS_TRY(add_tensor(w, &catalog->tensors[i].stored, &w->items[i]));
    for (int64_t i = 0; i < values; i++) {
        const tess_stored_value *value = &catalog->values[i];
        TESS_TRY(add_entry(w, value->name, value->rank, &w->items[tensors + i]));
        TESS_TRY(write_value(w, value, &w->items[tensors + i]));
    }
    TESS_TRY(add_tied_head(w));
    return tess_dcp_check_entries(w->entries, w->entry_count);
}

static tess_status append(void *state, int64_t index, int64_t begin_numel, const void *data,
                          int64_t numel) {
    (void)begin_numel;
    writer *w = state;
    tess_dcp_item *item = &w->items[index];
    const int64_t total = numel * (int64_t)tess_dtype_bytes(item->type->dtype);
    for (int64_t at = 0, bytes = 0; at < total; at += bytes) {
        if (w->written_bytes == w->storage_bytes) TESS_TRY(open_chunk(w, item));
        bytes = tess_min(total - at, w->storage_bytes - w->written_bytes);
        TESS_TRY(fill_archive(w, (const char *)data + at, bytes));
    }
    return TESS_OK;
}

static tess_status publish(void *state) {
    writer *w = state;
    TESS_TRY(finish_file(w));
    TESS_TRY(open_output(w, ".metadata", &w->current));
    TESS_TRY(tess_dcp_write_metadata(&w->current, w->entries, w->entry_count, w->places));
    TESS_TRY(tess_io_finish(&w->current));
    return tess_draft_publish(&w->draft);
}

static void close_writer(void *state) {
    writer *w = state;
    tess_spool_release(&w->spool);
    tess_io_close(&w->current);
    tess_draft_close(&w->draft);
    for (int64_t i = 0; i < w->entry_count; i++) free(w->entries[i].path);
    free(w->entries);
    free(w->items);
    free(w->places);
    free(w->pickle.data);
    free(w->wrapper.data);
    free(w);
}

static tess_foreign_type opaque_type(const char *name) {
    const tess_torch_type *type = tess_torch_type_of((tess_foreign_type){.opaque = name});
    return type ? tess_torch_foreign_type(type) : (tess_foreign_type){0};
}

const tess_writer_format tess_dcp_writer = {.opaque_type = opaque_type,
                                            .begin = begin,
                                            .append = append,
                                            .publish = publish,
                                            .close = close_writer};
