/* The .metadata of a DCP folder that we write. */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_DCP_METADATA_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_DCP_METADATA_H

#include "checkpoint/foreign/torch/pickler.h"
#include "checkpoint/io/file.h"

#define TESS_DCP_FILE "__0_%" PRId64 ".distcp"

/* Where the archive of a value, or of some rows of a tensor, is. */
typedef struct tess_dcp_place {
    int64_t file, position, bytes;
    int64_t first_row, rows;
} tess_dcp_place;

/* A tensor or a value. */
typedef struct tess_dcp_item {
    const tess_torch_type *type; /* NULL for a value */
    tess_shape shape;            /* as PyTorch counts it */
    int64_t first, count;        /* its places */
} tess_dcp_item;

/* A name of an item. */
typedef struct tess_dcp_entry {
    char *path; /* the levels of the state dict, joined by "/" */
    const tess_dcp_item *item;
} tess_dcp_entry;

/* The path, for free(), of one of our names. A value of one rank gets the level "rank_<rank>". */
tess_status tess_dcp_path(const char *name, int64_t rank, char **path);

/* Refuses paths that DCP could not tell apart. */
tess_status tess_dcp_check_entries(const tess_dcp_entry *entries, int64_t count);

tess_status tess_dcp_write_metadata(const tess_io_file *file, const tess_dcp_entry *entries,
                                    int64_t count, const tess_dcp_place *places);

#endif
