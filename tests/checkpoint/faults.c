/* Saves on a disk that fails, stalls or lacks features, and with allocations that fail. */
#include "dtensor/runtime/runtime.h"
#include "tests/checkpoint/disk.h"
#include "tests/checkpoint/states.h"
#include "tests/support/allocation_faults.h"

#include <errno.h>
#include <string.h>

/* Old and new version at one path, or as two steps of which one is kept. */
typedef struct scenario {
    tess_format format;
    bool series, background;
} scenario;

static double across_ranks(double value, tess_reduce_op op) {
    EXPECT_OK(tess_group_host_all_reduce(tess_context_group(test_context()), &value, 1, op));
    return value;
}

static tess_status save(tess_mesh *mesh, const tess_state_dict *dict, const char *path,
                        const tess_save_opts *opts, bool background) {
    if (!background) return tess_checkpoint_save(mesh, dict, path, opts);
    tess_saver *saver;
    TESS_TRY(tess_saver_create(mesh, &saver));
    tess_status status = tess_saver_start(saver, dict, path, opts);
    if (status == TESS_OK) status = tess_saver_wait(saver);
    tess_saver_release(&saver);
    return status;
}

/* Fails the calls of rank `victim` one after another. */
static void fail_each_call(tess_mesh *mesh, scenario s, int32_t victim, disk_fault fault) {
    const char *run = test_path("run"), *first = test_path("run/step-1");
    const char *second = s.series ? test_path("run/step-2") : first;
    const tess_save_opts *opts = SAVE_OPTS(.format = s.format, .keep = s.series);
    const tess_state_dict *old = version_dict(mesh, 1, NULL), *new = version_dict(mesh, 2, NULL);
    for (int64_t call = 0;; call++) {
        if (test_rank() == 0) remove_tree(run);
        ALL_OK(tess_checkpoint_save(mesh, old, first, opts));
        disk_start((disk_plan){test_rank() == victim ? fault : DISK_SOUND, call, EIO});
        const tess_status status = save(mesh, new, second, opts, s.background);
        EXPECT(status == TESS_OK || strstr(tess_error_message(), strerror(EIO)));
        const disk_record record = disk_stop();
        EXPECT(across_ranks(status, TESS_MIN) == across_ranks(status, TESS_MAX));
        EXPECT_THAT(!record.struck || record.struck_removal || status == TESS_ERR_IO,
                    "the failure of call %ld, a %s, went unreported", (long)call, record.struck);
        EXPECT(!record.published_unsynced && !record.removed_early);
        EXPECT(status != TESS_OK || (!record.left_unsynced && record.publications == !test_rank()));
        const bool published = across_ranks((double)record.publications, TESS_MAX) > 0;
        EXPECT_THAT(newest_version(mesh, run) == 1 + published, "after call %ld", (long)call);

        ALL_OK(tess_checkpoint_save(mesh, new, second, opts));
        EXPECT(count_files(run, "*step*") == 1);
        ALL_TRUE(s.format == TESS_FORMAT_FULL || count_files(second, "*") == test_size() + 1);
        if (across_ranks(record.struck != NULL, TESS_MAX) > 0) continue;
        ALL_TRUE(status == TESS_OK && (call >= 5 || (victim > 0 && s.format == TESS_FORMAT_FULL)));
        return;
    }
}

static void a_failure_of_any_call_loses_nothing(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    for (int bits = 0; bits < 8; bits++) {
        /* One rank runs every combination, and more run every pair. */
        if (test_size() > 1 && __builtin_parity((unsigned)bits)) continue;
        const scenario s = {bits & 1 ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED, bits & 2, bits & 4};
        const disk_fault fault = s.background ? DISK_FAILS_ONCE : DISK_FAILS_FROM;
        for (int32_t victim = 0; victim < test_size(); victim++) {
            fail_each_call(mesh, s, victim, fault);
        }
    }
}

static void a_full_or_unwritable_disk_on_one_rank_fails_all(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *path = test_path("c");
    const tess_state_dict *dict = version_dict(mesh, 1, NULL);
    const bool last = test_rank() == test_size() - 1;
    for (int i = 0; i < 4; i++) {
        const int error = i % 2 ? ENOSPC : EACCES;
        /* On a full disk the first file can still be made. */
        disk_start((disk_plan){last ? DISK_FAILS_FROM : DISK_SOUND, error == ENOSPC, error});
        EXPECT_ERROR(save(mesh, dict, path, NULL, i / 2), TESS_ERR_IO, strerror(error));
        EXPECT(test_size() == 1 || strstr(tess_error_message(), "rank 1: "));
        disk_stop();
        ALL_TRUE(file_bytes(path) < 0);
    }
}

