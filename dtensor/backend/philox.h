/* Counter-based random numbers with the same bits on every CPU and GPU.
 *
 * One Philox4x32-10 block (Salmon et al., 2011) serves four consecutive global indices. Compilers
 * differ in whether they fuse a product into a sum, so every such pair here is an explicit fmaf.
 * Division and sqrtf are correctly rounded; the logarithm, sine and cosine are our own series. */
#ifndef TESS_DTENSOR_BACKEND_PHILOX_H
#define TESS_DTENSOR_BACKEND_PHILOX_H

#include "dtensor/core/scalar.h"
#include "dtensor/runtime/kernels.h"

#include <math.h>

typedef struct tess_philox_words {
    uint32_t x, y, z, w;
} tess_philox_words;

typedef struct tess_random_quad {
    float x, y, z, w;
} tess_random_quad;

/* The key is `seed`; the counter is `block` in its low half and `draw` in its high half. */
TESS_SCALAR tess_philox_words tess_philox(uint64_t seed, uint64_t draw, uint64_t block) {
    tess_philox_words state = {(uint32_t)block, (uint32_t)(block >> 32), (uint32_t)draw,
                               (uint32_t)(draw >> 32)};
    uint32_t key_low = (uint32_t)seed;
    uint32_t key_high = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++) {
        const uint64_t first = (uint64_t)0xD2511F53U * state.x;
        const uint64_t second = (uint64_t)0xCD9E8D57U * state.z;
        state.x = (uint32_t)(second >> 32) ^ state.y ^ key_low;
        state.y = (uint32_t)second;
        state.z = (uint32_t)(first >> 32) ^ state.w ^ key_high;
        state.w = (uint32_t)first;
        key_low += 0x9E3779B9U;
        key_high += 0xBB67AE85U;
    }
    return state;
}

/* A multiple of 2^-24 in [0, 1). */
TESS_SCALAR float tess_random_unit(uint32_t word) {
    return (float)(int32_t)(word >> 8) * (1.0F / 16777216.0F);
}

TESS_SCALAR float tess_random_uniform(uint32_t word, float low, float high) {
    const float value = fmaf(tess_random_unit(word), high - low, low);
    return value < high ? value : low;
}

TESS_SCALAR float tess_random_bernoulli(uint32_t word, float probability, float value) {
    return tess_random_unit(word) < probability ? value : 0.0F;
}

/* sqrt(-2 ln u) for a u in (0, 1]; at most 6.67. */
TESS_SCALAR float tess_random_radius(uint32_t word) {
    const float u = fmaf((float)(int32_t)(word >> 1), 1.0F / 2147483648.0F, 1.0F / 4294967296.0F);
    /* u = m * 2^exponent with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)). */
    const uint32_t root_half = 0x3F3504F3U;
    const uint32_t shifted = tess_f32_bits(u) + (0x3F800000U - root_half);
    const float exponent = (float)((int32_t)(shifted >> 23) - 127);
    const float m = tess_f32_from_bits((shifted & 0x7FFFFFU) + root_half);
    const float s = (m - 1.0F) / (m + 1.0F);
    const float s2 = s * s;
    float series = fmaf(s2, 2.0F / 9, 2.0F / 7);
    series = fmaf(s2, series, 2.0F / 5);
    series = fmaf(s2, series, 2.0F / 3);
    series = fmaf(s2, series, 2.0F);
    return sqrtf(-2.0F * fmaf(exponent, 0.693147181F, s * series));
}

/* Box-Muller: two independent normal values from two words. */
TESS_SCALAR void tess_random_normal_pair(uint32_t radius_word, uint32_t angle_word, float mean,
                                         float deviation, float *first, float *second) {
    /* The high bits give an angle within pi / 4 of zero, and the two lowest a quarter circle. */
    const float angle = fmaf(tess_random_unit(angle_word), 1.57079633F, -0.785398163F);
    const float square = angle * angle;
    float sine = fmaf(square, 1.0F / 362880, -1.0F / 5040);
    sine = fmaf(square, sine, 1.0F / 120);
    sine = fmaf(square, sine, -1.0F / 6);
    sine = angle * fmaf(square, sine, 1.0F);
    float cosine = fmaf(square, 1.0F / 40320, -1.0F / 720);
    cosine = fmaf(square, cosine, 1.0F / 24);
    cosine = fmaf(square, cosine, -0.5F);
    cosine = fmaf(square, cosine, 1.0F);

    const float radius = tess_random_radius(radius_word) * deviation;
    const float signed_radius = angle_word & 2U ? -radius : radius;
    *first = fmaf(signed_radius, angle_word & 1U ? sine : cosine, mean);
    *second = fmaf(signed_radius, angle_word & 1U ? cosine : sine, mean);
}

/* Turns a block's words into values; `kind`, `a` and `b` are as in tess_random_args. */
TESS_SCALAR tess_random_quad tess_random_map(tess_random_kind kind, float a, float b,
                                             tess_philox_words words) {
    tess_random_quad quad;
    if (kind == TESS_RANDOM_NORMAL) {
        tess_random_normal_pair(words.x, words.y, a, b, &quad.x, &quad.y);
        tess_random_normal_pair(words.z, words.w, a, b, &quad.z, &quad.w);
    } else if (kind == TESS_RANDOM_UNIFORM) {
        quad.x = tess_random_uniform(words.x, a, b);
        quad.y = tess_random_uniform(words.y, a, b);
        quad.z = tess_random_uniform(words.z, a, b);
        quad.w = tess_random_uniform(words.w, a, b);
    } else {
        quad.x = tess_random_bernoulli(words.x, a, b);
        quad.y = tess_random_bernoulli(words.y, a, b);
        quad.z = tess_random_bernoulli(words.z, a, b);
        quad.w = tess_random_bernoulli(words.w, a, b);
    }
    return quad;
}

/* The values at global indices 4 * block to 4 * block + 3. */
TESS_SCALAR tess_random_quad tess_random_block(const tess_random_args *args, int64_t block) {
    return tess_random_map(args->kind, args->a, args->b,
                           tess_philox(args->seed, args->draw, (uint64_t)block));
}

/* The value at global index `index`, given its block. */
TESS_SCALAR float tess_random_pick(tess_random_quad quad, int64_t index) {
    if (index & 2) return index & 1 ? quad.w : quad.z;
    return index & 1 ? quad.y : quad.x;
}

/* The value at one global index. Kernels store it with tess_scalar_store. */
TESS_SCALAR float tess_random_value(const tess_random_args *args, int64_t index) {
    return tess_random_pick(tess_random_block(args, index >> 2), index);
}

#endif
