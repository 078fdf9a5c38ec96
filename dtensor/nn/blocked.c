/* Attention on a GPU's batched matrix products, a block of queries at a time.
 *
 * Heads are first regrouped so that each (sample, KV head) is one matrix of the batch, whose rows
 * are all the queries that use that head. A block meets only the keys that one of its queries sees,
 * so most masked scores are never computed, and the workspace grows linearly with the sequence. */
#include "dtensor/nn/gpu.h"
#include "dtensor/runtime/kernels.h"

#define BLOCK_QUERIES 128
#define ROW_ALIGNMENT 8 /* elements; products are several times slower on rows off 16 bytes */

/* One pass, and its workspace as batches of matrices. */
typedef struct pass {
    tess_stream *stream;
    const tess_attention_args *args;
    int64_t batch, group;
    int64_t workspace_bytes;
    tess_matrix q, k, v, out; /* `out` holds dout in backward */
    tess_matrix dq, dk, dv;
    tess_matrix scores, weights, weight_grads, score_grads;
} pass;

static tess_matrix carve(pass *p, tess_dtype dtype, int64_t rows, int64_t columns) {
    const int64_t stride = tess_round_up(columns, ROW_ALIGNMENT);
    const tess_matrix matrix = {tess_element(p->args->workspace, TESS_U8, p->workspace_bytes),
                                dtype, false, stride, rows * stride};
    const int64_t bytes = p->batch * rows * stride * (int64_t)tess_dtype_bytes(dtype);
    p->workspace_bytes += tess_round_up(bytes, 256);
    return matrix;
}

static pass plan(tess_stream *stream, const tess_attention_args *args) {
    const tess_attention_shape *s = &args->shape;
    pass p = {stream, args, s->samples * s->kv_heads, s->heads / s->kv_heads};
    const int64_t block_rows = tess_min(s->queries, BLOCK_QUERIES) * p.group;
    p.q = carve(&p, s->dtype, s->queries * p.group, s->head_dim);
    p.k = carve(&p, s->dtype, s->keys, s->head_dim);
    p.v = carve(&p, s->dtype, s->keys, s->head_dim);
    p.out = carve(&p, s->dtype, s->queries * p.group, s->head_dim);
    p.dq = carve(&p, s->dtype, s->queries * p.group, s->head_dim);
    p.dk = carve(&p, TESS_F32, s->keys, s->head_dim);
    p.dv = carve(&p, TESS_F32, s->keys, s->head_dim);
    p.scores = carve(&p, TESS_F32, block_rows, s->keys);
    p.weights = carve(&p, s->dtype, block_rows, s->keys);
    p.weight_grads = carve(&p, TESS_F32, block_rows, s->keys);
    p.score_grads = carve(&p, s->dtype, block_rows, s->keys);
    return p;
}

int64_t tess_blocked_attention_bytes(const tess_attention_shape *shape, int32_t threads) {
    (void)threads;
    return plan(NULL, &(tess_attention_args){.shape = *shape}).workspace_bytes;
}

/* Copies between [samples, positions, kv_heads, group] and [samples, kv_heads, positions, group].
 */
static tess_status regroup(const pass *p, bool to_tokens, tess_pitched by_token, int64_t positions,
                           const tess_matrix *by_head) {
    const tess_attention_shape *s = &p->args->shape;
    const int64_t width = by_head->row_stride, group = by_head->batch_stride / (positions * width);
    const int64_t sizes[] = {s->samples, positions, s->kv_heads, group, s->head_dim};
    const int64_t token_strides[] = {positions * by_token.stride, by_token.stride,
                                     group * s->head_dim, s->head_dim, 1};
    const int64_t head_strides[] = {s->kv_heads * by_head->batch_stride, group * width,
                                    by_head->batch_stride, width, 1};
    tess_copy_args copy = {by_head->data, by_token.data, by_head->dtype, s->dtype};
    if (to_tokens) copy = (tess_copy_args){by_token.data, by_head->data, s->dtype, by_head->dtype};
    for (size_t i = 0; i < TESS_COUNT_OF(sizes); i++) {
        if (sizes[i] == 1 && i + 1 < TESS_COUNT_OF(sizes)) continue;
        const int64_t at = copy.walk.ndim++;
        copy.walk.size[at] = sizes[i];
        copy.walk.dst_stride[at] = (to_tokens ? token_strides : head_strides)[i];
        copy.walk.src_stride[at] = (to_tokens ? head_strides : token_strides)[i];
    }
    return tess_kernels(p->stream, TESS_MEMORY_DEVICE)->copy(p->stream, &copy);
}

/* The pass as a block of queries sees it: their rows, their keys, and compact matrices of scores.
 */
typedef struct block {
    pass p;
    int64_t rows;
    tess_softmax_args softmax;
} block;

static void skip_rows(tess_matrix *matrix, int64_t rows) {
    matrix->data = tess_element(matrix->data, matrix->dtype, rows * matrix->row_stride);
}

