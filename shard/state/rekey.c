/* Renaming an optimizer's entries between parameter names and indices. */
#include "dtensor/core/util.h"
#include "shard/state/items.h"

#include <stdlib.h>

/* The two lists differ only in their names. Entries that the dict lacks stay absent. */
static tess_status rename_entries(tess_state_dict *dict, const tess_state_items *before,
                                  tess_state_items *after) {
    tess_state_tensor **entries = NULL;
    char **names = NULL;
    size_t count = 0;
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(TESS_NEW(entries, dict->tensor_count + 1));
    TESS_TRY_GOTO(TESS_NEW(names, dict->tensor_count + 1));
    for (size_t i = 0; i < before->count; i++) {
        for (int32_t part = 0; part < before->items[i].part_count; part++) {
            const tess_state_key *key = tess_state_find_key(dict, before->items[i].names[part]);
            if (!key || key->kind != TESS_STATE_KEY_TENSOR) continue;
            if (count == dict->tensor_count) break; /* two roots gave the same name */
            entries[count] = (tess_state_tensor *)key->name;
            names[count++] = after->items[i].names[part];
            after->items[i].names[part] = NULL;
        }
    }
    status = tess_state_swap_names(dict, entries, names, count);
cleanup:
    for (size_t i = 0; i < count; i++) free(names[i]);
    free((void *)names);
    free((void *)entries);
    return status;
}

tess_status tess_optim_rekey_state_dict(tess_optim *optim, tess_state_dict *dict,
                                        tess_optim_keys keys) {
    TESS_REQUIRE(optim);
    TESS_REQUIRE(dict);
    if ((unsigned)keys > TESS_KEYS_BY_INDEX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is not a way to key optimizer state", (int)keys);
    }
    tess_state_items before = {0};
    tess_state_items after = {0};
    tess_status status = TESS_OK;
    const char *prefix = dict->opts.optim_prefix;
    TESS_TRY_GOTO(tess_state_list_optim(optim, prefix, dict->opts.optim_keys, &before));
    TESS_TRY_GOTO(tess_state_list_optim(optim, prefix, keys, &after));
    TESS_TRY_GOTO(rename_entries(dict, &before, &after));
    dict->opts.optim_keys = keys;
cleanup:
    tess_state_items_free(&before);
    tess_state_items_free(&after);
    return status;
}
