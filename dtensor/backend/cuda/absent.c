/* Takes the CUDA back end's place in a build without it. */
#include "dtensor/core/util.h"
#include "dtensor/runtime/backend.h"

#include <tessera/interop_cuda.h>

static tess_status absent(void) {
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "this build of Tessera has no CUDA back end; install "
                                           "the CUDA toolkit and NCCL, and build again");
}

tess_status tess_cuda_backend(const tess_backend **out) {
    *out = NULL;
    return absent();
}

tess_status tess_context_use_cuda_stream(tess_context *context, struct CUstream_st *native) {
    (void)context, (void)native;
    return absent();
}

tess_status tess_stream_create_on_cuda(tess_context *context, const char *name,
                                       tess_stream_role role, struct CUstream_st *native,
                                       tess_stream **out) {
    (void)context, (void)name, (void)role, (void)native;
    TESS_REQUIRE(out);
    *out = NULL;
    return absent();
}

tess_status tess_group_use_nccl_comm(tess_group *group, struct ncclComm *comm) {
    (void)group, (void)comm;
    return absent();
}
