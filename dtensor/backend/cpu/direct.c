/* All-gathers that read straight from the peers' memory, where the kernel allows it. Rounds carry
 * only the addresses, so data is copied once instead of twice.
 *
 * That pays while the data fits the cache. Larger gathers, reductions, and ranks that share cores
 * were measured to be as fast or faster through the window. */
#include "dtensor/backend/cpu/transport.h"

#include <string.h>

#define SMALLEST_READ_BYTES (32 << 10)
#define LARGEST_READ_BYTES (4 << 20)
#define MOST_GATHERS 128

/* What a member says of its part of one gather. */
typedef struct offer {
    const void *address;
    size_t bytes;
} offer;

static size_t part_bytes(const tess_collective *op) {
    return (size_t)op->numel * tess_dtype_bytes(op->dtype);
}

bool tess_direct_takes(const tess_transport *transport, const tess_collective *op) {
    return transport->read && op->kind == TESS_ALL_GATHER &&
           part_bytes(op) >= SMALLEST_READ_BYTES && part_bytes(op) <= LARGEST_READ_BYTES;
}

/* Each member starts with a different peer. */
static tess_status gather(const tess_transport *transport, const tess_collective *op, int32_t index,
                          const char *what) {
    const tess_control *control = transport->control;
    const size_t bytes = part_bytes(op);
    char *own = (char *)op->recv + (size_t)control->rank * bytes;
    if (own != op->send) memcpy(own, op->send, bytes);
    for (int32_t step = 1; step < control->size; step++) {
        const int32_t peer = (control->rank + step) % control->size;
        const offer *theirs = (const offer *)transport->in[peer] + index;
        if (theirs->bytes != bytes) return tess_transport_mismatch(transport, peer, what);
        char *slot = (char *)op->recv + (size_t)peer * bytes;
        TESS_TRY(transport->read(transport, peer, slot, theirs->address, bytes, what));
    }
    return TESS_OK;
}

static tess_status run_gathers(tess_transport *transport, const tess_collective *const *ops,
                               int32_t count, const char *what) {
    transport->ops->begin(transport, TESS_ROUTE_OFFERS);
    offer *own = (offer *)transport->out[0];
    for (int32_t i = 0; i < count; i++) own[i] = (offer){ops[i]->send, part_bytes(ops[i])};
    const size_t bytes = (size_t)count * sizeof *own;
    TESS_TRY(transport->ops->exchange(transport, TESS_ROUTE_OFFERS, bytes, what));
    for (int32_t i = 0; i < count; i++) TESS_TRY(gather(transport, ops[i], i, what));

    /* Nobody may touch its buffers again until everybody has read them. */
    transport->ops->begin(transport, TESS_ROUTE_OFFERS);
    return transport->ops->exchange(transport, TESS_ROUTE_OFFERS, 0, what);
}

tess_status tess_direct_run(tess_transport *transport, const tess_collective *batch, int32_t count,
                            const char *what) {
    const tess_collective *ops[MOST_GATHERS];
    int32_t taken = 0;
    for (int32_t i = 0; i < count; i++) {
        if (tess_direct_takes(transport, &batch[i])) ops[taken++] = &batch[i];
        if (taken == MOST_GATHERS || (taken > 0 && i == count - 1)) {
            TESS_TRY(run_gathers(transport, ops, taken, what));
            taken = 0;
        }
    }
    return TESS_OK;
}
