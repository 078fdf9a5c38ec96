/* The extension for parameters that are DTensors. It works from each rank's real boxes, so splits
 * may be uneven or empty, and it never replaces the program's parameter, so FSDP's record of which
 * are frozen or tied stays true. */
#include "dtensor/tensor/tensor.h"
#include "ext/extension.h"

#include <stdlib.h>

typedef struct view {
    tess_view_kind kind;
    tess_dtensor *dtensor;
} view;

typedef struct dtensor_note {
    tess_dtensor *model; /* like the program's parameter, without storage */
    tess_layout layout;  /* its placements on the unit's mesh */
    /* One for each kind, dtype and memory seen, so that a view never moves. */
    view *views;
    size_t view_count, view_capacity;
} dtensor_note;

static tess_group *axis_group(const tess_mesh *mesh, int32_t axis) {
    tess_group *group = NULL;
    return tess_mesh_axis_group(mesh, tess_mesh_axis_name(mesh, axis), &group) == TESS_OK ? group
                                                                                          : NULL;
}

/* The axis of the unit's mesh that has the same ranks as `axis` of `own`, or -1. */
static int32_t match_axis(const tess_ext_call *call, const tess_mesh *own, int32_t axis) {
    for (int32_t found = 0; found < tess_mesh_shape(call->mesh)->ndim; found++) {
        if (axis_group(call->mesh, found) == axis_group(own, axis)) return found;
    }
    return -1;
}

/* How many axes of the DTensor's own mesh cut before `axis`. */
static int32_t cuts_before(const tess_layout *layout, int32_t axes, int32_t axis) {
    int32_t count = 0;
    for (int32_t other = 0; other < axes; other++) {
        const int32_t order = layout->placements[other].order;
        count += order < layout->placements[axis].order ||
                 (order == layout->placements[axis].order && other < axis);
    }
    return count;
}

/* Restates the DTensor's placements for the unit's mesh, whose other axes replicate it. */
static tess_status lift_layout(const tess_ext_call *call, const tess_dtensor *dtensor,
                               tess_layout *lifted) {
    const tess_mesh *own = tess_dtensor_mesh(dtensor);
    const tess_layout *layout = tess_dtensor_layout(dtensor);
    const tess_shape *own_shape = tess_mesh_shape(own);
    tess_shape unnamed = *tess_mesh_shape(call->mesh);
    *lifted = (tess_layout){.shape = layout->shape,
                            .parts = layout->parts,
                            .part_count = layout->part_count,
                            .part_dim = layout->part_dim};

    for (int32_t axis = 0; axis < own_shape->ndim; axis++) {
        const char *name = tess_mesh_axis_name(own, axis);
        const tess_placement *placement = &layout->placements[axis];
        if (placement->kind == TESS_PLACE_PARTIAL) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "the DTensor is Partial on axis \"%s\"", name);
        }
        if (own_shape->dims[axis] == 1) continue;
        const int32_t found = match_axis(call, own, axis);
        if (found < 0) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "the DTensor's axis \"%s\" is not an axis of the unit's mesh; give "
                             "FSDP the whole mesh, not a slice",
                             name);
        }
        unnamed.dims[found] = 1;
        if (placement->kind == TESS_PLACE_REPLICATE) continue;
        if (found == call->shard_axis || found == call->replicate_axis) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "the DTensor is already cut on FSDP's axis \"%s\"",
                             name);
        }
        lifted->placements[found] = *placement;
        lifted->placements[found].order = cuts_before(layout, (int32_t)own_shape->ndim, axis);
    }

    unnamed.dims[call->shard_axis] = 1;
    if (call->replicate_axis >= 0) unnamed.dims[call->replicate_axis] = 1;
    ((tess_ext_binding *)call)->assumes_replicas = tess_shape_numel(&unnamed) > 1;
    if (tess_dtensor_has_partial_grads(dtensor) && tess_shape_numel(&unnamed) > 1) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "a DTensor with partial gradients must lie on all axes but FSDP's");
    }
    return TESS_OK;
}

