/* A growing run of bytes on the heap. All zeros is an empty one. */
#ifndef TESS_CHECKPOINT_NATIVE_BYTES_H
#define TESS_CHECKPOINT_NATIVE_BYTES_H

#include "dtensor/core/util.h"

#include <stdlib.h>
#include <string.h>

typedef struct tess_bytes {
    char *data;
    int64_t count;
    size_t capacity;
} tess_bytes;

/* Appends `count` bytes from `data`, or leaves them unset if that is NULL. */
static inline tess_status tess_bytes_append(tess_bytes *bytes, const void *data, int64_t count) {
    if (count == 0) return TESS_OK;
    TESS_TRY(TESS_RESERVE(bytes->data, bytes->capacity, bytes->count + count));
    if (data) memcpy(bytes->data + bytes->count, data, (size_t)count);
    bytes->count += count;
    return TESS_OK;
}

static inline void tess_bytes_free(tess_bytes *bytes) {
    free(bytes->data);
    *bytes = (tess_bytes){0};
}

/* For qsort's comparisons. */
static inline int tess_order(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static inline int tess_order_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

#endif
