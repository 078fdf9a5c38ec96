/* One parameter: the boxes of its shard, and copies between the shard and the whole tensor. */
#include "shard/fsdp/internal.h"

#include <stdlib.h>

static bool on_device(tess_memory memory) {
    return memory == TESS_MEMORY_DEVICE;
}

tess_status tess_runs_add_box(tess_runs *runs, const tess_box *box) {
    tess_strided walk;
    if (!tess_strided_plan(box, box, &walk)) return TESS_OK;
    /* Only the set of elements matters, so dimensions merge in any order: a transposed box that
     * fills its stretch of the buffer is one run. */
    int64_t numel = 1;
    for (int64_t d = 0; d < walk.ndim; d++) {
        if (walk.size[d] == 1 || walk.dst_stride[d] != numel) continue;
        numel *= walk.size[d];
        walk.size[d] = 1;
        d = -1;
    }
    const int64_t count = tess_box_numel(box) / numel;
    TESS_TRY(TESS_RESERVE(runs->items, runs->capacity, runs->count + (size_t)count));
    for (int64_t i = 0; i < count; i++) {
        int64_t offset = walk.dst_offset, rest = i;
        for (int64_t d = walk.ndim - 1; d >= 0; d--) {
            offset += rest % walk.size[d] * walk.dst_stride[d];
            rest /= walk.size[d];
        }
        runs->items[runs->count++] = (tess_run){offset, numel};
    }
    return TESS_OK;
}

/* Cuts the boxes of the local tensor down to this rank's share. */
static tess_status find_pieces(tess_param *param, const tess_share *share) {
    const tess_unit *unit = param->info.unit;
    const tess_ext_layout *layout = &param->info.binding->layout;
    const tess_group *copies = param->cut->segment < 0 ? unit->data_group : unit->replicate_group;
    const int32_t copy_count = copies ? tess_group_size(copies) : 1;
    size_t capacity = 0;
    for (int64_t i = 0; i < layout->box_count && share->numel > 0; i++) {
        tess_box boxes[TESS_MAX_SLICE_BOXES];
        int32_t count = 1;
        if (tess_cut_is_packed(&unit->plan, param->cut))
            TESS_TRY(tess_box_narrow(&layout->boxes[i], &param->cut->outline.shape,
                                     param->cut->outline.shard_dim, share->span.begin,
                                     share->span.end, boxes));
        else
            count = tess_box_slice(&layout->boxes[i], share->span.begin, share->span.end, boxes);

        int64_t *piece_count = &param->info.shard.piece_count;
        TESS_TRY(TESS_RESERVE(param->pieces, capacity, *piece_count + count));
        for (tess_box *box = boxes; box < boxes + count; box++) {
            if (tess_box_numel(box) == 0) continue;
            box->replica = layout->boxes[i].replica * copy_count + tess_rank_in(copies);
            box->replicas = layout->boxes[i].replicas * copy_count;
            param->pieces[(*piece_count)++] = (tess_piece){param->info.shard_data, *box};
        }
    }
    param->info.shard.pieces = param->pieces;
    return TESS_OK;
}

tess_sharded_tensor tess_param_view_like(const tess_param *param, void *data, tess_dtype dtype,
                                         tess_piece *pieces) {
    tess_sharded_tensor view = param->info.shard;
    for (int64_t i = 0; i < view.piece_count; i++)
        pieces[i] = (tess_piece){data, param->pieces[i].box};
    view.dtype = dtype;
    view.pieces = pieces;
    return view;
}

static tess_status place_gradient(tess_param *param, const tess_share *share) {
    const tess_ext_layout *layout = &param->info.binding->layout;
    param->grad_data = tess_element(param->info.unit->grads.shard, TESS_F32, share->shard_offset);
    TESS_TRY(TESS_NEW(param->grad_pieces, param->info.shard.piece_count));
    param->grad = tess_param_view_like(param, param->grad_data, TESS_F32, param->grad_pieces);
    if (!layout->partial_gradients || !param->info.binding->replica_group) return TESS_OK;
    for (int64_t i = 0; i < layout->box_count; i++)
        if (layout->boxes[i].replicas > 1)
            TESS_TRY(tess_runs_add_box(&param->partial, &layout->boxes[i]));
    return TESS_OK;
}

/* Sets the shard's address, dtype and memory. */
static tess_status find_storage(tess_param *param, const tess_share *share) {
    tess_param_info *info = &param->info;
    const tess_unit *unit = info->unit;
    const tess_tensor *local = &info->binding->local;
    info->shard.dtype = local->dtype;
    if (info->kind == TESS_PARAM_IGNORED) {
        info->shard.memory = local->memory;
        info->shard_data = local->data;
        return TESS_OK;
    }
    if (info->kind != TESS_PARAM_BUFFER) {
        const tess_segment *segment = &unit->plan.segments[param->cut->segment];
        info->shard.dtype = param->cut->storage;
        info->shard.memory = unit->plan.policy.memory;
        info->shard_data = tess_element(unit->weights.shard, TESS_U8, segment->shard_at);
        info->shard_data = tess_element(info->shard_data, info->shard.dtype,
                                        share->shard_offset - segment->shard_offset);
        return TESS_OK;
    }
    if (unit->plan.policy.buffer_dtype && tess_dtype_is_float(local->dtype))
        info->shard.dtype = unit->plan.policy.buffer_dtype;
    TESS_TRY(tess_slot_reserve(unit->root->context, &param->copy, TESS_MEMORY_DEVICE,
                               share->numel * (int64_t)tess_dtype_bytes(info->shard.dtype)));
    info->shard_data = param->copy.data;
    return tess_zero_in(tess_unit_compute(unit), TESS_MEMORY_DEVICE, info->shard_data,
                        info->shard.dtype, share->numel);
}

