/* What the layers' kernels share. */
#ifndef TESS_DTENSOR_NN_CUDA_ROWS_CUH
#define TESS_DTENSOR_NN_CUDA_ROWS_CUH

#include "dtensor/backend/cuda/kernels/absmax.cuh"
#include "dtensor/nn/cuda/launch.h"

#include <math.h>

namespace {

template <class Launch> cudaError_t with_f32_or_bf16(tess_dtype dtype, Launch launch) {
    return dtype == TESS_BF16 ? launch(Bf16{}) : launch(float{});
}

template <class T> TESS_DEVICE T *row_of(tess_pitched rows, int64_t token, int64_t column = 0) {
    return static_cast<T *>(rows.data) + token * rows.stride + column;
}

} // namespace
#endif
