/* The rules of the gather hooks. They see nothing but blocks, so each rank tries them alone. */
#include "dtensor/runtime/services.h"
#include "ext/check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define GUARD_BYTES 64
#define LEAST_NUMEL 67
#define POISON 0xA5

/* Even one bit for each value does better. */
#define MAX_RELATIVE_ERROR 0.7

enum { VALUES = TESS_MAX_WIRES, BUFFERS };

/* Blocks in host memory: wire tensors, then values. */
typedef struct sheet {
    tess_dtype dtype;
    char *data[BUFFERS];
} sheet;

typedef struct bench {
    const tess_trial *trial;
    const tess_ext_form *form;
    tess_stream *stream;
    int64_t count;
    float *statistics; /* on the host: of the two halves, and of the whole */
    sheet given, wires, first, second;
    char *device[BUFFERS];
    const char *hook, *rule; /* being tried */
} bench;

static size_t bytes_of(const bench *b, const sheet *s, int buffer, int64_t count) {
    const tess_ext_wire *wires = b->form->wires;
    if (buffer == VALUES)
        return (size_t)(count * b->form->block_numel) * tess_dtype_bytes(s->dtype);
    if (buffer >= b->form->wire_count) return 0;
    return (size_t)(count * wires[buffer].numel) * tess_dtype_bytes(wires[buffer].dtype);
}

static tess_status broken(bench *b, const char *rule, const char *what, int buffer) {
    b->rule = rule;
    return TESS_FAIL(TESS_ERR_MISMATCH, "%s \"%s\"", what,
                     buffer == VALUES ? "values" : b->form->wires[buffer].name);
}

static bool writes(tess_gather_hook hook, int buffer) {
    return hook != TESS_HOOK_STATISTICS && (buffer == VALUES) == (hook == TESS_HOOK_POST_GATHER);
}

/* Fetches an output to `place`, or compares an input with it. */
static tess_status inspect(bench *b, int buffer, bool output, char *place, size_t bytes,
                           int poison) {
    unsigned char *found = NULL;
    tess_status status = TESS_OK;
    TESS_TRY(TESS_NEW(found, bytes + GUARD_BYTES));
    TESS_TRY_GOTO(tess_op_download(b->stream, found, b->device[buffer], bytes + GUARD_BYTES));
    for (size_t i = bytes; i < bytes + GUARD_BYTES; i++)
        if (found[i] != poison)
            TESS_TRY_GOTO(broken(b, "stays in bounds", "it wrote past the end of", buffer));
    if (output)
        memcpy(place, found, bytes);
    else if (memcmp(place, found, bytes) != 0)
        status = broken(b, "leaves its input alone", "it changed", buffer);
cleanup:
    free(found);
    return status;
}

/* Runs a hook on some blocks of `from`, over outputs of `poison`, and puts the result in `to`. */
static tess_status run(bench *b, tess_gather_hook hook, const sheet *from, const sheet *to,
                       tess_span span, int poison) {
    const int64_t count = span.end - span.begin;
    const sheet *values = hook == TESS_HOOK_POST_GATHER ? to : from;
    tess_ext_blocks blocks = {.count = count, .values = b->device[VALUES], .dtype = values->dtype};
    const int first = hook == TESS_HOOK_STATISTICS ? VALUES : 0;
    for (int i = first; i < BUFFERS; i++) {
        const size_t bytes = bytes_of(b, values, i, count);
        if (bytes == 0) continue;
        if (i != VALUES) blocks.wires[i] = b->device[i];
        TESS_TRY(
            tess_op_fill(b->stream, b->device[i], TESS_U8, (int64_t)bytes + GUARD_BYTES, poison));
        if (writes(hook, i)) continue;
        TESS_TRY(tess_op_upload(b->stream, b->device[i],
                                from->data[i] + bytes_of(b, values, i, span.begin), bytes));
    }
    tess_stats before = TESS_STATS, after = TESS_STATS;
    tess_context_stats(b->trial->context, &before);
    b->rule = "it succeeds";
    TESS_TRY(tess_ext_run(b->trial->binding, hook, b->stream, blocks));
    tess_context_stats(b->trial->context, &after);
    b->rule = "allocates nothing";
    if (after.allocations != before.allocations)
        return TESS_FAIL(TESS_ERR_MISMATCH, "it called tess_memory_alloc");
    for (int i = first; i < BUFFERS; i++) {
        const size_t bytes = bytes_of(b, values, i, count);
        if (bytes == 0) continue;
        char *place = (writes(hook, i) ? to : from)->data[i] + bytes_of(b, values, i, span.begin);
        TESS_TRY(inspect(b, i, writes(hook, i), place, bytes, poison));
    }
    return TESS_OK;
}

static tess_status compare(bench *b, tess_gather_hook hook, const sheet *expected, const char *rule,
                           const char *what) {
    for (int i = 0; i < BUFFERS; i++)
        if (writes(hook, i) &&
            memcmp(expected->data[i], b->second.data[i], bytes_of(b, expected, i, b->count)) != 0)
            return broken(b, rule, what, i);
    return TESS_OK;
}

/* Leaves the hook's result in `to`. */
static tess_status try_hook(bench *b, tess_gather_hook hook, const sheet *from, const sheet *to) {
    const tess_span all = {0, b->count};
    b->second.dtype = to->dtype;
    TESS_TRY(run(b, hook, from, to, all, POISON));
    TESS_TRY(run(b, hook, from, &b->second, all, POISON ^ 0xFF));
    TESS_TRY(compare(b, hook, to, "writes all of its output", "old bytes show in"));
    TESS_TRY(run(b, hook, from, &b->second, (tess_span){0, b->count / 2}, POISON));
    TESS_TRY(run(b, hook, from, &b->second, (tess_span){b->count / 2, b->count}, POISON));
    return compare(b, hook, to, "blocks are independent", "cutting the blocks in two changes");
}

