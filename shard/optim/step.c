/* An optimizer step: one pass over the gradients for their norm, and one for the update. The
 * divisor, the clipping and the decision to skip reach the update as one number in device memory,
 * so the host waits for nothing. */
#include "shard/optim/optim.h"

#include <math.h>

static tess_status check_root(const tess_optim *optim, const tess_fsdp *fsdp) {
    static const char call[] = "tess_optim_step";
    TESS_TRY(tess_fsdp_check_idle(fsdp, call));
    if (fsdp->stepped_by && fsdp->stepped_by != optim)
        return TESS_FAIL(TESS_ERR_STATE,
                         "%s: another optimizer has used up the gradients; use one optimizer with "
                         "several groups",
                         call);
    if (fsdp->in_backward)
        return TESS_FAIL(TESS_ERR_STATE, "%s: call tess_fsdp_end_backward first", call);
    for (int32_t i = 0; i < fsdp->units.count; i++)
        if (tess_grads_held_back(fsdp->units.items[i]))
            return tess_unit_refuse(fsdp->units.items[i], call,
                                    "its gradients are held back: end a backward pass with "
                                    "TESS_SYNC_ALL first");
    return TESS_OK;
}

/* Whether the entry has a gradient, and has it on that side. */
static bool takes_part(const tess_optim_entry *entry, bool on_host) {
    const tess_unit *unit = entry->param->info.unit;
    return tess_grads_have(unit, TESS_GRADS_REDUCED) &&
           tess_unit_plan_offloaded(&unit->plan) == on_host;
}

/* Gives all gradient shards one scale. They have it already unless their divisors differ. */
static tess_status unify_scales(const tess_optim *optim, double *scale) {
    *scale = 0;
    for (int32_t i = 0; i < optim->entry_count; i++) {
        tess_unit *unit = optim->entries[i].param->info.unit;
        if (tess_grads_have(unit, TESS_GRADS_REDUCED) && *scale == 0) *scale = unit->grads.scale;
        TESS_TRY(tess_grads_rescale(unit, *scale));
    }
    if (*scale == 0) *scale = 1;
    return TESS_OK;
}

static int64_t list_norm_items(const tess_optim *optim, bool on_host) {
    int64_t count = 0;
    for (int32_t i = 0; i < optim->entry_count; i++) {
        const tess_runs *runs = &optim->extras[i].counted;
        for (size_t j = 0; j < runs->count && takes_part(&optim->entries[i], on_host); j++)
            optim->norm_items[count++] = (tess_norm_item){
                optim->entries[i].param->grad_data + runs->items[j].offset, runs->items[j].numel};
    }
    return count;
}

/* The norm of norms is the norm, so the offloaded gradients enter the device's sum as theirs. */
static tess_status measure_on_host(const tess_optim *optim, int64_t count) {
    tess_stream *stream = tess_context_stream(optim->context);
    const tess_kernel_ops *kernels = tess_kernels(stream, TESS_MEMORY_PINNED);
    tess_step_numbers *host = optim->on_host;
    const double p = optim->opts.norm_p;
    TESS_TRY(kernels->norm(stream, &(tess_norm_args){optim->norm_items, count, p, &host->total}));
    TESS_TRY(kernels->clip(
        stream, &(tess_clip_args){&host->total, p, 0, &host->host_norm, &host->host_scale}));
    return tess_op_copy(stream, &optim->on_device->host_norm, &host->host_norm, sizeof(float));
}

static tess_status add_squares(const tess_optim *optim, bool on_host, double *digits) {
    tess_stream *stream = tess_context_stream(optim->context);
    const tess_nn_kernels *kernels =
        tess_nn_kernels_for(on_host ? TESS_DEVICE_CPU : tess_context_device(optim->context));
    const tess_fill_args clear = {digits, TESS_F64, TESS_SQUARE_DIGITS, 0};
    TESS_TRY(tess_kernels(stream, on_host ? TESS_MEMORY_PINNED : TESS_MEMORY_DEVICE)
                 ->fill(stream, &clear));
    const int64_t count = list_norm_items(optim, on_host);
    for (const tess_norm_item *item = optim->norm_items; item < optim->norm_items + count; item++)
        TESS_TRY(
            kernels->sum_squares(stream, &(tess_nn_squares_args){item->data, item->numel, digits}));
    return TESS_OK;
}

