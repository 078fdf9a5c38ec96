/* Training with --dtype fp8. */
#include "tests/llama/launch.h"

#include <math.h>
#include <string.h>
#include <tessera/files.h>

/* Every product of the first suits cuBLASLt, and hardly any of the second. */
#define TINY "--model tiny --data tiny/tokens.bin --batch 4 --seq 19 --steps 4 "
#define UNEVEN "--model uneven --data uneven/tokens.bin --batch 4 --seq 19 --steps 4 "

/* A few tokens average little of the rounding away, so two runs' losses differ by up to 1%. */
static void expect_close_steps(const run *found, const run *expected, int first, int last) {
    for (int step = first; step <= last; step++) {
        assert_float_equal(figure(found, step, "loss") / figure(expected, step, "loss"), 1, 0.01);
    }
}

/* After one step AdamW's first moments are the gradients. Rounding to fp8 adds up to `noise` of
 * their norm to them, and little of it along them, as a wrong or a stale scale would. */
static void expect_bf16s_gradients(const char *base, const char *options, double noise) {
    static float data[2][1 << 15];
    static int runs;
    tess_reader *readers[2];
    const char *model = text_of("small%d", runs);
    derive_model(model, base, "{\"initializer_range\": 0.02}", false);
    const char *flags =
        text_of("--model %s --data %s/tokens.bin --batch 3 --seq 19 %s", model, base, options);
    for (int i = 0; i < 2; i++) {
        train("%s --steps 1 --clip 0 --dtype %s --save g%d", flags, i ? "fp8" : "bf16", ++runs);
        assert_int_equal(tess_reader_create(text_of("g%d/step-1", runs), NULL, &readers[i]),
                         TESS_OK);
    }
    int compared = 0;
    const tess_stored_tensor *t;
    for (int64_t index = 0; (t = tess_reader_tensor(readers[0], index)); index++) {
        const int64_t numel = tess_shape_numel(&t->shape);
        if (!strstr(t->name, "exp_avg") || strstr(t->name, "exp_avg_sq")) continue;
        assert_true(numel <= 1 << 15);
        for (int i = 0; i < 2; i++) {
            assert_int_equal(
                tess_reader_read_range(readers[i], t->name, TESS_F32, 0, numel, data[i]), TESS_OK);
        }
        double squares = 0, errors = 0, along = 0;
        for (int64_t i = 0; i < numel; i++) {
            const double wanted = data[0][i], error = data[1][i] - wanted;
            squares += wanted * wanted, errors += error * error, along += error * wanted;
        }
        compared += squares > 0;
        /* A short vector averages little, but still shows a factor of 2. */
        const double off = numel < 256 ? 0.45 : noise, slack = numel < 256 ? off : noise / 4;
        if (errors <= off * off * squares && fabs(along) <= slack * squares) continue;
        fail_msg("%s %s: %s is off by %.3f, and along itself by %.3f", base, options, t->name,
                 sqrt(errors / squares), along / squares);
    }
    assert_true(compared > 4);
    tess_reader_release(&readers[0]);
    tess_reader_release(&readers[1]);
}

static void steps_follow_bf16_and_resume(void **state) {
    const run bf16 = train(TINY "--dp 2 --dtype bf16");
    const run whole = train(TINY "--dp 2 --dtype fp8 --save a --save-every 2");
    expect_close_steps(&whole, &bf16, 1, 4);
    expect_bf16s_gradients("tiny", "", 0.2);
    assert_true(figure(&whole, 1, "loss") != figure(&bf16, 1, "loss"));

    /* A rank receives half of each of two blocks twice, at a byte less for each element. */
    const double half_block = 64 * (128 + 64 + 3 * 176) / 2.0;
    const double spared = figure(&bf16, 4, "dp_bytes") - figure(&whole, 4, "dp_bytes");
    assert_float_equal(spared, 4 * half_block, 64);

    const run same = train(TINY "--dp 2 --dtype fp8 --resume a/step-2 --recompute");
    expect_same_steps(&same, &whole, 3, 4, 0);
    const run other = train(TINY "--tp 2 --sequence-parallel --resume a/step-2 --stored-settings");
    expect_close_steps(&other, &whole, 3, 4);
}

