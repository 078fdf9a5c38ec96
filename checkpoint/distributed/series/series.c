#include "checkpoint/distributed/series/series.h"

#include "checkpoint/format/format.h"
#include "checkpoint/native/folder.h"

#include <errno.h>
#include <stdio.h>

#define STEP_PREFIX "step-"
#define OLD_INFIX ".old-"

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

static bool parse_name(const char *name, tess_step *step) {
    char stem[32];
    const size_t length = strcspn(name, ".");
    snprintf(stem, sizeof stem, "%.*s", (int)length, name);
    *step = (tess_step){.number = tess_series_step(stem)};
    if (step->number < 0 || !name[length]) return step->number >= 0;
    if (strncmp(name + length, OLD_INFIX, strlen(OLD_INFIX)) != 0) return false;
    const char *id = name + length + strlen(OLD_INFIX);
    return tess_io_parse_id(id, &step->suffix) && step->suffix && !id[TESS_IO_ID_DIGITS];
}

tess_step_path tess_series_path(const char *folder, const tess_step *step) {
    char name[64] = "", suffix[32] = "";
    if (step->suffix) snprintf(suffix, sizeof suffix, OLD_INFIX TESS_IO_ID, step->suffix);
    if (step->number >= 0) {
        snprintf(name, sizeof name, "%s" STEP_PREFIX "%" PRId64 "%s",
                 folder[strlen(folder) - 1] == '/' ? "" : "/", step->number, suffix);
    }
    tess_step_path path;
    snprintf(path.text, sizeof path.text, "%s%s", folder, name);
    return path;
}

/* Takes the id and the history from a file's header, if it has a sound one of this kind. */
static tess_status read_header(const char *folder, const char *name, tess_header_kind kind,
                               tess_step *step) {
    tess_header header;
    bool ours;
    const tess_status status = tess_header_peek(folder, name, &header, &ours);
    if (status == TESS_ERR_IO || status == TESS_ERR_MEMORY) return status;
    const bool fits = status != TESS_OK || header.kind == kind ||
                      (!folder && header.kind == TESS_HEADER_INDEX); /* stands for its folder */
    if (!ours || !fits) return TESS_OK;
    step->kind = TESS_STEP_OURS;
    step->bad_header = status != TESS_OK;
    if (step->bad_header) return TESS_OK;
    step->id = header.id;
    if (header.history.time_ns > 0 && header.history.run) step->history = header.history;
    return TESS_OK;
}

/* For a folder without a sound index. Shards repeat the history, so it still has its place. */
static tess_status examine_remains(const char *path, tess_step *step) {
    tess_folder_state state;
    TESS_TRY(tess_folder_examine(path, &state));
    if (state == TESS_FOLDER_EMPTY || state == TESS_FOLDER_UNFINISHED) {
        step->kind = TESS_STEP_UNFINISHED;
    }
    if (state != TESS_FOLDER_PUBLISHED) return TESS_OK;
    step->kind = TESS_STEP_OURS;
    step->bad_header = true;
    tess_io_listing listing;
    tess_status status = tess_io_list(path, &listing);
    for (int64_t i = 0; i < listing.count && status == TESS_OK && step->bad_header; i++) {
        uint64_t id;
        if (!tess_shard_name_parse(listing.names[i], &id)) continue;
        status = read_header(path, listing.names[i], TESS_HEADER_SHARD, step);
    }
    tess_io_listing_free(&listing);
    return status;
}

tess_status tess_series_examine(const char *path, tess_step *step) {
    struct stat info;
    step->kind = TESS_STEP_OTHER;
    step->modified_ns = INT64_MAX;
    if (tess_io_stat(path, false, &info) != 0) return tess_io_errno("examine", path);
    step->modified_ns = info.st_mtim.tv_sec * 1000000000LL + info.st_mtim.tv_nsec;
    step->id = tess_digest_int(info.st_ino, step->modified_ns);
    step->is_link = S_ISLNK(info.st_mode);
    if (step->is_link && tess_io_stat(path, true, &info) != 0) return examine_remains(path, step);
    step->is_folder = S_ISDIR(info.st_mode);
    if (!step->is_folder) return read_header(NULL, path, TESS_HEADER_FULL, step);
    TESS_TRY(read_header(path, TESS_INDEX_NAME, TESS_HEADER_INDEX, step));
    return step->kind == TESS_STEP_OURS && !step->bad_header ? TESS_OK
                                                             : examine_remains(path, step);
}

static int last_written_first(const void *left, const void *right) {
    const tess_step *a = left, *b = right;
    const int order = tess_order(b->history.time_ns, a->history.time_ns);
    if (order || a->number != b->number) return order ? order : tess_order(b->number, a->number);
    return (a->suffix > b->suffix) - (a->suffix < b->suffix);
}

