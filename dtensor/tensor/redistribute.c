/* The public calls that move a DTensor's values: their checks, and the one-off forms. */
#include "dtensor/tensor/program.h"

static tess_endpoint everywhere(const tess_dtensor *dtensor) {
    return (tess_endpoint){dtensor, TESS_EVERY_RANK};
}

static tess_status check_same_tensor(const tess_dtensor *from, const tess_dtensor *to) {
    if (!to) return TESS_FAIL(TESS_ERR_ARGUMENT, "the DTensor to redistribute to is NULL");
    if (tess_shape_equal(&from->layout.shape, &to->layout.shape) &&
        from->local.dtype == to->local.dtype) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_ARGUMENT, "cannot redistribute %s %s to %s %s",
                     tess_dtype_name(from->local.dtype),
                     tess_shape_format(&from->layout.shape).text, tess_dtype_name(to->local.dtype),
                     tess_shape_format(&to->layout.shape).text);
}

tess_status tess_redistribution_create(const tess_dtensor *from, const tess_dtensor *to,
                                       tess_redistribution **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(from);
    return tess_plan_create(from->mesh, check_same_tensor(from, to), everywhere(from),
                            everywhere(to), __func__, out);
}

static tess_status check_planned(const tess_dtensor *dtensor, uint64_t digest, tess_memory memory,
                                 const char *what) {
    if (dtensor->digest != digest || dtensor->local.memory != memory) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "%s differs in mesh, layout, dtype or memory from the one planned for",
                         what);
    }
    return tess_dtensor_check_storage(dtensor, what);
}

tess_status tess_redistribution_run(tess_redistribution *plan, tess_stream *stream,
                                    const tess_dtensor *from, tess_dtensor *to) {
    TESS_REQUIRE(plan);
    TESS_REQUIRE(stream);
    TESS_REQUIRE(from);
    TESS_REQUIRE(to);
    TESS_TRY(check_planned(from, plan->from_digest, plan->memory[TESS_BUFFER_SOURCE], "`from`"));
    TESS_TRY(check_planned(to, plan->to_digest, plan->memory[TESS_BUFFER_TARGET], "`to`"));
    const bool in_place = plan->may_alias && from->local.data == to->local.data;
    if (!in_place && tess_tensors_overlap(&from->local, &to->local)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the storage of `from` and `to` overlaps");
    }
    return tess_program_run(plan, stream, from->local.data, to->local.data);
}

static tess_status move_once(tess_mesh *mesh, tess_status prepared, tess_endpoint from,
                             tess_endpoint to, const char *what) {
    tess_stream *stream = tess_context_stream(tess_mesh_context(mesh));
    tess_redistribution *plan = NULL;
    TESS_TRY(tess_plan_create(mesh, prepared, from, to, what, &plan));
    if (prepared != TESS_OK) return prepared; /* for static analysis: planning has failed on it */
    tess_status status =
        tess_program_run(plan, stream, from.dtensor->local.data, to.dtensor->local.data);
    if (status == TESS_OK) status = tess_stream_sync(stream);
    tess_redistribution_release(&plan);
    return status;
}

tess_status tess_dtensor_redistribute(const tess_dtensor *dtensor, tess_mesh *mesh,
                                      const tess_layout *layout, tess_dtensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(dtensor);
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.memory = dtensor->local.memory);
    tess_dtensor *moved = NULL;
    tess_status status = tess_dtensor_check_storage(dtensor, "the tensor to redistribute");
    if (status == TESS_OK) {
        status = tess_dtensor_allocate(mesh ? mesh : dtensor->mesh, layout, dtensor->local.dtype,
                                       &opts, &moved);
    }
    if (status == TESS_OK) status = check_same_tensor(dtensor, moved);
    status = move_once(dtensor->mesh, status, everywhere(dtensor), everywhere(moved), __func__);
    if (status != TESS_OK) tess_dtensor_release(&moved);
    *out = moved;
    return status;
}

/* Wraps `whole` as a replicated DTensor, which has no storage on ranks other than `root`. */
static tess_status wrap_whole(const tess_dtensor *dtensor, int32_t root, const tess_tensor *whole,
                              tess_dtensor **out) {
    const tess_group *group = tess_mesh_group(dtensor->mesh);
    if (root < TESS_EVERY_RANK || root >= tess_group_size(group)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "root %d is not a position in a mesh of %d ranks", root,
                         tess_group_size(group));
    }
    TESS_TRY(tess_dtensor_check_storage(dtensor, "`dtensor`"));
    const tess_layout layout = {.shape = dtensor->layout.shape};
    const tess_dtype dtype = dtensor->local.dtype;
    if (root != TESS_EVERY_RANK && root != tess_group_rank(group)) {
        return tess_dtensor_create_meta(dtensor->mesh, &layout, dtype, NULL, out);
    }

    TESS_TRY(tess_tensor_check(whole, &layout.shape, "the whole tensor"));
    if (whole->dtype != dtype) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the whole tensor is %s, but the DTensor is %s",
                         tess_dtype_name(whole->dtype), tess_dtype_name(dtype));
    }
    if (tess_tensors_overlap(whole, &dtensor->local)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the whole tensor overlaps the DTensor's storage");
    }
    return tess_dtensor_from_local(dtensor->mesh, &layout, whole, NULL, out);
}

tess_status tess_dtensor_distribute(tess_dtensor *dtensor, int32_t root, const tess_tensor *whole) {
    TESS_REQUIRE(dtensor);
    tess_dtensor *wrapper = NULL;
    tess_status status = wrap_whole(dtensor, root, whole, &wrapper);
    status = move_once(dtensor->mesh, status, (tess_endpoint){wrapper, root}, everywhere(dtensor),
                       __func__);
    tess_dtensor_release(&wrapper);
    return status;
}

tess_status tess_dtensor_full_tensor(const tess_dtensor *dtensor, int32_t root,
                                     const tess_tensor *whole) {
    TESS_REQUIRE(dtensor);
    tess_dtensor *wrapper = NULL;
    tess_status status = wrap_whole(dtensor, root, whole, &wrapper);
    status = move_once(dtensor->mesh, status, everywhere(dtensor), (tess_endpoint){wrapper, root},
                       __func__);
    tess_dtensor_release(&wrapper);
    return status;
}
