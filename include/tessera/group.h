/* Groups of ranks and their collectives.
 *
 * Stream collectives work on device memory and return once enqueued. Those of one group run in the
 * order of their calls, whichever streams they are on. Ranks that share several groups must call
 * their collectives in one common order. Reductions give every rank the same bits, run after run.
 */
#ifndef TESSERA_GROUP_H
#define TESSERA_GROUP_H

#include <tessera/context.h>

TESS_BEGIN_DECLS

/* An ordered list of ranks. The context owns every group, until it is destroyed. */
typedef struct tess_group tess_group;

/* The group of all the context's ranks. */
TESS_API tess_group *tess_context_group(tess_context *context);

/* The group of these context ranks, in this order; the caller is one of them. Collective over
 * `ranks` the first time; the same list gives the same group after that. */
TESS_API tess_status tess_group_get(tess_context *context, const int32_t *ranks, int32_t count,
                                    tess_group **out);

/* The group of the members that pass the same `color`, in their order. Collective over `group`. */
TESS_API tess_status tess_group_split(tess_group *group, int64_t color, tess_group **out);

/* The context that owns the group. */
TESS_API tess_context *tess_group_context(const tess_group *group);

/* The number of members. */
TESS_API int32_t tess_group_size(const tess_group *group);

/* The caller's position among the members. */
TESS_API int32_t tess_group_rank(const tess_group *group);

/* The members' context ranks. */
TESS_API const int32_t *tess_group_ranks(const tess_group *group);

/* The payload that this rank's stream collectives on the group have asked to receive: the other
 * ranks' shares in a gather or scatter, twice that in an all-reduce, and each message. */
TESS_API int64_t tess_group_received_bytes(const tess_group *group);

typedef enum tess_collective_kind {
    TESS_ALL_GATHER = 0,     /* send: numel; recv: numel from each rank. In place: send is this
                                rank's slot of recv. */
    TESS_REDUCE_SCATTER = 1, /* send: numel for each rank; recv: numel. In place: recv is this
                                rank's slot of send. */
    TESS_ALL_REDUCE = 2,     /* send and recv: numel. In place: they are equal. */
    TESS_BROADCAST = 3,      /* recv: numel, from the send of `peer`. In place: they are equal. */
    TESS_SEND = 4,           /* send: numel, to `peer` */
    TESS_RECV = 5            /* recv: numel, from `peer`; messages of a pair match in order */
} tess_collective_kind;

/* One operation of a batch. Buffers are in place as described above, or do not overlap. */
typedef struct tess_collective {
    tess_collective_kind kind;
    tess_dtype dtype;  /* fp8 cannot be reduced; bool only by max and min */
    tess_reduce_op op; /* for the two reductions */
    int32_t peer;      /* a position in the group */
    const void *send;
    void *recv;
    int64_t numel;
} tess_collective;

/* Enqueues independent operations as one batch. Collective over `group`: members pass the same list
 * of collectives, or else each its own list, perhaps empty, of sends and receives. */
TESS_API tess_status tess_group_run(tess_group *group, tess_stream *stream,
                                    const tess_collective *batch, int32_t count);

/* A batch of one TESS_ALL_GATHER. Collective over `group`. */
TESS_API tess_status tess_group_all_gather(tess_group *group, tess_stream *stream, const void *send,
                                           void *recv, int64_t numel, tess_dtype dtype);

/* A batch of one TESS_REDUCE_SCATTER. Collective over `group`. */
TESS_API tess_status tess_group_reduce_scatter(tess_group *group, tess_stream *stream,
                                               const void *send, void *recv, int64_t numel,
                                               tess_dtype dtype, tess_reduce_op op);

/* A batch of one TESS_ALL_REDUCE. Collective over `group`. */
TESS_API tess_status tess_group_all_reduce(tess_group *group, tess_stream *stream, const void *send,
                                           void *recv, int64_t numel, tess_dtype dtype,
                                           tess_reduce_op op);

/* A batch of one TESS_BROADCAST in place. Collective over `group`. */
TESS_API tess_status tess_group_broadcast(tess_group *group, tess_stream *stream, void *data,
                                          int64_t numel, tess_dtype dtype, int32_t root);

/* Sends the next send_numels[i] elements of `send` to member i, and receives the next
 * recv_numels[i] of `recv` from it. The counts are in host memory. Collective over `group`. */
TESS_API tess_status tess_group_all_to_all(tess_group *group, tess_stream *stream, const void *send,
                                           const int64_t *send_numels, void *recv,
                                           const int64_t *recv_numels, tess_dtype dtype);

/* The calls below work on host memory, outside any stream, and return when they are done. */

/* Gives every member the status and message of the first member whose `status` is a failure, or
 * TESS_OK. With TESS_OK it is a barrier. Collective over `group`. */
TESS_API tess_status tess_group_agree(tess_group *group, tess_status status);

/* Collects `bytes` from each member into `recv`, in order. Collective over `group`. */
TESS_API tess_status tess_group_host_all_gather(tess_group *group, const void *send, void *recv,
                                                size_t bytes);

/* Copies `bytes` at `data` from member `root` to the others. Collective over `group`. */
TESS_API tess_status tess_group_host_broadcast(tess_group *group, void *data, size_t bytes,
                                               int32_t root);

/* Reduces `count` values in place. Collective over `group`. */
TESS_API tess_status tess_group_host_all_reduce(tess_group *group, double *values, int32_t count,
                                                tess_reduce_op op);

TESS_END_DECLS
#endif
