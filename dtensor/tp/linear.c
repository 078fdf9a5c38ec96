/* Column- and row-parallel linear layers. Each call checks all its arguments before it enqueues. */
#include "dtensor/tp/tp.h"

typedef struct result {
    tess_rows rows;
    bool wanted, add;
} result;

typedef struct argument {
    const tess_tensor *tensor;
    const char *name;
    bool written;
} argument;

/* A backward pass has three operands and three results. */
#define MAX_ARGUMENTS 6

/* One call's checked arguments. */
typedef struct layer {
    const tess_tp *tp;
    tess_tp_linear args;
    bool is_column;
    tess_dtype dtype;
    int64_t tokens, outputs, inputs; /* the features are this rank's */
    tess_rows weight, bias, input, output_grad;
    result output, input_grad, weight_grad, bias_grad;
    argument used[MAX_ARGUMENTS];
    int32_t used_count;
} layer;

/* The layer's two sides: a column layer's input is outer, and a row layer's output. */
typedef enum side { INPUT_SIDE, OUTPUT_SIDE } side;

static bool communicates(const layer *l) {
    return !l->args.local && l->tp->size > 1;
}

static tess_status open_layer(layer *l, tess_tp *tp, const tess_tp_linear *args, bool is_column) {
    if (!tp || !args) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is NULL", tp ? "args" : "tp");
    *l = (layer){.tp = tp, .is_column = is_column, .tokens = TESS_ANY_SIZE};
    TESS_TRY(TESS_IMPORT(tess_tp_linear, &l->args, args));
    TESS_TRY(tess_reserved_check(l->args.reserved, "tess_tp_linear"));
    TESS_TRY(tess_tp_check_weight(tp, l->args.weight, is_column ? 0 : 1));
    if (!is_column && tess_tp_replicates_parts(tp, &l->args.weight->layout)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the sum over ranks would repeat a replicated part");
    }
    const tess_tensor *weight = &l->args.weight->local;
    l->dtype = weight->dtype;
    l->outputs = weight->shape.dims[0];
    l->inputs = weight->shape.dims[1];
    return TESS_OK;
}

/* Notes a checked argument. A product would silently read what it has overwritten, so a result
 * shares no memory with the others. */
static tess_status use(layer *l, argument added) {
    for (const argument *other = l->used; other < l->used + l->used_count; other++) {
        if ((added.written || other->written) &&
            tess_tensors_overlap(added.tensor, other->tensor)) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "%s overlaps %s", added.name, other->name);
        }
    }
    l->used[l->used_count++] = added;
    return TESS_OK;
}

static tess_status check_param(layer *l, const tess_dtensor *param, int64_t count, int64_t width,
                               const char *what, tess_rows *out) {
    TESS_TRY(tess_dtensor_check_storage(param, what));
    TESS_TRY(tess_tp_rows(l->tp, &param->local, count, width, what, out));
    return use(l, (argument){&param->local, what, false});
}

/* A plainly sharded bias has the right length for a fused weight, but other features. */
static tess_status check_bias_cut(const layer *l) {
    const tess_dtensor *weight = l->args.weight, *bias = l->args.bias;
    if (!l->is_column || bias->layout.shape.ndim != 1) return TESS_OK;
    for (int64_t i = 0; i < weight->sharded.piece_count; i++) {
        const tess_box *rows = &weight->pieces[i].box;
        for (int64_t j = 0; j < bias->sharded.piece_count; j++) {
            /* Wherever the two pieces meet in their buffers, they are at the same feature. */
            const tess_box *entries = &bias->pieces[j].box;
            const int64_t row = rows->offset / rows->stride[0], entry = entries->offset;
            const bool meet = row < entry + entries->size[0] && entry < row + rows->size[0];
            if (!meet || rows->start[0] - row == entries->start[0] - entry) continue;
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "the bias is not cut like the weight's rows: give it the same "
                             "placement and parts");
        }
    }
    return TESS_OK;
}

/* The first activation that is checked sets the token count, so it must have every token. */
static tess_status check_activation(layer *l, const tess_tensor *tensor, side on, const char *what,
                                    tess_rows *out) {
    const int64_t width = on == INPUT_SIDE ? l->inputs : l->outputs;
    if (communicates(l) && l->is_column == (on == INPUT_SIDE)) {
        return tess_tp_outer_rows(l->tp, tensor, l->tokens, width, what, out);
    }
    TESS_TRY(tess_tp_rows(l->tp, tensor, l->tokens, width, what, out));
    l->tokens = out->count;
    return TESS_OK;
}

