/* Times saving and loading a Llama's weights and Adam moments; checkpoint.py runs it.
 *
 *     mpirun -n 4 bench_checkpoint write PATH --tp 2    raw writes, saves and background saves
 *     mpirun -n 3 bench_checkpoint read PATH            loads, which it then checks
 *
 * Prints one JSON object of lists of seconds. The default shape is the `large` model's. */
#include "checkpoint/native/folder.h"
#include "tests/bench/checkpoint_model.h"
#include "tests/bench/timing.h"

#include <fcntl.h>
#include <tessera/checkpoint.h>
#include <unistd.h>

typedef struct bench {
    tess_context *context;
    tess_mesh *mesh;
    tess_state_dict *state;
    tess_saver *saver;
    const char *path;
    int64_t stored_bytes; /* of the whole state, each element once */
    json_t *results;
} bench;

static void require(bool holds, const char *what) {
    if (!holds) must(tess_error_set(TESS_ERR_IO, "%s failed", what));
}

/* Fills this rank's shards from their global indices, or with `check` compares them. */
static void visit_values(const bench *b, uint32_t seed, bool check) {
    for (int64_t t = 0; t < tess_state_dict_count(b->state); t++) {
        const tess_sharded_tensor *tensor =
            tess_state_dict_find(b->state, tess_state_dict_name(b->state, t));
        if (tensor->piece_count == 0 || tensor->shape.ndim == 0) continue;
        const tess_box *box = &tensor->pieces[0].box;
        const int32_t last = box->ndim - 1;
        uint32_t *at = tensor->pieces[0].data, wrong = 0;
        for (int64_t row = 0; row < (last ? box->size[0] : 1); row++, at += box->size[last]) {
            const int64_t first =
                (last ? box->start[0] + row : 0) * tensor->shape.dims[last] + box->start[last] + t;
            for (int64_t i = 0; i < box->size[last]; i++) {
                const uint32_t value = (uint32_t)(first + i) * seed;
                if (check) wrong |= at[i] ^ value;
                if (!check) at[i] = value;
            }
        }
        require(!wrong, "the comparison of the loaded values");
    }
}

static void make_state(bench *b, const llama_shape *shape) {
    must(tess_state_dict_create(b->context, NULL, &b->state));
    for (int64_t i = 0; i < state_entry_count(shape); i++) {
        const state_entry entry = state_entry_at(shape, i);
        const size_t size = tess_dtype_bytes(entry.dtype);
        tess_piece piece;
        tess_shape local;
        int32_t count;
        must(tess_layout_shard(&entry.layout, tess_mesh_shape(b->mesh),
                               tess_mesh_coordinate(b->mesh), &local, &piece.box, &count));
        const size_t bytes = (size_t)tess_shape_numel(&local) * size;
        must(tess_memory_alloc(b->context, TESS_MEMORY_DEVICE, bytes, &piece.data));
        if (bytes) memset(piece.data, 0, bytes);
        const tess_sharded_tensor tensor = {entry.layout.shape, entry.dtype, .pieces = &piece,
                                            .piece_count = count};
        must(tess_state_dict_add_sharded(b->state, entry.name, &tensor));
        b->stored_bytes += tess_shape_numel(&entry.layout.shape) * (int64_t)size;
    }
}

static void barrier(const bench *b) {
    must(tess_group_agree(tess_mesh_group(b->mesh), TESS_OK));
}

static double timed(bench *b, void (*action)(bench *)) {
    barrier(b);
    const double start = tess_clock_seconds();
    action(b);
    barrier(b);
    return tess_clock_seconds() - start;
}

static tess_file_name raw_name(const bench *b) {
    return tess_shard_name(1, tess_context_rank(b->context));
}

/* What the disk can do: each rank's share of the bytes from one buffer, direct if possible. */
static void write_raw(bench *b) {
    enum { BLOCK_BYTES = 8 << 20 };
    const int64_t bytes = tess_round_up(b->stored_bytes / tess_context_size(b->context), 4096);
    char *memory;
    must(tess_memory_alloc(b->context, TESS_MEMORY_HOST, BLOCK_BYTES + 4096, (void **)&memory));
    uint32_t *block = (uint32_t *)(memory + -(uintptr_t)memory % 4096);
    for (uint32_t i = 0; i < BLOCK_BYTES / sizeof *block; i++) block[i] = i * 2654435761U;
    tess_io_file file;
    must(tess_io_open_output(b->path, raw_name(b).text, true, &file));
    must(tess_io_reserve(&file, bytes));
    for (int64_t at = 0; at < bytes; at += BLOCK_BYTES) {
        const int64_t step = tess_min(BLOCK_BYTES, bytes - at);
        const int fd = file.direct_fd >= 0 ? file.direct_fd : file.fd;
        require(pwrite(fd, block, (size_t)step, at) == step, "a raw write");
    }
    must(tess_io_finish(&file));
    tess_memory_free(b->context, memory);
}

