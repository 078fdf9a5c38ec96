/* A linear module's passes in exact mode, in place of tp.h's. */
#include "dtensor/nn/linear.h"

/* [outputs, inputs] on this rank. */
static tess_operand weight_of(const tess_nn_linear *linear, const tess_layer_pass *pass) {
    const tess_operand stored = tess_operand_of_param(pass, linear->weight);
    return linear->transposed ? tess_transposed(stored) : stored;
}

static tess_sum_order order_of(const tess_nn_linear *linear, const tess_layer_pass *pass) {
    return tess_exact_order(pass, linear->features,
                            linear->is_row ? linear->outputs : linear->inputs);
}

tess_status tess_nn_every_token(const tess_layer_pass *pass, const tess_tensor *residual,
                                tess_tensor *all) {
    const tess_tensor padded = tess_nn_with_padding(*residual);
    const int64_t width = residual->shape.dims[1];
    TESS_TRY(tess_tp_gather(pass->tp, &padded, pass->run->tokens, all));
    all->shape.dims[1] = width;
    return TESS_OK;
}

tess_status tess_exact_linear_forward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                      const tess_tp_linear *args) {
    const tess_tensor *output = args->output.tensor;
    tess_tensor x = *args->input;
    if (!linear->is_row && !args->local) TESS_TRY(tess_nn_every_token(pass, args->input, &x));
    const tess_exact_product p = {order_of(linear, pass), 1, tess_operand_of_rows(&x),
                                  tess_transposed(weight_of(linear, pass))};
    const tess_operand y = tess_operand_of_rows(output);
    if (linear->is_row) {
        TESS_TRY(tess_exact_add_segments(pass, tess_exact_sums(pass, output), false,
                                         linear->features, p));
        TESS_TRY(tess_exact_finish(pass, output, args->output.add));
    } else {
        TESS_TRY(tess_multiply(pass->stream, p.order, y, false, 1, p.a, p.b));
    }
    return args->bias ? tess_exact_add_bias(pass, y, tess_dtensor_local(args->bias)->data)
                      : TESS_OK;
}

tess_status tess_exact_linear_backward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                       const tess_tp_linear *args) {
    const tess_tensor *dx = args->input_grad.tensor;
    tess_tensor dy = *args->output_grad;
    if (linear->is_row && !args->local) TESS_TRY(tess_nn_every_token(pass, args->output_grad, &dy));
    tess_exact_product p = {order_of(linear, pass), 1, tess_operand_of_rows(&dy),
                            weight_of(linear, pass)};
    if (dx && (linear->is_row || args->local)) {
        TESS_TRY(
            tess_multiply(pass->stream, p.order, tess_operand_of_rows(dx), false, 1, p.a, p.b));
    } else if (dx) {
        TESS_TRY(
            tess_exact_add_segments(pass, tess_exact_sums(pass, dx), false, linear->features, p));
        TESS_TRY(tess_exact_finish(pass, dx, false));
    }
    TESS_TRY(tess_exact_sum_rows(pass, args->bias_grad, tess_terms_of(p.a)));
    const tess_tp_result grad = args->weight_grad;
    if (!grad.tensor) return TESS_OK;
    tess_tensor x = *args->input;
    if (!linear->is_row && !args->local) TESS_TRY(tess_nn_every_token(pass, args->input, &x));
    p.b = linear->transposed ? p.a : tess_operand_of_rows(&x);
    if (linear->transposed) p.a = tess_operand_of_rows(&x);
    const bool whole = !linear->is_row && args->local;
    return tess_exact_weight_grad(pass, tess_operand_of(grad.tensor), grad.add, whole, p);
}
