/* The second half of a plan: which rank runs each unit, and where this rank's activations lie. */
#include "dtensor/nn/lora.h"
#include "shard/model/plan.h"

#include <stdlib.h>

static tess_status cut_stages(tess_model_plan *plan) {
    const int64_t stages = (int64_t)plan->axes.size[TESS_AXIS_PP] * plan->opts.interleave;
    if (stages < 1 || stages > plan->unit_count) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "the model's %d units cannot fill %" PRId64 " pipeline stages",
                         plan->unit_count, stages);
    }
    plan->stage_count = (int32_t)stages;
    TESS_TRY(TESS_NEW(plan->stage_starts, stages + 1));
    double *costs = NULL;
    TESS_TRY(TESS_NEW(costs, plan->unit_count));
    for (int32_t i = 0; i < plan->unit_count; i++) costs[i] = plan->units[i].cost;
    const tess_status status =
        tess_pipeline_partition(costs, plan->unit_count, plan->stage_count, plan->stage_starts + 1);
    free(costs);
    TESS_TRY(status);
    for (int32_t i = 0, stage = 0; i < plan->unit_count; i++) {
        stage += i == plan->stage_starts[stage + 1];
        plan->units[i].stage = stage;
    }
    return TESS_OK;
}

bool tess_model_holds(const tess_model_plan *plan, const tess_model_unit *unit, int32_t pp_rank) {
    const int32_t pp = plan->axes.size[TESS_AXIS_PP];
    bool holds = unit->stage % pp == pp_rank;
    for (int32_t i = 0; unit->lends && i < plan->loan_count; i++) {
        holds |= plan->loans[i].lender == unit && plan->loans[i].borrower->stage % pp == pp_rank;
    }
    return holds;
}

/* A replica of a borrower would need one of its lender, which none of its rank's passes use. */
static tess_status share_lenders(tess_model_plan *plan) {
    for (int32_t i = plan->loan_count - 1; i >= 0; i--) {
        const tess_model_loan loan = plan->loans[i];
        loan.lender->shared |= loan.lender->stage != loan.borrower->stage;
        if (loan.lender == loan.borrower || !loan.borrower->shared) continue;
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "another pipeline stage is tied to \"%s\", which is itself tied to "
                         "\"%s\": tie to the first use, or give the lent parameter its own scope",
                         loan.borrower->name, loan.lender->name);
    }
    return TESS_OK;
}

/* The last layer's backward pass always runs, since it may hold the loss. */
static void settle_backward(tess_model_plan *plan) {
    int32_t param = 0;
    while (param < plan->site.param_count && plan->site.params[param].frozen) param++;
    while (plan->first_trained + 1 < plan->layer_count &&
           plan->layers[plan->first_trained + 1].first_param <= param) {
        plan->first_trained++;
    }
    tess_model_unit *const end = plan->units + plan->unit_count;
    for (tess_model_unit *unit = plan->units; unit < end; unit++) {
        bool reads = false, saves = unit->end - unit->first > 1;
        for (int32_t i = unit->first; i < unit->end; i++) {
            reads |= !plan->layers[i].reads_nothing && i >= plan->first_trained;
            saves |= plan->layers[i].saved_bytes > 0;
        }
        /* Without a pipeline, nothing has overwritten what the last unit saved. */
        unit->recomputed =
            plan->opts.recompute && reads && saves && (unit + 1 < end || plan->stage_count > 1);
        unit->kept = unit->shared || tess_model_keeps_stages(plan);
        unit->opts = (tess_unit_opts)TESS_UNIT_OPTS(.sharded_in_backward = !reads && !unit->lends);
        if (unit->kept) unit->opts.reshard_after_forward = TESS_RESHARD_NO;
        if (unit->shared && plan->fsdp.strategy != TESS_NO_SHARD)
            unit->opts.strategy = TESS_HYBRID_SHARD;
    }
}

static int64_t edge_bytes(const tess_model_plan *plan, tess_model_edge edge) {
    return tess_nn_activation_bytes(&plan->site.setup, edge.width, edge.split);
}

/* All that a unit keeps for backward but its input. */
static void lay_out_inside(tess_model_plan *plan, const tess_model_unit *unit, int64_t *end) {
    for (tess_model_layer *layer = &plan->layers[unit->first]; layer < &plan->layers[unit->end];
         layer++) {
        if (layer > &plan->layers[unit->first])
            layer->input.offset = tess_nn_take(end, edge_bytes(plan, layer->input));
        layer->saved = tess_nn_take(end, layer->saved_bytes);
    }
}

