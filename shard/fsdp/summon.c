/* Whole parameters outside training. They are gathered on the compute stream into memory of their
 * own, so the arena and its streams never learn of them. */
#include "shard/fsdp/internal.h"

#include <stdlib.h>

enum { VALUE, GRADIENT, ROLES };

typedef struct summoned {
    bool selected[ROLES];
    void *data[ROLES];
} summoned;

struct tess_summons {
    tess_fsdp *root;
    tess_summon_opts opts;
    summoned *params; /* by their index in the root */
    void *transit;    /* device memory for one tensor that is not kept there */
};

static size_t whole_bytes(const tess_param *param) {
    return (size_t)param->cut->numel * tess_dtype_bytes(param->info.shard.dtype);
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
    summoned *entry = &summons->params[param->index];
    entry->selected[VALUE] = true;
    if (summons->opts.with_grads && param->info.kind == TESS_PARAM_TRAINABLE) {
        if (tess_grads_held_back(unit))
            return tess_unit_refuse(unit, "tess_fsdp_summon", "its gradients are not reduced yet");
        entry->selected[GRADIENT] = tess_grads_have(unit, TESS_GRADS_REDUCED);
        TESS_TRY(tess_grads_rescale(unit, 1.0));
    }
    for (int role = VALUE; role < ROLES && receives(summons, param); role++)
        if (entry->selected[role])
            TESS_TRY(tess_memory_alloc(summons->root->context, memory_of(summons),
                                       whole_bytes(param), &entry->data[role]));
    return TESS_OK;
}

static tess_status prepare(tess_summons *summons, const tess_unit *unit,
                           const tess_summon_opts *opts) {
    tess_fsdp *fsdp = summons->root;
    TESS_TRY(TESS_IMPORT(tess_summon_opts, &summons->opts, opts));
    if (summons->opts.writeback && summons->opts.rank0_only)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "writeback needs the parameters on all ranks");
    if (unit && unit->root != fsdp)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s' is in another root", unit->name);
    TESS_TRY(tess_fsdp_check_idle(fsdp, "tess_fsdp_summon"));
    TESS_TRY(tess_fsdp_reshard(fsdp));
    TESS_TRY(tess_context_sync(fsdp->context)); /* see Note [Allocating in a step] */
    TESS_TRY(TESS_NEW(summons->params, fsdp->param_count));

    size_t transit_bytes = 0;
    for (int32_t i = 0; i < fsdp->param_count; i++) {
        const tess_param *param = fsdp->params[i];
        if (unit && param->info.unit != unit) continue;
        TESS_TRY(select_param(summons, param));
        const bool stays = receives(summons, param) && !summons->opts.offload_to_cpu;
        if (!stays && whole_bytes(param) > transit_bytes) transit_bytes = whole_bytes(param);
    }
    return tess_memory_alloc(fsdp->context, TESS_MEMORY_DEVICE, transit_bytes, &summons->transit);
}

static tess_status gather_one(const tess_summons *summons, const tess_param *param, int role) {
    void *kept = summons->params[param->index].data[role];
    void *whole = kept && !summons->opts.offload_to_cpu ? kept : summons->transit;
    TESS_TRY(tess_param_gather(param, shard_of(param, role), param->info.shard.dtype, whole));
    if (!kept || whole == kept) return TESS_OK;
    return tess_op_download(tess_context_stream(summons->root->context), kept, whole,
                            whole_bytes(param));
}

static tess_status gather_all(tess_summons *summons) {
    tess_failure first = {0};
    for (int32_t i = 0; i < summons->root->param_count; i++)
        for (int role = VALUE; role < ROLES; role++)
            if (summons->params[i].selected[role])
                tess_failure_keep_first(&first,
                                        gather_one(summons, summons->root->params[i], role));
    tess_memory_free(summons->root->context, summons->transit);
    summons->transit = NULL;
    return tess_failure_result(&first);
}

static void destroy(tess_summons *summons) {
    if (!summons) return;
    for (int32_t i = 0; summons->params && i < summons->root->param_count; i++)
        for (int role = VALUE; role < ROLES; role++)
            tess_memory_free(summons->root->context, summons->params[i].data[role]);
    tess_memory_free(summons->root->context, summons->transit);
    tess_fsdp_release(&summons->root);
    free(summons->params);
    free(summons);
}

tess_status tess_fsdp_summon(tess_fsdp *fsdp, tess_unit *unit, const tess_summon_opts *opts,
                             tess_summons **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(fsdp);
    tess_mesh *mesh = unit && unit->root == fsdp ? unit->mesh : fsdp->mesh;
    tess_summons *summons = NULL;
    uint64_t digest = tess_digest_string(0, unit ? unit->name : "");
    tess_status status = TESS_NEW(summons, 1);
    if (summons) {
        summons->root = tess_fsdp_retain(fsdp);
        status = prepare(summons, unit, opts);
        digest = tess_digest_int(digest, summons->opts.with_grads != 0);
    }
    status = tess_mesh_agree(mesh, status, digest, __func__);
    if (status == TESS_OK && summons)
        status = tess_mesh_agree(mesh, gather_all(summons), 0, __func__);
    if (status != TESS_OK) {
        destroy(summons);
        return status;
    }
    fsdp->summoned = true;
    *out = summons;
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
            const tess_tensor whole = {summons->params[i].data[role], param->info.shard.dtype,
                                       memory_of(summons)};
            if (summons->params[i].selected[role])
                TESS_TRY(tess_param_take(param, &whole, shard_of(param, role), whole.dtype));
        }
    }
    return TESS_OK;
}

tess_status tess_summons_end(tess_summons **handle) {
    if (!handle || !*handle) return TESS_OK;
    tess_summons *summons = *handle;
    *handle = NULL;
    const tess_status status = summons->opts.writeback ? write_back(summons) : TESS_OK;
    summons->root->summoned = false;
    destroy(summons);
    return status;
}
