/* Safetensors: one file, a Hugging Face folder, or the shards that PyTorch DCP writes. */
#include "checkpoint/foreign/safetensors/safetensors.h"
#include "checkpoint/format/torch_names.h"
#include "checkpoint/format/weight_files.h"

#include <stdlib.h>

/* A tensor of one file: all of a tensor, or one of DCP's shards. */
typedef struct fragment {
    char *name;
    tess_foreign_type type;
    char *unsupported; /* why, if it has no type */
    bool verbatim, is_shard;
    tess_file_chunk chunk;
} fragment;

typedef struct survey {
    tess_chunk_store *store;
    tess_catalog *catalog;
    json_t *weight_map; /* NULL without an index */
    json_t *seen;       /* keys of metadata */
    fragment *fragments;
    size_t count, capacity;
    bool sharded;
} survey;

static tess_status explain_folder(const tess_io_listing *listing) {
    for (int64_t i = 0; i < listing->count; i++) {
        if (tess_number_after(listing->names[i], "step-") < 0) continue;
        return TESS_FAIL(TESS_ERR_NOT_FOUND,
                         "this is a folder of checkpoints; name one, such as %s",
                         listing->names[i]);
    }
    return TESS_FAIL(TESS_ERR_NOT_FOUND,
                     "no checkpoint here: the folder has no index.h5, .metadata or *.safetensors");
}

static tess_status find_files(survey *s, const tess_source *source) {
    TESS_TRY(tess_weight_files_add(s->store, source, TESS_SAFETENSORS_SINGLE, "*.safetensors",
                                   &s->weight_map));
    if (s->store->file_count || s->weight_map) return TESS_OK;
    tess_io_listing listing = {0};
    TESS_TRY(tess_io_list(source->path, &listing));
    const tess_status status = explain_folder(&listing);
    tess_io_listing_free(&listing);
    return status;
}

static tess_status place_shard(const json_t *info, fragment *shard) {
    tess_box *box = &shard->chunk.box;
    tess_shape start;
    TESS_TRY(tess_safetensors_parse_shape(json_object_get(info, "saved_offsets"), "saved_offsets",
                                          &start));
    if (start.ndim != box->ndim) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "saved_offsets %s do not fit its %d dimensions",
                         tess_shape_format(&start).text, box->ndim);
    }
    for (int32_t d = 0; d < box->ndim; d++) {
        if (start.dims[d] > INT64_MAX - box->size[d]) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "saved_offsets %s are too large",
                             tess_shape_format(&start).text);
        }
        box->start[d] = start.dims[d];
    }
    shard->is_shard = true;
    return TESS_OK;
}

static tess_status add_fragments(survey *s, int64_t file, const tess_safetensors_header *header,
                                 const json_t *verbatim, const json_t *sharding) {
    TESS_TRY(TESS_RESERVE(s->fragments, s->capacity, s->count + (size_t)header->count + 1));
    for (int64_t i = 0; i < header->count; i++) {
        const tess_safetensors_entry *entry = &header->entries[i];
        const char *home = json_string_value(json_object_get(s->weight_map, entry->name));
        if (home && strcmp(home, s->store->files[file].name) != 0 && !sharding) continue;
        fragment *f = &s->fragments[s->count++];
        f->type = entry->type;
        TESS_TRY(tess_string_copy(entry->unsupported, &f->unsupported));
        f->verbatim = json_object_get(verbatim, entry->name) != NULL;
        f->chunk = (tess_file_chunk){.box = tess_box_whole(&entry->shape),
                                     .file = file,
                                     .position = header->payload_position + entry->begin};
        TESS_TRY(tess_string_copy(entry->name, &f->name));
        const json_t *info = json_object_get(sharding, entry->name);
        if (info && !f->unsupported)
            TESS_TRY(tess_error_wrap(place_shard(info, f), "tensor '%s'", entry->name));
    }
    return TESS_OK;
}

static tess_status read_file(survey *s, int64_t file) {
    TESS_TRY(tess_chunks_select(s->store, file));
    tess_safetensors_header header;
    json_t *verbatim = NULL, *sharding = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_safetensors_header_read(s->store->current, &header));
    TESS_TRY_GOTO(tess_safetensors_notes_read(&header, s->seen, s->catalog, &verbatim));
    const char *info = json_string_value(json_object_get(header.metadata, "DCP_SHARDING_INFO"));
    if (info)
        TESS_TRY_GOTO(tess_json_parse(info, strlen(info), JSON_REJECT_DUPLICATES,
                                      "DCP_SHARDING_INFO", &sharding));
    s->sharded |= info && !s->weight_map;
    status = add_fragments(s, file, &header, verbatim, sharding);
cleanup:
    json_decref(sharding);
    json_decref(verbatim);
    tess_safetensors_header_clear(&header);
    return s->store->folder ? tess_error_wrap(status, "%s", s->store->files[file].name) : status;
}

static int compare_fragments(const void *a, const void *b) {
    const fragment *x = a, *y = b;
    const int order = strcmp(x->name, y->name);
    return order ? order : (x->chunk.file > y->chunk.file) - (x->chunk.file < y->chunk.file);
}

/* DCP does not store a tensor's shape: it is the extent of its shards. Empty ones, whose offsets
 * are arbitrary, count only if there are no others. */
