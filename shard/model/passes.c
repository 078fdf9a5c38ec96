/* A micro-batch's forward and backward pass through one stage. */
#include "dtensor/tensor/tensor.h"
#include "shard/model/model.h"

/* SAVE is RECOMPUTE for a unit's last layer. Its output is not wanted again, and goes to the
 * buffer of its input's gradient. */
typedef enum layer_call { FORWARD, RECOMPUTE, SAVE, BACKWARD } layer_call;

static tess_status take_views(tess_model *m, const tess_model_layer *layer, bool backward) {
    for (int32_t i = layer->first_param; i < layer[1].first_param; i++) {
        tess_model_param *param = &m->params[i];
        tess_view view;
        m->values[i] = param->handle ? param->layout : NULL;
        m->grads[i] = (tess_tp_result){0};
        if (!param->handle) continue;
        if (!backward || !layer->reads_nothing) {
            TESS_TRY(tess_param_value(param->handle, &view));
            m->values[i] = view.object;
        }
        if (!backward || m->plan.site.params[i].frozen) continue;
        TESS_TRY(tess_param_grad(param->handle, &view));
        param->grad = view.local;
        m->grads[i] = (tess_tp_result){&param->grad, view.accumulate, 0};
    }
    return TESS_OK;
}

/* The first layer of the micro-batch's stage, or with `next` of the one after it. */
static int32_t boundary(const tess_micro_batch *b, bool next) {
    const tess_model_plan *plan = &b->model->plan;
    const int32_t unit = plan->stage_starts[b->action->stage + next];
    return unit < plan->unit_count ? plan->units[unit].first : plan->layer_count;
}

/* A stage's first and last layers write to the message buffers, and read gradients from them. */
static void point(const tess_micro_batch *b, int32_t index, layer_call call,
                  tess_layer_pass *pass) {
    const tess_model *m = b->model;
    const tess_model_edge input = m->plan.layers[index].input,
                          output = m->plan.layers[index + 1].input;
    char *input_grad = m->arena + m->plan.grads[index % 2];
    char *output_grad = m->arena + m->plan.grads[!(index % 2)];
    char *received = tess_model_buffer(m, b->action->input);
    char *sent = tess_model_buffer(m, b->action->output);
    const bool first = index == boundary(b, false), last = index + 1 == boundary(b, true);
    pass->saved = tess_model_kept(b, m->plan.layers[index].saved);
    pass->input = tess_model_rows(b, input, tess_model_kept(b, input.offset));
    pass->input_stride = tess_nn_stride(input.width, b->run.dtype);
    pass->output_stride = tess_nn_stride(output.width, b->run.dtype);
    if (call == BACKWARD) {
        pass->output_grad = tess_model_rows(b, output, last && received ? received : output_grad);
        pass->input_grad = tess_model_rows(b, input, first && sent ? sent : input_grad);
        return;
    }
    char *kept = last && sent ? sent : tess_model_kept(b, output.offset);
    pass->output = tess_model_rows(b, output, call == SAVE ? input_grad : kept);
    pass->saved_only = call == SAVE;
}

static tess_status call_layer(const tess_micro_batch *b, int32_t index, layer_call call) {
    tess_model *m = b->model;
    const tess_model_layer *layer = &m->plan.layers[index];
    TESS_TRY(take_views(m, layer, call == BACKWARD));
    tess_layer_pass pass = b->pass;
    tess_nn_run run = b->run;
    run.input_split = layer->input.split;
    run.recomputing = call == RECOMPUTE || call == SAVE;
    pass.run = &run;
    pass.params = m->values + layer->first_param;
    pass.grads = call == BACKWARD ? m->grads + layer->first_param : NULL;
    point(b, index, call, &pass);
    m->cp_bytes -= tess_group_received_bytes(m->cp_group);
    m->ep_bytes -= tess_group_received_bytes(m->ep_group);
    const tess_status status =
        (call == BACKWARD ? layer->ops.backward : layer->ops.forward)(layer->state, &pass);
    m->cp_bytes += tess_group_received_bytes(m->cp_group);
    m->ep_bytes += tess_group_received_bytes(m->ep_group);
    /* Only what is known of the input's gradient holds for the next layer. */
    tess_nn_measured *measured = b->run.measured;
    if (measured && measured->of != pass.input_grad.data) measured->of = NULL;
    return status == TESS_OK ? TESS_OK : tess_error_wrap(status, "layer %d", index);
}

tess_status tess_model_forward(const tess_micro_batch *b) {
    const tess_model_plan *plan = &b->model->plan;
    const bool train = b->run.mode == TESS_NN_TRAIN;
    const int32_t *starts = &plan->stage_starts[b->action->stage];
    if (b->action->input >= 0) {
        const tess_model_edge edge = plan->layers[boundary(b, false)].input;
        const tess_tensor input =
            tess_nn_with_padding(tess_model_rows(b, edge, tess_model_kept(b, edge.offset)));
        TESS_TRY(tess_op_copy(b->pass.stream, input.data,
                              tess_model_buffer(b->model, b->action->input),
                              tess_tensor_bytes(&input)));
    }
    for (const tess_model_unit *unit = plan->units + starts[0]; unit < plan->units + starts[1];
         unit++) {
        tess_unit *handle = tess_model_handle(unit);
        if (handle) TESS_TRY((train ? tess_unit_pre_forward : tess_unit_enter)(handle));
        for (int32_t i = unit->first; i < unit->end; i++) TESS_TRY(call_layer(b, i, FORWARD));
        if (handle) TESS_TRY((train ? tess_unit_post_forward : tess_unit_leave)(handle));
    }
    return TESS_OK;
}

tess_status tess_model_set_sync(tess_model *m, const tess_model_unit *unit, tess_grad_sync sync) {
    for (int part = 0; part < TESS_PART_ELSEWHERE; part++) {
        if (unit->handles[part])
            TESS_TRY(tess_fsdp_set_grad_sync(m->fsdp, unit->handles[part], sync));
    }
    return TESS_OK;
}

/* Gradients cross to the replicas only after the last micro-batch, and to other stages after the
 * whole schedule. Until then they add up in their shards, or whole in a unit that is kept. */
tess_status tess_model_backward(const tess_micro_batch *b) {
    tess_model *m = b->model;
    const tess_model_plan *plan = &m->plan;
    const int32_t *starts = &plan->stage_starts[b->action->stage];
    const bool last = b->run.micro_batch + 1 == b->run.micro_batches;
    for (const tess_model_unit *unit = plan->units + starts[0]; unit < plan->units + starts[1];
         unit++) {
        const tess_grad_sync early = unit->kept ? TESS_SYNC_NONE : TESS_SYNC_SHARDS;
        TESS_TRY(tess_model_set_sync(m, unit, last && !unit->shared ? TESS_SYNC_ALL : early));
    }
    for (int32_t index = starts[1] - 1; index >= starts[0]; index--) {
        const tess_model_unit *unit = &plan->units[index];
        tess_unit *handle = tess_model_handle(unit);
        if (unit->end <= plan->first_trained) break;
        if (handle) TESS_TRY(tess_unit_pre_backward(handle));
        for (int32_t i = unit->first; unit->recomputed && i < unit->end; i++) {
            TESS_TRY(call_layer(b, i, i + 1 < unit->end ? RECOMPUTE : SAVE));
        }
        for (int32_t i = unit->end - 1; i >= tess_max(unit->first, plan->first_trained); i--) {
            TESS_TRY(call_layer(b, i, BACKWARD));
        }
        if (handle) TESS_TRY(tess_unit_post_backward(handle));
    }
    return tess_fsdp_end_backward(m->fsdp);
}
