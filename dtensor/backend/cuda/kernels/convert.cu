/* Fills, casts and strided copies. The compute types have wide kernels; the others share one that
 * goes element by element. */
#include "dtensor/backend/cuda/kernels/pack.cuh"
#include "dtensor/backend/cuda/kernels/walk.cuh"

namespace {

/* Calls `launch` with an unsigned integer of `bytes`. */
template <class Launch> cudaError_t with_word(size_t bytes, Launch launch) {
    switch (bytes) {
    case 1: return launch(uint8_t{});
    case 2: return launch(uint16_t{});
    case 4: return launch(uint32_t{});
    default: return launch(uint64_t{});
    }
}

template <class Word> __global__ void fill_kernel(Word *dst, int64_t numel, Word value) {
    constexpr int N = PACK<Word>;
    Pack<Word, N> pack;
#pragma unroll
    for (int i = 0; i < N; i++) pack.at[i] = value;
    for (int64_t i = grid_thread(); i < pack_count<N>(numel); i += grid_threads()) {
        store<N>(dst, piece_of<N>(dst, numel, i), pack);
    }
}

template <class Dst, class Src> __global__ void cast_kernel(const tess_cast_args args) {
    constexpr int N = PACK<Dst, Src>;
    Dst *dst = static_cast<Dst *>(args.dst);
    const Src *src = static_cast<const Src *>(args.src);
    float factor = static_cast<float>(args.scale);
    if (args.device_scale) factor *= *args.device_scale;
    for (int64_t i = grid_thread(); i < pack_count<N>(args.numel); i += grid_threads()) {
        convert_piece(dst, src, piece_of<N>(dst, args.numel, i), factor, args.accumulate);
    }
}

/* Runs that are contiguous on both sides, between compute types. */
template <class Dst, class Src>
__global__ void convert_runs_kernel(const __grid_constant__ tess_copy_args args, int64_t runs) {
    constexpr int N = PACK<Dst, Src>;
    const int64_t length = run_length(args.walk);
    for_each_in_rows(runs, pack_count<N>(length), [&](int64_t run, int64_t index) {
        const Offsets at = locate(args.walk, run, 0);
        Dst *dst = static_cast<Dst *>(args.dst) + at.dst;
        const Src *src = static_cast<const Src *>(args.src) + at.src;
        convert_piece(dst, src, piece_of<N>(dst, length, index), 1.0F, args.accumulate);
    });
}

/* Runs that are contiguous on both sides, bit for bit. */
template <class Word>
__global__ void move_runs_kernel(const __grid_constant__ tess_copy_args args, int64_t runs) {
    constexpr int N = PACK<Word>;
    const int64_t length = run_length(args.walk);
    for_each_in_rows(runs, pack_count<N>(length), [&](int64_t run, int64_t index) {
        const Offsets at = locate(args.walk, run, 0);
        Word *dst = static_cast<Word *>(args.dst) + at.dst;
        const Piece piece = piece_of<N>(dst, length, index);
        store<N>(dst, piece, load<N>(static_cast<const Word *>(args.src) + at.src, piece));
    });
}

template <class Word>
__global__ void move_elements_kernel(const __grid_constant__ tess_copy_args args, int64_t runs) {
    for_each_in_rows(runs, run_length(args.walk), [&](int64_t run, int64_t index) {
        const Offsets at = locate(args.walk, run, index);
        static_cast<Word *>(args.dst)[at.dst] = static_cast<const Word *>(args.src)[at.src];
    });
}

/* Any types and strides. A sum of two compute types is rounded to f32 as it is stored, which gives
 * the bits of f32 arithmetic. */
__global__ void convert_elements_kernel(const __grid_constant__ tess_copy_args args, int64_t runs,
                                        double scale, const float *device_scale) {
    const bool plain = scale == 1 && !device_scale && !args.accumulate;
    const double factor = device_scale ? scale * *device_scale : scale;
    for_each_in_rows(runs, run_length(args.walk), [&](int64_t run, int64_t index) {
        const Offsets at = locate(args.walk, run, index);
        if (plain) {
            tess_scalar_convert(args.dst, args.dst_dtype, at.dst, args.src, args.src_dtype, at.src);
            return;
        }
        double value = factor * tess_scalar_load(args.src, args.src_dtype, at.src);
        if (args.accumulate) value += tess_scalar_load(args.dst, args.dst_dtype, at.dst);
        tess_scalar_store(args.dst, args.dst_dtype, at.dst, value);
    });
}

} // namespace

cudaError_t tess_cuda_launch_fill(const tess_cuda_queue *queue, const tess_fill_args *args) {
    unsigned char element[sizeof(uint64_t)] = {};
    tess_host_cast(element, args->dtype, &args->value, TESS_F64, 1);
    return with_word(tess_dtype_bytes(args->dtype), [&](auto word) {
        using Word = decltype(word);
        memcpy(&word, element, sizeof word);
        return launch_items(queue, pack_count<PACK<Word>>(args->numel), fill_kernel<Word>,
                            static_cast<Word *>(args->dst), args->numel, word);
    });
}

cudaError_t tess_cuda_launch_cast(const tess_cuda_queue *queue, const tess_cast_args *args) {
    const bool plain = args->scale == 1 && !args->device_scale && !args->accumulate;
    const tess_copy_args copy = {args->dst,
                                 args->src,
                                 args->dst_dtype,
                                 args->src_dtype,
                                 {1, 0, 0, {args->numel}, {1}, {1}},
                                 args->accumulate};
    if (plain && args->dst_dtype == args->src_dtype) {
        return args->dst == args->src ? cudaSuccess : tess_cuda_launch_copy(queue, &copy);
    }
    if (!is_compute_type(args->dst_dtype) || !is_compute_type(args->src_dtype)) {
        return launch_items(queue, args->numel, convert_elements_kernel, copy, 1, args->scale,
                            args->device_scale);
    }
    return with_types(args->dst_dtype, args->src_dtype, [&](auto dst, auto src) {
        using Dst = decltype(dst);
        using Src = decltype(src);
        return launch_items(queue, pack_count<PACK<Dst, Src>>(args->numel), cast_kernel<Dst, Src>,
                            *args);
    });
}

cudaError_t tess_cuda_launch_copy(const tess_cuda_queue *queue, const tess_copy_args *args) {
    const tess_strided &walk = args->walk;
    const int64_t runs = tess_strided_rows(&walk);
    const int64_t length = run_length(walk);
    const bool contiguous =
        walk.dst_stride[walk.ndim - 1] == 1 && walk.src_stride[walk.ndim - 1] == 1;
    if (args->dst_dtype == args->src_dtype && !args->accumulate) {
        return with_word(tess_dtype_bytes(args->dst_dtype), [&](auto word) {
            using Word = decltype(word);
            if (!contiguous) {
                return launch_items(queue, runs * length, move_elements_kernel<Word>, *args, runs);
            }
            return launch_items(queue, runs * pack_count<PACK<Word>>(length),
                                move_runs_kernel<Word>, *args, runs);
        });
    }
    if (!contiguous || !is_compute_type(args->dst_dtype) || !is_compute_type(args->src_dtype)) {
        return launch_items(queue, runs * length, convert_elements_kernel, *args, runs, 1.0,
                            nullptr);
    }
    return with_types(args->dst_dtype, args->src_dtype, [&](auto dst, auto src) {
        using Dst = decltype(dst);
        using Src = decltype(src);
        return launch_items(queue, runs * pack_count<PACK<Dst, Src>>(length),
                            convert_runs_kernel<Dst, Src>, *args, runs);
    });
}
