/* The kernels that the layers need beside products, embeddings and the loss.
 *
 * Each slot enqueues its work and copies its arguments. Pointers are to device memory and aligned
 * to their element only; a workspace is aligned to 256 bytes, and its contents mean nothing between
 * calls. Data is of type `dtype` (f32 or bf16) unless declared otherwise, and arithmetic is f32.
 * Any count of tokens or heads may be 0. No result depends on the order of atomics. */
#ifndef TESS_DTENSOR_NN_KERNELS_H
#define TESS_DTENSOR_NN_KERNELS_H

#include "dtensor/core/scalar.h"
#include "dtensor/core/util.h"

#include <tessera/context.h>
#include <tessera/nn.h>

TESS_BEGIN_DECLS

/* A row for each token, `stride` elements apart. */
typedef struct tess_pitched {
    void *data;
    int64_t stride;
} tess_pitched;

static inline tess_pitched tess_pitched_at(tess_pitched rows, tess_dtype dtype, int64_t token,
                                           int64_t column) {
    rows.data = tess_element(rows.data, dtype, token * rows.stride + column);
    return rows;
}

typedef struct tess_norm_stats {
    float mean;  /* 0 unless the norm is centred */
    float scale; /* 1 / sqrt(variance + eps) */
} tess_norm_stats;

/* With n = (x - mean) * scale, w = weight_offset + weight and g = dy * w: */
typedef struct tess_norm_sums {
    float plain;    /* the sum of g */
    float weighted; /* the sum of g * n; in forward, of x^2 * share */
} tess_norm_sums;

/* RMSNorm or LayerNorm of `groups` runs of `width` elements, side by side in each token's row.
 *   forward:   y = n * w + bias + residual, and copy = x; writes `stats`
 *   backward:  dx = scale * (g - mean(g) if centred - n * mean(g * n)) + residual
 *              dweight (+)= the sum of dy * n, and dbias (+)= that of dy
 *              y = n * w + bias, so that the next weight gradient need not compute it again
 * `bias` with `dbias`, `residual`, `copy` and backward's `y` may be absent. A result may be in the
 * place of `dy` or `residual`.
 *
 * For an uncentred run that ranks hold in pieces, `sums` is not NULL: norm_sums writes this rank's
 * terms there (backward's if there is a `dy`), and the other slots expect the totals. */
typedef struct tess_nn_norm_args {
    tess_dtype dtype, grad_dtype;
    bool centred, accumulate_dweight, accumulate_dbias;
    float eps, weight_offset;
    int64_t tokens, groups, width;
    const void *weight, *bias; /* [width] */
    tess_pitched x, y, residual, copy, dy, dx;
    tess_norm_stats *stats; /* [tokens, groups] */
    void *dweight, *dbias;  /* of grad_dtype */
    void *workspace;        /* of backward */
    float *absmax;          /* may be NULL; raised to the largest |y|, or in backward |dx| */

    tess_norm_sums *sums; /* [tokens, groups] */
    int64_t whole_width;  /* `width`, unless the run is in pieces */
    float share;          /* 1 / the number of ranks that hold this piece */
} tess_nn_norm_args;

/* Backward sums the parameters' gradients over stripes of runs, and then over the stripes. */
static inline int64_t tess_norm_stripes(tess_device device, int64_t runs) {
    return tess_min(tess_ceil_div(runs, 4), device == TESS_DEVICE_CUDA ? 528 : 32);
}

/* The workspace: [stripes, width] floats for the weight, as many for the bias if the norm is
 * centred, and on CUDA the sums of runs that are too wide for one block. */
static inline int64_t tess_norm_workspace_bytes(tess_device device, int64_t runs, int64_t width) {
    return 2 * (tess_norm_stripes(device, runs) * width + runs) * (int64_t)sizeof(float);
}

/* Rotates the first `dims` elements of each head in place. With half = dims / 2, c = table[p, i]
 * and s = table[p, half + i] for a token's position p, negated if `inverse` (the backward pass):
 *   (x[i], x[half + i]) = (c * x[i] - s * x[half + i], s * x[i] + c * x[half + i]) */
typedef struct tess_nn_rope_args {
    tess_dtype dtype;
    bool inverse;
    int64_t tokens, heads, head_dim, dims;
    const int32_t *positions;
    const float *table; /* [positions, dims] */
    tess_pitched x;
} tess_nn_rope_args;

/* A row of `x` is `width` inputs a and then, if `gated`, `width` factors u.
 * Forward:  y = f(a) * u.
 * Backward: `y` holds the gradient of that. It becomes the forward value, and `x` its gradient. */
typedef struct tess_nn_activation_args {
    tess_dtype dtype;
    tess_activation function;
    bool gated, backward;
    int64_t tokens, width;
    tess_pitched x, y;
    float *absmax;       /* may be NULL; raised to the largest |y|, or in backward |x| */
    bool value_unwanted; /* backward may leave `y` as it is */
} tess_nn_activation_args;

