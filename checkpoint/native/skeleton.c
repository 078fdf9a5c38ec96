#include "checkpoint/native/checksum.h"
#include "checkpoint/native/hdf5_view.h"

#include <stdio.h>

/* What the three kinds of file are built from. */
typedef struct design {
    tess_header *header;
    const tess_manifest *manifest;
    tess_manifest *placed; /* a full file's manifest */
    const tess_contents *contents;
    int64_t block_count;
} design;

static tess_status add_checksums(tess_image *image, const design *d) {
    const tess_shape shape = TESS_SHAPE(d->block_count);
    return tess_image_dataset(image, TESS_HDF5_GROUP "/checksums", TESS_U64, &shape,
                              image->contiguous, &d->header->checksums_offset);
}

static tess_status add_tables(tess_image *image, const design *d) {
    for (tess_table table = 0; table < TESS_TABLE_COUNT; table++) {
        const int64_t columns = tess_table_columns(table);
        const tess_shape shape = {columns > 1 ? 2 : 1,
                                  {tess_manifest_rows(d->manifest, table), columns}};
        tess_file_name path;
        snprintf(path.text, sizeof path.text, TESS_HDF5_GROUP "/%s", tess_table_name(table));
        TESS_TRY(tess_image_dataset(image, path.text, columns ? TESS_I64 : TESS_U8, &shape,
                                    image->contiguous, &d->header->regions[table].offset));
    }
    return tess_view_add_values(image, d->manifest);
}

static tess_status populate_shard(tess_image *image, void *user) {
    const design *d = user;
    TESS_TRY(add_checksums(image, d));
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        tess_region *region = &d->header->regions[dtype];
        region->bytes = d->contents->dtype_bytes[dtype];
        if (region->bytes == 0) continue;
        const tess_shape shape = TESS_SHAPE(region->bytes / (int64_t)tess_dtype_bytes(dtype));
        TESS_TRY(tess_image_dataset(image, tess_view_payload_path(dtype).text, dtype, &shape,
                                    image->contiguous, &region->offset));
    }
    return TESS_OK;
}

static tess_status populate_index(tess_image *image, void *user) {
    const design *d = user;
    if (d->header->has_virtual_datasets) TESS_TRY(tess_view_add_virtual(image, d->manifest));
    return add_tables(image, d);
}

static tess_status populate_full(tess_image *image, void *user) {
    const design *d = user;
    TESS_TRY(add_tables(image, d));
    TESS_TRY(add_checksums(image, d));
    return tess_view_add_plain(image, d->placed);
}

/* Lowers *end to the offset of a dataset, unless that is empty and so has none. */
static void stop_at(int64_t *end, int64_t offset) {
    if (offset > 0) *end = tess_min(*end, offset);
}

/* Hashes the image up to the first payload or block checksum, with the tables put in it. */
static void hash_structure(const design *d, tess_skeleton *skeleton) {
    tess_header *header = &skeleton->header;
    const int64_t begin = sizeof *header;
    int64_t end = tess_min(skeleton->image_bytes, begin + TESS_MAX_STRUCTURE_BYTES);
    stop_at(&end, header->checksums_offset);
    for (int i = 0; !d->manifest && i < TESS_REGION_COUNT; i++) {
        stop_at(&end, header->regions[i].offset);
    }
    for (int64_t t = 0; d->placed && t < tess_manifest_rows(d->placed, TESS_TABLE_TENSORS); t++) {
        const tess_tensor_row *row = tess_manifest_row(d->placed, TESS_TABLE_TENSORS, t);
        stop_at(&end, row->offset);
    }
    for (int i = 0; d->manifest && i < TESS_TABLE_COUNT; i++) {
        const tess_region *table = &header->regions[i];
        const int64_t bytes = tess_min(table->bytes, end - table->offset);
        if (bytes <= 0) continue;
        memcpy(skeleton->image + table->offset, d->manifest->tables[i].data, (size_t)bytes);
    }
    header->structure_bytes = end - begin;
    header->structure_checksum = tess_checksum(skeleton->image + begin, end - begin);
}

static tess_status build(tess_image_function *populate, design *d, tess_skeleton *skeleton) {
    tess_header *header = d->header = &skeleton->header;
    if (d->manifest) {
        TESS_TRY(tess_manifest_check_limits(d->manifest));
        header->id = d->manifest->id;
        header->history = d->manifest->history;
        header->rank = d->manifest->rank_count;
    }
    TESS_TRY(tess_image_build(populate, d, header->kind != TESS_HEADER_INDEX, skeleton));
    for (int i = 0; d->manifest && i < TESS_TABLE_COUNT; i++) {
        const tess_bytes *table = &d->manifest->tables[i];
        header->regions[i].bytes = table->count;
        header->regions[i].checksum = tess_checksum(table->data, table->count);
    }
    hash_structure(d, skeleton);
    tess_header_seal(header);
    memcpy(skeleton->image, header, sizeof *header);
    return TESS_OK;
}

tess_status tess_skeleton_shard(const tess_manifest *manifest, int64_t rank,
                                const tess_contents *contents, tess_skeleton *skeleton) {
    *skeleton = (tess_skeleton){.header = {.kind = TESS_HEADER_SHARD,
                                           .id = manifest->id,
                                           .rank = rank,
                                           .history = manifest->history}};
    design d = {.contents = contents, .block_count = contents->block_count};
    return build(populate_shard, &d, skeleton);
}

tess_status tess_skeleton_index(const tess_manifest *manifest, bool virtual_datasets,
                                tess_skeleton *skeleton) {
    *skeleton = (tess_skeleton){
        .header = {.kind = TESS_HEADER_INDEX, .has_virtual_datasets = virtual_datasets}};
    if (virtual_datasets && tess_manifest_box_count(manifest) > TESS_MAX_VIRTUAL_BOXES) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "%" PRId64 " boxes are too many for virtual datasets; the limit is %d",
                         tess_manifest_box_count(manifest), TESS_MAX_VIRTUAL_BOXES);
    }
    design d = {.manifest = manifest};
    return build(populate_index, &d, skeleton);
}

tess_status tess_skeleton_full(tess_manifest *manifest, int64_t block_count,
                               tess_skeleton *skeleton) {
    *skeleton = (tess_skeleton){.header.kind = TESS_HEADER_FULL};
    design d = {.manifest = manifest, .placed = manifest, .block_count = block_count};
    return build(populate_full, &d, skeleton);
}

tess_status tess_skeleton_write(const tess_skeleton *skeleton, const tess_manifest *manifest,
                                const tess_io_file *file) {
    TESS_TRY(tess_io_reserve(file, skeleton->header.file_bytes));
    /* The image may have zeros where it overlaps a dataset, so it goes first. */
    TESS_TRY(tess_io_write(file, skeleton->image, skeleton->image_bytes, 0));
    for (int i = 0; manifest && i < TESS_TABLE_COUNT; i++) {
        const tess_region *region = &skeleton->header.regions[i];
        TESS_TRY(tess_io_write(file, manifest->tables[i].data, region->bytes, region->offset));
    }
    return TESS_OK;
}

tess_status tess_skeleton_write_index(const tess_skeleton *skeleton, const tess_manifest *manifest,
                                      const char *path) {
    tess_io_file file;
    TESS_TRY(tess_io_open_output(NULL, path, false, &file));
    tess_status status = tess_skeleton_write(skeleton, manifest, &file);
    if (status == TESS_OK) status = tess_io_finish(&file);
    tess_io_close(&file);
    return status;
}
