/* NF4's arithmetic, which both back ends share so that they give the same bits. */
#ifndef TESS_EXT_NF4_FORMAT_H
#define TESS_EXT_NF4_FORMAT_H

#include <string.h>
#include <tessera/ext.h>

#ifdef __cplusplus
#define NF4_FUNCTION __device__ inline
#define NF4_TABLE __device__ const
#else
#define NF4_FUNCTION static inline
#define NF4_TABLE static const
#endif

enum { NF4_BLOCK = 64, NF4_BLOCK_BYTES = NF4_BLOCK / 2, NF4_LEVELS = 16 };
enum { NF4_CODES, NF4_SCALES };

/* Quantiles of the normal distribution, from the QLoRA paper. */
NF4_TABLE float nf4_levels[NF4_LEVELS] = {
    -1.0F,          -0.6961928010F, -0.5250730515F, -0.3949174881F,
    -0.2844413817F, -0.1847734302F, -0.0910500363F, 0.0F,
    0.0795802996F,  0.1609302014F,  0.2461123019F,  0.3379152417F,
    0.4407098293F,  0.5626170039F,  0.7229568362F,  1.0F};

NF4_FUNCTION uint32_t nf4_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

NF4_FUNCTION float nf4_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to the nearest bf16 or f16, and to even. */
NF4_FUNCTION uint16_t nf4_narrow(float value, tess_dtype dtype) {
    const uint32_t bits = nf4_bits(value), size = bits & 0x7FFFFFFFU;
    if (size > 0x7F800000U) return 0x7FFF;
    if (dtype == TESS_BF16) return (uint16_t)((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
    /* Next to 0.5, an f32 has the precision of f16's subnormal numbers. */
    const uint32_t half = size >= 0x477FF000U  ? 0x7C00U
                          : size < 0x38800000U ? nf4_bits(nf4_float(size) + 0.5F) - 0x3F000000U
                                               : (size - 0x37FFF001U + (size >> 13 & 1U)) >> 13;
    return (uint16_t)((bits >> 16 & 0x8000U) | half);
}

/* Packs one block, the first of two values in the high half of a byte, and returns its scale. */
NF4_FUNCTION float nf4_encode(const float *values, uint8_t *codes) {
    /* Compared as integers, so that a NaN reaches the scale. */
    uint32_t largest = 0;
    for (int i = 0; i < NF4_BLOCK; i++) {
        const uint32_t size = nf4_bits(values[i]) & 0x7FFFFFFFU;
        largest = size > largest ? size : largest;
    }
    const float scale = nf4_float(largest), inverse = 1.0F / (scale < 1e-38F ? 1e-38F : scale);
    int32_t levels[NF4_BLOCK] = {0};
    for (int level = 1; level < NF4_LEVELS; level++) {
        const float bound = (nf4_levels[level - 1] + nf4_levels[level]) / 2;
        for (int i = 0; i < NF4_BLOCK; i++) levels[i] += values[i] * inverse > bound;
    }
    for (int i = 0; i < NF4_BLOCK; i += 2) codes[i / 2] = (uint8_t)(levels[i] << 4 | levels[i + 1]);
    return scale;
}

TESS_BEGIN_DECLS

/* Enqueues pre_gather's work on a cudaStream_t, or with `decoding` post_gather's. */
tess_status tess_nf4_launch(void *stream, const tess_ext_blocks *blocks, bool decoding);

TESS_END_DECLS
#endif
