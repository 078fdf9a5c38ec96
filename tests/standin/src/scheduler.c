/* The device: one thread that runs the streams' work as late, and as oddly, as CUDA may.
 *
 * Nothing runs until the host asks after it, or has left the device idle for LATENESS_SECONDS. The
 * device then works in a burst, in one of two ways. A lazy burst runs only what the host's wait
 * depends on, which shows a reader that does not wait for its writer. An eager one lets streams run
 * as far ahead of each other as their events allow, which shows a buffer that is reused too soon.
 * Host functions run one at a time on a second thread, as in CUDA. */
#include "scheduler.h"

#include <stdlib.h>
#include <time.h>

#define LATENESS_SECONDS 0.02
#define MOMENT_SECONDS 0.002
#define SHORTEST_POLL_SECONDS 0.00005
#define WORK_BETWEEN_SHUFFLES 200

pthread_mutex_t standin_lock = PTHREAD_MUTEX_INITIALIZER;
struct CUstream_st standin_legacy_stream;

static pthread_cond_t device_wake = PTHREAD_COND_INITIALIZER;
static pthread_cond_t callback_wake = PTHREAD_COND_INITIALIZER;
static pthread_cond_t host_wake = PTHREAD_COND_INITIALIZER;
static standin_work *running_function;
static uint64_t pending;
static double idle_since;
static unsigned seed;
static bool started, always_lazy, lazy, memory_is_open;

static void wait_for(pthread_cond_t *condition, double seconds) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += (long)(seconds * 1e9);
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(condition, &standin_lock, &until);
}

static void set_memory_open(bool open) {
    if (open == memory_is_open) return;
    memory_is_open = open;
    (open ? standin_memory_open : standin_memory_close)();
}

void standin_mark_release(standin_mark *mark) {
    if (mark && --mark->references == 0) free(mark);
}

void standin_want(struct CUstream_st *stream, uint64_t position) {
    if (position <= stream->wanted) return;
    stream->wanted = position;
    pthread_cond_signal(&device_wake);
}

void standin_await_progress(void) {
    wait_for(&host_wake, MOMENT_SECONDS);
}

static void *run_host_functions(void *unused) {
    standin_in_host_function = true;
    pthread_mutex_lock(&standin_lock);
    for (;;) {
        while (!running_function) pthread_cond_wait(&callback_wake, &standin_lock);
        standin_work *work = running_function;
        pthread_mutex_unlock(&standin_lock);
        work->function(work->payload);
        pthread_mutex_lock(&standin_lock);
        work->returned = true;
        running_function = NULL;
        pthread_cond_signal(&device_wake);
    }
    return unused;
}

static standin_progress try_host_function(standin_work *work) {
    if (work->returned) return STANDIN_DONE;
    if (running_function) return STANDIN_BLOCKED;
    if (standin_device_error != cudaSuccess) return STANDIN_DONE;
    set_memory_open(false);
    running_function = work;
    pthread_cond_signal(&callback_wake);
    wait_for(&device_wake, MOMENT_SECONDS);
    return work->returned ? STANDIN_DONE : STANDIN_MOVED;
}

static standin_progress try_device_work(standin_work *work) {
    standin_progress progress = STANDIN_DONE;
    if (standin_device_error == cudaSuccess) {
        set_memory_open(true);
        pthread_mutex_unlock(&standin_lock);
        progress = work->step(work->payload);
        pthread_mutex_lock(&standin_lock);
    }
    if (progress == STANDIN_DONE) free(work->payload);
    return progress;
}

static standin_progress try_wait(const struct CUstream_st *stream, const standin_mark *mark) {
    if (!mark->stream) return STANDIN_DONE;
    if (stream->done >= stream->wanted || mark->stream->wanted >= mark->position) {
        return STANDIN_BLOCKED;
    }
    mark->stream->wanted = mark->position;
    return STANDIN_MOVED;
}

/* Whether the stream's next piece of work got anywhere. */
static bool advance(struct CUstream_st *stream) {
    standin_work *work = stream->first;
    standin_progress progress = STANDIN_DONE;
    switch (work->kind) {
    case STANDIN_DEVICE_WORK: progress = try_device_work(work); break;
    case STANDIN_HOST_FUNCTION: progress = try_host_function(work); break;
    case STANDIN_WAIT: progress = try_wait(stream, work->mark); break;
    case STANDIN_RECORD:
        work->mark->stream = NULL;
        work->mark->seconds = standin_seconds();
        break;
    }
    if (progress != STANDIN_DONE) return progress == STANDIN_MOVED;
    stream->first = work->next;
    if (++stream->done == stream->wanted) pthread_cond_broadcast(&host_wake);
    pending--;
    standin_mark_release(work->mark);
    free(work);
    return true;
}