/* Each of `samples` has `keys` positions, of which the last `queries` ask. `heads` is a multiple of
 * `kv_heads`, and query head i uses KV head i / (heads / kv_heads). The query at position t sees
 * key u unless `causal` and u > t, or `window` is set and |t - u| >= window. */
typedef struct tess_attention_shape {
    tess_dtype dtype;
    int32_t causal;
    int64_t samples, queries, keys, heads, kv_heads, head_dim, window;
    double scale;
} tess_attention_shape;

/* out[t] = the sum over the keys u that t sees of exp(z[t, u] - lse[t]) * v[u], where
 * z[t, u] = scale * q[t] . k[u] and lse[t] makes the weights add up to 1. Heads lie side by side in
 * a row. Backward reads what forward read and wrote, and overwrites dq, dk and dv. */
typedef struct tess_attention_args {
    tess_attention_shape shape; /* no extent is 0 */
    bool backward;
    tess_pitched q, out, dout, dq; /* samples * queries rows */
    tess_pitched k, v, dk, dv;     /* samples * keys rows */
    float *lse;                    /* [samples, heads, queries] */
    void *workspace;
    tess_sum_order order;
} tess_attention_args;

/* Terms of exact sums, each rounded to a multiple of `quantum`.
 * add_terms: sums (+)= terms, which are f32.
 * sum_rows:  each of a token's `groups` runs is added to the one row of `sums` or, with `ids`, to
 *            the row of its id as in tess_embedding_args. With `x`, terms are first multiplied by
 *            (x - mean) * scale. */
typedef struct tess_nn_terms_args {
    tess_dtype dtype;
    bool add;
    double quantum;
    int64_t rows, groups, columns;
    tess_pitched terms, x, sums;
    const tess_norm_stats *stats;
    const int32_t *ids;
    int64_t first_id, id_count, frozen;
} tess_nn_terms_args;

/* -1 if the token has none. */
TESS_SCALAR int64_t tess_row_of_sums(const tess_nn_terms_args *a, int64_t token) {
    if (!a->ids) return 0;
    const int64_t id = a->ids[token], row = id - a->first_id;
    return row < 0 || row >= a->id_count || id + 1 == a->frozen ? -1 : row;
}

/* Squares span too many magnitudes for one quantum. Each of these parts has 18 bits, so that 2^35
 * of them add up exactly. */
enum { TESS_SQUARE_DIGITS = 4 };

typedef struct tess_square_digits {
    double first, second, third, fourth;
} tess_square_digits;

TESS_SCALAR tess_square_digits tess_digits_of_square(double value) {
    const double square = value * value, first = tess_quantise(square, 0x1p-14);
    const double second = tess_quantise(square - first, 0x1p-32);
    const double third = tess_quantise(square - first - second, 0x1p-50);
    const tess_square_digits digits = {first, second, third,
                                       tess_quantise(square - first - second - third, 0x1p-68)};
    return digits;
}

/* sums[i] += part i of each element's square. */
typedef struct tess_nn_squares_args {
    const float *data;
    int64_t numel;
    double *sums;
} tess_nn_squares_args;

struct tess_routing_args; /* in routing.h */

typedef struct tess_nn_kernels {
    tess_status (*add_terms)(tess_stream *stream, const tess_nn_terms_args *args);
    tess_status (*sum_rows)(tess_stream *stream, const tess_nn_terms_args *args);
    tess_status (*sum_squares)(tess_stream *stream, const tess_nn_squares_args *args);
    tess_status (*norm)(tess_stream *stream, const tess_nn_norm_args *args);
    tess_status (*norm_sums)(tess_stream *stream, const tess_nn_norm_args *args);
    tess_status (*norm_backward)(tess_stream *stream, const tess_nn_norm_args *args);
    tess_status (*rope)(tess_stream *stream, const tess_nn_rope_args *args);
    tess_status (*routing)(tess_stream *stream, const struct tess_routing_args *args);
    tess_status (*activation)(tess_stream *stream, const tess_nn_activation_args *args);
    tess_status (*attention)(tess_stream *stream, const tess_attention_args *args);
    /* The CPU's workspace, for either pass. It also serves fewer samples or positions. */
    int64_t (*attention_bytes)(const tess_attention_shape *shape, int32_t threads);
} tess_nn_kernels;

// NOLINTBEGIN(bugprone-dynamic-static-initializers): they are defined in C.
extern const tess_nn_kernels tess_nn_cpu_baseline, tess_nn_cpu_avx2, tess_nn_cpu_avx512;
/* Its slots are NULL in a build without CUDA, where no context could reach them. */
extern const tess_nn_kernels tess_nn_cuda;
// NOLINTEND(bugprone-dynamic-static-initializers)

static inline const tess_nn_kernels *tess_nn_kernels_for(tess_device device) {
    const tess_nn_kernels *const cpu[] = {&tess_nn_cpu_baseline, &tess_nn_cpu_avx2,
                                          &tess_nn_cpu_avx512};
    return device == TESS_DEVICE_CUDA ? &tess_nn_cuda : cpu[tess_cpu_best_isa()];
}

TESS_END_DECLS
#endif
