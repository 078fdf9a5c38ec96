/* Causal attention in blocks, with a running softmax: no [seq, seq] matrix ever exists.
 *
 * A block of scores is stored as [key, query], so that queries lie along the vector lanes. Softmax
 * then needs no sum across lanes, and every product broadcasts elements of one operand against
 * rows of the other. A block of queries meets only the keys up to its own end. */
#include "common.h"

#include <math.h>
#include <omp.h>
#include <tessera/ops.h>

enum {
    LANES = TESS_VECTOR_BYTES / sizeof(float),
    TILE_ROWS = 6,            /* a tile is 12 accumulators, of the 16 registers that AVX2 has */
    TILE_COLUMNS = 2 * LANES, /* divides QUERIES */
    QUERIES = 32,             /* in a block */
    KEYS = 96                 /* in a block */
};

typedef float vector __attribute__((vector_size(TESS_VECTOR_BYTES), may_alias));

/* c[r, :] (+)= the sum over k of a[r * a_row + k * a_depth] * b[k, :]. `b` and `c` are aligned and
 * have `columns` columns, a multiple of TILE_COLUMNS. `rows` is even. */
typedef struct product {
    const float *a, *b;
    float *c;
    int64_t a_row, a_depth, rows, columns, depth;
    bool accumulate;
} product;

SPECIALISED void multiply_tile(const product *p, int64_t row, int64_t column, int rows) {
    const int64_t a_row = p->a_row, a_depth = p->a_depth, stride = p->columns / LANES;
    const float *a = p->a + row * a_row;
    const vector *b = (const vector *)(p->b + column);
    vector *c = (vector *)(p->c + column) + row * stride;
    vector left[TILE_ROWS], right[TILE_ROWS];
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
        left[r] = p->accumulate ? c[r * stride] : (vector){0};
        right[r] = p->accumulate ? c[r * stride + 1] : (vector){0};
    }
    for (int64_t k = p->depth; k > 0; k--, a += a_depth, b += stride) {
        const vector b_left = b[0], b_right = b[1];
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            left[r] += a[r * a_row] * b_left;
            right[r] += a[r * a_row] * b_right;
        }
    }
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
        c[r * stride] = left[r];
        c[r * stride + 1] = right[r];
    }
}

static __attribute__((noinline)) void multiply(const product *operands) {
    const product p = *operands; /* a copy that stores through `c` cannot change */
    for (int64_t column = 0; column < p.columns; column += TILE_COLUMNS) {
        int64_t row = 0;
        for (; row + TILE_ROWS <= p.rows; row += TILE_ROWS) {
            multiply_tile(&p, row, column, TILE_ROWS);
        }
        if (p.rows - row == 4) multiply_tile(&p, row, column, 4);
        if (p.rows - row == 2) multiply_tile(&p, row, column, 2);
    }
}

/* One thread's f32 copy of the head that it works on. Padding holds zeros. */
typedef struct head_state {
    const llama_attention_args *args;
    int64_t loaded;              /* the sample and KV head in `k` and `v`, as one number */
    int64_t dim, width;          /* head_dim, and that padded to whole tiles */
    int64_t length;              /* seq padded to whole blocks of queries */
    int64_t qkv_row, out_row;    /* the strides of the caller's tensors */
    float scale;                 /* 1 / sqrt(head_dim) */
    float *k, *v, *dk, *dv;      /* [length, width], one after another */
    float *q, *dout, *rows;      /* [QUERIES, width] */
    float *q_t, *dout_t, *sum_t; /* [width, QUERIES]; sum_t gathers the output, or dq */
    float *p, *dp;               /* [KEYS, QUERIES] */
} head_state;

static int64_t round_up(int64_t value, int64_t step) {
    return (value + step - 1) / step * step;
}

static int32_t useful_threads(const llama_attention_shape *shape, int32_t threads) {
    const int64_t tasks = shape->samples * shape->heads;
    return tasks < threads ? (int32_t)tasks : threads;
}

