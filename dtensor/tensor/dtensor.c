/* Making, binding and freeing DTensors. */
#include "dtensor/runtime/runtime.h"
#include "dtensor/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

tess_status tess_tensor_check(const tess_tensor *tensor, const tess_shape *shape,
                              const char *what) {
    if (!tensor) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is NULL", what);
    int64_t numel = 0;
    TESS_TRY(tess_dtype_check(tensor->dtype, what));
    TESS_TRY(tess_shape_check(&tensor->shape, what, &numel));
    if (!tess_shape_equal(&tensor->shape, shape)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s has shape %s, expected %s", what,
                         tess_shape_format(&tensor->shape).text, tess_shape_format(shape).text);
    }
    if (numel > 0 && !tensor->data) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s has no data", what);
    return TESS_OK;
}

bool tess_tensors_overlap(const tess_tensor *a, const tess_tensor *b) {
    const uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    const size_t a_bytes = tess_tensor_bytes(a), b_bytes = tess_tensor_bytes(b);
    return a->data && b->data && a_bytes > 0 && b_bytes > 0 && a_start < b_start + b_bytes &&
           b_start < a_start + a_bytes;
}

tess_status tess_dtensor_check_storage(const tess_dtensor *dtensor, const char *what) {
    if (dtensor->local.data || dtensor->sharded.piece_count == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_STATE, "%s is a DTensor without storage", what);
}

static tess_status check_reductions(const tess_layout *layout, const tess_mesh *mesh,
                                    tess_dtype dtype) {
    for (int32_t axis = 0; axis < tess_mesh_shape(mesh)->ndim; axis++) {
        const tess_placement *placement = &layout->placements[axis];
        if (placement->kind != TESS_PLACE_PARTIAL) continue;
        const char *fault = NULL;
        if (dtype == TESS_F8_E4M3 || dtype == TESS_F8_E5M2) {
            fault = "is for storage only";
        } else if (placement->op == TESS_AVG && !tess_dtype_is_float(dtype)) {
            fault = "cannot be averaged";
        } else if (placement->op == TESS_SUM && dtype == TESS_BOOL) {
            fault = "cannot be summed";
        }
        if (fault) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "the placement on axis \"%s\" is Partial, but %s %s",
                             tess_mesh_axis_name(mesh, axis), tess_dtype_name(dtype), fault);
        }
    }
    return TESS_OK;
}

/* Drops the fields that a placement's kind ignores, so that equal meanings have equal digests. */
static tess_placement normal_placement(tess_placement placement, int64_t ndim) {
    tess_placement normal = {.kind = placement.kind};
    if (placement.kind == TESS_PLACE_PARTIAL) normal.op = placement.op;
    if (placement.kind == TESS_PLACE_SHARD_PARTS) normal.order = placement.order;
    if (placement.kind == TESS_PLACE_SHARD) {
        normal.dim = placement.dim < 0 ? placement.dim + (int32_t)ndim : placement.dim;
        normal.order = placement.order;
        normal.granule = placement.granule == 1 ? 0 : placement.granule;
    }
    return normal;
}

static tess_status copy_layout(tess_dtensor *dtensor, const tess_layout *layout) {
    tess_layout *copy = &dtensor->layout;
    const int64_t ndim = layout->shape.ndim;
    copy->shape.ndim = ndim;
    memcpy(copy->shape.dims, layout->shape.dims, (size_t)ndim * sizeof(int64_t));
    for (int axis = 0; axis < tess_mesh_shape(dtensor->mesh)->ndim; axis++) {
        copy->placements[axis] = normal_placement(layout->placements[axis], ndim);
    }
    if (layout->part_count == 0) return TESS_OK;

    TESS_TRY(TESS_NEW(dtensor->parts, layout->part_count));
    copy->parts = dtensor->parts;
    copy->part_count = layout->part_count;
    copy->part_dim = layout->part_dim < 0 ? layout->part_dim + (int32_t)ndim : layout->part_dim;
    for (int32_t i = 0; i < layout->part_count; i++) {
        char *name = NULL;
        TESS_TRY(tess_string_copy(layout->parts[i].name, &name));
        dtensor->parts[i] = layout->parts[i];
        dtensor->parts[i].name = name;
    }
    return TESS_OK;
}

