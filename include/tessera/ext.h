/* FSDP extensions: the one place where FSDP meets tensor parallelism or a program's own storage.
 *
 * A parameter "as the program sees it" is a `void *` that only its unit's extension interprets.
 * FSDP shards the plain local tensor behind it. Every slot of the vtable may be NULL; the default
 * is named beside it. Hooks run on the thread that uses the context and fail with tess_error_set.
 */
#ifndef TESSERA_EXT_H
#define TESSERA_EXT_H

#include <tessera/dtensor.h>

TESS_BEGIN_DECLS

typedef struct tess_extension tess_extension;

/* How a local tensor lies in its global parameter. Norms, sums over replicas and local state dicts
 * are worked out from this alone. */
typedef struct tess_ext_layout {
    size_t struct_size;
    tess_shape shape;       /* global */
    const tess_part *parts; /* of a fused parameter; only names and sizes matter */
    int32_t part_count;
    int32_t part_dim;
    const tess_box *boxes; /* with offsets into the local tensor, whose other elements are padding
                              and must stay 0. `replicas` is 1 or replica_count. */
    int64_t box_count;
    const int32_t *replica_ranks; /* the context ranks, the caller among them, that all hold the
                                     boxes whose `replicas` is above 1, in the order of `replica` */
    int32_t replica_count;        /* 0: nothing is replicated */
    int32_t partial_gradients;    /* the gradient of those boxes is the sum over replica_ranks */
    int32_t opaque;   /* the storage is not a set of boxes: none are given, replica_ranks hold all
                         of it alike, and only sharded and full state dicts can be made */
    int32_t reserved; /* 0 */
} tess_ext_layout;
#define TESS_EXT_LAYOUT(...) TESS_SIZED(tess_ext_layout, __VA_ARGS__)

#define TESS_MAX_WIRES 4

/* One of the tensors that are gathered in place of a parameter. */
typedef struct tess_ext_wire {
    const char *name; /* must last as long as the extension */
    tess_dtype dtype;
    int32_t numel; /* for each block */
} tess_ext_wire;

/* A parameter's wire form. The library makes it, and later versions may add fields.
 *
 * FSDP never cuts a block, and pads the last one with zeros. A trainable parameter keeps f32
 * masters, whose blocks are runs of the local tensor. A frozen one without statistics is *stored*
 * in its wire form, which LOCAL state dicts call "<parameter>.<wire name>". Its blocks are runs of
 * the global tensor, or of each named part, and ranks that share one each keep all of it. */
typedef struct tess_ext_form {
    size_t struct_size;
    tess_shape shape; /* global */
    int32_t frozen;

    /* `describe` sets these. With no wire tensors the parameter is gathered as usual. */
    tess_dtype compute_dtype; /* of what the program sees; starts as the param_dtype asked for */
    int64_t block_numel;      /* starts as 1 */
    tess_ext_wire wires[TESS_MAX_WIRES];
    int32_t wire_count;
    int32_t statistic_count;

    int32_t expands; /* set by the library afterwards: post_gather is called */
    int32_t reserved;
} tess_ext_form;

/* Consecutive whole blocks of a parameter, at least one. Pointers are to device memory, aligned to
 * their element, and for post_gather to 16 bytes. It lasts for the call only, and later versions
 * may add fields. */
typedef struct tess_ext_blocks {
    size_t struct_size;
    int64_t count;
    void *values; /* count * block_numel elements of `dtype` */
    tess_dtype dtype;
    int32_t reserved;
    void *wires[TESS_MAX_WIRES]; /* count * numel elements of each wire tensor */
} tess_ext_blocks;

/* What a hook is told of the parameter that it is called for. The library makes it, and later
 * versions may add fields. */
typedef struct tess_ext_call {
    const char *name;
    void *note;                    /* from pre_flatten_transform; NULL during it */
    const tess_ext_layout *layout; /* the same */
    tess_mesh *mesh;               /* the unit's whole mesh, tensor-parallel axes included */
    int32_t shard_axis;            /* the axis of `mesh` that FSDP shards on */
    int32_t replicate_axis;        /* the one that hybrid sharding replicates on, or -1 */
    tess_group *group;             /* the ranks along shard_axis */
    tess_stream *stream;           /* for a hook's device work, which it need not wait for */
    const tess_ext_form *form;     /* from `describe`; NULL before it, and for buffers */
    float *statistics; /* form->statistic_count of them in device memory, at one address from
                          tess_fsdp_prepare on */
} tess_ext_call;

