#include "tests/checkpoint/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_UNSYNCED = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static disk_plan plan;
static disk_record record;
static int64_t calls;
static ino_t unsynced[MAX_UNSYNCED];
static int unsynced_count;
static atomic_bool blocked;

void disk_start(disk_plan chosen) {
    pthread_mutex_lock(&lock);
    plan = chosen;
    record = (disk_record){0};
    calls = unsynced_count = 0;
    blocked = chosen.fault == DISK_BLOCKS;
    pthread_mutex_unlock(&lock);
}

void disk_unblock(void) {
    blocked = false;
}

disk_record disk_stop(void) {
    pthread_mutex_lock(&lock);
    const disk_record result = record;
    pthread_mutex_unlock(&lock);
    disk_start((disk_plan){DISK_SOUND});
    return result;
}

/* Counts a call, and returns the fault that it meets. */
static disk_fault meet(const char *name, bool removal) {
    pthread_mutex_lock(&lock);
    const int64_t past = calls++ - plan.call;
    const bool lasting = plan.fault == DISK_BLOCKS || (plan.fault == DISK_FAILS_FROM && !removal);
    const disk_fault fault = past == 0 || (past > 0 && lasting) ? plan.fault : DISK_SOUND;
    if (past == 0 && fault != DISK_SOUND) {
        record.struck = name;
        record.struck_removal = removal;
    }
    record.removed_early |= removal && record.left_unsynced;
    pthread_mutex_unlock(&lock);
    return fault;
}

static bool suffer(disk_fault fault) {
    if (fault == DISK_KILLS) raise(SIGKILL);
    if (fault == DISK_PAUSES) usleep((useconds_t)(plan.seconds * 1e6));
    while (fault == DISK_BLOCKS && blocked) usleep(1000);
    if (fault != DISK_FAILS_ONCE && fault != DISK_FAILS_FROM) return false;
    errno = plan.error;
    return true;
}

static bool fails(const char *name, bool removal) {
    return suffer(meet(name, removal));
}

static int refuse(int error) {
    errno = error;
    return -1;
}

static void note_file(int fd, bool synced) {
    struct stat info;
    if (fstat(fd, &info) != 0) return;
    pthread_mutex_lock(&lock);
    int i = 0;
    while (i < unsynced_count && unsynced[i] != info.st_ino) i++;
    if (synced && i < unsynced_count) unsynced[i] = unsynced[--unsynced_count];
    if (!synced && i == unsynced_count && i < MAX_UNSYNCED)
        unsynced[unsynced_count++] = info.st_ino;
    if (synced && S_ISDIR(info.st_mode)) record.left_unsynced = false;
    pthread_mutex_unlock(&lock);
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static int note_rename(int result, const char *from, const char *to) {
    if (result != 0 || !ends_with(from, ".new") || ends_with(to, ".del")) return result;
    pthread_mutex_lock(&lock);
    record.published_unsynced |= unsynced_count > 0;
    record.left_unsynced = true;
    record.publications++;
    pthread_mutex_unlock(&lock);
    return result;
}

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the linker's names
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

WRAP(int, open, const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it misses the va_start above
    const int mode = flags & O_CREAT ? va_arg(arguments, int) : 0;
    va_end(arguments);
    pthread_mutex_lock(&lock);
    record.opens += strstr(path, "shard-") != NULL;
    pthread_mutex_unlock(&lock);
    if ((flags & O_EXCL) && fails("create", false)) return -1;
    return __real_open(path, flags, mode);
}

WRAP(ssize_t, pwrite, int fd, const void *data, size_t bytes, off_t offset) {
    if (plan.plain && (fcntl(fd, F_GETFL) & O_DIRECT)) return refuse(EINVAL);
    const disk_fault fault = meet("write", false);
    if (fault == DISK_KILLS) (void)__real_pwrite(fd, data, bytes / 2, offset);
    if (suffer(fault)) return -1;
    note_file(fd, false);
    return __real_pwrite(fd, data, plan.short_writes && bytes > 4096 ? 4096 : bytes, offset);
}

WRAP(int, fallocate, int fd, int mode, off_t offset, off_t bytes) {
    if (plan.plain) return refuse(EOPNOTSUPP);
    return fails("reserve", false) ? -1 : __real_fallocate(fd, mode, offset, bytes);
}

/* The same three under the names that they take if HDF5's package sets _FILE_OFFSET_BITS. */
__typeof__(__wrap_open) __wrap_open64 __attribute__((alias("__wrap_open")));
__typeof__(__wrap_pwrite) __wrap_pwrite64 __attribute__((alias("__wrap_pwrite")));
__typeof__(__wrap_fallocate) __wrap_fallocate64 __attribute__((alias("__wrap_fallocate")));

WRAP(int, fsync, int fd) {
    if (fails("sync", false)) return -1;
    note_file(fd, true);
    return 0;
}

WRAP(int, flock, int fd, int operation) {
    return plan.plain ? refuse(ENOLCK) : __real_flock(fd, operation);
}

WRAP(int, rename, const char *from, const char *to) {
    if (fails("rename", ends_with(to, ".del"))) return -1;
    return note_rename(__real_rename(from, to), from, to);
}

WRAP(int, renameat2, int at, const char *from, int into, const char *to, unsigned flags) {
    if (plan.plain) return refuse(EINVAL);
    if (fails("rename", false)) return -1;
    return note_rename(__real_renameat2(at, from, into, to, flags), from, to);
}

WRAP(int, mkdir, const char *path, mode_t mode) {
    return fails("mkdir", false) ? -1 : __real_mkdir(path, mode);
}

WRAP(int, unlink, const char *path) {
    return fails("unlink", true) ? -1 : __real_unlink(path);
}

WRAP(int, rmdir, const char *path) {
    return fails("rmdir", true) ? -1 : __real_rmdir(path);
}
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
