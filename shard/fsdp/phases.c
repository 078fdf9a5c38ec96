/* The calls that a program makes around its own work, and the order that they may come in. */
#include "shard/fsdp/internal.h"

static tess_status expect_phase(const tess_unit *unit, tess_phase phase, const char *call) {
    static const char *const needs[] = {
        [TESS_PHASE_IDLE] = "end that phase first",
        [TESS_PHASE_FORWARD] = "it must follow tess_unit_pre_forward",
        [TESS_PHASE_BACKWARD] = "it must follow tess_unit_pre_backward",
        [TESS_PHASE_EVALUATE] = "it must follow tess_unit_enter"};
    if (!unit) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: unit is NULL", call);
    if (!unit->root->prepared) return tess_unit_refuse(unit, call, "call tess_fsdp_prepare first");
    if (unit->root->summoned) return tess_unit_refuse(unit, call, "call tess_summons_end first");
    if (unit->hook_group->phase != phase) return tess_unit_refuse(unit, call, needs[phase]);
    return TESS_OK;
}

static tess_status gather_group(tess_fsdp *fsdp, tess_hook_group *group, tess_phase phase) {
    const tess_units *needs = &group->needs;
    for (int32_t i = 0; i < needs->count; i++)
        if (tess_hook_group_reads(group, phase, needs->items[i]))
            TESS_TRY(tess_weights_gather(needs->items[i], false));

    /* A forward phase in a backward pass is a recomputation, and no part of the forward order. */
    const bool backward = phase == TESS_PHASE_BACKWARD;
    if (backward || !fsdp->in_backward) {
        tess_prefetch_note(fsdp, group, phase);
        if (!backward || fsdp->opts.backward_prefetch != TESS_BACKWARD_POST)
            TESS_TRY(tess_prefetch_after(fsdp, group, phase));
    }
    /* These waits come last, since the prefetches above follow the compute stream. A unit with
     * streams of its own is awaited when its values are asked for, so earlier work hides its
     * gather. */
    for (int32_t i = 0; i < needs->count; i++) {
        if (!needs->items[i]->streams->group) TESS_TRY(tess_weights_await(needs->items[i]));
        if (backward) TESS_TRY(tess_grads_open(needs->items[i]));
    }
    return TESS_OK;
}

static void count_users(const tess_hook_group *group, tess_phase phase, int32_t change) {
    for (int32_t i = 0; i < group->needs.count; i++) {
        tess_unit *need = group->needs.items[i];
        if (tess_hook_group_reads(group, phase, need)) need->weights.users += change;
        if (phase == TESS_PHASE_BACKWARD) need->grads.users += change;
    }
}

static void push_phase(const tess_unit *unit, tess_phase phase) {
    static const char *const labels[] = {NULL, "forward", "backward", "evaluate", "recompute"};
    unit->hook_group->phase = phase;
    unit->root->running_phases++;
    tess_stream_range_begin(tess_unit_compute(unit), labels[phase],
                            unit->hook_group->members.items[0]->name);
}

static void pop_phase(const tess_unit *unit, tess_phase enclosing) {
    unit->hook_group->phase = enclosing;
    unit->root->running_phases--;
    tess_stream_range_end(tess_unit_compute(unit));
}

static bool reshards_after_forward(const tess_unit *unit) {
    return unit->weights.users == 0 && tess_unit_plan_post_forward_ranks(&unit->plan) != 1;
}

/* The hook group that ends forward is the one that starts backward. So a hook group that reshards
 * gives up its slots only once the next phase shows that they are of no more use to it. */
static tess_status reshard_deferred(tess_arena *arena) {
    const tess_hook_group *group = arena->deferred;
    arena->deferred = NULL;
    for (int32_t i = 0; group && i < group->needs.count; i++) {
        tess_unit *need = group->needs.items[i];
        if (need->weights.residence == TESS_GATHERED && !need->weights.requested &&
            reshards_after_forward(need))
            TESS_TRY(tess_weights_post_forward(need));
    }
    return TESS_OK;
}

static bool encloses(const tess_hook_group *ancestor, const tess_hook_group *group) {
    const tess_unit *unit = group->members.items[0];
    while (unit && unit->hook_group != ancestor) unit = unit->parent;
    return unit != NULL;
}

static tess_status begin_phase(const tess_unit *unit, tess_phase phase) {
    tess_arena *arena = unit->root->arena;
    if (arena->deferred &&
        !(phase == TESS_PHASE_BACKWARD && encloses(unit->hook_group, arena->deferred)))
        TESS_TRY(reshard_deferred(arena));

    push_phase(unit, phase);
    if (arena->deferred == unit->hook_group) arena->deferred = NULL;
    count_users(unit->hook_group, phase, 1);
    const tess_status status = gather_group(unit->root, unit->hook_group, phase);
    if (status != TESS_OK) {
        count_users(unit->hook_group, phase, -1);
        pop_phase(unit, TESS_PHASE_IDLE);
    }
    return status;
}

