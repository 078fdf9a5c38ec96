/* Wide loads, warp reductions and launches, for the trainer's kernels. */
#ifndef LLAMA_CUDA_DEVICE_CUH
#define LLAMA_CUDA_DEVICE_CUH

#include "launchers.h"

#include <cuda_bf16.h>
#include <cuda_runtime.h>

using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr int BLOCK = 128;

__device__ __forceinline__ float widen(float x) {
    return x;
}

__device__ __forceinline__ float widen(bf16 x) {
    return __bfloat162float(x);
}

template <class T> __device__ __forceinline__ T narrow(float x) {
    if constexpr (sizeof(T) == sizeof(float)) {
        return x;
    } else {
        return __float2bfloat16(x);
    }
}

/* N neighbouring elements as they lie in memory, aligned for the widest loads that can move them.
 */
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Stored {
    T items[N];
};

/* The same in registers. */
template <int N> struct Floats {
    float items[N];
    __device__ __forceinline__ float &operator[](int i) {
        return items[i];
    }
    __device__ __forceinline__ float operator[](int i) const {
        return items[i];
    }
};

template <class T, int N> __device__ __forceinline__ Floats<N> load(const void *base, int64_t at) {
    const Stored<T, N> stored =
        *reinterpret_cast<const Stored<T, N> *>(static_cast<const T *>(base) + at);
    Floats<N> values;
    for (int i = 0; i < N; i++) values[i] = widen(stored.items[i]);
    return values;
}

template <class T, int N>
__device__ __forceinline__ void store(void *base, int64_t at, const Floats<N> &values) {
    Stored<T, N> stored;
    for (int i = 0; i < N; i++) stored.items[i] = narrow<T>(values[i]);
    *reinterpret_cast<Stored<T, N> *>(static_cast<T *>(base) + at) = stored;
}

__device__ __forceinline__ float warp_sum(float value) {
    for (int flip = WARP / 2; flip > 0; flip /= 2) value += __shfl_xor_sync(~0U, value, flip);
    return value;
}

__device__ __forceinline__ float warp_max(float value) {
    for (int flip = WARP / 2; flip > 0; flip /= 2) {
        value = fmaxf(value, __shfl_xor_sync(~0U, value, flip));
    }
    return value;
}

__device__ __forceinline__ int64_t thread_index() {
    return static_cast<int64_t>(blockIdx.x) * BLOCK + threadIdx.x;
}

/* Kernels that give each row a warp. A whole warp returns together, so shuffles stay complete. */
__device__ __forceinline__ int64_t warp_index() {
    return thread_index() / WARP;
}

__device__ __forceinline__ int64_t lane() {
    return threadIdx.x % WARP;
}

/* Runs at least `threads` threads of the kernel, which must send the surplus ones home. */
template <class Args>
tess_status launch(tess_stream *stream, void (*kernel)(Args), int64_t threads, const Args &args) {
    const int64_t blocks = (threads + BLOCK - 1) / BLOCK;
    if (blocks == 0) return TESS_OK;
    if (blocks > INT32_MAX)
        return tess_error_set(TESS_ERR_UNSUPPORTED, "a kernel's grid is too large");
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(BLOCK);
    config.stream = static_cast<cudaStream_t>(tess_stream_native(stream));
    const cudaError_t error = cudaLaunchKernelEx(&config, kernel, args);
    if (error == cudaSuccess) return TESS_OK;
    return tess_error_set(TESS_ERR_DEVICE, "cannot launch a kernel: %s", cudaGetErrorString(error));
}

/* An element type, and how many elements a thread moves at once. */
template <class T, int N> struct Access {
    using Type = T;
    static constexpr int width = N;
};

/* Calls `body` with the Access for `dtype`: 16 bytes wide if runs of `run_numel` elements at all
 * the pointers allow it, and else one element. */
template <class Body, class... Pointers>
tess_status with_access(tess_dtype dtype, int64_t run_numel, Body body, Pointers... pointers) {
    const bool aligned = ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
    if (dtype == TESS_BF16) {
        return aligned && run_numel % 8 == 0 ? body(Access<bf16, 8>()) : body(Access<bf16, 1>());
    }
    return aligned && run_numel % 4 == 0 ? body(Access<float, 4>()) : body(Access<float, 1>());
}

#endif
