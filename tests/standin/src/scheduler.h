/* Queues of work, shared by the scheduler and the calls on streams and events. */
#ifndef TESS_TESTS_STANDIN_SRC_SCHEDULER_H
#define TESS_TESTS_STANDIN_SRC_SCHEDULER_H

#include "internal.h"

#include <pthread.h>

/* One record of an event. */
typedef struct standin_mark {
    struct CUstream_st *stream; /* NULL once reached */
    uint64_t position;
    double seconds;
    int references;
} standin_mark;

typedef enum standin_work_kind {
    STANDIN_DEVICE_WORK,
    STANDIN_HOST_FUNCTION,
    STANDIN_RECORD,
    STANDIN_WAIT
} standin_work_kind;

typedef struct standin_work {
    standin_work_kind kind;
    standin_step step;
    cudaHostFn_t function;
    void *payload;
    standin_mark *mark; /* holds a reference */
    bool returned;      /* the host function has */
    struct standin_work *next;
} standin_work;

struct CUstream_st {
    standin_work *first, *last;
    uint64_t issued, wanted, done; /* counts of work; someone is waiting for the first `wanted` */
    unsigned priority;
    int device;
    bool blocking; /* ordered against the legacy default stream */
    bool destroyed, tried;
    struct CUstream_st *next;
};

/* Guards all of the above; the functions below need it held. */
extern pthread_mutex_t standin_lock;
/* The head of the list of streams. */
extern struct CUstream_st standin_legacy_stream;

void standin_append(struct CUstream_st *stream, standin_work work);
void standin_mark_release(standin_mark *mark);
/* Asks for the stream's first `position` pieces of work. */
void standin_want(struct CUstream_st *stream, uint64_t position);
/* Lets go of the lock until the device has finished something wanted, or for a moment. */
void standin_await_progress(void);

#endif
