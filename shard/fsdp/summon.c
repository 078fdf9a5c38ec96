/* Whole parameters outside training, gathered on the compute stream.
 *
 * Note [A summons borrows idle slots]
 * A free gather slot was last used on the compute stream, or on one that it has waited for, and a
 * gradient slot is free behind its `freed` event. Their next users follow the compute stream. So
 * borrowing them takes no other wait, and no host wait at all. Which slots fit depends on sizes,
 * which differ between ranks. That is safe only while no phase looks for a slot, so not in an arena
 * that another root shares. */
#include "shard/fsdp/internal.h"

#include <stdio.h>
#include <stdlib.h>

enum { VALUE, GRADIENT, ROLES };

typedef struct summoned {
    bool selected[ROLES];
    void *data[ROLES];
} summoned;

typedef struct loan {
    tess_slot *slot;
    int64_t used_bytes;
} loan;

/* A need for memory: met from a slot, or else at `offset` in an allocation. */
typedef struct request {
    void **data;
    tess_memory memory;
    int64_t offset;
} request;

struct tess_summons {
    tess_fsdp *root;
    tess_summons *outer;
    tess_summon_opts opts;
    summoned *params; /* by their index in the root */
    void *transit,
        *scratch; /* device memory for one tensor that is not kept there, and its gather */

    loan *loans; /* every slot that was idle, whether it has been borrowed or not */
    request *unmet;
    size_t loan_count, loan_capacity, unmet_count, unmet_capacity;
    void *allocated[TESS_MEMORY_HOST + 1]; /* by memory */
    int64_t allocated_bytes[TESS_MEMORY_HOST + 1];
};

static int64_t whole_bytes(const tess_param *param) {
    return tess_bytes_of(param->cut->numel, param->info.shard.dtype);
}

static bool receives(const tess_summons *summons, const tess_param *param) {
    return !summons->opts.rank0_only || tess_rank_in(param->info.unit->data_group) == 0;
}

static tess_memory memory_of(const tess_summons *summons) {
    return summons->opts.offload_to_cpu ? TESS_MEMORY_HOST : TESS_MEMORY_DEVICE;
}

static void *shard_of(const tess_param *param, int role) {
    return role == VALUE ? param->info.shard_data : param->grad_data;
}

static tess_status select_param(tess_summons *summons, const tess_param *param) {
    tess_unit *unit = param->info.unit;
    bool *selected = summons->params[param->index].selected;
    selected[VALUE] = true;
    if (!summons->opts.with_grads || param->info.kind != TESS_PARAM_TRAINABLE) return TESS_OK;
    if (tess_grads_held_back(unit))
        return tess_unit_refuse(unit, "tess_fsdp_summon", "its gradients are not reduced yet");
    selected[GRADIENT] = tess_grads_have(unit, TESS_GRADS_REDUCED);
    return TESS_OK;
}

static bool brings(const tess_summons *summons, const tess_unit *named, const tess_unit *unit) {
    if (!summons->opts.whole_blocks) return named == unit;
    while (unit && unit->hook_group != named->hook_group) unit = unit->parent;
    return unit != NULL;
}

/* Only the ranks of `mesh` have called, so a tie to a unit on another is not followed. */
static tess_status select_params(tess_summons *summons, const tess_unit *first,
                                 const tess_mesh *mesh) {
    const tess_fsdp *fsdp = summons->root;
    const tess_summon_opts *opts = &summons->opts;
    for (int32_t i = 0; i < fsdp->units.count; i++) {
        const tess_unit *unit = fsdp->units.items[i];
        bool wanted = first ? brings(summons, first, unit) : opts->unit_count == 0;
        for (int32_t j = 0; j < opts->unit_count; j++)
            wanted = wanted || brings(summons, opts->units[j], unit);
        for (int32_t j = 0; j < unit->name_count && wanted; j++) {
            const tess_param *param = unit->names[j].param;
            if (mesh == fsdp->mesh || mesh == param->info.unit->mesh)
                TESS_TRY(select_param(summons, param));
        }
    }
    return TESS_OK;
}

