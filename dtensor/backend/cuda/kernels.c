/* The kernel slots: each hands its arguments to a launcher in kernels/. */
#include "dtensor/backend/cuda/device.h"

TESS_CUDA_KERNELS(TESS_CUDA_DEFINE_SLOT)

#define FILL_SLOT(name, args_type) .name = name##_slot,
const tess_kernel_ops tess_cuda_kernels = {
    .gemm = tess_cuda_gemm, .float8_gemm = tess_cuda_float8_gemm, TESS_CUDA_KERNELS(FILL_SLOT)};
