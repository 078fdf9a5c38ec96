/* What attention on a GPU asks of cuda/. The host code that plans it is in every build, so that
 * memory can be estimated anywhere. */
#ifndef TESS_DTENSOR_NN_GPU_H
#define TESS_DTENSOR_NN_GPU_H

#include "dtensor/core/scalar.h"
#include "dtensor/nn/cudnn.h"

TESS_BEGIN_DECLS

/* The keys that a query sees. */
TESS_SCALAR tess_span tess_keys_seen(const tess_attention_shape *s, int64_t query) {
    const int64_t own = s->keys - s->queries + query, reach = s->window ? s->window : s->keys;
    const int64_t end = own + (s->causal ? 1 : reach);
    const tess_span keys = {own < reach ? 0 : own - reach + 1, end < s->keys ? end : s->keys};
    return keys;
}

/* The softmax of the queries [first, end) against the keys [first_key, first_key + keys). Each
 * matrix has [samples, kv_heads, end - first, heads / kv_heads] rows, `row_stride` apart, which is
 * a multiple of 8. Forward sets `weights` and attention.lse from `scores`. Backward sets `weights`
 * again, and `score_grads` from `weight_grads`. Masked entries become 0. */
typedef struct tess_softmax_args {
    tess_attention_args attention;
    int64_t first, end, first_key, keys, row_stride;
    const float *scores, *weight_grads;
    void *weights, *score_grads;
} tess_softmax_args;

#define TESS_MOST_DOCUMENTS 256

/* Where packed documents lie, in the form that cuDNN reads from device memory. */
typedef struct tess_document_table {
    int32_t query_lengths[TESS_MOST_DOCUMENTS], key_lengths[TESS_MOST_DOCUMENTS];
    int64_t offsets[TESS_CUDNN_TENSORS][TESS_MOST_DOCUMENTS + 2]; /* even, to stay on 16 bytes */
} tess_document_table;

/* Fills `table` for documents that hold the keys [starts[i], starts[i + 1]). The first `lead` keys
 * have no query. */
typedef struct tess_documents_args {
    tess_document_table *table;
    int64_t strides[TESS_CUDNN_TENSORS];
    int32_t starts[TESS_MOST_DOCUMENTS + 1], lead;
} tess_documents_args;

typedef struct tess_nn_gpu_ops {
    tess_status (*softmax)(tess_stream *stream, const tess_softmax_args *args);
    tess_status (*documents)(tess_stream *stream, const tess_documents_args *args);
    /* The calls of cudnn.h, on the context's GPU. */
    tess_status (*open)(tess_context *context, tess_cudnn **out);
    void (*close)(tess_context *context, tess_cudnn *cudnn);
    tess_status (*prepare)(tess_context *context, tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                           int64_t *workspace_bytes);
    tess_status (*run)(tess_stream *stream, tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                       const tess_cudnn_buffers *buffers);
} tess_nn_gpu_ops;

/* Its slots are NULL in a build without CUDA. */
// NOLINTNEXTLINE(bugprone-dynamic-static-initializers): defined in C.
extern const tess_nn_gpu_ops tess_nn_gpu;

/* blocked.c: the `attention` slots of tess_nn_cuda. */

tess_status tess_blocked_attention(tess_stream *stream, const tess_attention_args *args);
int64_t tess_blocked_attention_bytes(const tess_attention_shape *shape, int32_t threads);

/* fused.c: attention on cuDNN, in slices that fit a workspace. */

typedef struct tess_fused {
    tess_context *context; /* NULL if it only plans */
    tess_cudnn *cudnn;
    tess_attention_shape shape; /* the largest */
    bool documents, deterministic;
    int64_t workspace_bytes;
} tess_fused;

#define TESS_FUSED_WORKSPACE_BYTES ((int64_t)3 << 29)

/* What the smallest slice needs: one KV head of one sample. */
int64_t tess_fused_least_bytes(const tess_fused *fused);
/* Sets workspace_bytes. TESS_ERR_UNSUPPORTED if cuDNN has no kernel for the shape. */
tess_status tess_fused_plan(tess_fused *fused);
tess_status tess_fused_run(const tess_fused *fused, tess_stream *stream,
                           const tess_attention_args *args, const int32_t *starts,
                           int64_t documents);

TESS_END_DECLS
#endif
