/* Rotary positions, as a part of attention. */
#ifndef TESS_DTENSOR_NN_ROPE_H
#define TESS_DTENSOR_NN_ROPE_H

#include "dtensor/nn/layer.h"

typedef struct tess_nn_rope {
    int64_t head_dim, dims; /* 0 dims: no rotation */
    const float *table;
    int64_t
        short_length; /* samples up to this length use the table's first rows, others the rest */
} tess_nn_rope;

/* `given` may be NULL. */
tess_status tess_nn_rope_declare(tess_nn_rope *rope, tess_layer_setup *setup,
                                 const tess_rope_opts *given, int64_t head_dim);

/* Rotates the first `heads` heads of each row in place, or with `inverse` their gradients. */
tess_status tess_nn_rope_apply(const tess_nn_rope *rope, const tess_layer_pass *pass,
                               const tess_tensor *rows, int64_t heads, bool inverse);

#endif
