#include "checkpoint/native/output.h"

#include <stdlib.h>
#include <string.h>

/* A step is hashed and then copied while it is still in the core's cache. */
enum { STEP_BYTES = 128 << 10, MAX_SUMS = 1 << 17, MIN_SUMS = STEP_BYTES / TESS_MIN_BLOCK_BYTES };

tess_status tess_output_init(tess_output *output, tess_spool *spool, int64_t checksums_offset,
                             int64_t sharing) {
    output->spool = spool;
    output->checksum = tess_checksum_choose();
    output->sums_offset = checksums_offset;
    output->sum_capacity = tess_max(MIN_SUMS, MAX_SUMS / sharing);
    TESS_TRY(TESS_NEW(output->sums, output->sum_capacity));
    return TESS_NEW(output->partial, TESS_MAX_WRITTEN_BLOCK_BYTES);
}

void tess_output_begin(tess_output *output, int64_t offset, int64_t bytes, int64_t block_bytes) {
    output->offset = offset;
    output->remaining = bytes;
    output->block_bytes = block_bytes;
}

static tess_status write_sums(tess_output *output) {
    const int64_t bytes = output->sum_count * (int64_t)sizeof *output->sums;
    TESS_TRY(tess_io_write(&output->file, output->sums, bytes, output->sums_offset));
    output->sums_offset += bytes;
    output->sum_count = 0;
    return TESS_OK;
}

static tess_status add_sums(tess_output *output, const char *data, int64_t bytes) {
    const int64_t count = tess_ceil_div(bytes, output->block_bytes);
    if (output->sum_count + count > output->sum_capacity) TESS_TRY(write_sums(output));
    output->checksum(data, bytes, output->block_bytes, output->sums + output->sum_count);
    output->sum_count += count;
    return TESS_OK;
}

/* Hashes some of the `bytes` at `data`, or keeps them until their block is whole. */
static tess_status hash_step(tess_output *output, const char *data, int64_t bytes, int64_t *taken) {
    *taken = tess_min(bytes, STEP_BYTES);
    if (*taken < output->remaining) *taken -= *taken % output->block_bytes;
    if (output->partial_bytes == 0 && *taken > 0) return add_sums(output, data, *taken);

    *taken = tess_min(bytes, output->block_bytes - output->partial_bytes);
    memcpy(output->partial + output->partial_bytes, data, (size_t)*taken);
    output->partial_bytes += *taken;
    if (output->partial_bytes < output->block_bytes && *taken < output->remaining) return TESS_OK;
    const int64_t whole = output->partial_bytes;
    output->partial_bytes = 0;
    return add_sums(output, output->partial, whole);
}

tess_status tess_output_append(tess_output *output, const void *data, int64_t bytes) {
    for (int64_t done = 0, taken; done < bytes; done += taken) {
        const char *at = (const char *)data + done;
        TESS_TRY(hash_step(output, at, bytes - done, &taken));
        TESS_TRY(tess_spool_write(output->spool, &output->file, at, taken, output->offset));
        output->offset += taken;
        output->remaining -= taken;
    }
    return TESS_OK;
}

tess_status tess_output_finish(tess_output *output) {
    TESS_TRY(tess_spool_drain(output->spool));
    TESS_TRY(write_sums(output));
    return tess_io_finish(&output->file);
}

void tess_output_close(tess_output *output) {
    tess_io_close(&output->file);
    free(output->sums);
    free(output->partial);
    *output = (tess_output){0};
}
