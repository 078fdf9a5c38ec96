/* Saving, stopping and resuming tessera-llama. */
#include "tests/llama/launch.h"

#include <glob.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <tessera/files.h>
#include <unistd.h>

#define UNEVEN "--model uneven --data uneven/tokens.bin --batch 4 --seq 19 "
#define SCANT "--model scant --data scant/tokens.bin --batch 2 --seq 7 "
#define SCHEDULE "--warmup 2 --decay-steps 7 "

static void expect_steps(const run *r, int first, int last) {
    assert_int_equal(json_array_size(r->lines), last - first + 1);
    assert_true(figure(r, first, "step") == first && figure(r, last, "step") == last);
}

static void expect_equal_tensors(const char *a, const char *b) {
    static char data[2][1 << 17];
    tess_reader *readers[2];
    assert_int_equal(tess_reader_create(a, NULL, &readers[0]), TESS_OK);
    assert_int_equal(tess_reader_create(b, NULL, &readers[1]), TESS_OK);
    const int64_t count = tess_reader_info(readers[0])->tensor_count;
    assert_true(count > 0 && count == tess_reader_info(readers[1])->tensor_count);
    for (int64_t index = 0; index < count; index++) {
        const tess_stored_tensor *t = tess_reader_tensor(readers[0], index);
        const int64_t numel = tess_shape_numel(&t->shape);
        const size_t bytes = numel * tess_dtype_bytes(t->dtype);
        assert_true(bytes <= sizeof *data);
        for (int i = 0; i < 2; i++) {
            assert_int_equal(
                tess_reader_read_range(readers[i], t->name, t->dtype, 0, numel, data[i]), TESS_OK);
        }
        if (memcmp(data[0], data[1], bytes) != 0)
            fail_msg("%s differs in %s and %s", t->name, a, b);
    }
    tess_reader_release(&readers[0]);
    tess_reader_release(&readers[1]);
}

static void resume_is_exact_on_the_same_mesh_and_close_on_another(void **state) {
    const run whole = train(UNEVEN SCHEDULE "--dp 2 --tp 2 --steps 6 --save a --save-every 3");
    const run same = train(UNEVEN SCHEDULE "--dp 2 --tp 2 --steps 6 --resume a/step-3 --save b");
    expect_steps(&same, 4, 6);
    expect_same_steps(&same, &whole, 4, 6, 0);
    expect_equal_tensors("a/step-6", "b/step-6");
    const run other = train(UNEVEN SCHEDULE "--dp 3 --storage flat --steps 6 --resume a/step-3");
    expect_steps(&other, 4, 6);
    expect_same_steps(&other, &whole, 4, 6, 1e-4);
}

static void muon_resumes_exactly_on_its_mesh_and_closely_on_another(void **state) {
    const run whole = train(UNEVEN "--optimizer muon --tp 2 --steps 6 --save a --save-every 3");
    const run same = train(UNEVEN "--optimizer muon --tp 2 --steps 6 --resume a/step-3");
    expect_same_steps(&same, &whole, 4, 6, 0);
    const run other =
        train(UNEVEN "--stored-settings --dp 3 --storage flat --steps 6 --resume a/step-3");
    expect_same_steps(&other, &whole, 4, 6, 1e-3);
    expect_refusal(1, 1, "was trained with --optimizer muon", UNEVEN "--steps 7 --resume a");
}

static void bf16_resume_is_exact_wherever_it_stops(void **state) {
    const char *flags = UNEVEN SCHEDULE "--dtype bf16 --tp 2 --sequence-parallel --storage flat";
    const run whole =
        train("%s --steps 5 --save a --val-data uneven/tokens.bin --val-every 2", flags);
    train("%s --steps 1 --save b --resume auto", flags);
    const run rest = train("%s --steps 5 --save b --resume auto", flags);
    expect_steps(&rest, 2, 5);
    expect_same_steps(&rest, &whole, 2, 5, 0);
    expect_equal_tensors("a/step-5", "b/step-5");
}

