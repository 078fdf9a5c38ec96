/* What keeps a long run of tessera-llama safe: its history, its settings, and how it stops. */
#include "tests/llama/launch.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <tessera/files.h>
#include <unistd.h>

#define INPUTS "--model scant --data scant/tokens.bin "
#define SCANT INPUTS "--batch 2 --seq 7 "
#define SAVING SCANT "--save run "
#define TUNED                                                                                      \
    SCANT "--lr 3e-5 --warmup 2 --decay-steps 9 --min-lr 1e-6 --weight-decay 0 --clip 0.3 "

static void expect_failure(run r, const char *text) {
    r = finish(r);
    if (r.exit_code != 1) fail_msg("%s exited with %d:\n%s", r.flags, r.exit_code, r.err);
    expect_contains(r.err, text);
}

static void a_roll_back_is_not_undone(void **state) {
    train(SAVING "--steps 6 --save-every 2");
    expect_contains(train(SAVING "--steps 3 --resume run/step-2").err,
                    "run/step-6, run/step-4 are");
    const run r = train(SAVING "--steps 4 --resume auto --keep 1");
    expect_contains(r.err, "resumed from run/step-3");
    assert_null(strstr(strstr(r.err, "abandoned") + 1, "abandoned"));
    assert_true(exists("run/step-6") && !exists("run/step-3") && !exists("run/step-2"));
    expect_contains(train(SCANT "--steps 0 --resume run").err, "run/step-4.old-");
}

static void a_run_without_updates_stops_and_keeps_its_good_checkpoints(void **state) {
    train(SAVING "--steps 4 --save-every 2");
    const char *diverging = SAVING "--save-every 2 --keep 2 --resume auto --lr 1e39 ";
    train("%s --steps 16", diverging);
    expect_failure(start(2, text_of("%s --steps 99 --dp 2", diverging)),
                   "20 updates in a row were skipped, from step 6 on (--max-skipped); go back with "
                   "--resume run/step-4\n");
    assert_true(exists("run/step-2") && exists("run/step-24") && !exists("run/step-26"));
    /* Step 5 makes an update, from which no later one can. */
    expect_failure(
        start(1, SAVING "--save-every 1 --keep 1 --resume run/step-4 --lr 1e39 --max-skipped 2"),
        "--resume run/step-4\n");
    expect_failure(start(1, SCANT "--lr 1e39 --max-skipped 3"), "no earlier checkpoint");
    train(SCANT "--lr 1e39 --max-skipped 0 --steps 30");
}

static void a_second_job_is_refused_and_a_killed_one_blocks_nothing(void **state) {
    const run first = start(1, SAVING "--steps 100000000 --log-every 100000000");
    await_output(&first, "loss");
    const pid_t holder = last_rank(&first);
    assert_true(mkdir("second", 0777) == 0 && chdir("second") == 0);
    use_bad_disk("");
    const run second = finish(start(1, "--model ../scant --steps 0 --save ../run/"));
    assert_true(chdir("..") == 0 && kill(holder, SIGKILL) == 0);
    finish(first);
    assert_int_equal(second.exit_code, 1);
    expect_contains(second.err, "another job is saving to");
    expect_contains(second.err, text_of("process %d on", (int)holder));
    train(SAVING "--steps 1 --resume auto");
}

static void a_read_error_is_retried_and_never_taken_for_damage(void **state) {
    train(SAVING "--steps 2 --save-every 1");
    for (int call = 0; call < 40; call += 1 + call / 2) {
        use_bad_disk(text_of("read %d 3 %d", call, call % 2 ? EIO : ESTALE));
        expect_contains(train(SCANT "--steps 0 --resume run").err, "resumed from run/step-2");
        /* Long enough to outlast the retries, after which an older step would be readable. */
        use_bad_disk(text_of("read %d 7 %d", call, EIO));
        const run r = finish(start(1, SCANT "--json --steps 0 --resume run"));
        expect_contains(r.err, r.exit_code ? strerror(EIO) : "resumed from run/step-2");
        assert_true(!strstr(r.err, "passing over") && (r.exit_code || call < 4));
    }
}

static void a_folder_that_another_host_sees_late_is_waited_for(void **state) {
    use_bad_disk("nfs 10");
    train(SAVING "--dp 2 --steps 2 --save-every 1 --resume auto");
    assert_true(exists("run/step-1/index.h5") && exists("run/step-2/index.h5"));
}

static const char *stored_settings(const char *path) {
    tess_reader *reader = NULL;
    assert_int_equal(tess_reader_create(path, NULL, &reader), TESS_OK);
    const char *text =
        text_of("%s", (char *)tess_reader_find_value(reader, "settings", 0)->value.data);
    tess_reader_release(&reader);
    return text;
}

/* The fixture's tokens, with the last one changed if `changed`. */
static void copy_tokens(const char *path, bool changed) {
    size_t bytes;
    char *data = read_file("scant/tokens.bin", &bytes);
    if (changed) data[bytes - 4] = (char)!data[bytes - 4];
    write_file(path, data, bytes);
}

