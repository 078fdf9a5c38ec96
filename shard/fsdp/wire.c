/* The bytes of a gather: from the shard to wire tensors, across the ranks, and to compute forms. */
#include "shard/fsdp/internal.h"

#include <string.h>

static void *at(const void *base, int64_t bytes) {
    return tess_element(base, TESS_U8, bytes);
}

static tess_param *first_param(const tess_unit *unit, const tess_segment *segment) {
    return &unit->params[segment->cut - unit->plan.cuts];
}

/* All ranks' pieces of a wire tensor. */
static void *wire_data(const tess_unit *unit, const tess_segment *segment, const tess_wire *wire) {
    return segment->unmoved ? at(unit->weights.shard, wire->shard_at)
                            : at(unit->weights.slot->data, wire->at);
}

static void *own_piece(const tess_unit *unit, void *slot, const tess_wire *wire) {
    return tess_element(at(slot, wire->at), wire->dtype,
                        wire->length * tess_rank_in(unit->shard_group));
}

/* Whether the segment's piece must be put in the slot. Otherwise the shard itself is sent. */
static bool travels_in_place(const tess_unit *unit, const tess_segment *segment) {
    return segment->converts || tess_unit_plan_offloaded(&unit->plan);
}

static bool is_due(const tess_unit *unit, const tess_segment *segment) {
    return travels_in_place(unit, segment) &&
           !(unit->weights.slot == &unit->weights.own &&
             unit->weights.placed[segment - unit->plan.segments]);
}

/* With one rank, neighbours that are cast alike lie alike on both sides, so one kernel serves. */
static const tess_segment *last_of_run(const tess_unit *unit, const tess_segment *first) {
    const tess_unit_plan *plan = &unit->plan;
    const tess_segment *last = first;
    if (plan->shards > 1 || first->cut->storage != TESS_F32 ||
        tess_dtype_bytes(first->wires[0].dtype) < 2)
        return first;
    while (last + 1 < plan->segments + plan->segment_count && is_due(unit, last + 1) &&
           last[1].cut->form.wire_count == 0 && last[1].cut->storage == TESS_F32 &&
           last[1].wires[0].dtype == first->wires[0].dtype)
        last++;
    return last;
}

/* Puts this rank's pieces of *segment, and maybe of some that follow it, in the slot. */
static tess_status place(const tess_unit *unit, tess_stream *stream, const void *shard,
                         const tess_segment **segment) {
    const tess_segment *first = *segment;
    const tess_cut *cut = first->cut;
    const tess_wire *wires = first->wires;
    tess_ext_blocks blocks = {.count = first->length / cut->form.block_numel,
                              .values = at(shard, first->shard_at),
                              .dtype = cut->storage};
    for (int32_t i = 0; i < first->wire_count; i++)
        blocks.wires[i] = own_piece(unit, unit->weights.slot->data, &wires[i]);
    if (cut->form.wire_count == 0) {
        *segment = last_of_run(unit, first);
        const int64_t numel =
            ((*segment)->shard_at - first->shard_at) / (int64_t)sizeof(float) + (*segment)->length;
        return first->converts ? tess_op_cast(stream, blocks.wires[0], wires->dtype, blocks.values,
                                              cut->storage, numel, 1.0)
                               : tess_op_copy(stream, blocks.wires[0], blocks.values,
                                              (size_t)tess_bytes_of(numel, wires->dtype));
    }
    if (first->converts)
        return tess_ext_run(first_param(unit, first)->info.binding, TESS_HOOK_PRE_GATHER, stream,
                            blocks);
    for (int32_t i = 0; i < first->wire_count; i++)
        TESS_TRY(tess_op_copy(stream, blocks.wires[i], at(shard, wires[i].shard_at),
                              (size_t)tess_bytes_of(wires[i].length, wires[i].dtype)));
    return TESS_OK;
}

/* Note [Wire pieces that outlast a gather]
 * A unit that has a slot of its own converts its shard once for each change, not for each gather,
 * and AdamW keeps a plain cast current as it updates. Shards that the program has had through
 * tess_param_shard are always converted. */
static void remember_pieces(tess_unit *unit) {
    const tess_unit_plan *plan = &unit->plan;
    if (unit->weights.slot != &unit->weights.own || tess_unit_plan_offloaded(plan)) return;
    for (int32_t i = 0; i < plan->segment_count; i++)
        unit->weights.placed[i] = plan->segments[i].converts;
    for (int32_t i = 0; i < plan->cut_count; i++)
        if (unit->params[i].lent) tess_param_written(&unit->params[i]);
}

static tess_status place_pieces(tess_unit *unit, tess_stream *stream) {
    const tess_unit_plan *plan = &unit->plan;
    const void *shard = unit->weights.shard;
    if (tess_unit_plan_offloaded(plan) && plan->converts) {
        void *upload = unit->root->arena->upload.data;
        TESS_TRY(tess_op_copy(stream, upload, shard, (size_t)plan->shard_bytes));
        shard = upload;
    }
    const tess_segment *const end = plan->segments + plan->segment_count;
    for (const tess_segment *segment = plan->segments; segment < end; segment++)
        if (is_due(unit, segment)) TESS_TRY(place(unit, stream, shard, &segment));
    remember_pieces(unit);
    return TESS_OK;
}

