/* What tessera-llama tells its user: progress, skipped steps, samples and --plan. */
#include "tests/llama/launch.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TINY "--model tiny --data tiny/tokens.bin --steps 3 "

static void help_and_version_need_no_model(void **state) {
    const run help = finish(start(1, "--help")), version = finish(start(2, "--version"));
    assert_int_equal(help.exit_code + version.exit_code, 0);
    expect_contains(help.out, "--storage per-param|flat");
    assert_string_equal(version.out, text_of("tessera-llama %s\n", tess_version()));
}

static void progress_shows_loss_speed_memory_and_time_left(void **state) {
    const run json = train(TINY "--seq 9 --dp 2"), text = finish(start(2, TINY "--seq 9 --dp 2"));
    expect_contains(text.out, text_of("step 3/3  loss %.4f", figure(&json, 3, "loss")));
    expect_contains(text.out, " tokens/s  comm ");
    expect_contains(text.out, " MiB  0:00:00 left\n");
    const double exposed = figure(&json, 3, "exposed_seconds");
    assert_true(exposed > 0 && exposed < figure(&json, 3, "seconds"));
    assert_true(figure(&json, 3, "peak_rss_mb") > 1);
    const run sparse = train(TINY "--seq 9 --steps 7 --log-every 3");
    assert_int_equal(json_array_size(sparse.lines), 4);
    assert_true(figure(&sparse, 6, "step") == 6 && figure(&sparse, 7, "step") == 7);
}

/* Makes the embedding of token 0 start with an infinity. */
static void poison_token_0(const char *path) {
    size_t bytes = 0;
    char *data = read_file(path, &bytes);
    uint64_t header_bytes = 0;
    memcpy(&header_bytes, data, sizeof header_bytes);
    json_t *header = json_loadb(data + 8, header_bytes, 0, NULL);
    json_int_t begin = 0;
    assert_int_equal(
        json_unpack(header, "{s{s[I]}}", "model.embed_tokens.weight", "data_offsets", &begin), 0);
    json_decref(header);
    const uint16_t bf16_infinity = 0x7F80;
    memcpy(data + 8 + header_bytes + begin, &bf16_infinity, sizeof bf16_infinity);
    write_file(path, data, bytes);
}

static void a_norm_that_is_not_finite_skips_the_step(void **state) {
    derive_model("poisoned", "tiny", "{}", true);
    poison_token_0("poisoned/model.safetensors");
    /* Steps take two samples of two tokens; only the second rank meets token 0. */
    const uint32_t with[] = {1, 2, 3, 4, 5, 6, 7, 0, 5, 9, 8, 7, 6, 5, 4, 3, 2};
    const uint32_t without[] = {1, 2, 3, 4, 5, 9, 8, 7, 6, 5, 4, 3, 2};
    write_file("with.bin", with, sizeof with);
    write_file("without.bin", without, sizeof without);
    static const char *const dtypes[] = {"f32", "bf16"};
    for (int i = 0; i < 2; i++) {
        const char *flags =
            text_of("--model poisoned --dp 2 --batch 2 --seq 2 --dtype %s", dtypes[i]);
        const run r = train("%s --data with.bin --steps 4", flags);
        const run clean = train("%s --data without.bin --steps 3", flags);
        const json_t *skipped = json_array_get(r.lines, 1);
        assert_true(json_is_true(json_object_get(skipped, "skipped")));
        assert_true(json_is_null(json_object_get(skipped, "grad_norm")));
        assert_string_equal(
            r.err, "tessera-llama: warning: skipped step 2: the gradient norm is not finite\n");
        assert_true(figure(&r, 3, "loss") == figure(&clean, 2, "loss"));
        assert_true(figure(&r, 4, "loss") == figure(&clean, 3, "loss"));
    }
}

static const char *sample_of(run r) {
    const json_t *last = json_array_get(r.lines, json_array_size(r.lines) - 1);
    const char *sample = json_string_value(json_object_get(last, "sample"));
    assert_non_null(sample);
    return sample;
}

