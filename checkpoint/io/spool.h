/* Bulk writing at the disk's speed: bytes are copied into a few aligned buffers, which threads
 * write past the page cache where the file system allows it, while the caller prepares more.
 * Writes that continue one another are merged. Holds 16 MiB. */
#ifndef TESS_CHECKPOINT_IO_SPOOL_H
#define TESS_CHECKPOINT_IO_SPOOL_H

#include "checkpoint/io/file.h"

typedef struct tess_spool tess_spool;

tess_status tess_spool_create(tess_spool **out);

/* Drops what is still unwritten, and stops the threads. Call it before closing the files. */
void tess_spool_release(tess_spool **handle);

/* Queues a write; `data` is free on return. `file` stays open and in place until the next drain.
 * Queued writes must not overlap. The failure of an earlier write may be returned here. */
tess_status tess_spool_write(tess_spool *spool, const tess_io_file *file, const void *data,
                             int64_t bytes, int64_t offset);

/* Waits until everything queued is written. Durability takes tess_io_finish after this. */
tess_status tess_spool_drain(tess_spool *spool);

#endif
