/* What the MLP and the experts share. */
#ifndef TESS_DTENSOR_NN_MLP_H
#define TESS_DTENSOR_NN_MLP_H

#include "dtensor/nn/residual.h"

/* Points into itself, so it may not move. */
typedef struct tess_mlp_specs {
    tess_nn_linear_spec up, down;
    tess_part parts[2];
} tess_mlp_specs;

/* Checks the options, and describes their two linear modules. */
tess_status tess_mlp_describe(const tess_mlp_opts *opts, const tess_layer_setup *setup,
                              tess_mlp_specs *specs);

#endif
