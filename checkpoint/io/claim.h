/* Tells the unfinished work of a live writer from that of a killed one, by an advisory lock that
 * ends with the process. Where the file system has no locks every writer counts as dead, so
 * whoever removes such work first renames it, after which its writer can only fail. */
#ifndef TESS_CHECKPOINT_IO_CLAIM_H
#define TESS_CHECKPOINT_IO_CLAIM_H

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <sys/file.h>
#include <unistd.h>

/* Claims a file or folder until the returned descriptor is closed; -1 if it cannot be opened. */
static inline int tess_claim_take(const char *path) {
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
    if (fd >= 0) (void)flock(fd, LOCK_SH | LOCK_NB);
    return fd;
}

static inline bool tess_claim_is_held(const char *path) {
    /* NFS grants an exclusive lock only to a writer; a folder opens only for reading. */
    const int flags = O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW;
    int fd = open(path, O_RDWR | flags);
    if (fd < 0) fd = open(path, O_RDONLY | flags);
    if (fd < 0) return false;
    const bool held = flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(fd);
    return held;
}

#endif
