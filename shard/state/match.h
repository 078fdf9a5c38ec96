/* Pairing a model's or an optimizer's tensors with a state dict's entries, before either changes.
 */
#ifndef TESS_SHARD_STATE_MATCH_H
#define TESS_SHARD_STATE_MATCH_H

#include "shard/state/items.h"

/* What is to be done for one part of an item. The ranks of the item's group agree on it. */
typedef enum tess_state_action {
    TESS_STATE_ABSENT,   /* no rank has the entry */
    TESS_STATE_IN_PLACE, /* on every rank the entry is a live view of the part itself */
    TESS_STATE_COPY
} tess_state_action;

typedef struct tess_state_match {
    const tess_state_tensor *entry; /* NULL if this rank has none */
    tess_state_action action;
} tess_state_match;

/* Gives one match, for free(), for each part of each item in order, or fails on all ranks with the
 * names that do not fit. `status` is this rank's so far; `prefix` is the dict's for these items.
 * Collective over `everyone`. */
tess_status tess_state_match_items(tess_group *everyone, const tess_state_dict *dict,
                                   const char *prefix, const tess_state_items *list,
                                   const tess_set_state_opts *opts, tess_status status,
                                   tess_state_match **out);

#endif
