/* DeviceMesh. Every way to make one describes the new mesh locally, then calls build(). */
#include "dtensor/runtime/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/mesh.h>

#define NAME_BYTES 64

struct tess_mesh {
    int32_t references;
    tess_mesh *parent;
    tess_shape shape;
    int64_t coordinate[TESS_MAX_AXES];
    char names[TESS_MAX_AXES][NAME_BYTES];
    tess_group *axis_groups[TESS_MAX_AXES];
    tess_group *group; /* its ranks are the mesh's, row-major */
};

typedef struct axes_text {
    char text[TESS_MAX_AXES * (NAME_BYTES + 24)];
} axes_text;

/* "dp=2 x tp=4", with a question mark for a size that is yet to be inferred. */
static axes_text format_axes(const tess_mesh *mesh) {
    axes_text out = {""};
    size_t at = 0;
    for (int32_t i = 0; i < mesh->shape.ndim; i++) {
        char size[24] = "?";
        if (mesh->shape.dims[i] > 0) snprintf(size, sizeof size, "%" PRId64, mesh->shape.dims[i]);
        at += (size_t)snprintf(out.text + at, sizeof out.text - at, "%s%s=%s", i ? " x " : "",
                               mesh->names[i], size);
    }
    return out;
}

static tess_status add_axis(tess_mesh *mesh, const char *name, int64_t size) {
    if (!name || !*name || strlen(name) >= NAME_BYTES) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "mesh axis %" PRId64 " needs a name of 1 to %d bytes",
                         mesh->shape.ndim, NAME_BYTES - 1);
    }
    for (int32_t i = 0; i < mesh->shape.ndim; i++) {
        if (strcmp(mesh->names[i], name) != 0) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "two mesh axes are called '%s'", name);
    }
    if (size != TESS_INFER && (size < 1 || size > INT32_MAX)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "mesh axis '%s' cannot have size %" PRId64, name, size);
    }
    snprintf(mesh->names[mesh->shape.ndim], NAME_BYTES, "%s", name);
    mesh->shape.dims[mesh->shape.ndim++] = size;
    return TESS_OK;
}

/* Infers the open size, if there is one, and checks that the axes hold exactly `ranks`. */
static tess_status fit_ranks(tess_mesh *mesh, int64_t ranks) {
    int64_t product = 1, *open = NULL;
    for (int32_t i = 0; i < mesh->shape.ndim; i++) {
        int64_t *size = &mesh->shape.dims[i];
        if (*size == TESS_INFER && open) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "mesh %s leaves more than one size to infer",
                             format_axes(mesh).text);
        }
        if (*size == TESS_INFER) {
            open = size;
        } else if (__builtin_mul_overflow(product, *size, &product)) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "the size of mesh %s overflows",
                             format_axes(mesh).text);
        }
    }
    if (open ? ranks % product != 0 : ranks != product) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "mesh %s needs %s%" PRId64 " ranks, but has %" PRId64,
                         format_axes(mesh).text, open ? "a multiple of " : "", product, ranks);
    }
    if (open) *open = ranks / product;
    return TESS_OK;
}

/* Lists, row-major over `axes`, the ranks that differ from the caller only along those axes. */
static int32_t list_ranks(const tess_mesh *mesh, const int32_t *axes, int32_t axis_count,
                          int32_t *ranks) {
    const tess_box grid = tess_box_whole(&mesh->shape);
    int64_t corner = mesh->group->control.rank, count = 1;
    for (int32_t i = 0; i < axis_count; i++) {
        corner -= mesh->coordinate[axes[i]] * grid.stride[axes[i]];
        count *= grid.size[axes[i]];
    }
    for (int64_t n = 0; n < count; n++) {
        int64_t position = corner, rest = n;
        for (int32_t i = axis_count - 1; i >= 0; i--) {
            position += rest % grid.size[axes[i]] * grid.stride[axes[i]];
            rest /= grid.size[axes[i]];
        }
        ranks[n] = mesh->group->ranks[position];
    }
    return (int32_t)count;
}

/* What a new mesh is made from. */
typedef struct recipe {
    tess_mesh mesh;              /* its shape and names, and its parent or else its group */
    int32_t axes[TESS_MAX_AXES]; /* the parent's axes that it spans, outermost first */
    int32_t axis_count;
} recipe;

