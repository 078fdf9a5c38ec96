/* Rewrites the index of a sharded checkpoint with virtual datasets. */
#include "checkpoint/io/draft.h"
#include "checkpoint/native/skeleton.h"

#include <sys/stat.h>

/* Reads an index through the catalog, so that its names are known to be distinct. */
static tess_status read_index(const tess_io_file *file, tess_header *header,
                              tess_manifest *manifest) {
    bool ours;
    TESS_TRY(tess_header_read(file, header, &ours));
    if (!ours || header->kind != TESS_HEADER_INDEX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is not the index of a sharded checkpoint",
                         file->path);
    }
    TESS_TRY(tess_manifest_read(file, header, false, manifest));
    tess_catalog catalog = {0};
    tess_status status = tess_manifest_catalog(manifest, &catalog);
    if (status == TESS_OK) status = tess_catalog_seal(&catalog);
    tess_catalog_clear(&catalog);
    return status == TESS_OK || status == TESS_ERR_MEMORY ? status : TESS_ERR_CORRUPT;
}

/* A save that replaced the checkpoint meanwhile has removed the shards that our index names. */
static tess_status check_unchanged(const char *path, uint64_t id) {
    tess_header header;
    bool ours;
    TESS_TRY(tess_header_peek(NULL, path, &header, &ours));
    if (ours && header.id == id) return TESS_OK;
    return TESS_FAIL(TESS_ERR_STATE, "%s was replaced by another save meanwhile", path);
}

tess_status tess_file_add_virtual_datasets(const char *path, bool *added) {
    TESS_REQUIRE(path);
    if (added) *added = false;
    tess_status status;
    tess_io_file file;
    tess_header header;
    tess_manifest manifest = {0};
    tess_skeleton skeleton = {0};
    tess_draft draft = {0};
    struct stat info;
    const bool is_folder = stat(path, &info) == 0 && S_ISDIR(info.st_mode);
    TESS_TRY(tess_io_open(is_folder ? path : NULL, is_folder ? TESS_INDEX_NAME : path, &file));
    TESS_TRY_GOTO(read_index(&file, &header, &manifest));
    if (header.has_virtual_datasets) goto cleanup;

    TESS_TRY_GOTO(tess_skeleton_index(&manifest, true, &skeleton));
    TESS_TRY_GOTO(tess_draft_begin(file.path, false, true, &draft));
    TESS_TRY_GOTO(tess_skeleton_write_index(&skeleton, &manifest, draft.temporary));
    TESS_TRY_GOTO(check_unchanged(file.path, manifest.id));
    TESS_TRY_GOTO(tess_draft_publish(&draft));
    if (added) *added = true;
cleanup:
    tess_draft_close(&draft);
    tess_skeleton_free(&skeleton);
    tess_manifest_free(&manifest);
    tess_io_close(&file);
    return status;
}
