/* From whole gradients to the gradient shard: reduce-scatter, all-reduce and hook, offload. Each
 * stage has its stream and follows the one before it. Collectives only sum. The divisor is left in
 * grads.scale for the optimizer, so that it costs no pass over memory. */
#include "shard/fsdp/internal.h"

static int32_t data_ranks(const tess_unit *unit) {
    return unit->plan.shards * unit->plan.replicas;
}

/* Sums in f16 overflow easily, so their inputs are first divided by a power of two near the square
 * root of their number. */
static double predivisor(const tess_unit *unit) {
    int64_t factor = 1;
    while (unit->plan.policy.reduce_dtype == TESS_F16 && factor * factor < data_ranks(unit))
        factor *= 2;
    return (double)factor;
}

double tess_grads_scale(const tess_unit *unit) {
    return predivisor(unit) / (unit->grads.divisor != 0 ? unit->grads.divisor : data_ranks(unit));
}

static bool has_all_reduce(const tess_unit *unit) {
    return unit->plan.replicas > 1 || unit->plan.hooked;
}

/* A buffer laid out like the gradient shard, in which the ranks' sum is formed. */
typedef struct sum_buffer {
    void *data;
    tess_dtype dtype;
    bool in_slot; /* it lies in the gradient slot, which must then be kept */
} sum_buffer;

static tess_status convert(tess_stream *stream, tess_memory memory, void *dst, tess_dtype dst_dtype,
                           const void *src, tess_dtype src_dtype, int64_t numel, bool add) {
    const tess_cast_args cast = {dst, src, dst_dtype, src_dtype, numel, 1.0, NULL, add};
    return tess_kernels(stream, memory)->cast(stream, &cast);
}

static const tess_segment *segment_at(const tess_unit_plan *plan, int32_t index) {
    return index < plan->trainable_segments ? &plan->segments[index] : &plan->flags;
}

static tess_status reduce_scatter(tess_unit *unit, tess_stream *stream, const sum_buffer *sum,
                                  bool add) {
    const tess_unit_plan *plan = &unit->plan;
    const tess_dtype dtype = plan->policy.reduce_dtype;
    void *whole = unit->grads.whole;
    if (predivisor(unit) != 1)
        TESS_TRY(tess_op_cast(stream, whole, dtype, whole, dtype, plan->grads.whole,
                              1 / predivisor(unit)));
    if (plan->shards == 1)
        return sum->data == whole ? TESS_OK
                                  : convert(stream, TESS_MEMORY_DEVICE, sum->data, sum->dtype,
                                            whole, dtype, plan->grads.shard, add);

    /* With nothing to add or convert, the collective delivers straight into the sum. */
    const bool in_place = add || sum->dtype != dtype;
    const int32_t count = plan->trainable_segments + 1;
    tess_collective *batch = unit->root->arena->batch;
    for (int32_t i = 0; i < count; i++) {
        const tess_segment *segment = segment_at(plan, i);
        void *wire = tess_element(whole, dtype, tess_segment_wire(segment, &plan->grads));
        void *piece =
            in_place ? tess_element(wire, dtype, segment->length * tess_rank_in(unit->shard_group))
                     : tess_element(sum->data, dtype, segment->shard_offset);
        batch[i] = (tess_collective){TESS_REDUCE_SCATTER, dtype, TESS_SUM, 0, wire, piece,
                                     segment->length};
    }
    TESS_TRY(tess_unit_pack(unit, stream, whole));
    TESS_TRY(tess_unit_communicate(unit, unit->shard_group, stream, batch, count));
    for (int32_t i = 0; i < count && in_place; i++)
        TESS_TRY(convert(stream, TESS_MEMORY_DEVICE,
                         tess_element(sum->data, sum->dtype, segment_at(plan, i)->shard_offset),
                         sum->dtype, batch[i].recv, dtype, batch[i].numel, add));
    return TESS_OK;
}

static tess_status scatter(tess_unit *unit, tess_stream **stream, const sum_buffer *sum) {
    const tess_unit_plan *plan = &unit->plan;
    tess_grads *grads = &unit->grads;
    TESS_TRY(tess_grads_seal(unit));
    if (tess_unit_plan_direct(plan)) return TESS_OK;

    if (!tess_unit_plan_local(plan) || has_all_reduce(unit))
        TESS_TRY(tess_unit_switch(unit, stream, TESS_QUEUE_REDUCE));
    /* Note [Two reductions of one unit]
     * Between micro-batches the compute stream need not have waited for the unit's previous
     * reduction, whose later stages may still be using the sum on their own streams. */
    if (grads->in_flight) TESS_TRY(tess_stream_wait(*stream, grads->in_flight));

    const bool add = tess_grads_have(unit, TESS_GRADS_PARTIAL) ||
                     (!tess_unit_plan_staged(plan) && tess_grads_continue(unit));
    tess_stream_range_begin(*stream, "reduce", unit->name);
    const tess_status status = reduce_scatter(unit, *stream, sum, add);
    tess_stream_range_end(*stream);
    TESS_TRY(status);
    return sum->in_slot ? TESS_OK : tess_grads_return_slot(unit, *stream);
}

static tess_status run_hook(tess_unit *unit, tess_stream *stream, const sum_buffer *sum) {
    const tess_grads *grads = &unit->grads;
    const tess_tensor shard = {sum->data, sum->dtype, TESS_MEMORY_DEVICE,
                               TESS_SHAPE(unit->plan.grads.shard)};
    tess_stream *own = grads->hook_stream ? grads->hook_stream : stream;
    TESS_TRY(tess_arena_follow(unit->root->arena, own, stream));
    const tess_status status = grads->hook(grads->hook_user, unit, own, &shard);
    TESS_TRY(tess_error_wrap(status, "the all-reduce hook of unit '%s'", unit->name));
    return tess_arena_follow(unit->root->arena, stream, own);
}

