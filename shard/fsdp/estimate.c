/* A root's memory and traffic, from its units' plans alone. */
#include "shard/fsdp/estimate.h"

#include "ext/validate.h"

#include <stdlib.h>

typedef struct sketch {
    tess_unit_outline outline;
    tess_unit_plan plan;
    int32_t parent;  /* 1 + its index, or 0 */
    int32_t leader;  /* the first unit of its hook group */
    int32_t members; /* of a leader's hook group */
} sketch;

static tess_status relate(sketch *units, int32_t index, const tess_unit_outline *outline) {
    sketch *unit = &units[index];
    if (outline->parent < 0 || outline->parent > index || outline->block < 0 ||
        outline->block > index)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "its parent or `block` is not an earlier outline");
    unit->leader = outline->block ? units[outline->block - 1].leader : index;
    unit->parent = outline->block ? units[unit->leader].parent : outline->parent;
    if (unit->parent) unit->plan.level = units[unit->parent - 1].plan.level + 1;
    unit->plan.member = units[unit->leader].members++;
    unit->plan.tied = outline->tied != 0;
    return TESS_OK;
}

static tess_status add_param(tess_unit_plan *plan, const tess_unit_outline *unit, int32_t index) {
    const tess_param_outline *outline = &unit->params[index];
    tess_param_spec spec;
    tess_ext_layout layout;
    TESS_TRY(TESS_IMPORT(tess_param_spec, &spec,
                         unit->specs ? TESS_SIZED_ITEM(unit->specs, index) : NULL));
    TESS_TRY(tess_unit_plan_add(plan, outline));
    const tess_box whole = tess_box_whole(&outline->shape);
    if (unit->layouts) {
        TESS_TRY(TESS_IMPORT(tess_ext_layout, &layout, TESS_SIZED_ITEM(unit->layouts, index)));
        TESS_TRY(tess_ext_check_layout(&layout, 0, 1));
    } else {
        layout = (tess_ext_layout){
            .shape = outline->shape, .boxes = &whole, .box_count = tess_box_numel(&whole) > 0};
    }
    return tess_unit_plan_choose(plan, &spec, spec.storage_dtype ? spec.storage_dtype : TESS_F32,
                                 &layout);
}

static tess_status draw(sketch *units, int32_t index, const void *given,
                        const tess_fsdp_opts *root) {
    tess_unit_plan *plan = &units[index].plan;
    tess_unit_outline outline;
    tess_unit_opts opts;
    TESS_TRY(TESS_IMPORT(tess_unit_outline, &outline, given));
    TESS_TRY(TESS_IMPORT(tess_unit_opts, &opts, outline.opts));
    const int64_t shard_ranks = outline.shard_ranks ? outline.shard_ranks : 1;
    const int64_t replicate_ranks = outline.replicate_ranks ? outline.replicate_ranks : 1;
    if (shard_ranks < 0 || replicate_ranks < 0 || shard_ranks * replicate_ranks > INT32_MAX)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it has %d x %d ranks", outline.replicate_ranks,
                         outline.shard_ranks);
    if (outline.param_count < 0 || (outline.param_count > 0 && !outline.params))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "params does not hold %d outlines",
                         outline.param_count);

    TESS_TRY(tess_unit_plan_configure(plan, root, &opts, (int32_t)shard_ranks,
                                      (int32_t)replicate_ranks));
    TESS_TRY(relate(units, index, &outline));
    units[index].outline = outline;
    TESS_TRY(tess_unit_plan_reserve(plan, outline.param_count));
    for (int32_t i = 0; i < outline.param_count; i++)
        TESS_TRY(tess_error_wrap(add_param(plan, &outline, i), "parameter %d", i));
    tess_unit_plan_lay_out(plan);
    return TESS_OK;
}

/* Counts the first rank's shards. */
static void add_memory(const tess_unit_plan *plan, tess_fsdp_costs *costs) {
    const int64_t f32 = sizeof(float);
    for (const tess_cut *cut = plan->cuts; cut < plan->cuts + plan->cut_count; cut++) {
        const tess_dtype dtype = plan->policy.buffer_dtype ? plan->policy.buffer_dtype : TESS_F32;
        if (cut->outline.kind == TESS_PARAM_BUFFER)
            costs->weight_bytes += cut->numel * (int64_t)tess_dtype_bytes(dtype);
    }
    costs->weight_bytes += plan->shard_bytes;
    costs->arena_bytes += plan->statistic_count * f32;
    costs->gradient_bytes += plan->grads.shard * f32;
    if (tess_unit_plan_offloaded(plan))
        costs->host_bytes += plan->shard_bytes + plan->grads.shard * f32;

    const tess_demand demand = tess_unit_plan_demand(plan);
    if (demand.keeps_gathered) costs->arena_bytes += tess_max(demand.gather_bytes, 0);
    *(demand.keeps_gradient ? &costs->arena_bytes : &costs->unsynced_bytes) +=
        tess_max(demand.gradient_bytes, 0);
    costs->arena_bytes += tess_max(demand.post_forward_bytes, 0);
}

