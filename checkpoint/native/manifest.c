/* Look-ups in a manifest that is known to be well formed. */
#include "checkpoint/native/manifest.h"

#include "checkpoint/native/dense.h"

#define WORDS(type) (sizeof(type) / sizeof(int64_t))

static const struct {
    const char *name;
    int64_t columns;
} tables[TESS_TABLE_COUNT] = {
    [TESS_TABLE_NAMES] = {"names", 0},
    [TESS_TABLE_TENSORS] = {"tensors", WORDS(tess_tensor_row)},
    [TESS_TABLE_TILINGS] = {"tilings", WORDS(tess_tiling_row)},
    [TESS_TABLE_BOXES] = {"boxes", 1},
    [TESS_TABLE_MESH] = {"mesh", WORDS(tess_axis_row)},
    [TESS_TABLE_ALIASES] = {"aliases", WORDS(tess_alias_row)},
    [TESS_TABLE_VALUES] = {"values", WORDS(tess_value_row)},
    [TESS_TABLE_BLOBS] = {"blobs", 0},
};

const char *tess_table_name(tess_table table) {
    return tables[table].name;
}

int64_t tess_table_columns(tess_table table) {
    return tables[table].columns;
}

static int64_t row_bytes(tess_table table) {
    return tess_max(1, tables[table].columns * (int64_t)sizeof(int64_t));
}

int64_t tess_manifest_rows(const tess_manifest *manifest, tess_table table) {
    return manifest->tables[table].count / row_bytes(table);
}

void *tess_manifest_row(const tess_manifest *manifest, tess_table table, int64_t index) {
    return manifest->tables[table].data + index * row_bytes(table);
}

const char *tess_manifest_name(const tess_manifest *manifest, int64_t offset) {
    return tess_manifest_row(manifest, TESS_TABLE_NAMES, offset);
}

const char *tess_manifest_tensor_name(const tess_manifest *manifest, int64_t tensor) {
    const tess_tensor_row *row = tess_manifest_row(manifest, TESS_TABLE_TENSORS, tensor);
    return tess_manifest_name(manifest, row->name);
}

const tess_tiling_row *tess_manifest_tiling(const tess_manifest *manifest, int64_t tensor) {
    const tess_tensor_row *row = tess_manifest_row(manifest, TESS_TABLE_TENSORS, tensor);
    return tess_manifest_row(manifest, TESS_TABLE_TILINGS, row->tiling);
}

tess_value tess_manifest_value(const tess_manifest *manifest, const tess_value_row *row) {
    tess_value value = {.kind = (tess_value_kind)row->kind};
    if (row->kind == TESS_VALUE_INT) {
        value.integer = row->word;
    } else if (row->kind == TESS_VALUE_FLOAT) {
        memcpy(&value.real, &row->word, sizeof value.real);
    } else {
        value.data = row->bytes ? tess_manifest_row(manifest, TESS_TABLE_BLOBS, row->word) : "";
        value.bytes = row->bytes;
    }
    return value;
}

int64_t tess_manifest_box_count(const tess_manifest *manifest) {
    int64_t count = 0;
    for (int64_t t = 0; t < tess_manifest_rows(manifest, TESS_TABLE_TENSORS); t++) {
        count += tess_manifest_tiling(manifest, t)->box_count;
    }
    return count;
}

static const int64_t *box_words(const tess_manifest *manifest, const tess_tiling_row *tiling,
                                int64_t index) {
    const int64_t *words = (const int64_t *)manifest->tables[TESS_TABLE_BOXES].data;
    return words + tiling->first + index * (2 + 2 * tiling->shape.ndim);
}

void tess_manifest_tile(const tess_manifest *manifest, const tess_tiling_row *tiling, int64_t index,
                        tess_tile *tile) {
    const int64_t *words = box_words(manifest, tiling, index);
    tess_box box = {.ndim = (int32_t)tiling->shape.ndim};
    for (int32_t d = 0; d < box.ndim; d++) {
        box.start[d] = words[2 + d];
        box.size[d] = words[2 + box.ndim + d];
    }
    *tile = (tess_tile){.box = tess_dense_box(&box), .rank = words[0], .block_bytes = words[1]};
}

int64_t tess_manifest_next_overlap(const tess_manifest *manifest, const tess_tiling_row *tiling,
                                   int64_t index, const tess_box *box) {
    for (; index < tiling->box_count; index++) {
        const int64_t *start = box_words(manifest, tiling, index) + 2, *size = start + box->ndim;
        int32_t d = 0;
        while (d < box->ndim && start[d] < box->start[d] + box->size[d] &&
               box->start[d] < start[d] + size[d]) {
            d++;
        }
        if (d == box->ndim) break;
    }
    return index;
}

