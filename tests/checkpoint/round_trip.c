/* What is saved comes back, on any mesh. */
#include "tests/checkpoint/suite.h"
#include "tests/support/offline.h"

#include <stdio.h>

/* The nth way, going round, to arrange all ranks on two axes. */
static tess_mesh *nth_mesh(int n) {
    int64_t dp = 0;
    for (int found = 0; found <= n; found += test_size() % dp == 0) dp = dp % test_size() + 1;
    return test_mesh(dp, test_size() / dp);
}

static void draw_placements(uint64_t *seed, tess_layout *layout) {
    for (int axis = 0; axis < 2; axis++) {
        const int32_t dim = (int32_t)test_draw(seed, layout->shape.ndim + 1);
        const int32_t order = (int32_t)test_draw(seed, 2);
        layout->placements[axis] = dim < layout->shape.ndim
                                       ? (tess_placement)TESS_SHARD_ORDERED(dim, order)
                                       : (tess_placement)TESS_REPLICATE;
    }
}

void any_layout_loads_as_any_other(void **state) {
    enum { TENSORS = 30 };
    uint64_t seed = 1;
    for (int round = 0; round < 6; round++) {
        const tess_format format = round % 2 ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED;
        tess_mesh *before = nth_mesh(round / 2), *after = nth_mesh(round + 1);
        tess_state_dict *saved = new_dict(), *loaded = new_dict();
        shard shards[TENSORS];
        for (int t = 0; t < TENSORS; t++) {
            tess_layout layout = {.shape.ndim = test_draw(&seed, 5)};
            for (int d = 0; d < layout.shape.ndim; d++) {
                layout.shape.dims[d] = test_draw(&seed, layout.shape.ndim < 3 ? 90 : 9);
            }
            const tess_dtype dtype = (tess_dtype)(1 + test_draw(&seed, TESS_BOOL));
            char name[16];
            snprintf(name, sizeof name, "t%d", t);
            draw_placements(&seed, &layout);
            add_shard(saved, name, before, &layout, dtype, t + 1);
            draw_placements(&seed, &layout);
            shards[t] = add_shard(loaded, name, after, &layout, dtype, BLANK);
        }
        ALL_OK(tess_checkpoint_save(before, saved, path_for(format),
                                    SAVE_OPTS(.format = format, .check_replicas = true)));
        ALL_OK(tess_checkpoint_load(after, loaded, path_for(format), NULL, NULL));
        for (int t = 0; t < TENSORS; t++) {
            EXPECT_THAT(shard_holds(&shards[t], t + 1), "round %d, tensor %d", round, t);
        }
    }
}

void every_type_keeps_its_bits(void **state) {
    /* Every byte value in every position, so NaNs with payloads and subnormals too. */
    enum { BYTES = 2048 };
    uint8_t *bits = test_host(BYTES);
    for (int i = 0; i < BYTES; i++) bits[i] = (uint8_t)(i / 8);
    tess_mesh *mesh = test_mesh(test_size(), 1);
    FOR_EACH_FORMAT(format) {
        tess_state_dict *saved = new_dict(), *loaded = new_dict();
        uint8_t *copies = test_host((size_t)BYTES * TESS_BOOL);
        for (tess_dtype dtype = TESS_F32; dtype < TESS_BOOL; dtype++) {
            tess_tensor tensor = {bits, dtype, TESS_MEMORY_HOST,
                                  TESS_SHAPE(BYTES / (int64_t)tess_dtype_bytes(dtype))};
            const char *name = tess_dtype_name(dtype);
            EXPECT_OK(tess_state_dict_add_tensor(saved, name, &tensor, TESS_SCOPE_REPLICATED));
            tensor.data = copies + BYTES * dtype;
            EXPECT_OK(tess_state_dict_add_tensor(loaded, name, &tensor, TESS_SCOPE_REPLICATED));
        }
        ALL_OK(tess_checkpoint_save(mesh, saved, path_for(format), SAVE_OPTS(.format = format)));
        ALL_OK(tess_checkpoint_load(mesh, loaded, path_for(format), NULL, NULL));
        for (tess_dtype dtype = TESS_F32; dtype < TESS_BOOL; dtype++) {
            EXPECT(memcmp(copies + BYTES * dtype, bits, BYTES) == 0);
        }
    }
}

