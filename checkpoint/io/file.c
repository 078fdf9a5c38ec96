#include "checkpoint/io/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

tess_status tess_io_errno(const char *action, const char *path) {
    const int code = errno;
    tess_status status = TESS_ERR_IO;
    if (code == ENOENT) status = TESS_ERR_NOT_FOUND;
    if (code == EEXIST || code == ENOTEMPTY) status = TESS_ERR_EXISTS;
    if (code == ENOMEM) status = TESS_ERR_MEMORY;
    char text[128];
    return TESS_FAIL(status, "cannot %s %s: %s", action, path, strerror_r(code, text, sizeof text));
}

bool tess_io_back_off(int *tries) {
    static const useconds_t milliseconds[] = {1, 10, 100, 500, 1000, 2000};
    if (*tries == (int)TESS_COUNT_OF(milliseconds)) return false;
    const int code = errno;
    usleep(1000 * milliseconds[(*tries)++]);
    errno = code;
    return true;
}

static bool try_again(int *tries) {
    const bool may_pass = errno == EIO || errno == ESTALE || errno == EAGAIN ||
                          errno == ETIMEDOUT || errno == ENOTCONN || errno == ESHUTDOWN ||
                          errno == EREMOTEIO || errno == EBUSY || errno == ENFILE;
    return errno == EINTR || (may_pass && tess_io_back_off(tries));
}

int tess_io_stat(const char *path, bool follow, struct stat *info) {
    for (int tries = 0; (follow ? stat(path, info) : lstat(path, info)) != 0;) {
        if (!try_again(&tries)) return -1;
    }
    return 0;
}

/* NFS remembers for up to a minute what a name led to, or that it led nowhere. Opening the folder
 * above makes it ask the server whether that has changed. */
void tess_io_await(const char *path, double seconds) {
    char above[PATH_MAX];
    snprintf(above, sizeof above, "%s%s", *path == '/' ? "" : "./", path);
    for (tess_stopwatch watch = {0};; usleep(100000)) {
        for (char *slash = above; (slash = strchr(slash + 1, '/')); *slash = '/') {
            *slash = '\0';
            const int fd = open(above, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
            if (fd >= 0) close(fd);
        }
        struct stat info;
        if (stat(path, &info) == 0 || (errno != ENOENT && errno != ESTALE)) return;
        if (tess_stopwatch_read(&watch, 0.1) > seconds) return;
    }
}

static bool stays_inside(const char *name) {
    if (name[0] == '\0' || name[0] == '/') return false;
    for (const char *at = name; *at; at += strspn(at, "/")) {
        const size_t length = strcspn(at, "/");
        if (length == 2 && at[0] == '.' && at[1] == '.') return false;
        at += length;
    }
    return true;
}

tess_status tess_io_join(const char *folder, const char *name, char **out) {
    *out = NULL;
    if (!folder) return tess_string_copy(name, out);
    if (!stays_inside(name)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "the file name \"%s\" leads outside %s", name, folder);
    }
    const size_t length = strlen(folder);
    return tess_string_format(out, "%s%s%s", folder, length && folder[length - 1] == '/' ? "" : "/",
                              name);
}

tess_status tess_io_split(const char *path, char **folder, char **name) {
    *folder = *name = NULL;
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/') end--;
    size_t begin = end;
    while (begin > 0 && path[begin - 1] != '/') begin--;
    size_t folder_end = begin;
    while (folder_end > 1 && path[folder_end - 1] == '/') folder_end--;

    TESS_TRY(tess_string_format(name, "%.*s", (int)(end - begin), path + begin));
    const tess_status status = begin ? tess_string_format(folder, "%.*s", (int)folder_end, path)
                                     : tess_string_copy(".", folder);
    if (status != TESS_OK) {
        free(*name);
        *name = NULL;
    }
    return status;
}

static tess_status open_regular(const char *folder, const char *name, int flags, const char *action,
                                tess_io_file *file) {
    *file = (tess_io_file){.fd = -1, .direct_fd = -1};
    TESS_TRY(tess_io_join(folder, name, &file->path));
    tess_status status = TESS_OK;
    struct stat info;
    /* Without O_NONBLOCK, opening a named pipe would wait for its other end. */
    int tries = 0;
    do {
        file->fd = open(file->path, flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
    } while (file->fd < 0 && !(flags & O_CREAT) && try_again(&tries));
    if (file->fd < 0 || fstat(file->fd, &info) != 0) {
        status = tess_io_errno(action, file->path);
    } else if (!S_ISREG(info.st_mode)) {
        status = TESS_FAIL(TESS_ERR_CORRUPT, "%s is not a regular file", file->path);
    } else {
        file->bytes = info.st_size;
        file->inode = info.st_ino;
        (void)fcntl(file->fd, F_SETFL, 0);
    }
    if (status != TESS_OK) tess_io_close(file);
    return status;
}

tess_status tess_io_open(const char *folder, const char *name, tess_io_file *file) {
    return open_regular(folder, name, O_RDONLY, "open", file);
}

tess_status tess_io_open_output(const char *folder, const char *name, bool create,
                                tess_io_file *file) {
    TESS_TRY(open_regular(folder, name, create ? O_RDWR | O_CREAT | O_EXCL : O_RDWR,
                          create ? "create" : "open", file));
    file->direct_fd = open(file->path, O_WRONLY | O_CLOEXEC | O_DIRECT);
    return TESS_OK;
}

void tess_io_skip_sync(tess_io_file *file) {
    if (file->direct_fd >= 0) close(file->direct_fd);
    file->direct_fd = -1;
    file->skip_sync = true;
}

/* A stale handle never recovers, so the descriptor gets a new one, unless the file has changed. */
static void reopen(const tess_io_file *file) {
    const int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return;
    struct stat info;
    if (fstat(fd, &info) == 0 && info.st_ino == file->inode && info.st_size == file->bytes) {
        (void)dup3(fd, file->fd, O_CLOEXEC);
    }
    close(fd);
}

tess_status tess_io_read(const tess_io_file *file, void *data, int64_t bytes, int64_t offset) {
    int tries = 0;
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got =
            pread(file->fd, (char *)data + done, (size_t)(bytes - done), offset + done);
        if (got < 0 && try_again(&tries)) {
            if (errno == ESTALE) reopen(file);
            continue;
        }
        if (got < 0) return tess_io_errno("read", file->path);
        if (got == 0) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "%s is truncated: it ends before byte %" PRId64,
                             file->path, offset + bytes);
        }
        done += got;
    }
    return TESS_OK;
}

