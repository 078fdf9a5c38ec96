/* Streams and events: the part that is the same on both back ends. */
#include "dtensor/runtime/parts.h"

#include <stdio.h>
#include <stdlib.h>

static const tess_stream_ops *ops_of(const tess_context *context) {
    return context->backend->streams;
}

tess_range tess_stream_range(const tess_stream *stream) {
    const int64_t depth = tess_min(stream->range_depth, TESS_MAX_RANGE_DEPTH);
    return depth > 0 ? stream->ranges[depth - 1] : (tess_range){NULL, NULL};
}

static void notify(tess_context *context, tess_issue_kind kind, tess_stream *stream,
                   tess_event *event) {
    if (!context->observer.notify) return;
    tess_issue issue = {.kind = kind, .stream = stream, .event = event};
    if (stream) issue.range = tess_stream_range(stream);
    tess_context_notify(context, &issue);
}

static tess_status make_stream(tess_context *context, const char *name, tess_stream model,
                               tess_stream **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(context);
    TESS_REQUIRE(name);
    if ((uint32_t)model.role > TESS_STREAM_COMMUNICATION) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "stream '%s' has the unknown role %d", name,
                         (int)model.role);
    }
    tess_stream *stream;
    TESS_TRY(TESS_NEW(stream, 1));
    *stream = model;
    stream->context = context;
    snprintf(stream->name, sizeof stream->name, "%s", name);
    const tess_status status = ops_of(context)->create(stream);
    if (status != TESS_OK) {
        free(stream);
        return status;
    }
    stream->next = context->streams;
    context->streams = *out = stream;
    return TESS_OK;
}

tess_status tess_stream_create(tess_context *context, const char *name, tess_stream_role role,
                               tess_stream **out) {
    return make_stream(context, name, (tess_stream){.role = role}, out);
}

tess_status tess_stream_adopt(tess_context *context, const char *name, tess_stream_role role,
                              void *native, tess_stream **out) {
    const tess_stream model = {.role = role, .native = native, .borrowed = true};
    return make_stream(context, name, model, out);
}

void tess_stream_free(tess_stream *stream) {
    tess_context *context = stream->context;
    tess_failure message;
    tess_failure_capture(&message, TESS_ERR_STATE);
    if (!tess_context_failed(context)) tess_context_fail(context, ops_of(context)->sync(stream));
    ops_of(context)->destroy(stream);
    tess_failure_raise(&message);
    tess_stream **link = &context->streams;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
    free(stream);
}

void tess_stream_release(tess_stream **stream) {
    if (!stream || !*stream) return;
    if (*stream != (*stream)->context->compute) tess_stream_free(*stream);
    *stream = NULL;
}

tess_context *tess_stream_context(const tess_stream *stream) {
    return stream->context;
}

void *tess_stream_native(const tess_stream *stream) {
    return stream->native;
}

tess_status tess_stream_enqueue(tess_stream *stream, tess_host_function function, const void *args,
                                size_t args_bytes) {
    TESS_REQUIRE(stream);
    TESS_REQUIRE(function);
    if (args_bytes > 0) TESS_REQUIRE(args);
    TESS_TRY(tess_context_status(stream->context));
    return ops_of(stream->context)->enqueue(stream, function, args, args_bytes);
}

tess_status tess_stream_sync(tess_stream *stream) {
    TESS_REQUIRE(stream);
    TESS_TRY(tess_context_status(stream->context));
    notify(stream->context, TESS_ISSUE_HOST_WAIT, stream, NULL);
    TESS_TRY(ops_of(stream->context)->sync(stream));
    return tess_context_status(stream->context);
}

tess_status tess_stream_poison(tess_stream *stream, void *data, size_t bytes) {
    if (stream->context->opts.stream_mode != TESS_STREAMS_DELAYED) return TESS_OK;
    return tess_op_fill(stream, data, TESS_U8, (int64_t)bytes, UINT8_MAX);
}

void tess_stream_range_begin(tess_stream *stream, const char *phase, const char *subject) {
    if (!phase) phase = "";
    if (stream->range_depth < TESS_MAX_RANGE_DEPTH) {
        stream->ranges[stream->range_depth] = (tess_range){phase, subject};
    }
    stream->range_depth++;
    const tess_stream_ops *ops = ops_of(stream->context);
    if (ops->range_begin) ops->range_begin(stream, phase, subject);
    tess_trace_mark(stream, phase, subject);
    notify(stream->context, TESS_ISSUE_RANGE_BEGIN, stream, NULL);
}

void tess_stream_range_end(tess_stream *stream) {
    if (stream->range_depth == 0) return;
    notify(stream->context, TESS_ISSUE_RANGE_END, stream, NULL);
    tess_trace_mark(stream, NULL, NULL);
    const tess_stream_ops *ops = ops_of(stream->context);
    if (ops->range_end) ops->range_end(stream);
    stream->range_depth--;
}

static tess_status make_event(tess_context *context, bool timed, tess_event **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(context);
    tess_event *event;
    TESS_TRY(TESS_NEW(event, 1));
    *event = (tess_event){.context = context, .timed = timed};
    const tess_status status = ops_of(context)->event_create(event);
    if (status == TESS_OK) {
        *out = event;
    } else {
        free(event);
    }
    return status;
}

tess_status tess_event_create(tess_context *context, tess_event **out) {
    return make_event(context, false, out);
}

tess_status tess_event_create_timed(tess_context *context, tess_event **out) {
    return make_event(context, true, out);
}

void tess_event_release(tess_event **event) {
    if (!event || !*event) return;
    ops_of((*event)->context)->event_destroy(*event);
    free(*event);
    *event = NULL;
}

static tess_status check_pair(const tess_event *event, const tess_stream *stream) {
    TESS_REQUIRE(event);
    TESS_REQUIRE(stream);
    if (event->context == stream->context) return tess_context_status(stream->context);
    return TESS_FAIL(TESS_ERR_ARGUMENT, "the event and stream '%s' are of different contexts",
                     stream->name);
}

tess_status tess_event_record(tess_event *event, tess_stream *stream) {
    TESS_TRY(check_pair(event, stream));
    notify(stream->context, TESS_ISSUE_RECORD, stream, event);
    return ops_of(stream->context)->event_record(event, stream);
}

tess_status tess_stream_wait(tess_stream *stream, tess_event *event) {
    TESS_TRY(check_pair(event, stream));
    notify(stream->context, TESS_ISSUE_WAIT, stream, event);
    tess_trace_mark(stream, "wait", NULL);
    const tess_status status = ops_of(stream->context)->event_wait(event, stream);
    tess_trace_mark(stream, NULL, NULL);
    return status;
}

tess_status tess_event_query(tess_event *event, bool *reached) {
    TESS_REQUIRE(event);
    TESS_REQUIRE(reached);
    TESS_TRY(ops_of(event->context)->event_query(event, reached));
    return tess_context_status(event->context);
}

tess_status tess_event_sync(tess_event *event) {
    TESS_REQUIRE(event);
    TESS_TRY(tess_context_status(event->context));
    notify(event->context, TESS_ISSUE_HOST_WAIT, NULL, event);
    TESS_TRY(ops_of(event->context)->event_sync(event));
    return tess_context_status(event->context);
}
