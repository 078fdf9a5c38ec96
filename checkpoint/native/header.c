#include "checkpoint/native/header.h"

#include "checkpoint/native/checksum.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint64_t magic = 0x4152455353455489; /* "\x89TESSERA" */

static uint64_t checksum_of(const tess_header *header) {
    tess_header copy = *header;
    copy.magic = magic;
    return tess_checksum(&copy, offsetof(tess_header, checksum));
}

void tess_header_seal(tess_header *header) {
    header->magic = magic;
    header->version = TESS_FORMAT_VERSION;
    header->checksum = checksum_of(header);
}

tess_status tess_header_read(const tess_io_file *file, tess_header *header, bool *ours) {
    *header = (tess_header){0};
    *ours = false;
    TESS_TRY(tess_io_read(file, header, tess_min(file->bytes, sizeof *header), 0));
    /* Either sign is enough: with a damaged magic the file must not pass as plain HDF5. */
    const bool sealed = header->checksum == checksum_of(header);
    *ours = sealed || header->magic == magic;
    if (!*ours) return TESS_OK;
    if (file->bytes < (int64_t)sizeof *header) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s is truncated inside its header", file->path);
    }
    if (!sealed || header->magic != magic) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "the header of %s is damaged", file->path);
    }
    if (header->version != TESS_FORMAT_VERSION) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "%s has format version %" PRId64 "; this Tessera reads version %d",
                         file->path, header->version, TESS_FORMAT_VERSION);
    }
    return TESS_OK;
}

tess_status tess_header_peek(const char *folder, const char *name, tess_header *header,
                             bool *ours) {
    tess_io_file file;
    *ours = false;
    TESS_TRY(tess_io_open(folder, name, &file));
    const tess_status status = tess_header_read(&file, header, ours);
    tess_io_close(&file);
    return status;
}

bool tess_header_holds(const tess_header *header, int64_t offset, int64_t bytes) {
    if (bytes == 0) return true;
    return bytes > 0 && offset >= (int64_t)sizeof *header && offset <= header->file_bytes &&
           bytes <= header->file_bytes - offset;
}

static tess_status check_structure(const tess_io_file *file, const tess_header *header) {
    const int64_t bytes = header->structure_bytes;
    if (bytes == 0) return TESS_OK;
    if (bytes > TESS_MAX_STRUCTURE_BYTES || !tess_header_holds(header, sizeof *header, bytes)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "the header of %s is malformed", file->path);
    }
    char *structure;
    TESS_TRY(TESS_NEW(structure, bytes));
    tess_status status = tess_io_read(file, structure, bytes, sizeof *header);
    if (status == TESS_OK && tess_checksum(structure, bytes) != header->structure_checksum) {
        status =
            TESS_FAIL(TESS_ERR_CORRUPT,
                      "%s was changed by another program, such as h5py or h5repack, or its "
                      "HDF5 structure is damaged; to use a changed file, copy its datasets to a "
                      "new HDF5 file",
                      file->path);
    }
    free(structure);
    return status;
}

tess_status tess_header_check_file(const tess_io_file *file, const tess_header *header,
                                   bool salvage) {
    if (file->bytes < header->file_bytes) {
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "%s is truncated, or another program has rewritten it: it has %" PRId64
                         " of %" PRId64 " bytes",
                         file->path, file->bytes, header->file_bytes);
    }
    if (!salvage || file->bytes != header->file_bytes) TESS_TRY(check_structure(file, header));
    for (int i = 0; i < TESS_REGION_COUNT; i++) {
        if (!tess_header_holds(header, header->regions[i].offset, header->regions[i].bytes)) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "region %d of %s lies outside it", i, file->path);
        }
    }
    return TESS_OK;
}

tess_file_name tess_shard_name(uint64_t id, int64_t rank) {
    tess_file_name name;
    snprintf(name.text, sizeof name.text, "shard-" TESS_IO_ID "-%05" PRId64 ".h5", id, rank);
    return name;
}

bool tess_shard_name_parse(const char *name, uint64_t *id) {
    const size_t prefix = strlen("shard-");
    if (strncmp(name, "shard-", prefix) != 0 || !tess_io_parse_id(name + prefix, id)) return false;
    const char *rest = name + prefix + TESS_IO_ID_DIGITS;
    if (*rest++ != '-') return false;
    const size_t digits = strspn(rest, "0123456789");
    return digits > 0 && strcmp(rest + digits, ".h5") == 0;
}
