/* Follows communication on the device without making the host wait.
 *
 * A span is a pair of events around a batch of collectives, or around a wait of the compute stream
 * for communication. Finished spans of the compute stream add up to the exposed time. A timer
 * thread times the oldest unfinished batch and polls NCCL for errors. It has to be a thread,
 * because behind a collective that never ends the caller may be blocked inside any CUDA call.
 *
 * Hazard: such a call can hold the driver's lock, as a kernel's first launch does while it waits to
 * load its code, and then the timer's queries block too. So a second thread, the watchdog, never
 * asks CUDA anything. It takes over from a silent timer, and has the communicators aborted. */
#include "dtensor/backend/cuda/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* About as deep as CUDA's own queues; a host that is further ahead waits. */
#define MAX_SPANS 1024
#define ROUNDS_PER_SECOND 20

typedef struct span {
    cudaEvent_t start, end;
    bool collective, exposed;
    tess_stopwatch running; /* since the timer first saw it started */
    char label[TESS_LABEL_BYTES];
} span;

typedef struct tess_cuda_monitor {
    pthread_mutex_t lock;       /* held across CUDA's queries */
    pthread_mutex_t brief_lock; /* never held in a call to CUDA; taken after `lock` */
    span spans[MAX_SPANS];
    uint64_t oldest, next; /* the spans in flight, modulo MAX_SPANS; moved under both locks */
    double exposed_seconds;

    pthread_t threads[2];
    int thread_count;
    pthread_cond_t wake;
    bool stop;                /* under brief_lock */
    atomic_int silent_rounds; /* of the watchdog, since the timer last finished one */
} tess_cuda_monitor;

/* Moves `oldest` or `next` on. The lock is held. */
static void advance(tess_cuda_monitor *monitor, uint64_t *end) {
    pthread_mutex_lock(&monitor->brief_lock);
    ++*end;
    pthread_mutex_unlock(&monitor->brief_lock);
}

