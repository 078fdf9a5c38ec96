/* Gathering hook groups ahead of their turn, by the order of the previous pass, by explicit
 * lists or by request. A wrong guess costs time and never a result: a phase gathers whatever it
 * finds missing. */
#include "shard/fsdp/internal.h"

/* Stops counting what has been gathered ahead, which may never be asked for now. */
static void forget_ahead(tess_fsdp *fsdp) {
    fsdp->ahead.count = 0;
}

/* The hook group's place among those ahead, or else the place that it would get. */
static int32_t place_ahead(const tess_fsdp *fsdp, const tess_hook_group *group) {
    int32_t place = 0;
    while (place < fsdp->ahead.count && fsdp->ahead.items[place]->hook_group != group) place++;
    return place;
}

void tess_prefetch_rewind(tess_fsdp *fsdp) {
    for (size_t i = 0; i < TESS_COUNT_OF(fsdp->orders); i++) fsdp->orders[i].cursor = 0;
    forget_ahead(fsdp);
}

void tess_prefetch_note(tess_fsdp *fsdp, tess_hook_group *group, tess_phase phase) {
    tess_units *ahead = &fsdp->ahead;
    const int32_t place = place_ahead(fsdp, group);
    const bool foreseen = place < ahead->count;
    if (foreseen) ahead->count--;
    for (int32_t i = place; i < ahead->count; i++) ahead->items[i] = ahead->items[i + 1];

    /* Passes that no backward ends simply start over. */
    tess_order *order = &fsdp->orders[phase];
    if (order->cursor == order->capacity ||
        (order->cursor > 0 && order->cursor == order->count && order->groups[0] == group)) {
        order->cursor = 0;
        forget_ahead(fsdp);
    }
    if (order->cursor == order->count || order->groups[order->cursor] != group) {
        if (order->cursor < order->count && !foreseen) forget_ahead(fsdp);
        order->groups[order->cursor] = group;
        order->count = order->cursor + 1;
    }
    order->cursor++;
}

/* Prefetches one of the units that `group` needs. */
static tess_status prefetch_unit(tess_fsdp *fsdp, const tess_hook_group *group, tess_unit *unit) {
    const int32_t place = place_ahead(fsdp, group);
    if (group->phase != TESS_PHASE_IDLE || place >= unit->plan.policy.prefetch_depth)
        return TESS_OK;
    TESS_TRY(tess_weights_gather(unit, true));
    if (place == fsdp->ahead.count && unit->weights.residence == TESS_GATHERING)
        fsdp->ahead.items[fsdp->ahead.count++] = group->members.items[0];
    return TESS_OK;
}

static tess_status prefetch_group(tess_fsdp *fsdp, const tess_hook_group *group, tess_phase phase) {
    for (int32_t i = 0; i < group->needs.count; i++)
        if (tess_hook_group_reads(group, phase, group->needs.items[i]))
            TESS_TRY(prefetch_unit(fsdp, group, group->needs.items[i]));
    return TESS_OK;
}

tess_status tess_unit_prefetch(tess_unit *unit) {
    TESS_REQUIRE(unit);
    TESS_TRY(tess_fsdp_check_ready(unit->root, __func__));
    return prefetch_unit(unit->root, unit->hook_group, unit);
}

tess_status tess_prefetch_after(tess_fsdp *fsdp, tess_hook_group *group, tess_phase phase) {
    const tess_pass pass = phase == TESS_PHASE_BACKWARD ? TESS_PASS_BACKWARD : TESS_PASS_FORWARD;
    if (group->listed[pass]) {
        for (int32_t i = 0; i < group->lists[pass].count; i++)
            TESS_TRY(prefetch_group(fsdp, group->lists[pass].items[i]->hook_group, phase));
        return TESS_OK;
    }
    if (pass == TESS_PASS_BACKWARD && fsdp->opts.backward_prefetch == TESS_BACKWARD_NONE)
        return TESS_OK;
    const tess_order *order = &fsdp->orders[phase];
    const int64_t end = tess_min(order->count, (int64_t)order->cursor + fsdp->opts.prefetch_depth);
    for (int64_t i = order->cursor; i < end; i++)
        TESS_TRY(prefetch_group(fsdp, order->groups[i], phase));
    return TESS_OK;
}

tess_status tess_unit_set_prefetch(tess_unit *unit, tess_pass pass, tess_unit *const *targets,
                                   int32_t count) {
    TESS_REQUIRE(unit);
    if (pass != TESS_PASS_FORWARD && pass != TESS_PASS_BACKWARD)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s': there is no pass %d", unit->name, pass);
    if (count < 0 || (count > 0 && !targets))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s': %d prefetch targets are given at %p",
                         unit->name, count, (const void *)targets);
    for (int32_t i = 0; i < count; i++)
        if (!targets[i] || targets[i]->root != unit->root)
            return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s': prefetch target %d is not of its root",
                             unit->name, i);
    tess_units *list = &unit->hook_group->lists[pass];
    TESS_TRY(TESS_RESERVE(list->items, list->capacity, count));
    for (int32_t i = 0; i < count; i++) list->items[i] = targets[i];
    list->count = count;
    unit->hook_group->listed[pass] = targets != NULL;
    return TESS_OK;
}
