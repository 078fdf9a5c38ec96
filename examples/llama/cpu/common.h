/* What the CPU kernels share. Their files are compiled once for each instruction set, and their
 * loops are plain C that the compiler vectorises. */
#ifndef LLAMA_CPU_COMMON_H
#define LLAMA_CPU_COMMON_H

#include "../kernels.h"

#include <string.h>

/* Called with a constant `dtype`, such a function becomes a loop for that type alone. */
#define SPECIALISED static inline __attribute__((always_inline))

#define FOR_DTYPE(dtype, function, ...)                                                            \
    ((dtype) == TESS_BF16 ? function(TESS_BF16, __VA_ARGS__) : function(TESS_F32, __VA_ARGS__))

/* A kernel's arguments on their way through a stream. */
typedef struct cpu_job {
    int32_t threads;
    union {
        llama_norm_args norm;
        llama_norm_backward_args norm_backward;
        llama_rope_args rope;
        llama_attention_args attention;
        llama_swiglu_args swiglu;
    };
} cpu_job;

/* Waking threads costs more than a small kernel, so `work` (in elements) decides on them. */
static inline tess_status enqueue_job(tess_stream *stream, tess_host_function run, cpu_job job,
                                      int64_t work) {
    job.threads = work < 32768 ? 1 : tess_context_threads(tess_stream_context(stream));
    return tess_stream_enqueue(stream, run, &job, sizeof job);
}

SPECIALISED uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SPECIALISED float bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SPECIALISED float load(tess_dtype dtype, const void *data, int64_t i) {
    if (dtype == TESS_F32) return ((const float *)data)[i];
    return bits_float((uint32_t)((const uint16_t *)data)[i] << 16);
}

/* Rounds to nearest even. A NaN stays one because arithmetic on bf16 inputs gives only NaNs whose
 * low half is zero. */
SPECIALISED void store(tess_dtype dtype, void *data, int64_t i, float value) {
    if (dtype == TESS_F32) {
        ((float *)data)[i] = value;
    } else {
        const uint32_t bits = float_bits(value);
        ((uint16_t *)data)[i] = (uint16_t)((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
    }
}

/* e^x for x <= 0, within 3e-7 of it relatively, and exactly 0 below -87. It is 2^n * e^r with
 * |r| <= ln(2) / 2; adding 1.5 * 2^23 leaves n in the low bits of `shifted`. */
SPECIALISED float exp_nonpositive(float x) {
    const float shifted = x * 1.44269504F + 12582912.0F;
    const float n = shifted - 12582912.0F;
    const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
    float series = 0.00831252505F;
    series = series * r + 0.0418901134F;
    series = series * r + 0.166671145F;
    series = series * r + 0.499992318F;
    series = series * r + 1.0F;
    series = series * r + 1.0F;
    const float power = bits_float((float_bits(shifted) + 127U) << 23);
    return x < -87.0F ? 0.0F : series * power;
}

tess_status TESS_ISA_NAME(llama_cpu_attention)(tess_stream *stream,
                                               const llama_attention_args *args);
tess_status TESS_ISA_NAME(llama_cpu_attention_backward)(tess_stream *stream,
                                                        const llama_attention_args *args);
size_t TESS_ISA_NAME(llama_cpu_attention_bytes)(const llama_attention_shape *shape,
                                                tess_dtype dtype, int32_t threads);

#endif