/* The last hook group to reshard in forward, which backward finds still gathered; -1 if none does.
 */
static int32_t find_last_group(const sketch *units, int32_t count) {
    int32_t last = -1;
    for (int32_t i = count - 1; i >= 0; i = units[i].parent - 1)
        if (tess_unit_plan_post_forward_ranks(&units[i].plan) != 1) last = units[i].leader;
    return last;
}

static void add_traffic(const tess_unit_plan *plan, bool last, tess_fsdp_costs *costs) {
    const int64_t reduce_bytes = (int64_t)tess_dtype_bytes(plan->policy.reduce_dtype);
    int64_t weights = 0, grads = plan->flags.length;
    for (int32_t i = 0; i < plan->segment_count; i++) {
        const tess_segment *segment = &plan->segments[i];
        for (int32_t w = 0; w < segment->wire_count; w++)
            weights += tess_bytes_of(segment->wires[w].length, segment->wires[w].dtype);
        if (i < plan->trainable_segments) grads += segment->length;
    }
    /* A unit with a tied parameter is taken to have one other user. */
    const int32_t ranks = last ? 1 : tess_unit_plan_post_forward_ranks(plan),
                  uses = plan->tied ? 2 : 1;
    const int64_t gather = weights * (plan->shards - 1);
    const int64_t regather = ranks > 1 ? plan->wire_bytes / ranks * (ranks - 1) : gather;
    const int32_t backward_uses = uses - plan->policy.sharded_in_backward;
    costs->all_gather_bytes += ranks == 1 ? gather : uses * gather + backward_uses * regather;
    costs->reduce_scatter_bytes += grads * (plan->shards - 1) * reduce_bytes;
    costs->all_reduce_bytes +=
        2 * (plan->grads.shard * reduce_bytes) * (plan->replicas - 1) / plan->replicas;
}

static tess_status add_up(sketch *units, int32_t count, const tess_fsdp_opts *root,
                          tess_fsdp_costs *costs) {
    tess_nesting nesting = {0};
    for (int32_t i = 0; i < count; i++) tess_nesting_count(&nesting, &units[i].plan);

    for (int32_t i = 0; i < count; i++) tess_nesting_apply(&nesting, &units[i].plan);
    const int32_t last = find_last_group(units, count);

    tess_arena_size arena = {0};
    tess_status status = TESS_OK;
    for (int32_t i = 0, pools = 0; i < count && status == TESS_OK; i++) {
        add_memory(&units[i].plan, costs);
        add_traffic(&units[i].plan, units[i].leader == last, costs);
        status = tess_arena_size_add(&arena, &units[i].plan, root, &pools);
    }
    for (int32_t i = 0; i < arena.pools_count; i++)
        costs->arena_bytes += arena.pools[i].gather.bytes * arena.pools[i].gather.slots +
                              arena.pools[i].gradient.bytes * arena.pools[i].gradient.slots;
    costs->arena_bytes += arena.upload_bytes + arena.bounce_bytes;
    costs->host_bytes += arena.bounce_bytes;
    free(arena.pools);
    return status;
}

tess_status tess_units_estimate(const tess_unit_outline *units, int32_t count,
                                const tess_fsdp_opts *opts, tess_fsdp_costs *costs,
                                tess_unit_visitor visit, void *user) {
    tess_fsdp_opts root;
    sketch *sketches = NULL;
    TESS_TRY(tess_fsdp_opts_import(opts, &root));
    TESS_TRY(TESS_NEW(sketches, count));
    tess_status status = TESS_OK;
    for (int32_t i = 0; i < count && status == TESS_OK; i++) {
        status = draw(sketches, i, TESS_SIZED_ITEM(units, i), &root);
        if (status == TESS_OK) status = visit(user, &sketches[i].outline, &sketches[i].plan);
        status = tess_error_wrap(status, "outline %d", i);
    }
    if (status == TESS_OK) status = add_up(sketches, count, &root, costs);
    for (int32_t i = 0; i < count; i++) tess_unit_plan_clear(&sketches[i].plan);
    free(sketches);
    return status;
}
