#include "tests/backend/cases.h"

#include <string.h>

/* More items than one launch takes on either back end. */
#define ITEMS 150

typedef struct parameter {
    buffer param, exp_avg, exp_avg_sq, grad, step;
} parameter;

static int64_t numel_of_item(int i) {
    const int64_t first[] = {70001, 0, 1, 4096, 1031};
    return i < (int)TESS_COUNT_OF(first) ? first[i] : i % 13;
}

static tess_adamw_item make_parameter(parameter *p, int i) {
    const int64_t numel = numel_of_item(i);
    const int64_t skew = i % 3;
    double *squares = noise_array(3, numel, 0.5);
    for (int64_t j = 0; j < numel; j++) squares[j] = 0.01 + squares[j] * squares[j];
    *p =
        (parameter){buffer_of_noise(TESS_F32, 10 + i, numel, skew),
                    buffer_of_noise(TESS_F32, 20 + i, numel, skew),
                    buffer_of(TESS_F32, squares, numel, i % 2 ? skew : 0),
                    buffer_of_noise(TESS_F32, 30 + i, numel, skew), buffer_of_one(TESS_I64, i * i)};
    return (tess_adamw_item){.param = p->param.data,
                             .exp_avg = p->exp_avg.data,
                             .exp_avg_sq = p->exp_avg_sq.data,
                             .grad = p->grad.data,
                             .numel = numel,
                             .step = p->step.data,
                             .lr = 0.01 + 0.001 * (i % 7),
                             .beta1 = 0.9,
                             .beta2 = i % 2 ? 0.999 : 0.95,
                             .eps = i % 4 ? 1e-8 : 0.1,
                             .weight_decay = i % 3 ? 0 : 0.5};
}

static void reference_step(parameter *p, const tess_adamw_item *item, double grad_scale) {
    const double step = ++p->step.values[0];
    const double correction1 = 1 - pow(item->beta1, step);
    const double correction2 = 1 - pow(item->beta2, step);
    for (int64_t i = 0; i < item->numel; i++) {
        const double g = p->grad.values[i] * grad_scale;
        const double m = item->beta1 * p->exp_avg.values[i] + (1 - item->beta1) * g;
        const double v = item->beta2 * p->exp_avg_sq.values[i] + (1 - item->beta2) * g * g;
        p->exp_avg.values[i] = m;
        p->exp_avg_sq.values[i] = v;
        p->param.values[i] *= 1 - item->lr * item->weight_decay;
        p->param.values[i] -= item->lr * (m / correction1) / (sqrt(v / correction2) + item->eps);
    }
}

static void expect_parameter(const parameter *p, double tolerance) {
    EXPECT_BUFFER(&p->param, p->param.values, tolerance, tolerance);
    EXPECT_BUFFER(&p->exp_avg, p->exp_avg.values, tolerance, tolerance);
    EXPECT_BUFFER(&p->exp_avg_sq, p->exp_avg_sq.values, tolerance, 0);
    EXPECT_BUFFER(&p->grad, p->grad.values, 0, 0);
    EXPECT_BUFFER(&p->step, p->step.values, 0, 0);
}

static void expect_copy(const tess_adamw_item *item) {
    const size_t bytes = (size_t)item->numel * sizeof(uint16_t);
    if (bytes == 0) return;
    void *expected = test_host(bytes);
    EXPECT_OK(tess_host_cast(expected, TESS_BF16, test_to_host(item->param, 2 * bytes), TESS_F32,
                             item->numel));
    EXPECT(memcmp(test_to_host(item->bf16_copy, bytes), expected, bytes) == 0);
}

