/* That communication overlaps, read from a trace. Some ranks hold one collective back until their
 * peers have finished the work that should run beside it, so without the overlap the job times out.
 */
#include "dtensor/runtime/runtime.h"
#include "tests/support/harness.h"

#include <jansson.h>
#include <math.h>
#include <string.h>
#include <tessera/tessera.h>

enum { TOKENS = 12, WIDTH = 8, CHUNKS = 3 };

typedef struct job {
    tess_context *context;
    tess_mesh *mesh;
    tess_tp *tp;
    tess_dtensor *weight;
    tess_tp_linear args;
    tess_tensor x, y, dx, dw;
    int collectives_left;
} job;

static tess_tensor ones(const job *j, int64_t rows, int64_t columns) {
    tess_tensor t = {NULL, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(rows, columns)};
    ALL_OK(tess_memory_alloc(j->context, t.memory, (size_t)(rows * columns) * 4, &t.data));
    ALL_OK(tess_op_fill(j->context->compute, t.data, TESS_F32, rows * columns, 1));
    return t;
}

static void start(job *j, tess_tp_style style, bool sequence_parallel) {
    *j = (job){0};
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device = test_device(), .stream_mode = TESS_STREAMS_THREADS,
                          .trace_path = test_path("trace.json"));
    const tess_tp_opts tp_opts =
        TESS_TP_OPTS(.sequence_parallel = sequence_parallel, .max_tokens = TOKENS,
                     .max_width = WIDTH, .chunks = CHUNKS);
    const tess_axis axes[] = {{"dp", TESS_INFER}, {"tp", tess_min(2, test_size())}};
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_context_create(&opts, &j->context));
    j->context->opts.check = false; /* comparing each collective makes the ranks meet */
    ALL_OK(tess_mesh_create(j->context, axes, 2, NULL, &j->mesh));
    ALL_OK(tess_tp_create(j->mesh, "tp", &tp_opts, &j->tp));
    ALL_OK(tess_tp_plan_create(&(tess_tp_rule){"w", style}, 1,
                               &(tess_tp_param){"w", TESS_SHAPE(WIDTH, WIDTH)}, 1, &plan));
    ALL_OK(tess_tp_plan_dtensor(plan, 0, j->tp, TESS_F32, &j->weight));
    tess_tp_plan_release(&plan);

    const int64_t *dims = tess_dtensor_local(j->weight)->shape.dims;
    const int64_t outer = tess_tp_tokens(j->tp, TOKENS, NULL);
    j->x = ones(j, style == TESS_TP_ROW ? TOKENS : outer, dims[1]);
    j->y = ones(j, style == TESS_TP_ROW ? outer : TOKENS, dims[0]);
    j->dx = ones(j, j->x.shape.dims[0], dims[1]);
    j->dw = ones(j, dims[0], dims[1]);
    j->args = (tess_tp_linear)TESS_TP_LINEAR(.weight = j->weight, .input = &j->x, .output = {&j->y},
                                             .output_grad = &j->y, .input_grad = {&j->dx},
                                             .weight_grad = {&j->dw});
}

typedef tess_status (*layer_call)(tess_tp *, const tess_tp_linear *);

/* A GPU's first launches and NCCL's first connections wait for everything. */
static void warm_up(job *j, layer_call run) {
    ALL_OK(tess_dtensor_bind(j->weight, ones(j, WIDTH, WIDTH).data));
    ALL_OK(run(j->tp, &j->args));
    ALL_OK(tess_context_sync(j->context));
}

/* Returns rank 0's trace there, and NULL elsewhere. */
static json_t *finish(job *j) {
    j->context->observer.notify = NULL;
    tess_dtensor_release(&j->weight);
    tess_tp_release(&j->tp);
    tess_mesh_release(&j->mesh);
    ALL_OK(tess_context_destroy(&j->context));
    if (test_rank() != 0) return NULL;
    json_t *trace = json_load_file(test_path("trace.json"), 0, NULL);
    EXPECT(trace);
    return trace;
}

/* When rank 0's span of this name ended that has `later` such spans after it; NaN without one. */
static double end_of(json_t *trace, const char *name, int later) {
    const json_t *events = json_object_get(trace, "traceEvents");
    double ends[64] = {0}; /* for each track, the innermost end not yet matched to a beginning */
    for (size_t i = json_array_size(events); i-- > 0;) {
        const char *phase = "", *found = "";
        int rank = -1, track = 0;
        double time = 0;
        json_unpack(json_array_get(events, i), "{ss s?s si s?i s?F}", "ph", &phase, "name", &found,
                    "pid", &rank, "tid", &track, "ts", &time);
        if (rank != 0) continue;
        if (*phase == 'E') ends[track] = time;
        if (*phase == 'B' && strcmp(found, name) == 0 && later-- == 0) return ends[track];
    }
    return NAN;
}

static void meet(const job *j) {
    EXPECT_OK(tess_group_agree(tess_context_group(j->context), TESS_OK));
}

/* Odd ranks stop before the pass's last collective but one. The others let them go on when every
 * product that was issued before the last collective has run. */
