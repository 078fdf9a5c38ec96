/* The matrix products of one training step of the `bench` model: plain oneDNN against tess_op_gemm.
 *
 *     bench_gemm [--threads N] [--tokens N] [--repeats N]
 *
 * Prints a JSON line for each type and product, and for each type one with "product": "step" that
 * weights them as a step does. Rates are medians of alternating runs. oneDNN's f32 rate is the
 * better of its sgemm and its matmul. Where it has no bf16 kernel its f32 rate stands in, and
 * "onednn_dtype" says so. */
#include "dtensor/backend/cpu/gemm.h"
#include "dtensor/core/util.h"
#include "tests/bench/timing.h"

#include <dnnl.h>
#include <omp.h>
#include <string.h>

#define WIDTH 512
#define VOCABULARY 8192

typedef struct layer {
    const char *name;
    int64_t inputs, outputs, per_step;
} layer;

static const layer layers[] = {{"qkv", WIDTH, 1024, 8},
                               {"o", WIDTH, WIDTH, 8},
                               {"gate_up", WIDTH, 2816, 8},
                               {"down", 1408, WIDTH, 8},
                               {"head", WIDTH, VOCABULARY, 1}};

typedef enum pass { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, PASSES } pass;
static const char *const pass_names[] = {"forward", "input_grad", "weight_grad"};

typedef struct bench {
    int64_t threads, tokens, repeats;
    tess_context *context;
    tess_onednn *onednn;
    void *inputs[2][2]; /* a and b, in f32 and in bf16 */
    void *output;
} bench;

typedef struct result {
    double operations, onednn_seconds, tessera_seconds;
    tess_dtype onednn_dtype;
} result;

static tess_gemm product_of(const bench *b, const layer *l, pass p, tess_dtype dtype) {
    const int64_t sizes[PASSES][3] = {{b->tokens, l->outputs, l->inputs},
                                      {b->tokens, l->inputs, l->outputs},
                                      {l->outputs, l->inputs, b->tokens}};
    tess_gemm g =
        TESS_GEMM(.m = sizes[p][0], .n = sizes[p][1], .k = sizes[p][2], .batch = 1, .alpha = 1);
    void *const *inputs = b->inputs[dtype == TESS_BF16];
    g.a = (tess_matrix){inputs[0], dtype, p == WEIGHT_GRADIENT, p == WEIGHT_GRADIENT ? g.m : g.k};
    g.b = (tess_matrix){inputs[1], dtype, p == FORWARD, p == FORWARD ? g.k : g.n};
    g.c = (tess_matrix){b->output, p == WEIGHT_GRADIENT ? TESS_F32 : dtype, false, g.n};
    return g;
}

/* These three return seconds; this one 0 if oneDNN has no fast kernel. */
static double time_matmul(bench *b, const tess_gemm *g) {
    const double start = tess_clock_seconds();
    bool done;
    must(tess_onednn_gemm(&b->onednn, g, (int32_t)b->threads, &done));
    return done ? tess_clock_seconds() - start : 0;
}

static double time_sgemm(const tess_gemm *g) {
    const double start = tess_clock_seconds();
    const dnnl_status_t code =
        dnnl_sgemm(g->a.transposed ? 'T' : 'N', g->b.transposed ? 'T' : 'N', g->m, g->n, g->k, 1,
                   g->a.data, g->a.row_stride, g->b.data, g->b.row_stride, 0, g->c.data, g->n);
    if (code != dnnl_success) must(tess_error_set(TESS_ERR_DEVICE, "dnnl_sgemm failed"));
    return tess_clock_seconds() - start;
}

static double time_tessera(const bench *b, const tess_gemm *g) {
    const double start = tess_clock_seconds();
    must(tess_op_gemm(tess_context_stream(b->context), g));
    must(tess_context_sync(b->context));
    return tess_clock_seconds() - start;
}

