/* Embeddings and biases. */
#include "dtensor/backend/cuda/kernels/pack.cuh"

namespace {

/* The row of this shard that a token reads, or -1. */
TESS_DEVICE int64_t local_row(const tess_embedding_args &args, int64_t token) {
    const int64_t row = args.ids[token] - args.first_row;
    return row >= 0 && row < args.rows ? row : -1;
}

template <class Table, class Activation>
__global__ void embedding_forward_kernel(const tess_embedding_args args) {
    constexpr int N = PACK<Table, Activation>;
    for_each_in_rows(args.tokens, pack_count<N>(args.width), [&](int64_t token, int64_t index) {
        Activation *out = static_cast<Activation *>(args.activations) + token * args.width;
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

/* Deterministic without a sort or atomics: block b owns the rows that are b modulo the blocks. Each
 * of its warps reads all the ids, 32 at a time, and adds the matching tokens in their order. An
 * element of the table is thus always updated by one and the same thread. */
template <class Table, class Activation>
__global__ void embedding_backward_kernel(const tess_embedding_args args) {
    constexpr int N = PACK<Table, Activation>;
    for (int64_t first = 0; first < args.tokens; first += WARP) {
        const int64_t token = first + threadIdx.x % WARP;
        const int64_t row = token < args.tokens ? local_row(args, token) : -1;
        const bool owned = row >= 0 && static_cast<unsigned>(row) % gridDim.x == blockIdx.x;
        for (unsigned lanes = __ballot_sync(ALL_LANES, owned); lanes; lanes &= lanes - 1) {
            const int64_t match = first + __ffs(static_cast<int>(lanes)) - 1;
            Table *sum = static_cast<Table *>(args.table) + local_row(args, match) * args.width;
            const auto *term =
                static_cast<const Activation *>(args.activations) + match * args.width;
            for (int64_t i = threadIdx.x; i < pack_count<N>(args.width); i += blockDim.x) {
                convert_piece(sum, term, piece_of<N>(sum, args.width, i), 1.0F, true);
            }
        }
    }
}

template <class Matrix, class Bias> __global__ void bias_forward_kernel(const tess_bias_args args) {
    constexpr int N = PACK<Matrix, Bias>;
    for_each_in_rows(args.rows, pack_count<N>(args.columns), [&](int64_t row, int64_t index) {
        Matrix *values = static_cast<Matrix *>(args.matrix) + row * (args.columns + args.padding);
        convert_piece(values, static_cast<const Bias *>(args.bias),
                      piece_of<N>(values, args.columns, index), 1.0F, true);
    });
}

/* A block sums a strip of columns: its threads stand STRIP_PACKS across and BANDS down. */
constexpr int STRIP_PACKS = 4;
constexpr int BANDS = THREADS / STRIP_PACKS;

template <class Matrix, class Bias>
__global__ void bias_backward_kernel(const tess_bias_args args) {
    constexpr int N = PACK<Matrix>;
    constexpr int STRIP = STRIP_PACKS * N;
    __shared__ float band_sums[BANDS][STRIP + 1];
    const Matrix *matrix = static_cast<const Matrix *>(args.matrix);
    const int band = static_cast<int>(threadIdx.x) / STRIP_PACKS;
    const int across = static_cast<int>(threadIdx.x) % STRIP_PACKS * N;
    for (int64_t strip = blockIdx.x; strip * STRIP < args.columns; strip += gridDim.x) {
        const int64_t first = strip * STRIP + across;
        const Piece piece = {first, static_cast<int>(least(N, args.columns - first))};
        float sums[N] = {};
        for (int64_t row = band; row < args.rows; row += BANDS) {
            const Pack<Matrix, N> values =
                load<N>(matrix + row * (args.columns + args.padding), piece);
#pragma unroll
            for (int i = 0; i < N; i++) sums[i] += widen(values.at[i]);
        }
#pragma unroll
        for (int i = 0; i < N; i++) band_sums[band][across + i] = sums[i];
        __syncthreads();

        const int64_t column = strip * STRIP + threadIdx.x;
        if (threadIdx.x < STRIP && column < args.columns) {
            float total = 0;
            for (int i = 0; i < BANDS; i++) total += band_sums[i][threadIdx.x];
            Bias &bias = static_cast<Bias *>(args.bias)[column];
            narrow(bias, args.accumulate ? widen(bias) + total : total);
        }
        __syncthreads();
    }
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
    /* Every block reads every id, so launch only about as many as run at once. */
    const int64_t blocks = least(least(args->rows, args->tokens), ceil_div(queue->max_blocks, 8));
    return with_types(args->table_dtype, args->activation_dtype, [&](auto table, auto activation) {
        using Table = decltype(table);
        using Activation = decltype(activation);
        const int threads = threads_for(args->width / PACK<Table, Activation>);
        return launch_blocks(queue, blocks, threads, embedding_backward_kernel<Table, Activation>,
                             *args);
    });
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
    return with_types(args->matrix_dtype, args->bias_dtype, [&](auto matrix, auto bias) {
        using Matrix = decltype(matrix);
        const int64_t strips = ceil_div(args->columns, STRIP_PACKS * PACK<Matrix>);
        return launch_blocks(queue, strips, THREADS, bias_backward_kernel<Matrix, decltype(bias)>,
                             *args);
    });
}
