/* Beside the path "name", a writer uses ".name.<id>.new" for its draft, ".name.<id>.old" for a
 * folder that it has moved aside, and ".name.<id>.del" for what it is removing. */
#include "checkpoint/io/draft.h"

#include "checkpoint/io/claim.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { SUFFIX_BYTES = 3, MAX_STEM_BYTES = 200 };

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info, (void)walk;
    (void)(type == FTW_DP ? rmdir(path) : unlink(path));
    return 0;
}

static void remove_tree(const char *path) {
    (void)nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static tess_status with_suffix(const char *path, const char *suffix, char **out) {
    return tess_string_format(out, "%.*s%s", (int)strlen(path) - SUFFIX_BYTES, path, suffix);
}

/* Renames first, so that half a folder never has a name under which it could be published. */
static tess_status discard(const char *path) {
    char *doomed;
    TESS_TRY(with_suffix(path, "del", &doomed));
    if (rename(path, doomed) == 0) remove_tree(doomed);
    free(doomed);
    return TESS_OK;
}

static tess_status clear_leftover(const tess_draft *draft, const char *path, const char *suffix) {
    struct stat info;
    if (tess_claim_is_held(path)) return TESS_OK;
    if (strcmp(suffix, ".old") == 0 && lstat(draft->path, &info) != 0) {
        return rename(path, draft->path) == 0 ? TESS_OK : tess_io_errno("put back", path);
    }
    if (strcmp(suffix, ".del") == 0) remove_tree(path);
    if (strcmp(suffix, ".new") != 0 && strcmp(suffix, ".old") != 0) return TESS_OK;
    /* This may be the old version, whose successor's name the killed writer had yet to sync. */
    TESS_TRY(tess_io_sync_folder(draft->parent));
    return discard(path);
}

static tess_status clear_leftovers(const tess_draft *draft, const char *prefix) {
    tess_io_listing listing;
    TESS_TRY(tess_io_list(draft->parent, &listing));
    tess_status status = TESS_OK;
    const size_t length = strlen(prefix);
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++) {
        const char *name = listing.names[i];
        uint64_t id;
        if (strncmp(name, prefix, length) != 0 || !tess_io_parse_id(name + length, &id)) continue;
        char *path;
        status = tess_io_join(draft->parent, name, &path);
        if (status == TESS_OK) {
            status = clear_leftover(draft, path, name + length + TESS_IO_ID_DIGITS);
        }
        free(path);
    }
    tess_io_listing_free(&listing);
    return status;
}

static tess_status prefix_of(const char *name, char **prefix) {
    if (strlen(name) <= MAX_STEM_BYTES) return tess_string_format(prefix, ".%s.", name);
    return tess_string_format(prefix, "." TESS_IO_ID ".", tess_digest_string(0, name));
}

tess_status tess_draft_clear(const char *folder, const char *name) {
    tess_draft draft = {.parent = (char *)folder};
    char *prefix = NULL;
    tess_status status = tess_io_join(folder, name, &draft.path);
    if (status == TESS_OK) status = prefix_of(name, &prefix);
    if (status == TESS_OK) status = clear_leftovers(&draft, prefix);
    free(prefix);
    free(draft.path);
    return status;
}

static tess_status check_target(const tess_draft *draft) {
    struct stat info;
    if (stat(draft->path, &info) != 0) {
        return errno == ENOENT ? TESS_OK : tess_io_errno("examine", draft->path);
    }
    if (draft->is_folder ? !S_ISDIR(info.st_mode) : !S_ISREG(info.st_mode)) {
        return TESS_FAIL(TESS_ERR_EXISTS, "%s exists and is not a %s", draft->path,
                         draft->is_folder ? "folder" : "regular file");
    }
    if (draft->overwrite) return TESS_OK;
    if (draft->is_folder) {
        tess_io_listing listing;
        TESS_TRY(tess_io_list(draft->path, &listing));
        const bool empty = listing.count == 0;
        tess_io_listing_free(&listing);
        if (empty) return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_EXISTS, "%s already exists", draft->path);
}

static tess_status create_temporary(tess_draft *draft, const char *prefix) {
    char *path;
    TESS_TRY(tess_string_format(&path, "%s/%s" TESS_IO_ID ".new", draft->parent, prefix,
                                tess_io_new_id()));
    const int result = draft->is_folder ? mkdir(path, 0777)
                                        : open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (result < 0) {
        const tess_status status = tess_io_errno("create", draft->path);
        free(path);
        return status;
    }
    if (!draft->is_folder) close(result);
    draft->temporary = path;
    draft->lock = tess_claim_take(path);
    return TESS_OK;
}

