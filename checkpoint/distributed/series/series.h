/* A series: a folder of checkpoints named step-N. Nothing here communicates.
 *
 * A *run* is checkpoints that were saved one after another; a roll-back or a fresh start begins
 * another. A checkpoint's *line* is the earlier part of its run, and then the line of the
 * checkpoint that the run branched from. The *head* is the checkpoint that was written last, and
 * what is not in its line is *abandoned*. Those without a history are placed by their numbers. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_SERIES_SERIES_H
#define TESS_CHECKPOINT_DISTRIBUTED_SERIES_SERIES_H

#include "checkpoint/native/bytes.h"
#include "checkpoint/native/header.h"

#include <limits.h>

typedef enum tess_step_kind {
    TESS_STEP_UNFINISHED, /* a save or a removal began and did not end */
    TESS_STEP_OURS,       /* it may be damaged */
    TESS_STEP_OTHER       /* another format, no checkpoint at all, or unreadable */
} tess_step_kind;

typedef struct tess_step {
    int64_t number;  /* -1: the folder itself */
    uint64_t suffix; /* not 0 in the name step-N.old-<suffix>, which made way for another run */
    uint64_t id;     /* from its header, or else made of its inode */
    tess_history history;
    int64_t modified_ns;
    tess_step_kind kind;
    bool is_folder, is_link, bad_header, unreadable;
    bool in_line; /* set by tess_series_trace, like `previous` */
    struct tess_step *previous;
} tess_step;

/* All zeros is an empty one. */
typedef struct tess_series {
    tess_step *steps; /* those with a history from the last written, then the rest by number */
    int64_t count;
    tess_step *head; /* NULL if nothing is published */
} tess_series;

/* The N of a path that ends in step-N, unpadded; otherwise -1. */
int64_t tess_series_step(const char *path);

typedef struct tess_step_path {
    char text[PATH_MAX + 64];
} tess_step_path;

tess_step_path tess_series_path(const char *folder, const tess_step *step);

/* Fills in what the checkpoint at `path` says of itself; all but the name. */
tess_status tess_series_examine(const char *path, tess_step *step);

/* Examines every step; a folder that is absent has none. Fails with IO if one that cannot be read
 * may be the head. Free `steps` after a failure too. */
tess_status tess_series_scan(const char *folder, tess_series *series);

/* The published step with this id, or NULL. */
tess_step *tess_series_with_id(const tess_series *series, uint64_t id);

/* Links up the line of `tip`, which may be NULL. */
void tess_series_trace(tess_series *series, tess_step *tip);

/* Checks the boxes that fall to part `part` of `parts`: that their files are all there and, with
 * `payload`, that they match their checksums. */
tess_status tess_series_check(const char *path, bool payload, int32_t part, int32_t parts);

/* Whether a failure of that check is the checkpoint's fault, and not the disk's or this job's. */
static inline bool tess_series_is_damage(tess_status status) {
    return status == TESS_ERR_CORRUPT || status == TESS_ERR_NOT_FOUND;
}

/* Fails with ARGUMENT if the folder has a checkpoint that is named almost like a step, such as
 * step-007 or step-7.h5. */
tess_status tess_series_check_names(const char *folder);

#endif
