/* Frozen parameters whose shards are their wire tensors. What is cut over the ranks is the list of
 * blocks that the local tensor touches; values exist only a stretch at a time. */
#include "dtensor/tensor/pieces.h"
#include "shard/fsdp/internal.h"

#include <stdlib.h>

/* The most values that tess_stored_fill holds. */
#define STRETCH_NUMEL (1 << 22)

/* Walks the covers of a local tensor: `for (walk w = {param}; next_cover(&w);)`. */
typedef struct walk {
    const tess_param *param;
    int64_t index; /* of the next box */
    int64_t first; /* the cover's first block in the list */
    tess_cover cover;
} walk;

static bool next_cover(walk *w) {
    const tess_ext_layout *layout = &w->param->info.binding->layout;
    if (w->index == layout->box_count) return false;
    w->first += w->cover.count;
    w->cover = tess_cover_box(layout, &layout->boxes[w->index++], w->param->cut->form.block_numel);
    return true;
}

/* Those of the list's blocks in `range` that are in the cover; end <= begin if there are none. */
static tess_span overlap(const walk *w, tess_span range, int32_t part) {
    if (part != TESS_ALL_PARTS && part != w->cover.frame.part) return (tess_span){0, 0};
    return (tess_span){tess_max(range.begin, w->first),
                       tess_min(range.end, w->first + w->cover.count)};
}

static tess_span own_blocks(const tess_param *param) {
    const tess_unit *unit = param->info.unit;
    const int64_t block = param->cut->form.block_numel;
    const tess_span span =
        tess_unit_plan_share(&unit->plan, param->cut, tess_rank_in(unit->shard_group)).span;
    return (tess_span){span.begin / block, span.end / block};
}

/* Where the shard has wire tensor `wire` of the list's block number `block`. */
static void *shard_block(const tess_param *param, int32_t wire, int64_t block) {
    const tess_unit *unit = param->info.unit;
    const tess_ext_wire *form = &param->cut->form.wires[wire];
    const int64_t at = unit->plan.segments[param->cut->segment].wires[wire].shard_at;
    return tess_element(tess_element(unit->weights.shard, TESS_U8, at), form->dtype,
                        (block - own_blocks(param).begin) * form->numel);
}

static tess_status add_pieces(tess_sharded_tensor *tensor, void *data, const tess_box *box,
                              int64_t begin, int64_t end) {
    tess_box slices[TESS_MAX_SLICE_BOXES];
    const int32_t count = tess_box_slice(box, begin, end, slices);
    size_t capacity = (size_t)tensor->piece_count;
    tess_piece *pieces = (tess_piece *)tensor->pieces;
    TESS_TRY(TESS_RESERVE(pieces, capacity, tensor->piece_count + count));
    tensor->pieces = pieces;
    for (int32_t i = 0; i < count; i++)
        pieces[tensor->piece_count++] = (tess_piece){data, slices[i]};
    return TESS_OK;
}

static tess_status add_wire_pieces(tess_wire_view *view, const tess_param *param, int32_t wire,
                                   bool borrowed) {
    const tess_group *copies = param->info.unit->replicate_group;
    const int32_t copy_count = copies ? tess_group_size(copies) : 1;
    const int64_t numel = param->cut->form.wires[wire].numel;
    for (walk w = {param}; next_cover(&w);) {
        const tess_span mine = overlap(&w, own_blocks(param), view->part);
        if (mine.end <= mine.begin) continue;
        tess_box box = borrowed ? w.cover.borrowed : w.cover.owned;
        for (int32_t d = 0; d + 1 < box.ndim; d++) box.stride[d] *= numel;
        box.start[box.ndim - 1] *= numel;
        box.size[box.ndim - 1] *= numel;
        box.offset *= numel;
        box.replica = w.cover.held.replica * copy_count + tess_rank_in(copies);
        box.replicas = w.cover.held.replicas * copy_count;
        TESS_TRY(add_pieces(&view->tensor, shard_block(param, wire, mine.begin), &box,
                            (mine.begin - w.first) * numel, (mine.end - w.first) * numel));
    }
    return TESS_OK;
}

