/* Which checkpoint of a series is resumed, kept or replaced, over several jobs. */
#include "checkpoint/native/header.h"
#include "dtensor/runtime/runtime.h"
#include "tests/checkpoint/disk.h"
#include "tests/checkpoint/states.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static tess_mesh *mesh;
static const char *run;
static tess_format format;

static const char *step_path(int step) {
    char name[32];
    snprintf(name, sizeof name, "run/step-%d", step);
    return test_path(name);
}

/* Makes the context forget what it did with checkpoints, as a restart would. */
static void new_job(void) {
    tess_attachment *journal = &test_context()->journal;
    if (journal->release) journal->release(journal->data);
    *journal = (tess_attachment){0};
    ALL_TRUE(true);
}

static void begin(tess_format chosen) {
    new_job();
    if (!mesh) mesh = test_mesh(test_size(), 1);
    run = test_path("run");
    format = chosen;
    if (test_rank() == 0) remove_tree(run);
}

static int end(void **state) {
    mesh = NULL;
    return release_dicts(state);
}

static void save(int step, int version, int keep) {
    ALL_OK(save_version(mesh, step_path(step), version, SAVE_OPTS(.format = format, .keep = keep)));
}

static void restart_from(int step) {
    new_job();
    ALL_TRUE(load_version(mesh, step_path(step)) > 0);
}

/* The steps that are there under their plain names, in rising order. */
static void expect_steps(const char *expected) {
    char found[256] = "";
    for (int step = 0; step < 100; step++) {
        char name[32];
        snprintf(name, sizeof name, "step-%d", step);
        if (count_files(run, name)) snprintf(strchr(found, 0), 8, "%s%d", *found ? " " : "", step);
    }
    EXPECT_THAT(strcmp(found, expected) == 0, "steps %s, expected %s", found, expected);
    ALL_TRUE(true);
}

static void expect_search(tess_status status, int step, int passed_over, int abandoned) {
    tess_found_checkpoint *found;
    EXPECT(tess_checkpoint_find(mesh, run, NULL, &found) == status);
    EXPECT_THAT(found->step == step && found->passed_over_count == passed_over &&
                    found->abandoned_count == abandoned,
                "step %ld, %ld passed over, %ld abandoned", (long)found->step,
                (long)found->passed_over_count, (long)found->abandoned_count);
    EXPECT(!abandoned || strstr(found->passed_over[found->passed_over_count - 1], "abandoned"));
    tess_found_checkpoint_release(&found);
    ALL_TRUE(true);
}

static path_text payload_file(int step) {
    if (format == TESS_FORMAT_SHARDED) return find_file(step_path(step), "shard-*");
    path_text path;
    snprintf(path.text, sizeof path.text, "%s", step_path(step));
    return path;
}

static void damage(int step) {
    ON_RANK_0(flip_payload_bit(payload_file(step).text));
}

/* Makes a full checkpoint what the first release wrote. */
static void strip_history(int step) {
    tess_header header;
    FILE *file = test_rank() == 0 ? fopen(step_path(step), "r+") : NULL;
    ON_RANK_0(file && fread(&header, sizeof header, 1, file) == 1);
    header.history = (tess_history){0};
    tess_header_seal(&header);
    ON_RANK_0(fseek(file, 0, SEEK_SET) == 0 && fwrite(&header, sizeof header, 1, file) == 1 &&
              fclose(file) == 0);
}

static void a_roll_back_abandons_later_steps_and_loses_none(void **state) {
    for (int kind = 0; kind < 3; kind++) {
        begin(kind ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED);
        for (int step = 10; step <= 30; step += 10) save(step, step, 0);
        for (int step = 10; step <= 30 && kind == 2; step += 10) strip_history(step);
        new_job();
        expect_search(TESS_OK, 30, 0, 0);
        restart_from(10);
        save(15, 1, 2);
        new_job();
        expect_search(TESS_OK, 15, 2, 2);
        restart_from(15);
        save(20, 2, 2);
        save(40, 3, 2);
        expect_steps("20 30 40");
        ALL_TRUE(load_version(mesh, find_file(run, "step-20.old-*").text) == 20);

        damage(40);
        ALL_TRUE(newest_version(mesh, run) == 2);
        damage(20);
        expect_search(TESS_ERR_CORRUPT, -1, 4, 2);
        restart_from(30);
        save(35, 4, 0);
        ALL_TRUE(newest_version(mesh, run) == 4);
    }
}

static void a_fresh_run_leaves_the_old_one_alone(void **state) {
    begin(TESS_FORMAT_SHARDED);
    save(1, 1, 0);
    save(2, 2, 0);
    new_job();
    tess_state_dict *dict = version_dict(mesh, BLANK, NULL);
    ALL_OK(tess_checkpoint_load(mesh, dict, step_path(1),
                                LOAD_OPTS(.only = (const char *[]){"w"}, .only_count = 1), NULL));
    disk_start((disk_plan){DISK_FAILS_ONCE, 5, ENOSPC});
    ALL_ERROR(save_version(mesh, step_path(2), 9, NULL), TESS_ERR_IO, strerror(ENOSPC));
    disk_stop();
    ALL_TRUE(count_files(run, "step-*") == 2 && newest_version(mesh, run) == 2);

    new_job();
    ALL_OK(tess_checkpoint_load(mesh, dict, step_path(1),
                                LOAD_OPTS(.only = (const char *[]){"w"}, .only_count = 1), NULL));
    for (int step = 2; step <= 4; step++) save(step, 10 + step, 1);
    expect_steps("1 4");
    expect_search(TESS_OK, 4, 2, 2);
}