tess_status tess_io_write(const tess_io_file *file, const void *data, int64_t bytes,
                          int64_t offset) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t put =
            pwrite(file->fd, (const char *)data + done, (size_t)(bytes - done), offset + done);
        if (put < 0 && errno == EINTR) continue;
        if (put == 0) errno = ENOSPC;
        if (put <= 0) return tess_io_errno("write", file->path);
        done += put;
    }
    return TESS_OK;
}

tess_status tess_io_reserve(const tess_io_file *file, int64_t bytes) {
    if (bytes == 0 || fallocate(file->fd, 0, 0, bytes) == 0) return TESS_OK;
    const bool refused = errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == EIO;
    if (!refused && ftruncate(file->fd, bytes) == 0) return TESS_OK;
    return tess_io_errno("make room for", file->path);
}

tess_status tess_io_suspend(tess_io_file *file) {
    if (!file->path) return TESS_OK;
    const bool closed = close(file->fd) == 0 || errno == EINTR;
    const tess_status status = closed ? TESS_OK : tess_io_errno("close", file->path);
    file->fd = -1;
    tess_io_close(file);
    return status;
}

tess_status tess_io_finish(tess_io_file *file) {
    if (file->skip_sync || fsync(file->fd) == 0) return tess_io_suspend(file);
    const tess_status status = tess_io_errno("sync", file->path);
    tess_io_close(file);
    return status;
}

void tess_io_close(tess_io_file *file) {
    if (!file->path) return;
    if (file->fd >= 0) close(file->fd);
    if (file->direct_fd >= 0) close(file->direct_fd);
    free(file->path);
    *file = (tess_io_file){0};
}

tess_status tess_io_sync_folder(const char *path) {
    const int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return tess_io_errno("open", path);
    /* File systems that commit names as they change them have no such call. */
    const bool synced = fsync(fd) == 0 || errno == EINVAL || errno == ENOTSUP;
    const tess_status status = synced ? TESS_OK : tess_io_errno("sync", path);
    close(fd);
    return status;
}

tess_status tess_io_make_folders(const char *path, bool *made) {
    if (made) *made = false;
    struct stat info;
    if (stat(path, &info) == 0) {
        return S_ISDIR(info.st_mode) ? TESS_OK
                                     : TESS_FAIL(TESS_ERR_EXISTS, "%s is not a folder", path);
    }
    if (errno != ENOENT || path[0] == '\0') return tess_io_errno("make the folder", path);

    tess_status status;
    char *parent, *name;
    TESS_TRY(tess_io_split(path, &parent, &name));
    if (strcmp(parent, path) != 0) TESS_TRY_GOTO(tess_io_make_folders(parent, NULL));
    if (mkdir(path, 0777) == 0) {
        if (made) *made = true;
    } else if (errno != EEXIST) {
        TESS_TRY_GOTO(tess_io_errno("make the folder", path));
    }
    status = tess_io_sync_folder(parent);
cleanup:
    free(parent);
    free(name);
    return status;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

tess_status tess_io_list(const char *folder, tess_io_listing *listing) {
    *listing = (tess_io_listing){0};
    DIR *stream;
    int tries = 0;
    while (!(stream = opendir(folder)) && try_again(&tries)) continue;
    if (!stream) return tess_io_errno("list", folder);
    tess_status status = TESS_OK;
    size_t capacity = 0;
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry && try_again(&tries)) continue;
        if (!entry) break;
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
        TESS_TRY_GOTO(TESS_RESERVE(listing->names, capacity, listing->count + 1));
        TESS_TRY_GOTO(tess_string_copy(entry->d_name, &listing->names[listing->count]));
        listing->count++;
    }
    if (errno != 0) TESS_TRY_GOTO(tess_io_errno("list", folder));
    if (listing->count) {
        qsort(listing->names, (size_t)listing->count, sizeof *listing->names, compare_names);
    }
cleanup:
    closedir(stream);
    if (status != TESS_OK) tess_io_listing_free(listing);
    return status;
}

void tess_io_listing_free(tess_io_listing *listing) {
    for (int64_t i = 0; i < listing->count; i++) free(listing->names[i]);
    free(listing->names);
    *listing = (tess_io_listing){0};
}

uint64_t tess_io_new_id(void) {
    uint64_t id = 0;
    if (getrandom(&id, sizeof id, GRND_NONBLOCK) != (ssize_t)sizeof id) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        id =
            tess_digest_int(tess_digest_int(tess_digest_int(0, now.tv_sec), now.tv_nsec), getpid());
    }
    return id ? id : 1;
}

bool tess_io_parse_id(const char *text, uint64_t *id) {
    if (strspn(text, "0123456789abcdef") != TESS_IO_ID_DIGITS) return false;
    *id = strtoull(text, NULL, 16);
    return true;
}
