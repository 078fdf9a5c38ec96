/* Groups: the choice of a transport, and the place of a batch in its stream. */
#include "dtensor/backend/cpu/transport.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct cpu_group {
    tess_control control;
    tess_transport transport;
    tess_point latest; /* the end of the latest batch, on whichever stream */
} cpu_group;

/* On a queue, the batch follows it. */
typedef struct batch_header {
    tess_transport *transport;
    int32_t count;
    bool exposed;
    char what[TESS_LABEL_BYTES];
} batch_header;

static void free_group(cpu_group *own) {
    if (!own) return;
    tess_transport *transport = &own->transport;
    if (transport->ops) transport->ops->destroy(transport);
    if (transport->control) tess_control_free(&own->control);
    free(transport->out);
    free(transport->in);
    free(transport->sources);
    free(transport->requests);
    free(transport->cursors);
    free(own);
}

static tess_status new_group(tess_group *group, cpu_group **out) {
    TESS_TRY(TESS_NEW(*out, 1));
    tess_transport *transport = &(*out)->transport;
    const int32_t size = group->control.size;
    transport->group = group;
    TESS_TRY(TESS_NEW(transport->out, size));
    TESS_TRY(TESS_NEW(transport->in, size));
    TESS_TRY(TESS_NEW(transport->sources, size));
    TESS_TRY(TESS_NEW(transport->cursors, 2 * size));
    TESS_TRY(TESS_NEW(transport->requests, 2 * size));
    for (int32_t i = 0; i < 2 * size; i++) transport->requests[i] = MPI_REQUEST_NULL;
    return TESS_OK;
}

static tess_status group_create(tess_group *group) {
    const char *what = "creating a group";
    cpu_group *own = NULL;
    tess_status status = new_group(group, &own);
    const tess_status agreed = tess_control_agree(&group->control, status, 0, what);
    if (agreed != TESS_OK) status = agreed;
    if (status != TESS_OK) goto cleanup;

    TESS_TRY_GOTO(tess_control_duplicate(&group->control, &own->control));
    own->transport.control = &own->control;
    if (tess_group_on_one_host(group)) TESS_TRY_GOTO(tess_shared_transport_create(&own->transport));
    if (!own->transport.ops) {
        status = tess_message_transport_create(&own->transport);
        TESS_TRY_GOTO(tess_control_agree(&group->control, status, 0, what));
    }
    group->impl = own;
    return TESS_OK;
cleanup:
    free_group(own);
    return status;
}

static void group_destroy(tess_group *group) {
    cpu_group *own = group->impl;
    tess_point_wait(own->latest);
    free_group(own);
    group->impl = NULL;
}

static bool is_message(const tess_collective *op) {
    return op->kind == TESS_SEND || op->kind == TESS_RECV;
}

static tess_status run_batch(const batch_header *header, const tess_collective *batch) {
    tess_transport *transport = header->transport;
    transport->background = !header->exposed;
    const double start = tess_clock_seconds();
    const tess_status status =
        is_message(batch) ? tess_messages_run(transport, batch, header->count, header->what)
                          : tess_rounds_run(transport, batch, header->count, header->what);
    tess_context *context = transport->control->context;
    if (header->exposed) tess_cpu_add_exposed(context, start);
    return status == TESS_OK ? TESS_OK : tess_context_fail(context, status);
}

static tess_status run_queued_batch(const void *args) {
    const batch_header *header = args;
    return run_batch(header, (const tess_collective *)(header + 1));
}

static tess_status group_run(tess_group *group, tess_stream *stream, const tess_collective *batch,
                             int32_t count, const char *label) {
    if (count == 0) return TESS_OK;
    cpu_group *own = group->impl;
    TESS_TRY(tess_context_status(stream->context));
    TESS_TRY(tess_cpu_stream_wait(stream, own->latest));

    batch_header header = {.transport = &own->transport,
                           .count = count,
                           .exposed = tess_cpu_stream_blocks_compute(stream)};
    snprintf(header.what, sizeof header.what, "%s", label);
    tess_queue *queue = ((tess_cpu_stream *)stream->impl)->queue;
    const tess_task task = {.function = run_queued_batch,
                            .args = &header,
                            .args_bytes = sizeof header,
                            .tail = batch,
                            .tail_bytes = (size_t)count * sizeof *batch};
    TESS_TRY(queue ? tess_queue_push(queue, &task) : run_batch(&header, batch));
    own->latest = tess_cpu_stream_end(stream);
    own->latest.communication = true;
    return TESS_OK;
}

const tess_group_ops tess_cpu_groups = {
    .create = group_create, .destroy = group_destroy, .run = group_run};
