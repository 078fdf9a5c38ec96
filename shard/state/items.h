/* The tensors of a model or of an optimizer, under the names that they have in a state dict. */
#ifndef TESS_SHARD_STATE_ITEMS_H
#define TESS_SHARD_STATE_ITEMS_H

#include "shard/fsdp/params.h"
#include "shard/optim/entries.h"
#include "shard/state/entries.h"

/* A master shard, a buffer, a stored wire tensor, or one optimizer state of a parameter. */
typedef struct tess_state_item {
    const tess_param *param;
    const tess_param_info *info;
    tess_group *group; /* the ranks of its unit's mesh */
    const tess_sharded_tensor *live;
    void *data;  /* the contiguous elements behind `live` */
    bool scalar; /* an optimizer's of its own shape, which no extension sees */
    const tess_wire_view *wire;
    /* One name for each part, and as many again for each name that is tied to it. */
    char **names;
    int32_t part_count, name_count;
} tess_state_item;

typedef struct tess_state_items {
    tess_state_item *items;
    size_t count, capacity;
} tess_state_items;

/* Both fill a zeroed list, which needs freeing after a failure too. A stored parameter is its wire
 * tensors when getting a LOCAL dict and when setting from a dict that has them, else its values. */
tess_status tess_state_list_model(const tess_fsdp *fsdp, const tess_state_dict *dict, bool setting,
                                  tess_state_items *list);
tess_status tess_state_list_optim(const tess_optim *optim, const char *prefix, tess_optim_keys keys,
                                  tess_state_items *list);
void tess_state_items_free(tess_state_items *list);

/* The ranks of the mesh of the optimizer's first root. */
tess_group *tess_state_optim_group(const tess_optim *optim);

/* Whether `live` is in the extension's own storage order instead of the global tensor's. */
static inline bool tess_state_item_is_opaque(const tess_state_item *item) {
    return !item->scalar && item->info->binding->layout.opaque;
}

/* Whether it stands for a stored parameter's values, of which `live` has no pieces. */
static inline bool tess_state_item_is_coded(const tess_state_item *item) {
    return item->info->wire_count > 0 && !item->wire;
}

/* The two calls below are collective over item->group, and their failure may reach only some of its
 * ranks. */

/* Gathers the item over FSDP's axes and chunks it with the extension's hook for `kind`, which is
 * TESS_STATE_SHARD_LIST or TESS_STATE_DTENSOR. */
tess_status tess_state_chunk(const tess_state_item *item, tess_state_kind kind,
                             tess_state_owner *chunk);

/* The inverse: sets the item from such a chunk, through the matching load hook. */
tess_status tess_state_unchunk(const tess_state_item *item, const tess_state_owner *chunk);

#endif
