/* Causal attention on batched matrix products, a block of queries at a time.
 *
 * Heads are first regrouped so that each (sample, KV head) is one matrix of the batch, whose rows
 * are all the queries that use that head. A block meets only the keys up to its last position, so
 * most masked scores are never computed, and the workspace grows linearly with the sequence. */
#include "common.h"
#include "launchers.h"

#include <math.h>
#include <tessera/ops.h>

#define BLOCK_POSITIONS 128

/* One pass, and its workspace as batches of matrices. */
typedef struct pass {
    tess_stream *stream;
    const llama_attention_args *args;
    int64_t batch, group;
    float scale;
    size_t workspace_bytes;
    tess_matrix q, k, v, out; /* `out` holds dout in backward */
    tess_matrix dq, dk, dv;
    tess_matrix scores, weights, weight_grads, score_grads;
} pass;

static int64_t round_up(int64_t n, int64_t multiple) {
    return (n + multiple - 1) / multiple * multiple;
}

static void *element(const void *data, tess_dtype dtype, int64_t index) {
    return (char *)data + (size_t)index * tess_dtype_bytes(dtype);
}

static tess_matrix carve(pass *p, tess_dtype dtype, int64_t rows, int64_t columns) {
    char *base = p->args->workspace;
    const tess_matrix matrix = {base ? base + p->workspace_bytes : NULL, dtype, false, columns,
                                rows * columns};
    const int64_t bytes = p->batch * rows * columns * (int64_t)tess_dtype_bytes(dtype);
    p->workspace_bytes += (size_t)round_up(bytes, 256);
    return matrix;
}

static pass plan(tess_stream *stream, const llama_attention_args *args) {
    const llama_attention_shape *s = &args->shape;
    pass p = {stream, args, s->samples * s->kv_heads, s->kv_heads ? s->heads / s->kv_heads : 0,
              1 / sqrtf((float)s->head_dim)};
    const int64_t block_rows = (s->seq < BLOCK_POSITIONS ? s->seq : BLOCK_POSITIONS) * p.group;
    const int64_t columns = round_up(s->seq, LLAMA_SCORE_ALIGNMENT);
    p.q = carve(&p, args->dtype, s->seq * p.group, s->head_dim);
    p.k = carve(&p, args->dtype, s->seq, s->head_dim);
    p.v = carve(&p, args->dtype, s->seq, s->head_dim);
    p.out = carve(&p, args->dtype, s->seq * p.group, s->head_dim);
    p.dq = carve(&p, args->dtype, s->seq * p.group, s->head_dim);
    p.dk = carve(&p, TESS_F32, s->seq, s->head_dim);
    p.dv = carve(&p, TESS_F32, s->seq, s->head_dim);
    p.scores = carve(&p, TESS_F32, block_rows, columns);
    p.weights = carve(&p, args->dtype, block_rows, columns);
    p.weight_grads = carve(&p, TESS_F32, block_rows, columns);
    p.score_grads = carve(&p, args->dtype, block_rows, columns);
    return p;
}

size_t llama_cuda_attention_workspace_bytes(const llama_attention_shape *shape, tess_dtype dtype,
                                            int32_t threads) {
    (void)threads;
    return plan(NULL, &(llama_attention_args){.dtype = dtype, .shape = *shape}).workspace_bytes;
}

static tess_status regroup(const pass *p, bool to_tokens, const void *by_token, int64_t token_heads,
                           const tess_matrix *by_head) {
    const llama_attention_shape *s = &p->args->shape;
    const llama_regroup_args args = {
        .dtype = p->args->dtype,
        .to_tokens = to_tokens,
        .heads_f32 = by_head->dtype == TESS_F32 && to_tokens,
        .shape = *s,
        .group = by_head->batch_stride / (s->seq * s->head_dim),
        .token_stride = token_heads * s->head_dim,
        .by_token = (void *)by_token,
        .by_head = by_head->data,
    };
    return llama_cuda_regroup(p->stream, &args);
}

static tess_status regroup_qkv(const pass *p, bool to_tokens, const void *qkv, const tess_matrix *q,
                               const tess_matrix *k, const tess_matrix *v) {
    const llama_attention_shape *s = &p->args->shape;
    const int64_t token_heads = s->heads + 2 * s->kv_heads;
    const void *keys = element(qkv, p->args->dtype, s->heads * s->head_dim);
    const void *values = element(keys, p->args->dtype, s->kv_heads * s->head_dim);
    TRY(regroup(p, to_tokens, qkv, token_heads, q));
    TRY(regroup(p, to_tokens, keys, token_heads, k));
    return regroup(p, to_tokens, values, token_heads, v);
}

static tess_matrix transposed(tess_matrix matrix) {
    matrix.transposed = true;
    return matrix;
}

/* The pass as seen by the queries at [first, end): their rows, and compact matrices of scores. */
typedef struct block {
    pass p;
    int64_t rows, keys;
    llama_softmax_args softmax;
} block;

