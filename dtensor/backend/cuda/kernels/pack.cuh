/* Wide loads and stores of buffers that are aligned only to their element.
 *
 * A run of elements is cut into packs at the aligned addresses of one buffer, so its first and last
 * packs may be short. A whole pack at an aligned address moves in one instruction; any other, as in
 * a second buffer that is offset differently, moves element by element. */
#ifndef TESS_DTENSOR_BACKEND_CUDA_KERNELS_PACK_CUH
#define TESS_DTENSOR_BACKEND_CUDA_KERNELS_PACK_CUH

#include "dtensor/backend/cuda/kernels/grid.cuh"
#include "dtensor/core/scalar.h"

namespace {

struct Bf16 {
    uint16_t bits;
};

struct F16 {
    uint16_t bits;
};

TESS_DEVICE float widen(float value) {
    return value;
}

TESS_DEVICE float widen(Bf16 value) {
    return tess_bf16_to_f32(value.bits);
}

TESS_DEVICE float widen(F16 value) {
    return tess_f16_to_f32(value.bits);
}

TESS_DEVICE void narrow(float &to, float value) {
    to = value;
}

TESS_DEVICE void narrow(Bf16 &to, float value) {
    to.bits = tess_f32_to_bf16(value);
}

TESS_DEVICE void narrow(F16 &to, float value) {
    to.bits = tess_f32_to_f16(value);
}

inline bool is_compute_type(tess_dtype dtype) {
    return dtype == TESS_F32 || dtype == TESS_BF16 || dtype == TESS_F16;
}

/* Calls `launch` with a value of the C++ type of each compute type. */
template <class Launch> cudaError_t with_type(tess_dtype dtype, Launch launch) {
    if (dtype == TESS_F32) return launch(float{});
    return dtype == TESS_BF16 ? launch(Bf16{}) : launch(F16{});
}

template <class Launch> cudaError_t with_types(tess_dtype first, tess_dtype second, Launch launch) {
    return with_type(
        first, [&](auto a) { return with_type(second, [&](auto b) { return launch(a, b); }); });
}

/* The elements in a pack, so that the wider of two types moves 16 bytes at a time. */
template <class A, class B = A>
constexpr int PACK = static_cast<int>(16 / (sizeof(A) > sizeof(B) ? sizeof(A) : sizeof(B)));

template <class T, int N> struct Pack { T at[N]; };

/* The type that the compiler moves in one instruction. */
template <int bytes> struct Wide;
template <> struct Wide<8> { using type = uint2; };
template <> struct Wide<16> { using type = uint4; };

/* Elements [first, first + count) of a run; `count` is at most a pack's, and may be 0 or less. */
struct Piece {
    int64_t first;
    int count;
};

/* How many packs cover a run of `numel` elements wherever it starts. */
template <int N> TESS_HOST_DEVICE int64_t pack_count(int64_t numel) {
    return numel == 0 ? 0 : ceil_div(numel + N - 1, N);
}

/* Pack `index` of the run of `numel` elements at `anchor`. */
template <int N, class T>
TESS_DEVICE Piece piece_of(const T *anchor, int64_t numel, int64_t index) {
    const int64_t skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(anchor) / sizeof(T) % N);
    const int64_t first = index == 0 ? 0 : index * N - skew;
    return {first, static_cast<int>(least(index * N - skew + N, numel) - first)};
}

template <int N, class T> TESS_DEVICE bool moves_whole(const T *data, Piece piece) {
    return piece.count == N &&
           reinterpret_cast<uintptr_t>(data + piece.first) % (N * sizeof(T)) == 0;
}

/* Elements past the piece's count are zero. */
template <int N, class T> TESS_DEVICE Pack<T, N> load(const T *data, Piece piece) {
    using Bits = typename Wide<N * sizeof(T)>::type;
    Pack<T, N> pack = {};
    if (moves_whole<N>(data, piece)) {
        const Bits bits = *reinterpret_cast<const Bits *>(data + piece.first);
        memcpy(&pack, &bits, sizeof bits);
        return pack;
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (i < piece.count) pack.at[i] = data[piece.first + i];
    }
    return pack;
}

