/* Chooses how a redistribution moves its data.
 *
 * Partial axes are reduced first: by all-reduce if every rank keeps its boxes, and otherwise by a
 * reduce-scatter of the flat local buffer, which needs neither packing nor padding and leaves each
 * rank a few boxes. What is then still out of place moves by an all-gather or a broadcast if one
 * fits, and otherwise point to point. A large tensor moves in stages if a root has all of it or if
 * it passes through a GPU on its way from or to the host, since scratch would otherwise be as
 * large.
 *
 * Every rank works out all ranks' boxes, so that all choose the same collectives without talking.
 * Only where a rank's data lies for them is its own business. */
#include "dtensor/tensor/program.h"

#include <stdlib.h>

typedef struct planner {
    tess_redistribution *plan;
    tess_endpoint from, to;
    const tess_shape *mesh; /* the source's; ranks are numbered by their position in it */
    int32_t me, size;
    bool same_mesh;
    bool through_host; /* some rank's source or target is out of the device's reach */
    int64_t stages;
    tess_axes kept; /* Partial before and after, and not reduced */
    tess_shards held, wanted, scattered;
} planner;

static const tess_place source_start = {TESS_BUFFER_SOURCE, 0};
static const tess_place target_start = {TESS_BUFFER_TARGET, 0};

static const tess_placement *placement_of(tess_endpoint end, int axis) {
    return &end.dtensor->layout.placements[axis];
}

static tess_axes axes_placed(tess_endpoint end, tess_placement_kind kind) {
    return tess_axes_placed(&end.dtensor->layout, tess_mesh_shape(end.dtensor->mesh), kind);
}

/* An axis can stay Partial only if its reduction commutes with those that are carried out. */
static tess_axes find_kept_axes(const planner *p) {
    if (!p->same_mesh) return 0;
    const tess_axes partial = axes_placed(p->from, TESS_PLACE_PARTIAL);
    tess_axes kept = partial & axes_placed(p->to, TESS_PLACE_PARTIAL);
    unsigned ops = 0;
    for (int axis = 0; axis < p->mesh->ndim; axis++) {
        if (!tess_axes_have(partial, axis)) continue;
        const tess_reduce_op op = placement_of(p->from, axis)->op;
        ops |= 1U << (op == TESS_AVG ? TESS_SUM : op);
        if (op != placement_of(p->to, axis)->op) kept &= ~(1U << axis);
    }
    const bool commute = (ops & (ops - 1)) == 0;
    return commute || p->from.dtensor->digest == p->to.dtensor->digest ? kept : 0;
}

/* A value becomes a Partial sum by going to the first rank along the axis; the others hold zeros.
 * For the other reductions every rank holds it. */
static bool holds_zeros(const planner *p, int32_t target_position) {
    const tess_shape *mesh = tess_mesh_shape(p->to.dtensor->mesh);
    tess_axes summed = axes_placed(p->to, TESS_PLACE_PARTIAL) & ~p->kept;
    for (int axis = 0; axis < mesh->ndim; axis++) {
        if (placement_of(p->to, axis)->op != TESS_SUM) summed &= ~(1U << axis);
    }
    return tess_axes_index(mesh, summed, target_position) != 0;
}

static tess_status add_shard(tess_shards *shards, tess_endpoint end, int32_t position, bool none) {
    TESS_TRY(tess_shards_open(shards));
    if (none || (end.root != TESS_EVERY_RANK && end.root != position)) return TESS_OK;
    const tess_layout *layout = &end.dtensor->layout;
    if (end.root == TESS_EVERY_RANK) {
        return tess_shards_add_position(shards, layout, tess_mesh_shape(end.dtensor->mesh),
                                        position);
    }
    const tess_box whole = tess_box_whole(&layout->shape);
    return tess_shards_add_boxes(shards, &whole, tess_box_numel(&whole) > 0);
}

