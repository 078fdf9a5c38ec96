/* One parameter bound to its extension. shard/ reaches the hooks only through these calls, which
 * apply the defaults, check what a hook returns, and name the hook and the parameter in errors. */
#ifndef TESS_EXT_DISPATCH_H
#define TESS_EXT_DISPATCH_H

#include "ext/form.h"

#define TESS_VIEW_KINDS 3

/* Where a unit lives: axis numbers of `mesh`, with -1 for no replicate axis. */
typedef struct tess_ext_site {
    tess_mesh *mesh;
    int32_t shard_axis, replicate_axis;
} tess_ext_site;

/* Memory from tess_memory_alloc, cut into pieces of one tensor: the result of chunk_tensor. */
typedef struct tess_shard_list {
    tess_sharded_tensor tensor;
    tess_piece *pieces;
    size_t capacity;
} tess_shard_list;

typedef struct tess_ext_binding {
    tess_ext_call call; /* first, so that a hook's `call` leads back here */
    tess_tensor local;  /* as the program gave it; `data` is NULL for deferred initialisation */

    /* Always has boxes, none of them empty, with `replicas` at least 1, not counting FSDP's own
     * axes. An opaque parameter appears here as its local tensor, whole; call.layout is its own. */
    tess_ext_layout layout;
    tess_group *replica_group; /* after tess_ext_connect; NULL if nothing here is replicated */
    bool assumes_replicas;     /* the parameter says nothing of some axis of the unit's mesh */

    /* The rest belongs to ext/. */
    tess_extension *extension;
    tess_ext_layout declared;
    tess_box whole;
    tess_tensor views[TESS_VIEW_KINDS];
    tess_shard_list *shards; /* during chunk_tensor */
    bool flattening, described;
} tess_ext_binding;

/* Runs pre_flatten_transform. A NULL `extension` is the context's default. Retains the extension
 * and the mesh, and copies `name`. Local. */
tess_status tess_ext_bind(tess_extension *extension, const tess_ext_site *site, const char *name,
                          void *param, tess_ext_binding **out);

/* Finds the replica group. Collective over the layout's replica_ranks, so agree on tess_ext_bind
 * first, then connect every binding of the unit in order, even after one has failed. */
tess_status tess_ext_connect(tess_ext_binding *binding);

/* Frees the note and the binding. */
void tess_ext_unbind(tess_ext_binding **binding);

/* Runs post_unflatten_transform on a whole local tensor at `data`. Allocates nothing. The view
 * stays valid until the next call for the same kind. */
tess_status tess_ext_view(tess_ext_binding *binding, tess_view_kind kind, void *data,
                          tess_dtype dtype, tess_memory memory, void **param);

typedef enum tess_gather_hook {
    TESS_HOOK_STATISTICS,
    TESS_HOOK_PRE_GATHER,
    TESS_HOOK_POST_GATHER
} tess_gather_hook;

/* Runs that hook on `stream`, unless there are no blocks. call.form is set. Allocates nothing. */
tess_status tess_ext_run(tess_ext_binding *binding, tess_gather_hook hook, tess_stream *stream,
                         tess_ext_blocks blocks);

/* The four state-dict hooks. `local` is a whole local tensor in device memory, which the last two
 * fill; work goes to the compute stream. The first is local. The others are collective over the
 * binding's mesh, and a hook's failure reaches all its ranks. */
tess_status tess_ext_chunk_tensor(tess_ext_binding *binding, const tess_tensor *local,
                                  tess_shard_list *out);
tess_status tess_ext_chunk_dtensor(tess_ext_binding *binding, const tess_tensor *local,
                                   tess_dtensor **out);
tess_status tess_ext_load_shards(tess_ext_binding *binding, const tess_sharded_tensor *shards,
                                 const tess_tensor *local);
tess_status tess_ext_load_dtensor(tess_ext_binding *binding, tess_dtensor *chunk,
                                  const tess_tensor *local);

/* Frees the pieces and leaves the list empty. */
void tess_shard_list_clear(tess_context *context, tess_shard_list *list);

#endif
