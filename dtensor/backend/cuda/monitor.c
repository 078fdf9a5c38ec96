/* Follows communication on the device without making the host wait.
 *
 * A span is a pair of events around a batch of collectives, or around a wait of the compute stream
 * for communication. Finished spans of the compute stream add up to the exposed time. A watchdog
 * thread times the oldest unfinished batch and polls NCCL for errors; when the context fails it
 * aborts the communicators. It has to be a thread, because behind a collective that never ends the
 * caller may be blocked inside any CUDA call, its own included. */
#include "dtensor/backend/cuda/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* About as deep as CUDA's own queues; a host that is further ahead waits. */
#define MAX_SPANS 1024
#define WATCH_NANOSECONDS 50000000

typedef struct span {
    cudaEvent_t start, end;
    bool collective, exposed;
    double running_since; /* when the watchdog first saw it started, or 0 */
    char label[TESS_LABEL_BYTES];
} span;

typedef struct tess_cuda_monitor {
    pthread_mutex_t lock;
    span spans[MAX_SPANS];
    uint64_t oldest, next; /* the spans in flight, modulo MAX_SPANS */
    double exposed_seconds;

    pthread_t watchdog;
    pthread_cond_t wake;
    bool watching, stop;
} tess_cuda_monitor;

/* Drops the finished spans at the old end. The lock is held. */
static tess_status retire(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    for (; monitor->oldest < monitor->next; monitor->oldest++) {
        const span *oldest = &monitor->spans[monitor->oldest % MAX_SPANS];
        bool finished = false;
        TESS_TRY(tess_cuda_query_event(cuda, oldest->end, &finished));
        if (!finished) break;
        if (!oldest->exposed) continue;
        float milliseconds = 0;
        TESS_CUDA_TRY(cuda, cudaEventElapsedTime(&milliseconds, oldest->start, oldest->end));
        monitor->exposed_seconds += milliseconds * 1e-3;
    }
    return TESS_OK;
}

/* The oldest batch that has not finished, or NULL. The lock is held. */
static span *oldest_batch(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    if (retire(cuda) != TESS_OK) return NULL;
    for (uint64_t i = monitor->oldest; i < monitor->next; i++) {
        span *candidate = &monitor->spans[i % MAX_SPANS];
        bool finished = false;
        if (!candidate->collective) continue;
        if (tess_cuda_query_event(cuda, candidate->end, &finished) != TESS_OK) return NULL;
        if (!finished) return candidate;
    }
    return NULL;
}

static tess_status make_room(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    for (;;) {
        pthread_mutex_lock(&monitor->lock);
        const bool was_full = monitor->next - monitor->oldest == MAX_SPANS;
        const tess_status status = was_full ? retire(cuda) : TESS_OK;
        const bool full = monitor->next - monitor->oldest == MAX_SPANS;
        pthread_mutex_unlock(&monitor->lock);
        if (status != TESS_OK || !full) return status;
        TESS_TRY(tess_cuda_wait_event(cuda, monitor->spans[monitor->next % MAX_SPANS].end));
    }
}

/* Only the context's thread moves `next`, and the span there is its own until it does. */
tess_status tess_cuda_span_begin(tess_stream *stream, const char *label) {
    tess_cuda *cuda = tess_cuda_of(stream);
    TESS_TRY(make_room(cuda));
    span *fresh = &cuda->monitor->spans[cuda->monitor->next % MAX_SPANS];
    fresh->collective = label != NULL;
    fresh->exposed = stream == stream->context->compute;
    fresh->running_since = 0;
    if (label) snprintf(fresh->label, sizeof fresh->label, "%s", label);
    TESS_CUDA_TRY(cuda, cudaEventRecord(fresh->start, stream->native));
    return TESS_OK;
}

tess_status tess_cuda_span_end(tess_stream *stream) {
    tess_cuda *cuda = tess_cuda_of(stream);
    tess_cuda_monitor *monitor = cuda->monitor;
    const span *fresh = &monitor->spans[monitor->next % MAX_SPANS];
    TESS_CUDA_TRY(cuda, cudaEventRecord(fresh->end, stream->native));
    pthread_mutex_lock(&monitor->lock);
    monitor->next++;
    pthread_mutex_unlock(&monitor->lock);
    return TESS_OK;
}

tess_status tess_cuda_wait_collectives(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    TESS_TRY(tess_cuda_enter(cuda));
    for (;;) {
        pthread_mutex_lock(&monitor->lock);
        const span *batch = oldest_batch(cuda);
        pthread_mutex_unlock(&monitor->lock);
        if (!batch) return tess_context_status(cuda->context);
        TESS_TRY(tess_cuda_wait_event(cuda, batch->end));
    }
}

