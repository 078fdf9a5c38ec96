/* Publishing from one process, on a disk that fails or a process that dies. */
#include "checkpoint/io/draft.h"
#include "checkpoint/native/folder.h"
#include "tests/checkpoint/format.h"

#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

/* Makes version `version` of what is at the target. */
typedef tess_status publisher(int version);

static tess_status publish_sharded(int version) {
    return sample_write(target.text, TESS_FORMAT_SHARDED, version);
}

static tess_status publish_full(int version) {
    return sample_write(target.text, TESS_FORMAT_FULL, version);
}

/* A whole folder in place of another, as the other formats publish. Version 0 only clears up. */
static tess_status publish_draft(int version) {
    tess_draft draft;
    tess_status status = tess_draft_begin(target.text, true, true, &draft);
    if (status == TESS_OK && version > 0) {
        status = sample_write(path_in(draft.temporary, "inner").text, TESS_FORMAT_FULL, version);
        if (status == TESS_OK) status = tess_draft_publish(&draft);
    }
    tess_draft_close(&draft);
    return status;
}

/* Returns whether the call came. */
static bool strike(publisher *publish, disk_plan plan) {
    if (plan.fault != DISK_KILLS) {
        disk_start(plan);
        const tess_status status = publish(2);
        const disk_record record = disk_stop();
        assert_true(!record.published_unsynced && (status != TESS_OK || !record.left_unsynced));
        assert_true((status == TESS_OK) == (!record.struck || record.struck_removal));
        return record.struck;
    }
    const pid_t child = fork();
    if (child == 0) {
        disk_start(plan);
        _exit(publish(2) != TESS_OK);
    }
    int result = 0;
    assert_true(child > 0 && waitpid(child, &result, 0) == child);
    assert_true(WIFSIGNALED(result) ? WTERMSIG(result) == SIGKILL : WEXITSTATUS(result) == 0);
    return WIFSIGNALED(result);
}

static void strike_each_call(publisher *publish, disk_plan plan) {
    remove_tree(target.text);
    assert_ok(publish(1));
    for (plan.call = 0; strike(publish, plan); plan.call++) {
        if (publish == publish_draft && plan.plain) assert_ok(publish(0));
        const path_text path = publish == publish_draft ? path_in(target.text, "inner") : target;
        if (sample_check(path.text, 1) != TESS_OK) assert_ok(sample_check(path.text, 2));
        assert_ok(publish(1));
        assert_int_equal(count_files(test_folder, "*"), 1);
        assert_int_equal(count_files(path.text, "*"), publish == publish_sharded ? 5 : 0);
    }
    assert_true(plan.call > 10);
}

void an_offline_writer_may_fail_or_die_at_any_call(void **state) {
    strike_each_call(publish_full, (disk_plan){DISK_FAILS_ONCE, .error = ENOSPC});
    strike_each_call(publish_full, (disk_plan){DISK_KILLS, .plain = true});
    strike_each_call(publish_sharded, (disk_plan){DISK_FAILS_ONCE, .error = EIO, .plain = true});
    strike_each_call(publish_draft, (disk_plan){DISK_KILLS});
    strike_each_call(publish_draft, (disk_plan){DISK_KILLS, .plain = true});
}

void a_live_save_is_not_taken_for_a_leftover(void **state) {
    for (int plain = 0; plain < 2; plain++) {
        tess_folder live;
        disk_start((disk_plan){.plain = plain});
        assert_ok(tess_folder_begin(target.text, 7, true, &live));
        const path_text shard = path_in(target.text, tess_shard_name(7, 0).text);
        assert_true(write_file(shard.text, "x", 1));
        assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
        /* Without locks it cannot be told from one, but then it can no longer publish. */
        assert_int_equal(file_bytes(shard.text), plain ? -1 : 1);
        if (plain)
            assert_error(tess_folder_publish(&live, &(tess_manifest){7}), TESS_ERR_NOT_FOUND,
                         "publish");
        tess_folder_close(&live, true);
        assert_ok(sample_check(target.text, 0));
        assert_int_equal(count_files(target.text, "*"), 5);
    }
}

void skip_sync_publishes_without_syncing(void **state) {
    const float data[4] = {0};
    for (int i = 0; i < 6; i++) {
        tess_writer_opts opts =
            TESS_WRITER_OPTS(.format = (tess_format)(i / 2), .skip_sync = i % 2);
        tess_writer *writer;
        remove_tree(target.text);
        disk_start((disk_plan){0});
        assert_ok(tess_writer_create(target.text, &opts, &writer));
        assert_ok(tess_writer_add_tensor(writer, "w", TESS_F32, &(tess_layout){TESS_SHAPE(4)}));
        assert_ok(tess_writer_begin(writer));
        assert_ok(tess_writer_append(writer, "w", data, 4));
        assert_ok(tess_writer_publish(writer));
        tess_writer_release(&writer);
        assert_int_equal(disk_stop().published_unsynced, opts.skip_sync);

        tess_reader *reader;
        assert_ok(tess_reader_create(target.text, NULL, &reader));
        assert_ok(tess_reader_verify(reader, "w"));
        tess_reader_release(&reader);
        opts.skip_sync = opts.overwrite = 1;
        assert_error(tess_writer_create(target.text, &opts, &writer), TESS_ERR_ARGUMENT,
                     "lose both");
    }
}
