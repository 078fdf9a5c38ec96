#include "tests/formats/fuzz/targets.h"

#include "checkpoint/foreign/hdf5/lzf.h"
#include "checkpoint/foreign/safetensors/hf_config.h"
#include "checkpoint/foreign/torch/pickle.h"
#include "checkpoint/foreign/torch/torch_save.h"
#include "checkpoint/format/text.h"
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/header.h"
#include "checkpoint/tool/tool.h"
#include "tests/support/archive.h"
#include <stdlib.h>
#include <unistd.h>

#define FIXTURES TESTS_DIR "/formats/fixtures/"
#define MAX_READ_NUMEL 4096

#define INSIST(condition) ((condition) ? (void)0 : broken(#condition))

__attribute__((noreturn)) static void broken(const char *rule) {
    fprintf(stderr, "broken: %s (latest message: %s)\n", rule, tess_error_message());
    abort();
}

static void put(const char *name, const void *data, size_t bytes) {
    tess_io_file file = {0};
    unlink(name);
    INSIST(tess_io_open_output(NULL, name, true, &file) == TESS_OK);
    INSIST(tess_io_write(&file, data, (int64_t)bytes, 0) == TESS_OK);
    tess_io_close(&file);
}

/* Links the files of a fixture's folder into the working one, once. */
static void borrow(const char *folder) {
    if (symlink(folder, "borrowed") != 0) return;
    tess_io_listing listing = {0};
    INSIST(tess_io_list(folder, &listing) == TESS_OK);
    for (int64_t i = 0; i < listing.count; i++) {
        char path[256];
        snprintf(path, sizeof path, "borrowed/%s", listing.names[i]);
        INSIST(symlink(path, listing.names[i]) == 0);
    }
    tess_io_listing_free(&listing);
}

/* What verifies must also read. */
static bool read_everything(const char *path) {
    tess_reader *reader = NULL;
    const tess_reader_opts opts = TESS_READER_OPTS(.opaque_types = 1);
    if (tess_reader_create(path, &opts, &reader) != TESS_OK) return false;
    bool whole = true;
    const tess_stored_tensor *tensor;
    for (int64_t i = 0; (tensor = tess_reader_tensor(reader, i)); i++) {
        INSIST(tess_reader_find(reader, tensor->name) == tensor);
        const bool verified = tess_reader_verify(reader, tensor->name) == TESS_OK;
        const int64_t numel = tess_shape_numel(&tensor->shape),
                      count = tess_min(numel, MAX_READ_NUMEL);
        double data[MAX_READ_NUMEL];
        const tess_status status =
            tess_reader_read_range(reader, tensor->name, TESS_F64, numel - count, count, data);
        INSIST(status == TESS_OK || !verified);
        whole &= verified;
    }
    tess_reader_release(&reader);
    return whole;
}

static bool text(const uint8_t *data, size_t bytes) {
    char *decoded = NULL, *changed = NULL;
    if (tess_text_decode(data, bytes, &decoded) != TESS_OK) return false;
    INSIST(tess_text_is_utf8(decoded, strlen(decoded)) && !strchr(decoded, '\r'));
    bool untied = false;
    const bool valid = tess_hf_config_check(decoded, &untied) == TESS_OK;
    INSIST(tess_hf_config_with_dtype(decoded, TESS_BF16, &changed) == TESS_OK);
    INSIST(!valid || tess_hf_config_check(changed, &untied) == TESS_OK);
    free(changed);
    free(decoded);
    return valid;
}

static bool plan_file(const uint8_t *data, size_t bytes) {
    options opts = {.writer = {.mesh = TESS_SHAPE(2, 3)}, .axis_names = {"dp", "tp"}};
    char *source = bytes ? strndup((const char *)data, bytes) : strdup("");
    INSIST(source);
    put_escaped(NULL, source);
    plan *parsed = NULL;
    bool valid = plan_parse(&opts, source, &parsed) == TESS_OK;
    if (valid) {
        tess_layout layout = {.shape = TESS_SHAPE(12, 8)};
        plan_place(parsed, "optim/w/exp_avg", &layout);
        valid = tess_layout_check(&layout, &opts.writer.mesh) == TESS_OK;
    }
    plan_release(parsed);
    free(source);
    return valid;
}

