#include "checkpoint/foreign/torch/torch_save.h"

#include "checkpoint/format/text.h"
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_TENSOR_PICKLE_BYTES (1 << 16)
#define MAX_DECODED_BYTES (1 << 20) /* a larger object stays an archive */
#define MAX_JSON_DEPTH 32
#define REBUILD "torch._utils._rebuild_"

/* A record that every archive has is missing only from a damaged one. */
static tess_status required(tess_status status) {
    return status == TESS_ERR_NOT_FOUND ? TESS_ERR_CORRUPT : status;
}

static tess_status check_byte_order(const tess_zip *zip) {
    uint8_t *order = NULL;
    int64_t bytes = 0;
    tess_status status = tess_zip_read(zip, "byteorder", 16, &order, &bytes);
    if (status == TESS_OK && strcmp((const char *)order, "little") != 0) {
        status = TESS_FAIL(TESS_ERR_UNSUPPORTED,
                           "it was saved on a big-endian machine, which is unsupported");
    }
    free(order);
    return status == TESS_ERR_NOT_FOUND ? TESS_OK : status;
}

tess_status tess_torch_read_pickle(const tess_zip *zip, int64_t max_bytes, tess_pickle *pickle) {
    uint8_t *data = NULL;
    int64_t bytes = 0;
    TESS_TRY(check_byte_order(zip));
    TESS_TRY(required(tess_zip_read(zip, "data.pkl", max_bytes, &data, &bytes)));
    const tess_status status =
        data[0] && strchr("}](c", data[0])
            ? TESS_FAIL(TESS_ERR_UNSUPPORTED, "pickle protocols before 2 are unsupported")
            : tess_pickle_parse(data, (size_t)bytes, pickle);
    free(data);
    return status;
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

/* The arguments of the call that rebuilds a plain tensor, also as a parameter or a subclass. */
static const tess_pickled *rebuild_arguments(const tess_pickled *node, bool *untyped) {
    if (tess_pickled_is_a(node, REBUILD "parameter") ||
        tess_pickled_is_a(node, REBUILD "parameter_with_state")) {
        node = tess_pickled_item(node->items[1], 0);
    }
    if (!tess_pickled_is(node, TESS_PICKLED_OBJECT)) return NULL;
    const tess_pickled *function = node->items[0], *arguments = node->items[1];
    if (tess_pickled_is_a(node, "torch._tensor._rebuild_from_type_v2")) {
        function = tess_pickled_item(arguments, 0);
        arguments = tess_pickled_item(arguments, 2);
    }
    if (!tess_pickled_is(function, TESS_PICKLED_GLOBAL)) return NULL;
    *untyped = strcmp(function->text, REBUILD "tensor_v3") == 0;
    return tess_starts_with(function->text, REBUILD "tensor") ? arguments : NULL;
}

/* The arguments are (("storage", type, key, device, size), offset, shape, strides, requires_grad,
 * hooks), then the dtype if the storage has none, then any flags. */
tess_status tess_torch_view_of(const tess_pickled *node, tess_torch_view *view) {
    bool untyped = false;
    const tess_pickled *arguments = rebuild_arguments(node, &untyped);
    if (!arguments) return TESS_ERR_NOT_FOUND;
    const tess_pickled *storage = tess_pickled_item(arguments, 0);
    const tess_pickled *type =
        untyped ? tess_pickled_item(arguments, 6) : tess_pickled_item(storage, 1);
    const tess_pickled *flags = tess_pickled_item(arguments, 6 + untyped),
                       *part = tess_pickled_item(storage, 5);
    const tess_pickled *size = tess_pickled_item(arguments, 2);
    view->type = tess_pickled_type(type);
    view->key = tess_pickled_string(tess_pickled_item(storage, 2));
    if (!view->type && tess_pickled_is(type, TESS_PICKLED_GLOBAL))
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "Tessera has no type for %s", type->text);
    if (view->type && tess_pickled_length(size) + view->type->paired > TESS_MAX_DIMS)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "it has more than %d dimensions", TESS_MAX_DIMS);
    if ((flags && flags->count) || tess_pickled_length(part))
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "it is a negated or conjugate view, or one of a storage's part");
    tess_shape strides;
    int64_t offset = 0;
    if (!view->type || !view->key || !tess_pickled_size(tess_pickled_item(arguments, 1), &offset) ||
        !tess_pickled_shape(size, &view->shape) || tess_shape_numel(&view->shape) < 0 ||
        !tess_pickled_shape(tess_pickled_item(arguments, 3), &strides) ||
        strides.ndim != view->shape.ndim) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "it is not a plain tensor");
    }
    /* Any number beyond this leads outside every file. */
    const int64_t most = INT64_MAX / 2, scale = 1 + view->type->paired;
    if (view->type->paired) view->shape.dims[view->shape.ndim++] = 2;
    view->box = tess_box_whole(&view->shape);
    view->box.offset = tess_min(offset, most) * scale;
    for (int64_t d = 0; d < strides.ndim; d++)
        view->box.stride[d] = view->box.size[d] > 1 ? tess_min(strides.dims[d], most) * scale : 1;
    return TESS_OK;
}

