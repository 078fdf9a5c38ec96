/* Damaged checkpoints, paths that are taken, and series of steps. */
#include "tests/checkpoint/suite.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static path_text payload_file(const char *path, tess_format format) {
    path_text file = find_file(path, "shard-*");
    if (format == TESS_FORMAT_FULL) snprintf(file.text, sizeof file.text, "%s", path);
    return file;
}

static void expect_damage(tess_mesh *mesh, const char *path, const tess_load_opts *opts,
                          const char *cause, bool touched) {
    tess_state_dict *dict = new_dict();
    const shard w = add_matrix(dict, "w", mesh, 24, 400, 0, BLANK);
    tess_load_report *report;
    EXPECT_ERROR(tess_checkpoint_load(mesh, dict, path, opts, &report), TESS_ERR_CORRUPT, cause);
    EXPECT(strstr(tess_error_message(), touched ? "was partly overwritten" : "was not touched"));
    EXPECT(report->touched == touched && (touched || shard_holds(&w, BLANK)));
    tess_load_report_release(&report);
    ALL_TRUE(true);
}

void a_flipped_bit_fails_every_rank(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    FOR_EACH_FORMAT(format) {
        const char *path = path_for(format);
        ALL_OK(save_version(mesh, path, 1, SAVE_OPTS(.format = format)));
        const path_text file = payload_file(path, format);
        ON_RANK_0(flip_payload_bit(file.text));
        expect_damage(mesh, path, NULL, "tensor 'w'", true);
        expect_damage(mesh, path, LOAD_OPTS(.verify_first = true), file.text, false);
        ALL_OK(save_version(mesh, path, 2, SAVE_OPTS(.format = format)));
        ALL_TRUE(load_version(mesh, path) == 2);
    }
}

void a_lost_or_foreign_file_touches_nothing(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    FOR_EACH_FORMAT(format) {
        const char *path = path_for(format);
        ALL_OK(save_version(mesh, path, 1, SAVE_OPTS(.format = format)));
        const path_text file = payload_file(path, format);
        ON_RANK_0(truncate(file.text, file_bytes(file.text) - 1) == 0);
        expect_damage(mesh, path, NULL, "is truncated", false);
    }
    const char *path = path_for(TESS_FORMAT_SHARDED);
    const path_text file = find_file(path, "shard-*");
    ALL_OK(save_version(mesh, test_path("other"), 1, NULL));
    ON_RANK_0(rename(find_file(test_path("other"), "shard-*").text, file.text) == 0);
    expect_damage(mesh, path, NULL, "belongs to another checkpoint", false);
    ON_RANK_0(unlink(file.text) == 0);
    expect_damage(mesh, path, NULL, strrchr(file.text, '/') + 1, false);
    ON_RANK_0(mkfifo(file.text, 0600) == 0);
    expect_damage(mesh, path, NULL, "not a regular file", false);
    ON_RANK_0(truncate(path_in(path, "index.h5").text, 0) == 0);
    expect_damage(mesh, path, NULL, "index.h5 is truncated", false);
    ON_RANK_0(unlink(path_in(path, "index.h5").text) == 0);
    expect_damage(mesh, path, NULL, "index.h5 is missing", false);

    ALL_OK(save_version(mesh, path, 2, NULL));
    ALL_TRUE(load_version(mesh, path) == 2 && count_files(path, "*") == test_size() + 1);
}

void a_save_replaces_only_a_checkpoint(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const tess_save_opts *full = SAVE_OPTS(.format = TESS_FORMAT_FULL);
    const char *folder = test_path("thesis"), *file = test_path("thesis/index.h5");
    ON_RANK_0(mkdir(folder, 0777) == 0 && write_file(file, "mine", 4));
    ALL_ERROR(save_version(mesh, folder, 1, NULL), TESS_ERR_EXISTS, "neither empty nor");
    ALL_ERROR(save_version(mesh, folder, 1, full), TESS_ERR_EXISTS, "not a regular file");
    ALL_ERROR(save_version(mesh, file, 1, NULL), TESS_ERR_EXISTS, "not a folder");
    ALL_ERROR(save_version(mesh, file, 1, full), TESS_ERR_EXISTS, "not a full checkpoint");
    ALL_TRUE(file_bytes(file) == 4 && count_files(folder, "*") == 1);

    const char *path = test_path("new/deep/c/"), *notes = test_path("new/deep/c/notes.txt");
    ALL_OK(save_version(mesh, path, 1, NULL));
    ALL_ERROR(save_version(mesh, path_in(path, "index.h5").text, 1, full), TESS_ERR_EXISTS,
              "not a full checkpoint");
    ON_RANK_0(write_file(notes, "mine", 4));
    ALL_OK(save_version(mesh, path, 2, NULL));
    ALL_TRUE(file_bytes(notes) == 4 && count_files(path, "*") == test_size() + 2);
    ON_RANK_0(rename(test_path("new"), test_path("moved")) == 0);
    ALL_TRUE(load_version(mesh, test_path("moved/deep/c/index.h5")) == 2);
}

