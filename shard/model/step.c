/* A model's step: its micro-batches, each through the units and back. */
#include "shard/model/model.h"

#include "dtensor/nn/exact.h"

#include <math.h>
#include <string.h>

typedef struct micro_batch {
    tess_model *model;
    tess_nn_run run;
    tess_layer_pass pass; /* what all layers share of it */
} micro_batch;

static int32_t *token_array(const tess_model *m, void *base, int array) {
    return (int32_t *)base + array * m->plan.step_samples * m->plan.opts.length;
}

static tess_status check_features(const tess_model *m, const tess_batch *batch) {
    const int64_t width = m->plan.opts.input_width;
    const tess_tensor *features = batch->features;
    if (!width && features) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it has features, but the model has no input_width");
    }
    if (!width || batch->samples == 0) return TESS_OK;
    const tess_shape shape = TESS_SHAPE(batch->samples, batch->length, width);
    if (features && features->data && tess_shape_equal(&features->shape, &shape) &&
        (features->memory == TESS_MEMORY_DEVICE || m->plan.site.setup.device == TESS_DEVICE_CPU)) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_ARGUMENT, "it needs features of shape %s in device memory",
                     tess_shape_format(&shape).text);
}

static tess_status check_batch(const tess_model *m, const tess_batch *batch, tess_nn_mode mode) {
    const tess_model_plan *plan = &m->plan;
    if (batch->samples < 0 || batch->samples > plan->step_samples || batch->length < 0 ||
        batch->length > plan->opts.length) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "it has %" PRId64 " samples of %" PRId64 " tokens, but a rank's share of "
                         "the model's batch is at most %" PRId64 " of %" PRId64,
                         batch->samples, batch->length, plan->step_samples, plan->opts.length);
    }
    const int64_t tokens = batch->samples * batch->length, vocabulary = plan->site.vocabulary;
    if (tokens && vocabulary && !batch->ids) return TESS_FAIL(TESS_ERR_ARGUMENT, "it has no ids");
    if (tokens && m->loss && mode != TESS_NN_PREDICT && !batch->targets) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it has no targets");
    }
    for (int64_t i = 0; vocabulary && i < tokens; i++) {
        if (batch->ids[i] >= 0 && batch->ids[i] < vocabulary) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "token %" PRId64 " has the id %d, outside the vocabulary of %" PRId64, i,
                         batch->ids[i], vocabulary);
    }
    if (batch->document_count && (!plan->opts.documents || !batch->document_starts)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "documents need document_starts, and `documents` in tess_model_opts");
    }
    for (int64_t i = 0; i < batch->document_count; i++) {
        const int32_t start = batch->document_starts[i];
        if (start >= (i ? batch->document_starts[i - 1] : 0) && start < tokens) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "document_starts[%" PRId64 "] is %d, out of order or of %" PRId64
                         " tokens",
                         i, start, tokens);
    }
    return check_features(m, batch);
}

static tess_status upload(tess_model *m, const tess_batch *batch) {
    const int64_t tokens = batch->samples * batch->length;
    int32_t *positions = token_array(m, m->tokens, TESS_MODEL_POSITIONS);
    const int32_t *const sources[] = {[TESS_MODEL_IDS] = batch->ids,
                                      [TESS_MODEL_TARGETS] = batch->targets,
                                      [TESS_MODEL_POSITIONS] = positions};
    TESS_TRY(tess_event_sync(m->uploaded));
    for (int64_t i = 0, document = 0, start = 0; i < tokens; i++) {
        if (i % batch->length == 0) start = i;
        for (; document < batch->document_count && batch->document_starts[document] == i;
             document++) {
            start = i;
        }
        positions[i] = (int32_t)(i - start);
    }
    for (int array = 0; array < TESS_MODEL_TOKEN_ARRAYS; array++) {
        if (!sources[array]) continue;
        int32_t *pinned = token_array(m, m->tokens, array);
        if (pinned != positions) memcpy(pinned, sources[array], tokens * sizeof(int32_t));
        TESS_TRY(tess_op_copy(m->stream, token_array(m, m->arena + m->plan.tokens, array), pinned,
                              tokens * sizeof(int32_t)));
    }
    return tess_event_record(m->uploaded, m->stream);
}

static tess_tensor rows_at(const micro_batch *b, tess_model_edge edge, int64_t offset) {
    return (tess_tensor){b->model->arena + offset, b->run.dtype, TESS_MEMORY_DEVICE,
                         TESS_SHAPE(edge.split ? b->run.tokens : b->run.rows, edge.width)};
}

