/* Makes a manifest from a catalog and lists of boxes. */
#include "checkpoint/format/format.h"
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/manifest.h"

static tess_status add_name(tess_manifest *manifest, const char *name, int64_t *offset) {
    tess_bytes *names = &manifest->tables[TESS_TABLE_NAMES];
    *offset = names->count;
    return tess_bytes_append(names, name, (int64_t)strlen(name) + 1);
}

#define ADD_ROW(manifest, table, row)                                                              \
    tess_bytes_append(&(manifest)->tables[table], &(row), sizeof(row))

static tess_status add_values(tess_manifest *manifest, const tess_catalog *catalog) {
    tess_bytes *blobs = &manifest->tables[TESS_TABLE_BLOBS];
    int64_t name = 0;
    for (int64_t i = 0; i < catalog->info.value_count; i++) {
        const tess_stored_value *stored = &catalog->values[i];
        const tess_value *value = &stored->value;
        if (i == 0 || strcmp(stored->name, stored[-1].name) != 0) {
            TESS_TRY(add_name(manifest, stored->name, &name));
        }
        tess_value_row row = {.name = name, .rank = stored->rank, .kind = value->kind};
        if (value->kind == TESS_VALUE_INT) {
            row.word = value->integer;
        } else if (value->kind == TESS_VALUE_FLOAT) {
            memcpy(&row.word, &value->real, sizeof row.word);
        } else {
            row.word = blobs->count;
            row.bytes = value->bytes;
            TESS_TRY(tess_bytes_append(blobs, value->data, value->bytes));
        }
        TESS_TRY(ADD_ROW(manifest, TESS_TABLE_VALUES, row));
    }
    return TESS_OK;
}

tess_status tess_manifest_describe(tess_manifest *manifest, const tess_catalog *catalog) {
    *manifest = (tess_manifest){.id = tess_io_new_id(), .rank_count = catalog->info.rank_count};
    for (int64_t t = 0; t < catalog->info.tensor_count; t++) {
        tess_tensor_row row = {0};
        TESS_TRY(add_name(manifest, catalog->tensors[t].stored.name, &row.name));
        TESS_TRY(ADD_ROW(manifest, TESS_TABLE_TENSORS, row));
    }
    for (int64_t t = 0; t < catalog->info.tensor_count; t++) {
        const tess_stored_tensor *stored = &catalog->tensors[t].stored;
        for (int32_t i = 0; i < stored->alias_count; i++) {
            tess_alias_row row = {.tensor = t};
            TESS_TRY(add_name(manifest, stored->aliases[i], &row.name));
            TESS_TRY(ADD_ROW(manifest, TESS_TABLE_ALIASES, row));
        }
    }
    for (int64_t axis = 0; axis < catalog->info.mesh.ndim; axis++) {
        tess_axis_row row = {.size = catalog->info.mesh.dims[axis]};
        TESS_TRY(add_name(manifest, catalog->info.axis_names[axis], &row.name));
        TESS_TRY(ADD_ROW(manifest, TESS_TABLE_MESH, row));
    }
    return add_values(manifest, catalog);
}

static int compare_boxes(const void *left, const void *right) {
    const tess_stored_box *a = left, *b = right;
    int order = tess_order(a->rank, b->rank);
    for (int32_t d = 0; order == 0 && d < a->box.ndim; d++) {
        order = tess_order(a->box.start[d], b->box.start[d]);
    }
    return order;
}

tess_status tess_manifest_add_tiling(tess_manifest *manifest, const tess_catalog_tensor *tensor,
                                     tess_stored_box *boxes, int64_t count) {
    const tess_stored_tensor *stored = &tensor->stored;
    TESS_TRY(tess_stored_boxes_check(&stored->shape, boxes, count));
    if (count > 1) qsort(boxes, (size_t)count, sizeof *boxes, compare_boxes);

    const int64_t ndim = stored->shape.ndim;
    tess_tiling_row row = {tess_manifest_rows(manifest, TESS_TABLE_BOXES), count, stored->dtype,
                           .shape.ndim = ndim};
    memcpy(row.shape.dims, stored->shape.dims, (size_t)ndim * sizeof(int64_t));
    for (int64_t i = 0; i < count; i++) {
        const tess_box *box = &boxes[i].box;
        int64_t words[2 + 2 * TESS_MAX_DIMS] = {boxes[i].rank,
                                                tess_checksum_block_bytes(box, stored->dtype)};
        for (int64_t d = 0; d < ndim; d++) {
            words[2 + d] = box->start[d];
            words[2 + ndim + d] = box->size[d];
        }
        TESS_TRY(tess_bytes_append(&manifest->tables[TESS_TABLE_BOXES], words,
                                   (2 + 2 * ndim) * (int64_t)sizeof *words));
    }
    tess_tensor_row *user = tess_manifest_row(manifest, TESS_TABLE_TENSORS, tensor->id);
    user->tiling = tess_manifest_rows(manifest, TESS_TABLE_TILINGS);
    return ADD_ROW(manifest, TESS_TABLE_TILINGS, row);
}

static tess_status check_limit(int64_t found, int64_t limit, const char *what) {
    if (found >= 0 && found <= limit) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "the checkpoint has %" PRId64 " %s; the limit is %" PRId64,
                     found, what, limit);
}

tess_status tess_manifest_check_limits(const tess_manifest *manifest) {
    int64_t bytes = 0;
    for (int i = 0; i < TESS_TABLE_COUNT; i++) bytes += manifest->tables[i].count;
    TESS_TRY(check_limit(bytes, TESS_MAX_TABLE_BYTES, "bytes of names, boxes and small values"));
    TESS_TRY(check_limit(manifest->rank_count, TESS_MAX_SAVING_RANKS, "ranks"));
    return check_limit(tess_manifest_box_count(manifest), TESS_MAX_STORED_BOXES, "boxes");
}
