/* One launch of kill_in_save.sh: checks what the previous launch left, then dies in a save.
 *
 *     test_checkpoint_victim FOLDER sharded|full series|replace RANK CALL */
#include "tests/checkpoint/disk.h"
#include "tests/checkpoint/states.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char **arguments;

static void resume_and_die(void **state) {
    const char *run = arguments[1];
    const bool full = strcmp(arguments[2], "full") == 0,
               series = strcmp(arguments[3], "series") == 0;
    const int64_t victim = strtol(arguments[4], NULL, 10), call = strtol(arguments[5], NULL, 10);
    const tess_save_opts *opts =
        SAVE_OPTS(.format = full ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED, .keep = series);
    const path_text first = path_in(run, "step-1"),
                    second = path_in(run, series ? "step-2" : "step-1");
    tess_mesh *mesh = test_mesh(test_size(), 1);
    if (call > 0) {
        const int version = newest_version(mesh, run);
        ALL_TRUE(version == 1 || version == 2);
        ALL_OK(save_version(mesh, second.text, 3, opts));
        ALL_TRUE(newest_version(mesh, run) == 3 && count_files(run, "*step*") == 1);
        ALL_TRUE(full || count_files(second.text, "*") == test_size() + 1);
        if (test_rank() == 0) printf("resumed from version %d\n", version);
    }
    if (test_rank() == 0) remove_tree(run);
    ALL_OK(save_version(mesh, first.text, 1, opts));
    if (test_rank() == 0) printf("ready to die\n");
    ALL_TRUE(fflush(stdout) == 0);
    disk_start((disk_plan){test_rank() == victim ? DISK_KILLS : DISK_SOUND, call});
    EXPECT_OK(save_version(mesh, second.text, 2, opts));
    disk_stop();
}

int main(int argc, char **argv) {
    if (argc != 6) return 2;
    arguments = argv;
    const struct CMUnitTest tests[] = {STATE_TEST(resume_and_die)};
    return RUN_RANK_TESTS(tests);
}