static void checkpoints_have_hugging_face_names(void **state) {
    train(UNEVEN "--steps 1 --save a");
    tess_reader *reader = NULL;
    assert_int_equal(tess_reader_create("a/step-1", NULL, &reader), TESS_OK);
    const tess_stored_tensor *keys =
        tess_reader_find(reader, "optim/model.layers.2.self_attn.k_proj.weight/exp_avg");
    assert_true(keys && tess_shape_equal(&keys->shape, &(tess_shape)TESS_SHAPE(24, 72)));
    assert_non_null(tess_reader_find(reader, "model/model.layers.0.mlp.up_proj.weight"));
    assert_non_null(tess_reader_find(reader, "model/lm_head.weight"));
    assert_ptr_equal(tess_reader_find(reader, "model/lm_head.weight"),
                     tess_reader_find(reader, "model/model.embed_tokens.weight"));
    assert_int_equal(tess_reader_info(reader)->tensor_count, 4 * (2 + 3 * 9));
    assert_string_equal(tess_reader_find_value(reader, "config", TESS_EVERY_RANK)->value.data,
                        read_file("uneven/config.json", NULL));
    /* A checkpoint from before that flag would otherwise seem to have other settings. */
    assert_null(strstr(tess_reader_find_value(reader, "settings", 0)->value.data, "--balance"));
    tess_reader_release(&reader);
}

static void keep_deletes_all_but_the_last(void **state) {
    train(SCANT "--steps 10 --save all --save-every 4");
    assert_true(exists("all/step-4") && exists("all/step-8") && exists("all/step-10"));
    train(SCANT "--dp 2 --steps 10 --save some/deeper/ --save-every 1 --keep 2");
    glob_t left;
    assert_int_equal(glob("some/deeper/*", 0, NULL, &left), 0);
    assert_int_equal(left.gl_pathc, 2);
    globfree(&left);
    const run r = train(SCANT "--steps 11 --resume some/deeper");
    assert_true(exists("some/deeper/step-9"));
    expect_steps(&r, 11, 11);
}

static void stop_with(int signal_number, int ranks, bool through_launcher) {
    const char *flags = text_of(SCANT "--dp %d --save %d --resume auto", ranks, signal_number);
    run r = start(ranks, text_of("%s --json --steps 1000000", flags));
    await_output(&r, "\"step\": 2,");
    assert_int_equal(kill(through_launcher ? r.launcher : last_rank(&r), signal_number), 0);
    r = finish(r);
    assert_int_equal(r.exit_code, 0);
    const int stopped = (int)json_array_size(r.lines);
    expect_contains(r.err, text_of("saved %d/step-%d\n", signal_number, stopped));
    const run rest = train("%s --steps %d", flags, stopped + 2);
    const run whole = train(SCANT "--dp %d --steps %d", ranks, stopped + 2);
    expect_steps(&rest, stopped + 1, stopped + 2);
    expect_same_steps(&rest, &whole, stopped + 1, stopped + 2, 0);
}

static void sigterm_to_one_rank_saves_and_stops_all(void **state) {
    stop_with(SIGTERM, 2, false);
}

static void sigusr1_to_the_launcher_saves_and_stops_all(void **state) {
    stop_with(SIGUSR1, 2, true);
}

/* Flips a bit of the embedding's first row, wherever the checkpoint stores it. */
static void damage(const char *checkpoint) {
    float row[18];
    tess_reader *reader = NULL;
    assert_int_equal(tess_reader_create(checkpoint, NULL, &reader), TESS_OK);
    const char *name = "model/model.embed_tokens.weight";
    const tess_stored_box *boxes = NULL;
    int64_t count = 0;
    assert_int_equal(tess_reader_read_range(reader, name, TESS_F32, 0, 18, row), TESS_OK);
    assert_int_equal(tess_reader_boxes(reader, name, &boxes, &count), TESS_OK);
    const char *path = text_of("%s/%s", checkpoint, boxes[0].file);
    tess_reader_release(&reader);
    size_t bytes = 0;
    char *data = read_file(path, &bytes), *stored = memmem(data, bytes, row, sizeof row);
    assert_non_null(stored);
    *stored ^= 1;
    write_file(path, data, bytes);
}

static void resume_passes_over_damage_but_never_starts_afresh(void **state) {
    const run whole = train(SCANT "--steps 3 --save a --save-every 1 --resume auto");
    expect_contains(whole.err, "no checkpoint to resume");
    damage("a/step-3");
    assert_int_equal(unlink("a/step-2/index.h5"), 0);
    const run r = train(SCANT "--dp 2 --steps 3 --resume a");
    expect_contains(r.err, "warning: passing over a/step-3");
    expect_contains(r.err, "warning: passing over a/step-2");
    expect_steps(&r, 2, 3);
    expect_same_steps(&r, &whole, 2, 3, 1e-4);

    expect_refusal(2, 1, "a/step-3", SCANT "--dp 2 --resume a/step-3");
    damage("a/step-1");
    expect_refusal(1, 1, "--resume", SCANT "--save a --resume auto");
    expect_refusal(1, 1, "nowhere", SCANT "--resume nowhere");
    assert_int_equal(mkdir("empty", 0777), 0);
    expect_refusal(1, 1, "empty", SCANT "--resume empty");
}