static tess_status infer_shape(const survey *s, const fragment *group, size_t count,
                               tess_shape *shape) {
    tess_shape extents[2] = {{.ndim = group->chunk.box.ndim}, {.ndim = group->chunk.box.ndim}};
    bool any_elements = false;
    for (const fragment *f = group; f < group + count; f++) {
        const tess_box *box = &f->chunk.box;
        if (f != group &&
            (!f->is_shard || !group->is_shard || f->type.dtype != group->type.dtype ||
             f->type.opaque != group->type.opaque || box->ndim != group->chunk.box.ndim)) {
            return TESS_FAIL(
                TESS_ERR_CORRUPT, "tensor '%s' is in both %s and %s%s", f->name,
                s->store->files[group->chunk.file].name, s->store->files[f->chunk.file].name,
                f->is_shard && group->is_shard ? " with different types or dimensions" : "");
        }
        const bool has_elements = tess_box_numel(box) > 0;
        any_elements |= has_elements;
        int64_t *dims = extents[has_elements].dims;
        for (int32_t d = 0; d < box->ndim; d++) {
            dims[d] = tess_max(dims[d], box->start[d] + box->size[d]);
        }
    }
    *shape = extents[any_elements];
    return TESS_OK;
}

static tess_status add_tensor(survey *s, const char *name, const fragment *group, size_t count) {
    if (group->unsupported) return TESS_FAIL(TESS_ERR_UNSUPPORTED, "%s", group->unsupported);
    tess_shape shape;
    TESS_TRY(infer_shape(s, group, count, &shape));
    TESS_TRY(tess_chunks_add_tensor(s->store, s->catalog, name, group->type, &shape));
    for (size_t i = 0; i < count; i++)
        TESS_TRY(tess_chunks_add(s->store, s->catalog, &group[i].chunk));
    /* A lost file also shortens the tensors whose last shard it held, and nothing would show that.
     * So one tensor with a hole fails the whole folder. */
    const tess_catalog_tensor *tensor = &s->catalog->tensors[s->catalog->info.tensor_count - 1];
    const tess_status status = tess_chunks_check_cover(s->store, tensor);
    return tess_error_wrap(status, "a shard file is missing or does not belong here: tensor '%s'",
                           tensor->stored.name);
}

static tess_status add_or_skip(survey *s, const tess_torch_names *names, const fragment *group,
                               size_t count) {
    char *name = NULL;
    TESS_TRY(s->sharded
                 ? tess_torch_names_map(names, group->name, true, &name)
                 : tess_string_format(&name, "%s%s", group->verbatim ? "" : TESS_MODEL_PREFIX,
                                      group->name));
    tess_status status = add_tensor(s, name, group, count);
    if (status == TESS_ERR_UNSUPPORTED) status = tess_catalog_skip(s->catalog, name, true, status);
    free(name);
    return status;
}

static int compare_name(const void *name, const void *item) {
    return strcmp(name, ((const fragment *)item)->name);
}

static tess_status add_tensors(survey *s) {
    TESS_TRY(TESS_RESERVE(s->fragments, s->capacity, 1));
    qsort(s->fragments, s->count, sizeof *s->fragments, compare_fragments);
    const char *name;
    json_t *file;
    json_object_foreach(s->weight_map, name, file) {
        if (bsearch(name, s->fragments, s->count, sizeof *s->fragments, compare_name)) continue;
        return TESS_FAIL(TESS_ERR_CORRUPT, "the index puts tensor '%s' in %s, which lacks it", name,
                         json_string_value(file));
    }
    tess_torch_names names = {0};
    for (size_t i = 0; i < s->count; i++) tess_torch_names_survey(&names, s->fragments[i].name);
    for (size_t i = 0; i < s->count; i++)
        tess_torch_names_check_rival(&names, s->fragments[i].name);
    for (size_t first = 0, end = 0; first < s->count; first = end) {
        while (end < s->count && compare_name(s->fragments[first].name, &s->fragments[end]) == 0)
            end++;
        TESS_TRY(add_or_skip(s, &names, &s->fragments[first], end - first));
    }
    return TESS_OK;
}

static tess_status open_safetensors(const tess_source *source, tess_catalog *catalog,
                                    void **state) {
    survey s = {.catalog = catalog, .seen = json_object()};
    tess_status status = tess_chunks_create(source->is_folder ? source->path : NULL, &s.store);
    *state = s.store;
    TESS_TRY_GOTO(status);
    TESS_TRY_GOTO(find_files(&s, source));
    for (int64_t i = 0; i < s.store->file_count; i++) {
        TESS_TRY_GOTO(read_file(&s, i));
        catalog->info.rank_count = tess_max(catalog->info.rank_count, s.store->files[i].rank + 1);
    }
    catalog->info.format = s.sharded ? TESS_FORMAT_DCP_SAFETENSORS : TESS_FORMAT_SAFETENSORS;
    TESS_TRY_GOTO(add_tensors(&s));
    status = tess_chunks_add_config(s.store, catalog);
cleanup:
    for (size_t i = 0; i < s.count; i++) {
        free(s.fragments[i].name);
        free(s.fragments[i].unsupported);
    }
    free(s.fragments);
    json_decref(s.weight_map);
    json_decref(s.seen);
    return status;
}

const tess_reader_format tess_safetensors_reader = {.open = open_safetensors,
                                                    .boxes = tess_chunks_boxes,
                                                    .read = tess_chunks_read,
                                                    .check = tess_chunks_check,
                                                    .verify = tess_chunks_verify,
                                                    .close = tess_chunks_close};
