/* Which files hold the weights at a path, for the formats that transformers saves. */
#ifndef TESS_CHECKPOINT_FORMAT_WEIGHT_FILES_H
#define TESS_CHECKPOINT_FORMAT_WEIGHT_FILES_H

#include "checkpoint/format/chunks.h"

/* Adds a file, the files that an index names, or a folder's. There it chooses as transformers does:
 * the file called `usual`, else an index, else all that match `pattern`, which may be none.
 * *weight_map is the index's object of tensor -> file, to release; NULL without an index. */
tess_status tess_weight_files_add(tess_chunk_store *store, const tess_source *source,
                                  const char *usual, const char *pattern, json_t **weight_map);

/* Fails, saying that the folder has two candidates for the model. */
tess_status tess_weight_files_ambiguous(const char *a, const char *b);

/* A file's first bytes, then zeros. */
typedef struct tess_file_head {
    char text[32];
} tess_file_head;

tess_status tess_file_head_read(const tess_io_file *file, tess_file_head *head);

/* Fails for a file that starts like no checkpoint, saying what it is instead where that shows. */
tess_status tess_file_head_refuse(const tess_file_head *head, int64_t file_bytes);

#endif
