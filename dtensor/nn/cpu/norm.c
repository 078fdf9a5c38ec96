/* RMSNorm and LayerNorm. A run stays in L1 through its several loops. */
#include "dtensor/nn/cpu/slots.h"

typedef struct norm_job {
    tess_cpu_launch launch;
    tess_nn_norm_args args;
    int64_t stripes;
} norm_job;

static void *run_of(const tess_nn_norm_args *a, tess_pitched rows, int64_t run) {
    return tess_pitched_at(rows, a->dtype, run / a->groups, run % a->groups * a->width).data;
}

/* In stretches, since one long f32 sum of positive terms drifts. */
SPECIALISED float squares_about(tess_dtype dtype, const void *x, int64_t width, float mean) {
    enum { STRETCH = 1024 };
    double total = 0;
    for (int64_t first = 0; first < width; first += STRETCH) {
        const int64_t end = tess_min(first + STRETCH, width);
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = first; i < end; i++) {
            squares += (load(x, dtype, i) - mean) * (load(x, dtype, i) - mean);
        }
        total += squares;
    }
    return (float)total;
}

SPECIALISED void normalise(tess_dtype dtype, const tess_nn_norm_args *a, int64_t run,
                           const void *residual) {
    const void *x = run_of(a, a->x, run), *weight = a->weight, *bias = a->bias;
    void *y = run_of(a, a->y, run);
    const tess_norm_stats stats = a->stats[run];
    const float offset = a->weight_offset;
    const int64_t width = a->width;
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        float value =
            (load(x, dtype, i) - stats.mean) * stats.scale * (offset + load(weight, dtype, i));
        if (bias) value += load(bias, dtype, i);
        if (residual) value += load(residual, dtype, i);
        store(y, dtype, i, value);
    }
}

SPECIALISED void forward_run(tess_dtype dtype, const tess_nn_norm_args *a, int64_t run) {
    const void *x = run_of(a, a->x, run);
    const int64_t width = a->width;
    float mean = 0;
    if (a->centred) {
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < width; i++) mean += load(x, dtype, i);
        mean /= (float)width;
    }
    const float squares = a->sums ? a->sums[run].weighted : squares_about(dtype, x, width, mean);
    a->stats[run] = (tess_norm_stats){mean, 1 / sqrtf(squares / (float)a->whole_width + a->eps)};
    if (a->copy.data) memcpy(run_of(a, a->copy, run), x, width * tess_dtype_bytes(dtype));
    normalise(dtype, a, run, run_of(a, a->residual, run));
}

static void forward_runs(const void *job, int64_t begin, int64_t end) {
    const tess_nn_norm_args *a = &((const norm_job *)job)->args;
    for (int64_t run = begin; run < end; run++) {
        FOR_DTYPE(a->dtype, forward_run, a, run);
        tess_nn_measure(job, a->absmax, a->dtype, run_of(a, a->y, run), a->width);
    }
}

SPECIALISED tess_norm_sums sums_of(tess_dtype dtype, const tess_nn_norm_args *a, int64_t run) {
    const void *x = run_of(a, a->x, run), *dy = run_of(a, a->dy, run), *weight = a->weight;
    const int64_t width = a->width;
    if (!dy) return (tess_norm_sums){0, a->share * squares_about(dtype, x, width, 0)};
    const tess_norm_stats stats = a->stats[run];
    const float offset = a->weight_offset;
    float plain = 0, weighted = 0;
#pragma omp simd reduction(+ : plain, weighted)
    for (int64_t i = 0; i < width; i++) {
        const float g = load(dy, dtype, i) * (offset + load(weight, dtype, i));
        plain += g;
        weighted += g * (load(x, dtype, i) - stats.mean);
    }
    return (tess_norm_sums){plain, weighted * stats.scale};
}

static void sum_runs(const void *job, int64_t begin, int64_t end) {
    const tess_nn_norm_args *a = &((const norm_job *)job)->args;
    for (int64_t run = begin; run < end; run++) a->sums[run] = FOR_DTYPE(a->dtype, sums_of, a, run);
}

