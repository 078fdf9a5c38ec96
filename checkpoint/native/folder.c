/* A *marker* says that the shard files with its id are no checkpoint: "index-<id>.new" while their
 * save may still publish them, "index-<id>.del" once it cannot. It is made before them and removed
 * after them, so shard files with neither a marker nor an index are a damaged checkpoint. */
#include "checkpoint/native/folder.h"

#include "checkpoint/io/claim.h"

#include <stdio.h>
#include <sys/stat.h>

typedef struct full_path {
    char text[4096 + sizeof(tess_file_name)];
} full_path;

/* Cannot fail, so that clean-ups need no memory. The system refuses what is too long. */
static full_path inside(const char *folder, const char *name) {
    full_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static full_path marker_path(const char *folder, uint64_t id, const char *suffix) {
    tess_file_name name;
    snprintf(name.text, sizeof name.text, "index-" TESS_IO_ID "%s", id, suffix);
    return inside(folder, name.text);
}

static bool parse_marker(const char *name, uint64_t *id, bool *may_publish) {
    const size_t prefix = strlen("index-");
    if (strncmp(name, "index-", prefix) != 0 || !tess_io_parse_id(name + prefix, id)) return false;
    const char *suffix = name + prefix + TESS_IO_ID_DIGITS;
    *may_publish = strcmp(suffix, ".new") == 0;
    return *may_publish || strcmp(suffix, ".del") == 0;
}

static bool is_absent(const char *path) {
    struct stat info;
    return lstat(path, &info) != 0 && errno == ENOENT;
}

/* For a path that leads nowhere. Behind a link to nothing may be a disk that is not mounted. */
static tess_status check_no_broken_link(const char *path) {
    full_path part;
    struct stat info;
    snprintf(part.text, sizeof part.text, "%s", path);
    while (lstat(part.text, &info) != 0) {
        char *slash = strrchr(part.text, '/');
        if (!slash) return TESS_OK;
        *slash = '\0';
    }
    if (!S_ISLNK(info.st_mode) || stat(part.text, &info) == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_IO, "%s is a symbolic link to something that is not there",
                     part.text);
}

tess_status tess_folder_examine(const char *path, tess_folder_state *state) {
    *state = TESS_FOLDER_EMPTY;
    struct stat info;
    if (tess_io_stat(path, true, &info) != 0) {
        return errno == ENOENT ? check_no_broken_link(path) : tess_io_errno("examine", path);
    }
    if (!S_ISDIR(info.st_mode)) {
        return TESS_FAIL(TESS_ERR_EXISTS, "%s exists and is not a folder", path);
    }
    tess_io_listing listing;
    TESS_TRY(tess_io_list(path, &listing));
    bool index = false, shards = false, markers = false, others = false;
    for (int64_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i];
        uint64_t id;
        bool may_publish;
        if (tess_shard_name_parse(name, &id)) {
            shards = true;
        } else if (parse_marker(name, &id, &may_publish)) {
            markers = true;
        } else if (strcmp(name, "lost+found") != 0 && strcmp(name, TESS_LOCK_NAME) != 0) {
            others = true;
            index |= strcmp(name, TESS_INDEX_NAME) == 0;
        }
    }
    tess_io_listing_free(&listing);

    bool ours = shards;
    if (index && !ours) {
        tess_header header;
        const tess_status status = tess_header_peek(path, TESS_INDEX_NAME, &header, &ours);
        if (status == TESS_ERR_MEMORY || status == TESS_ERR_IO) return status;
        ours &= status != TESS_OK || header.kind == TESS_HEADER_INDEX;
    }
    if (others) *state = TESS_FOLDER_FOREIGN;
    if (ours) *state = TESS_FOLDER_PUBLISHED;
    if (markers && !index) *state = TESS_FOLDER_UNFINISHED;
    return TESS_OK;
}

