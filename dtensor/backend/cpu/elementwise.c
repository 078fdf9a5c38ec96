/* Fill, cast, strided copy and random numbers. */
#include "dtensor/backend/cpu/kernels.h"
#include "dtensor/backend/philox.h"

typedef struct fill_job {
    tess_cpu_launch launch;
    tess_fill_args args;
} fill_job;

typedef struct cast_job {
    tess_cpu_launch launch;
    tess_cast_args args;
} cast_job;

typedef struct copy_job {
    tess_cpu_launch launch;
    tess_copy_args args;
} copy_job;

typedef struct random_job {
    tess_cpu_launch launch;
    tess_random_args args;
} random_job;

/* Part of one row of a strided walk. */
typedef struct run {
    int64_t dst, src, numel;
    int64_t dst_stride, src_stride;
} run;

static void fill_range(const void *data, int64_t begin, int64_t end) {
    const tess_fill_args *args = &((const fill_job *)data)->args;
    const size_t width = tess_dtype_bytes(args->dtype);
    char *dst = tess_element(args->dst, args->dtype, begin);
    const size_t bytes = (size_t)(end - begin) * width;
    tess_scalar_store(dst, args->dtype, 0, args->value);
    if (memcmp(dst, dst + 1, width - 1) == 0) {
        memset(dst, dst[0], bytes);
        return;
    }
    /* Copy from a prefix that doubles until it is as large as is good for the cache. */
    const int64_t longest = TESS_BLOCK_NUMEL * (int64_t)width;
    for (size_t filled = width; filled < bytes;) {
        const int64_t prefix = tess_min((int64_t)filled, longest);
        const size_t step = (size_t)tess_min(prefix, (int64_t)(bytes - filled));
        memcpy(dst + filled, dst, step);
        filled += step;
    }
}

tess_status tess_cpu_fill(tess_stream *stream, const tess_fill_args *args) {
    fill_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, fill_range, args->numel, 1, &job, sizeof job);
}

static bool is_compute_type(tess_dtype dtype) {
    return dtype == TESS_F32 || dtype == TESS_BF16 || dtype == TESS_F16;
}

static void scale_elements(const tess_simd *simd, void *dst, tess_dtype dst_dtype, const void *src,
                           tess_dtype src_dtype, int64_t numel, double scale, bool accumulate) {
    if (is_compute_type(dst_dtype) && is_compute_type(src_dtype)) {
        simd->scale(dst, dst_dtype, src, src_dtype, numel, (float)scale, accumulate);
        return;
    }
    if (dst_dtype == TESS_F64 && src_dtype == TESS_F64 && accumulate) {
        for (int64_t i = 0; i < numel; i++) ((double *)dst)[i] += scale * ((const double *)src)[i];
        return;
    }
    for (int64_t i = 0; i < numel; i++) {
        const double term = scale * tess_scalar_load(src, src_dtype, i);
        const double value = accumulate ? tess_scalar_load(dst, dst_dtype, i) + term : term;
        tess_scalar_store(dst, dst_dtype, i, value);
    }
}

static void cast_range(const void *data, int64_t begin, int64_t end) {
    const cast_job *job = data;
    const tess_cast_args *args = &job->args;
    void *dst = tess_element(args->dst, args->dst_dtype, begin);
    const void *src = tess_element(args->src, args->src_dtype, begin);
    if (args->scale != 1 || args->device_scale || args->accumulate) {
        const double scale = args->device_scale ? args->scale * *args->device_scale : args->scale;
        scale_elements(job->launch.simd, dst, args->dst_dtype, src, args->src_dtype, end - begin,
                       scale, args->accumulate);
    } else if (dst != src) {
        tess_host_cast(dst, args->dst_dtype, src, args->src_dtype, end - begin);
    }
}

tess_status tess_cpu_cast(tess_stream *stream, const tess_cast_args *args) {
    cast_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, cast_range, args->numel, 1, &job, sizeof job);
}

