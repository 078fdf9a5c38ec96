/* tess_reader: finds the format, checks arguments and words the messages. */
#include "checkpoint/format/format.h"

#include "checkpoint/io/file.h"
#include "dtensor/core/util.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define VERIFY_BYTES (4 << 20)

struct tess_reader {
    char *path;
    const tess_reader_format *format;
    void *state;
    tess_catalog catalog;
    tess_stored_box *boxes; /* the latest that were lent */
    int64_t bytes_read;
};

/* In the order of asking. Safetensors comes last, and explains whatever is no checkpoint at all. */
static const tess_reader_format *const formats[] = {&tess_native_reader, &tess_hdf5_reader,
                                                    &tess_dcp_reader, &tess_torch_reader,
                                                    &tess_safetensors_reader};

const char *tess_format_name(tess_format format) {
    static const char *const names[] = {"sharded",         "full", "safetensors", "hdf5",
                                        "dcp-safetensors", "dcp",  "torch"};
    return (size_t)format < TESS_COUNT_OF(names) ? names[format] : "invalid";
}

/* HDF5's signature starts the file, or follows a user block of 512 bytes times a power of two. */
static tess_status find_hdf5_signature(const char *path, bool *found) {
    tess_io_file file = {0};
    TESS_TRY(tess_io_open(NULL, path, &file));
    tess_status status = TESS_OK;
    for (int64_t at = 0; at <= file.bytes - 8 && !*found; at = at ? 2 * at : 512) {
        char head[9] = {0};
        TESS_TRY_GOTO(tess_io_read(&file, head, tess_min(9, file.bytes - at), at));
        *found = memcmp(head, "\x89HDF\r\n\x1a\n", 8) == 0;
        /* A safetensors file may hold an HDF5 file as payload. */
        if (at == 0 && head[7] == 0 && head[8] == '{') break;
    }
cleanup:
    tess_io_close(&file);
    return status;
}

static tess_status open_source(tess_reader *reader, const tess_reader_opts *opts) {
    struct stat found;
    if (tess_io_stat(reader->path, true, &found) != 0) {
        const int cause = errno;
        return TESS_FAIL(cause == ENOENT || cause == ENOTDIR ? TESS_ERR_NOT_FOUND : TESS_ERR_IO,
                         "%s", strerror(cause));
    }
    tess_source source = {.path = reader->path,
                          .is_folder = S_ISDIR(found.st_mode),
                          .skip_checksums = opts->skip_checksums != 0,
                          .max_chunk_bytes = opts->max_chunk_bytes};
    reader->catalog.takes_opaque_types = opts->opaque_types != 0;
    if (!source.is_folder) TESS_TRY(find_hdf5_signature(source.path, &source.is_hdf5));
    for (size_t i = 0; i < TESS_COUNT_OF(formats) && !reader->state; i++) {
        reader->format = formats[i];
        TESS_TRY(reader->format->open(&source, &reader->catalog, &reader->state));
    }
    return tess_catalog_seal(&reader->catalog);
}

tess_status tess_reader_create(const char *path, const tess_reader_opts *opts, tess_reader **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(path);
    tess_reader_opts settings;
    TESS_TRY(TESS_IMPORT(tess_reader_opts, &settings, opts));
    TESS_TRY(tess_reserved_check(settings.reserved, "tess_reader_opts"));
    tess_reader *reader = NULL;
    TESS_TRY(TESS_NEW(reader, 1));
    tess_status status = tess_string_copy(path, &reader->path);
    if (status == TESS_OK) status = open_source(reader, &settings);
    if (status == TESS_OK) {
        *out = reader;
        return TESS_OK;
    }
    tess_reader_release(&reader);
    /* A name or shape that the catalog refused came from the file. */
    return tess_error_wrap(status == TESS_ERR_ARGUMENT ? TESS_ERR_CORRUPT : status, "%s", path);
}

void tess_reader_release(tess_reader **reader) {
    if (!reader || !*reader) return;
    tess_reader *r = *reader;
    if (r->state) r->format->close(r->state);
    tess_catalog_clear(&r->catalog);
    free(r->boxes);
    free(r->path);
    free(r);
    *reader = NULL;
}

const tess_file_info *tess_reader_info(const tess_reader *reader) {
    return reader ? &reader->catalog.info : NULL;
}

const tess_stored_tensor *tess_reader_tensor(const tess_reader *reader, int64_t index) {
    if (!reader || index < 0 || index >= reader->catalog.info.tensor_count) return NULL;
    return &reader->catalog.names[index].tensor->stored;
}

const tess_stored_value *tess_reader_value(const tess_reader *reader, int64_t index) {
    if (!reader || index < 0 || index >= reader->catalog.info.value_count) return NULL;
    return &reader->catalog.values[index];
}

const tess_skipped_entry *tess_reader_skipped(const tess_reader *reader, int64_t index) {
    if (!reader || index < 0 || index >= reader->catalog.info.skipped_count) return NULL;
    return &reader->catalog.skipped[index];
}

