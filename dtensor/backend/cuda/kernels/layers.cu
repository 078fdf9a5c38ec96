/* Embeddings and biases. */
#include "dtensor/backend/cuda/kernels/pack.cuh"

namespace {

/* The row of this shard that a token reads, or -1. */
TESS_DEVICE int64_t local_row(const tess_embedding_args &args, int64_t token) {
    const int64_t row = args.ids[token] - args.first_row;
    return row >= 0 && row < args.rows ? row : -1;
}

template <class T> TESS_DEVICE T *activations_of(const tess_embedding_args &args, int64_t token) {
    return static_cast<T *>(args.activations) + token * (args.width + args.padding);
}

template <class Table, class Activation>
__global__ void embedding_forward_kernel(const tess_embedding_args args) {
    constexpr int N = PACK<Table, Activation>;
    for_each_in_rows(args.tokens, pack_count<N>(args.width), [&](int64_t token, int64_t index) {
        Activation *out = activations_of<Activation>(args, token);
        const Piece piece = piece_of<N>(out, args.width, index);
        const int64_t row = local_row(args, token);
        if (row < 0) {
            store<N>(out, piece, Pack<Activation, N>{});
        } else {
            convert_piece(out, static_cast<const Table *>(args.table) + row * args.width, piece,
                          1.0F, false);
        }
    });
}

/* Backward sorts the tokens by id, and then sums each id's run in a fixed order. */
struct Sorted {
    int32_t token;
    int32_t begin, end; /* the run of its id, which is empty if that gets no gradient here */
};

constexpr int64_t MOST_SORTED = 16384;
static_assert(MOST_SORTED * sizeof(Sorted) <= TESS_CUDA_SCRATCH_BYTES, "they must fit the scratch");
constexpr int LONG_RUN = 32;

/* A warp finds one token's place by counting the tokens that go before it. */
__global__ void sort_tokens_kernel(const tess_embedding_args args, Sorted *sorted) {
    const int tokens = static_cast<int>(args.tokens);
    for (int64_t item = grid_thread(); item < args.tokens * WARP; item += grid_threads()) {
        const int token = static_cast<int>(item / WARP);
        const int32_t id = args.ids[token];
        int smaller = 0, earlier = 0, equal = 0;
#pragma unroll 4
        for (int other = static_cast<int>(item % WARP); other < tokens; other += WARP) {
            smaller += args.ids[other] < id;
            equal += args.ids[other] == id;
            earlier += args.ids[other] == id && other < token;
        }
        smaller = team_reduce(smaller, WARP, Sum{});
        earlier = team_reduce(earlier, WARP, Sum{});
        equal = team_reduce(equal, WARP, Sum{});
        if (local_row(args, token) < 0 || id == args.frozen - 1) equal = 0;
        if (item % WARP == 0) sorted[smaller + earlier] = {token, smaller, smaller + equal};
    }
}

/* The sum of every `step`th token of sorted[begin, end). */
template <int N, class Activation>
TESS_DEVICE Pack<float, N> sum_tokens(const tess_embedding_args &args, const Sorted *sorted,
                                      int begin, int end, int step, Piece piece) {
    Pack<float, N> sum = {};
    for (int at = begin; at < end; at += step) {
        const auto term = load<N>(activations_of<Activation>(args, sorted[at].token), piece);
#pragma unroll
        for (int i = 0; i < N; i++) sum.at[i] += widen(term.at[i]);
    }
    return sum;
}

template <class Table> TESS_DEVICE Table *table_row(const tess_embedding_args &args, int token) {
    return static_cast<Table *>(args.table) + local_row(args, token) * args.width;
}

/* A thread sums one pack of a short run. */
template <class Table, class Activation>
__global__ void add_short_runs_kernel(const tess_embedding_args args, const Sorted *sorted) {
    constexpr int N = PACK<Table, Activation>;
    for_each_in_rows(args.tokens, ceil_div(args.width, N), [&](int64_t at, int64_t index) {
        const Sorted run = sorted[at];
        if (at != run.begin || at == run.end || run.end - at >= LONG_RUN) return;
        const Piece piece = piece_at<N>(args.width, index);
        Table *row = table_row<Table>(args, run.token);
        Pack<Table, N> total = load<N>(row, piece);
        const auto sum = sum_tokens<N, Activation>(args, sorted, run.begin, run.end, 1, piece);
#pragma unroll
        for (int i = 0; i < N; i++) narrow(total.at[i], widen(total.at[i]) + sum.at[i]);
        store<N>(row, piece, total);
    });
}

/* A block sums a strip of columns: its threads stand STRIP_PACKS across and BANDS down. */
constexpr int STRIP_PACKS = 4;
constexpr int BANDS = THREADS / STRIP_PACKS;

/* result[column] (+)= the sum over the bands of sum_band(band, piece), for one strip. */
template <int N, class Result, class SumBand>
TESS_DEVICE void sum_strip(Result *result, int64_t columns, int64_t strip, bool accumulate,
                           SumBand sum_band) {
    constexpr int STRIP = STRIP_PACKS * N;
    __shared__ float band_sums[BANDS][STRIP + 1];
    const int band = static_cast<int>(threadIdx.x) / STRIP_PACKS;
    const int across = static_cast<int>(threadIdx.x) % STRIP_PACKS;
    const Pack<float, N> sums = sum_band(band, piece_at<N>(columns, strip * STRIP_PACKS + across));
#pragma unroll
    for (int i = 0; i < N; i++) band_sums[band][across * N + i] = sums.at[i];
    __syncthreads();
    const int64_t column = strip * STRIP + threadIdx.x;
    if (threadIdx.x < STRIP && column < columns) {
        float total = 0;
        for (int i = 0; i < BANDS; i++) total += band_sums[i][threadIdx.x];
        narrow(result[column], accumulate ? widen(result[column]) + total : total);
    }
    __syncthreads();
}

/* Every long run holds a multiple of LONG_RUN, and the first of those stands for it. */
template <class Table, class Activation>
__global__ void add_long_runs_kernel(const tess_embedding_args args, const Sorted *sorted) {
    constexpr int N = PACK<Activation>;
    const int64_t strips = ceil_div(args.width, STRIP_PACKS * N);
    for (int64_t task = blockIdx.x; task / strips * LONG_RUN < args.tokens; task += gridDim.x) {
        const int64_t at = task / strips * LONG_RUN;
        const Sorted run = sorted[at];
        if (run.end - run.begin < LONG_RUN || at - run.begin >= LONG_RUN) continue;
        sum_strip<N>(table_row<Table>(args, run.token), args.width, task % strips, true,
                     [&](int band, Piece piece) {
                         return sum_tokens<N, Activation>(args, sorted, run.begin + band, run.end,
                                                          BANDS, piece);
                     });
    }
}

template <class T> TESS_DEVICE T *matrix_row(const tess_bias_args &args, int64_t row) {
    return static_cast<T *>(args.matrix) + row * (args.columns + args.padding);
}

template <class Matrix, class Bias> __global__ void bias_forward_kernel(const tess_bias_args args) {
    constexpr int N = PACK<Matrix, Bias>;
    for_each_in_rows(args.rows, pack_count<N>(args.columns), [&](int64_t row, int64_t index) {
        Matrix *values = matrix_row<Matrix>(args, row);
        convert_piece(values, static_cast<const Bias *>(args.bias),
                      piece_of<N>(values, args.columns, index), 1.0F, true);
    });
}

/* Row i of the result is the sum of stripe i of the matrix's rows. */
template <class Matrix, class Bias>
__global__ void bias_backward_kernel(const tess_bias_args args, int64_t stripes) {
    constexpr int N = PACK<Matrix>;
    const int64_t strips = ceil_div(args.columns, STRIP_PACKS * N);
    for (int64_t task = blockIdx.x; task < stripes * strips; task += gridDim.x) {
        const int64_t stripe = task / strips;
        Bias *bias = static_cast<Bias *>(args.bias) + stripe * args.columns;
        sum_strip<N>(
            bias, args.columns, task % strips, args.accumulate, [&](int band, Piece piece) {
                Floats<Matrix> sums = {};
                for (int64_t row = stripe * BANDS + band; row < args.rows; row += stripes * BANDS) {
                    const auto values =
                        unpack<Matrix>(load_bits(matrix_row<Matrix>(args, row), piece));
#pragma unroll
                    for (int i = 0; i < N; i++) sums.at[i] += values.at[i];
                }
                return sums;
            });
    }
}

cudaError_t sum_rows(const tess_cuda_queue *queue, const tess_bias_args &args, int64_t stripes) {
    return with_types(args.matrix_dtype, args.bias_dtype, [&](auto matrix, auto bias) {
        using Matrix = decltype(matrix);
        const int64_t strips = ceil_div(args.columns, STRIP_PACKS * PACK<Matrix>);
        return launch_blocks(queue, stripes * strips, THREADS,
                             bias_backward_kernel<Matrix, decltype(bias)>, args, stripes);
    });
}

template <class Table, class Activation>
cudaError_t add_runs(const tess_cuda_queue *queue, const tess_embedding_args &args) {
    Sorted *sorted = static_cast<Sorted *>(queue->scratch);
    const int64_t packs = ceil_div(args.width, PACK<Table, Activation>);
    const int64_t strips = ceil_div(args.width, STRIP_PACKS * PACK<Activation>);
    TESS_LAUNCH_TRY(launch_items(queue, args.tokens * WARP, sort_tokens_kernel, args, sorted));
    TESS_LAUNCH_TRY(launch_items(queue, args.tokens * packs,
                                 add_short_runs_kernel<Table, Activation>, args, sorted));
    return launch_blocks(queue, args.tokens / LONG_RUN * strips, THREADS,
                         add_long_runs_kernel<Table, Activation>, args, sorted);
}

} // namespace