/* The first step from `from` on that has a history, and is of `run` unless that is 0. */
static tess_step *next_recorded(const tess_series *series, tess_step *from, uint64_t run) {
    for (; from < series->steps + series->count && from->history.time_ns; from++) {
        if (!run || from->history.run == run) return from;
    }
    return NULL;
}

/* The later of `recorded`, which may be NULL, and the highest step below `number` that has no
 * history. Such a step was not there when `recorded` was written if it is higher than all were. */
static tess_step *later_of(const tess_series *series, tess_step *recorded, int64_t number) {
    int64_t low = 0;
    for (int64_t high = series->count; low < high;) {
        const tess_step *middle = &series->steps[(low + high) / 2];
        if (middle->history.time_ns || middle->number >= number) {
            low = (low + high) / 2 + 1;
        } else {
            high = (low + high) / 2;
        }
    }
    while (low < series->count && series->steps[low].kind == TESS_STEP_UNFINISHED) low++;
    if (low == series->count) return recorded;
    tess_step *other = &series->steps[low];
    return !recorded || other->number > (int64_t)recorded->history.highest ? other : recorded;
}

tess_step *tess_series_with_id(const tess_series *series, uint64_t id) {
    for (tess_step *step = series->steps; step < series->steps + series->count; step++) {
        if (step->id == id && step->kind != TESS_STEP_UNFINISHED) return step;
    }
    return NULL;
}

void tess_series_trace(tess_series *series, tess_step *tip) {
    for (int64_t i = 0; i < series->count; i++) series->steps[i].in_line = false;
    tess_step *older = series->steps; /* than all in the line so far */
    tess_history latest = {0};        /* of the run that is being followed */
    for (tess_step *step = tip; step; step = step->previous) {
        step->in_line = true;
        tess_step *previous;
        if (step->history.time_ns) {
            if (step->history.run != latest.run) latest = step->history;
            older = step + 1;
            previous = next_recorded(series, older, latest.run);
            previous = previous ? later_of(series, previous, step->number)
                                : tess_series_with_id(series, latest.base);
        } else {
            previous = next_recorded(series, older, 0);
            if (previous && (int64_t)previous->history.highest >= step->number) previous = NULL;
            previous = later_of(series, previous, step->number);
        }
        step->previous = previous && !previous->in_line ? previous : NULL;
    }
}

/* Without its header, a step is taken to be older if it is lower and was changed earlier. */
static bool may_be_head(const tess_series *series, const tess_step *step) {
    const tess_step *head = series->head;
    return step->number >= head->number ||
           (head->history.time_ns && step->modified_ns >= head->modified_ns);
}

tess_status tess_series_scan(const char *folder, tess_series *series) {
    *series = (tess_series){0};
    tess_io_listing listing;
    tess_failure failure = {0};
    tess_status status = tess_io_list(folder, &listing);
    if (status != TESS_ERR_NOT_FOUND) TESS_TRY(status);
    TESS_TRY_GOTO(TESS_NEW(series->steps, listing.count + 1));
    for (int64_t i = 0; i < listing.count; i++) {
        tess_step *step = &series->steps[series->count];
        if (!parse_name(listing.names[i], step)) continue;
        status = tess_series_examine(tess_series_path(folder, step).text, step);
        if (status == TESS_ERR_NOT_FOUND) continue; /* removed just now */
        step->unreadable = status == TESS_ERR_IO;
        if (!step->unreadable) TESS_TRY_GOTO(status);
        if (step->unreadable) tess_failure_capture(&failure, status);
        series->count++;
    }
    qsort(series->steps, (size_t)series->count, sizeof *series->steps, last_written_first);
    series->head = later_of(series, next_recorded(series, series->steps, 0), INT64_MAX);
    status = TESS_OK;
    for (const tess_step *step = series->steps; step < series->steps + series->count; step++) {
        if (step->unreadable && may_be_head(series, step)) status = tess_failure_raise(&failure);
    }
cleanup:
    tess_io_listing_free(&listing);
    return status;
}

tess_status tess_series_check(const char *path, bool payload, int32_t part, int32_t parts) {
    tess_reader *reader;
    TESS_TRY(tess_reader_create(path, NULL, &reader));
    const tess_status status = tess_reader_check_part(reader, payload, part, parts);
    tess_reader_release(&reader);
    return status;
}

tess_status tess_series_check_names(const char *folder) {
    tess_io_listing listing;
    tess_status status = tess_io_list(folder, &listing);
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++) {
        const char *name = listing.names[i];
        if (strncmp(name, "step", strlen("step")) != 0) continue;
        char *path;
        tess_step step = {0};
        TESS_TRY_GOTO(tess_io_join(folder, name, &path));
        status = tess_series_examine(path, &step);
        if (status != TESS_ERR_MEMORY) status = TESS_OK;
        if (step.kind == TESS_STEP_OURS && !step.is_link) {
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
