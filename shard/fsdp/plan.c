#include "shard/fsdp/plan.h"

#include <stdlib.h>

/* In elements. Flat parameters start on the 16 bytes of wide loads. */
#define FLAT_ALIGNMENT 8

/* One buffer is computed into while the other is reduced. */
#define DEFAULT_GRADIENT_BUFFERS 2

/* Keeps every sum of a unit's byte sizes far from overflow. */
#define MAX_UNIT_NUMEL (INT64_C(1) << 52)

static tess_status check_choice(const char *option, int64_t value, int64_t last) {
    if (value >= 0 && value <= last) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %" PRId64 ", which is none of its values", option,
                     value);
}

tess_status tess_check_compute_dtype(const char *option, tess_dtype dtype) {
    if (dtype == TESS_DTYPE_DEFAULT || dtype == TESS_F32 || dtype == TESS_BF16 || dtype == TESS_F16)
        return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s must be f32, bf16 or f16, not %s", option,
                     tess_dtype_name(dtype));
}

static int32_t either(int32_t first, int32_t second) {
    return first ? first : second;
}

static tess_status resolve_policy(const tess_fsdp_opts *root, const tess_unit_opts *unit,
                                  tess_policy *policy) {
    const tess_offload offload = either(unit->offload, root->offload);
    *policy = (tess_policy){
        .strategy = either(unit->strategy, root->strategy),
        .storage = either(unit->storage, either(root->storage, TESS_STORAGE_PER_PARAM)),
        .param_dtype = either(unit->param_dtype, either(root->param_dtype, TESS_F32)),
        .reduce_dtype = either(unit->reduce_dtype, either(root->reduce_dtype, TESS_F32)),
        .buffer_dtype = either(unit->buffer_dtype, root->buffer_dtype),
        .output_dtype = either(unit->output_dtype, root->output_dtype),
        .memory = offload == TESS_OFFLOAD_PINNED     ? TESS_MEMORY_PINNED
                  : offload == TESS_OFFLOAD_PAGEABLE ? TESS_MEMORY_HOST
                                                     : TESS_MEMORY_DEVICE,
        .reshard_after_forward = either(unit->reshard_after_forward, root->reshard_after_forward),
        .sharded_in_backward = unit->sharded_in_backward != 0};
    TESS_TRY(check_choice("strategy", policy->strategy, TESS_HYBRID_ZERO2));
    TESS_TRY(check_choice("storage", policy->storage, TESS_STORAGE_FLAT));
    TESS_TRY(check_choice("offload", offload, TESS_OFFLOAD_PAGEABLE));
    TESS_TRY(tess_check_compute_dtype("param_dtype", policy->param_dtype));
    if (policy->reduce_dtype != TESS_F64)
        TESS_TRY(tess_check_compute_dtype("reduce_dtype", policy->reduce_dtype));
    TESS_TRY(tess_check_compute_dtype("buffer_dtype", policy->buffer_dtype));
    return tess_check_compute_dtype("output_dtype", policy->output_dtype);
}

tess_status tess_fsdp_opts_import(const tess_fsdp_opts *theirs, tess_fsdp_opts *ours) {
    const tess_unit_opts no_overrides = {0};
    tess_policy policy;
    TESS_TRY(TESS_IMPORT(tess_fsdp_opts, ours, theirs));
    TESS_TRY(resolve_policy(ours, &no_overrides, &policy));
    TESS_TRY(check_choice("backward_prefetch", ours->backward_prefetch, TESS_BACKWARD_NONE));
    TESS_TRY(tess_reserved_check(ours->reserved, "tess_fsdp_opts"));
    if (ours->gradient_buffers < 0)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "gradient_buffers is %d", ours->gradient_buffers);
    ours->gradient_buffers = either(ours->gradient_buffers, DEFAULT_GRADIENT_BUFFERS);
    if (ours->prefetch_depth < TESS_PREFETCH_OFF)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "prefetch_depth is %d", ours->prefetch_depth);
    ours->prefetch_depth =
        ours->prefetch_depth == TESS_PREFETCH_OFF ? 0 : either(ours->prefetch_depth, 1);
    return TESS_OK;
}