static tess_status end_forward(const tess_unit *unit) {
    tess_arena *arena = unit->root->arena;
    tess_hook_group *group = unit->hook_group;
    const bool entered = group->phase == TESS_PHASE_EVALUATE;
    count_users(group, group->phase, -1);
    pop_phase(unit, TESS_PHASE_IDLE);
    bool reshards = false;
    for (int32_t i = 0; i < group->needs.count; i++) {
        tess_unit *need = group->needs.items[i];
        TESS_TRY(tess_weights_await(need));
        if (!reshards_after_forward(need)) continue;
        need->weights.requested = false;
        reshards = true;
    }
    /* What has just been recomputed stays for its backward, unless its slot is wanted first. */
    if (!reshards || unit->root->in_backward) return TESS_OK;
    TESS_TRY(reshard_deferred(arena));
    arena->deferred = group;
    return entered ? reshard_deferred(arena) : TESS_OK;
}

/* The backward phase has gathered all but the members that are sharded_in_backward. */
static tess_status begin_recomputation(const tess_unit *unit) {
    const tess_units *needs = &unit->hook_group->needs;
    tess_status status = TESS_OK;
    count_users(unit->hook_group, TESS_PHASE_RECOMPUTE, 1);
    for (int32_t i = 0; i < needs->count && status == TESS_OK; i++)
        status = tess_weights_gather(needs->items[i], false);
    if (status == TESS_OK)
        push_phase(unit, TESS_PHASE_RECOMPUTE);
    else
        count_users(unit->hook_group, TESS_PHASE_RECOMPUTE, -1);
    return status;
}

static void end_recomputation(const tess_unit *unit) {
    count_users(unit->hook_group, TESS_PHASE_RECOMPUTE, -1);
    pop_phase(unit, TESS_PHASE_BACKWARD);
}

tess_status tess_unit_pre_forward(tess_unit *unit) {
    if (unit && unit->hook_group->phase == TESS_PHASE_BACKWARD) return begin_recomputation(unit);
    TESS_TRY(expect_phase(unit, TESS_PHASE_IDLE, __func__));
    return begin_phase(unit, TESS_PHASE_FORWARD);
}

tess_status tess_unit_post_forward(tess_unit *unit) {
    if (unit && unit->hook_group->phase == TESS_PHASE_RECOMPUTE) {
        end_recomputation(unit);
        return TESS_OK;
    }
    TESS_TRY(expect_phase(unit, TESS_PHASE_FORWARD, __func__));
    unit->hook_group->forwarded = true;
    return end_forward(unit);
}

tess_status tess_unit_enter(tess_unit *unit) {
    TESS_TRY(expect_phase(unit, TESS_PHASE_IDLE, __func__));
    return begin_phase(unit, TESS_PHASE_EVALUATE);
}

tess_status tess_unit_leave(tess_unit *unit) {
    TESS_TRY(expect_phase(unit, TESS_PHASE_EVALUATE, __func__));
    return end_forward(unit);
}

tess_status tess_unit_pre_backward(tess_unit *unit) {
    TESS_TRY(expect_phase(unit, TESS_PHASE_IDLE, __func__));
    if (!unit->hook_group->forwarded)
        return tess_unit_refuse(unit, __func__, "it has run no forward since the last step");
    if (!unit->root->in_backward) tess_prefetch_rewind(unit->root);
    unit->root->in_backward = true;
    unit->root->stepped_by = NULL;
    return begin_phase(unit, TESS_PHASE_BACKWARD);
}

static bool is_due(const tess_unit *unit) {
    return unit->grads.users == 0 && unit->grads.uses_done >= unit->grads.uses_expected;
}

tess_status tess_unit_post_backward(tess_unit *unit) {
    TESS_TRY(expect_phase(unit, TESS_PHASE_BACKWARD, __func__));
    tess_hook_group *group = unit->hook_group;
    count_users(group, TESS_PHASE_BACKWARD, -1);
    pop_phase(unit, TESS_PHASE_IDLE);
    for (int32_t i = 0; i < group->needs.count; i++) {
        tess_unit *need = group->needs.items[i];
        need->grads.uses_done++;
        if (need->weights.users > 0 || need->weights.keep_after_backward) continue;
        if (is_due(need) || tess_unit_plan_post_forward_ranks(&need->plan) != 1)
            TESS_TRY(tess_weights_drop(need));
    }
    if (unit->root->opts.backward_prefetch == TESS_BACKWARD_POST)
        TESS_TRY(tess_prefetch_after(unit->root, group, TESS_PHASE_BACKWARD));
    for (int32_t i = 0; i < group->needs.count; i++) {
        tess_unit *need = group->needs.items[i];
        if (!is_due(need)) continue;
        need->grads.uses_done = 0;
        TESS_TRY(tess_grads_reduce(need));
    }
    return TESS_OK;
}

