/* Changing a state dict's entries: for the files of shard/state/ only. */
#ifndef TESS_SHARD_STATE_ENTRIES_H
#define TESS_SHARD_STATE_ENTRIES_H

#include "ext/dispatch.h"
#include "shard/state/dict.h"

typedef enum tess_state_key_kind {
    TESS_STATE_KEY_TENSOR,
    TESS_STATE_KEY_ALIAS,
    TESS_STATE_KEY_VALUE
} tess_state_key_kind;

/* `name` points at the first field of the entry, so it is the entry's address too. */
typedef struct tess_state_key {
    char **name;
    tess_state_key_kind kind;
} tess_state_key;

/* A copy is either of the two. */
struct tess_state_owner {
    int32_t references;
    tess_shard_list shards;
    tess_dtensor *dtensor;
};

const tess_sharded_tensor *tess_state_owner_tensor(const tess_state_owner *owner);
void tess_state_owner_release(tess_context *context, tess_state_owner **owner);

/* The key with this name, or NULL. Valid until the dict changes. */
const tess_state_key *tess_state_find_key(const tess_state_dict *dict, const char *name);

/* Gives a new entry, whose first field is `name`, a copy of `text` there, and enters it in the
 * index. The caller has made room for it in its own list. */
tess_status tess_state_add_key(tess_state_dict *dict, tess_state_key_kind kind, char **name,
                               const char *text);

/* Only named parts are stored apart. In the rest of this folder, a tensor with unnamed parts has
 * none, and a tensor with none is its own part 0. */
static inline int32_t tess_state_named_parts(const tess_part *parts, int32_t count) {
    return count > 0 && parts[0].name ? count : 0;
}

/* The whole of part number `part`, as it lies in a contiguous buffer of its own. */
tess_box tess_state_part_box(const tess_sharded_tensor *tensor, int32_t part);

/* Part number `part` of `tensor` as a tensor of its own, whose pieces are for free(). A tensor
 * without parts is each of its parts. */
tess_status tess_state_cut_part(const tess_sharded_tensor *tensor, int32_t part,
                                tess_sharded_tensor *out);

/* Adds that part under `name`. Retains `owner`, which may be NULL. */
tess_status tess_state_add_part(tess_state_dict *dict, const char *name,
                                const tess_sharded_tensor *tensor, int32_t part,
                                tess_state_owner *owner);

/* Removes the tensors from number `count` on, with their aliases. */
void tess_state_truncate(tess_state_dict *dict, size_t count);

/* Gives each of `tensors` the heap string in `names`, which receives its former name. If that would
 * give two entries one name, it changes nothing and fails. */
tess_status tess_state_swap_names(tess_state_dict *dict, tess_state_tensor *const *tensors,
                                  char **names, size_t count);

#endif
