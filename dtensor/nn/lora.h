/* The low-rank adapters of a linear module: y += scale * x * A^T * B^T, with one pair for each
 * weight as files name it.
 *
 * Only the narrow h = x * A^T, or its gradient, crosses ranks. In a column layer A is whole and B
 * is cut like the weight. In a row layer A is cut, and B is whole. */
#ifndef TESS_DTENSOR_NN_LORA_H
#define TESS_DTENSOR_NN_LORA_H

#include "dtensor/nn/exact.h"

enum { TESS_LORA_MAX_PAIRS = 3 };

typedef struct tess_lora {
    struct {
        int32_t a, b;         /* places in a pass's `params` */
        int64_t first, count; /* its columns of y */
        tess_features features;
    } pairs[TESS_LORA_MAX_PAIRS];
    int32_t count;
    bool is_row, whole;
    int64_t rank, stride; /* each pair's h takes `stride` columns */
    float scale;
    tess_nn_buffer h, h_grad; /* with the rows of y and of x */
    tess_nn_buffer passing;   /* before a gather or after a sum */
} tess_lora;

/* Gives the weight that was declared as params[weight] the adapters that the model asks for. */
tess_status tess_lora_declare(tess_lora *lora, tess_layer_setup *setup, int32_t weight, bool is_row,
                              int64_t inputs);

/* Fails if the model asks for adapters of that weight, which is an expert's or a router's. */
tess_status tess_lora_refuse(tess_layer_setup *setup, int32_t weight);

/* `y` is NULL if only h is to be saved. */
tess_status tess_lora_forward(const tess_lora *lora, const tess_layer_pass *pass,
                              const tess_tensor *x, const tess_tensor *y);

/* Backward has three steps. Only the first communicates, and gives the gradients of B and h. */
tess_status tess_lora_begin_backward(const tess_lora *lora, const tess_layer_pass *pass,
                                     const tess_tensor *dy);
tess_status tess_lora_add_input_grad(const tess_lora *lora, const tess_layer_pass *pass,
                                     const tess_tensor *dx);
tess_status tess_lora_end_backward(const tess_lora *lora, const tess_layer_pass *pass,
                                   const tess_tensor *x);

#endif
