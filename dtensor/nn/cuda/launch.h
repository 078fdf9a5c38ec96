/* The launchers of the layers' kernels. */
#ifndef TESS_DTENSOR_NN_CUDA_LAUNCH_H
#define TESS_DTENSOR_NN_CUDA_LAUNCH_H

#include "dtensor/backend/cuda/kernels/launch.h"
#include "dtensor/nn/gpu.h"

TESS_BEGIN_DECLS

#define TESS_NN_CUDA_KERNELS(X)                                                                    \
    X(nn_norm, tess_nn_norm_args)                                                                  \
    X(nn_norm_sums, tess_nn_norm_args)                                                             \
    X(nn_norm_backward, tess_nn_norm_args)                                                         \
    X(add_terms, tess_nn_terms_args)                                                               \
    X(sum_rows, tess_nn_terms_args)                                                                \
    X(sum_squares, tess_nn_squares_args)                                                           \
    X(routing, struct tess_routing_args)                                                           \
    X(rope, tess_nn_rope_args)                                                                     \
    X(activation, tess_nn_activation_args)                                                         \
    X(softmax, tess_softmax_args)                                                                  \
    X(documents, tess_documents_args)

TESS_NN_CUDA_KERNELS(TESS_CUDA_DECLARE_LAUNCHER)

TESS_END_DECLS
#endif
