#include "tests/backend/products.h"

typedef struct operand {
    buffer buffer;
    tess_matrix matrix;
} operand;

static int64_t index_in(const tess_matrix *matrix, int64_t item, int64_t row, int64_t column) {
    const int64_t line = matrix->transposed ? column : row;
    return item * matrix->batch_stride + line * matrix->row_stride +
           (matrix->transposed ? row : column);
}

/* A seed of 0 leaves it NaN. */
static operand make_operand(const product *p, tess_matrix matrix, int64_t rows, int64_t columns,
                            bool shared, uint64_t seed) {
    const int64_t items = shared ? 1 : p->batch;
    matrix.row_stride = (matrix.transposed ? rows : columns) + p->padding;
    const int64_t item_numel =
        (matrix.transposed ? columns : rows) * matrix.row_stride + p->padding;
    matrix.batch_stride = shared ? 0 : item_numel;
    double *values = test_host((size_t)(items * item_numel) * sizeof *values);
    for (int64_t i = 0; i < items * item_numel; i++) values[i] = NAN;
    for (int64_t line = 0; seed && line < items * rows; line++) {
        for (int64_t column = 0; column < columns; column++) {
            const int64_t at = index_in(&matrix, line / rows, line % rows, column);
            values[at] = noise(seed, at);
        }
    }
    const buffer b = buffer_of(matrix.dtype, values, items * item_numel, p->padding);
    matrix.data = b.data;
    return (operand){b, matrix};
}

static double dot(const operand *a, const operand *b, int64_t item, int64_t row, int64_t column,
                  int64_t k) {
    const double *x = a->buffer.values + index_in(&a->matrix, item, row, 0);
    const double *y = b->buffer.values + index_in(&b->matrix, item, 0, column);
    const int64_t x_step = index_in(&a->matrix, 0, 0, 1);
    const int64_t y_step = index_in(&b->matrix, 0, 1, 0);
    double sum = 0;
    for (int64_t i = 0; i < k; i++) sum += x[i * x_step] * y[i * y_step];
    return sum;
}

buffer check_product(tess_stream *stream, product p) {
    tess_gemm gemm = TESS_GEMM(.m = p.m, .n = p.n, .k = p.k, .batch = p.batch, .alpha = p.alpha,
                               .accumulate = p.accumulate);
    p.batch = tess_max(p.batch, 1);
    const operand a =
        make_operand(&p, (tess_matrix){NULL, p.input, p.a_transposed}, p.m, p.k, p.shared_a, 1);
    const operand b =
        make_operand(&p, (tess_matrix){NULL, p.input, p.b_transposed}, p.k, p.n, p.shared_b, 2);
    const operand c =
        make_operand(&p, (tess_matrix){NULL, p.output}, p.m, p.n, false, p.accumulate ? 3 : 0);
    gemm.a = a.matrix;
    gemm.b = b.matrix;
    gemm.c = c.matrix;
    if (!p.padding) gemm.a.row_stride = gemm.b.row_stride = gemm.c.row_stride = 0;
    ALL_OK(tess_stream_sync(test_stream()));
    ALL_OK(tess_op_gemm(stream, &gemm));
    ALL_OK(tess_stream_sync(stream));

    double largest = 0;
    for (int64_t line = 0; line < p.batch * p.m; line++) {
        for (int64_t column = 0; column < p.n; column++) {
            double *value = &c.buffer.values[index_in(&c.matrix, line / p.m, line % p.m, column)];
            const double sum = dot(&a, &b, line / p.m, line % p.m, column, p.k);
            *value = (p.accumulate ? *value : 0) + (p.alpha ? p.alpha : 1) * sum;
            largest = fmax(largest, fabs(sum));
        }
    }
    /* One rounding of the result, and the errors of k additions in f32 of terms up to 1. */
    double summing_error = (double)(p.k + 1) * 0x1p-23;
    if (test_device() == TESS_DEVICE_CUDA && p.accumulate && (p.m == 1 || p.n == 1)) {
        summing_error += rounding_error(p.output) * largest; /* as ops.h allows */
    }
    EXPECT_THAT(EXPECT_BUFFER(&c.buffer, c.buffer.values, rounding_error(p.output), summing_error),
                "%" PRId64 " x %" PRId64 " x %" PRId64 " of %s, transposed %d%d, accumulate %d",
                p.m, p.n, p.k, tess_dtype_name(p.input), p.a_transposed, p.b_transposed,
                p.accumulate);
    return c.buffer;
}
