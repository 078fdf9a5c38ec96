/* The training loop of the two extension examples. It trains the model of mlp_2d.c on the same
 * data, so all three print the same losses and resume from each other's checkpoints. What differs
 * is the type of a weight, and the functions below that each program defines for its own. */
#ifndef EXAMPLES_EXTENSIONS_TRAINER_H
#define EXAMPLES_EXTENSIONS_TRAINER_H

#include <tessera/tessera.h>

/* The products of a linear layer y = x * weight^T, on this rank's part of the weight. */
typedef enum product {
    PRODUCT_OUTPUT,     /* y = x * weight^T */
    PRODUCT_INPUT_GRAD, /* x = y * weight */
    PRODUCT_WEIGHT_GRAD /* weight = y^T * x */
} product;

/* The kind of state dict that checkpoints go through. */
extern const tess_state_kind weight_state_kind;

tess_status weight_extension(tess_extension **out);

/* A weight without storage, for free(), that `tp` cuts on `dim`. NULL if memory ran out. */
void *weight_create(const tess_group *tp, const tess_shape *shape, int32_t dim);

/* The memory behind a weight or a view of one, and how many of its rows this rank has. */
void *weight_data(const void *weight);
int64_t weight_rows(const void *weight);

/* Enqueues one product over `tokens` rows of x and y. */
tess_status weight_multiply(tess_stream *stream, product which, const void *weight, float *x,
                            float *y, int64_t tokens);

#endif
