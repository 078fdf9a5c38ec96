#include "tests/backend/cases.h"

#define IGNORED (-100)

/* Rows and columns. The last is run in one pair of types only. */
static const int64_t shapes[][2] = {{37, 67}, {5, 64}, {1, 1}, {0, 3}, {3, 0}, {67, 1100}};

typedef void (*layer_check)(int64_t rows, int64_t columns, tess_dtype first, tess_dtype second);

static void for_all_shapes_and_types(layer_check check) {
    for (size_t i = 0; i < TESS_COUNT_OF(shapes); i++) {
        const int pairs = i + 1 < TESS_COUNT_OF(shapes) ? COMPUTE_TYPES * COMPUTE_TYPES : 2;
        for (int pair = pairs == 2; pair < pairs; pair++) {
            check(shapes[i][0], shapes[i][1], compute_types[pair / COMPUTE_TYPES],
                  compute_types[pair % COMPUTE_TYPES]);
        }
    }
}

/* Multiples of 1/4 up to 1, whose short sums are exact in every compute type. */
static buffer quarters(tess_dtype dtype, uint64_t seed, int64_t numel, int64_t skew) {
    double *values = noise_array(seed, numel, 4);
    for (int64_t i = 0; i < numel; i++) values[i] = round(values[i]) / 4;
    return buffer_of(dtype, values, numel, skew);
}

/* Most tokens of a long sequence have one id. */
static void check_embedding(int64_t tokens, int64_t width, tess_dtype table_dtype,
                            tess_dtype activation_dtype, bool backward) {
    enum { FIRST_ROW = 4, ROWS = 7, FREQUENT = 6, FROZEN = 9 };
    const int64_t padding = tokens % 2 * 3, stride = width + padding;
    double *id_values = test_host((size_t)tokens * sizeof *id_values);
    for (int64_t t = 0; t < tokens; t++) {
        id_values[t] = t > 20 && t % 3 ? FREQUENT : (double)((t * 5 + 6) % 14 - 1);
    }
    const buffer ids = buffer_of(TESS_I32, id_values, tokens, 1);
    const buffer table = quarters(table_dtype, 1, ROWS * width, width % 2);
    const buffer activations = quarters(activation_dtype, 2, tokens * stride, width % 2);
    const tess_embedding_args args = {table.data,
                                      activations.data,
                                      table_dtype,
                                      activation_dtype,
                                      ids.data,
                                      tokens,
                                      width,
                                      FIRST_ROW,
                                      ROWS,
                                      padding,
                                      padding ? 1 + FROZEN : 0};
    ALL_OK((backward ? kernels()->embedding_backward : kernels()->embedding_forward)(test_stream(),
                                                                                     &args));
    for (int64_t i = 0; i < tokens * stride; i++) {
        if (i % stride >= width) continue;
        const int64_t id = (int64_t)id_values[i / stride], row = id - FIRST_ROW;
        double *entry = row >= 0 && row < ROWS ? &table.values[row * width + i % stride] : NULL;
        if (!backward) activations.values[i] = entry ? *entry : 0;
        if (backward && entry && id + 1 != args.frozen) *entry += activations.values[i];
    }
    EXPECT_BUFFER(&activations, activations.values, 0, 0);
    EXPECT_BUFFER(&table, table.values, 0, 0);
}

static void check_lookup(int64_t tokens, int64_t width, tess_dtype table, tess_dtype activation) {
    check_embedding(tokens, width, table, activation, false);
}

static void check_scatter(int64_t tokens, int64_t width, tess_dtype table, tess_dtype activation) {
    check_embedding(tokens, width, table, activation, true);
}

void embedding_looks_up_its_own_rows(void **state) {
    for_all_shapes_and_types(check_lookup);
}

void embedding_adds_repeated_tokens(void **state) {
    for_all_shapes_and_types(check_scatter);
    check_scatter(701, 9, TESS_F32, TESS_BF16);
    check_scatter(16421, 1, TESS_F32, TESS_BF16); /* more than CUDA sorts at once */
}

static void check_bias(int64_t rows, int64_t columns, tess_dtype matrix_dtype,
                       tess_dtype bias_dtype) {
    const int64_t padding = rows % 2 * 3, stride = columns + padding;
    const buffer matrix = buffer_of_noise(matrix_dtype, 3, rows * stride, columns % 2);
    const buffer bias = buffer_of_noise(bias_dtype, 4, columns, columns % 2);
    const tess_bias_args args = {matrix.data, bias.data, matrix_dtype, bias_dtype,
                                 rows,        columns,   false,        padding};
    ALL_OK(kernels()->bias_forward(test_stream(), &args));
    for (int64_t i = 0; i < matrix.numel; i++) {
        if (i % stride >= columns) continue;
        matrix.values[i] = rounded(matrix_dtype, matrix.values[i] + bias.values[i % stride]);
    }
    EXPECT_BUFFER(&matrix, matrix.values, 0, 0);
}

