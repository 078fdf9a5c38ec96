/* The tensor-parallel layers against an f64 reference, on all ranks as one axis. */
#include "tests/dtensor/matrix.h"

#include <math.h>

enum { WIDTH = 19, HEAD_SIZE = 4, MAX_TOKENS = 23 };

typedef struct setting {
    tess_dtype dtype;
    bool sequence_parallel;
    bool add; /* results are f32 and are added to what is there */
    int64_t tokens;
    tess_tp *tp;
} setting;

/* Token counts that leave the ranks' chunks even, short and empty. */
static void for_each_setting(void (*check)(const setting *, const void *), const void *model) {
    static const tess_dtype dtypes[] = {TESS_F32, TESS_BF16, TESS_F16};
    static const int64_t token_counts[] = {12, MAX_TOKENS, 1, 5, 0};
    tess_mesh *mesh = test_mesh(1, test_size());
    for (int sequence = 0; sequence < 2; sequence++) {
        const tess_tp_opts opts = TESS_TP_OPTS(.sequence_parallel = sequence,
                                               .max_tokens = MAX_TOKENS, .max_width = WIDTH);
        tess_tp *tp = NULL;
        ALL_OK(tess_tp_create(mesh, "tp", &opts, &tp));
        for (size_t i = 0; i < 2 * TESS_COUNT_OF(token_counts); i++) {
            const setting s = {dtypes[i % 3], sequence, i % 2, token_counts[i / 2], tp};
            check(&s, model);
        }
        tess_tp_release(&tp);
    }
}

/* A result's tensor, with what it held before. Overwriting must not read the NaNs that it gets. */
typedef struct destination {
    tess_tensor tensor;
    matrix before;
    bool add;
} destination;

static destination prepare(const setting *s, matrix earlier) {
    if (s->add) return (destination){upload(earlier, TESS_F32), earlier, true};
    const tess_shape shape = TESS_SHAPE(earlier.rows, earlier.columns);
    return (destination){device_tensor(shape, s->dtype, NULL), zeros(earlier.rows, earlier.columns),
                         false};
}

static destination prepare_residual(const setting *s) {
    return prepare(s, residual_share(s->tp, seeded(90, s->tokens, WIDTH)));
}

static tess_tp_result into(const destination *d) {
    return (tess_tp_result){&d->tensor, d->add};
}

static void expect_result(const setting *s, const destination *d, matrix term, const char *what) {
    expect_matrix(&d->tensor, plus(d->before, term), tolerance_of(s->dtype), what);
}

/* A column layer and a row layer with something in between. With KV heads, the column layer is a
 * fused q|k|v and each query feature becomes q * k + v, from its own KV head; that works only if
 * the rank has that head. Without them, features pass through as they are. */
typedef struct block {
    int64_t hidden;
    int32_t kv_heads;
    bool bias;
} block;

static int64_t kv_features(const block *b) {
    return (int64_t)b->kv_heads * HEAD_SIZE;
}

/* The global number of each column of a sharded activation. */
typedef struct features {
    const int64_t *numbers; /* NULL: all of them */
    int64_t count;
} features;

static int64_t column_of(features f, int64_t number) {
    if (!f.numbers) return number;
    for (int64_t i = 0; i < f.count; i++) {
        if (f.numbers[i] == number) return i;
    }
    EXPECT_THAT(false, "the rank lacks feature %" PRId64, number);
    return 0;
}

