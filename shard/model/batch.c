/* A step's batch: its checks, this rank's tokens of it, and its micro-batches. */
#include "shard/model/model.h"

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

tess_status tess_model_check_batch(const tess_model *m, const tess_batch *batch,
                                   tess_nn_mode mode) {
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

/* The number, among the tokens of whole samples, of this rank's token number `token`. */
static int64_t whole_token(const tess_model *m, const tess_batch *batch, int64_t token) {
    if (m->length == batch->length) return token;
    const int64_t within = token % m->length, early = m->bounds[1] - m->bounds[0];
    return token / m->length * batch->length + within +
           (within < early ? m->bounds[0] : m->bounds[2] - early);
}

tess_status tess_model_upload(tess_model *m, const tess_batch *batch) {
    const tess_layer_setup *setup = &m->plan.site.setup;
    m->length = tess_cp_share(batch->length, setup->cp_size, setup->cp_rank, m->bounds);
    for (int64_t i = 0, document = 0, start = 0; i < batch->samples * batch->length; i++) {
        if (i % batch->length == 0) start = i;
        for (; document < batch->document_count && batch->document_starts[document] == i;
             document++) {
            start = i;
        }
        m->positions[i] = (int32_t)(i - start);
    }
    const int32_t *const sources[] = {[TESS_MODEL_IDS] = batch->ids,
                                      [TESS_MODEL_TARGETS] = batch->targets,
                                      [TESS_MODEL_POSITIONS] = m->positions};
    const int64_t tokens = batch->samples * m->length;
    TESS_TRY(tess_event_sync(m->uploaded));
    for (int array = 0; array < TESS_MODEL_TOKEN_ARRAYS; array++) {
        if (!sources[array]) continue;
        int32_t *pinned = tess_model_tokens(m, m->tokens, array);
        for (int64_t i = 0; i < tokens; i++) pinned[i] = sources[array][whole_token(m, batch, i)];
        TESS_TRY(tess_op_copy(m->stream, tess_model_tokens(m, m->arena + m->plan.tokens, array),
                              pinned, tokens * sizeof(int32_t)));
    }
    return tess_event_record(m->uploaded, m->stream);
}

/* One copy for each stretch of rows that lie together in the batch. */
static tess_status copy_features(const tess_micro_batch *b, const tess_batch *batch) {
    const tess_model *m = b->model;
    const tess_model_edge input = m->plan.layers[0].input;
    const tess_tensor *features = batch->features;
    const int64_t first = b->run.first_sample * m->length + b->run.first_row;
    for (int64_t row = 0, end = 1; row < b->run.rows; row = end++) {
        const int64_t token = whole_token(m, batch, first + row);
        while (end < b->run.rows && whole_token(m, batch, first + end) == token + end - row) end++;
        const tess_box from = tess_box_whole(&(tess_shape)TESS_SHAPE(end - row, input.width));
        tess_box to = from;
        to.stride[0] = tess_nn_stride(input.width, b->run.dtype);
        TESS_TRY(tess_op_copy_box(
            m->stream,
            tess_element(tess_model_kept(b, input.offset), b->run.dtype, row * to.stride[0]),
            b->run.dtype, &to, tess_element(features->data, features->dtype, token * input.width),
            features->dtype, &from));
    }
    return TESS_OK;
}

tess_status tess_model_open_micro_batch(tess_micro_batch *b, const tess_batch *batch) {
    tess_model *m = b->model;
    const tess_span span =
        tess_even_share(batch->samples, b->run.micro_batches, b->action->micro_batch);
    const int64_t samples = span.end - span.begin, first = span.begin * m->length;
    void *arrays = m->arena + m->plan.tokens;
    b->run.micro_batch = b->action->micro_batch;
    b->run.first_sample = span.begin;
    b->run.host_saved = m->pinned + b->action->slot * m->plan.site.host_bytes;
    b->run.tokens = samples * m->length;
    b->run.rows = tess_tp_tokens(m->tp, b->run.tokens, &b->run.first_row);
    b->pass = (tess_layer_pass){
        .struct_size = sizeof b->pass,
        .stream = m->stream,
        .tp = m->tp,
        .samples = samples,
        .length = m->length,
        .whole_length = batch->length,
        .cp_group = m->cp_group,
        .ep_group = m->ep_group,
        .ids = batch->ids ? tess_model_tokens(m, arrays, TESS_MODEL_IDS) + first : NULL,
        .targets = batch->targets ? tess_model_tokens(m, arrays, TESS_MODEL_TARGETS) + first : NULL,
        .positions = tess_model_tokens(m, arrays, TESS_MODEL_POSITIONS) + first,
        .scratch = m->arena + m->plan.scratch,
        .order = m->plan.opts.exact ? TESS_ORDER_FIXED : TESS_ORDER_FASTEST};
    const int32_t *positions = m->positions + span.begin * batch->length;
    int64_t documents = 0;
    for (int32_t i = 0; batch->document_count && i < samples * batch->length; i++) {
        if (positions[i] == 0) m->starts[documents++] = i;
    }
    if (documents > samples) {
        b->pass.document_starts = m->starts;
        b->pass.document_count = documents;
    }
    const bool begins = b->action->kind == TESS_ACTION_FORWARD && b->action->stage == 0;
    return begins && batch->features ? copy_features(b, batch) : TESS_OK;
}
