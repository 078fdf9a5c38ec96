/* The HDF5 structure of a file, without its payload. HDF5 builds it in memory and never touches a
 * disk: every write is ours, so a full disk is an ordinary error, and threads need no HDF5 lock.
 * Building calls HDF5; writing does not. */
#ifndef TESS_CHECKPOINT_NATIVE_SKELETON_H
#define TESS_CHECKPOINT_NATIVE_SKELETON_H

#include "checkpoint/native/manifest.h"

#define TESS_DEFAULT_MAX_VIRTUAL_BOXES 50000
#define TESS_MAX_VIRTUAL_BOXES (1 << 24) /* their mappings then take about 2 GiB */

/* All zeros is an empty skeleton. */
typedef struct tess_skeleton {
    tess_header header;
    char *image; /* the start of the file */
    int64_t image_bytes;
} tess_skeleton;

tess_status tess_skeleton_shard(const tess_manifest *manifest, int64_t rank,
                                const tess_contents *contents, tess_skeleton *skeleton);

tess_status tess_skeleton_index(const tess_manifest *manifest, bool virtual_datasets,
                                tess_skeleton *skeleton);

/* Also sets the tensors' offsets in the manifest. */
tess_status tess_skeleton_full(tess_manifest *manifest, int64_t block_count,
                               tess_skeleton *skeleton);

/* Gives a new file its size and writes all but payload and checksums. `manifest` is NULL for a
 * shard. */
tess_status tess_skeleton_write(const tess_skeleton *skeleton, const tess_manifest *manifest,
                                const tess_io_file *file);

/* Writes an index into the empty file at `path` and makes it durable. */
tess_status tess_skeleton_write_index(const tess_skeleton *skeleton, const tess_manifest *manifest,
                                      const char *path);

/* Calls HDF5 if there is an image. */
void tess_skeleton_free(tess_skeleton *skeleton);

/* Whether a helper thread may call HDF5 while the program does. */
bool tess_hdf5_is_thread_safe(void);

#endif
