#include "dtensor/tensor/shards.h"

#include <stdlib.h>
#include <string.h>

tess_axes tess_axes_placed(const tess_layout *layout, const tess_shape *mesh,
                           tess_placement_kind kind) {
    tess_axes axes = 0;
    for (int axis = 0; axis < mesh->ndim; axis++) {
        if (mesh->dims[axis] > 1 && layout->placements[axis].kind == kind) axes |= 1U << axis;
    }
    return axes;
}

int64_t tess_axes_size(const tess_shape *mesh, tess_axes axes) {
    int64_t size = 1;
    for (int axis = 0; axis < mesh->ndim; axis++) {
        if (tess_axes_have(axes, axis)) size *= mesh->dims[axis];
    }
    return size;
}

int64_t tess_axes_index(const tess_shape *mesh, tess_axes axes, int64_t position) {
    int64_t index = 0, stride = 1;
    for (int64_t axis = mesh->ndim - 1; axis >= 0; axis--) {
        if (tess_axes_have(axes, axis)) {
            index += position % mesh->dims[axis] * stride;
            stride *= mesh->dims[axis];
        }
        position /= mesh->dims[axis];
    }
    return index;
}

tess_status tess_box_check_inside(const tess_box *box, const tess_shape *shape, int64_t index) {
    bool inside = box->ndim == shape->ndim;
    for (int d = 0; inside && d < box->ndim; d++) {
        inside = box->start[d] >= 0 && box->size[d] >= 0 &&
                 box->size[d] <= shape->dims[d] - box->start[d];
    }
    if (inside) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "box %" PRId64 " lies outside the shape %s", index,
                     tess_shape_format(shape).text);
}

static bool is_shifted(const tess_box *piece, const tess_box *whole, int64_t offset) {
    for (int d = 0; d < piece->ndim; d++) {
        if (piece->size[d] > 1 && piece->stride[d] != whole->stride[d]) return false;
    }
    return piece->offset + offset == whole->offset;
}

/* The shared elements; given `offset`, only those that lie that much further on in b's buffer. */
static int64_t count_shared(tess_shard a, tess_shard b, const int64_t *offset) {
    int64_t numel = 0;
    for (int32_t i = 0; i < a.count; i++) {
        for (int32_t j = 0; j < b.count; j++) {
            tess_box in_a, in_b;
            if (!tess_box_intersect(&a.boxes[i], &b.boxes[j], &in_a, &in_b)) continue;
            if (!offset || is_shifted(&in_a, &in_b, *offset)) numel += tess_box_numel(&in_a);
        }
    }
    return numel;
}

int64_t tess_shard_overlap(tess_shard a, tess_shard b) {
    return count_shared(a, b, NULL);
}

bool tess_shard_lies_at(tess_shard piece, tess_shard whole, int64_t offset) {
    return count_shared(piece, whole, &offset) == piece.numel;
}

tess_status tess_shards_open(tess_shards *shards) {
    TESS_TRY(TESS_RESERVE(shards->ends, shards->capacity, shards->count + 1));
    shards->ends[shards->count++] = shards->box_count;
    return TESS_OK;
}

tess_status tess_shards_add_boxes(tess_shards *shards, const tess_box *boxes, int32_t count) {
    if (count == 0) return TESS_OK;
    TESS_TRY(TESS_RESERVE(shards->boxes, shards->box_capacity, shards->box_count + count));
    memcpy(shards->boxes + shards->box_count, boxes, (size_t)count * sizeof *boxes);
    shards->box_count += count;
    shards->ends[shards->count - 1] = shards->box_count;
    return TESS_OK;
}

tess_status tess_shards_add_position(tess_shards *shards, const tess_layout *layout,
                                     const tess_shape *mesh, int64_t position) {
    int64_t coordinate[TESS_MAX_AXES];
    for (int axis = 0; axis < mesh->ndim; axis++) {
        coordinate[axis] = tess_axes_index(mesh, 1U << axis, position);
    }
    tess_box boxes[TESS_MAX_PARTS];
    int32_t count = 0;
    TESS_TRY(tess_layout_shard(layout, mesh, coordinate, NULL, boxes, &count));
    return tess_shards_add_boxes(shards, boxes, count);
}

tess_status tess_shards_add_stretch(tess_shards *shards, tess_shard shard, tess_span span,
                                    int64_t offset) {
    TESS_TRY(tess_shards_open(shards));
    for (int32_t i = 0; i < shard.count; i++) {
        tess_box slices[TESS_MAX_SLICE_BOXES];
        const int32_t count = tess_box_slice(&shard.boxes[i], span.begin, span.end, slices);
        for (int32_t j = 0; j < count; j++) slices[j].offset += offset;
        TESS_TRY(tess_shards_add_boxes(shards, slices, count));
    }
    return TESS_OK;
}

tess_status tess_shards_add_mesh(tess_shards *shards, const tess_layout *layout,
                                 const tess_shape *mesh) {
    for (int64_t position = 0; position < tess_shape_numel(mesh); position++) {
        TESS_TRY(tess_shards_open(shards));
        TESS_TRY(tess_shards_add_position(shards, layout, mesh, position));
    }
    return TESS_OK;
}

tess_shard tess_shards_at(const tess_shards *shards, int32_t index) {
    const int64_t first = index > 0 ? shards->ends[index - 1] : 0;
    tess_shard shard = {.count = (int32_t)(shards->ends[index] - first)};
    if (shard.count > 0) shard.boxes = shards->boxes + first;
    for (int32_t i = 0; i < shard.count; i++) shard.numel += tess_box_numel(&shard.boxes[i]);
    return shard;
}

void tess_shards_free(tess_shards *shards) {
    free(shards->boxes);
    free(shards->ends);
    *shards = (tess_shards){0};
}
