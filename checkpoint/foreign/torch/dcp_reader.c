/* A native PyTorch DCP folder. Its .metadata is a pickle with the type, shape and chunks of each
 * tensor, and with the file, offset and length of the torch.save archive of each chunk or value. */
#include "checkpoint/foreign/torch/torch_save.h"
#include "checkpoint/format/text.h"
#include "checkpoint/format/torch_names.h"

#include <stdio.h>
#include <stdlib.h>

#define METADATA ".metadata"
#define CLASS(name) "torch.distributed.checkpoint.metadata." name

/* Where one chunk or value is. */
typedef struct location {
    const char *key;
    const tess_pickled *start; /* a valid shape; NULL for a value */
    int64_t file, position, bytes;
    bool used;
} location;

typedef struct survey {
    tess_chunk_store *store;
    tess_catalog *catalog;
    location *locations; /* sorted */
    size_t location_count;
    json_t *files;  /* name -> index */
    json_t *paths;  /* flattened key -> its levels joined by "/" */
    json_t *owners; /* the place of a tensor's first chunk -> its id */
    tess_torch_names names;
    int64_t
        chunk_budget; /* entries can share one list of chunks, which must not multiply the work */
} survey;

static tess_status malformed(const char *what) {
    return TESS_FAIL(TESS_ERR_CORRUPT, METADATA ": %s is malformed", what);
}

static const char *name_of(const tess_pickled *node) {
    const char *text =
        node && node->count <= TESS_FILE_MAX_NAME_BYTES ? tess_pickled_string(node) : NULL;
    return text && tess_text_is_utf8(text, node->count) ? text : NULL;
}

static tess_status bad_name(void) {
    return TESS_FAIL(TESS_ERR_CORRUPT, METADATA ": a name is not text of at most %d bytes",
                     TESS_FILE_MAX_NAME_BYTES);
}

static int compare_locations(const void *a, const void *b) {
    const location *x = a, *y = b;
    const int order = strcmp(x->key, y->key);
    const int64_t x_ndim = tess_pickled_length(x->start), y_ndim = tess_pickled_length(y->start);
    if (order || x_ndim != y_ndim) return order ? order : (int)(x_ndim - y_ndim);
    for (int64_t d = 0; d < x_ndim; d++) {
        const int64_t p = tess_pickled_item(x->start, d)->integer,
                      q = tess_pickled_item(y->start, d)->integer;
        if (p != q) return p < q ? -1 : 1;
    }
    return 0;
}

/* Rank r writes __r_0.distcp, __r_1.distcp and so on. */
static tess_status file_index(survey *s, const char *name, int64_t *index) {
    const json_t *known = json_object_get(s->files, name);
    *index = known ? json_integer_value(known) : s->store->file_count;
    if (known) return TESS_OK;
    const int64_t rank = tess_number_after(name, "__");
    s->catalog->info.rank_count = tess_max(s->catalog->info.rank_count, rank + 1);
    TESS_TRY(tess_json_put(s->files, name, json_integer(*index)));
    return tess_error_wrap(tess_chunks_add_file(s->store, name, rank), METADATA);
}

static tess_status read_location(survey *s, const tess_pickled *index, const tess_pickled *info,
                                 location *out) {
    const char *file = name_of(tess_pickled_field(info, "relative_path"));
    out->key = name_of(tess_pickled_field(index, "fqn"));
    out->start = tess_pickled_field(index, "offset");
    if (!file || !out->key) return bad_name();
    /* Tensors of too many dimensions are skipped, so their chunks are never looked up. */
    tess_shape start;
    if (!tess_pickled_shape(out->start, &start)) out->start = NULL;
    if (!tess_pickled_size(tess_pickled_field(info, "offset"), &out->position) ||
        !tess_pickled_size(tess_pickled_field(info, "length"), &out->bytes) || out->bytes == 0) {
        return malformed("a place in storage_data");
    }
    const tess_pickled *transforms = tess_pickled_field(info, "transform_descriptors");
    if (tess_pickled_length(transforms) > 0) {
        const char *transform = name_of(tess_pickled_item(transforms, 0));
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "it was saved through the extension '%s', which is unsupported",
                         transform ? transform : "?");
    }
    return file_index(s, file, &out->file);
}