/* Returns the mixed features, and sets *dz from their gradient `dh`. */
static matrix mix(const block *b, matrix z, features fused, features mixed, matrix dh, matrix *dz) {
    const matrix h = zeros(z.rows, mixed.count);
    *dz = zeros(z.rows, z.columns);
    for (int64_t i = 0; i < z.rows * mixed.count; i++) {
        const int64_t t = i / mixed.count, c = i % mixed.count;
        const int64_t number = mixed.numbers ? mixed.numbers[c] : c, q = column_of(fused, number);
        if (b->kv_heads == 0) {
            h.items[i] = *at(z, t, q);
            *at(*dz, t, q) = dh.items[i];
            continue;
        }
        const int64_t kv = number / (b->hidden / b->kv_heads) * HEAD_SIZE + number % HEAD_SIZE;
        const int64_t k = column_of(fused, b->hidden + kv);
        const int64_t v = column_of(fused, b->hidden + kv_features(b) + kv);
        h.items[i] = *at(z, t, q) * *at(z, t, k) + *at(z, t, v);
        *at(*dz, t, q) = dh.items[i] * *at(z, t, k);
        *at(*dz, t, k) += dh.items[i] * *at(z, t, q);
        *at(*dz, t, v) += dh.items[i];
    }
    return h;
}

enum { W_IN, B_IN, W_OUT, B_OUT, PARAM_COUNT };

typedef struct block_reference {
    matrix params[PARAM_COUNT], grads[PARAM_COUNT], x, y, dx, dy;
} block_reference;

static block_reference compute_block(const block *b, int64_t tokens) {
    const int64_t fused = b->hidden + 2 * kv_features(b);
    block_reference r = {
        .params = {seeded(1, fused, WIDTH), b->bias ? seeded(2, 1, fused) : zeros(1, fused),
                   seeded(3, WIDTH, b->hidden), b->bias ? seeded(4, 1, WIDTH) : zeros(1, WIDTH)},
        .x = seeded(5, tokens, WIDTH),
        .dy = seeded(6, tokens, WIDTH)};
    const matrix z = plus(product(r.x, transposed(r.params[W_IN])), r.params[B_IN]);
    matrix dz;
    const matrix h = mix(b, z, (features){NULL, fused}, (features){NULL, b->hidden},
                         product(r.dy, r.params[W_OUT]), &dz);
    r.y = plus(product(h, transposed(r.params[W_OUT])), r.params[B_OUT]);
    r.dx = product(dz, r.params[W_IN]);
    r.grads[W_IN] = product(transposed(dz), r.x);
    r.grads[B_IN] = column_sums(dz);
    r.grads[W_OUT] = product(transposed(r.dy), h);
    r.grads[B_OUT] = column_sums(r.dy);
    return r;
}

static void make_block_params(const setting *s, const block *b, const block_reference *r,
                              tess_dtensor **params) {
    const tess_part qkv[] = {{"q", b->hidden, HEAD_SIZE, b->kv_heads, false},
                             {"k", kv_features(b), HEAD_SIZE, b->kv_heads, true},
                             {"v", kv_features(b), HEAD_SIZE, b->kv_heads, true}};
    const tess_part heads[] = {{NULL, b->hidden, HEAD_SIZE, b->kv_heads, false}};
    const tess_tp_rule fused[] = {{"in", TESS_TP_COLUMN, 3, qkv}, {"out", TESS_TP_ROW, 1, heads}};
    const tess_tp_rule plain[] = {{"in", TESS_TP_COLUMN}, {"out", TESS_TP_ROW}};
    const int64_t rows = r->params[W_IN].rows;
    const tess_tp_param named[] = {{"in.weight", TESS_SHAPE(rows, WIDTH)},
                                   {"in.bias", TESS_SHAPE(rows)},
                                   {"out.weight", TESS_SHAPE(WIDTH, b->hidden)},
                                   {"out.bias", TESS_SHAPE(WIDTH)}};
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_tp_plan_create(b->kv_heads ? fused : plain, 2, named, PARAM_COUNT, &plan));
    for (int i = 0; i < PARAM_COUNT; i++) {
        params[i] = planned_param(plan, i, s->tp, s->dtype, r->params[i]);
    }
    tess_tp_plan_release(&plan);
}

