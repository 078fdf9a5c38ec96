#include "checkpoint/format/weight_files.h"

#include "checkpoint/format/text.h"
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#define INDEX_SUFFIX ".index.json"
#define WEIGHTS_KEY "transformers_weights"

static tess_status add_file(tess_chunk_store *store, const char *name) {
    const int64_t shard = tess_number_after(name, "shard-");
    return tess_chunks_add_file(store, name, shard > 0 ? shard - 1 : -1);
}

static tess_status add_indexed_files(tess_chunk_store *store, json_t *weight_map, json_t *files) {
    const char *tensor;
    json_t *file;
    json_object_foreach(weight_map, tensor, file) {
        const char *name = json_string_value(file);
        if (!name) return TESS_FAIL(TESS_ERR_CORRUPT, "it gives no file name for '%s'", tensor);
        if (json_object_get(files, name)) continue;
        TESS_TRY(tess_json_put(files, name, json_true()));
        TESS_TRY(add_file(store, name));
    }
    return TESS_OK;
}

static tess_status read_index(tess_chunk_store *store, const char *name, json_t **weight_map) {
    char *path = NULL, *text = NULL;
    json_t *files = json_object(), *index = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_io_join(store->folder, name, &path));
    TESS_TRY_GOTO(tess_file_read_text(path, &text));
    TESS_TRY_GOTO(tess_json_parse(text, strlen(text), JSON_REJECT_DUPLICATES, name, &index));
    *weight_map = json_incref(json_object_get(index, "weight_map"));
    status = json_is_object(*weight_map)
                 ? tess_error_wrap(add_indexed_files(store, *weight_map, files), "%s", name)
                 : TESS_FAIL(TESS_ERR_CORRUPT, "%s has no \"weight_map\" object", name);
cleanup:
    json_decref(index);
    json_decref(files);
    free(text);
    free(path);
    return status;
}

/* Without an index, only names such as model-00001-of-00003 can tell that a file is missing. */
static tess_status check_series(const tess_chunk_store *store) {
    for (int64_t i = 0; i < store->file_count; i++) {
        const tess_chunk_file *file = &store->files[i];
        const char *tail = strstr(file->name, "-of-");
        if (!tail || file->rank >= 0) continue;
        const int64_t promised = tess_number_after(tail, "-of-");
        if (promised <= store->file_count) continue;
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "incomplete: %s is one of %" PRId64 " files, but the folder has %" PRId64,
                         file->name, promised, store->file_count);
    }
    return TESS_OK;
}

tess_status tess_weight_files_ambiguous(const char *a, const char *b) {
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "both %s and %s look like the model; name one", a, b);
}

/* transformers reads the file that the config names. Copied configs name files that are gone. */
static tess_status find_named(const char *folder, const tess_io_listing *listing,
                              const char **found) {
    char *path = NULL, *text = NULL, *strict = NULL;
    tess_status status = tess_io_join(folder, "config.json", &path);
    if (status == TESS_OK) status = tess_file_read_text(path, &text);
    if (status == TESS_OK && strstr(text, WEIGHTS_KEY)) status = tess_config_to_json(text, &strict);
    json_t *config = strict ? json_loads(strict, 0, NULL) : NULL;
    const char *name = json_string_value(json_object_get(config, WEIGHTS_KEY));
    for (int64_t i = 0; name && i < listing->count; i++) {
        if (strcmp(listing->names[i], name) == 0) *found = listing->names[i];
    }
    json_decref(config);
    free(strict);
    free(text);
    free(path);
    return status == TESS_ERR_MEMORY ? status : TESS_OK; /* weights need no config */
}

