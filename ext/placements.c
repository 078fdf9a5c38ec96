/* From mesh placements to an extension's layout and chunks. Plain tensors and DTensors share it. */
#include "dtensor/core/util.h"
#include "ext/extension.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/ops.h>

/* The ranks that have the caller's place on FSDP's axes, as a mesh in which those axes are 1 long.
 */
typedef struct peers {
    const tess_ext_call *call;
    tess_shape shape;
    int64_t count;
} peers;

static bool is_fsdp_axis(const tess_ext_call *call, int64_t axis) {
    return axis == call->shard_axis || axis == call->replicate_axis;
}

static peers find_peers(const tess_ext_call *call) {
    peers all = {call, *tess_mesh_shape(call->mesh), 0};
    for (int64_t axis = 0; axis < all.shape.ndim; axis++) {
        if (is_fsdp_axis(call, axis)) all.shape.dims[axis] = 1;
    }
    all.count = tess_shape_numel(&all.shape);
    return all;
}

/* Gives peer number `index` its coordinate among the peers, and returns its context rank. */
static int32_t locate_peer(const peers *all, int64_t index, int64_t *coordinate) {
    const tess_mesh *mesh = all->call->mesh;
    int64_t position = 0;
    int64_t stride = 1;
    for (int64_t axis = all->shape.ndim - 1; axis >= 0; axis--) {
        coordinate[axis] = index % all->shape.dims[axis];
        index /= all->shape.dims[axis];
        position += stride * (is_fsdp_axis(all->call, axis) ? tess_mesh_coordinate(mesh)[axis]
                                                            : coordinate[axis]);
        stride *= tess_mesh_shape(mesh)->dims[axis];
    }
    return tess_group_ranks(tess_mesh_group(mesh))[position];
}

static bool holds(const tess_box *boxes, int32_t count, const tess_box *box) {
    const size_t bytes = (size_t)box->ndim * sizeof box->start[0];
    for (int32_t i = 0; i < count; i++) {
        if (memcmp(boxes[i].start, box->start, bytes) == 0 &&
            memcmp(boxes[i].size, box->size, bytes) == 0) {
            return true;
        }
    }
    return false;
}

/* Lists the peers that hold all of the caller's replicated boxes, and numbers those boxes by it. */
static tess_status find_replicas(const peers *all, const tess_layout *layout, tess_box *mine,
                                 int32_t mine_count, int32_t *ranks, int32_t *count) {
    const int32_t rank = tess_context_rank(tess_mesh_context(all->call->mesh));
    int32_t position = 0;
    bool replicated = false;
    *count = 0;
    for (int32_t i = 0; i < mine_count; i++) replicated |= mine[i].replicas > 1;
    for (int64_t index = 0; replicated && index < all->count; index++) {
        int64_t coordinate[TESS_MAX_AXES];
        tess_box theirs[TESS_MAX_PARTS];
        int32_t their_count = 0;
        const int32_t peer = locate_peer(all, index, coordinate);
        TESS_TRY(tess_layout_shard(layout, &all->shape, coordinate, NULL, theirs, &their_count));
        bool alike = true;
        for (int32_t i = 0; i < mine_count; i++) {
            alike &= mine[i].replicas <= 1 || holds(theirs, their_count, &mine[i]);
        }
        if (peer == rank) position = *count;
        if (alike) ranks[(*count)++] = peer;
    }
    for (int32_t i = 0; i < mine_count; i++) {
        if (mine[i].replicas <= 1) continue;
        if (mine[i].replicas != *count) {
            return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                             "its parts are replicated over different groups of ranks");
        }
        mine[i].replica = position;
    }
    return TESS_OK;
}

tess_status tess_ext_set_placements(const tess_ext_call *call, const tess_layout *layout,
                                    bool partial_gradients) {
    const peers all = find_peers(call);
    int64_t coordinate[TESS_MAX_AXES] = {0};
    tess_box boxes[TESS_MAX_PARTS];
    int32_t box_count = 0;
    int32_t *ranks = NULL;
    for (int64_t axis = 0; axis < all.shape.ndim; axis++) {
        if (!is_fsdp_axis(call, axis)) coordinate[axis] = tess_mesh_coordinate(call->mesh)[axis];
    }
    TESS_TRY(tess_layout_shard(layout, &all.shape, coordinate, NULL, boxes, &box_count));
    TESS_TRY(TESS_NEW(ranks, all.count));

    tess_ext_layout result =
        TESS_EXT_LAYOUT(.shape = layout->shape, .parts = layout->parts,
                        .part_count = layout->part_count, .part_dim = layout->part_dim,
                        .boxes = boxes, .box_count = box_count, .replica_ranks = ranks,
                        .partial_gradients = partial_gradients);
    tess_status status =
        find_replicas(&all, layout, boxes, box_count, ranks, &result.replica_count);
    if (status == TESS_OK) status = tess_ext_set_layout(call, &result);
    free(ranks);
    return status;
}

tess_status tess_ext_chunk_rows(const tess_ext_call *call, const tess_layout *layout,
                                const tess_tensor *local, tess_dtensor **chunk) {
    tess_layout cut = *layout;
    if (cut.shape.ndim > 0) {
        cut.placements[call->shard_axis] = (tess_placement)TESS_SHARD_ORDERED(0, TESS_MAX_AXES);
    }
    TESS_TRY(tess_dtensor_create(call->mesh, &cut, local->dtype, NULL, chunk));

    const tess_sharded_tensor *shards = tess_dtensor_sharded(*chunk);
    tess_status status = TESS_OK;
    for (int64_t i = 0; i < shards->piece_count; i++) {
        const tess_piece *piece = &shards->pieces[i];
        for (int64_t j = 0; j < call->layout->box_count; j++) {
            TESS_TRY_GOTO(tess_op_copy_box(call->stream, piece->data, local->dtype, &piece->box,
                                           local->data, local->dtype, &call->layout->boxes[j]));
        }
    }
cleanup:
    if (status != TESS_OK) tess_dtensor_release(chunk);
    return status;
}
