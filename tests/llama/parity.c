/* tessera-llama along dp and tp, against PyTorch. */
#include "tests/llama/replay.h"

static void two_by_two_follows_pytorch(void **state) {
    replay("tiny", "--dp 2 --tp 2 --storage per-param");
    replay("uneven", "--dp 2 --tp 2 --storage flat");
}

static void one_rank_follows_pytorch(void **state) {
    replay("tiny", "");
    replay("uneven", "");
    replay("tiny-bf16", "");
    replay("uneven-bf16", "");
}

static void bf16_follows_pytorch(void **state) {
    replay("uneven-bf16", "--dp 2 --tp 2");
}

static void ranks_may_lack_samples_heads_features_and_rows(void **state) {
    replay("scant", "--tp 4 --sequence-parallel --accumulate 2");
    replay("one-token", "--dp 2 --tp 2 --sequence-parallel");
}

static void every_option_at_once_on_delayed_streams(void **state) {
    replay_delayed("validation",
                   "--replicate 2 --tp 2 --sequence-parallel --accumulate 2 --recompute "
                   "--offload --prefetch 2 --val-every 1");
}

static void configs_and_optimizer_flags_follow_pytorch(void **state) {
    static const char *const names[] = {"llama3-rope", "linear-rope", "padding",  "schedule",
                                        "unclipped",   "long",        "tiny-bf16"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) replay(names[i], "");
}

static const char *const families[] = {"llama", "mistral", "qwen2",   "qwen3",  "gemma3_text",
                                       "phi3",  "olmo2",   "granite", "smollm3"};

static void every_family_follows_transformers(void **state) {
    static const char *const variants[] = {
        "yarn-mscale",          "qwen2-older",           "qwen3-layer-types", "gemma3-older",
        "gemma3-bidirectional", "mistral-bidirectional", "phi3-short",        "smollm3-listed"};
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) replay(families[i], "");
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++) replay(variants[i], "");
}

/* Three TP ranks cut two KV heads, so two of them share one. */
static void every_family_follows_transformers_on_an_uneven_mesh(void **state) {
    static const char *const options[] = {"--sequence-parallel --recompute", "--storage flat"};
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        replay(families[i], text_of("--tp 3 %s", options[i % 2]));
    }
}

static void every_family_follows_transformers_on_more_meshes(void **state) {
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        replay(families[i], "--dp 2 --tp 2 --sequence-parallel --accumulate 2");
        replay(families[i], "--tp 7 --recompute");
    }
}

static void lora_follows_peft(void **state) {
    replay("llama-lora", "");
    replay("phi3-lora", "--recompute");
    replay("gemma3_text-lora", "--accumulate 2");
    replay("frozen", "");
    replay("llama-lora", "--tp 3 --sequence-parallel --recompute");
}

static void lora_follows_peft_on_more_meshes(void **state) {
    static const char *const names[] = {"llama-lora", "phi3-lora", "gemma3_text-lora", "frozen"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        replay(names[i], "--dp 2 --tp 2 --storage flat");
        replay(names[i], "--tp 7 --sequence-parallel --accumulate 2 --recompute");
    }
}

static void muon_follows_pytorch(void **state) {
    replay("muon", "--dp 2 --tp 2");
    replay("muon-fused", "");
    replay("muon-lora", "");
}

static void muon_follows_pytorch_on_more_meshes(void **state) {
    replay("muon", "--replicate 2 --dp 2 --storage flat --offload");
    replay("muon", "--dp 2 --tp 3 --strategy no-shard");
    replay("muon-fused", "--tp 3 --storage flat");
    replay("muon-lora", "--dp 2 --tp 3");
}

static void every_mesh_and_storage_follows_pytorch(void **state) {
    static const int meshes[][2] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {3, 2}};
    for (int i = 0; i < 5 * 4; i++) {
        replay(i % 2 ? "uneven" : "tiny",
               text_of("--dp %d --tp %d --storage %s", meshes[i / 4][0], meshes[i / 4][1],
                       i / 2 % 2 ? "flat" : "per-param"));
    }
}

static void bf16_follows_pytorch_on_other_meshes(void **state) {
    replay("tiny-bf16", "--dp 2 --storage flat");
    replay("tiny-bf16", "--dp 3 --tp 2 --sequence-parallel");
}

static void query_heads_follow_their_kv_head(void **state) {
    replay("tiny-short", "--tp 3");
    replay("uneven-short", "--tp 4 --storage flat");
    replay("three-kv-heads", "--tp 4");
    replay("three-kv-heads", "--tp 2");
    replay("four-kv-heads", "--tp 3");
    replay("uneven-short", "--dp 2 --tp 3 --storage flat --sequence-parallel");
}