static void settings_are_stored_compared_and_restored(void **state) {
    const run whole = train(TUNED "--steps 4 --save a --save-every 2");
    copy_tokens("copy.bin", false);
    const run rest =
        train("--data copy.bin --steps 4 --resume a/step-2 --stored-settings --save b");
    assert_null(strstr(rest.err, "warning"));
    expect_same_steps(&rest, &whole, 3, 4, 0);
    assert_string_equal(stored_settings("b/step-4"), stored_settings("a/step-4"));

    const run given = train(INPUTS "--steps 5 --resume a --stored-settings --min-lr 0");
    expect_contains(given.err, "other settings: --min-lr is 0 now and 1e-06 there\n");

    copy_tokens("other.bin", true);
    const run forgot = train(SCANT "--data other.bin --steps 5 --resume a --seq 6 --dtype bf16");
    assert_true(figure(&forgot, 5, "lr") == 1e-3);
    const char *const names[] = {"seq",          "lr",   "warmup", "decay-steps", "min-lr",
                                 "weight-decay", "clip", "dtype",  "data"};
    expect_contains(forgot.err, "other settings:");
    const char *warning = strstr(forgot.err, "other settings:");
    warning = text_of("%.*s", (int)strcspn(warning, "\n"), warning);
    for (int i = 0; i < 9; i++) expect_contains(warning, text_of(" --%s is ", names[i]));

    assert_null(strstr(train("--steps 0 --resume a --save c").err, "warning"));
    assert_string_equal(stored_settings("c/step-4"), stored_settings("a/step-4"));
}

/* Runs two ranks, of which the second has `extra` flags too. */
static void expect_disagreement(const char *extra, int exit_code, const char *text) {
    const char *flags = SCANT "--dp 2 --steps 1";
    const run r = finish(start_mixed(flags, text_of("%s %s", flags, extra)));
    assert_int_equal(r.exit_code, exit_code);
    expect_contains(r.err, text);
}

static void ranks_must_agree(void **state) {
    expect_disagreement("--lr 0.5 --steps 2", 1,
                        "--steps is 2 here and 1 on rank 0; --lr is 0.5 here and 0.001 on rank 0");
    expect_disagreement("--speed 9", 2, "unknown option '--speed'");
    derive_model("other", "scant", "{\"rms_norm_eps\": 0.25}", true);
    expect_disagreement("--model other", 1, "\"rms_norm_eps\" is 0.25 here");
    copy_tokens("other.bin", true);
    expect_disagreement("--data other.bin", 1, "disagree: --data is");
    copy_tokens("copy.bin", false);
    expect_disagreement("--data copy.bin", 0, "");
}

static void a_signal_ends_validation(void **state) {
    const run r = start(2, SAVING "--dp 2 --steps 9 --val-data scant/tokens.bin --val-every 2 "
                                  "--val-batches 2000000000 --save-every 1 --json");
    while (!exists("run/step-1/index.h5") && !*read_file("exit-codes", NULL)) usleep(100000);
    usleep(200000);
    assert_int_equal(kill(last_rank(&r), SIGUSR1), 0);
    const run ended = finish(r);
    assert_int_equal(ended.exit_code, 0);
    expect_contains(ended.err, "saved run/step-2");
    assert_null(strstr(ended.out, "val_loss"));
}

static void a_lost_log_fails_the_run_after_a_save(void **state) {
    const char *const cases[][2] = {
        {"--json --steps 1 >/dev/full", "No space"},
        {"--plan >/dev/full", "No space"},
        {"--steps 2 >&-", "Bad file"},
        {"--steps 100000000 --save run >pipe & head -c1 pipe; wait $!", "Broken pipe"}};
    assert_int_equal(mkfifo("pipe", 0666), 0);
    for (int i = 0; i < 4; i++) {
        // NOLINTNEXTLINE(cert-env33-c): it takes a shell to redirect
        const int status =
            system(text_of("exec 2>err >out; '%s' " SCANT "%s", trainer(), cases[i][0]));
        assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 1);
        expect_contains(read_file("err", NULL), text_of("standard output: %s", cases[i][1]));
    }
    expect_contains(train(SCANT "--steps 0 --resume run").err, "resumed from");
}

int main(int argc, char **argv) {
    const struct CMUnitTest history[] = {
        RUN_TEST(a_roll_back_is_not_undone),
        RUN_TEST(a_run_without_updates_stops_and_keeps_its_good_checkpoints),
        RUN_TEST(settings_are_stored_compared_and_restored),
        RUN_TEST(a_lost_log_fails_the_run_after_a_save)};
    const struct CMUnitTest cluster[] = {
        RUN_TEST(a_second_job_is_refused_and_a_killed_one_blocks_nothing),
        RUN_TEST(a_read_error_is_retried_and_never_taken_for_damage),
        RUN_TEST(a_folder_that_another_host_sees_late_is_waited_for), RUN_TEST(ranks_must_agree),
        RUN_TEST(a_signal_ends_validation)};
    const test_group groups[] = {TEST_GROUP("history", history), TEST_GROUP("cluster", cluster)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
