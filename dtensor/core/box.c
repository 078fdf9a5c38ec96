/* Arithmetic on single boxes. */
#include "dtensor/core/util.h"

#include <tessera/layout.h>

tess_box tess_box_whole(const tess_shape *shape) {
    tess_box box = {.ndim = (int32_t)shape->ndim, .replicas = 1};
    int64_t stride = 1;
    for (int32_t d = box.ndim - 1; d >= 0; d--) {
        box.size[d] = shape->dims[d];
        box.stride[d] = stride;
        stride *= tess_max(shape->dims[d], 1);
    }
    return box;
}

int64_t tess_box_numel(const tess_box *box) {
    int64_t numel = 1;
    for (int32_t d = 0; d < box->ndim; d++) numel *= box->size[d];
    return numel;
}

/* Keeps indices [begin, end) of one dimension, counted from the box's own start. */
static void keep(tess_box *box, int32_t dim, int64_t begin, int64_t end) {
    box->start[dim] += begin;
    box->offset += begin * box->stride[dim];
    box->size[dim] = end - begin;
}

static tess_box cropped(const tess_box *box, const tess_span *global) {
    tess_box out = *box;
    for (int32_t d = 0; d < box->ndim; d++) {
        keep(&out, d, global[d].begin - box->start[d], global[d].end - box->start[d]);
    }
    return out;
}

bool tess_box_intersect(const tess_box *a, const tess_box *b, tess_box *in_a, tess_box *in_b) {
    if (a->ndim != b->ndim) return false;
    tess_span shared[TESS_MAX_DIMS] = {{0}};
    for (int32_t d = 0; d < a->ndim; d++) {
        shared[d].begin = tess_max(a->start[d], b->start[d]);
        shared[d].end = tess_min(a->start[d] + a->size[d], b->start[d] + b->size[d]);
        if (shared[d].begin >= shared[d].end) return false;
    }
    if (in_a) *in_a = cropped(a, shared);
    if (in_b) *in_b = cropped(b, shared);
    return true;
}

/* A box's dimensions of more than one index, from the outermost in its buffer to the innermost. */
typedef struct nesting {
    int32_t count;
    int32_t dims[TESS_MAX_DIMS];
    int64_t inner_numel[TESS_MAX_DIMS]; /* elements under one index of each */
} nesting;

static nesting nesting_of(const tess_box *box) {
    nesting n = {0};
    for (int32_t d = 0; d < box->ndim; d++) {
        if (box->size[d] == 1) continue;
        int32_t at = n.count++;
        for (; at > 0 && box->stride[n.dims[at - 1]] < box->stride[d]; at--) {
            n.dims[at] = n.dims[at - 1];
        }
        n.dims[at] = d;
    }
    int64_t numel = 1;
    for (int32_t level = n.count - 1; level >= 0; level--) {
        n.inner_numel[level] = numel;
        numel *= box->size[n.dims[level]];
    }
    return n;
}

/* How many of the box's elements lie before buffer offset `limit`. */
static int64_t count_before(const tess_box *box, const nesting *n, int64_t limit) {
    int64_t rest = limit - box->offset, count = 0;
    if (rest <= 0) return 0;
    for (int32_t level = 0; level < n->count; level++) {
        const int32_t d = n->dims[level];
        const int64_t index = tess_min(rest / tess_max(box->stride[d], 1), box->size[d] - 1);
        count += index * n->inner_numel[level];
        rest -= index * box->stride[d];
    }
    return count + (rest > 0);
}

int32_t tess_box_slice(const tess_box *box, int64_t begin, int64_t end, tess_box *out) {
    if (tess_box_numel(box) == 0) return 0;
    const nesting n = nesting_of(box);
    const int64_t last = count_before(box, &n, end);
    int32_t count = 0;
    /* Each turn takes the largest rectangle that starts at element `at` and ends by `last`. */
    for (int64_t at = count_before(box, &n, begin); at < last; count++) {
        tess_box piece = *box;
        for (int32_t level = 0; level < n.count; level++) {
            const int32_t d = n.dims[level];
            const int64_t inner = n.inner_numel[level], index = at / inner % box->size[d];
            const int64_t fits =
                at % inner ? 0 : tess_min((last - at) / inner, box->size[d] - index);
            keep(&piece, d, index, index + tess_max(fits, 1));
            if (fits > 0) break;
        }
        at += tess_box_numel(&piece);
        piece.offset -= begin;
        out[count] = piece;
    }
    return count;
}

/* The dimension of a contiguous buffer along which a step of `stride` moves, or -1. */
static int32_t dim_with_stride(const tess_box *buffer, int64_t stride) {
    for (int32_t d = 0; d < buffer->ndim; d++) {
        if (buffer->size[d] > 1 && buffer->stride[d] == stride) return d;
    }
    return -1;
}

tess_status tess_box_narrow(const tess_box *box, const tess_shape *local, int32_t dim,
                            int64_t begin, int64_t end, tess_box *out) {
    TESS_REQUIRE(box);
    TESS_REQUIRE(local);
    TESS_REQUIRE(out);
    TESS_TRY(tess_shape_check(local, "the local tensor", NULL));
    if (dim < 0 || dim >= local->ndim || begin < 0 || begin > end || end > local->dims[dim]) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "cannot keep [%" PRId64 ", %" PRId64 ") of dimension %d of shape %s",
                         begin, end, dim, tess_shape_format(local).text);
    }
    tess_box result = *box;
    if (tess_box_numel(box) == 0) {
        *out = result;
        return TESS_OK;
    }
    tess_shape narrowed = *local;
    narrowed.dims[dim] = end - begin;
    const tess_box before = tess_box_whole(local), after = tess_box_whole(&narrowed);

    int64_t corner[TESS_MAX_DIMS] = {0};
    for (int32_t d = 0; d < before.ndim; d++) {
        corner[d] = box->offset / before.stride[d] % tess_max(before.size[d], 1);
    }
    int32_t cut = -1; /* the box's dimension that runs along `dim` */
    for (int32_t d = 0; d < box->ndim; d++) {
        if (box->size[d] == 1) {
            if (box->ndim == after.ndim) result.stride[d] = after.stride[d];
            continue;
        }
        const int32_t along = dim_with_stride(&before, box->stride[d]);
        if (along < 0 || corner[along] + box->size[d] > before.size[along]) {
            return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                             "dimension %d of a box does not run along a dimension of its local "
                             "tensor of shape %s",
                             d, tess_shape_format(local).text);
        }
        result.stride[d] = after.stride[along];
        if (along == dim) cut = d;
    }

    const int64_t first = tess_max(begin, corner[dim]);
    const int64_t kept = tess_min(end, corner[dim] + (cut < 0 ? 1 : box->size[cut])) - first;
    if (kept <= 0) {
        /* A box needs a dimension to be empty in. */
        result.ndim = (int32_t)tess_max(result.ndim, 1);
        result.size[tess_max(cut, 0)] = 0;
    } else if (cut >= 0) {
        result.start[cut] += first - corner[dim];
        result.size[cut] = kept;
    }
    corner[dim] = first - begin;
    result.offset = 0;
    for (int32_t d = 0; kept > 0 && d < after.ndim; d++)
        result.offset += corner[d] * after.stride[d];
    *out = result;
    return TESS_OK;
}
