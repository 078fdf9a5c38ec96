/* The arithmetic of a unit: its policy, how its parameters are cut, and the buffers that follow.
 * It needs no context, so real roots and tess_fsdp_estimate share it.
 *
 * Both storages are lists of segments. A segment is a run of elements, padded and cut evenly over
 * the shard group: one for each parameter, or in flat storage one for all those of a kind that have
 * the same types and no wire form. Trainable segments come first, so they lie at the same offsets
 * among the weights and among the gradients. There they are followed by one use flag for each
 * trainable parameter, which is reduced like a gradient.
 *
 * Gradients have one type, and their `_offset`s count elements. Weights have several, and their
 * `_at`s count bytes. A gather slot holds all wire tensors, then what is expanded from them. */
#ifndef TESS_SHARD_FSDP_PLAN_H
#define TESS_SHARD_FSDP_PLAN_H

#include "dtensor/core/strided.h"
#include "dtensor/core/util.h"
#include "ext/form.h"

#include <tessera/fsdp.h>

/* Item `index` of a caller's array of size-led structs, which may be older or newer than ours. */
#define TESS_SIZED_ITEM(items, index)                                                              \
    ((const void *)((const char *)(items) + (size_t)(index) * (items)->struct_size))

/* A unit's options with the defaults filled in, but for those whose 0 is resolved later. */
typedef struct tess_policy {
    tess_strategy strategy;
    tess_storage storage;
    tess_dtype param_dtype, reduce_dtype, buffer_dtype, output_dtype;
    tess_memory memory; /* of the shards */
    int32_t reshard_after_forward;
    int32_t sharded_in_backward;
    int32_t prefetch_depth; /* 0: off */
} tess_policy;

typedef struct tess_wire {
    tess_dtype dtype;
    int64_t length;   /* of each rank's piece */
    int64_t at;       /* of the ranks' pieces in a slot, unless the segment is `unmoved` */
    int64_t shard_at; /* of this rank's piece, unless the segment `converts` */
} tess_wire;

typedef struct tess_segment {
    int64_t length;         /* of each rank's piece */
    int64_t shard_offset;   /* of this rank's piece in the shard */
    int64_t whole_offset;   /* in a whole buffer, as the program sees it */
    int64_t scratch_offset; /* if `packed`: of the ranks' pieces, behind the whole buffer */
    bool packed;            /* the pieces interleave in the parameter, so they travel in a copy */

    const struct tess_cut *cut; /* its first parameter, whose types all have */
    int64_t shard_at;
    int64_t view_at;   /* of the compute form in a slot, if it `expands` */
    int64_t blocks_at; /* of stored blocks' values, which differs unless they are in place */
    tess_wire wires[TESS_MAX_WIRES];
    int32_t wire_count;
    bool converts; /* the wire tensors are worked out from the shard */
    bool unmoved;  /* they are the shard itself, which is whole and on the device */
    bool expands;  /* the compute form is worked out from them; else it is the first */
} tess_segment;

/* How one parameter is cut. As [before, rows, after] its pieces are chunks of the rows. */
typedef struct tess_cut {
    tess_param_outline outline;
    int64_t numel, before, rows, after;
    int64_t whole_offset;
    int32_t segment; /* -1: not sharded */
    int32_t flag;    /* its number among the trainable parameters */
    tess_dtype storage;
    tess_ext_form form;
    tess_covering covering; /* if it is stored in its wire form, which is then what is cut */
} tess_cut;

/* The lengths of a unit's gradient buffers. */
typedef struct tess_extent {
    int64_t shard, whole, scratch;
} tess_extent;

typedef struct tess_unit_plan {
    tess_policy policy;
    int32_t shards, replicas; /* the sizes of its two groups */
    int32_t level, member;    /* its depth of nesting, and its position in its hook group */
    bool encloses_all;        /* all other hook groups nest in its hook group */
    bool tied;                /* another hook group uses its parameters */
    bool hooked;              /* it has an all-reduce hook */

    tess_cut *cuts;
    int32_t cut_count, trainable_count;
    tess_segment *segments;
    int32_t segment_count, trainable_segments;
    tess_segment flags;
    tess_extent grads;
    int64_t numel, shard_bytes, wire_bytes, slot_bytes;
    int32_t statistic_count;
    bool converts, needs_slot; /* some segment does */
} tess_unit_plan;

/* Accepts f32, bf16, f16 and the default. */
tess_status tess_check_compute_dtype(const char *option, tess_dtype dtype);

/* Imports and checks a root's options. */
tess_status tess_fsdp_opts_import(const tess_fsdp_opts *theirs, tess_fsdp_opts *ours);

/* Sets the policy and the group sizes. `replicate_ranks` is 0 without a replicate axis. */
tess_status tess_unit_plan_configure(tess_unit_plan *plan, const tess_fsdp_opts *root,
                                     const tess_unit_opts *unit, int32_t shard_ranks,
                                     int32_t replicate_ranks);
tess_status tess_unit_plan_check_reshard(const tess_unit_plan *plan, int32_t reshard);

/* Makes room for `capacity` parameters, adds one, and after the last lays out the segments. */
tess_status tess_unit_plan_reserve(tess_unit_plan *plan, int32_t capacity);
tess_status tess_unit_plan_add(tess_unit_plan *plan, const tess_param_outline *outline);
void tess_unit_plan_lay_out(tess_unit_plan *plan);
void tess_unit_plan_clear(tess_unit_plan *plan);

/* wire_plan.c. Chooses the types and the form of the parameter that was added last, whose own type
 * is `dtype`. Of `spec` it reads the extension and the types. */
