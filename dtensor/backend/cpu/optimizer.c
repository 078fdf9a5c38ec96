/* AdamW, blends, gradient norms and clipping. Lists are enqueued in jobs of a fixed size. */
#include "dtensor/backend/cpu/kernels.h"
#include "dtensor/core/scalar.h"

#include <math.h>
#include <string.h>

#define ITEMS_PER_JOB 32
#define COPIED_NUMEL 8192

/* A norm sums slices that depend on the item's size alone, so the thread count cannot change it. */
#define MOST_SLICES 128

typedef struct adamw_job {
    tess_cpu_launch launch;
    const float *grad_scale;
    int64_t count;
    tess_adamw_item items[ITEMS_PER_JOB];
} adamw_job;

typedef struct adamw_update {
    const tess_simd *simd;
    const tess_adamw_item *item;
    tess_adamw_factors factors;
} adamw_update;

typedef struct blend_job {
    tess_cpu_launch launch;
    tess_blend_args args;
} blend_job;

typedef struct norm_job {
    tess_cpu_launch launch;
    double p, *total;
    bool continued; /* *total holds the items before these */
    int64_t count;
    tess_norm_item items[ITEMS_PER_JOB];
} norm_job;

typedef struct norm_slices {
    const norm_job *job;
    const tess_norm_item *item;
    int64_t count;
    double *totals;
} norm_slices;

typedef struct clip_job {
    tess_cpu_launch launch;
    tess_clip_args args;
} clip_job;

static tess_adamw_factors factors_of(const tess_adamw_item *item, float grad_scale) {
    const double step = (double)*item->step;
    return (tess_adamw_factors){
        .grad_scale = grad_scale,
        .decay = (float)(1 - item->lr * item->weight_decay),
        .beta2 = (float)item->beta2,
        .one_minus_beta1 = (float)(1 - item->beta1),
        .one_minus_beta2 = (float)(1 - item->beta2),
        .step_size = (float)(item->lr / (1 - pow(item->beta1, step))),
        .inverse_root_correction = (float)(1 / sqrt(1 - pow(item->beta2, step))),
        .eps = (float)item->eps,
    };
}

static void adamw_range(const void *data, int64_t begin, int64_t end) {
    const adamw_update *update = data;
    const tess_adamw_item *item = update->item;
    /* The copy is made of values that are still in the cache. */
    const int64_t step = item->bf16_copy ? COPIED_NUMEL : end - begin;
    for (; begin < end; begin += step) {
        const int64_t numel = tess_min(step, end - begin);
        update->simd->adamw(item, &update->factors, begin, begin + numel);
        if (!item->bf16_copy) continue;
        update->simd->scale(tess_element(item->bf16_copy, TESS_BF16, begin), TESS_BF16,
                            item->param + begin, TESS_F32, numel, 1.0F, false);
    }
}

static tess_status run_adamw(const void *data) {
    const adamw_job *job = data;
    const float grad_scale = job->grad_scale ? *job->grad_scale : 1.0F;
    if (isnan(grad_scale)) return TESS_OK;
    for (const tess_adamw_item *item = job->items; item < job->items + job->count; item++) {
        if (item->used && *item->used == 0) continue;
        ++*item->step;
        const adamw_update update = {job->launch.simd, item, factors_of(item, grad_scale)};
        tess_parallel_for(job->launch.threads, item->numel, TESS_PARALLEL_GRAIN, adamw_range,
                          &update);
    }
    return TESS_OK;
}

tess_status tess_cpu_adamw(tess_stream *stream, const tess_adamw_args *args) {
    adamw_job job = {.grad_scale = args->grad_scale};
    for (int64_t first = 0; first < args->count; first += ITEMS_PER_JOB) {
        job.count = tess_min(ITEMS_PER_JOB, args->count - first);
        memcpy(job.items, args->items + first, (size_t)job.count * sizeof *job.items);
        TESS_TRY(tess_cpu_launch_function(stream, run_adamw, &job, sizeof job));
    }
    return TESS_OK;
}

static void blend_range(const void *data, int64_t begin, int64_t end) {
    const blend_job *job = data;
    const tess_blend_args *args = &job->args;
    if ((args->grad_scale && isnan(*args->grad_scale)) || (args->used && *args->used == 0)) return;
    float factor = args->y_scale ? args->y_factor * *args->y_scale : args->y_factor;
    if (args->y_squares) {
        const float norm = tess_bf16_to_f32(tess_f32_to_bf16((float)sqrt(*args->y_squares)));
        factor /= fmaxf(norm, args->least_norm);
    }
    job->launch.simd->blend(args, factor, begin, end);
}

tess_status tess_cpu_blend(tess_stream *stream, const tess_blend_args *args) {
    blend_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, blend_range, args->numel, 1, &job, sizeof job);
}

static void norm_range(const void *data, int64_t begin, int64_t end) {
    const norm_slices *slices = data;
    for (int64_t i = begin; i < end; i++) {
        const tess_span span = tess_chunk(slices->item->numel, slices->count, i);
        slices->totals[i] = slices->job->launch.simd->norm(slices->item->data + span.begin,
                                                           span.end - span.begin, slices->job->p);
    }
}

static tess_status run_norm(const void *data) {
    const norm_job *job = data;
    double total = job->continued ? *job->total : 0;
    double totals[MOST_SLICES] = {0};
    for (const tess_norm_item *item = job->items; item < job->items + job->count; item++) {
        const int64_t count =
            tess_min(MOST_SLICES, tess_ceil_div(item->numel, TESS_PARALLEL_GRAIN));
        const norm_slices slices = {job, item, count, totals};
        tess_parallel_for(job->launch.threads, count, 1, norm_range, &slices);
        for (int64_t i = 0; i < count; i++) {
            total = isinf(job->p) ? fmax(total, totals[i]) : total + totals[i];
        }
    }
    *job->total = total;
    return TESS_OK;
}

tess_status tess_cpu_norm(tess_stream *stream, const tess_norm_args *args) {
    norm_job job = {.p = args->p, .total = args->total};
    for (int64_t first = 0; first == 0 || first < args->count; first += ITEMS_PER_JOB) {
        job.continued = first > 0;
        job.count = tess_min(ITEMS_PER_JOB, args->count - first);
        for (int64_t i = 0; i < job.count; i++) job.items[i] = args->items[first + i];
        TESS_TRY(tess_cpu_launch_function(stream, run_norm, &job, sizeof job));
    }
    return TESS_OK;
}

static tess_status run_clip(const void *data) {
    const tess_clip_args *args = &((const clip_job *)data)->args;
    const double norm = isinf(args->p) ? *args->total : pow(*args->total, 1 / args->p);
    *args->norm = (float)norm;
    if (!isfinite(*args->norm)) {
        *args->scale = NAN;
    } else {
        *args->scale = args->max_norm == 0 ? 1.0F : (float)fmin(1, args->max_norm / (norm + 1e-6));
    }
    return TESS_OK;
}

tess_status tess_cpu_clip(tess_stream *stream, const tess_clip_args *args) {
    clip_job job = {.args = *args};
    return tess_cpu_launch_function(stream, run_clip, &job, sizeof job);
}
