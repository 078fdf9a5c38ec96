/* DTensor: one rank's part of a global tensor that is laid out over a mesh.
 *
 * Where several axes are Partial, their reductions apply in mesh order. */
#ifndef TESSERA_DTENSOR_H
#define TESSERA_DTENSOR_H

#include <tessera/mesh.h>

TESS_BEGIN_DECLS

typedef struct tess_dtensor tess_dtensor;

typedef struct tess_dtensor_opts {
    size_t struct_size;
    tess_memory memory;    /* default: device. A wrapper takes its local tensor's instead. */
    int32_t partial_grads; /* each replica computes only a partial gradient, as for norm weights
                              under sequence parallelism and for replicated KV heads */
} tess_dtensor_opts;
#define TESS_DTENSOR_OPTS(...) TESS_SIZED(tess_dtensor_opts, __VA_ARGS__)

/* Makes a DTensor that owns its storage, and enqueues zeroing it on the context's stream. Like all
 * constructors it retains `mesh` and copies `layout`. Collective over `mesh`. */
TESS_API tess_status tess_dtensor_create(tess_mesh *mesh, const tess_layout *layout,
                                         tess_dtype dtype, const tess_dtensor_opts *opts,
                                         tess_dtensor **out);

/* Makes a DTensor without storage, to be initialised later or given some by tess_dtensor_bind. */
TESS_API tess_status tess_dtensor_create_meta(tess_mesh *mesh, const tess_layout *layout,
                                              tess_dtype dtype, const tess_dtensor_opts *opts,
                                              tess_dtensor **out);

/* Wraps the caller's memory, which must outlive the wrapper's use. `local` must have the shape that
 * `layout` gives this rank; with NULL data the result has no storage. Does not communicate. */
TESS_API tess_status tess_dtensor_from_local(tess_mesh *mesh, const tess_layout *layout,
                                             const tess_tensor *local,
                                             const tess_dtensor_opts *opts, tess_dtensor **out);

/* Points a DTensor that does not own its storage at `data`, or with NULL at none. Allocates
 * nothing. Work that is already enqueued keeps the old pointer. */
TESS_API tess_status tess_dtensor_bind(tess_dtensor *dtensor, void *data);

/* Says that an e4m3 DTensor holds what tess_op_quantize makes with `absmax`, which is in device
 * memory and borrowed. Only linear layers apply that scale. */
TESS_API tess_status tess_dtensor_bind_absmax(tess_dtensor *dtensor, const float *absmax);

/* Adds a reference, to be dropped by tess_dtensor_release, and returns `dtensor`. */
TESS_API tess_dtensor *tess_dtensor_retain(tess_dtensor *dtensor);

/* Drops a reference. The last one frees owned storage, after waiting for enqueued work. */
TESS_API void tess_dtensor_release(tess_dtensor **dtensor);

/* The mesh that the DTensor lies on. */
TESS_API tess_mesh *tess_dtensor_mesh(const tess_dtensor *dtensor);

/* The global shape, placements and parts, with negative dimensions counted from 0 instead. */
TESS_API const tess_layout *tess_dtensor_layout(const tess_dtensor *dtensor);

/* This rank's tensor (PyTorch's to_local). Its data is NULL without storage. */
TESS_API const tess_tensor *tess_dtensor_local(const tess_dtensor *dtensor);

/* This rank's non-empty boxes, in buffer order, each with the local tensor's data. */
TESS_API const tess_sharded_tensor *tess_dtensor_sharded(const tess_dtensor *dtensor);

/* Whether the DTensor was made with `partial_grads`. */
TESS_API bool tess_dtensor_has_partial_grads(const tess_dtensor *dtensor);

/* The ranks that hold the same box of part number `part` (0 without parts) as the caller, in mesh
 * order; just the caller if its box is empty. Fails if replicas of the part are cut in different
 * places. Collective over the mesh, unless this DTensor has given that part's group before. */
TESS_API tess_status tess_dtensor_replica_group(tess_dtensor *dtensor, int32_t part,
                                                tess_group **out);

/* Completes a gradient for programs without FSDP: if `param` has partial gradients, sums `grad`,
 * which has its local shape and is in device memory, over the replicas of each box. Collective over
 * the mesh. Only the first call for a `param` allocates or waits. */
TESS_API tess_status tess_dtensor_sum_partial_grad(tess_dtensor *param, tess_stream *stream,
                                                   const tess_tensor *grad);

/* Sets the DTensor to the tensor that `root` holds, and returns when that is done. `root` is a
 * position in the mesh, counted row-major; with TESS_EVERY_RANK each rank takes its shard from its
 * own copy. `whole` has the global shape and the dtype and is in any memory; other ranks may pass
 * NULL. Runs on the context's stream. Collective over the mesh. */
TESS_API tess_status tess_dtensor_distribute(tess_dtensor *dtensor, int32_t root,
                                             const tess_tensor *whole);

/* The reverse, with the same rules: writes the global tensor to `whole` on `root`, or on every
 * rank. Collective over the mesh. */
TESS_API tess_status tess_dtensor_full_tensor(const tess_dtensor *dtensor, int32_t root,
                                              const tess_tensor *whole);

/* Makes a DTensor of the same value, in the same kind of memory, with another layout. `mesh` has
 * the same ranks in any arrangement; NULL keeps the mesh. Runs on the context's stream and
 * returns when it is done. Collective over the mesh. */
TESS_API tess_status tess_dtensor_redistribute(const tess_dtensor *dtensor, tess_mesh *mesh,
                                               const tess_layout *layout, tess_dtensor **out);

/* A planned move between two layouts, with its buffers, to run any number of times. */
typedef struct tess_redistribution tess_redistribution;

/* Plans moving values from DTensors like `from` to DTensors like `to`. The two have one global
 * shape and dtype and meshes over the same ranks, and need no storage. Collective over the mesh. */
TESS_API tess_status tess_redistribution_create(const tess_dtensor *from, const tess_dtensor *to,
                                                tess_redistribution **out);

/* Enqueues the move on `stream`, without allocating; only pageable memory can make it wait. The
 * DTensors have the mesh, layout, dtype and kind of memory that were planned for. Their storage
 * must not overlap, except that it may be the same where only Partial axes become Replicate. Runs
 * of one plan follow each other, whichever streams they are on. Collective over the mesh. */
TESS_API tess_status tess_redistribution_run(tess_redistribution *plan, tess_stream *stream,
                                             const tess_dtensor *from, tess_dtensor *to);

/* Frees the plan, after waiting for enqueued work if it has buffers. */
TESS_API void tess_redistribution_release(tess_redistribution **plan);

/* The layout and a picture of which context ranks hold what, as lines of text for free(). */
TESS_API tess_status tess_dtensor_draw(const tess_dtensor *dtensor, char **text);

/* Draws a tensor of which holders[i] has boxes[i], as lines of text for free(): a grid over the
 * dimensions that the boxes cut, with each cell's holders. A box counts by its start and size only.
 * Cells that nobody holds show "-", and a large grid is abridged. Needs no context. */
TESS_API tess_status tess_boxes_draw(const tess_shape *shape, const tess_box *boxes,
                                     const int32_t *holders, int64_t count, char **text);

TESS_END_DECLS
#endif
