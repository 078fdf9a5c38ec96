#include "tests/support/archive.h"

#include <string.h>

static uint8_t *put(uint8_t *at, const void *data, size_t bytes) {
    return bytes ? mempcpy(at, data, bytes) : at;
}

static uint8_t *put_number(uint8_t *at, uint64_t value, size_t bytes) {
    return put(at, &value, bytes);
}

static uint8_t *put_zeros(uint8_t *at, size_t bytes) {
    return (uint8_t *)memset(at, 0, bytes) + bytes;
}

size_t build_archive(uint8_t *out, const void *pickle, size_t pickle_bytes) {
    float storage[ARCHIVE_STORAGE_NUMEL];
    for (int i = 0; i < ARCHIVE_STORAGE_NUMEL; i++) storage[i] = (float)i;
    const char *names[] = {"x/data.pkl", "x/data/0"};
    const void *contents[] = {pickle, storage};
    const size_t sizes[] = {pickle_bytes, sizeof storage};
    uint64_t offsets[2];
    uint8_t *at = out;
    for (int i = 0; i < 2; i++) {
        offsets[i] = (uint64_t)(at - out);
        at = put_number(put_zeros(put(at, "PK\3\4", 4), 22), strlen(names[i]), 4);
        at = put(put(at, names[i], strlen(names[i])), contents[i], sizes[i]);
    }
    const uint64_t directory = (uint64_t)(at - out);
    for (int i = 0; i < 2; i++) {
        at = put_number(put_zeros(put(at, "PK\1\2", 4), 16), UINT64_MAX, 8); /* both sizes */
        at = put_zeros(put_number(put_number(at, strlen(names[i]), 2), 28, 2), 10);
        at = put(put_number(at, UINT32_MAX, 4), names[i], strlen(names[i]));
        at = put(at, "\1\0\30\0", 4); /* the zip64 block of 24 bytes */
        at = put_number(put_number(put_number(at, sizes[i], 8), sizes[i], 8), offsets[i], 8);
    }
    const uint64_t end = (uint64_t)(at - out);
    at = put_number(put_number(put_zeros(put(at, "PK\6\6", 4), 36), end - directory, 8), directory,
                    8);
    at = put_number(put_number(put_zeros(put(at, "PK\6\7", 4), 4), end, 8), 1, 4);
    at = put_zeros(put_number(put_zeros(put(at, "PK\5\6", 4), 8), UINT64_MAX, 8), 2);
    return (size_t)(at - out);
}
