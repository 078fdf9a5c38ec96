#include "dtensor/runtime/runtime.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* MPI counts are ints, so long buffers travel in pieces. */
#define PIECE_BYTES ((size_t)1 << 30)

tess_status tess_mpi_check(tess_context *context, int code, const char *what) {
    if (code == MPI_SUCCESS) return TESS_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, text, &length);
    tess_context_fail(context, TESS_FAIL(TESS_ERR_TRANSPORT, "%s: MPI failed: %s", what, text));
    return TESS_ERR_TRANSPORT;
}

/* MPI advances only while it is polled, so a short wait only yields; a long one sleeps, to leave
 * the core to whatever the late rank is doing. */
static void pause_polling(const tess_context *context, double waited_seconds) {
    if (waited_seconds < (context->oversubscribed ? 5e-4 : 5e-2)) {
        sched_yield();
        return;
    }
    const struct timespec pause = {.tv_nsec = waited_seconds < 0.25 ? 50000 : 500000};
    nanosleep(&pause, NULL);
}

tess_status tess_mpi_wait(tess_context *context, MPI_Request *requests, int count,
                          const char *what) {
    const double limit = context->opts.timeout_seconds;
    tess_stopwatch watch = {0};
    for (int next = 0; next < count;) {
        int done = 0;
        TESS_TRY(
            tess_mpi_check(context, MPI_Test(&requests[next], &done, MPI_STATUS_IGNORE), what));
        if (done) {
            next++;
            continue;
        }
        TESS_TRY(tess_context_status(context));
        const double waited = tess_stopwatch_read(&watch, 0);
        if (tess_wait_is_over(context, waited)) {
            return tess_time_out(
                context, true,
                TESS_FAIL(TESS_ERR_TIMEOUT,
                          "%s: another rank did not arrive within %g s (TESSERA_TIMEOUT)", what,
                          limit));
        }
        pause_polling(context, waited);
    }
    return TESS_OK;
}

/* Completes the request that an MPI call started with result `code`. */
static tess_status finish(const tess_control *control, int code, MPI_Request *request,
                          const char *what) {
    TESS_TRY(tess_mpi_check(control->context, code, what));
    return tess_mpi_wait(control->context, request, 1, what);
}

MPI_Comm tess_control_comm(const tess_control *control) {
    MPI_Comm comm;
    _Static_assert(sizeof comm <= sizeof control->comm, "a control has room for an MPI handle");
    memcpy(&comm, control->comm, sizeof comm);
    return comm;
}

tess_status tess_control_connect(tess_control *control, int code, const MPI_Comm *comm,
                                 const char *what) {
    TESS_TRY(tess_mpi_check(control->context, code, what));
    memcpy(control->comm, comm, sizeof *comm);
    control->connected = true;
    return tess_mpi_check(control->context, MPI_Comm_set_errhandler(*comm, MPI_ERRORS_RETURN),
                          what);
}

tess_status tess_control_duplicate(const tess_control *control, tess_control *out) {
    *out = (tess_control){control->context, control->rank, control->size};
    if (control->size == 1) return TESS_OK;
    /* The agreement brings the time-out that the blocking duplication lacks. */
    const char *what = "duplicating a communicator";
    TESS_TRY(tess_control_agree(control, TESS_OK, 0, what));
    MPI_Comm own;
    return tess_control_connect(out, MPI_Comm_dup(tess_control_comm(control), &own), &own, what);
}

void tess_control_free(tess_control *control) {
    MPI_Comm comm = tess_control_comm(control);
    if (control->connected && !tess_context_failed(control->context)) MPI_Comm_free(&comm);
    control->connected = false;
}

tess_status tess_control_broadcast(const tess_control *control, void *data, size_t bytes,
                                   int32_t root, const char *what) {
    TESS_TRY(tess_context_status(control->context));
    for (size_t at = 0; control->size > 1 && at < bytes; at += PIECE_BYTES) {
        const int count = (int)(bytes - at < PIECE_BYTES ? bytes - at : PIECE_BYTES);
        MPI_Request request;
        const int code = MPI_Ibcast((char *)data + at, count, MPI_BYTE, root,
                                    tess_control_comm(control), &request);
        TESS_TRY(finish(control, code, &request, what));
    }
    return TESS_OK;
}

tess_status tess_control_all_gather(const tess_control *control, const void *send, void *recv,
                                    size_t bytes, const char *what) {
    TESS_TRY(tess_context_status(control->context));
    if (bytes == 0) return TESS_OK;
    memmove((char *)recv + (size_t)control->rank * bytes, send, bytes);
    if (control->size == 1) return TESS_OK;
    if (bytes > PIECE_BYTES / (size_t)control->size) {
        for (int32_t root = 0; root < control->size; root++) {
            char *slot = (char *)recv + (size_t)root * bytes;
            TESS_TRY(tess_control_broadcast(control, slot, bytes, root, what));
        }
        return TESS_OK;
    }
    MPI_Request request;
    const int code = MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, recv, (int)bytes, MPI_BYTE,
                                    tess_control_comm(control), &request);
    return finish(control, code, &request, what);
}

