#include "checkpoint/foreign/torch/torch_save.h"

#include "checkpoint/foreign/torch/pickle.h"
#include "checkpoint/foreign/torch/zip.h"
#include "checkpoint/format/text.h"
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_TENSOR_PICKLE_BYTES (1 << 16)
#define MAX_DECODED_BYTES (1 << 20) /* a larger object stays an archive */
#define MAX_JSON_DEPTH 32

/* A record that every archive has is missing only from a damaged one. */
static tess_status required(tess_status status) {
    return status == TESS_ERR_NOT_FOUND ? TESS_ERR_CORRUPT : status;
}

static tess_status read_pickle(const tess_zip *zip, int64_t max_bytes, tess_pickle *pickle) {
    uint8_t *data = NULL;
    int64_t bytes = 0;
    TESS_TRY(required(tess_zip_read(zip, "data.pkl", max_bytes, &data, &bytes)));
    const tess_status status = tess_pickle_parse(data, (size_t)bytes, pickle);
    free(data);
    return status;
}

static tess_status check_byte_order(const tess_zip *zip) {
    uint8_t *order = NULL;
    int64_t bytes = 0;
    tess_status status = tess_zip_read(zip, "byteorder", 16, &order, &bytes);
    if (status == TESS_OK && strcmp((const char *)order, "little") != 0) {
        status = TESS_FAIL(TESS_ERR_UNSUPPORTED, "it was saved on a big-endian machine");
    }
    free(order);
    return status == TESS_ERR_NOT_FOUND ? TESS_OK : status;
}

/* Whether every element of the box lies in a storage of `numel` elements. */
static bool fits_storage(const tess_box *box, int64_t numel) {
    int64_t room = numel - 1 - box->offset;
    for (int32_t d = 0; d < box->ndim && room >= 0; d++) {
        if (box->size[d] > 1 && box->stride[d] > room / (box->size[d] - 1)) return false;
        room -= (box->size[d] - 1) * box->stride[d];
    }
    return room >= 0;
}

/* The tensor is _rebuild_tensor_v2(("storage", type, key, device, size), offset, shape, strides,
 * requires_grad, hooks), or _v3 with its dtype after those. */
static tess_status place(const tess_zip *zip, const tess_pickled *tensor, tess_dtype dtype,
                         tess_file_chunk *chunk) {
    if (tess_pickled_is_a(tensor, "torch._utils._rebuild_parameter")) {
        tensor = tess_pickled_item(tensor->items[1], 0);
    }
    const bool typed = tess_pickled_is_a(tensor, "torch._utils._rebuild_tensor_v2");
    const bool untyped = tess_pickled_is_a(tensor, "torch._utils._rebuild_tensor_v3");
    const tess_pickled *arguments = typed || untyped ? tensor->items[1] : NULL;
    const tess_pickled *storage = tess_pickled_item(arguments, 0);
    const char *key = tess_pickled_string(tess_pickled_item(storage, 2));
    tess_box box = chunk->box;
    tess_shape shape, strides, expected = {.ndim = box.ndim};
    if (!key || !tess_pickled_size(tess_pickled_item(arguments, 1), &box.offset) ||
        !tess_pickled_shape(tess_pickled_item(arguments, 2), &shape) ||
        !tess_pickled_shape(tess_pickled_item(arguments, 3), &strides) ||
        strides.ndim != shape.ndim) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "a piece is not a plain tensor");
    }
    const tess_dtype found =
        tess_pickled_dtype(typed ? tess_pickled_item(storage, 1) : tess_pickled_item(arguments, 6));
    memcpy(expected.dims, box.size, sizeof expected.dims);
    if (found != dtype || !tess_shape_equal(&shape, &expected)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "a piece is %s %s, but .metadata says %s %s",
                         tess_dtype_name(found), tess_shape_format(&shape).text,
                         tess_dtype_name(dtype), tess_shape_format(&expected).text);
    }
    for (int32_t d = 0; d < box.ndim; d++) box.stride[d] = box.size[d] > 1 ? strides.dims[d] : 1;
    char name[64];
    tess_zip_record record;
    snprintf(name, sizeof name, "data/%s", key);
    TESS_TRY(required(tess_zip_find(zip, name, &record)));
    if (!fits_storage(&box, record.bytes / (int64_t)tess_dtype_bytes(dtype))) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "a piece reaches past its %" PRId64 " bytes of storage",
                         record.bytes);
    }
    *chunk =
        (tess_file_chunk){.box = box,
                          .file = chunk->file,
                          .position = record.position,
                          .crc = {.bytes = record.crc ? record.bytes : 0, .expected = record.crc}};
    return TESS_OK;
}

tess_status tess_torch_unwrap(const tess_io_file *file, tess_dtype dtype, tess_file_chunk *chunk) {
    tess_zip zip;
    tess_pickle pickle = {0};
    tess_status status;
    TESS_TRY_GOTO(tess_zip_open(file, chunk->position, chunk->wrapper_bytes, &zip));
    TESS_TRY_GOTO(check_byte_order(&zip));
    TESS_TRY_GOTO(read_pickle(&zip, MAX_TENSOR_PICKLE_BYTES, &pickle));
    status = place(&zip, pickle.root, dtype, chunk);
cleanup:
    tess_pickle_clear(&pickle);
    tess_zip_close(&zip);
    return status;
}

