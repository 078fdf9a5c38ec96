/* A model's FSDP units, and the meshes that they lie on. */
#include "shard/fsdp/internal.h"
#include "shard/model/model.h"

#include <stdio.h>
#include <stdlib.h>

/* Appends the context's ranks `along` some axes, moved by `shift` places in the model's mesh. */
static void list_ranks(const tess_model *m, unsigned along, int32_t shift, int32_t *ranks,
                       int32_t *count) {
    const int32_t *all = tess_group_ranks(tess_mesh_group(m->mesh));
    for (int32_t i = 0; i < tess_model_axes_count(&m->plan.axes, along); i++) {
        ranks[(*count)++] = all[tess_model_axes_rank(&m->plan.axes, along, i) + shift];
    }
}

tess_status tess_model_group(tess_model *m, unsigned along, tess_group **out) {
    int32_t count = 0;
    list_ranks(m, along, 0, m->ranks, &count);
    return tess_group_get(m->context, m->ranks, count, out);
}

/* Of this stage, or with `shared` of all that hold that unit, as more replicas. */
static tess_status create_mesh(tess_model *m, unsigned shards, const tess_model_unit *shared,
                               tess_mesh **out) {
    const tess_model_axes *axes = &m->plan.axes;
    const int32_t own = axes->at[TESS_AXIS_PP];
    int32_t count = 0;
    for (int32_t rank = 0; rank < axes->size[TESS_AXIS_PP]; rank++) {
        if (shared ? !tess_model_holds(&m->plan, shared, rank) : rank != own) continue;
        list_ranks(m, TESS_ALONG_REPLICATE | shards | TESS_ALONG_TP,
                   (rank - own) * axes->stride[TESS_AXIS_PP], m->ranks, &count);
    }
    const tess_axis shape[] = {{"replicate", TESS_INFER},
                               {"dp", tess_model_axes_count(axes, shards)},
                               {"tp", axes->size[TESS_AXIS_TP]}};
    const tess_mesh_opts opts = TESS_MESH_OPTS(.ranks = m->ranks, .rank_count = count);
    return tess_mesh_create(m->context, shape, 3, &opts, out);
}

tess_status tess_model_count_group(tess_model *m, tess_group *group, tess_model_axis axis) {
    for (int32_t i = 0; i < m->link_count; i++) {
        if (m->links[i].group == group) return TESS_OK;
    }
    if (!group) return TESS_OK;
    TESS_TRY(TESS_RESERVE(m->links, m->link_capacity, m->link_count + 1));
    m->links[m->link_count++] = (tess_model_link){group, axis};
    return TESS_OK;
}

/* `specs` has room for the unit's parameters. `mesh` is NULL for the root's. */
static tess_status add_part(tess_model *m, tess_model_unit *unit, tess_model_part part,
                            tess_mesh *mesh, tess_param_spec *specs) {
    const tess_model_plan *plan = &m->plan;
    const tess_span span = tess_model_unit_params(plan, unit);
    int32_t count = 0;
    for (int64_t i = span.begin; i < span.end; i++) {
        if (tess_model_part_of(plan, i) != part) continue;
        specs[count] = tess_model_param_spec(plan, i);
        if (!specs[count].tied_to) specs[count].param = m->params[i].layout;
        count++;
    }
    if (!count) return TESS_OK;
    const bool shared = unit->shared && part == TESS_PART_DENSE;
    tess_unit_opts opts = tess_model_unit_opts(plan, unit, part);
    opts.block = part == TESS_PART_EXPERTS ? unit->handles[TESS_PART_DENSE] : NULL;
    opts.mesh = mesh;
    opts.shard_axis = mesh ? "dp" : NULL;
    opts.replicate_axis = mesh && (shared || plan->fsdp.replicate_axis) ? "replicate" : NULL;
    char name[256];
    snprintf(name, sizeof name, "%.240s.experts", unit->name);
    tess_unit **handle = &unit->handles[part];
    TESS_TRY(
        tess_fsdp_add_unit(m->fsdp, opts.block ? name : unit->name, specs, count, &opts, handle));
    /* Its other user may be on another rank. */
    (*handle)->plan.tied |= shared;
    count = 0;
    for (int64_t i = span.begin; i < span.end; i++) {
        if (tess_model_part_of(plan, i) == part)
            m->params[i].handle = tess_unit_param(*handle, count++);
    }
    if (unit->kept) {
        TESS_TRY(tess_fsdp_set_reshard_after_backward(m->fsdp, *handle, false));
        TESS_TRY(tess_fsdp_set_grad_sync(m->fsdp, *handle, TESS_SYNC_NONE));
    }
    TESS_TRY(tess_model_count_group(m, (*handle)->shard_group, TESS_AXIS_DP));
    TESS_TRY(tess_model_count_group(m, (*handle)->replicate_group,
                                    shared ? TESS_AXIS_PP : TESS_AXIS_DP));
    return tess_model_count_group(m, tess_mesh_group((*handle)->mesh), TESS_AXIS_COUNT);
}

