/* The speed of a training step's kernels at the shapes of Llama 3.2 1B, as a Markdown table.
 *
 *     bench_layers [--samples N] [--seq N] [--pad ELEMENTS] [--cpu 1] */
#include "dtensor/nn/attend.h"
#include "dtensor/runtime/runtime.h"
#include "tests/bench/timing.h"

#include <math.h>

enum { WIDTH = 2048, HIDDEN = 8192, HEADS = 32, KV_HEADS = 8, HEAD_DIM = 64, VOCABULARY = 128256 };
enum { QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM, LOSS_TOKENS = 4096, REPEATS = 7, ARRAYS = 5 };

static tess_context *context;
static tess_stream *stream;
static tess_event *events[2];
static int64_t samples = 4, seq = 4096, pad = 8, tokens;
static void *arrays[ARRAYS]; /* of normal bf16 values, since a GPU multiplies zeros faster */
static int64_t array_numel;
static int32_t *ids; /* Zipf's law, like text */

static void *allocate(int64_t bytes) {
    void *data = NULL;
    must(tess_memory_alloc(context, TESS_MEMORY_DEVICE, (size_t)bytes, &data));
    return data;
}

static void refill(void) {
    for (int i = 0; i < ARRAYS; i++) {
        const tess_random_args args = {arrays[i],
                                       TESS_BF16,
                                       TESS_RANDOM_NORMAL,
                                       0,
                                       1,
                                       1,
                                       i,
                                       {1, 0, 0, {array_numel}, {1}, {1}}};
        must(tess_kernels(stream, TESS_MEMORY_DEVICE)->random(stream, &args));
    }
}

/* Prints the mean time of `call`, which runs once before the clock starts, and `work` a second. */
#define TIME(name, work, unit, call)                                                               \
    do {                                                                                           \
        double seconds = 0;                                                                        \
        for (int repeat = 0; repeat <= REPEATS; repeat++) {                                        \
            must(call);                                                                            \
            if (repeat % REPEATS == 0) must(tess_event_record(events[repeat > 0], stream));        \
        }                                                                                          \
        must(tess_event_sync(events[1]));                                                          \
        must(context->backend->streams->event_seconds(events[0], events[1], &seconds));            \
        printf("| %s | %.3f | %.0f %s |\n", name, 1e3 * seconds / REPEATS,                         \
               REPEATS * (double)(work) / seconds / (*(unit) == 'G' ? 1e9 : 1e12), unit);          \
        fflush(stdout);                                                                            \
    } while (0)

static void time_norm(const tess_nn_kernels *nn, const char *name, int64_t groups, int64_t width) {
    const int64_t row = groups * width, bytes = 2 * tokens * row;
    tess_nn_norm_args a = {.dtype = TESS_BF16,
                           .grad_dtype = TESS_F32,
                           .eps = 1e-5F,
                           .tokens = tokens,
                           .groups = groups,
                           .width = width,
                           .weight = arrays[0],
                           .x = {arrays[0], row},
                           .y = {arrays[1], row},
                           .stats = allocate(8 * tokens * groups),
                           .dweight = allocate(4 * width),
                           .workspace = arrays[4],
                           .whole_width = width,
                           .share = 1};
    TIME(name, 2 * bytes, "GB/s", nn->norm(stream, &a));
    a.dy = (tess_pitched){arrays[2], row};
    a.dx = a.residual = (tess_pitched){arrays[3], row};
    TIME("... backward", 5 * bytes, "GB/s", nn->norm_backward(stream, &a));
}

static tess_status loss(const tess_kernel_ops *kernels, const tess_cross_entropy_args *args) {
    TESS_TRY(kernels->softmax_stats(stream, args));
    return kernels->cross_entropy(stream, args);
}