tess_status tess_fsdp_end_backward(tess_fsdp *fsdp) {
    TESS_REQUIRE(fsdp);
    TESS_TRY(tess_fsdp_check_idle(fsdp, __func__));
    for (int32_t i = fsdp->units.count - 1; i >= 0; i--) {
        tess_unit *unit = fsdp->units.items[i];
        unit->grads.uses_done = 0;
        if (!unit->weights.keep_after_backward && !unit->weights.requested)
            TESS_TRY(tess_weights_drop(unit));
        TESS_TRY(tess_grads_reduce(unit));
    }
    fsdp->in_backward = false;
    tess_prefetch_rewind(fsdp);
    return fsdp->defer_join ? TESS_OK : tess_arena_join(fsdp->arena);
}

tess_status tess_unit_unshard(tess_unit *unit, tess_event *ready) {
    TESS_TRY(expect_phase(unit, unit ? unit->hook_group->phase : TESS_PHASE_IDLE, __func__));
    for (int32_t i = 0; i < unit->hook_group->needs.count; i++) {
        tess_unit *need = unit->hook_group->needs.items[i];
        TESS_TRY(tess_weights_gather(need, false));
        need->weights.requested = true;
    }
    if (!ready) return TESS_OK;
    /* Members may have been cast on the compute stream, or be on different gather streams. */
    tess_stream *last = tess_unit_compute(unit);
    for (int32_t i = 0; i < unit->hook_group->needs.count; i++) {
        const tess_unit *need = unit->hook_group->needs.items[i];
        if (need->weights.residence == TESS_GATHERING)
            TESS_TRY(tess_unit_switch(need, &last, TESS_QUEUE_GATHER));
    }
    return tess_event_record(ready, last);
}

tess_status tess_unit_reshard(tess_unit *unit) {
    TESS_TRY(expect_phase(unit, TESS_PHASE_IDLE, __func__));
    for (int32_t i = 0; i < unit->hook_group->needs.count; i++)
        if (unit->hook_group->needs.items[i]->weights.users == 0)
            TESS_TRY(tess_weights_drop(unit->hook_group->needs.items[i]));
    return TESS_OK;
}

tess_status tess_fsdp_begin_update(tess_fsdp *fsdp) {
    for (int32_t i = 0; i < fsdp->units.count; i++)
        TESS_TRY(tess_weights_drop(fsdp->units.items[i]));
    tess_prefetch_rewind(fsdp);
    return tess_arena_join(fsdp->arena);
}

tess_status tess_fsdp_reshard(tess_fsdp *fsdp) {
    TESS_REQUIRE(fsdp);
    if (!fsdp->prepared) return TESS_OK;
    TESS_TRY(tess_fsdp_check_idle(fsdp, __func__));
    for (int32_t i = 0; i < fsdp->units.count; i++) tess_weights_changed(fsdp->units.items[i]);
    return tess_fsdp_begin_update(fsdp);
}

tess_status tess_fsdp_zero_grad(tess_fsdp *fsdp) {
    TESS_REQUIRE(fsdp);
    TESS_TRY(tess_fsdp_check_idle(fsdp, __func__));
    TESS_TRY(tess_arena_join(fsdp->arena));
    for (int32_t i = 0; i < fsdp->units.count; i++) TESS_TRY(tess_grads_drop(fsdp->units.items[i]));
    fsdp->in_backward = false;
    return TESS_OK;
}

tess_status tess_fsdp_reset(tess_fsdp *fsdp) {
    TESS_REQUIRE(fsdp);
    TESS_TRY(tess_fsdp_check_ready(fsdp, __func__));
    for (int32_t i = 0; i < fsdp->units.count; i++) {
        const tess_unit *unit = fsdp->units.items[i];
        if (unit->hook_group->phase == TESS_PHASE_RECOMPUTE) end_recomputation(unit);
        if (unit->hook_group->phase == TESS_PHASE_IDLE) continue;
        count_users(unit->hook_group, unit->hook_group->phase, -1);
        pop_phase(unit, TESS_PHASE_IDLE);
    }
    TESS_TRY(tess_fsdp_reshard(fsdp));
    return tess_fsdp_zero_grad(fsdp);
}
