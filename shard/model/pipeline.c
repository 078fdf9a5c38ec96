/* A model's messages between stages. They travel on a stream of their own, so that the compute
 * stream waits only where a pass needs a buffer. Those waits are the trace's "bubble". */
#include "dtensor/runtime/services.h"
#include "shard/model/model.h"

#include <stdlib.h>

tess_status tess_model_pipe_create(tess_model *m) {
    tess_model_pipe *pipe = &m->pipe;
    if (m->plan.stage_count == 1) return TESS_OK;
    TESS_TRY(TESS_NEW(pipe->batch, m->plan.buffer_count));
    TESS_TRY(TESS_NEW(pipe->moved, m->plan.buffer_count));
    for (int32_t i = 0; i < m->plan.buffer_count; i++) {
        TESS_TRY(tess_event_create(m->context, &pipe->moved[i]));
    }
    TESS_TRY(tess_event_create(m->context, &pipe->turn));
    return tess_stream_create(m->context, "pipeline", TESS_STREAM_COMMUNICATION, &pipe->stream);
}

void tess_model_pipe_release(tess_model *m) {
    tess_model_pipe *pipe = &m->pipe;
    tess_stream_release(&pipe->stream);
    tess_event_release(&pipe->turn);
    for (int32_t i = 0; pipe->moved && i < m->plan.buffer_count; i++) {
        tess_event_release(&pipe->moved[i]);
    }
    free((void *)pipe->moved);
    free(pipe->batch);
}

/* Where streams run inline, this is where the rank waits. */
static tess_status run_batch(tess_model *m, int32_t count) {
    tess_stream_range_begin(m->stream, "bubble", NULL);
    const tess_status status = tess_group_run(m->pp_group, m->pipe.stream, m->pipe.batch, count);
    tess_stream_range_end(m->stream);
    return status;
}

tess_status tess_model_pipe_exchange(tess_model *m, const tess_action *exchange, int32_t count,
                                     const tess_batch *batch) {
    tess_model_pipe *pipe = &m->pipe;
    const tess_action *messages = exchange - count;
    for (int32_t i = 0; i < count; i++) {
        const tess_action *message = &messages[i];
        const tess_span samples =
            tess_even_share(batch->samples, m->plan.opts.micro_batches, message->micro_batch);
        const int64_t tokens = (samples.end - samples.begin) * m->length;
        pipe->batch[i] =
            (tess_collective){.kind = message->kind == TESS_ACTION_SEND ? TESS_SEND : TESS_RECV,
                              .dtype = TESS_U8,
                              .peer = message->peer,
                              .send = tess_model_buffer(m, message->output),
                              .recv = tess_model_buffer(m, message->input),
                              .numel = tess_model_message_bytes(&m->plan, message, tokens)};
    }
    if (count) TESS_TRY(tess_stream_follow(pipe->stream, m->stream, m->pipe.turn));
    TESS_TRY(run_batch(m, count));
    for (int32_t i = 0; i < count; i++) {
        const int64_t buffer = tess_max(messages[i].input, messages[i].output);
        TESS_TRY(tess_event_record(pipe->moved[buffer], pipe->stream));
    }
    return TESS_OK;
}

tess_status tess_model_pipe_wait(tess_model *m, const tess_action *pass) {
    if (m->plan.stage_count == 1) return TESS_OK;
    tess_status status = TESS_OK;
    tess_stream_range_begin(m->stream, "bubble", NULL);
    if (pass->input >= 0) status = tess_stream_wait(m->stream, m->pipe.moved[pass->input]);
    if (pass->output >= 0 && status == TESS_OK)
        status = tess_stream_wait(m->stream, m->pipe.moved[pass->output]);
    tess_stream_range_end(m->stream);
    return status;
}

tess_status tess_model_pipe_end(tess_model *m, tess_tp_loss *loss) {
    if (m->plan.stage_count == 1) return TESS_OK;
    /* Stages without the head have a loss of 0. */
    double *mean = loss ? (double *)tess_tp_loss_device(loss) : NULL;
    m->pipe.batch[0] = (tess_collective){TESS_ALL_REDUCE, TESS_F64, TESS_SUM, 0, mean, mean, 1};
    TESS_TRY(tess_stream_follow(m->pipe.stream, m->stream, m->pipe.turn));
    TESS_TRY(run_batch(m, loss != NULL));
    tess_stream_range_begin(m->stream, "bubble", NULL);
    const tess_status status = tess_stream_follow(m->stream, m->pipe.stream, m->pipe.turn);
    tess_stream_range_end(m->stream);
    return status;
}
