/* Every rank's boxes of one tensor, and arithmetic on positions in a mesh. */
#ifndef TESS_DTENSOR_TENSOR_SHARDS_H
#define TESS_DTENSOR_TENSOR_SHARDS_H

#include "dtensor/core/util.h"

#include <tessera/layout.h>

/* A set of mesh axes: bit i is axis i. */
typedef uint32_t tess_axes;

static inline bool tess_axes_have(tess_axes axes, int64_t axis) {
    return (axes >> axis & 1U) != 0;
}

/* The axes of more than one rank on which `layout` has a placement of this kind. */
tess_axes tess_axes_placed(const tess_layout *layout, const tess_shape *mesh,
                           tess_placement_kind kind);

/* The number of ranks in a slice along `axes`, and the row-major index in its own slice of the rank
 * at `position`. */
int64_t tess_axes_size(const tess_shape *mesh, tess_axes axes);
int64_t tess_axes_index(const tess_shape *mesh, tess_axes axes, int64_t position);

/* Checks that a caller's box, number `index` of its list, lies within a well-formed `shape`. */
tess_status tess_box_check_inside(const tess_box *box, const tess_shape *shape, int64_t index);

/* One rank's disjoint, non-empty boxes, which fill its buffer. */
typedef struct tess_shard {
    const tess_box *boxes;
    int32_t count;
    int64_t numel;
} tess_shard;

/* How many elements two shards share. */
int64_t tess_shard_overlap(tess_shard a, tess_shard b);

/* Whether `piece`'s buffer is the stretch of `whole`'s that starts at `offset`. */
bool tess_shard_lies_at(tess_shard piece, tess_shard whole, int64_t offset);

static inline bool tess_shard_equal(tess_shard a, tess_shard b) {
    return a.numel == b.numel && tess_shard_lies_at(a, b, 0);
}

/* A list of shards, built in order. Starts as zeros. */
typedef struct tess_shards {
    tess_box *boxes;
    int64_t *ends; /* shard i's boxes end before boxes[ends[i]] */
    size_t box_capacity, capacity;
    int64_t box_count;
    int32_t count;
} tess_shards;

/* Appends a shard without boxes; the other calls add boxes to the last shard. */
tess_status tess_shards_open(tess_shards *shards);
tess_status tess_shards_add_boxes(tess_shards *shards, const tess_box *boxes, int32_t count);
tess_status tess_shards_add_position(tess_shards *shards, const tess_layout *layout,
                                     const tess_shape *mesh, int64_t position);

/* Appends the elements of `shard` at these offsets of its buffer, as a shard whose offsets start at
 * `offset`. */
tess_status tess_shards_add_stretch(tess_shards *shards, tess_shard shard, tess_span span,
                                    int64_t offset);

/* Appends the shard of every position of the mesh. */
tess_status tess_shards_add_mesh(tess_shards *shards, const tess_layout *layout,
                                 const tess_shape *mesh);

/* Valid until the list grows. */
tess_shard tess_shards_at(const tess_shards *shards, int32_t index);

void tess_shards_free(tess_shards *shards);

#endif
