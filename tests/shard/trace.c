#include "tests/shard/trace.h"

#include "tests/support/harness.h"

#include <fnmatch.h>
#include <stdio.h>
#include <unistd.h>

static int32_t number_of(const void **known, int32_t capacity, const void *item) {
    int32_t i = 0;
    while (i < capacity - 1 && known[i] && known[i] != item) i++;
    EXPECT(i < capacity - 1);
    known[i] = item;
    return i;
}

static void add_op(trace *recorded, const tess_issue *issue, int32_t clock_index) {
    if (!EXPECT(recorded->count < TRACE_OPS)) return;
    trace_op *op = &recorded->ops[recorded->count++];
    const char *what = issue->range.phase;
    recorded->stream_clocks[clock_index].ticks[clock_index]++;
    *op = (trace_op){.stream = issue->stream,
                     .group = issue->group,
                     .clock_index = clock_index,
                     .clock = recorded->stream_clocks[clock_index]};
    if (issue->count > 0) {
        what = tess_collective_name(issue->batch->kind);
        op->buffer =
            issue->batch->kind == TESS_ALL_GATHER ? issue->batch->recv : issue->batch->send;
    }
    (void)snprintf(op->label, sizeof op->label, "%s %s", what ? what : "-",
                   issue->range.subject ? issue->range.subject : "-");
}

static void observe(void *user, const tess_issue *issue) {
    trace *recorded = user;
    recorded->host_waits += issue->kind == TESS_ISSUE_HOST_WAIT;
    if (issue->kind == TESS_ISSUE_HOST_WAIT || issue->kind == TESS_ISSUE_RANGE_BEGIN) return;
    const int32_t clock_index = number_of(recorded->streams, TRACE_STREAMS, issue->stream);
    if (!issue->event) {
        add_op(recorded, issue, clock_index);
        return;
    }
    trace_clock *stream = &recorded->stream_clocks[clock_index];
    trace_clock *event =
        &recorded->event_clocks[number_of(recorded->events, TRACE_EVENTS, issue->event)];
    if (issue->kind == TESS_ISSUE_RECORD) *event = *stream;
    for (int i = 0; i < TRACE_STREAMS; i++)
        stream->ticks[i] = (int32_t)tess_max(stream->ticks[i], event->ticks[i]);
}

static tess_status wait_for_release(const void *args) {
    const trace *recorded = *(const trace *const *)args;
    const double deadline = tess_clock_seconds() + 60;
    while (!atomic_load(&recorded->released)) {
        if (tess_clock_seconds() > deadline)
            return TESS_FAIL(TESS_ERR_TIMEOUT, "the host waited for a stream in a steady step");
        usleep(200);
    }
    return TESS_OK;
}

trace *trace_start(tess_context *context) {
    trace *recorded = test_host(sizeof *recorded);
    recorded->context = context;
    EXPECT_OK(tess_context_sync(context));
    EXPECT_OK(tess_stream_enqueue(context->compute, wait_for_release, (const void *)&recorded,
                                  sizeof recorded));
    context->observer = (tess_observer){observe, recorded};
    return recorded;
}

void trace_stop(trace *recorded) {
    recorded->context->observer = (tess_observer){0};
    atomic_store(&recorded->released, true);
    EXPECT_OK(tess_context_sync(recorded->context));
}

int32_t trace_count(const trace *recorded, const char *pattern) {
    int32_t count = 0;
    for (int32_t i = 0; i < recorded->count; i++)
        count += fnmatch(pattern, recorded->ops[i].label, 0) == 0;
    return count;
}

const trace_op *trace_find(const trace *recorded, int32_t occurrence, const char *format, ...) {
    char pattern[sizeof recorded->ops->label];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(pattern, sizeof pattern, format, arguments);
    va_end(arguments);
    for (int32_t i = 0, seen = 0; i < recorded->count; i++)
        if (fnmatch(pattern, recorded->ops[i].label, 0) == 0 && seen++ == occurrence)
            return &recorded->ops[i];
    EXPECT_THAT(false, "the trace has no '%s' number %d", pattern, occurrence);
    return recorded->ops;
}

bool trace_follows(const trace_op *op, const trace_op *earlier) {
    return op->clock.ticks[earlier->clock_index] >= earlier->clock.ticks[earlier->clock_index];
}
