/* Reads a manifest from a file that cannot be trusted. Boxes and blobs must be packed without
 * sharing, which keeps time and memory in proportion to the size of the tables. */
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/manifest.h"

static bool in_range(int64_t value, int64_t low, int64_t high) {
    return value >= low && value <= high;
}

static bool name_is_valid(const tess_manifest *manifest, int64_t offset) {
    const tess_bytes *names = &manifest->tables[TESS_TABLE_NAMES];
    return in_range(offset, 0, names->count - 1) &&
           memchr(names->data + offset, '\0',
                  (size_t)tess_min(names->count - offset, TESS_FILE_MAX_NAME_BYTES + 1));
}

static tess_status bad_row(tess_table table, int64_t row, const char *fault) {
    return TESS_FAIL(TESS_ERR_CORRUPT, "row %" PRId64 " of the table \"%s\" %s", row,
                     tess_table_name(table), fault);
}

static const char *boxes_fault(const int64_t *words, const tess_tiling_row *tiling,
                               int64_t rank_count) {
    const int64_t ndim = tiling->shape.ndim;
    int64_t rank = 0;
    for (int64_t i = 0; i < tiling->box_count; i++, words += 2 + 2 * ndim) {
        if (!in_range(words[0], rank, rank_count - 1)) return "has a box with a bad rank";
        rank = words[0];
        if (!in_range(words[1], TESS_MIN_BLOCK_BYTES, TESS_MAX_BLOCK_BYTES) ||
            (words[1] & (words[1] - 1))) {
            return "has a box with a bad block size";
        }
        for (int64_t d = 0; d < ndim; d++) {
            const int64_t start = words[2 + d], extent = tiling->shape.dims[d];
            if (!in_range(start, 0, extent) || !in_range(words[2 + ndim + d], 1, extent - start)) {
                return "has a box that is empty or lies outside its tensor";
            }
        }
    }
    return NULL;
}

static tess_status check_tilings(const tess_manifest *manifest, bool full) {
    const int64_t word_count = tess_manifest_rows(manifest, TESS_TABLE_BOXES);
    int64_t next = 0;
    for (int64_t k = 0; k < tess_manifest_rows(manifest, TESS_TABLE_TILINGS); k++) {
        const tess_tiling_row *tiling = tess_manifest_row(manifest, TESS_TABLE_TILINGS, k);
        if (!in_range(tiling->dtype, TESS_F32, TESS_BOOL)) {
            return bad_row(TESS_TABLE_TILINGS, k, "has an unknown element type");
        }
        if (tess_shape_numel(&tiling->shape) < 0) {
            return bad_row(TESS_TABLE_TILINGS, k, "has a malformed or oversized shape");
        }
        const int64_t width = 2 + 2 * tiling->shape.ndim;
        if (tiling->first != next || !in_range(tiling->box_count, 0, (word_count - next) / width) ||
            (full && tiling->box_count > 1)) {
            return bad_row(TESS_TABLE_TILINGS, k, "has a bad list of boxes");
        }
        if (tiling->box_count == 0) continue;
        const char *fault = boxes_fault(tess_manifest_row(manifest, TESS_TABLE_BOXES, next), tiling,
                                        full ? 1 : manifest->rank_count);
        if (fault) return bad_row(TESS_TABLE_TILINGS, k, fault);
        next += tiling->box_count * width;
    }
    return TESS_OK;
}

/* Checks the name that starts each row, and the range of the word after it. */
static tess_status check_named_rows(const tess_manifest *manifest, tess_table table, int64_t lowest,
                                    int64_t highest) {
    for (int64_t i = 0; i < tess_manifest_rows(manifest, table); i++) {
        const int64_t *words = tess_manifest_row(manifest, table, i);
        if (!name_is_valid(manifest, words[0])) return bad_row(table, i, "has a bad name");
        if (!in_range(words[1], lowest, highest)) return bad_row(table, i, "is out of range");
    }
    return TESS_OK;
}

static tess_status check_values(const tess_manifest *manifest) {
    const int64_t blob_bytes = manifest->tables[TESS_TABLE_BLOBS].count;
    int64_t next = 0;
    for (int64_t i = 0; i < tess_manifest_rows(manifest, TESS_TABLE_VALUES); i++) {
        const tess_value_row *row = tess_manifest_row(manifest, TESS_TABLE_VALUES, i);
        if (!in_range(row->kind, TESS_VALUE_INT, TESS_VALUE_BYTES)) {
            return bad_row(TESS_TABLE_VALUES, i, "has an unknown kind");
        }
        if (row->kind == TESS_VALUE_INT || row->kind == TESS_VALUE_FLOAT) continue;
        if (row->word != next || !in_range(row->bytes, 0, blob_bytes - next)) {
            return bad_row(TESS_TABLE_VALUES, i, "has a bad range of bytes");
        }
        next += row->bytes;
    }
    return TESS_OK;
}

