/* Attention on every path against an f64 reference. */
#include "dtensor/nn/attend.h"
#include "dtensor/nn/gpu.h"
#include "tests/nn/kernels.h"

#include <stdlib.h>

#define GIB ((int64_t)1 << 30)
#define NEED_GPU() (test_device() == TESS_DEVICE_CUDA ? (void)0 : test_skip(__FILE__, __LINE__))

/* q, k and v share the rows of one matrix, if there are as many queries as keys. */
typedef struct problem {
    tess_attention_args args;
    matrix q, kv, out, dout, dq, dkv;
    int64_t k_at, v_at; /* columns */
    double spread;
    buffer lse;
    const int32_t *starts;
    int64_t documents;
} problem;

static problem make_problem(variant v, tess_attention_shape s, double spread) {
    s.dtype = v.dtype;
    s.scale = 0.9 / sqrt((double)s.head_dim);
    const int64_t rows = s.samples * s.queries, width = s.heads * s.head_dim;
    const int64_t all = width + 2 * s.kv_heads * s.head_dim;
    problem p = {.q = matrix_of(v, rows, all, spread),
                 .out = matrix_of(v, rows, width, NAN),
                 .dout = matrix_of(v, rows, width, 1),
                 .dq = matrix_of(v, rows, all, NAN),
                 .k_at = width,
                 .v_at = (width + all) / 2,
                 .spread = spread,
                 .lse = buffer_of(TESS_F32, NULL, rows * s.heads, 0)};
    p.kv = s.queries == s.keys ? p.q : matrix_of(v, s.samples * s.keys, all, spread);
    p.dkv = s.queries == s.keys ? p.dq : matrix_of(v, s.samples * s.keys, all, NAN);
    p.args = (tess_attention_args){s,
                                   false,
                                   p.q.rows,
                                   p.out.rows,
                                   p.dout.rows,
                                   p.dq.rows,
                                   tess_pitched_at(p.kv.rows, s.dtype, 0, p.k_at),
                                   tess_pitched_at(p.kv.rows, s.dtype, 0, p.v_at),
                                   tess_pitched_at(p.dkv.rows, s.dtype, 0, p.k_at),
                                   tess_pitched_at(p.dkv.rows, s.dtype, 0, p.v_at),
                                   p.lse.data};
    return p;
}

