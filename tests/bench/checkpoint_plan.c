/* Times the planning of a save and a load of Llama 3 70B with Adam's state, on simulated ranks and
 * without payload; checkpoint.py runs it.
 *
 *     bench_checkpoint_plan PATH [--dp 128 --tp 8 --load-dp 256 --load-tp 4]
 *
 * A save's time is that of its longest path without the network: one rank's offer, the merge of all
 * offers, one rank's file layout, and the durable index. Prints one JSON object. */
#include "checkpoint/distributed/load/load.h"
#include "checkpoint/distributed/save/plan.h"
#include "checkpoint/native/folder.h"
#include "checkpoint/native/skeleton.h"
#include "tests/bench/checkpoint_model.h"
#include "tests/bench/timing.h"

#include <unistd.h>

static const llama_shape model = {8192, 28672, 80, 1024, 128256};

/* A state dict without a context or memory, which can take any rank's boxes. */
typedef struct simulated {
    tess_state_dict dict;
    state_entry *entries;
    tess_state_tensor *tensors;
    tess_piece *pieces;
} simulated;

static void simulate(simulated *s) {
    const int64_t count = state_entry_count(&model);
    *s = (simulated){.dict.tensor_count = (size_t)count};
    must(TESS_NEW(s->entries, count));
    must(TESS_NEW(s->tensors, count));
    must(TESS_NEW(s->pieces, count));
    must(TESS_NEW(s->dict.tensors, count));
    for (int64_t t = 0; t < count; t++) {
        const state_entry *entry = &s->entries[t];
        s->entries[t] = state_entry_at(&model, t);
        s->tensors[t] = (tess_state_tensor){
            s->entries[t].name, {entry->layout.shape, entry->dtype, .pieces = &s->pieces[t]}};
        s->dict.tensors[t] = &s->tensors[t];
    }
}

static void become(simulated *s, const tess_shape *mesh, int64_t rank) {
    const int64_t coordinate[] = {rank / mesh->dims[1], rank % mesh->dims[1]};
    for (size_t t = 0; t < s->dict.tensor_count; t++) {
        int32_t count;
        must(tess_layout_shard(&s->entries[t].layout, mesh, coordinate, NULL, &s->pieces[t].box,
                               &count));
        s->tensors[t].tensor.piece_count = count;
    }
}

/* Returns the seconds of the slowest offer and the merge. */
static double plan_save(simulated *s, const tess_shape *mesh, tess_manifest *manifest,
                        int64_t *gathered_bytes) {
    const int32_t ranks = (int32_t)tess_shape_numel(mesh);
    tess_bytes messages = {0};
    size_t *offsets;
    uint64_t *digests;
    must(TESS_NEW(offsets, ranks + 1));
    must(TESS_NEW(digests, ranks));
    double slowest = 0;
    for (int32_t rank = 0; rank < ranks; rank++) {
        become(s, mesh, rank);
        const double start = tess_clock_seconds();
        tess_offer offer;
        must(tess_offer_make(&s->dict, rank, &offer));
        digests[rank] = tess_offer_digest(&offer);
        must(tess_offer_pack(&offer, tess_offer_representative(digests, rank) == rank, &messages));
        tess_offer_free(&offer);
        offsets[rank + 1] = (size_t)messages.count;
        const double seconds = tess_clock_seconds() - start;
        if (seconds > slowest) slowest = seconds;
    }
    const double start = tess_clock_seconds();
    tess_catalog catalog = {0};
    must(tess_catalog_set_mesh(&catalog, mesh, NULL));
    must(
        tess_plan_save(&(tess_offers){messages.data, offsets, digests, ranks}, &catalog, manifest));
    const double seconds = slowest + tess_clock_seconds() - start;
    *gathered_bytes = messages.count;
    tess_catalog_clear(&catalog);
    tess_bytes_free(&messages);
    free(offsets);
    free(digests);
    return seconds;
}

