#include "dtensor/nn/residual.h"

#include <math.h>

tess_status tess_residual_declare_start(tess_residual *block, tess_layer_setup *setup,
                                        const tess_norm_opts *pre_norm) {
    block->exact = tess_nn_site_of(setup)->exact;
    block->alone = tess_nn_site_of(setup)->tp_size == 1 && !block->exact;
    if (pre_norm) block->normed = tess_nn_reserve(setup, setup->input_width, 0);
    return tess_nn_norm_declare(&block->pre_norm, setup, pre_norm);
}

tess_status tess_residual_declare_end(tess_residual *block, tess_layer_setup *setup,
                                      const tess_norm_opts *post_norm, double scale) {
    if (!isfinite(scale)) return TESS_FAIL(TESS_ERR_ARGUMENT, "residual_scale is %g", scale);
    block->scale = scale ? scale : 1;
    if (post_norm) block->branch = tess_nn_reserve(setup, setup->input_width, TESS_NN_SAVED);
    return tess_nn_norm_declare(&block->post_norm, setup, post_norm);
}

tess_status tess_residual_declare_column(tess_residual *block, tess_layer_setup *setup,
                                         const tess_norm_opts *pre_norm, tess_nn_linear_spec spec) {
    spec.inputs = setup->input_width;
    spec.in_block = true;
    TESS_TRY(tess_residual_declare_start(block, setup, pre_norm));
    TESS_TRY(tess_nn_linear_declare(&block->column, setup, spec));
    block->projected = tess_nn_reserve(setup, block->column.outputs, TESS_NN_SAVED | TESS_NN_SPLIT);
    return TESS_OK;
}

tess_status tess_residual_declare_row(tess_residual *block, tess_layer_setup *setup,
                                      const tess_norm_opts *post_norm, double scale,
                                      tess_nn_linear_spec spec) {
    spec.outputs = setup->input_width;
    spec.in_block = true;
    TESS_TRY(tess_nn_linear_declare(&block->row, setup, spec));
    tess_nn_count_row(setup, spec.outputs, post_norm ? TESS_NN_FORWARD : TESS_NN_OUTPUT,
                      block->row.float8);
    return tess_residual_declare_end(block, setup, post_norm, scale);
}

/* Then the residual connection takes no pass of its own: the norm copies the input to the output,
 * and the row layer's product adds to it. */
static bool adds_in_product(const tess_residual *block) {
    return (block->alone || block->exact) && block->pre_norm.present && !block->post_norm.present &&
           block->scale == 1;
}

static tess_tensor column_input(const tess_residual *block, const tess_layer_pass *pass) {
    return block->pre_norm.present ? tess_nn_rows(pass, block->normed) : pass->input;
}

static tess_status normalise(const tess_residual *block, const tess_layer_pass *pass, bool copy) {
    if (!block->pre_norm.present) return TESS_OK;
    const tess_tensor normed = column_input(block, pass);
    tess_nn_norm_args args =
        tess_nn_norm_of(&block->pre_norm, pass, tess_nn_pitched(&pass->input, 0));
    args.y = tess_nn_pitched(&normed, 0);
    if (copy) args.copy = tess_nn_pitched(&pass->output, 0);
    if (!pass->grads) TESS_TRY(tess_nn_watch(pass, &normed, &args.absmax));
    return pass->run->kernels->norm(pass->stream, &args);
}

tess_status tess_residual_start(const tess_residual *block, const tess_layer_pass *pass,
                                tess_tensor *x) {
    *x = column_input(block, pass);
    return normalise(block, pass, false);
}

tess_status tess_residual_column(const tess_residual *block, const tess_layer_pass *pass) {
    const tess_tensor x = column_input(block, pass), y = tess_nn_rows(pass, block->projected);
    TESS_TRY(normalise(block, pass, adds_in_product(block) && !pass->saved_only));
    return tess_nn_linear_forward(&block->column, pass, &x, &y, 0);
}

