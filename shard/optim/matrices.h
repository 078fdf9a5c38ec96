/* The whole matrices of an optimizer, their owners, and the memory for them. This needs no context,
 * so real optimizers and estimates share it. */
#ifndef TESS_SHARD_OPTIM_MATRICES_H
#define TESS_SHARD_OPTIM_MATRICES_H

#include "dtensor/core/util.h"
#include "shard/optim/groups.h"

typedef struct tess_matrix_plan {
    int32_t entry, part;
    const char *name;
    tess_group *mesh; /* whose ranks may own it; NULL in an estimate */
    int32_t ranks;
    tess_shape shape;
    tess_box box; /* in its parameter, and as it lies on its owner */
    tess_dtype dtype;
    double cost;
    int32_t owner;
    int32_t round; /* has matrices of one mesh, and one at most of each owner */
} tess_matrix_plan;

typedef struct tess_matrices {
    tess_matrix_plan *items;
    size_t capacity;
    int32_t count, rounds;
    bool travel;                           /* one of their meshes has several ranks */
    int64_t matrix_bytes, workspace_bytes; /* the most that one needs */
} tess_matrices;

/* Adds a parameter's matrices. `like` has the fields down to `ranks`. */
tess_status tess_matrices_add(tess_matrices *list, const tess_optim_group *group,
                              const tess_ext_layout *layout, tess_matrix_plan like);

/* Chooses owners and rounds, alike on all ranks. */
tess_status tess_matrices_assign(tess_matrices *list);

/* An owner works on one matrix while the next arrives. */
static inline int32_t tess_matrices_in_flight(const tess_matrices *list) {
    return list->travel ? 2 : 1;
}

/* For the pieces that are no one stretch of a matrix. Only odd overlaps of replicas take more. */
static inline int64_t tess_matrices_staging_bytes(const tess_matrices *list) {
    return list->travel ? list->matrix_bytes : 0;
}

static inline int64_t tess_buffer_bytes(int64_t numel, tess_dtype dtype) {
    return tess_round_up(numel * (int64_t)tess_dtype_bytes(dtype), 256);
}

#endif
