/* AdamW, norms and clipping over many tensors at once. A list of tensors travels in the kernel's
 * arguments, as many as fit in 4 KiB, so nothing has to be uploaded. Each tensor is cut into tiles,
 * and blocks stride over the tiles of the whole list. */
#include "dtensor/backend/cuda/kernels/pack.cuh"

#include <math.h>

namespace {

constexpr int N = PACK<float>;
constexpr int TILE_PACKS = 4 * THREADS;

template <class Item, int capacity> struct List {
    Item items[capacity];
    int64_t end_tile[capacity]; /* the tiles of items up to and including this one */
    int count;

    /* Takes the first of `available` items, and returns their tiles. */
    int64_t fill(const Item *from, int64_t available) {
        *this = {};
        count = static_cast<int>(least(available, capacity));
        int64_t tiles = 0;
        for (int i = 0; i < count; i++) {
            items[i] = from[i];
            tiles += ceil_div(pack_count<N>(from[i].numel), TILE_PACKS);
            end_tile[i] = tiles;
        }
        return tiles;
    }

    /* Calls visit(item index, first pack) for each of this block's tiles. */
    template <class Visit> TESS_DEVICE void for_each_tile(Visit visit) const {
        int item = 0;
        for (int64_t tile = blockIdx.x; tile < end_tile[count - 1]; tile += gridDim.x) {
            while (tile >= end_tile[item]) item++;
            visit(item, (tile - (item ? end_tile[item - 1] : 0)) * TILE_PACKS);
        }
    }
};

using AdamwList = List<tess_adamw_item, 35>;
using NormList = List<tess_norm_item, 160>;
static_assert(sizeof(AdamwList) <= 4000 && sizeof(NormList) <= 4000, "too large for a launch");

/* One item's factors for this step. */
struct AdamwFactors {
    float grad_scale, decay, beta2, one_minus_beta1, one_minus_beta2, step_size, root_correction,
        eps;
    bool skipped;
};

/* Advances the steps and does the f64 arithmetic, once for each item. */
__global__ void adamw_prepare_kernel(const __grid_constant__ AdamwList list,
                                     const float *grad_scale, AdamwFactors *all_factors) {
    if (static_cast<int>(threadIdx.x) >= list.count) return;
    const tess_adamw_item &item = list.items[threadIdx.x];
    AdamwFactors factors = {};
    factors.grad_scale = grad_scale ? *grad_scale : 1.0F;
    factors.skipped = isnan(factors.grad_scale) || (item.used && *item.used == 0);
    if (!factors.skipped) {
        const double step = static_cast<double>(++*item.step);
        factors.decay = static_cast<float>(1 - item.lr * item.weight_decay);
        factors.beta2 = static_cast<float>(item.beta2);
        factors.one_minus_beta1 = static_cast<float>(1 - item.beta1);
        factors.one_minus_beta2 = static_cast<float>(1 - item.beta2);
        factors.step_size = static_cast<float>(item.lr / (1 - pow(item.beta1, step)));
        factors.root_correction = static_cast<float>(sqrt(1 - pow(item.beta2, step)));
        factors.eps = static_cast<float>(item.eps);
    }
    all_factors[threadIdx.x] = factors;
}

TESS_DEVICE void adamw_piece(const tess_adamw_item &item, const AdamwFactors &factors,
                             Piece piece) {
    const Pack<float, N> grad = load<N>(item.grad, piece);
    Pack<float, N> param = load<N>(item.param, piece);
    Pack<float, N> mean = load<N>(item.exp_avg, piece);
    Pack<float, N> square = load<N>(item.exp_avg_sq, piece);
#pragma unroll
    for (int i = 0; i < N; i++) {
        const float g = grad.at[i] * factors.grad_scale;
        mean.at[i] += factors.one_minus_beta1 * (g - mean.at[i]);
        square.at[i] = square.at[i] * factors.beta2 + factors.one_minus_beta2 * g * g;
        const float denominator = sqrtf(square.at[i]) / factors.root_correction + factors.eps;
        param.at[i] = param.at[i] * factors.decay - factors.step_size * (mean.at[i] / denominator);
    }
    store<N>(item.param, piece, param);
    store<N>(item.exp_avg, piece, mean);
    store<N>(item.exp_avg_sq, piece, square);
    if (!item.bf16_copy) return;
    Pack<Bf16, N> copy;
#pragma unroll
    for (int i = 0; i < N; i++) narrow(copy.at[i], param.at[i]);
    store<N>(static_cast<Bf16 *>(item.bf16_copy), piece, copy);
}

__global__ void adamw_kernel(const __grid_constant__ AdamwList list,
                             const AdamwFactors *all_factors) {
    list.for_each_tile([&](int index, int64_t first_pack) {
        const tess_adamw_item &item = list.items[index];
        const AdamwFactors factors = all_factors[index];
        if (factors.skipped) return;
        for (unsigned i = threadIdx.x; i < TILE_PACKS; i += THREADS) {
            const Piece piece = piece_of<N>(item.param, item.numel, first_pack + i);
            if (piece.count > 0) adamw_piece(item, factors, piece);
        }
    });
}

template <class Dst, class X> __global__ void blend_kernel(const tess_blend_args args) {
    if ((args.grad_scale && isnan(*args.grad_scale)) || (args.used && *args.used == 0)) return;
    float factor = args.y_scale ? args.y_factor * *args.y_scale : args.y_factor;
    if (args.y_squares) {
        Bf16 norm;
        narrow(norm, static_cast<float>(sqrt(*args.y_squares)));
        factor /= widen(norm) < args.least_norm ? args.least_norm : widen(norm);
    }
    for (int64_t pack = grid_thread(); pack < pack_count<N>(args.numel); pack += grid_threads()) {
        const Piece piece = piece_of<N>(args.y, args.numel, pack);
        const Pack<X, N> x = load<N>(static_cast<const X *>(args.x), piece);
        const Pack<float, N> y = load<N>(args.y, piece);
        Pack<Dst, N> sum;
#pragma unroll
        for (int i = 0; i < N; i++) {
            narrow(sum.at[i], args.x_factor * widen(x.at[i]) + factor * y.at[i]);
        }
        store<N>(static_cast<Dst *>(args.dst), piece, sum);
    }
}

/* The norms: term(x) is what an element contributes, and Combine how terms add up. */
struct SquareNorm {
    using Combine = Sum;
    TESS_DEVICE double term(double x) const {
        return x * x;
    }
};

struct PowerNorm {
    using Combine = Sum;
    double p;
    TESS_DEVICE double term(double x) const {
        return p == 1 ? fabs(x) : pow(fabs(x), p);
    }
};

struct MaxNorm {
    using Combine = Max;
    TESS_DEVICE double term(double x) const {
        return isnan(x) ? INFINITY : fabs(x);
    }
};

template <class Norm>
__global__ void norm_kernel(const __grid_constant__ NormList list, Norm norm, double *partials) {
    const typename Norm::Combine combine{};
    double total = 0;
    list.for_each_tile([&](int index, int64_t first_pack) {
        const tess_norm_item &item = list.items[index];
#pragma unroll
        for (int round = 0; round < TILE_PACKS / THREADS; round++) {
            const int64_t pack = first_pack + round * THREADS + threadIdx.x;
            const Piece piece = piece_of<N>(item.data, item.numel, pack);
            if (piece.count <= 0) break;
            const Pack<float, N> values = load<N>(item.data, piece);
#pragma unroll
            for (int i = 0; i < N; i++) total = combine(total, norm.term(values.at[i]));
        }
    });
    total = block_reduce(total, combine);
    if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

template <class Combine>
__global__ void norm_finish_kernel(const double *partials, int64_t count, bool first, double *out) {
    const Combine combine{};
    double total = 0;
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) total = combine(total, partials[i]);
    total = block_reduce(total, combine);
    if (threadIdx.x == 0) *out = first ? total : combine(*out, total);
}

template <class Norm>
cudaError_t launch_norm(const tess_cuda_queue *queue, const tess_norm_args *args, Norm norm) {
    double *partials = static_cast<double *>(queue->scratch);
    const int64_t max_blocks = least(queue->max_blocks, TESS_CUDA_SCRATCH_BYTES / sizeof(double));
    NormList list;
    int64_t done = 0;
    do {
        const int64_t blocks = least(list.fill(args->items + done, args->count - done), max_blocks);
        TESS_LAUNCH_TRY(
            launch_blocks(queue, blocks, THREADS, norm_kernel<Norm>, list, norm, partials));
        TESS_LAUNCH_TRY(launch_blocks(queue, 1, threads_for(blocks),
                                      norm_finish_kernel<typename Norm::Combine>, partials, blocks,
                                      done == 0, args->total));
        done += list.count;
    } while (done < args->count);
    return cudaSuccess;
}

__global__ void clip_kernel(const tess_clip_args args) {
    const double total = *args.total;
    double root = total;
    if (!isinf(args.p)) root = args.p == 2 ? sqrt(total) : pow(total, 1 / args.p);
    const float norm = static_cast<float>(root);
    const double scale = args.max_norm == 0 ? 1 : fmin(1.0, args.max_norm / (root + 1e-6));
    *args.norm = norm;
    *args.scale = isfinite(norm) ? static_cast<float>(scale) : NAN;
}

} // namespace

