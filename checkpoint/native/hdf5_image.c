#include "checkpoint/native/hdf5_image.h"

#include <stdio.h>

enum { DATASET_ALIGNMENT = 64, IMAGE_INCREMENT = 512, CACHE_BYTES = 128 << 10 };

static herr_t describe_error(unsigned depth, const H5E_error2_t *error, void *user) {
    (void)user;
    if (depth == 0) tess_error_set(TESS_ERR_IO, "HDF5 failed: %s", error->desc);
    return 0;
}

tess_status tess_hdf5_check(int64_t result) {
    if (result >= 0) return TESS_OK;
    tess_error_set(TESS_ERR_IO, "HDF5 failed");
    H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, describe_error, NULL);
    return TESS_ERR_IO;
}

bool tess_hdf5_is_thread_safe(void) {
    hbool_t safe = false;
    return H5is_library_threadsafe(&safe) >= 0 && safe;
}

static hid_t small_float(size_t bytes, size_t mantissa_bits) {
    const size_t sign = 8 * bytes - 1, exponent_bits = sign - mantissa_bits;
    const hid_t type = H5Tcopy(H5T_IEEE_F32LE);
    if (H5Tset_fields(type, sign, mantissa_bits, exponent_bits, 0, mantissa_bits) < 0 ||
        H5Tset_precision(type, 8 * bytes) < 0 || H5Tset_size(type, bytes) < 0 ||
        H5Tset_ebias(type, ((size_t)1 << (exponent_bits - 1)) - 1) < 0) {
        H5Tclose(type);
        return H5I_INVALID_HID;
    }
    return type;
}

/* The enumeration that h5py presents as bool. */
static hid_t boolean(void) {
    const hid_t type = H5Tenum_create(H5T_STD_I8LE);
    const int8_t no = 0, yes = 1;
    if (H5Tenum_insert(type, "FALSE", &no) < 0 || H5Tenum_insert(type, "TRUE", &yes) < 0) {
        H5Tclose(type);
        return H5I_INVALID_HID;
    }
    return type;
}

static hid_t make_type(tess_dtype dtype) {
    switch (dtype) {
    case TESS_F32: return H5Tcopy(H5T_IEEE_F32LE);
    case TESS_F64: return H5Tcopy(H5T_IEEE_F64LE);
    case TESS_BF16: return small_float(2, 7);
    case TESS_F16: return small_float(2, 10);
    case TESS_F8_E5M2: return small_float(1, 2);
    case TESS_I8: return H5Tcopy(H5T_STD_I8LE);
    case TESS_I16: return H5Tcopy(H5T_STD_I16LE);
    case TESS_I32: return H5Tcopy(H5T_STD_I32LE);
    case TESS_I64: return H5Tcopy(H5T_STD_I64LE);
    case TESS_U16: return H5Tcopy(H5T_STD_U16LE);
    case TESS_U32: return H5Tcopy(H5T_STD_U32LE);
    case TESS_U64: return H5Tcopy(H5T_STD_U64LE);
    case TESS_BOOL: return boolean();
    default: return H5Tcopy(H5T_STD_U8LE); /* also e4m3, whose top binade HDF5 would misread */
    }
}

tess_status tess_image_type(tess_image *image, tess_dtype dtype, hid_t *type) {
    if (image->types[dtype] <= 0) image->types[dtype] = make_type(dtype);
    *type = image->types[dtype];
    return tess_hdf5_check(*type);
}

tess_status tess_image_space(const tess_shape *shape, hid_t *space) {
    hsize_t dims[TESS_MAX_DIMS];
    for (int64_t d = 0; d < shape->ndim; d++) dims[d] = (hsize_t)shape->dims[d];
    *space = shape->ndim ? H5Screate_simple((int)shape->ndim, dims, NULL) : H5Screate(H5S_SCALAR);
    return tess_hdf5_check(*space);
}

