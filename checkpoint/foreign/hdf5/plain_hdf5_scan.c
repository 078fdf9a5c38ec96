#include "checkpoint/foreign/hdf5/plain_hdf5.h"

#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"
#include <stdio.h>
#include <stdlib.h>

#define MAX_LISTED_NUMBERS 4096

typedef struct scan {
    tess_catalog *catalog;
    json_t *by_address, *by_path; /* both give a tensor's id */
    json_t *soft_links;           /* path -> the path that it names */
    json_t *values;               /* their names so far */
    json_t *unentered;            /* groups with links, none of which has been visited */
    const char *path;             /* whose attributes are being visited */
    tess_status status;
} scan;

static tess_dtype float_dtype(hid_t type) {
    static const struct {
        size_t bytes, mantissa_bits;
        tess_dtype dtype;
    } known[] = {{8, 52, TESS_F64},
                 {4, 23, TESS_F32},
                 {2, 10, TESS_F16},
                 {2, 7, TESS_BF16},
                 {1, 2, TESS_F8_E5M2}};
    size_t sign_at, exponent_at, exponent_bits, mantissa_at, mantissa_bits;
    if (H5Tget_fields(type, &sign_at, &exponent_at, &exponent_bits, &mantissa_at, &mantissa_bits) <
        0) {
        return TESS_DTYPE_DEFAULT;
    }
    for (size_t i = 0; i < TESS_COUNT_OF(known); i++) {
        const size_t bits = 8 * known[i].bytes;
        if (H5Tget_size(type) == known[i].bytes && mantissa_bits == known[i].mantissa_bits &&
            mantissa_at == 0 && sign_at == bits - 1 && exponent_bits == bits - 1 - mantissa_bits &&
            H5Tget_ebias(type) == ((size_t)1 << (exponent_bits - 1)) - 1) {
            return known[i].dtype;
        }
    }
    return TESS_DTYPE_DEFAULT;
}

static tess_dtype integer_dtype(hid_t type) {
    const bool is_signed = H5Tget_sign(type) == H5T_SGN_2;
    switch (H5Tget_size(type)) {
    case 1: return is_signed ? TESS_I8 : TESS_U8;
    case 2: return is_signed ? TESS_I16 : TESS_U16;
    case 4: return is_signed ? TESS_I32 : TESS_U32;
    case 8: return is_signed ? TESS_I64 : TESS_U64;
    default: return TESS_DTYPE_DEFAULT;
    }
}

tess_dtype tess_plain_hdf5_dtype(hid_t type, hid_t *memory) {
    const H5T_class_t kind = H5Tget_class(type);
    tess_dtype dtype = TESS_DTYPE_DEFAULT;
    if (kind == H5T_FLOAT) dtype = float_dtype(type);
    if (kind == H5T_INTEGER || kind == H5T_ENUM) dtype = integer_dtype(type);
    /* This is how h5py writes numpy's bool. */
    if (kind == H5T_ENUM && dtype == TESS_I8 && H5Tget_nmembers(type) == 2 &&
        H5Tget_member_index(type, "FALSE") >= 0 && H5Tget_member_index(type, "TRUE") >= 0) {
        dtype = TESS_BOOL;
    }
    if (!dtype || !memory) return dtype;
    /* A float is read as its own type in our byte order, so that no bit of it changes. */
    *memory = kind == H5T_FLOAT ? H5Tcopy(type) : H5Tget_native_type(type, H5T_DIR_ASCEND);
    if (kind == H5T_FLOAT) H5Tset_order(*memory, H5T_ORDER_LE);
    if (H5Tget_size(*memory) == tess_dtype_bytes(dtype)) return dtype;
    return TESS_DTYPE_DEFAULT;
}

