/* Column- and row-parallel linear layers.
 *
 * A pass either gathers a residual activation and multiplies it, or multiplies and sums the result
 * over ranks. Both go a chunk of tokens at a time: the side stream moves one chunk while the
 * layer's own stream multiplies another. Every call ends with its stream behind the side stream. */
#include "dtensor/tp/linear.h"

#include "dtensor/runtime/runtime.h"

typedef tess_linear_call layer;
typedef tess_linear_result result;

static tess_matrix matrix_of(tess_rows rows, bool transposed) {
    return (tess_matrix){rows.data, rows.dtype, transposed, tess_rows_stride(rows), 0};
}

/* Every product of the layers. */
static tess_status multiply(const layer *l, tess_gemm gemm) {
    gemm.struct_size = sizeof gemm;
    tess_stream *stream = l->tp->stream;
    if (l->communicates) tess_trace_mark(stream, "product", NULL);
    const tess_status status =
        l->float8 ? tess_linear_float8_multiply(l, &gemm) : tess_op_gemm(stream, &gemm);
    if (l->communicates) tess_trace_mark(stream, NULL, NULL);
    return status;
}

static size_t staging_bytes(tess_device device, tess_rows rows) {
    const tess_rows padded = tess_rows_padded(rows);
    const bool aligned = !padded.padding && (uintptr_t)rows.data % TESS_ROW_ALIGNMENT_BYTES == 0;
    return aligned || device != TESS_DEVICE_CUDA ? 0 : tess_rows_bytes(padded);
}

size_t tess_tp_linear_workspace_bytes(tess_device device, const tess_tensor *matrix) {
    if (!matrix || matrix->shape.ndim != 2 || tess_dtype_bytes(matrix->dtype) == 0) return 0;
    const int64_t *dims = matrix->shape.dims;
    return staging_bytes(device, (tess_rows){matrix->data, matrix->dtype, dims[0], dims[1], 0});
}

/* Where products find a weight or its gradient: in place, or aligned in the workspace. */
static tess_rows staged(const layer *l, tess_rows rows) {
    const size_t bytes =
        staging_bytes(tess_context_device(tess_stream_context(l->tp->stream)), rows);
    if (!l->args.padded || l->float8 || bytes == 0 || bytes > l->args.workspace_bytes) return rows;
    rows.data = l->args.workspace;
    return tess_rows_padded(rows);
}

static tess_status copy_rows(const layer *l, tess_stream *stream, tess_rows to, tess_rows from,
                             bool add) {
    if (to.data == from.data) return TESS_OK;
    const tess_strided walk = {
        2, 0, 0, {to.count, to.width}, {tess_rows_stride(to), 1}, {tess_rows_stride(from), 1}};
    const tess_copy_args args = {to.data, from.data, to.dtype, from.dtype, walk, add};
    return tess_tp_kernels(l->tp)->copy(stream, &args);
}

/* An activation of every token: in order, or chunk after chunk as a workspace has them. */
typedef struct activation {
    tess_rows rows;
    bool by_chunk;
} activation;

/* A chunk's rows from slot `first` on, as a batch of matrices. */
static tess_matrix slots_of(activation of, tess_tp_chunk chunk, int64_t first) {
    const int64_t start = of.by_chunk ? chunk.slots * chunk.first : chunk.first;
    const int64_t step = of.by_chunk ? chunk.count : chunk.slot_tokens;
    tess_matrix matrix = matrix_of(of.rows, false);
    matrix.data =
        tess_element(matrix.data, matrix.dtype, (start + first * step) * matrix.row_stride);
    matrix.batch_stride = step * matrix.row_stride;
    return matrix;
}

/* to (+)= from * weight, token by token. */
typedef struct product {
    activation from, to;
    tess_matrix weight;
    bool add;
} product;

/* The product that gives the output or the input's gradient. Stages the weight. */
static tess_status open_product(const layer *l, tess_linear_pass pass, product *out) {
    const bool forward = pass == TESS_LINEAR_FORWARD;
    const result *to = forward ? &l->output : &l->input_grad;
    const tess_rows weight = staged(l, l->weight);
    *out = (product){{forward ? l->input : l->output_grad, false},
                     {to->rows, false},
                     matrix_of(weight, l->float8 || forward != l->transposed),
                     to->add};
    return copy_rows(l, l->tp->stream, weight, l->weight, false);
}

