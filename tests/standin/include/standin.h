/* What tests can ask of the CUDA stand-in. docs/cuda.md lists its rules. Its variables are:
 *
 *   STANDIN_SEED      another order of streams
 *   STANDIN_LAZY=1    always run only what a wait depends on
 *   STANDIN_REPORT=1  print the allocations, host waits, launches and misaligned products at exit
 *   STANDIN_FLOAT8=0  cuBLASLt refuses every product
 *   STANDIN_KEYS=0    guard device memory with mprotect, as on CPUs without protection keys
 *   STANDIN_GPUS, STANDIN_MEMORY, STANDIN_SM  the number of GPUs, their bytes and architecture
 *   STANDIN_DRIVER, STANDIN_NCCL              those version numbers
 *   STANDIN_MISSING   a library that cannot be loaded */
#ifndef TESS_TESTS_STANDIN_STANDIN_H
#define TESS_TESTS_STANDIN_STANDIN_H

#include "nccl.h"

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Since the process began. STANDIN_REPORT=1 prints them when it ends. */
typedef struct standin_counters {
    int64_t allocations; /* of memory, streams, events, cuBLAS handles and communicators */
    int64_t live;        /* those that have not been freed */
    int64_t host_waits;  /* for the device; those with no work enqueued between count once */
    int64_t kernels, products, collectives;
    int64_t misaligned_products; /* with a row that does not start on 16 bytes: slow on a GPU */
    int64_t float8_products;     /* those on cuBLASLt */
} standin_counters;

/* Weak, so that a test built for several back ends can ask `if (standin_count)`. */
__attribute__((weak)) standin_counters standin_count(void);

/* Whether an NVTX range of this name is open. */
bool standin_range_is_open(const char *name);

/* Runs only the work that a wait depends on, always, instead of every other time or so. */
void standin_set_lazy(bool on);

/* Until they are called with success: the device drops its work and every runtime call fails; or
 * collectives hang and their communicators report the asynchronous error. */
void standin_break_device(cudaError_t error);
void standin_break_nccl(ncclResult_t error);

#ifdef __cplusplus
}
#endif
#endif
