/* Models with experts in tessera-llama: checkpoints, other options and refusals. parity.c holds
 * their losses to transformers'. */
#include "tests/llama/launch.h"

#include <tessera/files.h>

#define DATA "--data families/mixtral/tokens.bin --batch 4 --seq 9 --steps 4 "
#define MIXTRAL "--model families/mixtral " DATA
#define QWEN "--model families/qwen3_moe " DATA

static void a_short_last_batch_keeps_the_balancing_loss_s_weight(void **state) {
    const char *flags = MIXTRAL "--batch 43 --epochs 1 --lr 0 --balance 1";
    const run whole = train("%s", flags), cut = train("%s --dp 2 --ep 2 --accumulate 3", flags);
    assert_true(figure(&whole, 2, "targets") == 9);
    expect_same_steps(&cut, &whole, 2, 2, 1e-5);
}

static void a_checkpoint_resumes_with_another_ep(void **state) {
    const run whole = train(MIXTRAL "--balance 0.1 --dp 2 --ep 2 --save a --save-every 2");
    const run same = train(MIXTRAL "--stored-settings --dp 2 --ep 2 --resume a/step-2");
    expect_same_steps(&same, &whole, 3, 4, 0);
    const run other = train(MIXTRAL "--balance 0.1 --dp 3 --ep 3 --resume a/step-2");
    expect_same_steps(&other, &whole, 3, 4, 1e-4);
    const run alone = train(MIXTRAL "--balance 0.1 --resume a/step-2");
    expect_same_steps(&alone, &whole, 3, 4, 1e-4);

    tess_reader *file = NULL, *saved = NULL;
    assert_int_equal(tess_reader_create("families/mixtral", NULL, &file), TESS_OK);
    assert_int_equal(tess_reader_create("a/step-4", NULL, &saved), TESS_OK);
    for (int64_t i = 0; i < tess_reader_info(file)->tensor_count; i++) {
        const tess_stored_tensor *wanted = tess_reader_tensor(file, i);
        const tess_stored_tensor *found = tess_reader_find(saved, wanted->name);
        if (!found || !tess_shape_equal(&found->shape, &wanted->shape))
            fail_msg("%s", wanted->name);
    }
    tess_reader_release(&file);
    tess_reader_release(&saved);
}

static void expect_any_mesh_alike(const char *flags) {
    const run alone = train("%s", flags), split = train("%s --dp 2 --ep 2 --tp 2", flags);
    expect_same_steps(&split, &alone, 1, 4, 1e-4);
}

static void other_options_do_not_depend_on_the_mesh(void **state) {
    derive_model("fresh", "families/qwen3_moe", "{}", false);
    expect_any_mesh_alike("--model fresh " DATA);
    expect_any_mesh_alike(QWEN "--freeze experts.0,experts.5.down_proj,gate");
    expect_any_mesh_alike(QWEN "--lora 2 --lora-targets q_proj --base-dtype nf4 --lr 1e-2");
}

static void the_step_line_shows_the_imbalance(void **state) {
    const run json = train(MIXTRAL), text = finish(start(1, MIXTRAL));
    expect_contains(text.out, text_of("  imbalance %.2f\n", figure(&json, 4, "imbalance")));
}

/* Loads are even if every token takes every expert. The plan leaves out the other rank's counts. */
static void the_plan_gives_the_traffic_of_an_even_load(void **state) {
    derive_model("even", "families/mixtral",
                 "{\"num_local_experts\": 4, \"num_experts_per_tok\": 4}", false);
    const char *flags = "--model even " DATA "--dp 2 --ep 2 --recompute";
    const run plan = train("%s --plan", flags), real = train("%s", flags);
    const json_t *planned = json_object_get(json_array_get(plan.lines, 0), "ep_bytes");
    const size_t count_bytes = sizeof(int32_t[2][4]);
    assert_int_equal(figure(&real, 4, "ep_bytes"), json_integer_value(planned) + count_bytes);
    assert_true(figure(&real, 4, "imbalance") == 1);
}

static void what_experts_cannot_do_is_refused(void **state) {
    static const char *const cases[][2] = {
        {"--exact", "exact mode does not hold with experts"},
        {"--dtype fp8", "experts do not compute in fp8"},
        {"--lora 2", "LoRA does not adapt experts or routers"},
        {"--lora 2 --lora-targets w3", "block_sparse_moe.experts.0.w3.weight"},
        {"--model tiny --balance 0.1", "need a model with experts"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        expect_refusal(1, 1, cases[i][1], text_of(MIXTRAL "%s", cases[i][0]));
    }
    expect_refusal(2, 1, "give it the weight 0", MIXTRAL "--balance 0.1 --pp 2");
    expect_refusal(2, 1, "need a model with experts", MIXTRAL "--model tiny --dp 2 --ep 2");
}

static void bad_configs_are_refused(void **state) {
    static const char *const cases[][3] = {
        {"mixtral", "{\"num_experts_per_tok\": 6}", "above the number of experts"},
        {"mixtral", "{\"num_local_experts\": 0}", "\"num_local_experts\" is 0"},
        {"mixtral", "{\"num_local_experts\": 6}", "block_sparse_moe"},
        {"mixtral", "{\"router_jitter_noise\": 0.5}", "\"router_jitter_noise\""},
        {"qwen3_moe", "{\"num_experts\": 6}", "unlike \"num_local_experts\""},
        {"qwen3_moe", "{\"mlp_only_layers\": [\"1\"]}", "must list layers' numbers"},
        {"qwen3_moe", "{\"decoder_sparse_step\": 0}", "\"decoder_sparse_step\" is 0"},
        {"llama", "{\"num_local_experts\": 4}", "not supported in this family"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *folder = text_of("model-%zu", i);
        derive_model(folder, text_of("families/%s", cases[i][0]), cases[i][1], true);
        expect_refusal(1, 1, cases[i][2], text_of(DATA "--model %s", folder));
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest round_trip[] = {
        RUN_TEST(a_checkpoint_resumes_with_another_ep),
        RUN_TEST(a_short_last_batch_keeps_the_balancing_loss_s_weight)};
    const struct CMUnitTest rules[] = {RUN_TEST(other_options_do_not_depend_on_the_mesh),
                                       RUN_TEST(the_step_line_shows_the_imbalance),
                                       RUN_TEST(the_plan_gives_the_traffic_of_an_even_load),
                                       RUN_TEST(what_experts_cannot_do_is_refused),
                                       RUN_TEST(bad_configs_are_refused)};
    const test_group groups[] = {TEST_GROUP("round_trip", round_trip), TEST_GROUP("rules", rules)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
