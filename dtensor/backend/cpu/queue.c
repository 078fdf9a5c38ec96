#include "dtensor/backend/cpu/queue.h"

#include "dtensor/backend/cpu/cpu.h"
#include "dtensor/backend/philox.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define RING_BYTES ((size_t)256 << 10)
#define ENTRY_ALIGNMENT 32

/* The delayed mode, in microseconds. */
#define LONGEST_RANDOM_DELAY 300
#define HOLD_DELAY 1000
#define MOST_HOLDS 16

/* A task in the ring. Its arguments follow. With no function it pads the ring's end. */
typedef struct entry {
    _Alignas(ENTRY_ALIGNMENT) tess_host_function function;
    size_t bytes; /* with this header */
    tess_task_kind kind;
} entry;

struct tess_queue {
    tess_queue_pool *pool;
    tess_queue *next;
    tess_context *context;
    pthread_t thread;
    bool running;
    tess_delay delay;
    uint32_t delay_key;
    uint64_t pushed; /* belongs to the thread that pushes */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_work, progressed;
    char *ring;
    size_t capacity, head, used;
    uint64_t finished;
    bool stopping;
};

static void sleep_microseconds(uint32_t microseconds) {
    const struct timespec span = {.tv_nsec = (long)microseconds * 1000};
    nanosleep(&span, NULL);
}

static void hold_while_others_move(const tess_queue *queue) {
    sleep_microseconds(HOLD_DELAY);
    for (int i = 0; i < MOST_HOLDS; i++) {
        const unsigned before =
            atomic_load_explicit(&queue->pool->finished_tasks, memory_order_relaxed);
        sleep_microseconds(HOLD_DELAY);
        if (before == atomic_load_explicit(&queue->pool->finished_tasks, memory_order_relaxed))
            return;
    }
}

/* Races show where a stream resumes, after idling or waiting, so most delays go there. */
static void delay_task(const tess_queue *queue, uint64_t index, bool resumed) {
    const tess_context *context = queue->context;
    const uint64_t seed = (uint64_t)context->control.rank << 32 | context->opts.delay_seed;
    const tess_philox_words dice = tess_philox(seed, queue->delay_key, index);
    if (queue->delay == TESS_DELAY_HELD && resumed) {
        hold_while_others_move(queue);
    } else if (dice.x % (resumed ? 2 : 16) == 0) {
        sleep_microseconds(dice.y % LONGEST_RANDOM_DELAY);
    }
}

static void run_entry(tess_queue *queue, const entry *task, uint64_t index, bool *resumed) {
    if (task->kind != TESS_TASK_MARKER && tess_context_failed(queue->context)) return;
    if (task->kind == TESS_TASK_WAIT) *resumed = true;
    if (task->kind == TESS_TASK_WORK && queue->delay != TESS_DELAY_NONE) {
        delay_task(queue, index, *resumed);
        *resumed = false;
        atomic_fetch_add_explicit(&queue->pool->finished_tasks, 1, memory_order_relaxed);
    }
    const tess_status status = task->function(task + 1);
    if (status != TESS_OK) tess_context_fail(queue->context, status);
}