static tess_status read_locations(survey *s, const tess_pickled *storage) {
    if (!tess_pickled_is(storage, TESS_PICKLED_DICT)) return malformed("storage_data");
    s->location_count = storage->count / 2;
    TESS_TRY(TESS_NEW(s->locations, s->location_count + 1));
    for (size_t i = 0; i < s->location_count; i++) {
        TESS_TRY(
            read_location(s, storage->items[2 * i], storage->items[2 * i + 1], &s->locations[i]));
    }
    qsort(s->locations, s->location_count, sizeof *s->locations, compare_locations);
    return TESS_OK;
}

static location *find_location(const survey *s, const char *key, const tess_pickled *start) {
    const location wanted = {.key = key, .start = start};
    return bsearch(&wanted, s->locations, s->location_count, sizeof wanted, compare_locations);
}

/* The default planner records the dict keys and list indices that it joined into each key. */
static tess_status read_paths(survey *s, const tess_pickled *planner) {
    for (uint32_t i = 0; tess_pickled_is(planner, TESS_PICKLED_DICT) && i < planner->count;
         i += 2) {
        const char *key = name_of(planner->items[i]);
        const tess_pickled *levels = planner->items[i + 1];
        char path[2 * TESS_FILE_MAX_NAME_BYTES + 32] = "";
        int length = 0;
        for (int64_t l = 0; l < tess_pickled_length(levels); l++) {
            const tess_pickled *level = levels->items[l];
            const size_t room = sizeof path - (size_t)length;
            if (length > TESS_FILE_MAX_NAME_BYTES) return bad_name();
            if (level->kind == TESS_PICKLED_INT) {
                length += snprintf(path + length, room, "/%" PRId64, level->integer);
            } else if (name_of(level)) {
                length += snprintf(path + length, room, "/%s", level->text);
            } else {
                return bad_name();
            }
        }
        if (key && length) TESS_TRY(tess_json_put(s->paths, key, json_string(path + 1)));
    }
    return TESS_OK;
}

static const char *path_of(const survey *s, const char *key) {
    const char *path = json_string_value(json_object_get(s->paths, key));
    return path ? path : key;
}

static tess_status add_chunk(survey *s, const char *key, const tess_pickled *node,
                             const tess_torch_type *type) {
    const tess_pickled *offsets = tess_pickled_field(node, "offsets");
    tess_shape start, size;
    if (--s->chunk_budget < 0 || !tess_pickled_shape(offsets, &start) ||
        !tess_pickled_shape(tess_pickled_field(node, "sizes"), &size) || start.ndim != size.ndim ||
        tess_shape_numel(&size) < 0) {
        return malformed("a list of chunks");
    }
    /* A chunk that was never stored leaves a hole, which reading or verifying its tensor reports.
     */
    location *found = tess_shape_numel(&size) ? find_location(s, key, offsets) : NULL;
    if (!found) return TESS_OK;
    if (found->used) {
        return TESS_FAIL(TESS_ERR_CORRUPT, METADATA ": two chunks of '%s' overlap at %s", key,
                         tess_shape_format(&start).text);
    }
    found->used = true;
    if (type->paired && size.ndim < TESS_MAX_DIMS) size.dims[size.ndim++] = 2;
    tess_file_chunk chunk = {.box = tess_box_whole(&size),
                             .file = found->file,
                             .position = found->position,
                             .wrapper_bytes = found->bytes};
    memcpy(chunk.box.start, start.dims, sizeof start.dims);
    return tess_chunks_add(s->store, s->catalog, &chunk);
}

/* The id of an earlier tensor that is stored in the same place, as we write ties; or -1. */
static tess_status find_owner(survey *s, const char *key, const tess_pickled *chunk,
                              const tess_torch_type *type, int64_t *owner) {
    const tess_pickled *offsets = tess_pickled_field(chunk, "offsets");
    tess_shape start, size;
    const location *found =
        tess_pickled_shape(offsets, &start) ? find_location(s, key, offsets) : NULL;
    *owner = -1;
    if (!found || !tess_pickled_shape(tess_pickled_field(chunk, "sizes"), &size)) return TESS_OK;
    /* An archive is longer than its elements. */
    if (tess_shape_numel(&size) * (int64_t)tess_dtype_bytes(type->dtype) == found->bytes) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "it was saved with SerializationFormat.SAFETENSORS, which is unsupported");
    }
    char place[48];
    snprintf(place, sizeof place, "%" PRId64 " %" PRId64, found->file, found->position);
    const json_t *known = json_object_get(s->owners, place);
    if (known) *owner = json_integer_value(known);
    return known ? TESS_OK
                 : tess_json_put(s->owners, place, json_integer(s->catalog->info.tensor_count));
}

