/* Small f64 matrices on the host, the reference for the tensor-parallel layers. */
#ifndef TESS_TESTS_DTENSOR_MATRIX_H
#define TESS_TESTS_DTENSOR_MATRIX_H

#include "tests/dtensor/support.h"

#include <tessera/tp.h>

typedef struct matrix {
    int64_t rows, columns;
    double *items;
} matrix;

static inline double *at(matrix m, int64_t row, int64_t column) {
    return &m.items[row * m.columns + column];
}

matrix zeros(int64_t rows, int64_t columns);

/* Multiples of 1/16 in [-1, 1], which every compute type holds exactly. */
matrix seeded(uint64_t seed, int64_t rows, int64_t columns);

matrix transposed(matrix m);
matrix product(matrix a, matrix b);

/* `b` has the shape of `a`, or is one row for all of a's. */
matrix plus(matrix a, matrix b);
matrix column_sums(matrix m);

/* This rank's tokens of a residual activation. */
matrix residual_share(const tess_tp *tp, matrix m);

/* This rank's elements of a parameter, or of its gradient. */
matrix param_share(const tess_dtensor *param, matrix m);

tess_tensor upload(matrix m, tess_dtype dtype);
matrix download(const tess_tensor *tensor, int64_t rows);

/* Notes a failure unless the tensor matches, to within `tolerance` times the largest magnitude. */
void expect_matrix(const tess_tensor *found, matrix expected, double tolerance, const char *what);

/* A few roundings of the type. */
double tolerance_of(tess_dtype dtype);

/* A DTensor of the plan that holds its share of `m`. */
tess_dtensor *planned_param(const tess_tp_plan *plan, int64_t index, const tess_tp *tp,
                            tess_dtype dtype, matrix m);

#endif
