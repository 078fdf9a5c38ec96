/* Sums that have the same bits on every mesh.
 *
 * A sum that can cross ranks is cut into terms that depend on the model and the batch alone: a
 * sample, a token, or a segment of features that no allowed TP size cuts. Each term is computed in
 * one fixed order, rounded to a multiple of a small power of two, the quantum, and added in f64. Up
 * to 2^53 quanta such additions round nothing, so neither their order nor who makes them matters.
 */
#ifndef TESS_DTENSOR_NN_EXACT_H
#define TESS_DTENSOR_NN_EXACT_H

#include "dtensor/nn/product.h"

#define TESS_ACTIVATION_QUANTUM 0x1p-36
#define TESS_GRADIENT_QUANTUM 0x1p-44 /* of parameters' gradients, and of the loss */
/* Activations' gradients shrink with the mean's weight, so this is divided by a step's tokens. */
#define TESS_ACTIVATION_GRADIENT_QUANTUM 0x1p-40

/* The features that TP cuts: one run, or a few whose sizes are alike or multiples of the KV heads.
 * Segments are counted in the first. */
typedef struct tess_features {
    int32_t count;
    int64_t sizes[3];
} tess_features;

static inline tess_features tess_features_of(int64_t size, const tess_part *parts, int32_t count) {
    tess_features features = {count ? count : 1, {size}};
    for (int32_t i = 0; i < count; i++) features.sizes[i] = parts[i].size;
    return features;
}

/* Where the segment that has feature `at` ends. Any TP size that divides `ways` is allowed. */
int64_t tess_segment_end(int64_t size, int64_t ways, int64_t at);

/* The order for a module's products. `other` is the extent that is not cut. */
tess_sum_order tess_exact_order(const tess_layer_pass *pass, tess_features features, int64_t other);

/* Reserves what a sum over TP into rows of `width` needs, and a gradient of this local shape. */
void tess_exact_need_sums(tess_layer_setup *setup, int64_t width);
void tess_exact_need_grad(tess_layer_setup *setup, int64_t rows, int64_t columns);

/* The f64 sums of every token, for a result like `out`. They last until tess_exact_finish. */
tess_operand tess_exact_sums(const tess_layer_pass *pass, const tess_tensor *out);

typedef struct tess_exact_product {
    tess_sum_order order;
    float scale;
    tess_operand a, b;
} tess_exact_product;

/* Sets `sums` to this rank's share of a product over `features`, or with `add` adds it. */
tess_status tess_exact_add_segments(const tess_layer_pass *pass, tess_operand sums, bool add,
                                    tess_features features, tess_exact_product product);

/* The same for a product that is one term. */
tess_status tess_exact_add_term(const tess_layer_pass *pass, tess_operand sums, bool add,
                                tess_exact_product product);

/* Sums over the TP ranks into a residual activation or, with `add`, adds that sum to it. */
tess_status tess_exact_finish(const tess_layer_pass *pass, const tess_tensor *out, bool add);

/* grad (+)= scale * a^T * b, a sample at a time. Both have every token or, with `residual`, the
 * rank's own; then TP's other ranks may hold the rest of the sum. */
tess_status tess_exact_weight_grad(const tess_layer_pass *pass, tess_operand grad, bool add,
                                   bool residual, tess_exact_product product);

/* Adds rows to a gradient, after clearing it unless it says to add. Sets `sums` and `quantum`. */
tess_status tess_exact_sum_rows(const tess_layer_pass *pass, tess_tp_result grad,
                                tess_nn_terms_args args);

static inline tess_nn_terms_args tess_terms_of(tess_operand x) {
    return (tess_nn_terms_args){.dtype = x.matrix.dtype,
                                .rows = x.rows,
                                .groups = 1,
                                .columns = x.columns,
                                .terms = tess_pitched_of(x)};
}

tess_status tess_exact_add_bias(const tess_layer_pass *pass, tess_operand y, const void *bias);

#endif
