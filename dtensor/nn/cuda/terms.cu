/* The kernels of exact sums. Their additions round nothing, so atomics keep every bit. */
#include "dtensor/nn/cuda/rows.cuh"

namespace {

constexpr int64_t STRIPE_RUNS = 64;

__global__ void add_terms_kernel(const tess_nn_terms_args a) {
    for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
        const float *terms = row_of<float>(a.terms, row);
        double *sums = row_of<double>(a.sums, row);
        for (int64_t i = threadIdx.x; i < a.columns; i += blockDim.x) {
            sums[i] = (a.add ? sums[i] : 0) + tess_quantise(terms[i], a.quantum);
        }
    }
}

TESS_HOST_DEVICE int64_t items_of(const tess_nn_terms_args &a) {
    return ceil_div(a.rows * a.groups, STRIPE_RUNS) * a.columns;
}

/* A thread takes one column of a stripe of runs. */
template <class T> __global__ void sum_rows_kernel(const tess_nn_terms_args a) {
    for (int64_t item = grid_thread(); item < items_of(a); item += grid_threads()) {
        const int64_t column = item % a.columns, first = item / a.columns * STRIPE_RUNS;
        const int64_t end = least(first + STRIPE_RUNS, a.rows * a.groups);
        double sum = 0;
        for (int64_t run = first; run < end; run++) {
            const int64_t token = run / a.groups, at = run % a.groups * a.columns + column;
            const int64_t row = tess_row_of_sums(&a, token);
            if (row < 0) continue;
            float term = widen(*row_of<T>(a.terms, token, at));
            if (a.x.data) {
                term *=
                    (widen(*row_of<T>(a.x, token, at)) - a.stats[run].mean) * a.stats[run].scale;
            }
            sum += tess_quantise(term, a.quantum);
            if (!a.ids && run + 1 < end) continue;
            atomicAdd(row_of<double>(a.sums, row, column), sum);
            sum = 0;
        }
    }
}

__global__ void sum_squares_kernel(const tess_nn_squares_args a) {
    double sums[TESS_SQUARE_DIGITS] = {};
    for (int64_t i = grid_thread(); i < a.numel; i += grid_threads()) {
        const tess_square_digits digits = tess_digits_of_square(a.data[i]);
        sums[0] += digits.first;
        sums[1] += digits.second;
        sums[2] += digits.third;
        sums[3] += digits.fourth;
    }
    for (int i = 0; i < TESS_SQUARE_DIGITS; i++) {
        const double sum = block_reduce(sums[i], Sum{});
        if (threadIdx.x == 0) atomicAdd(a.sums + i, sum);
    }
}

} // namespace

cudaError_t tess_cuda_launch_add_terms(const tess_cuda_queue *queue,
                                       const tess_nn_terms_args *args) {
    return launch_blocks(queue, args->rows, threads_for(args->columns), add_terms_kernel, *args);
}

cudaError_t tess_cuda_launch_sum_rows(const tess_cuda_queue *queue,
                                      const tess_nn_terms_args *args) {
    return with_f32_or_bf16(args->dtype, [&](auto element) {
        return launch_items(queue, items_of(*args), sum_rows_kernel<decltype(element)>, *args);
    });
}

cudaError_t tess_cuda_launch_sum_squares(const tess_cuda_queue *queue,
                                         const tess_nn_squares_args *args) {
    return launch_items(queue, ceil_div(args->numel, 32), sum_squares_kernel, *args);
}