static tess_status read_type(const survey *s, const tess_pickled *node,
                             const tess_torch_type **type, tess_shape *shape) {
    const tess_pickled *properties = tess_pickled_field(node, "properties");
    const tess_pickled *global = tess_pickled_is(properties, TESS_PICKLED_OBJECT)
                                     ? tess_pickled_item(properties->items[2], 0)
                                     : NULL;
    if (!global || global->kind != TESS_PICKLED_GLOBAL) return malformed("a tensor's dtype");
    *type = tess_pickled_type(global);
    if (!*type || ((*type)->opaque && !s->catalog->takes_opaque_types))
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "Tessera has no type for %s", global->text);
    const tess_pickled *size = tess_pickled_field(node, "size");
    if (tess_pickled_length(size) + (*type)->paired > TESS_MAX_DIMS)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "it has more than %d dimensions", TESS_MAX_DIMS);
    if (!tess_pickled_shape(size, shape)) return malformed("a tensor's size");
    if ((*type)->paired) shape->dims[shape->ndim++] = 2;
    return TESS_OK;
}

static tess_status add_tensor(survey *s, const char *key, const char *name,
                              const tess_pickled *node) {
    const tess_torch_type *type = NULL;
    tess_shape shape;
    const tess_status status = read_type(s, node, &type, &shape);
    if (status == TESS_ERR_UNSUPPORTED) return tess_catalog_skip(s->catalog, name, true, status);
    TESS_TRY(status);
    const tess_pickled *chunks = tess_pickled_field(node, "chunks");
    int64_t owner = -1;
    TESS_TRY(find_owner(s, key, tess_pickled_item(chunks, 0), type, &owner));
    const tess_stored_tensor *tied = owner < 0 ? NULL : &s->catalog->tensors[owner].stored;
    if (tied && tied->dtype == type->dtype && tess_shape_equal(&tied->shape, &shape))
        return tess_catalog_add_alias(s->catalog, name, tied->name);
    TESS_TRY(
        tess_chunks_add_tensor(s->store, s->catalog, name, tess_torch_foreign_type(type), &shape));
    for (int64_t i = 0; i < tess_pickled_length(chunks); i++)
        TESS_TRY(add_chunk(s, key, chunks->items[i], type));
    return TESS_OK;
}

static tess_status read_value(survey *s, const char *key, const char *name) {
    location *found = find_location(s, key, NULL);
    if (!found || found->used)
        return TESS_FAIL(TESS_ERR_CORRUPT, METADATA " does not say where it is");
    found->used = true;
    TESS_TRY(tess_chunks_select(s->store, found->file));
    const tess_status status =
        tess_torch_add_value(s->store->current, found->position, found->bytes, name, s->catalog);
    return tess_error_wrap(status, "%s", s->store->files[found->file].name);
}

static tess_status add_entry(survey *s, const char *key, const tess_pickled *node) {
    const bool is_tensor = tess_pickled_is_a(node, CLASS("TensorStorageMetadata"));
    if (!is_tensor && !tess_pickled_is_a(node, CLASS("BytesStorageMetadata"))) {
        return malformed("an entry of state_dict_metadata");
    }
    char *name = NULL;
    TESS_TRY(tess_torch_names_map(&s->names, path_of(s, key), is_tensor, &name));
    const tess_status status =
        is_tensor ? add_tensor(s, key, name, node)
                  : tess_catalog_skip(s->catalog, name, false, read_value(s, key, name));
    free(name);
    return status;
}

