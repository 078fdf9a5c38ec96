/* Members publish their boxes. Each pair then walks the same intersections in the same order, so
 * one all-to-all of packed elements needs no further description. */
#include "shard/state/transfer.h"

#include "dtensor/core/util.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/ops.h>

typedef struct member {
    int64_t held, wanted; /* how many of `boxes` it has, and how many after those it asks for */
    int64_t self_sufficient;
    tess_box boxes[];
} member;

/* Packed elements on their way out or in. Pieces in host memory go through `host`. */
typedef struct staging {
    int64_t *bytes; /* for each member */
    int64_t total_bytes;
    void *device, *host;
} staging;

typedef struct transfer {
    tess_group *group;
    tess_context *context;
    tess_stream *stream;
    int32_t rank, size;
    const tess_sharded_tensor *from, *to;
    tess_dtype dtype; /* of `from`, on every member that has one */
    char *members;    /* one record for each, and last the caller's own to send */
    size_t member_bytes;
    staging out, in;
} transfer;

typedef enum pass { COUNT, PACK, UNPACK } pass;

static bool same_box(const tess_box *a, const tess_box *b) {
    for (int32_t d = 0; d < a->ndim; d++) {
        if (a->start[d] != b->start[d] || a->size[d] != b->size[d]) return false;
        if (a->size[d] > 1 && a->stride[d] != b->stride[d]) return false;
    }
    return a->offset == b->offset;
}

bool tess_state_same_pieces(const tess_sharded_tensor *a, const tess_sharded_tensor *b) {
    if (a->dtype != b->dtype || a->piece_count != b->piece_count) return false;
    for (int64_t i = 0; i < a->piece_count; i++) {
        if (a->pieces[i].data != b->pieces[i].data) return false;
        if (!same_box(&a->pieces[i].box, &b->pieces[i].box)) return false;
    }
    return true;
}

static member *member_at(const transfer *t, int32_t index) {
    return (member *)(t->members + (size_t)index * t->member_bytes);
}

static int64_t count_elements(const tess_sharded_tensor *tensor) {
    int64_t numel = 0;
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        numel += tess_box_numel(&tensor->pieces[i].box);
    }
    return numel;
}

static void describe_self(const transfer *t, member *self) {
    int64_t at_hand = 0;
    self->held = t->from->piece_count;
    self->wanted = tess_state_same_pieces(t->from, t->to) ? 0 : t->to->piece_count;
    for (int64_t i = 0; i < self->held; i++) self->boxes[i] = t->from->pieces[i].box;
    for (int64_t j = 0; j < self->wanted; j++) {
        self->boxes[self->held + j] = t->to->pieces[j].box;
        for (int64_t i = 0; i < self->held; i++) {
            tess_box shared;
            if (tess_box_intersect(&self->boxes[i], &t->to->pieces[j].box, &shared, NULL)) {
                at_hand += tess_box_numel(&shared);
            }
        }
    }
    self->self_sufficient = at_hand == count_elements(t->to);
}

static tess_status publish_boxes(transfer *t) {
    const bool holder = t->from->piece_count > 0;
    /* The largest of a value and of its negative tell whether all holders have the same. */
    double most[3] = {(double)(t->from->piece_count + t->to->piece_count),
                      holder ? (double)t->from->dtype : 0,
                      holder ? -(double)t->from->dtype : -(double)INT32_MAX};
    TESS_TRY(tess_group_host_all_reduce(t->group, most, 3, TESS_MAX));
    if (most[1] > 0 && most[1] != -most[2]) {
        return TESS_FAIL(TESS_ERR_MISMATCH, "it is %s on one rank and %s on another",
                         tess_dtype_name((tess_dtype)most[1]),
                         tess_dtype_name((tess_dtype)-most[2]));
    }
    t->dtype = most[1] > 0 ? (tess_dtype)most[1] : t->to->dtype;
    t->member_bytes = sizeof(member) + (size_t)most[0] * sizeof(tess_box);

    const tess_status status = TESS_NEW(t->members, ((size_t)t->size + 1) * t->member_bytes);
    TESS_TRY(tess_group_agree(t->group, status));
    TESS_TRY(status);
    describe_self(t, member_at(t, t->size));
    return tess_group_host_all_gather(t->group, member_at(t, t->size), t->members, t->member_bytes);
}

/* The same rectangle, contiguous at element `offset` of a staging buffer. */
static tess_box packed_at(const tess_box *box, int64_t offset) {
    tess_box packed = *box;
    int64_t stride = 1;
    packed.offset = offset;
    for (int32_t d = box->ndim - 1; d >= 0; d--) {
        packed.stride[d] = stride;
        stride *= box->size[d];
    }
    return packed;
}

static tess_status pack(const transfer *t, const tess_piece *piece, const tess_box *packed) {
    if (t->from->memory != TESS_MEMORY_DEVICE) {
        return tess_host_copy_box(t->out.host, t->dtype, packed, piece->data, t->dtype,
                                  &piece->box);
    }
    return tess_op_copy_box(t->stream, t->out.device, t->dtype, packed, piece->data, t->dtype,
                            &piece->box);
}

