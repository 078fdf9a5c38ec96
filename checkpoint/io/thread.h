/* Helper threads, and a flag that one thread raises and another waits for. */
#ifndef TESS_CHECKPOINT_IO_THREAD_H
#define TESS_CHECKPOINT_IO_THREAD_H

#include "dtensor/core/util.h"

#include <pthread.h>

/* Starts a thread that takes none of the program's signals. */
tess_status tess_io_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);

typedef struct tess_latch {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool raised;
} tess_latch;

void tess_latch_init(tess_latch *latch);
void tess_latch_destroy(tess_latch *latch);
void tess_latch_raise(tess_latch *latch);
/* Whether the latch is raised, or becomes so within `seconds`. */
bool tess_latch_wait(tess_latch *latch, double seconds);

#endif
