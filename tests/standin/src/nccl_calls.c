/* NCCL's calls: communicators, groups, and the rules for their arguments. */
#include "nccl_internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct meeting_id {
    pid_t process;
    int file;
} meeting_id;

_Atomic ncclResult_t standin_nccl_error;
atomic_bool standin_nccl_loaded;

static const char *_Atomic last_error = "";
static _Thread_local struct {
    int depth;
    ncclResult_t error;
    standin_batch *batch;
    ncclComm_t unfinished; /* its non-blocking group has not been cleared by another use */
} group;

static ncclResult_t refuse(ncclResult_t result, const char *reason) {
    last_error = reason;
    return result;
}

void standin_break_nccl(ncclResult_t error) {
    standin_nccl_error = refuse(error, error == ncclSuccess ? "" : "injected by a test");
}

ncclResult_t ncclGetVersion(int *version) {
    *version = standin_nccl_version();
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    switch (result) {
    case ncclSuccess: return "no error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case ncclInProgress: return "NCCL operation in progress";
    default: return "unhandled system error";
    }
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return last_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    const meeting_id place = {getpid(), memfd_create("standin-nccl", MFD_CLOEXEC)};
    memset(id, 0, sizeof *id);
    memcpy(id, &place, sizeof place);
    return place.file < 0 ? ncclSystemError : ncclSuccess;
}

static size_t meeting_bytes(int size) {
    return sizeof(standin_meeting) + (size_t)size * (size_t)size * sizeof(standin_pipe);
}

static standin_meeting *open_meeting(meeting_id place, int size) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)place.process, place.file);
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return NULL;
    void *meeting = MAP_FAILED;
    if (ftruncate(file, (off_t)meeting_bytes(size)) == 0) {
        meeting = mmap(NULL, meeting_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    close(file);
    return meeting == MAP_FAILED ? NULL : meeting;
}

static ncclResult_t finish_joining(ncclComm_t comm) {
    const standin_meeting *meeting = comm->meeting;
    if (meeting->joined < comm->size) return ncclInProgress;
    for (int i = 0; i < comm->size; i++) {
        for (int j = 0; j < i; j++) {
            if (strcmp(meeting->gpus[i], meeting->gpus[j]) != 0) continue;
            return refuse(ncclInvalidUsage, "Duplicate GPU detected");
        }
    }
    comm->phase = STANDIN_READY;
    return ncclSuccess;
}

/* A non-blocking group reaches its stream only when it has been polled twice, so that a caller that
 * does not wait for it has its later work run first. */
static ncclResult_t poll_state(ncclComm_t comm) {
    if (standin_nccl_error != ncclSuccess && comm->in_flight > 0) return standin_nccl_error;
    if (comm->phase == STANDIN_REFUSED) return refuse(ncclInvalidUsage, "network not found");
    if (comm->phase == STANDIN_JOINING) return finish_joining(comm);
    if (comm->deferred) {
        comm->polled = !comm->polled;
        if (comm->polled) return ncclInProgress;
        standin_batch_launch(comm->deferred);
        comm->deferred = NULL;
    }
    if (comm->phase == STANDIN_READY || comm->in_flight == 0) return ncclSuccess;
    standin_want_all();
    return ncclInProgress;
}

static ncclResult_t finish_call(ncclComm_t comm) {
    if (!comm->blocking) return ncclInProgress;
    ncclResult_t state = ncclSuccess;
    while ((state = poll_state(comm)) == ncclInProgress) standin_nap();
    return state;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    if (!comm) return ncclInvalidArgument;
    *state = poll_state(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
    *out = NULL;
    standin_nccl_loaded = true;
    if (group.unfinished && standin_nccl_version() >= 22300 && standin_nccl_version() < 22600) {
        standin_violation("this NCCL crashes on making a communicator after a non-blocking group");
    }
    if (size > STANDIN_MAX_MEMBERS || rank < 0 || rank >= size ||
        (config && config->magic != defaults.magic)) {
        return refuse(ncclInvalidArgument, "invalid rank, size or configuration");
    }
    meeting_id place;
    memcpy(&place, &id, sizeof place);
    standin_meeting *meeting = open_meeting(place, size);
    if (!meeting) return refuse(ncclSystemError, "cannot reach the maker of the id");

    ncclComm_t comm = standin_new(sizeof *comm);
    comm->size = size;
    comm->rank = rank;
    comm->device = standin_current_device;
    comm->blocking = !config || config->blocking != 0;
    comm->id_file = place.process == getpid() ? place.file : -1;
    comm->meeting = meeting;
    const char *host = getenv("NCCL_HOSTID");
    snprintf(meeting->gpus[rank], sizeof meeting->gpus[rank], "%d@%s", comm->device,
             host ? host : "");
    /* A rank without its network never joins, and the others are not told. */
    const char *network = getenv("NCCL_NET");
    if (network && strcmp(network, "Socket") != 0) comm->phase = STANDIN_REFUSED;
    meeting->joined += comm->phase == STANDIN_JOINING;
    standin_note_created();
    *out = comm;
    return finish_call(comm);
}

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank) {
    return ncclCommInitRankConfig(out, size, id, rank, NULL);
}

static ncclResult_t ensure_ready(ncclComm_t comm) {
    if (comm == group.unfinished) group.unfinished = NULL;
    if (comm && comm->phase == STANDIN_READY && !comm->deferred) return ncclSuccess;
    if (comm && comm->phase == STANDIN_FINALIZING && comm->in_flight == 0) return ncclSuccess;
    return refuse(ncclInvalidArgument, "Attempt to use communicator before the previous operation "
                                       "returned ncclSuccess");
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    if (ensure_ready(comm) != ncclSuccess) return ncclInvalidArgument;
    comm->phase = STANDIN_FINALIZING;
    return finish_call(comm);
}

/* Waits for the communicator's work, which may be queued behind another's, and for its peers. */
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    if (comm == group.unfinished) group.unfinished = NULL;
    for (; comm->in_flight > 0; standin_nap()) standin_want_all();
    comm->meeting->left++;
    while (!comm->aborted && comm->meeting->left < comm->size) standin_nap();
    if (comm->deferred) standin_batch_free(comm->deferred);
    free(comm->deferred);
    if (comm->id_file >= 0) close(comm->id_file);
    munmap(comm->meeting, meeting_bytes(comm->size));
    free(comm);
    standin_counts.live--;
    return ncclSuccess;
}

