/* What the tests of the layers' kernels share. */
#ifndef TESS_TESTS_NN_KERNELS_H
#define TESS_TESTS_NN_KERNELS_H

#include "dtensor/nn/kernels.h"
#include "tests/backend/buffers.h"

/* What is under test. */
typedef struct variant {
    const tess_nn_kernels *kernels;
    tess_dtype dtype;
    bool skewed; /* rows start off 16 bytes */
} variant;

/* Each CPU instruction set, or the CUDA table, in each type. */
void for_each_variant(void (*check)(variant));

/* Rows with padding between them, which no kernel may change. */
typedef struct matrix {
    buffer buffer;
    tess_pitched rows;
} matrix;

/* Uniform in [-spread, spread]; a spread of NaN gives NaNs, for results. The padding is NaN. */
matrix matrix_of(variant v, int64_t rows, int64_t columns, double spread);

static inline double *matrix_at(const matrix *m, int64_t row, int64_t column) {
    return &m->buffer.values[row * m->rows.stride + column];
}

/* Expects b.values, allowing for one rounding and for `noise` times the largest of them. */
#define EXPECT_CLOSE(b, noise)                                                                     \
    EXPECT_BUFFER(&(b), (b).values, rounding_of(&(b)), (noise)*largest_of(&(b)))
double rounding_of(const buffer *b);
double largest_of(const buffer *b);

void routing_takes_tokens_to_experts_and_back(void **state);
void attention_matches_both_ways(void **state);
void attention_keeps_documents_apart(void **state);
void attention_takes_shorter_runs(void **state);
void attention_keeps_its_bits_in_slices(void **state);
void attention_plans_its_workspace(void **state);
void attention_says_why_it_falls_back(void **state);

#endif
