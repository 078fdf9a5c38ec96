/* One linear layer in each of its forms: in chunks, transposed, with padded rows, and in fp8. The
 * values are small whole numbers, so every result is exact. */
#include "tests/dtensor/matrix.h"
#include "tests/standin/include/standin.h"

#include <math.h>

enum { WIDTH = 5, FEATURES = 7, MAX_TOKENS = 23, WIDE = 32 };

typedef struct form {
    bool row, transposed, padded, add;
    tess_dtype dtype, result_dtype;
    int64_t tokens;
    tess_tp *tp;
    bool float8, saves;
    bool wide; /* every rank's sizes suit cuBLASLt */
} form;

static int64_t features_of(const form *f) {
    return f->wide ? 16 * test_size() : FEATURES;
}

static matrix times(matrix m, double factor) {
    const matrix scaled = zeros(m.rows, m.columns);
    for (int64_t i = 0; i < m.rows * m.columns; i++) scaled.items[i] = factor * m.items[i];
    return scaled;
}

/* From -1 to 1. */
static matrix whole_numbers(uint64_t seed, int64_t rows, int64_t columns) {
    const matrix m = seeded(seed, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++) m.items[i] = round(m.items[i]);
    return m;
}

/* Columns [first, first + count), and NaN where there are none. */
static matrix some_columns(matrix m, int64_t first, int64_t count) {
    const matrix part = zeros(m.rows, count);
    for (int64_t i = 0; i < m.rows * count; i++) {
        const int64_t column = first + i % count;
        part.items[i] = column < m.columns ? *at(m, i / count, column) : NAN;
    }
    return part;
}

static matrix share_of(const form *f, bool residual, matrix m) {
    const tess_span own = tess_chunk(features_of(f), test_size(), test_rank());
    return residual ? residual_share(f->tp, m) : some_columns(m, own.begin, own.end - own.begin);
}

/* A tensor that is to hold `expected`, with the memory behind it. */
typedef struct buffer {
    tess_tensor tensor, memory;
    matrix expected;
} buffer;

static buffer holding(matrix m, tess_dtype dtype, bool padded) {
    const int64_t multiple = padded ? 16 / (int64_t)tess_dtype_bytes(dtype) : 1;
    buffer b = {.memory = upload(some_columns(m, 0, tess_round_up(m.columns, multiple)), dtype),
                .expected = m};
    b.tensor = b.memory;
    b.tensor.shape.dims[1] = m.columns;
    return b;
}

/* A result that is overwritten starts as NaN. */
static buffer awaiting(const form *f, matrix earlier, matrix term, bool padded) {
    for (int64_t i = 0; !f->add && i < term.rows * term.columns; i++) earlier.items[i] = NAN;
    buffer b = holding(earlier, f->result_dtype, padded);
    b.expected = f->add ? plus(earlier, term) : term;
    return b;
}

static buffer awaiting_activation(const form *f, bool residual, matrix term) {
    const matrix earlier = whole_numbers(9, term.rows, term.columns);
    return awaiting(f, share_of(f, residual, earlier), share_of(f, residual, term), f->padded);
}

static buffer awaiting_grad(const form *f, const tess_dtensor *param, matrix term) {
    const matrix earlier = whole_numbers(9, term.rows, term.columns);
    return awaiting(f, param_share(param, earlier), param_share(param, term), false);
}

static void expect_held(const form *f, const buffer *b, const char *what) {
    const matrix found = download(&b->memory, b->expected.rows), wanted = b->expected;
    for (int64_t i = 0; i < wanted.rows * wanted.columns; i++) {
        const double value = *at(found, i / wanted.columns, i % wanted.columns);
        if (EXPECT_THAT(value == wanted.items[i],
                        "%s[%" PRId64 "] is %g, not %g (row %d, transposed %d, padded %d, add %d, "
                        "%" PRId64 " tokens)",
                        what, i, value, wanted.items[i], f->row, f->transposed, f->padded, f->add,
                        f->tokens)) {
            continue;
        }
        return;
    }
}

static void make_params(const form *f, matrix stored, matrix b, tess_dtensor **params) {
    static const tess_tp_style styles[2][2] = {{TESS_TP_COLUMN, TESS_TP_COLUMN_TRANSPOSED},
                                               {TESS_TP_ROW, TESS_TP_ROW_TRANSPOSED}};
    const tess_tp_param named[] = {{"l.weight", TESS_SHAPE(stored.rows, stored.columns)},
                                   {"l.bias", TESS_SHAPE(b.columns)}};
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_tp_plan_create(&(tess_tp_rule){"l", styles[f->row][f->transposed]}, 1, named, 2,
                               &plan));
    if (f->float8) {
        params[0] = planned_param(plan, 0, f->tp, TESS_F8_E4M3, times(stored, 256));
        ALL_OK(tess_dtensor_bind_absmax(params[0], test_to_device(&(float){1}, sizeof(float))));
    } else {
        params[0] = planned_param(plan, 0, f->tp, f->dtype, stored);
    }
    params[1] = planned_param(plan, 1, f->tp, f->dtype, b);
    tess_tp_plan_release(&plan);
}

