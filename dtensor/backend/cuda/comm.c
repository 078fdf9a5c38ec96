/* The life of NCCL communicators. Ours are non-blocking, so that no call into NCCL can outlast the
 * time-out. Each is made from an id of its own, not by splitting, which would need every rank of a
 * parent to take part. */
#include "dtensor/backend/cuda/device.h"

#include <stdlib.h>
#include <time.h>

#define SET_UP "setting up a group"

static tess_status nccl_error(const tess_cuda *cuda, ncclResult_t result, const char *what) {
    const char *detail = cuda->nccl.ncclGetLastError(NULL);
    const bool detailed = detail && *detail;
    return TESS_FAIL(TESS_ERR_TRANSPORT, "%s: NCCL failed with \"%s\"%s%s", what,
                     cuda->nccl.ncclGetErrorString(result), detailed ? ": " : "",
                     detailed ? detail : "");
}

tess_status tess_cuda_comm_lock(tess_cuda *cuda, const tess_cuda_comm *comm) {
    TESS_TRY(tess_context_status(cuda->context));
    if (!comm->borrowed) pthread_mutex_lock(&cuda->nccl_lock);
    const tess_status status = tess_context_status(cuda->context);
    if (status != TESS_OK) tess_cuda_comm_unlock(cuda, comm);
    return status;
}

void tess_cuda_comm_unlock(tess_cuda *cuda, const tess_cuda_comm *comm) {
    if (!comm->borrowed) pthread_mutex_unlock(&cuda->nccl_lock);
}

static ncclResult_t state_of(const tess_cuda *cuda, const tess_cuda_comm *comm) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = cuda->nccl.ncclCommGetAsyncError(comm->handle, &state);
    return result == ncclSuccess ? state : result;
}

static tess_status follow(tess_cuda *cuda, const tess_cuda_comm *comm, ncclResult_t result,
                          const char *what) {
    if (result != ncclSuccess && result != ncclInProgress) return nccl_error(cuda, result, what);
    const double limit = cuda->context->opts.timeout_seconds;
    const double since = tess_clock_seconds();
    for (;;) {
        TESS_TRY(tess_cuda_comm_lock(cuda, comm));
        const ncclResult_t state = state_of(cuda, comm);
        tess_cuda_comm_unlock(cuda, comm);
        if (state == ncclSuccess) return TESS_OK;
        if (state != ncclInProgress) return nccl_error(cuda, state, what);
        if (tess_clock_seconds() - since > limit) {
            return TESS_FAIL(TESS_ERR_TIMEOUT,
                             "%s: timed out after %g s waiting for the other ranks to connect",
                             what, limit);
        }
        tess_cuda_pause(cuda, since);
    }
}

tess_status tess_cuda_comm_settle(tess_cuda *cuda, const tess_cuda_comm *comm, ncclResult_t result,
                                  const char *what) {
    const tess_status status = follow(cuda, comm, result, what);
    return status == TESS_OK ? TESS_OK : tess_context_fail(cuda->context, status);
}

static tess_status prepare(tess_group *group, tess_cuda_comm **comm, ncclUniqueId *id) {
    tess_cuda *cuda = group->control.context->impl;
    TESS_TRY(tess_cuda_wait_collectives(cuda));
    TESS_TRY(TESS_NEW(*comm, 1));
    TESS_CUDA_TRY(cuda, cudaEventCreateWithFlags(&(*comm)->turn, cudaEventDisableTiming));
    const ncclResult_t result =
        group->control.rank == 0 ? cuda->nccl.ncclGetUniqueId(id) : ncclSuccess;
    return result == ncclSuccess ? TESS_OK : nccl_error(cuda, result, SET_UP);
}

static tess_status connect_members(tess_group *group, tess_cuda_comm *comm, ncclUniqueId *id) {
    const tess_control *control = &group->control;
    tess_cuda *cuda = control->context->impl;
    TESS_TRY(tess_control_broadcast(control, id, sizeof *id, 0, SET_UP));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const ncclResult_t result = cuda->nccl.ncclCommInitRankConfig(&comm->handle, control->size, *id,
                                                                  control->rank, &config);
    const tess_status status =
        tess_control_agree(control, follow(cuda, comm, result, SET_UP), 0, SET_UP);
    return status == TESS_OK ? TESS_OK : tess_context_fail(control->context, status);
}

