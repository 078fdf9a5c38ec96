/* The kernels that work on one token at a time, and the table of all the CPU kernels. */
#include "common.h"

#include <math.h>

/* Weight gradients are summed in this many stripes of rows, whatever the number of threads. */
enum { NORM_STRIPES = 32 };

SPECIALISED void norm_row(tess_dtype dtype, const llama_norm_args *args, int64_t row) {
    const int64_t width = args->width, at = row * width;
    const void *h = args->x, *delta = args->delta, *weight = args->weight;
    void *sum = args->sum, *y = args->y;
    if (delta) {
#pragma omp simd
        for (int64_t i = at; i < at + width; i++) {
            store(dtype, sum, i, load(dtype, h, i) + load(dtype, delta, i));
        }
        h = sum;
    }
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = at; i < at + width; i++) squares += load(dtype, h, i) * load(dtype, h, i);
    const float r = 1 / sqrtf(squares / (float)width + args->eps);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        store(dtype, y, at + i, load(dtype, h, at + i) * r * load(dtype, weight, i));
    }
}

static tess_status run_norm(const void *data) {
    const cpu_job *job = data;
#pragma omp parallel for num_threads(job->threads)
    for (int64_t row = 0; row < job->norm.rows; row++) {
        FOR_DTYPE(job->norm.dtype, norm_row, &job->norm, row);
    }
    return TESS_OK;
}

SPECIALISED void norm_backward_row(tess_dtype dtype, const llama_norm_backward_args *args,
                                   int64_t row, float *dweight) {
    const int64_t width = args->width, at = row * width;
    const void *h = args->h, *dy = args->dy, *weight = args->weight;
    void *dh = args->dh;
    float squares = 0, dot = 0;
#pragma omp simd reduction(+ : squares, dot)
    for (int64_t i = 0; i < width; i++) {
        const float value = load(dtype, h, at + i);
        squares += value * value;
        dot += value * load(dtype, dy, at + i) * load(dtype, weight, i);
    }
    const float r = 1 / sqrtf(squares / (float)width + args->eps);
    const float pull = r * r * dot / (float)width;
    const size_t element = dtype == TESS_BF16 ? 2 : 4;
    if (!args->accumulate_dh) memset((char *)dh + at * element, 0, width * element);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        const float value = load(dtype, h, at + i), gradient = load(dtype, dy, at + i);
        const float change = r * (gradient * load(dtype, weight, i) - pull * value);
        store(dtype, dh, at + i, load(dtype, dh, at + i) + change);
        dweight[i] += gradient * value * r;
    }
}

static tess_status run_norm_backward(const void *data) {
    const cpu_job *job = data;
    const llama_norm_backward_args *args = &job->norm_backward;
    const int64_t stripes = args->rows < NORM_STRIPES ? args->rows : NORM_STRIPES;
    float *partials = args->workspace;
#pragma omp parallel for num_threads(job->threads)
    for (int64_t stripe = 0; stripe < stripes; stripe++) {
        float *partial = memset(partials + stripe * args->width, 0, args->width * sizeof(float));
        const int64_t end = args->rows * (stripe + 1) / stripes;
        for (int64_t row = args->rows * stripe / stripes; row < end; row++) {
            FOR_DTYPE(args->dtype, norm_backward_row, args, row, partial);
        }
    }
    if (!args->accumulate_dweight) memset(args->dweight, 0, args->width * sizeof(float));
    for (int64_t stripe = 0; stripe < stripes; stripe++) {
        const float *partial = partials + stripe * args->width;
        for (int64_t i = 0; i < args->width; i++) args->dweight[i] += partial[i];
    }
    return TESS_OK;
}

SPECIALISED void rope_row(tess_dtype dtype, const llama_rope_args *args, int64_t row) {
    const llama_attention_shape shape = args->shape;
    const int64_t half = shape.head_dim / 2;
    const float *cosines = args->table + row % shape.seq * shape.head_dim, *sines = cosines + half;
    const float sign = args->inverse ? -1.0F : 1.0F;
    void *qkv = args->qkv;
    for (int64_t head = 0; head < shape.heads + shape.kv_heads; head++) {
        const int64_t at = (row * (shape.heads + 2 * shape.kv_heads) + head) * shape.head_dim;
#pragma omp simd
        for (int64_t i = 0; i < half; i++) {
            const float a = load(dtype, qkv, at + i), b = load(dtype, qkv, at + half + i);
            store(dtype, qkv, at + i, cosines[i] * a - sign * sines[i] * b);
            store(dtype, qkv, at + half + i, sign * sines[i] * a + cosines[i] * b);
        }
    }
}

