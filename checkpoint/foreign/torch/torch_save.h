/* What torch.save wrote for one item of a DCP checkpoint: a zip archive of a pickle and its
 * storage.
 */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_TORCH_SAVE_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_TORCH_SAVE_H

#include "checkpoint/format/chunks.h"

/* The `unwrap` of a tess_chunk_store. */
tess_status tess_torch_unwrap(const tess_io_file *file, tess_dtype dtype, tess_file_chunk *chunk);

/* Adds the Python object in the archive at `position` as a value: a number, string or bytes as
 * such, a bool as an integer, None and containers of plain values as JSON text, and anything else
 * as the bytes of the archive. */
tess_status tess_torch_add_value(const tess_io_file *file, int64_t position, int64_t bytes,
                                 const char *name, tess_catalog *catalog);

#endif