/* Makes a rank's file with a hole for its payload. Returns the seconds that its layout took. */
static double make_hollow_shard(const char *path, const tess_manifest *manifest, int64_t rank) {
    const double start = tess_clock_seconds();
    tess_contents contents;
    tess_skeleton skeleton;
    must(tess_manifest_contents(manifest, rank, INT64_MAX / 2, &contents));
    must(tess_skeleton_shard(manifest, rank, &contents, &skeleton));
    const double seconds = tess_clock_seconds() - start;
    tess_io_file file;
    must(tess_io_open_output(path, tess_shard_name(manifest->id, rank).text, true, &file));
    must(tess_io_write(&file, skeleton.image, skeleton.image_bytes, 0));
    if (ftruncate(file.fd, skeleton.header.file_bytes) != 0)
        must(tess_io_errno("extend", file.path));
    tess_io_close(&file);
    tess_skeleton_free(&skeleton);
    free(contents.places);
    return seconds;
}

static double write_files(const char *path, const tess_manifest *manifest, int64_t *index_bytes) {
    tess_folder folder;
    double start = tess_clock_seconds();
    must(tess_folder_begin(path, manifest->id, false, &folder));
    double seconds = tess_clock_seconds() - start + make_hollow_shard(path, manifest, 0);
    for (int64_t rank = 1; rank < manifest->rank_count; rank++)
        make_hollow_shard(path, manifest, rank);

    start = tess_clock_seconds();
    tess_skeleton index;
    const bool small = tess_manifest_box_count(manifest) <= TESS_DEFAULT_MAX_VIRTUAL_BOXES;
    must(tess_skeleton_index(manifest, small, &index));
    must(tess_skeleton_write_index(&index, manifest, folder.index));
    must(tess_folder_publish(&folder, manifest));
    seconds += tess_clock_seconds() - start;
    *index_bytes = index.header.file_bytes;
    tess_skeleton_free(&index);
    tess_folder_close(&folder, true);
    return seconds;
}

/* All that a rank does before it reads payload: the index, the names, the boxes, the files. */
static double plan_load(simulated *s, const tess_shape *mesh, const char *path) {
    const int32_t ranks = (int32_t)tess_shape_numel(mesh);
    become(s, mesh, ranks / 3);
    const double start = tess_clock_seconds();
    tess_load load = {.state = &s->dict, .path = path, .rank = ranks / 3, .rank_count = ranks};
    must(tess_load_match(&load));
    must(tess_load_check_files(&load));
    const double seconds = tess_clock_seconds() - start;
    if (load.problems.count > 0) must(tess_error_set(TESS_ERR_MISMATCH, "names did not match"));
    tess_load_close(&load);
    return seconds;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: %s PATH [options]\n", argv[0]);
        return 2;
    }
    const char *path = argv[1];
    tess_shape saving = TESS_SHAPE(128, 8), loading = TESS_SHAPE(256, 4);
    const option options[] = {{"--dp", &saving.dims[0], 4096},
                              {"--tp", &saving.dims[1], 64},
                              {"--load-dp", &loading.dims[0], 4096},
                              {"--load-tp", &loading.dims[1], 64}};
    argv[1] = argv[0];
    parse_options(argc - 1, argv + 1, options, TESS_COUNT_OF(options));

    simulated s;
    tess_manifest manifest;
    int64_t gathered_bytes, index_bytes;
    simulate(&s);
    double save_seconds = plan_save(&s, &saving, &manifest, &gathered_bytes);
    save_seconds += write_files(path, &manifest, &index_bytes);
    const double load_seconds = plan_load(&s, &loading, path);
    print_json(json_pack("{s[f] s[f] s[I] s[I] s[I] s[I] s[I]}", "plan_save", save_seconds,
                         "plan_load", load_seconds, "ranks", (json_int_t)manifest.rank_count,
                         "tensors", (json_int_t)s.dict.tensor_count, "boxes",
                         (json_int_t)tess_manifest_box_count(&manifest), "gathered_bytes",
                         (json_int_t)gathered_bytes, "index_bytes", (json_int_t)index_bytes));
    must(tess_folder_remove(path));
    tess_manifest_free(&manifest);
    free(s.dict.tensors);
    free(s.entries);
    free(s.tensors);
    free(s.pieces);
    return 0;
}