typedef enum tess_view_kind {
    TESS_VIEW_PARAM = 0, /* the gathered parameter */
    TESS_VIEW_GRAD = 1,  /* its gradient buffer */
    TESS_VIEW_STATE = 2  /* its master copy or an optimizer state, gathered for a state dict */
} tess_view_kind;

/* In the four state-dict hooks, `local` is a whole local tensor in device memory, as every rank of
 * call->group has it, and `param` is its TESS_VIEW_STATE view. Its dtype is that of the state. */
typedef struct tess_ext_hooks {
    size_t struct_size;
    const char *name; /* for messages */
    void *self;       /* passed to every hook */

    /* Called once for each parameter when its unit is built. Gives the local tensor (data NULL: to
     * be initialised later) and a note for the other hooks, and calls tess_ext_set_layout unless
     * the local tensor is the whole parameter. Must not communicate, nor leave a note on failure.
     * Default: `param` is a tess_tensor, and there is no note. */
    tess_status (*pre_flatten_transform)(void *self, const tess_ext_call *call, void *param,
                                         tess_tensor *local, void **note);

    /* Presents `local`, whose dtype and memory may differ from call to call, as the program sees
     * it. Called in every step, so it keeps one view of each kind in the note and allocates
     * nothing. `*local` stays in place until the next call for that kind; its data may not be ready
     * yet. Not called for a parameter without a note. Default: the view is `local` itself. */
    tess_status (*post_unflatten_transform)(void *self, const tess_ext_call *call,
                                            tess_view_kind kind, tess_tensor *local, void **param);

    /* Gives this rank's share of `param` in the global tensor, by tess_ext_add_shard. Together the
     * ranks of call->group give each element once. Must not communicate.
     * Default: chunks of the local tensor's first dimension, placed by the layout's boxes. */
    tess_status (*chunk_tensor)(void *self, const tess_ext_call *call, void *param,
                                const tess_tensor *local);

    /* Gives this rank's share as a new DTensor on call->mesh, from tess_dtensor_create. Collective
     * over call->mesh. Default, for whole parameters only: cut by rows on shard_axis. */
    tess_status (*chunk_dtensor)(void *self, const tess_ext_call *call, void *param,
                                 const tess_tensor *local, tess_dtensor **chunk);

    /* The inverse of chunk_tensor: copies `shards`, which are the ones it added, in that order, to
     * their places in `local`. That starts as zeros, and the library merges the group's results.
     * Must not communicate. Default: places them by the layout's boxes. */
    tess_status (*pre_load_state_dict_transform)(void *self, const tess_ext_call *call,
                                                 const tess_sharded_tensor *shards,
                                                 const tess_tensor *local);

    /* The inverse of chunk_dtensor: gathers `chunk` over shard_axis only, into `local`, which
     * starts as zeros. Collective over call->mesh.
     * Default: places each rank's share by the layout's boxes. */
    tess_status (*all_gather_dtensor)(void *self, const tess_ext_call *call, tess_dtensor *chunk,
                                      const tess_tensor *local);

    /* Called once for each note, when its unit is released. Default: nothing. */
    void (*free_note)(void *self, void *note);

    /* Called once, after the last note is freed and the last reference dropped. Default: nothing.
     */
    void (*destroy)(void *self);

    /* An extension to wrap, which is retained: slots left NULL, but for `destroy`, are its own.
     * They get this one's `self`, so leave that NULL if `inner` has one, and it is taken over. */
    tess_extension *inner;

    /* Chooses the wire form of a sharded parameter, alike on all ranks. Called after
     * pre_flatten_transform and by tess_fsdp_estimate. Default: no wire tensors. */
    tess_status (*describe)(void *self, tess_ext_form *form);

    /* The three hooks below enqueue on call->stream. They must not allocate, wait or communicate,
     * and a block's result must depend on that block and the statistics alone.
     *
     * Raises call->statistics, which start as 0, to what this rank's `values` give. FSDP then takes
     * each one's maximum over the unit's mesh, in one reduction for all units on it, before the
     * first gather after a change of the shards. It has no wire tensors. */
    tess_status (*statistics)(void *self, const tess_ext_call *call, const tess_ext_blocks *blocks);

    /* Writes all of the wire tensors from `values`, which are f32, or for a frozen parameter with
     * statistics of its storage type. Called before a gather, or when a stored form is set. */
    tess_status (*pre_gather)(void *self, const tess_ext_call *call, const tess_ext_blocks *blocks);

    /* Writes all of `values` from the gathered wire tensors: in compute_dtype, or in f32 for a
     * state dict or a summons. Default: the first wire tensor is the values, cast if need be. */
    tess_status (*post_gather)(void *self, const tess_ext_call *call,
                               const tess_ext_blocks *blocks);
} tess_ext_hooks;
#define TESS_EXT_HOOKS(...) TESS_SIZED(tess_ext_hooks, __VA_ARGS__)