tess_status tess_param_place(tess_param *param) {
    tess_param_info *info = &param->info;
    const tess_ext_binding *binding = info->binding;
    const tess_share share =
        tess_unit_plan_share(&info->unit->plan, param->cut, tess_rank_in(info->unit->shard_group));
    info->shard_numel = share.numel;
    info->shard = (tess_sharded_tensor){.shape = binding->layout.shape,
                                        .parts = binding->layout.parts,
                                        .part_count = binding->layout.part_count,
                                        .part_dim = binding->layout.part_dim};
    TESS_TRY(find_storage(param, &share));
    if (tess_cut_is_stored(param->cut)) return tess_stored_place(param);
    TESS_TRY(find_pieces(param, &share));
    if (info->kind == TESS_PARAM_TRAINABLE) TESS_TRY(place_gradient(param, &share));
    if (info->kind == TESS_PARAM_IGNORED || !binding->local.data) return TESS_OK;
    return tess_param_take(param, &binding->local, info->shard_data, info->shard.dtype);
}

void tess_param_clear(tess_param *param) {
    if (param->info.unit) tess_slot_clear(param->info.unit->root->context, &param->copy);
    tess_ext_unbind(&param->info.binding);
    free((void *)param->info.aliases);
    for (int32_t i = 0; i < param->info.wire_count; i++)
        free((void *)param->info.wires[i].tensor.pieces);
    free(param->info.wires);
    free(param->pieces);
    free(param->grad_pieces);
    free(param->partial.items);
}

tess_status tess_param_take(const tess_param *param, const tess_tensor *whole, void *shard,
                            tess_dtype dtype) {
    if (shard == param->info.shard_data) tess_weights_changed(param->info.unit);
    if (tess_cut_is_stored(param->cut)) return tess_stored_take(param, whole);
    if (param->info.shard_numel == 0) return TESS_OK;
    const tess_unit *unit = param->info.unit;
    tess_stream *stream = tess_unit_compute(unit);
    const tess_kernel_ops *kernels = tess_kernels(stream, whole->memory);
    tess_copy_args copy = {
        shard, whole->data, dtype, whole->dtype,
        tess_unit_plan_walk(&unit->plan, param->cut, tess_rank_in(unit->shard_group))};
    if (on_device(whole->memory) == on_device(param->info.shard.memory))
        return kernels->copy(stream, &copy);

    /* Cut and convert on the side of the whole tensor, so that only the share crosses over. */
    const size_t bytes = (size_t)param->info.shard_numel * tess_dtype_bytes(dtype);
    TESS_TRY(tess_memory_alloc(unit->root->context,
                               on_device(whole->memory) ? TESS_MEMORY_DEVICE : TESS_MEMORY_PINNED,
                               bytes, &copy.dst));
    tess_status status = kernels->copy(stream, &copy);
    if (status == TESS_OK) status = tess_op_copy(stream, shard, copy.dst, bytes);
    tess_memory_free(unit->root->context, copy.dst);
    return status;
}

tess_status tess_param_scatter(const tess_param *param, const void *whole, tess_dtype dtype,
                               void *shard) {
    const tess_tensor tensor = {(void *)whole, dtype, TESS_MEMORY_DEVICE};
    return tess_param_take(param, &tensor, shard, dtype);
}

tess_status tess_cut_pack(tess_stream *stream, const tess_unit_plan *plan, const tess_cut *cut,
                          tess_copy_args copy, bool unpack) {
    const int64_t length = plan->segments[cut->segment].length;
    const int64_t chunk = tess_ceil_div(cut->rows, plan->shards), full = cut->rows / chunk;
    const int64_t run = chunk * cut->after;
    /* The ranks with full chunks are one copy, and the short rank after them another. */
    tess_strided walks[2] = {{.ndim = 3,
                              .size = {full, cut->before, run},
                              .dst_stride = {length, run, 1},
                              .src_stride = {run, cut->rows * cut->after, 1}}};
    int count = 1;
    if (cut->rows % chunk != 0) {
        walks[count] = tess_unit_plan_walk(plan, cut, (int32_t)full);
        walks[count++].dst_offset = full * length;
    }
    for (int i = 0; i < count; i++) {
        copy.walk = unpack ? tess_walk_reversed(&walks[i]) : walks[i];
        TESS_TRY(tess_kernels(stream, TESS_MEMORY_DEVICE)->copy(stream, &copy));
    }
    return TESS_OK;
}

