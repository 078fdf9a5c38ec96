/* Boxes whose elements follow one another in row-major order, as they do in files. */
#ifndef TESS_CHECKPOINT_NATIVE_DENSE_H
#define TESS_CHECKPOINT_NATIVE_DENSE_H

#include "dtensor/core/strided.h"
#include "dtensor/core/util.h"

/* The same rectangle, alone in a buffer of its own. */
static inline tess_box tess_dense_box(const tess_box *box) {
    return tess_box_packed(box, 0);
}

/* The address of the piece's elements if they are dense where they are; otherwise NULL. */
static inline char *tess_dense_address(const tess_piece *piece, tess_dtype dtype) {
    if (!tess_box_is_packed(&piece->box)) return NULL;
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