static tess_status unpack(const transfer *t, const tess_piece *piece, const tess_box *packed) {
    if (t->to->memory != TESS_MEMORY_DEVICE) {
        return tess_host_copy_box(piece->data, t->to->dtype, &piece->box, t->in.host, t->dtype,
                                  packed);
    }
    return tess_op_copy_box(t->stream, piece->data, t->to->dtype, &piece->box, t->in.device,
                            t->dtype, packed);
}

/* Visits what `sender` sends to `receiver`, advancing *offset, which counts elements. Receivers
 * take turns among the replicas of a box, which shares out the sending. */
static tess_status walk(const transfer *t, int32_t sender, int32_t receiver, pass what,
                        int64_t *offset) {
    const member *source = member_at(t, sender);
    const member *target = member_at(t, receiver);
    if (target->self_sufficient && sender != receiver) return TESS_OK;
    for (int64_t i = 0; i < source->held; i++) {
        const tess_box *held = &source->boxes[i];
        if (!target->self_sufficient && held->replica != receiver % tess_max(1, held->replicas)) {
            continue;
        }
        for (int64_t j = 0; j < target->wanted; j++) {
            tess_box shared;
            if (!tess_box_intersect(held, &target->boxes[target->held + j], &shared, NULL))
                continue;
            const tess_box packed = packed_at(&shared, *offset);
            if (what == PACK) TESS_TRY(pack(t, &t->from->pieces[i], &packed));
            if (what == UNPACK) TESS_TRY(unpack(t, &t->to->pieces[j], &packed));
            *offset += tess_box_numel(&shared);
        }
    }
    return TESS_OK;
}

static tess_status make_staging(const transfer *t, staging *side, tess_memory memory) {
    const bool sending = side == &t->out;
    TESS_TRY(TESS_NEW(side->bytes, t->size));
    for (int32_t peer = 0; peer < t->size; peer++) {
        int64_t numel = 0;
        TESS_TRY(walk(t, sending ? t->rank : peer, sending ? peer : t->rank, COUNT, &numel));
        side->bytes[peer] = numel * (int64_t)tess_dtype_bytes(t->dtype);
        side->total_bytes += side->bytes[peer];
    }
    const size_t bytes = (size_t)side->total_bytes;
    TESS_TRY(tess_memory_alloc(t->context, TESS_MEMORY_DEVICE, bytes, &side->device));
    if (memory == TESS_MEMORY_DEVICE) return TESS_OK;
    return tess_memory_alloc(t->context, TESS_MEMORY_HOST, bytes, &side->host);
}

static void free_staging(const transfer *t, staging *side) {
    tess_memory_free(t->context, side->device);
    tess_memory_free(t->context, side->host);
    free(side->bytes);
}

static tess_status prepare(transfer *t) {
    TESS_TRY(make_staging(t, &t->out, t->from->memory));
    TESS_TRY(make_staging(t, &t->in, t->to->memory));
    const int64_t wanted = member_at(t, t->rank)->wanted > 0 ? count_elements(t->to) : 0;
    const int64_t found = t->in.total_bytes / (int64_t)tess_dtype_bytes(t->dtype);
    if (found < wanted) {
        return TESS_FAIL(TESS_ERR_MISMATCH,
                         "the ranks' pieces hold only %" PRId64 " of the %" PRId64
                         " elements that this rank needs",
                         found, wanted);
    }

    /* Enqueued work, such as an offloaded optimizer's, may still be using host pieces. */
    TESS_TRY(tess_stream_sync(t->stream));
    int64_t offset = 0;
    for (int32_t peer = 0; peer < t->size; peer++) TESS_TRY(walk(t, t->rank, peer, PACK, &offset));
    if (!t->out.host) return TESS_OK;
    return tess_op_upload(t->stream, t->out.device, t->out.host, (size_t)t->out.total_bytes);
}

static tess_status exchange(const transfer *t) {
    TESS_TRY(tess_group_all_to_all(t->group, t->stream, t->out.device, t->out.bytes, t->in.device,
                                   t->in.bytes, TESS_U8));
    if (t->in.host) {
        TESS_TRY(tess_op_download(t->stream, t->in.host, t->in.device, (size_t)t->in.total_bytes));
    }
    int64_t offset = 0;
    for (int32_t peer = 0; peer < t->size; peer++) {
        TESS_TRY(walk(t, peer, t->rank, UNPACK, &offset));
    }
    return tess_stream_sync(t->stream);
}

tess_status tess_state_transfer(tess_group *group, const tess_sharded_tensor *from,
                                const tess_sharded_tensor *to) {
    const tess_sharded_tensor nothing = {.shape = to->shape, .dtype = to->dtype};
    transfer t = {.group = group,
                  .context = tess_group_context(group),
                  .stream = tess_context_stream(tess_group_context(group)),
                  .rank = tess_group_rank(group),
                  .size = tess_group_size(group),
                  .from = from ? from : &nothing,
                  .to = to};
    tess_status status = publish_boxes(&t);
    if (status == TESS_OK) status = tess_group_agree(group, prepare(&t));
    if (status == TESS_OK) status = exchange(&t);
    free_staging(&t, &t.out);
    free_staging(&t, &t.in);
    free(t.members);
    return status;
}