tess_status tess_unit_plan_check_reshard(const tess_unit_plan *plan, int32_t reshard) {
    if (reshard < TESS_RESHARD_YES)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "reshard_after_forward is %d", reshard);
    if (reshard > 1 && plan->shards > 1 && plan->shards % reshard != 0)
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "reshard_after_forward is %d, which does not divide the %d shards",
                         reshard, plan->shards);
    return TESS_OK;
}

tess_status tess_unit_plan_configure(tess_unit_plan *plan, const tess_fsdp_opts *root,
                                     const tess_unit_opts *unit, int32_t shard_ranks,
                                     int32_t replicate_ranks) {
    tess_policy *policy = &plan->policy;
    TESS_TRY(tess_reserved_check(unit->reserved, "tess_unit_opts"));
    TESS_TRY(resolve_policy(root, unit, policy));
    if (unit->prefetch_depth < TESS_PREFETCH_OFF || unit->prefetch_depth > root->prefetch_depth)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "its prefetch_depth is %" PRId64 ", and the root's %d",
                         unit->prefetch_depth, root->prefetch_depth);
    if (unit->prefetch_depth != TESS_PREFETCH_OFF)
        policy->prefetch_depth = either((int32_t)unit->prefetch_depth, root->prefetch_depth);
    if (!policy->strategy) policy->strategy = replicate_ranks ? TESS_HYBRID_SHARD : TESS_FULL_SHARD;
    if (tess_unit_plan_hybrid(plan) && !replicate_ranks)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a hybrid strategy needs a replicate_axis");

    const int32_t ranks = shard_ranks * either(replicate_ranks, 1);
    plan->shards = tess_unit_plan_hybrid(plan)         ? shard_ranks
                   : policy->strategy == TESS_NO_SHARD ? 1
                                                       : ranks;
    plan->replicas = ranks / plan->shards;
    return tess_unit_plan_check_reshard(plan, policy->reshard_after_forward);
}

tess_status tess_unit_plan_reserve(tess_unit_plan *plan, int32_t capacity) {
    TESS_TRY(TESS_NEW(plan->cuts, capacity));
    return TESS_NEW(plan->segments, capacity);
}

void tess_unit_plan_clear(tess_unit_plan *plan) {
    free(plan->cuts);
    free(plan->segments);
    *plan = (tess_unit_plan){0};
}

tess_status tess_unit_plan_add(tess_unit_plan *plan, const tess_param_outline *outline) {
    const tess_shape *shape = &outline->shape;
    tess_cut cut = {.outline = *outline, .before = 1, .rows = 1, .after = 1, .segment = -1};
    TESS_TRY(check_choice("kind", outline->kind, TESS_PARAM_IGNORED));
    TESS_TRY(tess_shape_check(shape, "its shape", &cut.numel));
    plan->numel += tess_min(cut.numel, MAX_UNIT_NUMEL);
    if (plan->numel >= MAX_UNIT_NUMEL)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "shape %s makes the unit too large",
                         tess_shape_format(shape).text);

    const int64_t dim = outline->shard_dim + (outline->shard_dim < 0 ? shape->ndim : 0);
    if (dim < 0 || dim >= tess_max(shape->ndim, 1))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "shape %s has no shard_dim %d",
                         tess_shape_format(shape).text, outline->shard_dim);
    cut.outline.shard_dim = (int32_t)dim;
    if (cut.numel == 0) cut.rows = 0;
    for (int64_t d = 0; d < shape->ndim && cut.numel > 0; d++)
        *(d < dim ? &cut.before : d == dim ? &cut.rows : &cut.after) *= shape->dims[d];

    if (outline->kind == TESS_PARAM_TRAINABLE) cut.flag = plan->trainable_count++;
    plan->cuts[plan->cut_count++] = cut;
    return TESS_OK;
}

/* Appends a segment to the buffers that `extent` measures. */
static tess_segment place_segment(tess_extent *extent, int32_t shards, int64_t length,
                                  bool packed) {
    const tess_segment segment = {length, extent->shard, extent->whole, extent->scratch, packed};
    const int64_t padded = tess_segment_padded(shards * length);
    extent->shard += tess_segment_padded(length);
    extent->whole += padded;
    if (packed) extent->scratch += padded;
    return segment;
}