tess_status tess_control_all_reduce(const tess_control *control, void *values, int32_t count,
                                    tess_dtype dtype, tess_reduce_op op, const char *what) {
    TESS_TRY(tess_context_status(control->context));
    if (control->size == 1 || count == 0) return TESS_OK;
    MPI_Datatype types[] = {[TESS_U8] = MPI_UINT8_T,
                            [TESS_I32] = MPI_INT32_T,
                            [TESS_I64] = MPI_INT64_T,
                            [TESS_F64] = MPI_DOUBLE};
    MPI_Op ops[] = {
        [TESS_SUM] = MPI_SUM, [TESS_AVG] = MPI_SUM, [TESS_MAX] = MPI_MAX, [TESS_MIN] = MPI_MIN};
    MPI_Request request;
    const int code = MPI_Iallreduce(MPI_IN_PLACE, values, count, types[dtype], ops[op],
                                    tess_control_comm(control), &request);
    return finish(control, code, &request, what);
}

static tess_status share_failure(const tess_control *control, tess_failure *failure, int32_t first,
                                 const char *what) {
    int32_t failures = failure->status != TESS_OK;
    TESS_TRY(tess_control_all_reduce(control, &failures, 1, TESS_I32, TESS_SUM, what));
    /* A failure that was agreed before keeps the count of the ranks that first met it. */
    if (failure->others == 0 && failure->rank == control->context->control.rank) {
        failure->others = failures - 1;
    }
    TESS_TRY(tess_control_broadcast(control, failure, sizeof *failure, first, what));
    return tess_failure_raise(failure);
}

/* Names what the first member is doing, and what the first member that differs from it is. */
static tess_status share_mismatch(const tess_control *control, uint64_t digest, const char *what) {
    struct call {
        uint64_t digest;
        int64_t rank;
        char what[512];
    } first = {digest, control->context->control.rank, ""}, other;
    snprintf(first.what, sizeof first.what, "%s", what);
    other = first;
    TESS_TRY(tess_control_broadcast(control, &first, sizeof first, 0, what));
    int32_t differing = digest == first.digest ? control->size : control->rank;
    TESS_TRY(tess_control_all_reduce(control, &differing, 1, TESS_I32, TESS_MIN, what));
    TESS_TRY(tess_control_broadcast(control, &other, sizeof other, differing, what));

    tess_failure failure = {.status = TESS_ERR_MISMATCH, .rank = -1};
    if (strcmp(first.what, other.what) == 0) {
        snprintf(failure.text, sizeof failure.text,
                 "%s: rank %" PRId64 " and rank %" PRId64 " passed different arguments", first.what,
                 first.rank, other.rank);
    } else {
        snprintf(failure.text, sizeof failure.text,
                 "ranks disagree: rank %" PRId64 " is at %s, but rank %" PRId64 " is at %s",
                 first.rank, first.what, other.rank, other.what);
    }
    return tess_failure_raise(&failure);
}

tess_status tess_control_vote(const tess_control *control, tess_status status, uint64_t digest,
                              const char *what) {
    if (control->size == 1)
        return status != TESS_OK ? status : tess_context_status(control->context);
    tess_failure failure = {0};
    if (status != TESS_OK) tess_failure_capture(&failure, status);
    /* 62 bits, since some MPIs take the minimum of unsigned values as if they were signed. */
    const int64_t mine = (int64_t)(tess_digest_string(digest, what) >> 2);
    int64_t least[] = {status != TESS_OK ? control->rank : control->size, mine, -mine};
    TESS_TRY(tess_control_all_reduce(control, least, 3, TESS_I64, TESS_MIN, what));
    if (least[0] < control->size) return share_failure(control, &failure, (int32_t)least[0], what);
    return least[1] == -least[2] ? TESS_OK : share_mismatch(control, (uint64_t)mine, what);
}

/* Moves `bytes` from this rank to `peer`, or from `peer` into `data`. */
static tess_status transfer(const tess_control *control, bool sending, void *data, size_t bytes,
                            int32_t peer, const char *what) {
    for (size_t at = 0; at < bytes; at += PIECE_BYTES) {
        const int count = (int)(bytes - at < PIECE_BYTES ? bytes - at : PIECE_BYTES);
        char *piece = (char *)data + at;
        MPI_Request request;
        const int code =
            sending
                ? MPI_Isend(piece, count, MPI_BYTE, peer, 0, tess_control_comm(control), &request)
                : MPI_Irecv(piece, count, MPI_BYTE, peer, 0, tess_control_comm(control), &request);
        TESS_TRY(finish(control, code, &request, what));
    }
    return TESS_OK;
}

tess_status tess_control_gather(const tess_control *control, const void *send, size_t bytes,
                                int32_t root, void **data, size_t **offsets, const char *what) {
    size_t *starts = NULL;
    char *all = NULL;
    tess_status status = TESS_OK;
    *data = NULL;
    *offsets = NULL;
    TESS_TRY_GOTO(tess_control_agree(control, TESS_NEW(starts, control->size + 1), 0, what));
    TESS_TRY_GOTO(tess_control_all_gather(control, &bytes, starts + 1, sizeof bytes, what));
    for (int32_t i = 0; i < control->size; i++) starts[i + 1] += starts[i];
    if (control->rank == root) status = TESS_NEW(all, starts[control->size]);
    TESS_TRY_GOTO(tess_control_agree(control, status, 0, what));
    if (control->rank != root) {
        status = transfer(control, true, (void *)send, bytes, root, what);
        goto cleanup;
    }
    if (bytes) memcpy(all + starts[root], send, bytes);
    for (int32_t i = 0; i < control->size; i++) {
        if (i == root) continue;
        TESS_TRY_GOTO(
            transfer(control, false, all + starts[i], starts[i + 1] - starts[i], i, what));
    }
    *data = all;
    *offsets = starts;
    return TESS_OK;
cleanup:
    free(all);
    free(starts);
    return status;
}
