/* In place of nf4_kernels.cu, in a build without CUDA. */
#include "format.h"

tess_status tess_nf4_launch(void *stream, const tess_ext_blocks *blocks, bool decoding) {
    (void)stream;
    (void)blocks;
    (void)decoding;
    return tess_error_set(TESS_ERR_UNSUPPORTED, "the NF4 extension was built without CUDA");
}
