#include "checkpoint/distributed/save/save.h"

#include "checkpoint/distributed/series/keep.h"
#include "checkpoint/native/output.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

enum { STAGING_ALIGNMENT = 64 };

/* Longer than NFS remembers, by default, that a folder was missing. */
#define FOLDER_SECONDS 65.0

int64_t tess_save_staging_bytes(const tess_save *save) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < save->share_count; i++) {
        bytes += tess_round_up(save->shares[i].bytes, STAGING_ALIGNMENT);
    }
    return bytes;
}

static tess_status build_index(tess_save *save) {
    if (!save->folder.path || save->index.image) return TESS_OK;
    const bool small = tess_manifest_box_count(&save->manifest) <= save->opts.max_virtual_boxes;
    return tess_skeleton_index(&save->manifest, small, &save->index);
}

tess_status tess_save_stage(tess_save *save, char *staging) {
    for (int64_t i = 0; i < save->share_count; i++) {
        tess_held_piece *source = &save->shares[i].source;
        TESS_TRY(tess_transfer_download(&save->transfer, staging, source, 0,
                                        tess_box_numel(&source->piece.box)));
        source->piece = (tess_piece){staging, tess_dense_box(&source->piece.box)};
        source->memory = TESS_MEMORY_HOST;
        staging += tess_round_up(save->shares[i].bytes, STAGING_ALIGNMENT);
    }
    if (!tess_hdf5_is_thread_safe()) TESS_TRY(build_index(save));
    TESS_TRY(tess_transfer_wait(&save->transfer));
    tess_transfer_close(&save->transfer);
    return TESS_OK;
}

static tess_status append_run(void *output, const void *data, int64_t bytes) {
    return tess_output_append(output, data, bytes);
}

static tess_status write_shard(tess_save *save) {
    tess_status status;
    const tess_header *header = &save->shard.header;
    tess_spool *spool = NULL;
    tess_output output = {0};
    if (save->rank > 0) {
        tess_io_await(save->path, fmin(FOLDER_SECONDS, save->timeout_seconds / 2));
    }
    TESS_TRY_GOTO(tess_io_open_output(save->path, tess_shard_name(header->id, save->rank).text,
                                      true, &output.file));
    TESS_TRY_GOTO(tess_skeleton_write(&save->shard, NULL, &output.file));
    TESS_TRY_GOTO(tess_spool_create(&spool));
    TESS_TRY_GOTO(tess_output_init(&output, spool, header->checksums_offset, 1));
    for (int64_t i = 0; i < save->share_count; i++) {
        const tess_share *share = &save->shares[i];
        tess_output_begin(&output,
                          header->regions[share->source.dtype].offset + share->place.offset,
                          share->bytes, share->block_bytes);
        TESS_TRY_GOTO(tess_transfer_walk(&save->transfer, &share->source, append_run, &output));
    }
    status = tess_output_finish(&output);
cleanup:
    tess_spool_release(&spool);
    tess_output_close(&output);
    return status;
}

tess_status tess_save_write(void *user) {
    tess_save *save = user;
    save->quiet = false;
    if (save->shard.image) TESS_TRY(write_shard(save));
    if (!save->folder.path) return TESS_OK;
    TESS_TRY(build_index(save));
    return tess_skeleton_write_index(&save->index, &save->manifest, save->folder.index);
}

static tess_status publish(void *user) {
    tess_save *save = user;
    return save->writer ? tess_native_writer.publish(save->writer)
                        : tess_folder_publish(&save->folder, &save->manifest);
}

/* Rank 0 clears up while the others wait, so that every rank finds the path as it was. */
static tess_status withdraw(void *user) {
    tess_save *save = user;
    tess_folder_close(&save->folder, save->quiet);
    if (save->writer) tess_native_writer.close(save->writer);
    save->writer = NULL;
    struct stat info;
    if (save->aside && lstat(save->path, &info) != 0 && errno == ENOENT) {
        (void)rename(save->aside, save->path);
    }
    free(save->aside);
    save->aside = NULL;
    return TESS_OK;
}

tess_status tess_save_finish(tess_save *save, const tess_control *control, tess_status written) {
    tess_status status = written;
    if (status == TESS_OK && save->opts.format == TESS_FORMAT_FULL) {
        status = tess_save_gather(save, control);
    }
    if (status == TESS_OK) {
        status = tess_together_work(control, save->rank ? NULL : publish, save, TESS_SAVING);
    }
    if (status == TESS_OK && save->opts.keep > 0) {
        while (save->judged && !tess_latch_wait(save->judged, 3600)) continue;
        status =
            tess_error_wrap(tess_series_prune(control, save->path, save->opts.keep, save->stalled),
                            "it is saved, but an older checkpoint could not be removed");
    }
    save->quiet = !tess_context_failed(control->context);
    if (status == TESS_OK || !save->quiet) return status;
    tess_failure failure;
    tess_failure_capture(&failure, status);
    (void)tess_together_work(control, save->rank ? NULL : withdraw, save, TESS_SAVING);
    return tess_failure_raise(&failure);
}

void tess_save_close(tess_save *save) {
    (void)withdraw(save);
    tess_transfer_close(&save->transfer);
    tess_skeleton_free(&save->shard);
    tess_skeleton_free(&save->index);
    tess_catalog_clear(&save->plan.catalog);
    tess_manifest_free(&save->manifest);
    free(save->shares);
    free(save->path);
    *save = (tess_save){0};
}

tess_status tess_checkpoint_save(tess_mesh *mesh, const tess_state_dict *state, const char *path,
                                 const tess_save_opts *opts) {
    TESS_REQUIRE(mesh);
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    tess_save save;
    tess_status status = tess_save_prepare(&save, mesh, state, path, opts);
    if (status == TESS_OK)
        status = tess_together_work(control, tess_save_write, &save, TESS_SAVING);
    status = tess_save_finish(&save, control, status);
    tess_save_close(&save);
    return tess_error_wrap(status, "saving %s", path ? path : "a checkpoint");
}