static tess_status run_rope(const void *data) {
    const cpu_job *job = data;
#pragma omp parallel for num_threads(job->threads)
    for (int64_t row = 0; row < job->rope.shape.samples * job->rope.shape.seq; row++) {
        FOR_DTYPE(job->rope.dtype, rope_row, &job->rope, row);
    }
    return TESS_OK;
}

SPECIALISED float sigmoid(float x) {
    const float e = exp_nonpositive(-fabsf(x));
    return (x < 0 ? e : 1.0F) / (1 + e);
}

SPECIALISED void swiglu_row(tess_dtype dtype, const llama_swiglu_args *args, int64_t row) {
    const int64_t width = args->width, gates = 2 * row * width;
    const void *gate_up = args->gate_up;
    void *y = args->y;
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        const float g = load(dtype, gate_up, gates + i);
        store(dtype, y, row * width + i, g * sigmoid(g) * load(dtype, gate_up, gates + width + i));
    }
}

static tess_status run_swiglu(const void *data) {
    const cpu_job *job = data;
#pragma omp parallel for num_threads(job->threads)
    for (int64_t row = 0; row < job->swiglu.rows; row++) {
        FOR_DTYPE(job->swiglu.dtype, swiglu_row, &job->swiglu, row);
    }
    return TESS_OK;
}

SPECIALISED void swiglu_backward_row(tess_dtype dtype, const llama_swiglu_args *args, int64_t row) {
    const int64_t width = args->width, gates = 2 * row * width;
    void *gate_up = args->gate_up;
    const void *dy = args->y;
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        const float g = load(dtype, gate_up, gates + i);
        const float u = load(dtype, gate_up, gates + width + i);
        const float s = sigmoid(g), gradient = load(dtype, dy, row * width + i) * s;
        store(dtype, gate_up, gates + i, gradient * u * (1 + g * (1 - s)));
        store(dtype, gate_up, gates + width + i, gradient * g);
    }
}

static tess_status run_swiglu_backward(const void *data) {
    const cpu_job *job = data;
#pragma omp parallel for num_threads(job->threads)
    for (int64_t row = 0; row < job->swiglu.rows; row++) {
        FOR_DTYPE(job->swiglu.dtype, swiglu_backward_row, &job->swiglu, row);
    }
    return TESS_OK;
}

static tess_status norm(tess_stream *stream, const llama_norm_args *args) {
    return enqueue_job(stream, run_norm, (cpu_job){.norm = *args}, args->rows * args->width);
}

static tess_status norm_backward(tess_stream *stream, const llama_norm_backward_args *args) {
    return enqueue_job(stream, run_norm_backward, (cpu_job){.norm_backward = *args},
                       args->rows * args->width);
}

static tess_status rope(tess_stream *stream, const llama_rope_args *args) {
    const llama_attention_shape *shape = &args->shape;
    return enqueue_job(stream, run_rope, (cpu_job){.rope = *args},
                       shape->samples * shape->seq * shape->heads * shape->head_dim);
}

static tess_status swiglu(tess_stream *stream, const llama_swiglu_args *args) {
    return enqueue_job(stream, run_swiglu, (cpu_job){.swiglu = *args}, args->rows * args->width);
}

static tess_status swiglu_backward(tess_stream *stream, const llama_swiglu_args *args) {
    return enqueue_job(stream, run_swiglu_backward, (cpu_job){.swiglu = *args},
                       args->rows * args->width);
}

static size_t norm_workspace_bytes(int64_t rows, int64_t width) {
    return (size_t)(rows < NORM_STRIPES ? rows : NORM_STRIPES) * (size_t)width * sizeof(float);
}

const llama_kernels TESS_ISA_NAME(llama_cpu_table) = {
    .norm = norm,
    .norm_backward = norm_backward,
    .rope = rope,
    .attention = TESS_ISA_NAME(llama_cpu_attention),
    .attention_backward = TESS_ISA_NAME(llama_cpu_attention_backward),
    .swiglu = swiglu,
    .swiglu_backward = swiglu_backward,
    .norm_workspace_bytes = norm_workspace_bytes,
    .attention_workspace_bytes = TESS_ISA_NAME(llama_cpu_attention_bytes),
};