tess_status tess_stored_place(tess_param *param) {
    tess_param_info *info = &param->info;
    const tess_ext_layout *layout = &info->binding->layout;
    const tess_ext_form *form = &param->cut->form;
    const int32_t parts = layout->part_count > 0 && layout->parts[0].name ? layout->part_count : 1;
    info->shard_numel = 0;
    TESS_TRY(TESS_NEW(info->wires, parts * form->wire_count));
    while (info->wire_count < parts * form->wire_count) {
        const int32_t part = info->wire_count / form->wire_count;
        const int32_t wire = info->wire_count % form->wire_count;
        tess_wire_view *view = &info->wires[info->wire_count++];
        tess_shape shape = tess_cover_grid(layout, part, form->block_numel);
        shape.dims[shape.ndim - 1] *= form->wires[wire].numel;
        *view = (tess_wire_view){form->wires[wire].name, part, wire == 0,
                                 .tensor = {shape, form->wires[wire].dtype, info->shard.memory}};
        TESS_TRY(add_wire_pieces(view, param, wire, false));
        const int64_t owned = view->tensor.piece_count;
        TESS_TRY(add_wire_pieces(view, param, wire, true));
        view->borrowed = view->tensor.piece_count - owned;
    }
    return TESS_OK;
}

/* The bytes of `count` blocks of a wire tensor, in whole cache lines. */
static int64_t wire_bytes(const tess_ext_wire *wire, int64_t count) {
    return tess_round_up(tess_bytes_of(count * wire->numel, wire->dtype), 64);
}

/* Allocates f32 values for `count` blocks and, with `wires`, their wire tensors behind them. */
static tess_status allocate_blocks(const tess_param *param, int64_t count, bool wires, void **out) {
    const tess_ext_form *form = &param->cut->form;
    int64_t bytes = tess_round_up(tess_bytes_of(count * form->block_numel, TESS_F32), 64);
    for (int32_t i = 0; wires && i < form->wire_count; i++)
        bytes += wire_bytes(&form->wires[i], count);
    tess_context *context = param->info.unit->root->context;
    TESS_TRY(tess_context_sync(context)); /* see Note [Allocating in a step] */
    return tess_memory_alloc(context, TESS_MEMORY_DEVICE, (size_t)bytes, out);
}

static tess_ext_blocks blocks_in(const tess_ext_form *form, void *data, int64_t count) {
    tess_ext_blocks blocks = {.count = count, .values = data, .dtype = TESS_F32};
    int64_t at = tess_round_up(tess_bytes_of(count * form->block_numel, TESS_F32), 64);
    for (int32_t i = 0; i < form->wire_count; at += wire_bytes(&form->wires[i++], count))
        blocks.wires[i] = tess_element(data, TESS_U8, at);
    return blocks;
}

static bool is_offloaded(const tess_param *param) {
    return tess_unit_plan_offloaded(&param->info.unit->plan);
}

/* Points the staging, which has room for them, at the blocks in `range`. */
static tess_status aim(tess_staging *staging, tess_span range) {
    const int64_t block = staging->param->cut->form.block_numel;
    staging->begin = range.begin;
    staging->end = range.end;
    staging->values.piece_count = 0;
    for (walk w = {staging->param}; next_cover(&w);) {
        const tess_span span = overlap(&w, range, TESS_ALL_PARTS);
        if (span.end <= span.begin) continue;
        TESS_TRY(
            add_pieces(&staging->values,
                       tess_element(staging->data, TESS_F32, (span.begin - range.begin) * block),
                       &w.cover.frame, w.cover.skip + (span.begin - w.first) * block,
                       w.cover.skip + (span.end - w.first) * block));
    }
    return tess_op_fill(tess_unit_compute(staging->param->info.unit), staging->data, TESS_F32,
                        (range.end - range.begin) * block, 0.0);
}

static tess_status open_staging(tess_staging *staging, const tess_param *param, int64_t count) {
    *staging = (tess_staging){.param = param, .values = param->info.shard};
    staging->values.memory = TESS_MEMORY_DEVICE;
    return allocate_blocks(param, count, is_offloaded(param), &staging->data);
}

tess_status tess_staging_open(tess_staging *staging, const tess_param *param) {
    const tess_span mine = own_blocks(param);
    TESS_TRY(open_staging(staging, param, mine.end - mine.begin));
    return aim(staging, mine);
}

