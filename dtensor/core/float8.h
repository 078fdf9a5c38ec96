/* The scale and the rounding of a tensor in 8-bit floats, shared by host code and GPU kernels. */
#ifndef TESS_DTENSOR_CORE_FLOAT8_H
#define TESS_DTENSOR_CORE_FLOAT8_H

#include "dtensor/core/scalar.h"

TESS_SCALAR float tess_float8_largest(tess_dtype dtype) {
    return dtype == TESS_F8_E4M3 ? 448.0F : 57344.0F;
}

/* Note [Scales are powers of two]
 * A code times such a scale is exactly a bf16, so an ordinary bf16 product emulates an fp8 one. And
 * an element rounds alike under any scale that keeps it normal, so how a mesh cuts an activation
 * hardly matters. The price is up to one binade of range, and none of precision.
 *
 * This is the least one that brings `absmax` into the type's range. It is at least 2^-60, so that
 * the product of two is normal, and NaN for an infinite `absmax`, which must not saturate. */
TESS_SCALAR float tess_float8_scale(float absmax, tess_dtype dtype) {
    const int32_t bits = (int32_t)(tess_f32_bits(absmax) & 0x7FFFFFFFU);
    if (bits >= 0x7F800000) return tess_f32_from_bits(0x7FC00000U);
    const int32_t excess = bits - (int32_t)tess_f32_bits(tess_float8_largest(dtype));
    const int32_t exponent = (excess + (127 << 23) + 0x7FFFFF) / (1 << 23);
    return tess_f32_from_bits((uint32_t)(exponent < 127 - 60 ? 127 - 60 : exponent) << 23);
}

/* The nearest code to a value that has been divided by its scale. Saturates, and keeps a NaN. */
TESS_SCALAR uint8_t tess_float8_code(float value, tess_dtype dtype) {
    const float largest = tess_float8_largest(dtype);
    value = value > largest ? largest : value;
    value = value < -largest ? -largest : value;
    return dtype == TESS_F8_E4M3 ? tess_f32_to_e4m3(value) : tess_f32_to_e5m2(value);
}

TESS_SCALAR float tess_float8_value(uint8_t code, tess_dtype dtype) {
    return dtype == TESS_F8_E4M3 ? tess_e4m3_to_f32(code) : tess_e5m2_to_f32(code);
}

#endif
