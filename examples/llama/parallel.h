/* Carries out the plan: the mesh, its groups, and the sharded parameters. */
#ifndef LLAMA_PARALLEL_H
#define LLAMA_PARALLEL_H

#include "activations.h"
#include "plan.h"

typedef struct llama_parallel {
    tess_mesh *mesh;
    tess_group *tp_group, *dp_group;
    tess_group *replicate_group; /* NULL without that axis */
    tess_group *data_group;      /* the ranks that share out the batch: replicate x dp */
    tess_group *kv_group;        /* the TP ranks that hold this rank's KV heads */
    llama_params params;
    llama_sizes sizes;
    tess_tp_plan *plan;
    tess_tp *tp;
    tess_tp_loss *loss;
    tess_fsdp *fsdp; /* its unit number i is block i of `params` */
} llama_parallel;

/* Makes the mesh and its groups in a zeroed `parallel`. Collective. */
tess_status llama_parallel_join(llama_parallel *parallel, tess_context *context,
                                const llama_options *options);

/* Makes the rest. The shards start as zeros: no rank ever holds a whole weight. Collective. */
tess_status llama_parallel_shard(llama_parallel *parallel, const llama_config *config,
                                 const llama_options *options);

/* Releases whatever the two calls above have made, also if they failed. */
void llama_parallel_release(llama_parallel *parallel);

/* Bytes that a rank receives along each axis. A collective over replicate and dp counts as dp. */
typedef struct llama_traffic {
    int64_t replicate, dp, tp;
} llama_traffic;

/* This rank's traffic so far. */
llama_traffic llama_parallel_traffic(const llama_parallel *parallel);

#endif
