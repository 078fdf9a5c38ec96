#include "checkpoint/distributed/ranks/together.h"
#include "checkpoint/distributed/series/series.h"
#include "checkpoint/native/folder.h"

#include <sys/stat.h>
#include <tessera/checkpoint.h>

#define FINDING "finding a checkpoint"

/* Rank 0 alone looks at the folder, so all ranks try the same candidates. */
typedef struct candidate {
    int64_t step; /* -1: the folder itself */
    int64_t unfinished;
} candidate;

typedef struct search {
    const char *folder;
    tess_find_opts opts;
    const tess_control *control;
    tess_bytes candidates;
    char *path; /* of the candidate being tried */
    tess_found_checkpoint *found;
    size_t reason_capacity;
    bool published, damaged; /* of some candidate */
} search;

static tess_status add_step(search *s, int64_t step) {
    char *path;
    TESS_TRY(tess_series_path(s->folder, step, &path));
    tess_folder_state state;
    const tess_status status = tess_folder_examine(path, &state);
    free(path);
    if (status == TESS_ERR_MEMORY) return status;
    const candidate c = {step, status == TESS_OK &&
                                   (state == TESS_FOLDER_EMPTY || state == TESS_FOLDER_UNFINISHED)};
    s->published |= !c.unfinished;
    return tess_bytes_append(&s->candidates, &c, sizeof c);
}

static tess_status list_candidates(void *user) {
    search *s = user;
    tess_folder_state state;
    tess_status status = tess_folder_examine(s->folder, &state);
    if (status == TESS_ERR_EXISTS) state = TESS_FOLDER_PUBLISHED; /* a single file */
    if (status != TESS_ERR_EXISTS) TESS_TRY(status);

    tess_bytes steps = {0};
    status = status == TESS_OK ? tess_series_list(s->folder, &steps) : TESS_OK;
    const int64_t count = steps.count / (int64_t)sizeof(int64_t);
    for (int64_t i = 0; i < count && status == TESS_OK; i++) {
        status = add_step(s, ((const int64_t *)steps.data)[i]);
    }
    tess_bytes_free(&steps);
    if (status != TESS_OK || state == TESS_FOLDER_EMPTY) return status;
    if (state != TESS_FOLDER_PUBLISHED && !s->published)
        TESS_TRY(tess_series_check_names(s->folder));
    if (state != TESS_FOLDER_PUBLISHED && count > 0) return TESS_OK;
    if (state == TESS_FOLDER_FOREIGN) {
        /* A checkpoint in another format, or just a folder with logs in it. */
        status = tess_series_check(s->folder, false, -1, 1);
        if (status == TESS_ERR_MEMORY) return status;
        if (status == TESS_ERR_NOT_FOUND) return TESS_OK;
    }
    const candidate itself = {-1, state == TESS_FOLDER_UNFINISHED};
    return tess_bytes_append(&s->candidates, &itself, sizeof itself);
}

static tess_status check_candidate(void *user) {
    const search *s = user;
    return tess_series_check(s->path, !s->opts.skip_payload, s->control->rank, s->control->size);
}

static tess_status pass_over(search *s, const char *reason) {
    tess_found_checkpoint *found = s->found;
    const size_t length = strlen(s->path);
    if (strncmp(reason, s->path, length) == 0 && strncmp(reason + length, ": ", 2) == 0) {
        reason += length + 2;
    }
    TESS_TRY(TESS_RESERVE(found->passed_over, s->reason_capacity, found->passed_over_count + 1));
    char **slot = (char **)&found->passed_over[found->passed_over_count];
    TESS_TRY(tess_string_format(slot, "%s: %s", s->path, reason));
    found->passed_over_count++;
    return TESS_OK;
}

static tess_status try_candidate(search *s, const candidate *c) {
    free(s->path);
    s->path = NULL;
    tess_status status = c->step < 0 ? tess_string_copy(s->folder, &s->path)
                                     : tess_series_path(s->folder, c->step, &s->path);
    TESS_TRY(tess_control_agree(s->control, status, 0, FINDING));
    tess_failure failure = {.text = "its save did not finish"};
    if (!c->unfinished) {
        status = tess_together_work(s->control, check_candidate, s, FINDING);
        if (status == TESS_OK) {
            s->found->step = tess_series_step(s->path);
            s->found->path = s->path;
            s->path = NULL;
            return TESS_OK;
        }
        /* Other failures say nothing against the checkpoint, so an older one must not be used. */
        if (status != TESS_ERR_CORRUPT && status != TESS_ERR_IO && status != TESS_ERR_NOT_FOUND) {
            return status;
        }
        tess_failure_capture(&failure, status);
        s->damaged = true;
    }
    return tess_control_agree(s->control, pass_over(s, failure.text), 0, FINDING);
}

static tess_status start(search *s, const tess_find_opts *opts, tess_found_checkpoint **found) {
    if (!s->folder || !*s->folder || !found) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, FINDING ": the folder is empty or an argument is NULL");
    }
    TESS_TRY(TESS_IMPORT(tess_find_opts, &s->opts, opts));
    TESS_TRY(tess_reserved_check(s->opts.reserved, "tess_find_opts"));
    TESS_TRY(TESS_NEW(s->found, 1));
    s->found->step = -1;
    return TESS_OK;
}

static tess_status verdict(const search *s) {
    const tess_found_checkpoint *found = s->found;
    if (found->path) return TESS_OK;
    if (found->passed_over_count == 0) {
        return TESS_FAIL(TESS_ERR_NOT_FOUND, "%s has no checkpoint", s->folder);
    }
    return TESS_FAIL(s->damaged ? TESS_ERR_CORRUPT : TESS_ERR_NOT_FOUND,
                     "%s has no whole checkpoint: %s%s", s->folder, found->passed_over[0],
                     found->passed_over_count > 1 ? "; nor is any earlier one whole" : "");
}

tess_status tess_checkpoint_find(tess_mesh *mesh, const char *folder, const tess_find_opts *opts,
                                 tess_found_checkpoint **found) {
    if (found) *found = NULL;
    TESS_REQUIRE(mesh);
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    search s = {.folder = folder, .control = control};
    tess_status status = start(&s, opts, found);
    const uint64_t digest = tess_digest_string(s.opts.skip_payload != 0, folder);
    TESS_TRY_GOTO(tess_control_agree(control, status, digest, FINDING));
    TESS_TRY_GOTO(tess_together_work(control, control->rank ? NULL : list_candidates, &s, FINDING));
    TESS_TRY_GOTO(tess_together_share(control, &s.candidates, 1, FINDING));
    const candidate *candidates = (const candidate *)s.candidates.data;
    for (int64_t i = 0; i < s.candidates.count / (int64_t)sizeof *candidates && !s.found->path;
         i++) {
        TESS_TRY_GOTO(try_candidate(&s, &candidates[i]));
    }
    status = verdict(&s);
    *found = s.found;
    s.found = NULL;
cleanup:
    tess_found_checkpoint_release(&s.found);
    tess_bytes_free(&s.candidates);
    free(s.path);
    return status;
}

void tess_found_checkpoint_release(tess_found_checkpoint **found) {
    if (!found || !*found) return;
    for (int64_t i = 0; i < (*found)->passed_over_count; i++)
        free((void *)(*found)->passed_over[i]);
    free((void *)(*found)->passed_over);
    free((void *)(*found)->path);
    free(*found);
    *found = NULL;
}
