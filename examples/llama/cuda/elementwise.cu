/* RoPE and SwiGLU. A thread takes one wide load's worth of each operand. */
#include "device.cuh"

namespace {

template <class A> __global__ void rope(llama_rope_args a) {
    using T = typename A::Type;
    constexpr int N = A::width;
    const llama_attention_shape s = a.shape;
    const int64_t half = s.head_dim / 2, rotated = (s.heads + s.kv_heads) * half;
    const int64_t token = thread_index() * N / rotated, pair = thread_index() * N % rotated;
    if (token >= s.samples * s.seq) return;
    const int64_t i = pair % half, angle = token % s.seq * s.head_dim + i;
    const int64_t at = token * (s.heads + 2 * s.kv_heads) * s.head_dim + 2 * (pair - i) + i;
    const Floats<N> cosine = load<float, N>(a.table, angle);
    const Floats<N> sine = load<float, N>(a.table, angle + half);
    Floats<N> low = load<T, N>(a.qkv, at), high = load<T, N>(a.qkv, at + half);
    for (int j = 0; j < N; j++) {
        const float x = low[j], turn = a.inverse ? -sine[j] : sine[j];
        low[j] = cosine[j] * x - turn * high[j];
        high[j] = turn * x + cosine[j] * high[j];
    }
    store<T, N>(a.qkv, at, low);
    store<T, N>(a.qkv, at + half, high);
}

template <class A, bool BACKWARD> __global__ void swiglu(llama_swiglu_args a) {
    using T = typename A::Type;
    constexpr int N = A::width;
    const int64_t at = thread_index() * N, row = at / a.width, gate_at = at + row * a.width;
    if (row >= a.rows) return;
    Floats<N> gate = load<T, N>(a.gate_up, gate_at), up = load<T, N>(a.gate_up, gate_at + a.width);
    Floats<N> y = BACKWARD ? load<T, N>(a.y, at) : Floats<N>{};
    for (int i = 0; i < N; i++) {
        const float sigmoid = 1 / (1 + expf(-gate[i])), silu = gate[i] * sigmoid;
        if (BACKWARD) {
            gate[i] = y[i] * up[i] * (sigmoid + silu * (1 - sigmoid));
            up[i] = y[i] * silu;
        } else {
            y[i] = silu * up[i];
        }
    }
    if (BACKWARD) {
        store<T, N>(a.gate_up, gate_at, gate);
        store<T, N>(a.gate_up, gate_at + a.width, up);
    } else {
        store<T, N>(a.y, at, y);
    }
}

template <bool BACKWARD>
tess_status launch_swiglu(tess_stream *stream, const llama_swiglu_args &a) {
    const auto body = [&](auto access) {
        using A = decltype(access);
        return launch(stream, swiglu<A, BACKWARD>, a.rows * a.width / A::width, a);
    };
    return with_access(a.dtype, a.width, body, a.gate_up, a.y);
}

} // namespace

tess_status llama_cuda_rope(tess_stream *stream, const llama_rope_args *args) {
    const llama_attention_shape &s = args->shape;
    const int64_t pairs = s.samples * s.seq * (s.heads + s.kv_heads) * s.head_dim / 2;
    const auto body = [&](auto access) {
        using A = decltype(access);
        return launch(stream, rope<A>, pairs / A::width, *args);
    };
    return with_access(args->dtype, s.head_dim / 2, body, args->qkv, args->table);
}

tess_status llama_cuda_swiglu(tess_stream *stream, const llama_swiglu_args *args) {
    return launch_swiglu<false>(stream, *args);
}

tess_status llama_cuda_swiglu_backward(tess_stream *stream, const llama_swiglu_args *args) {
    return launch_swiglu<true>(stream, *args);
}
