#include "checkpoint/distributed/series/keep.h"

#include "checkpoint/io/draft.h"
#include "checkpoint/native/folder.h"

#include <errno.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define PRUNING "removing older checkpoints"

static bool is_damaged(tess_context *context, const tess_step *step) {
    return tess_journal_deeds(context, step->id) & TESS_DEED_DAMAGED;
}

/* Later than every checkpoint here, whatever the hosts' clocks say. */
static tess_history start_history(const tess_series *series, int64_t number) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    tess_history history = {.time_ns = now.tv_sec * 1000000000LL + now.tv_nsec};
    for (const tess_step *step = series->steps; step < series->steps + series->count; step++) {
        history.time_ns =
            tess_max(history.time_ns, tess_min(step->history.time_ns, INT64_MAX - 1) + 1);
        if (step->kind != TESS_STEP_UNFINISHED) number = tess_max(number, step->number);
    }
    history.highest = (uint64_t)number;
    return history;
}

/* Continues the head's run, unless whole checkpoints lie between the head and `tip`. Leaves the
 * line that the save joins traced, and returns its first step. */
static tess_step *choose_run(tess_context *context, tess_series *series, tess_step *tip,
                             tess_history *history) {
    tess_series_trace(series, series->head);
    const tess_step *step = series->head;
    while (step && step != tip && is_damaged(context, step)) step = step->previous;
    const bool continues = tip && step == tip && series->head->history.time_ns;
    history->run = continues ? series->head->history.run : tess_io_new_id();
    if (continues) return series->head;
    tess_series_trace(series, tip);
    return tip;
}

static tess_status set_aside(const char *folder, const tess_step *step, char **aside) {
    const tess_step renamed = {.number = step->number, .suffix = tess_io_new_id()};
    TESS_TRY(tess_string_copy(tess_series_path(folder, &renamed).text, aside));
    const tess_step_path path = tess_series_path(folder, step);
    return rename(path.text, *aside) == 0 ? TESS_OK : tess_io_errno("move aside", path.text);
}

static tess_status enter(const char *folder, tess_series *series, int64_t number,
                         const tess_state_dict *state, tess_history *history, char **aside) {
    tess_context *context = state->context;
    TESS_TRY(tess_journal_claim(context, folder, series));
    tess_step *tip = tess_journal_tip(context, series, state, number);
    tess_series_trace(series, tip);
    if (tip && tip->number > number) {
        while (tip && tip->number >= number) tip = tip->previous;
    }
    *history = start_history(series, number);
    history->parent = !tip                   ? state->loaded_id
                      : tip->number < number ? tip->id
                                             : tip->history.parent;
    const tess_step *base = choose_run(context, series, tip, history);
    while (base && (base->history.run == history->run || base->number >= number)) {
        base = base->previous;
    }
    history->base = base ? base->id : 0;

    for (const tess_step *step = series->steps; step < series->steps + series->count; step++) {
        if (step->number != number || step->suffix || step->kind != TESS_STEP_OURS) continue;
        if (!step->in_line && !is_damaged(context, step)) return set_aside(folder, step, aside);
    }
    return TESS_OK;
}

tess_status tess_series_enter(const char *path, const tess_state_dict *state, bool unhealthy,
                              tess_manifest *manifest, char **aside) {
    char *folder, *name;
    TESS_TRY(tess_io_split(path, &folder, &name));
    tess_series series = {0};
    tess_status status;
    TESS_TRY_GOTO(enter(folder, &series, tess_series_step(name), state, &manifest->history, aside));
    manifest->history.unhealthy = unhealthy;
    const tess_step own = {.id = manifest->id, .history = manifest->history};
    status = tess_journal_add(state->context, TESS_DEED_SAVED | TESS_DEED_VERIFIED, &own);
cleanup:
    free(series.steps);
    free(folder);
    free(name);
    return status;
}

typedef struct candidate {
    tess_step step;
    int64_t deeds;
} candidate;

typedef struct pruning {
    const tess_control *control;
    char *folder;
    int64_t number;  /* of the new checkpoint */
    tess_bytes line; /* of candidates: those of its line that are ours to remove, from itself on */
    int64_t count, next;
    bool stalled;
} pruning;

static const candidate *candidate_at(const pruning *p, int64_t index) {
    return (const candidate *)p->line.data + index;
}

