/* The slots of tess_cpu_kernels. But for GEMM, they need nothing of a stream except that it runs
 * host functions, so they also work on the CUDA back end's streams. */
#ifndef TESS_DTENSOR_BACKEND_CPU_KERNELS_H
#define TESS_DTENSOR_BACKEND_CPU_KERNELS_H

#include "dtensor/backend/cpu/parallel.h"
#include "dtensor/backend/cpu/simd.h"
#include "dtensor/runtime/runtime.h"

/* The start of every kernel's job. */
typedef struct tess_cpu_launch {
    const tess_simd *simd;
    int32_t threads;
    /* For tess_cpu_launch_loop. */
    tess_parallel_body body;
    int64_t count, grain;
} tess_cpu_launch;

/* Fills in the tess_cpu_launch at the start of `job` and enqueues `function` with a copy of it. */
tess_status tess_cpu_launch_function(tess_stream *stream, tess_host_function function, void *job,
                                     size_t job_bytes);

/* The same for a parallel loop over `count` items of about `item_numel` elements each. */
tess_status tess_cpu_launch_loop(tess_stream *stream, tess_parallel_body body, int64_t count,
                                 int64_t item_numel, void *job, size_t job_bytes);

tess_status tess_cpu_fill(tess_stream *stream, const tess_fill_args *args);
tess_status tess_cpu_cast(tess_stream *stream, const tess_cast_args *args);
tess_status tess_cpu_copy(tess_stream *stream, const tess_copy_args *args);
tess_status tess_cpu_random(tess_stream *stream, const tess_random_args *args);

tess_status tess_cpu_adamw(tess_stream *stream, const tess_adamw_args *args);
tess_status tess_cpu_blend(tess_stream *stream, const tess_blend_args *args);
tess_status tess_cpu_norm(tess_stream *stream, const tess_norm_args *args);
tess_status tess_cpu_clip(tess_stream *stream, const tess_clip_args *args);

tess_status tess_cpu_embedding_forward(tess_stream *stream, const tess_embedding_args *args);
tess_status tess_cpu_embedding_backward(tess_stream *stream, const tess_embedding_args *args);
tess_status tess_cpu_bias_forward(tess_stream *stream, const tess_bias_args *args);
tess_status tess_cpu_bias_backward(tess_stream *stream, const tess_bias_args *args);
tess_status tess_cpu_count_targets(tess_stream *stream, const tess_count_args *args);
tess_status tess_cpu_softmax_stats(tess_stream *stream, const tess_cross_entropy_args *args);
tess_status tess_cpu_cross_entropy(tess_stream *stream, const tess_cross_entropy_args *args);

tess_status tess_cpu_absmax(tess_stream *stream, const tess_float8_args *args);
tess_status tess_cpu_quantize(tess_stream *stream, const tess_float8_args *args);
tess_status tess_cpu_dequantize(tess_stream *stream, const tess_float8_args *args);

/* Raises a maximum that other threads raise too. */
void tess_cpu_raise(float *absmax, float value);

#endif