tess_status tess_staging_store(const tess_staging *staging, int32_t part) {
    const tess_param *param = staging->param;
    const tess_ext_form *form = &param->cut->form;
    tess_stream *stream = tess_unit_compute(param->info.unit);
    for (walk w = {param}; next_cover(&w);) {
        const tess_span span = overlap(&w, (tess_span){staging->begin, staging->end}, part);
        if (span.end <= span.begin) continue;
        tess_ext_blocks blocks = blocks_in(form, staging->data, staging->end - staging->begin);
        blocks.count = span.end - span.begin;
        blocks.values = tess_element(staging->data, TESS_F32,
                                     (span.begin - staging->begin) * form->block_numel);
        for (int32_t i = 0; i < form->wire_count && !is_offloaded(param); i++)
            blocks.wires[i] = shard_block(param, i, span.begin);
        TESS_TRY(tess_ext_run(param->info.binding, TESS_HOOK_PRE_GATHER, stream, blocks));
        for (int32_t i = 0; i < form->wire_count && is_offloaded(param); i++) {
            const int64_t bytes =
                tess_bytes_of(blocks.count * form->wires[i].numel, form->wires[i].dtype);
            TESS_TRY(tess_op_copy(stream, shard_block(param, i, span.begin), blocks.wires[i],
                                  (size_t)bytes));
        }
    }
    return TESS_OK;
}

void tess_staging_close(tess_staging *staging) {
    tess_memory_free(staging->param->info.unit->root->context, staging->data);
    free((void *)staging->values.pieces);
    *staging = (tess_staging){0};
}

tess_status tess_stored_fill(const tess_param *param, int32_t part, tess_param_writer write,
                             void *user) {
    int64_t step = 1;
    for (walk w = {param}; next_cover(&w);) {
        const tess_span span = overlap(&w, own_blocks(param), part);
        step = tess_max(step, span.end - span.begin);
    }
    step = tess_min(step, tess_ceil_div(STRETCH_NUMEL, param->cut->form.block_numel));
    tess_staging staging;
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(open_staging(&staging, param, step));
    for (walk w = {param}; next_cover(&w);) {
        const tess_span span = overlap(&w, own_blocks(param), part);
        for (int64_t begin = span.begin; begin < span.end; begin += step) {
            TESS_TRY_GOTO(aim(&staging, (tess_span){begin, tess_min(begin + step, span.end)}));
            TESS_TRY_GOTO(write(user, &staging.values));
            TESS_TRY_GOTO(tess_staging_store(&staging, part));
        }
    }
cleanup:
    tess_staging_close(&staging);
    return status;
}

typedef struct local_values {
    const tess_param *param;
    tess_tensor whole; /* in device memory */
} local_values;

static tess_status copy_local(void *user, const tess_sharded_tensor *values) {
    const local_values *from = user;
    const tess_ext_layout *layout = &from->param->info.binding->layout;
    for (const tess_piece *to = values->pieces; to < values->pieces + values->piece_count; to++)
        for (int64_t i = 0; i < layout->box_count; i++)
            TESS_TRY(tess_op_copy_box(tess_unit_compute(from->param->info.unit), to->data, TESS_F32,
                                      &to->box, from->whole.data, from->whole.dtype,
                                      &layout->boxes[i]));
    return TESS_OK;
}

tess_status tess_stored_take(const tess_param *param, const tess_tensor *whole) {
    if (param->cut->covering.shared)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "'%s' is stored in blocks that reach beyond this rank's local tensor; set "
                         "it through a state dict or tess_param_fill",
                         param->info.name);
    const tess_unit *unit = param->info.unit;
    local_values from = {param, *whole};
    void *copy = NULL;
    tess_status status = TESS_OK;
    if (whole->memory != TESS_MEMORY_DEVICE) {
        const size_t bytes = (size_t)tess_bytes_of(param->cut->numel, whole->dtype);
        TESS_TRY(tess_memory_alloc(unit->root->context, TESS_MEMORY_DEVICE, bytes, &copy));
        from.whole.data = copy;
        status = tess_op_upload(tess_unit_compute(unit), copy, whole->data, bytes);
    }
    if (status == TESS_OK) status = tess_stored_fill(param, TESS_ALL_PARTS, copy_local, &from);
    tess_memory_free(unit->root->context, copy);
    return status;
}