/* Keras stores what NumPy lacks as opaque bytes with the attribute "dtype". */
static tess_dtype labelled_dtype(hid_t dataset) {
    static const char *const labels[] = {
        [TESS_BF16] = "bfloat16", [TESS_F8_E4M3] = "float8_e4m3fn", [TESS_F8_E5M2] = "float8_e5m2"};
    const hid_t attribute = H5Aopen(dataset, "dtype", H5P_DEFAULT);
    const hid_t type = H5Aget_type(attribute), space = H5Aget_space(attribute);
    char fixed[32] = "", *variable = NULL;
    if (H5Tget_class(type) == H5T_STRING && H5Sget_simple_extent_npoints(space) == 1 &&
        H5Tget_size(type) < sizeof fixed) {
        H5Aread(attribute, type, H5Tis_variable_str(type) > 0 ? (void *)&variable : fixed);
    }
    tess_dtype dtype = TESS_DTYPE_DEFAULT;
    for (size_t i = 0; i < TESS_COUNT_OF(labels); i++) {
        if (labels[i] && strcmp(labels[i], variable ? variable : fixed) == 0) dtype = (tess_dtype)i;
    }
    H5free_memory(variable);
    tess_plain_hdf5_close(space);
    tess_plain_hdf5_close(type);
    tess_plain_hdf5_close(attribute);
    return dtype;
}

/* As h5py writes it. */
static bool is_complex64(hid_t type) {
    const hid_t complex = H5Tcreate(H5T_COMPOUND, 8);
    const bool same = H5Tinsert(complex, "r", 0, H5T_IEEE_F32LE) >= 0 &&
                      H5Tinsert(complex, "i", 4, H5T_IEEE_F32LE) >= 0 &&
                      H5Tequal(type, complex) > 0;
    tess_plain_hdf5_close(complex);
    return same;
}

tess_foreign_type tess_plain_hdf5_dataset_type(hid_t dataset, hid_t type, hid_t *memory) {
    const H5T_class_t kind = H5Tget_class(type);
    tess_foreign_type found = {0};
    if (kind == H5T_OPAQUE) found.dtype = labelled_dtype(dataset);
    if (kind == H5T_COMPOUND && is_complex64(type))
        found = (tess_foreign_type){TESS_U64, "complex64"};
    if (tess_dtype_bytes(found.dtype) != H5Tget_size(type))
        return (tess_foreign_type){.dtype = tess_plain_hdf5_dtype(type, memory)};
    if (memory) *memory = H5Tcopy(type);
    return found;
}

/* A dataset or an attribute, open. */
typedef struct item {
    hid_t id, type, space;
    bool is_attribute;
} item;

static tess_status read_item(const item *it, hid_t memory, void *data) {
    const herr_t result = it->is_attribute
                              ? H5Aread(it->id, memory, data)
                              : H5Dread(it->id, memory, H5S_ALL, H5S_ALL, H5P_DEFAULT, data);
    return result < 0 ? tess_plain_hdf5_fail("cannot read it") : TESS_OK;
}

static tess_status skip(scan *s, const char *path, const char *reason) {
    return tess_catalog_skip(s->catalog, path, false,
                             TESS_FAIL(TESS_ERR_UNSUPPORTED, "%s", reason));
}

static tess_status check_name(const char *name) {
    const size_t bytes = strlen(name);
    if (bytes && bytes <= TESS_FILE_MAX_NAME_BYTES && tess_text_is_utf8(name, bytes))
        return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "its path is not UTF-8 of at most %d bytes",
                     TESS_FILE_MAX_NAME_BYTES);
}

/* An attribute may have the path of a dataset, or a name that a catalog does not take. */
static tess_status add_value(scan *s, const char *name, const tess_value *value) {
    if (json_object_get(s->values, name))
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "another attribute or string has the same path");
    TESS_TRY(check_name(name));
    TESS_TRY(tess_json_put(s->values, name, json_true()));
    return tess_catalog_add_value(s->catalog, name, TESS_EVERY_RANK, value);
}

/* Tessera has no enumerations, so their numbers are kept and their labels are not. */
static tess_status note_labels(scan *s, const char *path, hid_t type) {
    if (H5Tget_class(type) != H5T_ENUM || tess_plain_hdf5_dtype(type, NULL) == TESS_BOOL)
        return TESS_OK;
    char *name = NULL;
    TESS_TRY(tess_string_format(&name, "%s (labels)", path));
    const tess_status status = skip(s, name, "only an enumeration's numbers are kept");
    free(name);
    return status;
}

