/* Reads sharded and full checkpoints, without HDF5. Shard files are opened on first use. */
#include "checkpoint/format/format.h"
#include "checkpoint/io/pool.h"
#include "checkpoint/native/fetch.h"
#include "checkpoint/native/folder.h"

#include <fcntl.h>

/* A file with payload: a shard, or the full file. */
typedef struct part {
    tess_file_name name;
    tess_io_file file;
    tess_header header;
    tess_contents contents;
    bool checked; /* its header and contents are known to fit each other and the file */
} part;

typedef struct native_reader {
    char *folder; /* NULL for a full file */
    tess_manifest manifest;
    part **parts; /* by rank */
    int64_t part_count;
    bool *covered; /* by tiling: it is known to cover its shape */
    tess_io_file *passing;
    tess_fetcher *fetcher;
    bool salvage;
} native_reader;

static tess_status get_part(native_reader *reader, int64_t rank, part **out) {
    if (!reader->parts[rank]) {
        TESS_TRY(TESS_NEW(reader->parts[rank], 1));
        reader->parts[rank]->name = tess_shard_name(reader->manifest.id, rank);
    }
    *out = reader->parts[rank];
    return TESS_OK;
}

/* Lays the manifest's boxes out in the file, and checks that they and their checksums fit. */
static tess_status check_contents(const native_reader *reader, int64_t rank, part *p) {
    free(p->contents.places);
    TESS_TRY(tess_error_wrap(
        tess_manifest_contents(&reader->manifest, rank, p->header.file_bytes, &p->contents), "%s",
        p->file.path));
    bool fits = tess_header_holds(&p->header, p->header.checksums_offset,
                                  p->contents.block_count * (int64_t)sizeof(uint64_t));
    for (int dtype = 0; reader->folder && dtype < TESS_REGION_COUNT; dtype++) {
        fits &= p->header.regions[dtype].bytes == p->contents.dtype_bytes[dtype];
    }
    for (int64_t i = 0; !reader->folder && i < p->contents.place_count; i++) {
        const int64_t t = p->contents.places[i].tensor;
        const tess_tensor_row *row = tess_manifest_row(&reader->manifest, TESS_TABLE_TENSORS, t);
        const tess_tiling_row *tiling = tess_manifest_tiling(&reader->manifest, t);
        fits &= tess_header_holds(&p->header, row->offset,
                                  tess_shape_numel(&tiling->shape) *
                                      (int64_t)tess_dtype_bytes((tess_dtype)tiling->dtype));
    }
    if (!fits) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s does not hold the boxes that the checkpoint lists",
                         p->file.path);
    }
    p->checked = true;
    return TESS_OK;
}

static tess_status check_shard(const native_reader *reader, int64_t rank, part *p) {
    bool ours;
    TESS_TRY(tess_header_read(&p->file, &p->header, &ours));
    if (!ours) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s %s", p->file.path,
                         p->file.bytes < (int64_t)sizeof p->header ? "is truncated"
                                                                   : "is not a shard file");
    }
    if (p->header.kind != TESS_HEADER_SHARD || p->header.id != reader->manifest.id ||
        p->header.rank != rank) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s belongs to another checkpoint or rank",
                         p->file.path);
    }
    TESS_TRY(tess_header_check_file(&p->file, &p->header, reader->salvage));
    return check_contents(reader, rank, p);
}

/* The checked part of `rank`; with `open`, its file is open too. */
static tess_status use_part(native_reader *reader, int64_t rank, bool open, part **out) {
    TESS_TRY(get_part(reader, rank, out));
    part *p = *out;
    if (p->checked && !open) return TESS_OK;
    if (!p->file.path) {
        const tess_status status =
            tess_io_open_pooled(reader->folder, p->name.text, &p->file, &reader->passing);
        if (status == TESS_ERR_NOT_FOUND) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "the file %s is missing", p->name.text);
        }
        TESS_TRY(status);
        (void)posix_fadvise(p->file.fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    }
    return p->checked ? TESS_OK : check_shard(reader, rank, p);
}

