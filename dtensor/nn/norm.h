/* A norm, as a part of layers. */
#ifndef TESS_DTENSOR_NN_NORM_H
#define TESS_DTENSOR_NN_NORM_H

#include "dtensor/nn/layer.h"

typedef struct tess_nn_norm {
    bool present, split;
    int32_t weight, bias;   /* places in a pass's `params`; -1 for no bias */
    int64_t stats;          /* their offset in saved memory */
    int64_t discarded;      /* where in scratch memory the gradients of frozen parameters go */
    tess_nn_norm_args args; /* those that no pass changes */
} tess_nn_norm;

/* A norm of the layer's whole input, or of another activation like it. `opts` may be NULL. */
tess_status tess_nn_norm_declare(tess_nn_norm *norm, tess_layer_setup *setup,
                                 const tess_norm_opts *opts);

/* A norm of `groups` runs in each row of split features. `weight` has its shape, style and parts.
 */
tess_status tess_nn_norm_declare_split(tess_nn_norm *norm, tess_layer_setup *setup,
                                       const tess_norm_opts *opts, tess_layer_param weight,
                                       int64_t groups);

tess_nn_norm_args tess_nn_norm_of(const tess_nn_norm *norm, const tess_layer_pass *pass,
                                  tess_pitched x);

/* Also writes the parameters' gradients. */
tess_status tess_nn_norm_differentiate(const tess_nn_norm *norm, const tess_layer_pass *pass,
                                       tess_nn_norm_args args);

#endif