/* Part names are left out: they do not decide where elements lie. */
static uint64_t digest_of(const tess_dtensor *dtensor) {
    const tess_layout *layout = &dtensor->layout;
    const tess_group *group = tess_mesh_group(dtensor->mesh);
    uint64_t digest = tess_digest_shape(0, tess_mesh_shape(dtensor->mesh));
    digest = tess_digest_bytes(digest, tess_group_ranks(group),
                               (size_t)tess_group_size(group) * sizeof(int32_t));
    digest = tess_digest_shape(digest, &layout->shape);
    digest = tess_digest_bytes(digest, layout->placements, sizeof layout->placements);
    digest = tess_digest_int(digest, layout->part_dim);
    for (int32_t i = 0; i < layout->part_count; i++) {
        const tess_part *part = &layout->parts[i];
        const int64_t fields[] = {part->size, tess_max(part->granule, 1), part->groups,
                                  part->replicate != 0};
        digest = tess_digest_bytes(digest, fields, sizeof fields);
    }
    return tess_digest_int(digest, dtensor->local.dtype);
}

static tess_status find_shard(tess_dtensor *dtensor) {
    const tess_layout *layout = &dtensor->layout;
    const int64_t room = tess_max(1, layout->part_count);
    tess_box boxes[TESS_MAX_PARTS];
    int32_t count = 0;
    TESS_TRY(tess_layout_shard(layout, tess_mesh_shape(dtensor->mesh),
                               tess_mesh_coordinate(dtensor->mesh), &dtensor->local.shape, boxes,
                               &count));
    TESS_TRY(TESS_NEW(dtensor->pieces, room));
    TESS_TRY(TESS_NEW(dtensor->replica_groups, room));
    for (int32_t i = 0; i < count; i++) dtensor->pieces[i].box = boxes[i];
    dtensor->sharded = (tess_sharded_tensor){.shape = layout->shape,
                                             .dtype = dtensor->local.dtype,
                                             .memory = dtensor->local.memory,
                                             .parts = layout->parts,
                                             .part_count = layout->part_count,
                                             .part_dim = layout->part_dim,
                                             .pieces = dtensor->pieces,
                                             .piece_count = count};
    return TESS_OK;
}

static void point_at(tess_dtensor *dtensor, void *data) {
    dtensor->local.data = data;
    for (int64_t i = 0; i < dtensor->sharded.piece_count; i++) dtensor->pieces[i].data = data;
}

tess_status tess_dtensor_create_meta(tess_mesh *mesh, const tess_layout *layout, tess_dtype dtype,
                                     const tess_dtensor_opts *opts, tess_dtensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    TESS_REQUIRE(layout);
    tess_dtensor_opts options;
    TESS_TRY(TESS_IMPORT(tess_dtensor_opts, &options, opts));
    if ((unsigned)options.memory > TESS_MEMORY_PINNED) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is not a kind of memory", (int)options.memory);
    }
    TESS_TRY(tess_dtype_check(dtype, "the DTensor"));
    TESS_TRY(tess_layout_check(layout, tess_mesh_shape(mesh)));
    TESS_TRY(check_reductions(layout, mesh, dtype));

    tess_status status = TESS_OK;
    tess_dtensor *dtensor = NULL;
    TESS_TRY(TESS_NEW(dtensor, 1));
    dtensor->tag = TESS_DTENSOR_TAG;
    dtensor->references = 1;
    dtensor->mesh = tess_mesh_retain(mesh);
    dtensor->local.dtype = dtype;
    dtensor->local.memory = options.memory;
    dtensor->partial_grads = options.partial_grads != 0;
    TESS_TRY_GOTO(copy_layout(dtensor, layout));
    TESS_TRY_GOTO(find_shard(dtensor));
    dtensor->digest = digest_of(dtensor);
    *out = dtensor;
    return TESS_OK;
cleanup:
    tess_dtensor_release(&dtensor);
    return status;
}

tess_status tess_dtensor_allocate(tess_mesh *mesh, const tess_layout *layout, tess_dtype dtype,
                                  const tess_dtensor_opts *opts, tess_dtensor **out) {
    TESS_TRY(tess_dtensor_create_meta(mesh, layout, dtype, opts, out));
    tess_dtensor *dtensor = *out;
    void *data = NULL;
    const tess_status status = tess_memory_alloc(tess_mesh_context(mesh), dtensor->local.memory,
                                                 tess_tensor_bytes(&dtensor->local), &data);
    if (status != TESS_OK) {
        tess_dtensor_release(out);
        tess_error_wrap(status, "a DTensor of shape %s", tess_shape_format(&layout->shape).text);
        return status;
    }
    dtensor->owns_storage = true;
    point_at(dtensor, data);
    return TESS_OK;
}

static tess_status zero_storage(const tess_dtensor *dtensor) {
    const tess_tensor *local = &dtensor->local;
    if (!local->data) return TESS_OK;
    if (local->memory != TESS_MEMORY_DEVICE) {
        memset(local->data, 0, tess_tensor_bytes(local));
        return TESS_OK;
    }
    return tess_op_fill(tess_context_stream(tess_mesh_context(dtensor->mesh)), local->data,
                        local->dtype, tess_shape_numel(&local->shape), 0);
}

