/* Attention in blocks, with a running softmax: no [queries, keys] matrix ever exists.
 *
 * A block of scores is stored as [key, query], so that queries lie along the vector lanes. Softmax
 * then needs no sum across lanes, and every product broadcasts elements of one operand against
 * rows of the other. A block of queries meets only the keys that one of them sees. */
#include "dtensor/backend/cpu/tile.h"
#include "dtensor/nn/cpu/slots.h"

#include <float.h>

enum {
    TILE_ROWS = TESS_VECTOR_BYTES == 64 ? 8 : 6,
    QUERIES = 32, /* in a block; a multiple of TILE_COLUMNS */
    KEYS = 96     /* in a block */
};

/* c[r, :] (+)= the sum over k of a[r * a_row + k * a_depth] * b[k, :]. `b` and `c` have `columns`
 * columns, a multiple of TILE_COLUMNS. An odd number of rows is taken for one more. */
typedef struct product {
    const float *a, *b;
    float *c;
    int64_t a_row, a_depth, rows, columns, depth;
    bool accumulate;
} product;

SPECIALISED int64_t multiply_rows(product p, int64_t row, int64_t column, int rows) {
    for (; row + rows <= p.rows + 1; row += rows) {
        const tile t = {p.a + row * p.a_row,
                        p.b + column,
                        p.depth,
                        p.c + row * p.columns + column,
                        p.columns,
                        1,
                        p.accumulate};
        multiply_tile(&t, rows, p.a_row, p.a_depth, p.columns, false);
    }
    return row;
}

static __attribute__((noinline)) void multiply(const product *p) {
    for (int64_t column = 0; column < p->columns; column += TILE_COLUMNS) {
        const int64_t row = multiply_rows(*p, 0, column, TILE_ROWS);
        multiply_rows(*p, multiply_rows(*p, row, column, 4), column, 2);
    }
}

/* A task is one query head of one sample. */
typedef struct attention_job {
    tess_cpu_launch launch;
    tess_attention_args args;
    int64_t first_task, workers;
} attention_job;

/* One worker's f32 copy of the head that it works on. Padding holds zeros. */
typedef struct head_state {
    const tess_attention_args *args;
    int64_t sample, head, kv_head;
    int64_t dim, width;          /* head_dim, and that padded to whole tiles */
    int64_t length;              /* the keys, padded like the queries to whole blocks */
    float *k, *v, *dk, *dv;      /* [length, width], one after another */
    float *q, *dout, *rows;      /* [QUERIES, width] */
    float *q_t, *dout_t, *sum_t; /* [width, QUERIES]; sum_t gathers the output, or dq */
    float *p, *dp;               /* [KEYS, QUERIES] */
} head_state;

/* The workspace holds the dk and dv of one group of heads, and then each worker's buffers. */
static int64_t state_offset(const tess_attention_shape *shape, int64_t worker) {
    const int64_t width = tess_round_up(shape->head_dim, TILE_COLUMNS);
    const int64_t head = tess_round_up(shape->keys, QUERIES) * width;
    return 2 * head + worker * (4 * head + 6 * QUERIES * width + 2 * KEYS * QUERIES);
}

static head_state state_of(const tess_attention_args *args, int64_t worker, int64_t task) {
    const tess_attention_shape *shape = &args->shape;
    head_state s = {.args = args,
                    .sample = task / shape->heads,
                    .head = task % shape->heads,
                    .kv_head = task % shape->heads / (shape->heads / shape->kv_heads),
                    .dim = shape->head_dim,
                    .width = tess_round_up(shape->head_dim, TILE_COLUMNS),
                    .length = tess_round_up(shape->keys, QUERIES)};
    float *next = (float *)args->workspace + state_offset(shape, worker);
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
    tess_pitched rows;
    int64_t count;
} strip;

static strip query_strip(const head_state *s, tess_pitched rows, int64_t first) {
    const tess_attention_shape *shape = &s->args->shape;
    const int64_t token = s->sample * shape->queries + first;
    return (strip){tess_pitched_at(rows, shape->dtype, token, s->head * s->dim),
                   tess_min(QUERIES, shape->queries - first)};
}

static strip key_strip(const head_state *s, tess_pitched rows, int64_t first, int64_t end) {
    const tess_attention_shape *shape = &s->args->shape;
    const int64_t token = s->sample * shape->keys + first;
    return (strip){tess_pitched_at(rows, shape->dtype, token, s->kv_head * s->dim), end - first};
}

