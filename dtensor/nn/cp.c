/* A rank's queries stay where they are, and meet the keys and values of the whole sample.
 *
 * The work goes in rounds of one sample and some of its KV heads. While a round computes, another
 * stream sums the gradients of the round before over the ranks, and gathers for the round after.
 * So whole keys and values exist for two rounds at a time, and backward gathers them again.
 *
 * Each of a rank's two stretches is a run of ordinary attention, in which the keys end where the
 * stretch does and only the last positions ask. */
#include "dtensor/nn/cp.h"

#include "dtensor/runtime/services.h"

#include <stdlib.h>

/* Nothing hides the first gather and the last sum, but smaller rounds would not fill a GPU. */
enum { LEAST_ROUNDS = 4 };

tess_status tess_cp_carrier_create(tess_cp_carrier *carrier, const tess_layer_setup *setup) {
    TESS_TRY(TESS_NEW(carrier->starts, setup->whole_length));
    TESS_TRY(tess_event_create(setup->context, &carrier->gathered));
    TESS_TRY(tess_event_create(setup->context, &carrier->handoff));
    return tess_stream_create(setup->context, "cp", TESS_STREAM_COMMUNICATION, &carrier->stream);
}

void tess_cp_carrier_release(tess_cp_carrier *carrier) {
    tess_stream_release(&carrier->stream);
    tess_event_release(&carrier->gathered);
    tess_event_release(&carrier->handoff);
    free(carrier->starts);
}

/* A window that looks ahead needs keys after the last query, yet in a run the queries come last.
 * They are therefore followed by queries of zeros, whose outputs have no gradient. */
static bool pads_queries(const tess_attention_shape *s) {
    return s->window && !s->causal;
}

/* Room for the lse of a stretch's runs, each on 16 bytes. */
static int64_t stretch_lse_numel(const tess_attention_shape *largest) {
    return tess_round_up(largest->heads * largest->queries, 4) + 4;
}

/* There are several queries and more keys, so that cuDNN aligns every run at its last query. */
static tess_attention_shape largest_run(tess_attention_shape s, int64_t share) {
    const int64_t kv_heads = s.kv_heads, group = s.heads / kv_heads, length = s.keys;
    while (s.kv_heads > 1 &&
           (kv_heads % s.kv_heads || s.samples * (kv_heads / s.kv_heads) < LEAST_ROUNDS)) {
        s.kv_heads--;
    }
    s.heads = s.kv_heads * group;
    s.samples = 1;
    s.queries = tess_min((share + 1) / 2 + (pads_queries(&s) ? s.window - 1 : 0), length);
    if (s.window) s.keys = tess_min(s.queries + s.window - 1, length);
    s.queries = tess_max(s.queries, 2);
    s.keys = tess_max(s.keys, s.queries + 1);
    return s;
}

tess_cp_plan tess_cp_declare(tess_layer_setup *setup, const tess_cp_carrier *carrier,
                             const tess_attention_shape *whole) {
    const int64_t share = tess_ceil_div(whole->keys, setup->cp_size);
    tess_cp_plan plan = {carrier, largest_run(*whole, share), whole->keys};
    const tess_attention_shape *s = &plan.largest;
    const int64_t element = (int64_t)tess_dtype_bytes(s->dtype), sum = sizeof(float);
    const int64_t width = 2 * s->kv_heads * s->head_dim, numel = setup->cp_size * share * width;
    const int64_t rounds = whole->samples * (whole->kv_heads / s->kv_heads);
    int64_t *scratch = &setup->scratch_bytes;
    plan.grads = tess_nn_take(scratch, s->keys * width * element);
    for (int i = 0; i < tess_min(rounds, 2); i++) {
        plan.in_order[i] = tess_nn_take(scratch, numel * element);
        plan.sums[i] = tess_nn_take(scratch, numel * sum);
    }
    for (int i = 0; pads_queries(s) && i < 4; i++) {
        plan.padded[i] = tess_nn_take(scratch, s->queries * s->heads * s->head_dim * element);
    }
    plan.lse_numel = rounds * 2 * stretch_lse_numel(s);
    tess_nn_traffic *traffic = tess_nn_site_of(setup)->traffic;
    const int64_t received = (setup->cp_size - 1) * whole->kv_heads * 2 * s->head_dim;
    traffic[TESS_NN_FORWARD].cp_bytes += received * element;
    traffic[TESS_NN_BACKWARD].cp_bytes += received * (element + sum);
    return plan;
}

