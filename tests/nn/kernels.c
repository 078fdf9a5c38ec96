/* The layers' kernels against f64 references. */
#include "tests/nn/kernels.h"

void for_each_variant(void (*check)(variant)) {
    const tess_nn_kernels *const cpu[] = {&tess_nn_cpu_baseline, &tess_nn_cpu_avx2,
                                          &tess_nn_cpu_avx512};
    const bool cuda = test_device() == TESS_DEVICE_CUDA;
    for (int isa = 0; isa <= (cuda ? 0 : (int)tess_cpu_best_isa()); isa++) {
        /* Only CUDA's kernels look at alignment. */
        for (int form = 0; form < (cuda ? 4 : 2); form++) {
            check((variant){cuda ? &tess_nn_cuda : cpu[isa], form % 2 ? TESS_BF16 : TESS_F32,
                            !cuda || form >= 2});
        }
    }
}

matrix matrix_of(variant v, int64_t rows, int64_t columns, double spread) {
    static uint64_t seed;
    const int64_t stride = tess_round_up(columns, 8) + (v.skewed ? 3 : 8);
    double *values = noise_array(++seed, rows * stride, spread);
    for (int64_t i = 0; i < rows * stride; i++) {
        if (i % stride >= columns) values[i] = NAN;
    }
    const buffer b = buffer_of(v.dtype, values, rows * stride, v.skewed);
    return (matrix){b, {b.data, stride}};
}

double rounding_of(const buffer *b) {
    return b->dtype == TESS_BF16 ? 0x1p-8 : 0x1p-22;
}

double largest_of(const buffer *b) {
    double largest = 0;
    for (int64_t i = 0; i < b->numel; i++) largest = fmax(largest, fabs(b->values[i]));
    return largest;
}

/* `absmax` is exactly the largest magnitude that a kernel has written to `m`. */
static void expect_absmax(const buffer *absmax, const matrix *m) {
    buffer written = m->buffer;
    written.values = buffer_read(&m->buffer);
    EXPECT_BUFFER(absmax, &(double){largest_of(&written)}, 0, 0);
}

#define EPS 0.0078125

typedef struct norm_case {
    int64_t tokens, groups, width;
    bool centred, extras; /* extras: a residual, a copy, an offset, and gradients that accumulate */
} norm_case;

typedef struct norm_data {
    norm_case c;
    matrix x, y, residual, copy, dy, dx, again;
    buffer weight, bias, dweight, dbias, stats;
    tess_nn_norm_args args;
} norm_data;

static norm_data make_norm(variant v, norm_case c) {
    const int64_t columns = c.groups * c.width, runs = c.tokens * c.groups;
    norm_data d = {c,
                   matrix_of(v, c.tokens, columns, c.width == 1 ? 0.1 : 2),
                   matrix_of(v, c.tokens, columns, NAN),
                   matrix_of(v, c.tokens, columns, 1),
                   matrix_of(v, c.tokens, columns, NAN),
                   matrix_of(v, c.tokens, columns, 1)};
    /* The results of backward take the places of its inputs, or have their own. */
    d.dx = c.extras ? d.residual : matrix_of(v, c.tokens, columns, NAN);
    d.again = c.extras ? d.dy : matrix_of(v, c.tokens, columns, NAN);
    d.weight = buffer_of_noise(v.dtype, 1, c.width, v.skewed);
    d.bias = buffer_of_noise(v.dtype, 2, c.width, v.skewed);
    const tess_dtype grad_dtype = c.extras ? TESS_F32 : v.dtype;
    d.dweight = buffer_of(grad_dtype, c.extras ? noise_array(3, c.width, 1) : NULL, c.width, 1);
    d.dbias = buffer_of(grad_dtype, c.extras ? noise_array(4, c.width, 1) : NULL, c.width, 0);
    d.stats = buffer_of(TESS_F32, NULL, 2 * runs, 0);
    const int64_t bytes = tess_norm_workspace_bytes(test_device(), runs, c.width);
    d.args = (tess_nn_norm_args){.dtype = v.dtype,
                                 .grad_dtype = grad_dtype,
                                 .centred = c.centred,
                                 .accumulate_dweight = c.extras,
                                 .accumulate_dbias = c.extras,
                                 .eps = EPS,
                                 .weight_offset = c.extras,
                                 .tokens = c.tokens,
                                 .groups = c.groups,
                                 .width = c.width,
                                 .weight = d.weight.data,
                                 .bias = c.centred ? d.bias.data : NULL,
                                 .x = d.x.rows,
                                 .y = d.y.rows,
                                 .stats = d.stats.data,
                                 .dweight = d.dweight.data,
                                 .dbias = c.centred ? d.dbias.data : NULL,
                                 .workspace = test_to_device(NULL, (size_t)bytes + 1),
                                 .whole_width = c.width,
                                 .share = 1};
    if (c.extras) d.args.residual = d.residual.rows, d.args.copy = d.copy.rows;
    return d;
}

