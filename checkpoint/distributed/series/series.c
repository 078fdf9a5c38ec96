#include "checkpoint/distributed/series/series.h"

#include "checkpoint/format/format.h"
#include "checkpoint/io/draft.h"
#include "checkpoint/native/folder.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define STEP_PREFIX "step-"

int64_t tess_series_step(const char *path) {
    const char *end = path + strlen(path);
    while (end > path && end[-1] == '/') end--;
    const char *name = end;
    while (name > path && name[-1] != '/') name--;
    if (strncmp(name, STEP_PREFIX, strlen(STEP_PREFIX)) != 0) return -1;
    const char *digits = name + strlen(STEP_PREFIX);
    const int64_t count = (int64_t)strspn(digits, "0123456789");
    if (count != end - digits || count < 1 || count > 18 || (count > 1 && *digits == '0'))
        return -1;
    return strtoll(digits, NULL, 10);
}

tess_status tess_series_path(const char *folder, int64_t step, char **out) {
    const size_t length = strlen(folder);
    return tess_string_format(out, "%s%s" STEP_PREFIX "%" PRId64, folder,
                              length && folder[length - 1] == '/' ? "" : "/", step);
}

static int newest_first(const void *a, const void *b) {
    return tess_order(*(const int64_t *)b, *(const int64_t *)a);
}

tess_status tess_series_list(const char *folder, tess_bytes *steps) {
    tess_io_listing listing;
    tess_status status = tess_io_list(folder, &listing);
    if (status == TESS_ERR_NOT_FOUND) return TESS_OK;
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++) {
        const int64_t step = tess_series_step(listing.names[i]);
        if (step >= 0) status = tess_bytes_append(steps, &step, sizeof step);
    }
    tess_io_listing_free(&listing);
    if (steps->count) {
        qsort(steps->data, (size_t)steps->count / sizeof(int64_t), sizeof(int64_t), newest_first);
    }
    return status;
}

tess_status tess_series_check(const char *path, bool payload, int32_t part, int32_t parts) {
    tess_reader *reader;
    TESS_TRY(tess_reader_create(path, NULL, &reader));
    const tess_status status = tess_reader_check_part(reader, payload, part, parts);
    tess_reader_release(&reader);
    return status;
}

/* Classifies a step as tess_folder_examine does. A symbolic link is the user's, so it is foreign.
 */
static tess_status examine_step(const char *path, tess_folder_state *state, bool *is_folder) {
    struct stat info;
    *state = TESS_FOLDER_FOREIGN;
    *is_folder = false;
    if (lstat(path, &info) != 0) return errno == ENOENT ? TESS_OK : tess_io_errno("examine", path);
    *is_folder = S_ISDIR(info.st_mode);
    if (*is_folder) return tess_folder_examine(path, state);
    if (!S_ISREG(info.st_mode)) return TESS_OK;
    tess_header header;
    bool ours;
    const tess_status status = tess_header_peek(NULL, path, &header, &ours);
    if (ours) *state = TESS_FOLDER_PUBLISHED;
    return ours ? TESS_OK : status;
}

tess_status tess_series_check_names(const char *folder) {
    tess_io_listing listing;
    tess_status status = tess_io_list(folder, &listing);
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++) {
        const char *name = listing.names[i];
        if (strncmp(name, "step", strlen("step")) != 0) continue;
        char *path;
        tess_folder_state state;
        bool is_folder;
        TESS_TRY_GOTO(tess_io_join(folder, name, &path));
        status = examine_step(path, &state, &is_folder);
        if (status != TESS_ERR_MEMORY) status = TESS_OK;
        if (state == TESS_FOLDER_PUBLISHED) {
            status = TESS_FAIL(TESS_ERR_ARGUMENT,
                               "%s is a checkpoint, but a search takes only the names step-N, with "
                               "no leading zeros or suffix; rename it, or give its own path",
                               path);
        }
        free(path);
    }
cleanup:
    tess_io_listing_free(&listing);
    return status;
}

/* A killed full save leaves ".step-N.<id>.new", and its step may never be saved again. */
static tess_status clear_drafts(const char *folder, int64_t before) {
    tess_io_listing listing;
    tess_status status = tess_io_list(folder, &listing);
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++) {
        char stem[32];
        const char *name = listing.names[i];
        if (name[0] != '.') continue;
        snprintf(stem, sizeof stem, "%.*s", (int)strcspn(name + 1, "."), name + 1);
        const int64_t step = tess_series_step(stem);
        if (step >= 0 && step < before) status = tess_draft_clear(folder, stem);
    }
    tess_io_listing_free(&listing);
    return status;
}

/* `wanted` is the number of whole checkpoints that are still to be kept. */
static tess_status prune_step(const char *path, int64_t *wanted) {
    tess_folder_state state;
    bool is_folder;
    TESS_TRY(examine_step(path, &state, &is_folder));
    if (state == TESS_FOLDER_FOREIGN) return TESS_OK;
    if (state == TESS_FOLDER_PUBLISHED && *wanted > 0) {
        /* A damaged one does not count, and stays until it is older than all that are kept. */
        const tess_status status = tess_series_check(path, false, 0, 1);
        *wanted -= status == TESS_OK;
        return status == TESS_ERR_MEMORY ? status : TESS_OK;
    }
    if (is_folder) return tess_folder_remove(path);
    return unlink(path) == 0 || errno == ENOENT ? TESS_OK : tess_io_errno("remove", path);
}

tess_status tess_series_prune(const char *path, int64_t keep) {
    char *folder, *name;
    TESS_TRY(tess_io_split(path, &folder, &name));
    tess_bytes steps = {0};
    tess_status status = clear_drafts(folder, tess_series_step(name));
    if (status == TESS_OK) status = tess_series_list(folder, &steps);
    int64_t wanted = keep - 1;
    for (int64_t i = 0; i < steps.count / (int64_t)sizeof(int64_t) && status == TESS_OK; i++) {
        const int64_t step = ((const int64_t *)steps.data)[i];
        if (step >= tess_series_step(name)) continue;
        char *older;
        status = tess_series_path(folder, step, &older);
        if (status == TESS_OK) status = prune_step(older, &wanted);
        free(older);
    }
    tess_bytes_free(&steps);
    free(folder);
    free(name);
    return status;
}