static void free_comm(tess_cuda_comm *comm) {
    if (comm->turn) cudaEventDestroy(comm->turn);
    free(comm);
}

static tess_status group_create(tess_group *group) {
    tess_cuda *cuda = group->control.context->impl;
    tess_cuda_comm *comm = NULL;
    ncclUniqueId id = {{0}};
    tess_status status = tess_control_agree(&group->control, prepare(group, &comm, &id), 0, SET_UP);
    if (!comm) return status;
    if (status == TESS_OK) status = connect_members(group, comm, &id);
    if (status == TESS_OK) status = tess_cuda_comm_lock(cuda, comm);
    if (status != TESS_OK) {
        if (comm->handle) cuda->nccl.ncclCommAbort(comm->handle);
        free_comm(comm);
        return status;
    }
    comm->next = cuda->comms;
    cuda->comms = comm;
    tess_cuda_comm_unlock(cuda, comm);
    group->impl = comm;
    return TESS_OK;
}

tess_status tess_cuda_comm_replace(tess_group *group, ncclComm_t handle) {
    tess_cuda *cuda = group->control.context->impl;
    tess_cuda_comm *comm = group->impl;
    TESS_TRY(tess_context_status(cuda->context));
    if (!comm->borrowed) {
        TESS_TRY(tess_cuda_enter(cuda));
        TESS_TRY(tess_cuda_comm_lock(cuda, comm));
        const ncclResult_t result = cuda->nccl.ncclCommFinalize(comm->handle);
        tess_cuda_comm_unlock(cuda, comm);
        TESS_TRY(tess_cuda_comm_settle(cuda, comm, result, "closing a group"));
    }
    pthread_mutex_lock(&cuda->nccl_lock);
    if (comm->handle && !comm->borrowed) cuda->nccl.ncclCommDestroy(comm->handle);
    comm->handle = handle;
    comm->borrowed = true;
    pthread_mutex_unlock(&cuda->nccl_lock);
    return TESS_OK;
}

/* After a failure the communicator is left to the watchdog. */
static void group_destroy(tess_group *group) {
    tess_cuda_comm_replace(group, NULL);
}

const tess_group_ops tess_cuda_groups = {
    .create = group_create, .destroy = group_destroy, .run = tess_cuda_run};

void tess_cuda_comms_poll(tess_cuda *cuda, const char *what) {
    if (pthread_mutex_trylock(&cuda->nccl_lock) != 0) return;
    for (const tess_cuda_comm *comm = cuda->comms; comm; comm = comm->next) {
        if (tess_context_failed(cuda->context)) break; /* they may have been aborted */
        const ncclResult_t state = comm->borrowed ? ncclSuccess : state_of(cuda, comm);
        if (state == ncclSuccess || state == ncclInProgress) continue;
        tess_context_fail(cuda->context, nccl_error(cuda, state, what));
    }
    pthread_mutex_unlock(&cuda->nccl_lock);
}

void tess_cuda_comms_abort(tess_cuda *cuda) {
    /* If the lock's holder is blocked inside NCCL, only the abort can release it. */
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += TESS_CUDA_GRACE_SECONDS / 2;
    const bool locked = pthread_mutex_timedlock(&cuda->nccl_lock, &until) == 0;

    /* As one group: aborting one communicator waits for the device, which another may be holding.
     */
    cuda->nccl.ncclGroupStart();
    for (tess_cuda_comm *comm = cuda->comms; comm; comm = comm->next) {
        if (comm->borrowed) continue;
        cuda->nccl.ncclCommAbort(comm->handle);
        comm->handle = NULL;
    }
    cuda->nccl.ncclGroupEnd();
    if (locked) pthread_mutex_unlock(&cuda->nccl_lock);
}

void tess_cuda_comms_free(tess_cuda *cuda) {
    while (cuda->comms) {
        tess_cuda_comm *comm = cuda->comms;
        cuda->comms = comm->next;
        free_comm(comm);
    }
}