void adamw_follows_the_reference(void **state) {
    parameter *parameters = test_host(ITEMS * sizeof *parameters);
    tess_adamw_item *items = test_host(ITEMS * sizeof *items);
    for (int i = 0; i < ITEMS; i++) items[i] = make_parameter(&parameters[i], i);
    for (int i = 0; i < ITEMS; i += 2) {
        items[i].bf16_copy = buffer_of_noise(TESS_BF16, 40, items[i].numel, i % 4 ? 1 : 0).data;
    }
    const buffer half = buffer_of_one(TESS_F32, 0.5);
    ALL_OK(kernels()->adamw(test_stream(), &(tess_adamw_args){NULL, 0, NULL}));
    ALL_OK(kernels()->adamw(test_stream(), &(tess_adamw_args){items, ITEMS, NULL}));
    ALL_OK(kernels()->adamw(test_stream(), &(tess_adamw_args){items, ITEMS, half.data}));
    for (int i = 0; i < ITEMS; i++) {
        const tess_adamw_item item = items[i];
        items[i] = (tess_adamw_item){0}; /* the back end has its own copy */
        reference_step(&parameters[i], &item, 1);
        reference_step(&parameters[i], &item, 0.5);
        if (item.bf16_copy) expect_copy(&item);
    }
    for (int i = 0; i < ITEMS; i++) expect_parameter(&parameters[i], 5e-7);
}

void adamw_skips_unused_items_and_a_nan_scale(void **state) {
    parameter unused, used;
    tess_adamw_item items[] = {make_parameter(&unused, 3), make_parameter(&used, 4)};
    items[0].used = buffer_of_one(TESS_F32, 0).data;
    items[1].used = buffer_of_one(TESS_F32, 0.25).data;
    const buffer not_a_number = buffer_of_one(TESS_F32, NAN);
    ALL_OK(kernels()->adamw(test_stream(), &(tess_adamw_args){items, 2, not_a_number.data}));
    expect_parameter(&used, 0);
    ALL_OK(kernels()->adamw(test_stream(), &(tess_adamw_args){items, 2, NULL}));
    reference_step(&used, &items[1], 1);
    expect_parameter(&used, 5e-7);
    expect_parameter(&unused, 0);
}

/* What an offloaded optimizer does: device to pinned memory, a host kernel, and back. */
void host_kernels_run_in_stream_order(void **state) {
    const buffer x = buffer_of_noise(TESS_F32, 1, 1031, 0);
    const size_t bytes = (size_t)x.numel * sizeof(float);
    void *pinned;
    ALL_OK(tess_memory_alloc(test_context(), TESS_MEMORY_PINNED, bytes, &pinned));
    const tess_cast_args twice = {pinned, pinned, TESS_F32, TESS_F32, x.numel, 2};
    EXPECT_OK(tess_op_copy(test_stream(), pinned, x.data, bytes));
    EXPECT_OK(tess_kernels(test_stream(), TESS_MEMORY_PINNED)->cast(test_stream(), &twice));
    EXPECT_OK(tess_op_copy(test_stream(), x.data, pinned, bytes));
    for (int64_t i = 0; i < x.numel; i++) x.values[i] *= 2;
    EXPECT_BUFFER(&x, x.values, 0, 0);
    tess_memory_free(test_context(), pinned);
}

static void check_norm(const tess_norm_item *items, int64_t count, double p, double expected) {
    const buffer total = buffer_of(TESS_F64, NULL, 1, 1);
    ALL_OK(kernels()->norm(test_stream(), &(tess_norm_args){items, count, p, total.data}));
    EXPECT_THAT(EXPECT_BUFFER(&total, &expected, 1e-6, 0), "for p = %g", p);
}

void norms_follow_the_reference(void **state) {
    const double orders[] = {2, 1, 3.5, INFINITY};
    double expected[TESS_COUNT_OF(orders)] = {0};
    tess_norm_item items[ITEMS];
    for (int i = 0; i < ITEMS; i++) {
        const int64_t numel = numel_of_item(i);
        const buffer x = buffer_of(TESS_F32, noise_array(i, numel, i == 77 ? 9 : 1), numel, i % 3);
        items[i] = (tess_norm_item){x.data, numel};
        for (int64_t j = 0; j < numel; j++) {
            for (int k = 0; k < 3; k++) expected[k] += pow(fabs(x.values[j]), orders[k]);
            expected[3] = fmax(expected[3], fabs(x.values[j]));
        }
    }
    for (size_t k = 0; k < TESS_COUNT_OF(orders); k++) {
        check_norm(items, ITEMS, orders[k], expected[k]);
        check_norm(NULL, 0, orders[k], 0);
    }
}

