/* Whether boxes tile a tensor.
 *
 * Give each coordinate of each dimension a pseudo-random weight, and a box the product over its
 * dimensions of weight(end) - weight(start). Cutting a box in two splits that product into a sum,
 * so the boxes of a tiling add up to the whole tensor's product. For any other set of boxes the
 * difference is a non-zero polynomial in the weights, which vanishes by a chance of about 2^-58. */
#include "checkpoint/format/format.h"

#include "dtensor/core/util.h"

#define PRIME ((UINT64_C(1) << 61) - 1)

static uint64_t weight(int32_t dim, int64_t coordinate) {
    return tess_digest_int((uint64_t)dim + 1, coordinate) % PRIME;
}

static uint64_t fingerprint(const tess_box *box) {
    uint64_t product = 1;
    for (int32_t d = 0; d < box->ndim; d++) {
        const uint64_t side =
            PRIME + weight(d, box->start[d] + box->size[d]) - weight(d, box->start[d]);
        product = (uint64_t)((__uint128_t)product * side % PRIME);
    }
    return product;
}

bool tess_box_inside(const tess_box *box, const tess_shape *shape) {
    if (box->ndim != shape->ndim) return false;
    for (int32_t d = 0; d < box->ndim; d++) {
        if (box->start[d] < 0 || box->size[d] < 0) return false;
        if (box->size[d] > shape->dims[d] - box->start[d]) return false;
    }
    return true;
}

tess_status tess_stored_boxes_check(const tess_shape *shape, const tess_stored_box *boxes,
                                    int64_t count) {
    const int64_t numel = tess_shape_numel(shape);
    int64_t stored = 0;
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; i++) {
        const tess_box *box = &boxes[i].box;
        if (!tess_box_inside(box, shape)) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "a stored piece lies outside the shape %s",
                             tess_shape_format(shape).text);
        }
        if (tess_box_numel(box) > numel - stored) {
            return TESS_FAIL(TESS_ERR_CORRUPT,
                             "stored pieces overlap: they hold more than the %" PRId64
                             " elements of %s",
                             numel, tess_shape_format(shape).text);
        }
        stored += tess_box_numel(box);
        sum = (sum + fingerprint(box)) % PRIME;
    }
    if (stored < numel) {
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "incomplete: stored pieces hold %" PRId64 " of the %" PRId64
                         " elements of %s",
                         stored, numel, tess_shape_format(shape).text);
    }
    const tess_box whole = tess_box_whole(shape);
    if (sum != fingerprint(&whole)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "stored pieces overlap and leave a gap in %s",
                         tess_shape_format(shape).text);
    }
    return TESS_OK;
}
