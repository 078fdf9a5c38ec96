/* tess_writer: collects the declarations and keeps the calls in order. */
#include "checkpoint/format/format.h"

#include "checkpoint/foreign/safetensors/safetensors.h"
#include "checkpoint/format/text.h"
#include "checkpoint/io/draft.h"
#include "checkpoint/native/folder.h"
#include "dtensor/core/util.h"
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define DEFAULT_FILE_BYTES INT64_C(5000000000)
#define ONLY_CHECKPOINTS "only a checkpoint's folder is ever replaced, and this one holds '%s'"

typedef enum stage { DECLARING, WRITING, PUBLISHED, FAILED } stage;

struct tess_writer {
    char *path;
    tess_write_plan plan;
    bool needs_draft; /* a sharded checkpoint is to replace a folder of another format */
    tess_draft draft;
    size_t placement_capacity, file_capacity;
    const tess_writer_format *format;
    void *state;
    stage stage;
    int64_t current, written; /* the first unfinished tensor, and its elements so far */
};

/* Whether Tessera, transformers, PEFT or PyTorch DCP saves a file of this name in its folders. */
static bool is_usual(const char *name) {
    static const char *const patterns[] = {"index.h5",
                                           "index-*.new",
                                           "index-*.del",
                                           "shard-*-*.h5",
                                           "*.distcp",
                                           ".metadata",
                                           "*.safetensors",
                                           "*.safetensors.index.json",
                                           "config.json",
                                           "adapter_config.json",
                                           "generation_config.json",
                                           "tokenizer.json",
                                           "tokenizer_config.json",
                                           "tokenizer.model",
                                           "*.tiktoken",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "vocab.json",
                                           "vocab.txt",
                                           "merges.txt",
                                           "spiece.model",
                                           "sentencepiece.bpe.model",
                                           "chat_template.jinja",
                                           "chat_template.json",
                                           ".DS_Store"};
    for (size_t i = 0; i < TESS_COUNT_OF(patterns); i++) {
        if (fnmatch(patterns[i], name, FNM_PATHNAME) == 0) return true;
    }
    return false;
}

/* Fails if `name` in `root`, or anything below it, is neither usual nor one of the `copied`. */
static tess_status check_entry(const char *root, const char *name, const json_t *copied) {
    char *path = NULL;
    tess_io_listing listing = {0};
    struct stat found;
    TESS_TRY(tess_io_join(root, name, &path));
    const bool is_folder = lstat(path, &found) == 0 && S_ISDIR(found.st_mode);
    tess_status status = is_folder ? tess_io_list(path, &listing) : TESS_OK;
    if (status == TESS_OK && !listing.count &&
        (is_folder || !(is_usual(name) || json_object_get(copied, name)))) {
        status = TESS_FAIL(TESS_ERR_EXISTS, ONLY_CHECKPOINTS, name);
    }
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++) {
        char *inner = NULL;
        status = tess_io_join(name, listing.names[i], &inner);
        if (status == TESS_OK) status = check_entry(root, inner, copied);
        free(inner);
    }
    tess_io_listing_free(&listing);
    free(path);
    return status;
}

/* Replacing a folder deletes all that is in it, so it must be a checkpoint and nothing else. */
static tess_status check_folder(const char *path, bool overwrite) {
    tess_io_listing listing = {0};
    TESS_TRY(tess_io_list(path, &listing));
    tess_status status = TESS_OK;
    if (listing.count && !overwrite) status = TESS_FAIL(TESS_ERR_EXISTS, "it already exists");
    json_t *copied = NULL;
    bool checkpoint = listing.count == 0;
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++) {
        const char *name = listing.names[i];
        const bool safetensors = tess_ends_with(name, ".safetensors");
        if (safetensors && !copied) status = tess_safetensors_copied_files(path, name, &copied);
        checkpoint |=
            safetensors || strcmp(name, "index.h5") == 0 || tess_ends_with(name, ".distcp");
    }
    for (int64_t i = 0; i < listing.count && status == TESS_OK; i++)
        status = check_entry(path, listing.names[i], copied);
    if (status == TESS_OK && !checkpoint)
        status = TESS_FAIL(TESS_ERR_EXISTS, ONLY_CHECKPOINTS, listing.names[0]);
    json_decref(copied);
    tess_io_listing_free(&listing);
    return status;
}

/* Replacing one file of a sharded checkpoint would destroy all of it. */
static tess_status check_file(const char *path) {
    tess_header header;
    bool ours;
    const tess_status status = tess_header_peek(NULL, path, &header, &ours);
    if (status == TESS_ERR_MEMORY) return status;
    if (status != TESS_OK || !ours || header.kind == TESS_HEADER_FULL) return TESS_OK;
    return TESS_FAIL(TESS_ERR_EXISTS, "it is part of a sharded checkpoint, so it is not replaced");
}