static tess_status check_coverage(native_reader *reader, int64_t tensor) {
    const tess_tensor_row *row = tess_manifest_row(&reader->manifest, TESS_TABLE_TENSORS, tensor);
    if (reader->covered[row->tiling]) return TESS_OK;
    const tess_tiling_row *tiling = tess_manifest_tiling(&reader->manifest, tensor);
    tess_stored_box *boxes;
    TESS_TRY(tess_manifest_stored_boxes(&reader->manifest, tiling, &boxes));
    const tess_status status = tess_stored_boxes_check(&tiling->shape, boxes, tiling->box_count);
    free(boxes);
    reader->covered[row->tiling] = status == TESS_OK;
    return status;
}

static int compare_places(const void *left, const void *right) {
    const tess_place *a = left, *b = right;
    return a->tensor != b->tensor ? tess_order(a->tensor, b->tensor) : tess_order(a->box, b->box);
}

static void locate(const native_reader *reader, const part *p, int64_t tensor, int64_t box,
                   tess_extent *extent) {
    const tess_place key = {.tensor = (int32_t)tensor, .box = (int32_t)box};
    const tess_place *place = bsearch(&key, p->contents.places, (size_t)p->contents.place_count,
                                      sizeof key, compare_places);
    const tess_tensor_row *row = tess_manifest_row(&reader->manifest, TESS_TABLE_TENSORS, tensor);
    extent->file = &p->file;
    extent->offset =
        reader->folder ? p->header.regions[extent->dtype].offset + place->offset : row->offset;
    extent->checksums_offset =
        p->header.checksums_offset + place->first_block * (int64_t)sizeof(uint64_t);
}

/* Checks the files that the request needs and, with `read`, fills its pieces from them. */
static tess_status visit(native_reader *reader, const tess_read_request *request, bool read) {
    const tess_manifest *manifest = &reader->manifest;
    const int64_t tensor = request->tensor->id;
    const tess_tiling_row *tiling = tess_manifest_tiling(manifest, tensor);
    TESS_TRY(check_coverage(reader, tensor));
    for (int64_t k = 0; k < request->piece_count; k++) {
        const tess_piece *piece = &request->pieces[k];
        for (int64_t i = tess_manifest_next_overlap(manifest, tiling, 0, &piece->box);
             i < tiling->box_count;
             i = tess_manifest_next_overlap(manifest, tiling, i + 1, &piece->box)) {
            tess_extent extent = {.dtype = (tess_dtype)tiling->dtype};
            tess_manifest_tile(manifest, tiling, i, &extent.tile);
            part *p;
            TESS_TRY(use_part(reader, extent.tile.rank, read, &p));
            if (!read) continue;
            locate(reader, p, tensor, i, &extent);
            TESS_TRY(
                tess_fetch(reader->fetcher, &extent, piece, request->dtype, request->bytes_read));
        }
    }
    return TESS_OK;
}

static tess_status native_read(void *state, const tess_read_request *request) {
    return visit(state, request, true);
}

static tess_status native_check(void *state, const tess_read_request *request) {
    return visit(state, request, false);
}

static tess_status native_boxes(void *state, const tess_catalog_tensor *tensor,
                                tess_stored_box **boxes, int64_t *count) {
    native_reader *reader = state;
    const tess_tiling_row *tiling = tess_manifest_tiling(&reader->manifest, tensor->id);
    TESS_TRY(tess_manifest_stored_boxes(&reader->manifest, tiling, boxes));
    *count = tiling->box_count;
    for (int64_t i = 0; i < *count; i++) {
        tess_stored_box *box = &(*boxes)[i];
        part *p;
        if (get_part(reader, box->rank, &p) != TESS_OK) {
            free(*boxes);
            *boxes = NULL;
            return TESS_ERR_MEMORY;
        }
        if (reader->folder) box->file = p->name.text;
        if (!reader->folder) box->rank = -1;
    }
    return TESS_OK;
}

