/* The tables of what the layers do on a GPU. */
#include "dtensor/backend/cuda/device.h"
#include "dtensor/nn/cuda/launch.h"

TESS_NN_CUDA_KERNELS(TESS_CUDA_DEFINE_SLOT)

/* Making or freeing a handle, and loading a graph's kernels, may synchronise the device. */
static tess_status open_cudnn(tess_context *context, tess_cudnn **out) {
    void *library = NULL;
    TESS_TRY(tess_cudnn_load(&library));
    TESS_TRY(tess_cuda_wait_collectives(context->impl));
    return tess_cudnn_open(library, out);
}

static void close_cudnn(tess_context *context, tess_cudnn *cudnn) {
    if (!tess_context_failed(context)) tess_cuda_wait_collectives(context->impl);
    if (tess_cuda_may_free(context->impl, NULL)) tess_cudnn_close(cudnn);
}

static tess_status prepare(tess_context *context, tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                           int64_t *workspace_bytes) {
    if (tess_cudnn_workspace_bytes(cudnn, graph) < 0) {
        TESS_TRY(tess_cuda_wait_collectives(context->impl));
        TESS_TRY(tess_cudnn_build(cudnn, graph));
    }
    *workspace_bytes = tess_cudnn_workspace_bytes(cudnn, graph);
    return TESS_OK;
}

static tess_status run(tess_stream *stream, tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                       const tess_cudnn_buffers *buffers) {
    TESS_TRY(tess_cuda_enter(tess_cuda_of(stream)));
    const tess_status status = tess_cudnn_run(cudnn, graph, buffers, stream->native);
    return status == TESS_ERR_DEVICE ? tess_context_fail(stream->context, status) : status;
}

const tess_nn_gpu_ops tess_nn_gpu = {
    .softmax = softmax_slot,
    .documents = documents_slot,
    .open = open_cudnn,
    .close = close_cudnn,
    .prepare = prepare,
    .run = run,
};

const tess_nn_kernels tess_nn_cuda = {
    .norm = nn_norm_slot,
    .norm_sums = nn_norm_sums_slot,
    .norm_backward = nn_norm_backward_slot,
    .add_terms = add_terms_slot,
    .sum_rows = sum_rows_slot,
    .sum_squares = sum_squares_slot,
    .routing = routing_slot,
    .rope = rope_slot,
    .activation = activation_slot,
    .attention = tess_blocked_attention,
    .attention_bytes = tess_blocked_attention_bytes,
};
