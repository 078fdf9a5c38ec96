/* Tensors stored as plain strided arrays at known places in files: the reader's state for
 * safetensors, PyTorch DCP and torch.save, which differ only in how they find those places. */
#ifndef TESS_CHECKPOINT_FORMAT_CHUNKS_H
#define TESS_CHECKPOINT_FORMAT_CHUNKS_H

#include "checkpoint/format/format.h"
#include "checkpoint/io/file.h"
#include <jansson.h>

/* A CRC-32 of the `bytes` from a chunk's position. Reads that go through them in order check it. */
typedef struct tess_chunk_crc {
    int64_t bytes, bytes_seen; /* no bytes: no checksum */
    uint32_t expected, so_far;
} tess_chunk_crc;

typedef struct tess_file_chunk {
    tess_box box;          /* its offset and strides count elements from `position` */
    int64_t file;          /* an index into the store's files */
    int64_t position;      /* in bytes */
    int64_t wrapper_bytes; /* not 0: `position` starts a container that `unwrap` has yet to open */
    tess_chunk_crc crc;
} tess_file_chunk;

typedef struct tess_chunk_file {
    char *name;
    tess_io_file *open; /* NULL before its first use */
    int64_t rank;       /* that wrote it, or -1 */
    uint64_t identity;  /* of the file as first opened; 0 before that */
} tess_chunk_file;

typedef struct tess_chunk_list {
    int64_t first, count;
    bool covers; /* known to tile its tensor */
} tess_chunk_list;

typedef struct tess_chunk_store {
    char *folder; /* NULL: the only file's name is its path */
    tess_chunk_file *files;
    tess_file_chunk *chunks;
    tess_chunk_list *lists; /* by tensor id */
    int64_t file_count, chunk_count;
    size_t file_capacity, chunk_capacity, list_capacity;
    /* Sets the chunk's position, offset and strides from its container, within which they stay. */
    tess_status (*unwrap)(const tess_io_file *file, tess_dtype dtype, tess_file_chunk *chunk);
    tess_io_file *current, *passing;
    char *scratch;
    json_t *verified; /* the places of storages that several chunks are views of */
    bool skip_checksums;
} tess_chunk_store;

tess_status tess_chunks_create(const char *folder, tess_chunk_store **out);
tess_status tess_chunks_add_file(tess_chunk_store *store, const char *name, int64_t rank);

/* Adds a tensor to the catalog. The chunks that are added next are its own. */
tess_status tess_chunks_add_tensor(tess_chunk_store *store, tess_catalog *catalog, const char *name,
                                   tess_foreign_type type, const tess_shape *shape);
/* Adds a chunk to the catalog's latest tensor, within which it must lie. Drops an empty one. */
tess_status tess_chunks_add(tess_chunk_store *store, const tess_catalog *catalog,
                            const tess_file_chunk *chunk);

/* Makes files[index] the `current` one. Fails if it was replaced since it was first opened. */
tess_status tess_chunks_select(tess_chunk_store *store, int64_t index);

/* Checks, once, that the tensor's chunks cover it exactly. */
tess_status tess_chunks_check_cover(tess_chunk_store *store, const tess_catalog_tensor *tensor);

/* Adds the folder's config.json, if it has one, as the value "config". */
tess_status tess_chunks_add_config(const tess_chunk_store *store, tess_catalog *catalog);

/* The slots of tess_reader_format. */
tess_status tess_chunks_boxes(void *state, const tess_catalog_tensor *tensor,
                              tess_stored_box **boxes, int64_t *count);
tess_status tess_chunks_read(void *state, const tess_read_request *request);
tess_status tess_chunks_check(void *state, const tess_read_request *request);
tess_status tess_chunks_verify(void *state, const tess_catalog_tensor *tensor, int64_t box,
                               int64_t *bytes_read);
void tess_chunks_close(void *state);

#endif
