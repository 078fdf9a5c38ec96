/* A unit's whole gradients: lending them to the program, and completing them for the reduction. */
#include "shard/fsdp/internal.h"

void tess_grads_advance(tess_unit *unit, tess_grad_event event) {
    tess_grad_state *state = &unit->grads.state;
    switch (event) {
    case TESS_ON_BACKWARD: *state |= TESS_GRADS_UNSHARDED; break;
    case TESS_ON_SEAL: *state &= ~TESS_GRADS_UNSHARDED; break;
    case TESS_ON_REDUCE_SCATTER: *state |= TESS_GRADS_PARTIAL; break;
    case TESS_ON_REDUCE: *state = TESS_GRADS_REDUCED; break;
    case TESS_ON_DROP: *state = TESS_GRADS_NONE; break;
    }
}

/* Whether the program writes into the shard itself, on top of the sum of earlier passes. */
static bool adds_to_shard(const tess_unit *unit) {
    return tess_unit_plan_direct(&unit->plan) && tess_grads_continue(unit);
}

/* An idle slot if there is one, so that a second is touched only where reductions do overlap; else
 * the one that has been reducing the longest. */
static tess_status find_slot(const tess_pool *pool, tess_slot **out, bool *idle) {
    for (int32_t i = 0; i < pool->count && !*idle; i++) {
        tess_slot *slot = &pool->slots[i];
        if (slot->holder) continue;
        TESS_TRY(tess_event_query(slot->freed, idle));
        if (*idle || !*out || slot->ticket < (*out)->ticket) *out = slot;
    }
    return TESS_OK;
}

static tess_status borrow_slot(tess_unit *unit) {
    tess_grads *grads = &unit->grads;
    tess_slot *slot = NULL;
    bool idle = false;
    if (!grads->own.reserved && grads->sync != TESS_SYNC_NONE)
        TESS_TRY(find_slot(&unit->root->arena->pools[unit->pools].gradient, &slot, &idle));
    if (!slot) {
        slot = &grads->own;
        if (!slot->reserved)
            TESS_TRY(tess_unit_grow(unit, slot, tess_unit_plan_demand(&unit->plan).gradient_bytes));
    }
    /* Note [A gradient slot is read late]
     * The reduction of its previous holder runs on other streams. The program may write the slot
     * only once that has read it. Each member of a hook group has its own pool, so they never
     * wait for one another here. */
    if (!idle) TESS_TRY(tess_stream_wait(tess_unit_compute(unit), slot->freed));
    slot->holder = unit;
    grads->slot = slot;
    grads->whole = slot->data;
    return TESS_OK;
}

tess_status tess_grads_return_slot(tess_unit *unit, tess_stream *last_reader) {
    tess_slot *slot = unit->grads.slot;
    if (!slot) return TESS_OK;
    unit->grads.slot = NULL;
    slot->holder = NULL;
    slot->ticket = ++unit->root->arena->tickets;
    TESS_TRY(tess_stream_poison(last_reader, slot->data, (size_t)slot->bytes));
    return tess_event_record(slot->freed, last_reader);
}

static void *gradient_at(const tess_unit *unit, int64_t offset) {
    return tess_element(unit->grads.whole, unit->plan.policy.reduce_dtype, offset);
}

static tess_status fill(const tess_unit *unit, int64_t offset, int64_t numel, double value) {
    return tess_op_fill(tess_unit_compute(unit), gradient_at(unit, offset),
                        unit->plan.policy.reduce_dtype, numel, value);
}

/* Note [Summing in place twice]
 * Where a buffer that already holds a finished sum is summed over a group again, only the group's
 * first rank keeps it, and the others start afresh. The result is the old sum plus the new
 * gradients, with no second buffer. */
static tess_status open_in_place(tess_unit *unit) {
    tess_grads *grads = &unit->grads;
    grads->whole = grads->shard;
    if (grads->in_flight) TESS_TRY(tess_stream_wait(tess_unit_compute(unit), grads->in_flight));
    TESS_TRY(tess_grads_rescale(unit, tess_grads_scale(unit)));
    if (!adds_to_shard(unit)) return TESS_OK;

    for (const tess_param *param = unit->params; param < unit->params + unit->plan.cut_count;
         param++) {
        if (tess_rank_in(param->info.binding->replica_group) == 0) continue;
        for (size_t i = 0; i < param->partial.count; i++)
            TESS_TRY(fill(unit, param->cut->whole_offset + param->partial.items[i].offset,
                          param->partial.items[i].numel, 0.0));
    }
    return TESS_OK;
}