tess_status tess_image_attribute(hid_t object, const char *name, const tess_value *value) {
    tess_status status;
    hid_t attribute = H5I_INVALID_HID;
    const hid_t space = H5Screate(H5S_SCALAR);
    const bool text = value->kind == TESS_VALUE_STRING, whole = value->kind == TESS_VALUE_INT;
    const hid_t number = whole ? H5T_STD_I64LE : H5T_IEEE_F64LE;
    const hid_t type = H5Tcopy(text ? H5T_C_S1 : number);
    const void *data = whole ? (const void *)&value->integer : &value->real;
    if (text) {
        data = value->bytes ? value->data : "";
        TESS_TRY_GOTO(tess_hdf5_check(H5Tset_size(type, (size_t)tess_max(1, value->bytes))));
        TESS_TRY_GOTO(tess_hdf5_check(H5Tset_strpad(type, H5T_STR_NULLPAD)));
        TESS_TRY_GOTO(tess_hdf5_check(H5Tset_cset(type, H5T_CSET_UTF8)));
    }
    attribute = H5Acreate2(object, name, type, space, H5P_DEFAULT, H5P_DEFAULT);
    TESS_TRY_GOTO(tess_hdf5_check(attribute));
    status = tess_hdf5_check(H5Awrite(attribute, type, data));
cleanup:
    if (attribute >= 0) H5Aclose(attribute);
    H5Tclose(type);
    H5Sclose(space);
    return status;
}

tess_status tess_image_dataset(tess_image *image, const char *path, tess_dtype dtype,
                               const tess_shape *shape, hid_t properties, int64_t *offset) {
    tess_status status;
    hid_t type, space;
    TESS_TRY(tess_image_type(image, dtype, &type));
    TESS_TRY(tess_image_space(shape, &space));
    const hid_t dataset =
        H5Dcreate2(image->file, path, type, space, image->links, properties, H5P_DEFAULT);
    TESS_TRY_GOTO(tess_hdf5_check(dataset));
    if (dtype == TESS_F8_E4M3) {
        const char *name = tess_dtype_name(dtype);
        const tess_value value = {TESS_VALUE_STRING, .data = name, .bytes = (int64_t)strlen(name)};
        TESS_TRY_GOTO(tess_image_attribute(dataset, "dtype", &value));
    }
    if (offset) *offset = H5Dget_storage_size(dataset) ? (int64_t)H5Dget_offset(dataset) : 0;
cleanup:
    if (dataset >= 0) H5Dclose(dataset);
    H5Sclose(space);
    return tess_error_wrap(status, "dataset %s", path);
}

/* HDF5's memory driver keeps the file in a buffer that these callbacks take over. */
static void *resize_buffer(void *buffer, size_t bytes, H5FD_file_image_op_t operation, void *user) {
    (void)operation;
    tess_skeleton *skeleton = user;
    char *resized = H5resize_memory(buffer, bytes);
    if (resized) {
        skeleton->image = resized;
        skeleton->image_bytes = (int64_t)bytes;
    }
    return resized;
}

static herr_t keep_buffer(void *buffer, H5FD_file_image_op_t operation, void *user) {
    (void)buffer, (void)operation, (void)user;
    return 0;
}

static void *share_user(void *user) {
    return user;
}

static herr_t keep_user(void *user) {
    (void)user;
    return 0;
}

/* A cached dataset takes some 10 KiB of memory, but counts only as its 300 bytes in the file. */
static bool limit_cache(hid_t access) {
    H5AC_cache_config_t cache = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};
    if (H5Pget_mdc_config(access, &cache) < 0) return false;
    cache.set_initial_size = true;
    cache.initial_size = cache.min_size = cache.max_size = CACHE_BYTES;
    cache.incr_mode = H5C_incr__off;
    cache.flash_incr_mode = H5C_flash_incr__off;
    cache.decr_mode = H5C_decr__off;
    return H5Pset_mdc_config(access, &cache) >= 0;
}

/* The gaps that alignment leaves are not tracked, or each small dataset would search them all. */
static tess_status create_file(int64_t metadata_bytes, tess_skeleton *skeleton, hid_t *file) {
    H5FD_file_image_callbacks_t callbacks = {.image_realloc = resize_buffer,
                                             .image_free = keep_buffer,
                                             .udata_copy = share_user,
                                             .udata_free = keep_user,
                                             .udata = skeleton};
    /* HDF5 tells memory files apart by name, and first looks for one on disk, where none can be. */
    char name[64];
    snprintf(name, sizeof name, "/dev/null/tessera-%p", (void *)skeleton);
    const hid_t creation = H5Pcreate(H5P_FILE_CREATE), access = H5Pcreate(H5P_FILE_ACCESS);
    const bool ready = H5Pset_userblock(creation, sizeof(tess_header)) >= 0 &&
                       H5Pset_obj_track_times(creation, false) >= 0 &&
                       H5Pset_file_space_strategy(creation, H5F_FSPACE_STRATEGY_FSM_AGGR, false,
                                                  DATASET_ALIGNMENT) >= 0 &&
                       limit_cache(access) &&
                       H5Pset_fapl_core(access, IMAGE_INCREMENT, false) >= 0 &&
                       H5Pset_file_image_callbacks(access, &callbacks) >= 0 &&
                       H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V110) >= 0 &&
                       H5Pset_alignment(access, 1, DATASET_ALIGNMENT) >= 0 &&
                       H5Pset_small_data_block_size(access, 0) >= 0 &&
                       H5Pset_meta_block_size(access, (hsize_t)metadata_bytes) >= 0;
    *file = ready ? H5Fcreate(name, H5F_ACC_TRUNC, creation, access) : H5I_INVALID_HID;
    const tess_status status = tess_hdf5_check(*file);
    H5Pclose(creation);
    H5Pclose(access);
    return status;
}

