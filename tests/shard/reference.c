#include "tests/shard/reference.h"

#include <math.h>
#include <string.h>

static double noise(int32_t stream, int32_t index) {
    return (float)sin(1.0 + 12.9898 * stream + 7.233 * index * (index + stream + 1));
}

void reference_start(reference *model, int32_t experts) {
    *model = (reference){.experts = experts};
    for (int p = 0; p < PARAMS; p++)
        for (int i = 0; i < MAX_NUMEL; i++)
            model->weights[p][i] = (p == TABLE ? 0.5 : 0.25) * noise(p, i);
}

void reference_batch(int32_t rank, int32_t pass, double *inputs, double *targets) {
    for (int i = 0; i < TOKENS * INPUTS; i++) {
        inputs[i] = noise(100 + 16 * pass + rank, i);
        targets[i] = noise(1000 + 16 * pass + rank, i);
    }
}

/* y[rows] += W x, and x[columns] += W^T y, and W += weight * y x^T, for a row-major W. */
static void apply(const double *w, int rows, int columns, const double *x, double *y) {
    for (int i = 0; i < rows * columns; i++) y[i / columns] += w[i] * x[i % columns];
}

static void apply_transposed(const double *w, int rows, int columns, const double *y, double *x) {
    for (int i = 0; i < rows * columns; i++) x[i % columns] += w[i] * y[i / columns];
}

static void add_outer(double *w, int rows, int columns, const double *y, const double *x,
                      double weight) {
    for (int i = 0; i < rows * columns; i++) w[i] += weight * y[i / columns] * x[i % columns];
}

static void backward_token(reference *model, int expert, const double *x, const double *target,
                           double weight) {
    const int branches = model->experts > 0 ? 2 : 1, starts[] = {0, expert * HIDDEN * WIDTH};
    double h[LAYERS + 1][WIDTH] = {{0}}, dh[LAYERS + 1][WIDTH] = {{0}};
    double middle[LAYERS][2][HIDDEN] = {{{0}}}, dy[INPUTS];
    apply(model->rounded[TABLE], WIDTH, INPUTS, x, h[0]);
    for (int l = 0; l < LAYERS; l++) {
        memcpy(h[l + 1], h[l], sizeof h[l]);
        for (int b = 0, a = l * PER_LAYER; b < branches; b++, a += EXPERT_A) {
            apply(model->rounded[a] + starts[b], HIDDEN, WIDTH, h[l], middle[l][b]);
            apply(model->rounded[a + 1] + starts[b], WIDTH, HIDDEN, middle[l][b], h[l + 1]);
        }
    }
    for (int i = 0; i < INPUTS; i++) dy[i] = -target[i];
    apply_transposed(model->rounded[TABLE], WIDTH, INPUTS, h[LAYERS], dy);

    add_outer(model->grads[TABLE], WIDTH, INPUTS, h[LAYERS], dy, weight);
    apply(model->rounded[TABLE], WIDTH, INPUTS, dy, dh[LAYERS]);
    for (int l = LAYERS - 1; l >= 0; l--) {
        memcpy(dh[l], dh[l + 1], sizeof dh[l]);
        for (int b = 0, a = l * PER_LAYER; b < branches; b++, a += EXPERT_A) {
            double dmiddle[HIDDEN] = {0};
            add_outer(model->grads[a + 1] + starts[b], WIDTH, HIDDEN, dh[l + 1], middle[l][b],
                      weight);
            apply_transposed(model->rounded[a + 1] + starts[b], WIDTH, HIDDEN, dh[l + 1], dmiddle);
            add_outer(model->grads[a] + starts[b], HIDDEN, WIDTH, dmiddle, h[l], weight);
            apply_transposed(model->rounded[a] + starts[b], HIDDEN, WIDTH, dmiddle, dh[l]);
        }
    }
    add_outer(model->grads[TABLE], WIDTH, INPUTS, dh[0], x, weight);
}

void reference_backward(reference *model, int32_t rank, int32_t pass, double weight) {
    double inputs[TOKENS * INPUTS], targets[TOKENS * INPUTS];
    float narrow[PARAMS * MAX_NUMEL];
    (void)tess_host_cast(narrow, model->dtype, model->weights, TESS_F64, PARAMS * MAX_NUMEL);
    (void)tess_host_cast(model->rounded, TESS_F64, narrow, model->dtype, PARAMS * MAX_NUMEL);
    reference_batch(rank, pass, inputs, targets);
    for (int t = 0; t < TOKENS; t++)
        backward_token(model, model->experts > 0 ? rank % model->experts : 0, inputs + t * INPUTS,
                       targets + t * INPUTS, weight);
}

static bool is_trained(int param) {
    return param != FROZEN_LAYER * PER_LAYER + DENSE_A && param % PER_LAYER != SPARE;
}

double reference_step(reference *model, double p) {
    double total = 0;
    for (int q = 0; q < PARAMS; q++) {
        for (int i = 0; i < MAX_NUMEL && is_trained(q); i++) {
            const double size = fabs(model->grads[q][i]);
            total = isinf(p) ? fmax(total, size) : total + pow(size, p);
        }
    }
    const double norm = isinf(p) ? total : pow(total, 1 / p);
    const double clip = fmin(1, TOY_MAX_NORM / (norm + 1e-6)), step = (double)++model->steps;
    for (int q = 0; q < PARAMS; q++) {
        for (int i = 0; i < MAX_NUMEL && is_trained(q); i++) {
            const double grad = clip * model->grads[q][i];
            const double m = model->averages[q][i] = 0.9 * model->averages[q][i] + 0.1 * grad;
            const double v = model->squares[q][i] =
                0.999 * model->squares[q][i] + 0.001 * grad * grad;
            model->weights[q][i] *= 1 - TOY_LR * TOY_DECAY;
            model->weights[q][i] -=
                TOY_LR * m / (1 - pow(0.9, step)) / (sqrt(v / (1 - pow(0.999, step))) + TOY_EPS);
        }
    }
    memset(model->grads, 0, sizeof model->grads);
    return norm;
}