tess_status tess_grads_open(tess_unit *unit) {
    if (tess_grads_have(unit, TESS_GRADS_UNSHARDED) || unit->plan.trainable_count == 0)
        return TESS_OK;
    TESS_TRY(tess_unit_plan_direct(&unit->plan) ? open_in_place(unit) : borrow_slot(unit));
    for (int32_t i = 0; i < unit->plan.cut_count; i++) unit->params[i].used = false;
    tess_grads_advance(unit, TESS_ON_BACKWARD);
    return TESS_OK;
}

static tess_status lend_gradient(tess_param *param, bool zeroed, tess_view *out, const char *call) {
    if (!param || !out) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: param or out is NULL", call);
    const tess_unit *unit = param->info.unit;
    if (param->info.kind != TESS_PARAM_TRAINABLE)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: '%s' is not trainable", call, param->info.name);
    if (unit->grads.users == 0)
        return tess_error_wrap(tess_unit_refuse(unit, call, "gradients exist only in backward"),
                               "parameter '%s'", param->info.name);

    const bool written = param->used || adds_to_shard(unit);
    TESS_TRY(tess_param_present(param, TESS_VIEW_GRAD, gradient_at(unit, param->cut->whole_offset),
                                unit->plan.policy.reduce_dtype, TESS_MEMORY_DEVICE, out));
    if (zeroed && !written) TESS_TRY(fill(unit, param->cut->whole_offset, param->cut->numel, 0.0));
    out->accumulate = written || zeroed;
    param->used = true;
    return TESS_OK;
}

tess_status tess_param_grad(tess_param *param, tess_view *out) {
    return lend_gradient(param, false, out, __func__);
}

tess_status tess_param_grad_zeroed(tess_param *param, tess_view *out) {
    return lend_gradient(param, true, out, __func__);
}

/* Zeroes what the program left unwritten, and sets the first rank's use flags. */
static tess_status mark_unused(const tess_unit *unit) {
    const tess_unit_plan *plan = &unit->plan;
    const bool continued = adds_to_shard(unit);
    if (!continued) TESS_TRY(fill(unit, plan->flags.whole_offset, plan->flags.length, 0.0));
    for (const tess_param *param = unit->params; param < unit->params + plan->cut_count; param++) {
        if (param->info.kind != TESS_PARAM_TRAINABLE) continue;
        if (param->used)
            TESS_TRY(fill(unit, plan->flags.whole_offset + param->cut->flag, 1, 1.0));
        else if (!continued)
            TESS_TRY(fill(unit, param->cut->whole_offset, param->cut->numel, 0.0));
    }
    return TESS_OK;
}

static tess_group *partial_group(const tess_param *param) {
    return param->partial.count > 0 ? param->info.binding->replica_group : NULL;
}

/* Sums partial gradients over `group`, before FSDP's cuts, which need not line up across it. The
 * use flags go along, or replicas would part ways where only some used a parameter. */
static tess_status sum_partials_over(const tess_unit *unit, tess_group *group) {
    const tess_unit_plan *plan = &unit->plan;
    const tess_dtype dtype = plan->policy.reduce_dtype;
    tess_collective *batch = unit->root->arena->batch;
    void *flags = gradient_at(unit, plan->flags.whole_offset);
    int32_t count = 0;
    batch[count++] =
        (tess_collective){TESS_ALL_REDUCE, dtype, TESS_MAX, 0, flags, flags, plan->flags.length};
    for (const tess_param *param = unit->params; param < unit->params + plan->cut_count; param++) {
        for (size_t i = 0; i < param->partial.count && partial_group(param) == group; i++) {
            const tess_run *run = &param->partial.items[i];
            void *data = gradient_at(unit, param->cut->whole_offset + run->offset);
            batch[count++] =
                (tess_collective){TESS_ALL_REDUCE, dtype, TESS_SUM, 0, data, data, run->numel};
        }
    }
    tess_stream_range_begin(tess_unit_compute(unit), "sum-partials", unit->name);
    const tess_status status = tess_group_run(group, tess_unit_compute(unit), batch, count);
    tess_stream_range_end(tess_unit_compute(unit));
    return status;
}