/* Peers notice nothing, as over NVLink. It blocks at once, even inside a group. */
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm) comm->aborted = true;
    return ncclCommDestroy(comm);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size) {
    *size = comm->size;
    return ensure_ready(comm);
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    *rank = comm->rank;
    return ensure_ready(comm);
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
    *device = comm->device;
    return ensure_ready(comm);
}

ncclResult_t ncclGroupStart(void) {
    group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    if (group.depth == 0) return refuse(ncclInvalidUsage, "ncclGroupEnd: not in a group call");
    if (--group.depth > 0) return ncclSuccess;
    standin_batch *batch = group.batch;
    const ncclResult_t error = group.error;
    group.batch = NULL;
    group.error = ncclSuccess;
    if (!batch) return error;
    if (error != ncclSuccess) {
        standin_batch_free(batch);
        free(batch);
        return error;
    }
    ncclComm_t comm = batch->comm;
    if (comm->blocking) {
        standin_batch_launch(batch);
        return ncclSuccess;
    }
    comm->deferred = batch;
    group.unfinished = comm;
    return ncclInProgress;
}

/* Buffers are apart, or exactly in place. */
static void check_buffers(const standin_op *op, ncclComm_t comm) {
    const size_t bytes = standin_nccl_bytes(op);
    const bool sends =
        op->kind == STANDIN_BROADCAST ? op->peer == comm->rank : op->kind != STANDIN_RECV;
    const size_t send_bytes =
        op->kind == STANDIN_REDUCE_SCATTER ? bytes * (size_t)comm->size : bytes;
    const size_t recv_bytes = op->kind == STANDIN_ALL_GATHER ? bytes * (size_t)comm->size : bytes;
    if (sends) standin_require_reachable(op->send, send_bytes, "NCCL's send buffer");
    if (op->kind == STANDIN_SEND) return;
    standin_require_reachable(op->recv, recv_bytes, "NCCL's receive buffer");
    if (!sends || op->send + send_bytes <= op->recv || op->recv + recv_bytes <= op->send) return;
    const size_t slot = bytes * (size_t)comm->rank;
    if (op->send + (send_bytes > bytes ? slot : 0) == op->recv + (recv_bytes > bytes ? slot : 0))
        return;
    standin_violation("NCCL's buffers overlap, but not as in an in-place operation");
}

static ncclResult_t add(standin_op op, ncclComm_t comm, cudaStream_t stream) {
    if (ensure_ready(comm) != ncclSuccess) return ncclInvalidArgument;
    if (op.peer < 0 || op.peer >= comm->size)
        return refuse(ncclInvalidArgument, "invalid root or peer");
    if (standin_enter(__func__) != cudaSuccess || standin_stream_device(stream) != comm->device) {
        return ncclUnhandledCudaError;
    }
    if (op.count == 0) return ncclSuccess;
    check_buffers(&op, comm);
    if (!group.batch) {
        group.batch = standin_new(sizeof *group.batch);
        *group.batch = (standin_batch){.comm = comm, .stream = stream};
    }
    standin_batch *batch = group.batch;
    if (batch->comm != comm || batch->stream != stream) {
        standin_violation("an NCCL group of several communicators or streams is not modelled");
    }
    batch->ops = reallocarray(batch->ops, (size_t)batch->count + 1, sizeof op);
    if (!batch->ops) standin_violation("out of host memory");
    batch->ops[batch->count++] = op;
    standin_counts.collectives++;
    return ncclSuccess;
}

static ncclResult_t issue(standin_op op, ncclComm_t comm, cudaStream_t stream) {
    ncclGroupStart();
    const ncclResult_t result = add(op, comm, stream);
    if (result != ncclSuccess) group.error = result;
    const ncclResult_t ended = ncclGroupEnd();
    return result == ncclSuccess ? ended : result;
}

ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    return issue((standin_op){STANDIN_ALL_GATHER, type, ncclSum, 0, count, send, recv}, comm,
                 stream);
}

ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return issue((standin_op){STANDIN_REDUCE_SCATTER, type, op, 0, count, send, recv}, comm,
                 stream);
}

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return issue((standin_op){STANDIN_ALL_REDUCE, type, op, 0, count, send, recv}, comm, stream);
}

ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
    return issue((standin_op){STANDIN_BROADCAST, type, ncclSum, root, count, send, recv}, comm,
                 stream);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return issue((standin_op){STANDIN_SEND, type, ncclSum, peer, count, send, NULL}, comm, stream);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return issue((standin_op){STANDIN_RECV, type, ncclSum, peer, count, NULL, recv}, comm, stream);
}