/* Advances the stream of the highest priority that can be advanced. */
static bool advance_one(void) {
    for (cudaStream_t stream = &standin_legacy_stream; stream; stream = stream->next)
        stream->tried = false;
    for (;;) {
        struct CUstream_st *best = NULL;
        for (cudaStream_t stream = &standin_legacy_stream; stream; stream = stream->next) {
            if (stream->tried || !stream->first || (lazy && stream->done >= stream->wanted))
                continue;
            if (!best || stream->priority > best->priority) best = stream;
        }
        if (!best) return false;
        if (advance(best)) return true;
        best->tried = true;
    }
}

static bool anything_wanted(void) {
    for (cudaStream_t stream = &standin_legacy_stream; stream; stream = stream->next) {
        if (stream->done < stream->wanted) return true;
    }
    return false;
}

static void want_all(void) {
    for (cudaStream_t stream = &standin_legacy_stream; stream; stream = stream->next)
        standin_want(stream, stream->issued);
}

static void shuffle(void) {
    lazy = always_lazy || rand_r(&seed) % 2;
    for (cudaStream_t stream = &standin_legacy_stream; stream; stream = stream->next)
        stream->priority = (unsigned)rand_r(&seed);
}

static void free_destroyed_streams(void) {
    for (struct CUstream_st **link = &standin_legacy_stream.next; *link;) {
        struct CUstream_st *stream = *link;
        if (stream->destroyed && !stream->first) {
            *link = stream->next;
            free(stream);
        } else {
            link = &stream->next;
        }
    }
}

/* Sleeps until there may be something to do. Peers cannot wake us, so they are polled. */
static void rest(bool blocked) {
    const double idle = standin_seconds() - idle_since;
    if (pending && idle > LATENESS_SECONDS) want_all();
    if (blocked) {
        if (running_function || idle > MOMENT_SECONDS) set_memory_open(false);
        wait_for(&device_wake,
                 idle > 4 * MOMENT_SECONDS ? MOMENT_SECONDS : SHORTEST_POLL_SECONDS + idle / 4);
        return;
    }
    set_memory_open(false);
    free_destroyed_streams();
    if (anything_wanted()) return;
    if (pending) {
        wait_for(&device_wake, LATENESS_SECONDS);
    } else {
        pthread_cond_wait(&device_wake, &standin_lock);
    }
}

static void *run_device(void *unused) {
    pthread_mutex_lock(&standin_lock);
    for (;;) {
        shuffle();
        for (unsigned steps = 1; anything_wanted();) {
            if (!advance_one()) {
                rest(true);
                continue;
            }
            idle_since = standin_seconds();
            if (steps++ % WORK_BETWEEN_SHUFFLES == 0) shuffle();
        }
        while (!anything_wanted()) rest(false);
    }
    return unused;
}

static void start_threads(void) {
    started = true;
    seed = (unsigned)standin_setting("STANDIN_SEED", 1);
    always_lazy = always_lazy || standin_setting("STANDIN_LAZY", 0);
    void *(*const bodies[])(void *) = {run_device, run_host_functions};
    for (int i = 0; i < 2; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, bodies[i], NULL) != 0)
            standin_violation("out of threads");
        pthread_detach(thread);
    }
}

void standin_append(struct CUstream_st *stream, standin_work work) {
    if (!started) start_threads();
    standin_work *copy = standin_new(sizeof *copy);
    *copy = work;
    if (work.mark) work.mark->references++;
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->issued++;
    if (pending++ > 0) return;
    idle_since = standin_seconds();
    pthread_cond_signal(&device_wake);
}

void standin_set_lazy(bool on) {
    pthread_mutex_lock(&standin_lock);
    always_lazy = lazy = on;
    pthread_mutex_unlock(&standin_lock);
}

void standin_want_all(void) {
    pthread_mutex_lock(&standin_lock);
    want_all();
    pthread_mutex_unlock(&standin_lock);
}

void standin_drain_all(void) {
    standin_note_wait();
    pthread_mutex_lock(&standin_lock);
    while (pending) {
        want_all();
        standin_await_progress();
    }
    pthread_mutex_unlock(&standin_lock);
}
