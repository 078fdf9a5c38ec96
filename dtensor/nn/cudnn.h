/* cuDNN's fused attention in bf16, behind a C interface. The caller makes the GPU current. */
#ifndef TESS_DTENSOR_NN_CUDNN_H
#define TESS_DTENSOR_NN_CUDNN_H

#include "dtensor/nn/kernels.h"

TESS_BEGIN_DECLS

/* Forward uses those before TESS_CUDNN_DOUT. */
enum {
    TESS_CUDNN_Q,
    TESS_CUDNN_K,
    TESS_CUDNN_V,
    TESS_CUDNN_OUT,
    TESS_CUDNN_LSE,
    TESS_CUDNN_DOUT,
    TESS_CUDNN_DQ,
    TESS_CUDNN_DK,
    TESS_CUDNN_DV,
    TESS_CUDNN_TENSORS
};

#define TESS_CUDNN_OF_KEYS(tensor)                                                                 \
    ((tensor) == TESS_CUDNN_K || (tensor) == TESS_CUDNN_V || (tensor) >= TESS_CUDNN_DK)

/* One pass at one shape. Has no implicit padding, so that equal graphs are equal bytes.
 *
 * `packed` data is up to `samples` documents of up to `keys` tokens, one after another. Its lse has
 * a row for each token, like the other tensors; otherwise that is [samples, heads, queries]. Only
 * if `queries` is less than `keys` may a document have fewer queries than keys: its last. */
typedef struct tess_cudnn_graph {
    tess_attention_shape shape;
    int64_t strides[TESS_CUDNN_TENSORS]; /* between tokens */
    int64_t backward, deterministic, packed;
} tess_cudnn_graph;

/* Device memory, each on 16 bytes. If the data is packed, a document has lengths, which are 0 if it
 * is unused, and in each tensor an offset in elements. One more offset ends the last. */
typedef struct tess_cudnn_buffers {
    void *tensors[TESS_CUDNN_TENSORS];
    void *workspace;
    int32_t *query_lengths, *key_lengths;
    int64_t *offsets[TESS_CUDNN_TENSORS];
} tess_cudnn_buffers;

/* A handle, and the graphs that have been built on it. */
typedef struct tess_cudnn tess_cudnn;

/* `library` is the result of dlopen. Every failure but the heap's is TESS_ERR_UNSUPPORTED. */
tess_status tess_cudnn_open(void *library, tess_cudnn **out);
void tess_cudnn_close(tess_cudnn *cudnn);
/* Building compiles kernels, which takes seconds. It fails like tess_cudnn_open. */
tess_status tess_cudnn_build(tess_cudnn *cudnn, const tess_cudnn_graph *graph);
/* Negative if the graph has not been built. */
int64_t tess_cudnn_workspace_bytes(const tess_cudnn *cudnn, const tess_cudnn_graph *graph);
tess_status tess_cudnn_run(tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                           const tess_cudnn_buffers *buffers, void *cuda_stream);

TESS_END_DECLS
#endif