static void reference_run(const norm_data *d, int64_t run) {
    const norm_case c = d->c;
    const int64_t token = run / c.groups, first = run % c.groups * c.width;
    const double *x = matrix_at(&d->x, token, first), *dy = matrix_at(&d->dy, token, first);
    const double count = (double)c.width;
    double mean = 0, variance = 0, plain = 0, weighted = 0;
    for (int64_t i = 0; c.centred && i < c.width; i++) mean += x[i] / count;
    for (int64_t i = 0; i < c.width; i++) variance += (x[i] - mean) * (x[i] - mean) / count;
    const double scale = 1 / sqrt(variance + EPS);
    for (int64_t i = 0; i < c.width; i++) {
        const double g = dy[i] * (c.extras + d->weight.values[i]);
        plain += c.centred ? g / count : 0;
        weighted += g * (x[i] - mean) * scale / count;
    }
    for (int64_t i = 0; i < c.width; i++) {
        const double n = (x[i] - mean) * scale, w = c.extras + d->weight.values[i], grad = dy[i];
        const double residual = c.extras ? *matrix_at(&d->residual, token, first + i) : 0;
        const double y = n * w + (c.centred ? d->bias.values[i] : 0);
        *matrix_at(&d->y, token, first + i) = y + residual;
        if (c.extras) *matrix_at(&d->copy, token, first + i) = x[i];
        *matrix_at(&d->again, token, first + i) = y;
        *matrix_at(&d->dx, token, first + i) = scale * (grad * w - plain - n * weighted) + residual;
        d->dweight.values[i] += grad * n;
        if (c.centred) d->dbias.values[i] += grad;
    }
}

static void expect_norm(const norm_data *d) {
    for (int64_t i = 0; !d->c.extras && i < d->c.width; i++) {
        d->dweight.values[i] = 0;
        if (d->c.centred) d->dbias.values[i] = 0;
    }
    for (int64_t run = 0; run < d->c.tokens * d->c.groups; run++) reference_run(d, run);
    EXPECT_CLOSE(d->y.buffer, 1e-6);
    EXPECT_CLOSE(d->copy.buffer, 0);
    EXPECT_CLOSE(d->again.buffer, 1e-6);
    EXPECT_CLOSE(d->dx.buffer, 2e-6);
    EXPECT_CLOSE(d->dweight, 2e-6);
    EXPECT_CLOSE(d->dbias, 2e-6);
    ALL_TRUE(buffer_read(&d->stats));
}

static tess_nn_norm_args backward_of(const norm_data *d, tess_nn_norm_args args) {
    args.dy = d->dy.rows;
    args.dx = d->dx.rows;
    args.y = d->again.rows;
    return args;
}

