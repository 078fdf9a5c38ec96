/* RoPE and activation functions, and the table of all the CPU's slots. */
#include "dtensor/nn/cpu/slots.h"

#include "dtensor/nn/activation.h"

typedef struct rope_job {
    tess_cpu_launch launch;
    tess_nn_rope_args args;
} rope_job;

typedef struct activation_job {
    tess_cpu_launch launch;
    tess_nn_activation_args args;
} activation_job;

SPECIALISED void rotate_token(tess_dtype dtype, const tess_nn_rope_args *a, int64_t token) {
    const int64_t half = a->dims / 2;
    const float *cosines = a->table + a->positions[token] * a->dims, *sines = cosines + half;
    const float sign = a->inverse ? -1.0F : 1.0F;
    for (int64_t head = 0; head < a->heads; head++) {
        void *x = tess_pitched_at(a->x, dtype, token, head * a->head_dim).data;
#pragma omp simd
        for (int64_t i = 0; i < half; i++) {
            const float low = load(x, dtype, i), high = load(x, dtype, half + i);
            store(x, dtype, i, cosines[i] * low - sign * sines[i] * high);
            store(x, dtype, half + i, sign * sines[i] * low + cosines[i] * high);
        }
    }
}

static void rotate_tokens(const void *job, int64_t begin, int64_t end) {
    const tess_nn_rope_args *a = &((const rope_job *)job)->args;
    for (int64_t token = begin; token < end; token++) FOR_DTYPE(a->dtype, rotate_token, a, token);
}

static tess_status rope(tess_stream *stream, const tess_nn_rope_args *args) {
    rope_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, rotate_tokens, args->tokens, args->heads * args->dims, &job,
                                sizeof job);
}

SPECIALISED void activate_row(tess_dtype dtype, tess_activation function, bool gated, bool backward,
                              int64_t width, void *x, void *y) {
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        const float a = load(x, dtype, i), u = gated ? load(x, dtype, width + i) : 1;
        const tess_gate gate = tess_gate_of(function, a);
        if (backward) {
            const float d = load(y, dtype, i);
            store(x, dtype, i, d * u * (gate.value + a * gate.slope));
            if (gated) store(x, dtype, width + i, d * a * gate.value);
        }
        store(y, dtype, i, a * gate.value * u);
    }
}

SPECIALISED void activate_token(tess_dtype dtype, tess_activation function,
                                const tess_nn_activation_args *a, int64_t token) {
    void *x = tess_pitched_at(a->x, dtype, token, 0).data;
    void *y = tess_pitched_at(a->y, dtype, token, 0).data;
    switch (2 * a->gated + a->backward) {
    case 0: activate_row(dtype, function, false, false, a->width, x, y); break;
    case 1: activate_row(dtype, function, false, true, a->width, x, y); break;
    case 2: activate_row(dtype, function, true, false, a->width, x, y); break;
    default: activate_row(dtype, function, true, true, a->width, x, y); break;
    }
}

static void activate_tokens(const void *job, int64_t begin, int64_t end) {
    const tess_nn_activation_args *a = &((const activation_job *)job)->args;
    for (int64_t token = begin; token < end; token++) {
        switch (a->function) {
        case TESS_SILU: FOR_DTYPE(a->dtype, activate_token, TESS_SILU, a, token); break;
        case TESS_GELU: FOR_DTYPE(a->dtype, activate_token, TESS_GELU, a, token); break;
        default: FOR_DTYPE(a->dtype, activate_token, TESS_GELU_TANH, a, token); break;
        }
        tess_nn_measure(job, a->absmax, a->dtype,
                        tess_pitched_at(a->backward ? a->x : a->y, a->dtype, token, 0).data,
                        a->backward && a->gated ? 2 * a->width : a->width);
    }
}

static tess_status activation(tess_stream *stream, const tess_nn_activation_args *args) {
    activation_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, activate_tokens, args->tokens, args->width, &job,
                                sizeof job);
}

const tess_nn_kernels TESS_ISA_NAME(tess_nn_cpu) = {
    .norm = TESS_ISA_NAME(tess_nn_norm),
    .norm_sums = TESS_ISA_NAME(tess_nn_norm_sums),
    .norm_backward = TESS_ISA_NAME(tess_nn_norm_backward),
    .add_terms = TESS_ISA_NAME(tess_nn_add_terms),
    .sum_rows = TESS_ISA_NAME(tess_nn_sum_rows),
    .sum_squares = TESS_ISA_NAME(tess_nn_sum_squares),
    .routing = TESS_ISA_NAME(tess_nn_routing),
    .rope = rope,
    .activation = activation,
    .attention = TESS_ISA_NAME(tess_nn_attend),
    .attention_bytes = TESS_ISA_NAME(tess_nn_attend_bytes),
};
