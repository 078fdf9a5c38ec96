/* Takes the CUDA back end's place in a build without it. */
#include "dtensor/backend/backend.h"
#include "dtensor/core/util.h"

tess_status tess_cuda_backend(const tess_backend **out) {
    *out = NULL;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "this build of Tessera has no CUDA back end; install "
                                           "the CUDA toolkit and NCCL, and build again");
}
