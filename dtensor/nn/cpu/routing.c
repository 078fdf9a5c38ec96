/* Tokens to experts and back. */
#include "dtensor/nn/cpu/slots.h"

#include "dtensor/nn/routing.h"

typedef struct routing_job {
    tess_cpu_launch launch;
    tess_routing_args args;
} routing_job;

/* While the slots are given out, `counts` holds each expert's next. */
static void sort(const tess_routing_args *a) {
    const int64_t choices = a->tokens * a->top_k;
    memset(a->counts, 0, a->experts * sizeof *a->counts);
    for (int64_t i = 0; i < choices; i++) a->counts[a->choices[i]]++;
    for (int32_t e = 0, next = 0; e < a->experts; e++) {
        const int32_t count = a->counts[e];
        if (a->pooled) a->pooled[e] += count;
        a->counts[e] = next;
        next += count;
    }
    for (int64_t i = 0; i < choices; i++) a->slots[i] = a->counts[a->choices[i]]++;
    for (int64_t e = a->experts - 1; e > 0; e--) a->counts[e] -= a->counts[e - 1];
    for (int64_t token = 0; a->pooled && token < a->tokens; token++) {
        const float *p = tess_probabilities_of(a, token);
        for (int64_t e = 0; e < a->experts; e++) a->pooled[a->experts + e] += p[e];
    }
}

SPECIALISED void dispatch(tess_dtype dtype, const tess_routing_args *a, int64_t token) {
    const void *x = tess_pitched_at(a->x, dtype, token, 0).data;
    const int64_t width = a->width;
    for (int64_t j = token * a->top_k; j < (token + 1) * a->top_k; j++) {
        void *row = tess_pitched_at(a->sorted, dtype, a->slots[j], 0).data;
        const float weight = a->weights ? a->weights[j] : 1;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) store(row, dtype, i, weight * load(x, dtype, i));
    }
}

SPECIALISED void combine(tess_dtype dtype, const tess_routing_args *a, int64_t token) {
    enum { RUN = 512 };
    for (int64_t first = 0; first < a->width; first += RUN) {
        const int64_t count = tess_min(RUN, a->width - first);
        void *x = tess_pitched_at(a->x, dtype, token, first).data;
        float sums[RUN];
        for (int64_t i = 0; i < count; i++) sums[i] = a->add ? load(x, dtype, i) : 0;
        for (int64_t j = token * a->top_k; j < (token + 1) * a->top_k; j++) {
            const void *row = tess_pitched_at(a->sorted, dtype, a->slots[j], first).data;
            const float weight = a->weights ? a->weights[j] : 1;
#pragma omp simd
            for (int64_t i = 0; i < count; i++) sums[i] += weight * load(row, dtype, i);
        }
#pragma omp simd
        for (int64_t i = 0; i < count; i++) store(x, dtype, i, sums[i]);
    }
}

SPECIALISED void score(tess_dtype dtype, const tess_routing_args *a, int64_t row) {
    const void *x = tess_pitched_at(a->x, dtype, row, 0).data;
    const void *y = tess_pitched_at(a->sorted, dtype, row, 0).data;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < a->width; i++) sum += load(x, dtype, i) * load(y, dtype, i);
    a->scores[row] = sum;
}

static void run_items(const void *job, int64_t begin, int64_t end) {
    const tess_routing_args *a = &((const routing_job *)job)->args;
    for (int64_t i = begin; i < end; i++) {
        switch (a->step) {
        case TESS_ROUTE_CHOOSE: tess_route_choose(a, i); break;
        case TESS_ROUTE_SORT: sort(a); break;
        case TESS_ROUTE_BALANCE: tess_route_balance(a); break;
        case TESS_ROUTE_DISPATCH: FOR_DTYPE(a->dtype, dispatch, a, i); break;
        case TESS_ROUTE_COMBINE: FOR_DTYPE(a->dtype, combine, a, i); break;
        case TESS_ROUTE_SCORE: FOR_DTYPE(a->dtype, score, a, i); break;
        case TESS_ROUTE_DIFFERENTIATE: tess_route_differentiate(a, i); break;
        }
    }
}

tess_status TESS_ISA_NAME(tess_nn_routing)(tess_stream *stream, const tess_routing_args *args) {
    routing_job job = {.args = *args};
    const bool whole = args->step == TESS_ROUTE_SORT || args->step == TESS_ROUTE_BALANCE;
    return tess_cpu_launch_loop(stream, run_items, whole ? 1 : args->tokens,
                                args->top_k * tess_max(args->width, args->experts), &job,
                                sizeof job);
}
