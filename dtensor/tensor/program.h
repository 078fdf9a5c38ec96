/* A redistribution as this rank runs it: copies and collectives between four buffers, in the order
 *
 *     loads, reductions, and for each stage: packs, exchange, unpacks.
 *
 * Stages use the same scratch one after the other, which bounds it for a large tensor.
 * plan.c and exchange.c write the program, and program.c runs it. */
#ifndef TESS_DTENSOR_TENSOR_PROGRAM_H
#define TESS_DTENSOR_TENSOR_PROGRAM_H

#include "dtensor/tensor/shards.h"
#include "dtensor/tensor/tensor.h"

typedef enum tess_buffer {
    TESS_BUFFER_SOURCE,
    TESS_BUFFER_TARGET,
    TESS_BUFFER_SCRATCH, /* device memory */
    TESS_BUFFER_BOUNCE,  /* pinned memory, for strided copies between host and device */
    TESS_BUFFER_COUNT
} tess_buffer;

/* An element of a buffer. */
typedef struct tess_place {
    tess_buffer buffer;
    int64_t offset;
} tess_place;

typedef struct tess_copy {
    tess_buffer dst, src;
    tess_strided walk; /* one run, if it goes between host and device */
} tess_copy;

typedef struct tess_copies {
    tess_copy *items;
    size_t count, capacity;
} tess_copies;

/* A tess_collective with places for pointers. */
typedef struct tess_transfer {
    tess_collective_kind kind;
    tess_reduce_op op;
    int32_t peer;
    tess_place send, recv;
    int64_t numel;
} tess_transfer;

/* One batch among the ranks along `axes` of the source's mesh. It is skipped without axes. */
typedef struct tess_round {
    tess_axes axes;
    tess_group *group;
    tess_transfer *transfers;
    size_t count, capacity;
} tess_round;

/* Where a stage ends in each of the program's lists. */
typedef struct tess_stage {
    size_t packs, transfers, unpacks;
} tess_stage;

struct tess_redistribution {
    tess_context *context;
    tess_dtype dtype;
    uint64_t from_digest, to_digest;
    tess_memory memory[TESS_BUFFER_COUNT];
    int64_t numel[TESS_BUFFER_COUNT];
    bool may_alias;   /* the source and the target may be one buffer */
    bool zero_target; /* this rank's share of a new Partial sum is zero */

    tess_copies loads, packs, unpacks;
    tess_round reductions[TESS_MAX_AXES], exchange;
    tess_stage *stages;
    size_t stage_count, stage_capacity;
    int64_t scratch_used; /* while planning: elements that the open stage cannot take */

    void *scratch, *bounce;
    tess_collective *batch;
    tess_event *finished; /* the previous run, which used the same scratch */
};

/* An empty program between two buffers of one type. */
tess_status tess_program_create(tess_context *context, const tess_tensor *source,
                                const tess_tensor *target, tess_redistribution **out);

/* How many stages keep scratch small, given every rank's shards. */
int64_t tess_program_count_stages(const tess_redistribution *plan, const tess_shards *held,
                                  const tess_shards *wanted);

/* Whether collectives can use the buffer. */
bool tess_program_on_device(const tess_redistribution *plan, tess_buffer buffer);

/* Sets aside scratch for `numel` elements. */
tess_place tess_program_reserve(tess_redistribution *plan, int64_t numel);

/* Appends a copy of one rectangle, as it lies in each of two buffers of any kind of memory. */
tess_status tess_program_copy(tess_redistribution *plan, tess_copies *list, tess_buffer dst,
                              const tess_box *dst_box, tess_buffer src, const tess_box *src_box);

/* Appends a copy of `numel` consecutive elements. */
tess_status tess_program_copy_run(tess_copies *list, tess_place dst, tess_place src, int64_t numel);

tess_status tess_program_transfer(tess_round *round, tess_transfer transfer);

/* Makes a stage of the packs, exchange and unpacks that were added since the last one. */
tess_status tess_program_end_stage(tess_redistribution *plan);

/* Allocates what the finished program needs to run. Local. */
tess_status tess_program_allocate(tess_redistribution *plan);

tess_status tess_program_run(tess_redistribution *plan, tess_stream *stream, const void *source,
                             void *target);

/* One end of a redistribution. With a root, only that position of the mesh holds its shard. */
typedef struct tess_endpoint {
    const tess_dtensor *dtensor;
    int32_t root;
} tess_endpoint;

/* Plans a move between endpoints of one shape and dtype, unless `prepared` is a failure on some
 * rank. Collective over `mesh`, which is the source's. */
tess_status tess_plan_create(tess_mesh *mesh, tess_status prepared, tess_endpoint from,
                             tess_endpoint to, const char *what, tess_redistribution **out);

/* What the point-to-point step works from. Shards are listed by position in `mesh`. */
typedef struct tess_exchange {
    const tess_shape *mesh;
    int32_t me;
    tess_axes
        fixed_axes; /* ranks exchange only with those at their own coordinates on these axes */
    const tess_shards *held, *wanted;
    tess_place source; /* where this rank's held shard starts */
    int64_t stages;    /* each fills an equal stretch of every wanted shard */
} tess_exchange;

/* Appends the stages that give every rank its wanted shard. */
tess_status tess_plan_exchange(tess_redistribution *plan, const tess_exchange *exchange);

#endif
