/* The trainer's own kernels: everything in a Llama that is neither a matrix product nor a loss.
 *
 * Each slot enqueues its work on `stream` and copies its arguments. Pointers are to device memory
 * and aligned to their element only; a workspace is aligned to 256 bytes, and its contents mean
 * nothing between calls. Tensors are contiguous and row-major, and of type `dtype` (f32 or bf16)
 * unless declared as float. Arithmetic is f32. Any count of rows, samples, heads or columns may be
 * 0. Results are the same from run to run, so no kernel adds floats with atomics. */
#ifndef LLAMA_KERNELS_H
#define LLAMA_KERNELS_H

#include <tessera/context.h>

TESS_BEGIN_DECLS

/* A residual connection and the RMSNorm after it, row by row:
 *   h = x + delta, rounded to `dtype` and stored in `sum`; or h = x, if `delta` is NULL
 *   y = h * weight / sqrt(mean(h^2) + eps) */
typedef struct llama_norm_args {
    tess_dtype dtype;
    float eps;
    int64_t rows, width; /* width is positive */
    const void *x;       /* [rows, width] */
    const void *delta;   /* [rows, width] or NULL */
    const void *weight;  /* [width] */
    void *sum;           /* [rows, width]; may equal x; not touched if delta is NULL */
    void *y;             /* [rows, width]; may equal delta */
} llama_norm_args;

/* With r = 1 / sqrt(mean(h^2) + eps) and g = dy * weight, row by row:
 *   dh (+)= r * g - r^3 * h * mean(g * h)
 *   dweight (+)= the sum over rows of dy * h * r; with no rows, that sum is 0 */
typedef struct llama_norm_backward_args {
    tess_dtype dtype;
    float eps;
    int64_t rows, width;
    const void *h, *dy; /* [rows, width] */
    const void *weight; /* [width] */
    void *dh;           /* [rows, width] */
    float *dweight;     /* [width] */
    bool accumulate_dh, accumulate_dweight;
    void *workspace;
} llama_norm_backward_args;

/* One rank's attention. A row of `qkv` is `heads` queries, `kv_heads` keys and `kv_heads` values of
 * `head_dim` elements each; row s * seq + t is position t of sample s. `heads` is a multiple of
 * `kv_heads`, and query head i uses key and value head i / (heads / kv_heads). `heads` may be 0
 * while `kv_heads` is not. `seq` is positive, and `head_dim` is positive and even. */
typedef struct llama_attention_shape {
    int64_t samples, seq, heads, kv_heads, head_dim;
} llama_attention_shape;

/* Rotates the queries and keys in place. With half = head_dim / 2, c = table[t, i] and
 * s = table[t, half + i], negated if `inverse` (which is the backward pass):
 *   (x[i], x[half + i]) = (c * x[i] - s * x[half + i], s * x[i] + c * x[half + i]) */
typedef struct llama_rope_args {
    tess_dtype dtype;
    bool inverse;
    llama_attention_shape shape;
    const float *table; /* [seq, head_dim] */
    void *qkv;
} llama_rope_args;

/* Causal attention. For each sample and query head, with z[t, u] = q[t] . k[u] / sqrt(head_dim):
 *   lse[t] = ln(the sum over u <= t of exp(z[t, u]))
 *   out[t] = the sum over u <= t of exp(z[t, u] - lse[t]) * v[u]
 * Forward writes `out` and `lse`, and ignores `dout` and `dqkv`. Backward reads what forward read
 * and wrote, and overwrites all of `dqkv`: with zeros, where `heads` is 0. */
typedef struct llama_attention_args {
    tess_dtype dtype;
    llama_attention_shape shape;
    const void *qkv;
    void *out;        /* [samples * seq, heads * head_dim] */
    float *lse;       /* [samples, heads, seq] */
    const void *dout; /* like out */
    void *dqkv;       /* like qkv, which it does not overlap */
    void *workspace;
} llama_attention_args;

/* A row of `gate_up` is `width` gates g and then `width` values u.
 * Forward:  y = silu(g) * u.
 * Backward: `y` holds the gradient of that, and `gate_up` is replaced by its own gradient. */
typedef struct llama_swiglu_args {
    tess_dtype dtype;
    int64_t rows, width;
    void *gate_up; /* [rows, 2 * width] */
    void *y;       /* [rows, width] */
} llama_swiglu_args;

/* The two size slots are arithmetic that needs no device: `--plan` calls them too. Their result
 * also serves any call with fewer rows, fewer samples or a shorter `seq`. `threads` is
 * tess_context_threads. */
typedef struct llama_kernels {
    tess_status (*norm)(tess_stream *stream, const llama_norm_args *args);
    tess_status (*norm_backward)(tess_stream *stream, const llama_norm_backward_args *args);
    tess_status (*rope)(tess_stream *stream, const llama_rope_args *args);
    tess_status (*attention)(tess_stream *stream, const llama_attention_args *args);
    tess_status (*attention_backward)(tess_stream *stream, const llama_attention_args *args);
    tess_status (*swiglu)(tess_stream *stream, const llama_swiglu_args *args);
    tess_status (*swiglu_backward)(tess_stream *stream, const llama_swiglu_args *args);
    size_t (*norm_workspace_bytes)(int64_t rows, int64_t width);
    /* For both passes. It grows at most linearly with `seq`. */
    size_t (*attention_workspace_bytes)(const llama_attention_shape *shape, tess_dtype dtype,
                                        int32_t threads);
} llama_kernels;

/* The CPU kernels for one instruction set, which this machine must be able to run. */
const llama_kernels *llama_cpu_kernels(tess_cpu_isa isa);

/* The CUDA kernels; NULL in a build without them. */
const llama_kernels *llama_cuda_kernels(void);

TESS_END_DECLS
#endif
