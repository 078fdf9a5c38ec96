/* Whether this build has code that the current GPU can run. */
#include "dtensor/backend/cuda/kernels/launch.h"

namespace {

__global__ void empty_kernel() {}

} // namespace

cudaError_t tess_cuda_probe_kernels(void) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(empty_kernel));
}
