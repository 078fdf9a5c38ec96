/* Conversions of single elements, shared by host code and GPU kernels so that both round alike. */
#ifndef TESS_DTENSOR_CORE_SCALAR_H
#define TESS_DTENSOR_CORE_SCALAR_H

#include <string.h>
#include <tessera/base.h>

#ifdef __CUDACC__
#define TESS_SCALAR static __host__ __device__ __forceinline__
#else
#define TESS_SCALAR static inline
#endif

/* The nearest multiple of `quantum`, a power of two. Values above 2^51 quanta get a coarser one. */
TESS_SCALAR double tess_quantise(double value, double quantum) {
    return value + 0x1.8p52 * quantum - 0x1.8p52 * quantum;
}

TESS_SCALAR uint32_t tess_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

TESS_SCALAR float tess_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

TESS_SCALAR float tess_bf16_to_f32(uint16_t bits) {
    return tess_f32_from_bits((uint32_t)bits << 16);
}

TESS_SCALAR uint16_t tess_f32_to_bf16(float value) {
    const uint32_t bits = tess_f32_bits(value);
    const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
    return (uint16_t)((value != value ? bits | 0x400000U : rounded) >> 16);
}

/* The finite magnitude of a small float with `mantissa` bits and exponent `bias`. */
TESS_SCALAR float tess_small_float_value(uint32_t code, uint32_t mantissa, uint32_t bias) {
    const float subnormal =
        (float)(int32_t)code * tess_f32_from_bits((128 - bias - mantissa) << 23);
    const float normal = tess_f32_from_bits((code << (23 - mantissa)) + ((127 - bias) << 23));
    return code >> mantissa ? normal : subnormal;
}

/* The nearest code, ties to even, for the bits of a magnitude; `limit` if that is out of range. */
TESS_SCALAR uint32_t tess_small_float_code(uint32_t magnitude, uint32_t mantissa, uint32_t bias,
                                           uint32_t limit) {
    const uint32_t drop = 23 - mantissa;
    if (magnitude < (128 - bias) << 23) {
        /* Adding a float whose last place is one subnormal step makes the hardware round. */
        const uint32_t anchor = (128 - bias + drop) << 23;
        return tess_f32_bits(tess_f32_from_bits(magnitude) + tess_f32_from_bits(anchor)) - anchor;
    }
    const uint32_t rebased = magnitude - ((127 - bias) << 23);
    const uint32_t code = (rebased + (1U << (drop - 1)) - 1 + ((rebased >> drop) & 1U)) >> drop;
    return code < limit ? code : limit;
}

TESS_SCALAR float tess_f16_to_f32(uint16_t bits) {
    const uint32_t code = bits & 0x7FFFU;
    const uint32_t magnitude = code >= 0x7C00U
                                   ? 0x7F800000U | code << 13
                                   : tess_f32_bits(tess_small_float_value(code, 10, 15));
    return tess_f32_from_bits(magnitude | (bits & 0x8000U) << 16);
}

TESS_SCALAR uint16_t tess_f32_to_f16(float value) {
    const uint32_t bits = tess_f32_bits(value);
    const uint32_t code = tess_small_float_code(bits & 0x7FFFFFFFU, 10, 15, 0x7C00U);
    return (uint16_t)((value != value ? 0x7E00U : code) | (bits >> 16 & 0x8000U));
}

TESS_SCALAR float tess_e5m2_to_f32(uint8_t bits) {
    return tess_f16_to_f32((uint16_t)(bits << 8));
}

TESS_SCALAR uint8_t tess_f32_to_e5m2(float value) {
    const uint32_t bits = tess_f32_bits(value);
    const uint32_t code = tess_small_float_code(bits & 0x7FFFFFFFU, 2, 15, 0x7CU);
    return (uint8_t)((value != value ? 0x7FU : code) | (bits >> 24 & 0x80U));
}

TESS_SCALAR float tess_e4m3_to_f32(uint8_t bits) {
    const uint32_t code = bits & 0x7FU;
    const uint32_t magnitude =
        code == 0x7FU ? 0x7FC00000U : tess_f32_bits(tess_small_float_value(code, 3, 7));
    return tess_f32_from_bits(magnitude | (bits & 0x80U) << 24);
}

TESS_SCALAR uint8_t tess_f32_to_e4m3(float value) {
    const uint32_t bits = tess_f32_bits(value);
    return (uint8_t)(tess_small_float_code(bits & 0x7FFFFFFFU, 3, 7, 0x7FU) | (bits >> 24 & 0x80U));
}

TESS_SCALAR bool tess_scalar_is_integer(tess_dtype dtype) {
    return dtype >= TESS_I8;
}