static void lay_out_slots(tess_model_plan *plan) {
    const tess_model_unit *const last = plan->units + plan->unit_count - 1;
    for (const tess_model_unit *unit = plan->units; plan->opts.recompute && unit <= last; unit++) {
        int64_t end = 0;
        if (tess_model_runs(plan, unit)) lay_out_inside(plan, unit, &end);
        plan->slots = tess_max(plan->slots, end);
    }
    int64_t end = tess_nn_take(&plan->slots, 0);
    for (const tess_model_unit *unit = plan->units; unit <= last; unit++) {
        if (!tess_model_runs(plan, unit)) continue;
        if (unit == plan->units + plan->stage_starts[unit->stage]) end = plan->slots;
        tess_model_edge *input = &plan->layers[unit->first].input;
        input->offset = tess_nn_take(&end, edge_bytes(plan, *input));
        if (!plan->opts.recompute) lay_out_inside(plan, unit, &end);
        tess_nn_take(&end, 0);
        plan->slot_bytes = tess_max(plan->slot_bytes, end - plan->slots);
    }
}

static int64_t take_several(int64_t *total, int32_t count, int64_t bytes) {
    const int64_t first = tess_nn_take(total, 0);
    for (int32_t i = 0; i < count; i++) tess_nn_take(total, bytes);
    return first;
}

static void lay_out(tess_model_plan *plan) {
    int64_t *total = &plan->arena_bytes, largest = 0, scratch_bytes = 0;
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        for (int32_t i = unit->first; i < unit->end; i++) {
            const tess_model_edge input = plan->layers[i].input;
            largest = tess_max(largest, edge_bytes(plan, input));
            if (tess_model_runs(plan, unit))
                scratch_bytes = tess_max(scratch_bytes, plan->layers[i].scratch_bytes);
            if (input.split) continue;
            plan->widest = tess_max(plan->widest, tess_nn_stride(input.width, plan->opts.dtype));
        }
    }
    const int64_t adapted = tess_nn_stride(plan->opts.lora_rank, plan->opts.dtype);
    plan->widest = tess_max(plan->widest, TESS_LORA_MAX_PAIRS * adapted);
    tess_nn_take(&plan->buffer_bytes, largest);
    tess_nn_take(&plan->buffer_bytes, 0);
    tess_nn_take(&plan->site.host_bytes, 0);
    lay_out_slots(plan);
    *total = plan->slots;
    take_several(total, plan->training->slots, plan->slot_bytes);
    plan->buffer_count = (int32_t)tess_max(plan->training->buffers, plan->inference->buffers);
    plan->buffers = take_several(total, plan->buffer_count, plan->buffer_bytes);
    plan->tokens = tess_nn_take(total, tess_model_token_bytes(plan));
    for (int i = 0; i < 2; i++) plan->grads[i] = tess_nn_take(total, largest);
    plan->scratch = tess_nn_take(total, scratch_bytes);
    plan->absmax = tess_nn_take(total, plan->site.float8 * (int64_t)sizeof(float));
    plan->sums = tess_nn_take(total, plan->site.sum_bytes);
    plan->workspace = tess_nn_take(total, plan->site.workspace_bytes);
}

tess_status tess_model_plan_stages(tess_model_plan *plan) {
    TESS_TRY(cut_stages(plan));
    tess_schedule_opts opts =
        TESS_SCHEDULE_OPTS(.ranks = plan->axes.size[TESS_AXIS_PP],
                           .rank = plan->axes.at[TESS_AXIS_PP],
                           .micro_batches = (int32_t)tess_min(plan->opts.micro_batches, INT32_MAX),
                           .interleave = plan->opts.interleave);
    TESS_TRY(tess_schedule_create(&opts, &plan->training));
    opts.forward_only = true;
    TESS_TRY(tess_schedule_create(&opts, &plan->inference));
    TESS_TRY(share_lenders(plan));
    settle_backward(plan);
    lay_out(plan);
    return TESS_OK;
}

int64_t tess_model_message_bytes(const tess_model_plan *plan, const tess_action *message,
                                 int64_t tokens) {
    const bool leaves = (message->kind == TESS_ACTION_SEND) != (message->gradient != 0);
    const int32_t layer = plan->units[plan->stage_starts[message->stage + leaves]].first;
    if (message->gradient && layer <= plan->first_trained) return 0;
    const tess_model_edge edge = plan->layers[layer].input;
    const bool scattered = plan->site.sequence_parallel && !edge.split;
    return tess_ceil_div(tokens, scattered ? plan->site.tp_size : 1) *
           tess_nn_stride(edge.width, plan->opts.dtype) *
           (int64_t)tess_dtype_bytes(plan->opts.dtype);
}
