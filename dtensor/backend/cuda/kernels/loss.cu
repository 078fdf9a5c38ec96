/* Cross-entropy over a sharded vocabulary. A block takes a token at a time, so the logits are read
 * once for their statistics and once for their gradient. */
#include "dtensor/backend/cuda/kernels/pack.cuh"

#include <math.h>

namespace {

/* A thread should have a few packs of a row to make up for the block's reductions. */
template <class Logit> int threads_for_row(int64_t columns) {
    return threads_for(columns / (4 * PACK<Logit>));
}

__global__ void count_targets_kernel(const tess_count_args args) {
    double count = 0;
    for (int64_t token = threadIdx.x; token < args.tokens; token += blockDim.x) {
        count += args.targets[token] != args.ignore_index;
    }
    count = block_reduce(count, Sum{});
    if (threadIdx.x == 0) *args.count = args.accumulate ? *args.count + count : count;
}

/* exp(value - max), where both may be -infinity. */
TESS_DEVICE float relative_exp(float value, float max) {
    return value == -INFINITY ? 0.0F : expf(value - max);
}

template <class Logit> __global__ void softmax_stats_kernel(const tess_cross_entropy_args args) {
    constexpr int N = PACK<Logit>;
    for (int64_t token = blockIdx.x; token < args.tokens; token += gridDim.x) {
        const Logit *logits = static_cast<const Logit *>(args.logits) + token * args.columns;
        float own_max = -INFINITY;
        float own_sum = 0;
        for (int64_t index = threadIdx.x; index < pack_count<N>(args.columns);
             index += blockDim.x) {
            const Piece piece = piece_of<N>(logits, args.columns, index);
            const Pack<Logit, N> pack = load<N>(logits, piece);
            float values[N];
            float new_max = own_max;
#pragma unroll
            for (int i = 0; i < N; i++) {
                values[i] = i < piece.count ? widen(pack.at[i]) : -INFINITY;
                new_max = fmaxf(new_max, values[i]);
            }
            own_sum *= relative_exp(own_max, new_max);
            own_max = new_max;
#pragma unroll
            for (int i = 0; i < N; i++) own_sum += relative_exp(values[i], own_max);
        }
        const float max = block_reduce(own_max, Max{});
        const float sum = block_reduce(own_sum * relative_exp(own_max, max), Sum{});
        if (threadIdx.x != 0) continue;
        const int64_t column = args.targets[token] - args.first_column;
        const float target = column >= 0 && column < args.columns ? widen(logits[column]) : 0.0F;
        args.stats[args.shard * args.tokens + token] = {max, sum, target};
    }
}

/* A token's statistics over the whole vocabulary. The sum is NaN if its target is not in it. */
TESS_DEVICE tess_softmax_stats merge_shards(const tess_cross_entropy_args &args, int64_t token) {
    tess_softmax_stats all = {-INFINITY, 0, 0};
    for (int shard = 0; shard < args.shards; shard++) {
        all.max = fmaxf(all.max, args.stats[shard * args.tokens + token].max);
    }
    for (int shard = 0; shard < args.shards; shard++) {
        const tess_softmax_stats own = args.stats[shard * args.tokens + token];
        all.sum += own.sum * relative_exp(own.max, all.max);
        all.target += own.target;
    }
    if (args.targets[token] < 0 || args.targets[token] >= args.vocabulary) all.sum = NAN;
    return all;
}

TESS_DEVICE double token_weight(const tess_cross_entropy_args &args) {
    return *args.token_count == 0 ? 0 : 1 / *args.token_count;
}

__global__ void loss_kernel(const tess_cross_entropy_args args) {
    double total = 0;
    for (int64_t token = threadIdx.x; token < args.tokens; token += blockDim.x) {
        if (args.targets[token] == args.ignore_index) continue;
        const tess_softmax_stats all = merge_shards(args, token);
        total += static_cast<double>(all.max) - all.target + logf(all.sum);
    }
    total = block_reduce(total, Sum{}) * token_weight(args);
    if (threadIdx.x == 0) *args.loss = args.accumulate ? *args.loss + total : total;
}

template <class Logit> __global__ void loss_gradient_kernel(const tess_cross_entropy_args args) {
    constexpr int N = PACK<Logit>;
    const float weight = static_cast<float>(args.grad_scale * token_weight(args));
    for (int64_t token = blockIdx.x; token < args.tokens; token += gridDim.x) {
        const Logit *logits = static_cast<const Logit *>(args.logits) + token * args.columns;
        Logit *grad = static_cast<Logit *>(args.grad) + token * args.columns;
        const bool ignored = args.targets[token] == args.ignore_index;
        const int64_t target = args.targets[token] - args.first_column;
        const tess_softmax_stats all = merge_shards(args, token);
        const float inverse_sum = 1.0F / all.sum;
        for (int64_t index = threadIdx.x; index < pack_count<N>(args.columns);
             index += blockDim.x) {
            const Piece piece = piece_of<N>(grad, args.columns, index);
            Pack<Logit, N> pack = {};
            if (!ignored) {
                pack = load<N>(logits, piece);
#pragma unroll
                for (int i = 0; i < N; i++) {
                    const float softmax = expf(widen(pack.at[i]) - all.max) * inverse_sum;
                    narrow(pack.at[i],
                           weight * (piece.first + i == target ? softmax - 1 : softmax));
                }
            }
            store<N>(grad, piece, pack);
        }
    }
}

} // namespace

cudaError_t tess_cuda_launch_count_targets(const tess_cuda_queue *queue,
                                           const tess_count_args *args) {
    return launch_blocks(queue, 1, threads_for(args->tokens), count_targets_kernel, *args);
}

cudaError_t tess_cuda_launch_softmax_stats(const tess_cuda_queue *queue,
                                           const tess_cross_entropy_args *args) {
    return with_type(args->dtype, [&](auto logit) {
        using Logit = decltype(logit);
        return launch_blocks(queue, args->tokens, threads_for_row<Logit>(args->columns),
                             softmax_stats_kernel<Logit>, *args);
    });
}

cudaError_t tess_cuda_launch_cross_entropy(const tess_cuda_queue *queue,
                                           const tess_cross_entropy_args *args) {
    TESS_LAUNCH_TRY(launch_blocks(queue, 1, threads_for(args->tokens), loss_kernel, *args));
    if (!args->grad) return cudaSuccess;
    return with_type(args->dtype, [&](auto logit) {
        using Logit = decltype(logit);
        return launch_blocks(queue, args->tokens, threads_for_row<Logit>(args->columns),
                             loss_gradient_kernel<Logit>, *args);
    });
}
