/* The register tile of matrix products, for files that are compiled for each instruction set. */
#ifndef TESS_DTENSOR_BACKEND_CPU_TILE_H
#define TESS_DTENSOR_BACKEND_CPU_TILE_H

#include "dtensor/backend/cpu/element.h"

typedef float vector __attribute__((vector_size(TESS_VECTOR_BYTES), aligned(4), may_alias));

enum { LANES = TESS_VECTOR_BYTES / 4, TILE_COLUMNS = 2 * LANES, MOST_TILE_ROWS = 12 };

/* The tile fills the registers. Given intrinsics, GCC reorders the loop and spills, at half speed.
 */
SPECIALISED vector multiply_add_lanes(float a, vector b, vector c) {
#if defined(__FMA__) && (TESS_VECTOR_BYTES == 32 || defined(__AVX512F__))
    const vector broadcast = a - (vector){0};
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(broadcast), "v"(b));
    return c;
#else
    return a * b + c;
#endif
}

/* dst (+)= alpha * the product of some rows of A and TILE_COLUMNS columns of B. */
typedef struct tile {
    const float *a, *b;
    int64_t depth;
    float *dst;
    int64_t dst_stride;
    float alpha;
    bool accumulate;
} tile;

/* `rows` and `prefetch` are constants. */
SPECIALISED void multiply_tile(const tile *t, int rows, int64_t a_row_stride,
                               int64_t a_depth_stride, int64_t b_stride, bool prefetch) {
    vector sums[MOST_TILE_ROWS][2] = {0};
    const float *a = t->a;
    const float *b = t->b;
    float *dst = t->dst;
    const int64_t dst_stride = t->dst_stride;
    for (int row = 0; prefetch && row < rows; row++) {
        __builtin_prefetch(dst + row * dst_stride, 1, 2);
        __builtin_prefetch(dst + row * dst_stride + TILE_COLUMNS - 1, 1, 2);
    }
#pragma GCC unroll 4
    for (int64_t i = t->depth; i > 0; i--, a += a_depth_stride, b += b_stride) {
        if (prefetch) __builtin_prefetch(b + 8 * TILE_COLUMNS);
        const vector left = *(const vector *)b;
        const vector right = *(const vector *)(b + LANES);
#pragma GCC unroll 12
        for (int row = 0; row < rows; row++) {
            sums[row][0] = multiply_add_lanes(a[row * a_row_stride], left, sums[row][0]);
            sums[row][1] = multiply_add_lanes(a[row * a_row_stride], right, sums[row][1]);
        }
    }
    const float alpha = t->alpha;
    const bool accumulate = t->accumulate;
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) {
        vector *out = (vector *)(dst + row * dst_stride);
        out[0] = accumulate ? out[0] + alpha * sums[row][0] : alpha * sums[row][0];
        out[1] = accumulate ? out[1] + alpha * sums[row][1] : alpha * sums[row][1];
    }
}

#endif
