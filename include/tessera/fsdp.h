/* Fully sharded data parallelism.
 *
 * A unit is a named group of parameters that are gathered and reduced together. Each rank keeps
 * shards of them, in f32 unless told otherwise. Create a root, add its units, prepare it, then run
 * each unit's work in a *phase*, which one call begins and another ends:
 *
 *     tess_unit_pre_forward   ... tess_param_value ...                      tess_unit_post_forward
 *     tess_unit_pre_backward  ... tess_param_value, tess_param_grad ...     tess_unit_post_backward
 *     tess_fsdp_end_backward, tess_optim_step
 *
 * Calls that gather or reduce are collective over the unit's mesh, also on a rank that has no work
 * for the unit. They only enqueue; results are ready in the order of the context's stream. A call
 * out of order changes nothing, and fails with TESS_ERR_STATE, naming the unit and its state.
 *
 * The gradient contract:
 * - A gradient buffer has the unit's reduce dtype and the parameter's local shape.
 * - Nobody zeroes it. tess_param_grad says whether to overwrite all of it or to add to it.
 * - Asking for the buffer marks the parameter as used. One that this rank never asks for counts as
 *   zeros. One that no rank asks for is left alone by the optimizer: no decay and no step.
 * - Gradients are summed over the data-parallel ranks, divided by the unit's divisor, and add up
 *   over backward passes until tess_optim_step or tess_fsdp_zero_grad.
 * - Views, of values and gradients alike, expire when the phase that they were taken in ends.
 *   Work enqueued on the context's stream until then is safe. Ask again in each phase. */
#ifndef TESSERA_FSDP_H
#define TESSERA_FSDP_H

#include <tessera/ext.h>

TESS_BEGIN_DECLS

typedef struct tess_fsdp tess_fsdp; /* a root: it owns its units, and they their parameters */
typedef struct tess_unit tess_unit;
typedef struct tess_param tess_param;

/* The data-parallel ranks are those along the shard axis and, if there is one, the replicate axis.
 */
typedef enum tess_strategy {
    TESS_STRATEGY_DEFAULT = 0, /* HYBRID_SHARD with a replicate axis, else FULL_SHARD */
    TESS_FULL_SHARD = 1,       /* sharded over all data-parallel ranks */
    TESS_SHARD_GRAD_OP = 2,    /* the same, but gathered from forward until backward */
    TESS_NO_SHARD = 3,         /* whole on every rank; gradients are all-reduced */
    TESS_HYBRID_SHARD = 4,     /* FULL_SHARD on the shard axis, replicated on the other */
    TESS_HYBRID_ZERO2 = 5      /* SHARD_GRAD_OP on the shard axis, replicated on the other */
} tess_strategy;

typedef enum tess_storage {
    TESS_STORAGE_DEFAULT = 0,   /* per parameter */
    TESS_STORAGE_PER_PARAM = 1, /* each parameter is cut on its shard_dim */
    TESS_STORAGE_FLAT = 2       /* a unit's parameters are concatenated and cut evenly */
} tess_storage;

typedef enum tess_offload {
    TESS_OFFLOAD_DEFAULT = 0, /* none */
    TESS_OFFLOAD_NONE = 1,
    TESS_OFFLOAD_PINNED = 2,  /* shards, gradients and optimizer live and run on the host */
    TESS_OFFLOAD_PAGEABLE = 3 /* the same in unpinned memory, whose copies may block */
} tess_offload;

/* Values of reshard_after_forward. One above 1 is a number of ranks that divides the shard group:
 * that many neighbours keep the parameters between them, and gather from each other in backward. */
#define TESS_RESHARD_YES (-1)
#define TESS_RESHARD_NO 1

typedef enum tess_backward_prefetch {
    TESS_BACKWARD_PRE = 0,  /* gather the next unit while this one computes */
    TESS_BACKWARD_POST = 1, /* gather it after this one has computed, ahead of its reduction */
    TESS_BACKWARD_NONE = 2
} tess_backward_prefetch;

#define TESS_PREFETCH_OFF (-1)