static tess_status list_shards(planner *p) {
    const tess_group *source = tess_mesh_group(p->from.dtensor->mesh);
    const tess_group *target = tess_mesh_group(p->to.dtensor->mesh);
    if (tess_group_context(target) != p->plan->context || tess_group_size(target) != p->size) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "the meshes must have the same ranks of one context, but have %d and %d",
                         p->size, tess_group_size(target));
    }
    p->same_mesh =
        source == target && tess_shape_equal(p->mesh, tess_mesh_shape(p->to.dtensor->mesh));
    p->kept = find_kept_axes(p);
    p->plan->zero_target = holds_zeros(p, tess_group_rank(target));

    tess_status status = TESS_OK;
    int32_t *positions = NULL; /* for each context rank, 1 + its position in the target's mesh */
    TESS_TRY(TESS_NEW(positions, tess_context_size(p->plan->context)));
    for (int32_t i = 0; i < p->size; i++) positions[tess_group_ranks(target)[i]] = i + 1;
    for (int32_t i = 0; i < p->size; i++) {
        const int32_t rank = tess_group_ranks(source)[i], position = positions[rank] - 1;
        if (position < 0) {
            TESS_TRY_GOTO(TESS_FAIL(TESS_ERR_ARGUMENT,
                                    "the meshes must have the same ranks, but only one has rank %d",
                                    rank));
        }
        TESS_TRY_GOTO(add_shard(&p->held, p->from, i, false));
        TESS_TRY_GOTO(add_shard(&p->wanted, p->to, position, holds_zeros(p, position)));
    }
cleanup:
    free(positions);
    return status;
}

static bool all_keep_their_boxes(const planner *p) {
    for (int32_t rank = 0; rank < p->size; rank++) {
        if (!tess_shard_equal(tess_shards_at(&p->held, rank), tess_shards_at(&p->wanted, rank))) {
            return false;
        }
    }
    return true;
}

/* The whole source where collectives can read it, loading it if it is on the host. */
static tess_status source_on_device(const planner *p, tess_place *place) {
    *place = source_start;
    if (tess_program_on_device(p->plan, TESS_BUFFER_SOURCE)) return TESS_OK;
    const int64_t numel = tess_shards_at(&p->held, p->me).numel;
    *place = tess_program_reserve(p->plan, numel);
    return tess_program_copy_run(&p->plan->loads, *place, source_start, numel);
}

/* Where a collective can write the whole target, which is stored from there if it is on the host.
 */
static tess_status target_on_device(const planner *p, tess_place *place) {
    *place = target_start;
    if (tess_program_on_device(p->plan, TESS_BUFFER_TARGET)) return TESS_OK;
    const int64_t numel = tess_shards_at(&p->wanted, p->me).numel;
    *place = tess_program_reserve(p->plan, numel);
    return tess_program_copy_run(&p->plan->unpacks, target_start, *place, numel);
}

/* Gives each run of reduced axes with one operation a round, and returns their number. */
static int assign_reductions(const planner *p, tess_reduce_op *ops) {
    const tess_axes reduced = axes_placed(p->from, TESS_PLACE_PARTIAL) & ~p->kept;
    int count = 0;
    for (int axis = 0; axis < p->mesh->ndim; axis++) {
        if (!tess_axes_have(reduced, axis)) continue;
        const tess_reduce_op op = placement_of(p->from, axis)->op;
        if (count == 0 || ops[count - 1] != op) ops[count++] = op;
        p->plan->reductions[count - 1].axes |= 1U << axis;
    }
    return count;
}

/* All-reduces the local tensor at *data in the first `count` rounds, leaving it at `result`. */
static tess_status add_all_reduces(const planner *p, const tess_reduce_op *ops, int count,
                                   tess_place *data, tess_place result) {
    const int64_t numel = tess_shards_at(&p->held, p->me).numel;
    for (int i = 0; i < count; i++) {
        const tess_transfer sum = {TESS_ALL_REDUCE, ops[i], 0, *data, result, numel};
        TESS_TRY(tess_program_transfer(&p->plan->reductions[i], sum));
        *data = result;
    }
    return TESS_OK;
}

/* Members take equal stretches of the flat buffer, and the last also takes what is left over. */
static tess_span scattered_span(const planner *p, tess_axes axes, int32_t rank) {
    const int64_t numel = tess_shards_at(&p->held, rank).numel;
    const int64_t members = tess_axes_size(p->mesh, axes), share = numel / members;
    const int64_t index = tess_axes_index(p->mesh, axes, rank);
    return (tess_span){index * share, index == members - 1 ? numel : (index + 1) * share};
}

static tess_status list_scattered_shards(planner *p, tess_axes axes) {
    for (int32_t rank = 0; rank < p->size; rank++) {
        const tess_shard shard = tess_shards_at(&p->held, rank);
        TESS_TRY(tess_shards_add_stretch(&p->scattered, shard, scattered_span(p, axes, rank), 0));
    }
    return TESS_OK;
}