/* Opens the source's index or full file, and leaves it closed if the source is not ours. */
static tess_status open_head(const tess_source *source, tess_io_file *file, tess_header *header) {
    if (source->is_folder) {
        tess_folder_state state;
        TESS_TRY(tess_folder_examine(source->path, &state));
        if (state == TESS_FOLDER_UNFINISHED) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "its save did not finish: it has no index.h5");
        }
        if (state != TESS_FOLDER_PUBLISHED) return TESS_OK;
    }
    const tess_status status = source->is_folder ? tess_io_open(source->path, TESS_INDEX_NAME, file)
                                                 : tess_io_open(NULL, source->path, file);
    if (status == TESS_ERR_NOT_FOUND && source->is_folder) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "the file " TESS_INDEX_NAME " is missing");
    }
    TESS_TRY(status);
    bool ours;
    TESS_TRY(tess_header_read(file, header, &ours));
    if (source->is_folder && (!ours || header->kind != TESS_HEADER_INDEX)) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s is truncated or is not an index", file->path);
    }
    if (!ours) {
        tess_io_close(file);
    } else if (header->kind != TESS_HEADER_INDEX && header->kind != TESS_HEADER_FULL) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "it is one shard of a checkpoint; open its folder");
    }
    return TESS_OK;
}

/* Takes over `file` if it is a full one. */
static tess_status load_tables(native_reader *reader, tess_io_file *file,
                               const tess_header *header) {
    TESS_TRY(tess_manifest_read(file, header, reader->salvage, &reader->manifest));
    const int64_t count = header->kind == TESS_HEADER_FULL ? 1 : reader->manifest.rank_count;
    TESS_TRY(TESS_NEW(reader->parts, count + 1));
    reader->part_count = count;
    TESS_TRY(
        TESS_NEW(reader->covered, tess_manifest_rows(&reader->manifest, TESS_TABLE_TILINGS) + 1));
    if (header->kind == TESS_HEADER_INDEX) {
        char *name;
        TESS_TRY(tess_io_split(file->path, &reader->folder, &name));
        free(name);
        return TESS_OK;
    }
    part *p;
    TESS_TRY(get_part(reader, 0, &p));
    p->file = *file;
    p->header = *header;
    *file = (tess_io_file){0};
    (void)posix_fadvise(p->file.fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    return check_contents(reader, 0, p);
}

static tess_status native_open(const tess_source *source, tess_catalog *catalog, void **state) {
    tess_status status;
    tess_io_file file = {0};
    tess_header header;
    native_reader *reader;
    TESS_TRY_GOTO(open_head(source, &file, &header));
    if (!file.path) goto cleanup;
    TESS_TRY_GOTO(TESS_NEW(reader, 1));
    *state = reader;
    reader->salvage = source->skip_checksums;
    TESS_TRY_GOTO(tess_fetcher_create(!source->skip_checksums, &reader->fetcher));
    TESS_TRY_GOTO(load_tables(reader, &file, &header));
    TESS_TRY_GOTO(tess_manifest_catalog(&reader->manifest, catalog));
    catalog->info.format = reader->folder ? TESS_FORMAT_SHARDED : TESS_FORMAT_FULL;
    catalog->info.checksummed = true;
    catalog->info.id = header.id;
    catalog->info.run = header.history.run;
    catalog->info.parent = header.history.parent;
cleanup:
    tess_io_close(&file);
    return status;
}

static void native_close(void *state) {
    native_reader *reader = state;
    for (int64_t rank = 0; rank < reader->part_count; rank++) {
        part *p = reader->parts[rank];
        if (!p) continue;
        tess_io_close(&p->file);
        free(p->contents.places);
        free(p);
    }
    free(reader->parts);
    free(reader->covered);
    free(reader->fetcher);
    free(reader->folder);
    tess_manifest_free(&reader->manifest);
    free(reader);
}

const tess_reader_format tess_native_reader = {.open = native_open,
                                               .boxes = native_boxes,
                                               .read = native_read,
                                               .check = native_check,
                                               .close = native_close};