static tess_status expand(const tess_unit *unit, tess_stream *stream, const tess_segment *segment) {
    const tess_cut *cut = segment->cut;
    const tess_param *param = first_param(unit, segment);
    const tess_dtype dtype = cut->form.compute_dtype, sent = segment->wires[0].dtype;
    tess_ext_blocks blocks = {.count = tess_cut_is_stored(cut)
                                           ? cut->covering.blocks
                                           : tess_ceil_div(cut->numel, cut->form.block_numel),
                              .values = at(unit->weights.slot->data, segment->blocks_at),
                              .dtype = dtype};
    for (int32_t i = 0; i < segment->wire_count; i++)
        blocks.wires[i] = wire_data(unit, segment, &segment->wires[i]);
    if (segment->packed)
        return tess_cut_pack(stream, &unit->plan, cut,
                             (tess_copy_args){blocks.values, blocks.wires[0], dtype, sent}, true);
    if (cut->form.wire_count == 0)
        return tess_op_cast(stream, blocks.values, dtype, blocks.wires[0], sent,
                            segment->length * unit->plan.shards, 1.0);
    TESS_TRY(tess_ext_run(param->info.binding, TESS_HOOK_POST_GATHER, stream, blocks));
    if (!tess_cut_is_stored(cut) || cut->covering.in_place) return TESS_OK;
    return tess_stored_extract(param, stream, dtype, tess_param_whole(param), blocks.values);
}

static tess_status expand_all(const tess_unit *unit, tess_stream *stream) {
    for (int32_t i = 0; i < unit->plan.segment_count; i++)
        if (unit->plan.segments[i].expands) TESS_TRY(expand(unit, stream, &unit->plan.segments[i]));
    return TESS_OK;
}

tess_status tess_wires_gather(tess_unit *unit, tess_stream *stream) {
    const tess_unit_plan *plan = &unit->plan;
    TESS_TRY(place_pieces(unit, stream));
    tess_collective *batch = unit->root->arena->batch;
    int32_t count = 0;
    for (int32_t i = 0; i < plan->segment_count && plan->shards > 1; i++) {
        const tess_segment *segment = &plan->segments[i];
        for (const tess_wire *w = segment->wires; w < segment->wires + segment->wire_count; w++) {
            const void *piece = travels_in_place(unit, segment)
                                    ? own_piece(unit, unit->weights.slot->data, w)
                                    : at(unit->weights.shard, w->shard_at);
            batch[count++] = (tess_collective){
                TESS_ALL_GATHER, w->dtype, TESS_SUM, 0, piece, wire_data(unit, segment, w),
                w->length};
        }
    }
    if (count > 0) TESS_TRY(tess_unit_communicate(unit, unit->shard_group, stream, batch, count));
    return expand_all(unit, stream);
}

tess_status tess_wires_regather(tess_unit *unit, tess_stream *stream) {
    const tess_weights *weights = &unit->weights;
    const tess_dtype dtype = unit->plan.policy.param_dtype;
    const int64_t round = tess_bytes_of(tess_group_size(weights->post_forward_group), dtype);
    const tess_collective gather = {.kind = TESS_ALL_GATHER,
                                    .dtype = dtype,
                                    .send = weights->post_forward.data,
                                    .recv = weights->slot->data,
                                    .numel = unit->plan.wire_bytes / round};
    TESS_TRY(tess_unit_communicate(unit, weights->post_forward_group, stream, &gather, 1));
    return expand_all(unit, stream);
}

void *tess_param_whole(const tess_param *param) {
    const tess_unit *unit = param->info.unit;
    const tess_segment *segment = &unit->plan.segments[param->cut->segment];
    void *whole = segment->expands ? at(unit->weights.slot->data, segment->view_at)
                                   : wire_data(unit, segment, segment->wires);
    return tess_element(whole, param->cut->form.compute_dtype,
                        param->cut->whole_offset - segment->whole_offset);
}

void tess_weights_changed(tess_unit *unit) {
    memset(unit->weights.placed, 0, (size_t)unit->plan.segment_count * sizeof(bool));
    unit->weights.measured = false;
}

void tess_param_written(const tess_param *param) {
    if (param->cut->segment >= 0) param->info.unit->weights.placed[param->cut->segment] = false;
}

void *tess_param_claim_cast(const tess_param *param) {
    tess_unit *unit = param->info.unit;
    const tess_segment *segment = &unit->plan.segments[param->cut->segment];
    if (!unit->weights.placed[param->cut->segment] || param->cut->form.wire_count > 0 ||
        segment->wires[0].dtype != TESS_BF16)
        return NULL;
    const tess_share share =
        tess_unit_plan_share(&unit->plan, param->cut, tess_rank_in(unit->shard_group));
    unit->params[param - unit->params].cast_claimed = true;
    return tess_element(own_piece(unit, unit->weights.own.data, segment->wires), TESS_BF16,
                        share.shard_offset - segment->shard_offset);
}

void tess_fsdp_end_update(tess_fsdp *fsdp, bool complete) {
    for (int32_t i = 0; i < fsdp->param_count; i++) {
        tess_param *param = fsdp->params[i];
        const bool current =
            param->info.kind != TESS_PARAM_TRAINABLE || (complete && param->cast_claimed);
        if (!current) tess_param_written(param);
        param->info.unit->weights.measured = false;
        param->cast_claimed = false;
    }
}
