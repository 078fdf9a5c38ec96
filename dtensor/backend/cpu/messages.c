/* Everything that goes over MPI: sends and receives, and the transport between hosts.
 *
 * Rounds are point-to-point messages of bytes. MPI's own reductions would choose their order of
 * summation, know no bf16, and could not tell which rank is missing. */
#include "dtensor/backend/cpu/transport.h"

#include <math.h>
#include <sched.h>
#include <time.h>

#define STAGING_BYTES (4 << 20) /* in each direction */
#define SMALLEST_SLOT_BYTES (64 << 10)
#define LARGEST_MESSAGE_BYTES ((size_t)1 << 30)

#define EAGER_SECONDS 2e-3
#define SHORTEST_NAP_SECONDS 10e-6
#define LONGEST_NAP_SECONDS 250e-6

enum { TAG_ROUND, TAG_MESSAGE };

static void abandon(const tess_transport *transport) {
    for (int32_t i = 0; i < 2 * transport->control->size; i++) {
        MPI_Request *request = &transport->requests[i];
        if (*request == MPI_REQUEST_NULL) continue;
        MPI_Cancel(request);
        MPI_Request_free(request);
    }
}

static tess_status time_out(const tess_transport *transport, const char *what) {
    int32_t missing = 0;
    while (transport->requests[missing] == MPI_REQUEST_NULL) missing++;
    return tess_transport_time_out(transport, missing % transport->control->size, what);
}

/* MPI advances only while it is polled. A thread that shares its core with computation naps from
 * the start: after a yield it would not get the core back for a whole time slice. */
static void pause_polling(const tess_transport *transport, double waited_seconds) {
    if (!transport->background && waited_seconds < EAGER_SECONDS) {
        sched_yield();
        return;
    }
    const double seconds = fmin(SHORTEST_NAP_SECONDS + waited_seconds / 8, LONGEST_NAP_SECONDS);
    const struct timespec nap = {.tv_nsec = (long)(seconds * 1e9)};
    nanosleep(&nap, NULL);
}

/* Waits for any request. *index is MPI_UNDEFINED if none is left. */
static tess_status wait_for_any(const tess_transport *transport, int *index, int *received_bytes,
                                const char *what) {
    tess_context *context = transport->control->context;
    const int32_t size = transport->control->size;
    tess_stopwatch watch = {0};
    for (;;) {
        int finished = 0;
        MPI_Status result;
        const int code = MPI_Testany(2 * size, transport->requests, index, &finished, &result);
        TESS_TRY(tess_mpi_check(context, code, what));
        if (finished) {
            if (*index >= 0 && *index < size) MPI_Get_count(&result, MPI_BYTE, received_bytes);
            return TESS_OK;
        }
        TESS_TRY(tess_context_status(context));
        const double waited = tess_stopwatch_read(&watch, LONGEST_NAP_SECONDS);
        if (tess_wait_is_over(context, waited)) return time_out(transport, what);
        pause_polling(transport, waited);
    }
}

static tess_status post(const tess_transport *transport, int32_t index, void *data, size_t bytes,
                        int tag, const char *what) {
    const tess_control *control = transport->control;
    MPI_Request *request = &transport->requests[index];
    const int peer = index % control->size;
    const int code =
        index < control->size
            ? MPI_Irecv(data, (int)bytes, MPI_BYTE, peer, tag, tess_control_comm(control), request)
            : MPI_Isend(data, (int)bytes, MPI_BYTE, peer, tag, tess_control_comm(control), request);
    return tess_mpi_check(control->context, code, what);
}

static tess_status check_size(const tess_transport *transport, int32_t peer, int found_bytes,
                              size_t expected_bytes, const char *what) {
    if ((size_t)found_bytes == expected_bytes) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "%s: rank %d sent %d bytes where %zu were expected", what,
                     transport->group->ranks[peer], found_bytes, expected_bytes);
}

static size_t message_bytes(const tess_collective *op) {
    return (size_t)op->numel * tess_dtype_bytes(op->dtype);
}

/* Posts the next part of the next message that request number `index` is responsible for. */
static tess_status post_next(const tess_transport *transport, const tess_collective *batch,
                             int32_t count, int32_t index, const char *what) {
    const int32_t size = transport->control->size;
    const tess_collective_kind kind = index < size ? TESS_RECV : TESS_SEND;
    tess_message_cursor *cursor = &transport->cursors[index];
    cursor->offset += cursor->bytes;
    for (; cursor->position < count; cursor->position++, cursor->offset = 0) {
        const tess_collective *op = &batch[cursor->position];
        if (op->kind != kind || op->peer != index % size) continue;
        const size_t left = message_bytes(op) - cursor->offset;
        if (left == 0) continue;
        cursor->bytes = left < LARGEST_MESSAGE_BYTES ? left : LARGEST_MESSAGE_BYTES;
        char *data = kind == TESS_RECV ? op->recv : (char *)op->send;
        return post(transport, index, data + cursor->offset, cursor->bytes, TAG_MESSAGE, what);
    }
    return TESS_OK;
}