static void *work(void *argument) {
    tess_queue *queue = argument;
    const tess_control *job = &queue->context->control;
    tess_error_set_rank(job->size > 1 ? job->rank : -1);
    bool resumed = true;
    pthread_mutex_lock(&queue->lock);
    while (queue->used || !queue->stopping) {
        if (!queue->used) {
            resumed = true;
            pthread_cond_wait(&queue->has_work, &queue->lock);
            continue;
        }
        const entry *task = (const entry *)(queue->ring + queue->head);
        if (task->function) {
            const uint64_t index = queue->finished;
            pthread_mutex_unlock(&queue->lock);
            run_entry(queue, task, index, &resumed);
            pthread_mutex_lock(&queue->lock);
            queue->finished++;
        }
        queue->used -= task->bytes;
        queue->head = queue->used ? (queue->head + task->bytes) % queue->capacity : 0;
        pthread_cond_broadcast(&queue->progressed);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

/* The ring is empty. */
static tess_status resize_ring(tess_queue *queue, size_t capacity) {
    void *ring;
    TESS_TRY(tess_cpu_pages_alloc(capacity, &ring));
    tess_cpu_pages_free(queue->ring, queue->capacity);
    queue->ring = ring;
    queue->capacity = capacity;
    return TESS_OK;
}

static tess_status find_stopped(tess_queue_pool *pool, tess_queue **out) {
    tess_queue *queue = pool->first;
    while (queue && queue->running) queue = queue->next;
    if (!queue) {
        TESS_TRY(TESS_NEW(queue, 1));
        pthread_mutex_init(&queue->lock, NULL);
        pthread_cond_init(&queue->has_work, NULL);
        pthread_cond_init(&queue->progressed, NULL);
        queue->pool = pool;
        queue->next = pool->first;
        pool->first = queue;
    }
    *out = queue;
    return queue->ring ? TESS_OK : resize_ring(queue, RING_BYTES);
}

tess_status tess_queue_start(tess_queue_pool *pool, tess_context *context, const char *name,
                             tess_delay delay, tess_queue **out) {
    tess_queue *queue;
    TESS_TRY(find_stopped(pool, &queue));
    queue->context = context;
    queue->delay = delay;
    queue->delay_key = pool->started++;
    queue->stopping = false;
    const int code = pthread_create(&queue->thread, NULL, work, queue);
    if (code != 0) {
        return TESS_FAIL(TESS_ERR_MEMORY, "cannot start a thread for stream \"%s\": %s", name,
                         strerror(code));
    }
    char thread_name[16];
    snprintf(thread_name, sizeof thread_name, "%s", name);
    pthread_setname_np(queue->thread, thread_name);
    queue->running = true;
    *out = queue;
    return TESS_OK;
}

void tess_queue_stop(tess_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->stopping = true;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->has_work);
    pthread_join(queue->thread, NULL);
    queue->running = false;
}

void tess_queue_pool_free(tess_queue_pool *pool) {
    while (pool->first) {
        tess_queue *queue = pool->first;
        pool->first = queue->next;
        pthread_cond_destroy(&queue->progressed);
        pthread_cond_destroy(&queue->has_work);
        pthread_mutex_destroy(&queue->lock);
        tess_cpu_pages_free(queue->ring, queue->capacity);
        free(queue);
    }
}

/* Waits, with the lock held, for `bytes` in one piece. They fit an empty ring. */
static entry *reserve(tess_queue *queue, size_t bytes) {
    for (;;) {
        const size_t tail = (queue->head + queue->used) % queue->capacity;
        const size_t to_end = queue->capacity - tail;
        const size_t padding = to_end < bytes ? to_end : 0;
        if (queue->used + padding + bytes <= queue->capacity) {
            if (padding) *(entry *)(queue->ring + tail) = (entry){.bytes = padding};
            queue->used += padding + bytes;
            return (entry *)(queue->ring + (padding ? 0 : tail));
        }
        pthread_cond_wait(&queue->progressed, &queue->lock);
    }
}

tess_status tess_queue_push(tess_queue *queue, const tess_task *task) {
    const int64_t payload = (int64_t)(task->args_bytes + task->tail_bytes);
    const size_t bytes = sizeof(entry) + (size_t)tess_round_up(payload, ENTRY_ALIGNMENT);
    tess_status status = TESS_OK;
    pthread_mutex_lock(&queue->lock);
    if (bytes > queue->capacity) {
        while (queue->used) pthread_cond_wait(&queue->progressed, &queue->lock);
        TESS_TRY_GOTO(resize_ring(queue, 2 * bytes));
    }
    entry *slot = reserve(queue, bytes);
    *slot = (entry){.function = task->function, .bytes = bytes, .kind = task->kind};
    char *args = (char *)(slot + 1);
    if (task->args_bytes) memcpy(args, task->args, task->args_bytes);
    if (task->tail_bytes) memcpy(args + task->args_bytes, task->tail, task->tail_bytes);
    queue->pushed++;
cleanup:
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->has_work);
    return status;
}

uint64_t tess_queue_pushed(const tess_queue *queue) {
    return queue->pushed;
}

bool tess_point_reached(tess_point point) {
    if (!point.queue) return true;
    pthread_mutex_lock(&point.queue->lock);
    const bool reached = point.queue->finished >= point.count;
    pthread_mutex_unlock(&point.queue->lock);
    return reached;
}

void tess_point_wait(tess_point point) {
    tess_queue *queue = point.queue;
    if (!queue) return;
    pthread_mutex_lock(&queue->lock);
    while (queue->finished < point.count) pthread_cond_wait(&queue->progressed, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
}
