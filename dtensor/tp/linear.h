/* One call of a linear layer, with its arguments checked. */
#ifndef TESS_DTENSOR_TP_LINEAR_H
#define TESS_DTENSOR_TP_LINEAR_H

#include "dtensor/tp/tp.h"

typedef struct tess_linear_result {
    tess_rows rows;
    bool wanted, add;
} tess_linear_result;

typedef struct tess_linear_argument {
    tess_tensor memory;
    const char *name;
    bool written;
} tess_linear_argument;

/* A backward pass has three operands, three results and a workspace. */
#define TESS_LINEAR_MAX_ARGUMENTS 7

typedef struct tess_linear_call {
    const tess_tp *tp;
    tess_tp_linear args;
    bool is_column;
    bool communicates;
    bool transposed;     /* the weight and its gradient are [inputs, outputs] */
    bool keeps_gathered; /* a row layer leaves every token of output_grad in the workspace */
    tess_dtype dtype;
    int64_t tokens, outputs, inputs; /* the features are this rank's */
    tess_rows weight, bias, input, output_grad;
    tess_linear_result output, input_grad, weight_grad, bias_grad;
    tess_linear_argument used[TESS_LINEAR_MAX_ARGUMENTS];
    int32_t used_count;
} tess_linear_call;

typedef enum tess_linear_pass { TESS_LINEAR_FORWARD, TESS_LINEAR_BACKWARD } tess_linear_pass;

/* `style` is COLUMN or ROW. Errors name `function`. */
tess_status tess_linear_check(tess_linear_call *l, tess_tp *tp, const tess_tp_linear *args,
                              tess_tp_style style, tess_linear_pass pass, const char *function);

#endif
