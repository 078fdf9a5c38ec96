/* The bandwidth of the memory-bound kernels against that of a plain copy, as a Markdown table.
 * Bytes are those read plus those written.
 *
 *     bench_bandwidth [--numel N] [--repeats N] [--cpu 1] */
#include "dtensor/runtime/runtime.h"
#include "tests/bench/timing.h"

#define TENSORS 64

typedef struct bench {
    tess_stream *stream;
    const tess_kernel_ops *kernels;
    int64_t numel;
    float *arrays[4]; /* each of numel + 1 */
    int64_t *steps;
} bench;

static tess_status copy(const bench *b) {
    return tess_op_copy(b->stream, b->arrays[0], b->arrays[3], (size_t)b->numel * sizeof(float));
}

static tess_status cast(const bench *b) {
    return tess_op_cast(b->stream, b->arrays[0], TESS_BF16, b->arrays[3], TESS_F32, b->numel, 1);
}

static tess_status skewed_cast(const bench *b) {
    return tess_op_cast(b->stream, b->arrays[0], TESS_BF16, b->arrays[3] + 1, TESS_F32, b->numel,
                        1);
}

static tess_status add(const bench *b) {
    return tess_op_add(b->stream, b->arrays[0], TESS_F32, b->arrays[3], TESS_BF16, b->numel, 0.5);
}

static tess_status norm(const bench *b) {
    const int64_t each = b->numel / TENSORS;
    tess_norm_item items[TENSORS];
    for (int i = 0; i < TENSORS; i++) items[i] = (tess_norm_item){b->arrays[3] + i * each, each};
    return b->kernels->norm(b->stream,
                            &(tess_norm_args){items, TENSORS, 2, (double *)b->arrays[0]});
}

static tess_status adamw(const bench *b) {
    const int64_t each = b->numel / TENSORS;
    tess_adamw_item items[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        const int64_t at = i * each;
        items[i] = (tess_adamw_item){b->arrays[0] + at,
                                     b->arrays[1] + at,
                                     b->arrays[2] + at,
                                     b->arrays[3] + at,
                                     each,
                                     b->steps + i,
                                     .lr = 1e-3,
                                     .beta1 = 0.9,
                                     .beta2 = 0.95,
                                     .eps = 1e-8,
                                     .weight_decay = 0.1};
    }
    return b->kernels->adamw(b->stream, &(tess_adamw_args){items, TENSORS});
}

/* The median of `repeats` runs, after one to warm up. The run before each timed one keeps the
 * device busy while the host launches it. */
static double seconds_of(const bench *b, tess_status (*run)(const bench *), int64_t repeats) {
    tess_context *context = tess_stream_context(b->stream);
    tess_event *start = NULL;
    tess_event *end = NULL;
    double seconds[MOST_REPEATS];
    must(tess_event_create_timed(context, &start));
    must(tess_event_create_timed(context, &end));
    for (int i = 0; i < 4; i++)
        must(tess_op_fill(b->stream, b->arrays[i], TESS_F32, b->numel + 1, 0.37));
    for (int64_t i = 0; i < repeats; i++) {
        must(run(b));
        must(tess_event_record(start, b->stream));
        must(run(b));
        must(tess_event_record(end, b->stream));
        must(tess_event_sync(end));
        must(context->backend->streams->event_seconds(start, end, &seconds[i]));
    }
    tess_event_release(&start);
    tess_event_release(&end);
    return median(seconds, repeats);
}

int main(int argc, char **argv) {
    bench b = {.numel = 1 << 28};
    int64_t repeats = 11;
    int64_t on_cpu = 0;
    const option options[] = {{"--numel", &b.numel, (int64_t)1 << 34},
                              {"--repeats", &repeats, MOST_REPEATS},
                              {"--cpu", &on_cpu, 1}};
    parse_options(argc, argv, options, TESS_COUNT_OF(options));
    b.numel = tess_round_up(b.numel, TENSORS);

    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device = on_cpu ? TESS_DEVICE_CPU : TESS_DEVICE_CUDA);
    tess_context *context = NULL;
    must(tess_context_create(&opts, &context));
    b.stream = tess_context_stream(context);
    b.kernels = tess_kernels(b.stream, TESS_MEMORY_DEVICE);
    for (int i = 0; i < 4; i++) {
        must(tess_memory_alloc(context, TESS_MEMORY_DEVICE, (size_t)(b.numel + 1) * sizeof(float),
                               (void **)&b.arrays[i]));
    }
    must(tess_memory_alloc(context, TESS_MEMORY_DEVICE, TENSORS * sizeof *b.steps,
                           (void **)&b.steps));
    must(tess_op_fill(b.stream, b.steps, TESS_I64, TENSORS, 0));

    const struct {
        const char *name;
        tess_status (*run)(const bench *);
        int bytes_per_element;
    } kernels[] = {{"copy", copy, 8},
                   {"cast", cast, 6},
                   {"cast, source off alignment", skewed_cast, 6},
                   {"add bf16 to f32", add, 10},
                   {"norm", norm, 4},
                   {"AdamW", adamw, 28}};
    printf("%s\n\n| kernel | GB/s | of copy |\n| --- | --- | --- |\n",
           tess_context_describe(context));
    double copy_rate = 0;
    for (size_t i = 0; i < TESS_COUNT_OF(kernels); i++) {
        const double bytes = (double)b.numel * kernels[i].bytes_per_element;
        const double rate = bytes / seconds_of(&b, kernels[i].run, repeats) / 1e9;
        if (i == 0) copy_rate = rate;
        printf("| %s | %.0f | %.0f%% |\n", kernels[i].name, rate, 100 * rate / copy_rate);
    }
    must(tess_context_destroy(&context));
    return 0;
}