static tess_status check_destination(tess_writer *writer) {
    const tess_write_plan *plan = &writer->plan;
    struct stat found;
    if (lstat(writer->path, &found) != 0) return TESS_OK;
    const bool dangling = stat(writer->path, &found) != 0;
    if (dangling || !S_ISDIR(found.st_mode)) {
        if (!plan->overwrite) return TESS_FAIL(TESS_ERR_EXISTS, "it already exists");
        if (dangling) return TESS_OK;
        if (S_ISREG(found.st_mode)) return check_file(writer->path);
        return TESS_FAIL(TESS_ERR_EXISTS,
                         "it is neither a file nor a folder, so it is not replaced");
    }
    /* A sharded checkpoint replaces one of its kind from within, and leaves other files alone. */
    tess_folder_state state = TESS_FOLDER_FOREIGN;
    if (plan->catalog.info.format == TESS_FORMAT_SHARDED) {
        TESS_TRY(tess_folder_examine(writer->path, &state));
        writer->needs_draft = state == TESS_FOLDER_FOREIGN;
    }
    if (state == TESS_FOLDER_FOREIGN) return check_folder(writer->path, plan->overwrite);
    if (state != TESS_FOLDER_PUBLISHED || plan->overwrite) return TESS_OK;
    return TESS_FAIL(TESS_ERR_EXISTS, "it already exists");
}

static bool is_hugging_face_folder(const tess_write_plan *plan) {
    return plan->catalog.info.format == TESS_FORMAT_SAFETENSORS &&
           !tess_ends_with(plan->path, ".safetensors");
}

static tess_status configure(tess_writer *writer, const char *path, const tess_writer_opts *opts) {
    tess_write_plan *plan = &writer->plan;
    switch (opts->format) {
    case TESS_FORMAT_SHARDED:
    case TESS_FORMAT_FULL: writer->format = &tess_native_writer; break;
    case TESS_FORMAT_SAFETENSORS: writer->format = &tess_safetensors_writer; break;
    case TESS_FORMAT_DCP: writer->format = &tess_dcp_writer; break;
    default:
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the format '%s' cannot be written",
                         tess_format_name(opts->format));
    }
    if (!*path) return TESS_FAIL(TESS_ERR_ARGUMENT, "the path is empty");
    if (opts->max_file_bytes < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "max_file_bytes is negative");
    TESS_TRY(tess_reserved_check(opts->reserved, "tess_writer_opts"));
    if (opts->skip_sync && opts->overwrite) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "skip_sync with overwrite could lose both the old and the new checkpoint");
    }
    char *copy = NULL;
    TESS_TRY(tess_string_copy(path, &copy));
    for (size_t end = strlen(copy); end > 1 && copy[end - 1] == '/';) copy[--end] = 0;
    plan->path = writer->path = copy;
    plan->overwrite = opts->overwrite != 0;
    plan->skip_sync = opts->skip_sync != 0;
    plan->max_file_bytes = opts->max_file_bytes ? opts->max_file_bytes : DEFAULT_FILE_BYTES;
    plan->adapter = opts->adapter != 0;
    plan->catalog.info.format = opts->format;
    if (plan->adapter && !is_hugging_face_folder(plan))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "adapters for PEFT are a folder of safetensors");
    plan->catalog.info.rank_count = 1;
    if (opts->format == TESS_FORMAT_SHARDED) {
        TESS_TRY(tess_catalog_set_mesh(&plan->catalog, &opts->mesh, opts->axis_names));
    }
    return check_destination(writer);
}

tess_status tess_writer_create(const char *path, const tess_writer_opts *opts, tess_writer **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(path);
    tess_writer_opts settings;
    TESS_TRY(TESS_IMPORT(tess_writer_opts, &settings, opts));
    TESS_TRY(TESS_NEW(*out, 1));
    const tess_status status = configure(*out, path, &settings);
    if (status != TESS_OK) tess_writer_release(out);
    return tess_error_wrap(status, "%s", path);
}

void tess_writer_release(tess_writer **writer) {
    if (!writer || !*writer) return;
    tess_writer *w = *writer;
    if (w->state) w->format->close(w->state);
    for (int64_t i = 0; i < w->plan.file_count; i++) {
        free(w->plan.files[i].path);
        free(w->plan.files[i].name);
    }
    free(w->plan.files);
    free(w->plan.placements);
    tess_draft_close(&w->draft);
    free(w->path);
    tess_catalog_clear(&w->plan.catalog);
    free(w);
    *writer = NULL;
}

