#include "tests/backend/cases.h"
#include "tests/backend/products.h"

static const tess_dtype type_pairs[][2] = {{TESS_F32, TESS_F32},
                                           {TESS_BF16, TESS_BF16},
                                           {TESS_BF16, TESS_F32},
                                           {TESS_F16, TESS_F16},
                                           {TESS_F16, TESS_F32}};

/* Bits 0 and 1 of `variant` transpose the inputs, bit 2 accumulates, and bit 3 scales and pads. */
static product product_of(int64_t m, int64_t n, int64_t k, size_t pair, int variant) {
    return (product){.m = m,
                     .n = n,
                     .k = k,
                     .input = type_pairs[pair][0],
                     .output = type_pairs[pair][1],
                     .a_transposed = variant & 1,
                     .b_transposed = variant & 2,
                     .accumulate = variant & 4,
                     .alpha = variant & 8 ? -0.75F : 0,
                     .padding = variant & 8 ? 3 : 0};
}

void gemm_in_every_type_and_transpose(void **state) {
    for (size_t pair = 0; pair < TESS_COUNT_OF(type_pairs); pair++) {
        for (int variant = 0; variant < 16; variant++) {
            check_product(test_stream(), product_of(29, 43, 19, pair, variant));
        }
    }
}

void gemm_of_vectors_and_single_elements(void **state) {
    for (int ones = 1; ones < 8; ones++) {
        for (int variant = 0; variant < 4; variant++) {
            check_product(test_stream(),
                          product_of(ones & 1 ? 1 : 12, ones & 2 ? 1 : 32, ones & 4 ? 1 : 8,
                                     ones % 3, variant + 4 * (ones % 4)));
        }
    }
}

/* Each of m, n and k is in turn longer than any block. The last shape is large enough for oneDNN
 * and for several threads. */
void gemm_across_cache_blocks(void **state) {
    const int64_t shapes[][3] = {
        {1100, 17, 9}, {7, 1100, 9}, {13, 35, 1100}, {7, 1050, 530}, {131, 257, 129}};
    for (size_t s = 0; s < TESS_COUNT_OF(shapes); s++) {
        for (int i = 0; i < 6; i++) {
            const int variant = (i * 7 + (int)s * 5) % 16;
            check_product(test_stream(),
                          product_of(shapes[s][0], shapes[s][1], shapes[s][2], i % 3, variant));
        }
    }
}

void gemm_in_batches(void **state) {
    for (int variant = 0; variant < 16; variant++) {
        product p = product_of(9, 21, 14, variant % TESS_COUNT_OF(type_pairs), variant);
        p.batch = 3;
        p.shared_a = variant % 3 == 1;
        p.shared_b = variant % 3 == 2;
        check_product(test_stream(), p);
    }
    product large = product_of(67, 65, 63, 1, 2);
    large.batch = 13;
    check_product(test_stream(), large);
}

void gemm_with_no_depth_clears_or_keeps(void **state) {
    for (int variant = 0; variant < 16; variant += 4) {
        check_product(test_stream(), product_of(5, 7, 0, 1, variant));
        check_product(test_stream(), product_of(0, 7, 3, 0, variant));
    }
}