static result measure(bench *b, const layer *l, pass p, tess_dtype dtype) {
    const tess_gemm ours = product_of(b, l, p, dtype);
    const tess_gemm wide = product_of(b, l, p, TESS_F32);
    const bool native = dtype != TESS_F32 && time_matmul(b, &ours) > 0;
    double sgemm[MOST_REPEATS], matmul[MOST_REPEATS], tessera[MOST_REPEATS];
    for (int64_t i = 0; i < b->repeats; i++) {
        sgemm[i] = time_sgemm(&wide);
        matmul[i] = time_matmul(b, native ? &ours : &wide);
        tessera[i] = time_tessera(b, &ours);
    }
    result r = {2.0 * (double)(ours.m * ours.n * ours.k), median(sgemm, b->repeats),
                median(tessera, b->repeats), TESS_F32};
    const double matmul_seconds = median(matmul, b->repeats);
    if (matmul_seconds > 0 && matmul_seconds < r.onednn_seconds) {
        r.onednn_seconds = matmul_seconds;
        r.onednn_dtype = native ? dtype : TESS_F32;
    }
    return r;
}

static void print(const bench *b, tess_dtype dtype, const char *layer_name, const char *product,
                  result r) {
    const double gflop = r.operations / 1e9;
    print_json(json_pack("{ss ss ss sI sI sf ss sf sf}", "dtype", tess_dtype_name(dtype), "layer",
                         layer_name, "product", product, "tokens", (json_int_t)b->tokens, "threads",
                         (json_int_t)b->threads, "gflop", gflop, "onednn_dtype",
                         tess_dtype_name(r.onednn_dtype), "onednn_gflops", gflop / r.onednn_seconds,
                         "tessera_gflops", gflop / r.tessera_seconds));
}

static void run_type(bench *b, tess_dtype dtype) {
    result step = {.onednn_dtype = TESS_F32};
    for (const layer *l = layers; l < layers + TESS_COUNT_OF(layers); l++) {
        for (pass p = FORWARD; p < PASSES; p++) {
            const result r = measure(b, l, p, dtype);
            print(b, dtype, l->name, pass_names[p], r);
            step.operations += (double)l->per_step * r.operations;
            step.onednn_seconds += (double)l->per_step * r.onednn_seconds;
            step.tessera_seconds += (double)l->per_step * r.tessera_seconds;
            if (r.onednn_dtype == dtype) step.onednn_dtype = dtype;
        }
    }
    print(b, dtype, "all", "step", step);
}

static void allocate(bench *b) {
    const int64_t numel = tess_max(b->tokens, WIDTH) * VOCABULARY;
    const size_t bytes = (size_t)numel * sizeof(float);
    must(tess_memory_alloc(b->context, TESS_MEMORY_DEVICE, bytes, &b->output));
    memset(b->output, 0, bytes);
    for (int side = 0; side < 2; side++) {
        must(tess_memory_alloc(b->context, TESS_MEMORY_DEVICE, bytes, &b->inputs[0][side]));
        must(tess_memory_alloc(b->context, TESS_MEMORY_DEVICE, bytes / 2, &b->inputs[1][side]));
        float *values = b->inputs[0][side];
        for (int64_t i = 0; i < numel; i++) values[i] = (float)(i * 7919 % 2003) / 1001 - 1;
        must(tess_host_cast(b->inputs[1][side], TESS_BF16, values, TESS_F32, numel));
    }
}

int main(int argc, char **argv) {
    bench b = {.threads = 1, .tokens = 512, .repeats = 5};
    const option options[] = {{"--threads", &b.threads, 4096},
                              {"--tokens", &b.tokens, 1 << 16},
                              {"--repeats", &b.repeats, MOST_REPEATS}};
    parse_options(argc, argv, options, TESS_COUNT_OF(options));
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.threads = (int32_t)b.threads);
    must(tess_context_create(&opts, &b.context));
    omp_set_num_threads((int)b.threads);
    allocate(&b);
    run_type(&b, TESS_F32);
    run_type(&b, TESS_BF16);
    tess_onednn_free(b.onednn);
    must(tess_context_destroy(&b.context));
    return 0;
}