static tess_status multiply_slots(const layer *l, const product *p, tess_tp_chunk chunk,
                                  int64_t first, int64_t slots, int64_t rows) {
    if (slots == 0 || rows <= 0) return TESS_OK;
    return multiply(l, (tess_gemm){.m = rows,
                                   .n = p->to.rows.width,
                                   .k = p->from.rows.width,
                                   .a = slots_of(p->from, chunk, first),
                                   .b = p->weight,
                                   .c = slots_of(p->to, chunk, first),
                                   .batch = slots,
                                   .accumulate = p->add});
}

static bool is_whole(tess_tp_chunk chunk) {
    return chunk.count == chunk.slot_tokens;
}

static tess_status multiply_whole(const layer *l, const product *p) {
    return multiply_slots(l, p, (tess_tp_chunk){1, l->tokens, 0, l->tokens}, 0, 1, l->tokens);
}

/* The slots that fill the chunk are one batch, and the next may have a few rows of it. */
static tess_status multiply_chunk(const layer *l, const product *p, tess_tp_chunk chunk) {
    if (is_whole(chunk)) return multiply_whole(l, p);
    const int64_t after = l->tokens - chunk.first;
    const int64_t full = (after - chunk.count + chunk.slot_tokens) / chunk.slot_tokens;
    TESS_TRY(multiply_slots(l, p, chunk, 0, full, chunk.count));
    return multiply_slots(l, p, chunk, full, 1, after - full * chunk.slot_tokens);
}

static tess_status multiply_locally(const layer *l, tess_linear_pass pass) {
    product p;
    TESS_TRY(open_product(l, pass, &p));
    return multiply_whole(l, &p);
}

static tess_status add_bias(const layer *l) {
    if (!l->args.bias) return TESS_OK;
    const tess_rows *y = &l->output.rows;
    const tess_bias_args args = {y->data,  l->bias.data, y->dtype, l->bias.dtype,
                                 y->count, y->width,     false,    y->padding};
    return tess_tp_kernels(l->tp)->bias_forward(l->tp->stream, &args);
}

static tess_status weight_grad(const layer *l, tess_rows dy, tess_rows x) {
    if (l->float8) return tess_linear_float8_weight_grad(l, dy, x);
    const result *dw = &l->weight_grad;
    const tess_rows to = staged(l, dw->rows);
    /* Adding a staged product afterwards saves a pass, but would round 16 bits twice. */
    const bool add_after = dw->add && to.data != dw->rows.data && to.dtype == TESS_F32;
    const bool accumulate = dw->add && !add_after;
    if (accumulate) TESS_TRY(copy_rows(l, l->tp->stream, to, dw->rows, false));
    TESS_TRY(multiply(l, (tess_gemm){.m = to.count,
                                     .n = to.width,
                                     .k = l->tokens,
                                     .a = matrix_of(l->transposed ? x : dy, true),
                                     .b = matrix_of(l->transposed ? dy : x, false),
                                     .c = matrix_of(to, false),
                                     .accumulate = accumulate}));
    return copy_rows(l, l->tp->stream, dw->rows, to, add_after);
}

static tess_status bias_grad(const layer *l, tess_rows dy) {
    const result *db = &l->bias_grad;
    const tess_bias_args args = {dy.data,  db->rows.data, dy.dtype, db->rows.dtype,
                                 dy.count, dy.width,      db->add,  dy.padding};
    return tess_tp_kernels(l->tp)->bias_backward(l->tp->stream, &args);
}

/* Both operands hold every token, in order. */
static tess_status param_grads(const layer *l, tess_rows dy, tess_rows x) {
    if (l->weight_grad.wanted) TESS_TRY(weight_grad(l, dy, x));
    return l->bias_grad.wanted ? bias_grad(l, dy) : TESS_OK;
}

/* A backward pass in which no result needs other ranks. */
static tess_status local_backward(const layer *l) {
    if (l->input_grad.wanted) TESS_TRY(multiply_locally(l, TESS_LINEAR_BACKWARD));
    return param_grads(l, l->output_grad, l->input);
}

