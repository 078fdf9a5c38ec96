/* Streams and events. A stream runs its work inline or on a queue; an event is a point of a queue.
 *
 * Work only ever waits for work that was issued before it, so blocking the host, as an inline
 * stream or a full ring does, cannot deadlock. */
#include "dtensor/backend/cpu/cpu.h"

#include <stdlib.h>
#include <string.h>

/* Shared between the event and the time stamps that queues have yet to take for it. */
typedef struct cpu_event {
    atomic_int references;
    tess_point point;
    uint64_t records;
    pthread_mutex_t lock; /* guards the rest */
    uint64_t stamped_record;
    double seconds;
} cpu_event;

typedef struct stamp_args {
    cpu_event *event;
    uint64_t record;
} stamp_args;

typedef struct wait_args {
    tess_context *context;
    tess_point point;
    bool exposed;
} wait_args;

static tess_queue *queue_of(const tess_stream *stream) {
    return ((const tess_cpu_stream *)stream->impl)->queue;
}

static bool needs_thread(const tess_stream *stream) {
    const tess_cpu *cpu = stream->context->impl;
    if (cpu->mode == TESS_STREAMS_AUTO) return stream->role == TESS_STREAM_COMMUNICATION;
    return cpu->mode != TESS_STREAMS_INLINE;
}

static tess_delay delay_of(const tess_stream *stream) {
    const tess_context_opts *opts = &stream->context->opts;
    if (opts->stream_mode != TESS_STREAMS_DELAYED) return TESS_DELAY_NONE;
    const bool held = opts->delay_stream && strcmp(opts->delay_stream, stream->name) == 0;
    return held ? TESS_DELAY_HELD : TESS_DELAY_RANDOM;
}

static tess_status stream_create(tess_stream *stream) {
    if (stream->borrowed) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "the CPU back end cannot adopt a native stream");
    }
    tess_cpu *cpu = stream->context->impl;
    tess_cpu_stream *own;
    TESS_TRY(TESS_NEW(own, 1));
    tess_status status = TESS_OK;
    if (needs_thread(stream)) {
        status = tess_queue_start(&cpu->queues, stream->context, stream->name, delay_of(stream),
                                  &own->queue);
    }
    if (status == TESS_OK) {
        stream->impl = own;
    } else {
        free(own);
    }
    return status;
}

static void stream_destroy(tess_stream *stream) {
    tess_cpu_stream *own = stream->impl;
    if (own->queue) tess_queue_stop(own->queue);
    tess_gemm_workspace_free(&own->gemm);
    free(own);
    stream->impl = NULL;
}

static tess_status submit(tess_stream *stream, tess_task_kind kind, tess_host_function function,
                          const void *args, size_t args_bytes) {
    tess_context *context = stream->context;
    if (tess_context_failed(context)) return tess_context_status(context);
    if (queue_of(stream)) {
        const tess_task task = {
            .kind = kind, .function = function, .args = args, .args_bytes = args_bytes};
        return tess_queue_push(queue_of(stream), &task);
    }
    const tess_status status = function(args);
    return status == TESS_OK ? TESS_OK : tess_context_fail(context, status);
}

static tess_status stream_enqueue(tess_stream *stream, tess_host_function function,
                                  const void *args, size_t args_bytes) {
    return submit(stream, TESS_TASK_WORK, function, args, args_bytes);
}

tess_point tess_cpu_stream_end(const tess_stream *stream) {
    tess_queue *queue = queue_of(stream);
    return (tess_point){.queue = queue,
                        .count = queue ? tess_queue_pushed(queue) : 0,
                        .communication = stream->role == TESS_STREAM_COMMUNICATION};
}

bool tess_cpu_stream_blocks_compute(const tess_stream *stream) {
    return !queue_of(stream) || stream == stream->context->compute;
}

static tess_status run_wait(const void *data) {
    const wait_args *args = data;
    if (tess_point_reached(args->point)) return TESS_OK;
    const double start = tess_clock_seconds();
    const bool held_up = args->exposed && args->point.communication;
    atomic_fetch_add(&args->context->roll.held_up, held_up);
    tess_point_wait(args->point);
    atomic_fetch_sub(&args->context->roll.held_up, held_up);
    if (held_up) tess_cpu_add_exposed(args->context, start);
    return TESS_OK;
}