void bias_is_added_to_every_row(void **state) {
    for_all_shapes_and_types(check_bias);
}

static void check_bias_gradient(int64_t rows, int64_t columns, tess_dtype bias_dtype,
                                tess_dtype matrix_dtype) {
    const int64_t padding = rows % 2 * 3, stride = columns + padding;
    const buffer matrix = buffer_of_noise(matrix_dtype, 5, rows * stride, columns % 2);
    for (int add = 0; add < 2; add++) {
        const buffer bias =
            buffer_of(bias_dtype, add ? noise_array(6, columns, 1) : NULL, columns, 1);
        const tess_bias_args args = {matrix.data, bias.data, matrix_dtype, bias_dtype,
                                     rows,        columns,   add,          padding};
        ALL_OK(kernels()->bias_backward(test_stream(), &args));
        for (int64_t i = 0; !add && i < columns; i++) bias.values[i] = 0;
        for (int64_t i = 0; i < matrix.numel; i++) {
            if (i % stride < columns) bias.values[i % stride] += matrix.values[i];
        }
        EXPECT_BUFFER(&bias, bias.values, rounding_error(bias_dtype), 1e-5);
    }
}

void bias_gradient_sums_rows_in_f32(void **state) {
    for_all_shapes_and_types(check_bias_gradient);
    check_bias_gradient(1101, 9, TESS_F32, TESS_BF16); /* tall enough for stripes */
}

void counts_targets(void **state) {
    enum { TOKENS = 3001 };
    double *values = test_host(TOKENS * sizeof *values);
    for (int i = 0; i < TOKENS; i++) values[i] = i % 3 ? i : IGNORED;
    const buffer targets = buffer_of(TESS_I32, values, TOKENS, 1);
    const buffer count = buffer_of(TESS_F64, NULL, 1, 1);
    const struct {
        int64_t tokens;
        bool add;
        double expected;
    } steps[] = {{TOKENS, false, 2000}, {3, true, 2002}, {0, true, 2002}, {0, false, 0}};
    for (size_t i = 0; i < TESS_COUNT_OF(steps); i++) {
        const tess_count_args args = {targets.data, steps[i].tokens, IGNORED, steps[i].add,
                                      count.data};
        ALL_OK(kernels()->count_targets(test_stream(), &args));
        EXPECT_BUFFER(&count, &steps[i].expected, 0, 0);
    }
}

#define MOST_SHARDS 4
#define GRAD_SCALE 3.0F

/* One process plays every shard of the vocabulary. */
typedef struct problem {
    tess_dtype dtype;
    int64_t tokens, vocabulary;
    int32_t shards;
    double token_count;
    double *logits, *targets;
    bool in_place, no_grad, accumulate;
    int64_t padding;
} problem;

static problem make_problem(tess_dtype dtype, int64_t tokens, int64_t vocabulary, int32_t shards) {
    problem p = {dtype,
                 tokens,
                 vocabulary,
                 shards,
                 5,
                 noise_array(7, tokens * vocabulary, 6),
                 noise_array(8, tokens, 0.5)};
    for (int64_t t = 0; t < tokens; t++) {
        p.targets[t] = t % 4 == 3 ? IGNORED : floor((p.targets[t] + 0.5) * (double)vocabulary);
    }
    if (tokens > 0) p.targets[0] = (double)vocabulary - 1;
    return p;
}

/* Returns the loss, and fills `grad`. */
static double reference_loss(const problem *p, double *grad) {
    const double weight = p->token_count ? 1 / p->token_count : 0;
    double loss = 0;
    for (int64_t t = 0; t < p->tokens; t++, grad += p->vocabulary) {
        const int64_t target = (int64_t)p->targets[t];
        if (target == IGNORED) continue;
        double max = -INFINITY;
        double sum = target >= 0 && target < p->vocabulary ? 0 : NAN;
        for (int64_t i = 0; i < p->vocabulary; i++) {
            grad[i] = rounded(p->dtype, p->logits[t * p->vocabulary + i]);
            max = fmax(max, grad[i]);
        }
        for (int64_t i = 0; i < p->vocabulary; i++) sum += exp(grad[i] - max);
        loss += isnan(sum) ? NAN : weight * (log(sum) + max - grad[target]);
        for (int64_t i = 0; i < p->vocabulary; i++) {
            grad[i] = GRAD_SCALE * weight * (exp(grad[i] - max) / sum - (i == target));
        }
    }
    return loss;
}

/* Padding, which no kernel may read or write, is NaN. */
static double *shard_of(const problem *p, const double *whole, tess_span span) {
    const int64_t columns = span.end - span.begin, stride = columns + p->padding;
    double *shard = test_host((size_t)(p->tokens * stride) * sizeof *shard);
    for (int64_t i = 0; i < p->tokens * stride; i++) {
        shard[i] = i % stride < columns
                       ? whole[i / stride * p->vocabulary + span.begin + i % stride]
                       : NAN;
    }
    return shard;
}