/* One call of tess_cp_attend. */
typedef struct job {
    const tess_cp_plan *plan;
    tess_attention *path;
    const tess_layer_pass *pass;
    const tess_attention_args *own;
    tess_stream *side;
    tess_dtype dtype;
    int32_t rank, size;
    int64_t share;  /* the rows that each rank has in a collective; the last may be padding */
    int64_t width;  /* of a round's keys, which its values follow in a row */
    int64_t rounds; /* of one sample */
} job;

typedef struct rows {
    tess_pitched at;
    tess_dtype dtype;
} rows;

static rows skip(rows from, int64_t row, int64_t column) {
    return (rows){tess_pitched_at(from.at, from.dtype, row, column), from.dtype};
}

static rows in_scratch(const job *j, int64_t offset, tess_dtype dtype) {
    return (rows){{(char *)j->pass->scratch + offset, 2 * j->width}, dtype};
}

/* A round's part of one of the caller's tensors, in which it has `width` columns. */
static rows of_round(const job *j, int64_t round, tess_pitched own, int64_t width) {
    return skip((rows){own, j->dtype}, round / j->rounds * j->pass->length,
                round % j->rounds * width);
}

static tess_status copy(tess_stream *stream, rows to, rows from, int64_t count, int64_t width,
                        bool add) {
    if (count <= 0) return TESS_OK;
    const tess_strided walk = {2, 0, 0, {count, width}, {to.at.stride, 1}, {from.at.stride, 1}};
    const tess_copy_args args = {to.at.data, from.at.data, to.dtype, from.dtype, walk, add};
    return tess_kernels(stream, TESS_MEMORY_DEVICE)->copy(stream, &args);
}

/* The tokens of a rank's early (0) or late (1) stretch, which start at *row of its share. */
static tess_span stretch_of(const job *j, int32_t rank, int64_t which, int64_t *row) {
    int64_t bounds[4];
    tess_cp_share(j->pass->whole_length, j->size, rank, bounds);
    *row = which * (bounds[1] - bounds[0]);
    return (tess_span){bounds[2 * which], bounds[2 * which + 1]};
}

/* Copies the rows of `tokens` from the ranks' shares to `in_order`, or adds them the other way. */
static tess_status reorder(const job *j, tess_stream *stream, rows by_rank, rows in_order,
                           tess_span tokens, bool add_back) {
    for (int32_t i = 0; i < 2 * j->size; i++) {
        int64_t row = 0;
        const tess_span stretch = stretch_of(j, i / 2, i % 2, &row);
        const int64_t first = tess_max(stretch.begin, tokens.begin);
        const int64_t count = tess_min(stretch.end, tokens.end) - first;
        if (count <= 0) continue;
        const rows sides[] = {skip(in_order, first - tokens.begin, 0),
                              skip(by_rank, i / 2 * j->share + row + first - stretch.begin, 0)};
        TESS_TRY(copy(stream, sides[add_back], sides[!add_back], count, 2 * j->width, add_back));
    }
    return TESS_OK;
}

/* The side stream has waited for the round before the last, whose buffers this one takes over.
 * The shares arrive in the place of the sums, which is free until they have been put in order. */
static tess_status gather(const job *j, int64_t round) {
    const tess_cp_plan *plan = j->plan;
    const rows all = in_scratch(j, plan->sums[round % 2], j->dtype);
    const rows own = skip(all, j->rank * j->share, 0);
    const int64_t numel = j->share * 2 * j->width;
    for (int i = 0; i < 2; i++) {
        const rows from = of_round(j, round, i ? j->own->v : j->own->k, j->width);
        TESS_TRY(copy(j->side, skip(own, 0, i * j->width), from, j->pass->length, j->width, false));
    }
    TESS_TRY(tess_group_all_gather(j->pass->cp_group, j->side, own.at.data, all.at.data, numel,
                                   j->dtype));
    TESS_TRY(reorder(j, j->side, all, in_scratch(j, plan->in_order[round % 2], j->dtype),
                     (tess_span){0, j->pass->whole_length}, false));
    if (j->own->backward) {
        TESS_TRY(tess_op_fill(j->side, all.at.data, TESS_F32, j->size * numel, 0));
    }
    return tess_event_record(plan->carrier->gathered, j->side);
}