static void save(bench *b) {
    must(tess_checkpoint_save(b->mesh, b->state, b->path, NULL));
}

static void start_save(bench *b) {
    must(tess_saver_start(b->saver, b->state, b->path, NULL));
}

static void load(bench *b) {
    must(tess_checkpoint_load(b->mesh, b->state, b->path, NULL, NULL));
}

/* Every write goes to an empty folder, on a disk that has caught up. */
static void clear_path(bench *b) {
    if (tess_context_rank(b->context) > 0) return;
    tess_folder_state found;
    must(tess_folder_examine(b->path, &found));
    require(found != TESS_FOLDER_FOREIGN, "PATH has other things in it, so clearing it");
    if (found != TESS_FOLDER_EMPTY) must(tess_folder_remove(b->path));
    must(tess_io_make_folders(b->path, NULL));
    const int fd = open(b->path, O_RDONLY);
    require(fd >= 0 && syncfs(fd) == 0 && close(fd) == 0, "syncfs");
}

static void record_list(const bench *b, const char *name, const double *seconds, int64_t count) {
    json_t *list = json_array();
    for (int64_t i = 0; i < count; i++) json_array_append_new(list, json_real(seconds[i]));
    json_object_set_new(b->results, name, list);
}

static void run_writes(bench *b, int64_t repeats) {
    static double raw[MOST_REPEATS], saves[MOST_REPEATS], stalls[MOST_REPEATS + 1];
    for (int64_t i = 0; i < repeats; i++) {
        clear_path(b);
        raw[i] = timed(b, write_raw);
        clear_path(b);
        saves[i] = timed(b, save);
    }
    must(tess_saver_create(b->mesh, &b->saver));
    for (int64_t i = 0; i <= repeats; i++) {
        clear_path(b);
        stalls[i] = timed(b, start_save);
        must(tess_saver_wait(b->saver));
    }
    tess_saver_release(&b->saver);
    record_list(b, "raw", raw, repeats);
    record_list(b, "save", saves, repeats);
    record_list(b, "first_stall", stalls, 1);
    record_list(b, "stall", stalls + 1, repeats);
}

static void run_reads(bench *b, int64_t repeats) {
    static double loads[MOST_REPEATS + 1];
    for (int64_t i = 0; i <= repeats; i++) loads[i] = timed(b, load);
    record_list(b, "first_load", loads, 1);
    record_list(b, "load", loads + 1, repeats);
}

int main(int argc, char **argv) {
    const bool writing = argc > 2 && strcmp(argv[1], "write") == 0;
    if (argc < 3 || (!writing && strcmp(argv[1], "read") != 0)) {
        fprintf(stderr, "usage: %s write|read PATH [options]\n", argv[0]);
        return 2;
    }
    bench b = {.path = argv[2]};
    llama_shape shape = {1024, 2816, 20, 256, 32000};
    int64_t tp = 1, repeats = 3;
    const int64_t most = 1 << 20;
    const option options[] = {{"--tp", &tp, most},
                              {"--repeats", &repeats, MOST_REPEATS},
                              {"--hidden", &shape.hidden, most},
                              {"--ffn", &shape.ffn, most},
                              {"--layers", &shape.layers, most},
                              {"--kv-rows", &shape.kv_rows, most},
                              {"--vocabulary", &shape.vocabulary, most}};
    argv[2] = argv[0];
    parse_options(argc - 2, argv + 2, options, TESS_COUNT_OF(options));

    must(tess_context_create(NULL, &b.context));
    must(tess_mesh_create(b.context, (tess_axis[]){{"dp", TESS_INFER}, {"tp", tp}}, 2, NULL,
                          &b.mesh));
    make_state(&b, &shape);
    const uint32_t seed = 2654435761U;
    b.results = json_object();
    if (writing) visit_values(&b, seed, false);
    (writing ? run_writes : run_reads)(&b, repeats);
    if (!writing) visit_values(&b, seed, true);
    json_object_set_new(b.results, "bytes", json_pack("[I]", (json_int_t)b.stored_bytes));
    tess_context_rank(b.context) == 0 ? print_json(b.results) : json_decref(b.results);

    tess_state_dict_release(&b.state);
    tess_mesh_release(&b.mesh);
    must(tess_context_destroy(&b.context));
    return 0;
}