static void check_cross_entropy(const problem *p) {
    double *expected_grad = test_host((size_t)(p->tokens * p->vocabulary) * sizeof(double));
    const double expected_loss = reference_loss(p, expected_grad) + (p->accumulate ? 10 : 0);
    const buffer stats = buffer_of(TESS_F32, NULL, 3 * p->tokens * p->shards, 0);
    tess_cross_entropy_args args[MOST_SHARDS];
    buffer grads[MOST_SHARDS], losses[MOST_SHARDS];
    for (int32_t s = 0; s < p->shards; s++) {
        const tess_span span = tess_chunk(p->vocabulary, p->shards, s);
        const int64_t numel = p->tokens * (span.end - span.begin + p->padding);
        const buffer logits = buffer_of(p->dtype, shard_of(p, p->logits, span), numel, s % 2);
        grads[s] = p->in_place ? logits : buffer_of(p->dtype, NULL, numel, s % 2);
        losses[s] = buffer_of_one(TESS_F64, p->accumulate ? 10 : NAN);
        args[s] =
            (tess_cross_entropy_args){.logits = logits.data,
                                      .grad = p->no_grad ? NULL : grads[s].data,
                                      .dtype = p->dtype,
                                      .ignore_index = IGNORED,
                                      .targets = buffer_of(TESS_I32, p->targets, p->tokens, 1).data,
                                      .tokens = p->tokens,
                                      .columns = span.end - span.begin,
                                      .padding = p->padding,
                                      .first_column = span.begin,
                                      .vocabulary = p->vocabulary,
                                      .stats = stats.data,
                                      .shard = s,
                                      .shards = p->shards,
                                      .token_count = buffer_of_one(TESS_F64, p->token_count).data,
                                      .loss = losses[s].data,
                                      .grad_scale = GRAD_SCALE,
                                      .accumulate = p->accumulate};
        ALL_OK(kernels()->softmax_stats(test_stream(), &args[s]));
    }
    for (int32_t s = 0; s < p->shards; s++) {
        ALL_OK(kernels()->cross_entropy(test_stream(), &args[s]));
        EXPECT_BUFFER(&losses[s], &expected_loss, 1e-6, 1e-6);
        EXPECT_BUFFER(&losses[s], buffer_read(&losses[0]), 0, 0);
        const double *expected =
            shard_of(p, expected_grad, tess_chunk(p->vocabulary, p->shards, s));
        EXPECT_BUFFER(&grads[s], p->no_grad ? grads[s].values : expected,
                      rounding_error(p->dtype) + 4e-6, 2e-7);
    }
    buffer_read(&stats);
}

void cross_entropy_follows_the_reference(void **state) {
    /* Tokens, vocabulary and shards. 5 on 4 leaves one shard empty. */
    const int32_t sizes[][3] = {{7, 5, 4},     {9, 1, 1},   {13, 259, 3}, {6, 512, 2},
                                {17, 4201, 2}, {300, 7, 1}, {5, 4201, 1}};
    for (size_t i = 0; i < COMPUTE_TYPES * TESS_COUNT_OF(sizes); i++) {
        const int32_t *size = sizes[i / COMPUTE_TYPES];
        problem p = make_problem(compute_types[i % COMPUTE_TYPES], size[0], size[1], size[2]);
        p.in_place = i % 2;
        p.accumulate = i % 4 == 2;
        p.no_grad = i == 7 || i == 16;
        p.padding = i % 5 < 2 ? 7 : 0;
        check_cross_entropy(&p);
    }
}

void cross_entropy_takes_huge_and_masked_logits(void **state) {
    problem p = make_problem(TESS_F32, 3, 4500, 2);
    for (int64_t i = 0; i < p.vocabulary; i++) {
        if (i < 3400) p.logits[i] = -INFINITY;
        p.logits[p.vocabulary + i] *= 1e3;
        p.logits[2 * p.vocabulary + i] -= 4096;
    }
    check_cross_entropy(&p);
}

void cross_entropy_marks_bad_targets(void **state) {
    problem p = make_problem(TESS_BF16, 6, 11, 2);
    p.targets[1] = 11;
    p.targets[4] = -1;
    check_cross_entropy(&p);
    p.shards = 1;
    check_cross_entropy(&p);
    p = make_problem(TESS_F32, 6, 11, 2);
    p.logits[2] = NAN;
    check_cross_entropy(&p);
}

void cross_entropy_of_no_tokens_is_zero(void **state) {
    problem p = make_problem(TESS_F32, 3, 11, 2);
    for (int64_t t = 0; t < p.tokens; t++) p.targets[t] = IGNORED;
    p.token_count = 0;
    check_cross_entropy(&p);
    p = make_problem(TESS_F32, 0, 11, 2);
    check_cross_entropy(&p);
}
