/* Boxes whose elements follow one another in row-major order, as they do in files. */
#ifndef TESS_CHECKPOINT_NATIVE_DENSE_H
#define TESS_CHECKPOINT_NATIVE_DENSE_H

#include "dtensor/core/util.h"

#include <tessera/layout.h>

/* The same rectangle, alone in a buffer of its own. */
static inline tess_box tess_dense_box(const tess_box *box) {
    tess_box dense = *box;
    dense.offset = 0;
    int64_t stride = 1;
    for (int32_t d = box->ndim - 1; d >= 0; d--) {
        dense.stride[d] = stride;
        stride *= box->size[d];
    }
    return dense;
}

/* The address of the piece's elements if they are dense where they are; otherwise NULL. */
static inline char *tess_dense_address(const tess_piece *piece, tess_dtype dtype) {
    int64_t stride = 1;
    for (int32_t d = piece->box.ndim - 1; d >= 0; d--) {
        if (piece->box.size[d] != 1 && piece->box.stride[d] != stride) return NULL;
        stride *= piece->box.size[d];
    }
    return tess_element(piece->data, dtype, piece->box.offset);
}

/* A run of a rectangle's elements in row-major order, as the boxes that it has in its own buffer.
 */
typedef struct tess_slab {
    tess_box boxes[TESS_MAX_SLICE_BOXES];
    int32_t count;
} tess_slab;

static inline void tess_slab_cut(const tess_box *box, int64_t begin, int64_t end, tess_slab *slab) {
    const tess_box dense = tess_dense_box(box);
    slab->count = tess_box_slice(&dense, begin, end, slab->boxes);
}

/* Copies elements [begin, end) of a piece in host memory to `out`. */
static inline tess_status tess_dense_pack(void *out, const tess_piece *piece, tess_dtype dtype,
                                          int64_t begin, int64_t end) {
    tess_slab slab;
    tess_slab_cut(&piece->box, begin, end, &slab);
    for (int32_t i = 0; i < slab.count; i++) {
        TESS_TRY(tess_host_copy_box(out, dtype, &slab.boxes[i], piece->data, dtype, &piece->box));
    }
    return TESS_OK;
}

#endif
