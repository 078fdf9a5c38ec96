#include "shard/optim/routes.h"

#include <stdlib.h>
#include <string.h>

#define CALL "tess_optim_create"

static tess_status append(tess_parcels *list, const tess_parcel *parcel) {
    TESS_TRY(TESS_RESERVE(list->items, list->capacity, list->count + 1));
    list->items[list->count++] = *parcel;
    return TESS_OK;
}

static tess_status list_mine(tess_optim *optim) {
    TESS_TRY(TESS_NEW(optim->routes, 1));
    TESS_TRY(TESS_NEW(optim->routes->rounds, optim->matrices.rounds));
    int64_t packed = 0;
    for (int32_t i = 0; i < optim->matrices.count; i++) {
        const tess_matrix_plan *matrix = &optim->matrices.items[i];
        const tess_sharded_tensor *shard = &optim->entries[matrix->entry].param->info.shard;
        tess_round *round = &optim->routes->rounds[matrix->round];
        tess_parcel parcel = {.matrix = i, .rank = tess_group_rank(matrix->mesh), .staged = -1};
        round->mesh = matrix->mesh;
        if (matrix->owner == parcel.rank) round->owned = matrix;
        if (matrix->part == 0) packed = 0;
        for (const tess_piece *p = shard->pieces; p < shard->pieces + shard->piece_count; p++) {
            if (!tess_box_intersect(&p->box, &matrix->box, &parcel.box, NULL)) continue;
            parcel.box.replicas = (int32_t)tess_max(p->box.replicas, 1);
            parcel.box.replica = p->box.replica;
            parcel.packed = packed;
            packed += tess_box_numel(&parcel.box);
            TESS_TRY(append(&optim->routes->mine, &parcel));
        }
    }
    return TESS_OK;
}

/* Files the parcels of all the mesh's ranks under their rounds. An owner is sent the replicas of
 * the number that it holds itself, which are the nearest. */
static tess_status sort_parcels(const tess_optim *optim, tess_group *mesh, tess_parcel *all,
                                int64_t count) {
    int32_t *replica = NULL;
    TESS_TRY(TESS_NEW(replica, optim->matrices.count));
    tess_status status = TESS_OK;
    for (const tess_parcel *p = all; p < all + count; p++)
        if (p->matrix >= 0 && p->rank == optim->matrices.items[p->matrix].owner)
            replica[p->matrix] = p->box.replica;
    for (tess_parcel *p = all; p < all + count && status == TESS_OK; p++) {
        if (p->matrix < 0) continue;
        const tess_matrix_plan *matrix = &optim->matrices.items[p->matrix];
        tess_round *round = &optim->routes->rounds[matrix->round];
        p->source = p->box.replica == replica[p->matrix] % p->box.replicas;
        if (p->rank == tess_group_rank(mesh))
            status = append(&round->mine, p);
        else if (round->owned == matrix)
            status = append(&round->theirs, p);
    }
    free(replica);
    return status;
}

static uint64_t digest_of(const tess_matrices *list, const tess_group *mesh) {
    uint64_t digest = 0;
    for (int32_t i = 0; i < list->count; i++) {
        const tess_matrix_plan *matrix = &list->items[i];
        const int64_t facts[] = {matrix->dtype, matrix->owner};
        if (matrix->mesh == mesh)
            digest =
                tess_digest_shape(tess_digest_bytes(digest, facts, sizeof facts), &matrix->shape);
    }
    return digest;
}

/* `status` is this rank's so far. Collective over `mesh`. */
static tess_status exchange_parcels(const tess_optim *optim, tess_group *mesh, tess_status status) {
    const tess_control *control = tess_group_control(mesh);
    TESS_TRY(tess_control_agree(control, status, digest_of(&optim->matrices, mesh), CALL));
    const tess_parcels *mine = &optim->routes->mine;
    int64_t most = (int64_t)mine->count;
    TESS_TRY(tess_control_all_reduce(control, &most, 1, TESS_I64, TESS_MAX, CALL));

    tess_parcel *sent = NULL, *all = NULL;
    int32_t *numbers = NULL;
    status = TESS_NEW(sent, most);
    if (status == TESS_OK) status = TESS_NEW(all, most * control->size);
    if (status == TESS_OK) status = TESS_NEW(numbers, optim->matrices.count);
    TESS_TRY_GOTO(tess_control_agree(control, status, 0, CALL));
    /* Ranks may have other matrices too, so those of this mesh travel under their number in it. */
    for (int64_t i = 0; i < most; i++) sent[i].matrix = -1;
    for (int32_t i = 0, count = 0, parcel = 0; i < optim->matrices.count; i++) {
        const bool here = optim->matrices.items[i].mesh == mesh;
        for (; parcel < (int32_t)mine->count && mine->items[parcel].matrix == i; parcel++) {
            sent[parcel] = mine->items[parcel];
            sent[parcel].matrix = here ? count : -1;
        }
        if (here) numbers[count++] = i;
    }
    TESS_TRY_GOTO(tess_control_all_gather(control, sent, all, (size_t)most * sizeof *all, CALL));
    for (tess_parcel *p = all; p < all + most * control->size; p++)
        if (p->matrix >= 0) p->matrix = numbers[p->matrix];
    status = sort_parcels(optim, mesh, all, most * control->size);
cleanup:
    free(sent);
    free(all);
    free(numbers);
    return status;
}

static bool same_rectangle(const tess_box *a, const tess_box *b) {
    const size_t bytes = (size_t)a->ndim * sizeof *a->start;
    return memcmp(a->start, b->start, bytes) == 0 && memcmp(a->size, b->size, bytes) == 0;
}

