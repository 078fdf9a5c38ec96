/* The steps of a redistribution's program, and running it. */
#include "dtensor/tensor/program.h"

#include "dtensor/runtime/runtime.h"

#include <stdlib.h>

/* Keeps every stretch of scratch aligned for wide loads. */
#define SCRATCH_ALIGNMENT_NUMEL 16

tess_status tess_program_create(tess_context *context, const tess_tensor *source,
                                const tess_tensor *target, tess_redistribution **out) {
    TESS_TRY(TESS_NEW(*out, 1));
    **out = (tess_redistribution){
        .context = context,
        .dtype = source->dtype,
        .memory = {source->memory, target->memory, TESS_MEMORY_DEVICE, TESS_MEMORY_PINNED},
        .numel = {tess_shape_numel(&source->shape), tess_shape_numel(&target->shape)}};
    return TESS_OK;
}

int64_t tess_program_count_stages(const tess_redistribution *plan, const tess_shards *held,
                                  const tess_shards *wanted) {
    int64_t numel = 1;
    for (int32_t rank = 0; rank < held->count; rank++) {
        numel = tess_max(numel, tess_shards_at(held, rank).numel);
        numel = tess_max(numel, tess_shards_at(wanted, rank).numel);
    }
    const int64_t bytes = numel * (int64_t)tess_dtype_bytes(plan->dtype);
    return tess_ceil_div(bytes, plan->context->stage_bytes);
}

bool tess_program_on_device(const tess_redistribution *plan, tess_buffer buffer) {
    return tess_device_reaches(plan->context, plan->memory[buffer]);
}

tess_place tess_program_reserve(tess_redistribution *plan, int64_t numel) {
    const tess_place place = {TESS_BUFFER_SCRATCH, plan->scratch_used};
    plan->scratch_used += tess_round_up(numel, SCRATCH_ALIGNMENT_NUMEL);
    plan->numel[place.buffer] = tess_max(plan->numel[place.buffer], plan->scratch_used);
    return place;
}

static tess_status append_copy(tess_copies *list, const tess_copy *copy) {
    TESS_TRY(TESS_RESERVE(list->items, list->capacity, list->count + 1));
    list->items[list->count++] = *copy;
    return TESS_OK;
}

static tess_status append_box_copy(tess_copies *list, tess_buffer dst, const tess_box *dst_box,
                                   tess_buffer src, const tess_box *src_box) {
    tess_copy copy = {.dst = dst, .src = src};
    return tess_strided_plan(dst_box, src_box, &copy.walk) ? append_copy(list, &copy) : TESS_OK;
}

tess_status tess_program_copy_run(tess_copies *list, tess_place dst, tess_place src,
                                  int64_t numel) {
    const tess_copy copy = {dst.buffer, src.buffer, {1, dst.offset, src.offset, {numel}, {1}, {1}}};
    return numel > 0 ? append_copy(list, &copy) : TESS_OK;
}

/* Where `box` can lie packed, in memory of the same side as its buffer. Copies run one after the
 * other, so they all share the bounce buffer. */
static tess_place packed_place(tess_redistribution *plan, tess_buffer buffer, const tess_box *box) {
    if (tess_box_is_packed(box)) return (tess_place){buffer, box->offset};
    const int64_t numel = tess_box_numel(box);
    if (tess_program_on_device(plan, buffer)) return tess_program_reserve(plan, numel);
    plan->numel[TESS_BUFFER_BOUNCE] = tess_max(plan->numel[TESS_BUFFER_BOUNCE], numel);
    return (tess_place){TESS_BUFFER_BOUNCE, 0};
}

tess_status tess_program_copy(tess_redistribution *plan, tess_copies *list, tess_buffer dst,
                              const tess_box *dst_box, tess_buffer src, const tess_box *src_box) {
    if (tess_program_on_device(plan, dst) == tess_program_on_device(plan, src)) {
        return append_box_copy(list, dst, dst_box, src, src_box);
    }
    const tess_place leaves = packed_place(plan, src, src_box);
    const tess_place arrives = packed_place(plan, dst, dst_box);
    if (!tess_box_is_packed(src_box)) {
        const tess_box packed = tess_box_packed(src_box, leaves.offset);
        TESS_TRY(append_box_copy(list, leaves.buffer, &packed, src, src_box));
    }
    TESS_TRY(tess_program_copy_run(list, arrives, leaves, tess_box_numel(src_box)));
    if (tess_box_is_packed(dst_box)) return TESS_OK;
    const tess_box packed = tess_box_packed(dst_box, arrives.offset);
    return append_box_copy(list, dst, dst_box, arrives.buffer, &packed);
}

tess_status tess_program_transfer(tess_round *round, tess_transfer transfer) {
    TESS_TRY(TESS_RESERVE(round->transfers, round->capacity, round->count + 1));
    round->transfers[round->count++] = transfer;
    return TESS_OK;
}

tess_status tess_program_end_stage(tess_redistribution *plan) {
    TESS_TRY(TESS_RESERVE(plan->stages, plan->stage_capacity, plan->stage_count + 1));
    plan->stages[plan->stage_count++] =
        (tess_stage){plan->packs.count, plan->exchange.count, plan->unpacks.count};
    return TESS_OK;
}