/* With a workspace of NaNs, since its contents mean nothing between calls. */
static const tess_attention_args *pass_of(problem *p, bool backward, int64_t workspace_bytes) {
    p->args.backward = backward;
    p->args.workspace = test_to_device(NULL, (size_t)workspace_bytes);
    return &p->args;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void add_scaled(double *dst, double scale, const double *src, int64_t count) {
    for (int64_t i = 0; i < count; i++) dst[i] += scale * src[i];
}

/* The rows of the keys that the query in `row` sees. */
static tess_span keys_seen(const problem *p, int64_t row) {
    const tess_attention_shape *s = &p->args.shape;
    tess_span keys = {row / s->queries * s->keys, (row / s->queries + 1) * s->keys};
    const int64_t own = keys.end - s->queries + row % s->queries;
    for (int64_t i = 0; i < p->documents; i++) {
        if (p->starts[i] <= row) keys.begin = p->starts[i];
        if (p->starts[i] > row) keys.end = tess_min(keys.end, p->starts[i]);
    }
    if (s->causal) keys.end = own + 1;
    if (s->window) keys.begin = tess_max(keys.begin, own - s->window + 1);
    if (s->window) keys.end = tess_min(keys.end, own + s->window);
    return keys;
}

static void attend(const problem *p, int64_t row, int64_t head, double *weights) {
    const tess_attention_shape *s = &p->args.shape;
    const int64_t dim = s->head_dim, kv_at = head / (s->heads / s->kv_heads) * dim;
    const int64_t k_at = p->k_at + kv_at, v_at = p->v_at + kv_at;
    const double *q = matrix_at(&p->q, row, head * dim),
                 *dout = matrix_at(&p->dout, row, head * dim);
    double *out = matrix_at(&p->out, row, head * dim), total = 0;
    const tess_span keys = keys_seen(p, row);
    for (int64_t u = keys.begin; u < keys.end; u++) {
        total += weights[u] = exp(s->scale * dot(q, matrix_at(&p->kv, u, k_at), dim));
    }
    p->lse.values[(row / s->queries * s->heads + head) * s->queries + row % s->queries] =
        log(total);
    for (int64_t u = keys.begin; u < keys.end; u++) {
        add_scaled(out, weights[u] /= total, matrix_at(&p->kv, u, v_at), dim);
    }
    const double mean = dot(dout, out, dim);
    for (int64_t u = keys.begin; u < keys.end; u++) {
        const double dz =
            s->scale * weights[u] * (dot(dout, matrix_at(&p->kv, u, v_at), dim) - mean);
        add_scaled(matrix_at(&p->dq, row, head * dim), dz, matrix_at(&p->kv, u, k_at), dim);
        add_scaled(matrix_at(&p->dkv, u, k_at), dz, q, dim);
        add_scaled(matrix_at(&p->dkv, u, v_at), weights[u], dout, dim);
    }
}

static void expect_reference(const problem *p, bool with_lse) {
    const tess_attention_shape *s = &p->args.shape;
    const size_t query_bytes = (size_t)p->k_at * sizeof(double);
    for (int64_t row = 0; row < s->samples * s->keys; row++) {
        memset(matrix_at(&p->dkv, row, p->k_at), 0,
               2 * (size_t)(p->v_at - p->k_at) * sizeof(double));
    }
    double *weights = test_host((size_t)(s->samples * s->keys) * sizeof *weights);
    for (int64_t row = 0; row < s->samples * s->queries; row++) {
        memset(matrix_at(&p->out, row, 0), 0, query_bytes);
        memset(matrix_at(&p->dq, row, 0), 0, query_bytes);
        for (int64_t head = 0; head < s->heads; head++) attend(p, row, head, weights);
    }
    /* In bf16, backward starts from the rounded output, and a kernel may round probabilities. */
    const double f32_noise = p->spread > 2 ? 1e-4 : 5e-6;
    const double grad_noise = s->dtype == TESS_BF16 ? 0x1p-7 * p->spread : f32_noise;
    bool right = !with_lse || EXPECT_CLOSE(p->lse, f32_noise);
    right &= EXPECT_CLOSE(p->out.buffer, s->dtype == TESS_BF16 ? 0x1p-8 : f32_noise);
    right &= EXPECT_CLOSE(p->dq.buffer, grad_noise);
    right &= EXPECT_CLOSE(p->dkv.buffer, grad_noise);
    buffer_read(&p->lse);
    ALL_PASSED(EXPECT_THAT(
        right, "%" PRId64 " x %" PRId64 " of %" PRId64 ", head size %" PRId64 ", window %" PRId64,
        s->samples, s->queries, s->keys, s->head_dim, s->window));
}

static tess_attention *attention_for(tess_attention_shape shape, bool documents, bool fast) {
    const tess_attention_request request = {shape, test_device(),
                                            tess_context_threads(test_context()), documents, fast};
    tess_attention *attention = NULL;
    ALL_OK(tess_attention_create(test_context(), &request, &attention));
    return attention;
}

/* A GPU host without cuDNN must not pass for one where it works. */
static void expect_path(const tess_attention *attention, const tess_attention_shape *s) {
    const bool fused =
        test_device() == TESS_DEVICE_CUDA && s->dtype == TESS_BF16 && s->head_dim % 8 == 0;
    const char *warning = tess_attention_warning(attention);
    EXPECT_THAT(!fused || strstr(tess_attention_path(attention), "cuDNN"), "%s", warning);
}

static void run_both_ways(tess_attention *attention, problem *p) {
    expect_path(attention, &p->args.shape);
    for (int backward = 0; backward < 2; backward++) {
        const int64_t bytes = tess_attention_workspace_bytes(attention);
        EXPECT_OK(tess_attention_run(attention, test_stream(), pass_of(p, backward, bytes),
                                     p->starts, p->documents));
    }
    EXPECT_OK(tess_stream_sync(test_stream()));
}

#define SHAPE(causal, ...) ((tess_attention_shape){TESS_F32, causal, __VA_ARGS__})

/* Samples, queries, keys, heads, KV heads, head size and window. */
static tess_attention_shape shape_at(size_t i) {
    const tess_attention_shape shapes[] = {
        SHAPE(1, 1, 1, 1, 1, 1, 2),         SHAPE(1, 3, 7, 7, 6, 2, 12),
        SHAPE(1, 1, 37, 37, 1, 1, 130),     SHAPE(1, 2, 33, 33, 3, 3, 24),
        SHAPE(1, 1, 131, 131, 2, 1, 8),     SHAPE(1, 1, 261, 261, 1, 1, 8, 50),
        SHAPE(0, 2, 35, 35, 2, 1, 64),      SHAPE(1, 2, 19, 150, 2, 1, 16),
        SHAPE(1, 1, 130, 200, 1, 1, 8, 9),  SHAPE(0, 1, 5, 101, 2, 2, 8),
        SHAPE(0, 1, 203, 203, 2, 1, 8, 21), SHAPE(0, 1, 41, 41, 1, 1, 8, 4),
        SHAPE(1, 1, 40, 51, 1, 1, 8)};
    return i < TESS_COUNT_OF(shapes) ? shapes[i] : (tess_attention_shape){0};
}

static void check_own_kernel(variant v, tess_attention_shape shape, double spread) {
    problem p = make_problem(v, shape, spread);
    const int64_t bytes =
        v.kernels->attention_bytes(&p.args.shape, tess_context_threads(test_context()));
    ALL_OK(v.kernels->attention(test_stream(), pass_of(&p, false, bytes)));
    ALL_OK(v.kernels->attention(test_stream(), pass_of(&p, true, bytes)));
    expect_reference(&p, true);
}

static void check_own_kernels(variant v) {
    const bool cuda = test_device() == TESS_DEVICE_CUDA;
    for (size_t i = 0; shape_at(i).samples; i++) {
        if (!cuda || i % 2 == v.skewed) check_own_kernel(v, shape_at(i), 2);
    }
    /* Scores in the hundreds overflow f32 unless the softmax subtracts their maximum. */
    check_own_kernel(v, SHAPE(1, 1, 70, 70, 1, 1, 8), 12);
}

static const variant in_bf16 = {NULL, TESS_BF16};

void attention_matches_both_ways(void **state) {
    for_each_variant(check_own_kernels);
    for (size_t i = 3; test_device() == TESS_DEVICE_CUDA && shape_at(i).samples; i++) {
        problem p = make_problem(in_bf16, shape_at(i), 2);
        tess_attention *attention = attention_for(p.args.shape, false, i % 3 == 0);
        run_both_ways(attention, &p);
        tess_attention_release(&attention);
        expect_reference(&p, true);
    }
}

/* Documents of one token and of none, short ones in a row, and a long one. */
static const int32_t starts[] = {0, 1, 40, 40, 45, 100, 101, 230, 300, 520, 523, 800, 1039};

static problem packed_problem(variant v, tess_attention_shape shape) {
    problem p = make_problem(v, shape, 2);
    p.starts = starts;
    p.documents = TESS_COUNT_OF(starts);
    return p;
}

void attention_keeps_documents_apart(void **state) {
    for (int form = 0; form < 4; form++) {
        const variant v = {NULL, form ? TESS_BF16 : TESS_F32};
        const int64_t heads = form == 1 ? 4 : 1, window = form == 0 || form == 2 ? 30 : 0;
        problem p =
            packed_problem(v, SHAPE(form < 3, 2, 520, 520, heads, (heads + 1) / 2, 16, window));
        tess_attention *attention = attention_for(p.args.shape, true, form == 2);
        run_both_ways(attention, &p);
        tess_attention_release(&attention);
        expect_reference(&p, false);
    }
}

/* As when sampling. The stand-in ends the process if every length gets a graph of its own. */
void attention_takes_shorter_runs(void **state) {
    tess_attention_shape largest =
        make_problem(in_bf16, SHAPE(1, 3, 41, 41, 2, 1, 8), 2).args.shape;
    tess_attention *attention = attention_for(largest, false, false);
    for (int64_t length = 1; length <= largest.keys; length++) {
        problem p = make_problem(in_bf16, SHAPE(1, 1 + length % 2, length, length, 2, 1, 8), 2);
        run_both_ways(attention, &p);
        expect_reference(&p, false);
    }
    tess_attention_release(&attention);
}

void attention_keeps_its_bits_in_slices(void **state) {
    NEED_GPU();
    for (int packed = 0; packed < 2; packed++) {
        problem p = packed ? packed_problem(in_bf16, SHAPE(1, 2, 520, 520, 4, 2, 16))
                           : make_problem(in_bf16, SHAPE(1, 2, 131, 131, 6, 2, 16), 2);
        tess_fused fused = {test_context(), NULL, p.args.shape, packed, true};
        ALL_OK(tess_nn_gpu.open(test_context(), &fused.cudnn));
        ALL_OK(tess_fused_plan(&fused));
        ALL_TRUE(tess_fused_least_bytes(&fused) < fused.workspace_bytes);
        buffer whole = p.dq.buffer;
        for (int i = 0; i < 4; i++) {
            if (i == 2) {
                whole.values = buffer_read(&whole);
                fused.workspace_bytes = tess_fused_least_bytes(&fused);
                ALL_OK(tess_op_fill(test_stream(), whole.data, TESS_BF16, whole.numel, NAN));
            }
            ALL_OK(tess_fused_run(&fused, test_stream(), pass_of(&p, i % 2, fused.workspace_bytes),
                                  p.starts, p.documents));
        }
        EXPECT_BUFFER(&whole, whole.values, 0, 0);
        tess_nn_gpu.close(test_context(), fused.cudnn);
        expect_reference(&p, !packed);
    }
}

/* Checks what a GPU's attention would be, with no context. Returns its workspace. */
static int64_t expect_plan(tess_attention_shape shape, tess_dtype dtype, bool fast,
                           const char *path, const char *warning) {
    shape.dtype = dtype;
    const tess_attention_request request = {shape, TESS_DEVICE_CUDA, 1, shape.samples > 2, fast};
    tess_attention *attention = NULL;
    ALL_OK(tess_attention_create(NULL, &request, &attention));
    const char *said = tess_attention_warning(attention);
    EXPECT_THAT(strcmp(tess_attention_path(attention), path) == 0, "%s",
                tess_attention_path(attention));
    EXPECT_THAT(warning ? said && strstr(said, warning) : !said, "%s", said ? said : "no warning");
    const int64_t bytes = tess_attention_workspace_bytes(attention);
    tess_attention_release(&attention);
    return bytes;
}

void attention_plans_its_workspace(void **state) {
    const char *const exact = "cuDNN, deterministic", *const fast = "cuDNN, fast backward";
    const tess_attention_shape usual = SHAPE(1, 2, 8192, 8192, 32, 8, 128);
    const tess_attention_shape longer = SHAPE(1, 2, 32768, 32768, 32, 8, 128);
    EXPECT(expect_plan(usual, TESS_BF16, false, exact, NULL) <= 3 * GIB / 2);
    EXPECT(expect_plan(SHAPE(1, 8, 4096, 4096, 32, 8, 64), TESS_BF16, false, exact, NULL) <=
           3 * GIB / 2);
    EXPECT(expect_plan(usual, TESS_BF16, true, fast, NULL) <= 6 * GIB / 10);
    EXPECT(expect_plan(longer, TESS_BF16, false, fast, "will not repeat bit for bit") <=
           3 * GIB / 2);
    expect_plan(SHAPE(1, 2, 64, 64, 2, 2, 20), TESS_BF16, false, "blocked", "not 20");
    expect_plan(SHAPE(1, 2, 1, 1, 2, 2, 64), TESS_BF16, false, "blocked", "one token");
    EXPECT(expect_plan(longer, TESS_F32, false, "blocked", NULL) <=
           4 * expect_plan(usual, TESS_F32, false, "blocked", NULL));
    const tess_nn_kernels *cpu = tess_nn_kernels_for(TESS_DEVICE_CPU);
    EXPECT(cpu->attention_bytes(&longer, 2) <= 4 * cpu->attention_bytes(&usual, 2));
}

void attention_says_why_it_falls_back(void **state) {
    NEED_GPU();
    const char *chosen = getenv("TESSERA_CUDNN");
    char *before = strdup(chosen ? chosen : "");
    problem p = make_problem(in_bf16, SHAPE(1, 2, 9, 9, 2, 1, 8), 2);
    setenv("TESSERA_CUDNN", "/nonexistent/libcudnn.so", 1);
    tess_attention *attention = attention_for(p.args.shape, false, false);
    setenv("TESSERA_CUDNN", before, 1);
    free(before);
    const char *warning = tess_attention_warning(attention);
    EXPECT(warning && strstr(warning, "not fused") && strstr(warning, "from TESSERA_CUDNN"));
    for (int backward = 0; backward < 2; backward++) {
        const int64_t bytes = tess_attention_workspace_bytes(attention);
        EXPECT_OK(
            tess_attention_run(attention, test_stream(), pass_of(&p, backward, bytes), NULL, 0));
    }
    tess_attention_release(&attention);
    expect_reference(&p, true);
}
