/* What --lora and --freeze save, resume and refuse. parity.c compares their numbers with PEFT's. */
#include "tests/llama/launch.h"

#include <math.h>
#include <string.h>
#include <tessera/files.h>

#define DATA "--data families/llama/tokens.bin --batch 3 --seq 19 --lr 1e-2 "
#define LLAMA "--model families/llama " DATA

static void checkpoints_hold_adapters_alone_and_resume_on_another_mesh(void **state) {
    const run whole = train(LLAMA "--lora 2 --tp 2 --steps 4 --save a --save-every 2");
    const run plain = train(LLAMA "--steps 1");
    assert_float_equal(figure(&whole, 1, "loss"), figure(&plain, 1, "loss"), 1e-5);
    tess_reader *reader = NULL;
    assert_int_equal(tess_reader_create("a/step-2", NULL, &reader), TESS_OK);
    assert_non_null(
        tess_reader_find(reader, "model/model.layers.2.self_attn.k_proj.lora_B.weight"));
    const tess_stored_tensor *tensor;
    for (int64_t i = 0; (tensor = tess_reader_tensor(reader, i)); i++) {
        expect_contains(tensor->name, ".lora_");
    }
    tess_reader_release(&reader);
    const run rest = train(LLAMA "--dp 2 --steps 4 --resume a/step-2 --stored-settings");
    expect_same_steps(&rest, &whole, 3, 4, 1e-4);

    expect_refusal(1, 1, "holds LoRA adapters alone", LLAMA "--resume a");
    expect_refusal(1, 1, "its base as --model", DATA "--lora 2 --resume a");
    derive_model("random", "families/llama", "{}", false);
    expect_refusal(1, 1, "adapts other weights", "--model random " DATA "--lora 2 --resume a");
}

static void another_base_is_refused(void **state) {
    train(LLAMA "--steps 1 --save tuned");
    expect_refusal(1, 1, "has no adapters", LLAMA "--lora 2 --resume tuned");
    train("--model tuned/step-1 " DATA "--lora 2 --steps 1 --save a");
    expect_refusal(2, 1, "adapts other weights", LLAMA "--lora 2 --dp 2 --resume a");

    derive_model("random", "families/llama", "{}", false);
    const char *flags = "--model random " DATA "--lora 2 --steps 2";
    const run whole = train("%s --seed 3 --save b --save-every 1", flags);
    const run rest = train("%s --seed 3 --resume b/step-1", flags);
    expect_same_steps(&rest, &whole, 2, 2, 0);
    expect_refusal(1, 1, "--seed", text_of("%s --resume b/step-1", flags));
}

static void a_quantised_base_is_the_same_on_every_mesh(void **state) {
    derive_model("random", "families/llama", "{}", false);
    for (int random = 0; random < 2; random++) {
        const char *flags = text_of("--model %s " DATA "--lora 2 --steps 3 --base-dtype",
                                    random ? "random" : "families/llama");
        const run whole = train("%s nf4 --save a%d --save-every 1", flags, random);
        const run rest = train("%s nf4 --dp 2 --tp 2 --resume a%d/step-1", flags, random);
        expect_same_steps(&rest, &whole, 2, 3, 1e-4);
        if (random) break;
        const run plain = train("%s f32", flags);
        const double change = fabs(figure(&whole, 1, "loss") - figure(&plain, 1, "loss"));
        assert_true(change > 1e-5 && change < 0.1);
    }
}

static void flags_that_select_nothing_or_contradict_are_refused(void **state) {
    static const char *const cases[][2] = {
        {"--freeze norm,embed", "\"embed\" matches no parameter"},
        {"--freeze q_proj", "freeze all of them or none"},
        {"--freeze *", "nothing to train"},
        {"--lora 2 --lora-targets lm_head", "\"lm_head\" matches no linear layer"},
        {"--lora 3 --lora-alpha 1 --adapter adapters/llama", "\"lora_alpha\" is 6"},
        {"--lora 2 --lora-alpha 6 --adapter adapters/llama", "lora_A.weight"},
        {"--model families/qwen3 --freeze lm_head", "to which it is tied"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        expect_refusal(1, 1, cases[i][1], text_of(LLAMA "%s", cases[i][0]));
    }
    expect_refusal(1, 2, "need --lora", LLAMA "--lora-alpha 2");
}

int main(int argc, char **argv) {
    const struct CMUnitTest all[] = {
        RUN_TEST(checkpoints_hold_adapters_alone_and_resume_on_another_mesh),
        RUN_TEST(another_base_is_refused), RUN_TEST(a_quantised_base_is_the_same_on_every_mesh),
        RUN_TEST(flags_that_select_nothing_or_contradict_are_refused)};
    const test_group groups[] = {TEST_GROUP("all", all)};
    return run_group(argc, argv, groups, 1);
}
