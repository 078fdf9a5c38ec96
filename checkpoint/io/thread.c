#include "checkpoint/io/thread.h"

#include <signal.h>
#include <string.h>
#include <time.h>

tess_status tess_io_thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == 0) return TESS_OK;
    char text[128];
    return TESS_FAIL(TESS_ERR_MEMORY, "cannot start a thread: %s",
                     strerror_r(code, text, sizeof text));
}

void tess_latch_init(tess_latch *latch) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&latch->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&latch->lock, NULL);
    latch->raised = false;
}

void tess_latch_destroy(tess_latch *latch) {
    pthread_cond_destroy(&latch->changed);
    pthread_mutex_destroy(&latch->lock);
}

void tess_latch_raise(tess_latch *latch) {
    pthread_mutex_lock(&latch->lock);
    latch->raised = true;
    pthread_cond_broadcast(&latch->changed);
    pthread_mutex_unlock(&latch->lock);
}

bool tess_latch_wait(tess_latch *latch, double seconds) {
    const int64_t billion = 1000000000;
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    const int64_t nanoseconds = deadline.tv_nsec + (int64_t)(seconds * (double)billion);
    deadline.tv_sec += nanoseconds / billion;
    deadline.tv_nsec = nanoseconds % billion;

    pthread_mutex_lock(&latch->lock);
    int code = 0;
    while (!latch->raised && code == 0) {
        code = pthread_cond_timedwait(&latch->changed, &latch->lock, &deadline);
    }
    const bool raised = latch->raised;
    pthread_mutex_unlock(&latch->lock);
    return raised;
}