/* Reduce-scatters the local tensor at *data, and points *data at this rank's stretch. */
static tess_status add_reduce_scatter(planner *p, tess_round *round, tess_reduce_op op,
                                      tess_place *data) {
    TESS_TRY(list_scattered_shards(p, round->axes));
    const tess_shard mine = tess_shards_at(&p->scattered, p->me);
    const bool direct = tess_program_on_device(p->plan, TESS_BUFFER_TARGET) &&
                        tess_shard_equal(mine, tess_shards_at(&p->wanted, p->me));
    const tess_place result = direct ? target_start : tess_program_reserve(p->plan, mine.numel);

    const int64_t numel = tess_shards_at(&p->held, p->me).numel;
    const int64_t members = tess_axes_size(p->mesh, round->axes);
    const int64_t share = numel / members, left_over = numel % members;
    TESS_TRY(tess_program_transfer(
        round, (tess_transfer){TESS_REDUCE_SCATTER, op, 0, *data, result, share}));
    if (left_over > 0) {
        const tess_place tail = {data->buffer, data->offset + numel - left_over};
        const tess_place sum = mine.numel > share
                                   ? (tess_place){result.buffer, result.offset + share}
                                   : tess_program_reserve(p->plan, left_over);
        TESS_TRY(tess_program_transfer(
            round, (tess_transfer){TESS_ALL_REDUCE, op, 0, tail, sum, left_over}));
    }
    *data = result;
    return TESS_OK;
}

static tess_status plan_reduction(planner *p, const tess_reduce_op *ops, int count) {
    tess_place data, result;
    TESS_TRY(source_on_device(p, &data));
    if (p->plan->may_alias) {
        TESS_TRY(target_on_device(p, &result));
        TESS_TRY(add_all_reduces(p, ops, count, &data, result));
        return tess_program_end_stage(p->plan);
    }

    tess_axes fixed_axes = p->kept;
    if (count > 1) {
        result = tess_program_reserve(p->plan, tess_shards_at(&p->held, p->me).numel);
        TESS_TRY(add_all_reduces(p, ops, count - 1, &data, result));
        for (int i = 0; i < count - 1; i++) fixed_axes |= p->plan->reductions[i].axes;
    }
    TESS_TRY(add_reduce_scatter(p, &p->plan->reductions[count - 1], ops[count - 1], &data));
    return tess_plan_exchange(p->plan, &(tess_exchange){p->mesh, p->me, fixed_axes, &p->scattered,
                                                        &p->wanted, data, p->stages});
}

/* The axes along which each target is its ranks' sources laid end to end, if there are such. */
static tess_axes find_gather_axes(const planner *p) {
    if (!p->same_mesh) return 0;
    const tess_axes sharded =
        axes_placed(p->from, TESS_PLACE_SHARD) | axes_placed(p->from, TESS_PLACE_SHARD_PARTS);
    const tess_axes axes = sharded & axes_placed(p->to, TESS_PLACE_REPLICATE);
    for (int32_t rank = 0; axes && rank < p->size; rank++) {
        const tess_shard held = tess_shards_at(&p->held, rank);
        const tess_shard wanted = tess_shards_at(&p->wanted, rank);
        if (wanted.numel != held.numel * tess_axes_size(p->mesh, axes) ||
            !tess_shard_lies_at(held, wanted, held.numel * tess_axes_index(p->mesh, axes, rank))) {
            return 0;
        }
    }
    return axes;
}

static bool is_broadcast(const planner *p) {
    if (p->from.root == TESS_EVERY_RANK || p->size == 1) return false;
    const tess_shard whole = tess_shards_at(&p->held, p->from.root);
    for (int32_t rank = 0; rank < p->size; rank++) {
        if (!tess_shard_equal(whole, tess_shards_at(&p->wanted, rank))) return false;
    }
    return true;
}

/* One collective from the whole source to the whole target. */
static tess_status plan_collective(const planner *p, tess_axes axes, tess_transfer transfer) {
    p->plan->exchange.axes = axes;
    TESS_TRY(source_on_device(p, &transfer.send));
    TESS_TRY(target_on_device(p, &transfer.recv));
    TESS_TRY(tess_program_transfer(&p->plan->exchange, transfer));
    return tess_program_end_stage(p->plan);
}

static int64_t count_stages(const planner *p) {
    const bool has_root = p->from.root != TESS_EVERY_RANK || p->to.root != TESS_EVERY_RANK;
    if (!has_root && !p->through_host) return 1;
    return tess_program_count_stages(p->plan, &p->held, &p->wanted);
}

