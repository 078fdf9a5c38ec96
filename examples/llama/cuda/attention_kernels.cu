/* What attention does between its matrix products: regrouping heads, and the causal softmax. */
#include "device.cuh"

namespace {

template <class A> __global__ void regroup(llama_regroup_args a) {
    using T = typename A::Type;
    constexpr int N = A::width;
    const llama_attention_shape s = a.shape;
    const int64_t run = a.group * s.head_dim, head_at = thread_index() * N;
    const int64_t position = head_at / run % s.seq, matrix = head_at / run / s.seq;
    if (matrix >= s.samples * s.kv_heads) return;
    const int64_t token = matrix / s.kv_heads * s.seq + position;
    const int64_t token_at = token * a.token_stride + matrix % s.kv_heads * run + head_at % run;
    if (!a.to_tokens) {
        store<T, N>(a.by_head, head_at, load<T, N>(a.by_token, token_at));
    } else if (a.heads_f32) {
        store<T, N>(a.by_token, token_at, load<float, N>(a.by_head, head_at));
    } else {
        store<T, N>(a.by_token, token_at, load<T, N>(a.by_head, head_at));
    }
}

constexpr int N = 4; /* scores in one load */
static_assert(LLAMA_SCORE_ALIGNMENT % N == 0, "a load must not pass the end of a padded row");

__host__ __device__ int64_t rows_of(const llama_softmax_args &a) {
    return a.attention.shape.samples * a.attention.shape.heads * (a.end - a.first);
}

/* The query that a warp's row of scores belongs to. */
struct Query {
    int64_t position;
    int64_t row_at, lse_at, out_at;
};

__device__ Query query_of_warp(const llama_softmax_args &a) {
    const llama_attention_shape s = a.attention.shape;
    const int64_t row = warp_index(), group = s.heads / s.kv_heads, positions = a.end - a.first;
    const int64_t matrix = row / group / positions, position = a.first + row / group % positions;
    const int64_t sample = matrix / s.kv_heads, head = matrix % s.kv_heads * group + row % group;
    return {position, row * a.row_stride, (sample * s.heads + head) * s.seq + position,
            ((sample * s.seq + position) * s.heads + head) * s.head_dim};
}

/* Columns [c, c + N) of the query's row of `matrix`, with `masked` for the keys after it. */
__device__ Floats<N> load_visible(const float *matrix, const Query &q, int64_t c, float masked) {
    Floats<N> values = c <= q.position ? load<float, N>(matrix, q.row_at + c) : Floats<N>{};
    for (int i = 0; i < N; i++) values[i] = c + i <= q.position ? values[i] : masked;
    return values;
}

__device__ Floats<N> load_weights(const llama_softmax_args &a, const Query &q, int64_t c,
                                  float lse) {
    Floats<N> weights = load_visible(a.scores, q, c, -INFINITY);
    for (int i = 0; i < N; i++) weights[i] = expf(weights[i] - lse);
    return weights;
}

template <class T> __global__ void softmax(llama_softmax_args a) {
    if (warp_index() >= rows_of(a)) return;
    const Query q = query_of_warp(a);
    float top = -INFINITY, sum = 0; /* of exp(score - top) */
    for (int64_t c = lane() * N; c <= q.position; c += WARP * N) {
        const Floats<N> scores = load_visible(a.scores, q, c, -INFINITY);
        const float before = top;
        for (int i = 0; i < N; i++) top = fmaxf(top, scores[i]);
        sum *= expf(before - top);
        for (int i = 0; i < N; i++) sum += expf(scores[i] - top);
    }
    const float row_top = warp_max(top);
    const float lse = row_top + logf(warp_sum(sum * expf(top - row_top)));
    if (lane() == 0) a.attention.lse[q.lse_at] = lse;
    for (int64_t c = lane() * N; c < a.end; c += WARP * N) {
        store<T, N>(a.weights, q.row_at + c, load_weights(a, q, c, lse));
    }
}

template <class T> __global__ void softmax_backward(llama_softmax_args a) {
    if (warp_index() >= rows_of(a)) return;
    const Query q = query_of_warp(a);
    /* The weighted mean of the weights' gradients is out . dout, which is far shorter to sum. */
    float mean = 0;
    for (int64_t i = lane(); i < a.attention.shape.head_dim; i += WARP) {
        mean += load<T, 1>(a.attention.out, q.out_at + i)[0] *
                load<T, 1>(a.attention.dout, q.out_at + i)[0];
    }
    mean = warp_sum(mean);
    const float lse = a.attention.lse[q.lse_at];
    for (int64_t c = lane() * N; c < a.end; c += WARP * N) {
        const Floats<N> weights = load_weights(a, q, c, lse);
        Floats<N> grads = load_visible(a.weight_grads, q, c, mean);
        for (int i = 0; i < N; i++) grads[i] = weights[i] * (grads[i] - mean);
        store<T, N>(a.weights, q.row_at + c, weights);
        store<T, N>(a.score_grads, q.row_at + c, grads);
    }
}

} // namespace

tess_status llama_cuda_regroup(tess_stream *stream, const llama_regroup_args *args) {
    const llama_attention_shape &s = args->shape;
    const int64_t numel = s.samples * s.seq * s.kv_heads * args->group * s.head_dim;
    const auto body = [&](auto access) {
        using A = decltype(access);
        return launch(stream, regroup<A>, numel / A::width, *args);
    };
    return with_access(args->dtype, s.head_dim, body, args->by_token, args->by_head);
}

tess_status llama_cuda_softmax(tess_stream *stream, const llama_softmax_args *args) {
    const bool half = args->attention.dtype == TESS_BF16;
    return launch(stream, half ? softmax<bf16> : softmax<float>, rows_of(*args) * WARP, *args);
}

tess_status llama_cuda_softmax_backward(tess_stream *stream, const llama_softmax_args *args) {
    const bool half = args->attention.dtype == TESS_BF16;
    return launch(stream, half ? softmax_backward<bf16> : softmax_backward<float>,
                  rows_of(*args) * WARP, *args);
}
