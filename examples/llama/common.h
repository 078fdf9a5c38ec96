/* Small helpers of the trainer. It reports failures as the library does: a status and a message. */
#ifndef LLAMA_COMMON_H
#define LLAMA_COMMON_H

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <tessera/base.h>
#include <unistd.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const tess_status try_status = (call);                                                     \
        if (try_status != TESS_OK) return try_status;                                              \
    } while (0)

/* Sets the message, and is visibly `status` to the compiler. */
#define FAIL(status, ...) (tess_error_set((status), __VA_ARGS__), (status))

#define COUNT(array) ((int32_t)(sizeof(array) / sizeof((array)[0])))

static inline int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline bool is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

static inline tess_status read_exactly(int fd, int64_t offset, void *out, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got = pread(fd, (char *)out + done, bytes - done, offset + done);
        if (got == 0) return FAIL(TESS_ERR_IO, "the file has become shorter");
        if (got < 0 && errno != EINTR) return FAIL(TESS_ERR_IO, "%s", strerror(errno));
        done += max64(got, 0);
    }
    return TESS_OK;
}

typedef struct llama_range {
    int64_t first, count;
} llama_range;

/* Share number `index` of `total` things cut in `shares`. Sizes differ by at most one, and no share
 * is larger than an earlier one. */
static inline llama_range even_share(int64_t total, int64_t shares, int64_t index) {
    const int64_t size = total / shares, extra = total % shares;
    return (llama_range){index * size + min64(index, extra), size + (index < extra)};
}

#endif