/* Element `i` of an integer or bool buffer. A u64 past INT64_MAX saturates. */
TESS_SCALAR int64_t tess_scalar_load_int(const void *data, tess_dtype dtype, int64_t i) {
    switch (dtype) {
    case TESS_I8: return ((const int8_t *)data)[i];
    case TESS_I16: return ((const int16_t *)data)[i];
    case TESS_I32: return ((const int32_t *)data)[i];
    case TESS_I64: return ((const int64_t *)data)[i];
    case TESS_U16: return ((const uint16_t *)data)[i];
    case TESS_U32: return ((const uint32_t *)data)[i];
    case TESS_U64: return ((const int64_t *)data)[i] < 0 ? INT64_MAX : ((const int64_t *)data)[i];
    default: return ((const uint8_t *)data)[i];
    }
}

TESS_SCALAR int64_t tess_scalar_clamp(int64_t value, int64_t low, int64_t high) {
    if (value < low) return low;
    return value > high ? high : value;
}

/* Sets element `i` of an integer or bool buffer, saturating. */
TESS_SCALAR void tess_scalar_store_int(void *data, tess_dtype dtype, int64_t i, int64_t v) {
    switch (dtype) {
    case TESS_I8: ((int8_t *)data)[i] = (int8_t)tess_scalar_clamp(v, INT8_MIN, INT8_MAX); break;
    case TESS_I16:
        ((int16_t *)data)[i] = (int16_t)tess_scalar_clamp(v, INT16_MIN, INT16_MAX);
        break;
    case TESS_I32:
        ((int32_t *)data)[i] = (int32_t)tess_scalar_clamp(v, INT32_MIN, INT32_MAX);
        break;
    case TESS_I64: ((int64_t *)data)[i] = v; break;
    case TESS_U8: ((uint8_t *)data)[i] = (uint8_t)tess_scalar_clamp(v, 0, UINT8_MAX); break;
    case TESS_U16: ((uint16_t *)data)[i] = (uint16_t)tess_scalar_clamp(v, 0, UINT16_MAX); break;
    case TESS_U32: ((uint32_t *)data)[i] = (uint32_t)tess_scalar_clamp(v, 0, UINT32_MAX); break;
    case TESS_U64: ((int64_t *)data)[i] = v < 0 ? 0 : v; break;
    default: ((uint8_t *)data)[i] = v != 0; break;
    }
}

/* Element `i` of a buffer of any type. */
TESS_SCALAR double tess_scalar_load(const void *data, tess_dtype dtype, int64_t i) {
    switch (dtype) {
    case TESS_F32: return ((const float *)data)[i];
    case TESS_BF16: return tess_bf16_to_f32(((const uint16_t *)data)[i]);
    case TESS_F16: return tess_f16_to_f32(((const uint16_t *)data)[i]);
    case TESS_F64: return ((const double *)data)[i];
    case TESS_F8_E4M3: return tess_e4m3_to_f32(((const uint8_t *)data)[i]);
    case TESS_F8_E5M2: return tess_e5m2_to_f32(((const uint8_t *)data)[i]);
    case TESS_U64: return (double)((const uint64_t *)data)[i];
    default: return (double)tess_scalar_load_int(data, dtype, i);
    }
}

TESS_SCALAR int64_t tess_scalar_truncate(double value) {
    if (value != value) return 0;
    if (value >= 9223372036854775808.0) return INT64_MAX;
    return value <= -9223372036854775808.0 ? INT64_MIN : (int64_t)value;
}

TESS_SCALAR uint64_t tess_scalar_truncate_unsigned(double value) {
    if (!(value > 0)) return 0;
    return value >= 18446744073709551616.0 ? UINT64_MAX : (uint64_t)value;
}

/* Sets element `i` of a buffer of any type. Narrow floats round through f32, as in PyTorch. */
TESS_SCALAR void tess_scalar_store(void *data, tess_dtype dtype, int64_t i, double value) {
    switch (dtype) {
    case TESS_F32: ((float *)data)[i] = (float)value; break;
    case TESS_BF16: ((uint16_t *)data)[i] = tess_f32_to_bf16((float)value); break;
    case TESS_F16: ((uint16_t *)data)[i] = tess_f32_to_f16((float)value); break;
    case TESS_F64: ((double *)data)[i] = value; break;
    case TESS_F8_E4M3: ((uint8_t *)data)[i] = tess_f32_to_e4m3((float)value); break;
    case TESS_F8_E5M2: ((uint8_t *)data)[i] = tess_f32_to_e5m2((float)value); break;
    case TESS_U64: ((uint64_t *)data)[i] = tess_scalar_truncate_unsigned(value); break;
    case TESS_BOOL: ((uint8_t *)data)[i] = value != 0; break;
    default: tess_scalar_store_int(data, dtype, i, tess_scalar_truncate(value)); break;
    }
}

/* dst[to] = src[from] between two different types; integers never pass through a float. */
TESS_SCALAR void tess_scalar_convert(void *dst, tess_dtype dst_dtype, int64_t to, const void *src,
                                     tess_dtype src_dtype, int64_t from) {
    if (tess_scalar_is_integer(dst_dtype) && tess_scalar_is_integer(src_dtype)) {
        tess_scalar_store_int(dst, dst_dtype, to, tess_scalar_load_int(src, src_dtype, from));
    } else {
        tess_scalar_store(dst, dst_dtype, to, tess_scalar_load(src, src_dtype, from));
    }
}

#endif
