/* Writes sharded and full checkpoints from one process. */
#include "checkpoint/format/format.h"
#include "checkpoint/io/draft.h"
#include "checkpoint/io/pool.h"
#include "checkpoint/native/dense.h"
#include "checkpoint/native/folder.h"
#include "checkpoint/native/output.h"
#include "checkpoint/native/skeleton.h"

enum { SCRATCH_BYTES = 256 << 10 };

typedef struct target {
    tess_output output;                 /* without a spool if the rank has no file */
    int64_t offsets[TESS_REGION_COUNT]; /* by dtype: where its next box goes */
} target;

typedef struct native_writer {
    tess_manifest manifest;
    tess_draft draft;
    tess_folder folder; /* closed for a full file */
    tess_spool *spool;
    target *targets; /* by rank */
    int64_t target_count, open_count, max_open;
    char *scratch;
    bool skip_sync;
} native_writer;

/* An earlier tensor of the same type and shape with the same placements; NULL if none is near. */
static const tess_catalog_tensor *find_twin(const tess_write_plan *plan, int64_t index, bool full) {
    const tess_catalog_tensor *tensors = plan->catalog.tensors;
    for (int64_t other = index - 1; other >= tess_max(0, index - 64); other--) {
        if (tensors[other].stored.dtype == tensors[index].stored.dtype &&
            tess_shape_equal(&tensors[other].stored.shape, &tensors[index].stored.shape) &&
            (full || memcmp(plan->placements[other], plan->placements[index],
                            sizeof *plan->placements) == 0)) {
            return &tensors[other];
        }
    }
    return NULL;
}

static tess_status add_tiling(tess_manifest *manifest, const tess_write_plan *plan, int64_t index,
                              bool full) {
    const tess_catalog_tensor *tensor = &plan->catalog.tensors[index];
    const tess_catalog_tensor *twin = find_twin(plan, index, full);
    if (twin) {
        tess_tensor_row *rows = tess_manifest_row(manifest, TESS_TABLE_TENSORS, 0);
        rows[index].tiling = rows[twin->id].tiling;
        return TESS_OK;
    }
    if (full) {
        tess_stored_box whole = {.box = tess_box_whole(&tensor->stored.shape)};
        return tess_manifest_add_tiling(manifest, tensor, &whole, tess_box_numel(&whole.box) > 0);
    }
    tess_stored_box *boxes;
    int64_t count;
    TESS_TRY(tess_write_plan_boxes(plan, index, &boxes, &count));
    const tess_status status = tess_manifest_add_tiling(manifest, tensor, boxes, count);
    free(boxes);
    return status;
}

/* Opens a rank's file. A mesh may have more ranks than a process may have open files. */
static tess_status open_target(native_writer *writer, int64_t rank, bool create) {
    tess_io_file *file = &writer->targets[rank].output.file;
    if (file->path) return TESS_OK;
    if (writer->open_count == writer->max_open) {
        TESS_TRY(tess_spool_drain(writer->spool));
        for (int64_t i = 0; i < writer->target_count; i++) {
            TESS_TRY(tess_io_suspend(&writer->targets[i].output.file));
        }
        writer->open_count = 0;
    }
    writer->open_count++;
    const tess_file_name shard = tess_shard_name(writer->manifest.id, rank);
    TESS_TRY(writer->folder.path
                 ? tess_io_open_output(writer->folder.path, shard.text, create, file)
                 : tess_io_open_output(NULL, writer->draft.temporary, false, file));
    if (writer->skip_sync) tess_io_skip_sync(file);
    return TESS_OK;
}

static tess_status start_target(native_writer *writer, int64_t rank) {
    tess_status status;
    const bool full = !writer->folder.path;
    target *t = &writer->targets[rank];
    tess_contents contents;
    tess_skeleton skeleton = {0};
    TESS_TRY_GOTO(tess_manifest_contents(&writer->manifest, rank, INT64_MAX / 2, &contents));
    if (!full && contents.place_count == 0) goto cleanup;
    TESS_TRY_GOTO(full ? tess_skeleton_full(&writer->manifest, contents.block_count, &skeleton)
                       : tess_skeleton_shard(&writer->manifest, rank, &contents, &skeleton));
    TESS_TRY_GOTO(open_target(writer, rank, true));
    TESS_TRY_GOTO(tess_skeleton_write(&skeleton, full ? &writer->manifest : NULL, &t->output.file));
    for (int i = 0; i < TESS_REGION_COUNT; i++) t->offsets[i] = skeleton.header.regions[i].offset;
    status = tess_output_init(&t->output, writer->spool, skeleton.header.checksums_offset,
                              writer->target_count);
cleanup:
    tess_skeleton_free(&skeleton);
    free(contents.places);
    return status;
}

static tess_status start_folder(native_writer *writer, const tess_write_plan *plan) {
    /* A new folder is built aside, so that a killed writer leaves nothing at the path. */
    tess_folder_state state;
    TESS_TRY(tess_folder_examine(plan->path, &state));
    const bool aside = state == TESS_FOLDER_EMPTY;
    if (aside) TESS_TRY(tess_draft_begin(plan->path, true, false, &writer->draft));
    TESS_TRY(tess_folder_begin(aside ? writer->draft.temporary : plan->path, writer->manifest.id,
                               plan->overwrite, &writer->folder));
    tess_skeleton index;
    const bool small = tess_manifest_box_count(&writer->manifest) <= TESS_DEFAULT_MAX_VIRTUAL_BOXES;
    tess_status status = tess_skeleton_index(&writer->manifest, small, &index);
    if (status == TESS_OK) {
        status = tess_skeleton_write_index(&index, &writer->manifest, writer->folder.index);
    }
    tess_skeleton_free(&index);
    return status;
}

