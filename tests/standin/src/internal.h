/* What the stand-in's files share. */
#ifndef TESS_TESTS_STANDIN_SRC_INTERNAL_H
#define TESS_TESTS_STANDIN_SRC_INTERNAL_H

#include <standin.h>
#include <stdatomic.h>

/* runtime.c */

/* Ends the process: the program did something whose result on a GPU is undefined. */
__attribute__((noreturn, format(printf, 1, 2))) void standin_violation(const char *format, ...);

/* Zeroed memory for free(). Goes around malloc and calloc, which tests wrap to count and to fail.
 */
void *standin_new(size_t bytes);
long standin_setting(const char *variable, long fallback);
double standin_seconds(void);
void standin_nap(void);

typedef struct standin_tally {
    _Atomic int64_t allocations, live, host_waits, kernels, products, collectives;
    _Atomic int64_t misaligned_products, float8_products;
    atomic_bool fresh_work; /* some has been enqueued since the last wait */
} standin_tally;
extern standin_tally standin_counts;

static inline void standin_note_created(void) {
    standin_counts.allocations++;
    standin_counts.live++;
}

static inline void standin_note_wait(void) {
    standin_counts.host_waits += atomic_exchange(&standin_counts.fresh_work, false);
}

extern _Thread_local int standin_current_device;
extern _Thread_local bool standin_in_host_function;
extern _Atomic cudaError_t standin_device_error;

/* Makes `error` the thread's last one, unless it is success, and returns it. */
cudaError_t standin_result(cudaError_t error);
cudaError_t standin_enter(const char *function);

/* Starts each call of the runtime. */
#define STANDIN_ENTER()                                                                            \
    do {                                                                                           \
        const cudaError_t entry_error = standin_enter(__func__);                                   \
        if (entry_error != cudaSuccess) return entry_error;                                        \
    } while (0)

/* arena.c */

#define STANDIN_DEVICE_BYTES ((size_t)16 << 30)

/* The addresses of device memory. Only as many bytes as it has been grown to may be used. */
char *standin_arena(void);
void standin_arena_grow(size_t bytes);
bool standin_in_arena(const void *pointer);
/* A thread touches device memory only between these two. */
void standin_memory_open(void);
void standin_memory_close(void);

/* memory.c */

enum cudaMemoryType standin_memory_type(const void *pointer);
/* A violation unless all of the bytes are in one allocation, of device or pinned memory. */
void standin_require_reachable(const void *pointer, size_t bytes, const char *what);

/* nccl_calls.c */

/* Whether the process has opened or called NCCL. */
extern atomic_bool standin_nccl_loaded;

/* scheduler.c */

typedef enum standin_progress { STANDIN_BLOCKED, STANDIN_MOVED, STANDIN_DONE } standin_progress;

/* Runs on the device's thread with its memory open, again and again until it is done. */
typedef standin_progress (*standin_step)(void *payload);

/* Takes over `payload`, which came from standin_new. */
void standin_enqueue(cudaStream_t stream, standin_step step, void *payload);
int standin_stream_device(cudaStream_t stream);
/* Makes the device get on with everything that has been enqueued. */
void standin_want_all(void);
/* Block until the stream, or the device, is idle; each counts as a host wait. */
void standin_drain(cudaStream_t stream);
void standin_drain_all(void);

#endif
