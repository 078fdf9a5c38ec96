/* Z order is no set of boxes, so the layout is opaque. FSDP shards the tiles as they are, and the
 * two shard-list hooks translate between tiles and rows. Checkpoints hold ordinary matrices. */
#include "zorder.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/ext.h>

typedef struct zorder_note {
    zorder_matrix views[3]; /* one for each tess_view_kind */
} zorder_note;

static tess_status pre_flatten(void *self, const tess_ext_call *call, void *param,
                               tess_tensor *local, void **out) {
    (void)self;
    const zorder_matrix *matrix = param;
    if (tess_context_device(tess_mesh_context(call->mesh)) != TESS_DEVICE_CPU ||
        tess_group_size(tess_mesh_group(call->mesh)) != tess_group_size(call->group)) {
        return tess_error_set(TESS_ERR_UNSUPPORTED, "it runs on the CPU, with FSDP's axis only");
    }
    const tess_ext_layout layout =
        TESS_EXT_LAYOUT(.shape = TESS_SHAPE(matrix->rows, matrix->columns), .opaque = 1);
    const tess_status status = tess_ext_set_layout(call, &layout);
    if (status != TESS_OK) return status;

    zorder_note *note = malloc(sizeof *note);
    if (!note) return tess_error_set(TESS_ERR_MEMORY, "no memory for a note");
    *note = (zorder_note){{*matrix, *matrix, *matrix}};
    *local =
        (tess_tensor){matrix->data, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(zorder_numel(matrix))};
    *out = note;
    return TESS_OK;
}

static tess_status post_unflatten(void *self, const tess_ext_call *call, tess_view_kind kind,
                                  tess_tensor *local, void **param) {
    (void)self;
    zorder_note *note = call->note;
    note->views[kind].data = local->data;
    *param = &note->views[kind];
    return TESS_OK;
}

typedef struct reorder_args {
    zorder_matrix matrix;
    tess_piece rows; /* whole rows, contiguous */
    size_t element_bytes;
    bool into_tiles;
} reorder_args;

static tess_status reorder(const void *opaque) {
    const reorder_args *args = opaque;
    const tess_box *box = &args->rows.box;
    char *plain = args->rows.data;
    for (int64_t row = box->start[0]; row < box->start[0] + box->size[0]; row++) {
        for (int64_t column = 0; column < args->matrix.columns; column++) {
            char *tiled = (char *)args->matrix.data +
                          zorder_offset(&args->matrix, row, column) * args->element_bytes;
            memcpy(args->into_tiles ? tiled : plain, args->into_tiles ? plain : tiled,
                   args->element_bytes);
            plain += args->element_bytes;
        }
    }
    return TESS_OK;
}

/* Rank r of the group saves the rows from r / size of the way down to (r + 1) / size. */
static tess_status chunk_tensor(void *self, const tess_ext_call *call, void *param,
                                const tess_tensor *local) {
    (void)self;
    const int64_t rank = tess_group_rank(call->group), size = tess_group_size(call->group);
    reorder_args args = {*(const zorder_matrix *)param,
                         .element_bytes = tess_dtype_bytes(local->dtype)};
    tess_box box = tess_box_whole(&call->layout->shape);
    box.start[0] = args.matrix.rows * rank / size;
    box.size[0] = args.matrix.rows * (rank + 1) / size - box.start[0];
    const tess_status status = tess_ext_add_shard(call, &box, &args.rows);
    if (status != TESS_OK) return status;
    return tess_stream_enqueue(call->stream, reorder, &args, sizeof args);
}

static tess_status pre_load(void *self, const tess_ext_call *call,
                            const tess_sharded_tensor *shards, const tess_tensor *local) {
    (void)self;
    if (shards->piece_count == 0) return TESS_OK;
    const reorder_args args = {{local->data, shards->shape.dims[0], shards->shape.dims[1]},
                               shards->pieces[0],
                               tess_dtype_bytes(local->dtype),
                               .into_tiles = true};
    return tess_stream_enqueue(call->stream, reorder, &args, sizeof args);
}

static void free_note(void *self, void *note) {
    (void)self;
    free(note);
}

tess_status tess_extension_init(const char *config, tess_extension **out) {
    if (config && *config)
        return tess_error_set(TESS_ERR_ARGUMENT, "it has no setting \"%s\"", config);
    const tess_ext_hooks hooks =
        TESS_EXT_HOOKS(.name = "Z order", .pre_flatten_transform = pre_flatten,
                       .post_unflatten_transform = post_unflatten, .chunk_tensor = chunk_tensor,
                       .pre_load_state_dict_transform = pre_load, .free_note = free_note);
    return tess_extension_create(&hooks, out);
}
