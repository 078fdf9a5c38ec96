/* The calls that a program makes around its own work, and the order that they may come in. */
#include "shard/internal.h"

static tess_status expect_bracket(const tess_unit *unit, tess_bracket bracket, const char *call) {
    static const char *const needs[] = {
        [TESS_BRACKET_NONE] = "close that bracket first",
        [TESS_BRACKET_FORWARD] = "it must follow tess_unit_pre_forward",
        [TESS_BRACKET_BACKWARD] = "it must follow tess_unit_pre_backward",
        [TESS_BRACKET_ENTERED] = "it must follow tess_unit_enter"};
    if (!unit) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: unit is NULL", call);
    if (!unit->root->prepared) return tess_unit_refuse(unit, call, "call tess_fsdp_prepare first");
    if (unit->root->summoned) return tess_unit_refuse(unit, call, "call tess_summons_end first");
    if (unit->block->bracket != bracket) return tess_unit_refuse(unit, call, needs[bracket]);
    return TESS_OK;
}

static tess_status gather_block(tess_fsdp *fsdp, tess_block *block, tess_bracket bracket) {
    const tess_units *needs = &block->needs;
    for (int32_t i = 0; i < needs->count; i++)
        if (tess_block_reads(block, bracket, needs->items[i]))
            TESS_TRY(tess_weights_gather(needs->items[i], false));

    /* A forward bracket in a backward pass is a recomputation, and no part of the forward order. */
    const bool backward = bracket == TESS_BRACKET_BACKWARD;
    if (backward || !fsdp->in_backward) {
        tess_prefetch_note(fsdp, block, bracket);
        if (!backward || fsdp->opts.backward_prefetch != TESS_BACKWARD_POST)
            TESS_TRY(tess_prefetch_after(fsdp, block, bracket));
    }
    /* These waits come last, since the prefetches above follow the compute stream. */
    for (int32_t i = 0; i < needs->count; i++) {
        TESS_TRY(tess_weights_await(needs->items[i]));
        if (backward) TESS_TRY(tess_grads_open(needs->items[i]));
    }
    return TESS_OK;
}

static void count_users(const tess_block *block, tess_bracket bracket, int32_t change) {
    for (int32_t i = 0; i < block->needs.count; i++) {
        tess_unit *need = block->needs.items[i];
        if (tess_block_reads(block, bracket, need)) need->weights.users += change;
        if (bracket == TESS_BRACKET_BACKWARD) need->grads.users += change;
    }
}

static void begin_bracket(const tess_unit *unit, tess_bracket bracket) {
    static const char *const phases[] = {NULL, "forward", "backward", "evaluate", "recompute"};
    unit->block->bracket = bracket;
    unit->root->open_brackets++;
    tess_stream_range_begin(tess_unit_compute(unit), phases[bracket],
                            unit->block->members.items[0]->name);
}

static void end_bracket(const tess_unit *unit, tess_bracket outer) {
    unit->block->bracket = outer;
    unit->root->open_brackets--;
    tess_stream_range_end(tess_unit_compute(unit));
}

static bool reshards_after_forward(const tess_unit *unit) {
    return unit->weights.users == 0 && tess_blueprint_spread(&unit->plan) != 1;
}

/* The block that ends forward is the one that starts backward. So a block that reshards gives up
 * its slots only once the next bracket shows that they are of no more use to it. */
static tess_status stop_lingering(tess_arena *arena) {
    const tess_block *block = arena->lingering;
    arena->lingering = NULL;
    for (int32_t i = 0; block && i < block->needs.count; i++) {
        tess_unit *need = block->needs.items[i];
        if (need->weights.residence == TESS_GATHERED && !need->weights.requested &&
            reshards_after_forward(need))
            TESS_TRY(tess_weights_spread(need));
    }
    return TESS_OK;
}

static bool encloses(const tess_block *outer, const tess_block *block) {
    const tess_unit *unit = block->members.items[0];
    while (unit && unit->block != outer) unit = unit->parent;
    return unit != NULL;
}

static tess_status open_bracket(const tess_unit *unit, tess_bracket bracket) {
    tess_arena *arena = unit->root->arena;
    if (arena->lingering &&
        !(bracket == TESS_BRACKET_BACKWARD && encloses(unit->block, arena->lingering)))
        TESS_TRY(stop_lingering(arena));

    begin_bracket(unit, bracket);
    if (arena->lingering == unit->block) arena->lingering = NULL;
    count_users(unit->block, bracket, 1);
    const tess_status status = gather_block(unit->root, unit->block, bracket);
    if (status != TESS_OK) {
        count_users(unit->block, bracket, -1);
        end_bracket(unit, TESS_BRACKET_NONE);
    }
    return status;
}

static tess_status close_forward(const tess_unit *unit) {
    tess_arena *arena = unit->root->arena;
    tess_block *block = unit->block;
    const bool entered = block->bracket == TESS_BRACKET_ENTERED;
    count_users(block, block->bracket, -1);
    end_bracket(unit, TESS_BRACKET_NONE);
    bool reshards = false;
    for (int32_t i = 0; i < block->needs.count; i++) {
        tess_unit *need = block->needs.items[i];
        if (!reshards_after_forward(need)) continue;
        need->weights.requested = false;
        reshards = true;
    }
    /* What has just been recomputed stays for its backward, unless its slot is wanted first. */
    if (!reshards || unit->root->in_backward) return TESS_OK;
    TESS_TRY(stop_lingering(arena));
    arena->lingering = block;
    return entered ? stop_lingering(arena) : TESS_OK;
}

