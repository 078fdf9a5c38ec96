/* From master shards to whole parameters, and back to nothing. */
#include "shard/fsdp/internal.h"

static tess_status return_slot(tess_unit *unit) {
    tess_weights *weights = &unit->weights;
    tess_slot *slot = weights->slot;
    /* Note [An unused prefetch]
     * A gather that nobody waited for may still be reading the master shard and writing the slot.
     * The compute stream waits for it here, before it changes the one or hands on the other. */
    TESS_TRY(tess_weights_await(unit));
    weights->residence = TESS_SHARDED;
    weights->requested = false;
    weights->slot = NULL;
    if (!slot) return TESS_OK;
    slot->holder = NULL;
    if (slot == &weights->own && unit->plan.converts) return TESS_OK; /* see `placed` */
    return tess_stream_poison(tess_unit_compute(unit), slot->data, (size_t)slot->bytes);
}

tess_status tess_weights_drop(tess_unit *unit) {
    unit->weights.post_forward_valid = false;
    return return_slot(unit);
}

tess_status tess_weights_post_forward(tess_unit *unit) {
    tess_weights *weights = &unit->weights;
    const int64_t bytes = tess_unit_plan_demand(&unit->plan).post_forward_bytes;
    if (bytes >= 0 && !weights->post_forward_valid) {
        if (!weights->post_forward.reserved)
            TESS_TRY(tess_unit_grow(unit, &weights->post_forward, bytes));
        const void *part = tess_element(weights->slot->data, TESS_U8,
                                        bytes * tess_rank_in(weights->post_forward_group));
        TESS_TRY(
            tess_op_copy(tess_unit_compute(unit), weights->post_forward.data, part, (size_t)bytes));
        weights->post_forward_valid = true;
    }
    return return_slot(unit);
}

/* A free slot, or with `evict` the one most lately filled with parameters that nobody is using. */
static tess_slot *find_slot(const tess_pool *pool, bool evict) {
    tess_slot *victim = NULL;
    for (tess_slot *slot = pool->slots; slot && slot < pool->slots + pool->count; slot++) {
        if (!slot->holder) return slot;
        const tess_weights *held = &slot->holder->weights;
        if (evict && held->users == 0 && !held->requested &&
            (!victim || slot->ticket > victim->ticket))
            victim = slot;
    }
    return victim;
}

/* Leaves weights.slot NULL if a prefetch has to wait for a later turn. */
static tess_status borrow_slot(tess_unit *unit, bool prefetch) {
    tess_weights *weights = &unit->weights;
    tess_arena *arena = unit->root->arena;
    const tess_demand demand = tess_unit_plan_demand(&unit->plan);
    tess_slot *slot = NULL;
    if (!weights->own.reserved && !demand.keeps_gathered && !weights->keep_after_backward) {
        slot = find_slot(&arena->pools[unit->pools].gather, !prefetch);
        if (!slot && prefetch) return TESS_OK;
        if (slot && slot->holder) TESS_TRY(return_slot(slot->holder));
    }
    if (!slot) {
        slot = &weights->own;
        if (!slot->reserved) TESS_TRY(tess_unit_grow(unit, slot, demand.gather_bytes));
    }
    slot->holder = unit;
    slot->ticket = ++arena->tickets;
    weights->slot = slot;
    return TESS_OK;
}

