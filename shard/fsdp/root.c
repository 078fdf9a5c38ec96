/* A root's life: creation, the plan of its arena, and its end. */
#include "ext/extension.h"
#include "shard/fsdp/internal.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* A recorded pass has room to open each hook group this many times. */
#define OPENINGS_PER_PASS 4

static tess_status keep_axis_name(const tess_mesh *mesh, const char *name, const char **kept) {
    int32_t axis = 0;
    TESS_TRY(tess_mesh_find_axis(mesh, name, &axis));
    *kept = tess_mesh_axis_name(mesh, axis);
    return TESS_OK;
}

static tess_status build_root(tess_fsdp *fsdp, const char *axis, const tess_fsdp_opts *opts) {
    tess_fsdp_opts imported, *ours = &fsdp->opts;
    TESS_TRY(tess_fsdp_opts_import(opts, &imported));
    *ours = imported;
    if (ours->extension) tess_extension_retain(ours->extension);
    if (!axis) return TESS_FAIL(TESS_ERR_ARGUMENT, "the shard axis is NULL");
    TESS_TRY(keep_axis_name(fsdp->mesh, axis, &fsdp->shard_axis));
    if (ours->replicate_axis)
        TESS_TRY(keep_axis_name(fsdp->mesh, ours->replicate_axis, &ours->replicate_axis));
    if (ours->replicate_axis == fsdp->shard_axis)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "axis '%s' cannot both shard and replicate", axis);

    const tess_fsdp *share = ours->share;
    ours->share = NULL;
    if (!share) return tess_arena_create(fsdp->context, &fsdp->arena);
    if (share->context != fsdp->context)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the root to share with is of another context");
    fsdp->arena = share->arena;
    fsdp->arena->references++;
    return TESS_OK;
}

tess_status tess_fsdp_create(tess_mesh *mesh, const char *axis, const tess_fsdp_opts *opts,
                             tess_fsdp **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    tess_fsdp *fsdp = NULL;
    uint64_t digest = 0;
    tess_status status = TESS_NEW(fsdp, 1);
    if (status == TESS_OK) {
        fsdp->references = 1;
        fsdp->context = tess_mesh_context(mesh);
        fsdp->mesh = tess_mesh_retain(mesh);
        status = build_root(fsdp, axis, opts);
    }
    if (status == TESS_OK) {
        digest = tess_digest_string(digest, axis);
        digest = tess_digest_int(digest, fsdp->opts.prefetch_depth);
        digest = tess_digest_int(digest, fsdp->opts.gradient_buffers);
        digest = tess_digest_int(digest, fsdp->opts.backward_prefetch);
    }
    status = tess_mesh_agree(mesh, status, digest, __func__);
    if (status != TESS_OK) tess_fsdp_release(&fsdp);
    *out = fsdp;
    return status;
}

tess_fsdp *tess_fsdp_retain(tess_fsdp *fsdp) {
    fsdp->references++;
    return fsdp;
}

void tess_fsdp_release(tess_fsdp **handle) {
    if (!handle || !*handle) return;
    tess_fsdp *fsdp = *handle;
    *handle = NULL;
    if (--fsdp->references > 0) return;

    /* The ranges of running phases point at the units' names. */
    for (int32_t i = 0; i < fsdp->running_phases; i++)
        tess_stream_range_end(tess_context_stream(fsdp->context));
    for (int32_t i = fsdp->units.count - 1; i >= 0; i--) tess_unit_destroy(fsdp->units.items[i]);
    for (size_t i = 0; i < TESS_COUNT_OF(fsdp->orders); i++) free((void *)fsdp->orders[i].groups);
    tess_slot_clear(fsdp->context, &fsdp->statistics);
    tess_extension_release(&fsdp->opts.extension);
    tess_arena_release(&fsdp->arena);
    tess_mesh_release(&fsdp->mesh);
    free((void *)fsdp->units.items);
    free((void *)fsdp->ahead.items);
    free((void *)fsdp->params);
    free(fsdp);
}

