/* The insides of roots, units and parameters. */
#ifndef TESS_SHARD_FSDP_INTERNAL_H
#define TESS_SHARD_FSDP_INTERNAL_H

#include "shard/fsdp/arena.h"
#include "shard/fsdp/params.h"

/* A stretch of a buffer, in elements. */
typedef struct tess_run {
    int64_t offset, numel;
} tess_run;

typedef struct tess_runs {
    tess_run *items;
    size_t count, capacity;
} tess_runs;

struct tess_param {
    tess_param_info info;
    size_t alias_capacity;
    const tess_cut *cut;
    int32_t index; /* in its root */
    tess_piece *pieces;
    tess_slot copy; /* of a buffer */

    float *grad_data;
    tess_sharded_tensor grad;
    tess_piece *grad_pieces;
    tess_runs partial; /* of the local tensor: gradients to sum over the binding's replica group */
    bool used;         /* on this rank, since its gradient was last reduced */
    bool lent;         /* the program has had its shard, and may write it at any time */
    bool cast_claimed; /* by the running update */
};

/* What one spec of a unit declared. */
typedef struct tess_name {
    char *text;
    tess_param *param;
    bool tied, listed; /* listed: in the root's tree */
} tess_name;

typedef struct tess_units {
    tess_unit **items;
    size_t capacity;
    int32_t count;
} tess_units;

typedef enum tess_phase {
    TESS_PHASE_IDLE,
    TESS_PHASE_FORWARD,
    TESS_PHASE_BACKWARD,
    TESS_PHASE_EVALUATE,
    TESS_PHASE_RECOMPUTE /* a forward phase inside the backward one */
} tess_phase;

/* Units that go through their phases together. Most hook groups have one. */
typedef struct tess_hook_group {
    tess_units members;
    tess_units needs; /* the members, then the owners of parameters that are tied to theirs */
    tess_phase phase;
    bool forwarded;      /* since the last step */
    tess_units lists[2]; /* explicit prefetch targets, by tess_pass */
    bool listed[2];
} tess_hook_group;

typedef enum tess_residence {
    TESS_SHARDED,
    TESS_GATHERING, /* the compute stream has yet to wait for `gathered` */
    TESS_GATHERED
} tess_residence;

/* A unit's whole parameters. */
typedef struct tess_weights {
    void *shard;
    bool *placed; /* for each segment: `own` has this rank's wire pieces of the present shard */
    float *statistics;
    bool measured; /* those are of the present shard */
    tess_residence residence;
    tess_slot *slot; /* NULL if sharded or aliased */
    tess_slot own;
    tess_event *gathered;
    int32_t users;  /* running phases that need them */
    bool requested; /* by tess_unit_unshard */
    bool keep_after_backward;

    tess_group *post_forward_group; /* for a reshard_after_forward above 1 */
    tess_slot post_forward;
    bool post_forward_valid;
} tess_weights;

/* Where a unit's gradients are. Those of different micro-batches can be at different stages. */
typedef enum tess_grad_state {
    TESS_GRADS_NONE = 0,
    TESS_GRADS_UNSHARDED = 1, /* in the buffer that the program writes */
    TESS_GRADS_PARTIAL = 2,   /* reduce-scattered into the shard or `stage`, not yet all-reduced */
    TESS_GRADS_PARTIAL_AND_UNSHARDED = 3,
    TESS_GRADS_REDUCED = 4, /* the shard has the sum of finished reductions */
    TESS_GRADS_REDUCED_AND_UNSHARDED = 5,
    TESS_GRADS_REDUCED_AND_PARTIAL = 6,
    TESS_GRADS_AT_EVERY_STAGE = 7
} tess_grad_state;

typedef enum tess_grad_event {
    TESS_ON_BACKWARD,       /* the program gets the unsharded buffer */
    TESS_ON_SEAL,           /* a reduction takes that buffer over */
    TESS_ON_REDUCE_SCATTER, /* and stops short of the all-reduce */
    TESS_ON_REDUCE,         /* or runs to its end */
    TESS_ON_DROP
} tess_grad_event;

/* A unit's gradients on their way from the program to the shard. */
typedef struct tess_grads {
    tess_grad_state state; /* changed by tess_grads_advance alone */
    float *shard;
    double scale; /* the gradient is the shard times this, which the optimizer folds in */

    void *whole;     /* what the program writes */
    tess_slot *slot; /* NULL if direct */
    tess_slot own;
    int32_t users; /* running backward phases */
    int32_t uses_done, uses_expected;

    tess_slot stage;
    tess_event *reduced;
    tess_event *in_flight; /* `reduced`, if it has been recorded since the last step */

    tess_grad_sync sync;
    double divisor;
    tess_all_reduce_hook hook;
    void *hook_user;
    tess_stream *hook_stream;
} tess_grads;

struct tess_unit {
    char *name;
    tess_fsdp *root;
    tess_mesh *mesh;
    tess_unit *parent;
    tess_hook_group *hook_group; /* the first member's own_hook_group */
    tess_hook_group own_hook_group;
    tess_unit_plan plan;
    int32_t pools;         /* in the arena */
    tess_streams *streams; /* likewise */