static tess_status choose_files(tess_chunk_store *store, const tess_io_listing *listing,
                                const char *usual, const char *pattern, json_t **weight_map) {
    char usual_index[64], any_index[64];
    snprintf(usual_index, sizeof usual_index, "%s" INDEX_SUFFIX, usual);
    snprintf(any_index, sizeof any_index, "%s" INDEX_SUFFIX, pattern);
    const char *named = NULL, *index = NULL, *rival = NULL;
    TESS_TRY(find_named(store->folder, listing, &named));
    if (named && fnmatch(pattern, named, 0) == 0) return add_file(store, named);
    if (named && fnmatch(any_index, named, 0) == 0) return read_index(store, named, weight_map);
    for (int64_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i]; /* in order, so a file precedes its index */
        if (strcmp(name, usual) == 0) return add_file(store, name);
        if (strcmp(name, usual_index) == 0) return read_index(store, name, weight_map);
        if (fnmatch(any_index, name, FNM_PERIOD) == 0) *(index ? &rival : &index) = name;
    }
    if (rival) return tess_weight_files_ambiguous(index, rival);
    if (index) return read_index(store, index, weight_map);
    for (int64_t i = 0; i < listing->count; i++) {
        if (fnmatch(pattern, listing->names[i], FNM_PERIOD) == 0)
            TESS_TRY(add_file(store, listing->names[i]));
    }
    return check_series(store);
}

tess_status tess_weight_files_add(tess_chunk_store *store, const tess_source *source,
                                  const char *usual, const char *pattern, json_t **weight_map) {
    if (source->is_folder) {
        tess_io_listing listing = {0};
        TESS_TRY(tess_io_list(source->path, &listing));
        const tess_status status = choose_files(store, &listing, usual, pattern, weight_map);
        tess_io_listing_free(&listing);
        return status;
    }
    if (!tess_ends_with(source->path, INDEX_SUFFIX)) return add_file(store, source->path);
    char *name = NULL;
    TESS_TRY(tess_io_split(source->path, &store->folder, &name));
    const tess_status status = read_index(store, name, weight_map);
    free(name);
    return status;
}

tess_status tess_file_head_read(const tess_io_file *file, tess_file_head *head) {
    *head = (tess_file_head){0};
    return tess_io_read(file, head->text, tess_min(sizeof head->text - 1, file->bytes), 0);
}

tess_status tess_file_head_refuse(const tess_file_head *head, int64_t file_bytes) {
    static const struct {
        const char *start, *meaning;
        bool intact;
    } kinds[] = {{"version https://", "a Git LFS pointer, not the data; run `git lfs pull`", false},
                 {"<!", "a web page, perhaps from a failed download", false},
                 {"<html", "a web page, perhaps from a failed download", false},
                 {"GGUF", "a GGUF file", true},
                 {"\x93NUMPY", "a NumPy array", true},
                 {"\x1F\x8B\x08", "a gzip archive", true},
                 {"\x28\xB5\x2F\xFD", "a zstd archive", true},
                 {"\xFD\x37zXZ", "an xz archive", true},
                 {"././@PaxHeader", "a tar archive", true},
                 {"\x80\x02}", "a plain pickle", true},
                 {"\x80\x03}", "a plain pickle", true},
                 {"\x80\x04\x95", "a plain pickle", true},
                 {"\x80\x05\x95", "a plain pickle", true}};
    for (size_t i = 0; i < TESS_COUNT_OF(kinds); i++) {
        if (!tess_starts_with(head->text, kinds[i].start)) continue;
        if (!kinds[i].intact) return TESS_FAIL(TESS_ERR_CORRUPT, "this is %s", kinds[i].meaning);
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "this is %s, which is unsupported",
                         kinds[i].meaning);
    }
    if (file_bytes == 0) return TESS_FAIL(TESS_ERR_CORRUPT, "the file is empty");
    if (file_bytes < 10) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "truncated: it has only %" PRId64 " bytes", file_bytes);
    }
    return TESS_FAIL(TESS_ERR_CORRUPT, "not a checkpoint, or of an unsupported format: it starts "
                                       "like none of HDF5, safetensors and torch.save");
}
