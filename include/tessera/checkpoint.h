/* Saves a state dict from all ranks and loads it on any mesh.
 *
 * Paths must lead to the same place on every rank. A checkpoint appears at its path in one step,
 * once it is durable; until then whatever was there stays whole. To list a checkpoint or to read
 * its small values before there is a state dict, use tess_reader from files.h. */
#ifndef TESSERA_CHECKPOINT_H
#define TESSERA_CHECKPOINT_H

#include <tessera/files.h>
#include <tessera/mesh.h>
#include <tessera/state_dict.h>

TESS_BEGIN_DECLS

#define TESS_VIRTUAL_OFF (-1)

typedef struct tess_save_opts {
    size_t struct_size;
    tess_format format;     /* SHARDED, a folder, or FULL, one file streamed through rank 0 */
    int32_t check_replicas; /* non-zero: fail if replicas of a tensor or of a shared value differ;
                               those that no layout declares are always compared */
    int64_t keep; /* for a path DIR/step-N: once it is durable, delete what its line has before the
                     last this many whole and healthy checkpoints; default: keep all */
    int64_t max_virtual_boxes; /* with more stored boxes than this (default 50,000), or with
                                  TESS_VIRTUAL_OFF, index.h5 gets no virtual datasets */
    int64_t unhealthy; /* non-zero: it does not count for `keep`. That is so anyway if the context's
                          latest tess_optim_step was skipped. */
} tess_save_opts;
#define TESS_SAVE_OPTS(...) TESS_SIZED(tess_save_opts, __VA_ARGS__)

/* Writes `state` as it is after the work now in the context's stream, and returns when it is
 * durable. Collective over `mesh`, whose shape is recorded. Ranks may hold different entries, but
 * together their pieces must cover each tensor exactly once, replicas apart. Missing parent folders
 * are made. A checkpoint of the same format at `path` is replaced; anything else there but an empty
 * folder fails with EXISTS and is left alone.
 *
 * A path DIR/step-N is part of a series. The save claims DIR, and continues the line of the
 * checkpoint there that this context last saved or resumed. A step-N of another line is not
 * replaced, but renamed to step-N.old-<id>. */
TESS_API tess_status tess_checkpoint_save(tess_mesh *mesh, const tess_state_dict *state,
                                          const char *path, const tess_save_opts *opts);

/* Makes the folder of a series and keeps other jobs from saving to it, until the context or the
 * process ends. Fails with STATE if a live job has it. A save does this too; call it before
 * training to learn early that saving will fail. Collective over `mesh`. */
TESS_API tess_status tess_checkpoint_claim(tess_mesh *mesh, const char *folder);

/* Saves in the background, one checkpoint at a time. Keeps its staging buffer, which is as large as
 * this rank's share of a checkpoint, from one save to the next. */
typedef struct tess_saver tess_saver;

/* Retains `mesh`. Collective over it. */
TESS_API tess_status tess_saver_create(tess_mesh *mesh, tess_saver **out);

/* Waits for this rank's part of a save in flight and frees the saver. Call tess_saver_wait first:
 * only that tells whether the save succeeded, and without it the save may stay unpublished. */
TESS_API void tess_saver_release(tess_saver **saver);

/* tess_checkpoint_save that returns once `state` is copied, after which it may change or be
 * released. Waits for the previous save first; if that failed unreported, returns its failure and
 * starts nothing. Collective over the saver's mesh. */
TESS_API tess_status tess_saver_start(tess_saver *saver, const tess_state_dict *state,
                                      const char *path, const tess_save_opts *opts);

/* Sets *done, alike on all ranks, to whether no save is in flight any more, and returns the result
 * of one that has just ended. Collective over the saver's mesh. If MPI was started without
 * MPI_THREAD_MULTIPLE, a save is published, and a full one also written, only by this call, the
 * next or tess_saver_start. `keep` waits for one of the three, and deletes nothing if the latest
 * optimizer step was skipped by then. */
TESS_API tess_status tess_saver_poll(tess_saver *saver, bool *done);

/* Waits until the save in flight, if any, is durable, and returns its result. Collective over the
 * saver's mesh. */
TESS_API tess_status tess_saver_wait(tess_saver *saver);

/* Stored names that start with `from` are loaded as if they started with `to`. */
typedef struct tess_rename {
    const char *from, *to;
} tess_rename;