tess_status tess_cpu_stream_wait(tess_stream *stream, tess_point point) {
    if (!point.queue || point.queue == queue_of(stream)) return TESS_OK;
    const wait_args args = {stream->context, point, tess_cpu_stream_blocks_compute(stream)};
    TESS_TRY(submit(stream, TESS_TASK_WAIT, run_wait, &args, sizeof args));
    return tess_context_status(stream->context);
}

static tess_status wait_on_host(tess_context *context, tess_point point) {
    const tess_cpu *cpu = context->impl;
    const wait_args args = {context, point, cpu->mode == TESS_STREAMS_AUTO};
    run_wait(&args);
    return tess_context_status(context);
}

static tess_status stream_sync(tess_stream *stream) {
    return wait_on_host(stream->context, tess_cpu_stream_end(stream));
}

static tess_status event_create(tess_event *event) {
    cpu_event *own;
    TESS_TRY(TESS_NEW(own, 1));
    atomic_init(&own->references, 1);
    pthread_mutex_init(&own->lock, NULL);
    event->impl = own;
    return TESS_OK;
}

static void drop_reference(cpu_event *own) {
    if (atomic_fetch_sub(&own->references, 1) > 1) return;
    pthread_mutex_destroy(&own->lock);
    free(own);
}

static void event_destroy(tess_event *event) {
    drop_reference(event->impl);
    event->impl = NULL;
}

static void stamp(const stamp_args *args) {
    cpu_event *own = args->event;
    pthread_mutex_lock(&own->lock);
    /* An older record on a slower stream may get here after a newer one. */
    if (args->record > own->stamped_record) {
        own->stamped_record = args->record;
        own->seconds = tess_clock_seconds();
    }
    pthread_mutex_unlock(&own->lock);
}

static tess_status run_stamp(const void *data) {
    const stamp_args *args = data;
    stamp(args);
    drop_reference(args->event);
    return TESS_OK;
}

static tess_status event_record(tess_event *event, tess_stream *stream) {
    cpu_event *own = event->impl;
    const stamp_args args = {own, ++own->records};
    if (event->timed && queue_of(stream)) {
        /* So small a task fits every ring, and a marker always runs. */
        const tess_task task = {.kind = TESS_TASK_MARKER,
                                .function = run_stamp,
                                .args = &args,
                                .args_bytes = sizeof args};
        atomic_fetch_add(&own->references, 1);
        TESS_TRY(tess_queue_push(queue_of(stream), &task));
    } else if (event->timed) {
        stamp(&args);
    }
    own->point = tess_cpu_stream_end(stream);
    return TESS_OK;
}

static tess_point point_of(const tess_event *event) {
    return ((const cpu_event *)event->impl)->point;
}

static tess_status event_wait(tess_event *event, tess_stream *stream) {
    return tess_cpu_stream_wait(stream, point_of(event));
}

static tess_status event_query(tess_event *event, bool *reached) {
    *reached = tess_point_reached(point_of(event));
    return tess_context_status(event->context);
}

static tess_status event_sync(tess_event *event) {
    return wait_on_host(event->context, point_of(event));
}

static double stamp_of(const tess_event *event) {
    cpu_event *own = event->impl;
    pthread_mutex_lock(&own->lock);
    const double seconds = own->seconds;
    pthread_mutex_unlock(&own->lock);
    return seconds;
}

static tess_status event_seconds(tess_event *start, tess_event *end, double *seconds) {
    *seconds = stamp_of(end) - stamp_of(start);
    return TESS_OK;
}

const tess_stream_ops tess_cpu_streams = {
    .create = stream_create,
    .destroy = stream_destroy,
    .enqueue = stream_enqueue,
    .sync = stream_sync,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_wait = event_wait,
    .event_query = event_query,
    .event_sync = event_sync,
    .event_seconds = event_seconds,
};
