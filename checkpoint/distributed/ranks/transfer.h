/* Moves pieces between wherever they live and dense host memory. On the CPU back end every kind of
 * memory is the host's; a GPU's passes through two pinned slabs, whatever the tensors' sizes. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_RANKS_TRANSFER_H
#define TESS_CHECKPOINT_DISTRIBUTED_RANKS_TRANSFER_H

#include "checkpoint/native/dense.h"

#include <tessera/context.h>

#define TESS_SLAB_BYTES (8 << 20)

/* A piece with all that it takes to move it. */
typedef struct tess_held_piece {
    tess_piece piece;
    tess_dtype dtype;
    tess_memory memory;
} tess_held_piece;

/* Start from zeros and a context. With a NULL context it takes only host memory, and may be used
 * by any thread. Buffers are allocated on first use. */
typedef struct tess_transfer {
    tess_context *context;
    char *slabs, *device_slab;
    int32_t turn;
    bool pending; /* the stream has copies of ours */
} tess_transfer;

/* Whether host code may touch this memory once the stream is idle. */
bool tess_transfer_is_direct(const tess_transfer *transfer, tess_memory memory);

/* The two slabs in turn. An upload from one has ended by the time that it is lent again. */
tess_status tess_transfer_slab(tess_transfer *transfer, char **slab);

/* Copies elements [begin, end) of a piece, in its row-major order, to host memory. They are there
 * after tess_transfer_wait. */
tess_status tess_transfer_download(tess_transfer *transfer, void *out, const tess_held_piece *held,
                                   int64_t begin, int64_t end);

/* The other way, from the slab that was lent last, into device memory. */
tess_status tess_transfer_upload(tess_transfer *transfer, const tess_held_piece *held,
                                 const char *slab, int64_t begin, int64_t end);

tess_status tess_transfer_wait(tess_transfer *transfer);

/* Shows a piece's elements in row-major order, as runs in host memory. */
typedef tess_status tess_run_visitor(void *user, const void *data, int64_t bytes);
tess_status tess_transfer_walk(tess_transfer *transfer, const tess_held_piece *held,
                               tess_run_visitor *visit, void *user);

/* Waits for its copies and frees its buffers. Leaves the thread's error message alone. */
void tess_transfer_close(tess_transfer *transfer);

#endif
