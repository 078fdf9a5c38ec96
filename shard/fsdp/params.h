/* A root's parameters as shard/state/ reads them. */
#ifndef TESS_SHARD_FSDP_PARAMS_H
#define TESS_SHARD_FSDP_PARAMS_H

#include "ext/dispatch.h"

#include <tessera/fsdp.h>

typedef struct tess_param_info {
    const char *name;
    char **aliases; /* the names that are tied to it */
    int32_t alias_count;
    tess_param_kind kind;
    tess_unit *unit; /* its owner */
    /* Its site has the unit's mesh and both axes, whatever the strategy really shards on. */
    tess_ext_binding *binding;
    /* Live. The boxes' replicas count all ranks of the unit's mesh. The shard's elements are
     * contiguous, `shard_numel` of them at `shard_data`; there may be none. */
    tess_sharded_tensor shard;
    void *shard_data;
    int64_t shard_numel;
} tess_param_info;

tess_mesh *tess_fsdp_mesh(const tess_fsdp *fsdp);

/* Every parameter once, of every kind, unit by unit in the order of adding. */
int32_t tess_fsdp_param_count(const tess_fsdp *fsdp);
tess_param *tess_fsdp_param(const tess_fsdp *fsdp, int32_t index);
const tess_param_info *tess_param_describe(const tess_param *param);

/* Fills `whole`, device memory for the binding's local shape, from every rank's `shard`: the master
 * shard or a state cut like it, of `dtype`, in the memory of the parameter's shard. Works on the
 * compute stream and may allocate. Collective over the unit's mesh. */
tess_status tess_param_gather(const tess_param *param, const void *shard, tess_dtype dtype,
                              void *whole);

/* The inverse, which is local. Call tess_fsdp_reshard before this or any other write to a master
 * shard; nothing is needed afterwards. */
tess_status tess_param_scatter(const tess_param *param, const void *whole, tess_dtype dtype,
                               void *shard);

#endif
