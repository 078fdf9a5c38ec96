/* Which elements of a global tensor a rank holds. Pure arithmetic: needs no context.
 *
 * A shard is a list of boxes of global index space, each with its place in the rank's buffer.
 * Redistribution, saving and loading are intersections of two such lists. */
#ifndef TESSERA_LAYOUT_H
#define TESSERA_LAYOUT_H

#include <tessera/base.h>

TESS_BEGIN_DECLS

#define TESS_MAX_AXES TESS_MAX_DIMS
#define TESS_MAX_PARTS 32

typedef enum tess_placement_kind {
    TESS_PLACE_REPLICATE = 0,   /* every rank along the axis holds the same values */
    TESS_PLACE_SHARD = 1,       /* `dim` is cut in chunks of ceil(granules / ranks) granules */
    TESS_PLACE_SHARD_PARTS = 2, /* each of the layout's parts is cut by its own rule */
    TESS_PLACE_PARTIAL = 3      /* the value is `op` over the ranks along the axis */
} tess_placement_kind;

/* What one mesh axis does to a tensor. Trailing shards may be short or empty. */
typedef struct tess_placement {
    tess_placement_kind kind;
    int32_t dim;       /* SHARD: the tensor dimension; negative counts from the last */
    tess_reduce_op op; /* PARTIAL: the pending reduction */
    int32_t order;     /* axes cut in rising order, ties in mesh order; each cuts the piece that the
                          earlier ones left. FSDP over TP gives the FSDP axis order 1. */
    int64_t granule;   /* SHARD: cuts fall on multiples of this, which divides the piece; 0 is 1 */
} tess_placement;

/* Initialisers of a tess_placement. */
// clang-format off
#define TESS_REPLICATE {TESS_PLACE_REPLICATE, 0, TESS_SUM, 0, 0}
#define TESS_SHARD(dim) {TESS_PLACE_SHARD, (dim), TESS_SUM, 0, 0}
#define TESS_SHARD_ORDERED(dim, order) {TESS_PLACE_SHARD, (dim), TESS_SUM, (order), 0}
#define TESS_SHARD_GRANULES(dim, granule) {TESS_PLACE_SHARD, (dim), TESS_SUM, 0, (granule)}
#define TESS_SHARD_PARTS {TESS_PLACE_SHARD_PARTS, 0, TESS_SUM, 0, 0}
#define TESS_PARTIAL(op) {TESS_PLACE_PARTIAL, 0, (op), 0, 0}
// clang-format on

/* One stretch of a fused tensor (the k of q|k|v), and how TESS_SHARD_PARTS cuts it.
 *
 * Without `groups` the part is cut like TESS_SHARD_GRANULES. With `groups` it consists of that many
 * equal groups. Given at least as many groups as ranks, ranks take chunks of whole groups. Given
 * fewer, rank r joins group r * groups / ranks, whose ranks either all hold it (`replicate`) or cut
 * it by granules. So for grouped-query attention every part has groups = KV heads and granule =
 * head size, and k and v replicate: query heads then follow their KV head on any number of ranks.
 */
typedef struct tess_part {
    const char *name; /* its name in files. If no part has one, the tensor is stored whole. */
    int64_t size;     /* its extent along the layout's part_dim */
    int64_t granule;  /* 0 is 1 */
    int32_t groups;
    int32_t replicate; /* non-zero needs `groups` */
} tess_part;

/* A global tensor's shape and its placement on each axis of a mesh. A rank's local tensor is the
 * row-major concatenation of its pieces of the parts. */
typedef struct tess_layout {
    tess_shape shape;
    tess_placement placements[TESS_MAX_AXES]; /* in mesh order; unset ones replicate */
    const tess_part *parts;                   /* their sizes add up to shape.dims[part_dim] */
    int32_t part_count;                       /* 0: not fused */
    int32_t part_dim;
} tess_layout;

/* A rectangle of a global tensor and its place in a local buffer, all counted in elements: global
 * element start + i is at offset + sum(i[d] * stride[d]). */
typedef struct tess_box {
    int32_t ndim;
    int32_t part;     /* the part that it lies in; 0 if there are none */
    int32_t replicas; /* how many ranks hold each of its elements; 0 is 1 */
    int32_t replica;  /* which of them this is. Each element has one holder for each value. */
    int64_t offset;
    int64_t start[TESS_MAX_DIMS];
    int64_t size[TESS_MAX_DIMS];
    int64_t stride[TESS_MAX_DIMS];
} tess_box;

/* A box and the buffer that its offset counts from. */
typedef struct tess_piece {
    void *data;
    tess_box box;
} tess_piece;

/* What one rank holds of a global tensor, as a list of pieces. A view: it owns nothing. Of the
 * parts only names and sizes matter here. */
typedef struct tess_sharded_tensor {
    tess_shape shape;
    tess_dtype dtype;
    tess_memory memory;
    const tess_part *parts;
    int32_t part_count;
    int32_t part_dim;
    const tess_piece *pieces;
    int64_t piece_count;
} tess_sharded_tensor;

/* Checks that `layout` is well formed for a mesh of shape `mesh`; the message names the fault. */
TESS_API tess_status tess_layout_check(const tess_layout *layout, const tess_shape *mesh);

/* The shard at `coordinate` (one index per mesh axis): its local shape and its non-empty boxes, at
 * most one per part, in buffer order. `boxes` has room for max(1, part_count); it may be NULL, as
 * may the other outputs. Ranks along a PARTIAL axis do not count as replicas. */
TESS_API tess_status tess_layout_shard(const tess_layout *layout, const tess_shape *mesh,
                                       const int64_t *coordinate, tess_shape *local_shape,
                                       tess_box *boxes, int32_t *box_count);

/* The box of a whole contiguous tensor of a well-formed `shape`. */
TESS_API tess_box tess_box_whole(const tess_shape *shape);

/* The number of elements in `box`. */
TESS_API int64_t tess_box_numel(const tess_box *box);

/* Whether two boxes of one tensor share elements. If so, `in_a` and `in_b` (either may be NULL)
 * receive the shared rectangle as it lies in a's buffer and in b's. */
TESS_API bool tess_box_intersect(const tess_box *a, const tess_box *b, tess_box *in_a,
                                 tess_box *in_b);

#define TESS_MAX_SLICE_BOXES (2 * TESS_MAX_DIMS - 1)

/* The elements of `box` whose buffer offsets are in [begin, end), as at most TESS_MAX_SLICE_BOXES
 * boxes in buffer order with offsets counted from `begin`. Returns their number. The box's
 * dimensions may lie in the buffer in any order, but must not interleave. */
TESS_API int32_t tess_box_slice(const tess_box *box, int64_t begin, int64_t end, tess_box *out);

/* For a box in a buffer of shape `local`: its elements whose local index on `dim` is in
 * [begin, end), as they lie in a contiguous copy of just that range. *out may come out empty. Fails
 * if the box is not a rectangle of the local tensor (a transposed one is). */
TESS_API tess_status tess_box_narrow(const tess_box *box, const tess_shape *local, int32_t dim,
                                     int64_t begin, int64_t end, tess_box *out);

/* Copies the elements that two boxes share between buffers in host memory, now, converting as
 * tess_host_cast does. */
TESS_API tess_status tess_host_copy_box(void *dst, tess_dtype dst_dtype, const tess_box *dst_box,
                                        const void *src, tess_dtype src_dtype,
                                        const tess_box *src_box);

TESS_END_DECLS
#endif
