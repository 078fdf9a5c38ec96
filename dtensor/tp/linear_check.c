/* The checks of a linear layer's arguments, which all come before it enqueues anything. */
#include "dtensor/tp/linear.h"

typedef tess_linear_call layer;
typedef tess_linear_result result;
typedef tess_linear_argument argument;

/* The layer's two sides: a column layer's input is residual, and a row layer's output. */
typedef enum side { INPUT_SIDE, OUTPUT_SIDE } side;

static tess_status open_layer(layer *l, tess_tp *tp, const tess_tp_linear *args, bool is_column) {
    if (!tp || !args) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is NULL", tp ? "args" : "tp");
    *l = (layer){.tp = tp, .is_column = is_column, .tokens = TESS_ANY_SIZE};
    TESS_TRY(TESS_IMPORT(tess_tp_linear, &l->args, args));
    TESS_TRY(tess_reserved_check(l->args.reserved, "tess_tp_linear"));
    const tess_dtensor *given = l->args.weight;
    const bool whole = is_column && l->args.local && l->args.padded && given &&
                       tess_shape_equal(&given->local.shape, &given->layout.shape) &&
                       given->local.shape.ndim == 2;
    if (!whole) TESS_TRY(tess_tp_check_weight(tp, given, is_column ? 0 : 1));
    if (!is_column && tess_tp_replicates_parts(tp, &l->args.weight->layout)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the sum over ranks would repeat a replicated part");
    }
    const tess_tensor *weight = &l->args.weight->local;
    l->dtype = weight->dtype;
    l->float8 = weight->dtype == TESS_F8_E4M3;
    l->communicates = !l->args.local && tp->size > 1;
    l->transposed = l->args.weight->transposed;
    l->outputs = weight->shape.dims[l->transposed];
    l->inputs = weight->shape.dims[!l->transposed];
    return TESS_OK;
}

/* Notes a checked argument. A product would silently read what it has overwritten, so a result
 * shares no memory with the others. */
static tess_status use(layer *l, tess_rows rows, const char *what, bool written) {
    const argument added = {tess_rows_tensor(rows), what, written};
    for (const argument *other = l->used; other < l->used + l->used_count; other++) {
        if ((added.written || other->written) &&
            tess_tensors_overlap(&added.memory, &other->memory)) {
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
    return use(l, *out, what, false);
}

static tess_status check_weight(layer *l) {
    const int64_t *dims = l->args.weight->local.shape.dims;
    if (!l->float8) return check_param(l, l->args.weight, dims[0], dims[1], "weight", &l->weight);
    const tess_dtensor *weight = l->args.weight;
    TESS_TRY(tess_dtensor_check_storage(weight, "weight"));
    if (!weight->absmax ||
        !tess_device_reaches(tess_stream_context(l->tp->stream), weight->local.memory)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "an e4m3 weight needs device memory, and a scale from "
                                            "the float8 extension or tess_dtensor_bind_absmax");
    }
    l->weight = (tess_rows){weight->local.data, TESS_F8_E4M3, dims[0], dims[1], 0};
    return use(l, l->weight, "weight", false);
}

/* An e4m3 weight leaves the type to the pass's operand. */
static tess_status choose_dtype(layer *l) {
    const tess_tensor *operand =
        l->pass == TESS_LINEAR_FORWARD ? l->args.input : l->args.output_grad;
    if (!l->float8 && (l->args.saved || l->args.absmax)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "`saved` and `absmax` are for an e4m3 weight");
    }
    if (!l->float8 || !operand) return TESS_OK;
    l->dtype = operand->dtype;
    if (l->dtype == TESS_F32 || l->dtype == TESS_BF16) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "an e4m3 weight takes f32 or bf16 activations, not %s",
                     tess_dtype_name(l->dtype));
}

static tess_status check_float8_room(layer *l) {
    const size_t needed = tess_tp_float8_workspace_bytes(l->tokens, l->inputs, l->outputs);
    if (l->args.workspace_bytes < needed) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "an e4m3 weight needs a workspace of %zu bytes, and this one has %zu",
                         needed, l->args.workspace_bytes);
    }
    const tess_rows codes = {NULL, TESS_F8_E4M3, 0, l->is_column ? l->inputs : l->outputs, 0};
    if (tess_linear_gathers(l, TESS_LINEAR_FORWARD) || tess_linear_gathers(l, l->pass)) {
        TESS_TRY(tess_tp_check_room(l->tp, tess_rows_padded(codes), l->tokens, "an operand"));
    }
    if (!l->args.saved) return TESS_OK;
    if ((uintptr_t)l->args.saved % TESS_ROW_ALIGNMENT_BYTES != 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "`saved` is not on 16 bytes");
    }
    const int64_t rows = tess_linear_gathers(l, TESS_LINEAR_FORWARD)
                             ? tess_tp_tokens(l->tp, l->tokens, NULL)
                             : l->tokens;
    const int64_t bytes = (int64_t)tess_tp_float8_saved_bytes(rows, l->inputs);
    return use(l, (tess_rows){l->args.saved, TESS_U8, 1, bytes, 0}, "saved", true);
}

static tess_status check_workspace(layer *l) {
    void *workspace = l->args.workspace;
    const size_t bytes = l->args.workspace_bytes;
    if (bytes == 0) return TESS_OK;
    if (!workspace || (uintptr_t)workspace % TESS_ROW_ALIGNMENT_BYTES != 0 || bytes > INT64_MAX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "the workspace of %zu bytes is NULL, too large or not on 16 bytes", bytes);
    }
    return use(l, (tess_rows){workspace, TESS_U8, 1, (int64_t)bytes, 0}, "workspace", true);
}

