/* What a context has done with checkpoints, and the series that it has locked. This is how a save
 * knows its parent without being told. Kept by rank 0 of a mesh; safe on any thread. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_SERIES_JOURNAL_H
#define TESS_CHECKPOINT_DISTRIBUTED_SERIES_JOURNAL_H

#include "checkpoint/distributed/series/series.h"
#include "shard/state/dict.h"

/* They combine as flags. */
typedef enum tess_deed {
    TESS_DEED_SAVED = 1, /* or began to */
    TESS_DEED_LOADED = 2,
    TESS_DEED_FOUND = 4,
    TESS_DEED_VERIFIED = 8, /* its payload */
    TESS_DEED_DAMAGED = 16
} tess_deed;

tess_status tess_journal_add(tess_context *context, int deeds, const tess_step *step);

/* All that was done with the checkpoint; it is DAMAGED or VERIFIED as it was when last checked. */
int tess_journal_deeds(tess_context *context, uint64_t id);

/* Notes that `state` was filled from `path`. A load of only some names resumes a run only if a
 * search led to it. */
tess_status tess_journal_add_load(tess_state_dict *state, const char *path, bool partial);

/* The step that a save of `state` as step `number` would follow; NULL after a fresh start.
 * `state` may be NULL. */
tess_step *tess_journal_tip(tess_context *context, const tess_series *series,
                            const tess_state_dict *state, int64_t number);

/* Makes the folder, locks it until the context ends, and scans it. Fails with STATE if another job
 * has the lock or, as where locks do not reach, has saved there since. */
tess_status tess_journal_claim(tess_context *context, const char *folder, tess_series *series);

#endif
