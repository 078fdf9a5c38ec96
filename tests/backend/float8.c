/* Rounding to 8-bit floats and multiplying them, against f64 references. */
#include "dtensor/runtime/float8.h"

#include "tests/backend/buffers.h"

#include <stdlib.h>

static const tess_dtype types[] = {TESS_F8_E4M3, TESS_F8_E5M2};

static double scale_for(double absmax, tess_dtype dtype) {
    double scale = 0x1p-60;
    while (absmax / scale > (dtype == TESS_F8_E4M3 ? 448 : 57344)) scale *= 2;
    return scale;
}

static double nearest(double value, tess_dtype dtype) {
    if (value == 0 || isnan(value)) return value;
    const int exponent = ilogb(value);
    const double step = dtype == TESS_F8_E4M3 ? ldexp(1, (exponent < -6 ? -6 : exponent) - 3)
                                              : ldexp(1, (exponent < -14 ? -14 : exponent) - 2);
    return nearbyint(value / step) * step;
}

/* Magnitudes over 40 binades, with huge ones between the rows. */
static buffer wide_noise(tess_dtype dtype, int64_t rows, int64_t width, int64_t stride, bool skewed,
                         double *absmax) {
    double *values = noise_array(rows + width, rows * stride, 3);
    *absmax = 0;
    for (int64_t i = 0; i < rows * stride; i++) {
        values[i] = i % stride < width ? rounded(dtype, ldexp(values[i], (int)(i % 40) - 36)) : 1e9;
        if (i % 101 == 100) values[i] = NAN;
        if (i % stride < width) *absmax = fmax(*absmax, fabs(values[i]));
    }
    return buffer_of(dtype, values, rows * stride, skewed);
}

static void check_layouts(tess_dtype from, tess_dtype to, int64_t rows, int64_t width,
                          bool skewed) {
    const int64_t stride = tess_float8_stride(width) + skewed, down = tess_float8_stride(rows);
    double largest = 0;
    const buffer src = wide_noise(from, rows, width, stride, skewed, &largest);
    const buffer absmax = buffer_of_one(TESS_F32, 0), scale = buffer_of(TESS_F32, NULL, 1, 0);
    const buffer plain = buffer_of(to, NULL, rows * stride, skewed),
                 alone = buffer_of(to, NULL, rows * stride, skewed),
                 transposed = buffer_of(to, NULL, width * down, 0),
                 again = buffer_of(to, NULL, width * down, 0),
                 back = buffer_of(TESS_BF16, NULL, rows * stride, skewed);
    tess_float8_args args = {src.data, plain.data,      from,        to,        rows, width, stride,
                             stride,   transposed.data, absmax.data, scale.data};
    EXPECT_OK(kernels()->absmax(test_stream(), &args));
    EXPECT_OK(kernels()->quantize(test_stream(), &args));
    args.dst = alone.data, args.transposed = NULL;
    EXPECT_OK(kernels()->quantize(test_stream(), &args));
    args.src = plain.data, args.src_dtype = to, args.dst = NULL, args.transposed = again.data;
    EXPECT_OK(kernels()->quantize(test_stream(), &args));
    args.dst = back.data;
    EXPECT_OK(kernels()->dequantize(test_stream(), &args));

    const double factor = scale_for(largest, to);
    double *by_column = test_host(transposed.numel * sizeof(double));
    for (int64_t i = 0; i < rows * width; i++) {
        const int64_t at = i / width * stride + i % width;
        plain.values[at] = nearest(src.values[at] / factor, to);
        by_column[i % width * down + i / width] = plain.values[at];
        back.values[at] = plain.values[at] * factor;
    }
    EXPECT_BUFFER(&absmax, &largest, 0, 0);
    EXPECT_BUFFER(&scale, &factor, 0, 0);
    EXPECT_BUFFER(&plain, plain.values, 0, 0);
    EXPECT_BUFFER(&alone, plain.values, 0, 0);
    EXPECT_BUFFER(&transposed, by_column, 0, 0);
    EXPECT_BUFFER(&again, by_column, 0, 0);
    ALL_PASSED(EXPECT_BUFFER(&back, back.values, 0, 0));
}

static void one_pass_gives_both_layouts(void **state) {
    const int64_t shapes[][2] = {{0, 16}, {5, 0}, {1, 1}, {7, 13}, {32, 64}, {133, 139}, {3, 2100}};
    for (size_t i = 0; i < 8 * TESS_COUNT_OF(shapes); i++) {
        check_layouts(i & 1 ? TESS_BF16 : TESS_F32, types[i >> 1 & 1], shapes[i / 8][0],
                      shapes[i / 8][1], i & 4);
    }
}

static void expect_codes(tess_dtype dtype, double largest, const double *values,
                         const double *codes) {
    const buffer src = buffer_of(TESS_F32, values, 3, 1), dst = buffer_of(dtype, NULL, 3, 1);
    const buffer absmax = buffer_of_one(TESS_F32, largest);
    if (largest == 0) EXPECT_OK(tess_op_absmax(test_stream(), absmax.data, src.data, TESS_F32, 3));
    EXPECT_OK(tess_op_quantize(test_stream(), dst.data, dtype, src.data, TESS_F32, 3, absmax.data));
    EXPECT_BUFFER(&dst, codes, 0, 0);
}
#define THREE(...) ((const double[]){__VA_ARGS__})

