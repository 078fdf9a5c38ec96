/* The largest magnitude of what a kernel reads or writes. */
#ifndef TESS_DTENSOR_BACKEND_CUDA_KERNELS_ABSMAX_CUH
#define TESS_DTENSOR_BACKEND_CUDA_KERNELS_ABSMAX_CUH

#include "dtensor/backend/cuda/kernels/pack.cuh"

#include <math.h>

namespace {

/* Takes the first `count` of `values` into a thread's own maximum. */
template <int N>
TESS_DEVICE void track_absmax(float &most, const Pack<float, N> &values, int count = N) {
#pragma unroll
    for (int i = 0; i < N; i++) most = i < count ? fmaxf(most, fabsf(values.at[i])) : most;
}

/* Raises *absmax, unless that is NULL, to the block's largest `most` as it is stored in a T. The
 * whole block makes the call. Magnitudes order like their bits, so every run gives the same. */
template <class T> TESS_DEVICE void raise_absmax(float *absmax, float most) {
    if (!absmax) return;
    T stored;
    narrow(stored, block_reduce(most, Max{}));
    if (threadIdx.x == 0) {
        atomicMax(reinterpret_cast<unsigned *>(absmax), __float_as_uint(widen(stored)));
    }
}

} // namespace
#endif
