/* A file of torch.save, or the pytorch_model*.bin of a Hugging Face folder. */
#include "checkpoint/foreign/torch/flatten.h"
#include "checkpoint/foreign/torch/torch_file.h"
#include "checkpoint/format/text.h"
#include "checkpoint/format/torch_names.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#define USUAL_FILE "pytorch_model.bin"
#define ANY_FILE "*[hr]_model*.bin" /* pytorch_model or adapter_model */

typedef struct survey {
    tess_chunk_store *store;
    tess_catalog *catalog;
    json_t *weight_map; /* NULL without an index; a tensor that is found becomes null */
    int64_t index;      /* of the file being read, which the rest describe */
    tess_torch_file file;
    tess_leaves leaves;
    json_t *views; /* a view's storage, type and place -> its first name */
} survey;

static tess_status add_view(survey *s, const char *name, const tess_torch_view *view) {
    tess_zip_record storage;
    tess_file_chunk chunk = {.file = s->index};
    TESS_TRY(tess_torch_file_storage(&s->file, view->key, &storage));
    TESS_TRY(tess_torch_place(view, &storage, &chunk));
    tess_shape strides = {.ndim = view->box.ndim};
    memcpy(strides.dims, view->box.stride, sizeof strides.dims);
    char key[512];
    snprintf(key, sizeof key, "%" PRId64 "+%" PRId64 " %s%s%s", storage.position, view->box.offset,
             view->type->name, tess_shape_format(&view->shape).text,
             tess_shape_format(&strides).text);
    const char *first = json_string_value(json_object_get(s->views, key));
    if (first && tess_shape_numel(&view->shape))
        return tess_catalog_add_alias(s->catalog, name, first);
    TESS_TRY(tess_chunks_add_tensor(s->store, s->catalog, name, tess_torch_foreign_type(view->type),
                                    &view->shape));
    TESS_TRY(tess_json_put(s->views, key, json_string(name)));
    s->catalog->info.checksummed |= storage.crc != 0;
    return tess_chunks_add(s->store, s->catalog, &chunk);
}

static tess_status add_leaf(survey *s, const tess_leaf *leaf, const char *name) {
    const tess_pickled *node = leaf->node;
    tess_torch_view view;
    tess_status status = tess_torch_view_of(node, &view);
    if (status == TESS_OK) return add_view(s, name, &view);
    if (status != TESS_ERR_NOT_FOUND) return status;
    if (node->kind == TESS_PICKLED_OBJECT || node->kind == TESS_PICKLED_GLOBAL) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "it takes Python's %s, which Tessera does not run",
                         (node->kind == TESS_PICKLED_OBJECT ? node->items[0] : node)->text);
    }
    status = s->leaves.budget < 0 ? TESS_ERR_UNSUPPORTED
                                  : tess_torch_add_plain(node, &s->leaves.budget, name, s->catalog);
    if (status != TESS_ERR_UNSUPPORTED) return status;
    return TESS_FAIL(status, "it is too large, or more than JSON can hold");
}

static bool has_level(const tess_leaves *leaves, const char *level) {
    for (size_t i = 0; i < leaves->count; i++) {
        if (leaves->items[i].holds_tensors && tess_starts_with(leaves->items[i].path, level))
            return true;
    }
    return false;
}

/* Gives the top level `from` the name `to`, unless that is taken. */
static tess_status rename_level(tess_leaves *leaves, const char *from, const char *to) {
    if (!has_level(leaves, from) || has_level(leaves, to)) return TESS_OK;
    for (tess_leaf *leaf = leaves->items; leaf < leaves->items + leaves->count; leaf++) {
        char *path = NULL;
        if (!tess_starts_with(leaf->path, from)) continue;
        TESS_TRY(tess_string_format(&path, "%s%s", to, leaf->path + strlen(from)));
        free(leaf->path);
        leaf->path = path;
    }
    return TESS_OK;
}

static tess_status survey_names(tess_leaves *leaves, tess_torch_names *names, bool *bare) {
    *bare = true;
    for (size_t i = 0; i < leaves->count; i++)
        *bare &= leaves->items[i].depth < 2 || !leaves->items[i].holds_tensors;
    if (*bare) return TESS_OK;
    /* The levels of PyTorch's tutorials and of Lightning. */
    TESS_TRY(rename_level(leaves, "model_state_dict/", "model/"));
    TESS_TRY(rename_level(leaves, "state_dict/", "model/"));
    TESS_TRY(rename_level(leaves, "optimizer_state_dict/", "optimizer/"));
    for (size_t i = 0; i < leaves->count; i++) {
        if (leaves->items[i].holds_tensors) tess_torch_names_survey(names, leaves->items[i].path);
    }
    for (size_t i = 0; i < leaves->count; i++) {
        if (leaves->items[i].holds_tensors)
            tess_torch_names_check_rival(names, leaves->items[i].path);
    }
    return TESS_OK;
}