/* Takes away what the gradient's buffer held before, and sums the rest over replicas. */
static void expect_param_grad(const setting *s, tess_dtensor *param, const destination *d,
                              matrix expected) {
    const matrix before = d->before;
    tess_tensor grad = d->tensor;
    grad.shape = tess_dtensor_local(param)->shape;
    EXPECT_OK(tess_op_add(test_stream(), grad.data, grad.dtype, upload(before, TESS_F32).data,
                          TESS_F32, before.rows * before.columns, -1));
    EXPECT_OK(tess_dtensor_sum_partial_grad(param, test_stream(), &grad));
    expect_matrix(&grad, param_share(param, expected), tolerance_of(s->dtype),
                  "a parameter's grad");
}

static void check_block(const setting *s, const void *model) {
    const block *b = model;
    const block_reference r = compute_block(b, s->tokens);
    tess_dtensor *params[PARAM_COUNT];
    destination grads[PARAM_COUNT];
    make_block_params(s, b, &r, params);
    for (int i = 0; i < PARAM_COUNT; i++)
        grads[i] = prepare(s, param_share(params[i], r.params[i]));
    const features fused = {global_indices(params[B_IN]), local_numel(params[B_IN])};
    const features mixed = {global_indices(params[W_OUT]), local_numel(params[W_OUT]) / WIDTH};

    const tess_tensor x = upload(residual_share(s->tp, r.x), s->dtype);
    const tess_tensor dy = upload(residual_share(s->tp, r.dy), s->dtype);
    const destination y = prepare_residual(s), dx = prepare_residual(s);
    const destination z = prepare(s, zeros(s->tokens, fused.count));
    const destination dh = prepare(s, zeros(s->tokens, mixed.count));
    tess_tp_linear in =
        TESS_TP_LINEAR(.weight = params[W_IN], .bias = b->bias ? params[B_IN] : NULL, .input = &x,
                       .output = into(&z), .input_grad = into(&dx),
                       .weight_grad = into(&grads[W_IN]), .bias_grad = into(&grads[B_IN]));
    tess_tp_linear out = TESS_TP_LINEAR(.weight = params[W_OUT], .output = into(&y),
                                        .bias = b->bias ? params[B_OUT] : NULL, .output_grad = &dy,
                                        .input_grad = into(&dh));
    ALL_OK(tess_tp_column_forward(s->tp, &in));
    ALL_OK(tess_tp_row_backward(s->tp, &out));

    matrix dz;
    const tess_tensor h = upload(
        mix(b, download(&z.tensor, s->tokens), fused, mixed, download(&dh.tensor, s->tokens), &dz),
        s->dtype);
    const tess_tensor dz_tensor = upload(dz, s->dtype);
    in.output_grad = &dz_tensor;
    out.input = &h;
    out.input_grad.tensor = NULL;
    out.weight_grad = into(&grads[W_OUT]);
    out.bias_grad = into(&grads[B_OUT]);

    /* Back to back, so that a missing wait lets one call spoil another's workspace. */
    const tess_stats before = current_stats();
    EXPECT_OK(tess_tp_row_forward(s->tp, &out));
    EXPECT_OK(tess_tp_row_backward(s->tp, &out));
    EXPECT_OK(tess_tp_column_backward(s->tp, &in));
    EXPECT(current_stats().allocations == before.allocations);
    EXPECT(test_size() > 1 || current_stats().collectives == before.collectives);

    expect_result(s, &dx, residual_share(s->tp, r.dx), "the input's gradient");
    expect_result(s, &y, residual_share(s->tp, r.y), "the output");
    for (int i = 0; i < PARAM_COUNT; i++) {
        expect_param_grad(s, params[i], &grads[i], r.grads[i]);
        tess_dtensor_release(&params[i]);
    }
}

static void uneven_mlp_matches_the_reference(void **state) {
    for_each_setting(check_block, &(block){.hidden = 13, .bias = true});
}

static void mlp_with_empty_shards_matches_the_reference(void **state) {
    for_each_setting(check_block, &(block){.hidden = 2});
}

static void query_heads_follow_two_kv_heads(void **state) {
    for_each_setting(check_block, &(block){6 * HEAD_SIZE, .kv_heads = 2, .bias = true});
}

