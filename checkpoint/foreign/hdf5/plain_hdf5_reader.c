#include "checkpoint/foreign/hdf5/plain_hdf5.h"

#include "checkpoint/foreign/hdf5/lzf.h"
#include "checkpoint/format/format.h"
#include "dtensor/core/util.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LZF_FILTER 32000
/* Limits of one H5Dread, which keeps a few KiB for every chunk that it touches. */
#define READ_BYTES (2 << 20)
#define READ_CHUNKS 256

typedef struct reader {
    hid_t file;
    int64_t max_chunk_bytes;
    /* The dataset that was read last. */
    const tess_catalog_tensor *tensor;
    hid_t dataset, space, memory_type;
    int64_t chunk[TESS_MAX_DIMS]; /* its extents if it is not chunked */
    bool filtered; /* then a chunk is unpacked whole, however little of it is wanted */
} reader;

enum { CAUSE_BYTES = 256 };

static herr_t take_innermost(unsigned depth, const H5E_error2_t *error, void *cause) {
    if (depth == 0 && error->desc) snprintf(cause, CAUSE_BYTES, "%s", error->desc);
    return 0;
}

tess_status tess_plain_hdf5_fail(const char *what) {
    char cause[CAUSE_BYTES] = "HDF5 gives no cause";
    H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, take_innermost, cause);
    if (!strstr(cause, "version number") || strstr(cause, "object header"))
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s: %s", what, cause);
    return TESS_FAIL(
        TESS_ERR_UNSUPPORTED,
        "%s: %s; that version is unsupported by HDF5 %d.%d (h5py's libver=\"latest\"?)", what,
        cause, H5_VERS_MAJOR, H5_VERS_MINOR);
}

void tess_plain_hdf5_close(hid_t id) {
    if (id > 0) H5Idec_ref(id);
}

static size_t lzf_filter(unsigned flags, size_t count, const unsigned parameters[], size_t bytes,
                         size_t *buffer_bytes, void **buffer) {
    const size_t length = flags & H5Z_FLAG_REVERSE ? tess_lzf_decode(*buffer, bytes, NULL) : 0;
    /* HDF5 copies a whole chunk, whose size h5py records, out of what a filter returns. */
    if (length == 0 || (count >= 3 && length < parameters[2])) return 0;
    void *plain = H5allocate_memory(length, false);
    if (!plain) return 0;
    tess_lzf_decode(*buffer, bytes, plain);
    H5free_memory(*buffer);
    *buffer = plain;
    return *buffer_bytes = length;
}

static tess_status open_file(const tess_source *source, tess_catalog *catalog, reader *r) {
    static const H5Z_class2_t lzf = {.version = H5Z_CLASS_T_VERS,
                                     .id = LZF_FILTER,
                                     .decoder_present = 1,
                                     .name = "lzf",
                                     .filter = lzf_filter};
    if (H5Zfilter_avail(LZF_FILTER) <= 0 && H5Zregister(&lzf) < 0) {
        return tess_plain_hdf5_fail("cannot register the LZF filter");
    }
    const hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_file_locking(access, false, true); /* locks fail on some network file systems */
    r->file = H5Fopen(source->path, H5F_ACC_RDONLY, access);
    const tess_status status =
        r->file < 0 ? tess_plain_hdf5_fail("cannot open the HDF5 file") : TESS_OK;
    tess_plain_hdf5_close(access);
    return status == TESS_OK ? tess_plain_hdf5_scan(r->file, catalog) : status;
}

static tess_status open_hdf5(const tess_source *source, tess_catalog *catalog, void **state) {
    if (!source->is_hdf5) return TESS_OK;
    reader *r = NULL;
    TESS_TRY(TESS_NEW(r, 1));
    *state = r;
    r->max_chunk_bytes = source->max_chunk_bytes;
    catalog->info.format = TESS_FORMAT_HDF5;
    tess_status status;
    H5E_BEGIN_TRY {
        status = open_file(source, catalog, r);
    }
    H5E_END_TRY
    return status;
}

static void close_dataset(reader *r) {
    tess_plain_hdf5_close(r->memory_type);
    tess_plain_hdf5_close(r->space);
    tess_plain_hdf5_close(r->dataset);
    r->dataset = r->space = r->memory_type = H5I_INVALID_HID;
    r->tensor = NULL;
}