    tess_group *data_group, *shard_group, *replicate_group;
    tess_param *params; /* one for each cut */
    tess_name *names;
    int32_t name_count;
    tess_slot storage; /* both shards */

    tess_weights weights;
    tess_grads grads;
    tess_collective_hook collective_hook;
    void *collective_user;
};

/* The hook groups in the order in which the previous pass began one phase. */
typedef struct tess_order {
    tess_hook_group **groups;
    int32_t count, cursor, capacity;
} tess_order;

struct tess_fsdp {
    int32_t references;
    tess_context *context;
    tess_mesh *mesh;
    tess_arena *arena;
    tess_fsdp_opts opts; /* its axis names are the mesh's strings */
    const char *shard_axis;

    tess_units units;
    tess_param **params;
    size_t param_capacity;
    int32_t param_count;
    void *names;          /* a tsearch tree of tess_name */
    tess_slot statistics; /* those of units on one mesh lie together */

    bool prepared, in_backward, defer_join;
    tess_summons *summoned;              /* the latest of those that have not ended */
    const struct tess_optim *stepped_by; /* it has used up the latest gradients */
    int32_t running_phases;
    tess_order orders[TESS_PHASE_RECOMPUTE]; /* by phase */
    tess_units ahead; /* the first members of the hook groups gathered ahead, oldest first */
};

static inline tess_stream *tess_unit_compute(const tess_unit *unit) {
    return tess_context_stream(unit->root->context);
}

/* Moves on from *stream to one of the unit's. */
static inline tess_status tess_unit_switch(const tess_unit *unit, tess_stream **stream,
                                           tess_queue queue) {
    tess_stream *leader = *stream;
    *stream = unit->streams->of[queue];
    unit->streams->busy[queue] = true;
    return tess_arena_follow(unit->root->arena, *stream, leader);
}

/* Whether that phase of the hook group gathers `need`. */
static inline bool tess_hook_group_reads(const tess_hook_group *group, tess_phase phase,
                                         const tess_unit *need) {
    return phase != TESS_PHASE_BACKWARD || need->hook_group != group ||
           !need->plan.policy.sharded_in_backward;
}

static inline tess_status tess_mesh_agree(tess_mesh *mesh, tess_status status, uint64_t digest,
                                          const char *what) {
    return tess_control_agree(tess_group_control(tess_mesh_group(mesh)), status, digest, what);
}

static inline tess_status tess_zero_in(tess_stream *stream, tess_memory memory, void *data,
                                       tess_dtype dtype, int64_t numel) {
    const tess_fill_args zeros = {data, dtype, numel, 0.0};
    return tess_kernels(stream, memory)->fill(stream, &zeros);
}

/* The unit's place in one of its groups, which is NULL where the strategy has no use for it. */
static inline int32_t tess_rank_in(const tess_group *group) {
    return group ? tess_group_rank(group) : 0;
}

/* Keeps the first failure among collective calls that must all be made. */
static inline void tess_failure_keep_first(tess_failure *first, tess_status status) {
    if (first->status == TESS_OK && status != TESS_OK) tess_failure_capture(first, status);
}

static inline tess_status tess_failure_result(const tess_failure *first) {
    return first->status == TESS_OK ? TESS_OK : tess_failure_raise(first);
}

/* root.c */
tess_fsdp *tess_fsdp_retain(tess_fsdp *fsdp);
int tess_name_compare(const void *a, const void *b);
tess_status tess_units_append(tess_units *units, tess_unit *unit);
/* Fail, in the name of `call`, unless the root is prepared and not summoned; and unless it also has
 * no unit in a phase. */
tess_status tess_fsdp_check_ready(const tess_fsdp *fsdp, const char *call);
tess_status tess_fsdp_check_idle(const tess_fsdp *fsdp, const char *call);
/* Fails with a message that names the unit and its state. */
tess_status tess_unit_refuse(const tess_unit *unit, const char *call, const char *need);
/* Reserves a slot of the unit's own that the plan did not foresee. Collective over its mesh. */
tess_status tess_unit_grow(tess_unit *unit, tess_slot *slot, int64_t bytes);

/* unit.c */
void tess_unit_destroy(tess_unit *unit);
/* The group for a reshard_after_forward above 1. Collective over the shard group. */
tess_status tess_unit_connect_post_forward(tess_unit *unit);
/* tess_group_run, or the caller's replacement for it. */
tess_status tess_unit_communicate(tess_unit *unit, tess_group *group, tess_stream *stream,
                                  const tess_collective *batch, int32_t count);

/* param.c */
/* Works out the parameter's views of the unit's storage and copies in its initial values. */
tess_status tess_param_place(tess_param *param);
void tess_param_clear(tess_param *param);
/* The view of something cut like the master shard. `pieces` has room for as many as that has. */
tess_sharded_tensor tess_param_view_like(const tess_param *param, void *data, tess_dtype dtype,
                                         tess_piece *pieces);