void floats_load_as_any_float(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const tess_layout rows = {TESS_SHAPE(9, 70), {TESS_SHARD(0)}};
    const tess_layout columns = {TESS_SHAPE(9, 70), {TESS_SHARD(1)}}, scalar = {0};
    tess_state_dict *saved = new_dict();
    for (tess_dtype from = TESS_F32; from <= TESS_F8_E5M2; from++) {
        add_shard(saved, tess_dtype_name(from), mesh, &rows, from, 3);
    }
    add_shard(saved, "step", mesh, &scalar, TESS_F32, 4);
    ALL_OK(tess_checkpoint_save(mesh, saved, test_path("c"), NULL));
    for (tess_dtype to = TESS_F32; to <= TESS_F8_E5M2; to++) {
        tess_state_dict *loaded = new_dict();
        shard shards[TESS_F8_E5M2 + 1];
        for (tess_dtype from = TESS_F32; from <= TESS_F8_E5M2; from++) {
            shards[from] = add_shard(loaded, tess_dtype_name(from), mesh, &columns, to, BLANK);
        }
        const shard step = add_shard(loaded, "step", mesh, &scalar, TESS_I64, BLANK);
        ALL_OK(tess_checkpoint_load(mesh, loaded, test_path("c"), NULL, NULL));
        EXPECT(shard_holds(&step, 4));
        for (tess_dtype from = TESS_F32; from <= TESS_F8_E5M2; from++) {
            EXPECT(shard_holds_via(&shards[from], 3, from));
        }
    }
}

void empty_shards_load_on_fewer_ranks(void **state) {
    NEED_RANKS(4);
    const tess_layout six = {TESS_SHAPE(6), {TESS_SHARD(0)}};
    const tess_layout two = {TESS_SHAPE(2), {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(0)}};
    tess_mesh *square = test_mesh(2, 2);
    tess_state_dict *saved = new_dict();
    EXPECT(add_shard(saved, "six", test_mesh(4, 1), &six, TESS_F32, 1).bytes ==
           (test_rank() < 3 ? 8 : 0));
    add_shard(saved, "two", square, &two, TESS_F32, 2);
    FOR_EACH_FORMAT(format) {
        const char *path = path_for(format);
        ALL_OK(tess_checkpoint_save(square, saved, path, SAVE_OPTS(.format = format)));
        for (int ranks = 4; ranks > 0; ranks--) {
            tess_mesh *mesh = first_ranks(ranks, 1);
            if (!mesh) continue;
            tess_state_dict *loaded = new_dict();
            const shard a = add_shard(loaded, "six", mesh, &six, TESS_F32, BLANK);
            const shard b = add_shard(loaded, "two", mesh, &two, TESS_F32, BLANK);
            EXPECT_OK(tess_checkpoint_load(mesh, loaded, path, NULL, NULL));
            EXPECT(shard_holds(&a, 1) && shard_holds(&b, 2));
        }
    }
    ALL_TRUE(count_files(path_for(TESS_FORMAT_SHARDED), "shard-*") == 3);
}

void fused_parts_and_shared_heads_are_stored_once(void **state) {
    const tess_part parts[] = {{"q", 24, 2, 2, false}, {"k", 4, 2, 2, true}, {"v", 4, 2, 2, true}};
    const tess_layout fused = {
        TESS_SHAPE(32, 5), {TESS_SHARD_ORDERED(0, 1), TESS_SHARD_PARTS}, parts, 3};
    for (int n = 0; n < 3; n++) {
        tess_mesh *before = nth_mesh(n), *after = nth_mesh(n + 1);
        tess_state_dict *saved = new_dict(), *loaded = new_dict();
        add_shard(saved, "model/qkv", before, &fused, TESS_F32, 5);
        const shard w = add_shard(loaded, "model/qkv", after, &fused, TESS_F32, BLANK);
        ALL_OK(
            tess_checkpoint_save(before, saved, test_path("c"), SAVE_OPTS(.check_replicas = true)));
        ALL_OK(tess_checkpoint_load(after, loaded, test_path("c"), NULL, NULL));
        EXPECT(shard_holds(&w, 5));

        tess_reader *reader;
        float k[20] = {0};
        ALL_OK(tess_reader_create(test_path("c"), NULL, &reader));
        EXPECT_OK(tess_reader_read_range(reader, "model/k", TESS_F32, 0, 20, k));
        EXPECT(k[0] == pattern_value(5, 24 * 5) && k[19] == pattern_value(5, 28 * 5 - 1));
        tess_reader_release(&reader);
        ALL_TRUE(true);
    }
}