static tess_status all_reduce(tess_unit *unit, tess_stream **stream, const sum_buffer *sum) {
    TESS_TRY(tess_unit_switch(unit, stream, TESS_QUEUE_REPLICATE));
    const tess_collective replicate = {
        TESS_ALL_REDUCE, sum->dtype, TESS_SUM, 0, sum->data, sum->data, unit->plan.grads.shard};
    tess_status status = TESS_OK;
    tess_stream_range_begin(*stream, "replicate", unit->name);
    if (unit->plan.replicas > 1)
        status = tess_unit_communicate(unit, unit->replicate_group, *stream, &replicate, 1);
    if (status == TESS_OK && unit->plan.hooked) status = run_hook(unit, *stream, sum);
    tess_stream_range_end(*stream);
    return status;
}

/* Note [One bounce buffer]
 * Every unit's offload runs on one stream, the host's addition included, so each is done with the
 * arena's pinned buffer before the next fills it. */
static tess_status offload(const tess_unit *unit, tess_stream *stream, const sum_buffer *sum) {
    const tess_grads *grads = &unit->grads;
    const int64_t numel = unit->plan.grads.shard;
    const size_t bytes = (size_t)numel * tess_dtype_bytes(sum->dtype);
    if (!tess_grads_have(unit, TESS_GRADS_REDUCED) && sum->dtype == TESS_F32)
        return tess_op_copy(stream, grads->shard, sum->data, bytes);
    void *bounce = unit->root->arena->bounce.data;
    TESS_TRY(tess_op_copy(stream, bounce, sum->data, bytes));
    return convert(stream, unit->plan.policy.memory, grads->shard, TESS_F32, bounce, sum->dtype,
                   numel, tess_grads_have(unit, TESS_GRADS_REDUCED));
}

/* Moves a staged sum into the shard. */
static tess_status deliver(const tess_unit *unit, tess_stream **stream, const sum_buffer *sum) {
    if (!tess_unit_plan_offloaded(&unit->plan))
        return convert(*stream, TESS_MEMORY_DEVICE, unit->grads.shard, TESS_F32, sum->data,
                       sum->dtype, unit->plan.grads.shard,
                       tess_grads_have(unit, TESS_GRADS_REDUCED));
    TESS_TRY(tess_unit_switch(unit, stream, TESS_QUEUE_OFFLOAD));
    tess_stream_range_begin(*stream, "offload", unit->name);
    const tess_status status = offload(unit, *stream, sum);
    tess_stream_range_end(*stream);
    return status;
}

/* `lasting`: the sum outlives this backward pass. */
static tess_status find_sum(tess_unit *unit, bool lasting, sum_buffer *sum) {
    const tess_unit_plan *plan = &unit->plan;
    const tess_dtype dtype = plan->policy.reduce_dtype;
    tess_grads *grads = &unit->grads;
    if (!tess_unit_plan_staged(plan)) {
        *sum = (sum_buffer){grads->shard, TESS_F32, false};
    } else if (lasting) {
        const int64_t bytes = plan->grads.shard * (int64_t)tess_dtype_bytes(dtype);
        if (!grads->stage.reserved) TESS_TRY(tess_unit_grow(unit, &grads->stage, bytes));
        *sum = (sum_buffer){grads->stage.data, dtype, false};
    } else {
        const int64_t offset = plan->shards == 1 ? 0 : plan->grads.whole + plan->grads.scratch;
        *sum = (sum_buffer){tess_element(grads->whole, dtype, offset), dtype, true};
    }
    return TESS_OK;
}

tess_status tess_grads_reduce(tess_unit *unit) {
    tess_grads *grads = &unit->grads;
    const bool hold_back = grads->sync == TESS_SYNC_SHARDS &&
                           (has_all_reduce(unit) || unit->plan.policy.reduce_dtype == TESS_F64);
    if (!tess_grads_held_back(unit) || grads->sync == TESS_SYNC_NONE ||
        (hold_back &&
         (!tess_grads_have(unit, TESS_GRADS_UNSHARDED) || tess_unit_plan_direct(&unit->plan))))
        return TESS_OK;

    sum_buffer sum;
    tess_stream *const compute = tess_unit_compute(unit);
    tess_stream *stream = compute;
    TESS_TRY(find_sum(unit, hold_back || tess_grads_have(unit, TESS_GRADS_PARTIAL), &sum));
    TESS_TRY(tess_grads_rescale(unit, tess_grads_scale(unit)));
    grads->scale = tess_grads_scale(unit);
    if (tess_grads_have(unit, TESS_GRADS_UNSHARDED))
        TESS_TRY(scatter(unit, &stream, &sum));
    else /* the unit sat out the last micro-batch, and only its all-reduce is left */
        TESS_TRY(tess_unit_switch(unit, &stream, TESS_QUEUE_REDUCE));

    if (!hold_back) {
        if (has_all_reduce(unit)) TESS_TRY(all_reduce(unit, &stream, &sum));
        if (tess_unit_plan_staged(&unit->plan)) TESS_TRY(deliver(unit, &stream, &sum));
        TESS_TRY(tess_grads_return_slot(unit, stream));
    }
    tess_grads_advance(unit, hold_back ? TESS_ON_REDUCE_SCATTER : TESS_ON_REDUCE);
    if (stream == compute) return TESS_OK;
    grads->in_flight = grads->reduced;
    return tess_event_record(grads->reduced, stream);
}
