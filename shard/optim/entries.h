/* An optimizer's state as shard/state/ reads it. */
#ifndef TESS_SHARD_OPTIM_ENTRIES_H
#define TESS_SHARD_OPTIM_ENTRIES_H

#include <tessera/optim.h>

typedef struct tess_optim_slot {
    const char *name;
    bool scalar;
    void *data;
    /* Live. A scalar has no dimensions, and one piece whose replicas are the unit's mesh. */
    tess_sharded_tensor tensor;
} tess_optim_slot;

typedef struct tess_optim_entry {
    tess_param *param;
    int32_t group;
    int32_t slot_count;
    tess_optim_slot *slots;
} tess_optim_entry;

tess_fsdp *const *tess_optim_roots(const tess_optim *optim, int32_t *count);

/* The optimized parameters, group by group: their positions are PyTorch's parameter indices. */
const tess_optim_entry *tess_optim_entries(const tess_optim *optim, int32_t *count);

#endif
