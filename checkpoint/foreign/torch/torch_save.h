/* What torch.save writes, as a file or as one item of a DCP checkpoint: a zip archive of a pickle
 * and the storages of its tensors. */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_TORCH_SAVE_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_TORCH_SAVE_H

#include "checkpoint/foreign/torch/pickle.h"
#include "checkpoint/foreign/torch/zip.h"
#include "checkpoint/format/chunks.h"

/* Parses an archive's pickle, and checks its byte order. */
tess_status tess_torch_read_pickle(const tess_zip *zip, int64_t max_bytes, tess_pickle *pickle);

/* A tensor as a view of a storage. */
typedef struct tess_torch_view {
    const tess_torch_type *type;
    tess_shape shape;
    tess_box box;    /* in the storage */
    const char *key; /* of the storage */
} tess_torch_view;

/* NOT_FOUND, without a message, for what is no plain tensor; UNSUPPORTED for one that is beyond
 * us. */
tess_status tess_torch_view_of(const tess_pickled *node, tess_torch_view *view);

/* Checks that the view lies inside its storage, and makes it a chunk of file `chunk->file`. */
tess_status tess_torch_place(const tess_torch_view *view, const tess_zip_record *storage,
                             tess_file_chunk *chunk);
tess_status tess_torch_find_storage(const tess_zip *zip, const char *key, tess_zip_record *storage);

/* The `unwrap` of a tess_chunk_store. */
tess_status tess_torch_unwrap(const tess_io_file *file, tess_dtype dtype, tess_file_chunk *chunk);

/* Adds a number, string or bytes as such, a bool as an integer, and None and containers of plain
 * values as JSON text, whose size it takes from *budget. UNSUPPORTED, without a message, for
 * anything else. */
tess_status tess_torch_add_plain(const tess_pickled *node, int64_t *budget, const char *name,
                                 tess_catalog *catalog);

/* Adds the Python object in the archive at `position` so, or else as the bytes of the archive. */
tess_status tess_torch_add_value(const tess_io_file *file, int64_t position, int64_t bytes,
                                 const char *name, tess_catalog *catalog);

#endif
