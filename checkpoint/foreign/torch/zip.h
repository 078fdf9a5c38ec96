/* An uncompressed zip or zip64 archive that lies somewhere inside a file, as torch.save writes it.
 */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_ZIP_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_ZIP_H

#include "checkpoint/io/file.h"

typedef struct tess_zip {
    const tess_io_file *file;
    int64_t position, bytes; /* of the archive */
    uint8_t *directory;
    struct tess_zip_entry *entries; /* by name */
    size_t count, capacity;
} tess_zip;

typedef struct tess_zip_record {
    int64_t position, bytes; /* in the file; checked to lie inside the archive */
    uint32_t crc;            /* 0 where torch.save was told to compute none */
} tess_zip_record;

/* Reads the central directory. Close it after a failure too. */
tess_status tess_zip_open(const tess_io_file *file, int64_t position, int64_t bytes, tess_zip *zip);
void tess_zip_close(tess_zip *zip);

/* The record `name` below the archive's top folder, whatever that is called; or NOT_FOUND. */
tess_status tess_zip_find(const tess_zip *zip, const char *name, tess_zip_record *record);

/* That record's verified contents with a NUL after them, for free(). UNSUPPORTED over the limit. */
tess_status tess_zip_read(const tess_zip *zip, const char *name, int64_t max_bytes, uint8_t **data,
                          int64_t *bytes);

#endif