static tess_status copy_features(const micro_batch *b, const tess_tensor *features, int64_t first) {
    const tess_model_edge input = b->model->plan.layers[0].input;
    const tess_tensor rows = rows_at(b, input, input.offset);
    const tess_box from = tess_box_whole(&rows.shape);
    tess_box to = from;
    to.stride[0] = tess_nn_stride(input.width, rows.dtype);
    const int64_t skipped = (first + b->run.first_row) * input.width;
    return tess_op_copy_box(b->model->stream, rows.data, rows.dtype, &to,
                            tess_element(features->data, features->dtype, skipped), features->dtype,
                            &from);
}

static tess_status open_micro_batch(micro_batch *b, const tess_batch *batch, tess_span samples) {
    tess_model *m = b->model;
    const int64_t first = samples.begin * batch->length;
    void *arrays = m->arena + m->plan.tokens;
    b->run.tokens = (samples.end - samples.begin) * batch->length;
    b->run.rows = tess_tp_tokens(m->tp, b->run.tokens, &b->run.first_row);
    b->pass = (tess_layer_pass){
        .struct_size = sizeof b->pass,
        .stream = m->stream,
        .tp = m->tp,
        .samples = samples.end - samples.begin,
        .length = batch->length,
        .whole_length = batch->length,
        .ids = batch->ids ? token_array(m, arrays, TESS_MODEL_IDS) + first : NULL,
        .targets = batch->targets ? token_array(m, arrays, TESS_MODEL_TARGETS) + first : NULL,
        .positions = token_array(m, arrays, TESS_MODEL_POSITIONS) + first,
        .scratch = m->arena + m->plan.scratch,
        .order = m->plan.opts.exact ? TESS_ORDER_FIXED : TESS_ORDER_FASTEST};
    const int32_t *positions = token_array(m, m->tokens, TESS_MODEL_POSITIONS) + first;
    int64_t documents = 0;
    for (int32_t i = 0; batch->document_count && i < b->run.tokens; i++) {
        if (positions[i] == 0) m->starts[documents++] = i;
    }
    if (documents > b->pass.samples) {
        b->pass.document_starts = m->starts;
        b->pass.document_count = documents;
    }
    return batch->features && b->run.rows ? copy_features(b, batch->features, first) : TESS_OK;
}

typedef enum layer_call { FORWARD, RECOMPUTE, BACKWARD } layer_call;

static tess_status take_views(tess_model *m, const tess_model_layer *layer, bool backward) {
    for (int32_t i = layer->first_param; i < layer[1].first_param; i++) {
        tess_model_param *param = &m->params[i];
        tess_view view;
        m->values[i] = param->layout;
        if (!backward || !layer->reads_nothing) {
            TESS_TRY(tess_param_value(param->handle, &view));
            m->values[i] = view.object;
        }
        m->grads[i] = (tess_tp_result){0};
        if (!backward || m->plan.site.params[i].frozen) continue;
        TESS_TRY(tess_param_grad(param->handle, &view));
        param->grad = view.local;
        m->grads[i] = (tess_tp_result){&param->grad, view.accumulate, 0};
    }
    return TESS_OK;
}

/* RECOMPUTE is for the last layer of a recomputed unit. Its output is not wanted again, and goes
 * to the buffer of its input's gradient. */
static tess_status call_layer(const micro_batch *b, int32_t index, layer_call call) {
    tess_model *m = b->model;
    const tess_model_layer *layer = &m->plan.layers[index];
    const tess_model_edge input = layer->input, output = layer[1].input;
    const int64_t input_grad = m->plan.grads[index % 2], output_grad = m->plan.grads[!(index % 2)];
    TESS_TRY(take_views(m, layer, call == BACKWARD));
    tess_layer_pass pass = b->pass;
    tess_nn_run run = b->run;
    run.input_split = input.split;
    pass.run = &run;
    pass.params = m->values + layer->first_param;
    pass.saved = m->arena + layer->saved;
    pass.input = rows_at(b, input, input.offset);
    pass.input_stride = tess_nn_stride(input.width, b->run.dtype);
    pass.output_stride = tess_nn_stride(output.width, b->run.dtype);
    if (call == BACKWARD) {
        pass.output_grad = rows_at(b, output, output_grad);
        pass.input_grad = rows_at(b, input, input_grad);
        pass.grads = m->grads + layer->first_param;
    } else {
        pass.output = rows_at(b, output, call == RECOMPUTE ? input_grad : output.offset);
        pass.saved_only = call == RECOMPUTE;
    }
    const tess_status status =
        (call == BACKWARD ? layer->ops.backward : layer->ops.forward)(layer->state, &pass);
    /* Only what is known of the input's gradient holds for the next layer. */
    tess_nn_measured *measured = b->run.measured;
    if (measured && measured->of != pass.input_grad.data) measured->of = NULL;
    return status == TESS_OK ? TESS_OK : tess_error_wrap(status, "layer %d", index);
}