cudaError_t tess_cuda_launch_embedding_forward(const tess_cuda_queue *queue,
                                               const tess_embedding_args *args) {
    return with_types(args->table_dtype, args->activation_dtype, [&](auto table, auto activation) {
        using Table = decltype(table);
        using Activation = decltype(activation);
        const int64_t packs = pack_count<PACK<Table, Activation>>(args->width);
        return launch_items(queue, args->tokens * packs,
                            embedding_forward_kernel<Table, Activation>, *args);
    });
}

cudaError_t tess_cuda_launch_embedding_backward(const tess_cuda_queue *queue,
                                                const tess_embedding_args *args) {
    const int64_t row_bytes = (args->width + args->padding) *
                              static_cast<int64_t>(tess_dtype_bytes(args->activation_dtype));
    for (int64_t first = 0; first < args->tokens && args->width > 0; first += MOST_SORTED) {
        tess_embedding_args some = *args;
        some.tokens = least(MOST_SORTED, args->tokens - first);
        some.ids += first;
        some.activations = static_cast<char *>(args->activations) + first * row_bytes;
        TESS_LAUNCH_TRY(with_types(some.table_dtype, some.activation_dtype, [&](auto a, auto b) {
            return add_runs<decltype(a), decltype(b)>(queue, some);
        }));
    }
    return cudaSuccess;
}

