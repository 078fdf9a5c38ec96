/* Plain loops for the compiler to vectorise. */
#include "dtensor/backend/cpu/simd.h"

#include "dtensor/backend/cpu/element.h"
#include "dtensor/backend/philox.h"
#include "dtensor/core/float8.h"
#include "dtensor/core/util.h"

/* Sums and maxima keep this many partial results, to hide the latency of the additions. The number
 * is the same on every instruction set, so the order of the sums is too. */
#define LANES 32

static void copy(void *dst, const void *src, size_t bytes) {
    typedef char chunk __attribute__((vector_size(TESS_VECTOR_BYTES), aligned(1), may_alias));
    const size_t whole = bytes / sizeof(chunk);
#pragma GCC unroll 4
    for (size_t i = 0; i < whole; i++) ((chunk *)dst)[i] = ((const chunk *)src)[i];
    memcpy((chunk *)dst + whole, (const chunk *)src + whole, bytes % sizeof(chunk));
}

/* `load` and `store` know f32 and bf16. f16 goes through tess_host_cast in blocks. */
SPECIALISED void scale_as(void *dst, tess_dtype dst_dtype, const void *src, tess_dtype src_dtype,
                          int64_t numel, float factor, bool accumulate) {
    if (accumulate) {
#pragma omp simd
        for (int64_t i = 0; i < numel; i++) {
            const float term = factor * load(src, src_dtype, i);
            store(dst, dst_dtype, i, load(dst, dst_dtype, i) + term);
        }
    } else {
#pragma omp simd
        for (int64_t i = 0; i < numel; i++) {
            store(dst, dst_dtype, i, factor * load(src, src_dtype, i));
        }
    }
}

static void scale_in_blocks(void *dst, tess_dtype dst_dtype, const void *src, tess_dtype src_dtype,
                            int64_t numel, float factor, bool accumulate) {
    float from[TESS_BLOCK_NUMEL];
    float to[TESS_BLOCK_NUMEL];
    for (int64_t first = 0; first < numel; first += TESS_BLOCK_NUMEL) {
        const int64_t length = tess_min(TESS_BLOCK_NUMEL, numel - first);
        void *block = tess_element(dst, dst_dtype, first);
        tess_host_cast(from, TESS_F32, tess_element(src, src_dtype, first), src_dtype, length);
        if (accumulate) tess_host_cast(to, TESS_F32, block, dst_dtype, length);
        scale_as(to, TESS_F32, from, TESS_F32, length, factor, accumulate);
        tess_host_cast(block, dst_dtype, to, TESS_F32, length);
    }
}

static void scale(void *dst, tess_dtype dst_dtype, const void *src, tess_dtype src_dtype,
                  int64_t numel, float factor, bool accumulate) {
    if (dst_dtype == TESS_F16 || src_dtype == TESS_F16) {
        scale_in_blocks(dst, dst_dtype, src, src_dtype, numel, factor, accumulate);
    } else if (dst_dtype == TESS_F32 && src_dtype == TESS_F32) {
        scale_as(dst, TESS_F32, src, TESS_F32, numel, factor, accumulate);
    } else if (dst_dtype == TESS_F32) {
        scale_as(dst, TESS_F32, src, TESS_BF16, numel, factor, accumulate);
    } else if (src_dtype == TESS_F32) {
        scale_as(dst, TESS_BF16, src, TESS_F32, numel, factor, accumulate);
    } else {
        scale_as(dst, TESS_BF16, src, TESS_BF16, numel, factor, accumulate);
    }
}

SPECIALISED void add_pair(void *dst, const void *const *sources, tess_dtype dtype, int64_t numel) {
    const void *left = sources[0];
    const void *right = sources[1];
#pragma omp simd
    for (int64_t i = 0; i < numel; i++) {
        store(dst, dtype, i, load(left, dtype, i) + load(right, dtype, i));
    }
}

/* total = total op values. Signed sums use the unsigned type, which wraps. */
#define FOLD(type, is_nan)                                                                         \
    do {                                                                                           \
        typedef type element;                                                                      \
        element *restrict a = total;                                                               \
        const element *restrict b = values;                                                        \
        if (op == TESS_SUM) {                                                                      \
            for (int64_t i = 0; i < numel; i++) a[i] = (element)(a[i] + b[i]);                     \
        } else if (op == TESS_MAX) {                                                               \
            for (int64_t i = 0; i < numel; i++) a[i] = b[i] > a[i] || is_nan(b[i]) ? b[i] : a[i];  \
        } else {                                                                                   \
            for (int64_t i = 0; i < numel; i++) a[i] = b[i] < a[i] || is_nan(b[i]) ? b[i] : a[i];  \
        }                                                                                          \
    } while (0)
#define NEVER_NAN(value) false

