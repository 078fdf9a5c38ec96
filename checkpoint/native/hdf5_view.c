#include "checkpoint/native/hdf5_view.h"

#include <math.h>
#include <stdio.h>

enum { MAX_ATTRIBUTES = 1024, MAX_ATTRIBUTE_BYTES = 60000 };

#define ESCAPED_GROUP TESS_HDF5_GROUP "/escaped/"

/* All names of tensors and aliases, sorted. */
typedef struct name_set {
    const char **names;
    int64_t count;
} name_set;

typedef struct dataset_path {
    char text[sizeof ESCAPED_GROUP + 3 * TESS_FILE_MAX_NAME_BYTES];
} dataset_path;

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static tess_status collect_names(const tess_manifest *manifest, name_set *set) {
    const int64_t tensor_count = tess_manifest_rows(manifest, TESS_TABLE_TENSORS);
    set->count = tensor_count + tess_manifest_rows(manifest, TESS_TABLE_ALIASES);
    TESS_TRY(TESS_NEW(set->names, set->count + 1));
    for (int64_t i = 0; i < tensor_count; i++) {
        set->names[i] = tess_manifest_tensor_name(manifest, i);
    }
    for (int64_t i = tensor_count; i < set->count; i++) {
        const tess_alias_row *row =
            tess_manifest_row(manifest, TESS_TABLE_ALIASES, i - tensor_count);
        set->names[i] = tess_manifest_name(manifest, row->name);
    }
    qsort(set->names, (size_t)set->count, sizeof *set->names, compare_names);
    return TESS_OK;
}

/* Zero if the second name lies in the group that the first would be; ordered like the set. */
static int compare_with_member(const void *key, const void *member) {
    const char *group = key, *name = *(const char *const *)member;
    const size_t length = strlen(group);
    const int order = strncmp(group, name, length);
    return order ? order : '/' - (unsigned char)name[length];
}

static bool needs_escape(const name_set *set, const char *name) {
    if (strncmp(name, TESS_HDF5_GROUP, strlen(TESS_HDF5_GROUP)) == 0) return true;
    for (const char *at = name;; at++) {
        const size_t length = strcspn(at, "/");
        if (length == 0 || (length == 1 && *at == '.')) return true;
        at += length;
        if (*at == '\0') break;
    }
    return bsearch(name, set->names, (size_t)set->count, sizeof *set->names, compare_with_member);
}

/* A tensor's path is its name, unless HDF5 would take that for something else: with "w/x" in the
 * checkpoint, "w" is a group. */
static void path_of(const name_set *set, const char *name, dataset_path *path) {
    if (!needs_escape(set, name)) {
        snprintf(path->text, sizeof path->text, "%s", name);
        return;
    }
    char *out = stpcpy(path->text, ESCAPED_GROUP);
    for (const char *at = name; *at; at++) {
        if (*at == '/' || *at == '%' || (*at == '.' && at == name)) {
            out += snprintf(out, sizeof "%XX", "%%%02X", *at);
        } else {
            *out++ = *at;
        }
    }
    *out = '\0';
}

static tess_status add_aliases(tess_image *image, const tess_manifest *manifest,
                               const name_set *set) {
    for (int64_t i = 0; i < tess_manifest_rows(manifest, TESS_TABLE_ALIASES); i++) {
        const tess_alias_row *row = tess_manifest_row(manifest, TESS_TABLE_ALIASES, i);
        dataset_path alias, target;
        path_of(set, tess_manifest_name(manifest, row->name), &alias);
        path_of(set, tess_manifest_tensor_name(manifest, row->tensor), &target);
        TESS_TRY(tess_hdf5_check(H5Lcreate_hard(image->file, target.text, image->file, alias.text,
                                                image->links, H5P_DEFAULT)));
    }
    return TESS_OK;
}

tess_status tess_view_add_plain(tess_image *image, tess_manifest *manifest) {
    tess_status status;
    name_set set;
    TESS_TRY(collect_names(manifest, &set));
    for (int64_t t = 0; t < tess_manifest_rows(manifest, TESS_TABLE_TENSORS); t++) {
        tess_tensor_row *row = tess_manifest_row(manifest, TESS_TABLE_TENSORS, t);
        const tess_tiling_row *tiling = tess_manifest_tiling(manifest, t);
        dataset_path path;
        path_of(&set, tess_manifest_name(manifest, row->name), &path);
        TESS_TRY_GOTO(tess_image_dataset(image, path.text, (tess_dtype)tiling->dtype,
                                         &tiling->shape, image->contiguous, &row->offset));
    }
    status = add_aliases(image, manifest, &set);
cleanup:
    free(set.names);
    return status;
}

tess_file_name tess_view_payload_path(tess_dtype dtype) {
    tess_file_name path;
    snprintf(path.text, sizeof path.text, TESS_HDF5_GROUP "/%s", tess_dtype_name(dtype));
    return path;
}

/* For each rank and type, a count of elements in its shard file. */
typedef hsize_t element_counts[TESS_REGION_COUNT];