static void every_mesh_and_option_gives_like_steps(void **state) {
    static const char *const options[] = {"--dp 3 --storage flat --prefetch 2",
                                          "--dp 2 --tp 2 --offload",
                                          "--tp 3 --sequence-parallel --recompute --accumulate 3",
                                          "--replicate 2 --dp 2 --strategy shard-grad-op",
                                          "--dp 2 --strategy no-shard --batch 4 --accumulate 4"};
    const run alone = train(UNEVEN "--dtype fp8");
    for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
        const run r = train(UNEVEN "--dtype fp8 %s", options[i]);
        expect_close_steps(&r, &alone, 1, 4);
    }
}

/* Biases, norms after the products, scaled branches, frozen weights and adapters. */
static void other_blocks_follow_bf16(void **state) {
    /* A norm after a product makes its noise as large as the residual stream's. */
    static const struct {
        const char *base, *options;
        double noise;
    } cases[] = {{"families/qwen2", "", 0.2},
                 {"families/gemma3_text", "--recompute", 0.4},
                 {"families/olmo2", "", 0.4},
                 {"families/granite", "", 0.2},
                 {"families/llama", "--freeze mlp,layers.1", 0.2},
                 {"families/llama", "--lora 2 --recompute", 0.2}};
    for (size_t i = 0; i < 2 * sizeof cases / sizeof *cases; i++) {
        const char *mesh = i % 2 ? "--tp 2 --sequence-parallel" : "";
        expect_bf16s_gradients(cases[i / 2].base, text_of("%s %s", cases[i / 2].options, mesh),
                               cases[i / 2].noise);
    }
    expect_refusal(1, 2, "would both quantise", TINY "--dtype fp8 --lora 2 --base-dtype nf4");
}

static double mean_loss(const run *r, int first, int last) {
    double sum = 0;
    for (int step = first; step <= last; step++) sum += figure(r, step, "loss");
    return sum / (last - first + 1);
}

static void the_loss_on_real_text_stays_within_a_hundredth_of_bf16s(void **state) {
    const char *text = "/usr/share/common-licenses/GPL-3";
    if (!exists(text)) skip();
    size_t bytes = 0;
    const char *data = read_file(text, &bytes);
    write_file("text.txt", data, bytes);
    derive_model("bytes", "tiny", "{\"initializer_range\": 0.02}", false);
    const char *flags = "--model bytes --data text.txt --shuffle --batch 16 --seq 64 --steps 300 "
                        "--lr 1e-3 --warmup 30 --decay-steps 300";
    const run fp8 = train("%s --dtype fp8", flags), bf16 = train("%s --dtype bf16", flags);
    double worst = 0;
    for (int first = 1; first < 300; first += 10) {
        const double ratio = mean_loss(&fp8, first, first + 9) / mean_loss(&bf16, first, first + 9);
        if (!(fabs(ratio - 1) <= worst)) worst = fabs(ratio - 1);
    }
    print_message(
        "the last loss is %.4f in fp8 and %.4f in bf16; means of 10 steps differ by up to "
        "%.2f%%\n",
        mean_loss(&fp8, 291, 300), mean_loss(&bf16, 291, 300), 100 * worst);
    assert_true(worst < 0.01);
    assert_true(mean_loss(&fp8, 291, 300) < figure(&fp8, 1, "loss") / 2);
}

int main(int argc, char **argv) {
    const struct CMUnitTest round_trip[] = {RUN_TEST(steps_follow_bf16_and_resume)};
    const struct CMUnitTest options[] = {RUN_TEST(every_mesh_and_option_gives_like_steps),
                                         RUN_TEST(other_blocks_follow_bf16)};
    const struct CMUnitTest text[] = {
        RUN_TEST(the_loss_on_real_text_stays_within_a_hundredth_of_bf16s)};
    const test_group groups[] = {TEST_GROUP("round_trip", round_trip),
                                 TEST_GROUP("options", options), TEST_GROUP("text", text)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
