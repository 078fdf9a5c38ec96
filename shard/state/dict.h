/* The inside of a state dict, as checkpoint/ and the rest of shard/state/ see it. Tensors, aliases
 * and values share one space of names, which are the names in files. */
#ifndef TESS_SHARD_STATE_DICT_H
#define TESS_SHARD_STATE_DICT_H

#include "shard/fsdp/params.h"

#include <tessera/state_dict.h>
#include <tessera/value.h>

/* Memory and the DTensor behind copied entries; shared by the parts of one tensor. */
typedef struct tess_state_owner tess_state_owner;

/* Never fused: each named part is an entry of its own, with boxes in the part's index space. No
 * piece is empty, `replicas` is at least 1, and a rank may have no pieces. The `step` entries of a
 * fused parameter's parts share their memory. */
typedef struct tess_state_tensor {
    char *name;
    tess_sharded_tensor tensor;
    tess_state_owner *owner; /* NULL for a live view */
    bool assumes_replicas;   /* nobody declared them equal, so a save compares them */
    /* Of a live view of a model: its parameter, and if that is stored so, which wire tensor. */
    const tess_param *param;
    const tess_wire_view *wire;
} tess_state_tensor;

typedef struct tess_state_alias {
    char *name;
    tess_state_tensor *target;
} tess_state_alias;

typedef struct tess_state_value {
    char *name;
    tess_scope scope;
    tess_value value; /* owns its data, which a zero byte follows */
} tess_state_value;

struct tess_state_dict {
    tess_context *context;
    tess_state_dict_opts opts; /* with the defaults filled in */
    /* Each in the order of adding. */
    tess_state_tensor **tensors;
    tess_state_alias **aliases;
    tess_state_value **values;
    size_t tensor_count, alias_count, value_count;
    uint64_t loaded_id; /* of the checkpoint that last filled it, or 0; on rank 0 of that load */

    /* The rest belongs to shard/state/. */
    size_t tensor_capacity, alias_capacity, value_capacity;
    struct tess_state_key *keys; /* all names, sorted */
    size_t key_count, key_capacity;
};

/* The tensor with this name or alias, or NULL. */
tess_state_tensor *tess_state_find_tensor(const tess_state_dict *dict, const char *name);

/* Gives a stored parameter's values to its part that `entry` is a wire tensor of. `write` sees that
 * part as a tensor of its own. */
tess_status tess_state_fill_values(const tess_state_tensor *entry, tess_param_writer write,
                                   void *user);

/* The shape of that tensor. */
tess_shape tess_state_values_shape(const tess_state_tensor *entry);

/* The value with this name, or NULL. */
tess_state_value *tess_state_find_value(const tess_state_dict *dict, const char *name);

/* Adds or replaces a value, copying its data. */
tess_status tess_state_put_value(tess_state_dict *dict, const char *name, const tess_value *value,
                                 tess_scope scope);

#endif