/* Copies a gathered chunk to its places among all tokens, in the other half of the workspace. */
static tess_status put_in_order(const layer *l, activation gathered, tess_tp_chunk chunk) {
    const activation ordered = {
        {l->tp->gathered, gathered.rows.dtype, 0, gathered.rows.width, gathered.rows.padding},
        false};
    const tess_matrix to = slots_of(ordered, chunk, 0), from = slots_of(gathered, chunk, 0);
    const int64_t numel = from.batch_stride;
    return copy_rows(l, l->tp->side_stream,
                     (tess_rows){to.data, to.dtype, chunk.slots, numel, to.batch_stride - numel},
                     (tess_rows){from.data, from.dtype, chunk.slots, numel, 0}, false);
}

/* The product of a scattered activation. If `keep`, tp->gathered then holds it in order. */
static tess_status gather_and_multiply(const layer *l, tess_linear_pass pass, bool keep) {
    const tess_tp *tp = l->tp;
    const tess_rows residual = pass == TESS_LINEAR_FORWARD ? l->input : l->output_grad;
    tess_tp_chunk chunk = tess_tp_first_chunk(tp, residual, l->tokens);
    tess_stream *carrier = is_whole(chunk) ? tp->stream : tp->side_stream;
    void *workspace = is_whole(chunk) ? tp->gathered : tp->partial;
    TESS_TRY(tess_stream_follow(carrier, tp->stream, tp->handoff));
    TESS_TRY(tess_tp_gather_chunk(tp, carrier, residual, chunk, workspace));
    product p;
    TESS_TRY(open_product(l, pass, &p));
    p.from.rows.data = workspace;
    p.from.by_chunk = true;
    if (is_whole(chunk)) return multiply_whole(l, &p);
    for (; chunk.count > 0; chunk = tess_tp_next_chunk(chunk)) {
        /* The next gather is issued first, since a wait or a product may block the host. */
        const tess_tp_chunk next = tess_tp_next_chunk(chunk);
        TESS_TRY(tess_event_record(tp->handoff, carrier));
        if (next.count > 0) TESS_TRY(tess_tp_gather_chunk(tp, carrier, residual, next, workspace));
        if (keep) TESS_TRY(put_in_order(l, p.from, chunk));
        TESS_TRY(tess_stream_wait(tp->stream, tp->handoff));
        TESS_TRY(multiply_chunk(l, &p, chunk));
    }
    return keep ? tess_stream_follow(tp->stream, carrier, tp->handoff) : TESS_OK;
}

/* A product that is summed over ranks. If `more_to_do`, the sum is left running on the side stream.
 */
static tess_status multiply_and_sum(const layer *l, tess_linear_pass pass, bool more_to_do) {
    const tess_tp *tp = l->tp;
    product p;
    TESS_TRY(open_product(l, pass, &p));
    const tess_tp_sum sum = tess_tp_sum_begin(tp, p.to.rows, l->tokens, p.add);
    p.to = (activation){sum.partial, true};
    p.add = sum.accumulate;
    tess_tp_chunk chunk = tess_tp_first_chunk(tp, sum.residual, l->tokens);
    tess_stream *carrier = is_whole(chunk) && !more_to_do ? tp->stream : tp->side_stream;
    for (; chunk.count > 0; chunk = tess_tp_next_chunk(chunk)) {
        TESS_TRY(multiply_chunk(l, &p, chunk));
        TESS_TRY(tess_stream_follow(carrier, tp->stream, tp->handoff));
        TESS_TRY(tess_tp_sum_chunk(tp, carrier, &sum, chunk));
    }
    return more_to_do ? TESS_OK : tess_stream_follow(tp->stream, carrier, tp->handoff);
}

static tess_status column_forward(const layer *l) {
    TESS_TRY(tess_linear_gathers(l, TESS_LINEAR_FORWARD)
                 ? gather_and_multiply(l, TESS_LINEAR_FORWARD, false)
                 : multiply_locally(l, TESS_LINEAR_FORWARD));
    return add_bias(l);
}

/* The side stream gathers the input while the input's gradient is multiplied out, and goes on
 * summing that gradient while the weight's is. The two use different halves of the workspace. */