tess_status tess_weights_gather(tess_unit *unit, bool prefetch) {
    tess_weights *weights = &unit->weights;
    const tess_unit_plan *plan = &unit->plan;
    const bool local = tess_unit_plan_local(plan);
    if (weights->residence != TESS_SHARDED || (prefetch && local)) return TESS_OK;
    if (tess_unit_plan_aliased(plan)) {
        weights->residence = TESS_GATHERED;
        return TESS_OK;
    }
    TESS_TRY(tess_statistics_refresh(unit));
    TESS_TRY(borrow_slot(unit, prefetch));
    if (!weights->slot) return TESS_OK;

    /* Note [A gather follows the compute stream]
     * It starts behind all the compute work enqueued so far. That covers the slot's last reader
     * and whatever wrote the master shard, and keeps a host that runs ahead from gathering early.
     */
    tess_stream *stream = tess_unit_compute(unit);
    if (!local) TESS_TRY(tess_unit_switch(unit, &stream, TESS_QUEUE_GATHER));
    tess_stream_range_begin(stream, prefetch ? "prefetch" : "unshard", unit->name);
    tess_failure first = {0};
    tess_failure_keep_first(&first, weights->post_forward_valid ? tess_wires_regather(unit, stream)
                                                                : tess_wires_gather(unit, stream));
    tess_stream_range_end(stream);
    weights->residence = local ? TESS_GATHERED : TESS_GATHERING;
    if (!local) tess_failure_keep_first(&first, tess_event_record(weights->gathered, stream));
    /* Part of a failed gather may have been enqueued, so it ends like an unused prefetch. */
    if (first.status != TESS_OK) tess_failure_keep_first(&first, return_slot(unit));
    return tess_failure_result(&first);
}

tess_status tess_weights_await(tess_unit *unit) {
    if (unit->weights.residence != TESS_GATHERING) return TESS_OK;
    unit->weights.residence = TESS_GATHERED;
    return tess_stream_wait(tess_unit_compute(unit), unit->weights.gathered);
}

tess_status tess_param_value(tess_param *param, tess_view *out) {
    TESS_REQUIRE(param);
    TESS_REQUIRE(out);
    const tess_param_info *info = &param->info;
    if (param->cut->segment < 0)
        return tess_param_present(param, TESS_VIEW_PARAM, info->shard_data, info->shard.dtype,
                                  info->shard.memory, out);

    tess_unit *unit = info->unit;
    if (unit->weights.users == 0 && !unit->weights.requested)
        return tess_error_wrap(
            tess_unit_refuse(unit, __func__, "begin a phase that gathers it, or unshard it"),
            "parameter '%s'", info->name);
    TESS_TRY(tess_weights_await(unit));
    return tess_param_present(param, TESS_VIEW_PARAM, tess_param_whole(param),
                              param->cut->form.compute_dtype, TESS_MEMORY_DEVICE, out);
}

static tess_status cast_tensor(const tess_unit *unit, tess_dtype dtype, const tess_tensor *tensor,
                               void *storage, tess_tensor *out) {
    TESS_REQUIRE(tensor);
    TESS_REQUIRE(out);
    tess_tensor result = *tensor;
    if (dtype && dtype != tensor->dtype && tess_dtype_is_float(tensor->dtype)) {
        int64_t numel = 0;
        TESS_TRY(tess_shape_check(&tensor->shape, "the tensor to cast", &numel));
        if (tensor->memory != TESS_MEMORY_DEVICE || (numel > 0 && !storage))
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "unit '%s': casting %s to %s needs device memory and storage",
                             unit->name, tess_dtype_name(tensor->dtype), tess_dtype_name(dtype));
        TESS_TRY(tess_op_cast(tess_unit_compute(unit), storage, dtype, tensor->data, tensor->dtype,
                              numel, 1.0));
        result.data = storage;
        result.dtype = dtype;
    }
    *out = result;
    return TESS_OK;
}

tess_status tess_unit_cast_input(tess_unit *unit, const tess_tensor *input, void *storage,
                                 tess_tensor *out) {
    TESS_REQUIRE(unit);
    return cast_tensor(unit, unit->plan.policy.param_dtype, input, storage, out);
}

tess_status tess_unit_cast_output(tess_unit *unit, const tess_tensor *output, void *storage,
                                  tess_tensor *out) {
    TESS_REQUIRE(unit);
    return cast_tensor(unit, unit->plan.policy.output_dtype, output, storage, out);
}
