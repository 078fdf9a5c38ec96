/* Arithmetic on one f32 or bf16 element, for loops that the compiler vectorises. */
#ifndef TESS_DTENSOR_BACKEND_CPU_ELEMENT_H
#define TESS_DTENSOR_BACKEND_CPU_ELEMENT_H

#include "dtensor/core/scalar.h"

#include <math.h>

/* Such a function takes types and operations as arguments that are constants at every call, which
 * gives each combination its own loop. */
#define SPECIALISED static inline __attribute__((always_inline))

#define FOR_DTYPE(dtype, function, ...)                                                            \
    ((dtype) == TESS_BF16 ? function(TESS_BF16, __VA_ARGS__) : function(TESS_F32, __VA_ARGS__))

SPECIALISED float multiply_add(float a, float b, float c) {
#ifdef FP_FAST_FMAF
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

SPECIALISED float load(const void *data, tess_dtype dtype, int64_t i) {
    if (dtype == TESS_F32) return ((const float *)data)[i];
    return tess_bf16_to_f32(((const uint16_t *)data)[i]);
}

SPECIALISED void store(void *data, tess_dtype dtype, int64_t i, float value) {
    if (dtype == TESS_F32) {
        ((float *)data)[i] = value;
    } else {
        ((uint16_t *)data)[i] = tess_f32_to_bf16(value);
    }
}

/* exp(x) for x <= 0 or NaN, within two units in the last place. Results near the subnormal range,
 * where some CPUs are slow, become 0. */
SPECIALISED float exp_nonpositive(float x) {
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds n into the low bits; ln 2 comes in two parts. */
    const float rounder = 12582912.0F;
    const float shifted = multiply_add(x, 1.44269504F, rounder);
    const float n = shifted - rounder;
    const float r = multiply_add(n, 2.12194440e-4F, multiply_add(n, -0.693359375F, x));
    float series = multiply_add(r, 1.0F / 5040, 1.0F / 720);
    series = multiply_add(r, series, 1.0F / 120);
    series = multiply_add(r, series, 1.0F / 24);
    series = multiply_add(r, series, 1.0F / 6);
    series = multiply_add(r, series, 0.5F);
    series = multiply_add(r, series, 1.0F);
    series = multiply_add(r, series, 1.0F);
    const float two_to_n = tess_f32_from_bits((tess_f32_bits(shifted) + 127) << 23);
    return x < -86.0F ? 0.0F : series * two_to_n;
}

#endif
