/* Tokens to experts and back. */
#include "dtensor/nn/cuda/rows.cuh"

#include "dtensor/nn/routing.h"

namespace {

__global__ void token_kernel(const tess_routing_args a) {
    for (int64_t token = grid_thread(); token < a.tokens; token += grid_threads()) {
        if (a.step == TESS_ROUTE_CHOOSE) {
            tess_route_choose(&a, token);
        } else {
            tess_route_differentiate(&a, token);
        }
    }
}

/* A block takes an expert, and each thread a stretch of the choices. */
__global__ void sort_kernel(const tess_routing_args a) {
    __shared__ int found[THREADS];
    const int64_t choices = a.tokens * a.top_k, stretch = ceil_div(choices, blockDim.x);
    const int64_t begin = threadIdx.x * stretch, end = least(begin + stretch, choices);
    for (int64_t e = blockIdx.x; e < a.experts; e += gridDim.x) {
        int earlier = 0, own = 0;
        for (int64_t i = begin; i < end; i++) {
            earlier += a.choices[i] < e;
            own += a.choices[i] == e;
        }
        found[threadIdx.x] = own;
        __syncthreads();
        int next = block_reduce(earlier, Sum{});
        for (unsigned thread = 0; thread < threadIdx.x; thread++) next += found[thread];
        for (int64_t i = begin; i < end; i++) {
            if (a.choices[i] == e) a.slots[i] = next++;
        }
        double sum = 0;
        for (int64_t token = threadIdx.x; a.pooled && token < a.tokens; token += blockDim.x) {
            sum += tess_probabilities_of(&a, token)[e];
        }
        sum = block_reduce(sum, Sum{});
        const int count = block_reduce(own, Sum{});
        if (threadIdx.x == 0) a.counts[e] = count;
        if (threadIdx.x == 0 && a.pooled) {
            a.pooled[e] += count;
            a.pooled[a.experts + e] += sum;
        }
        __syncthreads();
    }
}

__global__ void balance_kernel(const tess_routing_args a) {
    tess_route_balance(&a);
}

template <class T> __global__ void dispatch_kernel(const tess_routing_args a) {
    constexpr int N = PACK<T>;
    for_each_in_rows(a.tokens, ceil_div(a.width, N), [&](int64_t token, int64_t index) {
        const Piece piece = piece_at<N>(a.width, index);
        const uint4 bits = load_bits(row_of<T>(a.x, token), piece);
        for (int64_t j = token * a.top_k; j < (token + 1) * a.top_k; j++) {
            const float weight = a.weights ? a.weights[j] : 1;
            Floats<T> values = unpack<T>(bits);
#pragma unroll
            for (int i = 0; i < N; i++) values.at[i] *= weight;
            store_floats(row_of<T>(a.sorted, a.slots[j]), piece, values);
        }
    });
}

template <class T> __global__ void combine_kernel(const tess_routing_args a) {
    constexpr int N = PACK<T>;
    for_each_in_rows(a.tokens, ceil_div(a.width, N), [&](int64_t token, int64_t index) {
        const Piece piece = piece_at<N>(a.width, index);
        T *x = row_of<T>(a.x, token);
        Floats<T> sums = unpack<T>(a.add ? load_bits(x, piece) : uint4{});
        for (int64_t j = token * a.top_k; j < (token + 1) * a.top_k; j++) {
            const float weight = a.weights ? a.weights[j] : 1;
            const Floats<T> values = unpack<T>(load_bits(row_of<T>(a.sorted, a.slots[j]), piece));
#pragma unroll
            for (int i = 0; i < N; i++) sums.at[i] += weight * values.at[i];
        }
        store_floats(x, piece, sums);
    });
}

template <class T> __global__ void score_kernel(const tess_routing_args a) {
    for (int64_t row = blockIdx.x; row < a.tokens; row += gridDim.x) {
        const T *x = row_of<T>(a.x, row), *y = row_of<T>(a.sorted, row);
        float sum = 0;
        for (int64_t i = threadIdx.x; i < a.width; i += blockDim.x) {
            sum += widen(x[i]) * widen(y[i]);
        }
        sum = block_reduce(sum, Sum{});
        if (threadIdx.x == 0) a.scores[row] = sum;
    }
}

} // namespace

cudaError_t tess_cuda_launch_routing(const tess_cuda_queue *queue, const tess_routing_args *args) {
    const tess_routing_args &a = *args;
    return with_f32_or_bf16(a.dtype, [&](auto element) {
        using T = decltype(element);
        const int64_t packs = a.tokens * ceil_div(a.width, PACK<T>);
        switch (a.step) {
        case TESS_ROUTE_SORT:
            return launch_blocks(queue, a.experts, threads_for(a.tokens), sort_kernel, a);
        case TESS_ROUTE_BALANCE: return launch_blocks(queue, 1, 1, balance_kernel, a);
        case TESS_ROUTE_DISPATCH: return launch_items(queue, packs, dispatch_kernel<T>, a);
        case TESS_ROUTE_COMBINE: return launch_items(queue, packs, combine_kernel<T>, a);
        case TESS_ROUTE_SCORE:
            return launch_blocks(queue, a.tokens, threads_for(a.width / 4), score_kernel<T>, a);
        default: return launch_blocks(queue, ceil_div(a.tokens, WARP), WARP, token_kernel, a);
        }
    });
}
