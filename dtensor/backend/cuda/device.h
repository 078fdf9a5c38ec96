/* The CUDA back end's state, and what its files ask of each other. */
#ifndef TESS_DTENSOR_BACKEND_CUDA_DEVICE_H
#define TESS_DTENSOR_BACKEND_CUDA_DEVICE_H

#include "dtensor/backend/cuda/kernels/launch.h"
#include "dtensor/backend/cuda/libraries.h"
#include "dtensor/runtime/runtime.h"

#include <nvtx3/nvToolsExt.h>
#include <semaphore.h>

/* How long the work of a failed context gets to end before its resources are abandoned. */
#define TESS_CUDA_GRACE_SECONDS 5

typedef struct tess_cuda_closer {
    pthread_t thread;
    int device;
    sem_t wake;
    ncclResult_t (*end)(ncclComm_t); /* these two are set before it is woken */
    ncclComm_t handle;
    atomic_bool asked, done;
} tess_cuda_closer;

typedef struct tess_cuda_comm {
    ncclComm_t handle;           /* NULL once handed to the closer */
    bool borrowed;               /* nothing here is ours to poll, abort or destroy */
    cudaEvent_t turn;            /* the end of its latest batch, where NCCL orders communicators */
    tess_cuda_closer closer;     /* the thread that will destroy or abort it */
    struct tess_cuda_comm *next; /* in the device's list, which owns it */
} tess_cuda_comm;

typedef struct tess_cuda {
    tess_context *context;
    int device;
    int multiprocessors, max_blocks;
    int high_priority;
    bool multiplies_float8;
    size_t cublas_workspace_bytes;
    tess_cublas cublas;
    tess_nccl nccl; /* loaded only in a job of several ranks */

    /* Held around calls into our own communicators, and guards their list, so that the watchdog
     * does not abort one that is in use. Whoever takes it checks that the context has not failed.
     */
    pthread_mutex_t nccl_lock;
    tess_cuda_comm *comms;
    cudaEvent_t turn; /* the end of the latest batch of any communicator */

    pthread_mutex_t task_lock;
    struct tess_cuda_task *spare_tasks, *all_tasks;

    struct tess_cuda_monitor *monitor;

    /* Work or a communicator would not end. Freeing would block, so nothing is freed. */
    atomic_bool stuck;
} tess_cuda;

typedef struct tess_cuda_stream {
    void *scratch;         /* TESS_CUDA_SCRATCH_BYTES */
    cublasHandle_t cublas; /* made, with its workspace, for the stream's first product */
    void *cublas_workspace;
    nvtxRangeId_t ranges[TESS_MAX_RANGE_DEPTH];
    int32_t range_depth;
} tess_cuda_stream;

static inline tess_cuda *tess_cuda_of(const tess_stream *stream) {
    return stream->context->impl;
}

/* device.c */

/* Turns an error of the CUDA runtime into the context's failure; for lack of memory, into a plain
 * TESS_ERR_MEMORY. */
tess_status tess_cuda_check(tess_cuda *cuda, cudaError_t error, const char *what);
#define TESS_CUDA_TRY(cuda, call) TESS_TRY(tess_cuda_check((cuda), (call), #call))

/* Makes the context's GPU current, as the calling thread may be new or use other GPUs too. */
tess_status tess_cuda_enter(tess_cuda *cuda);

/* wait.c */

/* Passes a moment of a wait that began at `since`, on the monotonic clock. */
void tess_cuda_pause(const tess_cuda *cuda, double since);
tess_status tess_cuda_query_event(tess_cuda *cuda, cudaEvent_t event, bool *reached);
tess_status tess_cuda_wait_event(tess_cuda *cuda, cudaEvent_t event);
tess_status tess_cuda_wait_stream(tess_stream *stream);

/* Whether resources may be freed. After a failure, first gives the work in the context's streams
 * and in `extra`, which may be NULL, time to end. */
bool tess_cuda_may_free(tess_cuda *cuda, const tess_stream *extra);

/* memory.c */