static tess_status build_once(tess_image_function *populate, void *user, int64_t metadata_bytes,
                              H5D_alloc_time_t allocation, tess_skeleton *skeleton) {
    tess_status status;
    tess_image image = {H5I_INVALID_HID, H5Pcreate(H5P_LINK_CREATE), H5Pcreate(H5P_DATASET_CREATE)};
    const bool ready = H5Pset_create_intermediate_group(image.links, 1) >= 0 &&
                       H5Pset_char_encoding(image.links, H5T_CSET_UTF8) >= 0 &&
                       H5Pset_alloc_time(image.contiguous, allocation) >= 0 &&
                       H5Pset_fill_time(image.contiguous, H5D_FILL_TIME_NEVER) >= 0 &&
                       H5Pset_obj_track_times(image.contiguous, false) >= 0;
    TESS_TRY_GOTO(tess_hdf5_check(ready ? 0 : -1));
    TESS_TRY_GOTO(create_file(metadata_bytes, skeleton, &image.file));
    TESS_TRY_GOTO(populate(&image, user));
    hsize_t file_bytes = 0;
    TESS_TRY_GOTO(tess_hdf5_check(H5Fget_filesize(image.file, &file_bytes)));
    skeleton->header.file_bytes = (int64_t)file_bytes;
cleanup:
    for (int i = 0; i < TESS_REGION_COUNT; i++) {
        if (image.types[i] > 0) H5Tclose(image.types[i]);
    }
    H5Pclose(image.contiguous);
    H5Pclose(image.links);
    if (image.file >= 0 && H5Fclose(image.file) < 0 && status == TESS_OK) {
        status = tess_hdf5_check(-1);
    }
    skeleton->header.file_bytes = tess_max(skeleton->header.file_bytes, skeleton->image_bytes);
    return status;
}

/* Ends the file where its superblock says. An HDF5 program that opens it for writing cuts it to
 * that length even if it changes nothing, and the file must not then count as truncated. */
static tess_status trim(tess_skeleton *skeleton) {
    enum { VERSION_AT = 8, END_AT = 28 }; /* in a superblock of version 2 or 3 */
    const char *superblock = skeleton->image + sizeof(tess_header);
    int64_t end;
    memcpy(&end, superblock + END_AT, sizeof end);
    if (superblock[VERSION_AT] < 2 || end <= (int64_t)sizeof(tess_header) ||
        end > skeleton->header.file_bytes) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "HDF5 wrote a superblock of an unknown kind");
    }
    skeleton->header.file_bytes = end;
    skeleton->image_bytes = tess_min(skeleton->image_bytes, end);
    return TESS_OK;
}

static tess_status build(tess_image_function *populate, void *user, bool large,
                         tess_skeleton *skeleton) {
    int64_t metadata_bytes = 2048;
    if (large) {
        TESS_TRY(build_once(populate, user, metadata_bytes, H5D_ALLOC_TIME_LATE, skeleton));
        metadata_bytes = skeleton->header.file_bytes + skeleton->header.file_bytes / 8;
        tess_skeleton_free(skeleton);
    }
    TESS_TRY(build_once(populate, user, metadata_bytes, H5D_ALLOC_TIME_EARLY, skeleton));
    return trim(skeleton);
}

tess_status tess_image_build(tess_image_function *populate, void *user, bool large,
                             tess_skeleton *skeleton) {
    tess_status status = TESS_OK;
    H5E_BEGIN_TRY {
        status = build(populate, user, large, skeleton);
    }
    H5E_END_TRY
    return status;
}

void tess_skeleton_free(tess_skeleton *skeleton) {
    if (skeleton->image) H5free_memory(skeleton->image);
    skeleton->image = NULL;
    skeleton->image_bytes = 0;
}