/* Fills `out` for the whole local tensor at `data`. */
tess_status tess_param_present(tess_param *param, tess_view_kind kind, void *data, tess_dtype dtype,
                               tess_memory memory, tess_view *out);
/* tess_param_scatter from any memory and with a conversion. */
tess_status tess_param_take(const tess_param *param, const tess_tensor *whole, void *shard,
                            tess_dtype dtype);
/* Appends the contiguous stretches of a box's buffer. */
tess_status tess_runs_add_box(tess_runs *runs, const tess_box *box);
/* Copies a packed parameter between its whole form and its ranks' pieces side by side. `copy` has
 * the two buffers and their types. */
tess_status tess_cut_pack(tess_stream *stream, const tess_unit_plan *plan, const tess_cut *cut,
                          tess_copy_args copy, bool unpack);
/* Packs the whole gradients in `buffer` for their reduction. */
tess_status tess_unit_pack(const tess_unit *unit, tess_stream *stream, void *buffer);

/* wire.c */
/* Fill the unit's slot, from all ranks' shards or from the copy kept after forward. */
tess_status tess_wires_gather(tess_unit *unit, tess_stream *stream);
tess_status tess_wires_regather(tess_unit *unit, tess_stream *stream);
/* The gathered parameter. */
void *tess_param_whole(const tess_param *param);
/* Forgets what was worked out from the unit's shard, which all ranks are about to change. */
void tess_weights_changed(tess_unit *unit);
/* Where an update can write the new master shard in bf16 to spare the next gather its cast, or
 * NULL. It must then do so. */
void *tess_param_claim_cast(const tess_param *param);
/* Around the update of a root's shards: tess_fsdp_reshard, and forgetting what was not claimed. */
tess_status tess_fsdp_begin_update(tess_fsdp *fsdp);
void tess_fsdp_end_update(tess_fsdp *fsdp, bool complete);

/* statistics.c */
tess_status tess_statistics_reserve(tess_fsdp *fsdp);
/* Brings those of all units on this one's mesh up to date, if its own are not. */
tess_status tess_statistics_refresh(tess_unit *unit);

/* stored.c */
/* Works out the views of a stored parameter's wire tensors. */
tess_status tess_stored_place(tess_param *param);
/* Sets it from the values that it was declared with, if any. Collective over the unit's mesh. */
tess_status tess_stored_initialise(tess_param *param);
/* tess_param_take and tess_param_gather for it. */
tess_status tess_stored_take(const tess_param *param, const tess_tensor *whole);
tess_status tess_stored_gather(const tess_param *param, tess_dtype dtype, void *whole);
/* Copies the local tensor out of the values of all its blocks, which are not in place. */
tess_status tess_stored_extract(const tess_param *param, tess_stream *stream, tess_dtype dtype,
                                void *whole, const void *values);

/* gather.c */
/* Starts gathering a sharded unit. A prefetch does so only if it disturbs nothing. */
tess_status tess_weights_gather(tess_unit *unit, bool prefetch);
tess_status tess_weights_await(tess_unit *unit);
/* Gives up the whole parameters; tess_weights_post_forward keeps a smaller group's part of them. */
tess_status tess_weights_drop(tess_unit *unit);
tess_status tess_weights_post_forward(tess_unit *unit);

/* prefetch.c */
/* Notes that the hook group's phase has begun. */
void tess_prefetch_note(tess_fsdp *fsdp, tess_hook_group *group, tess_phase phase);
tess_status tess_prefetch_after(tess_fsdp *fsdp, tess_hook_group *group, tess_phase phase);
/* Ends the passes in progress. */
void tess_prefetch_rewind(tess_fsdp *fsdp);

/* gradient.c */
tess_status tess_grads_open(tess_unit *unit);
/* Completes the whole gradients on the compute stream, so that they can be reduced. */
tess_status tess_grads_seal(tess_unit *unit);
tess_status tess_grads_return_slot(tess_unit *unit, tess_stream *last_reader);
tess_status tess_grads_drop(tess_unit *unit);
/* Changes grads.scale, and with it the shard, on the compute stream. */
tess_status tess_grads_rescale(tess_unit *unit, double scale);
void tess_grads_advance(tess_unit *unit, tess_grad_event event);
/* Whether some of the unit's gradients are at `stage`: UNSHARDED, PARTIAL or REDUCED. */
static inline bool tess_grads_have(const tess_unit *unit, tess_grad_state stage) {
    return (unit->grads.state & stage) != 0;
}
static inline bool tess_grads_held_back(const tess_unit *unit) {
    return unit->grads.state != TESS_GRADS_NONE && unit->grads.state != TESS_GRADS_REDUCED;
}
/* Whether a sum in the shard starts from what is there. See Note [Summing in place twice]. */
static inline bool tess_grads_continue(const tess_unit *unit) {
    return tess_grads_have(unit, TESS_GRADS_REDUCED) && tess_rank_in(unit->replicate_group) == 0;
}

/* reduce.c */
/* The grads.scale of a new reduction. */
double tess_grads_scale(const tess_unit *unit);
/* Reduces as far as the unit's setting says. */
tess_status tess_grads_reduce(tess_unit *unit);

#endif