void norms_keep_nan_and_huge_values(void **state) {
    double *values = noise_array(1, 100, 1);
    values[41] = -0x1p100;
    const tess_norm_item huge = {buffer_of(TESS_F32, values, 100, 0).data, 100};
    check_norm(&huge, 1, 2, 0x1p200);
    values[17] = NAN;
    const tess_norm_item items[] = {{buffer_of(TESS_F32, values, 100, 0).data, 100}, huge};
    check_norm(items, 2, 2, NAN);
    check_norm(items, 2, INFINITY, INFINITY);
}

void blends_scale_round_and_skip(void **state) {
    enum { NUMEL = 70001, SKIPPED = 8, UNUSED = 9 };
    for (int choice = 0; choice <= UNUSED; choice++) {
        const tess_dtype dtype = choice & 1 ? TESS_BF16 : TESS_F32;
        const buffer dst = buffer_of_noise(dtype, 1, NUMEL, choice % 3);
        const buffer x = buffer_of_noise(choice & 2 ? TESS_BF16 : TESS_F32, 2, NUMEL, 0);
        const buffer y = buffer_of_noise(TESS_F32, 3, NUMEL, choice % 2);
        const tess_blend_args args = {dst.data,
                                      x.data,
                                      y.data,
                                      dtype,
                                      x.dtype,
                                      NUMEL,
                                      0.75F,
                                      -3,
                                      buffer_of_one(TESS_F32, 0.5).data,
                                      buffer_of_one(TESS_F32, choice == SKIPPED ? NAN : 7).data,
                                      buffer_of_one(TESS_F32, choice != UNUSED).data,
                                      buffer_of_one(TESS_F64, choice & 4 ? 0 : 2).data,
                                      0.25F};
        const double norm = choice & 4 ? 0.25 : rounded(TESS_BF16, sqrt(2));
        for (int i = 0; i < NUMEL && choice < SKIPPED; i++)
            dst.values[i] = 0.75 * x.values[i] - 1.5 * y.values[i] / norm;
        ALL_OK(kernels()->blend(test_stream(), &args));
        EXPECT_BUFFER(&dst, dst.values, rounding_error(dtype), 1e-6);
    }
}

void clip_gives_the_norm_and_scale(void **state) {
    const struct {
        double total, p, max_norm, norm, scale;
    } cases[] = {{25, 2, 1, 5, 1 / (5 + 1e-6)},
                 {25, 2, 6, 5, 1},
                 {25, 2, 0, 5, 1},
                 {27, 3, 1.5, 3, 1.5 / (3 + 1e-6)},
                 {4, INFINITY, 1, 4, 1 / (4 + 1e-6)},
                 {0, 2, 1, 0, 1},
                 {NAN, 2, 1, NAN, NAN},
                 {INFINITY, 2, 0, INFINITY, NAN}};
    for (size_t i = 0; i < TESS_COUNT_OF(cases); i++) {
        const buffer total = buffer_of_one(TESS_F64, cases[i].total);
        const buffer norm = buffer_of_one(TESS_F32, -1);
        const buffer scale = buffer_of_one(TESS_F32, -1);
        const tess_clip_args args = {total.data, cases[i].p, cases[i].max_norm, norm.data,
                                     scale.data};
        ALL_OK(kernels()->clip(test_stream(), &args));
        EXPECT_BUFFER(&norm, &cases[i].norm, 1e-7, 0);
        EXPECT_BUFFER(&scale, &cases[i].scale, 1e-7, 0);
    }
}
