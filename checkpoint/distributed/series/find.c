#include "checkpoint/distributed/ranks/together.h"
#include "checkpoint/distributed/series/journal.h"
#include "checkpoint/native/folder.h"

#include <tessera/checkpoint.h>
#include <unistd.h>

#define FINDING "finding a checkpoint"

typedef struct search {
    const char *folder;
    tess_find_opts opts;
    const tess_control *control;
    /* Rank 0 alone looks at the folder, so all ranks try the same steps: the line, from its end,
     * and then those outside it. */
    tess_bytes steps;
    tess_step_path path; /* of the step being tried */
    tess_found_checkpoint *found;
    size_t reason_capacity;
    bool damaged; /* some step of the line */
} search;

/* The folder may be a checkpoint too: ours, one in another format, or none but a place for logs. */
static tess_status add_folder(search *s, tess_folder_state state, const tess_series *series) {
    if (state == TESS_FOLDER_EMPTY) return TESS_OK;
    if (state != TESS_FOLDER_PUBLISHED) {
        if (!series->head) TESS_TRY(tess_series_check_names(s->folder));
        if (series->count > 0) return TESS_OK;
    }
    if (state == TESS_FOLDER_FOREIGN) {
        const tess_status status = tess_series_check(s->folder, false, -1, 1);
        if (status == TESS_ERR_MEMORY) return status;
        if (status == TESS_ERR_NOT_FOUND) return TESS_OK;
    }
    tess_step itself = {.number = -1, .in_line = state != TESS_FOLDER_UNFINISHED};
    TESS_TRY(tess_series_examine(s->folder, &itself));
    return tess_bytes_append(&s->steps, &itself, sizeof itself);
}

static tess_status list_steps(void *user) {
    search *s = user;
    tess_folder_state state;
    tess_series series = {0};
    tess_status status = tess_folder_examine(s->folder, &state);
    if (status == TESS_ERR_EXISTS)
        return add_folder(s, TESS_FOLDER_PUBLISHED, &series); /* a file */
    TESS_TRY(status);
    TESS_TRY_GOTO(tess_series_scan(s->folder, &series));
    tess_step *tip = series.head;
    if (s->opts.own_line) tip = tess_journal_tip(s->control->context, &series, NULL, INT64_MAX);
    tess_series_trace(&series, tip);
    for (const tess_step *step = tip; step; step = step->previous) {
        TESS_TRY_GOTO(tess_bytes_append(&s->steps, step, sizeof *step));
    }
    if (!s->opts.own_line) TESS_TRY_GOTO(add_folder(s, state, &series));
    for (const tess_step *step = series.steps; step < series.steps + series.count; step++) {
        if (step->in_line ||
            (tess_journal_deeds(s->control->context, step->id) & TESS_DEED_DAMAGED)) {
            continue;
        }
        TESS_TRY_GOTO(tess_bytes_append(&s->steps, step, sizeof *step));
    }
cleanup:
    free(series.steps);
    return status;
}

static tess_status check_step(void *user) {
    const search *s = user;
    return tess_series_check(s->path.text, !s->opts.skip_payload, s->control->rank,
                             s->control->size);
}

static tess_status pass_over(search *s, const char *reason) {
    tess_found_checkpoint *found = s->found;
    const size_t length = strlen(s->path.text);
    if (strncmp(reason, s->path.text, length) == 0 && strncmp(reason + length, ": ", 2) == 0) {
        reason += length + 2;
    }
    TESS_TRY(TESS_RESERVE(found->passed_over, s->reason_capacity, found->passed_over_count + 1));
    char **slot = (char **)&found->passed_over[found->passed_over_count];
    TESS_TRY(tess_string_format(slot, "%s: %s", s->path.text, reason));
    found->passed_over_count++;
    return TESS_OK;
}

static tess_status try_step(search *s, const tess_step *step) {
    s->path = tess_series_path(s->folder, step);
    tess_status status = tess_together_work(s->control, check_step, s, FINDING);
    int deeds = TESS_DEED_DAMAGED;
    if (status == TESS_OK) {
        deeds = TESS_DEED_FOUND | (s->opts.skip_payload ? 0 : TESS_DEED_VERIFIED);
        s->found->step = step->number < 0 ? tess_series_step(s->folder) : step->number;
        status = tess_string_copy(s->path.text, (char **)&s->found->path);
    } else {
        /* Other failures say nothing against the checkpoint, so an older one must not be used. */
        if (!tess_series_is_damage(status)) return status;
        tess_failure failure;
        tess_failure_capture(&failure, status);
        s->damaged = true;
        status = pass_over(s, failure.text);
    }
    if (status == TESS_OK && s->control->rank == 0) {
        status = tess_journal_add(s->control->context, deeds, step);
    }
    return tess_control_agree(s->control, status, 0, FINDING);
}