static void fold(void *total, const void *values, tess_dtype dtype, tess_reduce_op op,
                 int64_t numel) {
    if (op == TESS_SUM && dtype >= TESS_I8 && dtype <= TESS_I64) dtype += TESS_U8 - TESS_I8;
    switch (dtype) {
    case TESS_F32: FOLD(float, isnan); break;
    case TESS_F64: FOLD(double, isnan); break;
    case TESS_I8: FOLD(int8_t, NEVER_NAN); break;
    case TESS_I16: FOLD(int16_t, NEVER_NAN); break;
    case TESS_I32: FOLD(int32_t, NEVER_NAN); break;
    case TESS_I64: FOLD(int64_t, NEVER_NAN); break;
    case TESS_U16: FOLD(uint16_t, NEVER_NAN); break;
    case TESS_U32: FOLD(uint32_t, NEVER_NAN); break;
    case TESS_U64: FOLD(uint64_t, NEVER_NAN); break;
    default: FOLD(uint8_t, NEVER_NAN); break;
    }
}

static void reduce(void *dst, const void *const *sources, int32_t count, tess_dtype dtype,
                   tess_reduce_op op, int64_t numel) {
    if (count == 2 && op == TESS_SUM && dtype == TESS_F32) {
        add_pair(dst, sources, TESS_F32, numel);
        return;
    }
    if (count == 2 && op == TESS_SUM && dtype == TESS_BF16) {
        add_pair(dst, sources, TESS_BF16, numel);
        return;
    }
    const tess_dtype wide = dtype == TESS_BF16 || dtype == TESS_F16 ? TESS_F32 : dtype;
    _Alignas(64) char total[TESS_BLOCK_NUMEL * sizeof(double)];
    _Alignas(64) float widened[TESS_BLOCK_NUMEL];
    for (int64_t first = 0; first < numel; first += TESS_BLOCK_NUMEL) {
        const int64_t length = tess_min(TESS_BLOCK_NUMEL, numel - first);
        tess_host_cast(total, wide, tess_element(sources[0], dtype, first), dtype, length);
        for (int32_t source = 1; source < count; source++) {
            const void *values = tess_element(sources[source], dtype, first);
            if (wide != dtype) tess_host_cast(widened, wide, values, dtype, length);
            fold(total, wide != dtype ? widened : values, wide, op, length);
        }
        tess_host_cast(tess_element(dst, dtype, first), dtype, total, wide, length);
    }
}

SPECIALISED void map_words(float *restrict dst, uint32_t words[restrict 4][TESS_BLOCK_NUMEL / 4],
                           tess_random_kind kind, float a, float b, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const tess_philox_words block = {words[0][i], words[1][i], words[2][i], words[3][i]};
        const tess_random_quad quad = tess_random_map(kind, a, b, block);
        dst[4 * i] = quad.x;
        dst[4 * i + 1] = quad.y;
        dst[4 * i + 2] = quad.z;
        dst[4 * i + 3] = quad.w;
    }
}

__attribute__((flatten)) static void random_blocks(float *dst, const tess_random_args *args,
                                                   int64_t first_block, int64_t count) {
    uint32_t words[4][TESS_BLOCK_NUMEL / 4];
    const uint64_t seed = args->seed;
    const uint64_t draw = args->draw;
    for (int64_t i = 0; i < count; i++) {
        const tess_philox_words block = tess_philox(seed, draw, (uint64_t)(first_block + i));
        words[0][i] = block.x;
        words[1][i] = block.y;
        words[2][i] = block.z;
        words[3][i] = block.w;
    }
    if (args->kind == TESS_RANDOM_NORMAL) {
        map_words(dst, words, TESS_RANDOM_NORMAL, args->a, args->b, count);
    } else if (args->kind == TESS_RANDOM_UNIFORM) {
        map_words(dst, words, TESS_RANDOM_UNIFORM, args->a, args->b, count);
    } else {
        map_words(dst, words, TESS_RANDOM_BERNOULLI, args->a, args->b, count);
    }
}

static void adamw(const tess_adamw_item *item, const tess_adamw_factors *factors, int64_t begin,
                  int64_t end) {
    const tess_adamw_factors f = *factors;
    float *param = item->param;
    float *exp_avg = item->exp_avg;
    float *exp_avg_sq = item->exp_avg_sq;
    const float *grad = item->grad;
#pragma omp simd
    for (int64_t i = begin; i < end; i++) {
        const float g = grad[i] * f.grad_scale;
        const float m = exp_avg[i] + f.one_minus_beta1 * (g - exp_avg[i]);
        const float v = exp_avg_sq[i] * f.beta2 + f.one_minus_beta2 * g * g;
        const float denominator = sqrtf(v) * f.inverse_root_correction + f.eps;
        exp_avg[i] = m;
        exp_avg_sq[i] = v;
        param[i] = param[i] * f.decay - f.step_size * m / denominator;
    }
}

SPECIALISED void blend_as(tess_dtype dst_dtype, tess_dtype x_dtype, const tess_blend_args *args,
                          float y_factor, int64_t begin, int64_t end) {
    const tess_blend_args a = *args;
#pragma omp simd
    for (int64_t i = begin; i < end; i++) {
        store(a.dst, dst_dtype, i, a.x_factor * load(a.x, x_dtype, i) + y_factor * a.y[i]);
    }
}