static tess_status select_dataset(reader *r, const tess_catalog_tensor *tensor) {
    if (r->tensor == tensor) return TESS_OK;
    close_dataset(r);
    const tess_stored_tensor *stored = &tensor->stored;
    r->dataset = H5Dopen2(r->file, stored->name, H5P_DEFAULT);
    if (r->dataset < 0) return tess_plain_hdf5_fail("cannot open it");
    r->space = H5Dget_space(r->dataset);
    const hid_t type = H5Dget_type(r->dataset), properties = H5Dget_create_plist(r->dataset);
    const tess_dtype dtype = tess_plain_hdf5_dataset_type(r->dataset, type, &r->memory_type).dtype;
    hsize_t chunk[TESS_MAX_DIMS] = {0};
    if (H5Pget_layout(properties) == H5D_CHUNKED) H5Pget_chunk(properties, TESS_MAX_DIMS, chunk);
    r->filtered = chunk[0] && H5Pget_nfilters(properties) > 0;
    tess_plain_hdf5_close(properties);
    tess_plain_hdf5_close(type);
    if (dtype != stored->dtype || H5Sget_simple_extent_ndims(r->space) != stored->shape.ndim) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "its type or dimensions cannot be read");
    }
    double chunk_bytes = (double)tess_dtype_bytes(dtype);
    for (int d = 0; d < stored->shape.ndim; d++) {
        r->chunk[d] = chunk[d] ? (int64_t)chunk[d] : stored->shape.dims[d];
        chunk_bytes *= (double)r->chunk[d];
    }
    if (r->filtered && r->max_chunk_bytes && chunk_bytes > (double)r->max_chunk_bytes) {
        return TESS_FAIL(TESS_ERR_MEMORY,
                         "it is compressed in chunks of %.0f bytes, which must be unpacked whole; "
                         "the memory limit allows %" PRId64,
                         chunk_bytes, r->max_chunk_bytes);
    }
    r->tensor = tensor;
    return TESS_OK;
}

static tess_status read_at_once(reader *r, const tess_read_request *request, void *data,
                                const tess_box *box) {
    const tess_dtype stored = request->tensor->stored.dtype;
    hsize_t start[TESS_MAX_DIMS], size[TESS_MAX_DIMS];
    tess_shape extents = {.ndim = box->ndim};
    for (int d = 0; d < box->ndim; d++) {
        start[d] = (hsize_t)box->start[d];
        size[d] = (hsize_t)(extents.dims[d] = box->size[d]);
    }
    tess_box packed = tess_box_whole(&extents);
    for (int d = 0; d < box->ndim; d++) packed.start[d] = box->start[d];
    const int64_t bytes = tess_box_numel(box) * (int64_t)tess_dtype_bytes(stored);
    char *buffer = NULL;
    TESS_TRY(TESS_NEW(buffer, bytes));
    const hid_t memory =
        box->ndim ? H5Screate_simple(box->ndim, size, NULL) : H5Screate(H5S_SCALAR);
    tess_status status;
    if ((box->ndim && H5Sselect_hyperslab(r->space, H5S_SELECT_SET, start, NULL, size, NULL) < 0) ||
        H5Dread(r->dataset, r->memory_type, memory, r->space, H5P_DEFAULT, buffer) < 0) {
        status = tess_plain_hdf5_fail("cannot read it");
    } else {
        status = tess_host_copy_box(data, request->dtype, box, buffer, stored, &packed);
    }
    *request->bytes_read += bytes;
    tess_plain_hdf5_close(memory);
    free(buffer);
    return status;
}

/* Halves a large box between chunks, so that none is unpacked twice. */
static tess_status read_box(reader *r, const tess_read_request *request, void *data, tess_box box) {
    int64_t chunks = 1, cut = 0;
    int32_t dim = -1;
    for (int32_t d = box.ndim - 1; d >= 0; d--) {
        const int64_t first = box.start[d] / r->chunk[d];
        const int64_t count = (box.start[d] + box.size[d] - 1) / r->chunk[d] - first + 1;
        chunks *= count;
        if (count == 1 && (r->filtered || chunks > 1 || box.size[d] == 1)) continue;
        dim = d;
        cut = count > 1 ? (first + count / 2) * r->chunk[d] - box.start[d] : box.size[d] / 2;
    }
    const int64_t bytes =
        tess_box_numel(&box) * (int64_t)tess_dtype_bytes(request->tensor->stored.dtype);
    if (dim < 0 || (bytes <= READ_BYTES && chunks <= READ_CHUNKS))
        return read_at_once(r, request, data, &box);
    TESS_TRY(read_box(r, request, data, tess_box_cut(&box, dim, 0, cut)));
    return read_box(r, request, data, tess_box_cut(&box, dim, cut, box.size[dim]));
}

static tess_status read_hdf5(void *state, const tess_read_request *request) {
    tess_status status;
    H5E_BEGIN_TRY {
        status = select_dataset(state, request->tensor);
        for (int64_t i = 0; i < request->piece_count && status == TESS_OK; i++) {
            status = read_box(state, request, request->pieces[i].data, request->pieces[i].box);
        }
    }
    H5E_END_TRY
    return status;
}

static tess_status whole_box(void *state, const tess_catalog_tensor *tensor,
                             tess_stored_box **boxes, int64_t *count) {
    (void)state;
    TESS_TRY(TESS_NEW(*boxes, 1));
    **boxes = (tess_stored_box){.box = tess_box_whole(&tensor->stored.shape), .rank = -1};
    *count = 1;
    return TESS_OK;
}

static void close_hdf5(void *state) {
    reader *r = state;
    H5E_BEGIN_TRY {
        close_dataset(r);
        tess_plain_hdf5_close(r->file);
    }
    H5E_END_TRY
    free(r);
}

const tess_reader_format tess_hdf5_reader = {
    .open = open_hdf5, .boxes = whole_box, .read = read_hdf5, .close = close_hdf5};
