/* A DTensor as text: one line on its layout, above the picture of its shards. */
#include "dtensor/tensor/shards.h"
#include "dtensor/tensor/tensor.h"
#include "dtensor/tensor/text.h"

static void print_placement(FILE *file, const tess_layout *layout, int32_t axis) {
    static const char *const ops[] = {"sum", "avg", "max", "min"};
    const tess_placement *placement = &layout->placements[axis];
    switch (placement->kind) {
    case TESS_PLACE_REPLICATE: fputs("Replicate", file); return;
    case TESS_PLACE_PARTIAL: fprintf(file, "Partial(%s)", ops[placement->op]); return;
    case TESS_PLACE_SHARD: fprintf(file, "Shard(%d", placement->dim); break;
    case TESS_PLACE_SHARD_PARTS: fprintf(file, "ShardParts(%d", layout->part_dim); break;
    }
    if (placement->granule > 1) fprintf(file, ", granule %" PRId64, placement->granule);
    if (placement->order != 0) fprintf(file, ", order %d", placement->order);
    fputc(')', file);
}

static void print_layout(FILE *file, const tess_dtensor *dtensor) {
    const tess_layout *layout = &dtensor->layout;
    const tess_shape *mesh = tess_mesh_shape(dtensor->mesh);
    fprintf(file, "%s %s", tess_dtype_name(dtensor->local.dtype),
            tess_shape_format(&layout->shape).text);
    for (int32_t axis = 0; axis < mesh->ndim; axis++) {
        fprintf(file, "%s %s=%" PRId64 " ", axis == 0 ? " on" : ",",
                tess_mesh_axis_name(dtensor->mesh, axis), mesh->dims[axis]);
        print_placement(file, layout, axis);
    }
    fputc('\n', file);
    int64_t start = 0;
    for (int32_t i = 0; i < layout->part_count && layout->parts[i].name; i++) {
        const int64_t end = start + layout->parts[i].size;
        fprintf(file, "part %s is %" PRId64 ":%" PRId64 " of dimension %d\n", layout->parts[i].name,
                start, end, layout->part_dim);
        start = end;
    }
}

static tess_status draw_shards(const tess_dtensor *dtensor, char **text) {
    const int32_t *ranks = tess_group_ranks(tess_mesh_group(dtensor->mesh));
    tess_status status = TESS_OK;
    tess_shards shards = {0};
    int32_t *holders = NULL;
    TESS_TRY_GOTO(tess_shards_add_mesh(&shards, &dtensor->layout, tess_mesh_shape(dtensor->mesh)));
    TESS_TRY_GOTO(TESS_NEW(holders, shards.box_count));
    int64_t box = 0;
    for (int32_t position = 0; position < shards.count; position++) {
        while (box < shards.ends[position]) holders[box++] = ranks[position];
    }
    status = tess_boxes_draw(&dtensor->layout.shape, shards.boxes, holders, shards.box_count, text);
cleanup:
    free(holders);
    tess_shards_free(&shards);
    return status;
}

tess_status tess_dtensor_draw(const tess_dtensor *dtensor, char **text) {
    TESS_REQUIRE(text);
    *text = NULL;
    TESS_REQUIRE(dtensor);
    char *grid = NULL;
    TESS_TRY(draw_shards(dtensor, &grid));
    size_t bytes = 0;
    FILE *file = open_memstream(text, &bytes);
    if (file) {
        print_layout(file, dtensor);
        fputs(grid, file);
    }
    free(grid);
    return tess_text_close(file, text);
}
