#include "dtensor/nn/mlp.h"

typedef struct mlp {
    tess_residual block;
    tess_nn_buffer activated;
    tess_activation function;
    bool gated;
} mlp;

tess_status tess_mlp_describe(const tess_mlp_opts *o, const tess_layer_setup *setup,
                              tess_mlp_specs *specs) {
    TESS_TRY(tess_nn_check_extent(o->width, "width"));
    if ((unsigned)o->activation > TESS_GELU_TANH) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is no activation", (int)o->activation);
    }
    if (!o->gated && (o->gate_part || o->up_part)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "only a gated MLP has parts");
    }
    *specs =
        (tess_mlp_specs){.up = {.name = o->up,
                                .inputs = setup->input_width,
                                .outputs = o->gated ? 2 * o->width : o->width,
                                .style = o->transposed ? TESS_TP_COLUMN_TRANSPOSED : TESS_TP_COLUMN,
                                .bias = o->bias,
                                .part_count = o->gated ? 2 : 0,
                                .parts = o->gated ? specs->parts : NULL},
                         .down = {.name = o->down,
                                  .inputs = o->width,
                                  .outputs = setup->input_width,
                                  .style = o->transposed ? TESS_TP_ROW_TRANSPOSED : TESS_TP_ROW,
                                  .bias = o->bias},
                         .parts = {{.name = o->gate_part, .size = o->width},
                                   {.name = o->up_part, .size = o->width}}};
    return TESS_OK;
}

static tess_status declare(void *state, const void *given, tess_layer_setup *setup) {
    mlp *layer = state;
    tess_mlp_opts opts;
    tess_mlp_specs specs;
    TESS_TRY(TESS_IMPORT(tess_mlp_opts, &opts, given));
    TESS_TRY(tess_nn_check_whole_input(setup));
    TESS_TRY(tess_mlp_describe(&opts, setup, &specs));
    layer->function = opts.activation;
    layer->gated = opts.gated;
    tess_residual *block = &layer->block;
    TESS_TRY(tess_residual_declare_column(block, setup, opts.pre_norm, specs.up));
    TESS_TRY(
        tess_residual_declare_row(block, setup, opts.post_norm, opts.residual_scale, specs.down));
    layer->activated = tess_nn_reserve(setup, block->row.inputs, TESS_NN_SPLIT);
    return TESS_OK;
}

static tess_status activate(const mlp *layer, const tess_layer_pass *pass, bool backward) {
    const tess_tensor x = tess_nn_rows(pass, layer->block.projected);
    const tess_tensor y = tess_nn_rows(pass, layer->activated);
    tess_nn_activation_args args = {.dtype = x.dtype,
                                    .function = layer->function,
                                    .gated = layer->gated,
                                    .backward = backward,
                                    .tokens = pass->run->tokens,
                                    .width = layer->activated.width,
                                    .x = tess_nn_pitched(&x, 0),
                                    .y = tess_nn_pitched(&y, 0)};
    args.value_unwanted = layer->block.row.float8 && !tess_nn_linear_reads_input(&layer->block.row);
    TESS_TRY(tess_nn_watch(pass, backward ? &x : &y, &args.absmax));
    return pass->run->kernels->activation(pass->stream, &args);
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    const mlp *layer = state;
    const tess_tensor activated = tess_nn_rows(pass, layer->activated);
    TESS_TRY(tess_residual_column(&layer->block, pass));
    if (tess_residual_runs_row(&layer->block, pass)) TESS_TRY(activate(layer, pass, false));
    return tess_residual_row(&layer->block, pass, &activated);
}

/* The activation's backward pass turns its gradient into its value, which the row layer's weight
 * gradient needs, and `projected` into its gradient. */
static tess_status backward(void *state, const tess_layer_pass *pass) {
    const mlp *layer = state;
    const tess_residual *block = &layer->block;
    const tess_tensor activated = tess_nn_rows(pass, layer->activated);
    const tess_tensor projected = tess_nn_rows(pass, block->projected), *grad = NULL;
    TESS_TRY(tess_residual_row_grad(block, pass, &grad));
    tess_tensor all;
    TESS_TRY(tess_nn_row_input_grad(&block->row, pass, grad, &activated, &all));
    TESS_TRY(activate(layer, pass, true));
    TESS_TRY(tess_nn_linear_backward(&block->row, pass, &activated, &all, NULL, TESS_NN_LOCAL));
    return tess_residual_column_backward(block, pass, &projected);
}

const tess_layer_ops *tess_mlp_layer(void) {
    static const tess_layer_ops ops = TESS_LAYER_OPS(sizeof(mlp), declare, forward, backward);
    return &ops;
}