static tess_status forward(const micro_batch *b) {
    const tess_model_plan *plan = &b->model->plan;
    const bool train = b->run.mode == TESS_NN_TRAIN;
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        if (unit->handle) TESS_TRY((train ? tess_unit_pre_forward : tess_unit_enter)(unit->handle));
        for (int32_t i = unit->first; i < unit->end; i++) TESS_TRY(call_layer(b, i, FORWARD));
        if (unit->handle)
            TESS_TRY((train ? tess_unit_post_forward : tess_unit_leave)(unit->handle));
    }
    return TESS_OK;
}

/* Gradients add up in their shards, and cross to the replicas only after the last micro-batch. */
static tess_status backward(const micro_batch *b, bool last) {
    const tess_model_plan *plan = &b->model->plan;
    tess_fsdp *fsdp = b->model->fsdp;
    TESS_TRY(tess_fsdp_set_grad_sync(fsdp, NULL, last ? TESS_SYNC_ALL : TESS_SYNC_SHARDS));
    TESS_TRY(tess_fsdp_set_last_backward(fsdp, last));
    for (int32_t index = plan->unit_count - 1; index >= 0; index--) {
        const tess_model_unit *unit = &plan->units[index];
        if (unit->end <= plan->first_trained) break;
        if (unit->handle) TESS_TRY(tess_unit_pre_backward(unit->handle));
        for (int32_t i = unit->first; unit->recomputed && i < unit->end; i++) {
            TESS_TRY(call_layer(b, i, i + 1 < unit->end ? FORWARD : RECOMPUTE));
        }
        for (int32_t i = unit->end - 1; i >= tess_max(unit->first, plan->first_trained); i--) {
            TESS_TRY(call_layer(b, i, BACKWARD));
        }
        if (unit->handle) TESS_TRY(tess_unit_post_backward(unit->handle));
    }
    return tess_fsdp_end_backward(fsdp);
}

static tess_status run_step(tess_model *m, const tess_batch *given, tess_nn_run run) {
    const tess_model_plan *plan = &m->plan;
    tess_batch batch;
    TESS_TRY(TESS_IMPORT(tess_batch, &batch, given));
    if (!batch.length) batch.length = plan->opts.length;
    TESS_TRY(tess_error_wrap(check_batch(m, &batch, run.mode), "the batch"));
    if (run.position < 0 || run.position >= batch.length) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "samples have no position %" PRId64, run.position);
    }
    TESS_TRY(upload(m, &batch));
    run.kernels = tess_nn_kernels_for(plan->site.setup.device);
    run.dtype = plan->opts.dtype;
    run.ways = tess_nn_ways(&plan->site);
    run.sums = (double *)(m->arena + plan->sums);
    run.gradient_quantum = ldexp(TESS_ACTIVATION_GRADIENT_QUANTUM,
                                 -ilogb((double)plan->opts.batch * (double)plan->opts.length));
    run.scattered = plan->site.sequence_parallel && plan->site.tp_size > 1;
    run.workspace = m->arena + plan->workspace;
    run.workspace_bytes = (size_t)plan->site.workspace_bytes;
    tess_nn_measured measured = {(float *)(m->arena + plan->absmax), NULL};
    run.measured = plan->site.float8 ? &measured : NULL;
    run.loss = run.mode == TESS_NN_PREDICT ? NULL : m->loss;
    const tess_tensor targets = {token_array(m, m->arena + plan->tokens, TESS_MODEL_TARGETS),
                                 TESS_I32, TESS_MEMORY_DEVICE,
                                 TESS_SHAPE(batch.samples * batch.length)};
    if (run.loss) TESS_TRY(tess_tp_loss_begin(run.loss, &targets, 1));
    const int64_t count = plan->opts.micro_batches;
    for (int64_t i = 0; i < count; i++) {
        const tess_span samples = tess_even_share(batch.samples, count, i);
        micro_batch b = {m, run, {0}};
        b.run.first_sample = samples.begin;
        TESS_TRY(open_micro_batch(&b, &batch, samples));
        TESS_TRY(forward(&b));
        if (run.mode == TESS_NN_TRAIN) TESS_TRY(backward(&b, i == count - 1));
    }
    return run.loss ? tess_tp_loss_end(run.loss) : TESS_OK;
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
    return run_step(model, batch,
                    (tess_nn_run){.mode = TESS_NN_PREDICT, .position = position, .logits = logits});
}

tess_status tess_model_loss(tess_model *model, double *mean, int64_t *targets) {
    TESS_TRY(need_head(model, __func__));
    return tess_tp_loss_read(model->loss, mean, targets);
}