static tess_status read_metadata(survey *s, const tess_pickled *root) {
    const tess_pickled *entries = tess_pickled_field(root, "state_dict_metadata");
    if (!tess_pickled_is(entries, TESS_PICKLED_DICT)) return malformed("state_dict_metadata");
    TESS_TRY(read_locations(s, tess_pickled_field(root, "storage_data")));
    TESS_TRY(read_paths(s, tess_pickled_field(root, "planner_data")));
    for (uint32_t i = 0; i < entries->count; i += 2) {
        const char *key = name_of(entries->items[i]);
        if (!key) return bad_name();
        if (tess_pickled_is_a(entries->items[i + 1], CLASS("TensorStorageMetadata"))) {
            tess_torch_names_survey(&s->names, path_of(s, key));
        }
    }
    for (uint32_t i = 0; i < entries->count; i += 2) {
        if (tess_pickled_is_a(entries->items[i + 1], CLASS("TensorStorageMetadata")))
            tess_torch_names_check_rival(&s->names, path_of(s, entries->items[i]->text));
    }
    for (uint32_t i = 0; i < entries->count; i += 2) {
        TESS_TRY(add_entry(s, entries->items[i]->text, entries->items[i + 1]));
    }
    return tess_chunks_add_config(s->store, s->catalog);
}

static tess_status parse_metadata(const char *folder, tess_pickle *pickle, int64_t *bytes) {
    tess_io_file file = {0};
    uint8_t *data = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_io_open(folder, METADATA, &file));
    if (file.bytes > TESS_PICKLE_MAX_BYTES) {
        status = TESS_FAIL(TESS_ERR_CORRUPT, METADATA " has %" PRId64 " bytes; the limit is %d",
                           file.bytes, TESS_PICKLE_MAX_BYTES);
        goto cleanup;
    }
    *bytes = file.bytes;
    TESS_TRY_GOTO(TESS_NEW(data, file.bytes + 1));
    TESS_TRY_GOTO(tess_io_read(&file, data, file.bytes, 0));
    status = tess_error_wrap(tess_pickle_parse(data, (size_t)file.bytes, pickle), METADATA);
    if (status == TESS_OK && pickle->odd_call) {
        status = TESS_FAIL(TESS_ERR_UNSUPPORTED,
                           METADATA ": '%s' is not among the calls that Tessera accepts",
                           pickle->odd_call);
    }
cleanup:
    free(data);
    tess_io_close(&file);
    return status;
}

/* A folder is DCP's if it has data files, or .metadata and no safetensors. */
static tess_status recognise(const char *folder, bool *is_dcp) {
    tess_io_listing listing = {0};
    TESS_TRY(tess_io_list(folder, &listing));
    bool metadata = false, data = false, safetensors = false, per_rank = false;
    for (int64_t i = 0; i < listing.count; i++) {
        metadata |= strcmp(listing.names[i], METADATA) == 0;
        per_rank |= strcmp(listing.names[i], "__0" METADATA) == 0;
        data |= tess_ends_with(listing.names[i], ".distcp");
        safetensors |= tess_ends_with(listing.names[i], ".safetensors");
    }
    tess_io_listing_free(&listing);
    *is_dcp = metadata && (data || !safetensors);
    if (metadata || !data || safetensors) return TESS_OK;
    if (per_rank)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "it was saved with use_collectives=False, which is unsupported");
    return TESS_FAIL(TESS_ERR_CORRUPT,
                     "incomplete: the folder has .distcp files but no " METADATA
                     "; the save did not finish, or a copy left out hidden files");
}

static tess_status open_dcp(const tess_source *source, tess_catalog *catalog, void **state) {
    bool is_dcp = false;
    if (source->is_folder) TESS_TRY(recognise(source->path, &is_dcp));
    if (!is_dcp) return TESS_OK;
    survey s = {.catalog = catalog,
                .files = json_object(),
                .paths = json_object(),
                .owners = json_object()};
    tess_pickle pickle = {0};
    tess_status status = tess_chunks_create(source->path, &s.store);
    *state = s.store;
    TESS_TRY_GOTO(status);
    s.store->unwrap = tess_torch_unwrap;
    s.store->skip_checksums = source->skip_checksums;
    catalog->info.format = TESS_FORMAT_DCP;
    catalog->info.checksummed = 1;
    TESS_TRY_GOTO(parse_metadata(source->path, &pickle, &s.chunk_budget));
    status = read_metadata(&s, pickle.root);
cleanup:
    free(s.locations);
    json_decref(s.files);
    json_decref(s.paths);
    json_decref(s.owners);
    tess_pickle_clear(&pickle);
    return status;
}

const tess_reader_format tess_dcp_reader = {.open = open_dcp,
                                            .boxes = tess_chunks_boxes,
                                            .read = tess_chunks_read,
                                            .check = tess_chunks_check,
                                            .verify = tess_chunks_verify,
                                            .close = tess_chunks_close};
