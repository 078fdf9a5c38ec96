/* tessera-llama along ep, cp and pp, against PyTorch. */
#include "tests/llama/replay.h"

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
    replay("mixtral-balanced", "--dp 3 --ep 3 --accumulate 2"); /* the second has no sample */
    replay("mixtral-balanced", "--replicate 2 --dp 2 --ep 2 --recompute");
    replay_delayed("mixtral-balanced", "--dp 2 --ep 2 --tp 2 --sequence-parallel --recompute");
    replay_delayed("qwen3_moe", "--dp 4 --ep 2 --accumulate 2 --prefetch 2");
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
    replay_delayed("validation", "--dp 2 --cp 2 --accumulate 2 --recompute --val-every 1");
}

/* Phi-3 chooses its RoPE by a sample's length, and OLMo 2 normalises keys across the TP ranks. */
static void split_samples_keep_their_windows_and_positions(void **state) {
    static const char *const names[] = {"mistral", "gemma3_text", "gemma3-bidirectional",
                                        "mistral-bidirectional", "phi3"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) replay(names[i], "--cp 3");
    replay("olmo2", "--cp 2 --tp 2");
}

static void pipelines_follow_pytorch(void **state) {
    replay("uneven-short", "--pp 2 --interleave 2 --dp 2 --accumulate 2 --recompute");
}

static void pipelines_follow_pytorch_with_every_option(void **state) {
    replay("tiny", "--pp 4 --accumulate 4");
    replay("uneven-bf16", "--pp 3 --accumulate 3 --recompute");
    replay("one-token", "--pp 2 --dp 2");
    replay("muon", "--pp 2 --dp 2 --accumulate 2");
    replay("llama-lora", "--pp 2 --tp 3 --sequence-parallel --accumulate 2 --pp-reshard");
    replay("frozen", "--pp 3 --accumulate 2");
    replay("gemma3_text", "--pp 2 --cp 2 --accumulate 3");
    replay("uneven-short", "--pp 2 --replicate 2 --dp 2 --storage flat --pp-reshard --offload");
    replay("uneven-short", "--pp 2 --dp 2 --strategy no-shard --accumulate 2");
    replay_delayed("validation", "--pp 2 --interleave 2 --tp 2 --sequence-parallel --accumulate 3 "
                                 "--recompute --val-every 1");
    replay_delayed("uneven-short", "--pp 3 --dp 2 --accumulate 2 --pp-reshard --prefetch 2");
}

static void each_axis_follows_pytorch_beside_dp_and_tp(void **state) {
    replay_delayed("uneven", "--pp 2 --dp 2 --tp 2 --accumulate 2");
    replay_delayed("uneven", "--cp 2 --tp 2");
    replay_delayed("mixtral-balanced", "--dp 4 --ep 2 --tp 2");
}

int main(int argc, char **argv) {
    const struct CMUnitTest experts[] = {RUN_TEST(experts_follow_transformers)};
    const struct CMUnitTest expert_mesh[] = {RUN_TEST(experts_follow_transformers_across_ranks)};
    const struct CMUnitTest expert_meshes[] = {
        RUN_TEST(experts_follow_transformers_on_more_meshes)};
    const struct CMUnitTest cp[] = {RUN_TEST(split_samples_follow_pytorch)};
    const struct CMUnitTest all_cp[] = {RUN_TEST(split_samples_follow_pytorch_with_every_option),
                                        RUN_TEST(split_samples_keep_their_windows_and_positions)};
    const struct CMUnitTest pp[] = {RUN_TEST(pipelines_follow_pytorch)};
    const struct CMUnitTest all_pp[] = {RUN_TEST(pipelines_follow_pytorch_with_every_option)};
    const struct CMUnitTest combined[] = {RUN_TEST(each_axis_follows_pytorch_beside_dp_and_tp)};
    const test_group groups[] = {TEST_GROUP("experts", experts),
                                 TEST_GROUP("expert_mesh", expert_mesh),
                                 TEST_GROUP("expert_meshes", expert_meshes),
                                 TEST_GROUP("cp", cp),
                                 TEST_GROUP("all_cp", all_cp),
                                 TEST_GROUP("pp", pp),
                                 TEST_GROUP("all_pp", all_pp),
                                 TEST_GROUP("combined", combined)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
