/* What a back end provides. dtensor/runtime/ checks arguments, keeps counters and traces, handles
 * groups of one and averages, and calls these slots from the thread that uses the context. A back
 * end keeps its own state in each object's `impl`. */
#ifndef TESS_DTENSOR_RUNTIME_BACKEND_H
#define TESS_DTENSOR_RUNTIME_BACKEND_H

#include "dtensor/runtime/kernels.h"

#include <tessera/group.h>

TESS_BEGIN_DECLS

typedef struct tess_memory_ops {
    /* `bytes` is positive. `free` is called only while every stream is idle. */
    tess_status (*alloc)(tess_context *context, tess_memory memory, size_t bytes, void **out);
    void (*free)(tess_context *context, tess_memory memory, void *pointer, size_t bytes);
    tess_status (*copy)(tess_stream *stream, void *dst, const void *src, size_t bytes);
} tess_memory_ops;

/* Every wait on the host returns as soon as the context has failed. */
typedef struct tess_stream_ops {
    /* Adopts stream->native if it is `borrowed`, and sets it otherwise. */
    tess_status (*create)(tess_stream *stream);
    void (*destroy)(tess_stream *stream); /* it is idle, or the context has failed */
    tess_status (*enqueue)(tess_stream *stream, tess_host_function function, const void *args,
                           size_t args_bytes);
    tess_status (*sync)(tess_stream *stream);
    void (*range_begin)(tess_stream *stream, const char *phase, const char *subject); /* or NULL */
    void (*range_end)(tess_stream *stream);                                           /* or NULL */

    tess_status (*event_create)(tess_event *event);
    void (*event_destroy)(tess_event *event); /* enqueued work may still refer to it */
    tess_status (*event_record)(tess_event *event, tess_stream *stream);
    tess_status (*event_wait)(tess_event *event, tess_stream *stream);
    tess_status (*event_query)(tess_event *event, bool *reached);
    tess_status (*event_sync)(tess_event *event);
    /* The time between two reached events that were created `timed`. */
    tess_status (*event_seconds)(tess_event *start, tess_event *end, double *seconds);
} tess_stream_ops;

/* Called for groups of two or more only. */
typedef struct tess_group_ops {
    /* Collective over the group. On failure it leaves nothing to destroy, on any member. */
    tess_status (*create)(tess_group *group);
    /* Collective over the group, unless the context has failed; then it must not block. */
    void (*destroy)(tess_group *group);
    /* tess_group_run with a checked batch that has no TESS_AVG, no empty operation and no message
     * to oneself, and may be empty. `label` names it in errors, as "all-gather in 'forward
     * layer.3'"; copy it and the batch to keep them. */
    tess_status (*run)(tess_group *group, tess_stream *stream, const tess_collective *batch,
                       int32_t count, const char *label);
} tess_group_ops;

typedef struct tess_backend {
    /* Local. Sets context->impl and context->description; on failure leaves nothing to close. */
    tess_status (*open)(tess_context *context);
    void (*close)(tess_context *context);
    double (*exposed_seconds)(tess_context *context); /* see tess_stats */
    const tess_memory_ops *memory;
    const tess_stream_ops *streams;
    const tess_group_ops *groups;
    const tess_kernel_ops *kernels;
} tess_backend;

extern const tess_backend tess_cpu_backend;
extern const tess_kernel_ops tess_cpu_kernels;

/* The CUDA back end, or an error that says this build has none. */
tess_status tess_cuda_backend(const tess_backend **out);

TESS_END_DECLS
#endif