/* The elements that are cut over the ranks. */
static int64_t sharded_numel(const tess_cut *cut) {
    return tess_cut_is_stored(cut) ? cut->covering.blocks * cut->form.block_numel : cut->numel;
}

/* Concatenates `first` and the later parameters that are like it. */
static tess_segment lay_out_flat(tess_unit_plan *plan, tess_extent *extent, tess_cut *first) {
    int64_t numel = 0;
    for (tess_cut *cut = first; cut < plan->cuts + plan->cut_count; cut++) {
        if (cut->outline.kind != first->outline.kind || cut->storage != first->storage ||
            cut->form.compute_dtype != first->form.compute_dtype || cut->form.wire_count > 0)
            continue;
        numel = tess_round_up(numel, FLAT_ALIGNMENT);
        cut->segment = plan->segment_count;
        cut->whole_offset = extent->whole + numel;
        numel += cut->numel;
    }
    return place_segment(extent, plan->shards, tess_ceil_div(numel, plan->shards), false);
}

static tess_segment lay_out_alone(tess_unit_plan *plan, tess_extent *extent, tess_cut *cut) {
    const bool by_rows = plan->policy.storage != TESS_STORAGE_FLAT && !tess_cut_is_stored(cut);
    const int64_t length = by_rows
                               ? cut->before * tess_ceil_div(cut->rows, plan->shards) * cut->after
                               : tess_ceil_div(sharded_numel(cut), plan->shards);
    cut->segment = plan->segment_count;
    cut->whole_offset = extent->whole;
    return place_segment(extent, plan->shards, tess_round_up(length, cut->form.block_numel),
                         by_rows && cut->before > 1 && plan->shards > 1);
}

static void lay_out_kind(tess_unit_plan *plan, tess_extent *extent, tess_param_kind kind) {
    for (tess_cut *cut = plan->cuts; cut < plan->cuts + plan->cut_count; cut++) {
        if (cut->outline.kind != kind || cut->segment >= 0) continue;
        const bool flat = plan->policy.storage == TESS_STORAGE_FLAT && cut->form.wire_count == 0;
        tess_segment segment = (flat ? lay_out_flat : lay_out_alone)(plan, extent, cut);
        segment.cut = cut;
        plan->segments[plan->segment_count++] = segment;
    }
}

void tess_unit_plan_lay_out(tess_unit_plan *plan) {
    lay_out_kind(plan, &plan->grads, TESS_PARAM_TRAINABLE);
    plan->trainable_segments = plan->segment_count;
    plan->flags = place_segment(&plan->grads, plan->shards, plan->trainable_count, false);
    lay_out_kind(plan, &(tess_extent){0}, TESS_PARAM_FROZEN);
    tess_unit_plan_place_weights(plan);
}

tess_share tess_unit_plan_share(const tess_unit_plan *plan, const tess_cut *cut, int32_t rank) {
    if (cut->segment < 0) return (tess_share){{0, cut->numel}, cut->numel, 0};

    const tess_segment *segment = &plan->segments[cut->segment];
    if (segment->packed) {
        const tess_span rows = tess_chunk(cut->rows, plan->shards, rank);
        return (tess_share){rows, cut->before * (rows.end - rows.begin) * cut->after,
                            segment->shard_offset};
    }
    /* Where the rank's piece of the segment starts, counted from the parameter's first element. */
    const int64_t start = segment->whole_offset + rank * segment->length - cut->whole_offset;
    const int64_t begin = tess_max(start, 0);
    const int64_t end = tess_min(start + segment->length, sharded_numel(cut));
    if (begin >= end) return (tess_share){{0, 0}, 0, segment->shard_offset};
    return (tess_share){{begin, end}, end - begin, segment->shard_offset + begin - start};
}

tess_strided tess_unit_plan_walk(const tess_unit_plan *plan, const tess_cut *cut, int32_t rank) {
    const tess_share share = tess_unit_plan_share(plan, cut, rank);
    if (!tess_cut_is_packed(plan, cut))
        return (tess_strided){.ndim = 1,
                              .src_offset = share.span.begin,
                              .size = {share.numel},
                              .dst_stride = {1},
                              .src_stride = {1}};
    const int64_t run = share.numel / cut->before;
    return (tess_strided){.ndim = 2,
                          .src_offset = share.span.begin * cut->after,
                          .size = {cut->before, run},
                          .dst_stride = {run, 1},
                          .src_stride = {cut->rows * cut->after, 1}};
}