cudaError_t tess_cuda_launch_adamw(const tess_cuda_queue *queue, const tess_adamw_args *args) {
    AdamwFactors *factors = static_cast<AdamwFactors *>(queue->scratch);
    AdamwList list;
    for (int64_t done = 0; done < args->count; done += list.count) {
        const int64_t tiles = list.fill(args->items + done, args->count - done);
        TESS_LAUNCH_TRY(launch_blocks(queue, 1, threads_for(list.count), adamw_prepare_kernel, list,
                                      args->grad_scale, factors));
        TESS_LAUNCH_TRY(launch_blocks(queue, tiles, THREADS, adamw_kernel, list, factors));
    }
    return cudaSuccess;
}

cudaError_t tess_cuda_launch_blend(const tess_cuda_queue *queue, const tess_blend_args *args) {
    return with_types(args->dst_dtype, args->x_dtype, [&](auto dst, auto x) {
        return launch_items(queue, pack_count<N>(args->numel),
                            blend_kernel<decltype(dst), decltype(x)>, *args);
    });
}

cudaError_t tess_cuda_launch_norm(const tess_cuda_queue *queue, const tess_norm_args *args) {
    if (args->p == 2) return launch_norm(queue, args, SquareNorm{});
    if (isinf(args->p)) return launch_norm(queue, args, MaxNorm{});
    return launch_norm(queue, args, PowerNorm{args->p});
}

cudaError_t tess_cuda_launch_clip(const tess_cuda_queue *queue, const tess_clip_args *args) {
    return launch_blocks(queue, 1, 1, clip_kernel, *args);
}
