/* Shapes and their checked sizes. */
#include "dtensor/core/util.h"

#include <stdio.h>

/* The most elements of the widest type whose bytes can be counted in an int64_t. */
#define MAX_NUMEL (INT64_MAX / 8)

int64_t tess_shape_numel(const tess_shape *shape) {
    if (shape->ndim < 0 || shape->ndim > TESS_MAX_DIMS) return -1;
    /* An empty tensor's other extents must fit too, since strides are made of them. */
    int64_t product = 1;
    bool empty = false;
    for (int64_t d = 0; d < shape->ndim; d++) {
        const int64_t extent = shape->dims[d];
        if (extent < 0 || extent > MAX_NUMEL / product) return -1;
        empty |= extent == 0;
        product *= tess_max(extent, 1);
    }
    return empty ? 0 : product;
}

bool tess_shape_equal(const tess_shape *a, const tess_shape *b) {
    if (a->ndim != b->ndim) return false;
    for (int64_t d = 0; d < tess_min(a->ndim, TESS_MAX_DIMS); d++) {
        if (a->dims[d] != b->dims[d]) return false;
    }
    return true;
}

tess_shape_text tess_shape_format(const tess_shape *shape) {
    tess_shape_text out = {"["};
    size_t at = 1;
    for (int64_t d = 0; d < tess_min(shape->ndim, TESS_MAX_DIMS); d++) {
        at += (size_t)snprintf(out.text + at, sizeof out.text - at, "%s%" PRId64, d ? ", " : "",
                               shape->dims[d]);
    }
    out.text[at] = ']';
    return out;
}

tess_status tess_shape_check(const tess_shape *shape, const char *what, int64_t *numel) {
    if (shape->ndim < 0 || shape->ndim > TESS_MAX_DIMS) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s has %" PRId64 " dimensions; the limit is %d", what,
                         shape->ndim, TESS_MAX_DIMS);
    }
    for (int64_t d = 0; d < shape->ndim; d++) {
        if (shape->dims[d] >= 0) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s has a negative extent in its shape %s", what,
                         tess_shape_format(shape).text);
    }
    const int64_t count = tess_shape_numel(shape);
    if (count < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s has shape %s, whose size overflows 64 bits", what,
                         tess_shape_format(shape).text);
    }
    if (numel) *numel = count;
    return TESS_OK;
}
