/* What attention does around its products: the blocked path's softmax, and cuDNN's table. */
#include "dtensor/nn/cuda/rows.cuh"

namespace {

constexpr int N = PACK<float>;

TESS_HOST_DEVICE int64_t rows_of(const tess_softmax_args &a) {
    return a.attention.shape.samples * a.attention.shape.heads * (a.end - a.first);
}

/* The query that a row of scores belongs to. It sees the columns [begin, end). */
struct Query {
    int64_t row_at, token, head, begin, end;
    float *lse;
};

TESS_DEVICE Query query_of(const tess_softmax_args &a, int64_t row) {
    const tess_attention_shape &s = a.attention.shape;
    const int64_t group = s.heads / s.kv_heads, queries = a.end - a.first;
    const int64_t matrix = row / group / queries, query = a.first + row / group % queries;
    const int64_t sample = matrix / s.kv_heads, head = matrix % s.kv_heads * group + row % group;
    const tess_span keys = tess_keys_seen(&s, query);
    return {row * a.row_stride,
            sample * s.queries + query,
            head,
            keys.begin - a.first_key,
            keys.end - a.first_key,
            a.attention.lse + (sample * s.heads + head) * s.queries + query};
}

/* Columns [c, c + N) of the query's row of `matrix`, with `masked` for the keys it does not see. */
TESS_DEVICE Pack<float, N> load_visible(const float *matrix, const Query &q, int64_t c,
                                        float masked) {
    Pack<float, N> values = load<N>(matrix + q.row_at, {c, c < q.end ? N : 0});
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (c + i < q.begin || c + i >= q.end) values.at[i] = masked;
    }
    return values;
}

TESS_DEVICE float log_sum_exp(const tess_softmax_args &a, const Query &q, int lane) {
    float top = -1e38F, sum = 0; /* of exp(score - top); finite, as a lane may see no key */
    for (int64_t c = lane * N; c < q.end; c += WARP * N) {
        const Pack<float, N> scores = load_visible(a.scores, q, c, -INFINITY);
        const float before = top;
#pragma unroll
        for (int i = 0; i < N; i++) top = fmaxf(top, scores.at[i]);
        sum *= expf(before - top);
#pragma unroll
        for (int i = 0; i < N; i++) sum += expf(scores.at[i] - top);
    }
    const float row_top = team_reduce(top, WARP, Max{});
    return row_top + logf(team_reduce(sum * expf(top - row_top), WARP, Sum{}));
}

/* The weighted mean of the weights' gradients is out . dout, which is far shorter to sum. */
template <class T>
TESS_DEVICE float mean_grad(const tess_attention_args &a, const Query &q, int lane) {
    const T *out = row_of<T>(a.out, q.token, q.head * a.shape.head_dim);
    const T *dout = row_of<T>(a.dout, q.token, q.head * a.shape.head_dim);
    float mean = 0;
    for (int64_t i = lane; i < a.shape.head_dim; i += WARP) mean += widen(out[i]) * widen(dout[i]);
    return team_reduce(mean, WARP, Sum{});
}

/* A warp takes a row. */
template <class T, bool backward> __global__ void softmax_kernel(const tess_softmax_args a) {
    const int lane = static_cast<int>(threadIdx.x) % WARP;
    for (int64_t row = grid_thread() / WARP; row < rows_of(a); row += grid_threads() / WARP) {
        const Query q = query_of(a, row);
        const float lse = backward ? *q.lse : log_sum_exp(a, q, lane);
        const float mean = backward ? mean_grad<T>(a.attention, q, lane) : 0;
        if (!backward && lane == 0) *q.lse = lse;
        for (int64_t c = lane * N; c < a.keys; c += WARP * N) {
            const Pack<float, N> scores = load_visible(a.scores, q, c, -INFINITY);
            const Pack<float, N> grads =
                backward ? load_visible(a.weight_grads, q, c, mean) : scores;
            Pack<T, N> weights, score_grads;
#pragma unroll
            for (int i = 0; i < N; i++) {
                const float weight = expf(scores.at[i] - lse);
                narrow(weights.at[i], weight);
                narrow(score_grads.at[i], weight * (grads.at[i] - mean));
            }
            store<N>(static_cast<T *>(a.weights) + q.row_at, {c, N}, weights);
            if (backward) store<N>(static_cast<T *>(a.score_grads) + q.row_at, {c, N}, score_grads);
        }
    }
}

__global__ void documents_kernel(const __grid_constant__ tess_documents_args a) {
    for (int i = static_cast<int>(threadIdx.x); i <= TESS_MOST_DOCUMENTS; i += WARP) {
        const int32_t key = a.starts[i], query = key > a.lead ? key - a.lead : 0;
        for (int t = 0; t < TESS_CUDNN_TENSORS; t++)
            a.table->offsets[t][i] = (TESS_CUDNN_OF_KEYS(t) ? key : query) * a.strides[t];
        if (i == TESS_MOST_DOCUMENTS) break;
        a.table->key_lengths[i] = a.starts[i + 1] - key;
        a.table->query_lengths[i] = a.starts[i + 1] - a.lead - query;
    }
}

} // namespace

cudaError_t tess_cuda_launch_softmax(const tess_cuda_queue *queue, const tess_softmax_args *args) {
    return with_f32_or_bf16(args->attention.shape.dtype, [&](auto element) {
        using T = decltype(element);
        return launch_items(
            queue, rows_of(*args) * WARP,
            args->attention.backward ? softmax_kernel<T, true> : softmax_kernel<T, false>, *args);
    });
}

cudaError_t tess_cuda_launch_documents(const tess_cuda_queue *queue,
                                       const tess_documents_args *args) {
    return launch_blocks(queue, 1, WARP, documents_kernel, *args);
}