static tess_status check_and_select(tess_summons *summons, const tess_unit *unit,
                                    const tess_mesh *mesh) {
    const tess_fsdp *fsdp = summons->root;
    const tess_summon_opts *opts = &summons->opts;
    if (opts->writeback && opts->rank0_only)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "writeback needs the parameters on all ranks");
    if (unit && unit->root != fsdp)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s' is in another root", unit->name);
    if (opts->unit_count < 0 || (opts->unit_count > 0 && !opts->units))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "units does not hold %d units", opts->unit_count);
    for (int32_t i = 0; i < opts->unit_count; i++)
        if (!opts->units[i] || opts->units[i]->root != fsdp)
            return TESS_FAIL(TESS_ERR_ARGUMENT, "units[%d] is NULL or in another root", i);
    if (!fsdp->summoned) TESS_TRY(tess_fsdp_check_idle(fsdp, "tess_fsdp_summon"));
    TESS_TRY(TESS_NEW(summons->params, fsdp->param_count));
    return select_params(summons, unit, mesh);
}

/* Ranks that differ see each other's options in the message, and compare the parameters. */
static tess_status agree_on_arguments(const tess_summons *summons, const tess_summon_opts *opts,
                                      tess_mesh *mesh, tess_status status) {
    char what[96];
    snprintf(what, sizeof what, "tess_fsdp_summon(%s%s%s%s )", opts->writeback ? " writeback" : "",
             opts->rank0_only ? " rank0_only" : "", opts->offload_to_cpu ? " offload_to_cpu" : "",
             opts->with_grads ? " with_grads" : "");
    uint64_t digest = tess_digest_string(0, what);
    for (int32_t i = 0; status == TESS_OK && i < summons->root->param_count; i++)
        for (int role = VALUE; role < ROLES; role++)
            if (summons->params[i].selected[role])
                digest = tess_digest_int(digest, i * ROLES + role);
    return tess_mesh_agree(mesh, status, digest, what);
}

static tess_status note_if_idle(tess_summons *summons, tess_slot *slots, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        if (!slots[i].data || slots[i].holder || slots[i].summons) continue;
        TESS_TRY(TESS_RESERVE(summons->loans, summons->loan_capacity, summons->loan_count + 1));
        summons->loans[summons->loan_count++].slot = &slots[i];
    }
    return TESS_OK;
}

/* Gather slots come first, since they need no wait. */
static tess_status find_idle_slots(tess_summons *summons) {
    const tess_arena *arena = summons->root->arena;
    const size_t count = arena->references == 1 ? arena->pools_capacity : 0;
    for (size_t i = 0; i < 2 * count; i++) {
        const tess_pool *pool =
            i < count ? &arena->pools[i].gather : &arena->pools[i - count].gradient;
        TESS_TRY(note_if_idle(summons, pool->slots, pool->count));
    }
    for (int32_t i = 0; i < summons->root->units.count; i++)
        TESS_TRY(note_if_idle(summons, &summons->root->units.items[i]->grads.own, 1));
    return TESS_OK;
}

static tess_status ask(tess_summons *summons, tess_memory memory, int64_t bytes, void **data) {
    if (bytes == 0) return TESS_OK;
    for (size_t i = 0; i < summons->loan_count && memory == TESS_MEMORY_DEVICE; i++) {
        loan *l = &summons->loans[i];
        if (l->used_bytes + bytes > l->slot->bytes) continue;
        *data = tess_element(l->slot->data, TESS_U8, l->used_bytes);
        l->used_bytes += tess_round_up(bytes, 256);
        if (l->slot->summons) return TESS_OK;
        l->slot->summons = summons;
        return tess_stream_wait(tess_context_stream(summons->root->context), l->slot->freed);
    }
    TESS_TRY(TESS_RESERVE(summons->unmet, summons->unmet_capacity, summons->unmet_count + 1));
    summons->unmet[summons->unmet_count++] =
        (request){data, memory, summons->allocated_bytes[memory]};
    summons->allocated_bytes[memory] += tess_round_up(bytes, 256);
    return TESS_OK;
}

