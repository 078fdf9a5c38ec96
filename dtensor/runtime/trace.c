/* The timeline of every stream on every rank, in the Chrome trace format that Perfetto opens.
 *
 * A mark is a timed event in a stream. Marks wait in a ring until their stream has passed them, and
 * are then turned into text, which rank 0 collects and writes when the context is destroyed. */
#include "dtensor/runtime/parts.h"

#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RING_MARKS 4096
#define MAX_TRACKS 64
/* Bounds a rank's text at some 50 MB. A longer run is traced up to there, and the trace says so. */
#define MAX_MARKS 500000

typedef struct mark {
    tess_event *event;
    int32_t track;
    bool begins;
    char name[TESS_LABEL_BYTES];
} mark;

typedef struct tess_trace {
    tess_context *context;
    FILE *file; /* on rank 0 */
    FILE *lines;
    char *text;
    size_t text_bytes;
    tess_failure failure;
    tess_event *origin;
    int64_t added, written;
    int32_t track_count;
    char tracks[MAX_TRACKS][sizeof((tess_stream *)NULL)->name];
    mark ring[RING_MARKS];
} tess_trace;

/* Appends one record, and drops the reference to it. */
static tess_status append(tess_trace *trace, json_t *record) {
    const bool written =
        record && fputs(",\n", trace->lines) >= 0 &&
        json_dumpf(record, trace->lines, JSON_COMPACT | JSON_REAL_PRECISION(13)) == 0;
    json_decref(record);
    return written ? TESS_OK : TESS_FAIL(TESS_ERR_MEMORY, "out of host memory for the trace");
}

static json_t *name_value(const char *name) {
    json_t *value = json_string(name);
    return value ? value : json_string("(a name that is not UTF-8)");
}

/* Streams of one name share a track. */
static tess_status find_track(tess_trace *trace, const char *name, int32_t *track) {
    for (*track = 0; *track < trace->track_count; ++*track) {
        if (strcmp(trace->tracks[*track], name) == 0) return TESS_OK;
    }
    if (*track == MAX_TRACKS) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "a trace holds at most %d streams", MAX_TRACKS);
    }
    snprintf(trace->tracks[trace->track_count++], sizeof *trace->tracks, "%s", name);
    return append(trace, json_pack("{ss ss si si s{so}}", "ph", "M", "name", "thread_name", "pid",
                                   trace->context->control.rank, "tid", *track, "args", "name",
                                   name_value(name)));
}

/* Turns the oldest marks into text until `keep` are left. */
static tess_status drain(tess_trace *trace, int64_t keep) {
    const tess_stream_ops *ops = trace->context->backend->streams;
    for (; trace->added - trace->written > keep; trace->written++) {
        const mark *m = &trace->ring[trace->written % RING_MARKS];
        double seconds;
        TESS_TRY(ops->event_sync(m->event));
        TESS_TRY(ops->event_seconds(trace->origin, m->event, &seconds));
        TESS_TRY(append(trace, json_pack("{ss so* si si sf}", "ph", m->begins ? "B" : "E", "name",
                                         m->begins ? name_value(m->name) : NULL, "pid",
                                         trace->context->control.rank, "tid", m->track, "ts",
                                         1e6 * seconds)));
    }
    return TESS_OK;
}

static tess_status add_mark(tess_trace *trace, tess_stream *stream, const char *phase,
                            const char *subject) {
    TESS_TRY(drain(trace, RING_MARKS - 1));
    mark *m = &trace->ring[trace->added % RING_MARKS];
    if (!m->event) TESS_TRY(tess_event_create_timed(trace->context, &m->event));
    TESS_TRY(find_track(trace, stream->name, &m->track));
    m->begins = phase != NULL;
    snprintf(m->name, sizeof m->name, "%s%s%s", phase ? phase : "", subject ? " " : "",
             subject ? subject : "");
    TESS_TRY(trace->context->backend->streams->event_record(m->event, stream));
    trace->added++;
    return TESS_OK;
}

