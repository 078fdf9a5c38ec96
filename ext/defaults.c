/* What a missing slot does. Together these are the extension for plain tensors. */
#include "dtensor/tensor/tensor.h"
#include "ext/extension.h"

#include <tessera/ops.h>

static tess_status pre_flatten(void *self, const tess_ext_call *call, void *param,
                               tess_tensor *local, void **note) {
    (void)self;
    (void)call;
    (void)note;
    if (!param) return TESS_FAIL(TESS_ERR_ARGUMENT, "the parameter is NULL");
    if (tess_is_dtensor(param))
        return TESS_FAIL(
            TESS_ERR_ARGUMENT,
            "the parameter is a DTensor, not a tess_tensor; give the root, the unit or "
            "the parameter the extension tess_extension_dtensor()");
    *local = *(const tess_tensor *)param;
    return TESS_OK;
}

static tess_status post_unflatten(void *self, const tess_ext_call *call, tess_view_kind kind,
                                  tess_tensor *local, void **param) {
    (void)self;
    (void)call;
    (void)kind;
    *param = local;
    return TESS_OK;
}

static tess_status need_boxes(const tess_ext_call *call) {
    if (!call->layout->opaque) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "an opaque layout needs this hook to be its own");
}

tess_status tess_ext_default_chunk_tensor(void *self, const tess_ext_call *call, void *param,
                                          const tess_tensor *local) {
    (void)self;
    (void)param;
    TESS_TRY(need_boxes(call));
    const int64_t numel = tess_shape_numel(&local->shape);
    if (numel == 0) return TESS_OK;
    const int64_t rows = local->shape.ndim > 0 ? local->shape.dims[0] : 1;
    const tess_span mine =
        tess_chunk(rows, tess_group_size(call->group), tess_group_rank(call->group));
    const int64_t begin = mine.begin * (numel / rows);
    const int64_t end = mine.end * (numel / rows);

    for (int64_t i = 0; i < call->layout->box_count; i++) {
        const tess_box *box = &call->layout->boxes[i];
        tess_box slices[TESS_MAX_SLICE_BOXES];
        const int32_t count = tess_box_slice(box, begin, end, slices);
        for (int32_t j = 0; j < count; j++) {
            tess_piece shard;
            TESS_TRY(tess_ext_add_shard(call, &slices[j], &shard));
            TESS_TRY(tess_op_copy_box(call->stream, shard.data, local->dtype, &shard.box,
                                      local->data, local->dtype, box));
        }
    }
    return TESS_OK;
}

static tess_status chunk_dtensor(void *self, const tess_ext_call *call, void *param,
                                 const tess_tensor *local, tess_dtensor **chunk) {
    (void)self;
    (void)param;
    const tess_ext_layout *layout = call->layout;
    int64_t held = 0;
    for (int64_t i = 0; i < layout->box_count; i++) held += tess_box_numel(&layout->boxes[i]);
    tess_status status = need_boxes(call);
    if (status == TESS_OK && held != tess_shape_numel(&layout->shape)) {
        status = TESS_FAIL(TESS_ERR_UNSUPPORTED,
                           "the default serves whole parameters only; give the extension this "
                           "hook, or use the shard-list form");
    }
    /* One rank may hold all of a small parameter while the others hold nothing. */
    TESS_TRY(tess_group_agree(tess_mesh_group(call->mesh), status));
    const tess_layout whole = {.shape = layout->shape,
                               .parts = layout->parts,
                               .part_count = layout->part_count,
                               .part_dim = layout->part_dim};
    return tess_ext_chunk_rows(call, &whole, local, chunk);
}

tess_status tess_ext_default_pre_load(void *self, const tess_ext_call *call,
                                      const tess_sharded_tensor *shards, const tess_tensor *local) {
    (void)self;
    TESS_TRY(need_boxes(call));
    for (int64_t i = 0; i < shards->piece_count; i++) {
        const tess_piece *piece = &shards->pieces[i];
        for (int64_t j = 0; j < call->layout->box_count; j++) {
            TESS_TRY(tess_op_copy_box(call->stream, local->data, local->dtype,
                                      &call->layout->boxes[j], piece->data, shards->dtype,
                                      &piece->box));
        }
    }
    return TESS_OK;
}

tess_status tess_ext_default_all_gather(void *self, const tess_ext_call *call, tess_dtensor *chunk,
                                        const tess_tensor *local) {
    return tess_ext_merge(
        call, local, tess_ext_default_pre_load(self, call, tess_dtensor_sharded(chunk), local));
}

static void free_note(void *self, void *note) {
    (void)self;
    (void)note;
}

void tess_ext_default_destroy(void *self) {
    (void)self;
}

tess_extension *tess_extension_plain(void) {
    static const tess_extension plain = {
        TESS_BUILT_IN_HOOKS(.name = "plain", .pre_flatten_transform = pre_flatten,
                            .post_unflatten_transform = post_unflatten,
                            .chunk_tensor = tess_ext_default_chunk_tensor,
                            .chunk_dtensor = chunk_dtensor,
                            .pre_load_state_dict_transform = tess_ext_default_pre_load,
                            .all_gather_dtensor = tess_ext_default_all_gather,
                            .free_note = free_note, .destroy = tess_ext_default_destroy),
        .built_in = true};
    return (tess_extension *)&plain;
}