static void resume_refuses_another_model(void **state) {
    train(SCANT "--steps 1 --save a");
    derive_model("other", "scant", "{\"rope_parameters\": {\"rope_theta\": 500}}", true);
    expect_refusal(1, 1, "\"rope_theta\" differ", SCANT "--model other --resume a");
    expect_refusal(1, 1, "\"hidden_size\" differ", UNEVEN "--resume a");
}

static void a_finished_run_trains_no_further(void **state) {
    const run whole = train(SCANT "--steps 2 --save a --val-data scant/tokens.bin");
    const run again = train(SCANT "--steps 2 --save a --resume auto");
    assert_int_equal(json_array_size(again.lines), 0);
    assert_null(strstr(again.err, "saved"));
    const run copy =
        train("--resume a --steps 0 --save b --batch 2 --seq 7 --val-data scant/tokens.bin");
    expect_equal_tensors("a/step-2", "b/step-2");
    assert_true(figure(&copy, 2, "val_loss") == figure(&whole, 2, "val_loss"));
    expect_contains(train(SCANT "--steps 1 --save a").err, "a/step-2 is from an earlier run");
}

static void a_checkpoint_as_the_model_gives_only_its_weights(void **state) {
    const run first =
        train(UNEVEN "--steps 2 --save a --val-data uneven/tokens.bin --val-batches 1");
    const run second = train(UNEVEN "--steps 1 --model a/step-2");
    assert_true(figure(&second, 1, "loss") == figure(&first, 2, "val_loss"));
    expect_refusal(1, 1, "use --model", UNEVEN "--resume uneven");
    expect_refusal(1, 1, "--model needs", UNEVEN "--model uneven/config.json");
}

static void another_batch_size_goes_on_at_the_same_token(void **state) {
    train(SCANT "--lr 0 --steps 3 --save a");
    const run wider = train(SCANT "--lr 0 --steps 4 --batch 3 --resume a");
    const run reference = train(SCANT "--lr 0 --steps 3 --batch 3");
    assert_true(figure(&wider, 4, "loss") == figure(&reference, 3, "loss"));
}

static void a_save_that_cannot_work_fails_the_run(void **state) {
    write_text("file", "");
    expect_refusal(2, 1, "--save: cannot write to file/a", SCANT "--dp 2 --save file/a");
    assert_int_equal(mkdir("a", 0777), 0);
    write_text("a/step-2", "not a checkpoint");
    expect_refusal(2, 1, "a/step-2", SCANT "--dp 2 --steps 3 --save a --save-every 2");
    assert_string_equal(read_file("a/step-2", NULL), "not a checkpoint");
}

int main(int argc, char **argv) {
    const struct CMUnitTest round_trip[] = {
        RUN_TEST(resume_is_exact_on_the_same_mesh_and_close_on_another),
        RUN_TEST(muon_resumes_exactly_on_its_mesh_and_closely_on_another)};
    const struct CMUnitTest rules[] = {RUN_TEST(bf16_resume_is_exact_wherever_it_stops),
                                       RUN_TEST(checkpoints_have_hugging_face_names),
                                       RUN_TEST(keep_deletes_all_but_the_last),
                                       RUN_TEST(sigterm_to_one_rank_saves_and_stops_all),
                                       RUN_TEST(sigusr1_to_the_launcher_saves_and_stops_all),
                                       RUN_TEST(resume_passes_over_damage_but_never_starts_afresh),
                                       RUN_TEST(resume_refuses_another_model),
                                       RUN_TEST(a_finished_run_trains_no_further),
                                       RUN_TEST(a_checkpoint_as_the_model_gives_only_its_weights),
                                       RUN_TEST(another_batch_size_goes_on_at_the_same_token),
                                       RUN_TEST(a_save_that_cannot_work_fails_the_run)};
    const test_group groups[] = {TEST_GROUP("round_trip", round_trip), TEST_GROUP("rules", rules)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
