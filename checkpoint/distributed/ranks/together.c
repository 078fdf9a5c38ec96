#include "checkpoint/distributed/ranks/together.h"

#include <math.h>

/* A disk that takes longer than this over one step is stuck, and the others then time out. */
#define DISK_LIMIT_SECONDS 3600.0

static double beat_seconds(const tess_control *control) {
    return fmin(tess_context_options(control->context)->timeout_seconds / 4, 5);
}

/* One round, which every rank joins as soon as it is done or a beat has passed. */
static tess_status beat(const tess_control *control, bool busy, bool *any_busy, const char *what) {
    int32_t flag = busy;
    TESS_TRY(tess_control_all_reduce(control, &flag, 1, TESS_I32, TESS_MAX, what));
    *any_busy = flag;
    return TESS_OK;
}

typedef struct heart {
    const tess_control *control;
    const char *what;
    tess_latch finished;
} heart;

static void *keep_beating(void *argument) {
    heart *h = argument;
    tess_error_set_rank(tess_context_rank(h->control->context));
    tess_stopwatch watch = {0};
    bool any_busy;
    while (!tess_latch_wait(&h->finished, beat_seconds(h->control))) {
        /* A failure is the context's too, so the working thread will meet it. */
        if (tess_stopwatch_read(&watch, beat_seconds(h->control)) > DISK_LIMIT_SECONDS) break;
        if (beat(h->control, true, &any_busy, h->what) != TESS_OK) break;
    }
    return NULL;
}

tess_status tess_together_work(const tess_control *control, tess_disk_work *work, void *user,
                               const char *what) {
    heart h = {.control = control, .what = what};
    tess_latch_init(&h.finished);
    pthread_t thread;
    const bool beating = work && control->size > 1 &&
                         tess_context_allows_threads(control->context) &&
                         tess_io_thread_start(&thread, keep_beating, &h) == TESS_OK;
    const tess_status status = work ? work(user) : TESS_OK;
    tess_latch_raise(&h.finished);
    if (beating) pthread_join(thread, NULL);
    tess_latch_destroy(&h.finished);

    for (bool any_busy = control->size > 1; any_busy;) {
        TESS_TRY(beat(control, false, &any_busy, what));
    }
    return tess_control_agree(control, status, 0, what);
}

tess_status tess_together_poll(const tess_control *control, tess_latch *latch, bool wait,
                               bool *done, const char *what) {
    tess_stopwatch watch = {0};
    bool any_busy;
    do {
        const bool busy = !tess_latch_wait(latch, wait ? beat_seconds(control) : 0);
        if (busy && tess_stopwatch_read(&watch, beat_seconds(control)) > DISK_LIMIT_SECONDS) {
            return tess_context_fail(control->context,
                                     TESS_FAIL(TESS_ERR_TIMEOUT, "%s: the disk is stuck", what));
        }
        TESS_TRY(beat(control, busy, &any_busy, what));
    } while (wait && any_busy);
    *done = !any_busy;
    return TESS_OK;
}

tess_status tess_together_share(const tess_control *control, tess_bytes *runs, int32_t count,
                                const char *what) {
    tess_status status = TESS_OK;
    for (int32_t i = 0; i < count; i++) {
        int64_t bytes = runs[i].count;
        TESS_TRY(tess_control_broadcast(control, &bytes, sizeof bytes, 0, what));
        if (control->rank > 0 && status == TESS_OK)
            status = tess_bytes_append(&runs[i], NULL, bytes);
    }
    TESS_TRY(tess_control_agree(control, status, 0, what));
    for (int32_t i = 0; i < count; i++) {
        TESS_TRY(tess_control_broadcast(control, runs[i].data, (size_t)runs[i].count, 0, what));
    }
    return TESS_OK;
}
