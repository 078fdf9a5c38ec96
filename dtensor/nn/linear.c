#include "dtensor/nn/linear.h"

#include "dtensor/tp/tp.h"

static bool is_row(tess_tp_style style) {
    return style == TESS_TP_ROW || style == TESS_TP_ROW_TRANSPOSED;
}

static bool is_column(tess_tp_style style) {
    return style == TESS_TP_COLUMN || style == TESS_TP_COLUMN_TRANSPOSED;
}

static tess_status declare_float8(tess_nn_linear *linear, tess_layer_setup *setup) {
    tess_nn_site *site = tess_nn_site_of(setup);
    tess_dtype dtype = setup->dtype;
    tess_nn_declared(setup, linear->weight)->in_block = true;
    TESS_TRY(site->gathered_dtype(site, tess_nn_declared(setup, linear->weight), &dtype));
    if (dtype != TESS_F8_E4M3) return TESS_OK;
    site->float8 = linear->float8 = true;
    const int64_t tokens = setup->samples * setup->length, inputs = linear->inputs;
    const size_t workspace = tess_tp_float8_workspace_bytes(tokens, inputs, linear->outputs);
    const size_t saved = tess_tp_float8_saved_bytes(linear->is_row ? tokens : setup->rows, inputs);
    tess_nn_need_workspace(setup, (int64_t)workspace);
    linear->saves_input = linear->trained;
    if (linear->saves_input) linear->saved = tess_nn_take(&setup->saved_bytes, (int64_t)saved);
    return TESS_OK;
}

tess_status tess_nn_linear_declare(tess_nn_linear *linear, tess_layer_setup *setup,
                                   tess_nn_linear_spec spec) {
    const bool transposed =
        spec.style == TESS_TP_COLUMN_TRANSPOSED || spec.style == TESS_TP_ROW_TRANSPOSED;
    *linear = (tess_nn_linear){.bias = -1, .is_row = is_row(spec.style), .transposed = transposed};
    linear->features =
        tess_features_of(linear->is_row ? spec.inputs : spec.outputs, spec.parts, spec.part_count);
    tess_layer_param param = {.name = "weight",
                              .shape = TESS_SHAPE(transposed ? spec.inputs : spec.outputs,
                                                  transposed ? spec.outputs : spec.inputs),
                              .style = spec.style,
                              .part_count = spec.part_count,
                              .parts = spec.parts,
                              .deviation = tess_nn_site_of(setup)->init_deviation,
                              .tied_to = spec.tied_to,
                              .ep_owner = spec.ep_owner};
    tess_tensor local = {.dtype = setup->dtype, .memory = TESS_MEMORY_DEVICE};
    TESS_TRY(tess_nn_add_param(setup, spec.name, param, &linear->weight, &local.shape));
    linear->outputs = local.shape.dims[transposed];
    linear->inputs = local.shape.dims[!transposed];
    tess_nn_need_workspace(setup, (int64_t)tess_tp_linear_workspace_bytes(setup->device, &local));
    linear->trained = !tess_nn_declared(setup, linear->weight)->frozen;
    if (spec.in_block) TESS_TRY(declare_float8(linear, setup));
    if (is_column(spec.style) && !spec.of_experts) {
        tess_nn_count_column(setup, spec.inputs, linear->trained, linear->float8);
    }
    if (linear->trained) local.dtype = TESS_F32;
    tess_nn_need_workspace(setup, (int64_t)tess_tp_linear_workspace_bytes(setup->device, &local));
    if (spec.bias) {
        param.name = "bias";
        param.shape = (tess_shape)TESS_SHAPE(spec.outputs);
        param.deviation = 0;
        param.tied_to = NULL;
        TESS_TRY(tess_nn_add_param(setup, spec.name, param, &linear->bias, NULL));
        const bool trained = !tess_nn_declared(setup, linear->bias)->frozen;
        linear->trained |= trained;
        if (trained && linear->float8 && linear->is_row &&
            tess_nn_site_of(setup)->sequence_parallel) {
            /* The bias needs the output's gradient unrounded too. */
            tess_nn_site_of(setup)->traffic[TESS_NN_BACKWARD].moved_bytes +=
                tess_nn_stride(spec.outputs, setup->dtype) *
                (int64_t)tess_dtype_bytes(setup->dtype);
        }
    }
    if (spec.style == TESS_TP_VOCABULARY) return TESS_OK;
    if (spec.of_experts) return tess_lora_refuse(setup, linear->weight);
    return tess_lora_declare(&linear->lora, setup, linear->weight, linear->is_row, linear->inputs);
}

/* `operand` is the input, or in backward the output's gradient. */
static tess_tp_linear arguments(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                const tess_tensor *x, const tess_tensor *operand, unsigned flags) {
    const tess_nn_run *run = pass->run;
    tess_tp_linear args =
        TESS_TP_LINEAR(.weight = pass->params[linear->weight], .input = x,
                       .local = (flags & TESS_NN_LOCAL) != 0, .padded = true,
                       .workspace = run->workspace, .workspace_bytes = run->workspace_bytes);
    if (linear->saves_input && run->mode == TESS_NN_TRAIN) {
        args.saved = (char *)pass->saved + linear->saved;
    }
    if (linear->float8 && run->measured->of == operand->data) args.absmax = run->measured->absmax;
    if (run->measured) run->measured->of = NULL;
    return args;
}