SPECIALISED void backward_run(tess_dtype dtype, const tess_nn_norm_args *a, int64_t run,
                              float *dweight, float *dbias) {
    const void *x = run_of(a, a->x, run), *dy = run_of(a, a->dy, run), *weight = a->weight;
    const void *residual = run_of(a, a->residual, run);
    void *dx = run_of(a, a->dx, run);
    const tess_norm_stats stats = a->stats[run];
    const tess_norm_sums sums = a->sums ? a->sums[run] : sums_of(dtype, a, run);
    const float part = a->share / (float)a->whole_width, offset = a->weight_offset;
    const float shift = a->centred ? sums.plain * part : 0, pull = sums.weighted * part;
    const int64_t width = a->width;
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        const float n = (load(x, dtype, i) - stats.mean) * stats.scale, d = load(dy, dtype, i);
        float value = stats.scale * (d * (offset + load(weight, dtype, i)) - shift - n * pull);
        if (residual) value += load(residual, dtype, i);
        store(dx, dtype, i, value);
        dweight[i] += d * n;
        if (dbias) dbias[i] += d;
    }
    if (a->y.data) normalise(dtype, a, run, NULL);
}

static float *stripe_sums(const norm_job *job, int64_t stripe, bool of_bias) {
    return (float *)job->args.workspace + (of_bias * job->stripes + stripe) * job->args.width;
}

static void backward_stripes(const void *data, int64_t begin, int64_t end) {
    const norm_job *job = data;
    const tess_nn_norm_args *a = &job->args;
    const int64_t runs = a->tokens * a->groups;
    const size_t bytes = a->width * sizeof(float);
    for (int64_t stripe = begin; stripe < end; stripe++) {
        float *dweight = memset(stripe_sums(job, stripe, false), 0, bytes);
        float *dbias = a->dbias ? memset(stripe_sums(job, stripe, true), 0, bytes) : NULL;
        const int64_t last = runs * (stripe + 1) / job->stripes;
        for (int64_t run = runs * stripe / job->stripes; run < last; run++) {
            FOR_DTYPE(a->dtype, backward_run, a, run, dweight, dbias);
            tess_nn_measure(data, a->absmax, a->dtype, run_of(a, a->dx, run), a->width);
        }
    }
}

static void add_stripes(const norm_job *job, void *grad, bool of_bias, bool accumulate) {
    const tess_nn_norm_args *a = &job->args;
    if (job->stripes == 0) {
        if (!accumulate) memset(grad, 0, a->width * tess_dtype_bytes(a->grad_dtype));
        return;
    }
    float *total = stripe_sums(job, 0, of_bias);
    for (int64_t stripe = 1; stripe < job->stripes; stripe++) {
        job->launch.simd->scale(total, TESS_F32, total + stripe * a->width, TESS_F32, a->width, 1,
                                true);
    }
    job->launch.simd->scale(grad, a->grad_dtype, total, TESS_F32, a->width, 1, accumulate);
}

static tess_status finish_backward(const void *data) {
    const norm_job *job = data;
    add_stripes(job, job->args.dweight, false, job->args.accumulate_dweight);
    if (job->args.dbias) add_stripes(job, job->args.dbias, true, job->args.accumulate_dbias);
    return TESS_OK;
}

static tess_status for_each_run(tess_stream *stream, tess_parallel_body body,
                                const tess_nn_norm_args *args) {
    norm_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, body, args->tokens * args->groups, args->width, &job,
                                sizeof job);
}

tess_status TESS_ISA_NAME(tess_nn_norm)(tess_stream *stream, const tess_nn_norm_args *args) {
    return args->width ? for_each_run(stream, forward_runs, args) : TESS_OK;
}

tess_status TESS_ISA_NAME(tess_nn_norm_sums)(tess_stream *stream, const tess_nn_norm_args *args) {
    return for_each_run(stream, sum_runs, args);
}

tess_status TESS_ISA_NAME(tess_nn_norm_backward)(tess_stream *stream,
                                                 const tess_nn_norm_args *args) {
    if (args->width == 0) return TESS_OK;
    const int64_t runs = args->tokens * args->groups;
    norm_job job = {.args = *args, .stripes = tess_norm_stripes(TESS_DEVICE_CPU, runs)};
    const int64_t stripe_numel = runs * args->width / tess_max(job.stripes, 1);
    TESS_TRY(tess_cpu_launch_loop(stream, backward_stripes, job.stripes, stripe_numel, &job,
                                  sizeof job));
    return tess_cpu_launch_function(stream, finish_backward, &job, sizeof job);
}
