#include "checkpoint/distributed/save/plan.h"
#include "checkpoint/distributed/save/save.h"
#include "checkpoint/distributed/series/keep.h"

#include <tessera/optim.h>

typedef struct preparation {
    tess_save *save;
    tess_mesh *mesh;
    const tess_state_dict *state;
    tess_offer offer;
    tess_offers offers; /* its messages are on rank 0 only */
    uint64_t *digests;
    tess_bytes doubted; /* see tess_replica_check */
} preparation;

static tess_status check_arguments(preparation *p, const char *path, const tess_save_opts *opts) {
    tess_save *save = p->save;
    if (!p->state) return TESS_FAIL(TESS_ERR_ARGUMENT, "the state dict is NULL");
    if (!path || !*path) return TESS_FAIL(TESS_ERR_ARGUMENT, "the path is NULL or empty");
    if (p->state->context != tess_mesh_context(p->mesh)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "the state dict and the mesh are of different contexts");
    }
    TESS_TRY(TESS_IMPORT(tess_save_opts, &save->opts, opts));
    if (save->opts.format != TESS_FORMAT_SHARDED && save->opts.format != TESS_FORMAT_FULL) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "ranks save only the sharded and the full format, not '%s'; convert it "
                         "afterwards",
                         tess_format_name(save->opts.format));
    }
    if (save->opts.keep < 0 || (save->opts.keep > 0 && tess_series_step(path) < 0)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "keep is %" PRId64 ": it takes a positive count and a path DIR/step-N",
                         save->opts.keep);
    }
    if (save->opts.max_virtual_boxes == 0) {
        save->opts.max_virtual_boxes = TESS_DEFAULT_MAX_VIRTUAL_BOXES;
    }
    save->opts.max_virtual_boxes = tess_min(save->opts.max_virtual_boxes, TESS_MAX_VIRTUAL_BOXES);
    return tess_string_copy(path, &save->path);
}

static uint64_t digest_arguments(const tess_save *save) {
    const int64_t settings[] = {save->opts.format, save->opts.check_replicas != 0, save->opts.keep};
    return tess_digest_bytes(tess_digest_string(0, save->path), settings, sizeof settings);
}

static tess_status make_offer(void *user) {
    preparation *p = user;
    TESS_TRY(TESS_NEW(p->digests, p->offers.rank_count));
    TESS_TRY(tess_offer_make(p->state, p->save->rank, &p->offer));
    TESS_TRY(tess_stream_sync(tess_context_stream(p->state->context)));
    if (!p->save->opts.check_replicas) return TESS_OK;
    return tess_offer_add_fingerprints(p->state, NULL, 0, &p->save->transfer, &p->offer);
}

static tess_status gather_offers(preparation *p, const tess_control *control) {
    const uint64_t digest = tess_offer_digest(&p->offer);
    TESS_TRY(tess_control_all_gather(control, &digest, p->digests, sizeof digest, TESS_SAVING));
    p->offers.digests = p->digests;
    const bool representative =
        tess_offer_representative(p->digests, control->rank) == control->rank;
    tess_bytes message = {0};
    tess_status status = tess_offer_pack(&p->offer, representative, &message);
    status = tess_control_agree(control, status, 0, TESS_SAVING);
    if (status == TESS_OK) {
        status = tess_control_gather(control, message.data, (size_t)message.count, 0,
                                     (void **)&p->offers.messages, (size_t **)&p->offers.offsets,
                                     TESS_SAVING);
    }
    tess_bytes_free(&message);
    return status;
}

static tess_status begin_full(tess_save *save) {
    struct stat info;
    if (stat(save->path, &info) == 0 && S_ISREG(info.st_mode) && info.st_size > 0) {
        tess_header header;
        bool ours;
        const tess_status status = tess_header_peek(NULL, save->path, &header, &ours);
        if (!ours) TESS_TRY(status);
        if (!ours || (status == TESS_OK && header.kind != TESS_HEADER_FULL)) {
            return TESS_FAIL(TESS_ERR_EXISTS, "%s exists and is not a full checkpoint of Tessera's",
                             save->path);
        }
    }
    save->plan.path = save->path;
    save->plan.overwrite = true;
    save->plan.identity = &save->manifest;
    return tess_native_writer.begin(&save->plan, &save->writer);
}

static tess_status plan_and_begin(void *user) {
    preparation *p = user;
    tess_save *save = p->save;
    const tess_shape *shape = tess_mesh_shape(p->mesh);
    const char *names[TESS_MAX_AXES];
    for (int32_t axis = 0; axis < shape->ndim; axis++)
        names[axis] = tess_mesh_axis_name(p->mesh, axis);
    save->plan.catalog.info.format = save->opts.format;
    TESS_TRY(tess_catalog_set_mesh(&save->plan.catalog, shape, names));
    p->offers.check =
        (tess_replica_check){.all = save->opts.check_replicas, .doubted = &p->doubted};
    TESS_TRY(tess_plan_save(&p->offers, &save->plan.catalog, &save->manifest));
    if (tess_series_step(save->path) >= 0) {
        TESS_TRY(
            tess_series_enter(save->path, p->state, save->stalled, &save->manifest, &save->aside));
    }
    if (save->opts.format == TESS_FORMAT_FULL) return begin_full(save);
    return tess_folder_begin(save->path, save->manifest.id, true, &save->folder);
}

static tess_status fingerprint_doubted(void *user) {
    preparation *p = user;
    const int64_t *ids = (const int64_t *)p->doubted.data;
    const size_t count = (size_t)p->doubted.count / sizeof *ids;
    const char **names;
    TESS_TRY(TESS_NEW(names, count));
    for (size_t i = 0; i < count; i++)
        names[i] = tess_manifest_tensor_name(&p->save->manifest, ids[i]);
    qsort((void *)names, count, sizeof *names, tess_order_names);
    const tess_status status =
        tess_offer_add_fingerprints(p->state, names, count, &p->save->transfer, &p->offer);
    free((void *)names);
    return status;
}