static void a_plain_file_system_is_enough(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    for (int version = 1; version <= 8; version++) {
        const tess_format format = version > 4 ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED;
        const char *path = test_path(tess_format_name(format));
        disk_start((disk_plan){.plain = version % 4 < 2, .short_writes = version % 2});
        EXPECT_OK(save_version(mesh, path, version, SAVE_OPTS(.format = format)));
        disk_stop();
        ALL_TRUE(load_version(mesh, path) == version);
    }
}

/* Set while MPI may be called from that thread only. */
static _Atomic(const pthread_t *) mpi_thread;
static atomic_bool mpi_misused;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
int __real_MPI_Test(MPI_Request *request, int *done, MPI_Status *status);
int __wrap_MPI_Test(MPI_Request *request, int *done, MPI_Status *status);
int __wrap_MPI_Test(MPI_Request *request, int *done, MPI_Status *status) {
    const pthread_t *allowed = mpi_thread;
    if (allowed && !pthread_equal(*allowed, pthread_self())) mpi_misused = true;
    return __real_MPI_Test(request, done, status);
}
// NOLINTEND(bugprone-reserved-identifier)

/* How many calls rank 0 makes before a background save starts; other ranks make none. */
static int64_t calls_before_start(void) {
    return test_rank() == 0 ? 3 : 0; /* mkdir, sync, create */
}

static void train_through_a_stalled_save(void) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *paths[] = {test_path("a"), test_path("b"), test_path("c.h5")};
    shard w;
    tess_state_dict *dict = version_dict(mesh, 1, &w);
    tess_saver *saver;
    ALL_OK(tess_saver_create(mesh, &saver));
    const bool last = test_rank() == test_size() - 1;
    disk_start((disk_plan){last ? DISK_BLOCKS : DISK_SOUND, calls_before_start()});
    ALL_OK(tess_saver_start(saver, dict, paths[0], NULL));

    fill_shard(&w, 2);
    EXPECT_OK(tess_state_dict_set_int(dict, "step", 2, TESS_SCOPE_REPLICATED));
    float *ones = test_to_device((float[]){1}, sizeof(float));
    for (int step = 0; step < 20; step++) {
        bool done = true;
        EXPECT_OK(tess_group_all_reduce(tess_mesh_group(mesh), test_stream(), ones, ones, 1,
                                        TESS_F32, TESS_MAX));
        EXPECT_OK(tess_stream_sync(test_stream()));
        EXPECT_OK(tess_saver_poll(saver, &done));
        EXPECT(!done);
    }
    EXPECT(count_files(paths[0], "index.h5") == 0);
    (void)across_ranks(0, TESS_MAX);
    disk_unblock();

    EXPECT_OK(tess_saver_start(saver, dict, paths[1], NULL));
    EXPECT_OK(tess_saver_start(saver, dict, paths[2], SAVE_OPTS(.format = TESS_FORMAT_FULL)));
    fill_shard(&w, 3);
    EXPECT_OK(tess_saver_wait(saver));
    tess_saver_release(&saver);
    EXPECT(disk_stop().struck || !last);
    for (int i = 0; i < 3; i++) EXPECT(load_version(mesh, paths[i]) == (i ? 2 : 1));
}

static void a_stalled_background_save_keeps_its_own_values(void **state) {
    train_through_a_stalled_save();
}

static void background_saves_need_no_threads_in_mpi(void **state) {
    static pthread_t self;
    self = pthread_self();
    ALL_OK(tess_context_sync(test_context()));
    const bool had_threads = test_context()->mpi_threads;
    test_context()->mpi_threads = false;
    mpi_thread = &self;
    train_through_a_stalled_save();
    mpi_thread = NULL;
    test_context()->mpi_threads = had_threads;
    EXPECT(!mpi_misused);
}