static void query_heads_follow_three_kv_heads(void **state) {
    for_each_setting(check_block, &(block){3 * HEAD_SIZE, .kv_heads = 3});
}

/* A tied embedding and head with the loss, the head running on chunks of tokens. */
typedef struct model_reference {
    matrix table, ids, targets, hidden, logits_grad, hidden_grad, table_grad;
    double loss;
    int64_t counted;
} model_reference;

enum { IGNORED = 0, CHUNK_TOKENS = 5 };
static const double grad_scale = 3;

static model_reference compute_model(int64_t vocabulary, int64_t tokens) {
    model_reference r = {seeded(7, vocabulary, WIDTH), zeros(1, tokens), zeros(1, tokens),
                         zeros(tokens, WIDTH), zeros(tokens, vocabulary)};
    const matrix one_hot = zeros(tokens, vocabulary);
    for (int64_t t = 0; t < tokens; t++) {
        const int64_t id = (int64_t)(hash_of(8, (uint64_t)t) % (uint64_t)vocabulary);
        r.ids.items[t] = (double)id;
        r.targets.items[t] = (double)((id + 1 + t % (vocabulary - 1)) % vocabulary);
        r.counted += r.targets.items[t] != IGNORED;
        *at(one_hot, t, id) = 1;
    }
    for (int64_t i = 0; i < vocabulary * WIDTH; i++) r.table.items[i] /= 2; /* modest logits */
    r.hidden = product(one_hot, r.table);
    const matrix logits = product(r.hidden, transposed(r.table));
    for (int64_t t = 0; t < tokens; t++) {
        const int64_t target = (int64_t)r.targets.items[t];
        if (target == IGNORED) continue;
        double sum = 0;
        for (int64_t v = 0; v < vocabulary; v++) sum += exp(*at(logits, t, v));
        r.loss += (log(sum) - *at(logits, t, target)) / (double)r.counted;
        for (int64_t v = 0; v < vocabulary; v++) {
            const double slope = exp(*at(logits, t, v)) / sum - (v == target);
            *at(r.logits_grad, t, v) = grad_scale * slope / (double)r.counted;
        }
    }
    r.hidden_grad = product(r.logits_grad, r.table);
    r.table_grad = plus(product(transposed(r.logits_grad), r.hidden),
                        product(transposed(one_hot), r.hidden_grad));
    return r;
}

static tess_tensor some_rows(const tess_tensor *tensor, int64_t first, int64_t count) {
    tess_tensor rows = *tensor;
    const int64_t width = tensor->shape.ndim > 1 ? tensor->shape.dims[1] : 1;
    rows.data = tess_element(tensor->data, tensor->dtype, first * width);
    rows.shape.dims[0] = count;
    return rows;
}

static void run_head(const setting *s, tess_tp_loss *loss, const tess_dtensor *table,
                     const tess_tensor *targets, const tess_tensor *hidden,
                     const tess_tensor *hidden_grad, const tess_tensor *table_grad) {
    const tess_shape chunk_shape = TESS_SHAPE(CHUNK_TOKENS, local_numel(table) / WIDTH);
    const tess_tensor buffer = device_tensor(chunk_shape, s->dtype, NULL);
    tess_tensor all, partial;
    ALL_OK(tess_tp_gather(s->tp, hidden, s->tokens, &all));
    ALL_OK(tess_tp_terms(s->tp, hidden_grad, s->tokens, &partial));
    for (int64_t first = 0; first < s->tokens; first += CHUNK_TOKENS) {
        const int64_t count = tess_min(CHUNK_TOKENS, s->tokens - first);
        const tess_tensor x = some_rows(&all, first, count), dx = some_rows(&partial, first, count);
        const tess_tensor logits = some_rows(&buffer, 0, count);
        const tess_tensor wanted = some_rows(targets, first, count);
        const tess_tp_linear head =
            TESS_TP_LINEAR(.weight = table, .input = &x, .output = {&logits}, .local = true,
                           .output_grad = &logits, .input_grad = {&dx},
                           .weight_grad = {table_grad, .add = true});
        EXPECT_OK(tess_tp_column_forward(s->tp, &head));
        EXPECT_OK(tess_tp_cross_entropy(loss, &logits, &wanted, &logits));
        EXPECT_OK(tess_tp_column_backward(s->tp, &head));
    }
    EXPECT_OK(tess_tp_reduce(s->tp, hidden_grad, s->tokens));
}

