/* The kernels of the tensor-parallel layers: embedding, bias and cross-entropy. Threads split the
 * axis that is not summed over, so their number changes no result. */
#include "dtensor/backend/cpu/kernels.h"
#include "dtensor/core/scalar.h"

#include <math.h>

/* Columns go to threads in strips, so that no two write one cache line. */
#define STRIP_NUMEL 64

typedef struct embedding_job {
    tess_cpu_launch launch;
    tess_embedding_args args;
} embedding_job;

typedef struct bias_job {
    tess_cpu_launch launch;
    tess_bias_args args;
} bias_job;

typedef struct count_job {
    tess_cpu_launch launch;
    tess_count_args args;
} count_job;

typedef struct loss_job {
    tess_cpu_launch launch;
    tess_cross_entropy_args args;
} loss_job;

/* The table's row for a token, or -1 if another shard has it. */
static int64_t table_row(const tess_embedding_args *args, int64_t token) {
    const int64_t row = args->ids[token] - args->first_row;
    return row >= 0 && row < args->rows ? row : -1;
}

static void *activation_at(const tess_embedding_args *args, int64_t token, int64_t column) {
    return tess_element(args->activations, args->activation_dtype,
                        token * (args->width + args->padding) + column);
}

static void *matrix_at(const tess_bias_args *args, int64_t row, int64_t column) {
    return tess_element(args->matrix, args->matrix_dtype,
                        row * (args->columns + args->padding) + column);
}

static int64_t logits_of(const tess_cross_entropy_args *args, int64_t token) {
    return token * (args->columns + args->padding);
}

static void look_up_tokens(const void *data, int64_t begin, int64_t end) {
    const tess_embedding_args *args = &((const embedding_job *)data)->args;
    for (int64_t token = begin; token < end; token++) {
        void *dst = activation_at(args, token, 0);
        const int64_t row = table_row(args, token);
        if (row < 0) {
            memset(dst, 0, (size_t)args->width * tess_dtype_bytes(args->activation_dtype));
        } else {
            const void *src = tess_element(args->table, args->table_dtype, row * args->width);
            tess_host_cast(dst, args->activation_dtype, src, args->table_dtype, args->width);
        }
    }
}

tess_status tess_cpu_embedding_forward(tess_stream *stream, const tess_embedding_args *args) {
    if (args->width == 0) return TESS_OK;
    embedding_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, look_up_tokens, args->tokens, args->width, &job,
                                sizeof job);
}

static void scatter_strips(const void *data, int64_t begin, int64_t end) {
    const embedding_job *job = data;
    const tess_embedding_args *args = &job->args;
    const int64_t first = begin * STRIP_NUMEL;
    const int64_t numel = tess_min(end * STRIP_NUMEL, args->width) - first;
    for (int64_t token = 0; token < args->tokens; token++) {
        const int64_t row = table_row(args, token);
        if (row < 0 || args->ids[token] == args->frozen - 1) continue;
        void *dst = tess_element(args->table, args->table_dtype, row * args->width + first);
        const void *src = activation_at(args, token, first);
        job->launch.simd->scale(dst, args->table_dtype, src, args->activation_dtype, numel, 1,
                                true);
    }
}

tess_status tess_cpu_embedding_backward(tess_stream *stream, const tess_embedding_args *args) {
    embedding_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, scatter_strips, tess_ceil_div(args->width, STRIP_NUMEL),
                                args->tokens * STRIP_NUMEL, &job, sizeof job);
}

static void add_bias_to_rows(const void *data, int64_t begin, int64_t end) {
    const bias_job *job = data;
    const tess_bias_args *args = &job->args;
    for (int64_t row = begin; row < end; row++) {
        job->launch.simd->scale(matrix_at(args, row, 0), args->matrix_dtype, args->bias,
                                args->bias_dtype, args->columns, 1, true);
    }
}

tess_status tess_cpu_bias_forward(tess_stream *stream, const tess_bias_args *args) {
    bias_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, add_bias_to_rows, args->rows, args->columns, &job,
                                sizeof job);
}

static void sum_strips(const void *data, int64_t begin, int64_t end) {
    const bias_job *job = data;
    const tess_bias_args *args = &job->args;
    const int64_t last = tess_min(end * STRIP_NUMEL, args->columns);
    for (int64_t first = begin * STRIP_NUMEL; first < last; first += TESS_BLOCK_NUMEL) {
        const int64_t numel = tess_min(TESS_BLOCK_NUMEL, last - first);
        float sums[TESS_BLOCK_NUMEL] = {0};
        for (int64_t row = 0; row < args->rows; row++) {
            const void *src = matrix_at(args, row, first);
            job->launch.simd->scale(sums, TESS_F32, src, args->matrix_dtype, numel, 1, true);
        }
        job->launch.simd->scale(tess_element(args->bias, args->bias_dtype, first), args->bias_dtype,
                                sums, TESS_F32, numel, 1, args->accumulate);
    }
}

tess_status tess_cpu_bias_backward(tess_stream *stream, const tess_bias_args *args) {
    bias_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, sum_strips, tess_ceil_div(args->columns, STRIP_NUMEL),
                                args->rows * STRIP_NUMEL, &job, sizeof job);
}

static tess_status run_count(const void *data) {
    const tess_count_args *args = &((const count_job *)data)->args;
    int64_t count = 0;
    for (int64_t i = 0; i < args->tokens; i++) count += args->targets[i] != args->ignore_index;
    *args->count = (args->accumulate ? *args->count : 0) + (double)count;
    return TESS_OK;
}

tess_status tess_cpu_count_targets(tess_stream *stream, const tess_count_args *args) {
    count_job job = {.args = *args};
    return tess_cpu_launch_function(stream, run_count, &job, sizeof job);
}