cudaError_t tess_cuda_launch_bias_forward(const tess_cuda_queue *queue,
                                          const tess_bias_args *args) {
    return with_types(args->matrix_dtype, args->bias_dtype, [&](auto matrix, auto bias) {
        using Matrix = decltype(matrix);
        using Bias = decltype(bias);
        const int64_t packs = pack_count<PACK<Matrix, Bias>>(args->columns);
        return launch_items(queue, args->rows * packs, bias_forward_kernel<Matrix, Bias>, *args);
    });
}

cudaError_t tess_cuda_launch_bias_backward(const tess_cuda_queue *queue,
                                           const tess_bias_args *args) {
    /* A tall matrix has too few strips to fill the GPU, so its stripes are summed first. */
    const int64_t room = TESS_CUDA_SCRATCH_BYTES / sizeof(float) / (args->columns + 1);
    const int64_t stripes = least(room, args->rows / (8 * BANDS));
    if (stripes < 2) return sum_rows(queue, *args, 1);
    TESS_LAUNCH_TRY(sum_rows(queue,
                             {args->matrix, queue->scratch, args->matrix_dtype, TESS_F32,
                              args->rows, args->columns, false, args->padding},
                             stripes));
    return sum_rows(queue,
                    {queue->scratch, args->bias, TESS_F32, args->bias_dtype, stripes, args->columns,
                     args->accumulate, 0},
                    1);
}