/* These groups carry the program's own collectives too, so the sums stay on its stream. */
static tess_status sum_partials(const tess_unit *unit) {
    for (int32_t i = 0; i < unit->plan.cut_count; i++) {
        tess_group *group = partial_group(&unit->params[i]);
        if (!group) continue;
        int32_t first = 0;
        while (partial_group(&unit->params[first]) != group) first++;
        if (first == i) TESS_TRY(sum_partials_over(unit, group));
    }
    return TESS_OK;
}

static tess_status repeat_flags_for_each_rank(const tess_unit *unit) {
    const tess_segment *flags = &unit->plan.flags;
    const tess_dtype dtype = unit->plan.policy.reduce_dtype;
    const tess_copy_args copy = {gradient_at(unit, flags->whole_offset + flags->length),
                                 gradient_at(unit, flags->whole_offset),
                                 dtype,
                                 dtype,
                                 {.ndim = 2,
                                  .size = {unit->plan.shards - 1, flags->length},
                                  .dst_stride = {flags->length, 1},
                                  .src_stride = {0, 1}}};
    tess_stream *stream = tess_unit_compute(unit);
    return tess_kernels(stream, TESS_MEMORY_DEVICE)->copy(stream, &copy);
}

tess_status tess_grads_seal(tess_unit *unit) {
    const tess_unit_plan *plan = &unit->plan;
    int32_t used = 0;
    for (int32_t i = 0; i < plan->cut_count; i++) used += unit->params[i].used;
    const bool all_used = used == plan->trainable_count;
    TESS_TRY(all_used ? fill(unit, plan->flags.whole_offset, plan->flags.length * plan->shards, 1.0)
                      : mark_unused(unit));
    TESS_TRY(sum_partials(unit));
    if (!all_used && plan->shards > 1) TESS_TRY(repeat_flags_for_each_rank(unit));
    tess_grads_advance(unit, TESS_ON_SEAL);
    return TESS_OK;
}

tess_status tess_grads_drop(tess_unit *unit) {
    tess_grads *grads = &unit->grads;
    tess_grads_advance(unit, TESS_ON_DROP);
    grads->in_flight = NULL;
    grads->uses_done = 0;
    return tess_grads_return_slot(unit, tess_unit_compute(unit));
}

tess_status tess_grads_rescale(tess_unit *unit, double scale) {
    tess_grads *grads = &unit->grads;
    if (!tess_grads_have(unit, TESS_GRADS_REDUCED) || grads->scale == scale) return TESS_OK;
    tess_stream *stream = tess_unit_compute(unit);
    if (grads->in_flight) TESS_TRY(tess_stream_wait(stream, grads->in_flight));
    const tess_cast_args cast = {.dst = grads->shard,
                                 .src = grads->shard,
                                 .dst_dtype = TESS_F32,
                                 .src_dtype = TESS_F32,
                                 .numel = unit->plan.flags.shard_offset,
                                 .scale = grads->scale / scale};
    grads->scale = scale;
    return tess_kernels(stream, unit->plan.policy.memory)->cast(stream, &cast);
}

tess_status tess_param_grad_shard(tess_param *param, const tess_sharded_tensor **out) {
    TESS_REQUIRE(param);
    TESS_REQUIRE(out);
    tess_unit *unit = param->info.unit;
    if (param->info.kind != TESS_PARAM_TRAINABLE)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: '%s' is not trainable", __func__,
                         param->info.name);
    if (tess_grads_held_back(unit))
        return tess_unit_refuse(unit, __func__, "its gradients are not reduced yet");
    if (!tess_grads_have(unit, TESS_GRADS_REDUCED))
        return tess_unit_refuse(unit, __func__, "it has no gradients");
    TESS_TRY(tess_arena_join(unit->root->arena));
    TESS_TRY(tess_grads_rescale(unit, 1.0));
    *out = &param->grad;
    return TESS_OK;
}