static tess_status allocate_the_rest(tess_summons *summons) {
    tess_context *context = summons->root->context;
    /* See Note [Allocating in a step]. */
    if (summons->allocated_bytes[TESS_MEMORY_DEVICE] > 0) TESS_TRY(tess_context_sync(context));
    for (tess_memory memory = 0; memory < TESS_COUNT_OF(summons->allocated); memory++)
        TESS_TRY(tess_memory_alloc(context, memory, (size_t)summons->allocated_bytes[memory],
                                   &summons->allocated[memory]));
    for (size_t i = 0; i < summons->unmet_count; i++) {
        const request *r = &summons->unmet[i];
        *r->data = tess_element(summons->allocated[r->memory], TESS_U8, r->offset);
    }
    return TESS_OK;
}

/* A gathered copy of what will be written back would go stale, and a prefetch may be reading it. */
static tess_status prepare_units(const tess_summons *summons) {
    for (int32_t i = 0; i < summons->root->param_count; i++) {
        tess_unit *unit = summons->root->params[i]->info.unit;
        const bool *selected = summons->params[i].selected;
        if (selected[VALUE] && summons->opts.writeback) TESS_TRY(tess_weights_drop(unit));
        if (!selected[GRADIENT]) continue;
        if (unit->grads.in_flight)
            TESS_TRY(tess_stream_wait(tess_unit_compute(unit), unit->grads.in_flight));
        TESS_TRY(tess_grads_rescale(unit, 1.0));
    }
    return TESS_OK;
}

static tess_status find_memory(tess_summons *summons) {
    TESS_TRY(prepare_units(summons));
    TESS_TRY(find_idle_slots(summons));
    int64_t transit_bytes = 0, scratch_bytes = 0;
    for (int32_t i = 0; i < summons->root->param_count; i++) {
        const tess_param *param = summons->root->params[i];
        summoned *entry = &summons->params[i];
        if (!entry->selected[VALUE]) continue;
        for (int role = VALUE; role < ROLES && receives(summons, param); role++)
            if (entry->selected[role])
                TESS_TRY(ask(summons, memory_of(summons), whole_bytes(param), &entry->data[role]));
        if (!receives(summons, param) || summons->opts.offload_to_cpu)
            transit_bytes = tess_max(transit_bytes, whole_bytes(param));
        scratch_bytes = tess_max(scratch_bytes,
                                 tess_param_gather_scratch_bytes(param, param->info.shard.dtype));
    }
    TESS_TRY(ask(summons, TESS_MEMORY_DEVICE, transit_bytes, &summons->transit));
    TESS_TRY(ask(summons, TESS_MEMORY_DEVICE, scratch_bytes, &summons->scratch));
    return allocate_the_rest(summons);
}

/* Between two summonses. The program may touch host memory as soon as the call returns. */
static tess_status copy_whole(const tess_summons *to, const tess_summons *from,
                              const tess_param *param, int role) {
    void *dst = to->params[param->index].data[role];
    if (!dst) return TESS_OK;
    const bool on_host = to->opts.offload_to_cpu || from->opts.offload_to_cpu;
    return (on_host ? tess_op_download : tess_op_copy)(tess_context_stream(to->root->context), dst,
                                                       from->params[param->index].data[role],
                                                       (size_t)whole_bytes(param));
}

static tess_status gather_one(const tess_summons *summons, const tess_param *param, int role) {
    for (const tess_summons *outer = summons->root->summoned; outer; outer = outer->outer)
        if (outer->opts.writeback && outer->params[param->index].selected[role])
            return copy_whole(summons, outer, param, role);
    void *kept = summons->params[param->index].data[role];
    void *whole = kept && !summons->opts.offload_to_cpu ? kept : summons->transit;
    TESS_TRY(tess_param_gather(param, shard_of(param, role), param->info.shard.dtype, whole,
                               summons->scratch));
    if (!kept || whole == kept) return TESS_OK;
    return tess_op_download(tess_context_stream(summons->root->context), kept, whole,
                            (size_t)whole_bytes(param));
}

static tess_status gather_all(const tess_summons *summons) {
    tess_failure first = {0};
    for (int32_t i = 0; i < summons->root->param_count; i++)
        for (int role = VALUE; role < ROLES; role++)
            if (summons->params[i].selected[role])
                tess_failure_keep_first(&first,
                                        gather_one(summons, summons->root->params[i], role));
    return tess_failure_result(&first);
}