extern const tess_memory_ops tess_cuda_memory;
/* Device memory for the back end itself, outside the context's counters. */
tess_status tess_cuda_device_alloc(tess_cuda *cuda, size_t bytes, void **out);

/* stream.c, host_tasks.c */

extern const tess_stream_ops tess_cuda_streams;
tess_status tess_cuda_enqueue(tess_stream *stream, tess_host_function function, const void *args,
                              size_t args_bytes);
tess_status tess_cuda_tasks_reserve(tess_cuda *cuda);
void tess_cuda_tasks_free(tess_cuda *cuda);

/* kernels.c, gemm.c */

/* Defines name_slot, which hands its arguments to a launcher. */
#define TESS_CUDA_DEFINE_SLOT(name, args_type)                                                     \
    static tess_status name##_slot(tess_stream *stream, const args_type *args) {                   \
        tess_cuda *cuda = tess_cuda_of(stream);                                                    \
        const tess_cuda_stream *state = stream->impl;                                              \
        const tess_cuda_queue queue = {stream->native, cuda->multiprocessors, cuda->max_blocks,    \
                                       state->scratch};                                            \
        TESS_TRY(tess_cuda_enter(cuda));                                                           \
        return tess_cuda_check(cuda, tess_cuda_launch_##name(&queue, args), "the kernel " #name);  \
    }

extern const tess_kernel_ops tess_cuda_kernels;
tess_status tess_cuda_gemm(tess_stream *stream, const tess_gemm *gemm);
tess_status tess_cuda_float8_gemm(tess_stream *stream, const tess_float8_gemm *product, bool *done);
void tess_cuda_gemm_release(tess_stream *stream);

/* comm.c, collectives.c */

extern const tess_group_ops tess_cuda_groups;
tess_status tess_cuda_run(tess_group *group, tess_stream *stream, const tess_collective *batch,
                          int32_t count, const char *label);

/* Take and drop nccl_lock for a call into `comm`. Taking it fails if the context has. */
tess_status tess_cuda_comm_lock(tess_cuda *cuda, const tess_cuda_comm *comm);
void tess_cuda_comm_unlock(tess_cuda *cuda, const tess_cuda_comm *comm);

/* Follows the call into `comm` that gave `result` to its end. Any failure is the context's. */
tess_status tess_cuda_comm_settle(tess_cuda *cuda, const tess_cuda_comm *comm, ncclResult_t result,
                                  const char *what);

/* Destroys the group's communicator, and gives it `handle` to borrow if that is not NULL. */
tess_status tess_cuda_comm_replace(tess_group *group, ncclComm_t handle);

/* For the monitor's threads: fails the context on an asynchronous error of any communicator of
 * ours, and starts to abort them all. */
void tess_cuda_comms_poll(tess_cuda *cuda, const char *what);
void tess_cuda_comms_abort(tess_cuda *cuda);
void tess_cuda_comms_free(tess_cuda *cuda);

/* closer.c */

tess_status tess_cuda_closer_start(tess_cuda_closer *closer, int device);
/* Takes `*handle`, which may be NULL, and has `end` called on it. Only the first request counts. */
void tess_cuda_closer_ask(tess_cuda_closer *closer, ncclResult_t (*end)(ncclComm_t),
                          ncclComm_t *handle);
/* Whether that call returns within `seconds`. If not, the device is stuck. */
bool tess_cuda_closer_await(tess_cuda *cuda, const tess_cuda_closer *closer, double seconds);
void tess_cuda_closer_join(tess_cuda_closer *closer);

/* monitor.c */

tess_status tess_cuda_monitor_start(tess_cuda *cuda);
void tess_cuda_monitor_stop(tess_cuda *cuda);

/* Bracket a batch of collectives on `stream`, or with no `label` a wait for communication. */
tess_status tess_cuda_span_begin(tess_stream *stream, const char *label);
tess_status tess_cuda_span_end(tess_stream *stream);

/* Enters the GPU and waits for every collective in flight. Allocating may synchronise the device,
 * which can deadlock while a collective waits for its peers. */
tess_status tess_cuda_wait_collectives(tess_cuda *cuda);

double tess_cuda_exposed_seconds(tess_context *context);

#endif