/* For pre_flatten_transform: gives the parameter's layout, which is checked and copied. */
TESS_API tess_status tess_ext_set_layout(const tess_ext_call *call, const tess_ext_layout *layout);

/* For chunk_tensor: adds the rectangle `box`, which lies within one part, to the result. Of the
 * box, offset and stride are ignored; its replicas are those of the layout. `shard` receives device
 * memory for the hook to fill, and the box as it lies there: contiguous and row-major. */
TESS_API tess_status tess_ext_add_shard(const tess_ext_call *call, const tess_box *box,
                                        tess_piece *shard);

/* Makes an extension. On failure `destroy` is not called. */
TESS_API tess_status tess_extension_create(const tess_ext_hooks *hooks, tess_extension **out);

/* Makes an extension from the shared object at `path`, which stays loaded as long as it lives.
 * `config` (may be NULL) is passed to the object's tess_extension_init. */
TESS_API tess_status tess_extension_load(const char *path, const char *config,
                                         tess_extension **out);

/* Defined by such a shared object, not by Tessera. It calls tess_extension_create. */
TESS_API tess_status tess_extension_init(const char *config, tess_extension **out);

/* Drops the caller's reference. Units and contexts hold their own. */
TESS_API void tess_extension_release(tess_extension **extension);

/* The extension's vtable, for a wrapper to call. The slots before `inner` are never NULL. The
 * symbol's name keeps programs that were built with a shorter vtable from copying this size. */
TESS_API const tess_ext_hooks *tess_extension_hooks_v2(const tess_extension *extension);
#define tess_extension_hooks tess_extension_hooks_v2

/* The defaults. Parameters and views are `tess_tensor *`: whole parameters, alike on all ranks
 * along the mesh's other axes. It need not be released. */
TESS_API tess_extension *tess_extension_plain(void);

/* Parameters and views are `tess_dtensor *`, on the unit's mesh or a slice of it, and replicated
 * on FSDP's axes. It need not be released. */
TESS_API tess_extension *tess_extension_dtensor(void);

/* Sets the extension of units that are built later and name none; NULL restores the defaults. */
TESS_API void tess_context_set_extension(tess_context *context, tess_extension *extension);

/* How tess_ext_check gets parameters of the extension's own kind. */
typedef struct tess_ext_samples {
    size_t struct_size;
    /* Makes this rank's part of an f32 parameter of two dimensions, with or without storage. It is
     * asked for several shapes, and may scale one to a size that it supports. Must not communicate.
     */
    tess_status (*make)(void *user, const tess_shape *shape, void **param);
    void (*release)(void *user, void *param);
    /* The data pointer of a view from post_unflatten_transform. NULL: views are not checked. */
    void *(*view_data)(void *user, void *view);
    void *user;
} tess_ext_samples;
#define TESS_EXT_SAMPLES(...) TESS_SIZED(tess_ext_samples, __VA_ARGS__)

/* Runs every hook on even, uneven and nearly empty parameters, as FSDP on the axis called
 * `shard_axis` would, and the gather hooks for frozen and trainable ones in each param_dtype that
 * `describe` does not refuse with TESS_ERR_UNSUPPORTED. A broken rule gives TESS_ERR_MISMATCH and a
 * message that names the hook, whose it is, the rule and the shape. Collective over `mesh`. */
TESS_API tess_status tess_ext_check(tess_extension *extension, tess_mesh *mesh,
                                    const char *shard_axis, const tess_ext_samples *samples);

TESS_END_DECLS
#endif