/* Returns the bytes of staging that the round takes. Replicas share theirs. */
static int64_t stage_theirs(const tess_round *round) {
    int64_t bytes = 0;
    tess_parcel *first = round->theirs.items;
    for (tess_parcel *p = first; first && p < first + round->theirs.count; p++) {
        tess_box in_matrix;
        tess_box_intersect(&round->owned->box, &p->box, &in_matrix, NULL);
        const tess_parcel *twin = first;
        p->staged = -1;
        if (tess_box_is_packed(&in_matrix)) continue;
        while (!same_rectangle(&twin->box, &p->box)) twin++;
        p->staged = twin == p ? bytes : twin->staged;
        if (twin == p) bytes += tess_buffer_bytes(tess_box_numel(&p->box), round->owned->dtype);
    }
    return bytes;
}

/* The same of the outbox. */
static int64_t stage_mine(const tess_optim *optim, const tess_round *round) {
    int64_t bytes = 0;
    for (size_t i = 0; i < round->mine.count; i++) {
        tess_parcel *p = &round->mine.items[i];
        if (tess_parcel_param(optim, p)->info.shard.memory == TESS_MEMORY_DEVICE) continue;
        p->staged = bytes;
        bytes += tess_buffer_bytes(tess_box_numel(&p->box), optim->matrices.items[p->matrix].dtype);
    }
    return bytes;
}

/* Zeroed, since a skipped step works on them without having written them. */
static tess_status allocate(const tess_optim *optim, tess_memory memory, int64_t bytes,
                            void **out) {
    TESS_TRY(tess_memory_alloc(optim->context, memory, (size_t)bytes, out));
    return tess_zero_in(tess_context_stream(optim->context), memory, *out, TESS_U8, bytes);
}

static tess_status allocate_buffers(const tess_optim *optim) {
    const tess_matrices *list = &optim->matrices;
    tess_routes *r = optim->routes;
    int64_t carried[2] = {0}, staging = tess_matrices_staging_bytes(list), outbox = 0;
    int64_t messages = 0;
    for (int32_t i = 0; i < list->count; i++) {
        const tess_param_info *info = &optim->entries[list->items[i].entry].param->info;
        int64_t *bytes = &carried[info->shard.memory != TESS_MEMORY_DEVICE];
        *bytes = tess_max(*bytes, tess_buffer_bytes(info->shard_numel, list->items[i].dtype));
    }
    for (const tess_round *round = r->rounds; round < r->rounds + list->rounds; round++) {
        staging = tess_max(staging, stage_theirs(round));
        outbox = tess_max(outbox, stage_mine(optim, round));
        messages = tess_max(messages, (int64_t)(round->mine.count + round->theirs.count));
    }
    TESS_TRY(TESS_NEW(r->batch, messages));
    for (int i = 0; i < 2; i++) TESS_TRY(tess_event_create(optim->context, &r->arrived[i]));

    const int64_t second = tess_matrices_in_flight(list) - 1;
    const struct {
        void **data;
        int64_t bytes;
    } buffers[] = {{&r->matrix[0], list->matrix_bytes},
                   {&r->matrix[1], second * list->matrix_bytes},
                   {&r->outbox[0], outbox},
                   {&r->outbox[1], second * outbox},
                   {&r->staging, staging},
                   {&r->workspace, list->workspace_bytes},
                   {&r->carried[0], carried[0]},
                   {(void **)&r->used, sizeof *r->used}};
    int64_t total = 0, offset = 0;
    for (size_t i = 0; i < TESS_COUNT_OF(buffers); i++) total += buffers[i].bytes;
    TESS_TRY(allocate(optim, TESS_MEMORY_DEVICE, total, &r->device));
    for (size_t i = 0; i < TESS_COUNT_OF(buffers); offset += buffers[i++].bytes)
        *buffers[i].data = tess_element(r->device, TESS_U8, offset);
    return allocate(optim, TESS_MEMORY_PINNED, carried[1], &r->carried[1]);
}

tess_status tess_routes_create(tess_optim *optim) {
    const tess_matrices *list = &optim->matrices;
    const tess_fsdp *root = optim->roots[0];
    uint64_t rules = 0;
    for (int32_t i = 0; i < optim->group_count; i++) rules += optim->groups[i].matrix_rule != NULL;
    TESS_TRY(tess_mesh_agree(root->mesh, list->count ? list_mine(optim) : TESS_OK, rules, CALL));
    if (list->count == 0) return TESS_OK;
    /* A rank that has failed still meets the ranks of every later mesh, to tell them. */
    tess_status status = TESS_OK;
    const tess_round *rounds = optim->routes->rounds;
    for (int32_t i = 0; i < list->rounds; i++)
        if (i == 0 || rounds[i].mesh != rounds[i - 1].mesh)
            status = exchange_parcels(optim, rounds[i].mesh, status);
    return status == TESS_OK ? allocate_buffers(optim) : status;
}

void tess_routes_release(tess_optim *optim) {
    tess_routes *routes = optim->routes;
    if (!routes) return;
    tess_memory_free(optim->context, routes->device);
    tess_memory_free(optim->context, routes->carried[1]);
    for (int i = 0; i < 2; i++) tess_event_release(&routes->arrived[i]);
    for (int32_t i = 0; routes->rounds && i < optim->matrices.rounds; i++) {
        free(routes->rounds[i].mine.items);
        free(routes->rounds[i].theirs.items);
    }
    free(routes->rounds);
    free(routes->mine.items);
    free(routes->batch);
    free(routes);
}
