#include "checkpoint/format/chunks.h"

#include "checkpoint/format/text.h"
#include "checkpoint/io/pool.h"
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <zlib.h>

/* Small enough to stay in cache between the read and the copy out of it. */
#define SCRATCH_BYTES (256 << 10)
/* Reading across a gap this short is cheaper than another system call. */
#define GAP_BYTES 512

tess_status tess_chunks_create(const char *folder, tess_chunk_store **out) {
    TESS_TRY(TESS_NEW(*out, 1));
    TESS_TRY(tess_string_copy(folder, &(*out)->folder));
    return TESS_NEW((*out)->scratch, SCRATCH_BYTES);
}

void tess_chunks_close(void *state) {
    tess_chunk_store *store = state;
    for (int64_t i = 0; i < store->file_count; i++) {
        if (store->files[i].open) tess_io_close(store->files[i].open);
        free(store->files[i].open);
        free(store->files[i].name);
    }
    free(store->files);
    free(store->chunks);
    free(store->lists);
    free(store->scratch);
    json_decref(store->verified);
    free(store->folder);
    free(store);
}

tess_status tess_chunks_add_file(tess_chunk_store *store, const char *name, int64_t rank) {
    char *path = NULL;
    TESS_TRY(tess_io_join(store->folder, name, &path)); /* refuses a way out of the folder */
    free(path);
    TESS_TRY(TESS_RESERVE(store->files, store->file_capacity, store->file_count + 1));
    tess_chunk_file *file = &store->files[store->file_count];
    TESS_TRY(tess_string_copy(name, &file->name));
    file->rank = rank;
    store->file_count++;
    return TESS_OK;
}

tess_status tess_chunks_add_tensor(tess_chunk_store *store, tess_catalog *catalog, const char *name,
                                   tess_foreign_type type, const tess_shape *shape) {
    const int64_t id = catalog->info.tensor_count;
    TESS_TRY(TESS_RESERVE(store->lists, store->list_capacity, id + 1));
    store->lists[id].first = store->chunk_count;
    return tess_catalog_add_foreign(catalog, name, type, shape);
}

tess_status tess_chunks_add(tess_chunk_store *store, const tess_catalog *catalog,
                            const tess_file_chunk *chunk) {
    const tess_catalog_tensor *tensor = &catalog->tensors[catalog->info.tensor_count - 1];
    for (int32_t d = 0; d < chunk->box.ndim; d++) {
        if (chunk->box.size[d] == 0) return TESS_OK;
    }
    if (!tess_box_inside(&chunk->box, &tensor->stored.shape)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "a piece of tensor '%s' lies outside its shape %s",
                         tensor->stored.name, tess_shape_format(&tensor->stored.shape).text);
    }
    TESS_TRY(TESS_RESERVE(store->chunks, store->chunk_capacity, store->chunk_count + 1));
    store->chunks[store->chunk_count++] = *chunk;
    store->lists[tensor->id].count++;
    return TESS_OK;
}

tess_status tess_chunks_select(tess_chunk_store *store, int64_t index) {
    tess_chunk_file *file = &store->files[index];
    if (!file->open) TESS_TRY(TESS_NEW(file->open, 1));
    if (file->open->path && store->current == file->open) return TESS_OK;
    store->current = file->open;
    if (!file->open->path) {
        const tess_status status =
            tess_io_open_pooled(store->folder, file->name, file->open, &store->passing);
        /* A checkpoint that lacks one of its files is damaged, not absent. */
        if (status != TESS_OK) return status == TESS_ERR_NOT_FOUND ? TESS_ERR_CORRUPT : status;
    }
    struct stat found;
    if (fstat(file->open->fd, &found) != 0) return tess_io_errno("examine", file->name);
    const int64_t facts[] = {found.st_size, found.st_mtim.tv_sec, found.st_mtim.tv_nsec,
                             found.st_nlink > 0};
    const uint64_t identity = tess_digest_bytes(0, facts, sizeof facts) | 1;
    if (!file->identity) file->identity = identity;
    if (file->identity == identity) return TESS_OK;
    tess_io_close(store->current);
    return TESS_FAIL(TESS_ERR_CORRUPT, "%s changed while it was being read", file->name);
}

