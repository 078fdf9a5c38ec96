/* Launching a grid, a thread's place in it, and reductions over a block. */
#ifndef TESS_DTENSOR_BACKEND_CUDA_KERNELS_GRID_CUH
#define TESS_DTENSOR_BACKEND_CUDA_KERNELS_GRID_CUH

#include "dtensor/backend/cuda/kernels/launch.h"

#include <cuda_runtime.h>

#define TESS_HOST_DEVICE __host__ __device__ __forceinline__
#define TESS_DEVICE __device__ __forceinline__

#define TESS_LAUNCH_TRY(call)                                                                      \
    do {                                                                                           \
        const cudaError_t launch_error = (call);                                                   \
        if (launch_error != cudaSuccess) return launch_error;                                      \
    } while (0)

namespace {

constexpr int THREADS = 256;
constexpr int MAX_THREADS = 1024;
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFU;

TESS_HOST_DEVICE int64_t ceil_div(int64_t n, int64_t divisor) {
    return (n + divisor - 1) / divisor;
}

TESS_HOST_DEVICE int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* Launches up to `blocks` blocks, none if that is 0. Unlike the <<< >>> form it returns its own
 * error, and leaves one that the program has not yet collected alone. */
template <class... Params, class... Args>
cudaError_t launch_blocks(const tess_cuda_queue *queue, int64_t blocks, int threads,
                          void (*kernel)(Params...), const Args &...args) {
    if (blocks == 0) return cudaSuccess;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(least(blocks, queue->max_blocks)));
    config.blockDim = dim3(static_cast<unsigned>(threads));
    config.stream = queue->stream;
    return cudaLaunchKernelEx(&config, kernel, args...);
}

/* The fewest whole warps, up to THREADS, that give each of `items` a thread. */
inline int threads_for(int64_t items) {
    return items <= WARP ? WARP : static_cast<int>(least(ceil_div(items, WARP) * WARP, THREADS));
}

/* For a kernel whose threads stride over `items`. */
template <class... Params, class... Args>
cudaError_t launch_items(const tess_cuda_queue *queue, int64_t items, void (*kernel)(Params...),
                         const Args &...args) {
    return launch_blocks(queue, ceil_div(items, THREADS), threads_for(items), kernel, args...);
}

TESS_DEVICE int64_t grid_thread() {
    return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

TESS_DEVICE int64_t grid_threads() {
    return static_cast<int64_t>(gridDim.x) * blockDim.x;
}

struct Sum {
    template <class T> TESS_DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

/* Of values that are not NaN. */
struct Max {
    template <class T> TESS_DEVICE T operator()(T a, T b) const {
        return a < b ? b : a;
    }
};

/* Gives every thread the combination of its team's values, always in the same order. A team is
 * `team` consecutive threads, a power of two or whole warps. The whole block makes the call. */
template <class T, class Combine> TESS_DEVICE T team_reduce(T value, int team, Combine combine) {
    __shared__ T warp_values[MAX_THREADS / WARP];
    for (int distance = 1; distance < team && distance < WARP; distance *= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    if (team <= WARP) return value;
    if (threadIdx.x % WARP == 0) warp_values[threadIdx.x / WARP] = value;
    __syncthreads();
    const T *own = warp_values + threadIdx.x / team * team / WARP;
    value = own[0];
    for (int warp = 1; warp < team / WARP; warp++) value = combine(value, own[warp]);
    __syncthreads(); /* before the next reduction overwrites them */
    return value;
}

template <class T, class Combine> TESS_DEVICE T block_reduce(T value, Combine combine) {
    return team_reduce(value, static_cast<int>(blockDim.x), combine);
}

} // namespace
#endif