/* Lists the steps that were not tried: later ones that are unfinished, first; those that a damaged
 * header leaves without a place in the history; and the abandoned ones, last. */
static tess_status list_rest(search *s, const tess_step *steps, int64_t count, int64_t tried) {
    tess_found_checkpoint *found = s->found;
    int64_t unfinished = 0;
    for (const tess_step *step = steps + tried; step < steps + count; step++) {
        s->path = tess_series_path(s->folder, step);
        if (step->in_line && step->bad_header && steps->history.time_ns) {
            TESS_TRY(pass_over(s, "its header is damaged, so it may be the last that was written"));
        }
        if (step->kind != TESS_STEP_UNFINISHED || (found->path && step->number <= found->step)) {
            continue;
        }
        TESS_TRY(pass_over(s, "its save did not finish"));
        const char **first = (const char **)found->passed_over + unfinished;
        const char *added = found->passed_over[found->passed_over_count - 1];
        memmove((void *)(first + 1), first,
                (size_t)(found->passed_over_count - ++unfinished) * sizeof *first);
        *first = added;
    }
    for (const tess_step *step = steps + tried; step < steps + count; step++) {
        const bool later =
            step->kind == TESS_STEP_OTHER && found->path && step->number > found->step;
        if (step->in_line || (step->kind != TESS_STEP_OURS && !later)) continue;
        s->path = tess_series_path(s->folder, step);
        TESS_TRY(pass_over(s, "it was abandoned by a roll-back or a fresh start"));
        found->abandoned_count++;
    }
    return TESS_OK;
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
    const int64_t in_line = found->passed_over_count - found->abandoned_count;
    const bool aside = in_line > 0 && found->abandoned_count > 0;
    return TESS_FAIL(
        s->damaged ? TESS_ERR_CORRUPT : TESS_ERR_NOT_FOUND, "%s has no whole checkpoint: %s%s%s%s",
        s->folder, found->passed_over[0], in_line > 1 ? "; nor is any earlier one whole" : "",
        aside ? "; only its own path resumes " : "", aside ? found->passed_over[in_line] : "");
}

tess_status tess_checkpoint_find(tess_mesh *mesh, const char *folder, const tess_find_opts *opts,
                                 tess_found_checkpoint **found) {
    if (found) *found = NULL;
    TESS_REQUIRE(mesh);
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    search s = {.folder = folder, .control = control};
    tess_status status = start(&s, opts, found);
    const int64_t settings[] = {s.opts.skip_payload != 0, s.opts.own_line != 0, s.opts.before_step};
    const uint64_t digest =
        tess_digest_bytes(tess_digest_string(0, folder), settings, sizeof settings);
    TESS_TRY_GOTO(tess_control_agree(control, status, digest, FINDING));
    TESS_TRY_GOTO(tess_together_work(control, control->rank ? NULL : list_steps, &s, FINDING));
    TESS_TRY_GOTO(tess_together_share(control, &s.steps, 1, FINDING));
    const tess_step *steps = (const tess_step *)s.steps.data;
    const int64_t count = s.steps.count / (int64_t)sizeof *steps;
    int64_t tried = 0;
    for (; tried < count && steps[tried].in_line && !s.found->path; tried++) {
        if (s.opts.before_step && steps[tried].number >= s.opts.before_step) continue;
        TESS_TRY_GOTO(try_step(&s, &steps[tried]));
    }
    TESS_TRY_GOTO(tess_control_agree(control, list_rest(&s, steps, count, tried), 0, FINDING));
    status = verdict(&s);
    *found = s.found;
    s.found = NULL;
cleanup:
    tess_found_checkpoint_release(&s.found);
    tess_bytes_free(&s.steps);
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

typedef struct claiming {
    tess_context *context;
    const char *folder;
} claiming;

static tess_status claim_folder(void *user) {
    const claiming *c = user;
    tess_series series = {0};
    tess_folder_state state;
    TESS_TRY(tess_folder_examine(c->folder, &state));
    const tess_status status = tess_journal_claim(c->context, c->folder, &series);
    free(series.steps);
    TESS_TRY(status);
    return access(c->folder, W_OK | X_OK) == 0 ? TESS_OK : tess_io_errno("write in", c->folder);
}

tess_status tess_checkpoint_claim(tess_mesh *mesh, const char *folder) {
    TESS_REQUIRE(mesh);
    const char *what = "claiming a folder";
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    const tess_status status =
        folder && *folder ? TESS_OK : TESS_FAIL(TESS_ERR_ARGUMENT, "%s: it is NULL or empty", what);
    TESS_TRY(tess_control_agree(control, status, tess_digest_string(0, folder), what));
    claiming c = {control->context, folder};
    return tess_together_work(control, control->rank ? NULL : claim_folder, &c, what);
}
