/* CUDA's bf16 as a storage type, with its conversions and no arithmetic. */
#ifndef TESS_TESTS_STANDIN_CUDA_BF16_H
#define TESS_TESTS_STANDIN_CUDA_BF16_H

#include <cuda_runtime.h>

// NOLINTBEGIN(bugprone-reserved-identifier): these names are CUDA's.
struct __nv_bfloat16 {
    uint16_t standin_bits;
};

inline float __bfloat162float(__nv_bfloat16 value) {
    return __uint_as_float(static_cast<unsigned>(value.standin_bits) << 16);
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
    const unsigned bits = __float_as_uint(value);
    const unsigned rounded = (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
    return {static_cast<uint16_t>(value != value ? 0x7FFFU : rounded)};
}

inline __nv_bfloat16 __float2bfloat16(float value) {
    return __float2bfloat16_rn(value);
}
// NOLINTEND(bugprone-reserved-identifier)

#endif