/* Exactly as much as is asked for, so that the stand-in sees an overrun. */
static void give_workspace(const form *f, tess_tp_linear *args) {
    const tess_tensor *weight = tess_dtensor_local(args->weight);
    const int64_t *input = args->input->shape.dims, outputs = args->output.tensor->shape.dims[1];
    const int64_t bytes =
        f->float8 ? (int64_t)tess_tp_float8_workspace_bytes(f->tokens, input[1], outputs)
                  : tess_max((int64_t)tess_tp_linear_workspace_bytes(test_device(), weight),
                             (int64_t)tess_tp_linear_workspace_bytes(test_device(),
                                                                     args->weight_grad.tensor));
    args->workspace = device_tensor((tess_shape)TESS_SHAPE(bytes), TESS_U8, NULL).data;
    args->workspace_bytes = (size_t)bytes;
    if (f->saves)
        args->saved = test_to_device(NULL, tess_tp_float8_saved_bytes(input[0], input[1]));
}

static void run_passes(const form *f, tess_tp_linear args) {
    const standin_counters before = standin_count ? standin_count() : (standin_counters){0};
    EXPECT_OK((f->row ? tess_tp_row_forward : tess_tp_column_forward)(f->tp, &args));
    if (f->saves) args.input = NULL;
    EXPECT_OK(
        tess_op_fill(test_stream(), args.workspace, TESS_U8, (int64_t)args.workspace_bytes, 255));
    EXPECT_OK((f->row ? tess_tp_row_backward : tess_tp_column_backward)(f->tp, &args));
    if (!standin_count || f->tokens == 0) return;
    const standin_counters after = standin_count();
    if (!f->float8) EXPECT((after.misaligned_products == before.misaligned_products) == f->padded);
    if (f->wide) {
        EXPECT(after.float8_products - before.float8_products == after.products - before.products);
    }
}

static void check_form(const form *f) {
    const int64_t width = f->wide ? WIDE : WIDTH, features = features_of(f);
    const int64_t inputs = f->row ? features : width, outputs = f->row ? width : features;
    const matrix w = whole_numbers(1, outputs, inputs), b = whole_numbers(2, 1, outputs);
    const matrix x = whole_numbers(3, f->tokens, inputs), dy = whole_numbers(4, f->tokens, outputs);
    const matrix dw = product(transposed(dy), x);
    tess_dtensor *params[2];
    make_params(f, f->transposed ? transposed(w) : w, b, params);
    /* In e4m3 the first rounds to x. The second rounds to dy in e5m2 alone. */
    const matrix given_x = times(x, f->float8 ? 1 + 0x1p-5 : 1);
    const matrix given_dy = times(dy, f->float8 ? 1.125 : 1);
    const buffer input = holding(share_of(f, !f->row, given_x), f->dtype, f->padded);
    const buffer output_grad = holding(share_of(f, f->row, given_dy), f->dtype, f->padded);
    const buffer output = awaiting_activation(f, f->row, plus(product(x, transposed(w)), b));
    const buffer input_grad = awaiting_activation(f, !f->row, product(dy, w));
    const buffer weight_grad = awaiting_grad(f, params[0], f->transposed ? transposed(dw) : dw);
    const buffer bias_grad = awaiting_grad(f, params[1], column_sums(given_dy));
    tess_tp_linear args =
        TESS_TP_LINEAR(.weight = params[0], .bias = params[1], .input = &input.tensor,
                       .output = {&output.tensor, f->add}, .output_grad = &output_grad.tensor,
                       .input_grad = {&input_grad.tensor, f->add},
                       .weight_grad = {&weight_grad.tensor, f->add},
                       .bias_grad = {&bias_grad.tensor, f->add}, .padded = f->padded);
    give_workspace(f, &args);
    run_passes(f, args);
    expect_held(f, &input_grad, "input_grad");
    expect_held(f, &output, "output");
    expect_held(f, &weight_grad, "weight_grad");
    expect_held(f, &bias_grad, "bias_grad");
    tess_dtensor_release(&params[0]);
    tess_dtensor_release(&params[1]);
}

static tess_tp *make_tp(bool sequence_parallel, int64_t chunks) {
    const tess_tp_opts opts = TESS_TP_OPTS(.sequence_parallel = sequence_parallel, .chunks = chunks,
                                           .max_tokens = MAX_TOKENS, .max_width = WIDE);
    tess_tp *tp = NULL;
    ALL_OK(tess_tp_create(test_mesh(1, test_size()), "tp", &opts, &tp));
    return tp;
}

static void every_form_is_exact(void **state) {
    for (int setting = 0; setting < 4; setting++) {
        tess_tp *tp = make_tp(setting & 1, setting & 2 ? 3 : 1);
        for (int i = 0; i < 16; i++) {
            const int types = (i + i / 4 + setting) % 3;
            check_form(&(form){i & 1, i & 2, i & 4, i & 8, types ? TESS_BF16 : TESS_F32,
                               types == 1 ? TESS_BF16 : TESS_F32, MAX_TOKENS, tp});
        }
        tess_tp_release(&tp);
    }
}