static tess_status native_begin(const tess_write_plan *plan, void **state) {
    native_writer *writer;
    TESS_TRY(TESS_NEW(writer, 1));
    *state = writer;
    writer->skip_sync = plan->skip_sync;
    const bool full = plan->catalog.info.format == TESS_FORMAT_FULL;
    tess_manifest *manifest = &writer->manifest;
    TESS_TRY(tess_manifest_describe(manifest, &plan->catalog));
    if (plan->identity) {
        manifest->id = plan->identity->id;
        manifest->history = plan->identity->history;
    }
    if (!full) manifest->rank_count = tess_max(1, manifest->rank_count);
    for (int64_t t = 0; t < plan->catalog.info.tensor_count; t++) {
        TESS_TRY(add_tiling(manifest, plan, t, full));
    }
    TESS_TRY(tess_manifest_check_limits(manifest));

    /* Each file takes two descriptors; a quarter of them is what a reader's pool leaves us. */
    writer->max_open = tess_max(1, tess_min(tess_io_descriptor_limit() / 8, 1 << 14));
    TESS_TRY(TESS_NEW(writer->scratch, SCRATCH_BYTES));
    TESS_TRY(TESS_NEW(writer->targets, full ? 1 : manifest->rank_count));
    writer->target_count = full ? 1 : manifest->rank_count;
    TESS_TRY(tess_spool_create(&writer->spool));
    TESS_TRY(full ? tess_draft_begin(plan->path, false, plan->overwrite, &writer->draft)
                  : start_folder(writer, plan));
    for (int64_t rank = 0; rank < writer->target_count; rank++) {
        TESS_TRY(start_target(writer, rank));
    }
    return TESS_OK;
}

/* Appends what a tile shares with `source`, which is the next that the tile needs. */
static tess_status append_to_tile(native_writer *writer, int64_t tensor, tess_dtype dtype,
                                  const tess_tile *tile, const tess_piece *source) {
    tess_box in_tile;
    tess_piece shared = {.data = source->data};
    if (!tess_box_intersect(&tile->box, &source->box, &in_tile, &shared.box)) return TESS_OK;
    TESS_TRY(open_target(writer, tile->rank, false));
    target *t = &writer->targets[tile->rank];
    const int64_t element_bytes = (int64_t)tess_dtype_bytes(dtype);
    if (in_tile.offset == 0) {
        const tess_tensor_row *row =
            tess_manifest_row(&writer->manifest, TESS_TABLE_TENSORS, tensor);
        const int64_t bytes = tess_box_numel(&tile->box) * element_bytes;
        tess_output_begin(&t->output, writer->folder.path ? t->offsets[dtype] : row->offset, bytes,
                          tile->block_bytes);
        t->offsets[dtype] += bytes;
    }
    const int64_t numel = tess_box_numel(&shared.box), step = SCRATCH_BYTES / element_bytes;
    const char *dense = tess_dense_address(&shared, dtype);
    if (dense) return tess_output_append(&t->output, dense, numel * element_bytes);
    for (int64_t begin = 0; begin < numel; begin += step) {
        const int64_t end = tess_min(numel, begin + step);
        TESS_TRY(tess_dense_pack(writer->scratch, &shared, dtype, begin, end));
        TESS_TRY(tess_output_append(&t->output, writer->scratch, (end - begin) * element_bytes));
    }
    return TESS_OK;
}

static tess_status native_append(void *state, int64_t index, int64_t begin, const void *data,
                                 int64_t numel) {
    native_writer *writer = state;
    const tess_manifest *manifest = &writer->manifest;
    const tess_tiling_row *tiling = tess_manifest_tiling(manifest, index);
    const tess_box whole = tess_box_whole(&tiling->shape);
    tess_slab slab;
    tess_slab_cut(&whole, begin, begin + numel, &slab);
    for (int32_t k = 0; k < slab.count; k++) {
        const tess_piece source = {(void *)data, slab.boxes[k]};
        for (int64_t i = tess_manifest_next_overlap(manifest, tiling, 0, &source.box);
             i < tiling->box_count;
             i = tess_manifest_next_overlap(manifest, tiling, i + 1, &source.box)) {
            tess_tile tile;
            tess_manifest_tile(manifest, tiling, i, &tile);
            TESS_TRY(append_to_tile(writer, index, (tess_dtype)tiling->dtype, &tile, &source));
        }
    }
    return TESS_OK;
}

static tess_status native_publish(void *state) {
    native_writer *writer = state;
    for (int64_t rank = 0; rank < writer->target_count; rank++) {
        if (!writer->targets[rank].output.spool) continue;
        TESS_TRY(open_target(writer, rank, false));
        TESS_TRY(tess_output_finish(&writer->targets[rank].output));
        writer->open_count--;
    }
    if (writer->folder.path) TESS_TRY(tess_folder_publish(&writer->folder, &writer->manifest));
    return writer->draft.temporary ? tess_draft_publish(&writer->draft) : TESS_OK;
}

static void native_close(void *state) {
    native_writer *writer = state;
    tess_spool_release(&writer->spool);
    for (int64_t rank = 0; rank < writer->target_count; rank++) {
        tess_output_close(&writer->targets[rank].output);
    }
    tess_folder_close(&writer->folder, true);
    tess_draft_close(&writer->draft);
    tess_manifest_free(&writer->manifest);
    free(writer->targets);
    free(writer->scratch);
    free(writer);
}

const tess_writer_format tess_native_writer = {.begin = native_begin,
                                               .append = native_append,
                                               .publish = native_publish,
                                               .close = native_close};