static tess_status expect_stage(const tess_writer *writer, stage wanted) {
    static const char *const why[] = {"tess_writer_begin has not been called",
                                      "the declarations have ended", "it is already published",
                                      "an earlier call failed"};
    if (!writer) return TESS_FAIL(TESS_ERR_ARGUMENT, "the writer is NULL");
    if (writer->stage == wanted) return TESS_OK;
    return TESS_FAIL(TESS_ERR_STATE, "%s: %s", writer->path, why[writer->stage]);
}

static tess_status check_layout(const tess_layout *layout, const tess_shape *mesh) {
    if (layout->part_count) return TESS_FAIL(TESS_ERR_ARGUMENT, "declare each part as a tensor");
    for (int axis = 0; axis < mesh->ndim; axis++) {
        if (layout->placements[axis].kind == TESS_PLACE_PARTIAL) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "a partial placement cannot be stored");
        }
    }
    return mesh->ndim ? tess_layout_check(layout, mesh) : TESS_OK;
}

tess_status tess_writer_add_tensor(tess_writer *writer, const char *name, tess_dtype dtype,
                                   const tess_layout *layout) {
    TESS_TRY(expect_stage(writer, DECLARING));
    TESS_REQUIRE(name);
    TESS_REQUIRE(layout);
    tess_write_plan *plan = &writer->plan;
    const tess_shape *mesh = &plan->catalog.info.mesh;
    const int64_t index = plan->catalog.info.tensor_count;
    const tess_status status = check_layout(layout, mesh);
    if (status != TESS_OK) return tess_error_wrap(status, "tensor '%s'", name);
    TESS_TRY(TESS_RESERVE(plan->placements, writer->placement_capacity, index + 1));
    memcpy(plan->placements[index], layout->placements,
           (size_t)mesh->ndim * sizeof *layout->placements);
    return tess_catalog_add_tensor(&plan->catalog, name, dtype, &layout->shape);
}

tess_status tess_writer_set_opaque_type(tess_writer *writer, const char *type) {
    TESS_TRY(expect_stage(writer, DECLARING));
    TESS_REQUIRE(type);
    const tess_catalog *catalog = &writer->plan.catalog;
    if (!catalog->info.tensor_count) return TESS_FAIL(TESS_ERR_STATE, "no tensor is declared");
    tess_stored_tensor *tensor = &catalog->tensors[catalog->info.tensor_count - 1].stored;
    const tess_foreign_type found =
        writer->format->opaque_type ? writer->format->opaque_type(type) : (tess_foreign_type){0};
    if (!found.opaque || found.dtype != tensor->dtype) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "the format '%s' cannot hold '%s', which is %s",
                         tess_format_name(catalog->info.format), tensor->name, type);
    }
    tensor->opaque_type = found.opaque;
    return TESS_OK;
}

tess_status tess_writer_add_alias(tess_writer *writer, const char *alias, const char *name) {
    TESS_TRY(expect_stage(writer, DECLARING));
    return tess_catalog_add_alias(&writer->plan.catalog, alias, name);
}

tess_status tess_writer_add_value(tess_writer *writer, const char *name, int64_t rank,
                                  const tess_value *value) {
    TESS_TRY(expect_stage(writer, DECLARING));
    TESS_REQUIRE(value);
    TESS_TRY(tess_reserved_check(value->reserved, "tess_value"));
    return tess_catalog_add_value(&writer->plan.catalog, name, rank, value);
}

tess_status tess_writer_add_file_as(tess_writer *writer, const char *source_path,
                                    const char *name) {
    TESS_TRY(expect_stage(writer, DECLARING));
    TESS_REQUIRE(source_path);
    TESS_REQUIRE(name);
    tess_write_plan *plan = &writer->plan;
    if (!is_hugging_face_folder(plan)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: only a Hugging Face folder takes other files",
                         plan->path);
    }
    TESS_TRY(TESS_RESERVE(plan->files, writer->file_capacity, plan->file_count + 1));
    tess_side_file file = {.is_usual = is_usual(name)};
    tess_status status = tess_string_copy(source_path, &file.path);
    if (status == TESS_OK) status = tess_string_copy(name, &file.name);
    if (status == TESS_OK) plan->files[plan->file_count++] = file;
    if (status != TESS_OK) free(file.path);
    return status;
}

tess_status tess_writer_add_file(tess_writer *writer, const char *source_path) {
    TESS_REQUIRE(source_path);
    const char *slash = strrchr(source_path, '/');
    return tess_writer_add_file_as(writer, source_path, slash ? slash + 1 : source_path);
}

/* The tensor that the next elements belong to; NULL when all are written. */
static const tess_stored_tensor *advance(tess_writer *writer) {
    const tess_catalog *catalog = &writer->plan.catalog;
    for (; writer->current < catalog->info.tensor_count; writer->current++, writer->written = 0) {
        const tess_stored_tensor *tensor = &catalog->tensors[writer->current].stored;
        if (writer->written < tess_shape_numel(&tensor->shape)) return tensor;
    }
    return NULL;
}