static tess_status make_like(const tess_dtensor *model, tess_dtype dtype, tess_memory memory,
                             tess_dtensor **out) {
    const tess_dtensor_opts opts =
        TESS_DTENSOR_OPTS(.memory = memory, .partial_grads = tess_dtensor_has_partial_grads(model));
    TESS_TRY(tess_dtensor_create_meta(model->mesh, &model->layout, dtype, &opts, out));
    (*out)->transposed = model->transposed;
    return TESS_OK;
}

static void free_note(void *self, void *opaque) {
    (void)self;
    dtensor_note *note = opaque;
    for (size_t i = 0; i < note->view_count; i++) tess_dtensor_release(&note->views[i].dtensor);
    tess_dtensor_release(&note->model);
    free(note->views);
    free(note);
}

static tess_status pre_flatten(void *self, const tess_ext_call *call, void *param,
                               tess_tensor *local, void **out) {
    const tess_dtensor *dtensor = param;
    dtensor_note *note = NULL;
    tess_status status = TESS_OK;
    if (!dtensor) return TESS_FAIL(TESS_ERR_ARGUMENT, "the parameter is NULL");
    if (!tess_is_dtensor(param))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the parameter is not a DTensor; a tess_tensor needs "
                                            "the extension tess_extension_plain()");
    *local = *tess_dtensor_local(dtensor);

    TESS_TRY(TESS_NEW(note, 1));
    TESS_TRY_GOTO(make_like(dtensor, local->dtype, local->memory, &note->model));
    TESS_TRY_GOTO(lift_layout(call, note->model, &note->layout));
    TESS_TRY_GOTO(
        tess_ext_set_placements(call, &note->layout, tess_dtensor_has_partial_grads(dtensor)));
    *out = note;
cleanup:
    if (status != TESS_OK) free_note(self, note);
    return status;
}

static tess_status find_view(dtensor_note *note, tess_view_kind kind, const tess_tensor *local,
                             tess_dtensor **out) {
    for (size_t i = 0; i < note->view_count; i++) {
        const tess_tensor *seen = tess_dtensor_local(note->views[i].dtensor);
        *out = note->views[i].dtensor;
        if (note->views[i].kind == kind && seen->dtype == local->dtype &&
            seen->memory == local->memory) {
            return TESS_OK;
        }
    }
    TESS_TRY(TESS_RESERVE(note->views, note->view_capacity, note->view_count + 1));
    TESS_TRY(make_like(note->model, local->dtype, local->memory, out));
    note->views[note->view_count++] = (view){kind, *out};
    return TESS_OK;
}

static tess_status post_unflatten(void *self, const tess_ext_call *call, tess_view_kind kind,
                                  tess_tensor *local, void **param) {
    (void)self;
    tess_dtensor *dtensor = NULL;
    TESS_TRY(find_view(call->note, kind, local, &dtensor));
    *param = dtensor;
    return tess_dtensor_bind(dtensor, local->data);
}

static tess_status chunk_dtensor(void *self, const tess_ext_call *call, void *param,
                                 const tess_tensor *local, tess_dtensor **chunk) {
    (void)self;
    (void)param;
    const dtensor_note *note = call->note;
    return tess_ext_chunk_rows(call, &note->layout, local, chunk);
}

tess_extension *tess_extension_dtensor(void) {
    static const tess_extension extension = {
        TESS_BUILT_IN_HOOKS(.name = "DTensor", .pre_flatten_transform = pre_flatten,
                            .post_unflatten_transform = post_unflatten,
                            .chunk_tensor = tess_ext_default_chunk_tensor,
                            .chunk_dtensor = chunk_dtensor,
                            .pre_load_state_dict_transform = tess_ext_default_pre_load,
                            .all_gather_dtensor = tess_ext_default_all_gather,
                            .free_note = free_note, .destroy = tess_ext_default_destroy),
        .built_in = true, .frees_notes = true};
    return (tess_extension *)&extension;
}