/* The fields down to `extension` are the defaults of the root's units: see tess_unit_opts. */
typedef struct tess_fsdp_opts {
    size_t struct_size;
    tess_strategy strategy;
    tess_storage storage;
    tess_dtype param_dtype, reduce_dtype, buffer_dtype, output_dtype;
    tess_offload offload;
    int32_t reshard_after_forward;
    const char *replicate_axis;
    tess_extension *extension;
    int32_t prefetch_depth; /* hook groups gathered ahead of the running one; default 1 */
    tess_backward_prefetch backward_prefetch;
    tess_fsdp *share;         /* a root whose streams and arena this one uses too */
    int32_t gradient_buffers; /* whole gradients being written or reduced at once; default 2 */
    int32_t reserved;
} tess_fsdp_opts;
#define TESS_FSDP_OPTS(...) TESS_SIZED(tess_fsdp_opts, __VA_ARGS__)

/* Starts an empty root that shards on the axis called `axis`. `mesh` holds all the ranks that share
 * the model, tensor-parallel axes included. Collective over `mesh`. Retains `mesh`. */
TESS_API tess_status tess_fsdp_create(tess_mesh *mesh, const char *axis, const tess_fsdp_opts *opts,
                                      tess_fsdp **out);

/* Frees the root and its units, once no optimizer or summons refers to it. */
TESS_API void tess_fsdp_release(tess_fsdp **fsdp);

typedef enum tess_param_kind {
    TESS_PARAM_TRAINABLE = 0,
    TESS_PARAM_FROZEN = 1, /* sharded in any dtype, with no gradient and no optimizer state */
    TESS_PARAM_BUFFER = 2, /* a whole, writable copy on every rank, of any dtype; never reduced */
    TESS_PARAM_IGNORED = 3 /* stays in the caller's memory; FSDP only lists it in state dicts */
} tess_param_kind;

typedef struct tess_param_spec {
    size_t struct_size;
    const char *name; /* its full name, unique in the root */
    /* As the program sees it; by default a tess_tensor, in any memory. This rank's share is copied
     * out of it. Without data the share starts as zeros, to be filled through tess_param_shard. */
    void *param;
    tess_param_kind kind;
    int32_t shard_dim; /* in per-parameter storage; negative counts from the last */
    /* Instead of the three fields above: `name` is another name of the parameter that was declared
     * earlier under this one. A phase of this unit also gathers the unit that owns it. */
    const char *tied_to;

    tess_extension *extension; /* default: the unit's */
    tess_dtype storage_dtype;  /* of frozen shards; default: f32, or the integer type given */
    /* Of a floating-point parameter when gathered: f32, bf16 or f16; default: the unit's. It is
     * sent in the narrower of the two types. Integers stay as they are. */
    tess_dtype param_dtype;
} tess_param_spec;
#define TESS_PARAM_SPEC(...) TESS_SIZED(tess_param_spec, __VA_ARGS__)

/* A field left at zero takes the root's value. */
typedef struct tess_unit_opts {
    size_t struct_size;
    tess_strategy strategy;
    tess_storage storage;
    tess_dtype param_dtype;  /* of gathered parameters: f32 (default), bf16 or f16 */
    tess_dtype reduce_dtype; /* of gradient buffers and their reduction: the same choice, or f64,
                              * which rounds to f32 only after a pass with TESS_SYNC_ALL */
    tess_dtype buffer_dtype; /* of floating-point buffers; default: as given */
    tess_dtype output_dtype; /* see tess_unit_cast_output */
    tess_offload offload;
    /* Default: yes, but for the ZeRO-2 strategies, NO_SHARD, a unit that all others nest in, and
     * the owner of a tied parameter. */
    int32_t reshard_after_forward;
    const char *replicate_axis; /* with a `mesh` of its own, a unit inherits neither axis */
    tess_extension *extension;  /* default: the context's */
    tess_mesh *mesh; /* of its own, which gives it other streams unless it is offloaded */
    const char *shard_axis;
    tess_unit *parent; /* the unit inside whose phases this one runs */
    tess_unit *block;  /* joins that unit's *hook group*, whose members share their phases */
    int32_t sharded_in_backward; /* its backward reads no values, like an embedding's: no gather */
    int32_t reserved;
    /* At most the root's, or TESS_PREFETCH_OFF. It is prefetched only while its hook group is among
     * the first so many of those ahead, and needs that many buffers beside the running one. */
    int64_t prefetch_depth;
} tess_unit_opts;
#define TESS_UNIT_OPTS(...) TESS_SIZED(tess_unit_opts, __VA_ARGS__)

