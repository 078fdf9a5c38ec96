#include "shard/state/items.h"

#include "dtensor/core/util.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/ops.h>

static int32_t named_parts(const tess_param_info *info) {
    const tess_ext_layout *layout = info->binding->call.layout;
    return tess_state_named_parts(layout->parts, layout->part_count);
}

static tess_status add_item(tess_state_items *list, const tess_param *param, int32_t aliases,
                            const tess_wire_view *wire, tess_state_item **out) {
    const tess_param_info *info = tess_param_describe(param);
    const tess_ext_call *call = &info->binding->call;
    TESS_TRY(TESS_RESERVE(list->items, list->capacity, list->count + 1));
    tess_state_item *item = &list->items[list->count];
    *item = (tess_state_item){.param = param,
                              .info = info,
                              .group = tess_mesh_group(call->mesh),
                              .wire = wire,
                              .part_count = wire ? 1 : (int32_t)tess_max(1, named_parts(info))};
    item->name_count = item->part_count * (1 + aliases);
    TESS_TRY(TESS_NEW(item->names, item->name_count));
    list->count++;
    *out = item;
    return TESS_OK;
}

static const char *part_name(const tess_param_info *info, int32_t part) {
    return named_parts(info) > 0 ? info->binding->call.layout->parts[part].name : info->name;
}

/* What a part is called under a tied name: "b.qkv.weight", tied to "a.qkv.weight", calls that one's
 * part "a.q.weight" "b.q.weight". */
static tess_status name_tied_part(const char *prefix, const char *owner, const char *alias,
                                  const char *part, char **out) {
    size_t owner_head = strlen(owner), alias_head = strlen(alias);
    while (owner_head > 0 && alias_head > 0 && owner[owner_head - 1] == alias[alias_head - 1]) {
        owner_head--;
        alias_head--;
    }
    if (strncmp(part, owner, owner_head) != 0) {
        return tess_string_format(out, "%s%s.%s", prefix, alias, part);
    }
    return tess_string_format(out, "%s%.*s%s", prefix, (int)alias_head, alias, part + owner_head);
}

/* Alias 0 is the parameter's own name. */
static tess_status name_part(const tess_param_info *info, const char *prefix, int32_t part,
                             int32_t alias, char **out) {
    if (alias == 0) return tess_string_format(out, "%s%s", prefix, part_name(info, part));
    const char *tied = info->aliases[alias - 1];
    if (named_parts(info) <= 1) return tess_string_format(out, "%s%s", prefix, tied);
    return name_tied_part(prefix, info->name, tied, part_name(info, part), out);
}

static tess_status name_wire(const tess_param_info *info, const char *prefix,
                             const tess_wire_view *wire, int32_t alias, char **out) {
    char *part = NULL;
    TESS_TRY(name_part(info, prefix, wire->part, alias, &part));
    const tess_status status = tess_string_format(out, "%s.%s", part, wire->name);
    free(part);
    return status;
}

static tess_status add_param(tess_state_items *list, const tess_param *param, const char *prefix,
                             const tess_wire_view *wire) {
    const tess_param_info *info = tess_param_describe(param);
    tess_state_item *item = NULL;
    TESS_TRY(add_item(list, param, info->alias_count, wire, &item));
    item->live = wire ? &wire->tensor : &info->shard;
    item->data = info->shard_data;
    for (int32_t n = 0; n < item->name_count; n++) {
        TESS_TRY(wire ? name_wire(info, prefix, wire, n, &item->names[n])
                      : name_part(info, prefix, n % item->part_count, n / item->part_count,
                                  &item->names[n]));
    }
    return TESS_OK;
}

static tess_status find_wires(const tess_param_info *info, const tess_state_dict *dict,
                              bool *found) {
    *found = false;
    for (int32_t i = 0; i < info->wire_count * (1 + info->alias_count) && !*found; i++) {
        char *name = NULL;
        TESS_TRY(name_wire(info, dict->opts.model_prefix, &info->wires[i % info->wire_count],
                           i / info->wire_count, &name));
        *found = tess_state_find_tensor(dict, name) != NULL;
        free(name);
    }
    return TESS_OK;
}

tess_status tess_state_list_model(const tess_fsdp *fsdp, const tess_state_dict *dict, bool setting,
                                  tess_state_items *list) {
    const char *prefix = dict->opts.model_prefix;
    for (int32_t i = 0; i < tess_fsdp_param_count(fsdp); i++) {
        const tess_param *param = tess_fsdp_param(fsdp, i);
        const tess_param_info *info = tess_param_describe(param);
        bool wires = info->wire_count > 0 && dict->opts.kind == TESS_STATE_LOCAL;
        if (setting) TESS_TRY(find_wires(info, dict, &wires));
        if (!wires) TESS_TRY(add_param(list, param, prefix, NULL));
        for (int32_t w = 0; wires && w < info->wire_count; w++) {
            TESS_TRY(add_param(list, param, prefix, &info->wires[w]));
        }
    }
    return TESS_OK;
}