static const char *step_path(int step) {
    char name[32];
    snprintf(name, sizeof name, "run/step-%d", step);
    return test_path(name);
}

/* Turns a checkpoint into what a save leaves that is killed just before it publishes. */
static void unpublish(const char *path) {
    const path_text shard_file = find_file(path, "shard-*");
    char marker[32];
    snprintf(marker, sizeof marker, "index-%.16s.new", strstr(shard_file.text, "shard-") + 6);
    ON_RANK_0(rename(path_in(path, "index.h5").text, path_in(path, marker).text) == 0);
}

static void expect_found(tess_mesh *mesh, const char *folder, const tess_find_opts *opts,
                         tess_status status, int64_t step, int64_t passed_over) {
    tess_found_checkpoint *found;
    EXPECT(tess_checkpoint_find(mesh, folder, opts, &found) == status);
    EXPECT(found->step == step && found->passed_over_count == passed_over);
    EXPECT(status == TESS_OK ? load_version(mesh, found->path) == step || opts : !found->path);
    tess_found_checkpoint_release(&found);
    ALL_TRUE(true);
}

void a_search_passes_over_damage_and_says_why(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *run = test_path("run");
    ALL_OK(save_version(mesh, step_path(2), 2, NULL));
    ALL_OK(save_version(mesh, step_path(9), 9, SAVE_OPTS(.format = TESS_FORMAT_FULL)));
    for (int step = 10; step <= 12; step++) ALL_OK(save_version(mesh, step_path(step), step, NULL));
    ALL_OK(save_version(mesh, test_path("run/step-013"), 13, NULL));
    expect_found(mesh, run, NULL, TESS_OK, 12, 0);

    unpublish(step_path(12));
    ON_RANK_0(unlink(find_file(step_path(11), "shard-*").text) == 0);
    ON_RANK_0(flip_payload_bit(find_file(step_path(10), "shard-*").text));
    tess_found_checkpoint *found;
    ALL_OK(tess_checkpoint_find(mesh, run, NULL, &found));
    EXPECT(found->step == 9 && !strcmp(found->path, step_path(9)));
    if (EXPECT(found->passed_over_count == 3)) {
        EXPECT(strstr(found->passed_over[0], "step-12: its save did not finish"));
        EXPECT(strstr(found->passed_over[1], "step-11: ") &&
               strstr(found->passed_over[1], "missing"));
        EXPECT(strstr(found->passed_over[2], "step-10: tensor 'w'"));
    }
    tess_found_checkpoint_release(&found);
    const tess_find_opts quick = TESS_FIND_OPTS(.skip_payload = true);
    expect_found(mesh, run, &quick, TESS_OK, 10, 2);
    expect_found(mesh, step_path(2), NULL, TESS_OK, 2, 0);
    expect_found(mesh, step_path(9), NULL, TESS_OK, 9, 0);
    expect_found(mesh, step_path(10), NULL, TESS_ERR_CORRUPT, -1, 1);
}

void a_search_tells_no_checkpoint_from_no_whole_one(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *run = test_path("run");
    expect_found(mesh, run, NULL, TESS_ERR_NOT_FOUND, -1, 0);
    ON_RANK_0(mkdir(run, 0777) == 0 && write_file(test_path("run/log.txt"), "log", 3));
    expect_found(mesh, run, NULL, TESS_ERR_NOT_FOUND, -1, 0);
    ALL_OK(save_version(mesh, step_path(2), 2, NULL));
    unpublish(step_path(2));
    expect_found(mesh, run, NULL, TESS_ERR_NOT_FOUND, -1, 1);
    ALL_OK(save_version(mesh, step_path(1), 1, NULL));
    ON_RANK_0(unlink(path_in(step_path(1), "index.h5").text) == 0);
    expect_found(mesh, run, NULL, TESS_ERR_CORRUPT, -1, 2);
    ALL_OK(save_version(mesh, step_path(2), 2, NULL));
    expect_found(mesh, run, NULL, TESS_OK, 2, 0);
    EXPECT(count_files(step_path(2), "*") == test_size() + 1);
}

