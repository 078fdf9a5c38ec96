/* Writes the boxes of one file, in the manifest's order, together with their checksums. */
#ifndef TESS_CHECKPOINT_NATIVE_OUTPUT_H
#define TESS_CHECKPOINT_NATIVE_OUTPUT_H

#include "checkpoint/io/spool.h"
#include "checkpoint/native/checksum.h"

/* All zeros is a closed output. */
typedef struct tess_output {
    tess_io_file file; /* opened by the owner */
    tess_spool *spool;
    tess_checksum_function *checksum;
    int64_t offset, remaining, block_bytes; /* of the box being written */
    char *partial;                          /* the start of a block that is not yet whole */
    int64_t partial_bytes;
    uint64_t *sums; /* not yet written; they belong at sums_offset */
    int64_t sum_count, sum_capacity, sums_offset;
} tess_output;

/* `sharing` is the number of outputs that share `spool`, and a budget of memory. */
tess_status tess_output_init(tess_output *output, tess_spool *spool, int64_t checksums_offset,
                             int64_t sharing);

/* Starts the next box. */
void tess_output_begin(tess_output *output, int64_t offset, int64_t bytes, int64_t block_bytes);

/* Takes its next bytes, in runs of any length. */
tess_status tess_output_append(tess_output *output, const void *data, int64_t bytes);

/* Writes what is left, makes the file durable and closes it. */
tess_status tess_output_finish(tess_output *output);

/* Frees the output. Release or drain its spool first. */
void tess_output_close(tess_output *output);

#endif