/* `index` is that of the parameter's first part, or -1 to go by name. */
static tess_status add_slot(tess_state_items *list, const tess_param *param,
                            const tess_optim_slot *slot, const char *prefix, int64_t index) {
    tess_state_item *item = NULL;
    TESS_TRY(add_item(list, param, 0, NULL, &item));
    item->live = &slot->tensor;
    item->data = slot->data;
    item->scalar = slot->whole;
    if (slot->part >= 0) item->part_count = item->name_count = 1;
    for (int32_t i = 0; i < item->part_count; i++) {
        const int32_t part = slot->part >= 0 ? slot->part : i;
        char **name = &item->names[i];
        if (index >= 0) {
            TESS_TRY(
                tess_string_format(name, "%s%" PRId64 "/%s", prefix, index + part, slot->name));
        } else {
            TESS_TRY(tess_string_format(name, "%s%s/%s", prefix, part_name(item->info, part),
                                        slot->name));
        }
    }
    return TESS_OK;
}

tess_status tess_state_list_optim(const tess_optim *optim, const char *prefix, tess_optim_keys keys,
                                  tess_state_items *list) {
    int32_t count = 0;
    int64_t index = 0;
    const tess_optim_entry *entries = tess_optim_entries(optim, &count);
    for (const tess_optim_entry *entry = entries; count-- > 0; entry++) {
        for (int32_t i = 0; i < entry->slot_count; i++) {
            TESS_TRY(add_slot(list, entry->param, &entry->slots[i], prefix,
                              keys == TESS_KEYS_BY_INDEX ? index : -1));
        }
        index += tess_max(1, named_parts(tess_param_describe(entry->param)));
    }
    return TESS_OK;
}

void tess_state_items_free(tess_state_items *list) {
    for (size_t i = 0; i < list->count; i++) {
        for (int32_t n = 0; n < list->items[i].name_count; n++) free(list->items[i].names[n]);
        free((void *)list->items[i].names);
    }
    free(list->items);
    *list = (tess_state_items){0};
}

tess_group *tess_state_optim_group(const tess_optim *optim) {
    int32_t count = 0;
    return tess_mesh_group(tess_fsdp_mesh(tess_optim_roots(optim, &count)[0]));
}

/* Buffers and ignored parameters are whole on every rank already. */
static bool is_sharded(const tess_state_item *item) {
    return item->info->kind == TESS_PARAM_TRAINABLE || item->info->kind == TESS_PARAM_FROZEN;
}

/* Allocates room for the item's whole local tensor on every rank, and behind it for its gather. */
static tess_status make_local(const tess_state_item *item, tess_tensor *local, size_t *bytes) {
    *local = (tess_tensor){NULL, item->live->dtype, TESS_MEMORY_DEVICE,
                           item->info->binding->local.shape};
    *bytes = (size_t)tess_shape_numel(&local->shape) * tess_dtype_bytes(local->dtype);
    const size_t room = *bytes + (size_t)tess_param_gather_scratch_bytes(item->param, local->dtype);
    return tess_group_agree(item->group, tess_memory_alloc(tess_group_context(item->group),
                                                           TESS_MEMORY_DEVICE, room, &local->data));
}

static tess_status gather(const tess_state_item *item, const tess_tensor *local, size_t bytes) {
    if (is_sharded(item)) {
        return tess_param_gather(item->param, item->data, local->dtype, local->data,
                                 tess_element(local->data, TESS_U8, (int64_t)bytes));
    }
    return tess_op_copy(item->info->binding->call.stream, local->data, item->data, bytes);
}

tess_status tess_state_chunk(const tess_state_item *item, tess_state_kind kind,
                             tess_state_owner *chunk) {
    tess_ext_binding *binding = item->info->binding;
    tess_status status = TESS_OK;
    tess_tensor local;
    size_t bytes = 0;
    TESS_TRY_GOTO(make_local(item, &local, &bytes));
    TESS_TRY_GOTO(tess_group_agree(item->group, gather(item, &local, bytes)));
    status = kind == TESS_STATE_DTENSOR ? tess_ext_chunk_dtensor(binding, &local, &chunk->dtensor)
                                        : tess_ext_chunk_tensor(binding, &local, &chunk->shards);
cleanup:
    tess_memory_free(tess_group_context(item->group), local.data);
    return status;
}

tess_status tess_state_unchunk(const tess_state_item *item, const tess_state_owner *chunk) {
    tess_ext_binding *binding = item->info->binding;
    tess_status status = TESS_OK;
    tess_tensor local;
    size_t bytes = 0;
    TESS_TRY_GOTO(make_local(item, &local, &bytes));
    TESS_TRY_GOTO(chunk->dtensor ? tess_ext_load_dtensor(binding, chunk->dtensor, &local)
                                 : tess_ext_load_shards(binding, &chunk->shards.tensor, &local));
    status = is_sharded(item) ? tess_param_scatter(item->param, local.data, local.dtype, item->data)
                              : tess_op_copy(binding->call.stream, item->data, local.data, bytes);
cleanup:
    tess_memory_free(tess_group_context(item->group), local.data);
    return status;
}