/* Adds a unit of `count` parameters and allocates this rank's shards. `out` may be NULL.
 * Collective over the unit's mesh. */
TESS_API tess_status tess_fsdp_add_unit(tess_fsdp *fsdp, const char *name,
                                        const tess_param_spec *params, int32_t count,
                                        const tess_unit_opts *opts, tess_unit **out);

/* Ends the adding of units, and allocates every buffer that steps need with the present settings.
 * A step that needs more (after a change of settings, or with more units in a phase at once than
 * were declared) allocates it once and keeps it. Collective over the root's mesh. */
TESS_API tess_status tess_fsdp_prepare(tess_fsdp *fsdp);

/* The root's unit number `index`, in the order of adding; NULL past the last. */
TESS_API tess_unit *tess_fsdp_unit(const tess_fsdp *fsdp, int32_t index);

/* The parameter with this name, or tied to it. */
TESS_API tess_status tess_fsdp_find_param(const tess_fsdp *fsdp, const char *name,
                                          tess_param **out);

/* The name that the unit was added under. */
TESS_API const char *tess_unit_name(const tess_unit *unit);

/* The parameter of the unit's spec number `index` (if tied, the one it is tied to); NULL past the
 * last. */
TESS_API tess_param *tess_unit_param(const tess_unit *unit, int32_t index);

/* The parameter's name in the unit that owns it. */
TESS_API const char *tess_param_name(const tess_param *param);

/* This rank's master shard, which is f32 if trainable, or its copy of a buffer or an ignored
 * parameter; NULL if it is stored in an extension's wire form. To change it once a phase has run,
 * call tess_fsdp_reshard first and write on the context's stream. */
TESS_API const tess_sharded_tensor *tess_param_shard(const tess_param *param);

/* Fills the pieces of `values` on the context's stream. */
typedef tess_status (*tess_param_writer)(void *user, const tess_sharded_tensor *values);

/* Sets this rank's share of a parameter, however it is stored, under the same rule. `write` is
 * called for a stretch at a time, so not equally often on all ranks, and must give an element the
 * same value wherever it is asked for: draw from a copy of the generator. */
TESS_API tess_status tess_param_fill(tess_param *param, tess_param_writer write, void *user);

/* Gathers the unit, unless it was prefetched or kept, and prefetches the units that followed it in
 * the previous pass. Inside the unit's backward phase, for recomputation, it gathers only what
 * sharded_in_backward left out. */
TESS_API tess_status tess_unit_pre_forward(tess_unit *unit);

/* Ends the phase, and reshards as reshard_after_forward says. If the unit's backward phase
 * comes next, as for the last unit of a model, it gathers nothing again. */
TESS_API tess_status tess_unit_post_forward(tess_unit *unit);

/* Gathers and prefetches like tess_unit_pre_forward, and makes the gradient buffers available. */
TESS_API tess_status tess_unit_pre_backward(tess_unit *unit);

/* Ends the phase, reshards and starts reducing the gradients. Those of a unit that owns a tied
 * parameter are reduced once, after its last use. */
TESS_API tess_status tess_unit_post_backward(tess_unit *unit);

/* Ends a backward pass: reduces what is still due and, if it is the last, makes the context's
 * stream wait for every reduction. Collective over the root's mesh. */
TESS_API tess_status tess_fsdp_end_backward(tess_fsdp *fsdp);

/* Begins a phase that no backward follows, for evaluation or generation. It has a recorded order
 * of its own, so it does not disturb training's. */
