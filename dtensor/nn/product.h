/* Matrices and their products, for the layers that do not go through tp.h. */
#ifndef TESS_DTENSOR_NN_PRODUCT_H
#define TESS_DTENSOR_NN_PRODUCT_H

#include "dtensor/nn/layer.h"

typedef struct tess_operand {
    tess_matrix matrix;
    int64_t rows, columns;
} tess_operand;

/* Of a contiguous tensor, and of a padded activation. */
static inline tess_operand tess_operand_of(const tess_tensor *t) {
    const int64_t *dims = t->shape.dims;
    return (tess_operand){{t->data, t->dtype, 0, dims[1], 0}, dims[0], dims[1]};
}

static inline tess_operand tess_operand_of_rows(const tess_tensor *t) {
    tess_operand x = tess_operand_of(t);
    x.matrix.row_stride = tess_nn_stride(x.columns, t->dtype);
    return x;
}

static inline tess_operand tess_operand_of_param(const tess_layer_pass *pass, int32_t index) {
    return tess_operand_of(tess_dtensor_local(pass->params[index]));
}

static inline tess_operand tess_transposed(tess_operand x) {
    x.matrix.transposed = !x.matrix.transposed;
    return (tess_operand){x.matrix, x.columns, x.rows};
}

static inline tess_operand tess_some_rows(tess_operand x, int64_t first, int64_t count) {
    const int64_t step = x.matrix.transposed ? 1 : x.matrix.row_stride;
    x.matrix.data = tess_element(x.matrix.data, x.matrix.dtype, first * step);
    x.rows = count;
    return x;
}

static inline tess_operand tess_some_columns(tess_operand x, int64_t first, int64_t count) {
    return tess_transposed(tess_some_rows(tess_transposed(x), first, count));
}

static inline tess_pitched tess_pitched_of(tess_operand x) {
    return (tess_pitched){x.matrix.data, x.matrix.row_stride};
}

/* c (+)= scale * a * b */
static inline tess_status tess_multiply(tess_stream *stream, tess_sum_order order, tess_operand c,
                                        bool add, float scale, tess_operand a, tess_operand b) {
    const tess_gemm gemm = TESS_GEMM(c.rows, c.columns, a.columns, a.matrix, b.matrix, c.matrix,
                                     .alpha = scale, .accumulate = add, .order = order);
    return tess_op_gemm(stream, &gemm);
}

#endif