/* Whether index.h5 is known not to need the shards of `id`. */
static bool is_unreferenced(const char *folder, uint64_t id) {
    full_path path = inside(folder, TESS_INDEX_NAME);
    tess_header header;
    const tess_io_file file = {path.text, open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK),
                               .bytes = sizeof header};
    if (file.fd < 0) return is_absent(path.text);
    bool ours;
    const bool other =
        tess_header_read(&file, &header, &ours) == TESS_OK && ours && header.id != id;
    close(file.fd);
    return other;
}

/* Removes the shard files of `id`, or of every id if that is 0. */
static tess_status remove_shards(const char *folder, const tess_io_listing *listing, uint64_t id) {
    for (int64_t i = 0; i < listing->count; i++) {
        uint64_t found;
        if (!tess_shard_name_parse(listing->names[i], &found) || (id && found != id)) continue;
        const full_path path = inside(folder, listing->names[i]);
        if (unlink(path.text) != 0 && errno != ENOENT) return tess_io_errno("remove", path.text);
    }
    return TESS_OK;
}

/* Takes away a save's power to publish, then removes its files. */
static tess_status discard_save(const char *folder, const tess_io_listing *listing, uint64_t id,
                                bool may_publish) {
    const full_path doomed = marker_path(folder, id, ".del");
    if (may_publish && rename(marker_path(folder, id, ".new").text, doomed.text) != 0) {
        return errno == ENOENT ? TESS_OK : tess_io_errno("rename to", doomed.text);
    }
    if (is_unreferenced(folder, id)) TESS_TRY(remove_shards(folder, listing, id));
    if (unlink(doomed.text) == 0 || errno == ENOENT) return TESS_OK;
    return tess_io_errno("remove", doomed.text);
}

/* Sets *live if a save, which may be the caller's, is still running. */
static tess_status discard_dead_saves(const char *folder, const tess_io_listing *listing,
                                      uint64_t own_id, bool *live) {
    *live = false;
    for (int64_t i = 0; i < listing->count; i++) {
        uint64_t id;
        bool may_publish;
        if (!parse_marker(listing->names[i], &id, &may_publish)) continue;
        if (id == own_id || tess_claim_is_held(inside(folder, listing->names[i]).text)) {
            *live = true;
        } else {
            TESS_TRY(discard_save(folder, listing, id, may_publish));
        }
    }
    return TESS_OK;
}

/* Removes the shards that have neither a marker nor the index. A marker becomes the index in one
 * step, so looking for it first cannot miss a save that is being published just now. */
static tess_status remove_replaced(const char *folder, const tess_io_listing *listing) {
    uint64_t previous = 0;
    for (int64_t i = 0; i < listing->count; i++) {
        uint64_t id;
        if (!tess_shard_name_parse(listing->names[i], &id) || id == previous) continue;
        previous = id;
        if (is_absent(marker_path(folder, id, ".new").text) && is_unreferenced(folder, id)) {
            TESS_TRY(remove_shards(folder, listing, id));
        }
    }
    return TESS_OK;
}

static tess_status check_replaceable(const char *path, bool overwrite) {
    tess_folder_state state;
    TESS_TRY(tess_folder_examine(path, &state));
    if (state == TESS_FOLDER_FOREIGN) {
        return TESS_FAIL(TESS_ERR_EXISTS,
                         "%s exists and is neither empty nor a sharded checkpoint of Tessera's",
                         path);
    }
    if (state == TESS_FOLDER_PUBLISHED && !overwrite) {
        return TESS_FAIL(TESS_ERR_EXISTS, "%s already exists", path);
    }
    return TESS_OK;
}