tess_status tess_residual_row(const tess_residual *block, const tess_layer_pass *pass,
                              const tess_tensor *result) {
    if (pass->saved_only && !block->post_norm.present) {
        return tess_nn_linear_forward(&block->row, pass, result, NULL, 0);
    }
    if (adds_in_product(block)) {
        return tess_nn_linear_forward(&block->row, pass, result, &pass->output, TESS_NN_ADD);
    }
    const tess_tensor branch = tess_residual_branch(block, pass);
    TESS_TRY(tess_nn_linear_forward(&block->row, pass, result, &branch, 0));
    return tess_residual_end(block, pass);
}

tess_status tess_residual_end(const tess_residual *block, const tess_layer_pass *pass) {
    const tess_tensor *output = &pass->output, branch = tess_residual_branch(block, pass);
    if (block->post_norm.present) {
        tess_nn_norm_args args =
            tess_nn_norm_of(&block->post_norm, pass, tess_nn_pitched(&branch, 0));
        args.y = tess_nn_pitched(output, 0);
        if (block->scale == 1) args.residual = tess_nn_pitched(&pass->input, 0);
        TESS_TRY(pass->run->kernels->norm(pass->stream, &args));
        if (block->scale == 1) return TESS_OK;
    }
    TESS_TRY(tess_nn_scale(pass, output, output, block->scale, false));
    return tess_nn_scale(pass, output, &pass->input, 1, true);
}

tess_status tess_residual_row_grad(const tess_residual *block, const tess_layer_pass *pass,
                                   const tess_tensor **grad) {
    const tess_tensor *spare = &pass->input_grad;
    *grad = &pass->output_grad;
    if (block->scale != 1) {
        TESS_TRY(tess_nn_scale(pass, spare, *grad, block->scale, false));
        *grad = spare;
    }
    if (!block->post_norm.present) return TESS_OK;
    const tess_tensor branch = tess_nn_rows(pass, block->branch);
    tess_nn_norm_args args = tess_nn_norm_of(&block->post_norm, pass, tess_nn_pitched(&branch, 0));
    args.dy = tess_nn_pitched(*grad, 0);
    args.dx = tess_nn_pitched(spare, 0);
    *grad = spare;
    TESS_TRY(tess_nn_watch(pass, spare, &args.absmax));
    return tess_nn_norm_differentiate(&block->post_norm, pass, args);
}

tess_status tess_residual_start_backward(const tess_residual *block, const tess_layer_pass *pass,
                                         bool normed) {
    const tess_tensor x = column_input(block, pass), *dx = &pass->input_grad;
    if (!block->pre_norm.present) return tess_nn_scale(pass, dx, &pass->output_grad, 1, true);
    tess_nn_norm_args args =
        tess_nn_norm_of(&block->pre_norm, pass, tess_nn_pitched(&pass->input, 0));
    args.dy = args.dx = tess_nn_pitched(dx, 0);
    args.residual = tess_nn_pitched(&pass->output_grad, 0);
    if (normed) args.y = tess_nn_pitched(&x, 0);
    TESS_TRY(tess_nn_watch(pass, dx, &args.absmax));
    return tess_nn_norm_differentiate(&block->pre_norm, pass, args);
}

/* The weight's gradient needs the norm's output, which is not saved. On one rank the norm's
 * backward pass gives it for free. With more, that product has to come first, since it hides the
 * sum of the input's gradient over the ranks. */
tess_status tess_residual_column_backward(const tess_residual *block, const tess_layer_pass *pass,
                                          const tess_tensor *grad) {
    const tess_tensor x = column_input(block, pass), *dx = &pass->input_grad;
    const bool reads_x = tess_nn_linear_reads_input(&block->column);
    const bool weight_last =
        reads_x && block->pre_norm.present && (block->alone || !block->column.trained);
    if (reads_x && !weight_last) TESS_TRY(normalise(block, pass, false));
    TESS_TRY(tess_nn_linear_backward(&block->column, pass, weight_last ? NULL : &x, grad, dx, 0));
    TESS_TRY(tess_residual_start_backward(block, pass, weight_last));
    return weight_last ? tess_nn_linear_backward(&block->column, pass, &x, grad, NULL, 0) : TESS_OK;
}