/* Collective over `callers`, of whom any may bring a failure in `status`. Groups are made by
 * subsets of them, so all agree after each. */
static tess_status build(const tess_group *callers, tess_status status, const recipe *r,
                         tess_mesh **out) {
    const tess_control *control = &callers->control;
    tess_mesh *mesh = NULL;
    int32_t *ranks = NULL;
    char what[sizeof(axes_text) + 32];
    snprintf(what, sizeof what, "creating mesh %s", format_axes(&r->mesh).text);
    if (status == TESS_OK) status = TESS_NEW(mesh, 1);
    if (status == TESS_OK) status = TESS_NEW(ranks, control->size);
    TESS_TRY_GOTO(
        tess_control_agree(control, status, tess_digest_bytes(0, r->axes, sizeof r->axes), what));
    *mesh = r->mesh;
    if (mesh->parent) {
        const int32_t count = list_ranks(mesh->parent, r->axes, r->axis_count, ranks);
        status = tess_group_get(control->context, ranks, count, &mesh->group);
        TESS_TRY_GOTO(tess_control_agree(control, status, 0, what));
    }
    const tess_box grid = tess_box_whole(&mesh->shape);
    for (int32_t axis = 0; axis < grid.ndim; axis++) {
        mesh->coordinate[axis] = mesh->group->control.rank / grid.stride[axis] % grid.size[axis];
        const int32_t count = list_ranks(mesh, &axis, 1, ranks);
        status = tess_group_get(control->context, ranks, count, &mesh->axis_groups[axis]);
        TESS_TRY_GOTO(tess_control_agree(control, status, 0, what));
    }
    tess_mesh_retain(mesh->parent);
    *out = tess_mesh_retain(mesh);
    mesh = NULL;
cleanup:
    free(mesh);
    free(ranks);
    return status;
}

static tess_status check_axis_count(const void *axes, int32_t count) {
    if (axes && count >= 1 && count <= TESS_MAX_AXES) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "a mesh has 1 to %d axes, not %d", TESS_MAX_AXES,
                     axes ? count : 0);
}

static tess_status describe_new(tess_mesh *mesh, const tess_axis *axes, int32_t axis_count) {
    TESS_TRY(check_axis_count(axes, axis_count));
    for (int32_t i = 0; i < axis_count; i++) TESS_TRY(add_axis(mesh, axes[i].name, axes[i].size));
    return fit_ranks(mesh, mesh->group->control.size);
}

/* So that a time-out can name a rank's pipeline stage. */
static void note_stages(const tess_mesh *mesh) {
    const tess_box grid = tess_box_whole(&mesh->shape);
    const tess_group *group = mesh->group;
    for (int32_t axis = 0; axis < grid.ndim; axis++) {
        if (strcmp(mesh->names[axis], "pp") != 0) continue;
        for (int32_t i = 0; i < group->control.size; i++)
            tess_roll_set_stage(group->control.context, group->ranks[i],
                                (int32_t)(i / grid.stride[axis] % grid.size[axis]));
    }
}

tess_status tess_mesh_create(tess_context *context, const tess_axis *axes, int32_t axis_count,
                             const tess_mesh_opts *opts, tess_mesh **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(context);
    recipe r = {.mesh.group = context->world};
    tess_mesh_opts set;
    TESS_TRY(TESS_IMPORT(tess_mesh_opts, &set, opts));
    if (set.ranks || set.rank_count) {
        const int32_t count = (int32_t)tess_max(0, tess_min(set.rank_count, INT32_MAX));
        TESS_TRY(tess_error_wrap(tess_group_get(context, set.ranks, count, &r.mesh.group),
                                 "the mesh's ranks"));
    }
    TESS_TRY(build(r.mesh.group, describe_new(&r.mesh, axes, axis_count), &r, out));
    note_stages(*out);
    return TESS_OK;
}

/* The numbers of the named axes, each of which may be named once. */
static tess_status find_axes(const tess_mesh *mesh, const char *const *names, int32_t count,
                             int32_t *axes) {
    TESS_TRY(check_axis_count(names, count));
    for (int32_t i = 0; i < count; i++) {
        TESS_TRY(tess_mesh_find_axis(mesh, names[i], &axes[i]));
        for (int32_t j = 0; j < i; j++) {
            if (axes[j] != axes[i]) continue;
            return TESS_FAIL(TESS_ERR_ARGUMENT, "mesh axis '%s' is named twice", names[i]);
        }
    }
    return TESS_OK;
}