static tess_status move_on(tess_writer *writer, tess_status status, stage next) {
    writer->stage = status == TESS_OK ? next : FAILED;
    return tess_error_wrap(status, "%s", writer->path);
}

tess_status tess_writer_begin(tess_writer *writer) {
    TESS_TRY(expect_stage(writer, DECLARING));
    tess_status status = tess_catalog_seal(&writer->plan.catalog);
    if (status == TESS_OK && writer->needs_draft) {
        status = tess_draft_begin(writer->path, true, writer->plan.overwrite, &writer->draft);
        writer->plan.path = writer->draft.temporary;
    }
    if (status == TESS_OK) status = writer->format->begin(&writer->plan, &writer->state);
    return move_on(writer, status, WRITING);
}

tess_status tess_writer_append(tess_writer *writer, const char *name, const void *data,
                               int64_t numel) {
    TESS_TRY(expect_stage(writer, WRITING));
    TESS_REQUIRE(name);
    if (numel == 0) return TESS_OK;
    TESS_REQUIRE(data);
    const char *path = writer->path;
    const tess_stored_tensor *next = advance(writer);
    if (!next) return TESS_FAIL(TESS_ERR_STATE, "%s: every tensor is complete", path);
    if (strcmp(next->name, name) != 0) {
        return TESS_FAIL(TESS_ERR_STATE, "%s: the next elements belong to '%s', not to '%s'", path,
                         next->name, name);
    }
    const int64_t left = tess_shape_numel(&next->shape) - writer->written;
    if (numel < 0 || numel > left) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "%s: tensor '%s' has room for %" PRId64 " more elements, not %" PRId64,
                         path, name, left, numel);
    }
    const tess_status status =
        writer->format->append(writer->state, writer->current, writer->written, data, numel);
    writer->written += numel;
    return move_on(writer, tess_error_wrap(status, "tensor '%s'", name), WRITING);
}

/* Writing takes a while, and meanwhile files may have been put in the folder to be replaced. */
static tess_status check_again(const tess_writer *writer) {
    const tess_write_plan *plan = &writer->plan;
    const bool whole = writer->needs_draft || writer->format != &tess_native_writer;
    struct stat found;
    if (!whole || !plan->overwrite || stat(writer->path, &found) != 0) return TESS_OK;
    return S_ISDIR(found.st_mode) ? check_folder(writer->path, true) : TESS_OK;
}

tess_status tess_writer_publish(tess_writer *writer) {
    TESS_TRY(expect_stage(writer, WRITING));
    const tess_stored_tensor *next = advance(writer);
    if (next) {
        return TESS_FAIL(TESS_ERR_STATE,
                         "%s: tensor '%s' has %" PRId64 " of its %" PRId64 " elements",
                         writer->path, next->name, writer->written, tess_shape_numel(&next->shape));
    }
    tess_status status = check_again(writer);
    if (status == TESS_OK) status = writer->format->publish(writer->state);
    if (status == TESS_OK && writer->needs_draft) status = tess_draft_publish(&writer->draft);
    return move_on(writer, status, PUBLISHED);
}

tess_status tess_write_plan_boxes(const tess_write_plan *plan, int64_t index,
                                  tess_stored_box **boxes, int64_t *count) {
    const tess_file_info *info = &plan->catalog.info;
    tess_layout layout = {.shape = plan->catalog.tensors[index].stored.shape};
    memcpy(layout.placements, plan->placements[index], sizeof layout.placements);
    const tess_shape mesh = info->mesh.ndim ? info->mesh : (tess_shape)TESS_SHAPE(1);
    *count = 0;
    TESS_TRY(TESS_NEW(*boxes, info->rank_count));
    int64_t coordinate[TESS_MAX_AXES] = {0};
    for (int64_t rank = 0; rank < info->rank_count; rank++) {
        tess_box box;
        int32_t held = 0;
        const tess_status status = tess_layout_shard(&layout, &mesh, coordinate, NULL, &box, &held);
        if (status != TESS_OK) {
            free(*boxes);
            *boxes = NULL;
            return status;
        }
        /* Holders of replicas take turns by tensor, which evens out the files. */
        if (held && box.replica == index % tess_max(1, box.replicas)) {
            (*boxes)[(*count)++] = (tess_stored_box){.box = box, .rank = rank};
        }
        for (int64_t axis = mesh.ndim - 1; axis >= 0 && ++coordinate[axis] == mesh.dims[axis];) {
            coordinate[axis--] = 0;
        }
    }
    return TESS_OK;
}
