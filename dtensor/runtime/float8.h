/* Products of 8-bit floats, on any back end. */
#ifndef TESS_DTENSOR_RUNTIME_FLOAT8_H
#define TESS_DTENSOR_RUNTIME_FLOAT8_H

#include "dtensor/runtime/runtime.h"

/* The workspace in which a product of these sizes is emulated. */
static inline int64_t tess_float8_gemm_bytes(int64_t m, int64_t n, int64_t k) {
    return (m + n) * tess_float8_stride(k) * (int64_t)sizeof(uint16_t);
}

/* Enqueues the product, in which any size may be 0. What the back end cannot multiply as it is, it
 * multiplies in bf16, which holds the same values. `workspace` is on 16 bytes. */
tess_status tess_float8_multiply(tess_stream *stream, const tess_float8_gemm *product,
                                 void *workspace);

#endif
