/* The general step of a redistribution: each rank keeps what it has of its new shard, and receives
 * every other element once, from one of its holders.
 *
 * A message is one rectangle in row-major order. Sender and receiver list a pair's rectangles with
 * the same code, so their messages match. A rectangle that is contiguous in device memory travels
 * from or to where it lies; any other goes through scratch. */
#include "dtensor/tensor/program.h"

#include <stdlib.h>
#include <string.h>

/* A rectangle that is already in scratch, so that it is packed once for all its receivers. */
typedef struct packed_list {
    tess_box *boxes;
    size_t count, capacity;
} packed_list;

/* The overlap of one box of a sender with one box of a receiver. */
typedef struct route {
    tess_redistribution *plan;
    const tess_exchange *exchange;
    packed_list *packed;
    int32_t sender, receiver;
    tess_shard kept; /* what the receiver has already */
    const tess_box *held, *wanted;
} route;

/* `rectangle` as it lies in this rank's source buffer. */
static tess_box in_source(const route *way, const tess_box *rectangle) {
    tess_box box;
    tess_box_intersect(way->held, rectangle, &box, NULL);
    box.offset += way->exchange->source.offset;
    return box;
}

static tess_box in_target(const route *way, const tess_box *rectangle) {
    tess_box box;
    tess_box_intersect(way->wanted, rectangle, &box, NULL);
    return box;
}

static tess_status pack(const route *way, const tess_box *box, tess_place *place) {
    packed_list *packed = way->packed;
    const size_t bytes = (size_t)box->ndim * sizeof(int64_t);
    for (size_t i = 0; i < packed->count; i++) {
        const tess_box *earlier = &packed->boxes[i];
        if (memcmp(earlier->start, box->start, bytes) == 0 &&
            memcmp(earlier->size, box->size, bytes) == 0) {
            *place = (tess_place){TESS_BUFFER_SCRATCH, earlier->offset};
            return TESS_OK;
        }
    }
    TESS_TRY(TESS_RESERVE(packed->boxes, packed->capacity, packed->count + 1));
    *place = tess_program_reserve(way->plan, tess_box_numel(box));
    tess_box *staged = &packed->boxes[packed->count++];
    *staged = tess_box_packed(box, place->offset);
    return tess_program_copy(way->plan, &way->plan->packs, place->buffer, staged,
                             way->exchange->source.buffer, box);
}

static tess_status add_send(const route *way, const tess_box *rectangle) {
    const tess_box box = in_source(way, rectangle);
    tess_transfer send = {.kind = TESS_SEND,
                          .peer = way->receiver,
                          .send = {way->exchange->source.buffer, box.offset},
                          .numel = tess_box_numel(&box)};
    if (!tess_box_is_packed(&box) || !tess_program_on_device(way->plan, send.send.buffer)) {
        TESS_TRY(pack(way, &box, &send.send));
    }
    return tess_program_transfer(&way->plan->exchange, send);
}

static tess_status add_receive(const route *way, const tess_box *rectangle) {
    tess_redistribution *plan = way->plan;
    const tess_box box = in_target(way, rectangle);
    tess_transfer receive = {.kind = TESS_RECV,
                             .peer = way->sender,
                             .recv = {TESS_BUFFER_TARGET, box.offset},
                             .numel = tess_box_numel(&box)};
    if (!tess_box_is_packed(&box) || !tess_program_on_device(plan, TESS_BUFFER_TARGET)) {
        receive.recv = tess_program_reserve(plan, receive.numel);
        const tess_box staged = tess_box_packed(&box, receive.recv.offset);
        TESS_TRY(tess_program_copy(plan, &plan->unpacks, TESS_BUFFER_TARGET, &box,
                                   TESS_BUFFER_SCRATCH, &staged));
    }
    return tess_program_transfer(&plan->exchange, receive);
}

/* Adds messages for `rest`, less the receiver's own boxes from number `next` on. */
static tess_status add_lacking(const route *way, tess_box rest, int32_t next) {
    tess_box hole;
    while (next < way->kept.count &&
           !tess_box_intersect(&rest, &way->kept.boxes[next], &hole, NULL)) {
        next++;
    }
    if (next == way->kept.count) {
        return way->sender == way->exchange->me ? add_send(way, &rest) : add_receive(way, &rest);
    }
    /* Peel off the slabs on both sides of the hole, one dimension at a time. */
    for (int d = 0; d < rest.ndim; d++) {
        const tess_span slabs[] = {{rest.start[d], hole.start[d]},
                                   {hole.start[d] + hole.size[d], rest.start[d] + rest.size[d]}};
        for (size_t side = 0; side < TESS_COUNT_OF(slabs); side++) {
            rest.start[d] = slabs[side].begin;
            rest.size[d] = slabs[side].end - slabs[side].begin;
            if (rest.size[d] > 0) TESS_TRY(add_lacking(way, rest, next + 1));
        }
        rest.start[d] = hole.start[d];
        rest.size[d] = hole.size[d];
    }
    return TESS_OK;
}

