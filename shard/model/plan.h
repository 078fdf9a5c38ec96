/* What a list of layers comes to on one rank: its units, and where its activations lie. Needs no
 * context, so a real model and an estimate share it. */
#ifndef TESS_SHARD_MODEL_PLAN_H
#define TESS_SHARD_MODEL_PLAN_H

#include "dtensor/nn/layer.h"

#include <tessera/model.h>

/* An activation between layers. */
typedef struct tess_model_edge {
    int64_t offset, width;
    bool split;
} tess_model_edge;

typedef struct tess_model_layer {
    tess_layer_ops ops;
    void *state;
    int32_t first_param;
    tess_model_edge input;
    int64_t saved, saved_bytes;
    bool reads_nothing;
    tess_nn_traffic traffic[TESS_NN_BACKWARD + 1];
} tess_model_layer;

typedef struct tess_model_unit {
    char *name;
    int32_t first, end; /* its layers */
    bool recomputed;
    bool lends; /* another unit is tied to one of its parameters */
    tess_unit_opts opts;
    tess_unit *handle; /* NULL if it has no parameters */
} tess_model_unit;

enum { TESS_MODEL_IDS, TESS_MODEL_TARGETS, TESS_MODEL_POSITIONS, TESS_MODEL_TOKEN_ARRAYS };

typedef struct tess_model_plan {
    tess_model_opts opts;
    tess_fsdp_opts fsdp;
    int64_t replicate, dp;
    int64_t step_samples; /* the most that a rank has */
    tess_nn_site site;
    tess_model_layer *layers; /* and one more, where the parameters and activations end */
    tess_model_unit *units;
    int32_t layer_count, unit_count;
    int32_t first_trained; /* the layer at which backward ends */
    int64_t param_numel, trained_numel;
    int64_t widest; /* padded row of an activation that is not split */
    /* Offsets in the arena. The gradients of a layer's output and input take turns in `grads`. */
    int64_t tokens, grads[2], scratch, sums, workspace, absmax;
    int64_t arena_bytes;
} tess_model_plan;

typedef struct tess_model_place {
    tess_context *context; /* may be NULL */
    const tess_axis *axes;
    int32_t axis_count, tp_rank, threads;
    tess_device device;
} tess_model_place;

/* Local. Release `plan` after a failure too. */
tess_status tess_model_plan_create(tess_model_plan *plan, const tess_model_place *place,
                                   const tess_layer *layers, int32_t count,
                                   const tess_model_opts *opts);
void tess_model_plan_release(tess_model_plan *plan);

static inline tess_span tess_model_unit_params(const tess_model_plan *plan,
                                               const tess_model_unit *unit) {
    return (tess_span){plan->layers[unit->first].first_param, plan->layers[unit->end].first_param};
}

/* How FSDP is to keep parameter number `index`; all but its `param`. */
static inline tess_param_spec tess_model_param_spec(const tess_model_plan *plan, int64_t index) {
    const tess_nn_param *param = &plan->site.params[index];
    tess_param_spec spec = TESS_PARAM_SPEC(.name = param->name, .tied_to = param->tied_to);
    if (param->tied_to) return spec;
    spec.extension = param->in_block ? plan->opts.linear_extension : NULL;
    if (!spec.extension) spec.extension = plan->fsdp.extension;
    if (!param->frozen) return spec;
    spec.kind = TESS_PARAM_FROZEN;
    spec.storage_dtype = plan->opts.frozen_dtype;
    return spec;
}

/* Of one step's ids, targets and positions, on the device and again in pinned memory. */
static inline int64_t tess_model_token_bytes(const tess_model_plan *plan) {
    return TESS_MODEL_TOKEN_ARRAYS * plan->step_samples * plan->opts.length *
           (int64_t)sizeof(int32_t);
}

#endif