/* The backward bracket has gathered all but the members that are sharded_in_backward. */
static tess_status open_recomputation(const tess_unit *unit) {
    const tess_units *needs = &unit->block->needs;
    tess_status status = TESS_OK;
    count_users(unit->block, TESS_BRACKET_RECOMPUTE, 1);
    for (int32_t i = 0; i < needs->count && status == TESS_OK; i++)
        status = tess_weights_gather(needs->items[i], false);
    if (status == TESS_OK)
        begin_bracket(unit, TESS_BRACKET_RECOMPUTE);
    else
        count_users(unit->block, TESS_BRACKET_RECOMPUTE, -1);
    return status;
}

static void close_recomputation(const tess_unit *unit) {
    count_users(unit->block, TESS_BRACKET_RECOMPUTE, -1);
    end_bracket(unit, TESS_BRACKET_BACKWARD);
}

tess_status tess_unit_pre_forward(tess_unit *unit) {
    if (unit && unit->block->bracket == TESS_BRACKET_BACKWARD) return open_recomputation(unit);
    TESS_TRY(expect_bracket(unit, TESS_BRACKET_NONE, __func__));
    return open_bracket(unit, TESS_BRACKET_FORWARD);
}

tess_status tess_unit_post_forward(tess_unit *unit) {
    if (unit && unit->block->bracket == TESS_BRACKET_RECOMPUTE) {
        close_recomputation(unit);
        return TESS_OK;
    }
    TESS_TRY(expect_bracket(unit, TESS_BRACKET_FORWARD, __func__));
    unit->block->forwarded = true;
    return close_forward(unit);
}

tess_status tess_unit_enter(tess_unit *unit) {
    TESS_TRY(expect_bracket(unit, TESS_BRACKET_NONE, __func__));
    return open_bracket(unit, TESS_BRACKET_ENTERED);
}

tess_status tess_unit_leave(tess_unit *unit) {
    TESS_TRY(expect_bracket(unit, TESS_BRACKET_ENTERED, __func__));
    return close_forward(unit);
}

tess_status tess_unit_pre_backward(tess_unit *unit) {
    TESS_TRY(expect_bracket(unit, TESS_BRACKET_NONE, __func__));
    if (!unit->block->forwarded)
        return tess_unit_refuse(unit, __func__, "it has run no forward since the last step");
    if (!unit->root->in_backward) tess_prefetch_rewind(unit->root);
    unit->root->in_backward = true;
    unit->root->stepped_by = NULL;
    return open_bracket(unit, TESS_BRACKET_BACKWARD);
}

static bool is_due(const tess_unit *unit) {
    return unit->grads.users == 0 && unit->grads.uses_done >= unit->grads.uses_expected;
}

tess_status tess_unit_post_backward(tess_unit *unit) {
    TESS_TRY(expect_bracket(unit, TESS_BRACKET_BACKWARD, __func__));
    tess_block *block = unit->block;
    count_users(block, TESS_BRACKET_BACKWARD, -1);
    end_bracket(unit, TESS_BRACKET_NONE);
    for (int32_t i = 0; i < block->needs.count; i++) {
        tess_unit *need = block->needs.items[i];
        need->grads.uses_done++;
        if (need->weights.users > 0 || need->weights.keep_after_backward) continue;
        if (is_due(need) || tess_blueprint_spread(&need->plan) != 1)
            TESS_TRY(tess_weights_drop(need));
    }
    if (unit->root->opts.backward_prefetch == TESS_BACKWARD_POST)
        TESS_TRY(tess_prefetch_after(unit->root, block, TESS_BRACKET_BACKWARD));
    for (int32_t i = 0; i < block->needs.count; i++) {
        tess_unit *need = block->needs.items[i];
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
    TESS_TRY(expect_bracket(unit, unit ? unit->block->bracket : TESS_BRACKET_NONE, __func__));
    tess_stream *last = tess_unit_compute(unit);
    for (int32_t i = 0; i < unit->block->needs.count; i++) {
        tess_unit *need = unit->block->needs.items[i];
        TESS_TRY(tess_weights_gather(need, false));
        need->weights.requested = true;
        if (need->weights.residence == TESS_GATHERING)
            last = unit->root->arena->streams[TESS_QUEUE_GATHER];
    }
    if (!ready) return TESS_OK;
    /* Some members may have been cast on the compute stream. */
    TESS_TRY(tess_arena_follow(unit->root->arena, last, tess_unit_compute(unit)));
    return tess_event_record(ready, last);
}

tess_status tess_unit_reshard(tess_unit *unit) {
    TESS_TRY(expect_bracket(unit, TESS_BRACKET_NONE, __func__));
    for (int32_t i = 0; i < unit->block->needs.count; i++)
        if (unit->block->needs.items[i]->weights.users == 0)
            TESS_TRY(tess_weights_drop(unit->block->needs.items[i]));
    return TESS_OK;
}

tess_status tess_fsdp_reshard(tess_fsdp *fsdp) {
    TESS_REQUIRE(fsdp);
    if (!fsdp->prepared) return TESS_OK;
    TESS_TRY(tess_fsdp_check_idle(fsdp, __func__));
    for (int32_t i = 0; i < fsdp->units.count; i++)
        TESS_TRY(tess_weights_drop(fsdp->units.items[i]));
    tess_prefetch_rewind(fsdp);
    return tess_arena_join(fsdp->arena);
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
        if (unit->block->bracket == TESS_BRACKET_RECOMPUTE) close_recomputation(unit);
        if (unit->block->bracket == TESS_BRACKET_NONE) continue;
        count_users(unit->block, unit->block->bracket, -1);
        end_bracket(unit, TESS_BRACKET_NONE);
    }
    TESS_TRY(tess_fsdp_reshard(fsdp));
    return tess_fsdp_zero_grad(fsdp);
}