static void check_norm(variant v) {
    /* Runs for part of a warp, for several warps, for a block, and for more than one. */
    const norm_case cases[] = {{0, 1, 8},    {1, 1, 1},   {3, 1, 7},    {37, 5, 16}, {9, 3, 72},
                               {13, 1, 131}, {5, 1, 520}, {3, 1, 2100}, {2, 1, 8203}};
    for (size_t i = 0; i < 2 * TESS_COUNT_OF(cases); i++) {
        norm_case c = cases[i / 2];
        c.centred = i % 2 && c.width > 1;
        c.extras = (i + i / 2 + v.skewed) % 2;
        norm_data d = make_norm(v, c);
        tess_nn_norm_args backward = backward_of(&d, d.args);
        const buffer of_y = buffer_of_one(TESS_F32, 0), of_dx = buffer_of_one(TESS_F32, 0);
        d.args.absmax = of_y.data;
        backward.absmax = of_dx.data;
        ALL_OK(v.kernels->norm(test_stream(), &d.args));
        ALL_OK(v.kernels->norm_backward(test_stream(), &backward));
        expect_absmax(&of_y, &d.y);
        expect_absmax(&of_dx, &d.dx);
        expect_norm(&d);
    }
}

/* The columns [first, end) of a run, as one rank holds them. */
static tess_nn_norm_args piece_of(tess_nn_norm_args a, int64_t first, int64_t end) {
    tess_pitched *rows[] = {&a.x, &a.y, &a.dy, &a.dx};
    for (int i = 0; i < 4; i++) *rows[i] = tess_pitched_at(*rows[i], a.dtype, 0, first);
    a.weight = tess_element(a.weight, a.dtype, first);
    a.dweight = tess_element(a.dweight, a.grad_dtype, first);
    a.width = end - first;
    return a;
}

static void check_norm_in_pieces(variant v) {
    enum { TOKENS = 5, SUMS = 2 * TOKENS };
    const int64_t cuts[] = {0, 40, 40, 67};
    const norm_data d = make_norm(v, (norm_case){TOKENS, 1, cuts[3]});
    const buffer own = buffer_of(TESS_F32, NULL, SUMS, 0),
                 total = buffer_of(TESS_F32, NULL, SUMS, 0);
    for (int backward = 0; backward < 2; backward++) {
        tess_nn_norm_args whole = backward ? backward_of(&d, d.args) : d.args;
        whole.sums = own.data;
        ALL_OK(tess_op_fill(test_stream(), total.data, TESS_F32, SUMS, 0));
        for (int i = 0; i < 3; i++) {
            const tess_nn_norm_args piece = piece_of(whole, cuts[i], cuts[i + 1]);
            ALL_OK(v.kernels->norm_sums(test_stream(), &piece));
            ALL_OK(tess_op_add(test_stream(), total.data, TESS_F32, own.data, TESS_F32, SUMS, 1));
        }
        whole.sums = total.data;
        for (int i = 0; i < 3; i++) {
            const tess_nn_norm_args piece = piece_of(whole, cuts[i], cuts[i + 1]);
            ALL_OK((backward ? v.kernels->norm_backward : v.kernels->norm)(test_stream(), &piece));
        }
    }
    expect_norm(&d);
}

static double activate(tess_activation function, double x) {
    if (function == TESS_SILU) return x / (1 + exp(-x));
    if (function == TESS_GELU) return x * (1 + erf(x * M_SQRT1_2)) / 2;
    return x * (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * x * x * x))) / 2;
}

static void check_activation_case(variant v, tess_nn_activation_args args, double spread) {
    const matrix x = matrix_of(v, args.tokens, args.width * (1 + args.gated), spread);
    const matrix y = matrix_of(v, args.tokens, args.width, NAN);
    const matrix dy = matrix_of(v, args.tokens, args.width, 1);
    args.x = x.rows;
    args.y = y.rows;
    const buffer of_y = buffer_of_one(TESS_F32, 0), of_dx = buffer_of_one(TESS_F32, 0);
    args.absmax = of_y.data;
    ALL_OK(v.kernels->activation(test_stream(), &args));
    args.y = dy.rows;
    args.backward = true;
    args.absmax = of_dx.data;
    ALL_OK(v.kernels->activation(test_stream(), &args));
    expect_absmax(&of_y, &y);
    expect_absmax(&of_dx, &x);
    for (int64_t i = 0; i < args.tokens * args.width; i++) {
        const int64_t token = i / args.width, column = i % args.width;
        double *input = matrix_at(&x, token, column), *grad = matrix_at(&dy, token, column);
        const double a = *input, u = args.gated ? input[args.width] : 1, step = 1e-5;
        const double rise = activate(args.function, a + step) - activate(args.function, a - step);
        *input = *grad * u * rise / (2 * step);
        if (args.gated) input[args.width] = *grad * activate(args.function, a);
        *grad = *matrix_at(&y, token, column) = activate(args.function, a) * u;
    }
    EXPECT_CLOSE(y.buffer, 1e-6);
    EXPECT_CLOSE(dy.buffer, 1e-6);
    ALL_PASSED(EXPECT_CLOSE(x.buffer, 2e-6));
}

