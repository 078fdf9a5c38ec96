/* Gathers and sums of residual activations, whole or a chunk of tokens at a time.
 *
 * Only trailing ranks have fewer tokens, so in a buffer of equal slots the tokens lie without gaps
 * and all unused rows follow them. */
#include "dtensor/tp/tp.h"

tess_tp_chunk tess_tp_whole(const tess_tp *tp, int64_t tokens) {
    const int64_t slots = tp->scattered ? tp->size : 1, length = tess_ceil_div(tokens, slots);
    return (tess_tp_chunk){slots, length, 0, length};
}

tess_tp_chunk tess_tp_first_chunk(const tess_tp *tp, tess_rows residual, int64_t tokens) {
    residual.count = tokens;
    const int64_t fit = tess_min(tokens / tp->least_chunk_tokens,
                                 (int64_t)tess_rows_bytes(residual) / tp->least_chunk_bytes);
    tess_tp_chunk chunk = tess_tp_whole(tp, tokens);
    chunk.count = tess_ceil_div(chunk.count, tess_max(1, tess_min(fit, tp->most_chunks)));
    return chunk;
}

/* Where a workspace has one rank's rows of a chunk of `residual`. */
static tess_rows slot_in(void *workspace, tess_rows residual, tess_tp_chunk chunk, int32_t rank) {
    residual.data = workspace;
    residual.count = chunk.slots * chunk.slot_tokens;
    return tess_rows_slice(residual, chunk.slots * chunk.first + rank * chunk.count, chunk.count);
}

tess_status tess_tp_gather_chunk(const tess_tp *tp, tess_stream *stream, tess_rows residual,
                                 tess_tp_chunk chunk, void *workspace) {
    const tess_rows own = tess_rows_slice(residual, chunk.first, chunk.count);
    const tess_rows slot = slot_in(workspace, residual, chunk, tp->rank);
    const bool direct = own.count == slot.count;
    if (!direct) TESS_TRY(tess_op_copy(stream, slot.data, own.data, tess_rows_bytes(own)));
    return tess_group_all_gather(tp->group, stream, direct ? own.data : slot.data,
                                 slot_in(workspace, residual, chunk, 0).data, tess_rows_numel(slot),
                                 residual.dtype);
}

tess_status tess_tp_gather_rows(const tess_tp *tp, tess_stream *stream, tess_rows residual,
                                int64_t tokens, tess_rows *all) {
    *all = residual;
    if (!tp->scattered) return TESS_OK;
    all->data = tp->gathered;
    all->count = tokens;
    return tess_tp_gather_chunk(tp, stream, residual, tess_tp_whole(tp, tokens), tp->gathered);
}

tess_tp_sum tess_tp_sum_begin(const tess_tp *tp, tess_rows residual, int64_t tokens, bool add) {
    /* Unless it is scattered, every rank has the same `residual`; one brings it into the sum. */
    tess_tp_sum sum = {residual, residual, add, add && !tp->scattered && tp->rank == 0};
    if (tp->scattered) {
        sum.partial.data = tp->partial;
        sum.partial.count = tokens;
    }
    return sum;
}

tess_status tess_tp_sum_chunk(const tess_tp *tp, tess_stream *stream, const tess_tp_sum *sum,
                              tess_tp_chunk chunk) {
    if (tp->size == 1) return TESS_OK;
    const tess_rows own = tess_rows_slice(sum->residual, chunk.first, chunk.count);
    const tess_dtype dtype = own.dtype;
    const int64_t numel = tess_rows_numel(own);
    if (!tp->scattered) {
        return tess_group_all_reduce(tp->group, stream, own.data, own.data, numel, dtype, TESS_SUM);
    }
    const tess_rows slot = slot_in(tp->partial, own, chunk, tp->rank);
    const bool direct = own.count == slot.count && !sum->add;
    TESS_TRY(tess_group_reduce_scatter(tp->group, stream, slot_in(tp->partial, own, chunk, 0).data,
                                       direct ? own.data : slot.data, tess_rows_numel(slot), dtype,
                                       TESS_SUM));
    if (direct) return TESS_OK;
    return sum->add ? tess_op_add(stream, own.data, dtype, slot.data, dtype, numel, 1)
                    : tess_op_copy(stream, own.data, slot.data, tess_rows_bytes(own));
}

tess_status tess_tp_sum_end(const tess_tp *tp, tess_stream *stream, const tess_tp_sum *sum) {
    return tess_tp_sum_chunk(tp, stream, sum, tess_tp_whole(tp, sum->partial.count));
}

tess_status tess_tp_gather(tess_tp *tp, const tess_tensor *outer, int64_t tokens,
                           tess_tensor *all) {
    TESS_REQUIRE(tp);
    TESS_REQUIRE(all);
    tess_rows rows;
    TESS_TRY(tess_tp_residual_rows(tp, outer, tokens, TESS_ANY_SIZE, "outer", &rows));
    TESS_TRY(tess_tp_gather_rows(tp, tp->stream, rows, tokens, &rows));
    *all = tess_rows_tensor(rows);
    return TESS_OK;
}

tess_status tess_tp_terms(tess_tp *tp, const tess_tensor *outer, int64_t tokens,
                          tess_tensor *terms) {
    TESS_REQUIRE(tp);
    TESS_REQUIRE(terms);
    tess_rows rows;
    TESS_TRY(tess_tp_residual_rows(tp, outer, tokens, TESS_ANY_SIZE, "outer", &rows));
    *terms = tess_rows_tensor(tess_tp_sum_begin(tp, rows, tokens, false).partial);
    return TESS_OK;
}

tess_status tess_tp_reduce(tess_tp *tp, const tess_tensor *outer, int64_t tokens) {
    TESS_REQUIRE(tp);
    tess_rows rows;
    TESS_TRY(tess_tp_residual_rows(tp, outer, tokens, TESS_ANY_SIZE, "outer", &rows));
    const tess_tp_sum sum = tess_tp_sum_begin(tp, rows, tokens, false);
    return tess_tp_sum_end(tp, tp->stream, &sum);
}
