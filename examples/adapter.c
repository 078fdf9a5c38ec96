#include "adapter.h"

#include <tessera/ops.h>

enum { DOWN, UP };

typedef struct adapter {
    int64_t rank;
} adapter;

static tess_status declare(void *state, const void *opts, tess_layer_setup *setup) {
    const int64_t rank = *(const int64_t *)opts, width = setup->input_width;
    ((adapter *)state)->rank = rank;
    /* x * down^T is saved, and its gradient is scratch. */
    setup->saved_bytes = setup->rows * rank * (int64_t)tess_dtype_bytes(setup->dtype);
    setup->scratch_bytes = setup->saved_bytes;
    const tess_layer_param down = TESS_LAYER_PARAM("adapter.down", TESS_SHAPE(rank, width),
                                                   TESS_TP_SEQUENCE, .deviation = 0.02);
    const tess_layer_param up =
        TESS_LAYER_PARAM("adapter.up", TESS_SHAPE(width, rank), TESS_TP_SEQUENCE);
    const tess_status status = tess_layer_add_param(setup, &down, NULL);
    return status == TESS_OK ? tess_layer_add_param(setup, &up, NULL) : status;
}

typedef struct operand {
    tess_matrix matrix;
    int64_t rows, columns;
} operand;

static operand of(const tess_tensor *t, int64_t stride) {
    return (operand){{t->data, t->dtype, 0, stride}, t->shape.dims[0], t->shape.dims[1]};
}

static operand transposed(operand x) {
    x.matrix.transposed = 1;
    return (operand){x.matrix, x.columns, x.rows};
}

/* c (+)= a * b, unless an earlier call has failed. */
static tess_status multiply(tess_status status, const tess_layer_pass *p, operand c, bool add,
                            operand a, operand b) {
    const tess_gemm gemm = TESS_GEMM(c.rows, c.columns, a.columns, a.matrix, b.matrix, c.matrix,
                                     .accumulate = add, .order = p->order);
    return status == TESS_OK ? tess_op_gemm(p->stream, &gemm) : status;
}

static operand weight(const tess_layer_pass *p, int index) {
    return of(tess_dtensor_local(p->params[index]), 0);
}

static operand narrow(const adapter *a, const tess_layer_pass *p, void *data) {
    return (operand){{data, p->input.dtype}, p->input.shape.dims[0], a->rank};
}

static tess_status copy(const tess_layer_pass *p, const tess_tensor *to, const tess_tensor *from) {
    return tess_op_copy(p->stream, to->data, from->data,
                        to->shape.dims[0] * p->input_stride * tess_dtype_bytes(to->dtype));
}

static tess_status forward(void *state, const tess_layer_pass *p) {
    const operand x = of(&p->input, p->input_stride), y = of(&p->output, p->output_stride);
    const operand h = narrow(state, p, p->saved);
    tess_status status = copy(p, &p->output, &p->input);
    status = multiply(status, p, h, false, x, transposed(weight(p, DOWN)));
    return multiply(status, p, y, true, h, transposed(weight(p, UP)));
}

static tess_status backward(void *state, const tess_layer_pass *p) {
    const operand x = of(&p->input, p->input_stride), dx = of(&p->input_grad, p->input_stride);
    const operand dy = of(&p->output_grad, p->output_stride);
    const operand h = narrow(state, p, p->saved), dh = narrow(state, p, p->scratch);
    tess_status status = copy(p, &p->input_grad, &p->output_grad);
    status = multiply(status, p, dh, false, dy, weight(p, UP));
    status = multiply(status, p, dx, true, dh, weight(p, DOWN));
    if (status == TESS_OK) status = tess_layer_weight_grad(p, UP, dy.matrix, h.matrix);
    return status == TESS_OK ? tess_layer_weight_grad(p, DOWN, dh.matrix, x.matrix) : status;
}

const tess_layer_ops adapter_layer = TESS_LAYER_OPS(sizeof(adapter), declare, forward, backward);
