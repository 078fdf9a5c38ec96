/* RMSNorm and LayerNorm. A team of threads takes a run: up to a warp in forward, which finds the
 * run in the cache for its later loops, and a thread for each pack in backward, which reads it
 * once. */
#include "dtensor/nn/cuda/rows.cuh"

namespace {

struct Run {
    int64_t index, token, column;
    int64_t width; /* 0 past the last run, where threads only keep their block company */
};

TESS_DEVICE Run run_at(const tess_nn_norm_args &a, int64_t index) {
    const int64_t token = a.groups == 1 ? index : index / a.groups;
    return {index, token, (index - token * a.groups) * a.width, token < a.tokens ? a.width : 0};
}

/* Zeros for a tensor that is absent. */
template <class T> TESS_DEVICE uint4 read(tess_pitched rows, const Run &run, Piece piece) {
    return rows.data ? load_bits(row_of<T>(rows, run.token, run.column), piece) : uint4{};
}

template <class T> TESS_DEVICE uint4 read(const void *parameter, Piece piece) {
    return parameter ? load_bits(static_cast<const T *>(parameter), piece) : uint4{};
}

template <class T>
TESS_DEVICE void write(tess_pitched rows, const Run &run, Piece piece, const Floats<T> &values) {
    store_floats(row_of<T>(rows, run.token, run.column), piece, values);
}

/* Calls visit(run) for each of the team's runs, and equally often in all teams of a block. */
template <class Visit>
TESS_DEVICE void for_each_run(const tess_nn_norm_args &a, int team, Visit visit) {
    const int64_t teams = blockDim.x / team, own = threadIdx.x / team, runs = a.tokens * a.groups;
    for (int64_t first = blockIdx.x * teams; first < runs; first += gridDim.x * teams) {
        visit(run_at(a, first + own));
    }
}

/* For a team that is a power of two. */
template <class T, class Visit>
TESS_DEVICE void for_each_piece(const Run &run, int team, Visit visit) {
    for (int64_t i = threadIdx.x & (team - 1); i * PACK<T> < run.width; i += team) {
        visit(piece_at<PACK<T>>(run.width, i));
    }
}

template <class T, class Term>
TESS_DEVICE float sum_over(const tess_nn_norm_args &a, const Run &run, int team, Term term) {
    constexpr int N = PACK<T>, IN_FLIGHT = 4;
    float sum = 0;
    for (int64_t at = threadIdx.x & (team - 1); at * N < run.width; at += IN_FLIGHT * team) {
        uint4 bits[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            bits[k] = read<T>(a.x, run, piece_at<N>(run.width, at + k * team));
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            const int count = piece_at<N>(run.width, at + k * team).count;
            const Floats<T> x = unpack<T>(bits[k]);
#pragma unroll
            for (int i = 0; i < N; i++) sum += i < count ? term(x.at[i]) : 0;
        }
    }
    return team_reduce(sum, team, Sum{});
}

template <class T>
TESS_DEVICE float squares_about(const tess_nn_norm_args &a, const Run &run, int team, float mean) {
    return sum_over<T>(a, run, team, [&](float x) { return (x - mean) * (x - mean); });
}

template <class T> __global__ void forward_kernel(const tess_nn_norm_args a, int team) {
    float most = 0;
    for_each_run(a, team, [&](const Run &run) {
        const float total = a.centred ? sum_over<T>(a, run, team, [](float x) { return x; }) : 0;
        const float mean = total / static_cast<float>(a.width);
        float squares = a.sums ? 0 : squares_about<T>(a, run, team, mean);
        if (run.width == 0) return;
        if (a.sums) squares = a.sums[run.index].weighted;
        const float scale = 1 / sqrtf(squares / static_cast<float>(a.whole_width) + a.eps);
        if ((threadIdx.x & (team - 1)) == 0) a.stats[run.index] = {mean, scale};
        for_each_piece<T>(run, team, [&](Piece piece) {
            const uint4 bits[] = {read<T>(a.x, run, piece), read<T>(a.weight, piece),
                                  read<T>(a.bias, piece), read<T>(a.residual, run, piece)};
            const Floats<T> x = unpack<T>(bits[0]), weight = unpack<T>(bits[1]),
                            bias = unpack<T>(bits[2]);
            Floats<T> y = unpack<T>(bits[3]);
#pragma unroll
            for (int i = 0; i < PACK<T>; i++) {
                y.at[i] += (x.at[i] - mean) * scale * (a.weight_offset + weight.at[i]) + bias.at[i];
            }
            if (a.copy.data) write<T>(a.copy, run, piece, x);
            write<T>(a.y, run, piece, y);
            if (a.absmax) track_absmax(most, y, piece.count);
        });
    });
    raise_absmax<T>(a.absmax, most);
}

/* Adds one pack's terms, with `weighted` not yet scaled. Past the piece's end, dy is 0. */
template <class T>
TESS_DEVICE void add_terms(tess_norm_sums &sums, const tess_nn_norm_args &a, float mean,
                           uint4 x_bits, uint4 dy_bits, uint4 weight_bits) {
    const Floats<T> x = unpack<T>(x_bits), dy = unpack<T>(dy_bits), weight = unpack<T>(weight_bits);
#pragma unroll
    for (int i = 0; i < PACK<T>; i++) {
        const float g = dy.at[i] * (a.weight_offset + weight.at[i]);
        sums.plain += g;
        sums.weighted += g * (x.at[i] - mean);
    }
}

template <class T> __global__ void sums_kernel(const tess_nn_norm_args a, int team) {
    for_each_run(a, team, [&](const Run &run) {
        tess_norm_sums sums = {};
        if (a.dy.data) {
            const tess_norm_stats stats = run.width ? a.stats[run.index] : tess_norm_stats{};
            for_each_piece<T>(run, team, [&](Piece piece) {
                add_terms<T>(sums, a, stats.mean, read<T>(a.x, run, piece),
                             read<T>(a.dy, run, piece), read<T>(a.weight, piece));
            });
            sums = {team_reduce(sums.plain, team, Sum{}),
                    team_reduce(sums.weighted, team, Sum{}) * stats.scale};
        } else {
            sums.weighted = a.share * squares_about<T>(a, run, team, 0);
        }
        if (run.token < a.tokens && (threadIdx.x & (team - 1)) == 0) a.sums[run.index] = sums;
    });
}

template <class T> struct Gradients { Floats<T> weight, bias; };

/* One pack of one run. `biased` covers a norm that is centred or has a bias. */
template <class T, bool biased>
TESS_DEVICE void backward_piece(const tess_nn_norm_args &a, const Run &run, int team, Piece piece,
                                uint4 weight_bits, Gradients<T> &grads, float &most) {
    const uint4 x_bits = read<T>(a.x, run, piece), dy_bits = read<T>(a.dy, run, piece);
    const uint4 residual_bits = read<T>(a.residual, run, piece);
    const tess_norm_stats stats = run.width ? a.stats[run.index] : tess_norm_stats{};
    const float mean = biased ? stats.mean : 0;
    tess_norm_sums sums = {};
    if (!a.sums) {
        add_terms<T>(sums, a, mean, x_bits, dy_bits, weight_bits);
        sums.weighted = team_reduce(sums.weighted, team, Sum{}) * stats.scale;
        if (biased) sums.plain = team_reduce(sums.plain, team, Sum{});
    }
    if (piece.count <= 0) return;
    if (a.sums) sums = a.sums[run.index];
    const float part = a.share / static_cast<float>(a.whole_width);
    const float shift = biased && a.centred ? sums.plain * part : 0, pull = sums.weighted * part;
    const Floats<T> x = unpack<T>(x_bits), dy = unpack<T>(dy_bits), weight = unpack<T>(weight_bits);
    Floats<T> dx = unpack<T>(residual_bits),
              y = unpack<T>(biased ? read<T>(a.bias, piece) : uint4{});
#pragma unroll
    for (int i = 0; i < PACK<T>; i++) {
        const float n = (x.at[i] - mean) * stats.scale, w = a.weight_offset + weight.at[i];
        dx.at[i] += stats.scale * (dy.at[i] * w - shift - n * pull);
        y.at[i] += n * w;
        grads.weight.at[i] += dy.at[i] * n;
        if (biased) grads.bias.at[i] += dy.at[i];
    }
    write<T>(a.dx, run, piece, dx);
    if (a.absmax) track_absmax(most, dx, piece.count);
    if (a.y.data) write<T>(a.y, run, piece, y);
}

/* Adds up the block's teams, and writes their stripe's row. */
template <class T>
TESS_DEVICE void write_stripe(float *row, Piece piece, int team, const Floats<T> &sums) {
    __shared__ float others[THREADS][PACK<T> + 1];
    const bool leads = static_cast<int>(threadIdx.x) < team;
#pragma unroll
    for (int i = 0; i < PACK<T>; i++) {
        if (!leads) others[threadIdx.x][i] = sums.at[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PACK<T>; i++) {
        if (!leads || i >= piece.count) continue;
        float total = sums.at[i];
        for (unsigned t = threadIdx.x + team; t < blockDim.x; t += team) total += others[t][i];
        row[piece.first + i] = total;
    }
    __syncthreads();
}

/* A block is a stripe of runs. A thread keeps its columns, and their gradients in registers. */
template <class T, bool biased>
__global__ void __launch_bounds__(MAX_THREADS)
    backward_kernel(const tess_nn_norm_args a, int team) {
    float *stripe = static_cast<float *>(a.workspace) + blockIdx.x * a.width;
    float most = 0;
    for (int64_t tile = 0; tile * PACK<T> < a.width; tile += team) {
        const Piece own = piece_at<PACK<T>>(a.width, tile + threadIdx.x % team);
        const uint4 weight_bits = read<T>(a.weight, own);
        Gradients<T> grads = {};
        for_each_run(a, team, [&](const Run &run) {
            const Piece piece = {own.first, run.width ? own.count : 0};
            backward_piece<T, biased>(a, run, team, piece, weight_bits, grads, most);
        });
        write_stripe<T>(stripe, own, team, grads.weight);
        if (biased && a.dbias) write_stripe<T>(stripe + gridDim.x * a.width, own, team, grads.bias);
    }
    raise_absmax<T>(a.absmax, most);
}

int small_team(int64_t packs) {
    int team = 1;
    while (team < packs && team < WARP) team *= 2;
    return team;
}

cudaError_t launch_runs(const tess_cuda_queue *queue, const tess_nn_norm_args &a, bool only_sums) {
    return with_f32_or_bf16(a.dtype, [&](auto element) {
        using T = decltype(element);
        const int team = small_team(ceil_div(a.width, 2 * PACK<T>));
        return launch_items(queue, a.tokens * a.groups * team,
                            only_sums ? sums_kernel<T> : forward_kernel<T>, a, team);
    });
}

template <class T> cudaError_t launch_backward(const tess_cuda_queue *queue, tess_nn_norm_args a) {
    const int64_t runs = a.tokens * a.groups, packs = ceil_div(a.width, PACK<T>);
    const int64_t tile_warps = ceil_div(ceil_div(packs, ceil_div(packs, MAX_THREADS)), WARP);
    const int team = packs <= WARP ? small_team(packs) : static_cast<int>(tile_warps) * WARP;
    const int threads =
        team < THREADS ? threads_for(runs ? runs * team : team) / team * team : team;
    /* A multiprocessor holds MAX_THREADS of these threads, and a second wave would be short. */
    const int64_t most_stripes = tess_norm_stripes(TESS_DEVICE_CUDA, runs);
    const int64_t wave = queue->multiprocessors * (MAX_THREADS / threads);
    const int64_t stripes = least(least(most_stripes, wave), ceil_div(runs * team, threads));
    float *partial = static_cast<float *>(a.workspace);
    if (packs > team && !a.sums) {
        a.sums = reinterpret_cast<tess_norm_sums *>(partial + 2 * most_stripes * a.width);
        TESS_LAUNCH_TRY(launch_runs(queue, a, true));
    }
    TESS_LAUNCH_TRY(launch_blocks(
        queue, stripes, threads,
        a.centred || a.bias ? backward_kernel<T, true> : backward_kernel<T, false>, a, team));
    tess_bias_args sum = {
        partial, a.dweight, TESS_F32, a.grad_dtype, stripes, a.width, a.accumulate_dweight, 0};
    TESS_LAUNCH_TRY(tess_cuda_launch_bias_backward(queue, &sum));
    sum.matrix = partial + stripes * a.width;
    sum.bias = a.dbias;
    sum.accumulate = a.accumulate_dbias;
    return a.dbias ? tess_cuda_launch_bias_backward(queue, &sum) : cudaSuccess;
}

} // namespace

cudaError_t tess_cuda_launch_nn_norm(const tess_cuda_queue *queue, const tess_nn_norm_args *args) {
    return args->width ? launch_runs(queue, *args, false) : cudaSuccess;
}

cudaError_t tess_cuda_launch_nn_norm_sums(const tess_cuda_queue *queue,
                                          const tess_nn_norm_args *args) {
    return launch_runs(queue, *args, true);
}

cudaError_t tess_cuda_launch_nn_norm_backward(const tess_cuda_queue *queue,
                                              const tess_nn_norm_args *args) {
    if (args->width == 0) return cudaSuccess;
    return with_f32_or_bf16(args->dtype, [&](auto element) {
        return launch_backward<decltype(element)>(queue, *args);
    });
}
