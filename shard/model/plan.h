/* What a list of layers comes to on one rank: its units, and where its activations lie. Needs no
 * context, so a real model and an estimate share it. */
#ifndef TESS_SHARD_MODEL_PLAN_H
#define TESS_SHARD_MODEL_PLAN_H

#include "dtensor/nn/layer.h"
#include "shard/model/axes.h"

#include <tessera/model.h>
#include <tessera/pipeline.h>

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
    int64_t saved, saved_bytes, scratch_bytes;
    bool reads_nothing;
    tess_nn_traffic traffic[TESS_NN_BACKWARD + 1];
} tess_model_layer;

/* A unit's parameters are up to two FSDP units in one hook group. Other ranks' experts are in
 * neither. */
typedef enum tess_model_part {
    TESS_PART_DENSE,
    TESS_PART_EXPERTS,
    TESS_PART_ELSEWHERE
} tess_model_part;

typedef struct tess_model_unit {
    char *name;
    int32_t first, end; /* its layers */
    int32_t stage;
    double cost;
    bool recomputed;
    bool lends;  /* another unit is tied to one of its parameters */
    bool shared; /* that unit is in another stage, whose ranks hold a replica of this one */
    bool kept;   /* gathered and reduced once a step */
    tess_unit_opts opts;
    tess_unit *handles[TESS_PART_ELSEWHERE]; /* NULL for a part with no parameters here */
} tess_model_unit;

typedef struct tess_model_loan {
    tess_model_unit *lender, *borrower;
} tess_model_loan;

enum { TESS_MODEL_IDS, TESS_MODEL_TARGETS, TESS_MODEL_POSITIONS, TESS_MODEL_TOKEN_ARRAYS };

typedef struct tess_model_plan {
    tess_model_opts opts;
    tess_fsdp_opts fsdp;
    tess_model_axes axes;
    int64_t step_samples; /* the most that a rank has */
    tess_nn_site site;
    tess_model_layer *layers; /* and one more, where the parameters and activations end */
    tess_model_unit *units;
    tess_model_loan *loans;
    int32_t *stage_starts; /* their first units, and one more */
    int32_t layer_count, unit_count, loan_count, stage_count;
    tess_schedule *training, *inference;
    int32_t first_trained; /* the layer at which backward ends */
    int64_t param_numel, trained_numel;
    int64_t widest; /* padded row of an activation that is not split */
    /* Offsets in the arena. It begins with what recomputed units keep, one over the other. Then
     * each micro-batch in flight has a slot, and a layer's offsets from `slots` on are within the
     * first. The gradients of a layer's output and input take turns in `grads`. */
    int64_t slots, buffers, tokens, grads[2], scratch, sums, workspace, absmax;
    int64_t slot_bytes, buffer_bytes;
    int32_t buffer_count;
    int64_t arena_bytes;
} tess_model_plan;

typedef struct tess_model_place {
    tess_context *context; /* may be NULL */
    const tess_axis *axes;
    int32_t axis_count, rank, threads;
    tess_device device;
} tess_model_place;

/* Local. Release `plan` after a failure too. */
tess_status tess_model_plan_create(tess_model_plan *plan, const tess_model_place *place,
                                   const tess_layer *layers, int32_t count,
                                   const tess_model_opts *opts);
void tess_model_plan_release(tess_model_plan *plan);

/* The part of tess_model_plan_create that follows the declarations. */
tess_status tess_model_plan_stages(tess_model_plan *plan);

/* Whether the ranks at `pp_rank` keep the unit's dense parameters. */
bool tess_model_holds(const tess_model_plan *plan, const tess_model_unit *unit, int32_t pp_rank);

/* Of a send or a receive, for a micro-batch of which the rank has `tokens`. */
int64_t tess_model_message_bytes(const tess_model_plan *plan, const tess_action *message,
                                 int64_t tokens);

/* Whether stages stay whole through a step, to be gathered and reduced once. */
static inline bool tess_model_keeps_stages(const tess_model_plan *plan) {
    return plan->axes.size[TESS_AXIS_PP] > 1 && !plan->opts.pp_reshard;
}

static inline bool tess_model_runs(const tess_model_plan *plan, const tess_model_unit *unit) {
    return unit->stage % plan->axes.size[TESS_AXIS_PP] == plan->axes.at[TESS_AXIS_PP];
}

static inline tess_model_part tess_model_part_of(const tess_model_plan *plan, int64_t param) {
    const int32_t owner = plan->site.params[param].ep_owner;
    if (!owner || plan->site.setup.ep_size == 1) return TESS_PART_DENSE;
    return owner == 1 + plan->site.setup.ep_rank ? TESS_PART_EXPERTS : TESS_PART_ELSEWHERE;
}

/* All but the mesh and the hook group. Experts are large, so only the next layer's are prefetched.
 */
static inline tess_unit_opts tess_model_unit_opts(const tess_model_plan *plan,
                                                  const tess_model_unit *unit,
                                                  tess_model_part part) {
    tess_unit_opts opts = unit->opts;
    if (part == TESS_PART_DENSE) return opts;
    opts.strategy = TESS_STRATEGY_DEFAULT;
    opts.prefetch_depth = plan->fsdp.prefetch_depth > 1;
    return opts;
}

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
    return TESS_MODEL_TOKEN_ARRAYS * plan->step_samples * plan->site.setup.length *
           (int64_t)sizeof(int32_t);
}

/* That, and what the layers keep in pinned memory for each slot. */
static inline int64_t tess_model_pinned_bytes(const tess_model_plan *plan) {
    return plan->training->slots * plan->site.host_bytes + tess_model_token_bytes(plan);
}

#endif
