/* What the files of the program test_checkpoint_format share. */
#ifndef TESS_TESTS_CHECKPOINT_FORMAT_H
#define TESS_TESTS_CHECKPOINT_FORMAT_H

#include "tests/checkpoint/disk.h"
#include "tests/checkpoint/files.h"
#include "tests/checkpoint/sample.h"
#include "tests/support/offline.h"

/* The running test's empty folder, and a path in it. */
extern char test_folder[256];
extern path_text target;

/* hdf5_view.c. `path` is a full file or an index. */
void assert_hdf5_reads_sample(const char *path);
void hdf5_reads_every_tensor(void **state);

/* tampering.c */
void no_damage_gives_wrong_values(void **state);
void crafted_files_get_a_message(void **state);
void changes_by_other_programs_are_refused(void **state);

/* publishing.c */
void an_offline_writer_may_fail_or_die_at_any_call(void **state);
void a_live_save_is_not_taken_for_a_leftover(void **state);
void skip_sync_publishes_without_syncing(void **state);

#endif