tess_status tess_nn_linear_forward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                   const tess_tensor *x, const tess_tensor *y, unsigned flags) {
    tess_tp_linear args = arguments(linear, pass, x, x, flags);
    args.output = (tess_tp_result){y, (flags & TESS_NN_ADD) != 0, 0};
    if (linear->bias >= 0) args.bias = pass->params[linear->bias];
    if (y && pass->order) {
        TESS_TRY(tess_exact_linear_forward(linear, pass, &args));
    } else if (y || args.saved) {
        TESS_TRY((linear->is_row ? tess_tp_row_forward : tess_tp_column_forward)(pass->tp, &args));
    }
    return tess_lora_forward(&linear->lora, pass, x, y);
}

tess_status tess_nn_linear_backward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                    const tess_tensor *x, const tess_tensor *dy,
                                    const tess_tensor *dx, unsigned flags) {
    if (linear->float8 && !dx) return tess_lora_end_backward(&linear->lora, pass, x);
    tess_tp_linear args = arguments(linear, pass, x, dy, flags);
    const bool of_params = x || linear->float8;
    args.output_grad = dy;
    args.input_grad.tensor = dx;
    if (of_params) args.weight_grad = pass->grads[linear->weight];
    if (of_params && linear->bias >= 0) args.bias_grad = pass->grads[linear->bias];
    if (flags & TESS_NN_ADD) args.weight_grad.add = args.bias_grad.add = true;
    if (dx) TESS_TRY(tess_lora_begin_backward(&linear->lora, pass, dy));
    if ((dx || linear->trained) && pass->order) {
        TESS_TRY(tess_exact_linear_backward(linear, pass, &args));
    } else if (dx || linear->trained) {
        TESS_TRY(
            (linear->is_row ? tess_tp_row_backward : tess_tp_column_backward)(pass->tp, &args));
    }
    if (dx) TESS_TRY(tess_lora_add_input_grad(&linear->lora, pass, dx));
    return x ? tess_lora_end_backward(&linear->lora, pass, x) : TESS_OK;
}

tess_status tess_nn_row_input_grad(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                   const tess_tensor *dy, const tess_tensor *dx, tess_tensor *all) {
    *all = *dy;
    if (!linear->trained || linear->float8)
        return tess_nn_linear_backward(linear, pass, NULL, dy, dx, 0);
    if (pass->order) {
        TESS_TRY(tess_nn_every_token(pass, dy, all));
        return tess_nn_linear_backward(linear, pass, NULL, all, dx, TESS_NN_LOCAL);
    }
    tess_tp_linear args = arguments(linear, pass, NULL, dy, 0);
    args.output_grad = dy;
    args.input_grad.tensor = dx;
    return tess_tp_row_backward_keeping(pass->tp, &args, all);
}

typedef struct linear_layer {
    tess_nn_linear linear;
    unsigned flags;
} linear_layer;

static tess_status declare(void *state, const void *given, tess_layer_setup *setup) {
    linear_layer *layer = state;
    tess_linear_opts opts;
    TESS_TRY(TESS_IMPORT(tess_linear_opts, &opts, given));
    TESS_TRY(tess_nn_check_extent(opts.inputs, "inputs"));
    TESS_TRY(tess_nn_check_extent(opts.outputs, "outputs"));
    if (opts.style == TESS_TP_REPLICATE || opts.style == TESS_TP_SEQUENCE) {
        opts.style = TESS_TP_SEQUENCE;
        layer->flags = TESS_NN_LOCAL;
    } else if (is_row(opts.style)) {
        tess_nn_count_row(setup, opts.outputs, TESS_NN_OUTPUT, false);
    } else if (!is_column(opts.style)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is no style of a linear layer", (int)opts.style);
    }
    if (!is_row(opts.style)) {
        TESS_TRY(tess_nn_check_whole_input(setup));
    } else if (!setup->input_split) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a ROW style needs the output of a COLUMN style");
    }
    const tess_nn_linear_spec spec = {.name = opts.name,
                                      .inputs = opts.inputs,
                                      .outputs = opts.outputs,
                                      .style = opts.style,
                                      .bias = opts.bias};
    TESS_TRY(tess_nn_linear_declare(&layer->linear, setup, spec));
    setup->output_width = layer->linear.outputs;
    setup->output_split = is_column(opts.style);
    if (layer->linear.inputs == setup->input_width) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "\"%s\" takes %" PRId64 " features on this rank, but its input has %" PRId64,
                     opts.name, layer->linear.inputs, setup->input_width);
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    const linear_layer *layer = state;
    const tess_tensor *y = pass->saved_only && layer->linear.is_row ? NULL : &pass->output;
    return tess_nn_linear_forward(&layer->linear, pass, &pass->input, y, layer->flags);
}

static tess_status backward(void *state, const tess_layer_pass *pass) {
    const linear_layer *layer = state;
    return tess_nn_linear_backward(&layer->linear, pass, &pass->input, &pass->output_grad,
                                   &pass->input_grad, layer->flags);
}

const tess_layer_ops *tess_linear_layer(void) {
    static const tess_layer_ops ops =
        TESS_LAYER_OPS(sizeof(linear_layer), declare, forward, backward);
    return &ops;
}
