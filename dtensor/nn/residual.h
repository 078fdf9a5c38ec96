/* What the MLP and attention share: x + scale * post_norm(row(f(column(pre_norm(x))))). */
#ifndef TESS_DTENSOR_NN_RESIDUAL_H
#define TESS_DTENSOR_NN_RESIDUAL_H

#include "dtensor/nn/linear.h"
#include "dtensor/nn/norm.h"

typedef struct tess_residual {
    tess_nn_norm pre_norm, post_norm;
    tess_nn_linear column, row;
    tess_nn_buffer normed;
    tess_nn_buffer projected; /* the column layer's output, saved */
    tess_nn_buffer branch;    /* the row layer's output, saved for post_norm */
    double scale;
    bool exact;
    bool alone; /* TP has one rank, and results may differ from those of more */
} tess_residual;

/* Declare the parts before and after f. The specs need no width on their whole side. */
tess_status tess_residual_declare_column(tess_residual *block, tess_layer_setup *setup,
                                         const tess_norm_opts *pre_norm, tess_nn_linear_spec spec);
tess_status tess_residual_declare_row(tess_residual *block, tess_layer_setup *setup,
                                      const tess_norm_opts *post_norm, double scale,
                                      tess_nn_linear_spec spec);

/* Forward: from the input to `projected`, and from the result of f to the output. */
tess_status tess_residual_column(const tess_residual *block, const tess_layer_pass *pass);
tess_status tess_residual_row(const tess_residual *block, const tess_layer_pass *pass,
                              const tess_tensor *result);

/* Whether tess_residual_row reads its argument. */
static inline bool tess_residual_runs_row(const tess_residual *block, const tess_layer_pass *pass) {
    return !pass->saved_only || block->post_norm.present || block->row.lora.count > 0 ||
           block->row.saves_input;
}

/* Backward: sets *grad to the gradient of the row layer's output, valid until the next call. */
tess_status tess_residual_row_grad(const tess_residual *block, const tess_layer_pass *pass,
                                   const tess_tensor **grad);

/* From the gradient of `projected` to that of the input. */
tess_status tess_residual_column_backward(const tess_residual *block, const tess_layer_pass *pass,
                                          const tess_tensor *grad);

/* The block's two ends alone, for a layer with other modules between them. */
tess_status tess_residual_declare_start(tess_residual *block, tess_layer_setup *setup,
                                        const tess_norm_opts *pre_norm);
tess_status tess_residual_declare_end(tess_residual *block, tess_layer_setup *setup,
                                      const tess_norm_opts *post_norm, double scale);

/* Sets *x to pre_norm(input). */
tess_status tess_residual_start(const tess_residual *block, const tess_layer_pass *pass,
                                tess_tensor *x);

/* Where tess_residual_end expects the modules' result. */
static inline tess_tensor tess_residual_branch(const tess_residual *block,
                                               const tess_layer_pass *pass) {
    return block->post_norm.present ? tess_nn_rows(pass, block->branch) : pass->output;
}

tess_status tess_residual_end(const tess_residual *block, const tess_layer_pass *pass);

/* Completes `input_grad`, which holds the gradient of pre_norm(input). With `normed`, also
 * computes that norm again. */
tess_status tess_residual_start_backward(const tess_residual *block, const tess_layer_pass *pass,
                                         bool normed);

#endif
