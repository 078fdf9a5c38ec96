/* The values that an extension needs of all shards of a parameter, such as its largest magnitude.
 */
#include "shard/fsdp/internal.h"

static bool share_a_reduction(const tess_unit *a, const tess_unit *b) {
    return b->plan.statistic_count > 0 && tess_mesh_group(a->mesh) == tess_mesh_group(b->mesh);
}

static void hand_out(tess_unit *unit, float **next) {
    unit->weights.statistics = *next;
    for (tess_param *param = unit->params; param < unit->params + unit->plan.cut_count; param++) {
        if (param->cut->form.statistic_count == 0) continue;
        param->info.binding->call.statistics = *next;
        *next += param->cut->form.statistic_count;
    }
}

tess_status tess_statistics_reserve(tess_fsdp *fsdp) {
    tess_unit **const units = fsdp->units.items;
    int64_t count = 0;
    for (int32_t i = 0; i < fsdp->units.count; i++) count += units[i]->plan.statistic_count;
    if (count == 0 || fsdp->statistics.reserved) return TESS_OK;
    TESS_TRY(tess_slot_reserve(fsdp->context, &fsdp->statistics, TESS_MEMORY_DEVICE,
                               tess_bytes_of(count, TESS_F32)));
    float *next = fsdp->statistics.data;
    for (int32_t i = 0; i < fsdp->units.count; i++)
        for (int32_t j = i; j < fsdp->units.count; j++)
            if (!units[j]->weights.statistics && share_a_reduction(units[i], units[j]))
                hand_out(units[j], &next);
    return TESS_OK;
}

static tess_status measure(tess_unit *unit, tess_stream *stream) {
    const tess_unit_plan *plan = &unit->plan;
    const void *shard = unit->weights.shard;
    if (tess_unit_plan_offloaded(plan)) {
        void *upload = unit->root->arena->upload.data;
        TESS_TRY(tess_op_copy(stream, upload, shard, (size_t)plan->shard_bytes));
        shard = upload;
    }
    for (tess_param *param = unit->params; param < unit->params + plan->cut_count; param++) {
        const tess_cut *cut = param->cut;
        if (cut->form.statistic_count == 0) continue;
        tess_param_written(param);
        const tess_ext_blocks blocks = {
            .count = tess_ceil_div(param->info.shard_numel, cut->form.block_numel),
            .values = tess_element(shard, TESS_U8, plan->segments[cut->segment].shard_at),
            .dtype = cut->storage};
        TESS_TRY(tess_ext_run(param->info.binding, TESS_HOOK_STATISTICS, stream, blocks));
    }
    return TESS_OK;
}

static tess_status measure_all(tess_unit *unit, tess_stream *stream) {
    const tess_units *units = &unit->root->units;
    float *statistics = NULL;
    int64_t count = 0;
    for (int32_t i = 0; i < units->count; i++) {
        if (!share_a_reduction(unit, units->items[i])) continue;
        if (!statistics) statistics = units->items[i]->weights.statistics;
        count += units->items[i]->plan.statistic_count;
    }
    TESS_TRY(tess_op_fill(stream, statistics, TESS_F32, count, 0.0));
    for (int32_t i = 0; i < units->count; i++)
        if (share_a_reduction(unit, units->items[i])) TESS_TRY(measure(units->items[i], stream));
    TESS_TRY(tess_group_all_reduce(tess_mesh_group(unit->mesh), stream, statistics, statistics,
                                   count, TESS_F32, TESS_MAX));
    for (int32_t i = 0; i < units->count; i++)
        if (share_a_reduction(unit, units->items[i])) units->items[i]->weights.measured = true;
    return TESS_OK;
}

tess_status tess_statistics_refresh(tess_unit *unit) {
    if (unit->plan.statistic_count == 0 || unit->weights.measured) return TESS_OK;
    tess_arena *arena = unit->root->arena;
    tess_stream *stream = tess_unit_compute(unit);
    /* Earlier gathers may be using the old values, and the arena's upload buffer. */
    for (const tess_streams *streams = &arena->streams; streams; streams = streams->next)
        TESS_TRY(tess_arena_follow(arena, stream, streams->of[TESS_QUEUE_GATHER]));
    tess_stream_range_begin(stream, "statistics", NULL);
    const tess_status status = measure_all(unit, stream);
    tess_stream_range_end(stream);
    return status;
}
