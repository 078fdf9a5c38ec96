/* The transport within a host: one window of shared memory with two outboxes for each member.
 *
 * Rounds alternate between the outboxes. A member announces a round only after it has read all of
 * the one before, so once everybody has announced round r, the outboxes of r - 1 are free and one
 * barrier a round is enough. A pair swaps two outboxes instead: each writes where it has just read,
 * to lines that are in its cache already.
 *
 * The window is a memfd that the others open through /proc. It has no name, so nothing outlives
 * the job however that ends, and it does not count against a small /dev/shm. Its pages are reserved
 * up front, so a shortage is an error here and never a SIGBUS later. */
#include "dtensor/backend/cpu/transport.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define SETTING_UP "sharing memory for a group"
#define OUTBOX_BYTES (256 << 10)
#define SMALLEST_SLOT_BYTES 4096
#define SPIN_SECONDS 200e-6
#define NAP_NANOSECONDS 20000000 /* how often a sleeper looks for a failure or the time-out */

/* What a member tells the others. */
typedef struct notice {
    _Alignas(2 * TESS_CACHE_LINE_BYTES) atomic_uint rounds; /* announced so far; the futex */
    atomic_uint sleepers;
    atomic_bool gone;
    atomic_int core;       /* where it last ran */
    uint64_t signature[2]; /* of the round in each outbox */
    pid_t pid;
    const void *self; /* this field's address in the member's own mapping */
} notice;

typedef struct window {
    notice *notices; /* the mapping's start; the outboxes follow */
    size_t bytes, outbox_bytes;
    uint32_t rounds;
} window;

/* How the others find the first member's memfd and know that it is the right file. */
typedef struct invitation {
    int64_t pid, descriptor;
    uint64_t device, inode;
} invitation;

static char *outbox(const tess_transport *transport, int32_t member) {
    const window *w = transport->impl;
    char *first = (char *)(w->notices + transport->control->size);
    const size_t turn = w->rounds % 2;
    if (transport->control->size == 2) return first + ((size_t)member ^ turn) * w->outbox_bytes;
    return first + (2 * (size_t)member + turn) * w->outbox_bytes;
}

static void begin_round(tess_transport *transport, int32_t route) {
    const int32_t rank = transport->control->rank;
    const size_t slot_bytes = route == TESS_ROUTE_TO_EACH ? transport->each_slot_bytes : 0;
    /* Nobody sends to itself, so the slots past a member's own move down by one. */
    for (int32_t peer = 0; peer < transport->control->size; peer++) {
        transport->out[peer] =
            outbox(transport, rank) + (size_t)(peer - (peer > rank)) * slot_bytes;
        transport->in[peer] = outbox(transport, peer) + (size_t)(rank - (rank > peer)) * slot_bytes;
    }
}

static void wake_sleepers(notice *own) {
    if (atomic_load(&own->sleepers)) syscall(SYS_futex, &own->rounds, FUTEX_WAKE, INT_MAX, NULL);
}

/* Peers are never more than a round apart, so this holds when the counters wrap, too. */
static bool has_arrived(const window *w, int32_t peer) {
    return atomic_load(&w->notices[peer].rounds) != w->rounds;
}