static void a_byte_model_recites_what_it_learnt(void **state) {
    char text[512] = "";
    for (int i = 0; i < 30; i++) snprintf(text + 13 * i, 14, "\"caf\xC3\xA9\"-time\n");
    write_text("text.txt", text);
    train("--model tiny --data text.txt --steps 40 --seq 12 --lr 5e-3 --save a");
    const char *flags = "--resume a --steps 0 --seq 12 --sample 22 --prompt \"caf";
    assert_string_equal(
        sample_of(train("%s --temperature 0 --dp 2 --tp 2 --sequence-parallel", flags)),
        "\"caf\xC3\xA9\"-time\n\"caf\xC3\xA9\"-time\n");
    const char *hot = sample_of(train("%s --temperature 9", flags));
    assert_int_equal(strlen(hot), 26);
    assert_string_equal(sample_of(train("%s --temperature 9", flags)), hot);
    assert_string_not_equal(sample_of(train("%s --temperature 9 --seed 1", flags)), hot);

    derive_model("words", "tiny", "{\"vocab_size\": 300}", false);
    expect_refusal(1, 1, "byte-level", "--model words --steps 0 --sample 5");
    expect_refusal(1, 1, "--prompt has the byte 97",
                   "--model scant --steps 0 --sample 5 --prompt a");
}

static double planned(const json_t *row, const char *key) {
    assert_true(json_is_number(json_object_get(row, key)));
    return json_number_value(json_object_get(row, key));
}

/* A run reports the most memory that any rank holds, and the traffic of rank 0. */
static void expect_plan_holds(const char *flags) {
    static const char *const keys[] = {"device_bytes", "host_bytes", "replicate_bytes", "dp_bytes",
                                       "cp_bytes",     "tp_bytes",   "pp_bytes"};
    setenv("TESSERA_THREADS", "2", 1); /* the plan does not know a container's CPU quota */
    const run plan = train("%s --plan", flags), real = train("%s", flags);
    unsetenv("TESSERA_THREADS");
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        double predicted = planned(json_array_get(plan.lines, 0), keys[i]);
        for (size_t row = 1; i < 2 && row < json_array_size(plan.lines); row++) {
            predicted = fmax(predicted, planned(json_array_get(plan.lines, row), keys[i]));
        }
        /* The plan leaves out the few bytes of the loss and of the norm. */
        const double measured = figure(&real, 3, keys[i]);
        if (fabs(predicted - measured) <= 0.05 * measured + 64) continue;
        fail_msg("%s: %s is %.0f, but the plan says %.0f", flags, keys[i], measured, predicted);
    }
}

#define UNEVEN "--model uneven --data uneven/tokens.bin --steps 3 "

static void the_plan_matches_a_run(void **state) {
    expect_plan_holds(TINY "--seq 64 --dp 2 --tp 2 --dtype bf16");
}

static void the_plan_matches_runs_with_every_option(void **state) {
    expect_plan_holds(TINY "--seq 200");
    expect_plan_holds(UNEVEN "--seq 33 --pp 2 --dp 2 --tp 2 --accumulate 2 --sequence-parallel");
    /* The plan may lack one gather of a stage's last layer for each micro-batch. */
    derive_model("deep", "uneven", "{\"num_hidden_layers\": 12}", false);
    expect_plan_holds(
        UNEVEN "--model deep --seq 33 --pp 2 --dp 2 --accumulate 2 --interleave 2 --pp-reshard");
    expect_plan_holds(TINY "--seq 33 --pp 3 --accumulate 4 --recompute --exact --dtype bf16");
    expect_plan_holds(UNEVEN "--seq 9 --pp 2 --accumulate 2 --pp-reshard --offload");
    expect_plan_holds(UNEVEN "--seq 200 --cp 3 --recompute --dtype bf16");
    expect_plan_holds(TINY "--seq 9 --optimizer muon");
    expect_plan_holds(TINY "--seq 9 --optimizer muon --dp 2 --tp 2 --offload");
    expect_plan_holds(UNEVEN "--seq 9 --optimizer muon --replicate 2 --dp 2 --storage flat");
    expect_plan_holds(TINY "--seq 33 --dp 2 --tp 2 --sequence-parallel --dtype fp8");
    expect_plan_holds(UNEVEN "--seq 33 --dp 2 --tp 2 --exact --accumulate 2 --dtype bf16");
    expect_plan_holds(UNEVEN "--seq 33 --tp 2 --exact --sequence-parallel --lora 3");
    expect_plan_holds(UNEVEN "--seq 33 --dp 2 --tp 2 --sequence-parallel --lora 4 --recompute");
    expect_plan_holds(TINY "--seq 33 --dp 2 --freeze embed_tokens,layers.0 --dtype bf16");
    expect_plan_holds(UNEVEN "--seq 9 --dp 2 --tp 2 --lora 2 --base-dtype nf4 --dtype bf16");
    expect_plan_holds(
        UNEVEN
        "--seq 33 --tp 3 --model families/olmo2 --data families/olmo2/tokens.bin --recompute");
    expect_plan_holds(UNEVEN "--seq 33 --dp 3 --storage flat --prefetch 2");
    expect_plan_holds("--model families/qwen3_moe --data families/qwen3_moe/tokens.bin --steps 3 "
                      "--seq 33 --dp 2 --ep 2 --tp 2 --sequence-parallel --recompute");
    expect_plan_holds(UNEVEN "--seq 33 --tp 3 --sequence-parallel --recompute --accumulate 3");
    expect_plan_holds(TINY "--seq 33 --tp 2 --recompute --offload");
    expect_plan_holds(UNEVEN "--seq 9 --replicate 2 --dp 2 --batch 8 --accumulate 2 --offload");
    expect_plan_holds(TINY "--seq 9 --dp 2 --strategy shard-grad-op --accumulate 2 --prefetch 0");
    expect_plan_holds(TINY "--seq 9 --replicate 2 --dp 2 --strategy no-shard");
    expect_plan_holds(UNEVEN "--seq 9 --dp 2 --strategy no-shard --accumulate 2 --offload");
}

