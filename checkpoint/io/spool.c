#include "checkpoint/io/spool.h"

#include "checkpoint/io/thread.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOT_COUNT = 4, THREAD_COUNT = 2, SLOT_BYTES = 4 << 20, HUGE_PAGE_BYTES = 2 << 20 };

/* data[i] belongs at file offset base + i, and `base` is aligned, so that whole pages of the file
 * are whole pages of memory. */
typedef struct slot {
    char *data;
    const tess_io_file *file;
    int64_t base, begin, end;
    bool queued; /* until it is written */
} slot;

struct tess_spool {
    char *memory;
    int64_t page_bytes;
    slot slots[SLOT_COUNT];
    slot *filling; /* the caller's; NULL or slots[submitted % SLOT_COUNT] */
    pthread_t threads[THREAD_COUNT];
    int thread_count;

    pthread_mutex_t lock; /* guards the fields below and each slot's `queued` */
    pthread_cond_t changed;
    int64_t submitted, taken, written;
    bool stopping;
    tess_failure failure;
};

/* Partial pages go through the page cache, and so does whatever a direct write refuses. No page is
 * ever written both ways at once. */
static tess_status write_slot(const slot *s, int64_t page_bytes) {
    int64_t at = tess_min(tess_round_up(s->begin, page_bytes), s->end);
    TESS_TRY(tess_io_write(s->file, s->data + s->begin, at - s->begin, s->base + s->begin));
    const int64_t whole = (s->end - at) / page_bytes * page_bytes;
    if (whole > 0 && s->file->direct_fd >= 0) {
        const ssize_t put = pwrite(s->file->direct_fd, s->data + at, (size_t)whole, s->base + at);
        if (put < 0 && errno != EINVAL && errno != EINTR) {
            return tess_io_errno("write", s->file->path);
        }
        at += tess_max(put, 0);
    }
    return tess_io_write(s->file, s->data + at, s->end - at, s->base + at);
}

static void *write_slots(void *argument) {
    tess_spool *spool = argument;
    pthread_mutex_lock(&spool->lock);
    while (!spool->stopping) {
        if (spool->taken == spool->submitted) {
            pthread_cond_wait(&spool->changed, &spool->lock);
            continue;
        }
        slot *s = &spool->slots[spool->taken++ % SLOT_COUNT];
        if (spool->failure.status == TESS_OK) {
            pthread_mutex_unlock(&spool->lock);
            const tess_status status = write_slot(s, spool->page_bytes);
            pthread_mutex_lock(&spool->lock);
            if (status != TESS_OK) tess_failure_capture(&spool->failure, status);
        }
        s->queued = false;
        spool->written++;
        pthread_cond_broadcast(&spool->changed);
    }
    pthread_mutex_unlock(&spool->lock);
    return NULL;
}

tess_status tess_spool_create(tess_spool **out) {
    tess_spool *spool;
    *out = NULL;
    TESS_TRY(TESS_NEW(spool, 1));
    pthread_mutex_init(&spool->lock, NULL);
    pthread_cond_init(&spool->changed, NULL);
    spool->page_bytes = tess_max(4096, sysconf(_SC_PAGESIZE));

    tess_status status = TESS_OK;
    const size_t bytes = (size_t)SLOT_COUNT * SLOT_BYTES;
    spool->memory = aligned_alloc(HUGE_PAGE_BYTES, bytes);
    if (!spool->memory) {
        TESS_TRY_GOTO(TESS_FAIL(TESS_ERR_MEMORY, "cannot allocate %zu bytes of buffers", bytes));
    }
    /* Huge pages let a slot reach the disk as one request. */
    (void)madvise(spool->memory, bytes, MADV_HUGEPAGE);
    for (int i = 0; i < SLOT_COUNT; i++) spool->slots[i].data = spool->memory + i * SLOT_BYTES;
    for (; spool->thread_count < THREAD_COUNT; spool->thread_count++) {
        TESS_TRY_GOTO(
            tess_io_thread_start(&spool->threads[spool->thread_count], write_slots, spool));
    }
    *out = spool;
    spool = NULL;
cleanup:
    tess_spool_release(&spool);
    return status;
}

void tess_spool_release(tess_spool **handle) {
    tess_spool *spool = *handle;
    if (!spool) return;
    pthread_mutex_lock(&spool->lock);
    spool->stopping = true;
    pthread_cond_broadcast(&spool->changed);
    pthread_mutex_unlock(&spool->lock);
    for (int i = 0; i < spool->thread_count; i++) pthread_join(spool->threads[i], NULL);
    pthread_cond_destroy(&spool->changed);
    pthread_mutex_destroy(&spool->lock);
    free(spool->memory);
    free(spool);
    *handle = NULL;
}

static void submit(tess_spool *spool) {
    if (!spool->filling) return;
    pthread_mutex_lock(&spool->lock);
    spool->filling->queued = true;
    spool->submitted++;
    pthread_cond_broadcast(&spool->changed);
    pthread_mutex_unlock(&spool->lock);
    spool->filling = NULL;
}

/* Waits for the next slot or, with `all`, for every one. Returns any failure as this thread's. */
static tess_status await(tess_spool *spool, bool all) {
    pthread_mutex_lock(&spool->lock);
    const slot *next = &spool->slots[spool->submitted % SLOT_COUNT];
    while (all ? spool->written < spool->submitted : next->queued) {
        pthread_cond_wait(&spool->changed, &spool->lock);
    }
    const tess_status status = spool->failure.status;
    if (status != TESS_OK) tess_error_set(status, "%s", spool->failure.text);
    pthread_mutex_unlock(&spool->lock);
    return status;
}

tess_status tess_spool_write(tess_spool *spool, const tess_io_file *file, const void *data,
                             int64_t bytes, int64_t offset) {
    for (int64_t done = 0; done < bytes;) {
        const int64_t at = offset + done;
        slot *s = spool->filling;
        if (!s || s->file != file || s->base + s->end != at) {
            submit(spool);
            TESS_TRY(await(spool, false));
            s = spool->filling = &spool->slots[spool->submitted % SLOT_COUNT];
            s->file = file;
            s->begin = s->end = at % spool->page_bytes;
            s->base = at - s->begin;
        }
        const int64_t step = tess_min(bytes - done, SLOT_BYTES - s->end);
        memcpy(s->data + s->end, (const char *)data + done, (size_t)step);
        s->end += step;
        done += step;
        if (s->end == SLOT_BYTES) submit(spool);
    }
    return TESS_OK;
}

tess_status tess_spool_drain(tess_spool *spool) {
    submit(spool);
    return await(spool, true);
}
