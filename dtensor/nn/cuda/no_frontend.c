/* Takes the place of frontend.cpp in a build without cuDNN's headers. */
#include "dtensor/nn/cudnn.h"

static tess_status absent(void) {
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "this build of Tessera has no cuDNN; install its headers "
                     "and its front end, and build again");
}

tess_status tess_cudnn_open(void *library, tess_cudnn **out) {
    (void)library;
    *out = NULL;
    return absent();
}

void tess_cudnn_close(tess_cudnn *cudnn) {
    (void)cudnn;
}

tess_status tess_cudnn_build(tess_cudnn *cudnn, const tess_cudnn_graph *graph) {
    (void)cudnn, (void)graph;
    return absent();
}

int64_t tess_cudnn_workspace_bytes(const tess_cudnn *cudnn, const tess_cudnn_graph *graph) {
    (void)cudnn, (void)graph;
    return -1;
}

tess_status tess_cudnn_run(tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                           const tess_cudnn_buffers *buffers, void *cuda_stream) {
    (void)cudnn, (void)graph, (void)buffers, (void)cuda_stream;
    return absent();
}