/* The ways in which a checkpoint and a state dict can differ. They combine as flags. */
typedef enum tess_key_problem {
    TESS_KEY_MISSING = 1,    /* in the state dict, not in the checkpoint */
    TESS_KEY_UNEXPECTED = 2, /* in the checkpoint, in no rank's state dict */
    TESS_KEY_MISMATCHED =
        4 /* another shape; another type, unless both are floats or scalars; another kind of value;
             a per-rank value saved by another number of ranks; or names that are tied in the state
             dict and differ in the checkpoint */
} tess_key_problem;

typedef struct tess_load_opts {
    size_t struct_size;
    int32_t allow; /* tess_key_problem flags to pass over; default: strict, any is a failure */
    int32_t verify_first;    /* non-zero: read everything twice, so that damage touches nothing */
    const char *const *only; /* fnmatch patterns: names on either side that match none are ignored;
                                a pattern that matches no name is an error */
    int64_t only_count;
    const tess_rename *renames; /* the first that fits applies, before `only` */
    int64_t rename_count;
} tess_load_opts;
#define TESS_LOAD_OPTS(...) TESS_SIZED(tess_load_opts, __VA_ARGS__)

typedef struct tess_key_report {
    const char *name;
    const char *detail; /* for people: "stored as f32 [4, 5], expected f32 [4, 6]" */
    tess_key_problem problem;
    int32_t reserved;
} tess_key_report;

/* What a load found. Made by the library; later versions may append fields. */
typedef struct tess_load_report {
    const tess_key_report *keys; /* by name; the same on all ranks */
    int64_t key_count;
    int64_t bytes_read; /* by this rank, checksums included */
    int32_t touched;    /* non-zero if the state dict may have changed on any rank */
    int32_t reserved;
} tess_load_report;

/* Fills `state` in place from a checkpoint in any format of files.h. Each rank reads, and verifies,
 * only what it holds; floats are converted to the destination's type. The checkpoint's small values
 * are put in `state`, so none is unexpected. Starts after the work in the context's stream and
 * returns when the data is there. Collective over `mesh`. A failure's message ends by saying
 * whether `state` was touched; differing keys and missing or truncated files never touch it.
 * `report` may be NULL; it is set after a failure too, unless memory ran out. */
TESS_API tess_status tess_checkpoint_load(tess_mesh *mesh, tess_state_dict *state, const char *path,
                                          const tess_load_opts *opts, tess_load_report **report);

/* Frees the report. */
TESS_API void tess_load_report_release(tess_load_report **report);

typedef struct tess_find_opts {
    size_t struct_size;
    int32_t skip_payload; /* non-zero: check the files' presence and sizes, but not their payload */
    int32_t reserved;
    int64_t own_line; /* non-zero: search the line that this context's next save would continue */
    int64_t before_step; /* take only a lower step; default: any */
} tess_find_opts;
#define TESS_FIND_OPTS(...) TESS_SIZED(tess_find_opts, __VA_ARGS__)

/* What a search of a series found. Made by the library; later versions may append fields. */
typedef struct tess_found_checkpoint {
    const char *path;               /* NULL if no checkpoint is whole */
    int64_t step;                   /* its N; -1 if there is none */
    const char *const *passed_over; /* "<path>: <why>" for each later or abandoned step */
    int64_t passed_over_count;
    int64_t abandoned_count; /* the last so many of those are of other lines */
} tess_found_checkpoint;

/* Finds the newest whole checkpoint among `folder`/step-N (N unpadded), in the line that was
 * written last. The ranks share the work of verifying it. `folder` may itself be a checkpoint,
 * which then counts as older than any step in it. Fails with NOT_FOUND only if no step was ever
 * published there: the folder is absent, or has nothing but unfinished saves. If the whole line is
 * damaged it fails with CORRUPT. *found is set, alike on all ranks, after these two failures too. A
 * step that cannot be read is not passed over: that fails with IO. Collective over `mesh`. */
TESS_API tess_status tess_checkpoint_find(tess_mesh *mesh, const char *folder,
                                          const tess_find_opts *opts,
                                          tess_found_checkpoint **found);

/* Frees the result of a search. */
TESS_API void tess_found_checkpoint_release(tess_found_checkpoint **found);

TESS_END_DECLS
#endif
