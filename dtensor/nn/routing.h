/* The kernels that take tokens to experts and back, as steps of one slot of tess_nn_kernels.
 *
 * A token makes `top_k` choices. Sorted by expert, and within an expert by token, each choice has a
 * *slot*: its row in `sorted`. */
#ifndef TESS_DTENSOR_NN_ROUTING_H
#define TESS_DTENSOR_NN_ROUTING_H

#include "dtensor/nn/kernels.h"

#include <math.h>

typedef enum tess_routing_step {
    /* Turns the logits in `probabilities` into their softmax. Writes `choices` and `weights`. */
    TESS_ROUTE_CHOOSE,
    /* Writes `slots` and `counts`. Adds each expert's count and probabilities to `pooled`. */
    TESS_ROUTE_SORT,
    /* Turns the counts in `pooled` into the balancing loss's slope for each probability, and adds
     * that loss to *loss. */
    TESS_ROUTE_BALANCE,
    TESS_ROUTE_DISPATCH, /* sorted[slot] = weight * x[token] */
    TESS_ROUTE_COMBINE,  /* x[token] (+)= the sum of weight * sorted[slot] */
    TESS_ROUTE_SCORE,    /* scores[i] = x[i] . sorted[i], for `tokens` rows */
    /* x = the logits' gradient. A slot's score is its weight times that weight's gradient. */
    TESS_ROUTE_DIFFERENTIATE
} tess_routing_step;

typedef struct tess_routing_args {
    tess_routing_step step;
    tess_dtype dtype;
    bool renormalise, add;
    int64_t tokens, experts, top_k, width;
    tess_pitched probabilities; /* f32 */
    tess_pitched x, sorted;
    int32_t *choices, *slots; /* [tokens, top_k] */
    float *weights;           /* likewise; NULL stands for ones in a dispatch or a combination */
    int32_t *counts;          /* [experts] */
    float *scores;
    double *pooled; /* [2, experts], or NULL without a balancing loss */
    double *loss;   /* may be NULL */
    double balance;
} tess_routing_args;

TESS_SCALAR float *tess_probabilities_of(const tess_routing_args *a, int64_t token) {
    return (float *)a->probabilities.data + token * a->probabilities.stride;
}

/* A sign marks what is chosen, so that even NaNs give distinct experts. Ties go to the first. */
TESS_SCALAR void tess_route_choose(const tess_routing_args *a, int64_t token) {
    float *p = tess_probabilities_of(a, token), *weights = a->weights + token * a->top_k;
    int32_t *choices = a->choices + token * a->top_k;
    float largest = p[0], sum = 0, chosen = 0;
    for (int64_t e = 1; e < a->experts; e++) largest = fmaxf(largest, p[e]);
    for (int64_t e = 0; e < a->experts; e++) sum += p[e] = expf(p[e] - largest);
    for (int64_t e = 0; e < a->experts; e++) {
        p[e] = tess_f32_from_bits(tess_f32_bits(p[e] / sum) & 0x7FFFFFFFU);
    }
    for (int64_t j = 0; j < a->top_k; j++) {
        int32_t best = 0;
        for (int32_t e = 1; e < a->experts; e++) {
            if ((int32_t)tess_f32_bits(p[e]) > (int32_t)tess_f32_bits(p[best])) best = e;
        }
        choices[j] = best;
        chosen += weights[j] = p[best];
        p[best] = -1;
    }
    for (int64_t j = 0; j < a->top_k; j++) {
        p[choices[j]] = weights[j];
        if (a->renormalise) weights[j] /= chosen;
    }
}

/* The loss is balance * experts * the sum over experts of mean count * mean probability. */
TESS_SCALAR void tess_route_balance(const tess_routing_args *a) {
    double rows = 0;
    for (int64_t e = 0; e < a->experts; e++) rows += a->pooled[e];
    rows /= (double)a->top_k;
    for (int64_t e = 0; rows > 0 && e < a->experts; e++) {
        a->pooled[e] *= a->balance * (double)a->experts / (rows * rows);
        if (a->loss) *a->loss += a->pooled[e] * a->pooled[a->experts + e];
    }
}

TESS_SCALAR float tess_route_slope(const tess_routing_args *a, int64_t expert) {
    return a->pooled ? (float)a->pooled[expert] : 0;
}

TESS_SCALAR void tess_route_differentiate(const tess_routing_args *a, int64_t token) {
    const float *p = tess_probabilities_of(a, token);
    const int64_t first = token * a->top_k, row = token * a->x.stride;
    float total = 0, mean = 0;
    for (int64_t j = first; j < first + a->top_k; j++) total += a->scores[a->slots[j]];
    for (int64_t e = 0; e < a->experts; e++) mean += p[e] * tess_route_slope(a, e);
    /* Renormalised weights do not depend on the logits of experts that were not chosen. */
    if (!a->renormalise) mean += total;
    for (int64_t e = 0; e < a->experts; e++) {
        tess_scalar_store(a->x.data, a->dtype, row + e, p[e] * (tess_route_slope(a, e) - mean));
    }
    for (int64_t j = first; j < first + a->top_k; j++) {
        const int64_t e = a->choices[j];
        const float own = a->scores[a->slots[j]] - (a->renormalise ? a->weights[j] * total : 0);
        tess_scalar_store(a->x.data, a->dtype, row + e,
                          own + p[e] * (tess_route_slope(a, e) - mean));
    }
}

#endif
