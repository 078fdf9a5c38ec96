/* The kernels of exact sums. */
#include "dtensor/nn/cpu/slots.h"

typedef struct terms_job {
    tess_cpu_launch launch;
    tess_nn_terms_args args;
} terms_job;

static void add_rows(const void *job, int64_t begin, int64_t end) {
    const tess_nn_terms_args *a = &((const terms_job *)job)->args;
    const double quantum = a->quantum;
    const int64_t columns = a->columns;
    const bool add = a->add;
    for (int64_t row = begin; row < end; row++) {
        const float *terms = tess_pitched_at(a->terms, TESS_F32, row, 0).data;
        double *sums = tess_pitched_at(a->sums, TESS_F64, row, 0).data;
        if (!add) memset(sums, 0, columns * sizeof *sums);
#pragma omp simd
        for (int64_t i = 0; i < columns; i++) sums[i] += tess_quantise(terms[i], quantum);
    }
}

tess_status TESS_ISA_NAME(tess_nn_add_terms)(tess_stream *stream, const tess_nn_terms_args *args) {
    terms_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, add_rows, args->rows, args->columns, &job, sizeof job);
}

SPECIALISED void add_run(tess_dtype dtype, const tess_nn_terms_args *a, int64_t run, int64_t begin,
                         int64_t end) {
    const int64_t token = run / a->groups, column = run % a->groups * a->columns;
    const int64_t row = tess_row_of_sums(a, token);
    if (row < 0) return;
    const void *terms = tess_pitched_at(a->terms, dtype, token, column).data;
    const void *x = tess_pitched_at(a->x, dtype, token, column).data;
    double *sums = tess_pitched_at(a->sums, TESS_F64, row, 0).data;
    const tess_norm_stats stats = x ? a->stats[run] : (tess_norm_stats){0};
    const double quantum = a->quantum;
    if (!x) {
#pragma omp simd
        for (int64_t i = begin; i < end; i++)
            sums[i] += tess_quantise(load(terms, dtype, i), quantum);
        return;
    }
#pragma omp simd
    for (int64_t i = begin; i < end; i++) {
        const float normed = (load(x, dtype, i) - stats.mean) * stats.scale;
        sums[i] += tess_quantise(load(terms, dtype, i) * normed, quantum);
    }
}

static void sum_columns(const void *job, int64_t begin, int64_t end) {
    const tess_nn_terms_args *a = &((const terms_job *)job)->args;
    for (int64_t run = 0; run < a->rows * a->groups; run++) {
        FOR_DTYPE(a->dtype, add_run, a, run, begin, end);
    }
}

tess_status TESS_ISA_NAME(tess_nn_sum_rows)(tess_stream *stream, const tess_nn_terms_args *args) {
    terms_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, sum_columns, args->columns, args->rows * args->groups, &job,
                                sizeof job);
}

typedef struct squares_job {
    tess_cpu_launch launch;
    tess_nn_squares_args args;
} squares_job;

static void add_squares(const void *job, int64_t begin, int64_t end) {
    const tess_nn_squares_args *a = &((const squares_job *)job)->args;
    const float *data = a->data;
    double first = 0, second = 0, third = 0, fourth = 0;
#pragma omp simd reduction(+ : first, second, third, fourth)
    for (int64_t i = begin; i < end; i++) {
        const tess_square_digits digits = tess_digits_of_square(data[i]);
        first += digits.first;
        second += digits.second;
        third += digits.third;
        fourth += digits.fourth;
    }
    const double sums[] = {first, second, third, fourth};
    for (int i = 0; i < TESS_SQUARE_DIGITS; i++) {
#pragma omp atomic
        a->sums[i] += sums[i];
    }
}

tess_status TESS_ISA_NAME(tess_nn_sum_squares)(tess_stream *stream,
                                               const tess_nn_squares_args *args) {
    squares_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, add_squares, args->numel, 1, &job, sizeof job);
}