static tess_status check(const tess_manifest *manifest, bool full) {
    if (!in_range(manifest->rank_count, 0, TESS_MAX_SAVING_RANKS)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "it claims %" PRId64 " ranks; the limit is %d",
                         manifest->rank_count, TESS_MAX_SAVING_RANKS);
    }
    if (tess_manifest_rows(manifest, TESS_TABLE_MESH) > TESS_MAX_AXES) {
        return bad_row(TESS_TABLE_MESH, TESS_MAX_AXES, "is one too many");
    }
    TESS_TRY(check_tilings(manifest, full));
    TESS_TRY(check_named_rows(manifest, TESS_TABLE_TENSORS, 0,
                              tess_manifest_rows(manifest, TESS_TABLE_TILINGS) - 1));
    TESS_TRY(check_named_rows(manifest, TESS_TABLE_ALIASES, 0,
                              tess_manifest_rows(manifest, TESS_TABLE_TENSORS) - 1));
    TESS_TRY(check_named_rows(manifest, TESS_TABLE_MESH, 1, TESS_MAX_SAVING_RANKS));
    TESS_TRY(check_named_rows(manifest, TESS_TABLE_VALUES, TESS_EVERY_RANK, INT32_MAX));
    TESS_TRY(check_values(manifest));
    return tess_manifest_check_limits(manifest) == TESS_OK ? TESS_OK : TESS_ERR_CORRUPT;
}

static tess_status read_table(const tess_io_file *file, const tess_region *region, tess_table table,
                              tess_bytes *bytes) {
    TESS_TRY(tess_bytes_append(bytes, NULL, region->bytes));
    TESS_TRY(tess_io_read(file, bytes->data, bytes->count, region->offset));
    const int64_t row_bytes = tess_max(1, tess_table_columns(table) * (int64_t)sizeof(int64_t));
    if (bytes->count % row_bytes || tess_checksum(bytes->data, bytes->count) != region->checksum) {
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "the table \"%s\" of %s is damaged, or another program has rewritten the "
                         "file",
                         tess_table_name(table), file->path);
    }
    return TESS_OK;
}

tess_status tess_manifest_read(const tess_io_file *file, const tess_header *header, bool salvage,
                               tess_manifest *manifest) {
    *manifest =
        (tess_manifest){.id = header->id, .history = header->history, .rank_count = header->rank};
    TESS_TRY(tess_header_check_file(file, header, salvage));
    int64_t room = tess_min(TESS_MAX_TABLE_BYTES, file->bytes);
    for (tess_table table = 0; table < TESS_TABLE_COUNT; table++) {
        room -= header->regions[table].bytes;
        if (room < 0) {
            return TESS_FAIL(TESS_ERR_CORRUPT,
                             "the tables of %s are larger than it or than the limit of %d bytes",
                             file->path, TESS_MAX_TABLE_BYTES);
        }
        TESS_TRY(read_table(file, &header->regions[table], table, &manifest->tables[table]));
    }
    return tess_error_wrap(check(manifest, header->kind == TESS_HEADER_FULL), "%s", file->path);
}

static tess_status catalog_mesh(const tess_manifest *manifest, tess_catalog *catalog) {
    tess_shape mesh = {.ndim = tess_manifest_rows(manifest, TESS_TABLE_MESH)};
    const char *names[TESS_MAX_AXES];
    for (int64_t axis = 0; axis < mesh.ndim; axis++) {
        const tess_axis_row *row = tess_manifest_row(manifest, TESS_TABLE_MESH, axis);
        mesh.dims[axis] = row->size;
        names[axis] = tess_manifest_name(manifest, row->name);
    }
    if (mesh.ndim > 0 && tess_shape_numel(&mesh) != manifest->rank_count) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "the mesh %s does not have %" PRId64 " ranks",
                         tess_shape_format(&mesh).text, manifest->rank_count);
    }
    catalog->info.rank_count = manifest->rank_count;
    return mesh.ndim > 0 ? tess_catalog_set_mesh(catalog, &mesh, names) : TESS_OK;
}

tess_status tess_manifest_catalog(const tess_manifest *manifest, tess_catalog *catalog) {
    TESS_TRY(catalog_mesh(manifest, catalog));
    for (int64_t t = 0; t < tess_manifest_rows(manifest, TESS_TABLE_TENSORS); t++) {
        const tess_tiling_row *tiling = tess_manifest_tiling(manifest, t);
        TESS_TRY(tess_catalog_add_tensor(catalog, tess_manifest_tensor_name(manifest, t),
                                         (tess_dtype)tiling->dtype, &tiling->shape));
    }
    for (int64_t i = 0; i < tess_manifest_rows(manifest, TESS_TABLE_ALIASES); i++) {
        const tess_alias_row *row = tess_manifest_row(manifest, TESS_TABLE_ALIASES, i);
        TESS_TRY(tess_catalog_add_alias(catalog, tess_manifest_name(manifest, row->name),
                                        tess_manifest_tensor_name(manifest, row->tensor)));
    }
    for (int64_t i = 0; i < tess_manifest_rows(manifest, TESS_TABLE_VALUES); i++) {
        const tess_value_row *row = tess_manifest_row(manifest, TESS_TABLE_VALUES, i);
        const tess_value value = tess_manifest_value(manifest, row);
        TESS_TRY(tess_catalog_add_value(catalog, tess_manifest_name(manifest, row->name), row->rank,
                                        &value));
    }
    return TESS_OK;
}