/* This rank's even share of a tensor's elements, as a flat parameter has it. */
static shard add_flat(tess_state_dict *dict, const tess_shape *shape, bool transposed, int seed) {
    tess_box whole = tess_box_whole(shape), boxes[TESS_MAX_SLICE_BOXES];
    for (int64_t d = 0, stride = 1; transposed && d < shape->ndim; stride *= shape->dims[d++]) {
        whole.stride[d] = stride;
    }
    const int64_t numel = tess_shape_numel(shape), begin = numel * test_rank() / test_size();
    const int64_t end = numel * (test_rank() + 1) / test_size();
    const tess_sharded_tensor tensor = {.shape = *shape,
                                        .dtype = TESS_F32,
                                        .piece_count = tess_box_slice(&whole, begin, end, boxes)};
    return add_boxes(dict, "w", tensor, boxes, end - begin, seed);
}

void flat_slices_and_transposed_pieces_reshard(void **state) {
    const tess_shape shape = TESS_SHAPE(7, 11, 13);
    tess_mesh *mesh = test_mesh(test_size(), 1);
    FOR_EACH_FORMAT(format) {
        for (int transposed = 0; transposed < 2; transposed++) {
            tess_state_dict *saved = new_dict(), *loaded = new_dict();
            add_flat(saved, &shape, transposed, 6);
            const shard w = add_flat(loaded, &shape, !transposed, BLANK);
            ALL_OK(
                tess_checkpoint_save(mesh, saved, path_for(format), SAVE_OPTS(.format = format)));
            ALL_OK(tess_checkpoint_load(mesh, loaded, path_for(format), NULL, NULL));
            EXPECT(shard_holds(&w, 6));
        }
    }
}

/* Rows of this rank in a buffer with `gap` unused elements after each, holding their own indices.
 */
static uint32_t *add_counter(tess_state_dict *dict, int64_t rows, int64_t columns, int64_t gap,
                             void **device) {
    const int64_t first = rows * test_rank(), pitch = columns + gap;
    const size_t bytes = (size_t)(rows * pitch) * sizeof(uint32_t);
    uint32_t *host = test_host(bytes);
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t c = 0; c < columns; c++)
            host[r * pitch + c] = (uint32_t)((first + r) * columns + c);
    }
    *device = test_to_device(host, bytes);
    const tess_piece piece = {*device,
                              {2, .start = {first}, .size = {rows, columns}, .stride = {pitch, 1}}};
    const tess_sharded_tensor tensor = {TESS_SHAPE(rows * test_size(), columns), TESS_U32,
                                        .pieces = &piece, .piece_count = 1};
    EXPECT_OK(tess_state_dict_add_sharded(dict, "w", &tensor));
    return host;
}

void tensors_larger_than_the_staging_pass_through_it(void **state) {
    NEED_RANKS_THAT(ranks <= 2);
    const int64_t rows = 113, columns = 40001; /* over two slabs on each rank */
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_state_dict *dicts[] = {new_dict(), new_dict()};
    void *device[2];
    const uint32_t *host[] = {add_counter(dicts[0], rows, columns, 0, &device[0]),
                              add_counter(dicts[1], rows, columns, 3, &device[1])};
    FOR_EACH_FORMAT(format) {
        const int from = format == TESS_FORMAT_FULL, to = !from;
        const size_t bytes = (size_t)(rows * (columns + 3 * to)) * sizeof(uint32_t);
        ALL_OK(tess_op_fill(test_stream(), device[to], TESS_U8, (int64_t)bytes, 0));
        tess_stats before = TESS_STATS, after = TESS_STATS;
        tess_context_reset_peaks(test_context());
        tess_context_stats(test_context(), &before);
        ALL_OK(
            tess_checkpoint_save(mesh, dicts[from], path_for(format), SAVE_OPTS(.format = format)));
        ALL_OK(tess_checkpoint_load(mesh, dicts[to], path_for(format), NULL, NULL));
        tess_context_stats(test_context(), &after);
        EXPECT(after.host_peak_bytes - before.host_bytes <= 16 << 20);
        EXPECT(after.device_peak_bytes - before.device_bytes <= 8 << 20);
        EXPECT(memcmp(test_to_host(device[to], bytes), host[to], bytes) == 0);
    }
}

