/* tessera-llama against what PyTorch did on one process, as tests/oracle/record.py recorded it. */
#include "tests/llama/launch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void expect_series(const run *r, const json_t *recording, const char *key, double absolute,
                          double relative) {
    const json_t *series = json_object_get(recording, key);
    assert_int_equal(json_array_size(r->lines), json_array_size(series));
    for (size_t i = 0; i < json_array_size(series); i++) {
        const double expected = json_number_value(json_array_get(series, i));
        const double found = figure(r, (int)i + 1, key);
        if (fabs(found - expected) <= absolute + relative * expected) continue;
        fail_msg("step %zu of %s: %s is %.7f, and %.7f in PyTorch", i + 1, r->flags, key, found,
                 expected);
    }
}

/* PyTorch's own f32 and bf16 losses lie closer together than two bf16 runs need to, so no tolerance
 * tells them apart. A bf16 run must also fail the test that the f32 run passes. */
static void expect_bf16_rounding(const run *r, const char *name) {
    const char *twin = text_of("%.*s", (int)(strlen(name) - strlen("-bf16")), name);
    const json_t *losses =
        json_object_get(json_object_get(read_json("recordings.json"), twin), "loss");
    assert_int_equal(json_array_size(r->lines), json_array_size(losses));
    for (size_t i = 0; i < json_array_size(losses); i++) {
        const double in_f32 = json_number_value(json_array_get(losses, i));
        if (fabs(figure(r, (int)i + 1, "loss") - in_f32) > 1e-4) return;
    }
    fail_msg("%s gives the losses of f32", r->flags);
}

/* Replays the recording called `name` with more flags, which must not change the results. */
static run replay(const char *name, const char *flags) {
    const json_t *recording = json_object_get(read_json("recordings.json"), name);
    assert_non_null(recording);
    if (!exists(text_of("%s.model", name))) {
        char changes[512] = {0};
        json_dumpb(json_object_get(recording, "config"), changes, sizeof changes - 1, 0);
        derive_model(text_of("%s.model", name),
                     json_string_value(json_object_get(recording, "model")), changes, true);
    }
    const run r = train("--model %s.model --data %s.model/tokens.bin %s %s", name, name,
                        json_string_value(json_object_get(recording, "flags")), flags);
    const bool bf16 = strstr(r.flags, "--dtype bf16");
    const bool muon = strstr(r.flags, "muon"); /* it orthogonalizes in bf16 */
    expect_series(&r, recording, "loss", bf16 ? 1e-2 : muon ? 5e-3 : 1e-4, 0);
    if (bf16) expect_bf16_rounding(&r, name);
    expect_series(&r, recording, "grad_norm", 0, bf16 || muon ? 2e-2 : 1e-3);
    if (json_object_get(recording, "val_loss")) expect_series(&r, recording, "val_loss", 1e-4, 0);
    if (json_object_get(recording, "imbalance"))
        expect_series(&r, recording, "imbalance", bf16 ? 0.2 : 1e-6, 0);
    const int steps = (int)json_array_size(r.lines);
    for (int step = 3; step <= steps; step++) assert_true(figure(&r, step, "allocations") == 0);
    return r;
}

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
    setenv("TESSERA_STREAMS", "delayed", 1);
    setenv("TESSERA_CHECK", "1", 1);
    replay("validation", "--replicate 2 --tp 2 --sequence-parallel --accumulate 2 --recompute "
                         "--offload --prefetch 2 --val-every 1");
    unsetenv("TESSERA_STREAMS");
    unsetenv("TESSERA_CHECK");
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

static void experts_follow_transformers(void **state) {
    replay("mixtral-balanced", "");
    replay("qwen3_moe-balanced", "--recompute --val-every 1");
    replay("qwen3_moe-renormalised", "");
    replay("mixtral-bf16", "");
    replay("mixtral-muon", "");
    replay("mixtral-lora", "");
}

static void experts_follow_transformers_across_ranks(void **state) {
    replay("mixtral-balanced", "--dp 2 --ep 2");
    replay("qwen3_moe", "--dp 2 --ep 2 --tp 2 --sequence-parallel --recompute --accumulate 2");
}

