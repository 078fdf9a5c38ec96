/* The runtime's calls on streams and events. */
#include "scheduler.h"

#include <stdlib.h>

struct CUevent_st {
    standin_mark *mark; /* NULL until it is recorded */
    int device;
    bool timed;
};

/* Takes the lock, and gives the queue behind a handle. */
static cudaStream_t lock_stream(cudaStream_t handle) {
    pthread_mutex_lock(&standin_lock);
    if (!handle) return &standin_legacy_stream;
    for (cudaStream_t stream = standin_legacy_stream.next; stream; stream = stream->next) {
        if (stream == handle && !stream->destroyed) return stream;
    }
    standin_violation("%p is not a stream, or has been destroyed", (void *)handle);
}

static cudaError_t unlock_with(cudaError_t error) {
    pthread_mutex_unlock(&standin_lock);
    return standin_result(error);
}

static standin_mark *record(cudaStream_t stream) {
    standin_mark *mark = standin_new(sizeof *mark);
    *mark = (standin_mark){.stream = stream, .position = stream->issued + 1, .references = 1};
    standin_append(stream, (standin_work){.kind = STANDIN_RECORD, .mark = mark});
    return mark;
}

static void order(cudaStream_t before, cudaStream_t after) {
    if (!before->first) return;
    standin_mark *mark = record(before);
    standin_append(after, (standin_work){.kind = STANDIN_WAIT, .mark = mark});
    standin_mark_release(mark);
}

/* The legacy default stream and the blocking streams wait for each other. */
static void order_against_legacy(cudaStream_t stream) {
    if (stream->blocking) order(&standin_legacy_stream, stream);
    if (stream != &standin_legacy_stream) return;
    for (cudaStream_t other = stream->next; other; other = other->next) {
        if (other->blocking) order(other, stream);
    }
}

static void submit(cudaStream_t handle, standin_work work) {
    standin_counts.fresh_work = true;
    cudaStream_t stream = lock_stream(handle);
    order_against_legacy(stream);
    standin_append(stream, work);
    pthread_mutex_unlock(&standin_lock);
}

void standin_enqueue(cudaStream_t stream, standin_step step, void *payload) {
    submit(stream, (standin_work){.kind = STANDIN_DEVICE_WORK, .step = step, .payload = payload});
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *user) {
    STANDIN_ENTER();
    submit(stream,
           (standin_work){.kind = STANDIN_HOST_FUNCTION, .function = function, .payload = user});
    return cudaSuccess;
}

int standin_stream_device(cudaStream_t stream) {
    const int device = lock_stream(stream)->device;
    pthread_mutex_unlock(&standin_lock);
    return stream ? device : standin_current_device;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    (void)priority; /* it promises no order */
    STANDIN_ENTER();
    *stream = standin_new(sizeof **stream);
    (*stream)->device = standin_current_device;
    (*stream)->blocking = !(flags & cudaStreamNonBlocking);
    standin_note_created();
    pthread_mutex_lock(&standin_lock);
    (*stream)->next = standin_legacy_stream.next;
    standin_legacy_stream.next = *stream;
    return unlock_with(cudaSuccess);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithPriority(stream, cudaStreamDefault, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const cudaError_t error = standin_enter(__func__);
    if (!stream) return standin_result(cudaErrorInvalidResourceHandle);
    lock_stream(stream)->destroyed = true;
    standin_counts.live--;
    return unlock_with(error);
}

/* Asking makes the device start. Asking again takes a moment, so that a poll does not starve it. */
static void ask_after(cudaStream_t stream, uint64_t position) {
    if (stream->wanted >= position) {
        standin_await_progress();
    } else {
        standin_want(stream, position);
    }
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    STANDIN_ENTER();
    cudaStream_t queue = lock_stream(stream);
    if (queue->first) ask_after(queue, queue->issued);
    return unlock_with(queue->first ? cudaErrorNotReady : cudaSuccess);
}

void standin_drain(cudaStream_t stream) {
    standin_note_wait();
    cudaStream_t queue = lock_stream(stream);
    order_against_legacy(queue);
    for (const uint64_t position = queue->issued; queue->done < position;)
        ask_after(queue, position);
    pthread_mutex_unlock(&standin_lock);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    STANDIN_ENTER();
    standin_drain(stream);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    STANDIN_ENTER();
    standin_drain_all();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    STANDIN_ENTER();
    *event = standin_new(sizeof **event);
    (*event)->device = standin_current_device;
    (*event)->timed = !(flags & cudaEventDisableTiming);
    standin_note_created();
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    const cudaError_t error = standin_enter(__func__);
    pthread_mutex_lock(&standin_lock);
    standin_mark_release(event->mark);
    free(event);
    standin_counts.live--;
    return unlock_with(error);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    STANDIN_ENTER();
    if (standin_stream_device(stream) != event->device) {
        return standin_result(cudaErrorInvalidResourceHandle);
    }
    cudaStream_t queue = lock_stream(stream);
    order_against_legacy(queue);
    standin_mark_release(event->mark);
    event->mark = record(queue);
    return unlock_with(cudaSuccess);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    STANDIN_ENTER();
    if (flags != 0) return standin_result(cudaErrorInvalidValue);
    cudaStream_t queue = lock_stream(stream);
    if (event->mark)
        standin_append(queue, (standin_work){.kind = STANDIN_WAIT, .mark = event->mark});
    return unlock_with(cudaSuccess);
}

static bool reached(const struct CUevent_st *event) {
    return !event->mark || !event->mark->stream;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    STANDIN_ENTER();
    pthread_mutex_lock(&standin_lock);
    if (!reached(event)) ask_after(event->mark->stream, event->mark->position);
    return unlock_with(reached(event) ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    STANDIN_ENTER();
    standin_note_wait();
    pthread_mutex_lock(&standin_lock);
    while (!reached(event)) ask_after(event->mark->stream, event->mark->position);
    return unlock_with(cudaSuccess);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    STANDIN_ENTER();
    pthread_mutex_lock(&standin_lock);
    if (!start->timed || !end->timed || !start->mark || !end->mark) {
        return unlock_with(cudaErrorInvalidResourceHandle);
    }
    if (!reached(start) || !reached(end)) return unlock_with(cudaErrorNotReady);
    *milliseconds = (float)((end->mark->seconds - start->mark->seconds) * 1e3);
    return unlock_with(cudaSuccess);
}
