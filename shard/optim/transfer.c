/* A step of the groups with a matrix rule: shards, whole matrices round by round, shards again. */
#include "shard/optim/routes.h"

/* Which way parcels go. */
typedef enum way { TO_OWNER, BACK } way;

static bool has_gradient(const tess_param *param) {
    return tess_grads_have(param->info.unit, TESS_GRADS_REDUCED);
}

static const tess_matrix_plan *owned_in(const tess_optim *optim, const tess_round *round) {
    const tess_matrix_plan *matrix = round->owned;
    return matrix && has_gradient(optim->entries[matrix->entry].param) ? matrix : NULL;
}

/* See Note [The gradient's memory carries the update]. */
static void *home_of(const tess_optim *optim, const tess_parcel *parcel) {
    return tess_element(tess_parcel_param(optim, parcel)->grad_data,
                        optim->matrices.items[parcel->matrix].dtype, parcel->packed);
}

/* Between a packed parcel and its place in `buffer`, which `box` describes. */
static tess_status copy_parcel(tess_stream *stream, tess_memory memory, tess_dtype dtype,
                               const tess_parcel *parcel, void *packed, const tess_box *box,
                               void *buffer, bool pack) {
    const tess_box tight = tess_box_packed(&parcel->box, 0);
    tess_copy_args copy = {pack ? packed : buffer, pack ? buffer : packed, dtype, dtype};
    tess_strided_plan(pack ? &tight : box, pack ? box : &tight, &copy.walk);
    return tess_kernels(stream, memory)->copy(stream, &copy);
}

/* Runs the rule before the way there, or the one after the way back. */
static tess_status update_shard(const tess_optim *optim, int32_t entry, tess_span parcels, way w) {
    const tess_param_info *info = &optim->entries[entry].param->info;
    const tess_dtype dtype = optim->groups[optim->entries[entry].group].carried_dtype;
    const tess_memory memory = info->shard.memory;
    const tess_parcel *mine = optim->routes->mine.items;
    tess_stream *stream = tess_context_stream(optim->context);
    void *carried = optim->routes->carried[memory != TESS_MEMORY_DEVICE];
    if (w == TO_OWNER) TESS_TRY(tess_optim_run_rule(optim, entry, false, carried));

    int64_t padding = info->shard_numel;
    for (int64_t i = parcels.begin; i < parcels.end; i++) padding -= tess_box_numel(&mine[i].box);
    if (w == BACK && padding > 0)
        TESS_TRY(tess_zero_in(stream, memory, carried, dtype, info->shard_numel));
    for (int64_t i = parcels.begin; i < parcels.end; i++)
        TESS_TRY(copy_parcel(stream, memory, dtype, &mine[i], home_of(optim, &mine[i]),
                             &mine[i].box, carried, w == TO_OWNER));
    return w == BACK ? tess_optim_run_rule(optim, entry, true, carried) : TESS_OK;
}

static tess_status update_shards(const tess_optim *optim, way w) {
    const tess_parcels *mine = &optim->routes->mine;
    tess_span parcels = {0};
    for (int32_t i = 0; i < optim->entry_count; i++) {
        parcels.begin = parcels.end;
        while ((size_t)parcels.end < mine->count &&
               optim->matrices.items[mine->items[parcels.end].matrix].entry == i)
            parcels.end++;
        if (optim->extras[i].matrix_count > 0 && has_gradient(optim->entries[i].param))
            TESS_TRY(update_shard(optim, i, parcels, w));
    }
    return TESS_OK;
}

/* One round's transfer in one direction. */
typedef struct leg {
    const tess_optim *optim;
    const tess_round *round;
    const tess_matrix_plan *owned;
    tess_stream *stream;
    void *matrix, *outbox;
    way way;
} leg;

static bool travels(const leg *l, const tess_parcel *parcel) {
    return (l->way == BACK || parcel->source) && has_gradient(tess_parcel_param(l->optim, parcel));
}

static void *on_device(const leg *l, const tess_parcel *mine) {
    if (mine->staged < 0) return home_of(l->optim, mine);
    return tess_element(l->outbox, TESS_U8, mine->staged);
}

/* Between the host and the outbox. */
static tess_status copy_offloaded(const leg *l) {
    for (size_t i = 0; i < l->round->mine.count; i++) {
        const tess_parcel *p = &l->round->mine.items[i];
        if (p->staged < 0 || !travels(l, p)) continue;
        void *ends[] = {on_device(l, p), home_of(l->optim, p)};
        const size_t bytes = (size_t)tess_box_numel(&p->box) *
                             tess_dtype_bytes(l->optim->matrices.items[p->matrix].dtype);
        TESS_TRY(tess_op_copy(l->stream, ends[l->way == BACK], ends[l->way != BACK], bytes));
    }
    return TESS_OK;
}

/* Between the owned matrix and the parcels that no message reaches in it: the rank's own, and the
 * staged ones, each of which is the first of its replicas to have that place, or a source. */
static tess_status copy_owned(const leg *l) {
    const tess_parcels *mine = &l->round->mine, *theirs = &l->round->theirs;
    int64_t last_staged = -1;
    for (size_t i = 0; l->owned && i < mine->count + theirs->count; i++) {
        const bool own = i < mine->count;
        const tess_parcel *p = own ? &mine->items[i] : &theirs->items[i - mine->count];
        if (!travels(l, p) || &l->optim->matrices.items[p->matrix] != l->owned) continue;
        if (!own && p->staged <= (l->way == BACK ? last_staged : -1)) continue;
        if (!own) last_staged = p->staged;
        void *packed =
            own ? on_device(l, p) : tess_element(l->optim->routes->staging, TESS_U8, p->staged);
        TESS_TRY(copy_parcel(l->stream, TESS_MEMORY_DEVICE, l->owned->dtype, p, packed,
                             &l->owned->box, l->matrix, l->way == BACK));
    }
    return TESS_OK;
}

