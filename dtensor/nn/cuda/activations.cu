/* RoPE and activation functions. A thread takes one pack of each operand. */
#include "dtensor/nn/cuda/rows.cuh"

static TESS_DEVICE float exp_nonpositive(float x) {
    return __expf(x);
}

#include "dtensor/nn/activation.h"

namespace {

template <class T> TESS_DEVICE Floats<T> load_table(const float *table, Piece piece) {
    constexpr int N = PACK<float>;
    Floats<T> values;
#pragma unroll
    for (int i = 0; i < PACK<T>; i += N) {
        const int count = static_cast<int>(least(N, piece.count - i));
        const uint4 bits = load_bits(table, {piece.first + i, count});
        memcpy(values.at + i, &bits, sizeof bits);
    }
    return values;
}

template <class T> __global__ void rope_kernel(const tess_nn_rope_args a) {
    constexpr int N = PACK<T>;
    const int64_t half = a.dims / 2;
    const unsigned packs = static_cast<unsigned>(ceil_div(half, N));
    for_each_in_rows(a.tokens, a.heads * packs, [&](int64_t token, int64_t index) {
        const Piece piece = piece_at<N>(half, static_cast<unsigned>(index) % packs);
        T *x = row_of<T>(a.x, token, static_cast<unsigned>(index) / packs * a.head_dim);
        const uint4 low_bits = load_bits(x, piece), high_bits = load_bits(x + half, piece);
        const float *table = a.table + a.positions[token] * a.dims;
        const Floats<T> cosines = load_table<T>(table, piece),
                        sines = load_table<T>(table + half, piece);
        Floats<T> low = unpack<T>(low_bits), high = unpack<T>(high_bits);
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float first = low.at[i], sine = a.inverse ? -sines.at[i] : sines.at[i];
            low.at[i] = cosines.at[i] * first - sine * high.at[i];
            high.at[i] = sine * first + cosines.at[i] * high.at[i];
        }
        store_floats(x, piece, low);
        store_floats(x + half, piece, high);
    });
}

template <class T, tess_activation function, bool backward>
__global__ void activation_kernel(const tess_nn_activation_args a) {
    constexpr int N = PACK<T>;
    float most = 0;
    for_each_in_rows(a.tokens, ceil_div(a.width, N), [&](int64_t token, int64_t index) {
        const Piece piece = piece_at<N>(a.width, index);
        T *x = row_of<T>(a.x, token), *y = row_of<T>(a.y, token);
        const uint4 input_bits = load_bits(x, piece);
        const uint4 factor_bits = a.gated ? load_bits(x + a.width, piece) : uint4{};
        Floats<T> results = unpack<T>(backward ? load_bits(y, piece) : uint4{});
        Floats<T> inputs = unpack<T>(input_bits), factors = unpack<T>(factor_bits);
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float input = inputs.at[i], u = a.gated ? factors.at[i] : 1, d = results.at[i];
            const tess_gate gate = tess_gate_of(function, input);
            inputs.at[i] = d * u * (gate.value + input * gate.slope);
            factors.at[i] = d * input * gate.value;
            results.at[i] = input * gate.value * u;
        }
        if (!backward || !a.value_unwanted) store_floats(y, piece, results);
        if (backward) store_floats(x, piece, inputs);
        if (backward && a.gated) store_floats(x + a.width, piece, factors);
        if (a.absmax) track_absmax(most, backward ? inputs : results);
        if (a.absmax && backward && a.gated) track_absmax(most, factors);
    });
    raise_absmax<T>(a.absmax, most);
}

template <class T, tess_activation function> auto activation_for(bool backward) {
    return backward ? activation_kernel<T, function, true> : activation_kernel<T, function, false>;
}

} // namespace

cudaError_t tess_cuda_launch_rope(const tess_cuda_queue *queue, const tess_nn_rope_args *args) {
    return with_f32_or_bf16(args->dtype, [&](auto element) {
        using T = decltype(element);
        const int64_t packs = args->heads * ceil_div(args->dims / 2, PACK<T>);
        return launch_items(queue, args->tokens * packs, rope_kernel<T>, *args);
    });
}

cudaError_t tess_cuda_launch_activation(const tess_cuda_queue *queue,
                                        const tess_nn_activation_args *args) {
    return with_f32_or_bf16(args->dtype, [&](auto element) {
        using T = decltype(element);
        auto kernel = activation_for<T, TESS_GELU_TANH>(args->backward);
        if (args->function == TESS_SILU) kernel = activation_for<T, TESS_SILU>(args->backward);
        if (args->function == TESS_GELU) kernel = activation_for<T, TESS_GELU>(args->backward);
        return launch_items(queue, args->tokens * ceil_div(args->width, PACK<T>), kernel, *args);
    });
}
