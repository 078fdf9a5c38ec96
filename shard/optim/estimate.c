/* tess_fsdp_estimate: the units' costs, and those of their optimizer. It counts the first rank's
 * shards; in flat storage another's may hold a little more state. */
#include "shard/fsdp/estimate.h"
#include "shard/optim/matrices.h"

#include <stdlib.h>

typedef struct tally {
    tess_fsdp_costs costs;
    tess_matrices matrices;
    int64_t *owned_bytes; /* of each matrix's own states */
    size_t owned_capacity;
    int64_t carried_bytes[2], outbox_bytes; /* see tess_routes */
} tally;

/* The states of a parameter with `numel` elements on this rank, or with `owned` of a matrix. */
static tess_status add_states(const tess_optim_group *group, bool owned, tess_shape of,
                              int64_t numel, int64_t *bytes) {
    for (int32_t i = 0; i < group->state_count; i++) {
        const tess_optim_state_spec *spec = &group->states[i];
        if (tess_optim_state_is_owned(group, spec) != owned) continue;
        tess_shape shape = of;
        const bool whole = spec->scalar || spec->shape;
        if (whole) TESS_TRY(tess_optim_state_shape(group, spec, &shape));
        *bytes += tess_state_bytes(whole ? tess_shape_numel(&shape) : numel, spec->dtype);
    }
    return TESS_OK;
}

static tess_status add_matrices(tally *t, const tess_optim_group *group,
                                const tess_ext_layout *layout, const tess_unit_plan *plan,
                                int64_t ranks, int64_t numel) {
    tess_matrices *list = &t->matrices;
    const int32_t first = list->count;
    TESS_TRY(tess_matrices_add(list, group, layout, (tess_matrix_plan){.ranks = (int32_t)ranks}));
    TESS_TRY(TESS_RESERVE(t->owned_bytes, t->owned_capacity, list->count));
    for (int32_t i = first; i < list->count; i++)
        TESS_TRY(add_states(group, true, list->items[i].shape, 0, &t->owned_bytes[i]));

    /* One time in `ranks` this rank receives the rest of the matrix, and else its own share. */
    const tess_dtype dtype = group->carried_dtype;
    const int64_t whole = tess_shape_numel(&layout->shape);
    t->costs.matrix_bytes += tess_bytes_of((whole - numel) / ranks + numel - numel / ranks, dtype);
    const bool offloaded = tess_unit_plan_offloaded(plan);
    int64_t *carried = &t->carried_bytes[offloaded];
    *carried = tess_max(*carried, tess_buffer_bytes(numel, dtype));
    if (offloaded && whole > 0) {
        int64_t largest = 0;
        for (int32_t i = first; i < list->count; i++)
            largest = tess_max(largest, tess_shape_numel(&list->items[i].shape));
        const double round = (double)numel * (double)ranks * (double)largest / (double)whole;
        t->outbox_bytes = tess_max(t->outbox_bytes, tess_buffer_bytes((int64_t)round, dtype));
    }
    return TESS_OK;
}

static tess_status add_param(tally *t, const tess_unit_outline *unit, const tess_unit_plan *plan,
                             int32_t index, tess_optim_group *group) {
    tess_optim_group given;
    tess_ext_layout layout = {.shape = unit->params[index].shape};
    TESS_TRY(TESS_IMPORT(tess_optim_group, &given, unit->groups ? unit->groups[index] : NULL));
    TESS_TRY(tess_optim_group_keep(&given, group));
    if (unit->layouts)
        TESS_TRY(TESS_IMPORT(tess_ext_layout, &layout, TESS_SIZED_ITEM(unit->layouts, index)));
    const int64_t numel = tess_unit_plan_share(plan, &plan->cuts[index], 0).numel;
    int64_t bytes = 0;
    TESS_TRY(add_states(group, false, layout.shape, numel, &bytes));
    t->costs.optimizer_bytes += bytes;
    if (tess_unit_plan_offloaded(plan)) t->costs.host_bytes += bytes;
    if (!group->matrix_rule) return TESS_OK;
    const int64_t ranks = tess_max(unit->mesh_ranks, (int64_t)plan->shards * plan->replicas);
    return add_matrices(t, group, &layout, plan, ranks, numel);
}

static tess_status add_unit(void *user, const tess_unit_outline *unit, const tess_unit_plan *plan) {
    if (unit->mesh_ranks < 0 || unit->mesh_ranks > INT32_MAX)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "mesh_ranks is %" PRId64, unit->mesh_ranks);
    for (int32_t i = 0; i < plan->cut_count; i++) {
        if (plan->cuts[i].outline.kind != TESS_PARAM_TRAINABLE) continue;
        tess_optim_group group = {0};
        const tess_status status = add_param(user, unit, plan, i, &group);
        tess_optim_group_clear(&group);
        TESS_TRY(tess_error_wrap(status, "parameter %d", i));
    }
    return TESS_OK;
}

static tess_status add_owners(tally *t) {
    const tess_matrices *list = &t->matrices;
    TESS_TRY(tess_matrices_assign(&t->matrices));
    for (int32_t i = 0; i < list->count; i++)
        if (list->items[i].owner == 0) t->costs.optimizer_bytes += t->owned_bytes[i];
    t->costs.arena_bytes += tess_matrices_in_flight(list) * (list->matrix_bytes + t->outbox_bytes) +
                            tess_matrices_staging_bytes(list) + list->workspace_bytes +
                            t->carried_bytes[0] + t->carried_bytes[1];
    t->costs.host_bytes += t->carried_bytes[1];
    return TESS_OK;
}

tess_status tess_fsdp_estimate(const tess_unit_outline *units, int32_t count,
                               const tess_fsdp_opts *opts, tess_fsdp_costs *costs) {
    TESS_REQUIRE(costs);
    if (count < 0 || (count > 0 && !units))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: units does not hold %d outlines", __func__, count);
    tally t = {TESS_FSDP_COSTS};
    tess_status status = tess_units_estimate(units, count, opts, &t.costs, add_unit, &t);
    if (status == TESS_OK) status = add_owners(&t);
    if (status == TESS_OK) tess_opts_export(costs, &t.costs, sizeof t.costs);
    free(t.matrices.items);
    free(t.owned_bytes);
    return status;
}
