/* Cross-entropy over a sharded vocabulary. A block takes a token at a time, and reads its logits
 * once for their statistics and once for their gradient. With one shard a single kernel does both,
 * and finds the row in the L2 cache the second time. */
#include "dtensor/backend/cuda/kernels/pack.cuh"

#include <math.h>

namespace {

/* How many packs a thread loads before it waits for the first. */
constexpr int IN_FLIGHT = 4;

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

/* The fast exponential errs by far less than a 16-bit logit does. */
template <class Logit> TESS_DEVICE float exp_for(float x) {
    if (sizeof(Logit) == sizeof(float)) return expf(x);
    return __expf(x);
}

template <class T>
TESS_DEVICE T *row_of(const tess_cross_entropy_args &args, T *rows, int64_t token) {
    return rows + token * (args.columns + args.padding);
}

/* Calls visit(piece, values) for this thread's packs of a row, which are cut at `anchor`. */
template <class Logit, class Visit>
TESS_DEVICE void for_each_pack(const Logit *logits, const Logit *anchor, int64_t columns,
                               bool from_end, Visit visit) {
    constexpr int N = PACK<Logit>;
    const int rounds = static_cast<int>(ceil_div(pack_count<N>(columns), IN_FLIGHT * blockDim.x));
    for (int round = 0; round < rounds; round++) {
        const int first = (from_end ? rounds - 1 - round : round) * IN_FLIGHT;
        const auto piece = [&](int i) {
            return piece_of<N>(anchor, columns, (first + i) * blockDim.x + threadIdx.x);
        };
        uint4 bits[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) bits[i] = load_bits(logits, piece(i));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (piece(i).count > 0) visit(piece(i), unpack<Logit>(bits[i]));
        }
    }
}

template <class Logit>
TESS_DEVICE tess_softmax_stats row_stats(const tess_cross_entropy_args &args, int64_t token) {
    constexpr int N = PACK<Logit>;
    const Logit *logits = row_of(args, static_cast<const Logit *>(args.logits), token);
    const int64_t column = args.targets[token] - args.first_column;
    /* Read before the reductions, after which another thread may overwrite it. */
    const float target = column >= 0 && column < args.columns ? widen(logits[column]) : 0.0F;
    float own_max = -INFINITY, own_sum = 0;
    for_each_pack(logits, logits, args.columns, false, [&](Piece piece, Floats<Logit> values) {
        float new_max = own_max;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i >= piece.count) values.at[i] = -INFINITY;
            new_max = fmaxf(new_max, values.at[i]);
        }
        const float base = new_max == -INFINITY ? 0.0F : new_max;
        own_sum *= exp_for<Logit>(own_max - base);
        own_max = new_max;
#pragma unroll
        for (int i = 0; i < N; i++) own_sum += exp_for<Logit>(values.at[i] - base);
    });
    const float max = block_reduce(own_max, Max{});
    const float sum = block_reduce(own_sum * relative_exp(own_max, max), Sum{});
    const tess_softmax_stats stats = {max, sum, target};
    if (threadIdx.x == 0) args.stats[args.shard * args.tokens + token] = stats;
    return stats;
}

template <class Logit>
__global__ void __launch_bounds__(MAX_THREADS)
    softmax_stats_kernel(const tess_cross_entropy_args args) {
    for (int64_t token = blockIdx.x; token < args.tokens; token += gridDim.x) {
        row_stats<Logit>(args, token);
    }
}

TESS_HOST_DEVICE bool in_one_kernel(const tess_cross_entropy_args &args) {
    return args.shards == 1 && args.grad;
}

TESS_DEVICE bool has_valid_target(const tess_cross_entropy_args &args, int64_t token) {
    return args.targets[token] >= 0 && args.targets[token] < args.vocabulary;
}

/* A token's statistics over the whole vocabulary. */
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
        double loss = static_cast<double>(all.max) - all.target + logf(all.sum);
        if (args.quantum != 0) loss = tess_quantise(token_weight(args) * loss, args.quantum);
        total += has_valid_target(args, token) ? loss : NAN;
    }
    total = block_reduce(total, Sum{}) * (args.quantum != 0 ? 1 : token_weight(args));
    if (threadIdx.x == 0) *args.loss = args.accumulate ? *args.loss + total : total;
}

template <class Logit>
__global__ void __launch_bounds__(MAX_THREADS)
    loss_gradient_kernel(const tess_cross_entropy_args args) {
    constexpr int N = PACK<Logit>;
    const float weight = static_cast<float>(args.grad_scale * token_weight(args));
    for (int64_t token = blockIdx.x; token < args.tokens; token += gridDim.x) {
        const Logit *logits = row_of(args, static_cast<const Logit *>(args.logits), token);
        Logit *grad = row_of(args, static_cast<Logit *>(args.grad), token);
        if (args.targets[token] == args.ignore_index) {
            for (int64_t i = threadIdx.x; i < pack_count<N>(args.columns); i += blockDim.x) {
                store<N>(grad, piece_of<N>(grad, args.columns, i), Pack<Logit, N>{});
            }
            continue;
        }
        const tess_softmax_stats all =
            in_one_kernel(args) ? row_stats<Logit>(args, token) : merge_shards(args, token);
        const float factor = has_valid_target(args, token) ? weight / all.sum : NAN;
        const int64_t target = args.targets[token] - args.first_column;
        for_each_pack(logits, grad, args.columns, true, [&](Piece piece, Floats<Logit> values) {
            const int hot = static_cast<int>(target - piece.first);
#pragma unroll
            for (int i = 0; i < N; i++) {
                const float term = exp_for<Logit>(values.at[i] - all.max);
                values.at[i] = factor * (i == hot ? term - all.sum : term);
            }
            store_floats(grad, piece, values);
        });
    }
}

/* A block is as large as its row allows, so that few rows compete for the cache. */
cudaError_t launch_rows(const tess_cuda_queue *queue, const tess_cross_entropy_args &args,
                        bool gradient) {
    return with_type(args.dtype, [&](auto logit) {
        using Logit = decltype(logit);
        const int64_t warps = 1 + args.columns / (2 * IN_FLIGHT * WARP * PACK<Logit>);
        return launch_blocks(queue, args.tokens, static_cast<int>(least(warps * WARP, MAX_THREADS)),
                             gradient ? loss_gradient_kernel<Logit> : softmax_stats_kernel<Logit>,
                             args);
    });
}

} // namespace

cudaError_t tess_cuda_launch_count_targets(const tess_cuda_queue *queue,
                                           const tess_count_args *args) {
    return launch_blocks(queue, 1, threads_for(args->tokens), count_targets_kernel, *args);
}

cudaError_t tess_cuda_launch_softmax_stats(const tess_cuda_queue *queue,
                                           const tess_cross_entropy_args *args) {
    return in_one_kernel(*args) ? cudaSuccess : launch_rows(queue, *args, false);
}

cudaError_t tess_cuda_launch_cross_entropy(const tess_cuda_queue *queue,
                                           const tess_cross_entropy_args *args) {
    if (args->grad) TESS_LAUNCH_TRY(launch_rows(queue, *args, true));
    return launch_blocks(queue, 1, threads_for(args->tokens), loss_kernel, *args);
}