void ranks_may_hold_different_entries(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const tess_shape shape = TESS_SHAPE(5, 3);
    const tess_box whole = tess_box_whole(&shape);
    const tess_sharded_tensor alone = {shape, TESS_F32, .piece_count = 1};
    FOR_EACH_FORMAT(format) {
        /* Each stage of a pipeline saves its own layer and loads the next one's. */
        tess_state_dict *saved = new_dict(), *loaded = new_dict();
        const int next = (test_rank() + 1) % test_size();
        char name[24];
        snprintf(name, sizeof name, "layer%d", test_rank());
        add_boxes(saved, name, alone, &whole, 15, test_rank() + 1);
        snprintf(name, sizeof name, "layer%d", next);
        const shard layer = add_boxes(loaded, name, alone, &whole, 15, BLANK);
        /* Ranks that do not know of each other's copies, as on sub-meshes. */
        const tess_box half = {2, .start = {test_rank() % 2 ? 3 : 0},
                               .size = {test_rank() % 2 ? 2 : 3, 3}, .stride = {3, 1}};
        add_boxes(saved, "copied", alone, test_size() > 1 ? &half : &whole, 15, 9);
        const shard copied = add_matrix(loaded, "copied", mesh, 5, 3, 1, BLANK);

        ALL_OK(tess_checkpoint_save(mesh, saved, path_for(format),
                                    SAVE_OPTS(.format = format, .check_replicas = true)));
        ALL_OK(tess_checkpoint_load(mesh, loaded, path_for(format), NULL, NULL));
        EXPECT(shard_holds(&layer, next + 1) && shard_holds(&copied, 9));
    }
}

/* The bytes that this rank wrote; `total` receives those of all. */
static int64_t bytes_written(const char *path, int64_t *total) {
    tess_reader *reader;
    int64_t own = *total = 0;
    EXPECT_OK(tess_reader_create(path, NULL, &reader));
    const tess_stored_tensor *tensor;
    for (int64_t t = 0; (tensor = tess_reader_tensor(reader, t)); t++) {
        const tess_stored_box *boxes;
        int64_t count;
        EXPECT_OK(tess_reader_boxes(reader, tensor->name, &boxes, &count));
        for (int64_t i = 0; i < count; i++) {
            const int64_t bytes =
                tess_box_numel(&boxes[i].box) * (int64_t)tess_dtype_bytes(tensor->dtype);
            *total += bytes;
            own += boxes[i].rank == test_rank() ? bytes : 0;
        }
    }
    tess_reader_release(&reader);
    return own;
}

void replicas_are_written_once_by_all_ranks(void **state) {
    tess_mesh *mesh = nth_mesh(1);
    tess_state_dict *many = new_dict(), *one = new_dict();
    const tess_layout hybrid = {TESS_SHAPE(12, 5), {TESS_REPLICATE, TESS_SHARD(0)}};
    for (int t = 0; t < 24; t++) {
        char name[16];
        snprintf(name, sizeof name, "t%d", t);
        add_shard(many, name, mesh, &hybrid, TESS_F32, t + 1);
    }
    int64_t total;
    ALL_OK(tess_checkpoint_save(mesh, many, test_path("c"), NULL));
    EXPECT(bytes_written(test_path("c"), &total) * test_size() == 24 * 240);
    ALL_TRUE(total == 24 * 240);

    const int64_t rows = 3 * test_size(), columns = 50000;
    double *values = test_host((size_t)(rows * columns) * sizeof *values);
    for (int64_t r = 0; r < rows; r++) values[r * columns] = (double)r;
    const tess_tensor large = {values, TESS_F64, TESS_MEMORY_HOST, TESS_SHAPE(rows, columns)};
    EXPECT_OK(tess_state_dict_add_tensor(one, "large", &large, TESS_SCOPE_REPLICATED));
    ALL_OK(tess_checkpoint_save(mesh, one, test_path("c"), NULL));
    EXPECT(bytes_written(test_path("c"), &total) == 3 * columns * 8);
    for (int64_t r = 0; r < rows; r++) values[r * columns] = -1;
    ALL_OK(tess_checkpoint_load(mesh, one, test_path("c"), NULL, NULL));
    for (int64_t r = 0; r < rows; r++) EXPECT(values[r * columns] == (double)r);
}