tess_status tess_dtensor_create(tess_mesh *mesh, const tess_layout *layout, tess_dtype dtype,
                                const tess_dtensor_opts *opts, tess_dtensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    tess_status status = tess_dtensor_allocate(mesh, layout, dtype, opts, out);
    if (status == TESS_OK) status = zero_storage(*out);
    const uint64_t digest = *out ? tess_digest_int((*out)->digest, (*out)->partial_grads) : 0;
    status = tess_control_agree(&tess_mesh_group(mesh)->control, status, digest, __func__);
    if (status != TESS_OK) tess_dtensor_release(out);
    return status;
}

static tess_status check_alignment(const tess_dtensor *dtensor, const void *data) {
    const tess_dtype dtype = dtensor->local.dtype;
    if ((uintptr_t)data % tess_dtype_bytes(dtype) == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "the address %p is not aligned for %s elements", data,
                     tess_dtype_name(dtype));
}

tess_status tess_dtensor_from_local(tess_mesh *mesh, const tess_layout *layout,
                                    const tess_tensor *local, const tess_dtensor_opts *opts,
                                    tess_dtensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(local);
    TESS_TRY(tess_shape_check(&local->shape, "the local tensor", NULL));
    tess_dtensor_opts options;
    TESS_TRY(TESS_IMPORT(tess_dtensor_opts, &options, opts));
    options.struct_size = sizeof options;
    options.memory = local->memory;
    TESS_TRY(tess_dtensor_create_meta(mesh, layout, local->dtype, &options, out));

    const tess_shape *expected = &(*out)->local.shape;
    const tess_status status =
        tess_shape_equal(&local->shape, expected)
            ? tess_dtensor_bind(*out, local->data)
            : TESS_FAIL(TESS_ERR_ARGUMENT,
                        "the local tensor has shape %s, but this rank's shard of %s is %s",
                        tess_shape_format(&local->shape).text,
                        tess_shape_format(&layout->shape).text, tess_shape_format(expected).text);
    if (status != TESS_OK) tess_dtensor_release(out);
    return status;
}

tess_status tess_dtensor_bind(tess_dtensor *dtensor, void *data) {
    TESS_REQUIRE(dtensor);
    if (dtensor->owns_storage || dtensor->lender) {
        return TESS_FAIL(TESS_ERR_STATE, "a DTensor that owns its storage cannot be bound");
    }
    TESS_TRY(check_alignment(dtensor, data));
    point_at(dtensor, data);
    return TESS_OK;
}

tess_status tess_dtensor_bind_absmax(tess_dtensor *dtensor, const float *absmax) {
    TESS_REQUIRE(dtensor);
    if (dtensor->local.dtype != TESS_F8_E4M3) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "only an e4m3 DTensor has a scale, and this one is %s",
                         tess_dtype_name(dtensor->local.dtype));
    }
    dtensor->absmax = absmax;
    return TESS_OK;
}

tess_dtensor *tess_dtensor_retain(tess_dtensor *dtensor) {
    if (dtensor) dtensor->references++;
    return dtensor;
}

static void destroy(tess_dtensor *dtensor) {
    tess_context *context = tess_mesh_context(dtensor->mesh);
    if (dtensor->owns_storage) tess_memory_free(context, dtensor->local.data);
    if (dtensor->lender) {
        (void)tess_context_sync(context); /* a failure stays with the context */
        dtensor->free_lender(dtensor->lender);
    }
    for (int32_t i = 0; i < dtensor->layout.part_count; i++) free((char *)dtensor->parts[i].name);
    free(dtensor->parts);
    free(dtensor->pieces);
    free(dtensor->replica_groups);
    tess_mesh_release(&dtensor->mesh);
    free(dtensor);
}

void tess_dtensor_release(tess_dtensor **dtensor) {
    if (!dtensor || !*dtensor) return;
    if (--(*dtensor)->references == 0) destroy(*dtensor);
    *dtensor = NULL;
}

tess_mesh *tess_dtensor_mesh(const tess_dtensor *dtensor) {
    return dtensor->mesh;
}

const tess_layout *tess_dtensor_layout(const tess_dtensor *dtensor) {
    return &dtensor->layout;
}

const tess_tensor *tess_dtensor_local(const tess_dtensor *dtensor) {
    return &dtensor->local;
}

const tess_sharded_tensor *tess_dtensor_sharded(const tess_dtensor *dtensor) {
    return &dtensor->sharded;
}

bool tess_dtensor_has_partial_grads(const tess_dtensor *dtensor) {
    return dtensor->partial_grads;
}
