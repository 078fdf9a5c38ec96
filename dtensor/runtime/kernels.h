/* The kernels that the library needs from a back end.
 *
 * Each slot enqueues its work and copies its arguments, lists included. Callers have checked types
 * and sizes; any size may be 0. Pointers are aligned to their element only. Every result is the
 * same from run to run, so no kernel adds floats with atomics. "Compute type" is f32, bf16 or f16.
 * `padding` is a number of elements after each row of activations, which no kernel touches. */
#ifndef TESS_DTENSOR_RUNTIME_KERNELS_H
#define TESS_DTENSOR_RUNTIME_KERNELS_H

#include "dtensor/core/strided.h"

#include <tessera/ops.h>

TESS_BEGIN_DECLS

typedef struct tess_fill_args {
    void *dst;
    tess_dtype dtype;
    int64_t numel;
    double value;
} tess_fill_args;

/* dst (+)= scale * *device_scale * src, for any two types. Arithmetic is f32 if both types are
 * compute types, else f64. With no scale and no accumulation it is exactly tess_host_cast. */
typedef struct tess_cast_args {
    void *dst;
    const void *src; /* may equal dst if the types match */
    tess_dtype dst_dtype, src_dtype;
    int64_t numel;
    double scale;
    const float *device_scale; /* may be NULL */
    bool accumulate;
} tess_cast_args;

/* A strided tess_host_cast; with `accumulate`, dst += src as in tess_cast_args. */
typedef struct tess_copy_args {
    void *dst;
    const void *src;
    tess_dtype dst_dtype, src_dtype;
    tess_strided walk;
    bool accumulate;
} tess_copy_args;

typedef enum tess_random_kind {
    TESS_RANDOM_UNIFORM,  /* in [a, b) before rounding to the type */
    TESS_RANDOM_NORMAL,   /* mean a, standard deviation b */
    TESS_RANDOM_BERNOULLI /* b with probability a, else 0 */
} tess_random_kind;

/* Each element is a function of seed, draw and its global row-major index alone, and the same on
 * both back ends. The source side of `walk` gives that index. */
typedef struct tess_random_args {
    void *dst;
    tess_dtype dtype; /* any */
    tess_random_kind kind;
    float a, b;
    uint64_t seed, draw;
    tess_strided walk;
} tess_random_args;

/* One parameter's shard in an AdamW step. */
typedef struct tess_adamw_item {
    float *param, *exp_avg, *exp_avg_sq;
    const float *grad;
    int64_t numel;
    int64_t *step;     /* advanced before use, also when numel is 0; no two items share one */
    const float *used; /* the item is skipped, step included, if this is 0; may be NULL */
    double lr, beta1, beta2, eps, weight_decay;
    void *bf16_copy; /* receives the new `param`, unless the item is skipped; may be NULL */
} tess_adamw_item;

/* PyTorch's AdamW on grad * *grad_scale. A scale that is NaN skips every item. */
typedef struct tess_adamw_args {
    const tess_adamw_item *items; /* in host memory */
    int64_t count;
    const float *grad_scale; /* may be NULL */
} tess_adamw_args;

/* dst = x_factor * x + y_factor * *y_scale * y / norm, in f32. With `y_squares`, norm is its root
 * rounded to bf16, but at least `least_norm`; else 1. Nothing is written if *grad_scale is NaN or
 * *used is 0. Pointers to one value may be NULL. */
typedef struct tess_blend_args {
    void *dst; /* may be x or y */
    const void *x;
    const float *y;
    tess_dtype dst_dtype, x_dtype; /* f32 or bf16 */
    int64_t numel;
    float x_factor, y_factor;
    const float *y_scale, *grad_scale, *used;
    const double *y_squares;
    float least_norm;
} tess_blend_args;

typedef struct tess_norm_item {
    const float *data;
    int64_t numel;
} tess_norm_item;

/* *total = the sum of |x|^p over all items, or for an infinite p their largest |x|. A NaN element
 * makes it NaN, or infinity for an infinite p, which survives a reduction by max. */
typedef struct tess_norm_args {
    const tess_norm_item *items; /* in host memory */
    int64_t count;
    double p;
    double *total;
} tess_norm_args;

/* *norm = the p-th root of *total (itself for an infinite p). *scale = NaN if that is not finite,
 * else min(1, max_norm / (norm + 1e-6)), or 1 if max_norm is 0. */
typedef struct tess_clip_args {
    const double *total;
    double p, max_norm;
    float *norm, *scale;
} tess_clip_args;

/* `table` holds rows [first_row, first_row + rows) of an embedding. Both types are compute types.
 * Forward:  activations[t] = table[ids[t] - first_row], or zeros for an id outside those rows.
 * Backward: table[ids[t] - first_row] += activations[t], skipping such ids and the frozen one. */
typedef struct tess_embedding_args {
    void *table, *activations;
    tess_dtype table_dtype, activation_dtype;
    const int32_t *ids;
    int64_t tokens, width, first_row, rows, padding;
    int64_t frozen; /* 1 + an id, or 0 */
} tess_embedding_args;

/* Both types are compute types.
 * Forward:  matrix[r, c] += bias[c].
 * Backward: bias[c] (+)= the sum over r of matrix[r, c], summed in f32. */
typedef struct tess_bias_args {
    void *matrix, *bias;
    tess_dtype matrix_dtype, bias_dtype;
    int64_t rows, columns;
    bool accumulate; /* backward only */
    int64_t padding;
} tess_bias_args;