void tess_trace_add_mark(tess_stream *stream, const char *phase, const char *subject) {
    tess_trace *trace = stream->context->trace;
    if (trace->failure.status != TESS_OK || trace->added == MAX_MARKS) return;
    if (tess_context_failed(stream->context)) return;
    /* Training goes on without the trace; closing it reports why. */
    const tess_status status = add_mark(trace, stream, phase, subject);
    if (status != TESS_OK) tess_failure_capture(&trace->failure, status);
}

static tess_status file_error(const tess_context *context) {
    return TESS_FAIL(TESS_ERR_IO, "cannot write the trace '%s': %s", context->opts.trace_path,
                     strerror(errno));
}

static tess_status prepare(tess_context *context) {
    TESS_TRY(TESS_NEW(context->trace, 1));
    tess_trace *trace = context->trace;
    trace->context = context;
    trace->lines = open_memstream(&trace->text, &trace->text_bytes);
    if (!trace->lines) return TESS_FAIL(TESS_ERR_MEMORY, "out of host memory for the trace");
    if (context->control.rank == 0) {
        trace->file = fopen(context->opts.trace_path, "we");
        if (!trace->file) return file_error(context);
    }
    return tess_event_create_timed(context, &trace->origin);
}

static void discard(tess_context *context) {
    tess_trace *trace = context->trace;
    if (!trace) return;
    context->trace = NULL;
    if (trace->file) fclose(trace->file);
    if (trace->lines) fclose(trace->lines);
    tess_event_release(&trace->origin);
    for (size_t i = 0; i < RING_MARKS; i++) tess_event_release(&trace->ring[i].event);
    free(trace->text);
    free(trace);
}

tess_status tess_trace_open(tess_context *context) {
    /* The agreement also lines up the ranks' clocks: all record their origin as they leave it. */
    const char *what = "opening the trace";
    tess_status status = tess_control_agree(&context->control, prepare(context), 0, what);
    if (status == TESS_OK) {
        status = context->backend->streams->event_record(context->trace->origin, context->compute);
        status = tess_control_agree(&context->control, status, 0, what);
    }
    if (status != TESS_OK) discard(context);
    return status;
}

static tess_status finish_text(tess_trace *trace) {
    TESS_TRY(tess_failure_raise(&trace->failure));
    TESS_TRY(drain(trace, 0));
    const int32_t rank = trace->context->control.rank;
    char name[64];
    snprintf(name, sizeof name, "rank %d%s", rank, trace->added == MAX_MARKS ? " (cut short)" : "");
    TESS_TRY(append(trace, json_pack("{ss ss si s{ss}}", "ph", "M", "name", "process_name", "pid",
                                     rank, "args", "name", name)));
    if (fflush(trace->lines) == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY, "out of host memory for the trace");
}

tess_status tess_trace_close(tess_context *context) {
    tess_trace *trace = context->trace;
    if (!trace) return TESS_OK;
    const tess_control *control = &context->control;
    const char *what = "writing the trace";
    void *text = NULL;
    size_t *offsets = NULL;
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(tess_context_status(context));
    TESS_TRY_GOTO(tess_control_agree(control, finish_text(trace), 0, what));
    TESS_TRY_GOTO(
        tess_control_gather(control, trace->text, trace->text_bytes, 0, &text, &offsets, what));
    if (offsets) {
        /* Every record follows a comma, which the first must lose. */
        fputs("{\"traceEvents\":[", trace->file);
        fwrite((char *)text + 1, 1, offsets[control->size] - 1, trace->file);
        fputs("\n]}\n", trace->file);
        if (fflush(trace->file) != 0 || ferror(trace->file)) status = file_error(context);
    }
    status = tess_control_agree(control, status, 0, what);
cleanup:
    free(text);
    free(offsets);
    discard(context);
    return status;
}
