/* Heap memory, option structs, digests and the clock. */
#include "dtensor/core/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <xxhash.h>

/* No option struct comes near this; a larger size is an uninitialised struct. */
#define MAX_OPTS_BYTES 4096

static bool heap_can_hold(size_t count, size_t item_bytes) {
    return item_bytes == 0 || count <= PTRDIFF_MAX / item_bytes;
}

static tess_status out_of_memory(size_t count, size_t item_bytes) {
    return TESS_FAIL(TESS_ERR_MEMORY, "out of host memory for %zu items of %zu bytes", count,
                     item_bytes);
}

void *tess_heap_alloc(size_t count, size_t item_bytes) {
    const size_t bytes = count * item_bytes;
    void *memory = heap_can_hold(count, item_bytes) ? calloc(1, bytes ? bytes : 1) : NULL;
    if (!memory) out_of_memory(count, item_bytes);
    return memory;
}

tess_status tess_heap_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (needed <= *capacity) return TESS_OK;
    const size_t grown = needed > 2 * *capacity ? needed : 2 * *capacity;
    char *array;
    memcpy((void *)&array, items, sizeof array);
    array = heap_can_hold(grown, item_bytes) ? realloc(array, grown * item_bytes) : NULL;
    if (!array) return out_of_memory(grown, item_bytes);
    memset(array + *capacity * item_bytes, 0, (grown - *capacity) * item_bytes);
    memcpy(items, (const void *)&array, sizeof array);
    *capacity = grown;
    return TESS_OK;
}

tess_status tess_string_copy(const char *text, char **out) {
    *out = NULL;
    return text ? tess_string_format(out, "%s", text) : TESS_OK;
}

tess_status tess_string_format(char **out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const size_t length = (size_t)tess_max(0, vsnprintf(NULL, 0, format, arguments));
    va_end(arguments);
    TESS_TRY(TESS_NEW(*out, length + 1));
    va_start(arguments, format);
    vsnprintf(*out, length + 1, format, arguments);
    va_end(arguments);
    return TESS_OK;
}

tess_status tess_opts_import(void *ours, size_t our_bytes, const void *theirs, const char *type) {
    memset(ours, 0, our_bytes);
    if (theirs) {
        const size_t their_bytes = *(const size_t *)theirs;
        if (their_bytes < sizeof(size_t) || their_bytes > MAX_OPTS_BYTES) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "%s has struct_size %zu; initialise it with its macro", type,
                             their_bytes);
        }
        for (size_t at = our_bytes; at < their_bytes; at++) {
            if (((const char *)theirs)[at] == 0) continue;
            return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                             "%s sets a field at byte %zu, which Tessera %s does not know", type,
                             at, tess_version());
        }
        memcpy(ours, theirs, their_bytes < our_bytes ? their_bytes : our_bytes);
    }
    *(size_t *)ours = our_bytes;
    return TESS_OK;
}

tess_status tess_reserved_check(int32_t reserved, const char *what) {
    if (reserved == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "%s sets `reserved`, which must be 0 in Tessera %s",
                     what, tess_version());
}

void tess_opts_export(void *theirs, const void *ours, size_t our_bytes) {
    const size_t their_bytes = *(size_t *)theirs;
    memcpy(theirs, ours, their_bytes < our_bytes ? their_bytes : our_bytes);
    *(size_t *)theirs = their_bytes;
}

uint64_t tess_digest_bytes(uint64_t digest, const void *data, size_t bytes) {
    return XXH64(data, bytes, digest);
}

uint64_t tess_digest_int(uint64_t digest, int64_t value) {
    return tess_digest_bytes(digest, &value, sizeof value);
}

uint64_t tess_digest_string(uint64_t digest, const char *text) {
    return tess_digest_bytes(digest, text, text ? strlen(text) + 1 : 0);
}

uint64_t tess_digest_shape(uint64_t digest, const tess_shape *shape) {
    const size_t ndim = (size_t)tess_max(0, tess_min(shape->ndim, TESS_MAX_DIMS));
    return tess_digest_bytes(digest, shape->dims, ndim * sizeof *shape->dims);
}

double tess_clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

double tess_stopwatch_read(tess_stopwatch *watch, double nap_seconds) {
    const double now = tess_clock_seconds(), gap = now - watch->read_at, most = nap_seconds + 0.1;
    if (watch->read_at > 0) watch->seconds += gap < most ? gap : most;
    watch->read_at = now;
    return watch->seconds;
}