void differing_replicas_are_detected(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const tess_save_opts *checked = SAVE_OPTS(.check_replicas = true);
    int32_t pair[2] = {0, 1};
    const tess_tensor tensor = {pair, TESS_I32, TESS_MEMORY_HOST, TESS_SHAPE(2)};
    tess_state_dict *dict = new_dict();
    EXPECT_OK(tess_state_dict_add_tensor(dict, "pair", &tensor, TESS_SCOPE_REPLICATED));
    for (int odd = 0; odd < test_size(); odd++) {
        pair[0] = test_rank() == odd;
        pair[1] = test_rank() != odd;
        ALL_ERROR(tess_checkpoint_save(mesh, dict, test_path("c"), checked), TESS_ERR_MISMATCH,
                  "replicas of tensor 'pair' differ");
    }
    ALL_TRUE(file_bytes(test_path("c")) < 0);

    pair[0] = pair[1] = 7;
    EXPECT_OK(tess_state_dict_set_int(dict, "step", test_rank() + 5, TESS_SCOPE_REPLICATED));
    ALL_ERROR(tess_checkpoint_save(mesh, dict, test_path("c"), checked), TESS_ERR_MISMATCH,
              "replicas of value 'step' differ");
    ALL_OK(tess_checkpoint_save(mesh, dict, test_path("c"), NULL));
    ALL_OK(tess_checkpoint_load(mesh, dict, test_path("c"), NULL, NULL));
    int64_t step = 0;
    EXPECT_OK(tess_state_dict_get_int(dict, "step", &step));
    EXPECT(step == 5);
}

void per_rank_state_returns_to_its_rank(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    FOR_EACH_FORMAT(format) {
        const char *path = path_for(format);
        int32_t pair[2] = {2 * test_rank(), 2 * test_rank() + 1};
        const tess_tensor tensor = {pair, TESS_I32, TESS_MEMORY_HOST, TESS_SHAPE(2)};
        tess_state_dict *dict = new_dict();
        EXPECT_OK(tess_state_dict_add_tensor(dict, "pair", &tensor, TESS_SCOPE_PER_RANK));
        EXPECT_OK(tess_state_dict_set_int(dict, "at", 10 + test_rank(), TESS_SCOPE_PER_RANK));
        ALL_OK(tess_checkpoint_save(mesh, dict, path,
                                    SAVE_OPTS(.format = format, .check_replicas = true)));
        int64_t at = pair[0] = pair[1] = -1;
        EXPECT_OK(tess_state_dict_set_int(dict, "at", at, TESS_SCOPE_PER_RANK));
        ALL_OK(tess_checkpoint_load(mesh, dict, path, NULL, NULL));
        EXPECT_OK(tess_state_dict_get_int(dict, "at", &at));
        EXPECT(at == 10 + test_rank() && pair[0] == 2 * test_rank() && pair[1] == pair[0] + 1);

        tess_mesh *fewer = first_ranks(test_size() - 1, 1);
        if (!fewer) continue;
        EXPECT_ERROR(tess_checkpoint_load(fewer, dict, path, NULL, NULL), TESS_ERR_MISMATCH,
                     "mismatched 'at' (stored for each of");
    }
}