static tess_status plan_again(void *user) {
    preparation *p = user;
    tess_catalog catalog = {0};
    tess_manifest manifest = {0};
    p->offers.check = (tess_replica_check){.doubtful = true};
    const tess_status status = tess_plan_save(&p->offers, &catalog, &manifest);
    tess_manifest_free(&manifest);
    tess_catalog_clear(&catalog);
    return status;
}

/* Only the plan shows which tensors are doubtful, so those take a second round. */
static tess_status compare_doubted(preparation *p, const tess_control *control) {
    TESS_TRY(tess_together_share(control, &p->doubted, 1, TESS_SAVING));
    if (p->doubted.count == 0) return TESS_OK;
    TESS_TRY(tess_together_work(control, fingerprint_doubted, p, TESS_SAVING));
    free((void *)p->offers.messages);
    free((void *)p->offers.offsets);
    p->offers = (tess_offers){.rank_count = control->size};
    TESS_TRY(gather_offers(p, control));
    return tess_together_work(control, control->rank ? NULL : plan_again, p, TESS_SAVING);
}

/* Rank 0 chose each box out of one of this rank's pieces. `next` is where to look first. */
static void find_source(const tess_sharded_tensor *tensor, const tess_box *box, int64_t *next,
                        tess_held_piece *source) {
    *source = (tess_held_piece){.dtype = tensor->dtype, .memory = tensor->memory};
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        const tess_piece *piece = &tensor->pieces[(*next)++ % tensor->piece_count];
        source->piece.data = piece->data;
        if (tess_box_intersect(&piece->box, box, &source->piece.box, NULL) &&
            tess_box_numel(&source->piece.box) == tess_box_numel(box)) {
            return;
        }
    }
}

static tess_status find_shares(tess_save *save, const tess_state_dict *state) {
    tess_status status;
    tess_contents contents;
    const tess_manifest *manifest = &save->manifest;
    TESS_TRY_GOTO(tess_manifest_contents(manifest, save->rank, INT64_MAX / 2, &contents));
    TESS_TRY_GOTO(TESS_NEW(save->shares, contents.place_count));
    for (int64_t next = 0; save->share_count < contents.place_count; save->share_count++) {
        const tess_place place = contents.places[save->share_count];
        const tess_sharded_tensor *tensor =
            &tess_state_find_tensor(state, tess_manifest_tensor_name(manifest, place.tensor))
                 ->tensor;
        tess_tile tile;
        tess_manifest_tile(manifest, tess_manifest_tiling(manifest, place.tensor), place.box,
                           &tile);
        tess_share *share = &save->shares[save->share_count];
        *share = (tess_share){place,
                              tess_box_numel(&tile.box) * (int64_t)tess_dtype_bytes(tensor->dtype),
                              tile.block_bytes};
        find_source(tensor, &tile.box, &next, &share->source);
    }
    if (save->opts.format == TESS_FORMAT_SHARDED && save->share_count > 0) {
        status = tess_skeleton_shard(manifest, save->rank, &contents, &save->shard);
    }
cleanup:
    free(contents.places);
    return status;
}

tess_status tess_save_judge(tess_save *save, const tess_control *control) {
    bool skipped = false;
    tess_optim *optim = *tess_context_stepped(control->context);
    const tess_status status = optim ? tess_optim_result(optim, NULL, &skipped) : TESS_OK;
    int32_t stalled = status != TESS_OK || skipped || save->opts.unhealthy || save->stalled;
    save->stalled = true;
    TESS_TRY(tess_control_all_reduce(control, &stalled, 1, TESS_I32, TESS_MAX, TESS_SAVING));
    save->stalled = stalled;
    return TESS_OK;
}

tess_status tess_save_prepare(tess_save *save, tess_mesh *mesh, const tess_state_dict *state,
                              const char *path, const tess_save_opts *opts) {
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    *save = (tess_save){.rank = control->rank,
                        .timeout_seconds = tess_context_options(control->context)->timeout_seconds,
                        .transfer.context = control->context,
                        .quiet = true};
    preparation p = {save, mesh, state, .offers.rank_count = control->size};
    tess_status status = check_arguments(&p, path, opts);
    TESS_TRY_GOTO(tess_control_agree(control, status, digest_arguments(save), TESS_SAVING));
    TESS_TRY_GOTO(tess_together_work(control, make_offer, &p, TESS_SAVING));
    TESS_TRY_GOTO(tess_save_judge(save, control));
    TESS_TRY_GOTO(gather_offers(&p, control));
    TESS_TRY_GOTO(tess_together_work(control, save->rank ? NULL : plan_and_begin, &p, TESS_SAVING));

    tess_manifest *manifest = &save->manifest;
    manifest->rank_count = control->size;
    TESS_TRY_GOTO(
        tess_control_broadcast(control, &manifest->id, sizeof manifest->id, 0, TESS_SAVING));
    TESS_TRY_GOTO(tess_control_broadcast(control, &manifest->history, sizeof manifest->history, 0,
                                         TESS_SAVING));
    TESS_TRY_GOTO(tess_together_share(control, manifest->tables, TESS_TABLE_MESH, TESS_SAVING));
    TESS_TRY_GOTO(compare_doubted(&p, control));
    status = tess_control_agree(control, find_shares(save, state), 0, TESS_SAVING);
cleanup:
    tess_offer_free(&p.offer);
    free((void *)p.offers.messages);
    free((void *)p.offers.offsets);
    free(p.digests);
    tess_bytes_free(&p.doubted);
    return status;
}