/* Each direction of each pair has one message in flight, so no batch needs more requests. */
tess_status tess_messages_run(tess_transport *transport, const tess_collective *batch,
                              int32_t count, const char *what) {
    const int32_t size = transport->control->size;
    tess_status status;
    for (int32_t index = 0; index < 2 * size; index++) {
        transport->cursors[index] = (tess_message_cursor){0};
        TESS_TRY_GOTO(post_next(transport, batch, count, index, what));
    }
    for (;;) {
        int index;
        int bytes = 0;
        TESS_TRY_GOTO(wait_for_any(transport, &index, &bytes, what));
        if (index == MPI_UNDEFINED) return TESS_OK;
        if (index < size) {
            TESS_TRY_GOTO(
                check_size(transport, index, bytes, transport->cursors[index].bytes, what));
        }
        TESS_TRY_GOTO(post_next(transport, batch, count, index, what));
    }
cleanup:
    abandon(transport);
    return status;
}

static size_t staging_bytes(const tess_transport *transport) {
    return 2 * (size_t)transport->control->size * transport->each_slot_bytes;
}

static void begin_round(tess_transport *transport, int32_t route) {
    (void)route;
    char *slot = transport->impl;
    for (int32_t peer = 0; peer < transport->control->size; peer++) {
        transport->out[peer] = slot + 2 * (size_t)peer * transport->each_slot_bytes;
        transport->in[peer] = transport->out[peer] + transport->each_slot_bytes;
    }
}

static tess_status wait_for_round(const tess_transport *transport, size_t bytes, const char *what) {
    for (;;) {
        int index;
        int found = 0;
        TESS_TRY(wait_for_any(transport, &index, &found, what));
        if (index == MPI_UNDEFINED) return TESS_OK;
        if (index < transport->control->size) {
            TESS_TRY(check_size(transport, index, found, bytes, what));
        }
    }
}

/* Members start with different peers, so that they do not all send to the same one at once. */
static tess_status exchange_with_all(const tess_transport *transport, bool to_each, size_t bytes,
                                     const char *what) {
    const int32_t rank = transport->control->rank;
    const int32_t size = transport->control->size;
    for (int32_t step = 1; step < size; step++) {
        const int32_t from = (rank + size - step) % size;
        const int32_t to = (rank + step) % size;
        TESS_TRY(post(transport, from, transport->in[from], bytes, TAG_ROUND, what));
        TESS_TRY(
            post(transport, size + to, transport->out[to_each ? to : 0], bytes, TAG_ROUND, what));
    }
    return wait_for_round(transport, bytes, what);
}

/* Down a binary tree, so that no member sends the slot more than twice. */
static tess_status pass_down(const tess_transport *transport, int32_t root, size_t bytes,
                             const char *what) {
    const int32_t size = transport->control->size;
    const int32_t node = (transport->control->rank + size - root) % size;
    char *slot = node == 0 ? transport->out[0] : transport->in[root];
    if (node > 0) {
        TESS_TRY(post(transport, ((node - 1) / 2 + root) % size, slot, bytes, TAG_ROUND, what));
        TESS_TRY(wait_for_round(transport, bytes, what));
    }
    for (int32_t child = 2 * node + 1; child <= 2 * node + 2 && child < size; child++) {
        TESS_TRY(post(transport, size + (child + root) % size, slot, bytes, TAG_ROUND, what));
    }
    return wait_for_round(transport, bytes, what);
}

static tess_status exchange(tess_transport *transport, int32_t route, size_t bytes,
                            const char *what) {
    const tess_status status =
        route >= 0 ? pass_down(transport, route, bytes, what)
                   : exchange_with_all(transport, route == TESS_ROUTE_TO_EACH, bytes, what);
    if (status != TESS_OK) abandon(transport);
    return status;
}

static void destroy(tess_transport *transport) {
    tess_cpu_pages_free(transport->impl, staging_bytes(transport));
}

static const tess_transport_ops message_ops = {
    .begin = begin_round, .exchange = exchange, .destroy = destroy, .movable_slots = true};

tess_status tess_message_transport_create(tess_transport *transport) {
    const int64_t share = STAGING_BYTES / transport->control->size;
    transport->each_slot_bytes = (size_t)tess_round_up(share, SMALLEST_SLOT_BYTES);
    transport->all_slot_bytes = transport->each_slot_bytes;
    TESS_TRY(tess_cpu_pages_alloc(staging_bytes(transport), &transport->impl));
    transport->ops = &message_ops;
    return TESS_OK;
}