void a_load_reads_only_its_share(void **state) {
    NEED_RANKS_THAT(ranks == 4 || ranks == 8);
    tess_mesh *one = first_ranks(1, 1), *mesh = test_mesh(test_size(), 1);
    tess_state_dict *saved = new_dict();
    if (one) add_matrix(saved, "w", one, 1024, 1024, 0, 1);
    FOR_EACH_FORMAT(format) {
        const char *path = path_for(format);
        ALL_OK(one ? tess_checkpoint_save(one, saved, path, SAVE_OPTS(.format = format)) : TESS_OK);
        for (int32_t dim = 0; dim < 2; dim++) {
            tess_state_dict *loaded = new_dict();
            const shard w = add_matrix(loaded, "w", mesh, 1024, 1024, dim, BLANK);
            tess_load_report *report;
            ALL_OK(tess_checkpoint_load(mesh, loaded, path, NULL, &report));
            double mib = (double)report->bytes_read / (1 << 20);
            tess_load_report_release(&report);
            ALL_OK(tess_group_host_all_reduce(tess_mesh_group(mesh), &mib, 1, TESS_SUM));
            EXPECT_THAT(mib > 4 && mib <= (dim ? 4.5 : 4.0625), "read %g MiB by dim %d", mib, dim);
            EXPECT(shard_holds(&w, 1));
        }
    }
}

void other_formats_load_into_shards(void **state) {
    const char *path = test_path("weights.safetensors");
    if (test_rank() == 0) {
        float values[70];
        for (int i = 0; i < 70; i++) values[i] = (float)pattern_value(2, i);
        tess_writer *writer;
        const tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_SAFETENSORS);
        EXPECT_OK(tess_writer_create(path, &opts, &writer));
        EXPECT_OK(
            tess_writer_add_tensor(writer, "model/w", TESS_F32, &(tess_layout){TESS_SHAPE(7, 10)}));
        EXPECT_OK(tess_writer_begin(writer));
        EXPECT_OK(tess_writer_append(writer, "model/w", values, 70));
        EXPECT_OK(tess_writer_publish(writer));
        tess_writer_release(&writer);
    }
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_state_dict *dict = new_dict();
    const shard w = add_matrix(dict, "model/w", mesh, 7, 10, 1, BLANK);
    ALL_OK(tess_checkpoint_load(mesh, dict, path, NULL, NULL));
    EXPECT(shard_holds(&w, 2));
}

void large_indexes_go_without_virtual_datasets(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *path = test_path("c");
    const int64_t limits[] = {0, test_size(), TESS_VIRTUAL_OFF, test_size() > 1 ? 1 : -1};
    for (int i = 0; i < 4; i++) {
        bool added = false;
        ALL_OK(save_version(mesh, path, i + 1, SAVE_OPTS(.max_virtual_boxes = limits[i])));
        ON_RANK_0(tess_file_add_virtual_datasets(path, &added) == TESS_OK && added == (i >= 2));
        ALL_TRUE(load_version(mesh, path) == i + 1);
    }
}

void background_saves_reuse_their_buffer(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_state_dict *dict = new_dict();
    const shard w = add_matrix(dict, "w", mesh, 24, 400, 0, BLANK);
    tess_saver *saver;
    ALL_OK(tess_saver_create(mesh, &saver));
    const char *paths[] = {NULL, test_path("a"), test_path("b.h5"), test_path("c")};
    int64_t allocations = 0;
    for (int version = 1; version <= 3; version++) {
        fill_shard(&w, version);
        EXPECT_OK(tess_state_dict_set_int(dict, "step", version, TESS_SCOPE_REPLICATED));
        tess_stats before = TESS_STATS, after = TESS_STATS;
        tess_context_stats(test_context(), &before);
        const tess_format format = version == 2 ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED;
        EXPECT_OK(tess_saver_start(saver, dict, paths[version], SAVE_OPTS(.format = format)));
        tess_context_stats(test_context(), &after);
        allocations += after.allocations - before.allocations;
    }
    fill_shard(&w, BLANK);
    for (bool done = false; !done;) ALL_OK(tess_saver_poll(saver, &done));
    EXPECT_OK(tess_saver_wait(saver));
    tess_saver_release(&saver);
    EXPECT(allocations == 1);
    for (int version = 1; version <= 3; version++)
        EXPECT(load_version(mesh, paths[version]) == version);
}
