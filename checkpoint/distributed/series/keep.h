/* A save's part in a series: taking its place in the history, and removing older checkpoints. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_SERIES_KEEP_H
#define TESS_CHECKPOINT_DISTRIBUTED_SERIES_KEEP_H

#include "checkpoint/distributed/ranks/together.h"
#include "checkpoint/distributed/series/journal.h"
#include "checkpoint/native/manifest.h"

/* On rank 0, before a save of `state` to DIR/step-N: claims DIR and sets the manifest's history.
 * If another line has a checkpoint at `path`, it is moved to *aside, on the heap. */
tess_status tess_series_enter(const char *path, const tess_state_dict *state, bool unhealthy,
                              tess_manifest *manifest, char **aside);

/* With the checkpoint at `path` durable: removes unfinished saves before it, and what its line has
 * before the last `keep` checkpoints that are whole and healthy; the latter unless rank 0 passes
 * `stalled`. Collective over `control`. */
tess_status tess_series_prune(const tess_control *control, const char *path, int64_t keep,
                              bool stalled);

#endif
