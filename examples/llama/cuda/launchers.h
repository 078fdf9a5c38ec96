/* What the .cu files here provide to the C files, and those to each other. */
#ifndef LLAMA_CUDA_LAUNCHERS_H
#define LLAMA_CUDA_LAUNCHERS_H

#include "kernels.h"

TESS_BEGIN_DECLS

/* Slots of llama_kernels. */
tess_status llama_cuda_norm(tess_stream *stream, const llama_norm_args *args);
tess_status llama_cuda_norm_backward(tess_stream *stream, const llama_norm_backward_args *args);
size_t llama_cuda_norm_workspace_bytes(int64_t rows, int64_t width);
tess_status llama_cuda_rope(tess_stream *stream, const llama_rope_args *args);
tess_status llama_cuda_swiglu(tess_stream *stream, const llama_swiglu_args *args);
tess_status llama_cuda_swiglu_backward(tess_stream *stream, const llama_swiglu_args *args);
tess_status llama_cuda_attention(tess_stream *stream, const llama_attention_args *args);
tess_status llama_cuda_attention_backward(tess_stream *stream, const llama_attention_args *args);
size_t llama_cuda_attention_workspace_bytes(const llama_attention_shape *shape, tess_dtype dtype,
                                            int32_t threads);

/* Moves heads between the model's order and the order in which attention multiplies them:
 *   by_token  [samples, seq, kv_heads, group * head_dim], with tokens `token_stride` apart
 *   by_head   [samples, kv_heads, seq, group * head_dim] */
typedef struct llama_regroup_args {
    tess_dtype dtype;
    bool to_tokens;
    bool heads_f32; /* by_head is f32 instead of `dtype`; only with to_tokens */
    llama_attention_shape shape;
    int64_t group, token_stride;
    void *by_token, *by_head;
} llama_regroup_args;

tess_status llama_cuda_regroup(tess_stream *stream, const llama_regroup_args *args);

/* Rows of scores are padded to a multiple of this many columns, so that loads can be wide. */
#define LLAMA_SCORE_ALIGNMENT 8

/* The causal softmax of the queries at positions [first, end) against the keys at [0, end). Each
 * matrix is [samples, kv_heads, end - first, heads / kv_heads] rows, `row_stride` apart.
 * Forward sets `weights` and attention.lse from `scores`. Backward sets `weights` again, and
 * `score_grads` from `weight_grads`. Masked entries become 0. */
typedef struct llama_softmax_args {
    llama_attention_args attention;
    int64_t first, end, row_stride;
    const float *scores, *weight_grads;
    void *weights, *score_grads;
} llama_softmax_args;

tess_status llama_cuda_softmax(tess_stream *stream, const llama_softmax_args *args);
tess_status llama_cuda_softmax_backward(tess_stream *stream, const llama_softmax_args *args);

TESS_END_DECLS
#endif