tess_status tess_torch_find_storage(const tess_zip *zip, const char *key,
                                    tess_zip_record *storage) {
    char name[64];
    snprintf(name, sizeof name, "data/%s", key);
    return required(tess_zip_find(zip, name, storage));
}

tess_status tess_torch_place(const tess_torch_view *view, const tess_zip_record *storage,
                             tess_file_chunk *chunk) {
    if (tess_shape_numel(&view->shape) &&
        !fits_storage(&view->box, storage->bytes / (int64_t)tess_dtype_bytes(view->type->dtype))) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "a piece reaches past its %" PRId64 " bytes of storage",
                         storage->bytes);
    }
    *chunk = (tess_file_chunk){
        .box = view->box,
        .file = chunk->file,
        .position = storage->position,
        .crc = {.bytes = storage->crc ? storage->bytes : 0, .expected = storage->crc}};
    return TESS_OK;
}

static tess_status place_piece(const tess_zip *zip, const tess_pickled *tensor, tess_dtype dtype,
                               tess_file_chunk *chunk) {
    tess_torch_view view;
    const tess_status status = tess_torch_view_of(tensor, &view);
    if (status == TESS_ERR_NOT_FOUND)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "a piece is not a plain tensor");
    TESS_TRY(status);
    tess_shape expected = {.ndim = chunk->box.ndim};
    memcpy(expected.dims, chunk->box.size, sizeof expected.dims);
    if (view.type->dtype != dtype || !tess_shape_equal(&view.shape, &expected)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "a piece is %s %s, but .metadata says %s %s",
                         tess_dtype_name(view.type->dtype), tess_shape_format(&view.shape).text,
                         tess_dtype_name(dtype), tess_shape_format(&expected).text);
    }
    memcpy(view.box.start, chunk->box.start, sizeof view.box.start);
    tess_zip_record storage;
    TESS_TRY(tess_torch_find_storage(zip, view.key, &storage));
    return tess_torch_place(&view, &storage, chunk);
}

tess_status tess_torch_unwrap(const tess_io_file *file, tess_dtype dtype, tess_file_chunk *chunk) {
    tess_zip zip;
    tess_pickle pickle = {0};
    tess_status status;
    TESS_TRY_GOTO(tess_zip_open(file, chunk->position, chunk->wrapper_bytes, &zip));
    TESS_TRY_GOTO(tess_torch_read_pickle(&zip, MAX_TENSOR_PICKLE_BYTES, &pickle));
    status = place_piece(&zip, pickle.root, dtype, chunk);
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
static tess_status to_value(const tess_pickled *node, int64_t *budget, tess_value *value,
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
    tess_status status = put_json(holder, NULL, node, 0, budget);
    if (status == TESS_OK) status = tess_json_format(json_array_get(holder, 0), 0, text);
    if (status == TESS_OK) *value = tess_text_value(*text, strlen(*text));
    json_decref(holder);
    return status;
}

tess_status tess_torch_add_plain(const tess_pickled *node, int64_t *budget, const char *name,
                                 tess_catalog *catalog) {
    tess_value value = {0};
    char *text = NULL;
    tess_status status = to_value(node, budget, &value, &text);
    if (!text) *budget -= value.bytes;
    if (status == TESS_OK && value.bytes > TESS_FILE_MAX_VALUE_BYTES) status = TESS_ERR_UNSUPPORTED;
    if (status == TESS_OK) status = tess_catalog_add_value(catalog, name, TESS_EVERY_RANK, &value);
    free(text);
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
    int64_t budget = tess_min(4 * bytes, MAX_DECODED_BYTES);
    status = tess_torch_read_pickle(&zip, MAX_DECODED_BYTES, &pickle);
    if (status == TESS_OK) status = tess_torch_add_plain(pickle.root, &budget, name, catalog);
    if (status != TESS_ERR_UNSUPPORTED) goto cleanup;
    status = read_archive(&zip, &value, &data);
    if (status == TESS_OK) status = tess_catalog_add_value(catalog, name, TESS_EVERY_RANK, &value);
cleanup:
    free(data);
    tess_pickle_clear(&pickle);
    tess_zip_close(&zip);
    return status;
}