tess_status tess_unit_plan_choose(tess_unit_plan *plan, const tess_param_spec *spec,
                                  tess_dtype dtype, const tess_ext_layout *layout);
/* Places the segments' shards, wire tensors and compute forms. */
void tess_unit_plan_place_weights(tess_unit_plan *plan);

/* One rank's piece of a parameter. */
typedef struct tess_share {
    tess_span span; /* rows if the segment is packed, else elements of what is cut */
    int64_t numel;
    int64_t shard_offset;
} tess_share;
tess_share tess_unit_plan_share(const tess_unit_plan *plan, const tess_cut *cut, int32_t rank);

/* The copy of a piece that is not empty out of the whole parameter, and the way back. */
tess_strided tess_unit_plan_walk(const tess_unit_plan *plan, const tess_cut *cut, int32_t rank);
tess_strided tess_walk_reversed(const tess_strided *walk);

static inline bool tess_cut_is_packed(const tess_unit_plan *plan, const tess_cut *cut) {
    return cut->segment >= 0 && plan->segments[cut->segment].packed;
}

static inline bool tess_cut_is_stored(const tess_cut *cut) {
    return tess_form_is_stored(&cut->form);
}

static inline int64_t tess_bytes_of(int64_t numel, tess_dtype dtype) {
    return numel * (int64_t)tess_dtype_bytes(dtype);
}

/* Segments start on cache lines. */
static inline int64_t tess_segment_padded(int64_t numel) {
    return tess_round_up(numel, 32);
}

/* Where the ranks' pieces of a segment lie side by side in a whole gradient buffer. */
static inline int64_t tess_segment_wire(const tess_segment *segment, const tess_extent *extent) {
    return segment->packed ? extent->whole + segment->scratch_offset : segment->whole_offset;
}

static inline bool tess_unit_plan_hybrid(const tess_unit_plan *plan) {
    return plan->policy.strategy == TESS_HYBRID_SHARD || plan->policy.strategy == TESS_HYBRID_ZERO2;
}

static inline bool tess_unit_plan_offloaded(const tess_unit_plan *plan) {
    return plan->policy.memory != TESS_MEMORY_DEVICE;
}

/* Gathering needs no transfer, at most a cast. */
static inline bool tess_unit_plan_local(const tess_unit_plan *plan) {
    return plan->shards == 1 && !tess_unit_plan_offloaded(plan);
}

/* The program computes on the master weights themselves. */
static inline bool tess_unit_plan_aliased(const tess_unit_plan *plan) {
    return !plan->needs_slot;
}

/* The program writes gradients into the gradient shard itself. */
static inline bool tess_unit_plan_direct(const tess_unit_plan *plan) {
    return tess_unit_plan_local(plan) && plan->policy.reduce_dtype == TESS_F32 && !plan->hooked;
}

/* The scattered sum passes through a device buffer of the reduce dtype on its way to the shard. */
static inline bool tess_unit_plan_staged(const tess_unit_plan *plan) {
    return tess_unit_plan_offloaded(plan) || plan->hooked ||
           plan->policy.reduce_dtype == TESS_F64 ||
           (plan->replicas > 1 && plan->policy.reduce_dtype != TESS_F32);
}

/* Count all of a root's units, then apply the result to each, to set `encloses_all`. */
typedef struct tess_nesting {
    int32_t top_groups, nested_units;
} tess_nesting;

static inline void tess_nesting_count(tess_nesting *nesting, const tess_unit_plan *plan) {
    nesting->top_groups += plan->level == 0 && plan->member == 0;
    nesting->nested_units += plan->level > 0;
}

static inline void tess_nesting_apply(const tess_nesting *nesting, tess_unit_plan *plan) {
    plan->encloses_all = plan->level == 0 && nesting->top_groups == 1 && nesting->nested_units > 0;
}

/* An optimizer state takes whole cache lines. */
static inline int64_t tess_state_bytes(int64_t numel, tess_dtype dtype) {
    return tess_round_up(numel * (int64_t)tess_dtype_bytes(dtype), 64);
}

/* Over how many ranks the parameters are sharded between forward and backward: 1 if they are kept,
 * and 0 if only the master shards are. */
int32_t tess_unit_plan_post_forward_ranks(const tess_unit_plan *plan);

/* What a unit needs of an arena. A size is -1 if it never needs that buffer. */
typedef struct tess_demand {
    int64_t gather_bytes, gradient_bytes;
    int64_t post_forward_bytes;          /* its part of a smaller group's copy */
    int64_t upload_bytes, bounce_bytes;  /* for conversions on the way from and to the host */
    bool keeps_gathered, keeps_gradient; /* it holds the buffer too long to borrow it */
} tess_demand;
tess_demand tess_unit_plan_demand(const tess_unit_plan *plan);

/* Units of one level and member index borrow from one pool of each kind. */
typedef struct tess_pool_size {
    int64_t bytes;
    int32_t slots;
} tess_pool_size;

typedef struct tess_pools_size {
    int32_t level, member;
    tess_pool_size gather, gradient;
} tess_pools_size;

typedef struct tess_arena_size {
    tess_pools_size *pools;
    size_t capacity;
    int32_t pools_count;
    int64_t upload_bytes, bounce_bytes;
} tess_arena_size;

/* Makes room for a unit, and gives the number of its pools. */
tess_status tess_arena_size_add(tess_arena_size *size, const tess_unit_plan *plan,
                                const tess_fsdp_opts *root, int32_t *pools);

#endif