static tess_status reduce(const job *j, int64_t round) {
    const rows all = in_scratch(j, j->plan->sums[round % 2], TESS_F32);
    const rows own = skip(all, j->rank * j->share, 0);
    TESS_TRY(tess_group_reduce_scatter(j->pass->cp_group, j->side, all.at.data, own.at.data,
                                       j->share * 2 * j->width, TESS_F32, TESS_SUM));
    for (int i = 0; i < 2; i++) {
        const rows to = of_round(j, round, i ? j->own->dv : j->own->dk, j->width);
        TESS_TRY(copy(j->side, to, skip(own, 0, i * j->width), j->pass->length, j->width, false));
    }
    return TESS_OK;
}

/* Some of a round's queries, from `row` of the rank's share on, and the keys that they see. */
typedef struct run {
    int64_t round, row;
    tess_span queries, keys;
    float *lse;
} run;

static tess_span document_at(const job *j, int64_t round, int64_t token) {
    const tess_layer_pass *pass = j->pass;
    tess_span document = {0, pass->whole_length};
    for (int64_t i = 0; pass->document_starts && i < pass->document_count; i++) {
        const int64_t start = pass->document_starts[i] - round / j->rounds * pass->whole_length;
        if (start <= token) document.begin = tess_max(document.begin, start);
        if (start > token) document.end = tess_min(document.end, start);
    }
    return document;
}

/* Only the few shapes that every step repeats go without a list of documents, since cuDNN builds a
 * graph for each of those. */
static tess_status call_path(const job *j, const run *r, const tess_attention_args *args) {
    const tess_layer_pass *pass = j->pass;
    const int64_t origin = r->round / j->rounds * pass->whole_length + r->keys.begin;
    int32_t *starts = j->plan->carrier->starts;
    int64_t count = 1;
    starts[0] = 0;
    for (int64_t i = 0; pass->document_starts && i < pass->document_count; i++) {
        const int64_t start = pass->document_starts[i] - origin;
        if (start > starts[count - 1] && start < args->shape.keys) starts[count++] = (int32_t)start;
    }
    const bool repeats = !pass->document_starts && pass->whole_length == j->plan->whole_length &&
                         args->shape.queries > 1;
    return tess_attention_run(j->path, pass->stream, args, repeats ? NULL : starts, count);
}

static tess_status call_padded(const job *j, const run *r, tess_attention_args args) {
    tess_stream *stream = j->pass->stream;
    const int64_t count = args.shape.queries, width = args.shape.heads * args.shape.head_dim;
    const int result = args.backward ? 3 : 1;
    tess_pitched *const tensors[] = {&args.q, &args.out, &args.dout, &args.dq};
    const rows wanted = {*tensors[result], j->dtype};
    args.shape.queries = r->keys.end - r->queries.begin;
    for (int i = 0; i <= result; i++) {
        const rows own = {*tensors[i], j->dtype};
        *tensors[i] = (tess_pitched){(char *)j->pass->scratch + j->plan->padded[i], width};
        if (i == result) break;
        TESS_TRY(tess_op_fill(stream, tensors[i]->data, j->dtype, args.shape.queries * width, 0));
        TESS_TRY(copy(stream, (rows){*tensors[i], j->dtype}, own, count, width, false));
    }
    TESS_TRY(call_path(j, r, &args));
    return copy(stream, wanted, (rows){*tensors[result], j->dtype}, count, width, false);
}