static void count_elements(const tess_manifest *manifest, element_counts *totals) {
    for (int64_t t = 0; t < tess_manifest_rows(manifest, TESS_TABLE_TENSORS); t++) {
        const tess_tiling_row *tiling = tess_manifest_tiling(manifest, t);
        for (int64_t i = 0; i < tiling->box_count; i++) {
            tess_tile tile;
            tess_manifest_tile(manifest, tiling, i, &tile);
            totals[tile.rank][tiling->dtype] += (hsize_t)tess_box_numel(&tile.box);
        }
    }
}

/* Maps a box onto the next elements of its shard's flat dataset. */
static tess_status map_tile(hid_t properties, hid_t space, uint64_t id, tess_dtype dtype,
                            const tess_tile *tile, hsize_t total, hsize_t *used) {
    hsize_t start[TESS_MAX_DIMS], size[TESS_MAX_DIMS];
    for (int32_t d = 0; d < tile->box.ndim; d++) {
        start[d] = (hsize_t)tile->box.start[d];
        size[d] = (hsize_t)tile->box.size[d];
    }
    const hsize_t numel = (hsize_t)tess_box_numel(&tile->box);
    const hid_t source = H5Screate_simple(1, &total, NULL);
    const bool mapped =
        H5Sselect_hyperslab(source, H5S_SELECT_SET, used, NULL, &numel, NULL) >= 0 &&
        (tile->box.ndim == 0 ||
         H5Sselect_hyperslab(space, H5S_SELECT_SET, start, NULL, size, NULL) >= 0) &&
        H5Pset_virtual(properties, space, tess_shard_name(id, tile->rank).text,
                       tess_view_payload_path(dtype).text, source) >= 0;
    const tess_status status = tess_hdf5_check(mapped ? 0 : -1);
    H5Sclose(source);
    *used += numel;
    return status;
}

/* HDF5 reads the fill value, and reports nothing, where a shard file is missing. */
static tess_status fill_with_nan(tess_image *image, hid_t properties, tess_dtype dtype) {
    if (!tess_dtype_is_float(dtype)) return TESS_OK;
    const float nan = NAN;
    double fill;
    hid_t type;
    TESS_TRY(tess_host_cast(&fill, dtype, &nan, TESS_F32, 1));
    TESS_TRY(tess_image_type(image, dtype, &type));
    return tess_hdf5_check(H5Pset_fill_value(properties, type, &fill));
}

static tess_status add_virtual(tess_image *image, const tess_manifest *manifest,
                               const tess_tiling_row *tiling, const char *path,
                               element_counts *totals, element_counts *used) {
    const tess_dtype dtype = (tess_dtype)tiling->dtype;
    if (tiling->box_count == 0) {
        return tess_image_dataset(image, path, dtype, &tiling->shape, H5P_DEFAULT, NULL);
    }
    tess_status status;
    hid_t space;
    TESS_TRY(tess_image_space(&tiling->shape, &space));
    const hid_t properties = H5Pcreate(H5P_DATASET_CREATE);
    TESS_TRY_GOTO(tess_hdf5_check(H5Pset_obj_track_times(properties, false)));
    TESS_TRY_GOTO(fill_with_nan(image, properties, dtype));
    for (int64_t i = 0; i < tiling->box_count; i++) {
        tess_tile tile;
        tess_manifest_tile(manifest, tiling, i, &tile);
        TESS_TRY_GOTO(map_tile(properties, space, manifest->id, dtype, &tile,
                               totals[tile.rank][dtype], &used[tile.rank][dtype]));
    }
    status = tess_image_dataset(image, path, dtype, &tiling->shape, properties, NULL);
cleanup:
    H5Pclose(properties);
    H5Sclose(space);
    return status;
}

tess_status tess_view_add_virtual(tess_image *image, const tess_manifest *manifest) {
    tess_status status;
    name_set set;
    element_counts *counts = NULL;
    TESS_TRY(collect_names(manifest, &set));
    TESS_TRY_GOTO(TESS_NEW(counts, 2 * manifest->rank_count + 1));
    count_elements(manifest, counts);
    for (int64_t t = 0; t < tess_manifest_rows(manifest, TESS_TABLE_TENSORS); t++) {
        dataset_path path;
        path_of(&set, tess_manifest_tensor_name(manifest, t), &path);
        TESS_TRY_GOTO(add_virtual(image, manifest, tess_manifest_tiling(manifest, t), path.text,
                                  counts, counts + manifest->rank_count));
    }
    status = add_aliases(image, manifest, &set);
cleanup:
    free(counts);
    free(set.names);
    return status;
}

tess_status tess_view_add_values(tess_image *image, const tess_manifest *manifest) {
    int64_t added = 0;
    for (int64_t i = 0; i < tess_manifest_rows(manifest, TESS_TABLE_VALUES); i++) {
        const tess_value_row *row = tess_manifest_row(manifest, TESS_TABLE_VALUES, i);
        const tess_value value = tess_manifest_value(manifest, row);
        if (row->rank != TESS_EVERY_RANK || value.kind == TESS_VALUE_BYTES) continue;
        if (value.bytes > MAX_ATTRIBUTE_BYTES) continue;
        if (added++ == MAX_ATTRIBUTES) break;
        TESS_TRY(
            tess_image_attribute(image->file, tess_manifest_name(manifest, row->name), &value));
    }
    return TESS_OK;
}