static tess_status add_string(scan *s, const char *name, const item *it) {
    const bool variable = H5Tis_variable_str(it->type) > 0;
    const size_t bytes = H5Tget_size(it->type);
    if (bytes > TESS_FILE_MAX_VALUE_BYTES)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "the string is too long");
    char *text = NULL;
    if (!variable) TESS_TRY(TESS_NEW(text, bytes + 1));
    tess_status status = read_item(it, it->type, variable ? (void *)&text : text);
    if (status == TESS_OK) {
        /* Padding is only what ends the string: NumPy's bytes may have NULs inside. */
        const bool padded = !variable && H5Tget_strpad(it->type) == H5T_STR_NULLPAD;
        size_t length = text ? strlen(text) : 0;
        for (size_t i = length; padded && i < bytes; i++) length = text[i] ? i + 1 : length;
        const tess_value value = tess_text_value(text, length);
        status = add_value(s, name, &value);
    }
    if (variable) {
        H5free_memory(text);
    } else {
        free(text);
    }
    return status;
}

/* Several numbers become the text of a JSON list. */
static tess_status add_list(scan *s, const char *name, const void *data, tess_dtype dtype,
                            int64_t count) {
    json_t *list = json_array();
    char *text = NULL;
    tess_status status;
    for (int64_t i = 0; i < count; i++) {
        double real = 0;
        int64_t integer = 0;
        TESS_TRY_GOTO(tess_host_cast(&real, TESS_F64, tess_element(data, dtype, i), dtype, 1));
        TESS_TRY_GOTO(tess_host_cast(&integer, TESS_I64, tess_element(data, dtype, i), dtype, 1));
        if (real - real != 0) {
            status = TESS_FAIL(TESS_ERR_UNSUPPORTED, "a list of numbers that are not all finite");
            goto cleanup;
        }
        TESS_TRY_GOTO(tess_json_put(
            list, NULL, tess_dtype_is_float(dtype) ? json_real(real) : json_integer(integer)));
    }
    TESS_TRY_GOTO(tess_json_format(list, 0, &text));
    const tess_value value = tess_text_value(text, strlen(text));
    status = add_value(s, name, &value);
cleanup:
    free(text);
    json_decref(list);
    return status;
}

static tess_status add_numbers(scan *s, const char *name, const item *it) {
    const int64_t count = H5Sget_simple_extent_npoints(it->space);
    const int ndim = H5Sget_simple_extent_ndims(it->space);
    hid_t memory = H5I_INVALID_HID;
    const tess_dtype dtype = tess_plain_hdf5_dtype(it->type, &memory);
    uint64_t *data = NULL;
    tess_status status;
    if (!dtype || ndim > 1 || count < (ndim == 0) || count > MAX_LISTED_NUMBERS) {
        status = TESS_FAIL(TESS_ERR_UNSUPPORTED,
                           "it is not a string, a number or a short list of numbers");
        goto cleanup;
    }
    TESS_TRY_GOTO(TESS_NEW(data, count + 1));
    TESS_TRY_GOTO(read_item(it, memory, data));
    for (int64_t i = 0; dtype == TESS_U64 && i < count; i++) {
        if (data[i] > INT64_MAX)
            TESS_TRY_GOTO(TESS_FAIL(TESS_ERR_UNSUPPORTED, "%" PRIu64 " is over 2^63 - 1", data[i]));
    }
    TESS_TRY_GOTO(note_labels(s, name, it->type));
    if (ndim == 1) {
        status = add_list(s, name, data, dtype, count);
        goto cleanup;
    }
    tess_value value = {.kind = tess_dtype_is_float(dtype) ? TESS_VALUE_FLOAT : TESS_VALUE_INT};
    TESS_TRY_GOTO(tess_host_cast(&value.real, TESS_F64, data, dtype, 1));
    TESS_TRY_GOTO(tess_host_cast(&value.integer, TESS_I64, data, dtype, 1));
    status = add_value(s, name, &value);
cleanup:
    free(data);
    tess_plain_hdf5_close(memory);
    return status;
}

static bool is_one_string(const item *it) {
    return H5Tget_class(it->type) == H5T_STRING && H5Sget_simple_extent_npoints(it->space) == 1;
}

