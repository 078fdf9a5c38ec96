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

static tess_status fsdp_costs(const tess_model_plan *plan, tess_fsdp_costs *costs) {
    tess_status status = TESS_OK;
    tess_param_outline *params = NULL;
    tess_unit_outline *units = NULL;
    tess_param_spec *specs = NULL;
    tess_ext_layout *layouts = NULL;
    tess_box *boxes = NULL;
    const tess_optim_group **groups = NULL;
    int64_t box_count = 0;
    TESS_TRY_GOTO(TESS_NEW(groups, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(params, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(specs, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(layouts, plan->site.param_count));
    TESS_TRY_GOTO(TESS_NEW(boxes, most_boxes(&plan->site)));
    TESS_TRY_GOTO(TESS_NEW(units, plan->unit_count));
    int32_t count = 0;
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        const tess_span span = tess_model_unit_params(plan, unit);
        if (span.begin == span.end) continue;
        int32_t owned = 0;
        for (int64_t i = span.begin; i < span.end; i++) {
            const tess_nn_param *param = &plan->site.params[i];
            if (param->tied_to) continue;
            const int64_t at = span.begin + owned++;
            specs[at] = tess_model_param_spec(plan, i);
            params[at] = (tess_param_outline){param->local, specs[at].kind, 0};
            TESS_TRY_GOTO(find_layout(&plan->site, param, boxes + box_count, &layouts[at]));
            TESS_TRY_GOTO(find_group(&plan->opts, param->name, &groups[at]));
            box_count += layouts[at].box_count;
        }
        units[count++] = (tess_unit_outline)
            TESS_UNIT_OUTLINE(.params = params + span.begin, .param_count = owned,
                              .shard_ranks = (int32_t)plan->dp,
                              .replicate_ranks = (int32_t)plan->replicate, .tied = unit->lends,
                              .opts = &unit->opts, .specs = specs + span.begin,
                              .layouts = layouts + span.begin, .groups = groups + span.begin,
                              .mesh_ranks = plan->replicate * plan->dp * plan->site.tp_size);
    }
    status = tess_fsdp_estimate(units, count, &plan->fsdp, costs);
cleanup:
    free(params);
    free(specs);
    free(layouts);
    free(boxes);
    free(units);
    free((void *)groups);
    return status;
}

static tess_nn_traffic token_traffic(const tess_model_plan *plan) {
    tess_nn_traffic sum = {0};
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        for (int32_t i = unit->first; i < unit->end; i++) {
            const int64_t runs[] = {[TESS_NN_FORWARD] = 1 + unit->recomputed,
                                    [TESS_NN_OUTPUT] = 1 + (unit->recomputed && i + 1 < unit->end),
                                    [TESS_NN_BACKWARD] = i >= plan->first_trained};
            for (size_t phase = 0; phase < TESS_COUNT_OF(runs); phase++) {
                sum.moved_bytes += runs[phase] * plan->layers[i].traffic[phase].moved_bytes;
                sum.other_bytes += runs[phase] * plan->layers[i].traffic[phase].other_bytes;
            }
        }
    }
    return sum;
}

static int64_t tp_traffic(const tess_model_plan *plan) {
    const tess_nn_site *site = &plan->site;
    const tess_nn_traffic each = token_traffic(plan);
    const int64_t tp = site->tp_size, count = plan->opts.micro_batches;
    int64_t bytes = 0;
    for (int32_t i = 0; i < site->param_count; i++) {
        const tess_nn_param *param = &site->params[i];
        if (!param->tied_to && !param->frozen) bytes += count * param->summed_bytes;
    }
    for (int64_t i = 0; i < tess_min(count, plan->step_samples); i++) {
        const tess_span samples = tess_even_share(plan->step_samples, count, i);
        const int64_t tokens = (samples.end - samples.begin) * plan->opts.length;
        const int64_t moved =
            site->sequence_parallel || site->exact ? tess_round_up(tokens, tp) : tokens;
        bytes += moved * each.moved_bytes / tp * (tp - 1) + tokens * each.other_bytes;
    }
    return bytes;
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
    tess_fsdp_costs costs = TESS_FSDP_COSTS;
    TESS_TRY(fsdp_costs(plan, &costs));
    const int64_t passes = plan->opts.micro_batches;
    tess_model_info info = TESS_SIZED(
        tess_model_info, .param_numel = plan->param_numel, .trained_numel = plan->trained_numel,
        .weight_bytes = costs.weight_bytes, .gradient_bytes = costs.gradient_bytes,
        .optimizer_bytes = costs.optimizer_bytes, .buffer_bytes = costs.arena_bytes,
        .activation_bytes = activation_bytes(plan),
        .host_bytes = costs.host_bytes + tess_model_token_bytes(plan) + sizeof(tess_step_numbers),
        .dp_bytes = passes * (costs.all_gather_bytes + costs.reduce_scatter_bytes),
        .tp_bytes = tp_traffic(plan), .matrix_bytes = costs.matrix_bytes);
    /* Sums wait on the device for the last micro-batch if they are exact, or if they are offloaded
     * after an all-reduce. */
    if ((plan->opts.exact || (costs.host_bytes && costs.all_reduce_bytes)) && passes > 1) {
        info.buffer_bytes += costs.gradient_bytes * (plan->opts.exact ? 2 : 1);
    }
    info.device_bytes = info.weight_bytes + info.gradient_bytes + info.optimizer_bytes +
                        info.buffer_bytes + info.activation_bytes - costs.host_bytes;
    const bool over_dp = plan->fsdp.strategy == TESS_NO_SHARD && plan->dp > 1;
    *(over_dp ? &info.dp_bytes : &info.replicate_bytes) += costs.all_reduce_bytes;
    tess_opts_export(out, &info, sizeof info);
    return TESS_OK;
}

tess_status tess_model_estimate(const tess_axis *axes, int32_t axis_count, int32_t tp_rank,
                                tess_device device, int32_t threads, const tess_layer *layers,
                                int32_t count, const tess_model_opts *opts, tess_model_info *info) {
    TESS_REQUIRE(axes);
    TESS_REQUIRE(info);
    const tess_model_place place = {NULL,  axes, axis_count, tp_rank, (int32_t)tess_max(threads, 1),
                                    device};
    tess_model_plan plan;
    tess_status status = tess_model_plan_create(&plan, &place, layers, count, opts);
    if (status == TESS_OK) status = estimate(&plan, info);
    tess_model_plan_release(&plan);
    return status;
}
