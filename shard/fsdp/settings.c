/* Settings that a program may change between passes. */
#include "shard/fsdp/internal.h"

#include <math.h>

/* The units that a setting applies to. */
typedef struct selection {
    tess_unit *const *begin, *const *end;
} selection;

static tess_status select_units(const tess_fsdp *fsdp, tess_unit *const *unit, const char *call,
                                selection *out) {
    if (!fsdp) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: fsdp is NULL", call);
    if (*unit && (*unit)->root != fsdp)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: unit '%s' is in another root", call,
                         (*unit)->name);
    const bool all = !*unit && fsdp->units.count > 0;
    out->begin = all ? fsdp->units.items : unit;
    out->end = out->begin + (all ? fsdp->units.count : *unit != NULL);
    return TESS_OK;
}

tess_status tess_fsdp_set_grad_sync(tess_fsdp *fsdp, tess_unit *unit, tess_grad_sync sync) {
    selection units;
    TESS_TRY(select_units(fsdp, &unit, __func__, &units));
    if (sync != TESS_SYNC_ALL && sync != TESS_SYNC_SHARDS && sync != TESS_SYNC_NONE)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: %d is not a tess_grad_sync", __func__, sync);
    for (tess_unit *const *each = units.begin; each < units.end; each++) (*each)->grads.sync = sync;
    return TESS_OK;
}

tess_status tess_fsdp_set_grad_divisor(tess_fsdp *fsdp, tess_unit *unit, double divisor) {
    selection units;
    TESS_TRY(select_units(fsdp, &unit, __func__, &units));
    if (!isfinite(divisor) || divisor < 0)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: the divisor is %g", __func__, divisor);
    for (tess_unit *const *each = units.begin; each < units.end; each++)
        if (tess_grads_held_back(*each) && tess_grads_have(*each, TESS_GRADS_REDUCED) &&
            (*each)->grads.divisor != divisor)
            return tess_unit_refuse(*each, __func__,
                                    "it is adding unreduced gradients to reduced ones");
    for (tess_unit *const *each = units.begin; each < units.end; each++)
        (*each)->grads.divisor = divisor;
    return TESS_OK;
}

static tess_status change_reshard(tess_unit *unit, int32_t reshard) {
    const int32_t before = unit->plan.policy.reshard_after_forward;
    tess_group *const group_before = unit->weights.post_forward_group;
    const int32_t ranks_before = tess_unit_plan_post_forward_ranks(&unit->plan);
    unit->plan.policy.reshard_after_forward = reshard;
    const int32_t ranks = tess_unit_plan_post_forward_ranks(&unit->plan);
    if (ranks == ranks_before) return TESS_OK;

    const tess_status status =
        ranks < 2 ? TESS_OK
                  : tess_mesh_agree(unit->mesh, tess_unit_connect_post_forward(unit),
                                    (uint64_t)ranks, "tess_fsdp_set_reshard_after_forward");
    if (status != TESS_OK) {
        unit->plan.policy.reshard_after_forward = before;
        unit->weights.post_forward_group = group_before;
        return status;
    }
    unit->weights.post_forward_valid = false;
    tess_slot_clear(unit->root->context, &unit->weights.post_forward);
    return TESS_OK;
}

tess_status tess_fsdp_set_reshard_after_forward(tess_fsdp *fsdp, tess_unit *unit, int32_t reshard) {
    selection units;
    TESS_TRY(select_units(fsdp, &unit, __func__, &units));
    for (tess_unit *const *each = units.begin; each < units.end; each++)
        TESS_TRY(tess_error_wrap(tess_unit_plan_check_reshard(&(*each)->plan, reshard), "unit '%s'",
                                 (*each)->name));
    for (tess_unit *const *each = units.begin; each < units.end; each++)
        TESS_TRY(change_reshard(*each, reshard));
    return TESS_OK;
}

tess_status tess_fsdp_set_reshard_after_backward(tess_fsdp *fsdp, tess_unit *unit, bool reshard) {
    selection units;
    TESS_TRY(select_units(fsdp, &unit, __func__, &units));
    for (tess_unit *const *each = units.begin; each < units.end; each++)
        (*each)->weights.keep_after_backward = !reshard;
    return TESS_OK;
}

tess_status tess_fsdp_set_last_backward(tess_fsdp *fsdp, bool last) {
    TESS_REQUIRE(fsdp);
    fsdp->defer_join = !last;
    return TESS_OK;
}

tess_status tess_fsdp_set_all_reduce_hook(tess_fsdp *fsdp, tess_unit *unit,
                                          tess_all_reduce_hook hook, void *user,
                                          tess_stream *stream) {
    selection units;
    TESS_TRY(select_units(fsdp, &unit, __func__, &units));
    if (fsdp->prepared)
        return TESS_FAIL(TESS_ERR_STATE, "%s: the root is prepared already", __func__);
    if (stream && tess_stream_context(stream) != fsdp->context)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: the stream is of another context", __func__);
    for (tess_unit *const *each = units.begin; each < units.end; each++) {
        (*each)->plan.hooked = hook != NULL;
        (*each)->grads.hook = hook;
        (*each)->grads.hook_user = user;
        (*each)->grads.hook_stream = stream;
    }
    return TESS_OK;
}

tess_status tess_fsdp_set_collective_hook(tess_fsdp *fsdp, tess_unit *unit,
                                          tess_collective_hook hook, void *user) {
    selection units;
    TESS_TRY(select_units(fsdp, &unit, __func__, &units));
    for (tess_unit *const *each = units.begin; each < units.end; each++) {
        (*each)->collective_hook = hook;
        (*each)->collective_user = user;
    }
    return TESS_OK;
}
