/* Attention along "cp" against the same attention on one rank. */
#include "dtensor/nn/layer.h"
#include "tests/shard/trace.h"
#include "tests/support/harness.h"

#include <math.h>
#include <stdlib.h>
#include <tessera/sdpa.h>

enum { Q, K, V, OUT_GRAD, OUT, Q_GRAD, K_GRAD, V_GRAD, TENSORS };

typedef struct problem {
    int64_t samples, length;
    tess_sdpa_opts opts;
    const int32_t *starts;
    int64_t documents;
} problem;

/* A layer that has nothing but attention, whose tensors share the rows of one matrix. */
typedef struct layer {
    tess_nn_site site;
    tess_sdpa *sdpa;
    tess_nn_run run;
    tess_layer_pass pass;
    tess_sdpa_args args;
    int64_t columns[TENSORS + 1], bounds[4];
} layer;

/* With no `group`, it has whole samples. */
static layer *declare(tess_context *context, tess_group *group, const problem *p,
                      tess_dtype dtype) {
    layer *l = test_host(sizeof *l);
    tess_layer_setup *setup = &l->site.setup;
    *setup = (tess_layer_setup){.context = context,
                                .dtype = dtype,
                                .device = test_device(),
                                .samples = p->samples,
                                .whole_length = p->length,
                                .cp_rank = group ? test_rank() : 0,
                                .cp_size = group ? test_size() : 1};
    setup->length = tess_ceil_div(p->length, setup->cp_size);
    l->site.threads = tess_context_threads(context);
    l->site.documents = p->documents > 0;
    ALL_OK(tess_layer_add_sdpa(setup, &p->opts, &l->sdpa));
    const tess_attention *path = l->site.shared->attention;
    if (test_device() == TESS_DEVICE_CUDA && dtype == TESS_BF16 && p->length > 1)
        EXPECT_THAT(strstr(tess_attention_path(path), "cuDNN"), "%s", tess_attention_warning(path));
    l->run.workspace = test_to_device(NULL, (size_t)l->site.workspace_bytes);
    l->pass = (tess_layer_pass){.stream = tess_context_stream(context),
                                .saved = test_to_device(NULL, (size_t)setup->saved_bytes),
                                .scratch = test_to_device(NULL, (size_t)setup->scratch_bytes),
                                .run = &l->run,
                                .cp_group = group};
    for (int i = 0; i < TENSORS; i++) {
        const bool of_keys = i == K || i == V || i >= K_GRAD;
        const int64_t heads = of_keys ? p->opts.kv_heads : p->opts.heads;
        l->columns[i + 1] = l->columns[i] + heads * p->opts.head_dim;
    }
    return l;
}

/* Where an element of the layer's matrix lies in that of whole samples. */
static int64_t whole_index(const layer *l, int64_t i) {
    const int64_t width = l->columns[TENSORS], own = i / width % l->pass.length;
    const int64_t early = l->bounds[1] - l->bounds[0];
    const int64_t token = own < early ? l->bounds[0] + own : l->bounds[2] + own - early;
    return (i / width / l->pass.length * l->pass.whole_length + token) * width + i % width;
}

static int64_t numel_of(const layer *l) {
    return l->pass.samples * l->pass.length * l->columns[TENSORS];
}

/* Inputs are uniform in [-2, 2], and results start as NaN. */
static void load(layer *l, const problem *p) {
    const tess_layer_setup *setup = &l->site.setup;
    l->pass.samples = p->samples;
    l->pass.whole_length = p->length;
    l->pass.length = tess_cp_share(p->length, setup->cp_size, setup->cp_rank, l->bounds);
    l->pass.document_starts = p->starts;
    l->pass.document_count = p->documents;
    const int64_t numel = numel_of(l), width = l->columns[TENSORS];
    float *values = test_host((size_t)numel * sizeof *values);
    for (int64_t i = 0; i < numel; i++) {
        const float value = (float)(tess_digest_int(1, whole_index(l, i)) % 4001) / 1000 - 2;
        values[i] = i % width < l->columns[OUT] ? value : NAN;
    }
    const size_t bytes = (size_t)numel * tess_dtype_bytes(setup->dtype);
    void *rounded = test_host(bytes);
    EXPECT_OK(tess_host_cast(rounded, setup->dtype, values, TESS_F32, numel));
    void *data = test_to_device(rounded, bytes);
    tess_sdpa_args *a = &l->args;
    tess_matrix *const all[] = {&a->q,   &a->k,      &a->v,      &a->out_grad,
                                &a->out, &a->q_grad, &a->k_grad, &a->v_grad};
    a->struct_size = sizeof *a;
    for (int i = 0; i < TENSORS; i++) {
        *all[i] = (tess_matrix){tess_element(data, setup->dtype, l->columns[i]), setup->dtype,
                                .row_stride = width};
    }
}

