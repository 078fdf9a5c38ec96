/* The launchers: C functions that enqueue the kernels behind the slots of runtime/kernels.h. */
#ifndef TESS_DTENSOR_BACKEND_CUDA_KERNELS_LAUNCH_H
#define TESS_DTENSOR_BACKEND_CUDA_KERNELS_LAUNCH_H

#include "dtensor/runtime/kernels.h"

#include <cuda_runtime_api.h>

TESS_BEGIN_DECLS

#define TESS_CUDA_SCRATCH_BYTES (256 * 1024)

typedef struct tess_cuda_queue {
    cudaStream_t stream;
    int multiprocessors;
    int max_blocks; /* fills the GPU; kernels stride over whatever is left */
    void *scratch;  /* device memory that only this stream uses */
} tess_cuda_queue;

#define TESS_CUDA_KERNELS(X)                                                                       \
    X(fill, tess_fill_args)                                                                        \
    X(cast, tess_cast_args)                                                                        \
    X(copy, tess_copy_args)                                                                        \
    X(random, tess_random_args)                                                                    \
    X(adamw, tess_adamw_args)                                                                      \
    X(blend, tess_blend_args)                                                                      \
    X(norm, tess_norm_args)                                                                        \
    X(clip, tess_clip_args)                                                                        \
    X(embedding_forward, tess_embedding_args)                                                      \
    X(embedding_backward, tess_embedding_args)                                                     \
    X(bias_forward, tess_bias_args)                                                                \
    X(bias_backward, tess_bias_args)                                                               \
    X(count_targets, tess_count_args)                                                              \
    X(softmax_stats, tess_cross_entropy_args)                                                      \
    X(cross_entropy, tess_cross_entropy_args)                                                      \
    X(absmax, tess_float8_args)                                                                    \
    X(quantize, tess_float8_args)                                                                  \
    X(dequantize, tess_float8_args)

#define TESS_CUDA_DECLARE_LAUNCHER(name, args_type)                                                \
    cudaError_t tess_cuda_launch_##name(const tess_cuda_queue *queue, const args_type *args);
TESS_CUDA_KERNELS(TESS_CUDA_DECLARE_LAUNCHER)
TESS_CUDA_DECLARE_LAUNCHER(ordered_gemm, tess_gemm)

/* Loads a kernel on the current GPU, without launching it. */
cudaError_t tess_cuda_probe_kernels(void);

TESS_END_DECLS
#endif
