/* CUDA C++ for the host's compiler: qualifiers, vector types, intrinsics and launches. Only what
 * kernels of this project use is here, so a missing name is a compile error, not a wrong result. */
#ifndef TESS_TESTS_STANDIN_CUDA_RUNTIME_H
#define TESS_TESTS_STANDIN_CUDA_RUNTIME_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
#include <math.h>
#include <standin_harness.h>
#include <string.h>

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): these names are CUDA's.
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static /* blocks run one after another */

constexpr int warpSize = 32;

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_) {}
};

#define STANDIN_VECTORS(name, type)                                                                \
    struct alignas(2 * sizeof(type)) name##2 {                                                     \
        type x, y;                                                                                 \
    };                                                                                             \
    struct alignas(4 * sizeof(type)) name##4 {                                                     \
        type x, y, z, w;                                                                           \
    };                                                                                             \
    inline name##2 make_##name##2(type x, type y) {                                                \
        return {x, y};                                                                             \
    }                                                                                              \
    inline name##4 make_##name##4(type x, type y, type z, type w) {                                \
        return {x, y, z, w};                                                                       \
    }
STANDIN_VECTORS(float, float)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(uint, unsigned)

namespace standin {

template <class To, class From> To bit_cast(From from) {
    To to{};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

/* A source outside the caller's segment of `width` lanes gives the caller its own value. */
template <class T> T shuffle(unsigned mask, T value, int source, int width) {
    const int lane = standin_lane();
    const bool inside = source >= 0 && (source ^ lane) < width;
    return bit_cast<T>(
        standin_warp_exchange(mask, bit_cast<uint64_t>(value), inside ? source : lane));
}

template <class... T> struct values {
    template <class F, class... Done> auto apply(F f, const Done &...done) const {
        return f(done...);
    }
};
template <class First, class... Rest> struct values<First, Rest...> {
    First first;
    values<Rest...> rest;
    template <class F, class... Done> auto apply(F f, const Done &...done) const {
        return rest.apply(f, done..., first);
    }
};

inline values<> collect() {
    return {};
}
template <class First, class... Rest> values<First, Rest...> collect(First first, Rest... rest) {
    return {first, collect(rest...)};
}

template <class T> T convert(T value) {
    return value;
}

/* Padding may hold any old address, so only a compiler that can clear it gets this check. */
template <class T> void inspect([[maybe_unused]] T argument) {
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&argument);
    standin_refuse_host_pointers(&argument, sizeof argument);
#endif
}

} // namespace standin

inline void __syncthreads() {
    standin_block_barrier(false);
}
inline int __syncthreads_count(int predicate) {
    return standin_block_barrier(predicate != 0);
}
inline void __syncwarp(unsigned mask = ~0U) {
    standin_warp_ballot(mask, false);
}
inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return standin_warp_ballot(mask, predicate != 0);
}
template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return standin::shuffle(mask, value, (standin_lane() & -width) | (source & (width - 1)), width);
}
inline double atomicAdd(double *address, double value) {
    double old = *address, sum = old + value;
    while (!__atomic_compare_exchange(address, &old, &sum, false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
        sum = old + value;
    }
    return old;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
    return standin::shuffle(mask, value, standin_lane() ^ flip, width);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
    return standin::shuffle(mask, value, standin_lane() + delta, width);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
    return standin::shuffle(mask, value, standin_lane() - delta, width);
}

template <class T> T __ldg(const T *pointer) {
    return *pointer;
}
template <class T> T min(T a, T b) {
    return b < a ? b : a;
}
template <class T> T max(T a, T b) {
    return a < b ? b : a;
}
inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}
inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const uint64_t bytes = uint64_t{high} << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}
inline unsigned atomicMax(unsigned *address, unsigned value) {
    const unsigned old = *address;
    *address = max(old, value);
    return old;
}
inline unsigned __float_as_uint(float value) {
    return standin::bit_cast<unsigned>(value);
}
inline float __uint_as_float(unsigned bits) {
    return standin::bit_cast<float>(bits);
}
inline float rsqrtf(float value) {
    return 1 / sqrtf(value);
}
inline float __fdividef(float a, float b) {
    return a / b;
}
/* glibc declares these names but does not export them. */
#define __expf(value) expf(value)
#define __logf(value) logf(value)
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)

template <class T> cudaError_t cudaMalloc(T **pointer, size_t bytes) {
    return cudaMalloc(reinterpret_cast<void **>(pointer), bytes);
}
template <class T> cudaError_t cudaMallocHost(T **pointer, size_t bytes) {
    return cudaMallocHost(reinterpret_cast<void **>(pointer), bytes);
}

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
};

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Params...),
                               const Args &...args) {
    static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel takes at most 4 KiB of arguments");
    struct Call {
        void (*kernel)(Params...);
        standin::values<Params...> args;
    } call = {kernel, standin::collect(standin::convert<Params>(args)...)};
    standin_launch launch = {};
    launch.grid = {config->gridDim.x, config->gridDim.y, config->gridDim.z};
    launch.block = {config->blockDim.x, config->blockDim.y, config->blockDim.z};
    launch.shared_bytes = config->dynamicSmemBytes;
    launch.stream = config->stream;
    launch.thread = [](const void *copy) {
        static_cast<const Call *>(copy)->args.apply(static_cast<const Call *>(copy)->kernel);
    };
    launch.call = &call;
    launch.call_bytes = sizeof call;
    (standin::inspect<Params>(args), ...);
    return standin_launch_kernel(&launch);
}

/* Rewrite.cmake turns `kernel<<<config>>>(args)` into `kernel % chevrons(config)(args)`. */
namespace standin {

template <class... Args> struct bound_launch {
    cudaLaunchConfig_t config;
    values<Args...> args;
};

inline auto chevrons(dim3 grid, dim3 block, size_t shared_bytes = 0,
                     cudaStream_t stream = nullptr) {
    return [=](auto... args) {
        return bound_launch<decltype(args)...>{{grid, block, shared_bytes, stream},
                                               collect(args...)};
    };
}

template <class... Params, class... Args>
void operator%(void (*kernel)(Params...), const bound_launch<Args...> &launch) {
    launch.args.apply([&](auto... args) { cudaLaunchKernelEx(&launch.config, kernel, args...); });
}

} // namespace standin
#endif
#endif
