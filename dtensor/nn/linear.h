/* A linear module, as a part of layers. */
#ifndef TESS_DTENSOR_NN_LINEAR_H
#define TESS_DTENSOR_NN_LINEAR_H

#include "dtensor/nn/lora.h"

typedef struct tess_nn_linear_spec {
    const char *name, *tied_to;
    int64_t inputs, outputs;
    tess_tp_style style; /* TESS_TP_SEQUENCE for a whole one */
    bool bias, in_block;
    bool of_experts; /* it makes only TESS_NN_LOCAL calls, of any rows, and has no adapters */
    int32_t ep_owner;
    int32_t part_count;
    const tess_part *parts;
} tess_nn_linear_spec;

typedef struct tess_nn_linear {
    int32_t weight, bias; /* places in a pass's `params`; -1 for no bias */
    bool is_row, transposed;
    tess_features features;
    bool trained;            /* the weight or the bias is */
    int64_t inputs, outputs; /* on this rank */
    bool float8;             /* it multiplies in fp8 */
    bool saves_input;        /* it does, and keeps the codes for the weight's gradient */
    int64_t saved;           /* their offset in saved memory */
    tess_lora lora;
} tess_nn_linear;

/* Counts the traffic of a column layer, and leaves that of the others to the caller. */
tess_status tess_nn_linear_declare(tess_nn_linear *linear, tess_layer_setup *setup,
                                   tess_nn_linear_spec spec);

/* Whether backward reads `x`. */
static inline bool tess_nn_linear_reads_input(const tess_nn_linear *linear) {
    return (linear->trained && !linear->float8) || linear->lora.count > 0;
}

enum {
    TESS_NN_ADD = 1,  /* to the output, or in backward to the parameters' gradients */
    TESS_NN_LOCAL = 2 /* tess_tp_linear's `local` */
};

/* `y` is NULL if the pass is only to save what backward needs. */
tess_status tess_nn_linear_forward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                   const tess_tensor *x, const tess_tensor *y, unsigned flags);

/* Gives the input's gradient unless `dx` is NULL, and the parameters' unless `x` is. A call
 * without `dx` follows one with it. In fp8 the first call gives all but LoRA's. */
tess_status tess_nn_linear_backward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                    const tess_tensor *x, const tess_tensor *dy,
                                    const tess_tensor *dx, unsigned flags);

/* A row layer's input gradient alone. *all is every token of `dy`, for a TESS_NN_LOCAL call. */
tess_status tess_nn_row_input_grad(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                   const tess_tensor *dy, const tess_tensor *dx, tess_tensor *all);

/* exact_linear.c */

/* tess_tp_gather for a padded activation. */
tess_status tess_nn_every_token(const tess_layer_pass *pass, const tess_tensor *residual,
                                tess_tensor *all);

/* Of the activations, only a row layer's output may be added to. A `local` column layer's weight is
 * whole. */
tess_status tess_exact_linear_forward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                      const tess_tp_linear *args);
tess_status tess_exact_linear_backward(const tess_nn_linear *linear, const tess_layer_pass *pass,
                                       const tess_tp_linear *args);

#endif