tess_status tess_manifest_stored_boxes(const tess_manifest *manifest, const tess_tiling_row *tiling,
                                       tess_stored_box **boxes) {
    TESS_TRY(TESS_NEW(*boxes, tiling->box_count + 1));
    for (int64_t i = 0; i < tiling->box_count; i++) {
        tess_tile tile;
        tess_manifest_tile(manifest, tiling, i, &tile);
        (*boxes)[i] = (tess_stored_box){.box = tile.box, .rank = tile.rank};
    }
    return TESS_OK;
}

/* How many of a tiling's boxes belong to ranks below `rank`. */
static int64_t boxes_before(const tess_manifest *manifest, const tess_tiling_row *tiling,
                            int64_t rank) {
    int64_t low = 0, high = tiling->box_count;
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (box_words(manifest, tiling, middle)[0] < rank) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* Packs the boxes of `spans`, one for each tiling. False if they pass `room` bytes. */
static bool pack_places(const tess_manifest *manifest, const tess_span *spans, int64_t room,
                        tess_contents *contents) {
    const tess_tensor_row *rows = (const void *)manifest->tables[TESS_TABLE_TENSORS].data;
    const int64_t tensor_count = tess_manifest_rows(manifest, TESS_TABLE_TENSORS);
    tess_place *place = contents->places;
    for (int64_t t = 0; t < tensor_count; t++) {
        const tess_tiling_row *tiling = tess_manifest_tiling(manifest, t);
        const int64_t ndim = tiling->shape.ndim;
        for (int64_t i = spans[rows[t].tiling].begin; i < spans[rows[t].tiling].end; i++) {
            const int64_t *words = box_words(manifest, tiling, i);
            int64_t bytes = (int64_t)tess_dtype_bytes((tess_dtype)tiling->dtype);
            for (int64_t d = 0; d < ndim; d++) bytes *= words[2 + ndim + d];
            if (bytes > room) return false;
            room -= bytes;
            *place++ = (tess_place){(int32_t)t, (int32_t)i, contents->dtype_bytes[tiling->dtype],
                                    contents->block_count};
            contents->dtype_bytes[tiling->dtype] += bytes;
            contents->block_count += tess_ceil_div(bytes, words[1]);
        }
    }
    return true;
}

tess_status tess_manifest_contents(const tess_manifest *manifest, int64_t rank, int64_t file_bytes,
                                   tess_contents *contents) {
    *contents = (tess_contents){0};
    const int64_t tiling_count = tess_manifest_rows(manifest, TESS_TABLE_TILINGS);
    tess_span *spans;
    TESS_TRY(TESS_NEW(spans, tiling_count + 1));
    for (int64_t k = 0; k < tiling_count; k++) {
        const tess_tiling_row *tiling = tess_manifest_row(manifest, TESS_TABLE_TILINGS, k);
        spans[k].begin = boxes_before(manifest, tiling, rank);
        spans[k].end = boxes_before(manifest, tiling, rank + 1);
    }
    for (int64_t t = 0; t < tess_manifest_rows(manifest, TESS_TABLE_TENSORS); t++) {
        const tess_tensor_row *row = tess_manifest_row(manifest, TESS_TABLE_TENSORS, t);
        contents->place_count += spans[row->tiling].end - spans[row->tiling].begin;
    }

    tess_status status = TESS_OK;
    /* Each box has at least one checksum. */
    const bool plausible = contents->place_count <= file_bytes / (int64_t)sizeof(uint64_t);
    if (plausible) TESS_TRY_GOTO(TESS_NEW(contents->places, contents->place_count + 1));
    if (!plausible || !pack_places(manifest, spans, file_bytes, contents)) {
        status = TESS_FAIL(TESS_ERR_CORRUPT, "it is too short for the boxes that it should hold");
    }
cleanup:
    free(spans);
    return status;
}

tess_status tess_manifest_writers(const tess_manifest *manifest, bool **writes) {
    TESS_TRY(TESS_NEW(*writes, manifest->rank_count + 1));
    for (int64_t k = 0; k < tess_manifest_rows(manifest, TESS_TABLE_TILINGS); k++) {
        const tess_tiling_row *tiling = tess_manifest_row(manifest, TESS_TABLE_TILINGS, k);
        for (int64_t i = 0; i < tiling->box_count; i++) {
            (*writes)[box_words(manifest, tiling, i)[0]] = true;
        }
    }
    return TESS_OK;
}

void tess_manifest_free(tess_manifest *manifest) {
    for (int i = 0; i < TESS_TABLE_COUNT; i++) tess_bytes_free(&manifest->tables[i]);
    *manifest = (tess_manifest){0};
}
