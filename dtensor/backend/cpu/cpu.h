/* What the files of the CPU back end share. */
#ifndef TESS_DTENSOR_BACKEND_CPU_CPU_H
#define TESS_DTENSOR_BACKEND_CPU_CPU_H

#include "dtensor/backend/cpu/gemm.h"
#include "dtensor/backend/cpu/queue.h"
#include "dtensor/runtime/runtime.h"

#define TESS_CACHE_LINE_BYTES 64

/* The most that ranks of one host may use; TESSERA_SHM. */
typedef enum tess_sharing {
    TESS_SHARING_NONE,
    TESS_SHARING_WINDOW,
    TESS_SHARING_DIRECT /* also reads of each other's memory */
} tess_sharing;

/* A context's `impl`. */
typedef struct tess_cpu {
    tess_stream_mode mode; /* AUTO only if communication streams get threads */
    tess_sharing sharing;
    tess_queue_pool queues;
    tess_gemm_paths gemm_paths;
    atomic_int_fast64_t exposed_nanoseconds;
} tess_cpu;

/* A stream's `impl`. */
typedef struct tess_cpu_stream {
    tess_queue *queue; /* NULL if the stream runs inline */
    tess_gemm_workspace gemm;
} tess_cpu_stream;

extern const tess_stream_ops tess_cpu_streams;
extern const tess_group_ops tess_cpu_groups;

/* The end of the work now in the stream. */
tess_point tess_cpu_stream_end(const tess_stream *stream);

/* Makes later work in the stream wait for `point`. */
tess_status tess_cpu_stream_wait(tess_stream *stream, tess_point point);

/* Whether computation stands still while this stream works or waits. */
bool tess_cpu_stream_blocks_compute(const tess_stream *stream);

/* Counts the time since `start_seconds` as lost to communication. Safe on any thread. */
void tess_cpu_add_exposed(tess_context *context, double start_seconds);

/* Uncounted memory, aligned to 256 bytes. `bytes` is positive. Freeing accepts NULL. */
tess_status tess_cpu_pages_alloc(size_t bytes, void **out);
void tess_cpu_pages_free(void *pointer, size_t bytes);

#endif
