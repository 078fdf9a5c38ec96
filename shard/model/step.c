/* A model's step: the actions of its schedule, one after the other. */
#include "shard/model/model.h"

#include "dtensor/nn/exact.h"

#include <math.h>
#include <string.h>

static tess_status run_pass(tess_micro_batch b, const tess_batch *batch) {
    const tess_model_plan *plan = &b.model->plan;
    tess_nn_measured measured = {(float *)(b.model->arena + plan->absmax), NULL};
    b.run.measured = plan->site.float8 ? &measured : NULL;
    TESS_TRY(tess_model_pipe_wait(b.model, b.action));
    TESS_TRY(tess_model_open_micro_batch(&b, batch));
    return (b.action->gradient ? tess_model_backward : tess_model_forward)(&b);
}

static tess_status run_schedule(tess_model *m, const tess_batch *batch, const tess_nn_run *run) {
    const tess_schedule *schedule =
        run->mode == TESS_NN_TRAIN ? m->plan.training : m->plan.inference;
    int32_t messages = 0;
    const tess_action *action = NULL;
    for (int64_t i = 0; (action = tess_schedule_action(schedule, i)); i++) {
        if (action->kind == TESS_ACTION_SEND || action->kind == TESS_ACTION_RECV) {
            messages++;
        } else if (action->kind == TESS_ACTION_EXCHANGE) {
            TESS_TRY(tess_model_pipe_exchange(m, action, messages, batch));
            messages = 0;
        } else {
            TESS_TRY(run_pass((tess_micro_batch){m, action, *run, {0}}, batch));
        }
    }
    return TESS_OK;
}

/* Reductions run on behind later passes, until the step ends. */
static tess_status sync_gradients(tess_model *m, bool ending) {
    for (const tess_model_unit *unit = m->plan.units; unit < m->plan.units + m->plan.unit_count;
         unit++) {
        if (unit->shared)
            TESS_TRY(tess_model_set_sync(m, unit, ending ? TESS_SYNC_ALL : TESS_SYNC_NONE));
    }
    TESS_TRY(tess_fsdp_set_last_backward(m->fsdp, ending));
    return ending ? tess_fsdp_end_backward(m->fsdp) : TESS_OK;
}

/* Where a sample's token is among this rank's, or -1. */
static int64_t own_position(const tess_model *m, int64_t position) {
    const int64_t *bounds = m->bounds;
    if (position >= bounds[0] && position < bounds[1]) return position - bounds[0];
    return position >= bounds[2] && position < bounds[3] ? m->length - (bounds[3] - position) : -1;
}

static tess_status run_step(tess_model *m, const tess_batch *given, tess_nn_run run) {
    const tess_model_plan *plan = &m->plan;
    tess_batch batch;
    TESS_TRY(TESS_IMPORT(tess_batch, &batch, given));
    if (!batch.length) batch.length = plan->opts.length;
    TESS_TRY(tess_error_wrap(tess_model_check_batch(m, &batch, run.mode), "the batch"));
    if (run.position < 0 || run.position >= batch.length) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "samples have no position %" PRId64, run.position);
    }
    TESS_TRY(tess_model_upload(m, &batch));
    run.position = own_position(m, run.position);
    run.data_group = m->data_group;
    run.micro_batches = plan->opts.micro_batches;
    /* The balancing loss is a mean over the micro-batches in which any rank has a sample. */
    double filled = (double)tess_max(1, tess_min(run.micro_batches, batch.samples));
    if (plan->site.experts.state && run.micro_batches > 1)
        TESS_TRY(tess_group_host_all_reduce(m->data_group, &filled, 1, TESS_MAX));
    run.filled_micro_batches = (int64_t)filled;
    run.kernels = tess_nn_kernels_for(plan->site.setup.device);
    run.dtype = plan->opts.dtype;
    run.ways = tess_nn_ways(&plan->site);
    run.sums = (double *)(m->arena + plan->sums);
    run.gradient_quantum = ldexp(TESS_ACTIVATION_GRADIENT_QUANTUM,
                                 -ilogb((double)plan->opts.batch * (double)plan->opts.length));
    run.scattered = plan->site.sequence_parallel && plan->site.tp_size > 1;
    run.workspace = m->arena + plan->workspace;
    run.workspace_bytes = (size_t)plan->site.workspace_bytes;
    run.loss = run.mode == TESS_NN_PREDICT ? NULL : m->loss;
    const tess_tensor targets = {tess_model_tokens(m, m->arena + plan->tokens, TESS_MODEL_TARGETS),
                                 TESS_I32, TESS_MEMORY_DEVICE,
                                 TESS_SHAPE(batch.samples * m->length)};
    if (run.loss) TESS_TRY(tess_tp_loss_begin(run.loss, &targets, 1));
    if (run.mode == TESS_NN_TRAIN) TESS_TRY(sync_gradients(m, false));
    TESS_TRY(run_schedule(m, &batch, &run));
    if (run.loss) TESS_TRY(tess_tp_loss_end(run.loss));
    TESS_TRY(tess_model_pipe_end(m, run.loss));
    return run.mode == TESS_NN_TRAIN ? sync_gradients(m, true) : TESS_OK;
}

tess_status tess_model_train(tess_model *model, const tess_batch *batch) {
    TESS_REQUIRE(model);
    TESS_REQUIRE(batch);
    return run_step(model, batch, (tess_nn_run){.mode = TESS_NN_TRAIN});
}

tess_status tess_model_evaluate(tess_model *model, const tess_batch *batch) {
    TESS_REQUIRE(model);
    TESS_REQUIRE(batch);
    return run_step(model, batch, (tess_nn_run){.mode = TESS_NN_EVALUATE});
}

static tess_status need_head(const tess_model *model, const char *call) {
    if (model && model->loss) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s needs a model that ends in a head", call);
}

tess_status tess_model_predict(tess_model *model, const tess_batch *batch, int64_t position,
                               double *logits) {
    TESS_TRY(need_head(model, __func__));
    TESS_REQUIRE(batch);
    if (batch->samples > 0) TESS_REQUIRE(logits);
    const tess_nn_param *head = &model->plan.site.params[model->plan.site.head - 1];
    const int64_t classes = tess_tp_plan_layout(head->plan, 0)->shape.dims[0];
    TESS_TRY(
        run_step(model, batch,
                 (tess_nn_run){.mode = TESS_NN_PREDICT, .position = position, .logits = logits}));
    const bool has_them =
        own_position(model, position) >= 0 &&
        tess_model_runs(&model->plan, &model->plan.units[model->plan.unit_count - 1]);
    for (int64_t sample = 0; sample < batch->samples; sample++) {
        double *row = logits + sample * classes;
        if (!has_them) memset(row, 0, classes * sizeof *row);
        TESS_TRY(tess_group_host_all_reduce(model->cp_group, row, (int32_t)classes, TESS_SUM));
        TESS_TRY(tess_group_host_all_reduce(model->pp_group, row, (int32_t)classes, TESS_SUM));
    }
    return TESS_OK;
}

tess_status tess_model_loss(tess_model *model, double *mean, int64_t *targets) {
    TESS_TRY(need_head(model, __func__));
    return tess_tp_loss_read(model->loss, mean, targets);
}
