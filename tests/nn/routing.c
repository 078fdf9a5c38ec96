/* The kernels that take tokens to experts and back, against f64 references. */
#include "dtensor/nn/routing.h"
#include "tests/nn/kernels.h"

typedef struct routing_data {
    variant v;
    tess_routing_args args;
    matrix probabilities;
    buffer choices, slots, weights, pooled;
} routing_data;

static void launch(const routing_data *d, tess_routing_step step) {
    tess_routing_args args = d->args;
    args.step = step;
    ALL_OK(d->v.kernels->routing(test_stream(), &args));
}

/* An expert's place among a token's choices is the number of those with a better logit. */
static void reference_choice(const routing_data *d, int64_t token) {
    const int64_t experts = d->args.experts, top_k = d->args.top_k;
    double *p = matrix_at(&d->probabilities, token, 0), sum = 0, chosen = 0;
    for (int64_t e = 0; e < experts; e++) sum += exp(p[e]);
    for (int64_t e = 0; e < experts; e++) {
        int64_t place = 0;
        for (int64_t o = 0; o < experts; o++) place += p[o] > p[e] || (p[o] == p[e] && o < e);
        if (place >= top_k) continue;
        d->choices.values[token * top_k + place] = (double)e;
        chosen += d->weights.values[token * top_k + place] = exp(p[e]) / sum;
    }
    for (int64_t e = 0; e < experts; e++) p[e] = exp(p[e]) / sum;
    for (int64_t j = 0; d->args.renormalise && j < top_k; j++) {
        d->weights.values[token * top_k + j] /= chosen;
    }
}

static void check_sort(routing_data *d) {
    const int64_t experts = d->args.experts, tokens = d->args.tokens;
    const buffer counts = buffer_of(TESS_I32, NULL, experts, 1);
    d->args.counts = counts.data;
    launch(d, TESS_ROUTE_SORT);
    for (int64_t e = 0, next = 0; e < experts; e++) {
        const int64_t first = next;
        for (int64_t i = 0; i < d->choices.numel; i++) {
            if (d->choices.values[i] == (double)e) d->slots.values[i] = (double)next++;
        }
        d->pooled.values[e] += counts.values[e] = (double)(next - first);
        for (int64_t token = 0; token < tokens; token++) {
            d->pooled.values[experts + e] += *matrix_at(&d->probabilities, token, e);
        }
    }
    EXPECT_BUFFER(&d->slots, d->slots.values, 0, 0);
    EXPECT_BUFFER(&counts, counts.values, 0, 0);
    ALL_PASSED(EXPECT_CLOSE(d->pooled, 1e-6));
}

static void check_movement(routing_data *d) {
    const tess_routing_args a = d->args;
    const matrix x = matrix_of(d->v, a.tokens, a.width, 1);
    const matrix sorted = matrix_of(d->v, a.tokens * a.top_k, a.width, NAN);
    const matrix results = matrix_of(d->v, a.tokens * a.top_k, a.width, 1);
    const matrix y = matrix_of(d->v, a.tokens, a.width, a.add ? 1 : NAN);
    const buffer scores = buffer_of(TESS_F32, NULL, a.tokens, 1);
    d->args.x = x.rows;
    d->args.sorted = sorted.rows;
    launch(d, TESS_ROUTE_DISPATCH);
    d->args.sorted = results.rows;
    d->args.scores = scores.data;
    launch(d, TESS_ROUTE_SCORE);
    d->args.x = y.rows;
    launch(d, TESS_ROUTE_COMBINE);
    for (int64_t i = 0; i < a.tokens * a.width; i++) {
        const int64_t token = i / a.width, column = i % a.width;
        double *sum = matrix_at(&y, token, column), value = *matrix_at(&x, token, column);
        if (!a.add) *sum = 0;
        if (column == 0) scores.values[token] = 0;
        scores.values[token] += value * *matrix_at(&results, token, column);
        for (int64_t j = token * a.top_k; j < (token + 1) * a.top_k; j++) {
            const int64_t slot = (int64_t)d->slots.values[j];
            *matrix_at(&sorted, slot, column) = d->weights.values[j] * value;
            *sum += d->weights.values[j] * *matrix_at(&results, slot, column);
        }
    }
    EXPECT_CLOSE(sorted.buffer, 1e-6);
    EXPECT_CLOSE(y.buffer, 1e-6);
    ALL_PASSED(EXPECT_CLOSE(scores, 2e-6));
}

/* Logits are quarters, so that many tie. */
static void check_case(variant v, tess_routing_args args) {
    const int64_t choices = args.tokens * args.top_k, stride = args.experts + 1;
    double *logits = noise_array(7, args.tokens * stride, 12);
    for (int64_t i = 0; i < args.tokens * stride; i++) logits[i] = round(logits[i]) / 4;
    const buffer rows = buffer_of(TESS_F32, logits, args.tokens * stride, 0);
    routing_data d = {v,
                      args,
                      {rows, {rows.data, stride}},
                      buffer_of(TESS_I32, NULL, choices, 1),
                      buffer_of(TESS_I32, NULL, choices, 1),
                      buffer_of(TESS_F32, NULL, choices, 1),
                      buffer_of_noise(TESS_F64, 8, 2 * args.experts, 0)};
    d.args.probabilities = d.probabilities.rows;
    d.args.choices = d.choices.data;
    d.args.slots = d.slots.data;
    d.args.weights = d.weights.data;
    d.args.pooled = d.pooled.data;
    launch(&d, TESS_ROUTE_CHOOSE);
    for (int64_t token = 0; token < args.tokens; token++) reference_choice(&d, token);
    EXPECT_CLOSE(d.probabilities.buffer, 1e-6);
    EXPECT_CLOSE(d.weights, 1e-6);
    ALL_PASSED(EXPECT_BUFFER(&d.choices, d.choices.values, 0, 0));
    check_sort(&d);
    check_movement(&d);
}

static void check_routing(variant v) {
    /* Tokens, experts, top_k and width. */
    const int64_t shapes[][4] = {
        {0, 3, 2, 8}, {1, 1, 1, 1}, {5, 4, 4, 531}, {37, 40, 8, 24}, {301, 5, 2, 3}};
    for (size_t i = 0; i < TESS_COUNT_OF(shapes); i++) {
        const int64_t *s = shapes[i];
        check_case(v, (tess_routing_args){.dtype = v.dtype,
                                          .renormalise = i % 2,
                                          .add = (i + v.dtype) % 2,
                                          .tokens = s[0],
                                          .experts = s[1],
                                          .top_k = s[2],
                                          .width = s[3]});
    }
}

void routing_takes_tokens_to_experts_and_back(void **state) {
    for_each_variant(check_routing);
}
