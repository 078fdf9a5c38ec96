#include "dtensor/nn/rope.h"

#include <math.h>
#include <stddef.h>
#include <stdlib.h>

static bool is_positive(double value) {
    return value > 0 && isfinite(value);
}

static tess_status check(const tess_rope_opts *o, int64_t head_dim) {
    if ((unsigned)o->kind > TESS_ROPE_LONGROPE) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is no kind of RoPE", (int)o->kind);
    }
    if (o->dims < 2 || o->dims > head_dim || o->dims % 2) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "RoPE cannot turn %" PRId64 " of a head's %" PRId64 " elements in pairs",
                         o->dims, head_dim);
    }
    const bool ramp = o->kind == TESS_ROPE_LLAMA3 || o->kind == TESS_ROPE_YARN;
    const bool listed = o->kind == TESS_ROPE_LONGROPE;
    const char *fault = NULL;
    if (!is_positive(o->theta) || !is_positive(o->magnitude)) fault = "theta and magnitude";
    if ((ramp || o->kind == TESS_ROPE_LINEAR) && !is_positive(o->factor)) fault = "factor";
    if ((ramp || listed) && !is_positive(o->original_length)) fault = "original_length";
    if (ramp && (!is_positive(o->slow_turns) || !(o->fast_turns >= o->slow_turns))) {
        fault = "slow_turns, and fast_turns no smaller";
    }
    for (int64_t i = 0; listed && i < o->dims / 2; i++) {
        if (!o->short_factors || !o->long_factors || !is_positive(o->short_factors[i]) ||
            !is_positive(o->long_factors[i])) {
            fault = "short_factors and long_factors";
        }
    }
    return fault ? TESS_FAIL(TESS_ERR_ARGUMENT, "this RoPE needs positive %s", fault) : TESS_OK;
}

/* The pair, as a real number, that turns this often in original_length positions. */
static double pair_with_turns(const tess_rope_opts *o, double turns) {
    return (double)o->dims * log(o->original_length / (2 * M_PI * turns)) / (2 * log(o->theta));
}

/* How much of a frequency stays unscaled. */
static double kept_share(const tess_rope_opts *o, int64_t pair, double plain) {
    if (o->kind == TESS_ROPE_LLAMA3) {
        const double turns = o->original_length * plain / (2 * M_PI);
        return (turns - o->slow_turns) / (o->fast_turns - o->slow_turns);
    }
    if (o->kind != TESS_ROPE_YARN) return 0;
    double first = pair_with_turns(o, o->fast_turns), last = pair_with_turns(o, o->slow_turns);
    first = fmax(o->no_truncate ? first : floor(first), 0);
    last = fmin(o->no_truncate ? last : ceil(last), (double)o->dims - 1);
    return 1 - ((double)pair - first) / (last == first ? 0.001 : last - first);
}

static double frequency(const tess_rope_opts *o, int64_t pair, bool is_short) {
    const double plain = pow(o->theta, -2.0 * (double)pair / (double)o->dims);
    if (o->kind == TESS_ROPE_DEFAULT) return plain;
    if (o->kind == TESS_ROPE_LONGROPE) {
        return plain / (is_short ? o->short_factors : o->long_factors)[pair];
    }
    const double kept = fmin(1, fmax(0, kept_share(o, pair, plain)));
    return plain * (kept + (1 - kept) / o->factor);
}

static void fill_rows(const tess_rope_opts *o, float *table, int64_t rows, bool is_short) {
    const int64_t half = o->dims / 2;
    for (int64_t pair = 0; pair < half; pair++) {
        /* Angles are rounded to f32, as they were when the model was pretrained. */
        const float step = (float)frequency(o, pair, is_short);
        for (int64_t t = 0; t < rows; t++) {
            table[o->dims * t + pair] = cosf((float)t * step) * (float)o->magnitude;
            table[o->dims * t + half + pair] = sinf((float)t * step) * (float)o->magnitude;
        }
    }
}

static tess_status upload(tess_context *context, const tess_rope_opts *o, int64_t short_rows,
                          int64_t rows, void **table) {
    const size_t bytes = (size_t)(rows * o->dims) * sizeof(float);
    TESS_TRY(tess_memory_alloc(context, TESS_MEMORY_DEVICE, bytes, table));
    float *values = NULL;
    TESS_TRY(TESS_NEW(values, rows * o->dims));
    fill_rows(o, values, short_rows, true);
    fill_rows(o, values + short_rows * o->dims, rows - short_rows, false);
    const tess_status status = tess_op_upload(tess_context_stream(context), *table, values, bytes);
    free(values);
    return status;
}

tess_status tess_nn_rope_declare(tess_nn_rope *rope, tess_layer_setup *setup,
                                 const tess_rope_opts *given, int64_t head_dim) {
    if (!given) return TESS_OK;
    tess_rope_opts o;
    TESS_TRY(TESS_IMPORT(tess_rope_opts, &o, given));
    if (!o.dims) o.dims = head_dim;
    if (!o.theta) o.theta = 10000;
    if (!o.magnitude) o.magnitude = 1;
    TESS_TRY(check(&o, head_dim));
    *rope = (tess_nn_rope){head_dim, o.dims, NULL, setup->whole_length};
    uint64_t key = tess_digest_bytes(0, &o, offsetof(tess_rope_opts, short_factors));
    if (o.kind == TESS_ROPE_LONGROPE) {
        rope->short_length = (int64_t)fmin(o.original_length, (double)setup->whole_length);
        key = tess_digest_bytes(key, o.short_factors, o.dims / 2 * sizeof(double));
        key = tess_digest_bytes(key, o.long_factors, o.dims / 2 * sizeof(double));
    }
    tess_nn_site *site = tess_nn_site_of(setup);
    const int32_t known = site->shared_count;
    tess_nn_shared *shared = NULL;
    TESS_TRY(tess_nn_share(setup, key, &shared));
    if (site->shared_count > known) {
        const int64_t rows = rope->short_length +
                             (rope->short_length < setup->whole_length ? setup->whole_length : 0);
        tess_nn_take(&site->table_bytes, rows * o.dims * (int64_t)sizeof(float));
        if (setup->context) {
            TESS_TRY(upload(setup->context, &o, rope->short_length, rows, &shared->table));
        }
    }
    rope->table = shared->table;
    return TESS_OK;
}

tess_status tess_nn_rope_apply(const tess_nn_rope *rope, const tess_layer_pass *pass,
                               const tess_tensor *rows, int64_t heads, bool inverse) {
    if (!rope->dims) return TESS_OK;
    const int64_t first = pass->whole_length > rope->short_length ? rope->short_length : 0;
    const tess_nn_rope_args args = {.dtype = rows->dtype,
                                    .inverse = inverse,
                                    .tokens = pass->run->tokens,
                                    .heads = heads,
                                    .head_dim = rope->head_dim,
                                    .dims = rope->dims,
                                    .positions = pass->positions,
                                    .table = rope->table + first * rope->dims,
                                    .x = tess_nn_pitched(rows, 0)};
    return pass->run->kernels->rope(pass->stream, &args);
}
