/* The life of NCCL communicators. Ours are non-blocking, so that no call into NCCL can outlast the
 * time-out. Each is made from an id of its own, not by splitting, which would need every rank of a
 * parent to take part. */
#include "dtensor/backend/cuda/device.h"

#include <stdlib.h>
#include <time.h>

#define SET_UP "setting up a group"
#define CLOSING "closing a group"
#define VOTE_NANOSECONDS 1000000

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

/* One look at the call that this thread made into `comm`, which `watch` times.
 *
 * Hazard: in NCCL 2.23 to 2.25 a finished call stays in the thread's state until the communicator
 * is next used, and making another one before that crashes. Asking for its size is such a use. */
static tess_status look(tess_cuda *cuda, const tess_cuda_comm *comm, tess_stopwatch *watch,
                        const char *what, bool *finished) {
    TESS_TRY(tess_cuda_comm_lock(cuda, comm));
    int size = 0;
    ncclResult_t state = state_of(cuda, comm);
    if (state == ncclSuccess) state = cuda->nccl.ncclCommCount(comm->handle, &size);
    tess_cuda_comm_unlock(cuda, comm);
    *finished = state == ncclSuccess;
    if (*finished) return TESS_OK;
    if (state != ncclInProgress) return nccl_error(cuda, state, what);
    if (!tess_wait_is_over(cuda->context, tess_stopwatch_read(watch, 0))) return TESS_OK;
    return tess_time_out(
        cuda->context, true,
        TESS_FAIL(TESS_ERR_TIMEOUT,
                  "%s: timed out after %g s waiting for the other ranks to connect", what,
                  cuda->context->opts.timeout_seconds));
}

static tess_status accepted(const tess_cuda *cuda, ncclResult_t result, const char *what) {
    return result == ncclSuccess || result == ncclInProgress ? TESS_OK
                                                             : nccl_error(cuda, result, what);
}

tess_status tess_cuda_comm_settle(tess_cuda *cuda, const tess_cuda_comm *comm, ncclResult_t result,
                                  const char *what) {
    const double since = tess_clock_seconds();
    tess_stopwatch watch = {0};
    tess_status status = accepted(cuda, result, what);
    while (status == TESS_OK) {
        bool finished = false;
        status = look(cuda, comm, &watch, what, &finished);
        if (finished) return TESS_OK;
        tess_cuda_pause(cuda, since);
    }
    return tess_context_fail(cuda->context, status);
}

/* Sets `*out` once the communicator has its closer. */
static tess_status prepare(tess_group *group, tess_cuda_comm **out, ncclUniqueId *id) {
    tess_cuda *cuda = group->control.context->impl;
    tess_cuda_comm *comm = NULL;
    TESS_TRY(tess_cuda_wait_collectives(cuda));
    TESS_TRY(TESS_NEW(comm, 1));
    const tess_status status = tess_cuda_closer_start(&comm->closer, cuda->device);
    if (status != TESS_OK) {
        free(comm);
        return status;
    }
    *out = comm;
    TESS_CUDA_TRY(cuda, cudaEventCreateWithFlags(&comm->turn, cudaEventDisableTiming));
    if (group->control.rank > 0) return TESS_OK;
    return accepted(cuda, cuda->nccl.ncclGetUniqueId(id), SET_UP);
}

/* NCCL does not tell the others when it fails on one rank, so they compare notes as they wait. */
static tess_status connect_members(tess_group *group, tess_cuda_comm *comm, ncclUniqueId *id) {
    const tess_control *control = &group->control;
    tess_cuda *cuda = control->context->impl;
    TESS_TRY(tess_control_broadcast(control, id, sizeof *id, 0, SET_UP));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    tess_stopwatch watch = {0};
    const ncclResult_t result = cuda->nccl.ncclCommInitRankConfig(&comm->handle, control->size, *id,
                                                                  control->rank, &config);
    tess_status status = accepted(cuda, result, SET_UP);
    for (;;) {
        bool finished = false;
        if (status == TESS_OK) status = look(cuda, comm, &watch, SET_UP, &finished);
        TESS_TRY(tess_control_agree(control, status, 0, SET_UP));
        /* The first group is the world, so all ranks of the job keep their order in one way. */
        int32_t all[] = {finished, cuda->nccl.orders_launches};
        TESS_TRY(tess_control_all_reduce(control, all, 2, TESS_I32, TESS_MIN, SET_UP));
        cuda->nccl.orders_launches = all[1];
        if (all[0]) return TESS_OK;
        nanosleep(&(struct timespec){.tv_nsec = VOTE_NANOSECONDS}, NULL);
    }
}

/* Aborts the communicator unless it has been closed, and frees it unless that hangs. */
static void discard(tess_cuda *cuda, tess_cuda_comm *comm) {
    tess_cuda_closer_ask(&comm->closer, cuda->nccl.ncclCommAbort, &comm->handle);
    if (!tess_cuda_closer_await(cuda, &comm->closer, TESS_CUDA_GRACE_SECONDS)) return;
    tess_cuda_closer_join(&comm->closer);
    if (comm->turn) cudaEventDestroy(comm->turn);
    free(comm);
}

/* NCCL's refusal does not fail the context, which must carry it to ranks outside the group. */
static tess_status group_create(tess_group *group) {
    tess_cuda *cuda = group->control.context->impl;
    tess_cuda_comm *comm = NULL;
    ncclUniqueId id = {{0}};
    tess_status status = tess_control_agree(&group->control, prepare(group, &comm, &id), 0, SET_UP);
    if (!comm) return status;
    if (status == TESS_OK) status = connect_members(group, comm, &id);
    if (status == TESS_OK) status = tess_cuda_comm_lock(cuda, comm);
    if (status != TESS_OK) {
        discard(cuda, comm);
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
        TESS_TRY(tess_cuda_comm_settle(cuda, comm, result, CLOSING));
    }
    pthread_mutex_lock(&cuda->nccl_lock);
    tess_cuda_closer_ask(&comm->closer, cuda->nccl.ncclCommDestroy, &comm->handle);
    comm->handle = handle;
    comm->borrowed = true;
    pthread_mutex_unlock(&cuda->nccl_lock);
    const double limit = cuda->context->opts.timeout_seconds;
    if (tess_cuda_closer_await(cuda, &comm->closer, limit)) return TESS_OK;
    return tess_context_fail(cuda->context,
                             TESS_FAIL(TESS_ERR_TIMEOUT,
                                       CLOSING ": timed out after %g s waiting for the other ranks",
                                       limit));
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
    for (tess_cuda_comm *comm = cuda->comms; comm; comm = comm->next) {
        tess_cuda_closer_ask(&comm->closer, cuda->nccl.ncclCommAbort, &comm->handle);
    }
    if (locked) pthread_mutex_unlock(&cuda->nccl_lock);
}

void tess_cuda_comms_free(tess_cuda *cuda) {
    while (cuda->comms && !atomic_load(&cuda->stuck)) {
        tess_cuda_comm *comm = cuda->comms;
        cuda->comms = comm->next;
        discard(cuda, comm);
    }
}