const tess_stored_tensor *tess_reader_find(const tess_reader *reader, const char *name) {
    if (!reader || !name) return NULL;
    const tess_catalog_tensor *tensor = tess_catalog_find(&reader->catalog, name);
    return tensor ? &tensor->stored : NULL;
}

const tess_stored_value *tess_reader_find_value(const tess_reader *reader, const char *name,
                                                int64_t rank) {
    return reader && name ? tess_catalog_find_value(&reader->catalog, name, rank) : NULL;
}

int64_t tess_reader_bytes_read(const tess_reader *reader) {
    return reader ? reader->bytes_read : 0;
}

static tess_status look_up(const tess_reader *reader, const char *name,
                           const tess_catalog_tensor **tensor) {
    if (!reader || !name) return TESS_FAIL(TESS_ERR_ARGUMENT, "the reader or the name is NULL");
    *tensor = tess_catalog_find(&reader->catalog, name);
    if (!*tensor) return TESS_FAIL(TESS_ERR_NOT_FOUND, "%s has no tensor '%s'", reader->path, name);
    return TESS_OK;
}

static tess_status about(tess_status status, const tess_reader *reader, const char *name) {
    return tess_error_wrap(status, "%s: tensor '%s'", reader->path, name);
}

tess_status tess_reader_boxes(tess_reader *reader, const char *name, const tess_stored_box **boxes,
                              int64_t *count) {
    TESS_REQUIRE(boxes);
    TESS_REQUIRE(count);
    *boxes = NULL;
    *count = 0;
    const tess_catalog_tensor *tensor = NULL;
    TESS_TRY(look_up(reader, name, &tensor));
    free(reader->boxes);
    reader->boxes = NULL;
    if (tess_shape_numel(&tensor->stored.shape) == 0) return TESS_OK;
    int64_t found = 0;
    const tess_status status = reader->format->boxes(reader->state, tensor, &reader->boxes, &found);
    if (status != TESS_OK) return about(status, reader, name);
    *boxes = reader->boxes;
    *count = found;
    return TESS_OK;
}

static tess_status check_piece(const tess_piece *piece, const tess_shape *shape, bool needs_data) {
    if (!tess_box_inside(&piece->box, shape)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a box to read lies outside the shape %s",
                         tess_shape_format(shape).text);
    }
    if (needs_data && !piece->data && tess_box_numel(&piece->box) > 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a piece to read into has no memory");
    }
    return TESS_OK;
}

/* Hands pieces to the format's `read`, or with `dry` to its `check`. */
static tess_status request_pieces(tess_reader *reader, const tess_catalog_tensor *tensor,
                                  tess_dtype dtype, const tess_piece *pieces, int64_t count,
                                  bool dry) {
    TESS_TRY(tess_dtype_check(dtype, "the type to read as"));
    if (count < 0 || (count > 0 && !pieces)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "there is no list of %" PRId64 " pieces", count);
    }
    for (int64_t i = 0; i < count; i++)
        TESS_TRY(check_piece(&pieces[i], &tensor->stored.shape, !dry));
    /* The format gets each run of non-empty pieces in one call. */
    for (int64_t first = 0, end = 0; first < count; first = ++end) {
        while (end < count && tess_box_numel(&pieces[end].box) > 0) end++;
        const tess_read_request request = {tensor, dtype, pieces + first, end - first,
                                           &reader->bytes_read};
        if (end == first) continue;
        TESS_TRY((dry ? reader->format->check : reader->format->read)(reader->state, &request));
    }
    return TESS_OK;
}

static tess_status read_pieces(tess_reader *reader, const tess_catalog_tensor *tensor,
                               tess_dtype dtype, const tess_piece *pieces, int64_t count) {
    return request_pieces(reader, tensor, dtype, pieces, count, false);
}

tess_status tess_reader_check(tess_reader *reader, const char *name, const tess_piece *pieces,
                              int64_t piece_count) {
    const tess_catalog_tensor *tensor = NULL;
    TESS_TRY(look_up(reader, name, &tensor));
    const tess_stored_tensor *stored = &tensor->stored;
    if (reader->format->check) {
        return about(request_pieces(reader, tensor, stored->dtype, pieces, piece_count, true),
                     reader, name);
    }
    const tess_stored_box *boxes = NULL;
    int64_t count = 0;
    TESS_TRY(tess_reader_boxes(reader, name, &boxes, &count));
    return about(tess_stored_boxes_check(&stored->shape, boxes, count), reader, name);
}

tess_status tess_reader_read(tess_reader *reader, const char *name, tess_dtype dtype,
                             const tess_piece *pieces, int64_t piece_count) {
    const tess_catalog_tensor *tensor = NULL;
    TESS_TRY(look_up(reader, name, &tensor));
    return about(read_pieces(reader, tensor, dtype, pieces, piece_count), reader, name);
}