static int64_t row_numel(const tess_strided *walk) {
    return walk->size[walk->ndim - 1];
}

/* The run that starts at the walk's element number `first`, up to `end` or the end of its row. */
static run run_at(const tess_strided *walk, int64_t first, int64_t end) {
    const int64_t column = first % row_numel(walk);
    run r = {.numel = tess_min(row_numel(walk) - column, end - first),
             .dst_stride = walk->dst_stride[walk->ndim - 1],
             .src_stride = walk->src_stride[walk->ndim - 1]};
    tess_strided_row(walk, first / row_numel(walk), &r.dst, &r.src);
    r.dst += column * r.dst_stride;
    r.src += column * r.src_stride;
    return r;
}

static void copy_run(const copy_job *job, run r) {
    const tess_copy_args *args = &job->args;
    if (!args->accumulate) {
        const tess_strided line = {.ndim = 1,
                                   .dst_offset = r.dst,
                                   .src_offset = r.src,
                                   .size = {r.numel},
                                   .dst_stride = {r.dst_stride},
                                   .src_stride = {r.src_stride}};
        tess_strided_copy(&line, 0, 1, args->dst, args->dst_dtype, args->src, args->src_dtype);
        return;
    }
    const int64_t step = r.dst_stride == 1 && r.src_stride == 1 ? r.numel : 1;
    for (int64_t i = 0; i < r.numel; i += step) {
        void *dst = tess_element(args->dst, args->dst_dtype, r.dst + i * r.dst_stride);
        const void *src = tess_element(args->src, args->src_dtype, r.src + i * r.src_stride);
        scale_elements(job->launch.simd, dst, args->dst_dtype, src, args->src_dtype, step, 1, true);
    }
}

static void copy_range(const void *data, int64_t begin, int64_t end) {
    const copy_job *job = data;
    const tess_copy_args *args = &job->args;
    const int64_t length = row_numel(&args->walk);
    while (begin < end) {
        if (!args->accumulate && begin % length == 0 && end - begin >= length) {
            tess_strided_copy(&args->walk, begin / length, end / length, args->dst, args->dst_dtype,
                              args->src, args->src_dtype);
            begin = end / length * length;
        } else {
            const run r = run_at(&args->walk, begin, end);
            copy_run(job, r);
            begin += r.numel;
        }
    }
}

tess_status tess_cpu_copy(tess_stream *stream, const tess_copy_args *args) {
    copy_job job = {.args = *args};
    const int64_t numel = tess_strided_rows(&args->walk) * row_numel(&args->walk);
    return tess_cpu_launch_loop(stream, copy_range, numel, 1, &job, sizeof job);
}

static void random_range(const void *data, int64_t begin, int64_t end) {
    const random_job *job = data;
    const tess_random_args *args = &job->args;
    float values[TESS_BLOCK_NUMEL];
    while (begin < end) {
        /* A run may start at the last of a Philox block's four values. */
        const run r = run_at(&args->walk, begin, tess_min(end, begin + TESS_BLOCK_NUMEL - 4));
        if (r.dst_stride == 1 && r.src_stride == 1) {
            const int64_t skip = r.src % 4;
            job->launch.simd->random(values, args, r.src / 4, tess_ceil_div(skip + r.numel, 4));
            tess_host_cast(tess_element(args->dst, args->dtype, r.dst), args->dtype, values + skip,
                           TESS_F32, r.numel);
        } else {
            for (int64_t i = 0; i < r.numel; i++) {
                const float value = tess_random_value(args, r.src + i * r.src_stride);
                tess_scalar_store(args->dst, args->dtype, r.dst + i * r.dst_stride, value);
            }
        }
        begin += r.numel;
    }
}

tess_status tess_cpu_random(tess_stream *stream, const tess_random_args *args) {
    random_job job = {.args = *args};
    const int64_t numel = tess_strided_rows(&args->walk) * row_numel(&args->walk);
    return tess_cpu_launch_loop(stream, random_range, numel, 1, &job, sizeof job);
}