static void blend(const tess_blend_args *args, float y_factor, int64_t begin, int64_t end) {
    if (args->x_dtype == TESS_F32) {
        FOR_DTYPE(args->dst_dtype, blend_as, TESS_F32, args, y_factor, begin, end);
    } else {
        FOR_DTYPE(args->dst_dtype, blend_as, TESS_BF16, args, y_factor, begin, end);
    }
}

SPECIALISED double power(float value, double p) {
    const double magnitude = fabs((double)value);
    if (p == 2) return magnitude * magnitude;
    return p == 1 ? magnitude : pow(magnitude, p);
}

SPECIALISED double sum_powers(const float *data, int64_t numel, double p) {
    double partial[LANES] = {0};
    int64_t i = 0;
    for (; i + LANES <= numel; i += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) partial[lane] += power(data[i + lane], p);
    }
    double total = 0;
    for (; i < numel; i++) total += power(data[i], p);
    for (int lane = 0; lane < LANES; lane++) total += partial[lane];
    return total;
}

/* Magnitudes order as their bits do, with NaN above infinity. */
static float largest_magnitude(const float *data, int64_t numel) {
    int32_t largest = 0;
    for (int64_t i = 0; i < numel; i++) {
        const int32_t bits = (int32_t)(tess_f32_bits(data[i]) & 0x7FFFFFFFU);
        largest = bits > largest ? bits : largest;
    }
    const float value = tess_f32_from_bits((uint32_t)largest);
    return isnan(value) ? INFINITY : value;
}

static double norm(const float *data, int64_t numel, double p) {
    if (isinf(p)) return largest_magnitude(data, numel);
    if (p == 2) return sum_powers(data, numel, 2);
    return p == 1 ? sum_powers(data, numel, 1) : sum_powers(data, numel, p);
}

static float max(const float *data, int64_t numel) {
    float partial[LANES];
    for (int lane = 0; lane < LANES; lane++) partial[lane] = -INFINITY;
    int64_t i = 0;
    for (; i + LANES <= numel; i += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            partial[lane] = data[i + lane] > partial[lane] ? data[i + lane] : partial[lane];
        }
    }
    float largest = -INFINITY;
    for (; i < numel; i++) largest = data[i] > largest ? data[i] : largest;
    for (int lane = 0; lane < LANES; lane++) {
        largest = partial[lane] > largest ? partial[lane] : largest;
    }
    return largest;
}

static float sum_exp(const float *data, int64_t numel, float shift) {
    float partial[LANES] = {0};
    int64_t i = 0;
    for (; i + LANES <= numel; i += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            partial[lane] += exp_nonpositive(data[i + lane] - shift);
        }
    }
    float total = 0;
    for (; i < numel; i++) total += exp_nonpositive(data[i] - shift);
    for (int lane = 0; lane < LANES; lane++) total += partial[lane];
    return total;
}

static void scaled_exp(float *dst, const float *src, int64_t numel, float shift, float factor) {
#pragma omp simd
    for (int64_t i = 0; i < numel; i++) dst[i] = factor * exp_nonpositive(src[i] - shift);
}

/* Magnitudes order like their bits, and a maximum of integers vectorises. */
SPECIALISED float absmax_of(tess_dtype dtype, const void *data, int64_t numel) {
    int32_t most = 0;
#pragma omp simd reduction(max : most)
    for (int64_t i = 0; i < numel; i++) {
        const int32_t bits = (int32_t)(tess_f32_bits(load(data, dtype, i)) & 0x7FFFFFFFU);
        const int32_t counted = bits > 0x7F800000 ? 0 : bits;
        most = counted > most ? counted : most;
    }
    return tess_f32_from_bits((uint32_t)most);
}

static float absmax(const void *data, tess_dtype dtype, int64_t numel) {
    return FOR_DTYPE(dtype, absmax_of, data, numel);
}

SPECIALISED void quantize_run(tess_dtype src_dtype, tess_dtype dtype, uint8_t *dst, const void *src,
                              int64_t numel, float factor) {
#pragma omp simd
    for (int64_t i = 0; i < numel; i++) {
        dst[i] = tess_float8_code(factor * load(src, src_dtype, i), dtype);
    }
}

static void quantize(uint8_t *dst, tess_dtype dtype, const void *src, tess_dtype src_dtype,
                     int64_t numel, float factor) {
    if (dtype == TESS_F8_E4M3) {
        FOR_DTYPE(src_dtype, quantize_run, TESS_F8_E4M3, dst, src, numel, factor);
    } else {
        FOR_DTYPE(src_dtype, quantize_run, TESS_F8_E5M2, dst, src, numel, factor);
    }
}

const tess_simd TESS_ISA_NAME(tess_simd) = {
    .copy = copy,
    .reduce = reduce,
    .scale = scale,
    .random = random_blocks,
    .adamw = adamw,
    .blend = blend,
    .norm = norm,
    .max = max,
    .sum_exp = sum_exp,
    .scaled_exp = scaled_exp,
    .absmax = absmax,
    .quantize = quantize,
};