static tess_status allocate_buffer(tess_redistribution *plan, tess_buffer buffer, void **out) {
    const size_t bytes = (size_t)plan->numel[buffer] * tess_dtype_bytes(plan->dtype);
    return tess_error_wrap(tess_memory_alloc(plan->context, plan->memory[buffer], bytes, out),
                           "scratch for a redistribution");
}

tess_status tess_program_allocate(tess_redistribution *plan) {
    int64_t longest = tess_max(1, (int64_t)plan->exchange.count);
    for (int i = 0; i < TESS_MAX_AXES; i++) {
        longest = tess_max(longest, (int64_t)plan->reductions[i].count);
    }
    TESS_TRY(TESS_NEW(plan->batch, longest));
    TESS_TRY(allocate_buffer(plan, TESS_BUFFER_SCRATCH, &plan->scratch));
    TESS_TRY(allocate_buffer(plan, TESS_BUFFER_BOUNCE, &plan->bounce));
    return tess_event_create(plan->context, &plan->finished);
}

static tess_status run_copies(const tess_redistribution *plan, tess_stream *stream,
                              const tess_copies *list, size_t begin, size_t end,
                              void *const *buffers) {
    const tess_dtype dtype = plan->dtype;
    for (size_t i = begin; i < end; i++) {
        const tess_copy *copy = &list->items[i];
        const tess_strided *walk = &copy->walk;
        void *dst = buffers[copy->dst], *src = buffers[copy->src];
        if (dst == src && copy->dst != copy->src) continue; /* in place, so nothing moves */
        if (tess_program_on_device(plan, copy->dst) == tess_program_on_device(plan, copy->src)) {
            const tess_copy_args args = {dst, src, dtype, dtype, *walk, false};
            TESS_TRY(tess_kernels(stream, plan->memory[copy->dst])->copy(stream, &args));
        } else {
            TESS_TRY(tess_op_copy(stream, tess_element(dst, dtype, walk->dst_offset),
                                  tess_element(src, dtype, walk->src_offset),
                                  (size_t)walk->size[0] * tess_dtype_bytes(dtype)));
        }
    }
    return TESS_OK;
}

static tess_status run_round(const tess_redistribution *plan, tess_stream *stream,
                             const tess_round *round, size_t begin, size_t end,
                             void *const *buffers) {
    if (!round->axes) return TESS_OK;
    for (size_t i = begin; i < end; i++) {
        const tess_transfer *t = &round->transfers[i];
        plan->batch[i - begin] = (tess_collective){
            .kind = t->kind,
            .dtype = plan->dtype,
            .op = t->op,
            .peer = t->peer,
            .send = tess_element(buffers[t->send.buffer], plan->dtype, t->send.offset),
            .recv = tess_element(buffers[t->recv.buffer], plan->dtype, t->recv.offset),
            .numel = t->numel};
    }
    return tess_group_run(round->group, stream, plan->batch, (int32_t)(end - begin));
}

static tess_status run_phases(tess_redistribution *plan, tess_stream *stream,
                              void *const *buffers) {
    TESS_TRY(run_copies(plan, stream, &plan->loads, 0, plan->loads.count, buffers));
    for (int i = 0; i < TESS_MAX_AXES; i++) {
        const tess_round *round = &plan->reductions[i];
        TESS_TRY(run_round(plan, stream, round, 0, round->count, buffers));
    }
    tess_stage done = {0};
    for (size_t i = 0; i < plan->stage_count; i++) {
        const tess_stage end = plan->stages[i];
        TESS_TRY(run_copies(plan, stream, &plan->packs, done.packs, end.packs, buffers));
        TESS_TRY(run_round(plan, stream, &plan->exchange, done.transfers, end.transfers, buffers));
        TESS_TRY(run_copies(plan, stream, &plan->unpacks, done.unpacks, end.unpacks, buffers));
        done = end;
    }
    if (!plan->zero_target) return TESS_OK;
    const tess_fill_args zeros = {buffers[TESS_BUFFER_TARGET], plan->dtype,
                                  plan->numel[TESS_BUFFER_TARGET], 0};
    return tess_kernels(stream, plan->memory[TESS_BUFFER_TARGET])->fill(stream, &zeros);
}

tess_status tess_program_run(tess_redistribution *plan, tess_stream *stream, const void *source,
                             void *target) {
    void *const buffers[TESS_BUFFER_COUNT] = {(void *)source, target, plan->scratch, plan->bounce};
    TESS_TRY(tess_stream_wait(stream, plan->finished));
    tess_stream_range_begin(stream, "redistribute", NULL);
    const tess_status status = run_phases(plan, stream, buffers);
    tess_stream_range_end(stream);
    return status == TESS_OK ? tess_event_record(plan->finished, stream) : status;
}

void tess_redistribution_release(tess_redistribution **plan) {
    if (!plan || !*plan) return;
    tess_redistribution *doomed = *plan;
    *plan = NULL;
    tess_memory_free(doomed->context, doomed->scratch);
    tess_memory_free(doomed->context, doomed->bounce);
    tess_event_release(&doomed->finished);
    for (int i = 0; i < TESS_MAX_AXES; i++) free(doomed->reductions[i].transfers);
    free(doomed->exchange.transfers);
    free(doomed->loads.items);
    free(doomed->packs.items);
    free(doomed->unpacks.items);
    free(doomed->stages);
    free(doomed->batch);
    free(doomed);
}
