/* A pipeline's bubble, as its trace shows it, beside the schedule's theory, as a Markdown row.
 *
 *     mpirun -n P bench_bubble [--micro-batches M] [--interleave V] [--milliseconds N]
 *
 * Stages are made equal by sleeping, N ms forward and twice that backward, so ranks need no cores
 * of their own. The bubble is the mean share of a step that a rank's compute stream waits. */
#include "dtensor/core/util.h"
#include "tests/bench/timing.h"

#include <tessera/model.h>
#include <unistd.h>

enum { STEPS = 5, MOST_STAGES = 64, WIDTH = 1024 };

static int64_t milliseconds = 20;

static tess_status sleep_for(const void *count) {
    usleep((useconds_t)(1000 * *(const int64_t *)count));
    return TESS_OK;
}

static tess_status declare(void *state, const void *is_last, tess_layer_setup *setup) {
    (void)state;
    const tess_layer_param weight = TESS_LAYER_PARAM("weight", TESS_SHAPE(1, 1), TESS_TP_SEQUENCE);
    setup->output_width = is_last ? 0 : WIDTH;
    return tess_layer_add_param(setup, &weight, NULL);
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    (void)state;
    return tess_stream_enqueue(pass->stream, sleep_for, &milliseconds, sizeof milliseconds);
}

static tess_status backward(void *state, const tess_layer_pass *pass) {
    must(forward(state, pass));
    return forward(state, pass);
}

static void train(tess_context *context, int64_t micro_batches, int64_t interleave) {
    static const tess_layer_ops ops = TESS_LAYER_OPS(0, declare, forward, backward);
    const tess_axis axes[] = {{"pp", TESS_INFER}, {"dp", 1}, {"tp", 1}};
    const int32_t stages = (int32_t)tess_min(MOST_STAGES, tess_context_size(context) * interleave);
    tess_layer layers[MOST_STAGES];
    char scopes[MOST_STAGES][16];
    for (int32_t i = 0; i < stages; i++) {
        snprintf(scopes[i], sizeof scopes[i], "%d", i);
        layers[i] = (tess_layer)TESS_LAYER(&ops, i + 1 == stages ? &ops : NULL, scopes[i]);
    }
    const tess_model_opts opts =
        TESS_MODEL_OPTS(micro_batches, 16, micro_batches, .interleave = (int32_t)interleave);
    tess_mesh *mesh = NULL;
    tess_model *model = NULL;
    must(tess_mesh_create(context, axes, 3, NULL, &mesh));
    must(tess_model_create(mesh, layers, stages, &opts, &model));
    for (int step = 0; step < STEPS; step++) {
        must(tess_group_agree(tess_mesh_group(mesh), tess_context_sync(context)));
        tess_stream_range_begin(tess_context_stream(context), "step", NULL);
        must(tess_model_train(model, &(tess_batch)TESS_BATCH(micro_batches)));
        /* A program's step ends in a collective too: the gradient norm. */
        tess_stream_range_begin(tess_context_stream(context), "bubble", NULL);
        must(tess_group_agree(tess_mesh_group(mesh), tess_context_sync(context)));
        tess_stream_range_end(tess_context_stream(context));
        tess_stream_range_end(tess_context_stream(context));
    }
    tess_model_release(&model);
    tess_mesh_release(&mesh);
}

/* In the ranges called `name` on all compute streams. A stream's events lie together. */
static double time_in(const json_t *events, const char *name) {
    double sum = 0;
    int depth = 0;
    for (size_t i = 0; i < json_array_size(events); i++) {
        const char *phase = "", *label = "";
        double time = 0;
        int stream = -1;
        json_unpack(json_array_get(events, i), "{ss s?s s?F s?i}", "ph", &phase, "name", &label,
                    "ts", &time, "tid", &stream);
        if (stream != 0) continue;
        if (*phase == 'B' && (depth || !strcmp(label, name)) && !depth++) sum -= time;
        if (*phase == 'E' && depth && !--depth) sum += time;
    }
    return sum;
}

int main(int argc, char **argv) {
    int64_t micro_batches = 8, interleave = 1;
    const option options[] = {{"--micro-batches", &micro_batches, 1024},
                              {"--interleave", &interleave, MOST_STAGES},
                              {"--milliseconds", &milliseconds, 999}};
    parse_options(argc, argv, options, TESS_COUNT_OF(options));
    const char *path = getenv("TESSERA_TRACE");
    if (!path) must(TESS_FAIL(TESS_ERR_ARGUMENT, "set TESSERA_TRACE to a file for the trace"));
    tess_context *context = NULL;
    must(tess_context_create(NULL, &context));
    const int32_t rank = tess_context_rank(context), ranks = tess_context_size(context);
    train(context, micro_batches, interleave);
    must(tess_context_destroy(&context));
    if (rank > 0) return 0;

    json_t *trace = json_load_file(path, 0, NULL);
    const json_t *events = json_object_get(trace, "traceEvents");
    printf("| %d | %d | %d | %.1f%% | %.1f%% |\n", ranks, (int)micro_batches, (int)interleave,
           100 * time_in(events, "bubble") / time_in(events, "step"),
           100.0 * (ranks - 1) / (double)(micro_batches * interleave + ranks - 1));
    json_decref(trace);
    return 0;
}