void a_search_does_not_take_hidden_checkpoints_for_none(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_found_checkpoint *found;
    const char *link = test_path("link");
    ON_RANK_0(symlink("unmounted", link) == 0);
    ALL_ERROR(tess_checkpoint_find(mesh, test_path("link/"), NULL, &found), TESS_ERR_IO, "link to");
    ALL_ERROR(tess_checkpoint_find(mesh, test_path("link/run"), NULL, &found), TESS_ERR_IO,
              "link to");
    ON_RANK_0(mkdir(test_path("run"), 0777) == 0 && symlink("unmounted", step_path(3)) == 0);
    ALL_ERROR(tess_checkpoint_find(mesh, test_path("run"), NULL, &found), TESS_ERR_IO, "link to");

    ALL_OK(save_version(mesh, test_path("a/step-007"), 7, NULL));
    ALL_ERROR(tess_checkpoint_find(mesh, test_path("a"), NULL, &found), TESS_ERR_ARGUMENT,
              "step-007");
    ALL_OK(save_version(mesh, test_path("b/step-7.h5"), 7, SAVE_OPTS(.format = TESS_FORMAT_FULL)));
    ALL_ERROR(tess_checkpoint_find(mesh, test_path("b"), NULL, &found), TESS_ERR_ARGUMENT,
              "step-7.h5");

    ALL_OK(save_version(mesh, test_path("c/step-4"), 4, NULL));
    ON_RANK_0(mkdir(test_path("c/step-4/step-5"), 0777) == 0);
    expect_found(mesh, test_path("c/step-4"), NULL, TESS_OK, 4, 1);

    ON_RANK_0(mkdir(test_path("d"), 0777) == 0 &&
              write_file(test_path("d/model.safetensors"), "cut", 3));
    expect_found(mesh, test_path("d"), NULL, TESS_ERR_CORRUPT, -1, 1);
}

void keep_clears_killed_full_saves(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *run = test_path("run");
    ON_RANK_0(mkdir(run, 0777) == 0 &&
              write_file(test_path("run/.step-1.0123456789abcdef.new"), "x", 1) &&
              write_file(test_path("run/.step-1.notes"), "mine", 4) &&
              write_file(test_path("run/.step-3.0123456789abcdef.new"), "x", 1));
    ALL_OK(save_version(mesh, step_path(2), 2, SAVE_OPTS(.format = TESS_FORMAT_FULL, .keep = 1)));
    EXPECT(count_files(run, ".step-1.*.new") == 0 && count_files(run, "*step*") == 3);
}

void keep_counts_only_whole_earlier_checkpoints(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *run = test_path("run");
    ALL_OK(save_version(mesh, step_path(2), 2, SAVE_OPTS(.format = TESS_FORMAT_FULL)));
    for (int step = 3; step <= 6; step++) ALL_OK(save_version(mesh, step_path(step), step, NULL));
    ALL_OK(save_version(mesh, step_path(20), 20, NULL));
    ON_RANK_0(mkdir(step_path(1), 0777) == 0 && write_file(test_path("run/step-1/a"), "mine", 4));
    ON_RANK_0(unlink(find_file(step_path(5), "shard-*").text) == 0);
    unpublish(step_path(6));

    ALL_OK(save_version(mesh, step_path(7), 7, SAVE_OPTS(.keep = 2)));
    EXPECT(count_files(run, "step-[1457]") == 4 && count_files(run, "*step*") == 5);
    ALL_TRUE(load_version(mesh, step_path(4)) == 4);
    ALL_OK(save_version(mesh, step_path(8), 8, SAVE_OPTS(.keep = 1)));
    EXPECT(count_files(run, "*step*") == 3 && file_bytes(test_path("run/step-1/a")) == 4);
    EXPECT(load_version(mesh, step_path(8)) == 8);
    EXPECT(load_version(mesh, step_path(20)) == 20);
}