/* A sum of squares whose bits do not depend on how the gradients are sharded. */
static tess_status total_exactly(const tess_optim *optim, double scale) {
    tess_stream *stream = tess_context_stream(optim->context);
    tess_step_numbers *device = optim->on_device;
    double *digits = device->digits[0], *hosts = optim->on_host->digits[1];
    TESS_TRY(add_squares(optim, false, digits));
    if (list_norm_items(optim, true) > 0) {
        TESS_TRY(add_squares(optim, true, hosts));
        TESS_TRY(tess_op_copy(stream, device->digits[1], hosts, sizeof device->digits[1]));
        TESS_TRY(tess_op_add(stream, digits, TESS_F64, device->digits[1], TESS_F64,
                             TESS_SQUARE_DIGITS, 1));
    }
    TESS_TRY(tess_group_all_reduce(optim->opts.norm_group, stream, digits, digits,
                                   TESS_SQUARE_DIGITS, TESS_F64, TESS_SUM));
    for (int i = TESS_SQUARE_DIGITS - 1; i > 0; i--)
        TESS_TRY(tess_op_add(stream, digits + i - 1, TESS_F64, digits + i, TESS_F64, 1, 1));
    return tess_op_cast(stream, &device->total, TESS_F64, digits, TESS_F64, 1, scale * scale);
}

static tess_status total(const tess_optim *optim, double scale) {
    tess_stream *stream = tess_context_stream(optim->context);
    const tess_kernel_ops *kernels = tess_kernels(stream, TESS_MEMORY_DEVICE);
    tess_step_numbers *device = optim->on_device;
    const double p = optim->opts.norm_p;
    if (optim->exact_norm) return total_exactly(optim, scale);

    const int64_t host_count = list_norm_items(optim, true);
    if (host_count > 0) TESS_TRY(measure_on_host(optim, host_count));
    int64_t count = list_norm_items(optim, false);
    if (host_count > 0) optim->norm_items[count++] = (tess_norm_item){&device->host_norm, 1};
    TESS_TRY(kernels->norm(stream, &(tess_norm_args){optim->norm_items, count, p, &device->total}));
    if (scale != 1)
        TESS_TRY(tess_op_cast(stream, &device->total, TESS_F64, &device->total, TESS_F64, 1,
                              isinf(p) ? scale : pow(scale, p)));
    return tess_group_all_reduce(optim->opts.norm_group, stream, &device->total, &device->total, 1,
                                 TESS_F64, isinf(p) ? TESS_MAX : TESS_SUM);
}

/* Leaves the norm, and the factor for the shards as they are, on both sides. */
static tess_status measure(const tess_optim *optim, double scale) {
    tess_stream *stream = tess_context_stream(optim->context);
    const tess_kernel_ops *kernels = tess_kernels(stream, TESS_MEMORY_DEVICE);
    tess_step_numbers *device = optim->on_device;
    const double p = optim->opts.norm_p;
    TESS_TRY(total(optim, scale));
    TESS_TRY(kernels->clip(stream, &(tess_clip_args){&device->total, p, optim->opts.max_norm,
                                                     &device->norm, &device->scale}));
    if (scale != 1)
        TESS_TRY(
            tess_op_cast(stream, &device->scale, TESS_F32, &device->scale, TESS_F32, 1, scale));
    TESS_TRY(tess_op_copy(stream, &optim->on_host->norm, &device->norm, 2 * sizeof(float)));
    return tess_event_record(optim->measured, stream);
}

tess_status tess_optim_run_rule(const tess_optim *optim, int32_t entry, bool finish,
                                void *carried) {
    const tess_param *param = optim->entries[entry].param;
    const tess_param_info *info = &param->info;
    const tess_optim_group *group = &optim->groups[optim->entries[entry].group];
    const bool on_host = tess_unit_plan_offloaded(&info->unit->plan);
    const tess_update request = {.param = param,
                                 .numel = info->shard_numel,
                                 .weights = info->shard_data,
                                 .grad = finish ? NULL : param->grad_data,
                                 .states = optim->extras[entry].states,
                                 .grad_scale =
                                     &(on_host ? optim->on_host : optim->on_device)->scale,
                                 .used = tess_param_used_flag(param),
                                 .lr = group->lr,
                                 .memory = info->shard.memory,
                                 .shard = &info->shard,
                                 .group = group,
                                 .carried = carried};
    const tess_update_rule rule = finish ? group->finish_rule : group->rule;
    return tess_error_wrap(rule(group->user, tess_context_stream(optim->context), &request),
                           "the update rule of '%s'", info->name);
}