static void spin(const window *w, int32_t peer, double until_seconds) {
    /* A peer that shares this core cannot arrive while we hold it. */
    if (atomic_load_explicit(&w->notices[peer].core, memory_order_relaxed) == sched_getcpu())
        return;
    while (tess_clock_seconds() < until_seconds) {
        for (int i = 0; i < 16; i++) {
            if (has_arrived(w, peer)) return;
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
    }
}

tess_status tess_transport_time_out(const tess_transport *transport, int32_t peer,
                                    const char *what) {
    tess_context *context = transport->control->context;
    return tess_time_out(context, !transport->background,
                         TESS_FAIL(TESS_ERR_TIMEOUT, "%s: timed out after %g s waiting for rank %d",
                                   what, context->opts.timeout_seconds,
                                   transport->group->ranks[peer]));
}

static tess_status wait_for(const tess_transport *transport, int32_t peer, const char *what) {
    const window *w = transport->impl;
    if (has_arrived(w, peer)) return TESS_OK;
    tess_context *context = transport->control->context;
    notice *theirs = &w->notices[peer];
    const double start = tess_clock_seconds();
    if (!context->oversubscribed && !transport->background) spin(w, peer, start + SPIN_SECONDS);
    tess_stopwatch watch = {0};
    for (;;) {
        const bool gone = atomic_load(&theirs->gone);
        if (has_arrived(w, peer)) return TESS_OK;
        TESS_TRY(tess_context_status(context));
        if (gone) {
            return TESS_FAIL(TESS_ERR_TRANSPORT, "%s: rank %d left the job without taking part",
                             what, transport->group->ranks[peer]);
        }
        if (tess_wait_is_over(context, tess_stopwatch_read(&watch, 1e-9 * NAP_NANOSECONDS))) {
            return tess_transport_time_out(transport, peer, what);
        }
        const struct timespec nap = {.tv_nsec = NAP_NANOSECONDS};
        atomic_fetch_add(&theirs->sleepers, 1);
        syscall(SYS_futex, &theirs->rounds, FUTEX_WAIT, w->rounds, &nap);
        atomic_fetch_sub(&theirs->sleepers, 1);
    }
}

tess_status tess_transport_mismatch(const tess_transport *transport, int32_t peer,
                                    const char *what) {
    return TESS_FAIL(TESS_ERR_MISMATCH,
                     "%s: rank %d is in a collective of another kind or size; "
                     "TESSERA_CHECK=1 shows which",
                     what, transport->group->ranks[peer]);
}

static tess_status exchange(tess_transport *transport, int32_t route, size_t bytes,
                            const char *what) {
    window *w = transport->impl;
    const tess_control *control = transport->control;
    notice *own = &w->notices[control->rank];
    const uint64_t signature = (uint64_t)(uint32_t)route << 32 | bytes;
    own->signature[w->rounds % 2] = signature;
    atomic_store_explicit(&own->core, sched_getcpu(), memory_order_relaxed);
    atomic_store(&own->rounds, w->rounds + 1);
    wake_sleepers(own);
    for (int32_t peer = 0; peer < control->size; peer++) {
        TESS_TRY(wait_for(transport, peer, what));
        if (w->notices[peer].signature[w->rounds % 2] != signature) {
            return tess_transport_mismatch(transport, peer, what);
        }
    }
    w->rounds++;
    return TESS_OK;
}

static bool read_memory(pid_t pid, char *dst, const char *src, size_t bytes) {
    while (bytes > 0) {
        const struct iovec local = {dst, bytes};
        const struct iovec remote = {(void *)src, bytes};
        const ssize_t moved = process_vm_readv(pid, &local, 1, &remote, 1, 0);
        if (moved <= 0) return false;
        dst += moved;
        src += moved;
        bytes -= (size_t)moved;
    }
    return true;
}

static tess_status read_peer(const tess_transport *transport, int32_t peer, void *dst,
                             const void *src, size_t bytes, const char *what) {
    const window *w = transport->impl;
    if (read_memory(w->notices[peer].pid, dst, src, bytes)) return TESS_OK;
    return TESS_FAIL(TESS_ERR_TRANSPORT, "%s: cannot read the buffer of rank %d: %s", what,
                     transport->group->ranks[peer], strerror(errno));
}

static void free_window(window *w) {
    if (!w) return;
    if (w->notices) munmap(w->notices, w->bytes);
    free(w);
}

static void destroy(tess_transport *transport) {
    window *w = transport->impl;
    notice *own = &w->notices[transport->control->rank];
    atomic_store(&own->gone, true);
    wake_sleepers(own);
    free_window(w);
}

static const tess_transport_ops shared_ops = {
    .begin = begin_round, .exchange = exchange, .destroy = destroy};

/* These two return a descriptor, or -1. */
static int make_memory(size_t bytes, invitation *invite) {
    /* Growing a file past this limit raises a signal instead of failing. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < bytes) return -1;
    const int descriptor = memfd_create("tessera-window", MFD_CLOEXEC);
    if (descriptor < 0) return -1;
    struct stat info;
    if (posix_fallocate(descriptor, 0, (off_t)bytes) != 0 || fstat(descriptor, &info) != 0) {
        close(descriptor);
        return -1;
    }
    *invite = (invitation){getpid(), descriptor, info.st_dev, info.st_ino};
    return descriptor;
}

static int open_memory(const invitation *invite) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%" PRId64 "/fd/%" PRId64, invite->pid, invite->descriptor);
    /* In another PID namespace the path may lead to some other process's file. */
    struct stat info;
    if (invite->pid == 0 || stat(path, &info) != 0) return -1;
    if (info.st_dev != invite->device || info.st_ino != invite->inode) return -1;
    return open(path, O_RDWR | O_CLOEXEC);
}

static tess_sharing sharing_of(const tess_control *control) {
    return ((const tess_cpu *)control->context->impl)->sharing;
}

/* Sets w->notices on every member or on none. */
static tess_status map_window(const tess_control *control, window *w) {
    const bool wanted = sharing_of(control) != TESS_SHARING_NONE;
    invitation invite = {0};
    int descriptor = control->rank == 0 && wanted ? make_memory(w->bytes, &invite) : -1;
    void *base = MAP_FAILED;
    tess_status status;
    TESS_TRY_GOTO(tess_control_broadcast(control, &invite, sizeof invite, 0, SETTING_UP));
    if (control->rank != 0 && wanted) descriptor = open_memory(&invite);
    if (descriptor >= 0) {
        base = mmap(NULL, w->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    }
    int mapped = base != MAP_FAILED;
    if (mapped) {
        notice *own = (notice *)base + control->rank;
        own->pid = getpid();
        own->self = &own->self;
    }
    TESS_TRY_GOTO(tess_control_all_reduce(control, &mapped, 1, TESS_I32, TESS_MIN, SETTING_UP));
    if (mapped) w->notices = base;
cleanup:
    if (descriptor >= 0) close(descriptor);
    if (!w->notices && base != MAP_FAILED) munmap(base, w->bytes);
    return status;
}

/* Whether every member can read every other's memory, which Yama or a container may forbid. */
static tess_status try_reading(const tess_control *control, const window *w, int *allowed) {
    *allowed = sharing_of(control) == TESS_SHARING_DIRECT;
    for (const notice *theirs = w->notices; *allowed && theirs < w->notices + control->size;
         theirs++) {
        const void *found = NULL;
        *allowed = read_memory(theirs->pid, (char *)&found, theirs->self, sizeof found) &&
                   found == theirs->self;
    }
    return tess_control_all_reduce(control, allowed, 1, TESS_I32, TESS_MIN, SETTING_UP);
}

static tess_status new_window(size_t members, size_t outbox_bytes, window **out) {
    TESS_TRY(TESS_NEW(*out, 1));
    (*out)->outbox_bytes = outbox_bytes;
    (*out)->bytes = members * (sizeof(notice) + (members > 2 ? 2 : 1) * outbox_bytes);
    return TESS_OK;
}

tess_status tess_shared_transport_create(tess_transport *transport) {
    const tess_control *control = &transport->group->control;
    const size_t members = (size_t)control->size;
    const size_t slot_bytes =
        (size_t)tess_round_up(OUTBOX_BYTES / (control->size - 1), SMALLEST_SLOT_BYTES);
    window *w = NULL;
    int may_read;
    tess_status status = new_window(members, (members - 1) * slot_bytes, &w);
    TESS_TRY_GOTO(tess_control_agree(control, status, 0, SETTING_UP));
    TESS_TRY_GOTO(map_window(control, w));
    if (!w->notices) goto cleanup;
    TESS_TRY_GOTO(try_reading(control, w, &may_read));
    transport->ops = &shared_ops;
    transport->impl = w;
    transport->all_slot_bytes = OUTBOX_BYTES;
    transport->each_slot_bytes = slot_bytes;
    transport->read = may_read ? read_peer : NULL;
    return TESS_OK;
cleanup:
    free_window(w);
    return status;
}