/* *count (+)= the number of targets other than ignore_index. */
typedef struct tess_count_args {
    const int32_t *targets;
    int64_t tokens;
    int32_t ignore_index;
    bool accumulate;
    double *count;
} tess_count_args;

/* What one vocabulary shard knows of one token. An empty shard has max -infinity and zeros. */
typedef struct tess_softmax_stats {
    float max;
    float sum;    /* of exp(logit - max) */
    float target; /* the target's logit if it is in this shard, else 0 */
} tess_softmax_stats;

/* Cross-entropy over a sharded vocabulary, in two kernels with an all-gather of stats between.
 * softmax_stats writes stats[shard][token] from the logits; one shard may leave that to the second.
 * cross_entropy reads all the stats. With w = 1 / *token_count (0 if that is 0), it sets
 *   *loss (+)= w * the sum of the tokens' losses, the same on every shard, and
 *   grad = grad_scale * w * (softmax - one-hot).
 * An ignored token has no loss and a zero gradient; any other target outside [0, vocabulary) has a
 * NaN loss and gradient. */
typedef struct tess_cross_entropy_args {
    const void *logits; /* [tokens, columns] of a compute type */
    void *grad;         /* like logits; may equal it, or be NULL */
    tess_dtype dtype;
    int32_t ignore_index;
    const int32_t *targets;
    int64_t tokens, columns, padding, first_column, vocabulary;
    tess_softmax_stats *stats; /* [shards, tokens] */
    int32_t shard, shards;
    const double *token_count;
    double *loss;
    float grad_scale;
    bool accumulate; /* of the loss */
    double quantum;  /* unless 0, each token's share of the loss is rounded to a multiple of it */
} tess_cross_entropy_args;

/* cuBLASLt wants rows of 8-bit floats to start on a multiple of this. */
#define TESS_FLOAT8_ROW_BYTES 16

static inline int64_t tess_float8_stride(int64_t width) {
    return (width + TESS_FLOAT8_ROW_BYTES - 1) / TESS_FLOAT8_ROW_BYTES * TESS_FLOAT8_ROW_BYTES;
}

/* `src` is [rows, width], and `dtype` e4m3 or e5m2.
 * absmax:     raises *absmax as tess_op_absmax does.
 * quantize:   writes tess_op_quantize's codes to `dst` and `transposed`, and its scale to *scale;
 *             each may be NULL. A `src` of `dtype` holds the codes already.
 * dequantize: dst = *scale * src, from codes to bf16. */
typedef struct tess_float8_args {
    const void *src;
    void *dst;
    tess_dtype src_dtype, dtype;
    int64_t rows, width, src_stride, dst_stride;
    uint8_t *transposed; /* [width, tess_float8_stride(rows)] on 16 bytes, padded with zeros */
    float *absmax, *scale;
} tess_float8_args;

/* c (+)= (*a_scale * a) (*b_scale * b), where `b` is transposed and `a` is not. They are codes, of
 * which at most one is e5m2, and `c` is f32 or bf16. Row strides are given, and alpha is not. */
typedef struct tess_float8_gemm {
    tess_gemm gemm;
    const float *a_scale, *b_scale; /* on 16 bytes */
    bool fast;                      /* sums may keep fewer bits than f32 has */
} tess_float8_gemm;

typedef struct tess_kernel_ops {
    /* The defaults of `gemm` are filled in, and m, n, k and batch are positive. */
    tess_status (*gemm)(tess_stream *stream, const tess_gemm *gemm);
    tess_status (*fill)(tess_stream *stream, const tess_fill_args *args);
    tess_status (*cast)(tess_stream *stream, const tess_cast_args *args);
    tess_status (*copy)(tess_stream *stream, const tess_copy_args *args);
    tess_status (*random)(tess_stream *stream, const tess_random_args *args);
    tess_status (*adamw)(tess_stream *stream, const tess_adamw_args *args);
    tess_status (*blend)(tess_stream *stream, const tess_blend_args *args);
    tess_status (*norm)(tess_stream *stream, const tess_norm_args *args);
    tess_status (*clip)(tess_stream *stream, const tess_clip_args *args);
    tess_status (*embedding_forward)(tess_stream *stream, const tess_embedding_args *args);
    tess_status (*embedding_backward)(tess_stream *stream, const tess_embedding_args *args);
    tess_status (*bias_forward)(tess_stream *stream, const tess_bias_args *args);
    tess_status (*bias_backward)(tess_stream *stream, const tess_bias_args *args);
    tess_status (*count_targets)(tess_stream *stream, const tess_count_args *args);
    tess_status (*softmax_stats)(tess_stream *stream, const tess_cross_entropy_args *args);
    tess_status (*cross_entropy)(tess_stream *stream, const tess_cross_entropy_args *args);
    tess_status (*absmax)(tess_stream *stream, const tess_float8_args *args);
    tess_status (*quantize)(tess_stream *stream, const tess_float8_args *args);
    tess_status (*dequantize)(tess_stream *stream, const tess_float8_args *args);
    /* One product with positive sizes. Sets *done unless it refuses them. May be NULL. */
    tess_status (*float8_gemm)(tess_stream *stream, const tess_float8_gemm *product, bool *done);
} tess_kernel_ops;

/* The kernels for data in `memory`: the back end's for device memory, and otherwise the CPU's,
 * which (GEMM apart) run on a stream of either back end. Offloaded optimizers rely on that. */
const tess_kernel_ops *tess_kernels(const tess_stream *stream, tess_memory memory);

TESS_END_DECLS
#endif
