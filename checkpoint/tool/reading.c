#include "tool.h"

#include <fnmatch.h>
#include <fts.h>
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

enum { MAX_DEPTH = 4, MAX_VISITS = 100000, MAX_NAMED = 8 };

/* What to name to open a file: its folder, itself, or NULL if it does not look like weights. */
static const FTSENT *checkpoint_of(const FTSENT *file) {
    static const char *const markers[] = {"index.h5", ".metadata", "[!.]*.safetensors",
                                          "pytorch_model*.bin"};
    static const char *const files[] = {"*.h5", "*.hdf5", "*.pt", "*.pth", "*.ckpt"};
    for (size_t i = 0; i < COUNT_OF(markers); i++) {
        if (file->fts_level > 1 && fnmatch(markers[i], file->fts_name, 0) == 0)
            return file->fts_parent;
    }
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        if (fnmatch(files[i], file->fts_name, FNM_PERIOD) == 0) return file;
    }
    return NULL;
}

static int compare_entries(const FTSENT **a, const FTSENT **b) {
    return strverscmp((*a)->fts_name, (*b)->fts_name);
}

/* Adds the checkpoints below a folder that is none itself to the message. */
static tess_status point_below(const char *path) {
    char *roots[] = {(char *)path, NULL}, list[2048] = "";
    FTS *tree = fts_open(roots, FTS_LOGICAL | FTS_NOCHDIR, compare_entries);
    int64_t count = 0, visits = 0;
    for (FTSENT *entry; tree && visits++ < MAX_VISITS && (entry = fts_read(tree));) {
        if (entry->fts_level == 0) continue;
        const bool inside = entry->fts_parent->fts_number != 0;
        if (entry->fts_info == FTS_D && (entry->fts_level > MAX_DEPTH || entry->fts_name[0] == '.'))
            fts_set(tree, entry, FTS_SKIP);
        const FTSENT *found = entry->fts_info == FTS_F && !inside ? checkpoint_of(entry) : NULL;
        if (!found) continue;
        entry->fts_parent->fts_number = found != entry;
        if (count++ >= MAX_NAMED) continue;
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%.*s", *list ? ", " : "",
                 (int)found->fts_pathlen, entry->fts_path);
    }
    if (tree) fts_close(tree);
    if (!count) return TESS_ERR_NOT_FOUND;
    if (count > MAX_NAMED)
        snprintf(list + strlen(list), sizeof list - strlen(list), " and %" PRId64 " more",
                 count - MAX_NAMED);
    return FAIL(TESS_ERR_NOT_FOUND, "%s: this is a folder of checkpoints; name one, such as %s",
                path, list);
}

tess_status open_reader(const options *opts, const char *path, tess_reader **reader) {
    const tess_reader_opts settings =
        TESS_READER_OPTS(.skip_checksums = opts->skip_checksums, .opaque_types = 1,
                         .max_chunk_bytes = max_chunk_bytes(opts->max_memory_bytes));
    const tess_status status = tess_reader_create(path, &settings, reader);
    return status == TESS_ERR_NOT_FOUND ? point_below(path) : status;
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