static tess_status remove_step(const char *folder, const tess_step *step) {
    const tess_step_path path = tess_series_path(folder, step);
    if (step->is_folder) return tess_folder_remove(path.text);
    return unlink(path.text) == 0 || errno == ENOENT ? TESS_OK : tess_io_errno("remove", path.text);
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

/* Also removes unfinished saves. A symbolic link is the user's. */
static tess_status list_line(void *user) {
    pruning *p = user;
    tess_status status;
    tess_series series = {0};
    tess_step *own = NULL;
    TESS_TRY_GOTO(clear_drafts(p->folder, p->number));
    TESS_TRY_GOTO(tess_series_scan(p->folder, &series));
    for (tess_step *step = series.steps; step < series.steps + series.count; step++) {
        if (step->number == p->number && !step->suffix) own = step;
        if (step->number < p->number && step->kind == TESS_STEP_UNFINISHED && !step->is_link) {
            TESS_TRY_GOTO(remove_step(p->folder, step));
        }
    }
    tess_series_trace(&series, own);
    for (const tess_step *step = p->stalled ? NULL : own; step; step = step->previous) {
        if (step != own && (step->kind != TESS_STEP_OURS || step->is_link)) continue;
        if (step->number > p->number) continue;
        const candidate c = {*step, tess_journal_deeds(p->control->context, step->id)};
        TESS_TRY_GOTO(tess_bytes_append(&p->line, &c, sizeof c));
    }
cleanup:
    free(series.steps);
    return status;
}

/* The payload is read only if this job has neither written nor read it before. */
static tess_status check_next(void *user) {
    const pruning *p = user;
    const candidate *c = candidate_at(p, p->next);
    const tess_step_path path = tess_series_path(p->folder, &c->step);
    const int32_t rank = p->control->rank;
    if (!(c->deeds & TESS_DEED_VERIFIED)) {
        return tess_series_check(path.text, true, rank, p->control->size);
    }
    return rank || p->next == 0 ? TESS_OK : tess_series_check(path.text, false, 0, 1);
}

static tess_status count_next(pruning *p, int64_t *wanted) {
    const candidate *c = candidate_at(p, p->next);
    if (c->step.history.unhealthy || c->deeds & TESS_DEED_DAMAGED) return TESS_OK;
    const tess_status verdict = tess_together_work(p->control, check_next, p, PRUNING);
    if (verdict == TESS_ERR_IO || verdict == TESS_ERR_UNSUPPORTED) return TESS_OK;
    if (!tess_series_is_damage(verdict)) TESS_TRY(verdict);
    *wanted -= verdict == TESS_OK;
    const int deed = verdict == TESS_OK ? TESS_DEED_VERIFIED : TESS_DEED_DAMAGED;
    const bool news = p->control->rank == 0 && !(c->deeds & deed);
    const tess_status status =
        news ? tess_journal_add(p->control->context, deed, &c->step) : TESS_OK;
    return tess_control_agree(p->control, status, 0, PRUNING);
}

/* From the oldest on, so that a kill leaves no gap in the line. */
static tess_status remove_rest(void *user) {
    const pruning *p = user;
    for (int64_t i = p->count - 1; i >= p->next; i--) {
        TESS_TRY(remove_step(p->folder, &candidate_at(p, i)->step));
    }
    return TESS_OK;
}

tess_status tess_series_prune(const tess_control *control, const char *path, int64_t keep,
                              bool stalled) {
    pruning p = {control, .number = tess_series_step(path), .stalled = stalled};
    char *name;
    tess_status status;
    TESS_TRY_GOTO(tess_control_agree(control, tess_io_split(path, &p.folder, &name), 0, PRUNING));
    TESS_TRY_GOTO(tess_together_work(control, control->rank ? NULL : list_line, &p, PRUNING));
    TESS_TRY_GOTO(tess_together_share(control, &p.line, 1, PRUNING));
    p.count = p.line.count / (int64_t)sizeof(candidate);
    for (; keep > 0 && keep < p.count - p.next; p.next++) TESS_TRY_GOTO(count_next(&p, &keep));
    if (keep == 0) {
        status = tess_together_work(control, control->rank ? NULL : remove_rest, &p, PRUNING);
    }
cleanup:
    tess_bytes_free(&p.line);
    free(p.folder);
    free(name);
    return status;
}
