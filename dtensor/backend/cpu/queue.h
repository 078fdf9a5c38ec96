/* A thread that runs tasks in order: the body of a stream that does not run inline.
 *
 * Tasks and their arguments lie in a ring, so pushing allocates nothing. Once the context has
 * failed, the tasks that are left are passed over, which ends every wait. */
#ifndef TESS_DTENSOR_BACKEND_CPU_QUEUE_H
#define TESS_DTENSOR_BACKEND_CPU_QUEUE_H

#include <stdatomic.h>
#include <tessera/context.h>

typedef struct tess_queue tess_queue;

/* The moment at which `queue` has finished `count` tasks. With no queue it is always reached. */
typedef struct tess_point {
    tess_queue *queue;
    uint64_t count;
    bool communication; /* waiting for it is waiting for communication */
} tess_point;

/* Points may outlive their stream, so a stopped queue stays here and keeps its count for reuse. */
typedef struct tess_queue_pool {
    tess_queue *first;
    uint32_t started;
    atomic_uint finished_tasks; /* by all queues; tells a held queue whether others still move */
} tess_queue_pool;

typedef enum tess_delay {
    TESS_DELAY_NONE,
    TESS_DELAY_RANDOM,
    TESS_DELAY_HELD /* also lets the other queues get as far as they can first */
} tess_delay;

typedef enum tess_task_kind {
    TESS_TASK_WORK,
    TESS_TASK_WAIT,  /* never delayed itself; the work after it is */
    TESS_TASK_MARKER /* never delayed, and runs even after a failure */
} tess_task_kind;

/* `function` gets a copy of `args` followed at once by `tail`. */
typedef struct tess_task {
    tess_task_kind kind;
    tess_host_function function;
    const void *args, *tail;
    size_t args_bytes, tail_bytes;
} tess_task;

tess_status tess_queue_start(tess_queue_pool *pool, tess_context *context, const char *name,
                             tess_delay delay, tess_queue **out);
/* Finishes the tasks and ends the thread. */
void tess_queue_stop(tess_queue *queue);
/* Every queue has been stopped. */
void tess_queue_pool_free(tess_queue_pool *pool);

/* Blocks while the ring is full. Fails only if the task needs a larger ring and there is none. */
tess_status tess_queue_push(tess_queue *queue, const tess_task *task);
/* The number of tasks ever pushed. */
uint64_t tess_queue_pushed(const tess_queue *queue);

/* Safe on any thread. */
bool tess_point_reached(tess_point point);
void tess_point_wait(tess_point point);

#endif
