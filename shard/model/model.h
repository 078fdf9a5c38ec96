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

/* A group whose traffic counts as that of an axis, or with TESS_AXIS_COUNT as a unit's mesh's. */
typedef struct tess_model_link {
    tess_group *group;
    tess_model_axis axis;
} tess_model_link;

typedef struct tess_model_pipe {
    tess_stream *stream;
    tess_event *turn;   /* orders it and the compute stream */
    tess_event **moved; /* for each buffer: its latest message has left or arrived */
    tess_collective *batch;
} tess_model_pipe;

struct tess_model {
    tess_model_plan plan;
    tess_mesh *mesh;
    tess_context *context;
    tess_stream *stream;
    tess_group *data_group; /* the ranks with other tokens and the same weights */
    tess_group *pp_group, *cp_group, *ep_group;
    int32_t *ranks; /* room for a list of the mesh's */
    tess_model_link *links;
    size_t link_capacity;
    int32_t link_count;
    int64_t cp_bytes, ep_bytes; /* that layers have received; FSDP may use the same groups */
    tess_model_pipe pipe;
    tess_tp *tp;
    tess_tp_loss *loss; /* NULL without a head */
    tess_fsdp *fsdp;

    /* For each parameter; a layer's pass gets its stretch of the last two. */
    tess_model_param *params;
    const tess_dtensor **values;
    tess_tp_result *grads;

    char *arena;
    char *pinned;         /* each slot's `host_saved`, and then `tokens` */
    int32_t *tokens;      /* this rank's */
    tess_event *uploaded; /* after which they may change */
    int64_t length;       /* this rank's share of the samples that were uploaded, */
    int64_t bounds[4];    /* as tess_cp_share gives it */
    int32_t *positions;   /* of all their tokens */
    int32_t *starts;      /* of a micro-batch's documents, if the model allows them */
};

/* One micro-batch in one stage. */
typedef struct tess_micro_batch {
    tess_model *model;
    const tess_action *action;
    tess_nn_run run;
    tess_layer_pass pass; /* what all layers share of it */
} tess_micro_batch;

static inline tess_unit *tess_model_handle(const tess_model_unit *unit) {
    return unit->handles[unit->handles[TESS_PART_DENSE] ? TESS_PART_DENSE : TESS_PART_EXPERTS];
}

static inline char *tess_model_buffer(const tess_model *m, int32_t buffer) {
    return buffer < 0 ? NULL : m->arena + m->plan.buffers + buffer * m->plan.buffer_bytes;
}

/* What a layer keeps at `offset`, for this micro-batch. */
static inline char *tess_model_kept(const tess_micro_batch *b, int64_t offset) {
    const tess_model_plan *plan = &b->model->plan;
    return b->model->arena + offset +
           (offset < plan->slots ? 0 : b->action->slot * plan->slot_bytes);
}

static inline tess_tensor tess_model_rows(const tess_micro_batch *b, tess_model_edge edge,
                                          void *data) {
    return (tess_tensor){data, b->run.dtype, TESS_MEMORY_DEVICE,
                         TESS_SHAPE(edge.split ? b->run.tokens : b->run.rows, edge.width)};
}

static inline int32_t *tess_model_tokens(const tess_model *m, void *base, int array) {
    return (int32_t *)base + array * m->plan.step_samples * m->plan.site.setup.length;
}

/* units.c. The first and the last are collective. */
tess_status tess_model_group(tess_model *m, unsigned along, tess_group **out);
tess_status tess_model_count_group(tess_model *m, tess_group *group, tess_model_axis axis);
tess_status tess_model_add_units(tess_model *m);

/* batch.c */
tess_status tess_model_check_batch(const tess_model *m, const tess_batch *batch, tess_nn_mode mode);
tess_status tess_model_upload(tess_model *m, const tess_batch *batch);
tess_status tess_model_open_micro_batch(tess_micro_batch *b, const tess_batch *batch);

/* passes.c */
tess_status tess_model_forward(const tess_micro_batch *b);
tess_status tess_model_backward(const tess_micro_batch *b);
tess_status tess_model_set_sync(tess_model *m, const tess_model_unit *unit, tess_grad_sync sync);

/* pipeline.c. An exchange's `count` messages lie before it. The end gives all stages the loss. */
tess_status tess_model_pipe_create(tess_model *m);
void tess_model_pipe_release(tess_model *m);
tess_status tess_model_pipe_exchange(tess_model *m, const tess_action *exchange, int32_t count,
                                     const tess_batch *batch);
tess_status tess_model_pipe_wait(tess_model *m, const tess_action *pass);
tess_status tess_model_pipe_end(tess_model *m, tess_tp_loss *loss);

#endif
