/* A model's memory and traffic, from its plan alone. */
#include "dtensor/tp/tp.h"
#include "shard/fsdp/plan.h"
#include "shard/model/plan.h"
#include "shard/optim/groups.h"
#include "shard/optim/optim.h"

#include <stdlib.h>

/* `boxes` has room for the parameter's. */
static tess_status find_layout(const tess_nn_site *site, const tess_nn_param *param,
                               tess_box *boxes, tess_ext_layout *out) {
    const tess_layout *layout = tess_tp_plan_layout(param->plan, 0);
    int32_t count = 0;
    TESS_TRY(tess_layout_shard(layout, &(tess_shape)TESS_SHAPE(site->tp_size),
                               &(int64_t){site->tp_rank}, NULL, boxes, &count));
    for (int32_t i = 0; i < count; i++) boxes[i].replica = boxes[i].replicas = 0;
    *out = (tess_ext_layout)TESS_EXT_LAYOUT(.shape = layout->shape, .parts = layout->parts,
                                            .part_count = layout->part_count,
                                            .part_dim = layout->part_dim, .boxes = boxes,
                                            .box_count = count);
    return TESS_OK;
}

static int64_t most_boxes(const tess_nn_site *site) {
    int64_t count = 0;
    for (int32_t i = 0; i < site->param_count; i++) {
        count += tess_max(1, tess_tp_plan_layout(site->params[i].plan, 0)->part_count);
    }
    return count;
}

static tess_status find_group(const tess_model_opts *opts, const char *name,
                              const tess_optim_group **out) {
    for (int64_t i = 0; opts->optim_groups && i < opts->optim_group_count && !*out; i++) {
        tess_optim_group group;
        TESS_TRY(TESS_IMPORT(tess_optim_group, &group, TESS_SIZED_ITEM(opts->optim_groups, i)));
        if (tess_optim_group_matches(&group, name)) *out = TESS_SIZED_ITEM(opts->optim_groups, i);
    }
    return TESS_OK;
}

/* Arrays with a place for each parameter, unit part or box, and how many places are used. */
typedef struct outlines {
    tess_param_outline *params;
    tess_param_spec *specs;
    tess_ext_layout *layouts;
    const tess_optim_group **groups;
    tess_box *boxes;
    tess_unit_outline *units;
    tess_unit_opts *opts;
    int32_t param_count, unit_count;
    int64_t box_count;
} outlines;

static tess_status outline_part(const tess_model_plan *plan, const tess_model_unit *unit,
                                tess_model_part part, int32_t block, outlines *o) {
    const tess_span span = tess_model_unit_params(plan, unit);
    const int32_t first = o->param_count;
    bool empty = true;
    for (int64_t i = span.begin; i < span.end; i++) {
        const tess_nn_param *param = &plan->site.params[i];
        if (tess_model_part_of(plan, i) != part) continue;
        empty = false;
        if (param->tied_to) continue;
        const int32_t at = o->param_count++;
        o->specs[at] = tess_model_param_spec(plan, i);
        o->params[at] = (tess_param_outline){param->local, o->specs[at].kind, 0};
        TESS_TRY(find_layout(&plan->site, param, o->boxes + o->box_count, &o->layouts[at]));
        TESS_TRY(find_group(&plan->opts, param->name, &o->groups[at]));
        o->box_count += o->layouts[at].box_count;
    }
    if (empty) return TESS_OK;
    const bool dense = part == TESS_PART_DENSE;
    const int32_t *size = plan->axes.size;
    const int32_t shards =
        tess_model_axes_count(&plan->axes, dense ? TESS_ALONG_SHARDS : TESS_ALONG_EXPERT_SHARDS);
    int32_t replicas = 0;
    for (int32_t rank = 0; rank < size[TESS_AXIS_PP]; rank++) {
        const bool holds = dense ? tess_model_holds(plan, unit, rank) : rank == 0;
        replicas += holds * size[TESS_AXIS_REPLICATE];
    }
    o->opts[o->unit_count] = tess_model_unit_opts(plan, unit, part);
    o->units[o->unit_count] = (tess_unit_outline)
        TESS_UNIT_OUTLINE(.params = o->params + first, .param_count = o->param_count - first,
                          .shard_ranks = shards, .replicate_ranks = replicas, .block = block,
                          .tied = dense && unit->lends, .opts = &o->opts[o->unit_count],
                          .specs = o->specs + first, .layouts = o->layouts + first,
                          .groups = o->groups + first,
                          .mesh_ranks = (int64_t)replicas * shards * size[TESS_AXIS_TP]);
    o->unit_count++;
    return TESS_OK;
}

