/* The toy model's definition, and its training on the host in f64, with nothing sharded.
 *
 *     h = x E^T;  for each layer, h += the sum over its branches of (h A^T) B^T;  y = h E
 *
 * The loss is half the squared distance of y from the targets. E is tied between the two ends. A
 * layer has a dense branch, and may have experts, of which a rank's tokens go to number
 * rank % experts. One A is frozen, and each layer has a spare parameter that is never used. */
#ifndef TESS_TESTS_SHARD_REFERENCE_H
#define TESS_TESTS_SHARD_REFERENCE_H

#include <tessera/base.h>

enum {
    TOKENS = 2,
    INPUTS = 3,
    WIDTH = 5,
    HIDDEN = 7,
    LAYERS = 4,
    MAX_EXPERTS = 2,
    FROZEN_LAYER = 1
};

/* A layer's parameters. Its experts' matrices are stacked. */
enum { DENSE_A, DENSE_B, EXPERT_A, EXPERT_B, SPARE, PER_LAYER };
enum { TABLE = LAYERS * PER_LAYER, PARAMS, MAX_NUMEL = MAX_EXPERTS * HIDDEN * WIDTH };

/* With an epsilon this large the update follows the gradient's size too, so that a wrong factor
 * shows in the weights, and rounding near a zero gradient does not. */
#define TOY_LR 0.05
#define TOY_EPS 0.05
#define TOY_DECAY 0.1
#define TOY_MAX_NORM 1.5

typedef struct reference {
    int32_t experts;
    tess_dtype dtype; /* that weights are rounded to for computing */
    int64_t steps;
    double weights[PARAMS][MAX_NUMEL], rounded[PARAMS][MAX_NUMEL], grads[PARAMS][MAX_NUMEL];
    double averages[PARAMS][MAX_NUMEL], squares[PARAMS][MAX_NUMEL];
} reference;

void reference_start(reference *model, int32_t experts);

/* The inputs and the targets of one rank in one pass, each [TOKENS, INPUTS]. */
void reference_batch(int32_t rank, int32_t pass, double *inputs, double *targets);

/* Adds `weight` times that batch's gradients. */
void reference_backward(reference *model, int32_t rank, int32_t pass, double weight);

/* Clips, applies AdamW, clears the gradients and returns their p-norm. */
double reference_step(reference *model, double p);

#endif
