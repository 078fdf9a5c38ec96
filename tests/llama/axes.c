/* tessera-llama along pp, cp and ep: checkpoints between layouts, a pipeline's traffic and memory,
 * and the search for layouts. parity.c holds their losses to PyTorch's. */
#include "tests/llama/launch.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNEVEN "--model uneven --data uneven/tokens.bin --batch 4 --seq 9 "
#define QWEN "--model families/qwen3_moe --data families/qwen3_moe/tokens.bin --batch 4 --seq 9 "

/* Each layout resumes from the one before it, for one step. */
static void relay(const char *flags, const char *const *layouts, int count, double tolerance) {
    const run whole = train("%s --steps %d", flags, count);
    for (int i = 0; i < count; i++) {
        const char *resume = i ? text_of("--resume leg-%d", i - 1) : "";
        const run leg =
            train("%s %s --steps %d --save leg-%d %s", flags, layouts[i], i + 1, i, resume);
        expect_same_steps(&leg, &whole, i + 1, i + 1, tolerance);
        if (i) assert_int_equal(remove_folder(text_of("leg-%d", i - 1)), 0);
    }
    assert_int_equal(remove_folder(text_of("leg-%d", count - 1)), 0);
}

static void a_pipeline_s_checkpoint_resumes_along_cp(void **state) {
    relay(UNEVEN, (const char *[]){"--pp 2 --accumulate 2", "--cp 2", "--pp 3"}, 3, 1e-5);
}

static void any_layout_resumes_on_any_other(void **state) {
    static const char *const layouts[] = {"--pp 2 --dp 2 --tp 2 --accumulate 2 --storage flat",
                                          "--cp 2 --tp 2",
                                          "--pp 2 --interleave 2 --cp 2",
                                          "",
                                          "--pp 4 --accumulate 4 --pp-reshard",
                                          "--dp 3"};
    relay(UNEVEN, layouts, 6, 1e-5);
    relay(UNEVEN "--optimizer muon", layouts, 6, 5e-3);
    relay(UNEVEN "--lora 2 --lr 1e-2", layouts, 6, 1e-5);
    static const char *const with_experts[] = {"--dp 4 --ep 2 --tp 2", "--pp 2 --dp 3 --ep 3",
                                               "--cp 2 --dp 2 --ep 2", "--pp 3", "--dp 2 --ep 2"};
    relay(QWEN, with_experts, 5, 1e-5);
}

static void stages_are_gathered_and_reduced_once_a_step(void **state) {
    const char *flags = UNEVEN "--batch 8 --steps 2 --pp 2 --dp 2";
    const run one = train("%s", flags), four = train("%s --accumulate 4", flags);
    const run lean = train("%s --accumulate 4 --pp-reshard", flags);
    assert_true(figure(&four, 2, "dp_bytes") == figure(&one, 2, "dp_bytes"));
    assert_true(figure(&lean, 2, "dp_bytes") > 2 * figure(&four, 2, "dp_bytes"));
    expect_same_steps(&lean, &four, 1, 2, 1e-5);
}

static void a_pipeline_samples_and_validates_like_one_rank(void **state) {
    const char *flags = UNEVEN "--steps 1 --val-data uneven/tokens.bin --sample 6 --prompt abc "
                               "--temperature 0";
    const run alone = train("%s", flags), split = train("%s --pp 2 --cp 2 --accumulate 3", flags);
    assert_float_equal(figure(&split, 1, "val_loss"), figure(&alone, 1, "val_loss"), 1e-5);
    assert_non_null(json_object_get(json_array_get(alone.lines, 1), "sample"));
    assert_true(json_equal(json_array_get(split.lines, 1), json_array_get(alone.lines, 1)));
}

static double most_planned(const char *flags, const char *key) {
    const run plan = train("%s --plan --device cuda", flags);
    double most = 0;
    for (size_t i = 0; i < json_array_size(plan.lines); i++) {
        const double bytes = json_number_value(json_object_get(json_array_get(plan.lines, i), key));
        if (bytes > most) most = bytes;
    }
    return most;
}

/* On the stand-in, whose GPUs can be made small. */
static void stages_that_do_not_fit_whole_are_resharded(void **state) {
    derive_model("deep", "tiny", "{\"num_hidden_layers\": 16, \"intermediate_size\": 1536}", false);
    const char *flags = "--model deep --data tiny/tokens.bin --batch 4 --seq 2 --steps 1 --pp 2 "
                        "--dp 2 --accumulate 2";
    const run whole = train("%s", flags), lean = train("%s --pp-reshard", flags);
    const double most = figure(&whole, 1, "device_bytes"), least = figure(&lean, 1, "device_bytes");
    assert_true(least < 0.9 * most);
    setenv("STANDIN_MEMORY", text_of("%.0f", (most + least) / 2), 1);
    const run fallen = train("%s", flags);
    unsetenv("STANDIN_MEMORY");
    expect_contains(fallen.err, "running as with --pp-reshard");
    expect_same_steps(&fallen, &lean, 1, 1, 0);
}