static tess_status try_statistics(bench *b) {
    const int64_t n = b->form->statistic_count;
    const tess_span spans[] = {{0, b->count / 2}, {b->count / 2, b->count}, {0, b->count}};
    float *device = b->trial->binding->call.statistics, *host = b->statistics;
    for (int i = 0; i < 3; i++) {
        TESS_TRY(tess_op_fill(b->stream, device, TESS_F32, n, 0.0));
        TESS_TRY(run(b, TESS_HOOK_STATISTICS, &b->given, NULL, spans[i], POISON));
        TESS_TRY(tess_op_download(b->stream, host + i * n, device, (size_t)n * sizeof *host));
    }
    b->rule = "shards combine by maximum";
    for (int64_t i = 0; i < n; i++)
        if (fmaxf(host[i], host[n + i]) != host[2 * n + i])
            return TESS_FAIL(TESS_ERR_MISMATCH,
                             "statistic %" PRId64 " is %g and %g for two shards, but %g for both",
                             i, host[i], host[n + i], host[2 * n + i]);
    return TESS_OK;
}

static tess_status try_round_trip(bench *b) {
    const int64_t block = b->form->block_numel, numel = b->count * block;
    const float *given = (float *)b->given.data[VALUES];
    float *found = (float *)b->second.data[VALUES];
    TESS_TRY(tess_host_cast(found, TESS_F32, b->first.data[VALUES], b->first.dtype, numel));
    double error = 0, size = 0;
    b->rule = "round trip";
    for (int64_t i = 0; i < numel; i++) {
        if (!isfinite(found[i]))
            return TESS_FAIL(TESS_ERR_MISMATCH, "%g%s comes back as %g in %s", given[i],
                             i >= numel - block ? ", in a block of zeros," : "", found[i],
                             tess_dtype_name(b->first.dtype));
        error += ((double)found[i] - given[i]) * ((double)found[i] - given[i]);
        size += (double)given[i] * given[i];
    }
    if (sqrt(error / size) <= MAX_RELATIVE_ERROR) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "the values come back in %s with an error of %.0f%%",
                     tess_dtype_name(b->first.dtype), 100 * sqrt(error / size));
}

static tess_status try_all(bench *b) {
    b->hook = "statistics";
    if (b->form->statistic_count > 0) TESS_TRY(try_statistics(b));
    b->hook = "pre_gather";
    TESS_TRY(try_hook(b, TESS_HOOK_PRE_GATHER, &b->given, &b->wires));
    /* Such values still lack their scale, which the view carries. */
    const bool unscaled = b->form->statistic_count > 0 &&
                          (!b->form->expands || tess_dtype_bytes(b->form->compute_dtype) == 1);
    if (b->form->expands) b->hook = "post_gather";
    for (int turn = 0; turn <= tess_form_is_stored(b->form); turn++) {
        b->first.dtype = turn ? TESS_F32 : b->form->compute_dtype;
        TESS_TRY(try_hook(b, TESS_HOOK_POST_GATHER, &b->wires, &b->first));
        if (!unscaled) TESS_TRY(try_round_trip(b));
    }
    return TESS_OK;
}

/* Blocks of values of both signs and several sizes, the last of which is zeros. */
static tess_status set_up(bench *b) {
    const int64_t block = b->form->block_numel;
    sheet *const sheets[] = {&b->given, &b->wires, &b->first, &b->second};
    const sheet widest = {.dtype = TESS_F64};
    b->count = 4 + tess_ceil_div(LEAST_NUMEL, block);
    for (int i = 0; i < BUFFERS; i++) {
        /* With room for a hook that takes the values to be wider than they are. */
        const size_t bytes = bytes_of(b, &widest, i, b->count) + GUARD_BYTES;
        for (size_t s = 0; s < TESS_COUNT_OF(sheets); s++)
            TESS_TRY(TESS_NEW(sheets[s]->data[i], bytes));
        TESS_TRY(tess_memory_alloc(b->trial->context, TESS_MEMORY_DEVICE, bytes,
                                   (void **)&b->device[i]));
    }
    b->given.dtype = b->wires.dtype = TESS_F32;
    float *values = (float *)b->given.data[VALUES];
    for (int64_t i = 0, n = 0; n < b->count - 1; n += ++i % block == 0)
        values[i] = sinf((float)(i + 1) * 2.4F) * (0.5F + (float)n / (float)b->count);
    return TESS_NEW(b->statistics, 3 * b->form->statistic_count);
}

tess_status tess_trial_wires(const tess_trial *trial) {
    const tess_ext_call *call = &trial->binding->call;
    bench b = {trial, call->form, call->stream, .hook = "describe", .rule = "valid form"};
    tess_status status = TESS_OK;
    if (b.form->wire_count > 0) status = set_up(&b);
    if (b.form->wire_count > 0 && status == TESS_OK) status = try_all(&b);
    status = tess_trial_verdict(trial, b.hook, b.rule, status);
    for (int i = 0; i < BUFFERS; i++) {
        tess_memory_free(trial->context, b.device[i]);
        free(b.given.data[i]);
        free(b.wires.data[i]);
        free(b.first.data[i]);
        free(b.second.data[i]);
    }
    free(b.statistics);
    return status;
}