static void hold_a_chunk(void *user, const tess_issue *issue) {
    job *j = user;
    if (issue->kind != TESS_ISSUE_COLLECTIVES) return;
    const bool odd = test_rank() % 2;
    if (--j->collectives_left != odd) return;
    if (!odd) EXPECT_OK(tess_stream_sync(j->context->compute));
    meet(j);
}

typedef struct pass {
    layer_call run;
    tess_tp_style style;
    bool sequence_parallel;
    const char *collective;
    int collectives;
    int later_products; /* than the one that runs beside the held collective */
} pass;

static void each_pass_multiplies_while_a_chunk_travels(void **state) {
    NEED_RANKS_THAT(ranks % 2 == 0);
    const pass passes[] = {
        {tess_tp_column_forward, TESS_TP_COLUMN, true, "all-gather", CHUNKS, 2},
        {tess_tp_column_backward, TESS_TP_COLUMN, true, "reduce-scatter", CHUNKS + 1, 1},
        {tess_tp_column_backward, TESS_TP_COLUMN, false, "all-reduce", CHUNKS, 1},
        {tess_tp_row_forward, TESS_TP_ROW, true, "reduce-scatter", CHUNKS, 0},
        {tess_tp_row_forward, TESS_TP_ROW, false, "all-reduce", CHUNKS, 0},
        {tess_tp_row_backward, TESS_TP_ROW, true, "all-gather", CHUNKS, 3}};
    for (const pass *p = passes; p < passes + TESS_COUNT_OF(passes); p++) {
        job j;
        start(&j, p->style, p->sequence_parallel);
        warm_up(&j, p->run);
        j.collectives_left = p->collectives;
        j.context->observer = (tess_observer){hold_a_chunk, &j};
        EXPECT_OK(p->run(j.tp, &j.args));
        EXPECT(j.collectives_left == 0);
        json_t *trace = finish(&j);
        if (!trace) continue;
        EXPECT(end_of(trace, "product", p->later_products) < end_of(trace, p->collective, 1));
        json_decref(trace);
    }
}

static void count_named(void *user, const tess_issue *issue) {
    if (issue->kind != TESS_ISSUE_COLLECTIVES) return;
    EXPECT(issue->range.subject && strcmp(issue->range.subject, "layer.3") == 0);
    ((job *)user)->collectives_left--;
}

/* The range is what a time-out says of them. */
static void chunks_keep_the_callers_range(void **state) {
    job j;
    start(&j, TESS_TP_ROW, false);
    j.collectives_left = test_size() > 1 ? CHUNKS : 0;
    j.context->observer = (tess_observer){count_named, &j};
    tess_stream_range_begin(j.context->compute, "forward", "layer.3");
    warm_up(&j, tess_tp_row_forward);
    tess_stream_range_end(j.context->compute);
    EXPECT(j.collectives_left == 0);
    json_decref(finish(&j));
}

static void hold_the_prefetch(void *user, const tess_issue *issue) {
    if (issue->kind != TESS_ISSUE_COLLECTIVES || !issue->range.phase) return;
    if (strcmp(issue->range.phase, "prefetch") == 0 && strcmp(issue->range.subject, "b") == 0) {
        meet(user);
    }
}

/* Here it is the second data-parallel row that holds back. */
static void a_layers_sum_does_not_wait_for_the_next_layers_prefetch(void **state) {
    NEED_RANKS(4);
    job j;
    tess_fsdp *fsdp = NULL;
    tess_unit *units[2];
    start(&j, TESS_TP_ROW, false);
    warm_up(&j, tess_tp_row_forward);
    ALL_OK(tess_dtensor_bind(j.weight, NULL));
    tess_context_set_extension(j.context, tess_extension_dtensor());
    ALL_OK(tess_fsdp_create(j.mesh, "dp", NULL, &fsdp));
    for (int i = 0; i < 2; i++) {
        const tess_param_spec spec = TESS_PARAM_SPEC(.name = i ? "b" : "a", .param = j.weight);
        ALL_OK(tess_fsdp_add_unit(fsdp, spec.name, &spec, 1, NULL, &units[i]));
    }
    ALL_OK(tess_fsdp_prepare(fsdp));
    ALL_OK(tess_unit_set_prefetch(units[0], TESS_PASS_FORWARD, &units[1], 1));
    if (test_rank() >= 2) j.context->observer = (tess_observer){hold_the_prefetch, &j};

    tess_view weight = {0};
    EXPECT_OK(tess_unit_pre_forward(units[0]));
    EXPECT_OK(tess_param_value(tess_unit_param(units[0], 0), &weight));
    j.args.weight = weight.object;
    EXPECT_OK(tess_tp_row_forward(j.tp, &j.args));
    EXPECT_OK(tess_stream_sync(j.context->compute));
    if (test_rank() < 2) meet(&j);
    EXPECT_OK(tess_unit_post_forward(units[0]));
    tess_fsdp_release(&fsdp);
    json_t *trace = finish(&j);
    if (trace) EXPECT(end_of(trace, "all-reduce", 0) < end_of(trace, "all-gather", 0));
    json_decref(trace);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(each_pass_multiplies_while_a_chunk_travels),
        RANK_TEST(chunks_keep_the_callers_range),
        RANK_TEST(a_layers_sum_does_not_wait_for_the_next_layers_prefetch),
    };
    return RUN_RANK_TESTS(tests);
}
