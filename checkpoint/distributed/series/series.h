/* A series: a folder of checkpoints named step-N. Nothing here communicates. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_SERIES_SERIES_H
#define TESS_CHECKPOINT_DISTRIBUTED_SERIES_SERIES_H

#include "checkpoint/native/bytes.h"

/* The N of a path that ends in step-N, unpadded; otherwise -1. */
int64_t tess_series_step(const char *path);

/* The path of step `step` on the heap. */
tess_status tess_series_path(const char *folder, int64_t step, char **out);

/* Appends the folder's steps as int64_t, newest first. A folder that is absent has none. */
tess_status tess_series_list(const char *folder, tess_bytes *steps);

/* Checks the boxes that fall to part `part` of `parts`: that their files are all there and, with
 * `payload`, that they match their checksums. */
tess_status tess_series_check(const char *path, bool payload, int32_t part, int32_t parts);

/* Fails with ARGUMENT if the folder has a checkpoint that is named almost like a step, such as
 * step-007 or step-7.h5. */
tess_status tess_series_check_names(const char *folder);

/* With the checkpoint at `path` durable: keeps it and the `keep` - 1 whole ones before it, and
 * removes earlier ones and unfinished saves. Later steps, and whatever is not ours, stay. */
tess_status tess_series_prune(const char *path, int64_t keep);

#endif
