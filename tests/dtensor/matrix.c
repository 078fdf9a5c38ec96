#include "tests/dtensor/matrix.h"

#include <math.h>

matrix zeros(int64_t rows, int64_t columns) {
    return (matrix){rows, columns, test_host((size_t)(rows * columns) * sizeof(double))};
}

matrix seeded(uint64_t seed, int64_t rows, int64_t columns) {
    const matrix m = zeros(rows, columns);
    for (int64_t i = 0; i < rows * columns; i++) {
        m.items[i] = (double)(hash_of(seed, (uint64_t)i) % 33) / 16 - 1;
    }
    return m;
}

matrix transposed(matrix m) {
    const matrix result = zeros(m.columns, m.rows);
    for (int64_t r = 0; r < m.rows; r++) {
        for (int64_t c = 0; c < m.columns; c++) *at(result, c, r) = *at(m, r, c);
    }
    return result;
}

matrix product(matrix a, matrix b) {
    const matrix result = zeros(a.rows, b.columns);
    for (int64_t r = 0; r < a.rows; r++) {
        for (int64_t k = 0; k < a.columns; k++) {
            for (int64_t c = 0; c < b.columns; c++)
                *at(result, r, c) += *at(a, r, k) * *at(b, k, c);
        }
    }
    return result;
}

matrix plus(matrix a, matrix b) {
    const matrix result = zeros(a.rows, a.columns);
    for (int64_t i = 0; i < a.rows * a.columns; i++) {
        result.items[i] = a.items[i] + b.items[i % (b.rows * b.columns)];
    }
    return result;
}

matrix column_sums(matrix m) {
    const matrix result = zeros(1, m.columns);
    for (int64_t i = 0; i < m.rows * m.columns; i++) result.items[i % m.columns] += m.items[i];
    return result;
}

matrix residual_share(const tess_tp *tp, matrix m) {
    int64_t first = 0;
    const int64_t rows = tess_tp_tokens(tp, m.rows, &first);
    return (matrix){rows, m.columns, at(m, first, 0)};
}

matrix param_share(const tess_dtensor *param, matrix m) {
    const tess_shape *shape = &tess_dtensor_local(param)->shape;
    const matrix share = zeros(shape->ndim == 2 ? shape->dims[0] : 1, shape->dims[shape->ndim - 1]);
    const int64_t *indices = global_indices(param);
    for (int64_t i = 0; i < local_numel(param); i++) share.items[i] = m.items[indices[i]];
    return share;
}

tess_tensor upload(matrix m, tess_dtype dtype) {
    return device_tensor((tess_shape)TESS_SHAPE(m.rows, m.columns), dtype, m.items);
}

matrix download(const tess_tensor *tensor, int64_t rows) {
    return (matrix){rows, tensor->shape.dims[tensor->shape.ndim - 1], read_values(tensor)};
}

void expect_matrix(const tess_tensor *found, matrix expected, double tolerance, const char *what) {
    const int64_t numel = expected.rows * expected.columns;
    if (!EXPECT_THAT(tess_shape_numel(&found->shape) == numel, "%s has the wrong size", what))
        return;
    const double *items = read_values(found);
    double largest = 0;
    for (int64_t i = 0; i < numel; i++) largest = fmax(largest, fabs(expected.items[i]));
    for (int64_t i = 0; i < numel; i++) {
        if (!EXPECT_THAT(fabs(items[i] - expected.items[i]) <= tolerance * largest,
                         "element %" PRId64 " of %s (%s) is %g, expected %g", i, what,
                         tess_dtype_name(found->dtype), items[i], expected.items[i])) {
            return;
        }
    }
}

double tolerance_of(tess_dtype dtype) {
    if (dtype == TESS_F32) return 2e-6;
    return dtype == TESS_BF16 ? 6 * 0x1p-8 : 6 * 0x1p-11;
}

tess_dtensor *planned_param(const tess_tp_plan *plan, int64_t index, const tess_tp *tp,
                            tess_dtype dtype, matrix m) {
    tess_dtensor *param = NULL;
    ALL_OK(tess_tp_plan_dtensor(plan, index, tp, dtype, &param));
    ALL_OK(tess_dtensor_bind(param, upload(param_share(param, m), dtype).data));
    return param;
}
