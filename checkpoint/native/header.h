/* The first 512 bytes of each of our files, which HDF5 passes over as its user block. They say
 * where everything else is, so that reading needs no HDF5. See docs/checkpoint-format.md. */
#ifndef TESS_CHECKPOINT_NATIVE_HEADER_H
#define TESS_CHECKPOINT_NATIVE_HEADER_H

#include "checkpoint/io/file.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

#define TESS_FORMAT_VERSION 1
#define TESS_REGION_COUNT 16
#define TESS_MAX_STRUCTURE_BYTES (16 << 20)
#define TESS_INDEX_NAME "index.h5"
#define TESS_LOCK_NAME ".tessera-lock" /* in a series that a job is saving to */

typedef enum tess_header_kind {
    TESS_HEADER_INDEX = 1,
    TESS_HEADER_SHARD = 2,
    TESS_HEADER_FULL = 3
} tess_header_kind;

typedef struct tess_region {
    int64_t offset, bytes;
    uint64_t checksum; /* of a table; payload has block checksums instead */
} tess_region;

/* A checkpoint's place in a series; see checkpoint/distributed/series/series.h. All zeros if it has
 * none. */
typedef struct tess_history {
    int64_t time_ns; /* since 1970, and later than that of any checkpoint beside it */
    uint64_t run;
    uint64_t parent;       /* the id of the checkpoint that it was trained from, or 0 */
    uint64_t base;         /* the id of the last one in its line that is of another run, or 0 */
    uint64_t highest : 63; /* of the steps in the series, with this one */
    uint64_t unhealthy : 1;
} tess_history;

typedef struct tess_header {
    uint64_t magic;
    int64_t version;
    int64_t kind;
    uint64_t id;
    int64_t rank; /* a shard's own; in the other kinds, the number of ranks */
    int64_t file_bytes;
    int64_t has_virtual_datasets;
    int64_t checksums_offset;
    tess_region regions[TESS_REGION_COUNT]; /* a shard's by dtype; in the other kinds, the tables */
    /* The bytes after the header, where HDF5 describes the file. Only other programs read them, so
     * they are checked to notice that one has changed the file. */
    int64_t structure_bytes;
    uint64_t structure_checksum;
    tess_history history;
    uint64_t checksum;
} tess_header;
_Static_assert(sizeof(tess_header) == 512, "the header fills the smallest user block");

/* Sets the magic, the version and the checksum. */
void tess_header_seal(tess_header *header);

/* Sets *ours to whether the file starts with a header of ours. One that is damaged, or of a later
 * version, is ours and a failure. */
tess_status tess_header_read(const tess_io_file *file, tess_header *header, bool *ours);

/* The same for tess_io_join(folder, name). */
tess_status tess_header_peek(const char *folder, const char *name, tess_header *header, bool *ours);

/* Checks that no other program has changed the file's structure, that it is as long as its header
 * says, and that the regions lie inside it. With `salvage` the first is skipped if the size is
 * exact, since the change may then be damage to bytes that Tessera does not need. */
tess_status tess_header_check_file(const tess_io_file *file, const tess_header *header,
                                   bool salvage);

/* Whether `bytes` at `offset` lie between the header and the end of its file. */
bool tess_header_holds(const tess_header *header, int64_t offset, int64_t bytes);

typedef struct tess_file_name {
    char text[48];
} tess_file_name;

/* Shard files are named by rule, so no name in a checkpoint is ever opened. */
tess_file_name tess_shard_name(uint64_t id, int64_t rank);
bool tess_shard_name_parse(const char *name, uint64_t *id);

#endif
