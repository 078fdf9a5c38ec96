/* To 8-bit floats and back. */
#include "dtensor/backend/cuda/kernels/absmax.cuh"
#include "dtensor/core/float8.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace {

constexpr int SIDE = 8; /* of the square that a thread transposes, and the codes in a uint2 */
constexpr int TILE = 128;
constexpr int IN_FLIGHT = 4;

template <class T> TESS_DEVICE const T *source_row(const tess_float8_args &a, int64_t row) {
    return static_cast<const T *>(a.src) + row * a.src_stride;
}

/* SIDE elements as they were loaded. */
template <class T> struct Run { uint4 bits[sizeof(T) / 2]; };
template <> struct Run<uint8_t> { uint2 bits; };

template <class T> TESS_DEVICE Run<T> load_run(const T *row, Piece piece) {
    Run<T> run;
#pragma unroll
    for (int i = 0; i < SIDE; i += PACK<T>) {
        const int count = static_cast<int>(least(PACK<T>, piece.count - i));
        run.bits[i / PACK<T>] = load_bits(row, {piece.first + i, count});
    }
    return run;
}

TESS_DEVICE Run<uint8_t> load_run(const uint8_t *row, Piece piece) {
    Run<uint8_t> run;
    const Pack<uint8_t, SIDE> codes = load<SIDE>(row, piece);
    memcpy(&run, &codes, sizeof run);
    return run;
}

template <class T> TESS_DEVICE Pack<float, SIDE> floats_of(const Run<T> &run) {
    Pack<T, SIDE> pack;
    Pack<float, SIDE> values;
    memcpy(&pack, &run, sizeof pack);
#pragma unroll
    for (int i = 0; i < SIDE; i++) values.at[i] = widen(pack.at[i]);
    return values;
}

template <tess_dtype dtype> TESS_DEVICE unsigned code_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE,
                                    dtype == TESS_F8_E4M3 ? __NV_E4M3 : __NV_E5M2);
#else
    return tess_float8_code(first, dtype) | unsigned{tess_float8_code(second, dtype)} << 8;
#endif
}

template <tess_dtype dtype, class T> TESS_DEVICE uint2 codes_of(const Run<T> &run, float inverse) {
    const Pack<float, SIDE> values = floats_of(run);
    unsigned pairs[SIDE / 2];
#pragma unroll
    for (int i = 0; i < SIDE; i += 2) {
        pairs[i / 2] = code_pair<dtype>(values.at[i] * inverse, values.at[i + 1] * inverse);
    }
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

template <tess_dtype dtype> TESS_DEVICE uint2 codes_of(const Run<uint8_t> &run, float /*inverse*/) {
    return run.bits;
}

TESS_DEVICE void store_codes(const tess_float8_args &a, int64_t row, Piece piece, uint2 bits) {
    uint8_t *to = static_cast<uint8_t *>(a.dst) + row * a.dst_stride;
    if (moves_whole<SIDE>(to, piece)) {
        *reinterpret_cast<uint2 *>(to + piece.first) = bits;
        return;
    }
    const uint64_t codes = uint64_t{bits.y} << 32 | bits.x;
    for (int i = 0; i < piece.count; i++)
        to[piece.first + i] = static_cast<uint8_t>(codes >> 8 * i);
}

template <tess_dtype dtype> TESS_DEVICE float inverse_scale(const tess_float8_args &a) {
    const float scale = tess_float8_scale(*a.absmax, dtype);
    if (a.scale && grid_thread() == 0) *a.scale = scale;
    return 1 / scale;
}

/* Calls visit(row, piece, run) for this thread's runs. A warp loads several before it uses one. */
template <class T, class Visit>
TESS_DEVICE void for_each_run(const tess_float8_args &a, Visit visit) {
    const int64_t spans = ceil_div(a.width, SIDE * WARP * IN_FLIGHT);
    for (int64_t warp = grid_thread() / WARP; warp < a.rows * spans;
         warp += grid_threads() / WARP) {
        const int64_t row = warp / spans;
        const int64_t first = (warp - row * spans) * WARP * IN_FLIGHT + threadIdx.x % WARP;
        Run<T> runs[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            runs[i] = load_run(source_row<T>(a, row), piece_at<SIDE>(a.width, first + i * WARP));
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            visit(row, piece_at<SIDE>(a.width, first + i * WARP), runs[i]);
        }
    }
}

int64_t run_threads(const tess_float8_args &a) {
    return a.rows * ceil_div(a.width, SIDE * WARP * IN_FLIGHT) * WARP;
}

template <class T> __global__ void absmax_kernel(const tess_float8_args a) {
    float most = 0;
    for_each_run<T>(a,
                    [&](int64_t, Piece, const Run<T> &run) { track_absmax(most, floats_of(run)); });
    raise_absmax<T>(a.absmax, most);
}

template <class T, tess_dtype dtype> __global__ void quantize_kernel(const tess_float8_args a) {
    const float inverse = inverse_scale<dtype>(a);
    for_each_run<T>(a, [&](int64_t row, Piece piece, const Run<T> &run) {
        store_codes(a, row, piece, codes_of<dtype>(run, inverse));
    });
}

/* Byte `index` of each of four words. */
TESS_DEVICE unsigned gather_bytes(unsigned a, unsigned b, unsigned c, unsigned d, int index) {
    const unsigned pick = index < 2 ? 0x5140 : 0x7362;
    return __byte_perm(__byte_perm(a, b, pick), __byte_perm(c, d, pick),
                       index % 2 ? 0x7632 : 0x5410);
}

/* A thread transposes a square in its registers. A warp has 4 squares down and 8 across, so that it
 * reads and writes whole sectors in both layouts, and a block has a TILE. */
template <class T, tess_dtype dtype>
__global__ void __launch_bounds__(THREADS) quantize_both_kernel(const tess_float8_args a) {
    const float inverse = inverse_scale<dtype>(a);
    const int64_t across = ceil_div(a.width, TILE), tiles = across * ceil_div(a.rows, TILE);
    const int64_t stride = ceil_div(a.rows, TESS_FLOAT8_ROW_BYTES) * TESS_FLOAT8_ROW_BYTES;
    const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const int64_t top = tile / across * TILE + (warp / 2 * 4 + lane / 8) * SIDE;
        const Piece piece =
            piece_at<SIDE>(a.width, tile % across * (TILE / SIDE) + warp % 2 * 8 + lane % 8);
        Run<T> runs[SIDE];
        uint2 codes[SIDE];
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            const int count = top + i < a.rows ? piece.count : 0;
            runs[i] = load_run(source_row<T>(a, top + i), {piece.first, count});
        }
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            codes[i] = top + i < a.rows ? codes_of<dtype>(runs[i], inverse) : uint2{};
            if (a.dst && top + i < a.rows) store_codes(a, top + i, piece, codes[i]);
        }
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            if (i >= piece.count || top >= stride) continue;
            const auto word = [&](int row) { return i < 4 ? codes[row].x : codes[row].y; };
            *reinterpret_cast<uint2 *>(a.transposed + (piece.first + i) * stride + top) = {
                gather_bytes(word(0), word(1), word(2), word(3), i % 4),
                gather_bytes(word(4), word(5), word(6), word(7), i % 4)};
        }
    }
}