static void the_search_lists_layouts_that_fit(void **state) {
    derive_model("big", "families/qwen3_moe",
                 "{\"hidden_size\": 2048, \"moe_intermediate_size\": 4096, \"vocab_size\": 50000}",
                 false);
    const char *flags = "--model big --batch 8 --seq 4096 --dtype bf16";
    const run roomy = train("%s --plan --gpus 4 --gpu-memory 1000", flags);
    const double limit = 0.8 * most_planned(text_of("%s --dp 4", flags), "device_bytes");
    const run tight = train("%s --plan --gpus 4 --gpu-memory %.9f", flags, limit / 1e9);
    expect_contains(roomy.out, "\"--dp 4\"");
    expect_contains(roomy.out, "\"--pp 2 --dp 2 --ep 2 --accumulate 4\"");
    expect_contains(roomy.out, "\"--dp 1 --cp 2 --tp 2\"");
    assert_null(strstr(tight.out, "\"--dp 4\""));
    assert_true(json_array_size(tight.lines) > 2);
    for (size_t i = 0; i < json_array_size(tight.lines); i += 3) {
        const json_t *layout = json_array_get(tight.lines, i);
        const char *pasted = json_string_value(json_object_get(layout, "flags"));
        const double bytes = json_number_value(json_object_get(layout, "device_bytes"));
        assert_true(bytes <= limit);
        assert_true(bytes == most_planned(text_of("%s %s", flags, pasted), "device_bytes"));
    }
    assert_int_equal(
        json_array_size(train("%s --plan --gpus 4 --gpu-memory 1000 --cp 4", flags).lines), 1);
    const run pinned = train("%s --plan --gpus 4 --gpu-memory 1000 --ep 2 --pp 1 --tp=1", flags);
    assert_int_equal(json_array_size(pinned.lines), 2);
    expect_contains(pinned.out, "\"--dp 2 --ep 2 --cp 2\"");
    expect_refusal(1, 1, "no layout fits in 0.1 GB",
                   text_of("%s --plan --gpus 4 --gpu-memory 0.1", flags));
    expect_refusal(1, 1, "no layout on 4 GPUs",
                   text_of("%s --plan --gpus 4 --gpu-memory 80 --tp 3", flags));
}

static void bad_layouts_are_refused(void **state) {
    expect_refusal(2, 1, "5 units cannot fill 6 pipeline stages", UNEVEN "--pp 2 --interleave 3");
    expect_refusal(1, 1, "--pp 2 x --replicate 1 x --dp 1 x --cp 3 x --tp 1 has 6",
                   UNEVEN "--pp 2 --cp 3");
    expect_refusal(1, 2, "need --pp", UNEVEN "--interleave 2");
    expect_refusal(1, 2, "--ep must divide --dp", UNEVEN "--ep 2");
    expect_refusal(1, 2, "need each other", UNEVEN "--plan --gpus 2");
}

static int rank_of(pid_t process) {
    FILE *environment = fopen(text_of("/proc/%d/environ", process), "r");
    assert_non_null(environment);
    int rank = -1;
    char *entry = NULL;
    for (size_t room = 0; getdelim(&entry, &room, 0, environment) > 0;) {
        if (strncmp(entry, "PMIX_RANK=", 10) == 0 || strncmp(entry, "PMI_RANK=", 9) == 0)
            rank = (int)strtol(strchr(entry, '=') + 1, NULL, 10);
    }
    free(entry);
    fclose(environment);
    return rank;
}

/* Most ranks wait for the stopped one only through others. */
static void a_time_out_names_the_stalled_stage(void **state) {
    setenv("TESSERA_TIMEOUT", "6", 1);
    const run r = start(6, UNEVEN "--pp 3 --tp 2 --accumulate 4 --steps 1000000 --json");
    await_output(&r, "\"step\": 2,");
    const pid_t stopped = last_rank(&r);
    const int rank = rank_of(stopped);
    assert_int_equal(kill(stopped, SIGSTOP), 0);
    await_output(&r, text_of("; rank %d (pipeline stage %d) has stalled", rank, rank / 2));
}

int main(int argc, char **argv) {
    const struct CMUnitTest round_trip[] = {RUN_TEST(a_pipeline_s_checkpoint_resumes_along_cp)};
    const struct CMUnitTest search[] = {RUN_TEST(the_search_lists_layouts_that_fit)};
    const struct CMUnitTest rules[] = {RUN_TEST(any_layout_resumes_on_any_other),
                                       RUN_TEST(stages_are_gathered_and_reduced_once_a_step),
                                       RUN_TEST(a_pipeline_samples_and_validates_like_one_rank),
                                       RUN_TEST(bad_layouts_are_refused)};
    const struct CMUnitTest tight[] = {RUN_TEST(stages_that_do_not_fit_whole_are_resharded)};
    const struct CMUnitTest stall[] = {RUN_TEST(a_time_out_names_the_stalled_stage)};
    const test_group groups[] = {TEST_GROUP("round_trip", round_trip), TEST_GROUP("search", search),
                                 TEST_GROUP("rules", rules), TEST_GROUP("tight", tight),
                                 TEST_GROUP("stall", stall)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