static void fp8_rounds_each_operand_to_its_type(void **state) {
    for (int setting = 0; setting < 4; setting++) {
        tess_tp *tp = make_tp(setting & 1, setting & 2 ? 3 : 1);
        for (int i = 0; i < 16; i++) {
            const int mix = i + i / 4 + setting;
            const int64_t tokens = i % 5 < 3 ? MAX_TOKENS : 2 * (i % 5 - 3);
            check_form(&(form){i & 1, i & 2, mix & 1, mix & 2, mix % 3 ? TESS_BF16 : TESS_F32,
                               mix % 3 == 1 ? TESS_BF16 : TESS_F32, tokens, tp, true, i & 4,
                               i & 8});
        }
        tess_tp_release(&tp);
    }
}

static void fp8_says_what_it_lacks(void **state) {
    const form f = {.dtype = TESS_F32, .tokens = 2, .tp = make_tp(false, 1), .float8 = true};
    tess_dtensor *params[2];
    make_params(&f, zeros(FEATURES, WIDTH), zeros(1, FEATURES), params);
    tess_tensor x = upload(zeros(2, WIDTH), TESS_F32);
    const tess_tensor y = upload(share_of(&f, false, zeros(2, FEATURES)), TESS_F32);
    const tess_tp_linear args = TESS_TP_LINEAR(.weight = params[0], .input = &x, .output = {&y});
    EXPECT_ERROR(tess_tp_column_forward(f.tp, &args), TESS_ERR_ARGUMENT, "needs a workspace of");
    EXPECT_OK(tess_dtensor_bind_absmax(params[0], NULL));
    EXPECT_ERROR(tess_tp_column_forward(f.tp, &args), TESS_ERR_ARGUMENT, "and a scale from");
    x.dtype = TESS_F16;
    EXPECT_ERROR(tess_tp_column_forward(f.tp, &args), TESS_ERR_ARGUMENT, "activations, not f16");
    EXPECT_ERROR(tess_dtensor_bind_absmax(params[1], x.data), TESS_ERR_ARGUMENT, "this one is f32");
    tess_dtensor_release(&params[0]);
    tess_dtensor_release(&params[1]);
    tess_tp_release(&(tess_tp *){f.tp});
}

/* The last ranks' tokens end within a chunk, between two, and before the first. */
static void chunks_take_any_number_of_tokens(void **state) {
    static const int64_t counts[] = {0, 1, 2, 5, 7, 9, 12, 13, 17};
    for (int sequence = 0; sequence < 2; sequence++) {
        tess_tp *tp = make_tp(sequence, 3);
        for (int i = 0; i < 2 * (int)TESS_COUNT_OF(counts); i++) {
            check_form(&(form){i & 1, false, i & 2, i & 4, TESS_F32, TESS_F32, counts[i / 2], tp});
        }
        tess_tp_release(&tp);
    }
}

static void chunks_add_collectives_but_no_traffic(void **state) {
    for (int i = 0; i < 4; i++) {
        const bool sequence = i & 1, row = i & 2;
        int64_t bytes[2], collectives[2];
        for (int chunked = 0; chunked < 2; chunked++) {
            tess_tp *tp = make_tp(sequence, chunked ? 3 : 1);
            const tess_group *group = tess_mesh_group(tess_tp_mesh(tp));
            bytes[chunked] = -tess_group_received_bytes(group);
            collectives[chunked] = -current_stats().collectives;
            check_form(&(form){row, false, false, false, TESS_F32, TESS_F32, 18, tp});
            bytes[chunked] += tess_group_received_bytes(group);
            collectives[chunked] += current_stats().collectives;
            tess_tp_release(&tp);
        }
        EXPECT(bytes[1] == bytes[0]);
        EXPECT(collectives[1] - collectives[0] == (test_size() == 1 ? 0 : sequence ? 4 : 2));
    }
}

static void only_misaligned_matrices_on_a_gpu_need_workspace(void **state) {
    static _Alignas(16) char memory[32];
    tess_tensor m = {NULL, TESS_BF16, TESS_MEMORY_DEVICE, TESS_SHAPE(3, 8)};
    EXPECT(tess_tp_linear_workspace_bytes(TESS_DEVICE_CUDA, &m) == 0);
    m.data = memory + 2;
    EXPECT(tess_tp_linear_workspace_bytes(TESS_DEVICE_CUDA, &m) == 3 * 16);
    m.shape.dims[1] = 9;
    EXPECT(tess_tp_linear_workspace_bytes(TESS_DEVICE_CUDA, &m) == 3 * 32);
    EXPECT(tess_tp_linear_workspace_bytes(TESS_DEVICE_CPU, &m) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(every_form_is_exact),
        RANK_TEST(fp8_rounds_each_operand_to_its_type),
        RANK_TEST(fp8_says_what_it_lacks),
        RANK_TEST(chunks_take_any_number_of_tokens),
        RANK_TEST(chunks_add_collectives_but_no_traffic),
        RANK_TEST(only_misaligned_matrices_on_a_gpu_need_workspace),
    };
    return RUN_RANK_TESTS(tests);
}
