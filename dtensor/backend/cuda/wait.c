/* Waits on the host. They poll, since CUDA's own would outlast a failure of the context. */
#include "dtensor/backend/cuda/device.h"

#include <sched.h>
#include <time.h>

#define SPIN_SECONDS 1e-3
#define NAP_NANOSECONDS 50000

void tess_cuda_pause(const tess_cuda *cuda, double since) {
    if (!cuda->context->oversubscribed && tess_clock_seconds() - since < SPIN_SECONDS) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    }
}

static bool still_running(cudaError_t answer) {
    if (answer != cudaErrorNotReady) return false;
    if (cudaPeekAtLastError() == cudaErrorNotReady) cudaGetLastError();
    return true;
}

tess_status tess_cuda_query_event(tess_cuda *cuda, cudaEvent_t event, bool *reached) {
    const cudaError_t answer = cudaEventQuery(event);
    *reached = answer == cudaSuccess;
    return still_running(answer) ? TESS_OK : tess_cuda_check(cuda, answer, "enqueued work");
}

/* Both waits end in CUDA's own, which then returns at once: it collects errors, and it is how
 * profilers and sanitizers learn that the host has waited. An aborted collective also ends, so the
 * context has the last word. */

tess_status tess_cuda_wait_event(tess_cuda *cuda, cudaEvent_t event) {
    TESS_TRY(tess_cuda_enter(cuda));
    const double since = tess_clock_seconds();
    while (still_running(cudaEventQuery(event))) {
        TESS_TRY(tess_context_status(cuda->context));
        tess_cuda_pause(cuda, since);
    }
    TESS_TRY(tess_cuda_check(cuda, cudaEventSynchronize(event), "enqueued work"));
    return tess_context_status(cuda->context);
}

tess_status tess_cuda_wait_stream(tess_stream *stream) {
    tess_cuda *cuda = tess_cuda_of(stream);
    TESS_TRY(tess_cuda_enter(cuda));
    const double since = tess_clock_seconds();
    while (still_running(cudaStreamQuery(stream->native))) {
        TESS_TRY(tess_context_status(cuda->context));
        tess_cuda_pause(cuda, since);
    }
    TESS_TRY(tess_cuda_check(cuda, cudaStreamSynchronize(stream->native), "enqueued work"));
    return tess_context_status(cuda->context);
}

static void drain(tess_cuda *cuda, const tess_stream *stream, double since) {
    while (!atomic_load(&cuda->stuck) && still_running(cudaStreamQuery(stream->native))) {
        if (tess_clock_seconds() - since > TESS_CUDA_GRACE_SECONDS)
            atomic_store(&cuda->stuck, true);
        tess_cuda_pause(cuda, since);
    }
}

bool tess_cuda_may_free(tess_cuda *cuda, const tess_stream *extra) {
    cudaSetDevice(cuda->device);
    if (!tess_context_failed(cuda->context)) return true;
    const double since = tess_clock_seconds();
    if (extra) drain(cuda, extra, since);
    for (const tess_stream *stream = cuda->context->streams; stream; stream = stream->next) {
        drain(cuda, stream, since);
    }
    return !atomic_load(&cuda->stuck);
}