tess_status tess_unit_pack(const tess_unit *unit, tess_stream *stream, void *buffer) {
    const tess_unit_plan *plan = &unit->plan;
    const tess_dtype dtype = plan->policy.reduce_dtype;
    for (int32_t i = 0; i < plan->trainable_segments; i++) {
        const tess_segment *segment = &plan->segments[i];
        if (!segment->packed) continue;
        const tess_copy_args copy = {
            tess_element(buffer, dtype, tess_segment_wire(segment, &plan->grads)),
            tess_element(buffer, dtype, segment->whole_offset), dtype, dtype};
        TESS_TRY(tess_cut_pack(stream, plan, segment->cut, copy, false));
    }
    return TESS_OK;
}

int64_t tess_param_gather_scratch_bytes(const tess_param *param, tess_dtype dtype) {
    const tess_unit_plan *plan = &param->info.unit->plan;
    if (!tess_cut_is_packed(plan, param->cut)) return 0;
    return tess_bytes_of(plan->segments[param->cut->segment].length * plan->shards, dtype);
}

static tess_status gather_packed(const tess_param *param, const void *shard, tess_dtype dtype,
                                 void *whole, void *pieces) {
    const tess_unit *unit = param->info.unit;
    tess_stream *stream = tess_unit_compute(unit);
    const int64_t length = unit->plan.segments[param->cut->segment].length;
    void *mine = tess_element(pieces, dtype, length * tess_rank_in(unit->shard_group));
    TESS_TRY(
        tess_op_copy(stream, mine, shard, (size_t)tess_bytes_of(param->info.shard_numel, dtype)));
    TESS_TRY(tess_group_all_gather(unit->shard_group, stream, mine, pieces, length, dtype));
    return tess_cut_pack(stream, &unit->plan, param->cut,
                         (tess_copy_args){whole, pieces, dtype, dtype}, true);
}

/* The shares are stretches of the tensor, but of any lengths: each holder broadcasts its own. */
static tess_status gather_spans(const tess_param *param, const void *shard, tess_dtype dtype,
                                void *whole) {
    const tess_unit *unit = param->info.unit;
    const tess_unit_plan *plan = &unit->plan;
    tess_stream *stream = tess_unit_compute(unit);
    const tess_share mine = tess_unit_plan_share(plan, param->cut, tess_rank_in(unit->shard_group));
    void *place = tess_element(whole, dtype, mine.span.begin);
    TESS_TRY(tess_op_copy(stream, place, shard, (size_t)mine.numel * tess_dtype_bytes(dtype)));
    if (param->cut->segment < 0 || plan->shards == 1) return TESS_OK;

    tess_collective *batch = unit->root->arena->batch;
    bool even = true;
    for (int32_t rank = 0; rank < plan->shards; rank++) {
        const tess_share share = tess_unit_plan_share(plan, param->cut, rank);
        void *data = tess_element(whole, dtype, share.span.begin);
        batch[rank] =
            (tess_collective){TESS_BROADCAST, dtype, TESS_SUM, rank, data, data, share.numel};
        even = even && share.numel == mine.numel;
    }
    if (even)
        return tess_group_all_gather(unit->shard_group, stream, place, whole, mine.numel, dtype);
    return tess_group_run(unit->shard_group, stream, batch, plan->shards);
}

tess_status tess_param_gather(const tess_param *param, const void *shard, tess_dtype dtype,
                              void *whole, void *scratch) {
    const tess_unit *unit = param->info.unit;
    tess_stream_range_begin(tess_unit_compute(unit), "gather", param->info.name);
    const tess_status status = tess_cut_is_stored(param->cut)
                                   ? tess_stored_gather(param, dtype, whole)
                               : tess_cut_is_packed(&unit->plan, param->cut)
                                   ? gather_packed(param, shard, dtype, whole, scratch)
                                   : gather_spans(param, shard, dtype, whole);
    tess_stream_range_end(tess_unit_compute(unit));
    return status;
}

tess_status tess_param_present(tess_param *param, tess_view_kind kind, void *data, tess_dtype dtype,
                               tess_memory memory, tess_view *out) {
    *out = (tess_view){.local = {data, dtype, memory, param->cut->outline.shape}};
    return tess_ext_view(param->info.binding, kind, data, dtype, memory, &out->object);
}

const tess_param_info *tess_param_describe(const tess_param *param) {
    return &param->info;
}

const char *tess_param_name(const tess_param *param) {
    return param ? param->info.name : NULL;
}

const tess_sharded_tensor *tess_param_shard(const tess_param *param) {
    if (!param || tess_cut_is_stored(param->cut)) return NULL;
    ((tess_param *)param)->lent = true;
    tess_param_written(param);
    return &param->info.shard;
}

tess_status tess_param_fill(tess_param *param, tess_param_writer write, void *user) {
    TESS_REQUIRE(param);
    TESS_REQUIRE(write);
    tess_param_written(param);
    const tess_status status = tess_cut_is_stored(param->cut)
                                   ? tess_stored_fill(param, TESS_ALL_PARTS, write, user)
                                   : write(user, &param->info.shard);
    return tess_error_wrap(status, "filling '%s'", param->info.name);
}
