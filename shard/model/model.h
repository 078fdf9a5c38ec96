/* The inside of a tess_model. */
#ifndef TESS_SHARD_MODEL_MODEL_H
#define TESS_SHARD_MODEL_MODEL_H

#include "shard/model/plan.h"

/* A declared parameter while the model runs. */
typedef struct tess_model_param {
    tess_dtensor *layout; /* has no storage */
    tess_param *handle;
    tess_tensor grad;
} tess_model_param;

struct tess_model {
    tess_model_plan plan;
    tess_mesh *mesh;
    tess_context *context;
    tess_stream *stream;
    tess_group *replicate_group; /* may be NULL */
    tess_group *dp_group, *tp_group;
    tess_group *data_group; /* the ranks with other samples and the same weights */
    tess_group **kv_groups; /* the distinct groups but tp_group that sum partial gradients */
    size_t kv_group_capacity;
    int32_t kv_group_count;
    tess_tp *tp;
    tess_tp_loss *loss; /* NULL without a head */
    tess_fsdp *fsdp;

    /* For each parameter; a layer's pass gets its stretch of the last two. */
    tess_model_param *params;
    const tess_dtensor **values;
    tess_tp_result *grads;

    char *arena;
    int32_t *tokens;      /* in pinned memory */
    tess_event *uploaded; /* after which `tokens` may change */
    int32_t *starts;      /* of a micro-batch's documents, if the model allows them */
};

#endif
