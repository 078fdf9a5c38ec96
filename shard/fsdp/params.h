/* A root's parameters as shard/state/ reads them. */
#ifndef TESS_SHARD_FSDP_PARAMS_H
#define TESS_SHARD_FSDP_PARAMS_H

#include "ext/dispatch.h"

#include <tessera/fsdp.h>

/* One wire tensor of one named part of a stored parameter, or of all of it. */
typedef struct tess_wire_view {
    const char *name;
    int32_t part;
    bool first;                 /* of its part */
    tess_sharded_tensor tensor; /* live */
    int64_t borrowed;           /* this many last pieces are copies of what other pieces hold */
} tess_wire_view;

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
    /* If it is stored in its wire form, `shard` is f32 without pieces, and these hold it. */
    tess_wire_view *wires;
    int32_t wire_count;
} tess_param_info;

tess_mesh *tess_fsdp_mesh(const tess_fsdp *fsdp);

/* Every parameter once, of every kind, unit by unit in the order of adding. */
int32_t tess_fsdp_param_count(const tess_fsdp *fsdp);
tess_param *tess_fsdp_param(const tess_fsdp *fsdp, int32_t index);
const tess_param_info *tess_param_describe(const tess_param *param);

/* Fills `whole`, device memory for the binding's local shape, from every rank's `shard`: the master
 * shard or a state cut like it, of `dtype`, in the memory of the parameter's shard. Works on the
 * compute stream, through `scratch` in device memory, and allocates only for a parameter that is
 * stored in its wire form. Collective over the unit's mesh. */
tess_status tess_param_gather(const tess_param *param, const void *shard, tess_dtype dtype,
                              void *whole, void *scratch);
int64_t tess_param_gather_scratch_bytes(const tess_param *param, tess_dtype dtype);

/* The inverse, which is local. Call tess_fsdp_reshard before this or any other write to a master
 * shard; nothing is needed afterwards. */
tess_status tess_param_scatter(const tess_param *param, const void *whole, tess_dtype dtype,
                               void *shard);

/* Tells that this rank has written the shard. Statistics wait for tess_fsdp_reshard. */
void tess_param_written(const tess_param *param);

/* Room in device memory for the f32 values of some of this rank's blocks of a stored parameter. */
typedef struct tess_staging {
    const tess_param *param;
    int64_t begin, end; /* among the blocks of the local tensor */
    void *data;
    tess_sharded_tensor values;
} tess_staging;

#define TESS_ALL_PARTS (-1)

/* Makes room for all of them. Close it after a failure too. */
tess_status tess_staging_open(tess_staging *staging, const tess_param *param);
/* Stores the values of one named part, or of all. */
tess_status tess_staging_store(const tess_staging *staging, int32_t part);
void tess_staging_close(tess_staging *staging);

/* tess_param_fill for one named part of a stored parameter, or for all. */
tess_status tess_stored_fill(const tess_param *param, int32_t part, tess_param_writer write,
                             void *user);

#endif