static void logits_in_chunks_under_sequence_parallelism(void **state) {
    replay("long", "--tp 2 --sequence-parallel");
}

static void strategies_trade_memory_for_traffic(void **state) {
    const run full = replay("tiny-short", "--dp 2");
    const run zero2 = replay("tiny-short", "--dp 2 --strategy shard-grad-op");
    const run whole = replay("tiny-short", "--dp 2 --strategy no-shard --accumulate 2");
    assert_true(figure(&zero2, 6, "dp_bytes") < figure(&full, 6, "dp_bytes"));
    assert_true(figure(&whole, 6, "device_bytes") > figure(&full, 6, "device_bytes"));
}

static void hybrid_sharding_reduces_over_replicas_once_a_step(void **state) {
    const run once = replay("uneven", "--replicate 2 --dp 2 --storage flat");
    const run twice =
        replay("uneven", "--replicate 2 --dp 2 --storage flat --strategy shard-grad-op "
                         "--accumulate 2");
    assert_true(figure(&once, 6, "replicate_bytes") > 0);
    assert_true(figure(&twice, 6, "replicate_bytes") == figure(&once, 6, "replicate_bytes"));
}

static void memory_options_save_memory_and_keep_the_results(void **state) {
    const run plain = replay("uneven", "--dp 2");
    /* The first two do the same arithmetic; the others sum in another order. */
    static const char *const options[] = {"--recompute", "--prefetch 0", "--offload",
                                          "--accumulate 2"};
    for (int i = 0; i < 4; i++) {
        const run lean = replay("uneven", text_of("--dp 2 %s", options[i]));
        if (i < 2) expect_same_steps(&lean, &plain, 1, 20, 0);
        assert_true(figure(&lean, 20, "device_bytes") < figure(&plain, 20, "device_bytes"));
    }
}

static void threads_and_instruction_sets_follow_pytorch(void **state) {
    setenv("TESSERA_THREADS", "3", 1);
    replay("long", "");
    setenv("TESSERA_ISA", "baseline", 1);
    replay("long", "");
    unsetenv("TESSERA_THREADS");
    unsetenv("TESSERA_ISA");
}

int main(int argc, char **argv) {
    const struct CMUnitTest single[] = {RUN_TEST(one_rank_follows_pytorch)};
    const struct CMUnitTest meshes[] = {RUN_TEST(two_by_two_follows_pytorch),
                                        RUN_TEST(muon_follows_pytorch)};
    const struct CMUnitTest features[] = {RUN_TEST(bf16_follows_pytorch),
                                          RUN_TEST(ranks_may_lack_samples_heads_features_and_rows),
                                          RUN_TEST(every_option_at_once_on_delayed_streams)};
    const struct CMUnitTest family[] = {RUN_TEST(every_family_follows_transformers),
                                        RUN_TEST(lora_follows_peft)};
    const struct CMUnitTest family_mesh[] = {
        RUN_TEST(every_family_follows_transformers_on_an_uneven_mesh)};
    const struct CMUnitTest family_meshes[] = {
        RUN_TEST(every_family_follows_transformers_on_more_meshes),
        RUN_TEST(lora_follows_peft_on_more_meshes)};
    const struct CMUnitTest all_meshes[] = {RUN_TEST(every_mesh_and_storage_follows_pytorch)};
    const struct CMUnitTest all_features[] = {
        RUN_TEST(configs_and_optimizer_flags_follow_pytorch),
        RUN_TEST(bf16_follows_pytorch_on_other_meshes),
        RUN_TEST(muon_follows_pytorch_on_more_meshes),
        RUN_TEST(query_heads_follow_their_kv_head),
        RUN_TEST(logits_in_chunks_under_sequence_parallelism),
        RUN_TEST(strategies_trade_memory_for_traffic),
        RUN_TEST(hybrid_sharding_reduces_over_replicas_once_a_step),
        RUN_TEST(memory_options_save_memory_and_keep_the_results),
        RUN_TEST(threads_and_instruction_sets_follow_pytorch)};
    const test_group groups[] = {
        TEST_GROUP("single", single),           TEST_GROUP("meshes", meshes),
        TEST_GROUP("features", features),       TEST_GROUP("families", family),
        TEST_GROUP("family_mesh", family_mesh), TEST_GROUP("family_meshes", family_meshes),
        TEST_GROUP("all_meshes", all_meshes),   TEST_GROUP("all_features", all_features)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