/* Of the units that the rank holds, or only of those that it shares with other stages. */
static tess_status fsdp_costs(const tess_model_plan *plan, bool only_shared,
                              tess_fsdp_costs *costs) {
    tess_status status = TESS_OK;
    outlines o = {0};
    TESS_TRY_GOTO(TESS_NEW(o.groups, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(o.params, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(o.specs, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(o.layouts, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(o.boxes, most_boxes(&plan->site)));
    TESS_TRY_GOTO(TESS_NEW(o.units, 2 * (int64_t)plan->unit_count));
    TESS_TRY_GOTO(TESS_NEW(o.opts, 2 * (int64_t)plan->unit_count));
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        if (!tess_model_holds(plan, unit, plan->axes.at[TESS_AXIS_PP])) continue;
        if (only_shared && !unit->shared) continue;
        const int32_t before = o.unit_count;
        TESS_TRY_GOTO(outline_part(plan, unit, TESS_PART_DENSE, 0, &o));
        if (only_shared || !tess_model_runs(plan, unit)) continue;
        TESS_TRY_GOTO(outline_part(plan, unit, TESS_PART_EXPERTS,
                                   o.unit_count > before ? o.unit_count : 0, &o));
    }
    if (o.unit_count) status = tess_fsdp_estimate(o.units, o.unit_count, &plan->fsdp, costs);
cleanup:
    free(o.params);
    free(o.specs);
    free(o.layouts);
    free(o.boxes);
    free(o.units);
    free(o.opts);
    free((void *)o.groups);
    return status;
}

static tess_nn_traffic token_traffic(const tess_model_plan *plan) {
    tess_nn_traffic sum = {0};
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        for (int32_t i = unit->first; tess_model_runs(plan, unit) && i < unit->end; i++) {
            const int64_t runs[] = {[TESS_NN_FORWARD] = 1 + unit->recomputed,
                                    [TESS_NN_OUTPUT] = 1 + (unit->recomputed && i + 1 < unit->end),
                                    [TESS_NN_BACKWARD] = i >= plan->first_trained};
            for (size_t phase = 0; phase < TESS_COUNT_OF(runs); phase++) {
                const tess_nn_traffic *traffic = &plan->layers[i].traffic[phase];
                sum.moved_bytes += runs[phase] * traffic->moved_bytes;
                sum.other_bytes += runs[phase] * traffic->other_bytes;
                sum.cp_bytes += runs[phase] * traffic->cp_bytes;
                sum.ep_bytes += runs[phase] * traffic->ep_bytes;
            }
        }
    }
    return sum;
}

/* That completes the gradients of which TP ranks hold partial sums. */
static int64_t summed_bytes(const tess_model_plan *plan) {
    int64_t bytes = 0;
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        if (!tess_model_holds(plan, unit, plan->axes.at[TESS_AXIS_PP])) continue;
        const tess_span span = tess_model_unit_params(plan, unit);
        for (int64_t i = span.begin; i < span.end; i++) {
            const tess_nn_param *param = &plan->site.params[i];
            if (param->tied_to || param->frozen ||
                tess_model_part_of(plan, i) == TESS_PART_ELSEWHERE)
                continue;
            bytes += (unit->kept ? 1 : plan->opts.micro_batches) * param->summed_bytes;
        }
    }
    return bytes;
}

static void add_activation_traffic(const tess_model_plan *plan, tess_model_info *info) {
    const tess_nn_site *site = &plan->site;
    const tess_nn_traffic each = token_traffic(plan);
    int64_t bounds[4];
    const int64_t tp = site->tp_size, length = tess_cp_share(plan->opts.length, site->setup.cp_size,
                                                             site->setup.cp_rank, bounds);
    info->cp_bytes += plan->step_samples * site->setup.length * each.cp_bytes;
    info->ep_bytes += plan->step_samples * site->setup.length * each.ep_bytes;
    const tess_action *action = NULL;
    for (int64_t i = 0; (action = tess_schedule_action(plan->training, i)); i++) {
        const tess_span samples =
            tess_even_share(plan->step_samples, plan->opts.micro_batches, action->micro_batch);
        const int64_t tokens = (samples.end - samples.begin) * length;
        if (action->kind == TESS_ACTION_RECV)
            info->pp_bytes += tess_model_message_bytes(plan, action, tokens);
        if (action->kind != TESS_ACTION_FORWARD || action->stage >= site->pp_size) continue;
        const int64_t moved =
            site->sequence_parallel || site->exact ? tess_round_up(tokens, tp) : tokens;
        info->tp_bytes += moved * each.moved_bytes / tp * (tp - 1) + tokens * each.other_bytes;
    }
}

static int64_t activation_bytes(const tess_model_plan *plan) {
    const tess_nn_site *site = &plan->site;
    int64_t bytes = plan->arena_bytes + site->table_bytes;
    if (site->sequence_parallel && site->tp_size > 1) {
        bytes += 2 * site->tp_size * tess_nn_activation_bytes(&site->setup, plan->widest, false);
    }
    if (site->head)
        bytes += site->tp_size * TESS_LOSS_CHUNK_TOKENS * (int64_t)sizeof(tess_softmax_stats);
    return bytes;
}

static tess_status estimate(const tess_model_plan *plan, tess_model_info *out) {
    tess_fsdp_costs costs = TESS_FSDP_COSTS, shared = TESS_FSDP_COSTS;
    TESS_TRY(fsdp_costs(plan, false, &costs));
    TESS_TRY(fsdp_costs(plan, true, &shared));
    const bool kept = tess_model_keeps_stages(plan);
    const int64_t passes = kept ? 1 : plan->opts.micro_batches;
    tess_model_info info = TESS_SIZED(tess_model_info, plan->param_numel, plan->trained_numel);
    info.weight_bytes = costs.weight_bytes;
    info.gradient_bytes = costs.gradient_bytes;
    info.optimizer_bytes = costs.optimizer_bytes;
    info.buffer_bytes = costs.arena_bytes + (kept ? costs : shared).unsynced_bytes;
    info.activation_bytes = activation_bytes(plan);
    info.host_bytes =
        costs.host_bytes + tess_model_pinned_bytes(plan) + (int64_t)sizeof(tess_step_numbers);
    info.dp_bytes = passes * (costs.all_gather_bytes + costs.reduce_scatter_bytes) -
                    (passes - 1) * (shared.all_gather_bytes + shared.reduce_scatter_bytes);
    info.pp_bytes = shared.all_reduce_bytes;
    info.tp_bytes = summed_bytes(plan);
    info.matrix_bytes = costs.matrix_bytes;
    add_activation_traffic(plan, &info);
    /* Sums wait on the device for the last micro-batch if they are exact, or if they are offloaded
     * after an all-reduce. */
    const bool replicated = costs.all_reduce_bytes > shared.all_reduce_bytes;
    if ((plan->opts.exact || (costs.host_bytes && replicated)) && passes > 1) {
        info.buffer_bytes +=
            (costs.gradient_bytes - shared.gradient_bytes) * (plan->opts.exact ? 2 : 1);
    }
    info.device_bytes = info.weight_bytes + info.gradient_bytes + info.optimizer_bytes +
                        info.buffer_bytes + info.activation_bytes - costs.host_bytes;
    const bool over_dp = plan->fsdp.strategy == TESS_NO_SHARD &&
                         tess_model_axes_count(&plan->axes, TESS_ALONG_SHARDS) > 1;
    *(over_dp ? &info.dp_bytes : &info.replicate_bytes) +=
        costs.all_reduce_bytes - shared.all_reduce_bytes;
    tess_opts_export(out, &info, sizeof info);
    return TESS_OK;
}

tess_status tess_model_estimate(const tess_axis *axes, int32_t axis_count, int32_t rank,
                                tess_device device, int32_t threads, const tess_layer *layers,
                                int32_t count, const tess_model_opts *opts, tess_model_info *info) {
    TESS_REQUIRE(axes);
    TESS_REQUIRE(info);
    const tess_model_place place = {NULL,  axes, axis_count, rank, (int32_t)tess_max(threads, 1),
                                    device};
    tess_model_plan plan;
    tess_status status = tess_model_plan_create(&plan, &place, layers, count, opts);
    if (status == TESS_OK) status = estimate(&plan, info);
    tess_model_plan_release(&plan);
    return status;
}
