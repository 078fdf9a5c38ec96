#include "dtensor/nn/exact.h"

#include "dtensor/tp/tp.h"

/* A weight's gradient goes a block of rows at a time, whose terms stay in a CPU's cache. */
static int64_t block_rows(tess_device device) {
    return device == TESS_DEVICE_CUDA ? 8192 : 512;
}

int64_t tess_segment_end(int64_t size, int64_t ways, int64_t at) {
    int64_t end = size;
    for (int64_t ranks = 2; ranks <= ways; ranks++) {
        const int64_t chunk = tess_ceil_div(size, ranks);
        if (ways % ranks == 0) end = tess_min(end, (at / chunk + 1) * chunk);
    }
    return end;
}

tess_sum_order tess_exact_order(const tess_layer_pass *pass, tess_features features,
                                int64_t other) {
    const int64_t ways = pass->run->ways;
    bool aligned = pass->run->dtype == TESS_BF16 && pass->length >= 16 && other % 8 == 0;
    for (int32_t i = 0; i < features.count; i++) aligned &= features.sizes[i] % (8 * ways) == 0;
    return aligned ? TESS_ORDER_FIXED_ALIGNED : TESS_ORDER_FIXED;
}

void tess_exact_need_sums(tess_layer_setup *setup, int64_t width) {
    tess_nn_site *site = tess_nn_site_of(setup);
    const int64_t numel = tess_round_up(setup->samples * setup->length, site->tp_size) *
                          tess_nn_stride(width, setup->dtype);
    site->sum_bytes = tess_max(site->sum_bytes, numel * (int64_t)sizeof(double));
    tess_nn_need_workspace(setup, 2 * numel * (int64_t)sizeof(float));
}

void tess_exact_need_grad(tess_layer_setup *setup, int64_t rows, int64_t columns) {
    tess_nn_need_workspace(setup, tess_min(rows, block_rows(setup->device)) *
                                      tess_nn_stride(columns, TESS_F32) * (int64_t)sizeof(float));
}

tess_operand tess_exact_sums(const tess_layer_pass *pass, const tess_tensor *out) {
    tess_operand sums = tess_operand_of_rows(out);
    sums.matrix.data = pass->run->sums;
    sums.matrix.dtype = TESS_F64;
    sums.rows = pass->run->tokens;
    return sums;
}

static tess_operand term_like(const tess_layer_pass *pass, tess_operand sums) {
    sums.matrix =
        (tess_matrix){pass->run->workspace, TESS_F32, 0, tess_nn_stride(sums.columns, TESS_F32), 0};
    return sums;
}

static tess_status add_term(const tess_layer_pass *pass, tess_operand sums, bool add,
                            double quantum) {
    tess_nn_terms_args args = tess_terms_of(term_like(pass, sums));
    args.add = add;
    args.quantum = quantum;
    args.sums = tess_pitched_of(sums);
    return pass->run->kernels->add_terms(pass->stream, &args);
}

static double activation_quantum(const tess_layer_pass *pass) {
    return pass->grads ? pass->run->gradient_quantum : TESS_ACTIVATION_QUANTUM;
}

static tess_status multiply(const tess_layer_pass *pass, tess_operand sums, bool add,
                            tess_exact_product p, int64_t first, int64_t count) {
    return tess_multiply(pass->stream, p.order, term_like(pass, sums), add, p.scale,
                         tess_some_columns(p.a, first, count), tess_some_rows(p.b, first, count));
}

tess_status tess_exact_add_term(const tess_layer_pass *pass, tess_operand sums, bool add,
                                tess_exact_product product) {
    TESS_TRY(multiply(pass, sums, false, product, 0, product.a.columns));
    return add_term(pass, sums, add, activation_quantum(pass));
}

tess_status tess_exact_add_segments(const tess_layer_pass *pass, tess_operand sums, bool add,
                                    tess_features features, tess_exact_product product) {
    const int64_t size = features.sizes[0];
    const tess_span own = tess_chunk(size, pass->tp->size, pass->tp->rank);
    int64_t begin = own.begin;
    do { /* a rank without features has one term of zeros */
        const int64_t end = tess_min(tess_segment_end(size, pass->run->ways, begin), own.end);
        for (int64_t i = 0, offset = 0; i < features.count; i++) {
            const int64_t part = features.sizes[i];
            TESS_TRY(multiply(pass, sums, i > 0, product,
                              offset + (begin - own.begin) * part / size,
                              (end - begin) * part / size));
            offset += (own.end - own.begin) * part / size;
        }
        TESS_TRY(add_term(pass, sums, add || begin > own.begin, activation_quantum(pass)));
        begin = end;
    } while (begin < own.end);
    return TESS_OK;
}