static void check_activation(variant v) {
    const int64_t shapes[][2] = {{0, 8}, {4, 0}, {19, 1}, {5, 72}, {7, 131}};
    for (int form = 0; form < 6; form++) {
        for (size_t i = 0; i < TESS_COUNT_OF(shapes); i++) {
            const tess_nn_activation_args args = {v.dtype, form / 2,     form % 2,
                                                  false,   shapes[i][0], shapes[i][1]};
            check_activation_case(v, args, 4);
            if (i == 3) check_activation_case(v, args, 200); /* exp(-x) overflows f32 */
        }
    }
}

static void check_rope(variant v) {
    enum { POSITIONS = 11 };
    const int64_t shapes[][4] = {{0, 2, 8, 8},  {3, 0, 8, 8},   {1, 1, 2, 2},    {7, 3, 64, 64},
                                 {5, 4, 10, 6}, {6, 2, 80, 32}, {4, 2, 130, 130}};
    for (size_t i = 0; i < 2 * TESS_COUNT_OF(shapes); i++) {
        const int64_t *shape = shapes[i / 2], half = shape[3] / 2;
        double positions[8];
        for (int t = 0; t < 8; t++) positions[t] = (7 * t + 3) % POSITIONS;
        const matrix x = matrix_of(v, shape[0], (shape[1] + 1) * shape[2], 2);
        const buffer table = buffer_of_noise(TESS_F32, i, POSITIONS * shape[3], v.skewed);
        const tess_nn_rope_args args = {v.dtype,
                                        i % 2,
                                        shape[0],
                                        shape[1],
                                        shape[2],
                                        shape[3],
                                        buffer_of(TESS_I32, positions, 8, 1).data,
                                        table.data,
                                        x.rows};
        ALL_OK(v.kernels->rope(test_stream(), &args));
        for (int64_t at = 0; at < args.tokens * args.heads * half; at++) {
            const int64_t token = at / half / args.heads, head = at / half % args.heads;
            const double *angle = table.values + (int64_t)positions[token] * args.dims + at % half;
            double *pair = matrix_at(&x, token, head * args.head_dim + at % half);
            const double a = pair[0], b = pair[half],
                         sine = args.inverse ? -angle[half] : angle[half];
            pair[0] = angle[0] * a - sine * b;
            pair[half] = sine * a + angle[0] * b;
        }
        ALL_PASSED(EXPECT_CLOSE(x.buffer, 2e-7));
    }
}

#define KERNEL_TEST(name, check)                                                                   \
    static void name(void **state) {                                                               \
        for_each_variant(check);                                                                   \
    }

KERNEL_TEST(norms_match_both_ways, check_norm)
KERNEL_TEST(norms_take_runs_in_pieces, check_norm_in_pieces)
KERNEL_TEST(nonlinearities_match_both_ways, check_activation)
KERNEL_TEST(rope_rotates_the_start_of_each_head, check_rope)

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(norms_match_both_ways),
        RANK_TEST(norms_take_runs_in_pieces),
        RANK_TEST(nonlinearities_match_both_ways),
        RANK_TEST(rope_rotates_the_start_of_each_head),
        RANK_TEST(attention_matches_both_ways),
        RANK_TEST(attention_keeps_documents_apart),
        RANK_TEST(attention_takes_shorter_runs),
        RANK_TEST(attention_keeps_its_bits_in_slices),
        RANK_TEST(attention_plans_its_workspace),
        RANK_TEST(attention_says_why_it_falls_back),
        RANK_TEST(routing_takes_tokens_to_experts_and_back),
    };
    return RUN_RANK_TESTS(tests);
}