tess_status tess_draft_begin(const char *path, bool is_folder, bool overwrite, tess_draft *draft) {
    *draft = (tess_draft){.lock = -1, .is_folder = is_folder, .overwrite = overwrite};
    if (path[0] == '\0') return TESS_FAIL(TESS_ERR_ARGUMENT, "the path is empty");
    tess_status status;
    char *name = NULL, *prefix = NULL;
    /* Through a symbolic link, or ".", it is the target that gets replaced. */
    struct stat info;
    TESS_TRY_GOTO(tess_io_split(path, &draft->parent, &name));
    TESS_TRY_GOTO(tess_string_copy(path, &draft->path));
    for (size_t n = strlen(path); n > 1 && path[n - 1] == '/'; n--) draft->path[n - 1] = '\0';
    const bool indirect = strcmp(name, ".") == 0 || strcmp(name, "..") == 0 ||
                          (lstat(draft->path, &info) == 0 && S_ISLNK(info.st_mode));
    if (indirect) {
        free(draft->path), free(draft->parent), free(name);
        draft->parent = name = NULL;
        draft->path = realpath(path, NULL);
        if (!draft->path) TESS_TRY_GOTO(tess_io_errno("resolve", path));
        TESS_TRY_GOTO(tess_io_split(draft->path, &draft->parent, &name));
    }
    TESS_TRY_GOTO(prefix_of(name, &prefix));
    TESS_TRY_GOTO(tess_io_make_folders(draft->parent, NULL));
    TESS_TRY_GOTO(clear_leftovers(draft, prefix));
    TESS_TRY_GOTO(check_target(draft));
    status = create_temporary(draft, prefix);
cleanup:
    free(name);
    free(prefix);
    return status;
}

static bool move(const tess_draft *draft, unsigned flags) {
    return renameat2(AT_FDCWD, draft->temporary, AT_FDCWD, draft->path, flags) == 0;
}

static tess_status publish_file(const tess_draft *draft) {
    if (!draft->overwrite) {
        if (move(draft, RENAME_NOREPLACE)) return TESS_OK;
        if (errno != EINVAL && errno != ENOSYS) return tess_io_errno("publish", draft->path);
        TESS_TRY(check_target(draft));
    }
    if (rename(draft->temporary, draft->path) == 0) return TESS_OK;
    return tess_io_errno("publish", draft->path);
}

/* Sets *old to the name that a replaced folder has now. */
static tess_status publish_folder(const tess_draft *draft, char **old) {
    if (rename(draft->temporary, draft->path) == 0) return TESS_OK;
    if (!draft->overwrite || (errno != ENOTEMPTY && errno != EEXIST)) {
        return tess_io_errno("publish", draft->path);
    }
    TESS_TRY(with_suffix(draft->temporary, "old", old));
    if (move(draft, RENAME_EXCHANGE)) {
        memcpy(*old, draft->temporary, strlen(*old));
        return TESS_OK;
    }
    if (errno != EINVAL && errno != ENOSYS) return tess_io_errno("publish", draft->path);
    if (rename(draft->path, *old) != 0) return tess_io_errno("move aside", draft->path);
    if (rename(draft->temporary, draft->path) == 0) return TESS_OK;
    const tess_status status = tess_io_errno("publish", draft->path);
    if (rename(*old, draft->path) == 0) return status;
    return tess_error_wrap(status, "the old version is now at %s", *old);
}

tess_status tess_draft_publish(tess_draft *draft) {
    tess_status status;
    char *old = NULL;
    if (draft->is_folder) TESS_TRY(tess_io_sync_folder(draft->temporary));
    TESS_TRY_GOTO(draft->is_folder ? publish_folder(draft, &old) : publish_file(draft));
    free(draft->temporary);
    draft->temporary = NULL;
    TESS_TRY_GOTO(tess_io_sync_folder(draft->parent));
    if (old) status = discard(old);
cleanup:
    free(old);
    return status;
}

void tess_draft_close(tess_draft *draft) {
    if (draft->path && draft->lock >= 0) close(draft->lock);
    if (draft->temporary) remove_tree(draft->temporary);
    free(draft->temporary);
    free(draft->path);
    free(draft->parent);
    *draft = (tess_draft){0};
}