static void an_unreported_failure_stops_the_next_save(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const tess_state_dict *dict = version_dict(mesh, 1, NULL);
    const char *first = test_path("a"), *second = test_path("b");
    tess_saver *saver;
    ALL_OK(tess_saver_create(mesh, &saver));
    disk_start((disk_plan){test_rank() ? DISK_SOUND : DISK_FAILS_ONCE, 5, EIO});
    EXPECT_OK(tess_saver_start(saver, dict, first, NULL));
    EXPECT_ERROR(tess_saver_start(saver, dict, second, NULL), TESS_ERR_IO, first);
    disk_stop();
    EXPECT(file_bytes(first) < 0 && file_bytes(second) < 0);
    EXPECT_OK(tess_saver_start(saver, dict, second, NULL));
    EXPECT_OK(tess_saver_wait(saver));
    tess_saver_release(&saver);
    EXPECT(load_version(mesh, second) == 1);
}

static void a_slow_disk_is_no_lost_peer(void **state) {
    NEED_RANKS(2);
    tess_mesh *mesh = test_mesh(2, 1);
    const tess_state_dict *dict = version_dict(mesh, 1, NULL);
    const char *path = test_path("c");
    ALL_OK(tess_context_sync(test_context()));
    double *timeout = &test_context()->opts.timeout_seconds, usual = *timeout;
    *timeout = 2;
    disk_start((disk_plan){test_rank() ? DISK_PAUSES : DISK_SOUND, 2, .seconds = 2.4});
    EXPECT_OK(tess_checkpoint_save(mesh, dict, path, NULL));
    *timeout = usual;
    EXPECT(disk_stop().struck || test_rank() == 0);
}

typedef struct attempt {
    tess_mesh *mesh;
    tess_state_dict *saved, *loaded;
    const char *run, *path;
    scenario scenario;
} attempt;

static tess_status attempt_save(void *user) {
    const attempt *a = user;
    return save(a->mesh, a->saved, a->path,
                SAVE_OPTS(.format = a->scenario.format, .check_replicas = true, .keep = 2),
                a->scenario.background);
}

static tess_status attempt_resume(void *user) {
    const attempt *a = user;
    tess_found_checkpoint *found;
    tess_status status = tess_checkpoint_find(a->mesh, a->run, NULL, &found);
    if (status == TESS_OK) {
        status =
            tess_checkpoint_load(a->mesh, a->loaded, found->path,
                                 LOAD_OPTS(.allow = TESS_KEY_MISSING, .verify_first = true), NULL);
    }
    tess_found_checkpoint_release(&found);
    return status;
}

static void a_failure_of_any_allocation_is_an_error(void **state) {
    attempt a = {test_mesh(test_size(), 1), .run = test_path("run"), test_path("run/step-2")};
    a.saved = version_dict(a.mesh, 2, NULL);
    a.loaded = version_dict(a.mesh, BLANK, NULL);
    EXPECT_OK(tess_state_dict_add_alias(a.saved, "tied", "w"));
    EXPECT_OK(tess_state_dict_set_string(a.saved, "own", "text", TESS_SCOPE_PER_RANK));
    EXPECT_OK(tess_state_dict_set_int(a.loaded, "absent", 1, TESS_SCOPE_REPLICATED));
    ALL_OK(save_version(a.mesh, test_path("run/step-1"), 1, NULL));
    for (int full = 0; full < 2; full++) {
        a.scenario = (scenario){full ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED, .background = !full};
        if (test_rank() == 0) remove_tree(a.path);
        /* Only this thread's allocations fail, so a blocking save stands in for the other's. */
        fail_each_allocation(attempt_save, &a);
        a.scenario.background = false;
        if (!full) fail_each_allocation(attempt_save, &a);
        fail_each_allocation(attempt_resume, &a);
        ALL_TRUE(newest_version(a.mesh, a.run) == 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STATE_TEST(a_failure_of_any_call_loses_nothing),
        STATE_TEST(a_full_or_unwritable_disk_on_one_rank_fails_all),
        STATE_TEST(a_plain_file_system_is_enough),
        STATE_TEST(a_stalled_background_save_keeps_its_own_values),
        STATE_TEST(background_saves_need_no_threads_in_mpi),
        STATE_TEST(an_unreported_failure_stops_the_next_save),
        STATE_TEST(a_slow_disk_is_no_lost_peer),
        STATE_TEST(a_failure_of_any_allocation_is_an_error),
    };
    return RUN_RANK_TESTS(tests);
}
