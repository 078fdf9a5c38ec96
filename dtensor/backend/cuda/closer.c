/* A thread for each communicator, whose one task is to destroy or abort it.
 *
 * Hazard: both calls block, even on a non-blocking communicator. ncclCommDestroy waits for the
 * other ranks of the host. ncclCommAbort waits for the communicator's launch thread, which may be
 * behind a kernel of another that is not yet aborted, so all aborts must start at once.
 *
 * The thread takes its GPU when the communicator is made. After a failure that call could block
 * too, and without it NCCL would open GPU 0 as well. */
#include "dtensor/backend/cuda/device.h"

#include <string.h>

static void *run_closer(void *user) {
    tess_cuda_closer *closer = user;
    cudaSetDevice(closer->device);
    while (sem_wait(&closer->wake) != 0) continue; /* a signal */
    if (closer->handle) closer->end(closer->handle);
    atomic_store(&closer->done, true);
    return NULL;
}

tess_status tess_cuda_closer_start(tess_cuda_closer *closer, int device) {
    closer->device = device;
    sem_init(&closer->wake, 0, 0);
    const int error = pthread_create(&closer->thread, NULL, run_closer, closer);
    if (error == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY, "cannot start a thread for a group: %s", strerror(error));
}

void tess_cuda_closer_ask(tess_cuda_closer *closer, ncclResult_t (*end)(ncclComm_t),
                          ncclComm_t *handle) {
    if (atomic_exchange(&closer->asked, true)) return;
    closer->end = end;
    closer->handle = *handle;
    *handle = NULL;
    sem_post(&closer->wake);
}

bool tess_cuda_closer_await(tess_cuda *cuda, const tess_cuda_closer *closer, double seconds) {
    const double since = tess_clock_seconds();
    tess_stopwatch watch = {0};
    while (!atomic_load(&closer->done)) {
        if (tess_stopwatch_read(&watch, 0) > seconds) {
            atomic_store(&cuda->stuck, true);
            return false;
        }
        tess_cuda_pause(cuda, since);
    }
    return true;
}

void tess_cuda_closer_join(tess_cuda_closer *closer) {
    pthread_join(closer->thread, NULL);
    sem_destroy(&closer->wake);
}