static void experts_follow_transformers_on_more_meshes(void **state) {
    replay("mixtral", "--tp 2");
    replay("mixtral", "--dp 2 --ep 2 --storage flat");
    replay("mixtral-one-token", "--dp 2 --ep 2");
    replay("mixtral-bf16", "--dp 2 --ep 2 --tp 2 --sequence-parallel");
    replay("mixtral", "--dp 6 --ep 6");
    replay("mixtral-muon", "--dp 4 --ep 2");
    replay("mixtral-lora", "--dp 2 --ep 2 --tp 2");
    replay("mixtral-balanced", "--dp 2 --ep 2 --cp 2");
    replay("qwen3_moe", "--pp 2 --dp 2 --ep 2 --accumulate 3 --recompute");
    replay("qwen3_moe", "--dp 3 --ep 3");
    replay("qwen3_moe", "--dp 2 --offload");
    replay("qwen3_moe-balanced", "--tp 7 --sequence-parallel --val-every 1");
    replay("mixtral-balanced", "--dp 4 --ep 2 --tp 2");
    replay("mixtral-balanced", "--dp 3 --ep 3 --accumulate 2"); /* the second has no sample */
    replay("mixtral-balanced", "--replicate 2 --dp 2 --ep 2 --recompute");
    setenv("TESSERA_STREAMS", "delayed", 1);
    setenv("TESSERA_CHECK", "1", 1);
    replay("mixtral-balanced", "--dp 2 --ep 2 --tp 2 --sequence-parallel --recompute");
    replay("qwen3_moe", "--dp 4 --ep 2 --accumulate 2 --prefetch 2");
    unsetenv("TESSERA_STREAMS");
    unsetenv("TESSERA_CHECK");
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

static void split_samples_follow_pytorch(void **state) {
    replay("uneven-short", "--cp 2 --tp 2 --sequence-parallel --recompute");
    replay("tiny-bf16", "--cp 2");
}

static void split_samples_follow_pytorch_with_every_option(void **state) {
    replay("tiny", "--cp 2");
    replay("long", "--cp 3 --storage flat");
    replay("uneven-bf16", "--cp 3 --recompute --accumulate 2");
    replay("scant", "--cp 2 --tp 4");
    replay("one-token", "--cp 2 --dp 2");
    replay("muon-lora", "--cp 2 --replicate 2");
    setenv("TESSERA_STREAMS", "delayed", 1);
    setenv("TESSERA_CHECK", "1", 1);
    replay("validation", "--dp 2 --cp 2 --accumulate 2 --recompute --val-every 1");
    unsetenv("TESSERA_STREAMS");
    unsetenv("TESSERA_CHECK");
}

/* Phi-3 chooses its RoPE by a sample's length, and OLMo 2 normalises keys across the TP ranks. */
static void split_samples_keep_their_windows_and_positions(void **state) {
    static const char *const names[] = {"mistral", "gemma3_text", "gemma3-bidirectional",
                                        "mistral-bidirectional", "phi3"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) replay(names[i], "--cp 3");
    replay("olmo2", "--cp 2 --tp 2");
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
    const struct CMUnitTest experts[] = {RUN_TEST(experts_follow_transformers)};
    const struct CMUnitTest expert_mesh[] = {RUN_TEST(experts_follow_transformers_across_ranks)};
    const struct CMUnitTest expert_meshes[] = {
        RUN_TEST(experts_follow_transformers_on_more_meshes)};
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
    const struct CMUnitTest cp[] = {RUN_TEST(split_samples_follow_pytorch)};
    const struct CMUnitTest all_cp[] = {RUN_TEST(split_samples_follow_pytorch_with_every_option),
                                        RUN_TEST(split_samples_keep_their_windows_and_positions)};
    const test_group groups[] = {TEST_GROUP("cp", cp),
                                 TEST_GROUP("all_cp", all_cp),
                                 TEST_GROUP("single", single),
                                 TEST_GROUP("meshes", meshes),
                                 TEST_GROUP("features", features),
                                 TEST_GROUP("families", family),
                                 TEST_GROUP("family_mesh", family_mesh),
                                 TEST_GROUP("family_meshes", family_meshes),
                                 TEST_GROUP("all_meshes", all_meshes),
                                 TEST_GROUP("all_features", all_features),
                                 TEST_GROUP("experts", experts),
                                 TEST_GROUP("expert_mesh", expert_mesh),
                                 TEST_GROUP("expert_meshes", expert_meshes)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