tess_status tess_reader_read_range(tess_reader *reader, const char *name, tess_dtype dtype,
                                   int64_t begin, int64_t numel, void *data) {
    const tess_catalog_tensor *tensor = NULL;
    TESS_TRY(look_up(reader, name, &tensor));
    const tess_shape *shape = &tensor->stored.shape;
    if (begin < 0 || numel < 0 || numel > tess_shape_numel(shape) - begin) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "%s: tensor '%s' of shape %s has no %" PRId64 " elements from %" PRId64,
                         reader->path, name, tess_shape_format(shape).text, numel, begin);
    }
    const tess_box whole = tess_box_whole(shape);
    tess_box boxes[TESS_MAX_SLICE_BOXES];
    tess_piece pieces[TESS_MAX_SLICE_BOXES];
    const int32_t count = numel ? tess_box_slice(&whole, begin, begin + numel, boxes) : 0;
    for (int32_t i = 0; i < count; i++) pieces[i] = (tess_piece){data, boxes[i]};
    return about(read_pieces(reader, tensor, dtype, pieces, count), reader, name);
}

/* Reads a stored box front to back, as its file holds it. */
static tess_status read_through(tess_reader *reader, const tess_catalog_tensor *tensor,
                                const tess_box *stored, void *buffer) {
    tess_shape extents = {.ndim = stored->ndim};
    memcpy(extents.dims, stored->size, sizeof extents.dims);
    tess_box box = tess_box_whole(&extents);
    memcpy(box.start, stored->start, sizeof box.start);
    const int64_t numel = tess_box_numel(&box);
    const int64_t step = VERIFY_BYTES / (int64_t)tess_dtype_bytes(tensor->stored.dtype);
    for (int64_t begin = 0; begin < numel; begin += step) {
        tess_box boxes[TESS_MAX_SLICE_BOXES];
        tess_piece pieces[TESS_MAX_SLICE_BOXES];
        const int32_t count = tess_box_slice(&box, begin, tess_min(numel, begin + step), boxes);
        for (int32_t i = 0; i < count; i++) pieces[i] = (tess_piece){buffer, boxes[i]};
        TESS_TRY(read_pieces(reader, tensor, tensor->stored.dtype, pieces, count));
    }
    return TESS_OK;
}

/* Part `index` of `count` of a checkpoint, seen from a tensor that lies `position` (0 to 1) of the
 * way through each writer's file. */
typedef struct portion {
    int32_t index, count;
    double position;
    bool payload;
} portion;

static tess_status verify_portion(tess_reader *reader, const char *name, const portion *p) {
    const tess_catalog_tensor *tensor = NULL;
    const tess_stored_box *boxes = NULL;
    int64_t count = 0;
    TESS_TRY(look_up(reader, name, &tensor));
    TESS_TRY(tess_reader_boxes(reader, name, &boxes, &count));
    const tess_stored_tensor *stored = &tensor->stored;
    const tess_reader_format *format = reader->format;
    const int64_t bytes =
        tess_shape_numel(&stored->shape) * (int64_t)tess_dtype_bytes(stored->dtype);
    char *buffer = NULL;
    tess_status status = TESS_OK;
    if ((int32_t)(p->position * p->count) == p->index) {
        status = tess_stored_boxes_check(&stored->shape, boxes, count);
    }
    if (status == TESS_OK && p->payload && !format->verify) {
        status = TESS_NEW(buffer, tess_min(bytes + 1, VERIFY_BYTES));
    }
    const double writers = (double)tess_max(1, reader->catalog.info.rank_count);
    for (int64_t i = 0; i < count && status == TESS_OK; i++) {
        const double rank = (double)boxes[i].rank;
        const double at = rank < 0 ? p->position : (rank + p->position) / writers;
        if (tess_min((int64_t)(at * p->count), p->count - 1) != p->index) continue;
        if (p->payload) {
            status = buffer ? read_through(reader, tensor, &boxes[i].box, buffer)
                            : format->verify(reader->state, tensor, i, &reader->bytes_read);
        } else if (format->check) {
            const tess_piece piece = {.box = boxes[i].box};
            status = request_pieces(reader, tensor, stored->dtype, &piece, 1, true);
        }
    }
    free(buffer);
    return about(status, reader, name);
}

tess_status tess_reader_verify(tess_reader *reader, const char *name) {
    return verify_portion(reader, name, &(portion){.count = 1, .payload = true});
}

static double weight_of(const tess_stored_tensor *tensor) {
    return 1 + (double)tess_shape_numel(&tensor->shape) * (double)tess_dtype_bytes(tensor->dtype);
}

tess_status tess_reader_check_part(tess_reader *reader, bool payload, int32_t part, int32_t parts) {
    const tess_stored_tensor *tensor;
    double total = 0, before = 0;
    for (int64_t t = 0; (tensor = tess_reader_tensor(reader, t)); t++) total += weight_of(tensor);
    for (int64_t t = 0; (tensor = tess_reader_tensor(reader, t)); t++) {
        const tess_piece whole = {.box = tess_box_whole(&tensor->shape)};
        TESS_TRY(parts == 1 && !payload
                     ? tess_reader_check(reader, tensor->name, &whole, 1)
                     : verify_portion(reader, tensor->name,
                                      &(portion){part, parts, before / total, payload}));
        before += weight_of(tensor);
    }
    return TESS_OK;
}
