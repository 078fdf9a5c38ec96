/* Streams, events and NVTX ranges. */
#include "dtensor/backend/cuda/device.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct cuda_event {
    cudaEvent_t native;
    bool after_communication; /* its latest record is on a communication stream */
} cuda_event;

static tess_status create_native(tess_stream *stream) {
    tess_cuda *cuda = tess_cuda_of(stream);
    const int priority = stream->role == TESS_STREAM_COMMUNICATION ? cuda->high_priority : 0;
    cudaStream_t native = NULL;
    TESS_CUDA_TRY(cuda, cudaStreamCreateWithPriority(&native, cudaStreamNonBlocking, priority));
    stream->native = native;
    return TESS_OK;
}

static tess_status stream_create(tess_stream *stream) {
    tess_cuda_stream *state = NULL;
    TESS_TRY(TESS_NEW(state, 1));
    tess_status status =
        tess_cuda_device_alloc(tess_cuda_of(stream), TESS_CUDA_SCRATCH_BYTES, &state->scratch);
    if (status == TESS_OK && !stream->borrowed) status = create_native(stream);
    if (status == TESS_OK) {
        stream->impl = state;
        return TESS_OK;
    }
    if (state->scratch) cudaFree(state->scratch);
    free(state);
    return status;
}

static void stream_destroy(tess_stream *stream) {
    tess_cuda *cuda = tess_cuda_of(stream);
    tess_cuda_stream *state = stream->impl;
    /* Freeing may synchronise the device too. */
    if (!tess_context_failed(cuda->context)) tess_cuda_wait_collectives(cuda);
    if (tess_cuda_may_free(cuda, stream)) {
        tess_cuda_gemm_release(stream);
        cudaFree(state->scratch);
        if (!stream->borrowed) cudaStreamDestroy(stream->native);
    }
    free(state);
}

/* Ranges of different streams interleave, which NVTX's push and pop would not allow. */
static void range_begin(tess_stream *stream, const char *phase, const char *subject) {
    tess_cuda_stream *state = stream->impl;
    if (state->range_depth++ >= TESS_MAX_RANGE_DEPTH) return;
    char name[TESS_LABEL_BYTES];
    snprintf(name, sizeof name, "%s%s%s", phase, subject ? " " : "", subject ? subject : "");
    state->ranges[state->range_depth - 1] = nvtxRangeStartA(name);
}

static void range_end(tess_stream *stream) {
    tess_cuda_stream *state = stream->impl;
    if (state->range_depth == 0 || --state->range_depth >= TESS_MAX_RANGE_DEPTH) return;
    nvtxRangeEnd(state->ranges[state->range_depth]);
}

static tess_status event_create(tess_event *event) {
    tess_cuda *cuda = event->context->impl;
    TESS_TRY(tess_cuda_enter(cuda));
    cuda_event *state = NULL;
    TESS_TRY(TESS_NEW(state, 1));
    const unsigned flags = event->timed ? cudaEventDefault : cudaEventDisableTiming;
    const cudaError_t error = cudaEventCreateWithFlags(&state->native, flags);
    if (error == cudaSuccess) {
        event->impl = state;
    } else {
        free(state);
    }
    return tess_cuda_check(cuda, error, "cudaEventCreateWithFlags");
}

static cudaEvent_t native_event(const tess_event *event) {
    return ((const cuda_event *)event->impl)->native;
}

static void event_destroy(tess_event *event) {
    cudaEventDestroy(native_event(event));
    free(event->impl);
}

static tess_status event_record(tess_event *event, tess_stream *stream) {
    tess_cuda *cuda = tess_cuda_of(stream);
    cuda_event *state = event->impl;
    TESS_TRY(tess_cuda_enter(cuda));
    TESS_CUDA_TRY(cuda, cudaEventRecord(state->native, stream->native));
    state->after_communication = stream->role == TESS_STREAM_COMMUNICATION;
    return TESS_OK;
}

static tess_status event_wait(tess_event *event, tess_stream *stream) {
    tess_cuda *cuda = tess_cuda_of(stream);
    const cuda_event *state = event->impl;
    const bool exposed = state->after_communication && stream == stream->context->compute;
    TESS_TRY(tess_cuda_enter(cuda));
    if (exposed) TESS_TRY(tess_cuda_span_begin(stream, NULL));
    TESS_CUDA_TRY(cuda, cudaStreamWaitEvent(stream->native, state->native, 0));
    return exposed ? tess_cuda_span_end(stream) : TESS_OK;
}

static tess_status event_query(tess_event *event, bool *reached) {
    TESS_TRY(tess_cuda_enter(event->context->impl));
    return tess_cuda_query_event(event->context->impl, native_event(event), reached);
}

static tess_status event_sync(tess_event *event) {
    return tess_cuda_wait_event(event->context->impl, native_event(event));
}

static tess_status event_seconds(tess_event *start, tess_event *end, double *seconds) {
    float milliseconds = 0;
    TESS_CUDA_TRY(start->context->impl,
                  cudaEventElapsedTime(&milliseconds, native_event(start), native_event(end)));
    *seconds = milliseconds * 1e-3;
    return TESS_OK;
}

const tess_stream_ops tess_cuda_streams = {
    .create = stream_create,
    .destroy = stream_destroy,
    .enqueue = tess_cuda_enqueue,
    .sync = tess_cuda_wait_stream,
    .range_begin = range_begin,
    .range_end = range_end,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_wait = event_wait,
    .event_query = event_query,
    .event_sync = event_sync,
    .event_seconds = event_seconds,
};