static tess_status add_parts(tess_model *m, tess_param_spec *specs) {
    const tess_model_plan *plan = &m->plan;
    const int32_t *size = plan->axes.size;
    tess_mesh *dense = NULL, *experts = NULL, *shared = NULL;
    tess_status status = TESS_OK;
    if (size[TESS_AXIS_PP] > 1 || size[TESS_AXIS_CP] > 1)
        TESS_TRY_GOTO(create_mesh(m, TESS_ALONG_SHARDS, NULL, &dense));
    if (size[TESS_AXIS_EP] > 1)
        TESS_TRY_GOTO(create_mesh(m, TESS_ALONG_EXPERT_SHARDS, NULL, &experts));
    for (tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        if (!tess_model_holds(plan, unit, plan->axes.at[TESS_AXIS_PP])) continue;
        if (unit->shared) TESS_TRY_GOTO(create_mesh(m, TESS_ALONG_SHARDS, unit, &shared));
        TESS_TRY_GOTO(add_part(m, unit, TESS_PART_DENSE, shared ? shared : dense, specs));
        tess_mesh_release(&shared);
        if (tess_model_runs(plan, unit))
            TESS_TRY_GOTO(add_part(m, unit, TESS_PART_EXPERTS, experts, specs));
    }
cleanup:
    tess_mesh_release(&dense);
    tess_mesh_release(&experts);
    tess_mesh_release(&shared);
    return status;
}

/* A pipeline's passes follow no one order, so each unit prefetches those behind it in its stage. */
static tess_status chain(tess_model *m, tess_pass pass) {
    const tess_model_plan *plan = &m->plan;
    const bool backward = pass == TESS_PASS_BACKWARD;
    if (plan->stage_count == 1 || (backward && plan->fsdp.backward_prefetch == TESS_BACKWARD_NONE))
        return TESS_OK;
    tess_unit **handles = NULL;
    TESS_TRY(TESS_NEW(handles, plan->unit_count));
    tess_status status = TESS_OK;
    int32_t first = plan->unit_count, end = first, stage = -1;
    for (int32_t i = 0; i < plan->unit_count && status == TESS_OK; i++) {
        const tess_model_unit *unit = &plan->units[backward ? i : plan->unit_count - 1 - i];
        tess_unit *handle = tess_model_handle(unit);
        if (!handle || !tess_model_runs(plan, unit)) continue;
        if (backward && unit->end <= plan->first_trained) continue;
        if (unit->stage != stage) end = first;
        stage = unit->stage;
        status = tess_unit_set_prefetch(handle, pass, handles + first, end - first);
        handles[--first] = handle;
    }
    free((void *)handles);
    return status;
}

tess_status tess_model_add_units(tess_model *m) {
    const tess_model_plan *plan = &m->plan;
    tess_group *everyone = tess_mesh_group(m->mesh);
    tess_param_spec *specs = NULL;
    tess_status status = TESS_NEW(specs, plan->site.param_count);
    for (int32_t i = 0; status == TESS_OK && i < plan->site.param_count; i++) {
        status = tess_tp_plan_dtensor(plan->site.params[i].plan, 0, m->tp, TESS_F32,
                                      &m->params[i].layout);
    }
    TESS_TRY_GOTO(tess_group_agree(everyone, status));
    TESS_TRY_GOTO(tess_fsdp_create(m->mesh, "dp", &plan->fsdp, &m->fsdp));
    status = add_parts(m, specs);
    if (status == TESS_OK) status = chain(m, TESS_PASS_FORWARD);
    if (status == TESS_OK) status = chain(m, TESS_PASS_BACKWARD);
    /* The loss is already a mean over every rank's tokens, so gradients are summed. */
    if (status == TESS_OK) status = tess_fsdp_set_grad_divisor(m->fsdp, NULL, 1);
    TESS_TRY_GOTO(tess_group_agree(everyone, status));
    status = tess_fsdp_prepare(m->fsdp);
cleanup:
    free(specs);
    return status;
}
