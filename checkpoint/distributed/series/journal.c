#include "checkpoint/distributed/series/journal.h"

#include "dtensor/runtime/services.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

enum { MAX_CLAIMS = 32 };

typedef struct entry {
    int deeds;
    uint64_t id, run;
    int64_t time_ns;
} entry;

/* All zeros is a free one. */
typedef struct claim {
    char *folder;
    int fd;            /* of its lock file; -1 if that cannot be made */
    int64_t newest_ns; /* of the checkpoints that were there before; -1 until they are known */
    bool made;
} claim;

typedef struct journal {
    tess_bytes entries;
    claim claims[MAX_CLAIMS]; /* one more takes the place of the oldest */
    int64_t claim_count;
} journal;

/* A background save shares the journal with the program's thread. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static tess_step_path lock_path(const char *folder) {
    tess_step_path path;
    snprintf(path.text, sizeof path.text, "%s/" TESS_LOCK_NAME, folder);
    return path;
}

/* The file may have been removed since it was opened, by its last holder or with the folder. */
static bool is_current(const claim *c) {
    struct stat held, named;
    return fstat(c->fd, &held) == 0 && stat(lock_path(c->folder).text, &named) == 0 &&
           held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

static void drop_claim(claim *c) {
    if (!c->folder) return;
    if (is_current(c)) (void)unlink(lock_path(c->folder).text);
    if (c->fd >= 0) close(c->fd);
    if (c->made) (void)rmdir(c->folder);
    free(c->folder);
    *c = (claim){0};
}

static void release_journal(void *data) {
    journal *j = data;
    for (int i = 0; i < MAX_CLAIMS; i++) drop_claim(&j->claims[i]);
    tess_bytes_free(&j->entries);
    free(j);
}

static tess_status get_journal(tess_context *context, journal **out) {
    *out = tess_context_journal(context)->data;
    if (*out) return TESS_OK;
    TESS_TRY(TESS_NEW(*out, 1));
    *tess_context_journal(context) = (tess_attachment){*out, release_journal};
    return TESS_OK;
}

static int64_t list_entries(tess_context *context, const entry **entries) {
    const journal *j = tess_context_journal(context)->data;
    *entries = j ? (const entry *)j->entries.data : NULL;
    return j ? j->entries.count / (int64_t)sizeof(entry) : 0;
}

tess_status tess_journal_add(tess_context *context, int deeds, const tess_step *step) {
    const entry added = {deeds, step->id, step->history.run, step->history.time_ns};
    journal *j;
    pthread_mutex_lock(&mutex);
    tess_status status = get_journal(context, &j);
    if (status == TESS_OK) status = tess_bytes_append(&j->entries, &added, sizeof added);
    pthread_mutex_unlock(&mutex);
    return status;
}

int tess_journal_deeds(tess_context *context, uint64_t id) {
    const int verdicts = TESS_DEED_VERIFIED | TESS_DEED_DAMAGED;
    const entry *entries;
    int deeds = 0;
    pthread_mutex_lock(&mutex);
    for (int64_t i = list_entries(context, &entries) - 1; i >= 0; i--) {
        if (entries[i].id == id) deeds |= entries[i].deeds & (deeds & verdicts ? ~verdicts : ~0);
    }
    pthread_mutex_unlock(&mutex);
    return deeds;
}

tess_status tess_journal_add_load(tess_state_dict *state, const char *path, bool partial) {
    tess_step step = {0};
    TESS_TRY(tess_series_examine(path, &step));
    if (partial && !(tess_journal_deeds(state->context, step.id) & TESS_DEED_FOUND)) return TESS_OK;
    state->loaded_id = step.id;
    return tess_journal_add(state->context, TESS_DEED_LOADED, &step);
}

/* A save that failed, or was removed by hand, stands for the one before it in its run. */
static tess_step *step_of(const tess_series *series, const entry *e) {
    if (e->deeds & TESS_DEED_LOADED) return tess_series_with_id(series, e->id);
    for (int64_t i = 0; e->deeds & TESS_DEED_SAVED && i < series->count; i++) {
        const tess_history *history = &series->steps[i].history;
        if (history->run == e->run && history->time_ns <= e->time_ns) return &series->steps[i];
    }
    return NULL;
}

tess_step *tess_journal_tip(tess_context *context, const tess_series *series,
                            const tess_state_dict *state, int64_t number) {
    const uint64_t own_id = state ? state->loaded_id : 0;
    tess_step *saved = NULL, *loaded = NULL; /* the latest save, and a load after it */
    const entry *entries;
    pthread_mutex_lock(&mutex);
    for (int64_t i = list_entries(context, &entries) - 1; i >= 0 && !saved; i--) {
        tess_step *step = step_of(series, &entries[i]);
        if (entries[i].deeds & TESS_DEED_SAVED) {
            saved = step;
        } else if (step && (!loaded || step->id == own_id)) {
            loaded = step;
        }
    }
    pthread_mutex_unlock(&mutex);
    if (!saved || !loaded) return saved ? saved : loaded;
    /* A program may load an old step just to evaluate it. */
    return loaded->id == own_id || number <= saved->number ? loaded : saved;
}

static tess_status refuse(const claim *c) {
    char holder[128] = "";
    (void)!read(c->fd, holder, sizeof holder - 1);
    return TESS_FAIL(TESS_ERR_STATE, "another job is saving to %s: %.*s", c->folder,
                     (int)strcspn(holder, "\n"), holder);
}

/* Unlike flock's, this lock spans the hosts of GPFS, and no forked child keeps it. The job that
 * this one replaces may still be dying, so it gets a few seconds. */
static tess_status take_lock(claim *c) {
    for (int tries = 0;;) {
        c->fd = open(lock_path(c->folder).text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
        if (c->fd < 0) return TESS_OK;
        const struct flock whole = {.l_type = F_WRLCK};
        const bool taken =
            fcntl(c->fd, F_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES);
        if (!taken && is_current(c)) break;
        const tess_status status = tess_io_back_off(&tries) ? TESS_OK : refuse(c);
        close(c->fd);
        c->fd = -1;
        TESS_TRY(status);
    }
    char host[64] = "";
    (void)gethostname(host, sizeof host - 1);
    (void)fchmod(c->fd, 0666); /* a colleague may restart the job */
    (void)dprintf(c->fd, "process %d on %s\n", (int)getpid(), host);
    return TESS_OK;
}

/* Only the program's thread uses the claims. */
static claim *slot_for(journal *j, const char *folder) {
    for (claim *c = j->claims; c < j->claims + MAX_CLAIMS; c++) {
        if (c->folder && strcmp(c->folder, folder) == 0) return c;
    }
    claim *oldest = &j->claims[j->claim_count++ % MAX_CLAIMS];
    drop_claim(oldest);
    return oldest;
}

/* Takes over `fresh`, and locks its folder unless the slot has the lock already. */
static tess_status renew(claim *slot, claim fresh) {
    if (!slot->folder) {
        *slot = fresh;
        return take_lock(slot);
    }
    free(fresh.folder);
    if (is_current(slot)) return TESS_OK;
    if (slot->fd >= 0) close(slot->fd);
    return take_lock(slot);
}

tess_status tess_journal_claim(tess_context *context, const char *folder, tess_series *series) {
    journal *j;
    pthread_mutex_lock(&mutex);
    const tess_status status = get_journal(context, &j);
    pthread_mutex_unlock(&mutex);
    TESS_TRY(status);
    claim fresh = {.fd = -1, .newest_ns = -1};
    TESS_TRY(tess_io_make_folders(folder, &fresh.made));
    fresh.folder = realpath(folder, NULL);
    if (!fresh.folder) return tess_io_errno("resolve", folder);
    claim *c = slot_for(j, fresh.folder);
    TESS_TRY(renew(c, fresh));
    TESS_TRY(tess_series_scan(folder, series));
    const tess_step *newest = series->count ? series->steps : &(tess_step){0};
    if (c->newest_ns < 0) c->newest_ns = newest->history.time_ns;
    if (newest->history.time_ns <= c->newest_ns || tess_journal_deeds(context, newest->id)) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_STATE, "another job is saving to %s: it has written %s", folder,
                     tess_series_path(folder, newest).text);
}