/* Returns `status`, or else its own. */
static tess_status destroy(tess_summons *summons, tess_status status) {
    if (!summons) return status;
    tess_context *context = summons->root->context;
    tess_failure first = {0};
    tess_failure_keep_first(&first, status);
    for (size_t i = 0; i < summons->loan_count; i++) {
        tess_slot *slot = summons->loans[i].slot;
        if (slot->summons != summons) continue;
        slot->summons = NULL;
        tess_failure_keep_first(&first, tess_stream_poison(tess_context_stream(context), slot->data,
                                                           (size_t)slot->bytes));
    }
    for (size_t i = 0; i < TESS_COUNT_OF(summons->allocated); i++)
        tess_memory_free(context, summons->allocated[i]);
    tess_fsdp_release(&summons->root);
    free(summons->params);
    free(summons->loans);
    free(summons->unmet);
    free(summons);
    return tess_failure_result(&first);
}

tess_status tess_fsdp_summon(tess_fsdp *fsdp, tess_unit *unit, const tess_summon_opts *opts,
                             tess_summons **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(fsdp);
    tess_summons *summons = NULL;
    tess_summon_opts ours = {0};
    tess_status status = TESS_IMPORT(tess_summon_opts, &ours, opts);
    const bool alone = unit && unit->root == fsdp && ours.unit_count == 0 && !ours.whole_blocks;
    tess_mesh *mesh = alone ? unit->mesh : fsdp->mesh;
    if (status == TESS_OK) status = TESS_NEW(summons, 1);
    if (summons) {
        summons->root = tess_fsdp_retain(fsdp);
        summons->opts = ours;
        status = check_and_select(summons, unit, mesh);
    }
    status = agree_on_arguments(summons, &ours, mesh, status);
    if (status == TESS_OK) status = tess_mesh_agree(mesh, find_memory(summons), 0, __func__);
    if (status == TESS_OK) status = tess_mesh_agree(mesh, gather_all(summons), 0, __func__);
    if (status != TESS_OK) return destroy(summons, status);
    summons->outer = fsdp->summoned;
    *out = fsdp->summoned = summons;
    return TESS_OK;
}

static tess_status view(const tess_summons *summons, tess_param *param, int role, tess_view *out) {
    TESS_REQUIRE(summons);
    TESS_REQUIRE(param);
    TESS_REQUIRE(out);
    if (param->info.unit->root != summons->root || !summons->params[param->index].selected[VALUE])
        return TESS_FAIL(TESS_ERR_NOT_FOUND, "parameter '%s' was not summoned", param->info.name);
    if (role == GRADIENT && !summons->opts.with_grads)
        return TESS_FAIL(TESS_ERR_STATE, "'%s' was summoned without with_grads", param->info.name);
    const summoned *entry = &summons->params[param->index];
    *out = (tess_view){0};
    if (!entry->selected[role] || !receives(summons, param)) return TESS_OK;
    return tess_param_present(param, role == VALUE ? TESS_VIEW_STATE : TESS_VIEW_GRAD,
                              entry->data[role], param->info.shard.dtype, memory_of(summons), out);
}

tess_status tess_summons_value(tess_summons *summons, tess_param *param, tess_view *out) {
    return view(summons, param, VALUE, out);
}

tess_status tess_summons_grad(tess_summons *summons, tess_param *param, tess_view *out) {
    return view(summons, param, GRADIENT, out);
}

static tess_status write_back(const tess_summons *summons) {
    for (int32_t i = 0; i < summons->root->param_count; i++) {
        const tess_param *param = summons->root->params[i];
        for (int role = VALUE; role < ROLES; role++) {
            if (!summons->params[i].selected[role]) continue;
            const tess_tensor whole = {summons->params[i].data[role], param->info.shard.dtype,
                                       memory_of(summons)};
            TESS_TRY(tess_param_take(param, &whole, shard_of(param, role), whole.dtype));
            for (const tess_summons *outer = summons->outer; outer; outer = outer->outer)
                TESS_TRY(copy_whole(outer, summons, param, role));
        }
    }
    return TESS_OK;
}

tess_status tess_summons_end(tess_summons **handle) {
    if (!handle || !*handle) return TESS_OK;
    tess_summons *summons = *handle, **link = &summons->root->summoned;
    *handle = NULL;
    while (*link != summons) link = &(*link)->outer;
    *link = summons->outer;
    return destroy(summons, summons->opts.writeback ? write_back(summons) : TESS_OK);
}