static herr_t visit_attribute(hid_t object, const char *attribute, const H5A_info_t *info,
                              void *context) {
    (void)info;
    scan *s = context;
    char *name = NULL;
    s->status = tess_string_format(&name, "%s%s%s", s->path, *s->path ? "/" : "", attribute);
    if (s->status != TESS_OK) return -1;
    item it = {.id = H5Aopen(object, attribute, H5P_DEFAULT), .is_attribute = true};
    tess_status status = it.id < 0 ? tess_plain_hdf5_fail("cannot open it") : TESS_OK;
    it.type = H5Aget_type(it.id);
    it.space = H5Aget_space(it.id);
    if (status == TESS_OK)
        status = is_one_string(&it) ? add_string(s, name, &it) : add_numbers(s, name, &it);
    s->status = tess_catalog_skip(s->catalog, name, false, status);
    tess_plain_hdf5_close(it.space);
    tess_plain_hdf5_close(it.type);
    tess_plain_hdf5_close(it.id);
    free(name);
    return s->status == TESS_OK ? 0 : -1;
}

static tess_status add_attributes(scan *s, hid_t object, const char *path) {
    s->path = path;
    if (H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, NULL, visit_attribute, s) >= 0)
        return TESS_OK;
    return s->status != TESS_OK ? s->status : tess_plain_hdf5_fail("cannot list attributes");
}

static tess_status check_storage(hid_t dataset) {
    const hid_t properties = H5Dget_create_plist(dataset);
    if (properties < 0) return tess_plain_hdf5_fail("cannot read its properties");
    tess_status status = TESS_OK;
    if (H5Pget_layout(properties) == H5D_VIRTUAL || H5Pget_external_count(properties) > 0) {
        status = TESS_FAIL(TESS_ERR_UNSUPPORTED, "its data is in other files");
    }
    for (int i = 0; status == TESS_OK && i < H5Pget_nfilters(properties); i++) {
        char name[64] = "";
        const H5Z_filter_t filter =
            H5Pget_filter2(properties, (unsigned)i, NULL, NULL, NULL, sizeof name - 1, name, NULL);
        if (H5Zfilter_avail(filter) > 0) continue;
        status =
            TESS_FAIL(TESS_ERR_UNSUPPORTED,
                      "it needs the HDF5 filter %d (%s), which is not installed", filter, name);
    }
    H5Pclose(properties);
    return status;
}

static tess_status add_tensor(scan *s, const char *path, const char *address, const item *it) {
    const tess_foreign_type type = tess_plain_hdf5_dataset_type(it->id, it->type, NULL);
    const int ndim = H5Sget_simple_extent_ndims(it->space);
    if (!type.dtype || ndim < 0 || H5Sget_simple_extent_type(it->space) == H5S_NULL) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "it is not an array of plain numbers");
    }
    if (ndim > TESS_MAX_DIMS) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "it has %d dimensions; the limit is %d", ndim,
                         TESS_MAX_DIMS);
    }
    hsize_t dims[TESS_MAX_DIMS] = {0};
    H5Sget_simple_extent_dims(it->space, dims, NULL);
    tess_shape shape = {.ndim = ndim};
    for (int d = 0; d < ndim; d++) shape.dims[d] = (int64_t)dims[d];
    const int64_t id = s->catalog->info.tensor_count;
    TESS_TRY(tess_catalog_add_foreign(s->catalog, path, type, &shape));
    TESS_TRY(note_labels(s, path, it->type));
    TESS_TRY(tess_json_put(s->by_address, address, json_integer(id)));
    return tess_json_put(s->by_path, path, json_integer(id));
}

static tess_status add_dataset(scan *s, const char *path, const char *address, hid_t dataset) {
    /* First, since even asking for a virtual dataset's extents may open its sources. */
    TESS_TRY(check_storage(dataset));
    const item it = {dataset, H5Dget_type(dataset), H5Dget_space(dataset), false};
    const tess_status status =
        is_one_string(&it) ? add_string(s, path, &it) : add_tensor(s, path, address, &it);
    tess_plain_hdf5_close(it.space);
    tess_plain_hdf5_close(it.type);
    return status;
}

static tess_status add_alias(scan *s, const char *path, json_t *id) {
    TESS_TRY(tess_json_put(s->by_path, path, json_incref(id)));
    return tess_catalog_add_alias(s->catalog, path,
                                  s->catalog->tensors[json_integer_value(id)].stored.name);
}

