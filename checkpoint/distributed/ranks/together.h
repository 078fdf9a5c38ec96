/* Steps that the ranks of a save or a load take together. All are collective over the control. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_RANKS_TOGETHER_H
#define TESS_CHECKPOINT_DISTRIBUTED_RANKS_TOGETHER_H

#include "checkpoint/io/thread.h"
#include "checkpoint/native/bytes.h"
#include "dtensor/runtime/services.h"

typedef tess_status tess_disk_work(void *user);

/* Runs local `work`, which may be NULL, and agrees on the result. Meanwhile a thread tells the
 * others that this rank is alive, so a slow disk is not taken for a lost peer, and a lost peer is
 * still noticed within the time-out. Without MPI's thread support the time-out covers the work. */
tess_status tess_together_work(const tess_control *control, tess_disk_work *work, void *user,
                               const char *what);

/* Sets *done to whether every rank's latch is raised; with `wait`, goes on until then. */
tess_status tess_together_poll(const tess_control *control, tess_latch *latch, bool wait,
                               bool *done, const char *what);

/* Copies `count` runs of bytes from rank 0 into the others' empty ones. */
tess_status tess_together_share(const tess_control *control, tess_bytes *runs, int32_t count,
                                const char *what);

#endif