tess_status tess_units_append(tess_units *units, tess_unit *unit) {
    TESS_TRY(TESS_RESERVE(units->items, units->capacity, units->count + 1));
    units->items[units->count++] = unit;
    return TESS_OK;
}

static tess_status add_need(tess_hook_group *group, tess_unit *unit) {
    for (int32_t i = 0; i < group->needs.count; i++)
        if (group->needs.items[i] == unit) return TESS_OK;
    TESS_TRY(tess_units_append(&group->needs, unit));
    unit->grads.uses_expected++;
    if (unit->hook_group != group) unit->plan.tied = true;
    return TESS_OK;
}

static tess_status find_needs(tess_hook_group *group) {
    for (int32_t i = 0; i < group->members.count; i++)
        TESS_TRY(add_need(group, group->members.items[i]));
    for (int32_t i = 0; i < group->members.count; i++) {
        const tess_unit *member = group->members.items[i];
        for (int32_t j = 0; j < member->name_count; j++) {
            const tess_param *param = member->names[j].param;
            if (param->cut->segment >= 0) TESS_TRY(add_need(group, param->info.unit));
        }
    }
    return TESS_OK;
}

static tess_status relate_units(tess_fsdp *fsdp) {
    tess_nesting nesting = {0};
    for (int32_t i = 0; i < fsdp->units.count; i++) {
        TESS_TRY(find_needs(&fsdp->units.items[i]->own_hook_group));
        tess_nesting_count(&nesting, &fsdp->units.items[i]->plan);
    }
    for (int32_t i = 0; i < fsdp->units.count; i++)
        tess_nesting_apply(&nesting, &fsdp->units.items[i]->plan);
    return TESS_OK;
}

static tess_status reserve_own_buffers(tess_unit *unit) {
    tess_context *context = unit->root->context;
    const tess_memory device = TESS_MEMORY_DEVICE;
    const tess_demand demand = tess_unit_plan_demand(&unit->plan);
    if (demand.keeps_gathered || unit->weights.keep_after_backward)
        TESS_TRY(tess_slot_reserve(context, &unit->weights.own, device, demand.gather_bytes));
    if (demand.keeps_gradient || unit->grads.sync == TESS_SYNC_NONE)
        TESS_TRY(tess_slot_reserve(context, &unit->grads.own, device, demand.gradient_bytes));
    return tess_slot_reserve(context, &unit->weights.post_forward, device,
                             demand.post_forward_bytes);
}

/* Offloaded units share the arena's staging buffers, and so the streams that order their use. */
static tess_status find_streams(tess_unit *unit) {
    tess_arena *arena = unit->root->arena;
    unit->streams = &arena->streams;
    if (unit->mesh == unit->root->mesh || tess_group_size(unit->data_group) == 1 ||
        tess_unit_plan_offloaded(&unit->plan))
        return TESS_OK;
    return tess_arena_streams(arena, unit->data_group, &unit->streams);
}

static tess_status plan_root(tess_fsdp *fsdp) {
    if (fsdp->prepared) return TESS_FAIL(TESS_ERR_STATE, "the root is prepared already");
    TESS_TRY(relate_units(fsdp));
    TESS_TRY(TESS_RESERVE(fsdp->ahead.items, fsdp->ahead.capacity, fsdp->units.count));
    for (size_t i = TESS_PHASE_FORWARD; i < TESS_COUNT_OF(fsdp->orders); i++) {
        tess_order *order = &fsdp->orders[i];
        free((void *)order->groups);
        order->capacity = OPENINGS_PER_PASS * fsdp->units.count;
        TESS_TRY(TESS_NEW(order->groups, order->capacity));
    }
    for (int32_t i = 0; i < fsdp->units.count; i++) {
        tess_unit *unit = fsdp->units.items[i];
        TESS_TRY(tess_arena_size_add(&fsdp->arena->size, &unit->plan, &fsdp->opts, &unit->pools));
        TESS_TRY(reserve_own_buffers(unit));
        TESS_TRY(find_streams(unit));
    }
    TESS_TRY(tess_statistics_reserve(fsdp));
    return tess_arena_allocate(fsdp->arena);
}