TESS_API tess_status tess_unit_enter(tess_unit *unit);

/* Ends that phase like tess_unit_post_forward. */
TESS_API tess_status tess_unit_leave(tess_unit *unit);

/* A whole parameter or gradient. */
typedef struct tess_view {
    void *object;       /* as the program sees it: the extension's view, by default a tess_tensor */
    tess_tensor local;  /* the plain tensor behind it */
    int32_t accumulate; /* of a gradient: add to it (1), or overwrite all of it (0) */
    int32_t reserved;
} tess_view;

/* The gathered parameter, read-only, while its unit is in a phase or unsharded. Buffers and
 * ignored parameters are always available. */
TESS_API tess_status tess_param_value(tess_param *param, tess_view *out);

/* The gradient buffer, inside a backward phase. Marks the parameter as used, so that the next
 * request says to add. */
TESS_API tess_status tess_param_grad(tess_param *param, tess_view *out);

/* The same for writers that can only add: if the buffer holds nothing yet, it is zeroed first. */
TESS_API tess_status tess_param_grad_zeroed(tess_param *param, tess_view *out);

/* Converts a floating-point `input` in device memory to the unit's parameter dtype, into `storage`.
 * If there is nothing to convert, *out is `input` itself and `storage` may be NULL. */
TESS_API tess_status tess_unit_cast_input(tess_unit *unit, const tess_tensor *input, void *storage,
                                          tess_tensor *out);

/* The same to the unit's output dtype, if it has one. */
TESS_API tess_status tess_unit_cast_output(tess_unit *unit, const tess_tensor *output,
                                           void *storage, tess_tensor *out);

/* Starts gathering the unit's hook group. Its values are available until it is resharded: by
 * request, at the end of a phase, or by the optimizer's step. The context's stream waits for the
 * data at the next phase or tess_param_value. `ready` (may be NULL) is recorded behind the gather,
 * as a handle to poll or wait on. */
TESS_API tess_status tess_unit_unshard(tess_unit *unit, tess_event *ready);

/* Prefetches this unit alone, without the rest of its hook group, for its next phase. Call it at
 * any point, also in a phase of another root. Like every prefetch it does nothing beyond the
 * prefetch depth, or if no buffer is free. */
TESS_API tess_status tess_unit_prefetch(tess_unit *unit);

/* Gives up the gathered copies of the unit's hook group, outside its phases. */
TESS_API tess_status tess_unit_reshard(tess_unit *unit);

/* Reshards every unit and puts the context's stream behind all communication, so that shards can be
 * changed on it. Collective over the root's mesh. */
TESS_API tess_status tess_fsdp_reshard(tess_fsdp *fsdp);

/* Drops all gradients, reduced or not. It writes no memory. Collective over the root's mesh. */
TESS_API tess_status tess_fsdp_zero_grad(tess_fsdp *fsdp);

/* Abandons a step after an error: ends running phases, reshards, and drops all gradients.
 * Collective over the root's mesh. */
TESS_API tess_status tess_fsdp_reset(tess_fsdp *fsdp);

/* This rank's shard of the reduced f32 gradient, cut like tess_param_shard, between the end of
 * backward and the optimizer's step. It is zeros if no rank used the parameter. It may be changed
 * on the context's stream. TESS_ERR_STATE if the unit has no reduced gradient. */
TESS_API tess_status tess_param_grad_shard(tess_param *param, const tess_sharded_tensor **out);

/* Settings. Each applies to `unit`, or to all the root's present units if that is NULL. They are
 * local, but all ranks of the mesh must make the same ones. */

typedef enum tess_grad_sync {
    TESS_SYNC_ALL = 0,    /* every backward pass reduces completely */
    TESS_SYNC_SHARDS = 1, /* it reduce-scatters, and holds back the all-reduce over replicas */
    TESS_SYNC_NONE = 2    /* it adds up whole gradients locally, which takes their memory */
} tess_grad_sync;