static bool rule(const uint8_t *data, size_t bytes) {
    char *source = bytes ? strndup((const char *)data, bytes) : strdup("");
    INSIST(source);
    fusion f;
    const bool valid =
        fusion_parse(SPLIT, source, &f) == TESS_OK || fusion_parse(JOIN, source, &f) == TESS_OK;
    for (int i = 0; valid && i < f.count; i++) {
        name_text name;
        INSIST(f.shares[i] > 0 && f.groups > 0);
        substitute("model/layers.0.qkv.weight", f.whole, f.parts[i], &name);
    }
    free(source);
    return valid;
}

static bool lzf(const uint8_t *data, size_t bytes) {
    const size_t length = tess_lzf_decode(data, bytes, NULL);
    if (length == 0) return false;
    uint8_t *out = malloc(length);
    INSIST(out && tess_lzf_decode(data, bytes, out) == length);
    free(out);
    return true;
}

static bool pickle(const uint8_t *data, size_t bytes) {
    tess_pickle parsed;
    const bool valid = tess_pickle_parse(data, bytes, &parsed) == TESS_OK;
    INSIST(valid == (parsed.root != NULL));
    tess_pickle_clear(&parsed);
    return valid;
}

/* Reads an archive as a value, and as the only chunk of a [3, 2] tensor. */
static bool zip(const uint8_t *data, size_t bytes) {
    if (bytes == 0) return false;
    put("archive", data, bytes);
    const tess_shape shape = TESS_SHAPE(3, 2);
    const tess_file_chunk chunk = {.box = tess_box_whole(&shape), .wrapper_bytes = (int64_t)bytes};
    tess_chunk_store *store = NULL;
    tess_catalog catalog = {0};
    INSIST(tess_chunks_create(".", &store) == TESS_OK);
    store->unwrap = tess_torch_unwrap;
    INSIST(tess_chunks_add_file(store, "archive", 0) == TESS_OK);
    INSIST(tess_chunks_add_tensor(store, &catalog, "w", (tess_foreign_type){TESS_F32}, &shape) ==
           TESS_OK);
    INSIST(tess_chunks_add(store, &catalog, &chunk) == TESS_OK);
    INSIST(tess_chunks_select(store, 0) == TESS_OK);
    const bool is_value =
        tess_torch_add_value(store->current, 0, (int64_t)bytes, "v", &catalog) == TESS_OK;
    float elements[6];
    int64_t bytes_read = 0;
    const tess_piece piece = {elements, chunk.box};
    const tess_read_request request = {catalog.tensors, TESS_F32, &piece, 1, &bytes_read};
    const bool is_tensor = tess_chunks_read(store, &request) == TESS_OK;
    tess_chunks_close(store);
    tess_catalog_clear(&catalog);
    return is_value || is_tensor;
}

/* The pickle inside a sound archive, where no checksum stands in the way. */
static bool torch_object(const uint8_t *data, size_t bytes) {
    uint8_t *archive = malloc(bytes + ARCHIVE_OVERHEAD_BYTES);
    INSIST(archive);
    const bool valid = zip(archive, build_archive(archive, data, bytes));
    free(archive);
    return valid;
}

static bool dcp_metadata(const uint8_t *data, size_t bytes) {
    borrow(FIXTURES "dcp");
    put(".metadata", data, bytes);
    return read_everything(".");
}

static bool dcp_subclassed(const uint8_t *data, size_t bytes) {
    borrow(FIXTURES "dcp_subclassed");
    put(".metadata", data, bytes);
    return read_everything(".");
}

static bool one_file(const uint8_t *data, size_t bytes) {
    put("file", data, bytes);
    return read_everything("file");
}

static bool torch_index(const uint8_t *data, size_t bytes) {
    borrow(FIXTURES "torch_folder");
    put("pytorch_model.bin.index.json", data, bytes);
    return read_everything(".");
}

static bool shards(const uint8_t *data, size_t bytes) {
    borrow(FIXTURES "dcp_safetensors");
    put("shard-00002-model-00001-of-00001.safetensors", data, bytes);
    return read_everything(".");
}

static bool index_file(const uint8_t *data, size_t bytes) {
    INSIST(access("a", F_OK) == 0 || symlink(FIXTURES "dtypes.safetensors", "a") == 0);
    put("model.safetensors.index.json", data, bytes);
    return read_everything(".");
}

