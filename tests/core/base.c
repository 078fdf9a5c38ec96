/* Errors, option structs, shapes and conversions between element types. */
#include "dtensor/core/scalar.h"
#include "dtensor/core/util.h"
#include "tests/support/offline.h"

#include <math.h>

static void messages_nest_and_name_the_rank(void **state) {
    tess_error_set_rank(3);
    tess_error_set(TESS_ERR_IO, "disk %s", "full");
    assert_int_equal(tess_error_wrap(TESS_ERR_IO, "saving %s", "w"), TESS_ERR_IO);
    assert_int_equal(tess_error_wrap(TESS_OK, "not added"), TESS_OK);
    tess_error_set_rank(-1);
    assert_string_equal(tess_error_message(), "rank 3: saving w: disk full");
}

typedef struct old_opts {
    size_t struct_size;
    int64_t a;
} old_opts;

typedef struct new_opts {
    size_t struct_size;
    int64_t a, b;
} new_opts;

static void option_structs_grow_in_both_directions(void **state) {
    old_opts older = TESS_SIZED(old_opts, .a = 7);
    new_opts newer = {1, 1, 1};
    assert_ok(TESS_IMPORT(new_opts, &newer, &older));
    assert_true(newer.struct_size == sizeof newer && newer.a == 7 && newer.b == 0);
    newer.a = 8;
    assert_ok(TESS_IMPORT(old_opts, &older, &newer));
    assert_int_equal(older.a, 8);
    newer.b = 1;
    assert_error(TESS_IMPORT(old_opts, &older, &newer), TESS_ERR_UNSUPPORTED, "byte 16");
    assert_error(TESS_IMPORT(old_opts, &older, &(old_opts){0}), TESS_ERR_ARGUMENT, "its macro");
}

static void shapes_count_without_overflow(void **state) {
    const tess_shape big = TESS_SHAPE(19345706, 128), empty = TESS_SHAPE(3, 0), scalar = {0};
    const tess_shape huge = TESS_SHAPE(INT64_C(1) << 40, INT64_C(1) << 40, 0);
    assert_int_equal(tess_shape_numel(&big), 2476250368);
    assert_int_equal(tess_shape_numel(&empty), 0);
    assert_int_equal(tess_shape_numel(&scalar), 1);
    assert_string_equal(tess_shape_format(&scalar).text, "[]");
    assert_error(tess_shape_check(&huge, "w", NULL), TESS_ERR_ARGUMENT,
                 "w has shape [1099511627776");
    assert_error(tess_shape_check(&(tess_shape)TESS_SHAPE(2, -1), "w", NULL), TESS_ERR_ARGUMENT,
                 "[2, -1]");
}

static void dtype_names_round_trip(void **state) {
    tess_dtype parsed;
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        assert_ok(tess_dtype_parse(tess_dtype_name(dtype), &parsed));
        assert_int_equal(parsed, dtype);
    }
    assert_error(tess_dtype_parse("half", &parsed), TESS_ERR_ARGUMENT, "'half'");
}

typedef struct small_float {
    tess_dtype dtype;
    int mantissa, bias;
    uint32_t largest, sign; /* the largest finite code; the next one is what overflow gives */
} small_float;

/* The value of a code by the definition of the format. */
static double value_of(const small_float *f, uint32_t code) {
    const int exponent = (int)(code >> f->mantissa);
    const double fraction = code & ((1U << f->mantissa) - 1);
    return exponent ? ldexp(fraction + (1 << f->mantissa), exponent - f->bias - f->mantissa)
                    : ldexp(fraction, 1 - f->bias - f->mantissa);
}

static uint32_t narrow(const small_float *f, float value) {
    uint16_t code = 0;
    assert_ok(tess_host_cast(&code, f->dtype, &value, TESS_F32, 1));
    return code;
}

static float widen(const small_float *f, uint32_t code) {
    float value = 0;
    assert_ok(tess_host_cast(&value, TESS_F32, &code, f->dtype, 1));
    return value;
}

static void every_small_float_rounds_to_nearest_even(void **state) {
    const small_float formats[] = {{TESS_BF16, 7, 127, 0x7F7F, 0x8000},
                                   {TESS_F16, 10, 15, 0x7BFF, 0x8000},
                                   {TESS_F8_E5M2, 2, 15, 0x7B, 0x80},
                                   {TESS_F8_E4M3, 3, 7, 0x7E, 0x80}};
    for (const small_float *f = formats; f < formats + 4; f++) {
        for (uint32_t code = 0; code <= f->largest; code++) {
            const float value = (float)value_of(f, code);
            const float tie = (float)((value_of(f, code) + value_of(f, code + 1)) / 2);
            assert_true(widen(f, code) == value && widen(f, code | f->sign) == -value);
            assert_int_equal(narrow(f, -value), code | f->sign);
            assert_int_equal(narrow(f, nextafterf(tie, 0)), code);
            assert_int_equal(narrow(f, tie), code + (code & 1));
            assert_int_equal(narrow(f, nextafterf(tie, INFINITY)), code + 1);
        }
        assert_true(isnan(widen(f, narrow(f, tess_f32_from_bits(0x7F800001)))));
        const float overflow = widen(f, narrow(f, INFINITY));
        assert_true(f->dtype == TESS_F8_E4M3 ? isnan(overflow) : overflow == INFINITY);
    }
}

static void long_unaligned_runs_convert_like_single_elements(void **state) {
    enum { N = 203 };
    float values[N];
    char from[8 * N + 1], to[8 * N + 1], one[8];
    for (int i = 0; i < N; i++) values[i] = (float)(i - 100) * 1.37F;
    for (tess_dtype src = TESS_F32; src <= TESS_BOOL; src++) {
        assert_ok(tess_host_cast(from + 1, src, values, TESS_F32, N));
        for (tess_dtype dst = TESS_F32; dst <= TESS_BOOL; dst++) {
            assert_ok(tess_host_cast(to + 1, dst, from + 1, src, N));
            for (size_t i = 0; i < N; i++) {
                assert_ok(tess_host_cast(one, dst, from + 1 + i * tess_dtype_bytes(src), src, 1));
                assert_memory_equal(one, to + 1 + i * tess_dtype_bytes(dst), tess_dtype_bytes(dst));
            }
        }
    }
}

static void integers_saturate_and_keep_all_their_bits(void **state) {
    const double values[] = {-2.9, 300, NAN, -1e30};
    int8_t small[4];
    assert_ok(tess_host_cast(small, TESS_I8, values, TESS_F64, 4));
    assert_memory_equal(small, ((int8_t[]){-2, 127, 0, -128}), sizeof small);
    const int64_t wide[] = {INT64_MAX - 1, -5};
    uint64_t unsigned_wide[2];
    assert_ok(tess_host_cast(unsigned_wide, TESS_U64, wide, TESS_I64, 2));
    assert_true(unsigned_wide[0] == INT64_MAX - 1 && unsigned_wide[1] == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_nest_and_name_the_rank),
        cmocka_unit_test(option_structs_grow_in_both_directions),
        cmocka_unit_test(shapes_count_without_overflow),
        cmocka_unit_test(dtype_names_round_trip),
        cmocka_unit_test(every_small_float_rounds_to_nearest_even),
        cmocka_unit_test(long_unaligned_runs_convert_like_single_elements),
        cmocka_unit_test(integers_saturate_and_keep_all_their_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
