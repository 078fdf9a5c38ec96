/* Setting a model's or an optimizer's state from a dict of any kind and origin. */
#include "dtensor/core/util.h"
#include "dtensor/tensor/pieces.h"
#include "shard/state/match.h"

#include <stdlib.h>

/* Copies the matched entries into the parts of `target`. Fails on all the item's ranks. */
static tess_status copy_parts(const tess_state_item *item, const tess_state_match *matches,
                              const tess_sharded_tensor *target) {
    for (int32_t part = 0; part < item->part_count; part++) {
        if (matches[part].action != TESS_STATE_COPY) continue;
        const tess_state_tensor *entry = matches[part].entry;
        tess_sharded_tensor to;
        tess_status status = tess_group_agree(item->group, tess_state_cut_part(target, part, &to));
        if (status == TESS_OK) {
            status = tess_pieces_move(item->group, entry ? &entry->tensor : NULL, &to);
            status =
                tess_group_agree(item->group, tess_error_wrap(status, "%s", item->names[part]));
        }
        free((void *)to.pieces);
        TESS_TRY(status);
    }
    return TESS_OK;
}

/* The load hooks expect the chunk that their own extension makes on this mesh, whereas the dict may
 * come from anywhere and may lack parts. So chunk the present values, overwrite them, and load
 * that.
 */
static tess_status set_through_hooks(const tess_state_item *item, const tess_state_match *matches,
                                     tess_state_kind kind) {
    tess_state_owner chunk = {0};
    tess_status status = tess_group_agree(item->group, tess_state_chunk(item, kind, &chunk));
    if (status == TESS_OK) status = copy_parts(item, matches, tess_state_owner_tensor(&chunk));
    if (status == TESS_OK) status = tess_state_unchunk(item, &chunk);
    tess_shard_list_clear(tess_group_context(item->group), &chunk.shards);
    tess_dtensor_release(&chunk.dtensor);
    return status;
}

static tess_status set_coded(const tess_state_item *item, const tess_state_match *matches) {
    tess_staging staging;
    tess_status status = tess_group_agree(item->group, tess_staging_open(&staging, item->param));
    if (status == TESS_OK) status = copy_parts(item, matches, &staging.values);
    for (int32_t part = 0; part < item->part_count && status == TESS_OK; part++) {
        if (matches[part].action == TESS_STATE_COPY) status = tess_staging_store(&staging, part);
    }
    tess_staging_close(&staging);
    return status;
}

/* `status` is this rank's so far; after a failure it still tells the ranks of every later item. */
static tess_status set_item(const tess_state_item *item, const tess_state_match *matches,
                            tess_state_kind kind, tess_status status) {
    bool copies = false;
    for (int32_t part = 0; part < item->part_count; part++) {
        copies |= matches[part].action == TESS_STATE_COPY;
    }
    if (!copies) return status;
    TESS_TRY(tess_group_agree(item->group, status));
    if (tess_state_item_is_coded(item) && !tess_state_item_is_opaque(item)) {
        return set_coded(item, matches);
    }
    if (item->wire) return copy_parts(item, matches, item->live);
    if (!item->scalar && (kind == TESS_STATE_SHARD_LIST || kind == TESS_STATE_DTENSOR)) {
        return set_through_hooks(item, matches, kind);
    }
    if (tess_state_item_is_opaque(item)) {
        return set_through_hooks(item, matches, TESS_STATE_SHARD_LIST);
    }
    return copy_parts(item, matches, item->live);
}

/* Takes over `list`, which was made with `status`. */
static tess_status set_state(tess_group *everyone, const tess_state_dict *dict, const char *prefix,
                             tess_state_items *list, const tess_set_state_opts *opts,
                             tess_status status) {
    tess_set_state_opts ours = {0};
    tess_state_match *matches = NULL;
    if (status == TESS_OK) status = TESS_IMPORT(tess_set_state_opts, &ours, opts);
    if (status == TESS_OK && dict->context != tess_group_context(everyone)) {
        status = TESS_FAIL(TESS_ERR_ARGUMENT, "the state dict was made in another context");
    }
    TESS_TRY_GOTO(tess_state_match_items(everyone, dict, prefix, list, &ours, status, &matches));

    const tess_state_match *next = matches;
    for (size_t i = 0; i < list->count; i++) {
        status = set_item(&list->items[i], next, dict->opts.kind, status);
        next += list->items[i].part_count;
    }
    status = tess_error_wrap(tess_group_agree(everyone, status), "the state may be partly set");
cleanup:
    free(matches);
    tess_state_items_free(list);
    return status;
}

tess_status tess_fsdp_set_state_dict(tess_fsdp *fsdp, const tess_state_dict *dict,
                                     const tess_set_state_opts *opts) {
    TESS_REQUIRE(fsdp);
    TESS_REQUIRE(dict);
    const char *prefix = dict->opts.model_prefix;
    tess_state_items list = {0};
    tess_status status = tess_fsdp_reshard(fsdp);
    if (status == TESS_OK) status = tess_state_list_model(fsdp, dict, true, &list);
    return set_state(tess_mesh_group(tess_fsdp_mesh(fsdp)), dict, prefix, &list, opts, status);
}

tess_status tess_optim_set_state_dict(tess_optim *optim, const tess_state_dict *dict,
                                      const tess_set_state_opts *opts) {
    TESS_REQUIRE(optim);
    TESS_REQUIRE(dict);
    const char *prefix = dict->opts.optim_prefix;
    tess_state_items list = {0};
    const tess_status status = tess_state_list_optim(optim, prefix, dict->opts.optim_keys, &list);
    return set_state(tess_state_optim_group(optim), dict, prefix, &list, opts, status);
}