static void write_native(const char *path, tess_format format) {
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = format, .mesh = TESS_SHAPE(2, 2));
    const tess_layout grid = {.shape = TESS_SHAPE(5, 7),
                              .placements = {TESS_SHARD(0), TESS_SHARD(1)}};
    const tess_layout scalar = {0};
    const tess_value name = tess_text_value("text", 4), step = {.kind = TESS_VALUE_INT};
    const float data[35] = {1, 2, 3};
    tess_writer *writer = NULL;
    INSIST(tess_writer_create(path, &opts, &writer) == TESS_OK);
    INSIST(tess_writer_add_tensor(writer, "w", TESS_F32, &grid) == TESS_OK);
    INSIST(tess_writer_add_tensor(writer, "s", TESS_I16, &scalar) == TESS_OK);
    INSIST(tess_writer_add_alias(writer, "tied", "w") == TESS_OK);
    INSIST(tess_writer_add_value(writer, "name", TESS_EVERY_RANK, &name) == TESS_OK);
    INSIST(tess_writer_add_value(writer, "step", 0, &step) == TESS_OK);
    INSIST(tess_writer_begin(writer) == TESS_OK);
    INSIST(tess_writer_append(writer, "w", data, 35) == TESS_OK);
    INSIST(tess_writer_append(writer, "s", data, 1) == TESS_OK);
    INSIST(tess_writer_publish(writer) == TESS_OK);
    tess_writer_release(&writer);
}

/* One change to a file of ours: the first `bytes` % 8 + 1 of `value` go into the header or a
 * region. */
typedef struct edit {
    uint8_t region, bytes;
    uint16_t word;
    uint8_t value[8];
} edit;

/* Applies the edits, and makes the checksums right again so that the decoder sees the result. */
static void tamper(uint8_t *image, int64_t image_bytes, const uint8_t *edits, size_t count) {
    tess_header original, header;
    memcpy(&original, image, sizeof original);
    for (size_t i = 0; i < count; i++) {
        edit e;
        memcpy(&e, edits + i * sizeof e, sizeof e);
        tess_region region = original.regions[e.region % TESS_REGION_COUNT];
        if (region.bytes < 8) region = (tess_region){.bytes = sizeof header};
        memcpy(image + region.offset + e.word % (region.bytes / 8) * 8, e.value, e.bytes % 8 + 1);
    }
    memcpy(&header, image, sizeof header);
    for (tess_region *r = header.regions; r < header.regions + TESS_REGION_COUNT; r++) {
        const bool inside = r->offset >= 0 && r->bytes > 0 && r->bytes <= image_bytes - r->offset;
        if (inside && original.kind != TESS_HEADER_SHARD)
            r->checksum = tess_checksum(image + r->offset, r->bytes);
    }
    if (header.structure_bytes == original.structure_bytes) header.structure_bytes = 0;
    tess_header_seal(&header);
    memcpy(image, &header, sizeof header);
}

/* The first byte picks a full file, an index or a shard; edits follow. */
static bool native(const uint8_t *data, size_t bytes) {
    if (bytes == 0) return false;
    if (access("full", F_OK) != 0) {
        write_native("full", TESS_FORMAT_FULL);
        write_native("sharded", TESS_FORMAT_SHARDED);
    }
    tess_header header;
    bool ours = false;
    INSIST(tess_header_peek("sharded", TESS_INDEX_NAME, &header, &ours) == TESS_OK);
    const int which = data[0] % 3;
    char path[96] = "full";
    if (which)
        snprintf(path, sizeof path, "sharded/%s",
                 which == 1 ? TESS_INDEX_NAME : tess_shard_name(header.id, 0).text);
    tess_io_file file = {0};
    INSIST(tess_io_open(NULL, path, &file) == TESS_OK);
    const size_t size = (size_t)file.bytes;
    uint8_t *images = malloc(2 * size);
    INSIST(images && tess_io_read(&file, images, file.bytes, 0) == TESS_OK);
    tess_io_close(&file);
    tamper(memcpy(images + size, images, size), (int64_t)size, data + 1,
           (bytes - 1) / sizeof(edit));
    put(path, images + size, size);
    const bool whole = read_everything(which ? "sharded" : "full");
    put(path, images, size);
    free(images);
    return whole;
}

const fuzz_target fuzz_targets[] = {{"text", text},
                                    {"plan", plan_file},
                                    {"rule", rule},
                                    {"lzf", lzf},
                                    {"pickle", pickle},
                                    {"zip", zip},
                                    {"torch_object", torch_object},
                                    {"dcp_metadata", dcp_metadata},
                                    {"dcp_subclassed", dcp_subclassed},
                                    {"torch_file", one_file},
                                    {"torch_index", torch_index},
                                    {"safetensors", one_file},
                                    {"shards", shards},
                                    {"index", index_file},
                                    {"native", native},
                                    {NULL, NULL}};