static block block_at(const pass *whole, int64_t first) {
    const llama_attention_shape *s = &whole->args->shape;
    const int64_t end = first + BLOCK_POSITIONS < s->seq ? first + BLOCK_POSITIONS : s->seq;
    const int64_t row_stride = round_up(end, LLAMA_SCORE_ALIGNMENT);
    block b = {*whole, (end - first) * whole->group, end};
    tess_matrix *by_query[] = {&b.p.q, &b.p.out, &b.p.dq};
    for (int i = 0; i < 3; i++) {
        tess_matrix *m = by_query[i];
        m->data = element(m->data, m->dtype, first * whole->group * s->head_dim);
    }
    tess_matrix *by_score[] = {&b.p.scores, &b.p.weights, &b.p.weight_grads, &b.p.score_grads};
    for (int i = 0; i < 4; i++) {
        by_score[i]->row_stride = row_stride;
        by_score[i]->batch_stride = b.rows * row_stride;
    }
    b.softmax = (llama_softmax_args){*whole->args,
                                     first,
                                     end,
                                     row_stride,
                                     b.p.scores.data,
                                     b.p.weight_grads.data,
                                     b.p.weights.data,
                                     b.p.score_grads.data};
    return b;
}

/* result[query, key] = alpha * queries . keys */
static tess_status dot_pairs(const block *b, tess_matrix result, float alpha, tess_matrix queries,
                             tess_matrix keys) {
    const tess_gemm gemm =
        TESS_GEMM(.m = b->rows, .n = b->keys, .k = b->p.args->shape.head_dim, .a = queries,
                  .b = transposed(keys), .c = result, .batch = b->p.batch, .alpha = alpha);
    return tess_op_gemm(b->p.stream, &gemm);
}

/* result[query] = alpha * the sum over keys of pairs[query, key] * keys[key] */
static tess_status sum_over_keys(const block *b, tess_matrix result, float alpha, tess_matrix pairs,
                                 tess_matrix keys) {
    const tess_gemm gemm =
        TESS_GEMM(.m = b->rows, .n = b->p.args->shape.head_dim, .k = b->keys, .a = pairs, .b = keys,
                  .c = result, .batch = b->p.batch, .alpha = alpha);
    return tess_op_gemm(b->p.stream, &gemm);
}

/* result[key] += alpha * the sum over queries of pairs[query, key] * queries[query]. The block that
 * ends the sequence meets every key, so it runs first and overwrites. */
static tess_status sum_over_queries(const block *b, tess_matrix result, float alpha,
                                    tess_matrix pairs, tess_matrix queries) {
    const llama_attention_shape *s = &b->p.args->shape;
    const tess_gemm gemm =
        TESS_GEMM(.m = b->keys, .n = s->head_dim, .k = b->rows, .a = transposed(pairs),
                  .b = queries, .c = result, .batch = b->p.batch, .alpha = alpha,
                  .accumulate = b->keys < s->seq);
    return tess_op_gemm(b->p.stream, &gemm);
}

tess_status llama_cuda_attention(tess_stream *stream, const llama_attention_args *args) {
    const pass p = plan(stream, args);
    if (p.batch * p.group == 0) return TESS_OK;
    TRY(regroup_qkv(&p, false, args->qkv, &p.q, &p.k, &p.v));
    for (int64_t first = 0; first < args->shape.seq; first += BLOCK_POSITIONS) {
        const block b = block_at(&p, first);
        TRY(dot_pairs(&b, b.p.scores, p.scale, b.p.q, p.k));
        TRY(llama_cuda_softmax(stream, &b.softmax));
        TRY(sum_over_keys(&b, b.p.out, 1, b.p.weights, p.v));
    }
    return regroup(&p, true, args->out, args->shape.heads, &p.out);
}

tess_status llama_cuda_attention_backward(tess_stream *stream, const llama_attention_args *args) {
    const llama_attention_shape *s = &args->shape;
    const pass p = plan(stream, args);
    if (p.batch * p.group == 0) {
        return tess_op_fill(stream, args->dqkv, args->dtype, p.batch * s->seq * 2 * s->head_dim, 0);
    }
    TRY(regroup_qkv(&p, false, args->qkv, &p.q, &p.k, &p.v));
    TRY(regroup(&p, false, args->dout, s->heads, &p.out));
    const int64_t last = (s->seq - 1) / BLOCK_POSITIONS * BLOCK_POSITIONS;
    for (int64_t first = last; first >= 0; first -= BLOCK_POSITIONS) {
        const block b = block_at(&p, first);
        TRY(dot_pairs(&b, b.p.scores, p.scale, b.p.q, p.k));
        TRY(dot_pairs(&b, b.p.weight_grads, 1, b.p.out, p.v));
        TRY(llama_cuda_softmax_backward(stream, &b.softmax));
        TRY(sum_over_queries(&b, p.dv, 1, b.p.weights, b.p.out));
        TRY(sum_over_queries(&b, p.dk, p.scale, b.p.score_grads, b.p.q));
        TRY(sum_over_keys(&b, b.p.dq, p.scale, b.p.score_grads, p.k));
    }
    return regroup_qkv(&p, true, args->dqkv, &p.dq, &p.dk, &p.dv);
}