static tess_collective message(bool send, tess_dtype dtype, int32_t peer, void *data,
                               const tess_parcel *parcel) {
    return (tess_collective){
        send ? TESS_SEND : TESS_RECV, dtype, TESS_SUM, peer, send ? data : NULL, send ? NULL : data,
        tess_box_numel(&parcel->box)};
}

static tess_status exchange(const leg *l) {
    const tess_routes *routes = l->optim->routes;
    int32_t count = 0;
    for (size_t i = 0; i < l->round->mine.count; i++) {
        const tess_parcel *p = &l->round->mine.items[i];
        const tess_matrix_plan *matrix = &l->optim->matrices.items[p->matrix];
        if (matrix != l->owned && travels(l, p))
            routes->batch[count++] =
                message(l->way == TO_OWNER, matrix->dtype, matrix->owner, on_device(l, p), p);
    }
    for (size_t i = 0; l->owned && i < l->round->theirs.count; i++) {
        const tess_parcel *p = &l->round->theirs.items[i];
        if (!travels(l, p)) continue;
        tess_box in_matrix;
        tess_box_intersect(&l->owned->box, &p->box, &in_matrix, NULL);
        void *data = p->staged < 0 ? tess_element(l->matrix, l->owned->dtype, in_matrix.offset)
                                   : tess_element(routes->staging, TESS_U8, p->staged);
        routes->batch[count++] = message(l->way == BACK, l->owned->dtype, p->rank, data, p);
    }
    return tess_group_run(l->round->mesh, l->stream, routes->batch, count);
}

static int32_t buffer_of(const tess_optim *optim, int32_t round) {
    return round % tess_matrices_in_flight(&optim->matrices);
}

static tess_status transfer(const tess_optim *optim, tess_stream *stream, int32_t index, way w) {
    if (index >= optim->matrices.rounds) return TESS_OK;
    const tess_routes *routes = optim->routes;
    const tess_round *round = &routes->rounds[index];
    const int32_t buffer = buffer_of(optim, index);
    const leg l = {optim,
                   round,
                   owned_in(optim, round),
                   stream,
                   routes->matrix[buffer],
                   routes->outbox[buffer],
                   w};
    tess_stream_range_begin(stream, w == TO_OWNER ? "to owners" : "from owners", NULL);
    tess_status status = w == TO_OWNER ? copy_offloaded(&l) : copy_owned(&l);
    if (status == TESS_OK) status = exchange(&l);
    if (status == TESS_OK) status = w == TO_OWNER ? copy_owned(&l) : copy_offloaded(&l);
    tess_stream_range_end(stream);
    TESS_TRY(status);
    return w == TO_OWNER ? tess_event_record(routes->arrived[buffer], stream) : TESS_OK;
}

static tess_status update_matrix(const tess_optim *optim, const tess_matrix_plan *matrix) {
    if (!matrix || tess_shape_numel(&matrix->shape) == 0) return TESS_OK;
    const tess_routes *routes = optim->routes;
    const tess_param *param = optim->entries[matrix->entry].param;
    const tess_optim_group *group = &optim->groups[optim->entries[matrix->entry].group];
    const int32_t buffer = buffer_of(optim, matrix->round);
    tess_stream *stream = tess_context_stream(optim->context);
    tess_matrix_update update = {
        param,
        matrix->name,
        {routes->matrix[buffer], matrix->dtype, TESS_MEMORY_DEVICE, matrix->shape},
        routes->workspace,
        optim->extras[matrix->entry].states + (int64_t)group->state_count * (1 + matrix->part),
        &optim->on_device->scale,
        tess_param_used_flag(param),
        group};
    if (param->info.shard.memory != TESS_MEMORY_DEVICE) {
        TESS_TRY(tess_op_copy(stream, routes->used, update.used, sizeof *update.used));
        update.used = routes->used;
    }
    TESS_TRY(tess_stream_wait(stream, routes->arrived[buffer]));
    tess_stream_range_begin(stream, "matrix", matrix->name);
    const tess_status status = group->matrix_rule(group->user, stream, &update);
    tess_stream_range_end(stream);
    return tess_error_wrap(status, "the matrix rule of '%s'", matrix->name);
}

/* Note [Two matrices in flight]
 * While an owner works on round r, the gather stream, which is idle in a step, sends back round
 * r - 1 and then fetches round r + 1 into the buffer that this has freed. All transfers are on that
 * one stream, so they share one staging buffer. */
tess_status tess_optim_update_matrices(const tess_optim *optim) {
    if (!optim->routes) return TESS_OK;
    tess_arena *arena = optim->roots[0]->arena;
    tess_stream *compute = tess_context_stream(optim->context);
    tess_stream *stream = optim->matrices.travel ? arena->streams.of[TESS_QUEUE_GATHER] : compute;
    const int32_t ahead = tess_matrices_in_flight(&optim->matrices);

    TESS_TRY(update_shards(optim, TO_OWNER));
    TESS_TRY(tess_arena_follow(arena, stream, compute));
    for (int32_t i = 0; i < ahead; i++) TESS_TRY(transfer(optim, stream, i, TO_OWNER));
    for (int32_t i = 0; i < optim->matrices.rounds; i++) {
        TESS_TRY(update_matrix(optim, owned_in(optim, &optim->routes->rounds[i])));
        TESS_TRY(tess_arena_follow(arena, stream, compute));
        TESS_TRY(transfer(optim, stream, i, BACK));
        TESS_TRY(transfer(optim, stream, i + ahead, TO_OWNER));
    }
    TESS_TRY(tess_arena_follow(arena, compute, stream));
    return update_shards(optim, BACK);
}