static tess_status check_operand(layer *l, const tess_tensor *tensor, side on, const char *what,
                                 tess_rows *out) {
    TESS_TRY(check_activation(l, tensor, on, what, out));
    if (out->dtype == l->dtype) return use(l, (argument){tensor, what, false});
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %s, but the weight is %s", what,
                     tess_dtype_name(out->dtype), tess_dtype_name(l->dtype));
}

static tess_status accept_result(layer *l, tess_tp_result given, const char *what, result *out) {
    TESS_TRY(tess_reserved_check(given.reserved, what));
    TESS_TRY(use(l, (argument){given.tensor, what, true}));
    out->wanted = true;
    out->add = given.add != 0;
    if (out->rows.dtype == l->dtype || out->rows.dtype == TESS_F32) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %s, expected f32 or the weight's %s", what,
                     tess_dtype_name(out->rows.dtype), tess_dtype_name(l->dtype));
}

static tess_status check_result(layer *l, tess_tp_result given, side on, const char *what,
                                result *out) {
    TESS_TRY(check_activation(l, given.tensor, on, what, &out->rows));
    return accept_result(l, given, what, out);
}

static tess_status check_param_grad(layer *l, tess_tp_result given, int64_t count, int64_t width,
                                    const char *what, result *out) {
    if (!given.tensor) return TESS_OK;
    TESS_TRY(tess_tp_rows(l->tp, given.tensor, count, width, what, &out->rows));
    return accept_result(l, given, what, out);
}

static tess_status check_forward(layer *l) {
    const tess_tp_linear *args = &l->args;
    TESS_TRY(check_param(l, args->weight, l->outputs, l->inputs, "weight", &l->weight));
    if (args->bias) TESS_TRY(check_param(l, args->bias, 1, l->outputs, "bias", &l->bias));
    if (args->bias) TESS_TRY(check_bias_cut(l));
    if (l->is_column) TESS_TRY(check_result(l, args->output, OUTPUT_SIDE, "output", &l->output));
    TESS_TRY(check_operand(l, args->input, INPUT_SIDE, "input", &l->input));
    if (l->is_column) return TESS_OK;
    return check_result(l, args->output, OUTPUT_SIDE, "output", &l->output);
}

static tess_status check_backward(layer *l) {
    const tess_tp_linear *args = &l->args;
    if (l->is_column) {
        TESS_TRY(check_operand(l, args->output_grad, OUTPUT_SIDE, "output_grad", &l->output_grad));
    }
    if (args->input_grad.tensor) {
        TESS_TRY(check_param(l, args->weight, l->outputs, l->inputs, "weight", &l->weight));
        TESS_TRY(check_result(l, args->input_grad, INPUT_SIDE, "input_grad", &l->input_grad));
    }
    /* Without input_grad, only the input tells a row layer how many tokens there are. */
    if (args->weight_grad.tensor || l->tokens == TESS_ANY_SIZE) {
        TESS_TRY(check_operand(l, args->input, INPUT_SIDE, "input", &l->input));
    }
    if (!l->is_column) {
        TESS_TRY(check_operand(l, args->output_grad, OUTPUT_SIDE, "output_grad", &l->output_grad));
    }
    TESS_TRY(check_param_grad(l, args->weight_grad, l->outputs, l->inputs, "weight_grad",
                              &l->weight_grad));
    return check_param_grad(l, args->bias_grad, 1, l->outputs, "bias_grad", &l->bias_grad);
}

static tess_status check_call(layer *l, tess_tp *tp, const tess_tp_linear *args,
                              tess_tp_style style, tess_status (*check_pass)(layer *),
                              const char *call) {
    tess_status status = open_layer(l, tp, args, style == TESS_TP_COLUMN);
    if (status == TESS_OK) status = check_pass(l);
    if (status != TESS_OK) tess_error_wrap(status, "%s", call);
    return status;
}

typedef enum product_form { A_B, A_BT, AT_B } product_form; /* T marks the transposed operand */

static tess_status multiply(const layer *l, tess_rows c, bool add, product_form form, tess_rows a,
                            tess_rows b) {
    const tess_gemm gemm =
        TESS_GEMM(.m = c.count, .n = c.width, .k = form == AT_B ? a.count : a.width,
                  .a = {a.data, a.dtype, form == AT_B}, .b = {b.data, b.dtype, form == A_BT},
                  .c = {c.data, c.dtype}, .accumulate = add);
    return tess_op_gemm(l->tp->stream, &gemm);
}

static tess_status add_bias(const layer *l) {
    if (!l->args.bias) return TESS_OK;
    const tess_rows *y = &l->output.rows;
    const tess_bias_args args = {y->data,  l->bias.data, y->dtype, l->bias.dtype,
                                 y->count, y->width,     false};
    return tess_tp_kernels(l->tp)->bias_forward(l->tp->stream, &args);
}