static tess_status list_local(const tess_ext_binding *binding, tess_sharded_tensor *out) {
    tess_piece *pieces = NULL;
    TESS_TRY(TESS_NEW(pieces, binding->layout.box_count));
    for (int64_t i = 0; i < binding->layout.box_count; i++)
        pieces[i] = (tess_piece){binding->local.data, binding->layout.boxes[i]};
    *out = (tess_sharded_tensor){binding->layout.shape, binding->local.dtype, binding->local.memory,
                                 .pieces = pieces, .piece_count = binding->layout.box_count};
    return TESS_OK;
}

tess_status tess_stored_initialise(tess_param *param) {
    const tess_ext_binding *binding = param->info.binding;
    tess_group *everyone = tess_mesh_group(param->info.unit->mesh);
    const bool given = binding->local.data != NULL;
    double any[] = {given, !given && param->cut->numel > 0, param->cut->covering.shared};
    TESS_TRY(tess_group_host_all_reduce(everyone, any, TESS_COUNT_OF(any), TESS_MAX));
    if (any[0] == 0) return TESS_OK;
    if (any[1] != 0) return TESS_FAIL(TESS_ERR_MISMATCH, "only some ranks give it data");
    if (any[2] == 0) return tess_group_agree(everyone, tess_stored_take(param, &binding->local));

    tess_sharded_tensor local = {0};
    tess_staging staging;
    tess_status status = tess_staging_open(&staging, param);
    if (status == TESS_OK) status = list_local(binding, &local);
    TESS_TRY_GOTO(tess_group_agree(everyone, status));
    status = tess_pieces_move(everyone, &local, &staging.values);
    if (status == TESS_OK) status = tess_staging_store(&staging, TESS_ALL_PARTS);
    status = tess_group_agree(everyone, status);
cleanup:
    tess_staging_close(&staging);
    free((void *)local.pieces);
    return status;
}

tess_status tess_stored_extract(const tess_param *param, tess_stream *stream, tess_dtype dtype,
                                void *whole, const void *values) {
    const tess_ext_layout *layout = &param->info.binding->layout;
    int64_t padding = param->cut->numel;
    for (int64_t i = 0; i < layout->box_count; i++) padding -= tess_box_numel(&layout->boxes[i]);
    if (padding > 0) TESS_TRY(tess_op_fill(stream, whole, dtype, param->cut->numel, 0.0));
    for (walk w = {param}; next_cover(&w);)
        TESS_TRY(
            tess_op_copy_box(stream, whole, dtype, &layout->boxes[w.index - 1],
                             tess_element(values, dtype, w.first * param->cut->form.block_numel),
                             dtype, &w.cover.held));
    return TESS_OK;
}

tess_status tess_stored_gather(const tess_param *param, tess_dtype dtype, void *whole) {
    const tess_unit *unit = param->info.unit;
    const tess_segment *segment = &unit->plan.segments[param->cut->segment];
    const tess_ext_form *form = &param->cut->form;
    const int64_t count = segment->length / form->block_numel * unit->plan.shards;
    tess_stream *stream = tess_unit_compute(unit);
    void *data = NULL;
    tess_status status = allocate_blocks(param, count, true, &data);
    if (unit->shard_group) status = tess_group_agree(unit->shard_group, status);
    tess_ext_blocks blocks = blocks_in(form, data, count);
    for (int32_t i = 0; i < form->wire_count && status == TESS_OK; i++) {
        const tess_wire *wire = &segment->wires[i];
        void *mine = tess_element(blocks.wires[i], wire->dtype,
                                  wire->length * tess_rank_in(unit->shard_group));
        status =
            tess_op_copy(stream, mine, tess_element(unit->weights.shard, TESS_U8, wire->shard_at),
                         (size_t)tess_bytes_of(wire->length, wire->dtype));
        if (status == TESS_OK && unit->shard_group)
            status = tess_group_all_gather(unit->shard_group, stream, mine, blocks.wires[i],
                                           wire->length, wire->dtype);
    }
    blocks.count = param->cut->covering.blocks;
    blocks.dtype = dtype;
    if (status == TESS_OK)
        status = tess_ext_run(param->info.binding, TESS_HOOK_POST_GATHER, stream, blocks);
    if (status == TESS_OK) status = tess_stored_extract(param, stream, dtype, whole, data);
    tess_memory_free(unit->root->context, data);
    return status;
}