tess_strided tess_walk_reversed(const tess_strided *walk) {
    tess_strided back = *walk;
    back.dst_offset = walk->src_offset;
    back.src_offset = walk->dst_offset;
    for (int64_t d = 0; d < walk->ndim; d++) {
        back.dst_stride[d] = walk->src_stride[d];
        back.src_stride[d] = walk->dst_stride[d];
    }
    return back;
}

int32_t tess_unit_plan_post_forward_ranks(const tess_unit_plan *plan) {
    const int32_t reshard = plan->policy.reshard_after_forward;
    if (reshard == TESS_RESHARD_NO) return 1;
    if (reshard != 0) return reshard > 1 && reshard < plan->shards ? reshard : 0;
    const bool frees =
        plan->policy.strategy == TESS_FULL_SHARD || plan->policy.strategy == TESS_HYBRID_SHARD;
    return frees && !plan->encloses_all && !plan->tied ? 0 : 1;
}

tess_demand tess_unit_plan_demand(const tess_unit_plan *plan) {
    const int64_t reduce_bytes = (int64_t)tess_dtype_bytes(plan->policy.reduce_dtype);
    const int32_t ranks = tess_unit_plan_post_forward_ranks(plan);
    tess_demand demand = {-1, -1, -1, -1, -1, ranks == 1 || plan->tied, plan->tied};

    if (!tess_unit_plan_aliased(plan)) {
        demand.gather_bytes = plan->slot_bytes;
        if (ranks > 1) demand.post_forward_bytes = plan->wire_bytes / ranks;
        if (tess_unit_plan_offloaded(plan) && plan->converts)
            demand.upload_bytes = plan->shard_bytes;
    }
    if (plan->trainable_count > 0 && !tess_unit_plan_direct(plan)) {
        const int64_t stage =
            tess_unit_plan_staged(plan) && plan->shards > 1 ? plan->grads.shard : 0;
        demand.gradient_bytes = (plan->grads.whole + plan->grads.scratch + stage) * reduce_bytes;
        if (tess_unit_plan_offloaded(plan)) demand.bounce_bytes = plan->grads.shard * reduce_bytes;
    }
    return demand;
}

/* A pool has no more slots than borrowers. Its slots are alike, so that no decision of a step
 * depends on a size, which may differ between tensor-parallel ranks. */
static void add_borrower(tess_pool_size *pool, int64_t bytes, int64_t most_slots) {
    pool->bytes = tess_max(pool->bytes, bytes);
    if (pool->slots < most_slots) pool->slots++;
}

tess_status tess_arena_size_add(tess_arena_size *size, const tess_unit_plan *plan,
                                const tess_fsdp_opts *root, int32_t *pools) {
    int32_t i = 0;
    while (i < size->pools_count &&
           (size->pools[i].level != plan->level || size->pools[i].member != plan->member))
        i++;
    if (i == size->pools_count) {
        TESS_TRY(TESS_RESERVE(size->pools, size->capacity, i + 1));
        size->pools[size->pools_count++] = (tess_pools_size){plan->level, plan->member};
    }
    *pools = i;

    /* A local unit is cast on the compute stream, and never ahead of its turn. */
    const tess_demand demand = tess_unit_plan_demand(plan);
    const bool local = tess_unit_plan_local(plan);
    if (demand.gather_bytes >= 0 && !demand.keeps_gathered)
        add_borrower(&size->pools[i].gather, demand.gather_bytes,
                     local ? 1 : 1 + (int64_t)plan->policy.prefetch_depth);
    if (demand.gradient_bytes >= 0 && !demand.keeps_gradient)
        add_borrower(&size->pools[i].gradient, demand.gradient_bytes, root->gradient_buffers);
    size->upload_bytes = tess_max(size->upload_bytes, demand.upload_bytes);
    size->bounce_bytes = tess_max(size->bounce_bytes, demand.bounce_bytes);
    return TESS_OK;
}