/* HDF5 enters a group only under the first of its names. A name is kept by what lies below it. */
static tess_status note_group(scan *s, const char *path, hid_t group) {
    H5G_info_t info;
    if (H5Gget_info(group, &info) < 0) return tess_plain_hdf5_fail("cannot list it");
    const int64_t before = s->catalog->info.value_count + s->catalog->info.skipped_count;
    TESS_TRY(add_attributes(s, group, path));
    if (info.nlinks) return tess_json_put(s->unentered, path, json_true());
    const bool bare = before == s->catalog->info.value_count + s->catalog->info.skipped_count;
    return bare ? skip(s, path, "it is an empty group") : TESS_OK;
}

static tess_status add_hard_link(scan *s, hid_t file, const char *path, const H5L_info_t *info) {
    /* An address up to HDF5 1.10, and since then a token that starts with one. */
    char address[24];
    snprintf(address, sizeof address, "%" PRIx64, tess_little_endian(&info->u, 8));
    json_t *known = json_object_get(s->by_address, address);
    if (known) return add_alias(s, path, known);
    const hid_t object = H5Oopen(file, path, H5P_DEFAULT);
    if (object < 0)
        return tess_catalog_skip(s->catalog, path, true, tess_plain_hdf5_fail("cannot open it"));
    const H5I_type_t kind = H5Iget_type(object);
    tess_status status =
        kind == H5I_GROUP ? note_group(s, path, object)
        : kind == H5I_DATASET
            ? tess_catalog_skip(s->catalog, path, true, add_dataset(s, path, address, object))
            : skip(s, path, "it is a named type");
    if (status == TESS_OK && kind != H5I_GROUP) status = add_attributes(s, object, path);
    H5Oclose(object);
    return status;
}

/* Soft links are resolved by name afterwards, since following one could lead out of the file. */
static tess_status note_soft_link(scan *s, hid_t file, const char *path) {
    char target[TESS_FILE_MAX_NAME_BYTES + 2] = "";
    if (H5Lget_val(file, path, target, sizeof target - 1, H5P_DEFAULT) < 0) {
        return tess_plain_hdf5_fail("cannot read a link");
    }
    const char *slash = strrchr(path, '/');
    const int group_bytes = slash && target[0] != '/' ? (int)(slash + 1 - path) : 0;
    char full[2 * sizeof target];
    snprintf(full, sizeof full, "%.*s%s", group_bytes, path, target + (target[0] == '/'));
    return tess_json_put(s->soft_links, path, json_string_nocheck(full));
}

static herr_t visit_link(hid_t file, const char *path, const H5L_info_t *info, void *context) {
    scan *s = context;
    const char *slash = strrchr(path, '/');
    if (slash) json_object_deln(s->unentered, path, (size_t)(slash - path));
    if (check_name(path) != TESS_OK) {
        s->status = tess_catalog_skip(s->catalog, path, true, TESS_ERR_UNSUPPORTED);
    } else if (info->type == H5L_TYPE_HARD) {
        s->status = add_hard_link(s, file, path, info);
    } else if (info->type == H5L_TYPE_SOFT) {
        s->status = note_soft_link(s, file, path);
    } else {
        s->status = skip(s, path, "it is a link to another file");
    }
    return s->status == TESS_OK ? 0 : -1;
}

static tess_status scan_file(scan *s, hid_t file) {
    TESS_TRY(add_attributes(s, file, ""));
    if (H5Lvisit(file, H5_INDEX_NAME, H5_ITER_INC, visit_link, s) < 0) {
        return s->status != TESS_OK ? s->status : tess_plain_hdf5_fail("cannot list the file");
    }
    const char *path;
    json_t *target;
    json_object_foreach(s->soft_links, path, target) {
        json_t *id = json_object_get(s->by_path, json_string_value(target));
        TESS_TRY(id ? add_alias(s, path, id) : skip(s, path, "it is a link, and not to a tensor"));
    }
    json_object_foreach(s->unentered, path, target) {
        TESS_TRY(skip(s, path, "it is another name for a group"));
    }
    return TESS_OK;
}

tess_status tess_plain_hdf5_scan(hid_t file, tess_catalog *catalog) {
    scan s = {catalog, json_object(), json_object(), json_object(), json_object(), json_object(),
              "",      TESS_OK};
    const tess_status status = scan_file(&s, file);
    json_decref(s.by_address);
    json_decref(s.by_path);
    json_decref(s.soft_links);
    json_decref(s.values);
    json_decref(s.unentered);
    return status;
}
