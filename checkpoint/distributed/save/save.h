/* One save, in the steps that a blocking and a background save share. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_SAVE_SAVE_H
#define TESS_CHECKPOINT_DISTRIBUTED_SAVE_SAVE_H

#include "checkpoint/distributed/ranks/together.h"
#include "checkpoint/distributed/ranks/transfer.h"
#include "checkpoint/format/format.h"
#include "checkpoint/native/folder.h"
#include "checkpoint/native/skeleton.h"

#include <tessera/checkpoint.h>

#define TESS_SAVING "saving a checkpoint"

/* A box that this rank writes. */
typedef struct tess_share {
    tess_place place;
    int64_t bytes, block_bytes;
    tess_held_piece source; /* exactly the box, in the state dict or in the staging buffer */
} tess_share;

/* All zeros is a closed save. */
typedef struct tess_save {
    char *path;
    tess_save_opts opts;
    int32_t rank;
    double timeout_seconds;
    tess_manifest manifest; /* on other ranks than 0, only what it takes to write the payload */
    tess_share *shares;     /* in the manifest's order */
    int64_t share_count;
    tess_transfer transfer;
    tess_skeleton shard;
    bool quiet; /* no rank can be writing any more, so a failed save may be removed */

    /* Ruined weights show only in the step after the one that made them. So a background save
     * applies `keep` once `judged` is raised, by when `stalled` tells of that step too. */
    tess_latch *judged;
    bool stalled;

    /* Rank 0 only. */
    tess_write_plan plan;
    char *aside;        /* where another line's checkpoint went that had this path */
    tess_folder folder; /* of a sharded save */
    tess_skeleton index;
    void *writer; /* of a full save: the state of tess_native_writer */
} tess_save;

/* Plans the save and claims its path. Collective over `mesh`. Close the save after a failure too.
 */
tess_status tess_save_prepare(tess_save *save, tess_mesh *mesh, const tess_state_dict *state,
                              const char *path, const tess_save_opts *opts);

/* Sets `stalled` if `unhealthy` is set or the latest optimizer step was skipped, on any rank.
 * Collective over `control`. */
tess_status tess_save_judge(tess_save *save, const tess_control *control);

/* The size of the buffer that tess_save_stage takes. */
int64_t tess_save_staging_bytes(const tess_save *save);

/* Copies this rank's shares to host memory. After that the steps below need neither the state dict
 * nor the device, and may run on another thread. Local. */
tess_status tess_save_stage(tess_save *save, char *staging);

/* Writes this rank's files of a sharded save. Local; a tess_disk_work on the save. */
tess_status tess_save_write(void *user);

/* Given the agreed result of tess_save_write: gathers a full save, publishes, and applies `keep`.
 * Collective over `control`. */
tess_status tess_save_finish(tess_save *save, const tess_control *control, tess_status written);

/* The part of that which sends every share to rank 0's writer, a slab at a time. */
tess_status tess_save_gather(tess_save *save, const tess_control *control);

/* Frees the save, and removes what it has not published. Call it on the context's thread. */
void tess_save_close(tess_save *save);

#endif