template <int N, class T> TESS_DEVICE void store(T *data, Piece piece, const Pack<T, N> &pack) {
    using Bits = typename Wide<N * sizeof(T)>::type;
    if (moves_whole<N>(data, piece)) {
        Bits bits;
        memcpy(&bits, &pack, sizeof bits);
        *reinterpret_cast<Bits *>(data + piece.first) = bits;
        return;
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (i < piece.count) data[piece.first + i] = pack.at[i];
    }
}

/* For kernels that compute much on each pack. It stays 16 bytes until it is unpacked, so that a
 * thread has all its loads in flight before it waits for the first. */
template <class T> TESS_DEVICE uint4 load_bits(const T *data, Piece piece) {
    if (moves_whole<PACK<T>>(data, piece)) {
        return *reinterpret_cast<const uint4 *>(data + piece.first);
    }
    uint4 bits;
    const Pack<T, PACK<T>> pack = load<PACK<T>>(data, piece);
    memcpy(&bits, &pack, sizeof bits);
    return bits;
}

template <class T> using Floats = Pack<float, PACK<T>>;

template <class T> TESS_DEVICE Floats<T> unpack(uint4 bits) {
    Pack<T, PACK<T>> pack;
    Floats<T> values;
    memcpy(&pack, &bits, sizeof bits);
#pragma unroll
    for (int i = 0; i < PACK<T>; i++) values.at[i] = widen(pack.at[i]);
    return values;
}

/* Like narrow, but for the bits of a NaN. */
template <class T> TESS_DEVICE void narrow_pair(T *to, float first, float second) {
    narrow(to[0], first);
    narrow(to[1], second);
}

#if __CUDA_ARCH__ >= 800
template <> TESS_DEVICE void narrow_pair(Bf16 *to, float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    memcpy(to, &pair, sizeof pair);
}
#endif

template <class T> TESS_DEVICE void store_floats(T *data, Piece piece, const Floats<T> &values) {
    Pack<T, PACK<T>> pack;
#pragma unroll
    for (int i = 0; i < PACK<T>; i += 2) narrow_pair(pack.at + i, values.at[i], values.at[i + 1]);
    store<PACK<T>>(data, piece, pack);
}

/* Pack `index` of a row of `width` elements, counted from the row's start. */
template <int N> TESS_DEVICE Piece piece_at(int64_t width, int64_t index) {
    return {index * N, static_cast<int>(least(N, width - index * N))};
}

/* dst (+)= factor * src over one piece. A factor of 1 is not applied, which keeps a NaN's bits. */
template <class Dst, class Src>
TESS_DEVICE void convert_piece(Dst *dst, const Src *src, Piece piece, float factor,
                               bool accumulate) {
    constexpr int N = PACK<Dst, Src>;
    const Pack<Src, N> in = load<N>(src, piece);
    Pack<Dst, N> out = {};
    if (accumulate) out = load<N>(dst, piece);
#pragma unroll
    for (int i = 0; i < N; i++) {
        const float value = factor == 1.0F ? widen(in.at[i]) : factor * widen(in.at[i]);
        narrow(out.at[i], accumulate ? widen(out.at[i]) + value : value);
    }
    store<N>(dst, piece, out);
}

/* Calls visit(row, index) for this thread's share of the first `width` indices of `rows` rows. */
template <class Visit> TESS_DEVICE void for_each_in_rows(int64_t rows, int64_t width, Visit visit) {
    if (width == 0) return;
    for (int64_t item = grid_thread(); item < rows * width; item += grid_threads()) {
        const int64_t row = item / width;
        visit(row, item - row * width);
    }
}

} // namespace
#endif