static void the_plan_counts_only_the_cores_that_it_may_use(void **state) {
    cpu_set_t all, one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    unsetenv("TESSERA_THREADS");
    const run confined = train(TINY "--plan");
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    setenv("TESSERA_THREADS", "1", 1);
    assert_string_equal(confined.out, train(TINY "--plan").out);
    unsetenv("TESSERA_THREADS");
}

static void the_plan_needs_only_a_config(void **state) {
    derive_model("70b", "tiny",
                 "{\"hidden_size\": 8192, \"intermediate_size\": 28672, \"num_hidden_layers\": 80, "
                 "\"num_attention_heads\": 64, \"num_key_value_heads\": 8, \"head_dim\": 128, "
                 "\"vocab_size\": 128256}",
                 false);
    const char *flags = "--model 70b --plan --dp 32 --tp 8 --batch 32 --seq 8192 --dtype bf16";
    const run text = finish(start(1, flags)), json = train("%s --device cuda", flags);
    expect_contains(text.out, "70.55 B parameters");
    assert_int_equal(json_array_size(json.lines), 1);
    const double weights = planned(json_array_get(json.lines, 0), "weight_bytes");
    assert_true(fabs(weights / (4 * 70.55e9 / 256) - 1) < 0.001);
}

static double planned_for(int cp, int seq, const char *key) {
    const run plan =
        train("--model 8b --plan --device cuda --dtype bf16 --batch 1 --seq %d --cp %d", seq, cp);
    return planned(json_array_get(plan.lines, 0), key);
}

static void split_samples_divide_the_activations(void **state) {
    derive_model("8b", "tiny",
                 "{\"hidden_size\": 4096, \"intermediate_size\": 14336, \"num_hidden_layers\": 32, "
                 "\"num_attention_heads\": 32, \"num_key_value_heads\": 8, \"head_dim\": 128, "
                 "\"vocab_size\": 128256, \"max_position_embeddings\": 131072}",
                 false);
    const double whole = planned_for(1, 8192, "activation_bytes");
    for (int cp = 2; cp <= 8; cp *= 2) {
        assert_true(planned_for(cp, 8192, "activation_bytes") < 1.1 * whole / cp);
    }
    assert_true(planned_for(8, 131072, "device_bytes") < 80e9);
}

int main(int argc, char **argv) {
    const struct CMUnitTest reports[] = {RUN_TEST(help_and_version_need_no_model),
                                         RUN_TEST(progress_shows_loss_speed_memory_and_time_left),
                                         RUN_TEST(a_norm_that_is_not_finite_skips_the_step)};
    const struct CMUnitTest sample[] = {RUN_TEST(a_byte_model_recites_what_it_learnt)};
    const struct CMUnitTest plan[] = {
        RUN_TEST(the_plan_matches_a_run), RUN_TEST(the_plan_counts_only_the_cores_that_it_may_use),
        RUN_TEST(the_plan_needs_only_a_config), RUN_TEST(split_samples_divide_the_activations)};
    const struct CMUnitTest all_plans[] = {RUN_TEST(the_plan_matches_runs_with_every_option)};
    const test_group groups[] = {TEST_GROUP("reports", reports), TEST_GROUP("sample", sample),
                                 TEST_GROUP("plan", plan), TEST_GROUP("all_plans", all_plans)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
