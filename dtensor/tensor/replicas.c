/* The ranks that replicate a DTensor's boxes, and sums of gradients over them. */
#include "dtensor/runtime/runtime.h"
#include "dtensor/tensor/shards.h"
#include "dtensor/tensor/tensor.h"

static const tess_box *box_of_part(tess_shard shard, int32_t part) {
    for (int32_t i = 0; i < shard.count; i++) {
        if (shard.boxes[i].part == part) return &shard.boxes[i];
    }
    return NULL;
}

/* The first position that holds the caller's box of `part`; the caller's own if that is empty. */
static tess_status find_first_replica(const tess_dtensor *dtensor, const tess_shards *shards,
                                      int32_t part, int32_t *first) {
    const tess_shape *mesh = tess_mesh_shape(dtensor->mesh);
    const tess_axes partial = tess_axes_placed(&dtensor->layout, mesh, TESS_PLACE_PARTIAL);
    const int32_t me = tess_group_rank(tess_mesh_group(dtensor->mesh));
    const tess_box *mine = box_of_part(tess_shards_at(shards, me), part);
    *first = me;
    for (int32_t rank = 0; mine && rank < shards->count; rank++) {
        if (tess_axes_index(mesh, partial, rank) != tess_axes_index(mesh, partial, me)) continue;
        const tess_box *theirs = box_of_part(tess_shards_at(shards, rank), part);
        tess_box shared;
        if (!theirs || !tess_box_intersect(mine, theirs, &shared, NULL)) continue;
        const int64_t numel = tess_box_numel(&shared);
        if (numel != tess_box_numel(mine) || numel != tess_box_numel(theirs)) {
            return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                             "the replicas of part %d are cut in different places at mesh "
                             "positions %d and %d",
                             part, me, rank);
        }
        if (rank < *first) *first = rank;
    }
    return TESS_OK;
}

tess_status tess_dtensor_replica_group(tess_dtensor *dtensor, int32_t part, tess_group **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(dtensor);
    const int64_t part_count = tess_max(1, dtensor->layout.part_count);
    const bool exists = part >= 0 && part < part_count;
    if (exists && dtensor->replica_groups[part]) {
        *out = dtensor->replica_groups[part];
        return TESS_OK;
    }

    tess_shards shards = {0};
    int32_t first = 0;
    tess_status status =
        exists ? tess_shards_add_mesh(&shards, &dtensor->layout, tess_mesh_shape(dtensor->mesh))
               : TESS_FAIL(TESS_ERR_ARGUMENT, "there is no part %d in a DTensor of %" PRId64, part,
                           part_count);
    if (status == TESS_OK) status = find_first_replica(dtensor, &shards, part, &first);
    tess_shards_free(&shards);

    tess_group *all = tess_mesh_group(dtensor->mesh);
    const uint64_t digest = tess_digest_int(dtensor->digest, part);
    TESS_TRY(tess_control_agree(&all->control, status, digest, __func__));
    TESS_TRY(tess_group_split(all, first, out));
    dtensor->replica_groups[part] = *out;
    return TESS_OK;
}

/* Sums a box in place, as one contiguous run for each index of the dimensions before `part_dim`.
 * Replicas agree on those runs even where their local tensors differ in other parts. */
static tess_status sum_box(tess_group *group, tess_stream *stream, const tess_box *box,
                           int32_t part_dim, const tess_tensor *grad) {
    int64_t runs = 1;
    for (int d = 0; d < part_dim; d++) runs *= box->size[d];
    const int64_t stride = part_dim > 0 ? box->stride[part_dim - 1] : 0;
    const int64_t numel = tess_box_numel(box) / runs;

    tess_collective batch[64];
    for (int64_t run = 0; run < runs;) {
        int32_t count = 0;
        for (; run < runs && count < (int32_t)TESS_COUNT_OF(batch); run++) {
            void *data = tess_element(grad->data, grad->dtype, box->offset + run * stride);
            batch[count++] =
                (tess_collective){TESS_ALL_REDUCE, grad->dtype, TESS_SUM, 0, data, data, numel};
        }
        TESS_TRY(tess_group_run(group, stream, batch, count));
    }
    return TESS_OK;
}

tess_status tess_dtensor_sum_partial_grad(tess_dtensor *param, tess_stream *stream,
                                          const tess_tensor *grad) {
    TESS_REQUIRE(param);
    TESS_REQUIRE(stream);
    if (!param->partial_grads) return TESS_OK;
    for (int32_t part = 0; part < tess_max(1, param->layout.part_count); part++) {
        tess_group *group = NULL;
        TESS_TRY(tess_dtensor_replica_group(param, part, &group));
    }
    TESS_TRY(tess_tensor_check(grad, &param->local.shape, "the gradient"));
    if (!tess_device_reaches(stream->context, grad->memory)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the gradient is not in device memory");
    }
    for (int64_t i = 0; i < param->sharded.piece_count; i++) {
        const tess_box *box = &param->pieces[i].box;
        if (box->replicas <= 1) continue;
        TESS_TRY(
            sum_box(param->replica_groups[box->part], stream, box, param->layout.part_dim, grad));
    }
    return TESS_OK;
}