static void time_rows(const tess_nn_kernels *nn, const tess_kernel_ops *kernels) {
    time_norm(nn, "RMSNorm", 1, WIDTH);
    time_norm(nn, "RMSNorm, half as wide", 1, WIDTH / 2);
    time_norm(nn, "RMSNorm, wider by half", 1, WIDTH / 2 * 3);
    time_norm(nn, "RMSNorm of each head", HEADS, HEAD_DIM);
    tess_nn_activation_args gate = {
        TESS_BF16,          TESS_SILU, true, false, tokens, HIDDEN, {arrays[0], 2 * HIDDEN},
        {arrays[1], HIDDEN}};
    TIME("SwiGLU", 6 * tokens * HIDDEN, "GB/s", nn->activation(stream, &gate));
    gate.backward = true;
    TIME("... backward", 12 * tokens * HIDDEN, "GB/s", nn->activation(stream, &gate));
    const tess_nn_rope_args rope = {TESS_BF16, false, tokens,    HEADS + KV_HEADS, HEAD_DIM,
                                    HEAD_DIM,  ids,   arrays[4], {arrays[0], QKV}};
    TIME("RoPE", 4 * tokens * rope.heads * HEAD_DIM, "GB/s", nn->rope(stream, &rope));
    const tess_embedding_args table = {
        arrays[0], arrays[2], TESS_F32, TESS_BF16, ids, tokens, WIDTH, 0, array_numel / 2 / WIDTH};
    TIME("embedding backward", 2 * tokens * WIDTH, "GB/s",
         kernels->embedding_backward(stream, &table));
    refill();
    double *sums = allocate(2 * sizeof(double));
    must(tess_op_fill(stream, sums, TESS_F64, 2, 1));
    const tess_cross_entropy_args logits = {.logits = arrays[0],
                                            .grad = arrays[0],
                                            .dtype = TESS_BF16,
                                            .ignore_index = -1,
                                            .targets = ids,
                                            .tokens = tess_min(tokens, LOSS_TOKENS),
                                            .columns = VOCABULARY,
                                            .vocabulary = VOCABULARY,
                                            .stats = arrays[4],
                                            .shards = 1,
                                            .token_count = sums,
                                            .loss = sums + 1,
                                            .grad_scale = 1};
    TIME("loss and its gradient", 4 * logits.tokens * VOCABULARY, "GB/s", loss(kernels, &logits));
}

/* With `packed`, documents of 512 tokens on average, and at least one in each sample. */
static void time_attention(tess_device device, bool fast, bool packed) {
    const tess_attention_request request = {
        {TESS_BF16, true, samples, seq, seq, HEADS, KV_HEADS, HEAD_DIM, 0, 0.125},
        device,
        tess_context_threads(context),
        packed,
        fast};
    tess_attention *attention = NULL;
    must(tess_attention_create(context, &request, &attention));
    int32_t *starts = calloc((size_t)tokens, sizeof *starts), documents = 0;
    unsigned short seed[3] = {1, 2, 3};
    double pairs = 0;
    for (int32_t t = 0; starts && t < tokens; t++) {
        if (t % seq == 0 || (packed && nrand48(seed) % 512 == 0)) starts[documents++] = t;
        pairs += t + 1 - starts[documents - 1];
    }
    const int64_t bytes = tess_attention_workspace_bytes(attention);
    const tess_pitched qkv = {arrays[0], QKV}, dqkv = {arrays[3], QKV};
    const int64_t k_at = HEADS * HEAD_DIM, v_at = k_at + KV_HEADS * HEAD_DIM;
    tess_attention_args a = {request.shape,
                             false,
                             qkv,
                             {arrays[1], WIDTH},
                             {arrays[2], WIDTH},
                             dqkv,
                             tess_pitched_at(qkv, TESS_BF16, 0, k_at),
                             tess_pitched_at(qkv, TESS_BF16, 0, v_at),
                             tess_pitched_at(dqkv, TESS_BF16, 0, k_at),
                             tess_pitched_at(dqkv, TESS_BF16, 0, v_at),
                             arrays[4],
                             allocate(bytes)};
    char name[128];
    snprintf(name, sizeof name, "attention%s (%s; %" PRId64 " MiB)", packed ? " in documents" : "",
             tess_attention_path(attention), bytes >> 20);
    for (int backward = 0; backward < 2; backward++) {
        a.backward = backward;
        TIME(backward ? "... backward" : name, (backward ? 10 : 4) * pairs * WIDTH, "TFLOP/s",
             tess_attention_run(attention, stream, &a, packed ? starts : NULL, documents));
    }
    tess_attention_release(&attention);
    free(starts);
}