__global__ void dequantize_kernel(const tess_float8_args a) {
    const float scale = *a.scale;
    for_each_run<uint8_t>(a, [&](int64_t row, Piece piece, const Run<uint8_t> &run) {
        Floats<Bf16> values;
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            const unsigned word = i < 4 ? run.bits.x : run.bits.y;
            values.at[i] =
                scale * tess_float8_value(static_cast<uint8_t>(word >> i % 4 * 8), a.src_dtype);
        }
        store_floats(static_cast<Bf16 *>(a.dst) + row * a.dst_stride, piece, values);
    });
}

/* One block runs even for no elements, to write the scale. */
template <class T, tess_dtype dtype>
cudaError_t launch_quantize(const tess_cuda_queue *queue, tess_float8_args a) {
    if (!a.dst && !a.transposed) a.rows = 0;
    if (a.rows == 0 || a.width == 0 || !a.transposed) {
        return launch_items(queue, run_threads(a) + 1, quantize_kernel<T, dtype>, a);
    }
    return launch_blocks(queue, ceil_div(a.rows, TILE) * ceil_div(a.width, TILE), THREADS,
                         quantize_both_kernel<T, dtype>, a);
}

template <tess_dtype dtype>
cudaError_t launch_quantize_to(const tess_cuda_queue *queue, const tess_float8_args &a) {
    if (a.src_dtype == TESS_F32) return launch_quantize<float, dtype>(queue, a);
    if (a.src_dtype == TESS_BF16) return launch_quantize<Bf16, dtype>(queue, a);
    return launch_quantize<uint8_t, dtype>(queue, a);
}

} // namespace

cudaError_t tess_cuda_launch_absmax(const tess_cuda_queue *queue, const tess_float8_args *args) {
    return launch_items(queue, run_threads(*args),
                        args->src_dtype == TESS_F32 ? absmax_kernel<float> : absmax_kernel<Bf16>,
                        *args);
}

cudaError_t tess_cuda_launch_quantize(const tess_cuda_queue *queue, const tess_float8_args *args) {
    return args->dtype == TESS_F8_E4M3 ? launch_quantize_to<TESS_F8_E4M3>(queue, *args)
                                       : launch_quantize_to<TESS_F8_E5M2>(queue, *args);
}

cudaError_t tess_cuda_launch_dequantize(const tess_cuda_queue *queue,
                                        const tess_float8_args *args) {
    return launch_items(queue, run_threads(*args), dequantize_kernel, *args);
}