static tess_status write_program(planner *p) {
    TESS_TRY(list_shards(p));
    p->plan->may_alias = all_keep_their_boxes(p);
    p->stages = count_stages(p);
    tess_reduce_op ops[TESS_MAX_AXES];
    const int reductions = assign_reductions(p, ops);
    if (reductions > 0) return plan_reduction(p, ops, reductions);

    /* A collective needs the whole source and target on the device at once. */
    const bool collectives_fit = !p->through_host || p->stages == 1;
    if (collectives_fit && is_broadcast(p)) {
        const int64_t numel = tess_shards_at(&p->wanted, p->me).numel;
        return plan_collective(
            p, (1U << p->mesh->ndim) - 1,
            (tess_transfer){.kind = TESS_BROADCAST, .peer = p->from.root, .numel = numel});
    }
    const tess_axes gathered = collectives_fit ? find_gather_axes(p) : 0;
    if (gathered) {
        const int64_t numel = tess_shards_at(&p->held, p->me).numel;
        return plan_collective(p, gathered,
                               (tess_transfer){.kind = TESS_ALL_GATHER, .numel = numel});
    }
    return tess_plan_exchange(p->plan, &(tess_exchange){p->mesh, p->me, p->kept, &p->held,
                                                        &p->wanted, source_start, p->stages});
}

static tess_status plan_locally(tess_endpoint from, tess_endpoint to, bool through_host,
                                tess_redistribution **out) {
    const tess_group *group = tess_mesh_group(from.dtensor->mesh);
    TESS_TRY(tess_program_create(tess_group_context(group), &from.dtensor->local,
                                 &to.dtensor->local, out));
    (*out)->from_digest = from.dtensor->digest;
    (*out)->to_digest = to.dtensor->digest;
    planner p = {.plan = *out,
                 .from = from,
                 .to = to,
                 .mesh = tess_mesh_shape(from.dtensor->mesh),
                 .me = tess_group_rank(group),
                 .size = tess_group_size(group),
                 .through_host = through_host};
    const tess_status status = write_program(&p);
    tess_shards_free(&p.held);
    tess_shards_free(&p.wanted);
    tess_shards_free(&p.scattered);
    return status == TESS_OK ? tess_program_allocate(*out) : status;
}

/* Collective over the mesh, since a slice along several axes may need a new group. */
static tess_status find_group(const tess_mesh *mesh, tess_round *round) {
    const tess_shape *shape = tess_mesh_shape(mesh);
    tess_group *all = tess_mesh_group(mesh);
    if (!round->axes || tess_axes_size(shape, round->axes) == tess_group_size(all)) {
        round->group = all;
        return TESS_OK;
    }
    for (int32_t axis = 0; axis < shape->ndim; axis++) {
        if (round->axes != 1U << axis) continue;
        return tess_mesh_axis_group(mesh, tess_mesh_axis_name(mesh, axis), &round->group);
    }
    return tess_group_split(all, tess_axes_index(shape, ~round->axes, tess_group_rank(all)),
                            &round->group);
}

/* Ranks may keep their data in different kinds of memory, but must plan the same stages. */
static tess_status any_on_host(const tess_control *control, tess_endpoint from, tess_endpoint to,
                               const char *what, int32_t *any) {
    *any = from.dtensor->local.memory != TESS_MEMORY_DEVICE ||
           to.dtensor->local.memory != TESS_MEMORY_DEVICE;
    return tess_control_all_reduce(control, any, 1, TESS_I32, TESS_MAX, what);
}

tess_status tess_plan_create(tess_mesh *mesh, tess_status prepared, tess_endpoint from,
                             tess_endpoint to, const char *what, tess_redistribution **out) {
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    if (prepared != TESS_OK) return tess_control_agree(control, prepared, 0, what);
    const uint64_t words[] = {from.dtensor->digest, to.dtensor->digest, (uint64_t)from.root,
                              (uint64_t)to.root};
    const uint64_t digest = tess_digest_bytes(0, words, sizeof words);
    int32_t through_host = false;
    if (!tess_device_reaches(control->context, TESS_MEMORY_HOST)) {
        TESS_TRY(tess_control_agree(control, TESS_OK, 0, what));
        TESS_TRY(any_on_host(control, from, to, what, &through_host));
    }

    tess_redistribution *plan = NULL;
    tess_status status = plan_locally(from, to, through_host, &plan);
    TESS_TRY_GOTO(tess_control_agree(control, status, digest, what));
    for (int i = 0; i < TESS_MAX_AXES; i++) TESS_TRY_GOTO(find_group(mesh, &plan->reductions[i]));
    TESS_TRY_GOTO(find_group(mesh, &plan->exchange));
    *out = plan;
    return TESS_OK;
cleanup:
    tess_redistribution_release(&plan);
    return status;
}
