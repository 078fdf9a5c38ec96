/* Running the four hooks of sharded state dicts. */
#include "dtensor/runtime/services.h"
#include "ext/extension.h"

#include <stdlib.h>

static int64_t tensor_bytes(const tess_tensor *tensor) {
    return tess_shape_numel(&tensor->shape) * (int64_t)tess_dtype_bytes(tensor->dtype);
}

void tess_shard_list_clear(tess_context *context, tess_shard_list *list) {
    for (int64_t i = 0; i < list->tensor.piece_count; i++) {
        tess_memory_free(context, list->pieces[i].data);
    }
    free(list->pieces);
    *list = (tess_shard_list){0};
}

tess_status tess_ext_add_shard(const tess_ext_call *call, const tess_box *box, tess_piece *shard) {
    TESS_REQUIRE(call);
    TESS_REQUIRE(box);
    TESS_REQUIRE(shard);
    tess_shard_list *list = ((const tess_ext_binding *)call)->shards;
    if (!list) return TESS_FAIL(TESS_ERR_STATE, "tess_ext_add_shard is only for chunk_tensor");
    *shard = (tess_piece){.box = *box};
    if (box->ndim == call->layout->shape.ndim && tess_box_numel(box) == 0) return TESS_OK;
    TESS_TRY(tess_ext_check_box(call->layout, box));

    int64_t numel = 1;
    for (int32_t d = box->ndim - 1; d >= 0; d--) {
        shard->box.stride[d] = numel;
        numel *= box->size[d];
    }
    shard->box.offset = 0;
    shard->box.replicas = (int32_t)tess_max(1, box->replicas);
    TESS_TRY(TESS_RESERVE(list->pieces, list->capacity, list->tensor.piece_count + 1));
    list->tensor.pieces = list->pieces;
    TESS_TRY(tess_memory_alloc(tess_mesh_context(call->mesh), TESS_MEMORY_DEVICE,
                               (size_t)numel * tess_dtype_bytes(list->tensor.dtype), &shard->data));
    list->pieces[list->tensor.piece_count++] = *shard;
    return TESS_OK;
}

static tess_status state_view(tess_ext_binding *binding, const tess_tensor *local, void **param) {
    return tess_ext_view(binding, TESS_VIEW_STATE, local->data, local->dtype, local->memory, param);
}

/* A hook knows only the replicas of its layout; hybrid sharding repeats all of them. */
static void count_hybrid_replicas(const tess_ext_call *call, tess_shard_list *list) {
    if (call->replicate_axis < 0) return;
    const int32_t copies = (int32_t)tess_mesh_shape(call->mesh)->dims[call->replicate_axis];
    const int32_t copy = (int32_t)tess_mesh_coordinate(call->mesh)[call->replicate_axis];
    for (int64_t i = 0; i < list->tensor.piece_count; i++) {
        tess_box *box = &list->pieces[i].box;
        box->replica += copy * box->replicas;
        box->replicas *= copies;
    }
}

tess_status tess_ext_chunk_tensor(tess_ext_binding *binding, const tess_tensor *local,
                                  tess_shard_list *out) {
    const tess_ext_hooks *hooks = &binding->extension->hooks;
    const tess_ext_layout *layout = binding->call.layout;
    void *param = NULL;
    *out = (tess_shard_list){.tensor = {.shape = layout->shape,
                                        .dtype = local->dtype,
                                        .parts = layout->parts,
                                        .part_count = layout->part_count,
                                        .part_dim = layout->part_dim}};
    TESS_TRY(state_view(binding, local, &param));
    binding->shards = out;
    const tess_status status = hooks->chunk_tensor(hooks->self, &binding->call, param, local);
    binding->shards = NULL;
    count_hybrid_replicas(&binding->call, out);
    if (status != TESS_OK) tess_shard_list_clear(tess_mesh_context(binding->call.mesh), out);
    return tess_ext_blame(binding, "chunk_tensor", status);
}

static tess_status check_chunk(const tess_ext_call *call, const tess_dtensor *chunk,
                               tess_dtype dtype) {
    if (!chunk) return TESS_FAIL(TESS_ERR_ARGUMENT, "it gave no DTensor");
    const tess_tensor *local = tess_dtensor_local(chunk);
    const tess_shape *shape = &tess_dtensor_layout(chunk)->shape;
    if (tess_dtensor_mesh(chunk) != call->mesh) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the DTensor is not on call->mesh");
    }
    if (!tess_shape_equal(shape, &call->layout->shape) || local->dtype != dtype) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the DTensor is %s %s; expected %s %s",
                         tess_dtype_name(local->dtype), tess_shape_format(shape).text,
                         tess_dtype_name(dtype), tess_shape_format(&call->layout->shape).text);
    }
    if (!local->data && tensor_bytes(local) > 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the DTensor has no storage");
    }
    return TESS_OK;
}

tess_status tess_ext_chunk_dtensor(tess_ext_binding *binding, const tess_tensor *local,
                                   tess_dtensor **out) {
    const tess_ext_hooks *hooks = &binding->extension->hooks;
    tess_dtensor *chunk = NULL;
    void *param = NULL;
    *out = NULL;
    TESS_TRY(
        tess_group_agree(tess_mesh_group(binding->call.mesh), state_view(binding, local, &param)));
    tess_status status = hooks->chunk_dtensor(hooks->self, &binding->call, param, local, &chunk);
    if (status == TESS_OK) status = check_chunk(&binding->call, chunk, local->dtype);
    status = tess_group_agree(tess_mesh_group(binding->call.mesh),
                              tess_ext_blame(binding, "chunk_dtensor", status));
    if (status != TESS_OK) tess_dtensor_release(&chunk);
    *out = chunk;
    return status;
}

static tess_status clear(const tess_ext_call *call, const tess_tensor *local) {
    return tess_op_fill(call->stream, local->data, TESS_U8, tensor_bytes(local), 0);
}

tess_status tess_ext_merge(const tess_ext_call *call, const tess_tensor *local,
                           tess_status status) {
    TESS_TRY(tess_group_agree(tess_mesh_group(call->mesh), status));
    /* One rank wrote each byte and the others left 0, so the largest is exact for every dtype,
     * where a sum of floats would lose -0 and the payload of a NaN. */
    return tess_group_all_reduce(call->group, call->stream, local->data, local->data,
                                 tensor_bytes(local), TESS_U8, TESS_MAX);
}

tess_status tess_ext_load_shards(tess_ext_binding *binding, const tess_sharded_tensor *shards,
                                 const tess_tensor *local) {
    const tess_ext_hooks *hooks = &binding->extension->hooks;
    const tess_ext_call *call = &binding->call;
    tess_status status = clear(call, local);
    if (status == TESS_OK) {
        status =
            tess_ext_blame(binding, "pre_load_state_dict_transform",
                           hooks->pre_load_state_dict_transform(hooks->self, call, shards, local));
    }
    return tess_ext_merge(call, local, status);
}

tess_status tess_ext_load_dtensor(tess_ext_binding *binding, tess_dtensor *chunk,
                                  const tess_tensor *local) {
    const tess_ext_hooks *hooks = &binding->extension->hooks;
    tess_group *everyone = tess_mesh_group(binding->call.mesh);
    TESS_TRY(tess_group_agree(everyone, clear(&binding->call, local)));
    const tess_status status = hooks->all_gather_dtensor(hooks->self, &binding->call, chunk, local);
    return tess_group_agree(everyone, tess_ext_blame(binding, "all_gather_dtensor", status));
}