/* Both operands hold every token. */
static tess_status param_grads(const layer *l, tess_rows dy, tess_rows x) {
    const result *dw = &l->weight_grad, *db = &l->bias_grad;
    if (dw->wanted) TESS_TRY(multiply(l, dw->rows, dw->add, AT_B, dy, x));
    if (!db->wanted) return TESS_OK;
    const tess_bias_args args = {dy.data,  db->rows.data, dy.dtype, db->rows.dtype,
                                 dy.count, dy.width,      db->add};
    return tess_tp_kernels(l->tp)->bias_backward(l->tp->stream, &args);
}

/* A backward pass in which no result needs other ranks, given every token of the output's gradient.
 */
static tess_status local_backward(const layer *l, tess_rows dy) {
    const result *dx = &l->input_grad;
    if (dx->wanted) TESS_TRY(multiply(l, dx->rows, dx->add, A_B, dy, l->weight));
    return param_grads(l, dy, l->input);
}

static tess_status all_tokens(const layer *l, tess_rows outer, tess_rows *all) {
    *all = outer;
    if (!communicates(l)) return TESS_OK;
    return tess_tp_gather_rows(l->tp, l->tp->stream, outer, l->tokens, all);
}

tess_status tess_tp_column_forward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(check_call(&l, tp, args, TESS_TP_COLUMN, check_forward, __func__));
    tess_rows x;
    TESS_TRY(all_tokens(&l, l.input, &x));
    TESS_TRY(multiply(&l, l.output.rows, l.output.add, A_BT, x, l.weight));
    return add_bias(&l);
}

/* Makes later work on `waiter` follow what is now on `leader`. */
static tess_status follow(const tess_tp *tp, tess_stream *waiter, tess_stream *leader) {
    TESS_TRY(tess_event_record(tp->handoff, leader));
    return tess_stream_wait(waiter, tp->handoff);
}

/* The side stream gathers the input while the input's gradient is multiplied out, and then sums
 * that gradient while the weight's is. The two use different halves of the workspace. */
static tess_status overlapped_backward(const layer *l) {
    const tess_tp *tp = l->tp;
    const bool gathers = tp->chunked && l->weight_grad.wanted;
    tess_rows x = l->input;
    if (gathers) {
        TESS_TRY(follow(tp, tp->side_stream, tp->stream));
        TESS_TRY(tess_tp_gather_rows(tp, tp->side_stream, l->input, l->tokens, &x));
    }
    const result *dx = &l->input_grad;
    const tess_tp_sum sum = tess_tp_sum_begin(tp, dx->rows, l->tokens, dx->add);
    if (dx->wanted) {
        TESS_TRY(multiply(l, sum.terms, sum.accumulate, A_B, l->output_grad, l->weight));
        TESS_TRY(follow(tp, tp->side_stream, tp->stream));
    }
    if (gathers) TESS_TRY(follow(tp, tp->stream, tp->side_stream));
    if (dx->wanted) TESS_TRY(tess_tp_sum_end(tp, tp->side_stream, &sum));
    TESS_TRY(param_grads(l, l->output_grad, x));
    return dx->wanted ? follow(tp, tp->stream, tp->side_stream) : TESS_OK;
}

tess_status tess_tp_column_backward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(check_call(&l, tp, args, TESS_TP_COLUMN, check_backward, __func__));
    return communicates(&l) ? overlapped_backward(&l) : local_backward(&l, l.output_grad);
}

tess_status tess_tp_row_forward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(check_call(&l, tp, args, TESS_TP_ROW, check_forward, __func__));
    if (!communicates(&l)) {
        TESS_TRY(multiply(&l, l.output.rows, l.output.add, A_BT, l.input, l.weight));
        return tp->rank == 0 ? add_bias(&l) : TESS_OK; /* one term of the sum carries it */
    }
    const tess_tp_sum sum = tess_tp_sum_begin(tp, l.output.rows, l.tokens, l.output.add);
    TESS_TRY(multiply(&l, sum.terms, sum.accumulate, A_BT, l.input, l.weight));
    TESS_TRY(tess_tp_sum_end(tp, tp->stream, &sum));
    return add_bias(&l);
}

tess_status tess_tp_row_backward(tess_tp *tp, const tess_tp_linear *args) {
    layer l;
    TESS_TRY(check_call(&l, tp, args, TESS_TP_ROW, check_backward, __func__));
    tess_rows dy;
    TESS_TRY(all_tokens(&l, l.output_grad, &dy));
    return local_backward(&l, dy);
}
