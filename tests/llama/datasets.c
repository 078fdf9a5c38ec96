/* HDF5 datasets: loss masks, documents, packing, shuffling and epochs; and the log. */
#include "tests/llama/arrays.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define TINY "--model tiny --data set.h5 "

enum { MAX_TOKENS = 40000 };

typedef struct dataset {
    int64_t tokens[MAX_TOKENS], mask[MAX_TOKENS], starts[MAX_TOKENS];
    int64_t count, documents;
} dataset;

static dataset set;

/* The tokens depend on `seed` alone, and those from number `prompt` on are learnt. */
static void add_document(int length, int prompt, unsigned seed) {
    set.starts[set.documents++] = set.count;
    for (int i = 0; i < length; i++, set.count++) {
        set.tokens[set.count] = rand_r(&seed) % 256;
        set.mask[set.count] = i >= prompt ? 2 : 0;
    }
}

/* Writes the documents so far, which stay readable until the next one is added. */
static void write_set(const char *path) {
    const hid_t file = H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT);
    put_array(file, "tokens", H5T_STD_U16BE, set.tokens, set.count);
    put_array(file, "loss_mask", H5T_STD_I8LE, set.mask, set.count);
    put_array(file, "document_starts", H5T_STD_I32LE, set.starts, set.documents);
    H5Fclose(file);
    set.count = set.documents = 0;
}

static void change_set(const char *name, hid_t type, const int64_t *data, int64_t count) {
    const hid_t file = H5Fopen("set.h5", H5F_ACC_RDWR, H5P_DEFAULT);
    put_array(file, name, type, data, count);
    H5Fclose(file);
}

static void expect_near(double found, double expected) {
    if (!(fabs(found - expected) <= 1e-5)) fail_msg("%.7f is not %.7f", found, expected);
}

static void documents_have_the_loss_that_they_have_alone(void **state) {
    /* In samples of 16, one ends just where a sample does, and the file ends within one. */
    static const int lengths[] = {9, 7, 3, 1, 12, 5, 6}, prompts[] = {4, 0, 3, 0, 2, 1, 5};
    for (int i = 0; i < 7; i++) {
        add_document(lengths[i], prompts[i], i);
        add_document(16 - lengths[i], 16, 0);
    }
    add_document(1, 1, 0);
    for (int i = 0; i < 7; i++) set.starts[i] = 16 * (int64_t)i;
    set.documents = 7; /* so each is a sample, with a tail that is not learnt */
    write_set("alone.h5");
    const run alone = train("--model tiny --data alone.h5 --seq 16 --batch 7 --steps 2");
    assert_true(figure(&alone, 1, "targets") == 5 + 6 + 10 + 4 + 1);

    for (int i = 0; i < 7; i++) add_document(lengths[i], prompts[i], i);
    write_set("set.h5");
    const run packed = train(TINY "--pack --seq 16 --batch 3 --epochs 2 --dp 2 --tp 2 --lr 1e-3");
    expect_same_steps(&packed, &alone, 1, 2, 1e-5);
    expect_contains(packed.err, "packed 6 documents into 3 samples, with 12.50% padding");
    const run split = train(TINY "--pack --seq 16 --batch 3 --epochs 2 --cp 3 --accumulate 2");
    expect_same_steps(&split, &alone, 1, 2, 1e-5);
    const run cut = train("--model tiny --steps 0 --seq 16 --batch 2 --val-data set.h5 --val-all "
                          "--tp 2 --sequence-parallel --accumulate 2");
    expect_near(figure(&cut, 0, "val_loss"), figure(&alone, 1, "loss"));
}

static void steps_and_ranks_without_targets_learn_nothing(void **state) {
    static const int prompts[] = {0, 8, 8, 8, 8, 3};
    for (int i = 0; i < 6; i++) add_document(8, prompts[i], i);
    write_set("set.h5");
    const run sparse = train(TINY "--pack --seq 8 --batch 2 --epochs 1 --dp 2 --max-skipped 1");
    expect_contains(sparse.err, "skipped step 2: it has no target");
    add_document(8, 0, 0);
    add_document(8, 3, 5);
    write_set("set.h5");
    const run dense = train(TINY "--pack --seq 8 --batch 1 --steps 3");
    expect_near(figure(&sparse, 1, "loss"), figure(&dense, 1, "loss"));
    expect_near(figure(&sparse, 3, "loss"), figure(&dense, 2, "loss"));
}

static void each_epoch_has_each_sample_once(void **state) {
    enum { SAMPLES = 70 };
    for (int i = 0; i < SAMPLES; i++) add_document(4, 0, i);
    write_set("set.h5");
    const char *flags = TINY "--pack --seq 4 --batch 1 --lr 0";
    const run plain = train("%s --epochs 1", flags);
    const run runs[] = {train("%s --epochs 2 --shuffle", flags),
                        train("%s --epochs 1 --shuffle --seed 1", flags)};
    assert_int_equal(json_array_size(runs[0].lines), 2 * SAMPLES);
    int order[3][SAMPLES] = {{0}}, unmoved = 0;
    for (int epoch = 0; epoch < 3; epoch++) {
        for (int sample = 0; sample < SAMPLES; sample++) {
            int seen = 0;
            for (int place = 0; place < SAMPLES; place++) {
                if (figure(&runs[epoch / 2], epoch % 2 * SAMPLES + place + 1, "loss") !=
                    figure(&plain, sample + 1, "loss")) {
                    continue;
                }
                order[epoch][sample] = place;
                seen++;
            }
            assert_int_equal(seen, 1);
            unmoved += order[epoch][sample] == (epoch ? order[0][sample] : sample);
        }
    }
    assert_in_range(unmoved, 0, 12);
}