double tess_cuda_exposed_seconds(tess_context *context) {
    tess_cuda *cuda = context->impl;
    pthread_mutex_lock(&cuda->monitor->lock);
    if (tess_cuda_enter(cuda) == TESS_OK) retire(cuda);
    const double seconds = cuda->monitor->exposed_seconds;
    pthread_mutex_unlock(&cuda->monitor->lock);
    return seconds;
}

/* A batch's time runs from when its stream reaches it, so that a long queue of work before it does
 * not count. The lock is held. */
static void check_deadline(tess_cuda *cuda, span *batch) {
    bool started = false;
    if (tess_cuda_query_event(cuda, batch->start, &started) != TESS_OK || !started) return;
    const double now = tess_clock_seconds();
    const double limit = cuda->context->opts.timeout_seconds;
    if (batch->running_since == 0) batch->running_since = now;
    if (now - batch->running_since <= limit) return;
    tess_context_fail(cuda->context, TESS_FAIL(TESS_ERR_TIMEOUT,
                                               "%s: timed out after %g s waiting for the other "
                                               "ranks; one has stalled, died or skipped it",
                                               batch->label, limit));
}

static struct timespec from_now(clockid_t clock, time_t seconds, long nanoseconds) {
    struct timespec time;
    clock_gettime(clock, &time);
    nanoseconds += time.tv_nsec;
    time.tv_sec += seconds + nanoseconds / 1000000000;
    time.tv_nsec = nanoseconds % 1000000000;
    return time;
}

static void *watch(void *user) {
    tess_cuda *cuda = user;
    tess_cuda_monitor *monitor = cuda->monitor;
    tess_error_set_rank(cuda->context->control.rank);
    tess_cuda_enter(cuda);
    pthread_mutex_lock(&monitor->lock);
    while (!monitor->stop && !tess_context_failed(cuda->context)) {
        span *batch = oldest_batch(cuda);
        tess_cuda_comms_poll(cuda, batch ? batch->label : "between collectives");
        if (batch) check_deadline(cuda, batch);
        if (tess_context_failed(cuda->context)) break;
        const struct timespec until = from_now(CLOCK_MONOTONIC, 0, WATCH_NANOSECONDS);
        pthread_cond_timedwait(&monitor->wake, &monitor->lock, &until);
    }
    pthread_mutex_unlock(&monitor->lock);
    if (tess_context_failed(cuda->context)) tess_cuda_comms_abort(cuda);
    return NULL;
}

tess_status tess_cuda_monitor_start(tess_cuda *cuda) {
    TESS_TRY(TESS_NEW(cuda->monitor, 1));
    tess_cuda_monitor *monitor = cuda->monitor;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&monitor->wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&monitor->lock, NULL);

    for (int i = 0; i < MAX_SPANS; i++) {
        TESS_CUDA_TRY(cuda, cudaEventCreate(&monitor->spans[i].start));
        TESS_CUDA_TRY(cuda, cudaEventCreate(&monitor->spans[i].end));
    }
    if (cuda->context->control.size == 1) return TESS_OK;
    const int error = pthread_create(&monitor->watchdog, NULL, watch, cuda);
    monitor->watching = error == 0;
    if (error == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY, "cannot start the thread that watches NCCL: %s",
                     strerror(error));
}

static void stop_watchdog(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    pthread_mutex_lock(&monitor->lock);
    monitor->stop = true;
    pthread_cond_signal(&monitor->wake);
    pthread_mutex_unlock(&monitor->lock);
    if (!tess_context_failed(cuda->context)) {
        pthread_join(monitor->watchdog, NULL);
        return;
    }
    /* An abort can itself hang, behind a collective on a communicator of the caller's. */
    const struct timespec until = from_now(CLOCK_REALTIME, TESS_CUDA_GRACE_SECONDS, 0);
    if (pthread_timedjoin_np(monitor->watchdog, NULL, &until) == 0) return;
    pthread_detach(monitor->watchdog);
    atomic_store(&cuda->stuck, true);
}

void tess_cuda_monitor_stop(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    if (!monitor) return;
    if (monitor->watching) stop_watchdog(cuda);
    if (atomic_load(&cuda->stuck)) return;
    for (int i = 0; i < MAX_SPANS; i++) {
        if (monitor->spans[i].start) cudaEventDestroy(monitor->spans[i].start);
        if (monitor->spans[i].end) cudaEventDestroy(monitor->spans[i].end);
    }
    pthread_cond_destroy(&monitor->wake);
    pthread_mutex_destroy(&monitor->lock);
    free(monitor);
    cuda->monitor = NULL;
}