/* Other layers use the scratch memory as soon as the call returns. */
static void call(layer *l, bool backward) {
    static const tess_tp_result no_grads;
    l->pass.grads = backward ? &no_grads : NULL;
    EXPECT_OK(tess_layer_sdpa(&l->pass, l->sdpa, &l->args));
    EXPECT_OK(
        tess_op_fill(l->pass.stream, l->pass.scratch, TESS_U8, l->site.setup.scratch_bytes, 255));
}

static const float *results_of(layer *l, const problem *p) {
    load(l, p);
    call(l, false);
    call(l, true);
    const tess_dtype dtype = l->site.setup.dtype;
    float *values = test_host((size_t)numel_of(l) * sizeof *values);
    const void *found = test_to_host(l->args.q.data, (size_t)numel_of(l) * tess_dtype_bytes(dtype));
    EXPECT_OK(tess_host_cast(values, TESS_F32, found, dtype, numel_of(l)));
    return values;
}

static void compare(layer *split, layer *whole, const problem *p) {
    const float *expected = results_of(whole, p);
    tess_group *group = split->pass.cp_group;
    const int64_t before = tess_group_received_bytes(group);
    const float *found = results_of(split, p);
    const tess_nn_traffic *traffic = split->site.traffic;
    EXPECT(tess_group_received_bytes(group) - before ==
           p->samples * tess_ceil_div(p->length, test_size()) *
               (traffic[TESS_NN_FORWARD].cp_bytes + traffic[TESS_NN_BACKWARD].cp_bytes));
    /* In bf16, each stretch rounds its terms of a key's gradient, which may cancel. */
    const double noise = split->site.setup.dtype == TESS_BF16 ? 0x1p-5 : 1e-5;
    bool right = true;
    for (int64_t i = 0; right && i < numel_of(split); i++) {
        const int64_t at = whole_index(split, i), width = split->columns[TENSORS];
        right = EXPECT_THAT(fabsf(found[i] - expected[at]) <= noise * fmaxf(1, fabsf(expected[at])),
                            "length %" PRId64 ", window %" PRId64 ", causal %d: [%" PRId64
                            ", %" PRId64 "] is %g, not %g",
                            p->length, p->opts.window, p->opts.causal, at / width, at % width,
                            found[i], expected[at]);
    }
    ALL_PASSED(right);
}

static void check(const problem *p, tess_dtype dtype, int64_t shortest) {
    layer *split = declare(test_context(), tess_context_group(test_context()), p, dtype);
    layer *whole = declare(test_context(), NULL, p, dtype);
    for (problem some = *p; some.length >= shortest; some.length--) {
        compare(split, whole, &some);
        some.samples = 1 + some.length % p->samples;
    }
    tess_nn_site_release(&split->site);
    tess_nn_site_release(&whole->site);
}

/* Heads, KV heads, window and causal. */
#define HEADS(heads, ...) TESS_SDPA_OPTS(heads, 8, __VA_ARGS__)
#define MASK(w, c) .window = (w), .causal = (c)

static void every_mask_holds_at_every_length(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    const problem problems[] = {{1, 37, HEADS(4, 2, MASK(0, 1))},  {2, 23, HEADS(6, 6, MASK(5, 1))},
                                {4, 16, HEADS(2, 2, MASK(0, 0))},  {1, 41, HEADS(2, 1, MASK(4, 0))},
                                {2, 19, HEADS(1, 1, MASK(17, 0))}, {3, 3, HEADS(2, 1, MASK(0, 1))},
                                {1, 1, HEADS(1, 1, MASK(0, 1))},   {1, 5, HEADS(3, 3, MASK(1, 0))}};
    for (size_t i = 0; i < 2 * TESS_COUNT_OF(problems); i++) {
        check(&problems[i / 2], i % 2 ? TESS_BF16 : TESS_F32, problems[i / 2].length);
    }
}

/* Documents of one token and of none, short ones in a row, and ones that cross several ranks. */
static void documents_stay_apart(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    static const int32_t few[] = {0, 1, 9, 9, 11, 30, 31, 33, 45, 47, 60, 89};
    for (int form = 0; form < 4; form++) {
        const tess_sdpa_opts mask = HEADS(2, 1, MASK(form % 2 * 6, form / 2));
        const problem p = {2, 45, mask, few, TESS_COUNT_OF(few)};
        check(&p, TESS_F32, p.length);
        check(&p, TESS_BF16, p.length);
    }
}

