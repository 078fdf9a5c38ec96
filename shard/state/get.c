/* Getting a model's or an optimizer's state. Copies are made one tensor at a time, so a rank never
 * holds more than the result and one gathered parameter. */
#include "dtensor/runtime/services.h"
#include "dtensor/tensor/pieces.h"
#include "shard/state/items.h"

#include <stdlib.h>

static tess_status add_entries(tess_state_dict *dict, const tess_state_item *item,
                               const tess_sharded_tensor *tensor, tess_state_owner *owner) {
    for (int32_t part = 0; part < item->part_count; part++) {
        TESS_TRY(tess_state_add_part(dict, item->names[part], tensor, part, owner));
        tess_state_tensor *entry = dict->tensors[dict->tensor_count - 1];
        entry->assumes_replicas = item->info->binding->assumes_replicas;
        entry->wire = item->wire;
        if (item->wire || tensor == &item->info->shard) entry->param = item->param;
    }
    for (int32_t n = item->part_count; n < item->name_count; n++) {
        TESS_TRY(
            tess_state_dict_add_alias(dict, item->names[n], item->names[n % item->part_count]));
    }
    return TESS_OK;
}

static tess_status add_live(tess_state_dict *dict, const tess_state_item *item) {
    if (!tess_state_item_is_opaque(item)) return add_entries(dict, item, item->live, NULL);
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "the extension stores %s in a layout that is not a set of boxes, so it has no "
                     "LOCAL state dict; use TESS_STATE_SHARD_LIST",
                     item->info->name);
}

/* Makes `whole` an unfilled copy of all of `model`, on the ranks that the settings name. Each part
 * has a buffer of its own, since it will be an entry of its own. */
static tess_status make_whole(const tess_state_dict *dict, tess_group *group,
                              const tess_sharded_tensor *model, tess_shard_list *whole) {
    whole->tensor = *model;
    whole->tensor.memory = dict->opts.offload_to_cpu ? TESS_MEMORY_HOST : TESS_MEMORY_DEVICE;
    whole->tensor.pieces = NULL;
    whole->tensor.piece_count = 0;
    if (dict->opts.rank0_only && tess_group_rank(group) != 0) return TESS_OK;

    const int64_t parts = tess_max(1, tess_state_named_parts(model->parts, model->part_count));
    TESS_TRY(TESS_NEW(whole->pieces, parts));
    whole->tensor.pieces = whole->pieces;
    for (int32_t part = 0; part < parts; part++) {
        tess_piece *piece = &whole->pieces[whole->tensor.piece_count];
        piece->box = tess_state_part_box(model, part);
        piece->box.replicas = dict->opts.rank0_only ? 1 : tess_group_size(group);
        piece->box.replica = tess_group_rank(group);
        const size_t bytes = (size_t)tess_box_numel(&piece->box) * tess_dtype_bytes(model->dtype);
        TESS_TRY(tess_memory_alloc(dict->context, whole->tensor.memory, bytes, &piece->data));
        if (bytes > 0) whole->tensor.piece_count++;
    }
    return TESS_OK;
}

static tess_status copy_whole(const tess_state_dict *dict, const tess_state_item *item,
                              tess_shard_list *whole) {
    const tess_sharded_tensor *source = item->live;
    tess_state_owner chunk = {0};
    tess_status status = TESS_OK;
    if (tess_state_item_is_opaque(item) || tess_state_item_is_coded(item)) {
        status = tess_state_chunk(item, TESS_STATE_SHARD_LIST, &chunk);
        source = &chunk.shards.tensor;
    }
    if (status == TESS_OK) status = make_whole(dict, item->group, source, whole);
    status = tess_group_agree(item->group, status);
    if (status == TESS_OK) status = tess_pieces_move(item->group, source, &whole->tensor);
    tess_shard_list_clear(dict->context, &chunk.shards);
    return status;
}