/* How far backward passes reduce. The last one before a step must run with TESS_SYNC_ALL. */
TESS_API tess_status tess_fsdp_set_grad_sync(tess_fsdp *fsdp, tess_unit *unit, tess_grad_sync sync);

/* What summed gradients are divided by: 1 leaves the sum, and 0 restores the default, the number
 * of data-parallel ranks. It applies to gradients that are not completely reduced yet, and fails
 * while those are being added to ones that are. */
TESS_API tess_status tess_fsdp_set_grad_divisor(tess_fsdp *fsdp, tess_unit *unit, double divisor);

/* Changes the option of that name; 0 restores the default. Collective over the units' meshes. */
TESS_API tess_status tess_fsdp_set_reshard_after_forward(tess_fsdp *fsdp, tess_unit *unit,
                                                         int32_t reshard);

/* With false, units stay gathered after backward, for the next micro-batch. Default: true. */
TESS_API tess_status tess_fsdp_set_reshard_after_backward(tess_fsdp *fsdp, tess_unit *unit,
                                                          bool reshard);

/* With false, tess_fsdp_end_backward lets reductions run on behind later work. Default: true. */
TESS_API tess_status tess_fsdp_set_last_backward(tess_fsdp *fsdp, bool last);

typedef enum tess_pass { TESS_PASS_FORWARD = 0, TESS_PASS_BACKWARD = 1 } tess_pass;

/* Makes the unit's phase in `pass` prefetch these units' hook groups, as far as the prefetch depth
 * allows, instead of following the recorded order. NULL `targets` restores that. Other `targets`
 * with a `count` of 0 make it prefetch nothing, and leave the choice to tess_unit_prefetch. */
TESS_API tess_status tess_unit_set_prefetch(tess_unit *unit, tess_pass pass,
                                            tess_unit *const *targets, int32_t count);

/* Enqueues on `stream` a further reduction, in place, of a unit's summed gradient shard: device
 * memory in the reduce dtype. It also holds padding and use counts; treat all elements alike. */
typedef tess_status (*tess_all_reduce_hook)(void *user, tess_unit *unit, tess_stream *stream,
                                            const tess_tensor *shard);

/* Calls `hook` (NULL: none) after each all-reduce over replicas, or where that would be, with
 * `stream` (NULL: the library's all-reduce stream). Only before tess_fsdp_prepare. */
TESS_API tess_status tess_fsdp_set_all_reduce_hook(tess_fsdp *fsdp, tess_unit *unit,
                                                   tess_all_reduce_hook hook, void *user,
                                                   tess_stream *stream);

/* Enqueues on `stream` what tess_group_run would for these arguments, by any means. A unit's batch
 * is all of one kind. Its padding holds any bits, and the last operation of a reduction ends with
 * use counts, which must stay zero where all ranks' are zero, and only there. */
typedef tess_status (*tess_collective_hook)(void *user, tess_unit *unit, tess_group *group,
                                            tess_stream *stream, const tess_collective *batch,
                                            int32_t count);

/* Makes `hook` (NULL: none) run the all-gathers, reduce-scatters and all-reduces over replicas of
 * later phases. Summoning, state dicts and sums over tensor-parallel replicas do not use it. */
TESS_API tess_status tess_fsdp_set_collective_hook(tess_fsdp *fsdp, tess_unit *unit,
                                                   tess_collective_hook hook, void *user);

/* Whole master parameters outside training, for inspection or surgery. */
typedef struct tess_summons tess_summons;

typedef struct tess_summon_opts {
    size_t struct_size;
    int32_t writeback;       /* changes go back into the shards; make them alike on all ranks */
    int32_t rank0_only;      /* only the first data-parallel rank gets data; not with writeback */
    int32_t offload_to_cpu;  /* the views are in host memory, and ready on return */
    int32_t with_grads;      /* the reduced gradients too */
    tess_unit *const *units; /* more units to summon */
    int32_t unit_count;
    int32_t whole_blocks; /* each unit brings its hook group, and the units that nest in that */
} tess_summon_opts;
#define TESS_SUMMON_OPTS(...) TESS_SIZED(tess_summon_opts, __VA_ARGS__)