/* A plainly sharded bias has the right length for a fused weight, but other features. */
static tess_status check_bias_cut(const layer *l) {
    const tess_dtensor *weight = l->args.weight, *bias = l->args.bias;
    if (!l->is_column || bias->layout.shape.ndim != 1) return TESS_OK;
    const int32_t dim = l->transposed;
    for (int64_t i = 0; i < weight->sharded.piece_count; i++) {
        const tess_box *rows = &weight->pieces[i].box;
        for (int64_t j = 0; j < bias->sharded.piece_count; j++) {
            /* Wherever the two pieces meet in their buffers, they are at the same feature. */
            const tess_box *entries = &bias->pieces[j].box;
            const int64_t row = rows->offset / rows->stride[dim], entry = entries->offset;
            const bool meet = row < entry + entries->size[0] && entry < row + rows->size[dim];
            if (!meet || rows->start[dim] - row == entries->start[0] - entry) continue;
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "the bias is not cut like the weight's outputs: give it the same "
                             "placement and parts");
        }
    }
    return TESS_OK;
}

/* The first activation that is checked sets the token count, so it must have every token. */
static tess_status check_activation(layer *l, const tess_tensor *tensor, side on, const char *what,
                                    tess_rows *out) {
    const int64_t width = on == INPUT_SIDE ? l->inputs : l->outputs;
    const bool residual = l->communicates && l->is_column == (on == INPUT_SIDE);
    const int64_t count = residual ? tess_tp_tokens(l->tp, l->tokens, NULL) : l->tokens;
    TESS_TRY(tess_tp_rows(l->tp, tensor, count, width, what, out));
    if (l->args.padded) *out = tess_rows_padded(*out);
    if (residual) return tess_tp_check_room(l->tp, *out, l->tokens, what);
    l->tokens = out->count;
    return TESS_OK;
}

static tess_status check_operand(layer *l, const tess_tensor *tensor, side on, const char *what,
                                 tess_rows *out) {
    TESS_TRY(check_activation(l, tensor, on, what, out));
    if (out->dtype == l->dtype) return use(l, *out, what, false);
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %s, but the %s is %s", what,
                     tess_dtype_name(out->dtype), l->float8 ? "output_grad" : "weight",
                     tess_dtype_name(l->dtype));
}

static tess_status accept_result(layer *l, tess_tp_result given, const char *what, result *out) {
    TESS_TRY(tess_reserved_check(given.reserved, what));
    TESS_TRY(use(l, out->rows, what, true));
    out->wanted = true;
    out->add = given.add != 0;
    if (out->rows.dtype == l->dtype || out->rows.dtype == TESS_F32) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %s, expected f32 or the %s's %s", what,
                     tess_dtype_name(out->rows.dtype), l->float8 ? "operand" : "weight",
                     tess_dtype_name(l->dtype));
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
    TESS_TRY(check_weight(l));
    if (args->bias) TESS_TRY(check_param(l, args->bias, 1, l->outputs, "bias", &l->bias));
    if (args->bias) TESS_TRY(check_bias_cut(l));
    if (l->is_column) TESS_TRY(check_result(l, args->output, OUTPUT_SIDE, "output", &l->output));
    TESS_TRY(check_operand(l, args->input, INPUT_SIDE, "input", &l->input));
    if (l->is_column || (args->saved && !args->output.tensor)) return TESS_OK;
    return check_result(l, args->output, OUTPUT_SIDE, "output", &l->output);
}

static tess_status check_backward(layer *l) {
    const tess_tp_linear *args = &l->args;
    if (l->is_column) {
        TESS_TRY(check_operand(l, args->output_grad, OUTPUT_SIDE, "output_grad", &l->output_grad));
    }
    if (args->input_grad.tensor) {
        TESS_TRY(check_weight(l));
        TESS_TRY(check_result(l, args->input_grad, INPUT_SIDE, "input_grad", &l->input_grad));
    }
    /* Without input_grad, only the input tells a row layer how many tokens there are. */
    if ((args->weight_grad.tensor && !args->saved) || l->tokens == TESS_ANY_SIZE) {
        TESS_TRY(check_operand(l, args->input, INPUT_SIDE, "input", &l->input));
    }
    if (!l->is_column) {
        TESS_TRY(check_operand(l, args->output_grad, OUTPUT_SIDE, "output_grad", &l->output_grad));
    }
    const int64_t *dims = args->weight->local.shape.dims;
    TESS_TRY(
        check_param_grad(l, args->weight_grad, dims[0], dims[1], "weight_grad", &l->weight_grad));
    return check_param_grad(l, args->bias_grad, 1, l->outputs, "bias_grad", &l->bias_grad);
}

tess_status tess_linear_check(tess_linear_call *l, tess_tp *tp, const tess_tp_linear *args,
                              tess_tp_style style, tess_linear_pass pass, const char *function) {
    tess_status status = open_layer(l, tp, args, style == TESS_TP_COLUMN);
    l->pass = pass;
    if (status == TESS_OK) status = choose_dtype(l);
    if (status == TESS_OK) status = check_workspace(l);
    if (status == TESS_OK)
        status = pass == TESS_LINEAR_FORWARD ? check_forward(l) : check_backward(l);
    if (status == TESS_OK && l->float8) status = check_float8_room(l);
    if (status != TESS_OK) tess_error_wrap(status, "%s", function);
    return status;
}
