/* The field positions are those of PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3. */
#include "checkpoint/foreign/torch/zip.h"

#include "checkpoint/format/text.h"
#include <stdlib.h>
#include <zlib.h>

enum { END_BYTES = 22, LOCATOR_BYTES = 20, END64_BYTES = 56, ENTRY_BYTES = 46, LOCAL_BYTES = 30 };
#define TAIL_BYTES 1024 /* torch.save writes no comment after the end record */
#define MAX_DIRECTORY_BYTES (1 << 28)

typedef struct tess_zip_entry {
    const uint8_t *name; /* below the top folder */
    size_t name_bytes;
    const uint8_t *header;
} zip_entry;

static tess_status damaged(const tess_zip *zip, const char *why) {
    return TESS_FAIL(TESS_ERR_CORRUPT, "the zip archive at byte %" PRId64 " %s", zip->position,
                     why);
}

static bool inside(const tess_zip *zip, uint64_t offset, uint64_t bytes) {
    return offset <= (uint64_t)zip->bytes && bytes <= (uint64_t)zip->bytes - offset;
}

static tess_status read_at(const tess_zip *zip, void *data, uint64_t bytes, uint64_t offset) {
    if (!inside(zip, offset, bytes)) return damaged(zip, "points outside itself");
    return tess_io_read(zip->file, data, (int64_t)bytes, zip->position + (int64_t)offset);
}

static tess_status locate_directory(const tess_zip *zip, uint64_t *offset, uint64_t *bytes) {
    uint8_t tail[TAIL_BYTES];
    const int64_t tail_bytes = tess_min(zip->bytes, TAIL_BYTES);
    TESS_TRY(read_at(zip, tail, (uint64_t)tail_bytes, (uint64_t)(zip->bytes - tail_bytes)));
    int64_t end = tail_bytes - END_BYTES;
    while (end >= 0 && memcmp(tail + end, "PK\5\6", 4) != 0) end--;
    if (end < 0) return damaged(zip, "has no end record: it is truncated");
    *bytes = tess_little_endian(tail + end + 12, 4);
    *offset = tess_little_endian(tail + end + 16, 4);
    if (end < LOCATOR_BYTES || memcmp(tail + end - LOCATOR_BYTES, "PK\6\7", 4) != 0) return TESS_OK;
    uint8_t end64[END64_BYTES];
    TESS_TRY(
        read_at(zip, end64, END64_BYTES, tess_little_endian(tail + end - LOCATOR_BYTES + 8, 8)));
    if (memcmp(end64, "PK\6\6", 4) != 0) return damaged(zip, "has no zip64 end record");
    *bytes = tess_little_endian(end64 + 40, 8);
    *offset = tess_little_endian(end64 + 48, 8);
    return TESS_OK;
}

static int compare_entries(const void *a, const void *b) {
    const zip_entry *x = a, *y = b;
    if (x->name_bytes != y->name_bytes) return x->name_bytes < y->name_bytes ? -1 : 1;
    return memcmp(x->name, y->name, x->name_bytes);
}

static tess_status list_entries(tess_zip *zip, uint64_t end) {
    TESS_TRY(TESS_RESERVE(zip->entries, zip->capacity, 1));
    for (uint64_t at = 0; at < end;) {
        const uint8_t *entry = zip->directory + at;
        if (end - at < ENTRY_BYTES || memcmp(entry, "PK\1\2", 4) != 0) {
            return damaged(zip, "has a malformed directory");
        }
        const uint64_t path_bytes = tess_little_endian(entry + 28, 2);
        at += ENTRY_BYTES + path_bytes + tess_little_endian(entry + 30, 2) +
              tess_little_endian(entry + 32, 2);
        if (at > end) return damaged(zip, "has a malformed directory");
        const uint8_t *path = entry + ENTRY_BYTES, *slash = memchr(path, '/', path_bytes);
        if (!slash) continue;
        TESS_TRY(TESS_RESERVE(zip->entries, zip->capacity, zip->count + 1));
        zip->entries[zip->count++] =
            (zip_entry){slash + 1, (size_t)(path + path_bytes - slash - 1), entry};
    }
    qsort(zip->entries, zip->count, sizeof *zip->entries, compare_entries);
    return TESS_OK;
}

