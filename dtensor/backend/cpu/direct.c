/* Large collectives within a host, where the kernel lets ranks read each other's memory. Data is
 * copied once instead of twice, and a whole batch waits for its peers two or three times.
 *
 * Rounds carry only addresses. The reductions are those of rounds.c, in the same order. */
#include "dtensor/backend/cpu/simd.h"
#include "dtensor/backend/cpu/transport.h"

/* A shorter read does not repay its system call. */
#define SMALLEST_READ_BYTES (32 << 10)
#define MOST_OPERATIONS 128

/* What a member says of one operation. */
typedef struct offer {
    const char *address;
    uint64_t signature;
} offer;

typedef struct direct_batch {
    tess_transport *transport;
    const char *what;
    int32_t count;
    const tess_collective *ops[MOST_OPERATIONS];
} direct_batch;

bool tess_direct_takes(const tess_transport *transport, const tess_collective *op) {
    const int64_t runs = op->kind == TESS_ALL_REDUCE ? transport->control->size : 1;
    const int64_t run_bytes = op->numel / runs * (int64_t)tess_dtype_bytes(op->dtype);
    return transport->read && run_bytes >= SMALLEST_READ_BYTES;
}

static uint64_t signature_of(const tess_collective *op) {
    return (uint64_t)op->numel * tess_dtype_bytes(op->dtype) * 8 + op->kind;
}

static const offer *offer_from(const direct_batch *b, int32_t peer, int32_t index) {
    return (const offer *)b->transport->in[peer] + index;
}

/* Tells everybody where this member's inputs are, or else its outputs. */
static tess_status exchange_offers(const direct_batch *b, bool outputs) {
    tess_transport *transport = b->transport;
    transport->ops->begin(transport, TESS_ROUTE_OFFERS);
    offer *own = (offer *)transport->out[0];
    for (int32_t i = 0; i < b->count; i++) {
        own[i] = (offer){outputs ? b->ops[i]->recv : b->ops[i]->send, signature_of(b->ops[i])};
    }
    const size_t bytes = (size_t)b->count * sizeof *own;
    TESS_TRY(transport->ops->exchange(transport, TESS_ROUTE_OFFERS, bytes, b->what));
    for (int32_t peer = 0; peer < transport->control->size; peer++) {
        for (int32_t i = 0; peer != transport->control->rank && i < b->count; i++) {
            if (offer_from(b, peer, i)->signature == signature_of(b->ops[i])) continue;
            return tess_transport_mismatch(transport, peer, b->what);
        }
    }
    return TESS_OK;
}

/* Copies elements of the buffer that `peer` offered for operation `index`. */
static tess_status fetch(const direct_batch *b, int32_t index, int32_t peer, tess_span from,
                         void *dst) {
    const tess_collective *op = b->ops[index];
    const size_t bytes = (size_t)(from.end - from.begin) * tess_dtype_bytes(op->dtype);
    if (peer != b->transport->control->rank) {
        const void *src = tess_element(offer_from(b, peer, index)->address, op->dtype, from.begin);
        return b->transport->read(b->transport, peer, dst, src, bytes, b->what);
    }
    const void *src = tess_element(op->send, op->dtype, from.begin);
    if (dst != src) tess_simd_best()->copy(dst, src, bytes);
    return TESS_OK;
}

/* Reduces a range of all members' inputs into `dst`, through lanes that stay in the cache. */
static tess_status reduce_range(const direct_batch *b, int32_t index, tess_span range, void *dst) {
    const tess_transport *transport = b->transport;
    const tess_collective *op = b->ops[index];
    const int32_t size = transport->control->size;
    const int64_t step = (int64_t)(transport->each_lane_bytes / tess_dtype_bytes(op->dtype));
    for (int64_t first = range.begin; first < range.end; first += step) {
        const tess_span piece = {first, tess_min(first + step, range.end)};
        char *lane = transport->read_lanes;
        for (int32_t peer = 0; peer < size; peer++) {
            if (peer == transport->control->rank) {
                transport->sources[peer] = tess_element(op->send, op->dtype, first);
                continue;
            }
            TESS_TRY(fetch(b, index, peer, piece, lane));
            transport->sources[peer] = lane;
            lane += transport->each_lane_bytes;
        }
        tess_simd_best()->reduce(tess_element(dst, op->dtype, first - range.begin),
                                 transport->sources, size, op->dtype, op->op, piece.end - first);
    }
    return TESS_OK;
}

/* The run of an operation that `member` contributes or reduces, within the whole. */
static tess_span run_of(const tess_collective *op, int32_t size, int32_t member) {
    if (op->kind == TESS_ALL_REDUCE) return tess_chunk(op->numel, size, member);
    return (tess_span){member * op->numel, (member + 1) * op->numel};
}

/* An all-gather, or the second half of an all-reduce. Each member starts with a different peer. */
static tess_status gather_runs(const direct_batch *b, int32_t index) {
    const tess_control *control = b->transport->control;
    const tess_collective *op = b->ops[index];
    const bool reduced = op->kind == TESS_ALL_REDUCE;
    for (int32_t step = reduced ? 1 : 0; step < control->size; step++) {
        const int32_t peer = (control->rank + step) % control->size;
        const tess_span run = run_of(op, control->size, peer);
        TESS_TRY(fetch(b, index, peer, reduced ? run : (tess_span){0, op->numel},
                       tess_element(op->recv, op->dtype, run.begin)));
    }
    return TESS_OK;
}

static tess_status read_inputs(const direct_batch *b, int32_t index) {
    const tess_control *control = b->transport->control;
    const tess_collective *op = b->ops[index];
    const tess_span own = run_of(op, control->size, control->rank);
    switch (op->kind) {
    case TESS_ALL_GATHER: return gather_runs(b, index);
    case TESS_BROADCAST: return fetch(b, index, op->peer, (tess_span){0, op->numel}, op->recv);
    case TESS_REDUCE_SCATTER: return reduce_range(b, index, own, op->recv);
    default: return reduce_range(b, index, own, tess_element(op->recv, op->dtype, own.begin));
    }
}

static tess_status flush(direct_batch *b) {
    if (b->count == 0) return TESS_OK;
    bool all_reduces = false;
    TESS_TRY(exchange_offers(b, false));
    for (int32_t i = 0; i < b->count; i++) {
        TESS_TRY(read_inputs(b, i));
        all_reduces |= b->ops[i]->kind == TESS_ALL_REDUCE;
    }
    if (all_reduces) TESS_TRY(exchange_offers(b, true));
    for (int32_t i = 0; i < b->count; i++) {
        if (b->ops[i]->kind == TESS_ALL_REDUCE) TESS_TRY(gather_runs(b, i));
    }
    /* Nobody may touch its buffers again until everybody has read them. */
    b->count = 0;
    return exchange_offers(b, false);
}

tess_status tess_direct_run(tess_transport *transport, const tess_collective *batch, int32_t count,
                            const char *what) {
    direct_batch b = {.transport = transport, .what = what};
    for (int32_t i = 0; i < count; i++) {
        if (tess_direct_takes(transport, &batch[i])) b.ops[b.count++] = &batch[i];
        if (b.count == MOST_OPERATIONS) TESS_TRY(flush(&b));
    }
    return flush(&b);
}
