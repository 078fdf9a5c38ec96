#include "ext/validate.h"

#include "dtensor/core/util.h"

static tess_status check_parts(const tess_ext_layout *layout) {
    if (layout->part_count == 0) return TESS_OK;
    if (layout->part_count < 0 || layout->part_count > TESS_MAX_PARTS || !layout->parts) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the layout has %d parts; expected an array of 1 to %d",
                         layout->part_count, TESS_MAX_PARTS);
    }
    if (layout->part_dim < 0 || layout->part_dim >= layout->shape.ndim) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "part_dim is %d in a tensor of shape %s",
                         layout->part_dim, tess_shape_format(&layout->shape).text);
    }
    int64_t left = layout->shape.dims[layout->part_dim];
    for (int32_t i = 0; i < layout->part_count && left >= 0; i++) {
        const tess_part *part = &layout->parts[i];
        if (!part->name != !layout->parts[0].name) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "part %d has no name; name all parts or none",
                             part->name ? 0 : i);
        }
        left = part->size < 0 ? -1 : left - part->size;
    }
    if (left == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "the parts' sizes do not add up to dimension %d of %s",
                     layout->part_dim, tess_shape_format(&layout->shape).text);
}

static tess_status check_replica_ranks(const tess_ext_layout *layout, int32_t rank, int32_t size,
                                       int32_t *position) {
    *position = 0;
    if (layout->replica_count == 0) return TESS_OK;
    if (layout->replica_count < 0 || !layout->replica_ranks) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "replica_count is %d without such a list of ranks",
                         layout->replica_count);
    }
    *position = -1;
    for (int32_t i = 0; i < layout->replica_count; i++) {
        const int32_t member = layout->replica_ranks[i];
        if (member < 0 || member >= size) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "replica rank %d is not in a context of %d ranks",
                             member, size);
        }
        if (member == rank) *position = i;
    }
    if (*position >= 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "replica_ranks leave out the caller, rank %d", rank);
}

tess_status tess_ext_check_box(const tess_ext_layout *layout, const tess_box *box) {
    const tess_shape *shape = &layout->shape;
    if (box->ndim != shape->ndim) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a box has %d dimensions in a tensor of shape %s",
                         box->ndim, tess_shape_format(shape).text);
    }
    if (box->part < 0 || box->part >= tess_max(1, layout->part_count)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a box is in part %d of a tensor with %d parts",
                         box->part, layout->part_count);
    }
    for (int32_t d = 0; d < box->ndim; d++) {
        tess_span limit = {0, shape->dims[d]};
        if (layout->part_count > 0 && d == layout->part_dim) {
            for (int32_t i = 0; i < box->part; i++) limit.begin += layout->parts[i].size;
            limit.end = limit.begin + layout->parts[box->part].size;
        }
        if (box->size[d] < 0 || box->start[d] < limit.begin ||
            box->size[d] > limit.end - box->start[d]) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "a box has %" PRId64 " indices from %" PRId64 " on dimension %d, "
                             "outside [%" PRId64 ", %" PRId64 ")",
                             box->size[d], box->start[d], d, limit.begin, limit.end);
        }
    }
    const int32_t replicas = box->replicas == 0 ? 1 : box->replicas;
    if ((replicas != 1 && replicas != layout->replica_count) || box->replica < 0 ||
        box->replica >= replicas) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a box is replica %d of %d, but replica_count is %d",
                         box->replica, box->replicas, layout->replica_count);
    }
    return TESS_OK;
}

tess_status tess_ext_check_layout(const tess_ext_layout *layout, int32_t rank, int32_t size) {
    int32_t position = 0;
    TESS_TRY(tess_shape_check(&layout->shape, "the global shape", NULL));
    TESS_TRY(check_parts(layout));
    TESS_TRY(check_replica_ranks(layout, rank, size, &position));
    if (layout->reserved) return TESS_FAIL(TESS_ERR_UNSUPPORTED, "`reserved` is not 0");
    if (layout->box_count < 0 || (layout->box_count > 0 && !layout->boxes)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "box_count is %" PRId64 " without such a list of boxes",
                         layout->box_count);
    }
    if (layout->opaque && layout->box_count > 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "an opaque layout has boxes");
    }
    for (int64_t i = 0; i < layout->box_count; i++) {
        const tess_box *box = &layout->boxes[i];
        if (box->ndim == layout->shape.ndim && tess_box_numel(box) == 0) continue;
        TESS_TRY(tess_ext_check_box(layout, box));
        if (box->replicas > 1 && box->replica != position) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "a box is replica %d, but the caller is number %d of replica_ranks",
                             box->replica, position);
        }
    }
    return TESS_OK;
}

static bool box_fits(const tess_box *box, int64_t numel) {
    if (box->offset < 0 || box->offset >= numel) return false;
    int64_t room = numel - 1 - box->offset;
    for (int32_t d = 0; d < box->ndim; d++) {
        if (box->size[d] == 1) continue;
        if (box->stride[d] <= 0 || box->size[d] - 1 > room / box->stride[d]) return false;
        room -= (box->size[d] - 1) * box->stride[d];
    }
    return true;
}

tess_status tess_ext_check_extent(const tess_ext_layout *layout, int64_t numel) {
    int64_t room = numel;
    for (int64_t i = 0; i < layout->box_count; i++) {
        room -= tess_box_numel(&layout->boxes[i]);
        if (room < 0 || !box_fits(&layout->boxes[i], numel)) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "box %" PRId64 " does not fit in a local tensor of %" PRId64
                             " elements; check its offset and strides",
                             i, numel);
        }
    }
    return TESS_OK;
}