/* The workspace holds the dk and dv of one group of heads, and then each thread's buffers. */
static int64_t state_offset(const llama_attention_shape *shape, int32_t thread) {
    const int64_t width = round_up(shape->head_dim, TILE_COLUMNS);
    const int64_t head = round_up(shape->seq, QUERIES) * width;
    return 2 * head + thread * (4 * head + 6 * QUERIES * width + 2 * KEYS * QUERIES);
}

static head_state thread_state(const llama_attention_args *args) {
    const llama_attention_shape *shape = &args->shape;
    head_state s = {.args = args,
                    .loaded = -1,
                    .dim = shape->head_dim,
                    .width = round_up(shape->head_dim, TILE_COLUMNS),
                    .length = round_up(shape->seq, QUERIES),
                    .qkv_row = (shape->heads + 2 * shape->kv_heads) * shape->head_dim,
                    .out_row = shape->heads * shape->head_dim,
                    .scale = 1 / sqrtf((float)shape->head_dim)};
    float *next = (float *)args->workspace + state_offset(shape, omp_get_thread_num());
    float **heads[] = {&s.k, &s.v, &s.dk, &s.dv};
    float **blocks[] = {&s.q, &s.dout, &s.rows, &s.q_t, &s.dout_t, &s.sum_t};
    for (int i = 0; i < 4; i++, next += s.length * s.width) *heads[i] = next;
    for (int i = 0; i < 6; i++, next += QUERIES * s.width) *blocks[i] = next;
    s.p = next;
    s.dp = next + KEYS * QUERIES;
    return s;
}

/* One head of `count` consecutive rows of a caller's tensor. */
typedef struct strip {
    int64_t at, stride, count;
} strip;

static strip head_strip(const head_state *s, int64_t stride, int64_t sample, int64_t head,
                        int64_t first, int64_t count) {
    const int64_t seq = s->args->shape.seq;
    return (strip){(sample * seq + first) * stride + head * s->dim, stride,
                   first + count < seq ? count : seq - first};
}

SPECIALISED void read_rows(tess_dtype dtype, const head_state *s, float *dst, const void *src,
                           strip from, float scale) {
    for (int64_t row = 0; row < from.count; row++, dst += s->width, from.at += from.stride) {
#pragma omp simd
        for (int64_t i = 0; i < s->dim; i++) dst[i] = load(dtype, src, from.at + i) * scale;
        if (s->width > s->dim) memset(dst + s->dim, 0, (s->width - s->dim) * sizeof(float));
    }
    memset(dst, 0, (round_up(from.count, QUERIES) - from.count) * s->width * sizeof(float));
}

static void read_strip(const head_state *s, float *dst, const void *src, strip from, float scale) {
    FOR_DTYPE(s->args->dtype, read_rows, s, dst, src, from, scale);
}

SPECIALISED void write_rows(tess_dtype dtype, const head_state *s, void *dst, strip to,
                            const float *src, float scale) {
    const int64_t dim = s->dim;
    for (int64_t row = 0; row < to.count; row++, src += s->width, to.at += to.stride) {
#pragma omp simd
        for (int64_t i = 0; i < dim; i++) store(dtype, dst, to.at + i, src[i] * scale);
    }
}

static void write_strip(const head_state *s, void *dst, strip to, const float *src, float scale) {
    FOR_DTYPE(s->args->dtype, write_rows, s, dst, to, src, scale);
}

typedef float quad __attribute__((vector_size(16), may_alias));