static tess_status add_leaves(survey *s) {
    tess_torch_names names = {.exact = true};
    bool bare = false;
    TESS_TRY(survey_names(&s->leaves, &names, &bare));
    for (size_t i = 0; i < s->leaves.count; i++) {
        const tess_leaf *leaf = &s->leaves.items[i];
        const json_t *home = json_object_get(s->weight_map, leaf->path);
        if (home && (json_is_null(home) ||
                     strcmp(json_string_value(home), s->store->files[s->index].name) != 0))
            continue;
        if (home) TESS_TRY(tess_json_put(s->weight_map, leaf->path, json_null()));
        char *name = NULL;
        TESS_TRY(bare && leaf->holds_tensors
                     ? tess_string_format(&name, "model/%s", leaf->path)
                     : tess_torch_names_map(&names, leaf->path, leaf->holds_tensors, &name));
        const tess_status status =
            tess_catalog_skip(s->catalog, name, leaf->holds_tensors, add_leaf(s, leaf, name));
        free(name);
        TESS_TRY(status);
    }
    return TESS_OK;
}

static tess_status read_file(survey *s) {
    TESS_TRY(tess_chunks_select(s->store, s->index));
    tess_status status;
    s->leaves = (tess_leaves){0};
    s->views = json_object();
    TESS_TRY_GOTO(tess_torch_file_open(s->store->current, &s->file));
    TESS_TRY_GOTO(tess_pickle_flatten(&s->file.pickle, &s->leaves));
    const tess_pickled *root = s->file.pickle.root;
    if (root->kind == TESS_PICKLED_OBJECT && s->leaves.count == 1 &&
        !s->leaves.items->holds_tensors) {
        status = TESS_FAIL(TESS_ERR_UNSUPPORTED,
                           "it is no state dict: it takes Python's %s, which Tessera does not run",
                           root->items[0]->text);
        goto cleanup;
    }
    status = add_leaves(s);
cleanup:
    json_decref(s->views);
    tess_leaves_clear(&s->leaves);
    tess_torch_file_close(&s->file);
    return s->store->folder ? tess_error_wrap(status, "%s", s->store->files[s->index].name)
                            : status;
}

static tess_status read_files(survey *s, const tess_source *source) {
    TESS_TRY(tess_weight_files_add(s->store, source, USUAL_FILE, ANY_FILE, &s->weight_map));
    const tess_chunk_file *files = s->store->files;
    for (int64_t i = 0; s->store->file_count > 1 && !s->weight_map && i < s->store->file_count;
         i++) {
        if (!strstr(files[i].name, "-of-"))
            return tess_weight_files_ambiguous(files[i].name, files[!i].name);
    }
    for (; s->index < s->store->file_count; s->index++) TESS_TRY(read_file(s));
    const char *name;
    json_t *file;
    json_object_foreach(s->weight_map, name, file) {
        if (json_is_null(file)) continue;
        return TESS_FAIL(TESS_ERR_CORRUPT, "the index puts tensor '%s' in %s, which lacks it", name,
                         json_string_value(file));
    }
    return tess_chunks_add_config(s->store, s->catalog);
}

/* Safetensors come first, as in transformers, unless they are named as something else. */
static tess_status recognise_folder(const tess_io_listing *listing, bool *ours) {
    const char *usual = NULL, *other = NULL;
    bool any = false;
    for (int64_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i];
        if (fnmatch("*.safetensors", name, FNM_PERIOD) == 0 ||
            fnmatch("*.safetensors.index.json", name, FNM_PERIOD) == 0) {
            if (tess_starts_with(name, "model") || tess_starts_with(name, "pytorch_model"))
                return TESS_OK;
            other = name;
        }
        if (strcmp(name, USUAL_FILE) == 0 || strcmp(name, USUAL_FILE ".index.json") == 0)
            usual = name;
        any |= fnmatch(ANY_FILE, name, FNM_PERIOD) == 0;
    }
    *ours = (any || usual) && !other;
    return usual && other ? tess_weight_files_ambiguous(usual, other) : TESS_OK;
}

static tess_status recognise(const tess_source *source, bool *ours) {
    tess_status status;
    if (source->is_folder) {
        tess_io_listing listing = {0};
        TESS_TRY(tess_io_list(source->path, &listing));
        status = recognise_folder(&listing, ours);
        tess_io_listing_free(&listing);
        return status;
    }
    tess_io_file file = {0};
    tess_file_head head;
    TESS_TRY(tess_io_open(NULL, source->path, &file));
    status = tess_file_head_read(&file, &head);
    tess_io_close(&file);
    *ours = tess_torch_file_starts(&head) || tess_ends_with(source->path, ".bin.index.json");
    return status;
}

static tess_status open_torch(const tess_source *source, tess_catalog *catalog, void **state) {
    bool ours = false;
    TESS_TRY(recognise(source, &ours));
    if (!ours) return TESS_OK;
    survey s = {.catalog = catalog};
    tess_status status = tess_chunks_create(source->is_folder ? source->path : NULL, &s.store);
    *state = s.store;
    TESS_TRY(status);
    s.store->skip_checksums = source->skip_checksums;
    catalog->info.format = TESS_FORMAT_TORCH;
    status = read_files(&s, source);
    json_decref(s.weight_map);
    return status;
}

const tess_reader_format tess_torch_reader = {.open = open_torch,
                                              .boxes = tess_chunks_boxes,
                                              .read = tess_chunks_read,
                                              .check = tess_chunks_check,
                                              .verify = tess_chunks_verify,
                                              .close = tess_chunks_close};