/* `numel` logits from element `first` as f32: where they are, or else converted into `block`. */
static const float *read_logits(const tess_cross_entropy_args *args, int64_t first, int64_t numel,
                                float *block) {
    const void *logits = tess_element(args->logits, args->dtype, first);
    if (args->dtype == TESS_F32) return logits;
    tess_host_cast(block, TESS_F32, logits, args->dtype, numel);
    return block;
}

/* What to subtract before exp. Where all logits are masked, their maximum would give NaN. */
static float shift_of(float max) {
    return max == -INFINITY ? 0 : max;
}

static void summarise_tokens(const void *data, int64_t begin, int64_t end) {
    const loss_job *job = data;
    const tess_cross_entropy_args *args = &job->args;
    float block[TESS_BLOCK_NUMEL];
    for (int64_t token = begin; token < end; token++) {
        const int64_t target = args->targets[token] - args->first_column;
        tess_softmax_stats stats = {.max = -INFINITY};
        double sum = 0;
        for (int64_t first = 0; first < args->columns; first += TESS_BLOCK_NUMEL) {
            const int64_t numel = tess_min(TESS_BLOCK_NUMEL, args->columns - first);
            const float *logits = read_logits(args, logits_of(args, token) + first, numel, block);
            const float max = job->launch.simd->max(logits, numel);
            if (max > stats.max) {
                sum *= exp((double)stats.max - max);
                stats.max = max;
            }
            sum += job->launch.simd->sum_exp(logits, numel, shift_of(stats.max));
            if (target >= first && target < first + numel) stats.target = logits[target - first];
        }
        stats.sum = (float)sum;
        args->stats[args->shard * args->tokens + token] = stats;
    }
}

tess_status tess_cpu_softmax_stats(tess_stream *stream, const tess_cross_entropy_args *args) {
    loss_job job = {.args = *args};
    return tess_cpu_launch_loop(stream, summarise_tokens, args->tokens, args->columns, &job,
                                sizeof job);
}

/* A token's statistics over the whole vocabulary; the sum is NaN if its target is outside that. */
static tess_softmax_stats merge_shards(const tess_cross_entropy_args *args, int64_t token) {
    const tess_softmax_stats *stats = args->stats + token;
    tess_softmax_stats all = {.max = -INFINITY};
    for (int64_t shard = 0; shard < args->shards; shard++) {
        all.max = fmaxf(all.max, stats[shard * args->tokens].max);
    }
    double sum = 0;
    for (int64_t shard = 0; shard < args->shards; shard++) {
        const tess_softmax_stats *one = &stats[shard * args->tokens];
        sum += one->sum * exp((double)one->max - shift_of(all.max));
        all.target += one->target;
    }
    const int32_t target = args->targets[token];
    all.sum = target >= 0 && target < args->vocabulary ? (float)sum : NAN;
    return all;
}

static double token_weight(const tess_cross_entropy_args *args) {
    return *args->token_count == 0 ? 0 : 1 / *args->token_count;
}

static void differentiate_token(const loss_job *job, int64_t token) {
    const tess_cross_entropy_args *args = &job->args;
    const tess_softmax_stats all = merge_shards(args, token);
    const float weight = (float)(args->grad_scale * token_weight(args));
    const int64_t target = args->targets[token] - args->first_column;
    float block[TESS_BLOCK_NUMEL];
    for (int64_t first = 0; first < args->columns; first += TESS_BLOCK_NUMEL) {
        const int64_t numel = tess_min(TESS_BLOCK_NUMEL, args->columns - first);
        const int64_t element = logits_of(args, token) + first;
        void *dst = tess_element(args->grad, args->dtype, element);
        float *grad = args->dtype == TESS_F32 ? dst : block;
        job->launch.simd->scaled_exp(grad, read_logits(args, element, numel, block), numel, all.max,
                                     weight / all.sum);
        if (target >= first && target < first + numel) grad[target - first] -= weight;
        if (grad == block) tess_host_cast(dst, args->dtype, block, TESS_F32, numel);
    }
}

static void differentiate_tokens(const void *data, int64_t begin, int64_t end) {
    const loss_job *job = data;
    const tess_cross_entropy_args *args = &job->args;
    for (int64_t token = begin; token < end; token++) {
        if (args->targets[token] != args->ignore_index) {
            differentiate_token(job, token);
        } else {
            memset(tess_element(args->grad, args->dtype, logits_of(args, token)), 0,
                   (size_t)args->columns * tess_dtype_bytes(args->dtype));
        }
    }
}

static tess_status run_loss(const void *data) {
    const tess_cross_entropy_args *args = &((const loss_job *)data)->args;
    double sum = 0;
    for (int64_t token = 0; token < args->tokens; token++) {
        if (args->targets[token] == args->ignore_index) continue;
        const tess_softmax_stats all = merge_shards(args, token);
        const double loss = log((double)all.sum) + ((double)all.max - all.target);
        sum += args->quantum ? tess_quantise(token_weight(args) * loss, args->quantum) : loss;
    }
    if (!args->quantum) sum *= token_weight(args);
    *args->loss = (args->accumulate ? *args->loss : 0) + sum;
    return TESS_OK;
}

tess_status tess_cpu_cross_entropy(tess_stream *stream, const tess_cross_entropy_args *args) {
    loss_job job = {.args = *args};
    TESS_TRY(tess_cpu_launch_function(stream, run_loss, &job, sizeof job));
    if (!args->grad || args->columns == 0) return TESS_OK;
    return tess_cpu_launch_loop(stream, differentiate_tokens, args->tokens, args->columns, &job,
                                sizeof job);
}