static void a_resumed_run_sees_the_samples_that_were_left(void **state) {
    for (int i = 0; i < 23; i++) add_document(3 + i % 9, i % 3, i);
    write_set("set.h5");
    const char *flags = TINY "--pack --shuffle --seed 3 --seq 16 --batch 4 --beta1 0 --eps 1e-5";
    const run whole = train("%s --epochs 3", flags);
    assert_int_equal(json_array_size(whole.lines), 8); /* of 30 samples; the last step has 2 */
    assert_true(figure(&whole, 8, "epoch") == 3);
    train("%s --epochs 3 --steps 3 --dp 2 --save run", flags);
    const run rest = train(TINY "--epochs 3 --resume run --stored-settings --dp 3");
    assert_int_equal(json_array_size(rest.lines), 5);
    expect_same_steps(&rest, &whole, 4, 8, 1e-4);
    assert_null(strstr(rest.err, "warning"));

    change_set("loss_mask", H5T_STD_U8LE, set.tokens, set.starts[22] + 7);
    const run other = train(TINY "--steps 4 --resume run --stored-settings --seed 4");
    expect_contains(other.err, "--seed is 4 now and 3 there");
    expect_contains(other.err, "--data is");
}

static void packing_leaves_little_padding(void **state) {
    unsigned seed = 1;
    int64_t targets = 0;
    for (int i = 0; i < 600; i++) {
        const int length = 2 + (int)(-14 * log((rand_r(&seed) % 1000 + 1) / 1001.0));
        add_document(length, 0, i);
        targets += length - 1;
    }
    add_document(129, 0, 0);
    write_set("set.h5");
    const run r = train(TINY "--pack --seq 128 --batch 32 --epochs 1");
    for (int step = 1; step <= (int)json_array_size(r.lines); step++) {
        targets -= (int64_t)figure(&r, step, "targets");
    }
    assert_int_equal(targets, 0);
    expect_contains(r.err, "left out 1 documents (129 tokens)");
    assert_true(strtod(strstr(r.err, "samples, with") + 13, NULL) < 3);
}

static void bad_datasets_are_refused(void **state) {
    const struct {
        const char *name;
        hid_t type;
        int64_t data[4], count;
        const char *message;
    } cases[] = {
        {"tokens", H5T_IEEE_F32LE, {1, 2, 3, 4}, 4, "`tokens` must be integers"},
        {"tokens", H5T_STD_I64LE, {1, 2, -3, 4}, 4, "token -3 at position 2"},
        {"loss_mask", H5T_STD_U8LE, {1, 1, 1}, 3, "`loss_mask` has 3 entries"},
        {"document_starts", H5T_STD_U8LE, {1, 2}, 2, "must begin with 0"},
        {"document_starts", H5T_STD_U8LE, {0, 3, 2}, 3, "document_starts[2] is 2"},
        {"document_starts", H5T_STD_U8LE, {0, 5}, 2, "document_starts[1] is 5"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        add_document(4, 0, 0);
        write_set("set.h5");
        change_set(cases[i].name, cases[i].type, cases[i].data, cases[i].count);
        expect_refusal(1, 1, cases[i].message, TINY "--seq 2");
    }
    add_document(4, 0, 0);
    write_set("set.h5");
    expect_refusal(2, 1, "none of its documents fits --seq 3", TINY "--seq 3 --pack --dp 2");
    expect_refusal(1, 1, "needs document_starts", "--model tiny --data tiny/tokens.bin --pack");
    expect_refusal(1, 1, "is not a log", TINY "--seq 2 --log set.h5");
    change_set("labels", H5T_STD_U8LE, set.mask, 4);
    expect_contains(train(TINY "--seq 2 --steps 1").err, "`labels` is not used");
}

static void the_log_is_appended_to(void **state) {
    const char *flags = "--model tiny --data tiny/tokens.bin --seq 8 --log log --save run";
    write_text("log", "{\"step\": 1, \"lo");
    const run first = train("%s --steps 2", flags);
    const run quiet = finish(start(1, text_of("%s --steps 3 --resume run", flags)));
    assert_int_equal(json_array_size(quiet.lines), 0);
    size_t bytes = 0;
    expect_contains(read_file("log", &bytes), text_of("\"lo\n%s{\"step\": 3,", first.out));
    const run lost = finish(start(1, text_of("%s --resume run --log /dev/full", flags)));
    expect_contains(lost.err, "cannot write to the --log file");
    assert_true(lost.exit_code == 1 && exists("run/step-5"));
}

int main(int argc, char **argv) {
    const struct CMUnitTest masks[] = {RUN_TEST(documents_have_the_loss_that_they_have_alone),
                                       RUN_TEST(steps_and_ranks_without_targets_learn_nothing)};
    const struct CMUnitTest order[] = {RUN_TEST(each_epoch_has_each_sample_once),
                                       RUN_TEST(a_resumed_run_sees_the_samples_that_were_left),
                                       RUN_TEST(packing_leaves_little_padding),
                                       RUN_TEST(bad_datasets_are_refused),
                                       RUN_TEST(the_log_is_appended_to)};
    const test_group groups[] = {TEST_GROUP("masks", masks), TEST_GROUP("order", order)};
    return run_group(argc, argv, groups, 2);
}