tess_status tess_zip_open(const tess_io_file *file, int64_t position, int64_t bytes,
                          tess_zip *zip) {
    *zip = (tess_zip){.file = file, .position = position, .bytes = bytes};
    if (bytes > file->bytes - position) {
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "truncated: the file has %" PRId64 " bytes, but should hold %" PRId64
                         " from byte %" PRId64,
                         file->bytes, bytes, position);
    }
    uint64_t offset = 0, length = 0;
    TESS_TRY(locate_directory(zip, &offset, &length));
    if (!inside(zip, offset, length)) return damaged(zip, "points outside itself");
    if (length > MAX_DIRECTORY_BYTES)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "a zip directory of over 256 MiB is unsupported");
    TESS_TRY(TESS_NEW(zip->directory, length + 1));
    TESS_TRY(read_at(zip, zip->directory, length, offset));
    return list_entries(zip, length);
}

void tess_zip_close(tess_zip *zip) {
    free(zip->directory);
    free(zip->entries);
    *zip = (tess_zip){0};
}

/* Replaces each saturated 32-bit field, in order, from the zip64 block of the extra data. */
static void widen(uint64_t fields[3], const uint8_t *extra, uint64_t extra_bytes) {
    for (uint64_t at = 0; at + 4 <= extra_bytes;) {
        const bool zip64 = tess_little_endian(extra + at, 2) == 1;
        const uint64_t end = at + 4 + tess_little_endian(extra + at + 2, 2);
        at += 4;
        for (int i = 0; zip64 && end <= extra_bytes && i < 3; i++) {
            if (fields[i] != UINT32_MAX || at + 8 > end) continue;
            fields[i] = tess_little_endian(extra + at, 8);
            at += 8;
        }
        at = end;
    }
}

static tess_status describe(const tess_zip *zip, const uint8_t *entry, tess_zip_record *record) {
    enum { SIZE, STORED_SIZE, OFFSET };
    uint64_t fields[3] = {tess_little_endian(entry + 24, 4), tess_little_endian(entry + 20, 4),
                          tess_little_endian(entry + 42, 4)};
    widen(fields, entry + ENTRY_BYTES + tess_little_endian(entry + 28, 2),
          tess_little_endian(entry + 30, 2));
    uint8_t local[LOCAL_BYTES];
    TESS_TRY(read_at(zip, local, LOCAL_BYTES, fields[OFFSET]));
    if (memcmp(local, "PK\3\4", 4) != 0) return damaged(zip, "has a record without a header");
    const uint64_t method = tess_little_endian(entry + 10, 2);
    const bool plain = !method && !(entry[8] & 1);
    if (method != tess_little_endian(local + 8, 2) || ((entry[8] ^ local[6]) & 1) ||
        (plain && fields[SIZE] != fields[STORED_SIZE])) {
        return damaged(zip, "has a record whose headers disagree");
    }
    if (!plain) {
        return TESS_FAIL(
            TESS_ERR_UNSUPPORTED,
            "a compressed or encrypted zip archive is unsupported; torch.save writes neither");
    }
    const uint64_t start = fields[OFFSET] + LOCAL_BYTES + tess_little_endian(local + 26, 2) +
                           tess_little_endian(local + 28, 2);
    if (!inside(zip, start, fields[SIZE])) return damaged(zip, "has a record past its end");
    *record = (tess_zip_record){zip->position + (int64_t)start, (int64_t)fields[SIZE],
                                (uint32_t)tess_little_endian(entry + 16, 4)};
    return TESS_OK;
}

tess_status tess_zip_find(const tess_zip *zip, const char *name, tess_zip_record *record) {
    const zip_entry wanted = {.name = (const uint8_t *)name, .name_bytes = strlen(name)};
    const zip_entry *found =
        bsearch(&wanted, zip->entries, zip->count, sizeof wanted, compare_entries);
    if (found) return describe(zip, found->header, record);
    return TESS_FAIL(TESS_ERR_NOT_FOUND, "the zip archive at byte %" PRId64 " has no record '%s'",
                     zip->position, name);
}

tess_status tess_zip_read(const tess_zip *zip, const char *name, int64_t max_bytes, uint8_t **data,
                          int64_t *bytes) {
    tess_zip_record record;
    TESS_TRY(tess_zip_find(zip, name, &record));
    if (record.bytes > max_bytes) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "the record '%s' has %" PRId64 " bytes; the limit is %" PRId64, name,
                         record.bytes, max_bytes);
    }
    TESS_TRY(TESS_NEW(*data, record.bytes + 1));
    *bytes = record.bytes;
    tess_status status = tess_io_read(zip->file, *data, record.bytes, record.position);
    if (status == TESS_OK && record.crc && crc32_z(0, *data, (size_t)record.bytes) != record.crc) {
        status = damaged(zip, "has a record that fails its checksum");
    }
    if (status != TESS_OK) {
        free(*data);
        *data = NULL;
    }
    return status;
}
