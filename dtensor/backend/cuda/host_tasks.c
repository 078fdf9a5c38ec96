/* Host functions in stream order. Their arguments wait in recycled tasks, so that the heap is used
 * only when more are enqueued at once than ever before. */
#include "dtensor/backend/cuda/device.h"

#include <stdlib.h>
#include <string.h>

#define USUAL_ARGS_BYTES 512
#define RESERVED_TASKS 256

typedef struct tess_cuda_task {
    struct tess_cuda_task *next_spare, *next;
    tess_cuda *cuda;
    tess_host_function function;
    size_t capacity;
    max_align_t args[];
} tess_cuda_task;

static tess_cuda_task *make_task(tess_cuda *cuda, size_t args_bytes) {
    const size_t capacity = args_bytes > USUAL_ARGS_BYTES ? args_bytes : USUAL_ARGS_BYTES;
    tess_cuda_task *task = tess_heap_alloc(1, sizeof *task + capacity);
    if (!task) return NULL;
    task->cuda = cuda;
    task->capacity = capacity;
    task->next = cuda->all_tasks;
    cuda->all_tasks = task;
    return task;
}

static tess_cuda_task *take_spare(tess_cuda *cuda, size_t args_bytes) {
    pthread_mutex_lock(&cuda->task_lock);
    tess_cuda_task **link = &cuda->spare_tasks;
    /* Small arguments leave the large tasks to those that need them. */
    const size_t most = args_bytes > USUAL_ARGS_BYTES ? SIZE_MAX : USUAL_ARGS_BYTES;
    while (*link && ((*link)->capacity < args_bytes || (*link)->capacity > most)) {
        link = &(*link)->next_spare;
    }
    tess_cuda_task *task = *link;
    if (task) *link = task->next_spare;
    pthread_mutex_unlock(&cuda->task_lock);
    return task;
}

static void put_spare(tess_cuda_task *task) {
    tess_cuda *cuda = task->cuda;
    pthread_mutex_lock(&cuda->task_lock);
    task->next_spare = cuda->spare_tasks;
    cuda->spare_tasks = task;
    pthread_mutex_unlock(&cuda->task_lock);
}

static void CUDART_CB run_task(void *user) {
    tess_cuda_task *task = user;
    tess_cuda *cuda = task->cuda;
    /* A stuck context may have been destroyed since. */
    if (!atomic_load(&cuda->stuck) && !tess_context_failed(cuda->context)) {
        const tess_control *control = &cuda->context->control;
        tess_error_set_rank(control->size > 1 ? control->rank : -1);
        const tess_status status = task->function(task->args);
        if (status != TESS_OK && !atomic_load(&cuda->stuck)) {
            tess_context_fail(cuda->context, status);
        }
    }
    put_spare(task);
}

tess_status tess_cuda_enqueue(tess_stream *stream, tess_host_function function, const void *args,
                              size_t args_bytes) {
    tess_cuda *cuda = tess_cuda_of(stream);
    TESS_TRY(tess_cuda_enter(cuda));
    tess_cuda_task *task = take_spare(cuda, args_bytes);
    if (!task) task = make_task(cuda, args_bytes);
    if (!task) return TESS_ERR_MEMORY;
    task->function = function;
    if (args_bytes) memcpy(task->args, args, args_bytes);
    const cudaError_t error = cudaLaunchHostFunc(stream->native, run_task, task);
    if (error != cudaSuccess) put_spare(task);
    return tess_cuda_check(cuda, error, "cudaLaunchHostFunc");
}

tess_status tess_cuda_tasks_reserve(tess_cuda *cuda) {
    for (int i = 0; i < RESERVED_TASKS; i++) {
        tess_cuda_task *task = make_task(cuda, 0);
        if (!task) return TESS_ERR_MEMORY;
        put_spare(task);
    }
    return TESS_OK;
}

void tess_cuda_tasks_free(tess_cuda *cuda) {
    while (cuda->all_tasks) {
        tess_cuda_task *task = cuda->all_tasks;
        cuda->all_tasks = task->next;
        free(task);
    }
}
