/* The communication context of one or more roots: their streams, and the buffers that their units
 * borrow. */
#ifndef TESS_SHARD_FSDP_ARENA_H
#define TESS_SHARD_FSDP_ARENA_H

#include "dtensor/runtime/services.h"
#include "shard/fsdp/plan.h"

typedef struct tess_slot {
    void *data;
    int64_t bytes;
    bool reserved; /* true even if it has no bytes */
    tess_unit *holder;
    const tess_summons *summons; /* that has borrowed it */
    tess_event *freed;           /* of a gradient slot: its last reduction has read it */
    uint64_t ticket;             /* orders the slots by their last change of holder */
} tess_slot;

typedef struct tess_pool {
    tess_slot *slots;
    size_t capacity;
    int32_t count;
} tess_pool;

typedef struct tess_pools {
    tess_pool gather, gradient;
} tess_pools;

typedef enum tess_queue {
    TESS_QUEUE_GATHER,
    TESS_QUEUE_REDUCE,
    TESS_QUEUE_REPLICATE,
    TESS_QUEUE_OFFLOAD,
    TESS_QUEUE_COUNT
} tess_queue;

/* Note [Streams for each mesh]
 * Units on a mesh of their own get streams of their own, so that their transfers and the others' do
 * not queue behind each other. That cannot deadlock: all ranks still issue their collectives in one
 * order, and the CUDA back end keeps that order across streams and communicators. */
typedef struct tess_streams {
    const tess_group *group; /* the data-parallel ranks of their units; NULL in the arena's first */
    tess_stream *of[TESS_QUEUE_COUNT]; /* only the first has one for offload */
    bool busy[TESS_QUEUE_COUNT];       /* has work that the compute stream has not waited for */
    struct tess_streams *next;
} tess_streams;

typedef struct tess_arena {
    tess_context *context;
    int32_t references;
    tess_streams streams;
    tess_event *handoff;
    uint64_t tickets;
    struct tess_hook_group *deferred; /* has ended its forward, and has yet to reshard */

    tess_arena_size size;
    tess_pools *pools;
    size_t pools_capacity;
    tess_slot upload; /* device memory, used on the first gather stream only */
    tess_slot bounce; /* pinned memory, used on the offload stream only */

    tess_collective *batch; /* room to assemble any unit's collectives */
    size_t batch_capacity;
} tess_arena;

tess_status tess_arena_create(tess_context *context, tess_arena **out);
void tess_arena_release(tess_arena **handle);

/* Grows the pools to arena->size. No unit may hold one of their slots. */
tess_status tess_arena_allocate(tess_arena *arena);

/* Puts the later work of `stream` behind the present work of `leader`. */
tess_status tess_arena_follow(tess_arena *arena, tess_stream *stream, tess_stream *leader);

/* Finds or makes the streams of the units whose data-parallel ranks are `group`. */
tess_status tess_arena_streams(tess_arena *arena, const tess_group *group, tess_streams **out);

/* Puts the compute stream behind every reduction. */
tess_status tess_arena_join(tess_arena *arena);

/* Gives the slot at least `bytes`, or nothing if that is negative. On failure it is unchanged. */
tess_status tess_slot_reserve(tess_context *context, tess_slot *slot, tess_memory memory,
                              int64_t bytes);
void tess_slot_clear(tess_context *context, tess_slot *slot);

#endif