static void check_model(const setting *s, const void *model) {
    const int64_t vocabulary = *(const int64_t *)model;
    const model_reference r = compute_model(vocabulary, s->tokens);
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_tp_plan_create(&(tess_tp_rule){"embed", TESS_TP_VOCABULARY}, 1,
                               &(tess_tp_param){"embed.weight", TESS_SHAPE(vocabulary, WIDTH)}, 1,
                               &plan));
    tess_dtensor *table = planned_param(plan, 0, s->tp, s->dtype, r.table);
    tess_tp_plan_release(&plan);
    tess_tp_loss *loss = NULL;
    const tess_tp_loss_opts opts = TESS_TP_LOSS_OPTS(.grad_scale = grad_scale);
    ALL_OK(tess_tp_loss_create(s->tp, table, IGNORED, &opts, &loss));

    const tess_shape flat = TESS_SHAPE(s->tokens);
    const tess_shape residual = TESS_SHAPE(tess_tp_tokens(s->tp, s->tokens, NULL), WIDTH);
    const tess_tensor ids = device_tensor(flat, TESS_I32, r.ids.items);
    const tess_tensor targets = device_tensor(flat, TESS_I32, r.targets.items);
    const tess_tensor hidden = device_tensor(residual, s->dtype, NULL);
    const tess_tensor hidden_grad = device_tensor(residual, s->add ? TESS_F32 : s->dtype, NULL);
    const tess_tensor table_grad = upload(param_share(table, zeros(vocabulary, WIDTH)), TESS_F32);
    EXPECT_OK(tess_tp_loss_begin(loss, &targets, 1));
    EXPECT_OK(tess_tp_embedding_forward(s->tp, table, &ids, &hidden));
    run_head(s, loss, table, &targets, &hidden, &hidden_grad, &table_grad);
    EXPECT_OK(tess_tp_embedding_backward(s->tp, table, &ids, &hidden_grad,
                                         (tess_tp_result){&table_grad, .add = true}));
    EXPECT_OK(tess_tp_loss_end(loss));

    double mean = NAN;
    int64_t counted = -1;
    const double tolerance = tolerance_of(s->dtype);
    EXPECT_OK(tess_tp_loss_read(loss, &mean, &counted));
    EXPECT_NEAR(mean, r.loss, tolerance * r.loss);
    EXPECT(counted == r.counted);
    expect_matrix(&hidden, residual_share(s->tp, r.hidden), 0, "the embedding");
    expect_matrix(&hidden_grad, residual_share(s->tp, r.hidden_grad), tolerance, "hidden_grad");
    expect_matrix(&table_grad, param_share(table, r.table_grad), tolerance, "table_grad");
    tess_tp_loss_release(&loss);
    tess_dtensor_release(&table);
}

static void tied_embedding_and_chunked_loss_match_the_reference(void **state) {
    for_each_setting(check_model, &(int64_t){37});
}

static void vocabulary_with_empty_shards_matches_the_reference(void **state) {
    for_each_setting(check_model, &(int64_t){3});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(uneven_mlp_matches_the_reference),
        RANK_TEST(mlp_with_empty_shards_matches_the_reference),
        RANK_TEST(query_heads_follow_two_kv_heads),
        RANK_TEST(query_heads_follow_three_kv_heads),
        RANK_TEST(tied_embedding_and_chunked_loss_match_the_reference),
        RANK_TEST(vocabulary_with_empty_shards_matches_the_reference),
    };
    return RUN_RANK_TESTS(tests);
}