/* Both extents are multiples of 4. */
static void transpose(float *dst, const float *src, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += 4) {
        for (int64_t column = 0; column < columns; column += 4) {
            const quad *in = (const quad *)(src + row * columns + column);
            const quad a = in[0], b = in[columns / 4], c = in[columns / 2], d = in[columns / 4 * 3];
            const quad ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
            const quad cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
            quad *out = (quad *)(dst + column * rows + row);
            out[0] = (quad){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
            out[rows / 4] = (quad){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
            out[rows / 2] = (quad){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
            out[rows / 4 * 3] = (quad){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
        }
    }
}

/* Those of query head `head`, unless the thread has them already. */
static void read_keys_and_values(head_state *s, int64_t sample, int64_t head) {
    const llama_attention_shape *shape = &s->args->shape;
    const int64_t kv_head = head / (shape->heads / shape->kv_heads);
    if (s->loaded == sample * shape->kv_heads + kv_head) return;
    s->loaded = sample * shape->kv_heads + kv_head;
    const int64_t k = shape->heads + kv_head, v = k + shape->kv_heads;
    read_strip(s, s->k, s->args->qkv, head_strip(s, s->qkv_row, sample, k, 0, shape->seq), 1);
    read_strip(s, s->v, s->args->qkv, head_strip(s, s->qkv_row, sample, v, 0, shape->seq), 1);
}

/* Where a block of queries meets a block of keys. */
typedef struct block {
    int64_t query, key, keys;
} block;

static block block_at(int64_t query, int64_t key) {
    const int64_t visible = query + QUERIES - key;
    return (block){query, key, visible < KEYS ? visible : KEYS};
}

/* scores[key, query] = per_key[key, :] . per_query_t[:, query] */
static void score(const head_state *s, block at, float *scores, const float *per_key,
                  const float *per_query_t) {
    multiply(&(product){per_key + at.key * s->width, per_query_t, scores, s->width, 1, at.keys,
                        QUERIES, s->dim, false});
}

/* sum_t[:, query] += the sum over keys of per_key[key, :] * scores[key, query] */
static void sum_over_keys(const head_state *s, block at, const float *per_key,
                          const float *scores) {
    multiply(&(product){per_key + at.key * s->width, scores, s->sum_t, 1, s->width, s->dim, QUERIES,
                        at.keys, true});
}

/* per_key[key, :] += the sum over queries of scores[key, query] * per_query[query, :] */
static void sum_over_queries(const head_state *s, block at, float *per_key, const float *scores,
                             const float *per_query) {
    multiply(&(product){scores, per_query, per_key + at.key * s->width, QUERIES, 1, at.keys,
                        s->width, QUERIES, true});
}

static void masked_scores(const head_state *s, block at) {
    score(s, at, s->p, s->k, s->q_t);
    for (int64_t key = at.query > at.key ? at.query - at.key : 0; key < at.keys; key++) {
        const int32_t earlier = (int32_t)(at.key + key - at.query);
        float *row = s->p + key * QUERIES;
#pragma omp simd
        for (int32_t i = 0; i < QUERIES; i++) row[i] = i < earlier ? -INFINITY : row[i];
    }
}

static void scale_columns(float *restrict matrix, int64_t rows, const float *restrict factors) {
    for (int64_t row = 0; row < rows; row++, matrix += QUERIES) {
#pragma omp simd
        for (int i = 0; i < QUERIES; i++) matrix[i] *= factors[i];
    }
}

/* Turns scores into exp(score - peak), and brings what came before to the new peaks. */
static void advance_softmax(const head_state *s, block at, float *restrict peak,
                            float *restrict total) {
    float *restrict p = s->p;
    float fade[QUERIES];
    memcpy(fade, peak, sizeof fade);
    for (int64_t key = 0; key < at.keys; key++) {
#pragma omp simd
        for (int i = 0; i < QUERIES; i++) {
            peak[i] = peak[i] > p[key * QUERIES + i] ? peak[i] : p[key * QUERIES + i];
        }
    }
#pragma omp simd
    for (int i = 0; i < QUERIES; i++) {
        fade[i] = exp_nonpositive(fade[i] - peak[i]);
        total[i] *= fade[i];
    }
    for (int64_t key = 0; key < at.keys; key++) {
#pragma omp simd
        for (int i = 0; i < QUERIES; i++) {
            p[key * QUERIES + i] = exp_nonpositive(p[key * QUERIES + i] - peak[i]);
            total[i] += p[key * QUERIES + i];
        }
    }
    if (at.key > 0) scale_columns(s->sum_t, s->dim, fade);
}

/* Reads a block's scaled queries, clears its sums and returns where the queries lie. */
static strip begin_queries(const head_state *s, int64_t sample, int64_t head, int64_t query) {
    const strip from = head_strip(s, s->qkv_row, sample, head, query, QUERIES);
    read_strip(s, s->q, s->args->qkv, from, s->scale);
    transpose(s->q_t, s->q, QUERIES, s->width);
    memset(s->sum_t, 0, s->width * QUERIES * sizeof(float));
    return from;
}

static float *block_lse(const head_state *s, int64_t sample, int64_t head, int64_t query) {
    const llama_attention_shape *shape = &s->args->shape;
    return s->args->lse + (sample * shape->heads + head) * shape->seq + query;
}

static void forward_queries(const head_state *s, int64_t sample, int64_t head, int64_t query) {
    const int64_t count = begin_queries(s, sample, head, query).count;
    float peak[QUERIES], total[QUERIES] = {0};
    for (int i = 0; i < QUERIES; i++) peak[i] = -INFINITY;
    for (int64_t key = 0; key < query + QUERIES; key += KEYS) {
        const block at = block_at(query, key);
        masked_scores(s, at);
        advance_softmax(s, at, peak, total);
        sum_over_keys(s, at, s->v, s->p);
    }
    float *lse = block_lse(s, sample, head, query);
    for (int64_t i = 0; i < count; i++) lse[i] = peak[i] + logf(total[i]);
    for (int i = 0; i < QUERIES; i++) total[i] = 1 / total[i];
    scale_columns(s->sum_t, s->dim, total);
    transpose(s->rows, s->sum_t, s->width, QUERIES);
    write_strip(s, s->args->out, head_strip(s, s->out_row, sample, head, query, QUERIES), s->rows,
                1);
}

static tess_status run_forward(const void *data) {
    const cpu_job *job = data;
    const llama_attention_shape *shape = &job->attention.shape;
#pragma omp parallel num_threads(useful_threads(shape, job->threads))
    {
        head_state s = thread_state(&job->attention);
#pragma omp for
        for (int64_t task = 0; task < shape->samples * shape->heads; task++) {
            const int64_t sample = task / shape->heads, head = task % shape->heads;
            read_keys_and_values(&s, sample, head);
            for (int64_t query = 0; query < shape->seq; query += QUERIES) {
                forward_queries(&s, sample, head, query);
            }
        }
    }
    return TESS_OK;
}

/* Turns `p` from scores into probabilities, and `dp` from their gradient into the scores'. */
static void softmax_backward(float *restrict p, float *restrict dp, int64_t keys,
                             const float *restrict lse, const float *restrict mean_dp) {
    for (int64_t key = 0; key < keys; key++, p += QUERIES, dp += QUERIES) {
#pragma omp simd
        for (int i = 0; i < QUERIES; i++) {
            p[i] = exp_nonpositive(p[i] - lse[i]);
            dp[i] = p[i] * (dp[i] - mean_dp[i]);
        }
    }
}

static void backward_queries(const head_state *s, int64_t sample, int64_t head, int64_t query) {
    const strip queries = begin_queries(s, sample, head, query);
    const strip outputs = head_strip(s, s->out_row, sample, head, query, QUERIES);
    read_strip(s, s->dout, s->args->dout, outputs, 1);
    read_strip(s, s->rows, s->args->out, outputs, 1);
    transpose(s->dout_t, s->dout, QUERIES, s->width);
    float lse[QUERIES] = {0}, mean_dp[QUERIES];
    memcpy(lse, block_lse(s, sample, head, query), queries.count * sizeof(float));
    for (int64_t row = 0; row < QUERIES; row++) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t i = row * s->width; i < (row + 1) * s->width; i++) {
            dot += s->dout[i] * s->rows[i];
        }
        mean_dp[row] = dot;
    }
    for (int64_t key = 0; key < query + QUERIES; key += KEYS) {
        const block at = block_at(query, key);
        masked_scores(s, at);
        score(s, at, s->dp, s->v, s->dout_t);
        softmax_backward(s->p, s->dp, at.keys, lse, mean_dp);
        sum_over_queries(s, at, s->dv, s->p, s->dout);
        sum_over_queries(s, at, s->dk, s->dp, s->q);
        sum_over_keys(s, at, s->k, s->dp);
    }
    transpose(s->rows, s->sum_t, s->width, QUERIES);
    write_strip(s, s->args->dqkv, queries, s->rows, s->scale);
}

/* Adds a query head's dk and dv to those of its group, and writes them after its last head. */
static void add_to_group(const head_state *s, int64_t sample, int64_t head) {
    const llama_attention_shape *shape = &s->args->shape;
    const int64_t group = shape->heads / shape->kv_heads, floats = s->length * s->width;
    float *restrict total = s->args->workspace;
    if (head % group == 0) {
        memcpy(total, s->dk, 2 * floats * sizeof(float));
    } else {
        for (int64_t i = 0; i < 2 * floats; i++) total[i] += s->dk[i];
    }
    if (head % group < group - 1) return;
    const int64_t k = shape->heads + head / group, v = k + shape->kv_heads;
    void *dqkv = s->args->dqkv;
    write_strip(s, dqkv, head_strip(s, s->qkv_row, sample, k, 0, shape->seq), total, 1);
    write_strip(s, dqkv, head_strip(s, s->qkv_row, sample, v, 0, shape->seq), total + floats, 1);
}

/* Heads run side by side but add up in order, so the sums do not depend on the threads. */
static tess_status run_backward(const void *data) {
    const cpu_job *job = data;
    const llama_attention_shape *shape = &job->attention.shape;
#pragma omp parallel num_threads(useful_threads(shape, job->threads))
    {
        head_state s = thread_state(&job->attention);
#pragma omp for ordered schedule(static, 1)
        for (int64_t task = 0; task < shape->samples * shape->heads; task++) {
            const int64_t sample = task / shape->heads, head = task % shape->heads;
            read_keys_and_values(&s, sample, head);
            memset(s.dk, 0, 2 * s.length * s.width * sizeof(float));
            for (int64_t query = 0; query < shape->seq; query += QUERIES) {
                backward_queries(&s, sample, head, query);
            }
#pragma omp ordered
            add_to_group(&s, sample, head);
        }
    }
    return TESS_OK;
}

static tess_status enqueue(tess_stream *stream, tess_host_function run,
                           const llama_attention_args *args) {
    const llama_attention_shape *shape = &args->shape;
    if (shape->samples * shape->heads == 0) return TESS_OK;
    return enqueue_job(stream, run, (cpu_job){.attention = *args},
                       shape->samples * shape->heads * shape->seq * shape->seq);
}

tess_status TESS_ISA_NAME(llama_cpu_attention)(tess_stream *stream,
                                               const llama_attention_args *args) {
    return enqueue(stream, run_forward, args);
}

tess_status TESS_ISA_NAME(llama_cpu_attention_backward)(tess_stream *stream,
                                                        const llama_attention_args *args) {
    const llama_attention_shape *shape = &args->shape;
    if (shape->heads > 0) return enqueue(stream, run_backward, args);
    return tess_op_fill(stream, args->dqkv, args->dtype,
                        shape->samples * shape->seq * 2 * shape->kv_heads * shape->head_dim, 0);
}

size_t TESS_ISA_NAME(llama_cpu_attention_bytes)(const llama_attention_shape *shape,
                                                tess_dtype dtype, int32_t threads) {
    (void)dtype;
    return (size_t)state_offset(shape, useful_threads(shape, threads)) * sizeof(float);
}
