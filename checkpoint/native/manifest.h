/* The tables that describe a checkpoint, in memory exactly as in its index or its full file.
 *
 * Tensors of one type and shape that are cut alike share a *tiling*, and where a box's bytes lie in
 * its file follows from the order of the tables. So the index of a model grows with tensors plus
 * ranks, not with their product. See docs/checkpoint-format.md. */
#ifndef TESS_CHECKPOINT_NATIVE_MANIFEST_H
#define TESS_CHECKPOINT_NATIVE_MANIFEST_H

#include "checkpoint/format/catalog.h"
#include "checkpoint/native/bytes.h"
#include "checkpoint/native/header.h"

#define TESS_MAX_SAVING_RANKS (1 << 20)
#define TESS_MAX_STORED_BOXES (1 << 30)
#define TESS_MAX_TABLE_BYTES (1 << 30) /* of all tables together */

/* Those before TESS_TABLE_MESH are all that it takes to write the payload. */
typedef enum tess_table {
    TESS_TABLE_NAMES,
    TESS_TABLE_TENSORS,
    TESS_TABLE_TILINGS,
    TESS_TABLE_BOXES,
    TESS_TABLE_MESH,
    TESS_TABLE_ALIASES,
    TESS_TABLE_VALUES,
    TESS_TABLE_BLOBS,
    TESS_TABLE_COUNT
} tess_table;

/* In each row, `name` is the offset of a NUL-terminated string in TESS_TABLE_NAMES. */
typedef struct tess_tensor_row {
    int64_t name, tiling;
    int64_t offset; /* of its bytes in a full file; otherwise 0 */
} tess_tensor_row;

/* Its boxes are in TESS_TABLE_BOXES from word `first` on, by rising rank, each as the words rank,
 * block_bytes, start[ndim], size[ndim]. */
typedef struct tess_tiling_row {
    int64_t first, box_count, dtype;
    tess_shape shape;
} tess_tiling_row;

typedef struct tess_axis_row {
    int64_t name, size;
} tess_axis_row;

typedef struct tess_alias_row {
    int64_t name, tensor;
} tess_alias_row;

typedef struct tess_value_row {
    int64_t name, rank, kind;
    int64_t word; /* the integer, the bits of the float, or an offset in TESS_TABLE_BLOBS */
    int64_t bytes;
} tess_value_row;

/* All zeros is an empty manifest. */
typedef struct tess_manifest {
    uint64_t id;
    tess_history history;
    int64_t rank_count; /* 0 in a full file that does not say */
    tess_bytes tables[TESS_TABLE_COUNT];
} tess_manifest;

/* A table's name in HDF5, and how many 64-bit words its rows have; 0 for a table of bytes. */
const char *tess_table_name(tess_table table);
int64_t tess_table_columns(tess_table table);

int64_t tess_manifest_rows(const tess_manifest *manifest, tess_table table);
void *tess_manifest_row(const tess_manifest *manifest, tess_table table, int64_t index);
const char *tess_manifest_name(const tess_manifest *manifest, int64_t offset);
const char *tess_manifest_tensor_name(const tess_manifest *manifest, int64_t tensor);
const tess_tiling_row *tess_manifest_tiling(const tess_manifest *manifest, int64_t tensor);
tess_value tess_manifest_value(const tess_manifest *manifest, const tess_value_row *row);

/* The number of boxes of all tensors together. */
int64_t tess_manifest_box_count(const tess_manifest *manifest);

/* A box of a tiling. */
typedef struct tess_tile {
    tess_box box; /* dense */
    int64_t rank, block_bytes;
} tess_tile;

void tess_manifest_tile(const tess_manifest *manifest, const tess_tiling_row *tiling, int64_t index,
                        tess_tile *tile);

/* The first box from `index` on that shares elements with `box`, or box_count if none does. */
int64_t tess_manifest_next_overlap(const tess_manifest *manifest, const tess_tiling_row *tiling,
                                   int64_t index, const tess_box *box);

/* A tiling's boxes in a heap array, without file names. */
tess_status tess_manifest_stored_boxes(const tess_manifest *manifest, const tess_tiling_row *tiling,
                                       tess_stored_box **boxes);

/* Where one box's bytes and checksums lie. */
typedef struct tess_place {
    int32_t tensor, box;
    int64_t offset;      /* in bytes, among the file's payload of its type */
    int64_t first_block; /* among the file's checksums */
} tess_place;

/* What one rank's file holds. */
typedef struct tess_contents {
    tess_place *places; /* for free(); by tensor, then box */
    int64_t place_count, block_count;
    int64_t dtype_bytes[TESS_REGION_COUNT];
} tess_contents;

/* Fails as CORRUPT, before allocating much, if they cannot fit in a file of `file_bytes`. */
tess_status tess_manifest_contents(const tess_manifest *manifest, int64_t rank, int64_t file_bytes,
                                   tess_contents *contents);

/* A heap array that tells for each rank whether it has a shard file. */
tess_status tess_manifest_writers(const tess_manifest *manifest, bool **writes);

/* Starts a manifest, with a new id, from a sealed catalog. Tensors keep their order of adding and
 * have yet to be given their tilings. */
tess_status tess_manifest_describe(tess_manifest *manifest, const tess_catalog *catalog);

/* Gives a tensor a new tiling of these boxes, which it sorts. Checks that they cover the tensor. */
tess_status tess_manifest_add_tiling(tess_manifest *manifest, const tess_catalog_tensor *tensor,
                                     tess_stored_box *boxes, int64_t count);

/* Checks the limits that a reader will apply. */
tess_status tess_manifest_check_limits(const tess_manifest *manifest);

/* Reads the tables of an index or a full file, and checks all of them but for coverage. `salvage`
 * is for tess_header_check_file. */
tess_status tess_manifest_read(const tess_io_file *file, const tess_header *header, bool salvage,
                               tess_manifest *manifest);

/* Adds the tensors, in order, and the aliases, values and mesh to an empty catalog. */
tess_status tess_manifest_catalog(const tess_manifest *manifest, tess_catalog *catalog);

void tess_manifest_free(tess_manifest *manifest);

#endif
