#include "tool.h"

#include <stdlib.h>
#include <string.h>

/* Unpacking a compressed chunk holds it several times: packed, while a buffer grows, and as read.
 */
#define CHUNK_COPIES 4
#define READER_BYTES (4 * MIB) /* a reader's own buffers, and code that is yet to be paged in */
#define SMALLEST_BUFFER_BYTES (MIB / 4)
#define USUAL_BUFFER_BYTES (4 * MIB)

static int64_t max_chunk_bytes(const options *opts) {
    return opts->max_memory_bytes / 2 / CHUNK_COPIES;
}

tess_status open_reader(const options *opts, const char *path, tess_reader **reader) {
    const tess_reader_opts settings =
        TESS_READER_OPTS(.skip_checksums = opts->skip_checksums,
                         .max_chunk_bytes = max_chunk_bytes(opts) + 1);
    return tess_reader_create(path, &settings, reader);
}

int64_t tensor_bytes(const tess_stored_tensor *tensor) {
    return tess_shape_numel(&tensor->shape) * (int64_t)tess_dtype_bytes(tensor->dtype);
}

bool wants_large_reads(const tess_reader *reader) {
    return tess_reader_info(reader)->format == TESS_FORMAT_HDF5;
}

/* The most that this process has held. getrusage would count its parent's memory before exec. */
static int64_t peak_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    int64_t kib = 0;
    char line[256];
    while (status && fgets(line, sizeof line, status)) {
        if (strncmp(line, "VmHWM:", 6) == 0) kib = strtoll(line + 6, NULL, 10);
    }
    if (status) fclose(status);
    return kib * 1024;
}

tess_status buffer_size(const options *opts, int count, int64_t reserved_bytes, bool large,
                        int64_t *bytes) {
    const int64_t fixed = peak_bytes() + READER_BYTES + reserved_bytes;
    const int64_t unpacking = large ? CHUNK_COPIES * max_chunk_bytes(opts) : 0;
    const int64_t room = (opts->max_memory_bytes - fixed - unpacking) / count;
    if (room < SMALLEST_BUFFER_BYTES) {
        const int64_t needed = (fixed + count * SMALLEST_BUFFER_BYTES) * (large ? 2 : 1);
        return FAIL(TESS_ERR_MEMORY, "--max-memory %s is too little: this needs %" PRId64 "MiB",
                    format_bytes(opts->max_memory_bytes).text, needed / MIB + 2);
    }
    const int64_t wanted = large ? 64 * USUAL_BUFFER_BYTES : USUAL_BUFFER_BYTES;
    *bytes = room < wanted ? room / SMALLEST_BUFFER_BYTES * SMALLEST_BUFFER_BYTES : wanted;
    return TESS_OK;
}
