#include "dtensor/backend/cpu/kernels.h"

#include "dtensor/backend/cpu/gemm.h"

const tess_simd *tess_simd_best(void) {
    static const tess_simd *const variants[] = {&tess_simd_baseline, &tess_simd_avx2,
                                                &tess_simd_avx512};
    return variants[tess_cpu_best_isa()];
}

tess_status tess_cpu_launch_function(tess_stream *stream, tess_host_function function, void *job,
                                     size_t job_bytes) {
    tess_cpu_launch *launch = job;
    launch->simd = tess_simd_best();
    launch->threads = stream->context->opts.threads;
    return stream->context->backend->streams->enqueue(stream, function, job, job_bytes);
}

static tess_status run_loop(const void *job) {
    const tess_cpu_launch *launch = job;
    tess_parallel_for(launch->threads, launch->count, launch->grain, launch->body, job);
    return TESS_OK;
}

tess_status tess_cpu_launch_loop(tess_stream *stream, tess_parallel_body body, int64_t count,
                                 int64_t item_numel, void *job, size_t job_bytes) {
    if (count == 0) return TESS_OK;
    tess_cpu_launch *launch = job;
    launch->body = body;
    launch->count = count;
    launch->grain = tess_ceil_div(TESS_PARALLEL_GRAIN, tess_max(item_numel, 1));
    return tess_cpu_launch_function(stream, run_loop, job, job_bytes);
}

const tess_kernel_ops tess_cpu_kernels = {
    .gemm = tess_cpu_gemm,
    .fill = tess_cpu_fill,
    .cast = tess_cpu_cast,
    .copy = tess_cpu_copy,
    .random = tess_cpu_random,
    .adamw = tess_cpu_adamw,
    .blend = tess_cpu_blend,
    .norm = tess_cpu_norm,
    .clip = tess_cpu_clip,
    .embedding_forward = tess_cpu_embedding_forward,
    .embedding_backward = tess_cpu_embedding_backward,
    .bias_forward = tess_cpu_bias_forward,
    .bias_backward = tess_cpu_bias_backward,
    .count_targets = tess_cpu_count_targets,
    .softmax_stats = tess_cpu_softmax_stats,
    .cross_entropy = tess_cpu_cross_entropy,
    .absmax = tess_cpu_absmax,
    .quantize = tess_cpu_quantize,
    .dequantize = tess_cpu_dequantize,
};
