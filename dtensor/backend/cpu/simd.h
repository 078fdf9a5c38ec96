/* The inner loops of the kernels, compiled once for each instruction set. */
#ifndef TESS_DTENSOR_BACKEND_CPU_SIMD_H
#define TESS_DTENSOR_BACKEND_CPU_SIMD_H

#include "dtensor/runtime/kernels.h"

/* Types other than f32 are computed on in blocks of this many elements, which stay in L1. */
#define TESS_BLOCK_NUMEL 1024

/* The factors of one AdamW step. */
typedef struct tess_adamw_factors {
    float grad_scale, decay, beta2, one_minus_beta1, one_minus_beta2;
    float step_size, inverse_root_correction, eps;
} tess_adamw_factors;

typedef struct tess_simd {
    /* memcpy for data that another core has just written or is about to read. The string
     * instructions that memcpy may choose are slow at that. */
    void (*copy)(void *dst, const void *src, size_t bytes);
    /* dst = sources[0] op sources[1] op ..., in that order and in f32 for 16-bit floats. `dst` may
     * be one of the two or more sources. NaN survives max and min. */
    void (*reduce)(void *dst, const void *const *sources, int32_t count, tess_dtype dtype,
                   tess_reduce_op op, int64_t numel);
    /* dst (+)= scale * src in f32, for compute types. `dst` may be `src`. */
    void (*scale)(void *dst, tess_dtype dst_dtype, const void *src, tess_dtype src_dtype,
                  int64_t numel, float scale, bool accumulate);
    /* The 4 * count random values from block `first_block` on; at most TESS_BLOCK_NUMEL. */
    void (*random)(float *dst, const tess_random_args *args, int64_t first_block, int64_t count);
    void (*adamw)(const tess_adamw_item *item, const tess_adamw_factors *factors, int64_t begin,
                  int64_t end);
    void (*blend)(const tess_blend_args *args, float y_factor, int64_t begin, int64_t end);
    /* As tess_norm_args defines its total. */
    double (*norm)(const float *data, int64_t numel, double p);
    /* The largest element that is not NaN, or -infinity. */
    float (*max)(const float *data, int64_t numel);
    /* The sum of exp(data - shift), and dst = factor * exp(src - shift). No element exceeds
     * `shift`, and `dst` may be `src`. */
    float (*sum_exp)(const float *data, int64_t numel, float shift);
    void (*scaled_exp)(float *dst, const float *src, int64_t numel, float shift, float factor);
    /* Of f32 or bf16: the largest magnitude that is not NaN, and the codes of factor * src. */
    float (*absmax)(const void *data, tess_dtype dtype, int64_t numel);
    void (*quantize)(uint8_t *dst, tess_dtype dtype, const void *src, tess_dtype src_dtype,
                     int64_t numel, float factor);
} tess_simd;

extern const tess_simd tess_simd_baseline, tess_simd_avx2, tess_simd_avx512;

const tess_simd *tess_simd_best(void);

#endif
