/* An optimizer's state as shard/state/ reads it. */
#ifndef TESS_SHARD_OPTIM_ENTRIES_H
#define TESS_SHARD_OPTIM_ENTRIES_H

#include <tessera/optim.h>

typedef struct tess_optim_slot {
    const char *name;
    bool whole;   /* it has a shape of its own, and is not cut */
    int32_t part; /* of the one matrix that it is about, or -1 */
    void *data;
    /* Live. A whole one has one piece: on the matrix's owner, or on all of the unit's mesh. */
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