static tess_status multiply(const tess_gemm *products) {
    for (int i = 0; i < 3; i++) TESS_TRY(tess_op_gemm(stream, &products[i]));
    return TESS_OK;
}

/* A linear layer's three products, with rows padded to a multiple of `pad`. */
static void time_linear(int64_t outputs, int64_t inputs) {
    const int64_t rows = tess_min(tokens, 2 * LOSS_TOKENS);
    const int64_t in = tess_round_up(inputs, pad), out = tess_round_up(outputs, pad);
    const tess_matrix x = {arrays[0], TESS_BF16, false, in}, w = {arrays[1], TESS_BF16, false, in};
    const tess_matrix dy = {arrays[2], TESS_BF16, false, out};
    const tess_gemm products[] = {
        TESS_GEMM(.m = rows, .n = outputs, .k = inputs, .a = x, .b = {w.data, TESS_BF16, true, in},
                  .c = {arrays[3], TESS_BF16, false, out}),
        TESS_GEMM(.m = rows, .n = inputs, .k = outputs, .a = dy, .b = w,
                  .c = {arrays[3], TESS_BF16, false, in}),
        TESS_GEMM(.m = outputs, .n = inputs, .k = rows, .a = {dy.data, TESS_BF16, true, out},
                  .b = x, .c = {arrays[4], TESS_F32, false, in})};
    char name[64];
    snprintf(name, sizeof name, "products, %" PRId64 " to %" PRId64, inputs, outputs);
    if (outputs * in * 2 > array_numel) return;
    TIME(name, 6 * rows * inputs * outputs, "TFLOP/s", multiply(products));
}

int main(int argc, char **argv) {
    int64_t on_cpu = 0;
    const option options[] = {{"--samples", &samples, 64},
                              {"--seq", &seq, 32768},
                              {"--pad", &pad, 256},
                              {"--cpu", &on_cpu, 1}};
    parse_options(argc, argv, options, TESS_COUNT_OF(options));
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device = on_cpu ? TESS_DEVICE_CPU : TESS_DEVICE_CUDA);
    must(tess_context_create(&opts, &context));
    stream = tess_context_stream(context);
    tokens = samples * seq;
    array_numel = tess_max(tess_max(tess_min(tokens, LOSS_TOKENS), 2 * HEAD_DIM) * VOCABULARY,
                           2 * tokens * HIDDEN);
    for (int i = 0; i < ARRAYS; i++) arrays[i] = allocate(2 * array_numel);
    for (int i = 0; i < 2; i++) must(tess_event_create_timed(context, &events[i]));
    int32_t *drawn = calloc((size_t)tokens, sizeof *drawn);
    for (int64_t t = 0; drawn && t < tokens; t++)
        drawn[t] = (int32_t)pow(VOCABULARY, drand48()) - 1;
    ids = allocate(tokens * (int64_t)sizeof *ids);
    must(tess_op_upload(stream, ids, drawn, (size_t)tokens * sizeof *ids));
    free(drawn);

    printf("%s\n\n| kernel | ms | rate |\n| --- | --- | --- |\n", tess_context_describe(context));
    refill();
    const int64_t linears[][2] = {{50304, 1024}, {50257, 1024}, {5632, 1024},
                                  {5622, 1024},  {1024, 2816},  {1024, 2811}};
    for (size_t i = 0; i < TESS_COUNT_OF(linears); i++) time_linear(linears[i][0], linears[i][1]);
    time_rows(tess_nn_kernels_for(opts.device), tess_kernels(stream, TESS_MEMORY_DEVICE));
    refill();
    for (int form = 0; form < 4; form++) time_attention(opts.device, form % 2, form / 2);
    for (int i = 0; i < 2; i++) tess_event_release(&events[i]);
    must(tess_context_destroy(&context));
    return 0;
}
