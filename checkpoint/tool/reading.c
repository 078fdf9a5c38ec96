#include "tool.h"

#include <stdlib.h>
#include <string.h>

/* Unpacking a compressed chunk holds it several times: packed, while a buffer grows, and as read.
 */
#define CHUNK_COPIES 4
#define READER_BYTES (4 * MIB) /* a reader's own buffers, and code that is yet to be paged in */
#define USUAL_PROCESS_BYTES (40 * MIB)
#define SMALLEST_BUFFER_BYTES (MIB / 4)
#define USUAL_BUFFER_BYTES (4 * MIB)

/* Unpacking gets half of what the rest of the process leaves, and always enough for the chunks that
 * h5py chooses by itself. */
static int64_t max_chunk_bytes(int64_t max_memory_bytes) {
    const int64_t share = (max_memory_bytes - USUAL_PROCESS_BYTES) / 2 / CHUNK_COPIES;
    return share > MIB ? share : MIB;
}

tess_status open_reader(const options *opts, const char *path, tess_reader **reader) {
    const tess_reader_opts settings =
        TESS_READER_OPTS(.skip_checksums = opts->skip_checksums, .opaque_types = 1,
                         .max_chunk_bytes = max_chunk_bytes(opts->max_memory_bytes));
    return tess_reader_create(path, &settings, reader);
}

int64_t tensor_bytes(const tess_stored_tensor *tensor) {
    return tess_shape_numel(&tensor->shape) * (int64_t)tess_dtype_bytes(tensor->dtype);
}

const char *type_name(const tess_stored_tensor *tensor) {
    return tensor->opaque_type ? tensor->opaque_type : tess_dtype_name(tensor->dtype);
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

static int64_t unpacking_bytes(int64_t max_memory_bytes, bool large) {
    return large ? CHUNK_COPIES * max_chunk_bytes(max_memory_bytes) : 0;
}

tess_status buffer_size(const options *opts, int count, int64_t reserved_bytes, bool large,
                        int64_t *bytes) {
    const int64_t fixed = peak_bytes() + READER_BYTES + reserved_bytes;
    const int64_t limit = opts->max_memory_bytes;
    const int64_t room = (limit - fixed - unpacking_bytes(limit, large)) / count;
    if (room < SMALLEST_BUFFER_BYTES) {
        int64_t needed = (fixed / MIB + 2) * MIB; /* the peak varies a little from run to run */
        while (needed - unpacking_bytes(needed, large) < fixed + MIB) needed += MIB;
        return FAIL(TESS_ERR_MEMORY, "--max-memory %s is too little: this needs %" PRId64 "MiB",
                    format_bytes(limit).text, needed / MIB);
    }
    const int64_t wanted = large ? 64 * USUAL_BUFFER_BYTES : USUAL_BUFFER_BYTES;
    *bytes = room < wanted ? room / SMALLEST_BUFFER_BYTES * SMALLEST_BUFFER_BYTES : wanted;
    return TESS_OK;
}
