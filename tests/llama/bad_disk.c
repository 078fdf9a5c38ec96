/* Preloaded into tessera-llama, it makes files in a folder called "run" misbehave as BAD_DISK says:
 *
 *   kill N      the process dies at its Nth change there, counted from 0
 *   full N      from the Nth change on, all that need space fail
 *   read N M E  M reads from the Nth on fail with errno E
 *   nfs N       rank 1 does not see the folder until its Nth look, and must never miss anything
 * else
 *
 * It also shortens pauses, and skips syncs. */
#pragma GCC visibility push(default)

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) (__extension__(__typeof__(name) *) dlsym(RTLD_NEXT, #name))

static atomic_long calls;

/* Whether the plan is `kind`; if so it sets the numbers that follow. */
static bool planned(const char *kind, long numbers[3]) {
    char *plan = getenv("BAD_DISK");
    if (!plan || strncmp(plan, kind, strlen(kind)) != 0) return false;
    plan += strlen(kind);
    for (int i = 0; i < 3; i++) numbers[i] = strtol(plan, &plan, 10);
    return true;
}

static bool in_run(const char *path) {
    return strcmp(path, "run") == 0 || strncmp(path, "run/", 4) == 0 || strstr(path, "/run/step-");
}

static bool is_in_run(int fd) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && in_run(path);
}

static bool change_fails(bool inside, bool needs_space) {
    long n[3];
    if (inside && planned("kill", n) && calls++ == n[0]) raise(SIGKILL);
    if (!inside || !planned("full", n) || calls++ < n[0] || !needs_space) return false;
    errno = ENOSPC;
    return true;
}

static bool look_fails(const char *path) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (!rank) rank = getenv("PMI_RANK");
    long n[3];
    if (!rank || *rank != '1' || !in_run(path) || !planned("nfs", n)) return false;
    if (!strstr(path, "shard-") && faccessat(AT_FDCWD, path, F_OK, 0) != 0) abort();
    errno = ENOENT;
    return calls++ < n[0];
}

ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset) {
    long n[3];
    const long past = planned("read", n) && is_in_run(fd) ? calls++ - n[0] : -1;
    if (past < 0 || past >= n[1]) return REAL(pread)(fd, buf, nbytes, offset);
    errno = (int)n[2];
    return -1;
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset) {
    return change_fails(is_in_run(fd), true) ? -1 : REAL(pwrite)(fd, buf, n, offset);
}

int open(const char *file, int oflag, ...) {
    va_list arguments;
    va_start(arguments, oflag);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it misses the va_start above
    const int mode = oflag & O_CREAT ? va_arg(arguments, int) : 0;
    va_end(arguments);
    if (look_fails(file) || change_fails(oflag & O_CREAT && in_run(file), true)) return -1;
    return REAL(open)(file, oflag, mode);
}

int stat(const char *file, struct stat *buf) {
    return look_fails(file) ? -1 : fstatat(AT_FDCWD, file, buf, 0);
}

int access(const char *name, int type) {
    return look_fails(name) ? -1 : REAL(access)(name, type);
}

int fsync(int fd) {
    return change_fails(is_in_run(fd), true) ? -1 : 0;
}

int mkdir(const char *path, mode_t mode) {
    return change_fails(in_run(path), true) ? -1 : REAL(mkdir)(path, mode);
}

int rename(const char *old, const char *new) {
    return change_fails(in_run(new), false) ? -1 : REAL(rename)(old, new);
}

int unlink(const char *name) {
    return change_fails(in_run(name), false) ? -1 : REAL(unlink)(name);
}

int usleep(useconds_t useconds) {
    return REAL(usleep)(useconds / 100);
}

/* The names that these take if HDF5's package sets _FILE_OFFSET_BITS. */
__typeof__(pread64) pread64 __attribute__((alias("pread")));
__typeof__(pwrite64) pwrite64 __attribute__((alias("pwrite")));
__typeof__(open64) open64 __attribute__((alias("open")));

int stat64(const char *file, struct stat64 *buf) {
    return stat(file, (struct stat *)buf);
}