static tess_status attend_run(const job *j, const run *r) {
    const tess_cp_plan *plan = j->plan;
    const rows keys = skip(in_scratch(j, plan->in_order[r->round % 2], j->dtype), r->keys.begin, 0);
    const rows grads = in_scratch(j, plan->grads, j->dtype);
    tess_attention_args args = *j->own;
    args.shape = plan->largest;
    args.shape.queries = r->queries.end - r->queries.begin;
    args.shape.keys = r->keys.end - r->keys.begin;
    args.k = keys.at;
    args.v = skip(keys, 0, j->width).at;
    args.dk = grads.at;
    args.dv = skip(grads, 0, j->width).at;
    args.lse = r->lse;
    tess_pitched *const by_query[] = {&args.q, &args.out, &args.dout, &args.dq};
    for (int i = 0; i < (args.backward ? 4 : 2); i++) {
        const rows all =
            of_round(j, r->round, *by_query[i], args.shape.heads * args.shape.head_dim);
        *by_query[i] = skip(all, r->row, 0).at;
    }
    TESS_TRY(pads_queries(&args.shape) ? call_padded(j, r, args) : call_path(j, r, &args));
    if (!args.backward) return TESS_OK;
    const rows sums = in_scratch(j, plan->sums[r->round % 2], TESS_F32);
    return reorder(j, j->pass->stream, sums, grads, r->keys, true);
}

static tess_status attend_stretch(const job *j, int64_t round, int64_t which) {
    const tess_attention_shape *s = &j->plan->largest;
    run r = {round, .lse = j->own->lse + (2 * round + which) * stretch_lse_numel(s)};
    const tess_span queries = r.queries = stretch_of(j, j->rank, which, &r.row);
    if (queries.begin == queries.end) return TESS_OK;
    const int64_t reach = s->window ? s->window - 1 : j->pass->whole_length;
    const tess_span last = document_at(j, round, queries.end - 1);
    r.keys.begin = tess_max(document_at(j, round, queries.begin).begin, queries.begin - reach);
    r.keys.end = s->causal ? queries.end : tess_min(last.end, queries.end + reach);
    /* With no mask, a document that goes on after the stretch is right in a run of its own. */
    if (!s->window && r.keys.end > queries.end && last.begin > queries.begin) {
        const int64_t count = last.begin - queries.begin;
        run before = r;
        before.queries.end = before.keys.end = r.queries.begin = r.keys.begin = last.begin;
        r.row += count;
        r.lse += tess_round_up(count * s->heads, 4);
        TESS_TRY(attend_run(j, &before));
    }
    return attend_run(j, &r);
}

static tess_status attend_round(const job *j, int64_t round) {
    tess_stream_range_begin(j->pass->stream, "attention", NULL);
    tess_status status = attend_stretch(j, round, 0);
    if (status == TESS_OK) status = attend_stretch(j, round, 1);
    tess_stream_range_end(j->pass->stream);
    return status;
}

tess_status tess_cp_attend(const tess_cp_plan *plan, tess_attention *path,
                           const tess_layer_pass *pass, const tess_attention_args *own) {
    const int32_t size = tess_group_size(pass->cp_group);
    const job j = {.plan = plan,
                   .path = path,
                   .pass = pass,
                   .own = own,
                   .side = plan->carrier->stream,
                   .dtype = own->shape.dtype,
                   .rank = tess_group_rank(pass->cp_group),
                   .size = size,
                   .share = tess_ceil_div(pass->whole_length, size),
                   .width = plan->largest.kv_heads * own->shape.head_dim,
                   .rounds = own->shape.kv_heads / plan->largest.kv_heads};
    const int64_t rounds = pass->samples * j.rounds;
    TESS_TRY(tess_stream_follow(j.side, pass->stream, plan->carrier->handoff));
    TESS_TRY(gather(&j, 0));
    for (int64_t round = 0; round < rounds; round++) {
        TESS_TRY(tess_stream_wait(pass->stream, plan->carrier->gathered));
        if (round + 1 < rounds) TESS_TRY(gather(&j, round + 1));
        TESS_TRY(attend_round(&j, round));
        TESS_TRY(tess_stream_follow(j.side, pass->stream, plan->carrier->handoff));
        if (own->backward) TESS_TRY(reduce(&j, round));
    }
    return own->backward ? tess_stream_follow(pass->stream, j.side, plan->carrier->handoff)
                         : TESS_OK;
}
