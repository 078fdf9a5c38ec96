/* Long runs go from the file straight to their destination and are verified there, a step at a time
 * while they are in the cache. Short runs, the ends of long ones and runs to be converted pass
 * through a window, which takes in as many neighbouring runs as it can without an unneeded block.
 */
#include "checkpoint/native/fetch.h"

#include "dtensor/core/strided.h"

enum {
    WINDOW_BYTES = 256 << 10,
    MIN_DIRECT_BYTES = 32 << 10,
    WINDOW_BLOCKS = WINDOW_BYTES / TESS_MIN_BLOCK_BYTES,
    HELD_SUMS = 16 * WINDOW_BLOCKS
};

struct tess_fetcher {
    tess_checksum_function *checksum; /* NULL: trust the payload */
    uint64_t found[WINDOW_BLOCKS], expected[HELD_SUMS];
    uint64_t window[WINDOW_BYTES / sizeof(uint64_t)];
};

/* One call of tess_fetch. Positions are in bytes from the start of the stored box. */
typedef struct fetch {
    tess_fetcher *buffers;
    const tess_extent *extent;
    int64_t box_bytes, block_bytes, element_bytes;
    tess_strided copy;
    int64_t rows, run_bytes;
    bool direct;
    tess_span window, held; /* the bytes in the window, and the blocks in `expected` */
    int64_t end_block;      /* after the last one that is needed */
    int64_t bytes_read;
} fetch;

tess_status tess_fetcher_create(bool verify, tess_fetcher **out) {
    TESS_TRY(TESS_NEW(*out, 1));
    if (verify) (*out)->checksum = tess_checksum_choose();
    return TESS_OK;
}

static tess_status verify(fetch *f, const void *data, int64_t begin, int64_t end) {
    const tess_extent *extent = f->extent;
    const int64_t first = begin / f->block_bytes, last = tess_ceil_div(end, f->block_bytes);
    if (first < f->held.begin || last > f->held.end) {
        f->held = (tess_span){first, tess_min(first + HELD_SUMS, f->end_block)};
        const int64_t bytes = (f->held.end - first) * (int64_t)sizeof(uint64_t);
        TESS_TRY(tess_io_read(extent->file, f->buffers->expected, bytes,
                              extent->checksums_offset + first * (int64_t)sizeof(uint64_t)));
        f->bytes_read += bytes;
    }
    f->buffers->checksum(data, end - begin, f->block_bytes, f->buffers->found);
    for (int64_t block = first; block < last; block++) {
        if (f->buffers->found[block - first] != f->buffers->expected[block - f->held.begin]) {
            return TESS_FAIL(TESS_ERR_CORRUPT,
                             "%s is damaged or was edited: the block at byte %" PRId64
                             " fails its checksum",
                             extent->file->path, extent->offset + block * f->block_bytes);
        }
    }
    return TESS_OK;
}

/* Reads at most WINDOW_BYTES of whole blocks. */
static tess_status read_blocks(fetch *f, void *data, int64_t begin, int64_t end) {
    TESS_TRY(tess_io_read(f->extent->file, data, end - begin, f->extent->offset + begin));
    f->bytes_read += end - begin;
    return f->buffers->checksum ? verify(f, data, begin, end) : TESS_OK;
}

static int64_t run_start(const fetch *f, int64_t row, int64_t *dst) {
    int64_t src;
    tess_strided_row(&f->copy, row, dst, &src);
    return src * f->element_bytes;
}

/* Moves the window to `at`, which lies in run `row`, whose end is `run_end`. */
static tess_status move_window(fetch *f, int64_t row, int64_t at, int64_t run_end) {
    const int64_t begin = at - at % f->block_bytes;
    const int64_t limit = begin + tess_min(WINDOW_BYTES, f->box_bytes - begin);
    int64_t end = begin + f->block_bytes;
    if (!f->direct) {
        end = tess_round_up(run_end, f->block_bytes);
        for (int64_t next = row + 1, dst; next < f->rows && end < limit; next++) {
            const int64_t start = run_start(f, next, &dst);
            if (start >= end + f->block_bytes) break;
            end = tess_round_up(start + f->run_bytes, f->block_bytes);
        }
    }
    f->window = (tess_span){begin, tess_min(end, limit)};
    return read_blocks(f, f->buffers->window, f->window.begin, f->window.end);
}

static tess_status fetch_run(fetch *f, int64_t row, void *data, tess_dtype dtype) {
    int64_t dst;
    const int64_t dst_stride = f->copy.dst_stride[f->copy.ndim - 1];
    const int64_t begin = run_start(f, row, &dst), end = begin + f->run_bytes;
    const int64_t whole_end = end == f->box_bytes ? end : end - end % f->block_bytes;
    for (int64_t at = begin, stop; at < end; at = stop) {
        const int64_t to = dst + (at - begin) / f->element_bytes * dst_stride;
        if (f->direct && at % f->block_bytes == 0 && at < whole_end) {
            stop = tess_min(whole_end, at + WINDOW_BYTES);
            TESS_TRY(read_blocks(f, tess_element(data, dtype, to), at, stop));
            continue;
        }
        if (at >= f->window.end) TESS_TRY(move_window(f, row, at, end));
        stop = tess_min(end, f->window.end);
        const tess_strided run = {.ndim = 1,
                                  .dst_offset = to,
                                  .src_offset = (at - f->window.begin) / f->element_bytes,
                                  .size = {(stop - at) / f->element_bytes},
                                  .dst_stride = {dst_stride},
                                  .src_stride = {1}};
        tess_strided_copy(&run, 0, 1, data, dtype, f->buffers->window, f->extent->dtype);
    }
    return TESS_OK;
}

tess_status tess_fetch(tess_fetcher *fetcher, const tess_extent *extent, const tess_piece *piece,
                       tess_dtype dtype, int64_t *bytes_read) {
    fetch f = {.buffers = fetcher,
               .extent = extent,
               .block_bytes = extent->tile.block_bytes,
               .element_bytes = (int64_t)tess_dtype_bytes(extent->dtype)};
    tess_strided *copy = &f.copy;
    if (!tess_strided_plan(&piece->box, &extent->tile.box, copy)) return TESS_OK;
    if (copy->src_stride[copy->ndim - 1] != 1) {
        /* One column, whose dimension was dropped: put it back, so that runs are contiguous. */
        copy->size[copy->ndim] = copy->dst_stride[copy->ndim] = copy->src_stride[copy->ndim] = 1;
        copy->ndim++;
    }
    f.box_bytes = tess_box_numel(&extent->tile.box) * f.element_bytes;
    f.rows = tess_strided_rows(copy);
    f.run_bytes = copy->size[copy->ndim - 1] * f.element_bytes;
    f.direct = dtype == extent->dtype && copy->dst_stride[copy->ndim - 1] == 1 &&
               f.run_bytes >= MIN_DIRECT_BYTES;
    int64_t dst;
    f.end_block = tess_ceil_div(run_start(&f, f.rows - 1, &dst) + f.run_bytes, f.block_bytes);

    tess_status status = TESS_OK;
    for (int64_t row = 0; row < f.rows && status == TESS_OK; row++) {
        status = fetch_run(&f, row, piece->data, dtype);
    }
    *bytes_read += f.bytes_read;
    return status;
}