tess_status tess_fsdp_prepare(tess_fsdp *fsdp) {
    TESS_REQUIRE(fsdp);
    TESS_TRY(tess_mesh_agree(fsdp->mesh, plan_root(fsdp), 0, __func__));
    fsdp->prepared = true;
    return TESS_OK;
}

/* Note [Allocating in a step]
 * Allocating while a collective waits for a peer can deadlock NCCL, so the streams drain first. No
 * decision to allocate depends on a size or on timing, so all ranks of the mesh come here together,
 * and one rank's failure can reach them all. */
tess_status tess_unit_grow(tess_unit *unit, tess_slot *slot, int64_t bytes) {
    tess_context *context = unit->root->context;
    tess_status status = tess_context_sync(context);
    if (status == TESS_OK) status = tess_slot_reserve(context, slot, TESS_MEMORY_DEVICE, bytes);
    status = tess_error_wrap(status, "an unplanned buffer for unit '%s'", unit->name);
    status = tess_mesh_agree(unit->mesh, status, tess_digest_string(0, unit->name),
                             "allocating an unplanned FSDP buffer");
    if (status != TESS_OK) tess_slot_clear(context, slot);
    return status;
}

tess_status tess_unit_refuse(const tess_unit *unit, const char *call, const char *need) {
    static const char *const phases[] = {"idle", "in forward", "in backward", "entered",
                                         "in recomputation"};
    const char *state = !unit->root->prepared  ? "not prepared"
                        : unit->root->summoned ? "summoned"
                                               : phases[unit->hook_group->phase];
    return TESS_FAIL(TESS_ERR_STATE, "%s: unit '%s' is %s; %s", call, unit->name, state, need);
}

tess_status tess_fsdp_check_ready(const tess_fsdp *fsdp, const char *call) {
    if (!fsdp->prepared) return TESS_FAIL(TESS_ERR_STATE, "%s: call tess_fsdp_prepare first", call);
    if (fsdp->summoned) return TESS_FAIL(TESS_ERR_STATE, "%s: call tess_summons_end first", call);
    return TESS_OK;
}

tess_status tess_fsdp_check_idle(const tess_fsdp *fsdp, const char *call) {
    TESS_TRY(tess_fsdp_check_ready(fsdp, call));
    for (int32_t i = fsdp->units.count - 1; i >= 0 && fsdp->running_phases > 0; i--)
        if (fsdp->units.items[i]->own_hook_group.phase != TESS_PHASE_IDLE)
            return tess_unit_refuse(fsdp->units.items[i], call, "end that phase first");
    return TESS_OK;
}

int tess_name_compare(const void *a, const void *b) {
    return strcmp(((const tess_name *)a)->text, ((const tess_name *)b)->text);
}

tess_status tess_fsdp_find_param(const tess_fsdp *fsdp, const char *name, tess_param **out) {
    TESS_REQUIRE(fsdp);
    TESS_REQUIRE(name);
    TESS_REQUIRE(out);
    const tess_name key = {.text = (char *)name};
    tess_name *const *found = (tess_name *const *)tfind(&key, &fsdp->names, tess_name_compare);
    if (!found) return TESS_FAIL(TESS_ERR_NOT_FOUND, "there is no parameter '%s'", name);
    *out = (*found)->param;
    return TESS_OK;
}

tess_unit *tess_fsdp_unit(const tess_fsdp *fsdp, int32_t index) {
    return fsdp && index >= 0 && index < fsdp->units.count ? fsdp->units.items[index] : NULL;
}

tess_mesh *tess_fsdp_mesh(const tess_fsdp *fsdp) {
    return fsdp->mesh;
}

int32_t tess_fsdp_param_count(const tess_fsdp *fsdp) {
    return fsdp->param_count;
}

tess_param *tess_fsdp_param(const tess_fsdp *fsdp, int32_t index) {
    return fsdp->params[index];
}
