/* The stand-in's NCCL. The members of a communicator are processes of one host that share a file in
 * memory, with a pipe in it for each ordered pair. */
#ifndef TESS_TESTS_STANDIN_SRC_NCCL_INTERNAL_H
#define TESS_TESTS_STANDIN_SRC_NCCL_INTERNAL_H

#include "internal.h"

#define STANDIN_MAX_MEMBERS 64
#define STANDIN_PIPE_BYTES ((size_t)256 * 1024)

typedef struct standin_pipe {
    _Atomic uint64_t written, consumed;
    char bytes[STANDIN_PIPE_BYTES];
} standin_pipe;

typedef struct standin_meeting {
    atomic_int joined, left;
    char gpus[STANDIN_MAX_MEMBERS][64];
    standin_pipe pipes[]; /* [from][to] */
} standin_meeting;

typedef enum standin_op_kind {
    STANDIN_ALL_GATHER,
    STANDIN_REDUCE_SCATTER,
    STANDIN_ALL_REDUCE,
    STANDIN_BROADCAST,
    STANDIN_SEND,
    STANDIN_RECV
} standin_op_kind;

typedef struct standin_op {
    standin_op_kind kind;
    ncclDataType_t type;
    ncclRedOp_t reduction;
    int peer;
    size_t count;
    const char *send;
    char *recv;
} standin_op;

/* The operations of one ncclGroupEnd. */
typedef struct standin_batch {
    ncclComm_t comm;
    cudaStream_t stream;
    standin_op *ops;
    int count;
    struct standin_message *messages; /* once it has started */
    int message_count;
    bool ordered;               /* NCCL keeps it in order with those of other communicators */
    struct standin_batch *next; /* among those in streams, oldest first */
} standin_batch;

typedef enum standin_comm_phase {
    STANDIN_JOINING,
    STANDIN_REFUSED,
    STANDIN_READY,
    STANDIN_FINALIZING
} standin_comm_phase;

struct ncclComm {
    int size, rank, device;
    bool blocking;
    int id_file; /* kept open by the id's maker, or -1 */
    standin_meeting *meeting;
    standin_comm_phase phase;
    standin_batch *deferred; /* a non-blocking group that has not reached its stream */
    bool polled;
    atomic_int in_flight;
    atomic_bool aborted;
};

extern _Atomic ncclResult_t standin_nccl_error;

static inline int standin_nccl_version(void) {
    return (int)standin_setting("STANDIN_NCCL", NCCL_VERSION_CODE);
}

size_t standin_nccl_bytes(const standin_op *op);
void standin_batch_launch(standin_batch *batch);
void standin_batch_free(standin_batch *batch);

#endif
