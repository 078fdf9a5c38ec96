/* DeviceMesh: ranks arranged row-major in a grid with named axes. */
#ifndef TESSERA_MESH_H
#define TESSERA_MESH_H

#include <tessera/group.h>
#include <tessera/layout.h>

TESS_BEGIN_DECLS

typedef struct tess_mesh tess_mesh;

#define TESS_INFER (-1)

typedef struct tess_axis {
    const char *name;
    int64_t size; /* one axis may be TESS_INFER: whatever the ranks leave */
} tess_axis;

typedef struct tess_mesh_opts {
    size_t struct_size;
    const int32_t *ranks; /* context ranks in row-major order; default: all, ascending */
    int64_t rank_count;
} tess_mesh_opts;
#define TESS_MESH_OPTS(...) TESS_SIZED(tess_mesh_opts, __VA_ARGS__)

/* Makes a mesh of 1 to TESS_MAX_AXES axes, whose sizes multiply to the number of its ranks.
 * Collective over those ranks; others do not call. */
TESS_API tess_status tess_mesh_create(tess_context *context, const tess_axis *axes,
                                      int32_t axis_count, const tess_mesh_opts *opts,
                                      tess_mesh **out);

/* The slice through the caller that keeps the named axes, in the order given. Retains `mesh` as its
 * parent. Collective over `mesh`. */
TESS_API tess_status tess_mesh_slice(tess_mesh *mesh, const char *const *names, int32_t count,
                                     tess_mesh **out);

/* The same ranks with the named axes merged, row-major in the order given, into one axis called
 * `merged`, which stands where the earliest of them stood. Retains `mesh` as its parent.
 * Collective over `mesh`. */
TESS_API tess_status tess_mesh_flatten(tess_mesh *mesh, const char *const *names, int32_t count,
                                       const char *merged, tess_mesh **out);

/* Adds a reference, to be dropped by tess_mesh_release, and returns `mesh`. */
TESS_API tess_mesh *tess_mesh_retain(tess_mesh *mesh);

/* Drops a reference. */
TESS_API void tess_mesh_release(tess_mesh **mesh);

/* The context that the mesh was made in. */
TESS_API tess_context *tess_mesh_context(const tess_mesh *mesh);

/* The mesh that this one was sliced or flattened from, or NULL. */
TESS_API tess_mesh *tess_mesh_parent(const tess_mesh *mesh);

/* The axes' sizes. */
TESS_API const tess_shape *tess_mesh_shape(const tess_mesh *mesh);

/* The caller's index along each axis. */
TESS_API const int64_t *tess_mesh_coordinate(const tess_mesh *mesh);

/* The name of axis number `axis`, or NULL if there is none. */
TESS_API const char *tess_mesh_axis_name(const tess_mesh *mesh, int32_t axis);

/* The number of the axis called `name`. On failure the message lists the mesh's axes. */
TESS_API tess_status tess_mesh_find_axis(const tess_mesh *mesh, const char *name, int32_t *axis);

/* The ranks along the axis called `name` through the caller. */
TESS_API tess_status tess_mesh_axis_group(const tess_mesh *mesh, const char *name,
                                          tess_group **out);

/* All the mesh's ranks, in row-major order. */
TESS_API tess_group *tess_mesh_group(const tess_mesh *mesh);

TESS_END_DECLS
#endif