static tess_status update(const tess_optim *optim, bool on_host) {
    tess_stream *stream = tess_context_stream(optim->context);
    const float *scale = &(on_host ? optim->on_host : optim->on_device)->scale;
    int64_t count = 0;
    for (int32_t i = 0; i < optim->entry_count; i++) {
        if (!takes_part(&optim->entries[i], on_host)) continue;
        const tess_param *param = optim->entries[i].param;
        const tess_param_info *info = &param->info;
        const tess_optim_group *group = &optim->groups[optim->entries[i].group];
        void *const *states = optim->extras[i].states;
        if (group->rule && !group->matrix_rule)
            TESS_TRY(tess_optim_run_rule(optim, i, false, NULL));
        if (group->rule) continue;
        optim->adam_items[count++] = (tess_adamw_item){.param = info->shard_data,
                                                       .exp_avg = states[TESS_ADAM_AVERAGE],
                                                       .exp_avg_sq = states[TESS_ADAM_SQUARES],
                                                       .grad = param->grad_data,
                                                       .numel = info->shard_numel,
                                                       .step = states[TESS_ADAM_STEP],
                                                       .used = tess_param_used_flag(param),
                                                       .lr = group->lr,
                                                       .beta1 = group->beta1,
                                                       .beta2 = group->beta2,
                                                       .eps = group->eps,
                                                       .weight_decay = group->weight_decay,
                                                       .bf16_copy = tess_param_claim_cast(param)};
    }
    if (count == 0) return TESS_OK;
    return tess_kernels(stream, on_host ? TESS_MEMORY_PINNED : TESS_MEMORY_DEVICE)
        ->adamw(stream, &(tess_adamw_args){optim->adam_items, count, scale});
}

static tess_status clip_and_update(const tess_optim *optim) {
    double scale = 1;
    TESS_TRY(unify_scales(optim, &scale));
    TESS_TRY(measure(optim, scale));
    TESS_TRY(update(optim, false));
    TESS_TRY(tess_optim_update_matrices(optim));
    return update(optim, true);
}

tess_status tess_optim_step(tess_optim *optim) {
    TESS_REQUIRE(optim);
    for (int32_t i = 0; i < optim->root_count; i++) TESS_TRY(check_root(optim, optim->roots[i]));
    for (int32_t i = 0; i < optim->root_count; i++)
        TESS_TRY(tess_fsdp_begin_update(optim->roots[i]));

    tess_stream_range_begin(tess_context_stream(optim->context), "optimizer", NULL);
    const tess_status status = clip_and_update(optim);
    tess_stream_range_end(tess_context_stream(optim->context));
    for (int32_t i = 0; i < optim->root_count; i++)
        tess_fsdp_end_update(optim->roots[i], status == TESS_OK);
    TESS_TRY(status);
    optim->stepped = true;
    *tess_context_stepped(optim->context) = optim;

    for (int32_t i = 0; i < optim->root_count; i++) {
        const tess_units *units = &optim->roots[i]->units;
        TESS_TRY(tess_fsdp_zero_grad(optim->roots[i]));
        optim->roots[i]->stepped_by = optim;
        for (int32_t j = 0; j < units->count; j++)
            units->items[j]->own_hook_group.forwarded = false;
    }
    return TESS_OK;
}

tess_status tess_optim_result(tess_optim *optim, double *grad_norm, bool *skipped) {
    TESS_REQUIRE(optim);
    if (!optim->stepped) return TESS_FAIL(TESS_ERR_STATE, "%s: there has been no step", __func__);
    TESS_TRY(tess_event_sync(optim->measured));
    if (grad_norm) *grad_norm = optim->on_host->norm;
    if (skipped) *skipped = isnan(optim->on_host->scale);
    return TESS_OK;
}