static tess_status move_to_host(tess_context *context, tess_shard_list *shards) {
    for (int64_t i = 0; i < shards->tensor.piece_count; i++) {
        tess_piece *piece = &shards->pieces[i];
        const size_t bytes =
            (size_t)tess_box_numel(&piece->box) * tess_dtype_bytes(shards->tensor.dtype);
        void *device = piece->data;
        void *host = NULL;
        TESS_TRY(tess_memory_alloc(context, TESS_MEMORY_HOST, bytes, &host));
        piece->data = host;
        const tess_status status =
            tess_op_download(tess_context_stream(context), host, device, bytes);
        tess_memory_free(context, device);
        TESS_TRY(status);
    }
    shards->tensor.memory = TESS_MEMORY_HOST;
    return TESS_OK;
}

static tess_status fill_copy(const tess_state_dict *dict, const tess_state_item *item,
                             tess_state_owner *copy) {
    if (item->scalar || dict->opts.kind == TESS_STATE_FULL) {
        return copy_whole(dict, item, &copy->shards);
    }
    TESS_TRY(tess_state_chunk(item, dict->opts.kind, copy));
    return dict->opts.offload_to_cpu ? move_to_host(dict->context, &copy->shards) : TESS_OK;
}

/* `status` is this rank's so far. Units may lie on different meshes, so a rank that has failed
 * still meets the ranks of every later item, to tell them. */
static tess_status add_copy(tess_state_dict *dict, const tess_state_item *item,
                            tess_status status) {
    tess_state_owner *copy = NULL;
    if (status == TESS_OK) status = TESS_NEW(copy, 1);
    if (copy) copy->references = 1;
    status = tess_group_agree(item->group, status);
    if (status == TESS_OK && copy) {
        status = fill_copy(dict, item, copy);
        if (status == TESS_OK)
            status = add_entries(dict, item, tess_state_owner_tensor(copy), copy);
    }
    tess_state_owner_release(dict->context, &copy);
    return status;
}

/* Takes over `list`, which was made with `status`. */
static tess_status get_state(tess_state_dict *dict, tess_group *everyone, tess_state_items *list,
                             tess_status status) {
    const size_t count = dict->tensor_count;
    const tess_state_dict_opts *opts = &dict->opts;
    if (status == TESS_OK && dict->context != tess_group_context(everyone)) {
        status = TESS_FAIL(TESS_ERR_ARGUMENT, "the state dict was made in another context");
    }
    if (opts->kind == TESS_STATE_LOCAL) {
        for (size_t i = 0; i < list->count && status == TESS_OK; i++) {
            status = add_live(dict, &list->items[i]);
        }
        goto cleanup;
    }
    const uint64_t digest = tess_digest_int(tess_digest_int(0, opts->kind), opts->rank0_only != 0);
    TESS_TRY_GOTO(
        tess_control_agree(tess_group_control(everyone), status, digest, "getting a state dict"));
    for (size_t i = 0; i < list->count; i++) status = add_copy(dict, &list->items[i], status);
    status = tess_group_agree(everyone, status);
cleanup:
    if (status != TESS_OK) tess_state_truncate(dict, count);
    tess_state_items_free(list);
    return status;
}

tess_status tess_fsdp_get_state_dict(tess_fsdp *fsdp, tess_state_dict *dict) {
    TESS_REQUIRE(fsdp);
    TESS_REQUIRE(dict);
    tess_state_items list = {0};
    const tess_status status = tess_state_list_model(fsdp, dict, false, &list);
    return get_state(dict, tess_mesh_group(tess_fsdp_mesh(fsdp)), &list, status);
}

tess_status tess_optim_get_state_dict(tess_optim *optim, tess_state_dict *dict) {
    TESS_REQUIRE(optim);
    TESS_REQUIRE(dict);
    tess_state_items list = {0};
    const tess_status status =
        tess_state_list_optim(optim, dict->opts.optim_prefix, dict->opts.optim_keys, &list);
    return get_state(dict, tess_state_optim_group(optim), &list, status);
}
