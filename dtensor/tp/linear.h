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

/* A backward pass has three operands, three results, a workspace and what forward saved. */
#define TESS_LINEAR_MAX_ARGUMENTS 8

typedef enum tess_linear_pass { TESS_LINEAR_FORWARD, TESS_LINEAR_BACKWARD } tess_linear_pass;

typedef struct tess_linear_call {
    const tess_tp *tp;
    tess_tp_linear args;
    tess_linear_pass pass;
    bool is_column;
    bool communicates;
    bool transposed;     /* the weight and its gradient are [inputs, outputs] */
    bool keeps_gathered; /* a row layer leaves every token of output_grad in the workspace */
    bool float8;         /* the weight is e4m3 */
    tess_dtype dtype;    /* of the operands, before any rounding to fp8 */
    int64_t tokens, outputs, inputs; /* the features are this rank's */
    tess_rows weight, bias, input, output_grad;
    tess_linear_result output, input_grad, weight_grad, bias_grad;
    tess_linear_argument used[TESS_LINEAR_MAX_ARGUMENTS];
    int32_t used_count;
} tess_linear_call;

/* `style` is COLUMN or ROW. Errors name `function`. */
tess_status tess_linear_check(tess_linear_call *l, tess_tp *tp, const tess_tp_linear *args,
                              tess_tp_style style, tess_linear_pass pass, const char *function);

/* Whether the pass's operand, the input or the output's gradient, is gathered for its product. */
static inline bool tess_linear_gathers(const tess_linear_call *l, tess_linear_pass pass) {
    return l->communicates && l->tp->scattered && l->is_column == (pass == TESS_LINEAR_FORWARD);
}

/* float8.c. These replace the call's operands by codes, and its weight by rows along the sum. */
tess_status tess_linear_float8_forward(tess_linear_call *l);
tess_status tess_linear_float8_backward(tess_linear_call *l);

/* A product of such an operand and the weight. */
tess_status tess_linear_float8_multiply(const tess_linear_call *l, const tess_gemm *gemm);

/* Given such operands, with every token if they are gathered. */
tess_status tess_linear_float8_weight_grad(const tess_linear_call *l, tess_rows dy, tess_rows x);

#endif
