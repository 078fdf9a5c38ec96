/* What the C++ side of the kernel harness, in cuda_runtime.h, asks of its C side. */
#ifndef TESS_TESTS_STANDIN_HARNESS_H
#define TESS_TESTS_STANDIN_HARNESS_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct uint3 {
    unsigned x, y, z;
} uint3;

/* Those of the CUDA thread that is running. */
// NOLINTNEXTLINE(bugprone-dynamic-static-initializers): they are defined in C.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

typedef struct standin_launch {
    uint3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
    void (*thread)(const void *call); /* runs one CUDA thread */
    const void *call;                 /* a kernel's address, then its arguments; copied */
    size_t call_bytes;
} standin_launch;

cudaError_t standin_launch_kernel(const standin_launch *launch);
void standin_refuse_host_pointers(const void *argument, size_t bytes);
void *standin_dynamic_shared(void);

/* __syncthreads; returns the number of threads that passed true. */
int standin_block_barrier(bool predicate);
/* Waits for the lanes in `mask`, and returns the `value` of lane `source`. */
uint64_t standin_warp_exchange(unsigned mask, uint64_t value, int source);
/* Waits for the lanes in `mask`, and returns those that passed true. */
unsigned standin_warp_ballot(unsigned mask, bool predicate);
int standin_lane(void);

#ifdef __cplusplus
}
#endif
#endif
