/* What a file format implements to stand behind tess_reader and tess_writer.
 *
 * The front ends check every argument and own the table of contents. They put the checkpoint's path
 * and the tensor's name before a format's messages, so a format names only the file and the cause.
 */
#ifndef TESS_CHECKPOINT_FORMAT_FORMAT_H
#define TESS_CHECKPOINT_FORMAT_FORMAT_H

#include "checkpoint/format/catalog.h"

/* What the front end found at a reader's path. */
typedef struct tess_source {
    const char *path;
    bool is_folder;
    bool is_hdf5; /* a file with HDF5's signature */
    bool skip_checksums;
    int64_t max_chunk_bytes; /* 0: no limit */
} tess_source;

/* One call of tess_reader_read. The pieces are non-empty, inside the tensor and in host memory. */
typedef struct tess_read_request {
    const tess_catalog_tensor *tensor;
    tess_dtype dtype; /* of the pieces */
    const tess_piece *pieces;
    int64_t piece_count;
    int64_t *bytes_read; /* to be increased by the payload taken from files */
} tess_read_request;

typedef struct tess_reader_format {
    /* Leaves *state NULL, with TESS_OK and the catalog untouched, if the source is not of this
     * format. Otherwise sets *state, which the front end closes even after a failure, and fills the
     * catalog and the format, checksummed, rank_count and mesh of its info. Damage to the payload
     * of single tensors should not fail here, so that `verify` can list them all. */
    tess_status (*open)(const tess_source *source, tess_catalog *catalog, void **state);
    /* The tensor's non-empty stored boxes in a heap array that the caller frees. File names live as
     * long as the state. */
    tess_status (*boxes)(void *state, const tess_catalog_tensor *tensor, tess_stored_box **boxes,
                         int64_t *count);
    /* Fails unless every element of every piece was filled. Uses a few MiB at most. */
    tess_status (*read)(void *state, const tess_read_request *request);
    /* Optional: what tess_reader_check does. Without it only the coverage of `boxes` is checked. */
    tess_status (*check)(void *state, const tess_read_request *request);
    /* Optional: reads one of `boxes` against its checksums, where `read` may not see them all. */
    tess_status (*verify)(void *state, const tess_catalog_tensor *tensor, int64_t box,
                          int64_t *bytes_read);
    void (*close)(void *state);
} tess_reader_format;

/* Fails if the files that these pieces need are missing or truncated, or do not cover them. Reads
 * no payload and ignores the pieces' `data`: a load calls it before it touches its destination. */
tess_status tess_reader_check(tess_reader *reader, const char *name, const tess_piece *pieces,
                              int64_t piece_count);

/* Checks part `part` of `parts` of the checkpoint: its files and, with `payload`, their checksums.
 * Parts are runs of files, so all of them together open each file about once. */
tess_status tess_reader_check_part(tess_reader *reader, bool payload, int32_t part, int32_t parts);

/* A file to copy into a folder. The folder records those of unusual names, to be replaceable. */
typedef struct tess_side_file {
    char *path, *name;
    bool is_usual;
} tess_side_file;

/* What a writer was told. It outlives the format's state. */
typedef struct tess_write_plan {
    const char *path;
    bool overwrite, skip_sync, adapter;
    int64_t max_file_bytes;
    tess_catalog catalog; /* sealed; its info has the format, the mesh and rank_count */
    tess_placement (*placements)[TESS_MAX_AXES]; /* of each tensor */
    tess_side_file *files;
    int64_t file_count;
    const struct tess_manifest *identity; /* if not NULL, it has the id and the history to write */
} tess_write_plan;

/* The non-empty boxes of catalog.tensors[index] on the plan's mesh, each once, in a heap array that
 * the caller frees. A replicated box is given to one of its holders. `file` is NULL. */
tess_status tess_write_plan_boxes(const tess_write_plan *plan, int64_t index,
                                  tess_stored_box **boxes, int64_t *count);

typedef struct tess_writer_format {
    /* Optional: the format's opaque type of that name, or zeros. */
    tess_foreign_type (*opaque_type)(const char *name);
    /* Lays out the files under a temporary name. Sets *state, which is closed even after a failure.
     */
    tess_status (*begin)(const tess_write_plan *plan, void **state);
    /* Elements [begin, begin + numel) of catalog.tensors[index] in row-major order and its own
     * type. Calls run through the tensors in order and through each without gaps, so every stored
     * box is filled front to back. numel > 0.  */
    tess_status (*append)(void *state, int64_t index, int64_t begin, const void *data,
                          int64_t numel);
    /* Called once everything is written. Without `overwrite` it must not replace anything. */
    tess_status (*publish)(void *state);
    /* Frees the state and removes whatever was not published. */
    void (*close)(void *state);
} tess_writer_format;

/* Tessera's sharded and full HDF5. It is asked first, and is also given the path of an index.h5. */
extern const tess_reader_format tess_native_reader;
extern const tess_writer_format tess_native_writer;

extern const tess_reader_format tess_dcp_reader;
extern const tess_writer_format tess_dcp_writer;
extern const tess_reader_format tess_torch_reader;
extern const tess_reader_format tess_hdf5_reader;
extern const tess_reader_format tess_safetensors_reader;
extern const tess_writer_format tess_safetensors_writer;

/* The part of `box` from `begin` to `end` on `dim`, counted from its start, in the same buffer. */
static inline tess_box tess_box_cut(const tess_box *box, int32_t dim, int64_t begin, int64_t end) {
    tess_box part = *box;
    part.start[dim] += begin;
    part.size[dim] = end - begin;
    part.offset += begin * box->stride[dim];
    return part;
}

/* Whether `box` has the dimensions of `shape` and lies within it. */
bool tess_box_inside(const tess_box *box, const tess_shape *shape);

/* Checks in linear time that boxes inside `shape` cover each of its elements exactly once. */
tess_status tess_stored_boxes_check(const tess_shape *shape, const tess_stored_box *boxes,
                                    int64_t count);

#endif
