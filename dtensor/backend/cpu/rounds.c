/* Cuts a batch of collectives into rounds. Operations on one route share rounds, so many small ones
 * cost one exchange, and a large one passes through slots that stay in the cache. */
#include "dtensor/backend/cpu/simd.h"
#include "dtensor/backend/cpu/transport.h"

#define MOST_PIECES 256
#define PIECE_ALIGNMENT 16

/* Up to this size every member reduces the whole of an all-reduce, which saves a round. */
#define SMALL_ALL_REDUCE_BYTES 8192

/* An operation is `parts` runs of elements, one for each slot that it sends. A piece is the same
 * range of each run. */
typedef struct piece {
    const tess_collective *op;
    int64_t first, numel;
    size_t slot_offset;
} piece;

typedef struct round_state {
    tess_transport *transport;
    const tess_simd *simd;
    const char *what;
    int32_t rank, size, route;
    int32_t count;
    size_t bytes;
    piece pieces[MOST_PIECES];
} round_state;

/* A range of bytes in the operation's send or receive buffer. */
typedef struct extent {
    size_t offset, bytes;
} extent;

static int32_t route_of(const tess_collective *op) {
    if (op->kind == TESS_BROADCAST) return op->peer;
    if (op->kind == TESS_REDUCE_SCATTER) return TESS_ROUTE_TO_EACH;
    if (op->kind == TESS_ALL_GATHER) return TESS_ROUTE_TO_ALL;
    const bool small = (size_t)op->numel * tess_dtype_bytes(op->dtype) <= SMALL_ALL_REDUCE_BYTES;
    return small ? TESS_ROUTE_TO_ALL : TESS_ROUTE_TO_EACH;
}

/* A large all-reduce is a reduce-scatter and an all-gather, over runs of which the last are short.
 */
static bool is_split(const round_state *r, const tess_collective *op) {
    return op->kind == TESS_ALL_REDUCE && r->route == TESS_ROUTE_TO_EACH;
}

static int64_t run_numel(const round_state *r, const tess_collective *op) {
    return is_split(r, op) ? tess_ceil_div(op->numel, r->size) : op->numel;
}

/* Where the piece lies in run number `run` of a buffer. */
static extent locate(const round_state *r, const piece *p, int32_t run) {
    int64_t begin = run * run_numel(r, p->op) + p->first;
    int64_t end = begin + p->numel;
    if (is_split(r, p->op)) {
        begin = tess_min(begin, p->op->numel);
        end = tess_min(end, p->op->numel);
    }
    const size_t width = tess_dtype_bytes(p->op->dtype);
    return (extent){(size_t)begin * width, (size_t)(end - begin) * width};
}

static void move(const round_state *r, void *dst, const void *src, size_t bytes) {
    if (dst != src) r->simd->copy(dst, src, bytes);
}

static char *send_at(const piece *p, extent at) {
    return (char *)p->op->send + at.offset;
}

static char *recv_at(const piece *p, extent at) {
    return (char *)p->op->recv + at.offset;
}

/* A piece with a round to itself goes straight from and to the caller's buffers. */
static void aim_slots_at_buffers(const round_state *r) {
    tess_transport *transport = r->transport;
    const piece *p = &r->pieces[0];
    if (is_split(r, p->op)) return;
    const bool sends = r->route < 0 || r->route == r->rank;
    for (int32_t peer = 0; peer < r->size; peer++) {
        const extent at = locate(r, p, peer);
        if (r->route == TESS_ROUTE_TO_EACH || (peer == 0 && sends)) {
            transport->out[peer] = send_at(p, at);
        }
        if (p->op->kind == TESS_ALL_GATHER) transport->in[peer] = recv_at(p, at);
    }
    if (r->route >= 0) transport->in[r->route] = recv_at(p, locate(r, p, 0));
}

static void pack(const round_state *r, const piece *p) {
    if (r->route >= 0 && r->route != r->rank) return;
    const bool to_each = r->route == TESS_ROUTE_TO_EACH;
    for (int32_t slot = 0; slot < (to_each ? r->size : 1); slot++) {
        if (to_each && slot == r->rank) continue;
        const extent from = locate(r, p, slot);
        move(r, r->transport->out[slot] + p->slot_offset, send_at(p, from), from.bytes);
    }
    if (p->op->kind == TESS_ALL_GATHER) {
        const extent own = locate(r, p, r->rank);
        move(r, recv_at(p, own), send_at(p, locate(r, p, 0)), own.bytes);
    }
}

static void gather(const round_state *r, const piece *p) {
    for (int32_t peer = 0; peer < r->size; peer++) {
        const extent to = locate(r, p, peer);
        if (peer == r->rank) continue;
        move(r, recv_at(p, to), r->transport->in[peer] + p->slot_offset, to.bytes);
    }
}