static tess_status column_backward(const layer *l) {
    if (!l->communicates) return local_backward(l);
    const tess_tp *tp = l->tp;
    const bool gathers = tp->scattered && l->weight_grad.wanted;
    tess_rows x = l->input;
    if (gathers) {
        TESS_TRY(tess_stream_follow(tp->side_stream, tp->stream, tp->handoff));
        TESS_TRY(tess_tp_gather_rows(tp, tp->side_stream, l->input, l->tokens, &x));
        TESS_TRY(tess_event_record(tp->input_gathered, tp->side_stream));
    }
    if (l->input_grad.wanted) TESS_TRY(multiply_and_sum(l, TESS_LINEAR_BACKWARD, true));
    if (gathers) TESS_TRY(tess_stream_wait(tp->stream, tp->input_gathered));
    TESS_TRY(param_grads(l, l->output_grad, x));
    return l->input_grad.wanted ? tess_stream_follow(tp->stream, tp->side_stream, tp->handoff)
                                : TESS_OK;
}

static tess_status row_forward(const layer *l) {
    if (!l->output.wanted) return TESS_OK;
    TESS_TRY(l->communicates ? multiply_and_sum(l, TESS_LINEAR_FORWARD, false)
                             : multiply_locally(l, TESS_LINEAR_FORWARD));
    /* Of the ranks' partial sums, one carries the bias. */
    return l->communicates || l->tp->rank == 0 ? add_bias(l) : TESS_OK;
}

static tess_status row_backward(const layer *l) {
    const tess_tp *tp = l->tp;
    tess_rows dy = l->output_grad;
    if (!tess_linear_gathers(l, TESS_LINEAR_BACKWARD)) return local_backward(l);
    if (l->input_grad.wanted) {
        const bool keep = l->keeps_gathered || l->weight_grad.wanted || l->bias_grad.wanted;
        TESS_TRY(gather_and_multiply(l, TESS_LINEAR_BACKWARD, keep));
        dy.data = tp->gathered;
        dy.count = l->tokens;
    } else {
        TESS_TRY(tess_tp_gather_rows(tp, tp->stream, dy, l->tokens, &dy));
    }
    return param_grads(l, dy, l->input);
}

/* The bias's gradient comes first, from the output's before that is rounded. */
static tess_status round_to_float8(layer *l) {
    if (l->pass == TESS_LINEAR_FORWARD) return tess_linear_float8_forward(l);
    if (l->bias_grad.wanted) {
        tess_rows dy = l->output_grad;
        if (tess_linear_gathers(l, TESS_LINEAR_BACKWARD)) {
            TESS_TRY(tess_tp_gather_rows(l->tp, l->tp->stream, dy, l->tokens, &dy));
        }
        TESS_TRY(bias_grad(l, dy));
        l->bias_grad.wanted = false;
    }
    return tess_linear_float8_backward(l);
}

/* The side stream takes the caller's range, so that traces and time-outs name the layer. */
static tess_status run(layer *l, tess_status (*pass)(const layer *)) {
    if (l->float8) TESS_TRY(round_to_float8(l));
    const tess_range range = tess_stream_range(l->tp->stream);
    if (!l->communicates || !range.phase) return pass(l);
    tess_stream_range_begin(l->tp->side_stream, range.phase, range.subject);
    const tess_status status = pass(l);
    tess_stream_range_end(l->tp->side_stream);
    return status;
}

tess_status tess_tp_column_forward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(tess_linear_check(&l, tp, args, TESS_TP_COLUMN, TESS_LINEAR_FORWARD, __func__));
    return run(&l, column_forward);
}

tess_status tess_tp_column_backward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(tess_linear_check(&l, tp, args, TESS_TP_COLUMN, TESS_LINEAR_BACKWARD, __func__));
    return run(&l, column_backward);
}

tess_status tess_tp_row_forward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(tess_linear_check(&l, tp, args, TESS_TP_ROW, TESS_LINEAR_FORWARD, __func__));
    return run(&l, row_forward);
}

tess_status tess_tp_row_backward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(tess_linear_check(&l, tp, args, TESS_TP_ROW, TESS_LINEAR_BACKWARD, __func__));
    return run(&l, row_backward);
}

tess_status tess_tp_row_backward_keeping(tess_tp *tp, const tess_tp_linear *args,
                                         tess_tensor *all) {
    layer l;
    TESS_TRY(tess_linear_check(&l, tp, args, TESS_TP_ROW, TESS_LINEAR_BACKWARD, __func__));
    l.keeps_gathered = true;
    *all = *args->output_grad;
    if (l.communicates && tp->scattered) {
        all->data = tp->gathered;
        all->shape = (tess_shape)TESS_SHAPE(l.tokens, l.outputs);
    }
    return run(&l, row_backward);
}
