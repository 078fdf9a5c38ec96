/* The kernel slots: each hands its arguments to a launcher in kernels/. */
#include "dtensor/backend/cuda/device.h"

static tess_cuda_queue queue_of(const tess_stream *stream) {
    const tess_cuda_stream *state = stream->impl;
    return (tess_cuda_queue){stream->native, tess_cuda_of(stream)->max_blocks, state->scratch};
}

#define DEFINE_SLOT(name, args_type)                                                               \
    static tess_status name##_slot(tess_stream *stream, const args_type *args) {                   \
        tess_cuda *cuda = tess_cuda_of(stream);                                                    \
        const tess_cuda_queue queue = queue_of(stream);                                            \
        TESS_TRY(tess_cuda_enter(cuda));                                                           \
        return tess_cuda_check(cuda, tess_cuda_launch_##name(&queue, args), "the kernel " #name);  \
    }
TESS_CUDA_KERNELS(DEFINE_SLOT)

#define FILL_SLOT(name, args_type) .name = name##_slot,
const tess_kernel_ops tess_cuda_kernels = {.gemm = tess_cuda_gemm, TESS_CUDA_KERNELS(FILL_SLOT)};