tess_status tess_chunks_add_config(const tess_chunk_store *store, tess_catalog *catalog) {
    if (!store->folder) return TESS_OK;
    for (int64_t i = 0; i < catalog->info.value_count; i++) {
        if (strcmp(catalog->values[i].name, "config") == 0) return TESS_OK;
    }
    char *path = NULL, *text = NULL;
    TESS_TRY(tess_io_join(store->folder, "config.json", &path));
    tess_status status = tess_file_read_text(path, &text);
    if (status == TESS_OK) {
        const tess_value value = tess_text_value(text, strlen(text));
        status = tess_catalog_add_value(catalog, "config", TESS_EVERY_RANK, &value);
    }
    free(text);
    free(path);
    return status == TESS_ERR_NOT_FOUND ? TESS_OK : status;
}

tess_status tess_chunks_boxes(void *state, const tess_catalog_tensor *tensor,
                              tess_stored_box **boxes, int64_t *count) {
    const tess_chunk_store *store = state;
    const tess_chunk_list *list = &store->lists[tensor->id];
    TESS_TRY(TESS_NEW(*boxes, list->count + 1));
    for (int64_t i = 0; i < list->count; i++) {
        const tess_file_chunk *chunk = &store->chunks[list->first + i];
        const tess_chunk_file *file = &store->files[chunk->file];
        (*boxes)[i] = (tess_stored_box){chunk->box, file->rank, store->folder ? file->name : NULL};
    }
    *count = list->count;
    return TESS_OK;
}

tess_status tess_chunks_check_cover(tess_chunk_store *store, const tess_catalog_tensor *tensor) {
    tess_chunk_list *list = &store->lists[tensor->id];
    if (list->covers) return TESS_OK;
    tess_stored_box *boxes = NULL;
    int64_t count = 0;
    TESS_TRY(tess_chunks_boxes(store, tensor, &boxes, &count));
    const tess_status status = tess_stored_boxes_check(&tensor->stored.shape, boxes, count);
    list->covers = status == TESS_OK;
    free(boxes);
    return status;
}

/* The elements from a box's first to its last in its buffer. */
static int64_t span_of(const tess_box *box) {
    int64_t span = 1;
    for (int32_t d = 0; d < box->ndim; d++) span += (box->size[d] - 1) * box->stride[d];
    return span;
}

/* The length of the runs that are contiguous in both boxes, which cover one rectangle. */
static int64_t run_of(const tess_box *a, const tess_box *b) {
    int64_t run = 1;
    for (int32_t d = 0; d < a->ndim; d++) {
        if (a->size[d] > 1 && a->stride[d] == run && b->stride[d] == run) {
            run *= a->size[d];
            d = -1; /* dimensions may lie in any order */
        }
    }
    return run;
}

static tess_status read_bytes(const tess_chunk_store *store, tess_file_chunk *chunk, void *into,
                              int64_t bytes, int64_t offset) {
    TESS_TRY(tess_io_read(store->current, into, bytes, chunk->position + offset));
    tess_chunk_crc *crc = &chunk->crc;
    if (store->skip_checksums || !crc->bytes || (offset && offset != crc->bytes_seen))
        return TESS_OK;
    crc->so_far = (uint32_t)crc32_z(offset ? crc->so_far : 0, into, (size_t)bytes);
    crc->bytes_seen = offset + bytes;
    if (crc->bytes_seen < crc->bytes || crc->so_far == crc->expected) return TESS_OK;
    return TESS_FAIL(TESS_ERR_CORRUPT,
                     "%s: the %" PRId64 " bytes at %" PRId64 " fail their checksum",
                     store->files[chunk->file].name, crc->bytes, chunk->position);
}

/* The way from one chunk of the current file to one piece. */
typedef struct transfer {
    const tess_chunk_store *store;
    const tess_read_request *request;
    tess_file_chunk *chunk;
    void *data;
} transfer;

static tess_status fetch(const transfer *t, void *into, int64_t offset, int64_t numel) {
    const int64_t item_bytes = (int64_t)tess_dtype_bytes(t->request->tensor->stored.dtype);
    *t->request->bytes_read += numel * item_bytes;
    return read_bytes(t->store, t->chunk, into, numel * item_bytes, offset * item_bytes);
}

/* Moves one rectangle, given as it lies in memory and in the file: straight into place if it is one
 * run, through the scratch buffer if it is compact, and otherwise in halves. */