static void reduce(const round_state *r, const piece *p) {
    const tess_collective *op = p->op;
    const extent from = locate(r, p, r->route == TESS_ROUTE_TO_EACH ? r->rank : 0);
    const extent to = is_split(r, op) ? from : locate(r, p, 0);
    const void **sources = r->transport->sources;
    for (int32_t peer = 0; peer < r->size; peer++) {
        sources[peer] = r->transport->in[peer] + p->slot_offset;
    }
    sources[r->rank] = send_at(p, from);
    const int64_t numel = (int64_t)(from.bytes / tess_dtype_bytes(op->dtype));
    r->simd->reduce(recv_at(p, to), sources, r->size, op->dtype, op->op, numel);
}

static void unpack(const round_state *r, const piece *p) {
    if (p->op->kind == TESS_ALL_GATHER) {
        gather(r, p);
    } else if (p->op->kind == TESS_BROADCAST) {
        const extent at = locate(r, p, 0);
        const char *from =
            r->route == r->rank ? send_at(p, at) : r->transport->in[r->route] + p->slot_offset;
        move(r, recv_at(p, at), from, at.bytes);
    } else {
        reduce(r, p);
    }
}

/* The second half of split all-reduces: every member hands out the run that it reduced. */
static tess_status share_reduced(const round_state *r) {
    tess_transport *transport = r->transport;
    size_t bytes = 0;
    for (const piece *p = r->pieces; p < r->pieces + r->count; p++) {
        if (is_split(r, p->op)) bytes = p->slot_offset + locate(r, p, 0).bytes;
    }
    if (bytes == 0) return TESS_OK;

    transport->ops->begin(transport, TESS_ROUTE_TO_ALL);
    for (const piece *p = r->pieces; p < r->pieces + r->count; p++) {
        if (!is_split(r, p->op)) continue;
        const extent own = locate(r, p, r->rank);
        move(r, transport->out[0] + p->slot_offset, recv_at(p, own), own.bytes);
    }
    TESS_TRY(transport->ops->exchange(transport, TESS_ROUTE_TO_ALL, bytes, r->what));
    for (const piece *p = r->pieces; p < r->pieces + r->count; p++) {
        if (is_split(r, p->op)) gather(r, p);
    }
    return TESS_OK;
}

static tess_status flush(round_state *r) {
    if (r->count == 0) return TESS_OK;
    tess_transport *transport = r->transport;
    transport->ops->begin(transport, r->route);
    if (r->count == 1 && transport->ops->movable_slots) aim_slots_at_buffers(r);
    for (int32_t i = 0; i < r->count; i++) pack(r, &r->pieces[i]);
    TESS_TRY(transport->ops->exchange(transport, r->route, r->bytes, r->what));
    for (int32_t i = 0; i < r->count; i++) unpack(r, &r->pieces[i]);
    TESS_TRY(share_reduced(r));
    r->count = 0;
    r->bytes = 0;
    return TESS_OK;
}

static tess_status add_operation(round_state *r, const tess_collective *op) {
    const tess_transport *transport = r->transport;
    const size_t slot_bytes =
        r->route == TESS_ROUTE_TO_EACH ? transport->each_slot_bytes : transport->all_slot_bytes;
    const size_t width = tess_dtype_bytes(op->dtype);
    const int64_t total = run_numel(r, op);
    for (int64_t first = 0; first < total;) {
        const size_t offset = (size_t)tess_round_up((int64_t)r->bytes, PIECE_ALIGNMENT);
        if (offset == slot_bytes || r->count == MOST_PIECES) {
            TESS_TRY(flush(r));
            continue;
        }
        const int64_t numel = tess_min(total - first, (int64_t)((slot_bytes - offset) / width));
        r->pieces[r->count++] = (piece){op, first, numel, offset};
        r->bytes = offset + (size_t)numel * width;
        first += numel;
    }
    return TESS_OK;
}

tess_status tess_rounds_run(tess_transport *transport, const tess_collective *batch, int32_t count,
                            const char *what) {
    round_state r; /* no initialiser, which would clear all the pieces */
    r.transport = transport;
    r.simd = tess_simd_best();
    r.what = what;
    r.rank = transport->control->rank;
    r.size = transport->control->size;
    r.count = 0;
    r.bytes = 0;
    for (r.route = TESS_ROUTE_TO_EACH; r.route < r.size;) {
        int32_t next_route = r.size;
        for (int32_t i = 0; i < count; i++) {
            if (tess_direct_takes(transport, &batch[i])) continue;
            const int32_t route = route_of(&batch[i]);
            if (route == r.route) TESS_TRY(add_operation(&r, &batch[i]));
            if (route > r.route && route < next_route) next_route = route;
        }
        TESS_TRY(flush(&r));
        r.route = next_route;
    }
    return tess_direct_run(transport, batch, count, what);
}
