/* Copies part of a stored box to memory, reading and verifying only the blocks that it touches. */
#ifndef TESS_CHECKPOINT_NATIVE_FETCH_H
#define TESS_CHECKPOINT_NATIVE_FETCH_H

#include "checkpoint/native/checksum.h"
#include "checkpoint/native/manifest.h"

/* A stored box in an open file. */
typedef struct tess_extent {
    const tess_io_file *file;
    tess_tile tile;
    tess_dtype dtype;
    int64_t offset, checksums_offset;
} tess_extent;

/* Buffers that are reused from one copy to the next. */
typedef struct tess_fetcher tess_fetcher;

tess_status tess_fetcher_create(bool verify, tess_fetcher **out); /* for free() */

/* Fills the elements that `piece` shares with the extent, and adds to *bytes_read. */
tess_status tess_fetch(tess_fetcher *fetcher, const tess_extent *extent, const tess_piece *piece,
                       tess_dtype dtype, int64_t *bytes_read);

#endif