static bool is_text(const tess_pickled *node) {
    return node->kind == TESS_PICKLED_STRING && tess_text_is_utf8(node->text, node->count);
}

/* Puts `node` into a JSON container; UNSUPPORTED if JSON cannot hold it. Nodes may be shared or
 * cyclic, so `budget` bounds the size of the result. */
static tess_status put_json(json_t *parent, const char *key, const tess_pickled *node, int depth,
                            int64_t *budget) {
    *budget -= 1 + node->count;
    if (*budget < 0 || depth > MAX_JSON_DEPTH) return TESS_ERR_UNSUPPORTED;
    switch (node->kind) {
    case TESS_PICKLED_NONE: return tess_json_put(parent, key, json_null());
    case TESS_PICKLED_BOOL: return tess_json_put(parent, key, json_boolean(node->integer));
    case TESS_PICKLED_INT: return tess_json_put(parent, key, json_integer(node->integer));
    case TESS_PICKLED_FLOAT:
        return isfinite(node->real) ? tess_json_put(parent, key, json_real(node->real))
                                    : TESS_ERR_UNSUPPORTED;
    case TESS_PICKLED_STRING:
        return is_text(node) ? tess_json_put(parent, key, json_string(node->text))
                             : TESS_ERR_UNSUPPORTED;
    case TESS_PICKLED_TUPLE:
    case TESS_PICKLED_LIST:
    case TESS_PICKLED_DICT: break;
    default: return TESS_ERR_UNSUPPORTED;
    }
    const bool dict = node->kind == TESS_PICKLED_DICT;
    json_t *json = dict ? json_object() : json_array();
    TESS_TRY(tess_json_put(parent, key, json));
    for (uint32_t i = 0; i < node->count; i++) {
        const tess_pickled *name = dict ? node->items[i++] : NULL;
        if (name && ((*budget -= name->count) < 0 || !is_text(name))) return TESS_ERR_UNSUPPORTED;
        TESS_TRY(put_json(json, name ? name->text : NULL, node->items[i], depth + 1, budget));
    }
    return TESS_OK;
}

/* `text` receives what the value's data points at, if that is not in the pickle. */
static tess_status to_value(const tess_pickled *node, int64_t budget, tess_value *value,
                            char **text) {
    switch (node->kind) {
    case TESS_PICKLED_BOOL:
    case TESS_PICKLED_INT:
        *value = (tess_value){.kind = TESS_VALUE_INT, .integer = node->integer};
        return TESS_OK;
    case TESS_PICKLED_FLOAT:
        *value = (tess_value){.kind = TESS_VALUE_FLOAT, .real = node->real};
        return TESS_OK;
    case TESS_PICKLED_STRING: *value = tess_text_value(node->text, node->count); return TESS_OK;
    case TESS_PICKLED_BYTES:
        *value = (tess_value){.kind = TESS_VALUE_BYTES, .data = node->text, .bytes = node->count};
        return TESS_OK;
    default: break;
    }
    json_t *holder = json_array();
    tess_status status = put_json(holder, NULL, node, 0, &budget);
    if (status == TESS_OK) status = tess_json_format(json_array_get(holder, 0), 0, text);
    if (status == TESS_OK) *value = tess_text_value(*text, strlen(*text));
    json_decref(holder);
    return status;
}

static tess_status read_archive(const tess_zip *zip, tess_value *value, char **data) {
    if (zip->bytes > TESS_FILE_MAX_VALUE_BYTES) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "a Python object of %" PRId64 " bytes; the limit is %d", zip->bytes,
                         TESS_FILE_MAX_VALUE_BYTES);
    }
    TESS_TRY(TESS_NEW(*data, zip->bytes + 1));
    *value = (tess_value){.kind = TESS_VALUE_BYTES, .data = *data, .bytes = zip->bytes};
    return tess_io_read(zip->file, *data, zip->bytes, zip->position);
}

tess_status tess_torch_add_value(const tess_io_file *file, int64_t position, int64_t bytes,
                                 const char *name, tess_catalog *catalog) {
    tess_zip zip;
    tess_pickle pickle = {0};
    tess_value value = {0};
    char *data = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_zip_open(file, position, bytes, &zip));
    status = read_pickle(&zip, MAX_DECODED_BYTES, &pickle);
    if (status == TESS_OK)
        status = to_value(pickle.root, tess_min(4 * bytes, MAX_DECODED_BYTES), &value, &data);
    if (status == TESS_ERR_UNSUPPORTED) status = read_archive(&zip, &value, &data);
    if (status == TESS_OK) status = tess_catalog_add_value(catalog, name, TESS_EVERY_RANK, &value);
cleanup:
    free(data);
    tess_pickle_clear(&pickle);
    tess_zip_close(&zip);
    return status;
}
