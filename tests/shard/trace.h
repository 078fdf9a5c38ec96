/* Records a context's stream operations, and what each is certain to run after. */
#ifndef TESS_TESTS_SHARD_TRACE_H
#define TESS_TESTS_SHARD_TRACE_H

#include "dtensor/runtime/runtime.h"

enum { TRACE_STREAMS = 12, TRACE_EVENTS = 64, TRACE_OPS = 1024 };

/* For each stream, how many of its operations lie before a point. */
typedef struct trace_clock {
    int32_t ticks[TRACE_STREAMS];
} trace_clock;

/* The end of a named range, or a batch of collectives. */
typedef struct trace_op {
    char label[48]; /* "<phase> <unit>", and for a batch "<collective> <unit>" */
    const tess_stream *stream;
    tess_group *group;
    const void *buffer;  /* where a batch's first operation reads or writes the whole tensor */
    int32_t clock_index; /* the stream's number in the clocks */
    trace_clock clock;
} trace_op;

typedef struct trace {
    tess_context *context;
    const void *streams[TRACE_STREAMS], *events[TRACE_EVENTS];
    trace_clock stream_clocks[TRACE_STREAMS], event_clocks[TRACE_EVENTS];
    trace_op ops[TRACE_OPS];
    int32_t count, host_waits;
    atomic_bool released;
} trace;

/* Also holds back the compute stream until trace_stop, so that no event is reached by luck. The
 * context's streams are threads. */
trace *trace_start(tess_context *context);
void trace_stop(trace *recorded);

/* Labels are matched as by fnmatch. trace_find fails the test if there is no such operation. */
int32_t trace_count(const trace *recorded, const char *pattern);
const trace_op *trace_find(const trace *recorded, int32_t occurrence, const char *format, ...)
    TESS_PRINTF(3);

/* Whether events and stream order put `op` after `earlier`. */
bool trace_follows(const trace_op *op, const trace_op *earlier);

#endif