static tess_status move(const transfer *t, tess_box to, tess_box from) {
    const tess_dtype stored = t->request->tensor->stored.dtype, wanted = t->request->dtype;
    const int64_t item_bytes = (int64_t)tess_dtype_bytes(stored);
    const int64_t numel = tess_box_numel(&from), span = span_of(&from);
    if (stored == wanted && run_of(&to, &from) == numel) {
        return fetch(t, tess_element(t->data, wanted, to.offset), from.offset, numel);
    }
    const int64_t gaps = numel / run_of(&from, &from) - 1;
    if (span <= SCRATCH_BYTES / item_bytes &&
        (span <= numel || (span - numel) * item_bytes <= gaps * GAP_BYTES)) {
        TESS_TRY(fetch(t, t->store->scratch, from.offset, span));
        from.offset = 0;
        return tess_host_copy_box(t->data, wanted, &to, t->store->scratch, stored, &from);
    }
    int32_t outer = -1;
    for (int32_t d = 0; d < from.ndim; d++) {
        if (from.size[d] > 1 && (outer < 0 || from.stride[d] > from.stride[outer])) outer = d;
    }
    const int64_t size = from.size[outer], half = size / 2;
    TESS_TRY(move(t, tess_box_cut(&to, outer, 0, half), tess_box_cut(&from, outer, 0, half)));
    return move(t, tess_box_cut(&to, outer, half, size), tess_box_cut(&from, outer, half, size));
}

static tess_status prepare(tess_chunk_store *store, tess_dtype dtype, tess_file_chunk *chunk) {
    TESS_TRY(tess_chunks_select(store, chunk->file));
    if (!chunk->wrapper_bytes) return TESS_OK;
    const tess_status status = store->unwrap(store->current, dtype, chunk);
    return tess_error_wrap(status, "%s", store->files[chunk->file].name);
}

static tess_status visit(tess_chunk_store *store, const tess_read_request *request, bool reading) {
    TESS_TRY(tess_chunks_check_cover(store, request->tensor));
    const tess_chunk_list *list = &store->lists[request->tensor->id];
    for (int64_t c = 0; c < list->count; c++) {
        tess_file_chunk *chunk = &store->chunks[list->first + c];
        for (int64_t p = 0; p < request->piece_count; p++) {
            const tess_piece *piece = &request->pieces[p];
            if (!tess_box_intersect(&piece->box, &chunk->box, NULL, NULL)) continue;
            TESS_TRY(prepare(store, request->tensor->stored.dtype, chunk));
            if (!reading) break;
            tess_box to, from;
            tess_box_intersect(&piece->box, &chunk->box, &to, &from);
            const transfer t = {store, request, chunk, piece->data};
            TESS_TRY(move(&t, to, from));
        }
    }
    return TESS_OK;
}

tess_status tess_chunks_read(void *state, const tess_read_request *request) {
    return visit(state, request, true);
}

tess_status tess_chunks_check(void *state, const tess_read_request *request) {
    return visit(state, request, false);
}

tess_status tess_chunks_verify(void *state, const tess_catalog_tensor *tensor, int64_t box,
                               int64_t *bytes_read) {
    tess_chunk_store *store = state;
    tess_file_chunk *chunk = &store->chunks[store->lists[tensor->id].first + box];
    const int64_t item_bytes = (int64_t)tess_dtype_bytes(tensor->stored.dtype);
    TESS_TRY(prepare(store, tensor->stored.dtype, chunk));
    const int64_t total =
        tess_max(chunk->crc.bytes, (chunk->box.offset + span_of(&chunk->box)) * item_bytes);
    char place[48];
    snprintf(place, sizeof place, "%" PRId64 " %" PRId64, chunk->file, chunk->position);
    if (json_integer_value(json_object_get(store->verified, place)) >= total) return TESS_OK;
    const int64_t first = chunk->crc.bytes ? 0 : chunk->box.offset * item_bytes;
    for (int64_t at = first; at < total; at += SCRATCH_BYTES) {
        TESS_TRY(read_bytes(store, chunk, store->scratch, tess_min(SCRATCH_BYTES, total - at), at));
    }
    *bytes_read += total - first;
    if (chunk->crc.bytes <= span_of(&chunk->box) * item_bytes) return TESS_OK;
    if (!store->verified) store->verified = json_object();
    return tess_json_put(store->verified, place, json_integer(total));
}
