/* A matrix product that sums each element's k terms in order, whatever the sizes and addresses. */
#include "dtensor/backend/cuda/kernels/pack.cuh"

#include <math.h>

namespace {

constexpr int TILE = 4;

TESS_HOST_DEVICE int64_t tiles_of(const tess_gemm &g) {
    return g.batch * ceil_div(g.m, TILE) * ceil_div(g.n, TILE);
}

template <class T>
TESS_DEVICE T &element(const tess_matrix &matrix, int64_t index, int64_t row, int64_t column) {
    const int64_t at =
        matrix.transposed ? column * matrix.row_stride + row : row * matrix.row_stride + column;
    return static_cast<T *>(matrix.data)[index * matrix.batch_stride + at];
}

/* A thread takes a tile of c. Past an edge it repeats the last row or column, and stores nothing.
 */
template <class In, class Out> __global__ void product_kernel(const tess_gemm g) {
    const int64_t across = ceil_div(g.n, TILE), down = ceil_div(g.m, TILE);
    for (int64_t tile = grid_thread(); tile < tiles_of(g); tile += grid_threads()) {
        const int64_t index = tile / across / down;
        const int64_t row = tile / across % down * TILE, column = tile % across * TILE;
        float sums[TILE][TILE] = {};
        for (int64_t k = 0; k < g.k; k++) {
            float a[TILE], b[TILE];
#pragma unroll
            for (int i = 0; i < TILE; i++) {
                a[i] = widen(element<In>(g.a, index, least(row + i, g.m - 1), k));
                b[i] = widen(element<In>(g.b, index, k, least(column + i, g.n - 1)));
            }
#pragma unroll
            for (int i = 0; i < TILE * TILE; i++) {
                sums[i / TILE][i % TILE] = fmaf(a[i / TILE], b[i % TILE], sums[i / TILE][i % TILE]);
            }
        }
#pragma unroll
        for (int i = 0; i < TILE * TILE; i++) {
            if (row + i / TILE >= g.m || column + i % TILE >= g.n) continue;
            Out &c = element<Out>(g.c, index, row + i / TILE, column + i % TILE);
            narrow(c, fmaf(g.alpha, sums[i / TILE][i % TILE], g.accumulate ? widen(c) : 0.0F));
        }
    }
}

} // namespace

cudaError_t tess_cuda_launch_ordered_gemm(const tess_cuda_queue *queue, const tess_gemm *args) {
    return with_type(args->a.dtype, [&](auto input) {
        using In = decltype(input);
        const auto kernel =
            args->c.dtype == TESS_F32 ? product_kernel<In, float> : product_kernel<In, In>;
        return launch_items(queue, tiles_of(*args), kernel, *args);
    });
}