tess_status tess_folder_begin(const char *path, uint64_t id, bool overwrite, tess_folder *folder) {
    *folder = (tess_folder){.id = id, .claim = -1, .overwrite = overwrite};
    TESS_TRY(check_replaceable(path, overwrite));
    TESS_TRY(tess_string_copy(path, &folder->path));
    TESS_TRY(tess_string_copy(marker_path(path, id, ".new").text, &folder->index));
    TESS_TRY(tess_io_make_folders(path, &folder->made));
    const int fd = open(folder->index, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0) return tess_io_errno("write in", path);
    close(fd);
    folder->claim = tess_claim_take(folder->index);

    tess_io_listing listing;
    TESS_TRY(tess_io_list(path, &listing));
    bool live;
    const tess_status status = discard_dead_saves(path, &listing, id, &live);
    tess_io_listing_free(&listing);
    return status;
}

static tess_status check_shards_arrived(const char *folder, const tess_manifest *manifest) {
    bool *writes;
    TESS_TRY(tess_manifest_writers(manifest, &writes));
    tess_status status = TESS_OK;
    for (int64_t rank = 0; rank < manifest->rank_count && status == TESS_OK; rank++) {
        if (!writes[rank]) continue;
        const full_path path = inside(folder, tess_shard_name(manifest->id, rank).text);
        if (access(path.text, F_OK) != 0) {
            status = tess_error_wrap(tess_io_errno("find", path.text),
                                     "rank %" PRId64 " has written its file; do all ranks share "
                                     "this folder, and is this the only save to it?",
                                     rank);
        }
    }
    free(writes);
    return status;
}

tess_status tess_folder_publish(tess_folder *folder, const tess_manifest *manifest) {
    TESS_TRY(check_shards_arrived(folder->path, manifest));
    /* Whoever made the folder, a killed save perhaps, may not have made its name durable. */
    const full_path parent = inside(folder->path, "..");
    if (!folder->made && access(parent.text, R_OK) == 0) TESS_TRY(tess_io_sync_folder(parent.text));
    TESS_TRY(tess_io_sync_folder(folder->path));
    TESS_TRY(check_replaceable(folder->path, folder->overwrite));
    tess_io_listing listing;
    TESS_TRY(tess_io_list(folder->path, &listing));

    tess_status status;
    if (rename(folder->index, inside(folder->path, TESS_INDEX_NAME).text) != 0) {
        TESS_TRY_GOTO(tess_io_errno("publish", folder->index));
    }
    free(folder->index);
    folder->index = NULL;
    TESS_TRY_GOTO(tess_io_sync_folder(folder->path));
    /* What cannot be removed now does no harm, and the next save tries again. */
    (void)remove_replaced(folder->path, &listing);
cleanup:
    tess_io_listing_free(&listing);
    return status;
}

void tess_folder_close(tess_folder *folder, bool quiet) {
    if (!folder->path) return;
    if (folder->claim >= 0) close(folder->claim);
    if (folder->index && quiet) {
        tess_failure reason;
        tess_failure_capture(&reason, TESS_ERR_IO);
        tess_io_listing listing;
        if (tess_io_list(folder->path, &listing) == TESS_OK) {
            (void)discard_save(folder->path, &listing, folder->id, true);
            tess_io_listing_free(&listing);
        }
        if (folder->made) (void)rmdir(folder->path);
        (void)tess_failure_raise(&reason);
    }
    free(folder->index);
    free(folder->path);
    *folder = (tess_folder){0};
}

tess_status tess_folder_remove(const char *path) {
    tess_status status;
    tess_io_listing listing;
    bool live;
    TESS_TRY(tess_io_list(path, &listing));
    TESS_TRY_GOTO(discard_dead_saves(path, &listing, 0, &live));
    if (live) goto cleanup;

    const full_path doomed = marker_path(path, tess_io_new_id(), ".del");
    if (rename(inside(path, TESS_INDEX_NAME).text, doomed.text) != 0 && errno != ENOENT) {
        TESS_TRY_GOTO(tess_io_errno("remove", path));
    }
    TESS_TRY_GOTO(remove_shards(path, &listing, 0));
    (void)unlink(doomed.text);
    (void)rmdir(path);
cleanup:
    tess_io_listing_free(&listing);
    return status;
}