/* Drops the finished spans at the old end. The lock is held. */
static tess_status retire(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    for (; monitor->oldest < monitor->next; advance(monitor, &monitor->oldest)) {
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
    fresh->running = (tess_stopwatch){0};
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
    advance(monitor, &monitor->next);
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

static void time_out(tess_cuda *cuda, bool held_up, const char *label) {
    tess_time_out(cuda->context, held_up,
                  TESS_FAIL(TESS_ERR_TIMEOUT,
                            "%s: timed out after %g s waiting for the other ranks", label,
                            cuda->context->opts.timeout_seconds));
}

/* Whether the compute stream is inside a span. The lock is held. */
static bool compute_is_held_up(tess_cuda *cuda) {
    const tess_cuda_monitor *monitor = cuda->monitor;
    for (uint64_t i = monitor->oldest; i < monitor->next; i++) {
        const span *candidate = &monitor->spans[i % MAX_SPANS];
        bool started = false, finished = false;
        if (!candidate->exposed) continue;
        if (tess_cuda_query_event(cuda, candidate->end, &finished) != TESS_OK) break;
        if (!finished)
            return tess_cuda_query_event(cuda, candidate->start, &started) == TESS_OK && started;
    }
    return false;
}

/* A batch's time runs from when its stream reaches it, so that a long queue of work before it does
 * not count. The lock is held. */
static void check_deadline(tess_cuda *cuda, span *batch) {
    bool started = false;
    if (tess_cuda_query_event(cuda, batch->start, &started) != TESS_OK || !started) return;
    const double waited = tess_stopwatch_read(&batch->running, 1.0 / ROUNDS_PER_SECOND);
    if (tess_wait_is_over(cuda->context, waited))
        time_out(cuda, compute_is_held_up(cuda), batch->label);
}

static struct timespec from_now(clockid_t clock, time_t seconds, long nanoseconds) {
    struct timespec time;
    clock_gettime(clock, &time);
    nanoseconds += time.tv_nsec;
    time.tv_sec += seconds + nanoseconds / 1000000000;
    time.tv_nsec = nanoseconds % 1000000000;
    return time;
}

/* Sleeps between two rounds of either thread. False once there is to be no other. */
static bool await_round(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    const struct timespec until = from_now(CLOCK_MONOTONIC, 0, 1000000000 / ROUNDS_PER_SECOND);
    pthread_mutex_lock(&monitor->brief_lock);
    if (!monitor->stop) pthread_cond_timedwait(&monitor->wake, &monitor->brief_lock, &until);
    const bool stop = monitor->stop;
    pthread_mutex_unlock(&monitor->brief_lock);
    return !stop && !tess_context_failed(cuda->context);
}

static void *run_timer(void *user) {
    tess_cuda *cuda = user;
    tess_cuda_monitor *monitor = cuda->monitor;
    tess_error_set_rank(cuda->context->control.rank);
    tess_cuda_enter(cuda);
    while (await_round(cuda)) {
        pthread_mutex_lock(&monitor->lock);
        span *batch = oldest_batch(cuda);
        tess_cuda_comms_poll(cuda, batch ? batch->label : "between collectives");
        if (batch) check_deadline(cuda, batch);
        pthread_mutex_unlock(&monitor->lock);
        atomic_store(&monitor->silent_rounds, 0);
    }
    return NULL;
}

/* Copies the label of the oldest batch that is not known to have finished, if there is one. */
static bool pending_label(tess_cuda_monitor *monitor, char label[TESS_LABEL_BYTES]) {
    bool found = false;
    pthread_mutex_lock(&monitor->brief_lock);
    for (uint64_t i = monitor->oldest; i < monitor->next && !found; i++) {
        const span *candidate = &monitor->spans[i % MAX_SPANS];
        found = candidate->collective;
        if (found) memcpy(label, candidate->label, TESS_LABEL_BYTES);
    }
    pthread_mutex_unlock(&monitor->brief_lock);
    return found;
}

/* Silence is counted in rounds, so that a process that was suspended does not seem stuck. Its first
 * second is taken for a busy host. */
static void *run_watchdog(void *user) {
    tess_cuda *cuda = user;
    tess_cuda_monitor *monitor = cuda->monitor;
    tess_error_set_rank(cuda->context->control.rank);
    while (await_round(cuda)) {
        char label[TESS_LABEL_BYTES];
        /* The timer is also silent while it calls the roll. */
        if (atomic_load(&cuda->context->roll.called) || !pending_label(monitor, label)) continue;
        const int rounds = atomic_fetch_add(&monitor->silent_rounds, 1) - ROUNDS_PER_SECOND;
        if (rounds < 0) continue;
        if (tess_wait_is_over(cuda->context, (double)rounds / ROUNDS_PER_SECOND))
            time_out(cuda, true, label);
        tess_cuda_comms_poll(cuda, label);
    }
    if (tess_context_failed(cuda->context)) tess_cuda_comms_abort(cuda);
    return NULL;
}

static tess_status start_thread(tess_cuda *cuda, void *(*run)(void *)) {
    tess_cuda_monitor *monitor = cuda->monitor;
    const int error = pthread_create(&monitor->threads[monitor->thread_count], NULL, run, cuda);
    if (error != 0) {
        return TESS_FAIL(TESS_ERR_MEMORY, "cannot start a thread that watches NCCL: %s",
                         strerror(error));
    }
    monitor->thread_count++;
    return TESS_OK;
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
    pthread_mutex_init(&monitor->brief_lock, NULL);

    for (int i = 0; i < MAX_SPANS; i++) {
        TESS_CUDA_TRY(cuda, cudaEventCreate(&monitor->spans[i].start));
        TESS_CUDA_TRY(cuda, cudaEventCreate(&monitor->spans[i].end));
    }
    if (cuda->context->control.size == 1) return TESS_OK;
    TESS_TRY(start_thread(cuda, run_timer));
    return start_thread(cuda, run_watchdog);
}

static void join_thread(tess_cuda *cuda, pthread_t thread, const struct timespec *until) {
    if (!tess_context_failed(cuda->context)) {
        pthread_join(thread, NULL);
    } else if (pthread_timedjoin_np(thread, NULL, until) != 0) {
        /* A query can hang, behind a collective on a communicator of the caller's. */
        pthread_detach(thread);
        atomic_store(&cuda->stuck, true);
    }
}

static void stop_threads(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    pthread_mutex_lock(&monitor->brief_lock);
    monitor->stop = true;
    pthread_cond_broadcast(&monitor->wake);
    pthread_mutex_unlock(&monitor->brief_lock);
    const struct timespec until = from_now(CLOCK_REALTIME, TESS_CUDA_GRACE_SECONDS, 0);
    for (int i = 0; i < monitor->thread_count; i++) join_thread(cuda, monitor->threads[i], &until);
}

void tess_cuda_monitor_stop(tess_cuda *cuda) {
    tess_cuda_monitor *monitor = cuda->monitor;
    if (!monitor) return;
    stop_threads(cuda);
    if (atomic_load(&cuda->stuck)) return;
    for (int i = 0; i < MAX_SPANS; i++) {
        if (monitor->spans[i].start) cudaEventDestroy(monitor->spans[i].start);
        if (monitor->spans[i].end) cudaEventDestroy(monitor->spans[i].end);
    }
    pthread_cond_destroy(&monitor->wake);
    pthread_mutex_destroy(&monitor->lock);
    pthread_mutex_destroy(&monitor->brief_lock);
    free(monitor);
    cuda->monitor = NULL;
}