/* Whether the receiver takes from this replica. It prefers the replica number that it has itself,
 * which keeps traffic within one copy of the tensor. */
static bool is_chosen(const route *way) {
    const int32_t replicas = way->held->replicas;
    if (replicas <= 1) return true;
    for (int32_t i = 0; i < way->kept.count; i++) {
        const tess_box *own = &way->kept.boxes[i];
        if (own->replicas == replicas) return way->held->replica == own->replica;
    }
    return way->held->replica == way->receiver % replicas;
}

static tess_status add_local_copy(const route *way, const tess_box *rectangle) {
    const tess_buffer source = way->exchange->source.buffer;
    if (source == TESS_BUFFER_TARGET) return TESS_OK; /* a reduction has put it there */
    const tess_box dst = in_target(way, rectangle), src = in_source(way, rectangle);
    return tess_program_copy(way->plan, &way->plan->packs, TESS_BUFFER_TARGET, &dst, source, &src);
}

static tess_status add_pair(route way, int32_t sender, int32_t receiver) {
    const tess_shard held = tess_shards_at(way.exchange->held, sender);
    const tess_shard wanted = tess_shards_at(way.exchange->wanted, receiver);
    way.sender = sender;
    way.receiver = receiver;
    way.kept = tess_shards_at(way.exchange->held, receiver);
    for (int32_t i = 0; i < held.count; i++) {
        way.held = &held.boxes[i];
        if (sender != receiver && !is_chosen(&way)) continue;
        for (int32_t j = 0; j < wanted.count; j++) {
            way.wanted = &wanted.boxes[j];
            tess_box shared;
            if (!tess_box_intersect(way.held, way.wanted, &shared, NULL)) continue;
            TESS_TRY(sender == receiver ? add_local_copy(&way, &shared)
                                        : add_lacking(&way, shared, 0));
        }
    }
    return TESS_OK;
}

static bool any_rank_lacks(const tess_exchange *exchange) {
    for (int32_t rank = 0; rank < exchange->held->count; rank++) {
        const tess_shard wanted = tess_shards_at(exchange->wanted, rank);
        if (tess_shard_overlap(tess_shards_at(exchange->held, rank), wanted) < wanted.numel) {
            return true;
        }
    }
    return false;
}

static tess_status add_messages(tess_redistribution *plan, const tess_exchange *exchange) {
    packed_list packed = {0};
    const route way = {.plan = plan, .exchange = exchange, .packed = &packed};
    const int32_t me = exchange->me;
    TESS_TRY(add_pair(way, me, me));
    if (!any_rank_lacks(exchange)) return TESS_OK;

    tess_status status = TESS_OK;
    plan->exchange.axes = (1U << exchange->mesh->ndim) - 1;
    const int64_t slice = tess_axes_index(exchange->mesh, exchange->fixed_axes, me);
    for (int32_t peer = 0; peer < exchange->held->count; peer++) {
        if (peer == me || tess_axes_index(exchange->mesh, exchange->fixed_axes, peer) != slice)
            continue;
        TESS_TRY_GOTO(add_pair(way, me, peer));
        TESS_TRY_GOTO(add_pair(way, peer, me));
    }
cleanup:
    free(packed.boxes);
    return status;
}

static tess_status add_stage(tess_redistribution *plan, tess_exchange exchange, int64_t stage) {
    tess_status status = TESS_OK;
    tess_shards stretches = {0};
    for (int32_t rank = 0; rank < exchange.wanted->count; rank++) {
        const tess_shard wanted = tess_shards_at(exchange.wanted, rank);
        const tess_span span = tess_chunk(wanted.numel, exchange.stages, stage);
        TESS_TRY_GOTO(tess_shards_add_stretch(&stretches, wanted, span, span.begin));
    }
    exchange.wanted = &stretches;
    TESS_TRY_GOTO(add_messages(plan, &exchange));
    status = tess_program_end_stage(plan);
cleanup:
    tess_shards_free(&stretches);
    return status;
}

tess_status tess_plan_exchange(tess_redistribution *plan, const tess_exchange *exchange) {
    const int64_t kept_by_reductions = plan->scratch_used;
    for (int64_t stage = 0; stage < exchange->stages; stage++) {
        plan->scratch_used = kept_by_reductions;
        TESS_TRY(add_stage(plan, *exchange, stage));
    }
    return TESS_OK;
}