static tess_status describe_slice(recipe *r, const char *const *names, int32_t count) {
    const tess_mesh *parent = r->mesh.parent;
    TESS_TRY(find_axes(parent, names, count, r->axes));
    r->axis_count = count;
    for (int32_t i = 0; i < count; i++) {
        TESS_TRY(add_axis(&r->mesh, names[i], parent->shape.dims[r->axes[i]]));
    }
    return TESS_OK;
}

tess_status tess_mesh_slice(tess_mesh *mesh, const char *const *names, int32_t count,
                            tess_mesh **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    recipe r = {.mesh.parent = mesh};
    return build(mesh->group, describe_slice(&r, names, count), &r, out);
}

static tess_status describe_flattened(recipe *r, const char *const *names, int32_t count,
                                      const char *merged) {
    const tess_mesh *parent = r->mesh.parent;
    int32_t named[TESS_MAX_AXES];
    TESS_TRY(find_axes(parent, names, count, named));
    bool is_named[TESS_MAX_AXES] = {false}, placed = false;
    int64_t size = 1;
    for (int32_t i = 0; i < count; i++) {
        is_named[named[i]] = true;
        size *= parent->shape.dims[named[i]];
    }
    for (int32_t axis = 0; axis < parent->shape.ndim; axis++) {
        if (!is_named[axis]) {
            TESS_TRY(add_axis(&r->mesh, parent->names[axis], parent->shape.dims[axis]));
            r->axes[r->axis_count++] = axis;
        } else if (!placed) {
            TESS_TRY(add_axis(&r->mesh, merged, size));
            for (int32_t i = 0; i < count; i++) r->axes[r->axis_count++] = named[i];
            placed = true;
        }
    }
    return TESS_OK;
}

tess_status tess_mesh_flatten(tess_mesh *mesh, const char *const *names, int32_t count,
                              const char *merged, tess_mesh **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    recipe r = {.mesh.parent = mesh};
    return build(mesh->group, describe_flattened(&r, names, count, merged), &r, out);
}

tess_mesh *tess_mesh_retain(tess_mesh *mesh) {
    if (mesh) mesh->references++;
    return mesh;
}

void tess_mesh_release(tess_mesh **handle) {
    if (!handle) return;
    for (tess_mesh *mesh = *handle; mesh && --mesh->references == 0;) {
        tess_mesh *parent = mesh->parent;
        free(mesh);
        mesh = parent;
    }
    *handle = NULL;
}

tess_context *tess_mesh_context(const tess_mesh *mesh) {
    return mesh->group->control.context;
}

tess_mesh *tess_mesh_parent(const tess_mesh *mesh) {
    return mesh->parent;
}

const tess_shape *tess_mesh_shape(const tess_mesh *mesh) {
    return &mesh->shape;
}

const int64_t *tess_mesh_coordinate(const tess_mesh *mesh) {
    return mesh->coordinate;
}

const char *tess_mesh_axis_name(const tess_mesh *mesh, int32_t axis) {
    return axis >= 0 && axis < mesh->shape.ndim ? mesh->names[axis] : NULL;
}

tess_status tess_mesh_find_axis(const tess_mesh *mesh, const char *name, int32_t *axis) {
    TESS_REQUIRE(mesh);
    TESS_REQUIRE(name);
    TESS_REQUIRE(axis);
    for (int32_t i = 0; i < mesh->shape.ndim; i++) {
        if (strcmp(mesh->names[i], name) != 0) continue;
        *axis = i;
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_NOT_FOUND, "mesh %s has no axis '%s'", format_axes(mesh).text, name);
}

tess_status tess_mesh_axis_group(const tess_mesh *mesh, const char *name, tess_group **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    int32_t axis;
    TESS_TRY(tess_mesh_find_axis(mesh, name, &axis));
    *out = mesh->axis_groups[axis];
    return TESS_OK;
}

tess_group *tess_mesh_group(const tess_mesh *mesh) {
    return mesh->group;
}
