/* The storage is a box, so this extension says where the box lies and leaves the saving and loading
 * of shard lists to the defaults. */
#include "megatron.h"

#include <stdlib.h>
#include <tessera/ops.h>

typedef struct megatron_note {
    tess_layout layout;       /* on the unit's mesh */
    megatron_weight views[3]; /* one for each tess_view_kind */
} megatron_note;

/* This rank's box of a tensor of `shape`, and in *local the shape of its buffer. */
static tess_box find_box(const tess_group *tp, const tess_shape *shape, int32_t dim,
                         tess_shape *local) {
    const int64_t ranks = tess_group_size(tp), rank = tess_group_rank(tp);
    *local = *shape;
    if (dim == MEGATRON_REPLICATED) {
        tess_box box = tess_box_whole(local);
        box.replicas = (int32_t)ranks;
        box.replica = (int32_t)rank;
        return box;
    }
    const int64_t size = shape->dims[dim], chunk = (size + ranks - 1) / ranks;
    const int64_t begin = rank * chunk < size ? rank * chunk : size;
    local->dims[dim] = size - begin < chunk ? size - begin : chunk;
    tess_box box = tess_box_whole(local);
    box.start[dim] = begin;
    return box;
}

megatron_weight megatron_partition(const tess_group *tp, const tess_shape *shape,
                                   int32_t partition_dim) {
    megatron_weight weight = {.local = {.dtype = TESS_F32}, .partition_dim = partition_dim};
    if (partition_dim != MEGATRON_REPLICATED) weight.full_size = shape->dims[partition_dim];
    find_box(tp, shape, partition_dim, &weight.local.shape);
    return weight;
}

static tess_status describe(const tess_ext_call *call, const megatron_weight *weight,
                            tess_layout *placements) {
    const int32_t dim = weight->partition_dim;
    tess_group *tp;
    int32_t axis;
    tess_status status = tess_mesh_find_axis(call->mesh, "tp", &axis);
    if (status == TESS_OK) status = tess_mesh_axis_group(call->mesh, "tp", &tp);
    if (status != TESS_OK) return status;

    *placements = (tess_layout){.shape = weight->local.shape};
    if (dim != MEGATRON_REPLICATED) {
        placements->shape.dims[dim] = weight->full_size;
        placements->placements[axis] = (tess_placement)TESS_SHARD(dim);
    }
    tess_shape local;
    const tess_box box = find_box(tp, &placements->shape, dim, &local);
    if (!tess_shape_equal(&local, &weight->local.shape)) {
        return tess_error_set(TESS_ERR_ARGUMENT, "this rank's buffer is %s; expected %s",
                              tess_shape_format(&weight->local.shape).text,
                              tess_shape_format(&local).text);
    }
    const tess_ext_layout layout =
        TESS_EXT_LAYOUT(.shape = placements->shape, .boxes = &box, .box_count = 1,
                        .replica_ranks = tess_group_ranks(tp),
                        .replica_count = dim == MEGATRON_REPLICATED ? tess_group_size(tp) : 0,
                        .partial_gradients = weight->sequence_parallel);
    return tess_ext_set_layout(call, &layout);
}

static tess_status pre_flatten(void *self, const tess_ext_call *call, void *param,
                               tess_tensor *local, void **out) {
    (void)self;
    const megatron_weight *weight = param;
    tess_layout placements;
    const tess_status status = describe(call, weight, &placements);
    if (status != TESS_OK) return status;

    megatron_note *note = malloc(sizeof *note);
    if (!note) return tess_error_set(TESS_ERR_MEMORY, "no memory for a note");
    *note = (megatron_note){placements, {*weight, *weight, *weight}};
    *local = weight->local;
    *out = note;
    return TESS_OK;
}

static tess_status post_unflatten(void *self, const tess_ext_call *call, tess_view_kind kind,
                                  tess_tensor *local, void **param) {
    (void)self;
    megatron_note *note = call->note;
    note->views[kind].local = *local;
    *param = &note->views[kind];
    return TESS_OK;
}

/* FSDP's axis cuts the rows that tensor parallelism left, so it has the later order. */
static tess_status chunk_dtensor(void *self, const tess_ext_call *call, void *param,
                                 const tess_tensor *local, tess_dtensor **chunk) {
    (void)self;
    (void)param;
    tess_layout layout = ((const megatron_note *)call->note)->layout;
    if (layout.shape.ndim > 0) {
        layout.placements[call->shard_axis] = (tess_placement)TESS_SHARD_ORDERED(0, 1);
    }
    const tess_status status = tess_dtensor_create(call->mesh, &layout, local->dtype, NULL, chunk);
    if (status != TESS_OK || tess_dtensor_sharded(*chunk)->piece_count == 0) return status;
    const tess_piece *mine = tess_dtensor_sharded(*chunk)->pieces;
    return tess_op_copy_box(call->stream, mine->data, local->dtype, &mine->box, local->data,
                            local->dtype, call->layout->boxes);
}

static void free_note(void *self, void *note) {
    (void)self;
    free(note);
}

tess_status megatron_extension_create(tess_extension **out) {
    const tess_ext_hooks hooks =
        TESS_EXT_HOOKS(.name = "Megatron", .pre_flatten_transform = pre_flatten,
                       .post_unflatten_transform = post_unflatten, .chunk_dtensor = chunk_dtensor,
                       .free_note = free_note);
    return tess_extension_create(&hooks, out);
}
