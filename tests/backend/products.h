/* One matrix product against an f64 reference. */
#ifndef TESS_TESTS_BACKEND_PRODUCTS_H
#define TESS_TESTS_BACKEND_PRODUCTS_H

#include "tests/backend/buffers.h"

/* Zero fields take the defaults of tess_gemm. */
typedef struct product {
    int64_t m, n, k, batch;
    tess_dtype input, output;
    bool a_transposed, b_transposed, accumulate;
    bool shared_a, shared_b; /* by the whole batch */
    float alpha;
    int64_t padding; /* elements between rows and between matrices, which hold NaN */
} product;

/* Runs it on `stream`, which may be of another CPU context, and returns the result. */
buffer check_product(tess_stream *stream, product p);

#endif