static void scales_fill_the_range_and_hide_no_overflow(void **state) {
    expect_codes(TESS_F8_E4M3, 0, THREE(-448, 17, 19), THREE(-448, 16, 20));
    expect_codes(TESS_F8_E4M3, 0, THREE(448.0001, 1, 0), THREE(224, 0.5, 0));
    expect_codes(TESS_F8_E5M2, 0, THREE(1.75, -1, 0x1p-31), THREE(57344, -32768, 0x1p-16));
    expect_codes(TESS_F8_E4M3, 0, THREE(0x1.fp127, 0x1p120, 1), THREE(256, 1, 0));
    for (int i = 0; i < 2; i++) {
        expect_codes(types[i], 0, THREE(0, 0x1p-60, 0), THREE(0, 1, 0));
        expect_codes(types[i], 0, THREE(1, -INFINITY, 0), THREE(NAN, NAN, NAN));
    }
    expect_codes(TESS_F8_E4M3, 448, THREE(1e9, -500, NAN), THREE(448, -448, NAN));
    expect_codes(TESS_F8_E5M2, 57344, THREE(1e9, -65000, NAN), THREE(57344, -57344, NAN));

    float *data = buffer_of_one(TESS_F32, 1).data;
    EXPECT_ERROR(tess_op_absmax(test_stream(), data, data, TESS_F16, 1), TESS_ERR_ARGUMENT, "f16");
    EXPECT_ERROR(tess_op_absmax(test_stream(), NULL, data, TESS_F32, 1), TESS_ERR_ARGUMENT, "NULL");
    EXPECT_ERROR(tess_op_quantize(test_stream(), data, TESS_I8, data, TESS_F32, 1, data),
                 TESS_ERR_ARGUMENT, "i8 is no 8-bit float");
}

/* Whole numbers, whose products every accumulator sums exactly. */
static buffer small_codes(tess_dtype dtype, int64_t numel) {
    double *values = noise_array(dtype + numel, numel, 2);
    for (int64_t i = 0; i < numel; i++) values[i] = round(values[i]);
    return buffer_of(dtype, values, numel, 0);
}

static bool has_float8_units(void) {
    const char *gpu = strstr(tess_context_describe(test_context()), "sm_");
    return gpu && strtol(gpu + 3, NULL, 10) >= 89 && !getenv("STANDIN_FLOAT8");
}

static void check_product(const int64_t *shape, int form) {
    const int64_t m = shape[0], n = shape[1], k = shape[2], stride = tess_float8_stride(k);
    const bool add = form & 1;
    const buffer a = small_codes(types[form / 4 == 1], 2 * m * stride),
                 b = small_codes(types[form / 4 == 2], n * stride),
                 c = small_codes(form & 2 ? TESS_BF16 : TESS_F32, 2 * m * n);
    const tess_float8_gemm product = {
        TESS_GEMM(.m = m, .n = n, .k = k, .a = {a.data, a.dtype, false, stride, m * stride},
                  .b = {b.data, b.dtype, true, stride}, .c = {c.data, c.dtype, false, n, m * n},
                  .batch = 2, .accumulate = add),
        test_to_device(&(float){0x1p-20F}, sizeof(float)),
        test_to_device(&(float){0x1p21F}, sizeof(float)), form < 4};
    void *workspace = buffer_of(TESS_U8, NULL, tess_float8_gemm_bytes(m, n, k), 0).data;
    EXPECT_OK(tess_float8_multiply(test_stream(), &product, workspace));
    for (int64_t i = 0; i < c.numel; i++) {
        double sum = add ? c.values[i] : 0;
        for (int64_t j = 0; j < k; j++) {
            sum += 2 * a.values[i / n * stride + j] * b.values[i % n * stride + j];
        }
        c.values[i] = rounded(c.dtype, sum);
    }
    EXPECT_BUFFER(&c, c.values, 0, 0);

    bool done = false;
    if (test_device() != TESS_DEVICE_CUDA || m * n * k == 0) return;
    EXPECT_OK(kernels()->float8_gemm(test_stream(), &product, &done));
    const bool fits = k % 16 == 0 && n * tess_dtype_bytes(c.dtype) % 16 == 0;
    EXPECT_THAT(done == (fits && has_float8_units()),
                "cuBLASLt %s %" PRId64 " x %" PRId64 " x %" PRId64 " in form %d",
                done ? "took" : "refused", m, n, k, form);
}

static void products_are_the_same_with_fp8_units_and_without(void **state) {
    const int64_t shapes[][3] = {{0, 8, 16},  {3, 0, 16},   {3, 8, 0},    {5, 7, 9},
                                 {3, 16, 32}, {25, 36, 48}, {32, 16, 40}, {48, 40, 64}};
    for (size_t i = 0; i < 12 * TESS_COUNT_OF(shapes); i++)
        check_product(shapes[i / 12], (int)(i % 12));
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(one_pass_gives_both_layouts),
                                       RANK_TEST(scales_fill_the_range_and_hide_no_overflow),
                                       RANK_TEST(products_are_the_same_with_fp8_units_and_without)};
    return RUN_RANK_TESTS(tests);
}