/* Gathers the parameters of `unit` and the options' units (with neither: all), those that they are
 * tied to included, on the context's stream. It borrows the root's idle buffers, unless roots share
 * them, and allocates only the rest. Gathered units stay so, but for those that it will write back.
 * The root runs no phase or step until every summons has ended. They nest: an inner one sees what
 * an outer one will write back, and its own writeback reaches the outer ones. Collective, with the
 * same arguments, over the root's mesh; for `unit` alone over that unit's. */
TESS_API tess_status tess_fsdp_summon(tess_fsdp *fsdp, tess_unit *unit,
                                      const tess_summon_opts *opts, tess_summons **out);

/* A summoned parameter. Its `object` lasts until the next view of the same parameter, and `local`
 * until the summons ends. Where rank0_only left no data, the view is all zeros. */
TESS_API tess_status tess_summons_value(tess_summons *summons, tess_param *param, tess_view *out);

/* Its gradient, likewise; all zeros too if the parameter has none. */
TESS_API tess_status tess_summons_grad(tess_summons *summons, tess_param *param, tess_view *out);

/* Writes back if asked, returns the memory and sets the handle to NULL. Local. */
TESS_API tess_status tess_summons_end(tess_summons **summons);

/* A unit described without a context, for tess_fsdp_estimate. */
typedef struct tess_param_outline {
    tess_shape shape; /* local to a tensor-parallel rank */
    tess_param_kind kind;
    int32_t shard_dim;
} tess_param_outline;

typedef struct tess_unit_outline {
    size_t struct_size;
    const tess_param_outline *params; /* those that it owns; buffers count as f32 by default */
    int32_t param_count;
    int32_t shard_ranks, replicate_ranks; /* the sizes of its two axes; 0 is 1 */
    int32_t parent, block;                /* 1 + the index of an earlier outline; 0: none */
    int32_t tied;                         /* another unit uses one of its parameters */
    const tess_unit_opts *opts;           /* their pointer fields are not read */
    /* May be NULL. For each of `params`: its own extension, and its types (storage: default f32).
     */
    const tess_param_spec *specs;
    /* May be NULL. Their global shapes, parts and boxes, where a cut crosses a stored block. */
    const tess_ext_layout *layouts;
    /* May be NULL, as may an item, for AdamW. Their optimizer groups, whose selections are not
     * read. A matrix rule also needs `layouts`, and the ranks of all axes (default: of these two).
     */
    const struct tess_optim_group *const *groups;
    int64_t mesh_ranks;
} tess_unit_outline;
#define TESS_UNIT_OUTLINE(...) TESS_SIZED(tess_unit_outline, __VA_ARGS__)

/* The first rank's memory, and the bytes that it receives, counted as by tess_group_received_bytes.
 */
typedef struct tess_fsdp_costs {
    size_t struct_size;
    int64_t weight_bytes;     /* master shards and buffers */
    int64_t gradient_bytes;   /* gradient shards */
    int64_t optimizer_bytes;  /* the optimizer's state */
    int64_t arena_bytes;      /* gathered parameters, whole gradients and staging */
    int64_t host_bytes;       /* how much of those four is offloaded */
    int64_t unsynced_bytes;   /* more device memory, if TESS_SYNC_NONE is used */
    int64_t all_gather_bytes; /* in one forward and backward pass */
    int64_t reduce_scatter_bytes;
    int64_t all_reduce_bytes; /* over replicas */
    int64_t matrix_bytes;     /* to and from a matrix rule's owners in a step: the ranks' mean */
} tess_fsdp_costs;
#define TESS_FSDP_COSTS TESS_SIZED(tess_fsdp_costs, )

/* Predicts a root with these units and options, run in the order given, by the arithmetic that
 * plans a real one. `costs` was initialised with TESS_FSDP_COSTS. Needs no context. */
TESS_API tess_status tess_fsdp_estimate(const tess_unit_outline *units, int32_t count,
                                        const tess_fsdp_opts *opts, tess_fsdp_costs *costs);

TESS_END_DECLS
#endif