static void a_damaged_index_does_not_revive_an_abandoned_line(void **state) {
    begin(TESS_FORMAT_SHARDED);
    for (int step = 10; step <= 30; step += 10) save(step, step, 0);
    restart_from(10);
    save(15, 15, 0);
    ON_RANK_0(flip_bit(path_in(step_path(15), "index.h5").text, 100));
    new_job();
    expect_search(TESS_OK, 10, 3, 2);
    ALL_TRUE(load_version(mesh, step_path(10)) == 10);
    save(15, 16, 1);
    expect_steps("15 20 30");
    ALL_TRUE(count_files(run, "step-*") == 3);
}

static void a_load_into_the_saved_state_is_a_roll_back_and_another_is_not(void **state) {
    begin(TESS_FORMAT_SHARDED);
    for (int step = 1; step <= 3; step++) save(step, step, 0);
    ALL_TRUE(load_version(mesh, step_path(1)) == 1);
    save(4, 4, 3);
    expect_steps("2 3 4");
    tess_state_dict *dict = version_dict(mesh, BLANK, NULL);
    ALL_OK(tess_checkpoint_load(mesh, dict, step_path(2), NULL, NULL));
    ALL_OK(tess_checkpoint_save(mesh, dict, step_path(5), SAVE_OPTS(.keep = 1)));
    expect_steps("3 4 5");
}

static void a_step_that_came_later_without_a_history_continues_the_line(void **state) {
    begin(TESS_FORMAT_FULL);
    for (int step = 1; step <= 3; step++) save(step, step, 0);
    strip_history(3);
    new_job();
    expect_search(TESS_OK, 3, 0, 0);
    restart_from(3);
    save(4, 4, 3);
    expect_steps("2 3 4");
    expect_search(TESS_OK, 4, 0, 0);
}

static void keep_counts_neither_damaged_nor_unhealthy_ones(void **state) {
    begin(TESS_FORMAT_SHARDED);
    for (int step = 1; step <= 4; step++) save(step, step, 0);
    damage(4);
    damage(2); /* which no search reaches */
    new_job();
    ALL_TRUE(newest_version(mesh, run) == 3);
    save(5, 5, 3);
    expect_steps("1 2 3 4 5");
    for (int step = 6; step <= 7; step++) {
        ALL_OK(save_version(mesh, step_path(step), step, SAVE_OPTS(.keep = 2, .unhealthy = true)));
    }
    expect_steps("1 2 3 4 5 6 7");
    restart_from(7);
    save(8, 8, 2);
    expect_steps("5 6 7 8");
    expect_search(TESS_OK, 8, 0, 0);
}

static void checkpoints_name_their_run_and_parent(void **state) {
    begin(TESS_FORMAT_SHARDED);
    save(1, 1, 0);
    restart_from(1);
    save(3, 3, 0);
    restart_from(1);
    save(2, 2, 0);
    tess_file_info info[4];
    for (int step = 1; step <= 3; step++) {
        tess_reader *reader;
        ALL_OK(tess_reader_create(step_path(step), NULL, &reader));
        info[step] = *tess_reader_info(reader);
        tess_reader_release(&reader);
    }
    EXPECT(!info[1].parent && info[2].parent == info[1].id && info[3].parent == info[1].id);
    EXPECT(info[1].run && info[3].run == info[1].run && info[2].run != info[1].run);
}

/* Two journals in one process share the lock, as two hosts do if locks are only local. */
static void another_job_is_noticed_where_locks_do_not_reach(void **state) {
    begin(TESS_FORMAT_SHARDED);
    save(1, 1, 0);
    const tess_attachment first = test_context()->journal;
    test_context()->journal = (tess_attachment){0};
    restart_from(1);
    save(2, 2, 0);
    new_job();
    test_context()->journal = first;
    ALL_ERROR(save_version(mesh, step_path(2), 3, NULL), TESS_ERR_STATE, "another job");
    ALL_TRUE(newest_version(mesh, run) == 2);
}

int main(void) {
#define SERIES_TEST(function) cmocka_unit_test_teardown(function, end)
    const struct CMUnitTest tests[] = {
        SERIES_TEST(a_roll_back_abandons_later_steps_and_loses_none),
        SERIES_TEST(a_fresh_run_leaves_the_old_one_alone),
        SERIES_TEST(a_damaged_index_does_not_revive_an_abandoned_line),
        SERIES_TEST(a_load_into_the_saved_state_is_a_roll_back_and_another_is_not),
        SERIES_TEST(a_step_that_came_later_without_a_history_continues_the_line),
        SERIES_TEST(keep_counts_neither_damaged_nor_unhealthy_ones),
        SERIES_TEST(checkpoints_name_their_run_and_parent),
        SERIES_TEST(another_job_is_noticed_where_locks_do_not_reach),
    };
    return RUN_RANK_TESTS(tests);
}