/* Even where every rank wants every token, each rounds only its own, and they travel rounded. */
tess_status tess_exact_finish(const tess_layer_pass *pass, const tess_tensor *out, bool add) {
    const tess_tp *tp = pass->tp;
    const tess_nn_run *run = pass->run;
    const int64_t stride = tess_nn_stride(out->shape.dims[1], out->dtype);
    const int64_t slot = tess_ceil_div(run->tokens, tp->size) * stride;
    const tess_span own = tess_chunk(run->tokens, tp->size, tp->rank);
    const int64_t numel = (own.end - own.begin) * stride;
    const bool gathers = tp->size > 1 && !tp->scattered;
    double *sums = run->sums + tp->rank * slot;
    float *narrowed = run->workspace;
    void *all = narrowed + slot,
         *result = gathers ? tess_element(all, out->dtype, tp->rank * slot) : out->data;
    TESS_TRY(tess_group_reduce_scatter(tp->group, pass->stream, run->sums, sums, slot, TESS_F64,
                                       TESS_SUM));
    if (out->dtype == TESS_F32 && !add) narrowed = result;
    TESS_TRY(tess_op_cast(pass->stream, narrowed, TESS_F32, sums, TESS_F64, numel, 1));
    const void *before = tess_element(out->data, out->dtype, gathers ? own.begin * stride : 0);
    if (add) TESS_TRY(tess_op_add(pass->stream, narrowed, TESS_F32, before, out->dtype, numel, 1));
    TESS_TRY(tess_op_cast(pass->stream, result, out->dtype, narrowed, TESS_F32, numel, 1));
    if (!gathers) return TESS_OK;
    TESS_TRY(tess_group_all_gather(tp->group, pass->stream, result, all, slot, out->dtype));
    return tess_op_cast(pass->stream, out->data, out->dtype, all, out->dtype, run->tokens * stride,
                        1);
}

/* The columns beside the operand's own travel with it. */
static tess_status gather(const tess_layer_pass *pass, tess_operand *x, void *workspace) {
    const tess_tp *tp = pass->tp;
    const tess_rows own = {x->matrix.data, x->matrix.dtype, x->rows, x->matrix.row_stride, 0};
    TESS_TRY(tess_tp_check_room(tp, own, pass->run->tokens, "an operand of a weight's gradient"));
    x->matrix.data = workspace;
    x->rows = pass->run->tokens;
    return tess_tp_gather_chunk(tp, pass->stream, own, tess_tp_whole(tp, x->rows), workspace);
}

/* Sequence parallelism cuts samples, so there the ranks gather them and take turns. */
tess_status tess_exact_weight_grad(const tess_layer_pass *pass, tess_operand grad, bool add,
                                   bool residual, tess_exact_product p) {
    const tess_tp *tp = pass->tp;
    const bool shared = residual && tp->scattered;
    if (shared) TESS_TRY(gather(pass, &p.a, tp->gathered));
    if (shared) TESS_TRY(gather(pass, &p.b, tp->partial));
    const int64_t start = shared ? tp->rank * pass->length : 0;
    const int64_t step = shared ? tp->size * pass->length : pass->length;
    if (start >= p.a.rows && !add) {
        return tess_op_fill(pass->stream, grad.matrix.data, TESS_F64, grad.rows * grad.columns, 0);
    }
    const int64_t most =
        tess_min(block_rows(tess_context_device(tess_stream_context(pass->stream))), grad.rows);
    if ((size_t)(most * tess_nn_stride(grad.columns, TESS_F32)) * sizeof(float) >
        pass->run->workspace_bytes) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the gradient is of no matrix that was declared");
    }
    for (int64_t row = 0; row < grad.rows; row += most) {
        const tess_operand sums = tess_some_rows(grad, row, tess_min(most, grad.rows - row));
        tess_exact_product block = p;
        block.a = tess_transposed(tess_some_columns(p.a, row, sums.rows));
        for (int64_t first = start; first < p.a.rows; first += step) {
            TESS_TRY(multiply(pass, sums, false, block, first,
                              tess_min(pass->length, p.a.rows - first)));
            TESS_TRY(add_term(pass, sums, add || first > start, TESS_GRADIENT_QUANTUM));
        }
    }
    return TESS_OK;
}

tess_status tess_exact_sum_rows(const tess_layer_pass *pass, tess_tp_result grad,
                                tess_nn_terms_args args) {
    if (!grad.tensor) return TESS_OK;
    if (!grad.add) {
        TESS_TRY(tess_op_fill(pass->stream, grad.tensor->data, TESS_F64,
                              tess_shape_numel(&grad.tensor->shape), 0));
    }
    args.quantum = TESS_GRADIENT_QUANTUM;
    args.sums = (tess_pitched){grad.tensor->data, args.columns};
    return pass->run->kernels->sum_rows(pass->stream, &args);
}

tess_status tess_exact_add_bias(const tess_layer_pass *pass, tess_operand y, const void *bias) {
    const tess_bias_args args = {.matrix = y.matrix.data,
                                 .bias = (void *)bias,
                                 .matrix_dtype = y.matrix.dtype,
                                 .bias_dtype = y.matrix.dtype,
                                 .rows = y.rows,
                                 .columns = y.columns,
                                 .padding = y.matrix.row_stride - y.columns};
    return tess_tp_kernels(pass->tp)->bias_forward(pass->stream, &args);
}

tess_status tess_layer_weight_grad(const tess_layer_pass *pass, int32_t index, tess_matrix dy,
                                   tess_matrix x) {
    TESS_REQUIRE(pass);
    TESS_REQUIRE(pass->grads);
    const tess_tp_result grad = pass->grads[index];
    if (!grad.tensor) return TESS_OK;
    if (grad.tensor->shape.ndim != 2 || dy.transposed || x.transposed) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s takes a matrix, and rows of tokens", __func__);
    }
    const tess_operand c = tess_operand_of(grad.tensor);
    const int64_t rows = pass->input.shape.dims[0];
    if (!dy.row_stride) dy.row_stride = c.rows;
    if (!x.row_stride) x.row_stride = c.columns;
    const tess_exact_product p = {pass->order, 1, {dy, rows, c.rows}, {x, rows, c.columns}};
    if (pass->order) return tess_exact_weight_grad(pass, c, grad.add, !pass->run->input_split, p);
    return tess_multiply(pass->stream, p.order, c, grad.add, 1, tess_transposed(p.a), p.b);
}