SPECIALISED void read_rows(tess_dtype dtype, const head_state *s, float *dst, strip from,
                           float scale) {
    const int64_t dim = s->dim;
    for (int64_t row = 0; row < from.count; row++, dst += s->width) {
#pragma omp simd
        for (int64_t i = 0; i < dim; i++) {
            dst[i] = load(from.rows.data, dtype, row * from.rows.stride + i) * scale;
        }
        if (s->width > dim) memset(dst + dim, 0, (s->width - dim) * sizeof(float));
    }
    memset(dst, 0, (tess_round_up(from.count, QUERIES) - from.count) * s->width * sizeof(float));
}

static void read_strip(const head_state *s, float *dst, strip from, float scale) {
    FOR_DTYPE(s->args->shape.dtype, read_rows, s, dst, from, scale);
}

SPECIALISED void write_rows(tess_dtype dtype, const head_state *s, strip to, const float *src,
                            float scale) {
    const int64_t dim = s->dim;
    for (int64_t row = 0; row < to.count; row++, src += s->width) {
#pragma omp simd
        for (int64_t i = 0; i < dim; i++) {
            store(to.rows.data, dtype, row * to.rows.stride + i, src[i] * scale);
        }
    }
}

static void write_strip(const head_state *s, strip to, const float *src, float scale) {
    FOR_DTYPE(s->args->shape.dtype, write_rows, s, to, src, scale);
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

static void read_keys_and_values(const head_state *s) {
    read_strip(s, s->k, key_strip(s, s->args->k, 0, s->args->shape.keys), 1);
    read_strip(s, s->v, key_strip(s, s->args->v, 0, s->args->shape.keys), 1);
}

/* Where the block of queries from `position` on meets the keys [key, key + keys). */
typedef struct block {
    int64_t position, key, keys;
} block;

/* How far a query looks ahead. */
static int64_t reach(const tess_attention_shape *shape) {
    return shape->causal ? 0 : (shape->window ? shape->window : shape->keys) - 1;
}

/* Blocks begin and end at even keys, or at the last, since a product rounds its rows up. */
static block next_block(const head_state *s, block at) {
    const tess_attention_shape *shape = &s->args->shape;
    const int64_t end =
        tess_min(tess_round_up(at.position + QUERIES + reach(shape), 2), shape->keys);
    return (block){at.position, at.key + at.keys, tess_min(KEYS, end - at.key - at.keys)};
}

static block first_block(const head_state *s, int64_t query) {
    const tess_attention_shape *shape = &s->args->shape;
    const int64_t position = shape->keys - shape->queries + query;
    const int64_t key = shape->window ? tess_max(0, position - shape->window + 1) / 2 * 2 : 0;
    return next_block(s, (block){position, key, 0});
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
    const tess_attention_shape *shape = &s->args->shape;
    score(s, at, s->p, s->k, s->q_t);
    for (int64_t key = 0; (shape->causal || shape->window) && key < at.keys; key++) {
        /* The block's queries [first, end) see this key. */
        const int64_t own = at.key + key - at.position, first = own - reach(shape);
        const int64_t end = shape->window ? tess_min(own + shape->window, QUERIES) : QUERIES;
        if (first <= 0 && end == QUERIES) continue;
        float *row = s->p + key * QUERIES;
#pragma omp simd
        for (int32_t i = 0; i < QUERIES; i++) {
            row[i] = ((i < (int32_t)first) | (i >= (int32_t)end)) ? -INFINITY : row[i];
        }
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

/* Reads a block's scaled queries, clears its sums and returns their number. */
static int64_t begin_queries(const head_state *s, int64_t query) {
    const strip from = query_strip(s, s->args->q, query);
    read_strip(s, s->q, from, (float)s->args->shape.scale);
    transpose(s->q_t, s->q, QUERIES, s->width);
    memset(s->sum_t, 0, s->width * QUERIES * sizeof(float));
    return from.count;
}

static float *block_lse(const head_state *s, int64_t query) {
    const tess_attention_shape *shape = &s->args->shape;
    return s->args->lse + (s->sample * shape->heads + s->head) * shape->queries + query;
}

static void forward_queries(const head_state *s, int64_t query) {
    const int64_t count = begin_queries(s, query);
    float peak[QUERIES], total[QUERIES] = {0};
    /* Finite, since a query may see none of the first keys. */
    for (int i = 0; i < QUERIES; i++) peak[i] = -FLT_MAX;
    for (block at = first_block(s, query); at.keys > 0; at = next_block(s, at)) {
        masked_scores(s, at);
        advance_softmax(s, at, peak, total);
        sum_over_keys(s, at, s->v, s->p);
    }
    float *lse = block_lse(s, query);
    for (int64_t i = 0; i < count; i++) lse[i] = peak[i] + logf(total[i]);
    for (int i = 0; i < QUERIES; i++) total[i] = 1 / total[i];
    scale_columns(s->sum_t, s->dim, total);
    transpose(s->rows, s->sum_t, s->width, QUERIES);
    write_strip(s, query_strip(s, s->args->out, query), s->rows, 1);
}

static void forward_workers(const void *data, int64_t begin, int64_t end) {
    const attention_job *job = data;
    const tess_attention_shape *shape = &job->args.shape;
    const int64_t tasks = shape->samples * shape->heads, first = tasks * begin / job->workers;
    for (int64_t task = first; task < tasks * end / job->workers; task++) {
        const head_state s = state_of(&job->args, begin, task);
        if (task == first || task % (shape->heads / shape->kv_heads) == 0) read_keys_and_values(&s);
        for (int64_t query = 0; query < shape->queries; query += QUERIES) {
            forward_queries(&s, query);
        }
    }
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

static void backward_queries(const head_state *s, int64_t query) {
    const int64_t count = begin_queries(s, query);
    read_strip(s, s->dout, query_strip(s, s->args->dout, query), 1);
    read_strip(s, s->rows, query_strip(s, s->args->out, query), 1);
    transpose(s->dout_t, s->dout, QUERIES, s->width);
    float lse[QUERIES] = {0}, mean_dp[QUERIES];
    memcpy(lse, block_lse(s, query), count * sizeof(float));
    for (int64_t row = 0; row < QUERIES; row++) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t i = row * s->width; i < (row + 1) * s->width; i++) {
            dot += s->dout[i] * s->rows[i];
        }
        mean_dp[row] = dot;
    }
    for (block at = first_block(s, query); at.keys > 0; at = next_block(s, at)) {
        masked_scores(s, at);
        score(s, at, s->dp, s->v, s->dout_t);
        softmax_backward(s->p, s->dp, at.keys, lse, mean_dp);
        sum_over_queries(s, at, s->dv, s->p, s->dout);
        sum_over_queries(s, at, s->dk, s->dp, s->q);
        sum_over_keys(s, at, s->k, s->dp);
    }
    transpose(s->rows, s->sum_t, s->width, QUERIES);
    write_strip(s, query_strip(s, s->args->dq, query), s->rows, (float)s->args->shape.scale);
}

static void backward_workers(const void *data, int64_t begin, int64_t end) {
    const attention_job *job = data;
    for (int64_t worker = begin; worker < end; worker++) {
        const head_state s = state_of(&job->args, worker, job->first_task + worker);
        read_keys_and_values(&s);
        memset(s.dk, 0, 2 * s.length * s.width * sizeof(float));
        for (int64_t query = 0; query < job->args.shape.queries; query += QUERIES) {
            backward_queries(&s, query);
        }
    }
}

/* For some keys, adds each worker's dk and dv to its group's, and writes those after the last. */
static void add_to_groups(const void *data, int64_t begin, int64_t end) {
    const attention_job *job = data;
    const int64_t group = job->args.shape.heads / job->args.shape.kv_heads;
    for (int64_t i = 0; i < 2 * job->workers; i++) {
        const head_state s = state_of(&job->args, i / 2, job->first_task + i / 2);
        const int64_t at = (i % 2 * s.length + begin) * s.width;
        float *total = (float *)job->args.workspace + at;
        job->launch.simd->scale(total, TESS_F32, s.dk + at, TESS_F32, (end - begin) * s.width, 1,
                                s.head % group > 0);
        if (s.head % group < group - 1) continue;
        write_strip(&s, key_strip(&s, i % 2 ? job->args.dv : job->args.dk, begin, end), total, 1);
    }
}

/* In backward, heads run side by side but add up in order, so no sum depends on the threads. */
static tess_status run(const void *data) {
    attention_job job = *(const attention_job *)data;
    const tess_attention_shape *shape = &job.args.shape;
    const int64_t tasks = shape->samples * shape->heads;
    const bool small = tasks * shape->queries * shape->keys < TESS_PARALLEL_GRAIN;
    const int32_t threads = small ? 1 : job.launch.threads;
    for (; job.first_task < tasks; job.first_task += job.args.backward ? threads : tasks) {
        job.workers = tess_min(threads, tasks - job.first_task);
        tess_parallel_for(threads, job.workers, 1,
                          job.args.backward ? backward_workers : forward_workers, &job);
        if (job.args.backward)
            tess_parallel_for(threads, shape->keys, QUERIES, add_to_groups, &job);
    }
    return TESS_OK;
}

tess_status TESS_ISA_NAME(tess_nn_attend)(tess_stream *stream, const tess_attention_args *args) {
    attention_job job = {.args = *args};
    return tess_cpu_launch_function(stream, run, &job, sizeof job);
}

int64_t TESS_ISA_NAME(tess_nn_attend_bytes)(const tess_attention_shape *shape, int32_t threads) {
    const int64_t workers = tess_min(threads, shape->samples * shape->heads);
    return state_offset(shape, workers) * (int64_t)sizeof(float);
}