static block block_at(const pass *whole, int64_t first) {
    const tess_attention_shape *s = &whole->args->shape;
    const int64_t end = tess_min(first + BLOCK_QUERIES, s->queries);
    const int64_t first_key = tess_keys_seen(s, first).begin;
    const int64_t keys = tess_keys_seen(s, end - 1).end - first_key;
    const int64_t row_stride = tess_round_up(keys, ROW_ALIGNMENT);
    block b = {*whole, (end - first) * whole->group};
    tess_matrix *by_query[] = {&b.p.q, &b.p.out, &b.p.dq};
    for (int i = 0; i < 3; i++) skip_rows(by_query[i], first * whole->group);
    tess_matrix *by_key[] = {&b.p.k, &b.p.v, &b.p.dk, &b.p.dv};
    tess_matrix *by_score[] = {&b.p.scores, &b.p.weights, &b.p.weight_grads, &b.p.score_grads};
    for (int i = 0; i < 4; i++) {
        skip_rows(by_key[i], first_key);
        by_score[i]->row_stride = row_stride;
        by_score[i]->batch_stride = b.rows * row_stride;
    }
    b.softmax = (tess_softmax_args){.attention = *whole->args,
                                    .first = first,
                                    .end = end,
                                    .first_key = first_key,
                                    .keys = keys,
                                    .row_stride = row_stride,
                                    .scores = b.p.scores.data,
                                    .weight_grads = b.p.weight_grads.data,
                                    .weights = b.p.weights.data,
                                    .score_grads = b.p.score_grads.data};
    return b;
}

static tess_matrix transposed(tess_matrix matrix) {
    matrix.transposed = true;
    return matrix;
}

/* result[query, key] = alpha * queries . keys */
static tess_status dot_pairs(const block *b, tess_matrix result, float alpha, tess_matrix queries,
                             tess_matrix keys) {
    const tess_gemm gemm =
        TESS_GEMM(.m = b->rows, .n = b->softmax.keys, .k = b->p.args->shape.head_dim, .a = queries,
                  .b = transposed(keys), .c = result, .batch = b->p.batch, .alpha = alpha,
                  .order = b->p.args->order);
    return tess_op_gemm(b->p.stream, &gemm);
}

/* result[query] = alpha * the sum over keys of pairs[query, key] * keys[key] */
static tess_status sum_over_keys(const block *b, tess_matrix result, float alpha, tess_matrix pairs,
                                 tess_matrix keys) {
    const tess_gemm gemm =
        TESS_GEMM(.m = b->rows, .n = b->p.args->shape.head_dim, .k = b->softmax.keys, .a = pairs,
                  .b = keys, .c = result, .batch = b->p.batch, .alpha = alpha,
                  .order = b->p.args->order);
    return tess_op_gemm(b->p.stream, &gemm);
}

/* result[key] += alpha * the sum over queries of pairs[query, key] * queries[query] */
static tess_status sum_over_queries(const block *b, tess_matrix result, float alpha,
                                    tess_matrix pairs, tess_matrix queries) {
    const tess_gemm gemm =
        TESS_GEMM(.m = b->softmax.keys, .n = b->p.args->shape.head_dim, .k = b->rows,
                  .a = transposed(pairs), .b = queries, .c = result, .batch = b->p.batch,
                  .alpha = alpha, .order = b->p.args->order, .accumulate = true);
    return tess_op_gemm(b->p.stream, &gemm);
}

static tess_status forward(const pass *p) {
    const tess_attention_shape *s = &p->args->shape;
    for (int64_t first = 0; first < s->queries; first += BLOCK_QUERIES) {
        const block b = block_at(p, first);
        TESS_TRY(dot_pairs(&b, b.p.scores, (float)s->scale, b.p.q, b.p.k));
        TESS_TRY(tess_nn_gpu.softmax(p->stream, &b.softmax));
        TESS_TRY(sum_over_keys(&b, b.p.out, 1, b.p.weights, b.p.v));
    }
    return regroup(p, true, p->args->out, s->queries, &p->out);
}

static tess_status backward(const pass *p) {
    const tess_attention_shape *s = &p->args->shape;
    const float scale = (float)s->scale;
    TESS_TRY(regroup(p, false, p->args->dout, s->queries, &p->out));
    TESS_TRY(tess_op_fill(p->stream, p->dk.data, TESS_F32, p->batch * p->dk.batch_stride, 0));
    TESS_TRY(tess_op_fill(p->stream, p->dv.data, TESS_F32, p->batch * p->dv.batch_stride, 0));
    for (int64_t first = 0; first < s->queries; first += BLOCK_QUERIES) {
        const block b = block_at(p, first);
        TESS_TRY(dot_pairs(&b, b.p.scores, scale, b.p.q, b.p.k));
        TESS_TRY(dot_pairs(&b, b.p.weight_grads, 1, b.p.out, b.p.v));
        TESS_TRY(tess_nn_gpu.softmax(p->stream, &b.softmax));
        TESS_TRY(sum_over_queries(&b, b.p.dv, 1, b.p.weights, b.p.out));
        TESS_TRY(sum_over_queries(&b, b.p.dk, scale, b.p.score_grads, b.p.q));
        TESS_TRY(sum_over_keys(&b, b.p.dq, scale, b.p.score_grads, b.p.k));
    }
    TESS_TRY(regroup(p, true, p->args->dq, s->queries, &p->dq));
    TESS_TRY(regroup(p, true, p->args->dk, s->keys, &p->dk));
    return regroup(p, true, p->args->dv, s->keys, &p->dv);
}

tess_status tess_blocked_attention(tess_stream *stream, const tess_attention_args *args) {
    const pass p = plan(stream, args);
    TESS_TRY(regroup(&p, false, args->q, args->shape.queries, &p.q));
    TESS_TRY(regroup(&p, false, args->k, args->shape.keys, &p.k));
    TESS_TRY(regroup(&p, false, args->v, args->shape.keys, &p.v));
    return args->backward ? backward(&p) : forward(&p);
}