/* Several of cuDNN's tiles, and documents for more than one of its graphs. */
static void long_samples_hold(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    static const int32_t starts[] = {0, 3, 135, 140, 150, 270, 400, 404, 545, 600, 601};
    check(&(problem){1, 523, HEADS(4, 2, MASK(0, 1))}, TESS_BF16, 523);
    for (int form = 0; form < 4; form++) {
        const problem p = {1, 1031, HEADS(1, 1, MASK(form % 2 * 200, form / 2)), starts,
                           TESS_COUNT_OF(starts)};
        check(&p, TESS_BF16, p.length);
    }
}

/* As when sampling. The stand-in ends the process if every length gets a graph of its own. */
static void samples_may_be_shorter_than_planned(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    check(&(problem){2, 39, HEADS(2, 1, MASK(0, 1))}, TESS_BF16, 1);
    check(&(problem){1, 13, HEADS(1, 1, MASK(3, 0))}, TESS_BF16, 1);
}

/* Such a GPU has no deterministic backward for documents, which the plan must find out. */
static void stretches_of_one_token_run_on_sm_80(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    const problem p = {1, 4 * test_size() - 1, HEADS(2, 1, MASK(0, 1))};
    setenv("STANDIN_SM", "80", 1);
    check(&p, TESS_BF16, p.length);
    unsetenv("STANDIN_SM");
}

/* Only the order of streams and events is asked, so no timing can change the verdict. */
static void collectives_run_beside_attention(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    NEED_CPU();
    enum { ROUNDS = 4 };
    const problem p = {1, 24, HEADS(8, 8, MASK(0, 1))};
    tess_context *context = NULL;
    ALL_OK(tess_context_create(
        &(tess_context_opts)TESS_CONTEXT_OPTS(.stream_mode = TESS_STREAMS_THREADS), &context));
    layer *l = declare(context, tess_context_group(context), &p, TESS_F32);
    load(l, &p);
    for (int backward = 0; backward < 2; backward++) {
        trace *t = trace_start(context);
        call(l, backward);
        trace_stop(t);
        EXPECT(t->host_waits == 0 && trace_count(t, "attention *") == ROUNDS);
        EXPECT(trace_count(t, "reduce-scatter *") == backward * ROUNDS);
        for (int i = 1; i < ROUNDS; i++) {
            const trace_op *earlier = trace_find(t, i - 1, "attention *");
            const trace_op *later = trace_find(t, i, "attention *");
            const trace_op *gather = trace_find(t, i, "all-gather *");
            EXPECT(trace_follows(later, gather));
            EXPECT(!trace_follows(earlier, gather) && !trace_follows(gather, earlier));
            if (!backward) continue;
            const trace_op *sum = trace_find(t, i - 1, "reduce-scatter *");
            EXPECT(trace_follows(sum, earlier));
            EXPECT(!trace_follows(later, sum) && !trace_follows(sum, later));
        }
    }
    tess_nn_site_release(&l->site);
    ALL_OK(tess_context_destroy(&context));
}

static void bad_options_and_tensors_are_refused(void **state) {
    const problem p = {1, 9, HEADS(2, 1, MASK(0, 1))};
    layer *l = declare(test_context(), NULL, &p, TESS_F32);
    tess_sdpa *none = NULL;
    EXPECT_ERROR(tess_layer_add_sdpa(&l->site.setup, &(tess_sdpa_opts)HEADS(3, 2), &none),
                 TESS_ERR_ARGUMENT, "2 kv_heads do not divide 3 heads");
    EXPECT_ERROR(tess_layer_add_sdpa(&l->site.setup, NULL, &none), TESS_ERR_ARGUMENT, "heads is 0");
    load(l, &p);
    l->args.v.dtype = TESS_BF16;
    EXPECT_ERROR(tess_layer_sdpa(&l->pass, l->sdpa, &l->args), TESS_ERR_ARGUMENT,
                 "v as rows of 8 in f32");
    tess_nn_site_release(&l->site);
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(every_mask_holds_at_every_length),
                                       RANK_TEST(documents_stay_apart),
                                       RANK_TEST(long_samples_hold),
                                       RANK_TEST(stretches_of_one_token_run_on_sm_80),
                                       RANK_TEST(samples_may_be_shorter_than_planned),
                                       RANK_TEST(collectives_run_beside_attention),
                                       RANK_TEST(bad_options_and_tensors_are_refused)};
    return RUN_RANK_TESTS(tests);
}
