/* The format in one process: fixtures, partial reads, damaged and crafted files, and publishing.
 * With a folder as its argument it writes the sample there instead, for read_format.py. */
#include "tests/checkpoint/format.h"
#include "checkpoint/format/format.h"
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/dense.h"
#include "checkpoint/native/folder.h"
#include "checkpoint/native/skeleton.h"

#include <stdio.h>
#include <sys/resource.h>
#include <tessera/context.h>
#include <unistd.h>
#include <xxhash.h>

#define FIXTURES TESTS_DIR "/checkpoint/fixtures/"

char test_folder[256];
path_text target;

static int make_folder(void **state) {
    const char *root = getenv("TMPDIR");
    snprintf(test_folder, sizeof test_folder, "%s/tessera-test-XXXXXX", root ? root : "/tmp");
    if (!mkdtemp(test_folder)) return -1;
    target = path_in(test_folder, "c");
    return 0;
}

static int remove_folder(void **state) {
    disk_stop();
    remove_tree(test_folder);
    return 0;
}

static void version_1_fixtures_open(void **state) {
    assert_ok(sample_check(FIXTURES "v1-sharded", 0));
    assert_ok(sample_check(FIXTURES "v1-full.h5", 0));
    assert_error(sample_check(FIXTURES "v1-full.h5", 1), TESS_ERR_MISMATCH, "model/embed");
    assert_error(sample_check(find_file(FIXTURES "v1-sharded", "shard-*").text, 0),
                 TESS_ERR_CORRUPT, "open its folder");
}

static void checksums_are_xxh3_at_every_width(void **state) {
    tess_checksum_function *variants[] = {tess_checksum_baseline, tess_checksum_avx2,
                                          tess_checksum_avx512};
    static char data[20001];
    uint64_t seed = 1, sums[40];
    for (size_t i = 0; i < sizeof data; i++) data[i] = (char)test_draw(&seed, 128);
    for (tess_cpu_isa isa = 0; isa <= tess_cpu_best_isa(); isa++) {
        for (int64_t block = 512; block <= 8192; block *= 2) {
            variants[isa](data + 1, 20000, block, sums);
            for (int64_t at = 0; at < 20000; at += block) {
                const size_t bytes = (size_t)tess_min(block, 20000 - at);
                assert_true(sums[at / block] == XXH3_64bits(data + 1 + at, bytes));
            }
        }
    }
}

/* Writes a tensor whose elements are their own indices, in runs of random lengths. */
static void write_counter(tess_format format, tess_shape mesh, const tess_layout *layout) {
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = format, .mesh = mesh);
    const int64_t numel = tess_shape_numel(&layout->shape);
    int32_t *data = test_malloc((size_t)numel * sizeof *data);
    for (int32_t i = 0; i < numel; i++) data[i] = i;
    tess_writer *writer;
    remove_tree(target.text);
    assert_ok(tess_writer_create(target.text, &opts, &writer));
    assert_ok(tess_writer_add_tensor(writer, "w", TESS_I32, layout));
    assert_ok(tess_writer_begin(writer));
    uint64_t seed = 3;
    for (int64_t at = 0, run; at < numel; at += run) {
        run = tess_min(numel - at, 1 + test_draw(&seed, test_draw(&seed, 2) ? 100 : numel / 3));
        assert_ok(tess_writer_append(writer, "w", data + at, run));
    }
    assert_ok(tess_writer_publish(writer));
    tess_writer_release(&writer);
    test_free(data);
}

static void read_random_box(tess_reader *reader, const tess_shape *shape, uint64_t *seed) {
    tess_box box = {.ndim = 3};
    for (int d = 0; d < 3; d++) {
        const int64_t style = test_draw(seed, 4); /* whole, single, or twice as often any */
        box.start[d] = style ? test_draw(seed, shape->dims[d]) : 0;
        box.size[d] = style == 1 ? 1 : shape->dims[d] - box.start[d];
        if (style > 1) box.size[d] = 1 + test_draw(seed, box.size[d]);
    }
    box = tess_dense_box(&box);
    const int64_t numel = tess_box_numel(&box), spacing = test_draw(seed, 4) ? 1 : 2;
    for (int d = 0; d < 3; d++) box.stride[d] *= spacing;
    const bool wide = test_draw(seed, 4) == 0;
    void *data = test_calloc((size_t)(numel * spacing), wide ? 8 : 4);
    assert_ok(
        tess_reader_read(reader, "w", wide ? TESS_I64 : TESS_I32, &(tess_piece){data, box}, 1));
    int64_t wrong = 0, at = 0;
    for (int64_t row = 0; row < box.size[0] * box.size[1]; row++) {
        const int64_t i = box.start[0] + row / box.size[1], j = box.start[1] + row % box.size[1];
        for (int64_t k = box.start[2]; k < box.start[2] + box.size[2]; k++, at += spacing) {
            const int64_t found = wide ? ((int64_t *)data)[at] : ((int32_t *)data)[at];
            wrong += found != (i * shape->dims[1] + j) * shape->dims[2] + k;
        }
    }
    test_free(data);
    assert_int_equal(wrong, 0);
}

static void any_box_reads_back(void **state) {
    const tess_shape shapes[] = {TESS_SHAPE(3, 4, 30011), TESS_SHAPE(61, 37, 131)};
    uint64_t seed = 2;
    for (int i = 0; i < 6; i++) {
        const tess_layout layout = {shapes[i % 2], {TESS_SHARD(i / 2), TESS_SHARD(2 * (i % 2))}};
        write_counter(i < 2 ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED, (tess_shape)TESS_SHAPE(2, 3),
                      &layout);
        tess_reader *reader;
        assert_ok(tess_reader_create(target.text, NULL, &reader));
        for (int k = 0; k < 80; k++) read_random_box(reader, &layout.shape, &seed);
        tess_reader_release(&reader);
    }
}

static void more_shards_than_open_files(void **state) {
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){160, usual.rlim_max}), 0);
    const tess_layout layout = {TESS_SHAPE(2, 2, 400), {TESS_SHARD(2)}};
    write_counter(TESS_FORMAT_SHARDED, (tess_shape)TESS_SHAPE(200), &layout);
    tess_reader *reader;
    assert_ok(tess_reader_create(target.text, NULL, &reader));
    uint64_t seed = 4;
    for (int k = 0; k < 20; k++) read_random_box(reader, &layout.shape, &seed);
    assert_ok(tess_reader_verify(reader, "w"));
    tess_reader_release(&reader);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
}

static void each_shard_is_opened_once(void **state) {
    enum { SHARDS = 200, TENSORS = 8, PARTS = 5 };
    static const int32_t zeros[SHARDS];
    const tess_writer_opts opts = TESS_WRITER_OPTS(.mesh = TESS_SHAPE(SHARDS));
    const tess_layout layout = {TESS_SHAPE(SHARDS), {TESS_SHARD(0)}};
    tess_writer *writer;
    assert_ok(tess_writer_create(target.text, &opts, &writer));
    for (char name[] = "a"; *name < 'a' + TENSORS; ++*name) {
        assert_ok(tess_writer_add_tensor(writer, name, TESS_I32, &layout));
    }
    assert_ok(tess_writer_begin(writer));
    for (char name[] = "a"; *name < 'a' + TENSORS; ++*name) {
        assert_ok(tess_writer_append(writer, name, zeros, SHARDS));
    }
    assert_ok(tess_writer_publish(writer));
    tess_writer_release(&writer);

    for (int32_t parts = 1; parts <= PARTS; parts += PARTS - 1) {
        int64_t bytes = 0;
        disk_stop();
        for (int32_t part = 0; part < parts; part++) {
            tess_reader *reader;
            assert_ok(tess_reader_create(target.text, NULL, &reader));
            assert_ok(tess_reader_check_part(reader, true, part, parts));
            bytes += tess_reader_bytes_read(reader);
            tess_reader_release(&reader);
        }
        assert_in_range(disk_stop().opens, SHARDS, SHARDS + parts - 1);
        assert_int_equal(bytes, SHARDS * TENSORS * (sizeof *zeros + sizeof(uint64_t)));
    }
}

static void a_partial_read_is_verified(void **state) {
    write_counter(TESS_FORMAT_FULL, (tess_shape){0}, &(tess_layout){TESS_SHAPE(64, 1024)});
    assert_true(flip_payload_bit(target.text));
    tess_reader *reader;
    int32_t one;
    assert_ok(tess_reader_create(target.text, NULL, &reader));
    assert_ok(tess_reader_read_range(reader, "w", TESS_I32, 65536 - 129, 1, &one));
    assert_int_equal(tess_reader_bytes_read(reader), 512 + 8);
    assert_error(tess_reader_read_range(reader, "w", TESS_I32, 65536 - 128, 1, &one),
                 TESS_ERR_CORRUPT, "fails its checksum");
    tess_reader_release(&reader);
}

/* Changes the manifest of the checkpoint at `path`, and writes it back without virtual datasets. */
static void rewrite_index(const char *path, void (*change)(tess_manifest *)) {
    const path_text index = path_in(path, "index.h5");
    tess_io_file file;
    tess_header header;
    tess_manifest manifest;
    tess_skeleton skeleton;
    bool ours;
    assert_ok(tess_io_open(NULL, index.text, &file));
    assert_ok(tess_header_read(&file, &header, &ours));
    assert_ok(tess_manifest_read(&file, &header, false, &manifest));
    tess_io_close(&file);
    if (change) change(&manifest);
    assert_ok(tess_skeleton_index(&manifest, false, &skeleton));
    assert_int_equal(truncate(index.text, 0), 0);
    assert_ok(tess_skeleton_write_index(&skeleton, &manifest, index.text));
    tess_skeleton_free(&skeleton);
    tess_manifest_free(&manifest);
}

static void shift_second_box(tess_manifest *manifest) {
    int64_t *words = tess_manifest_row(manifest, TESS_TABLE_BOXES, 6);
    words[3]--;
}

static void boxes_that_overlap_are_refused(void **state) {
    assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
    rewrite_index(target.text, shift_second_box);
    assert_error(sample_check(target.text, 0), TESS_ERR_CORRUPT, "overlap and leave a gap");
}

static void virtual_datasets_can_be_added_later(void **state) {
    const path_text index = path_in(target.text, "index.h5");
    assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
    const int64_t with = file_bytes(index.text);
    rewrite_index(target.text, NULL);
    assert_true(file_bytes(index.text) < with);
    assert_ok(sample_check(target.text, 0));
    for (int again = 0; again < 2; again++) {
        bool added;
        assert_ok(tess_file_add_virtual_datasets(target.text, &added));
        assert_true(added == !again && file_bytes(index.text) == with);
    }
    assert_hdf5_reads_sample(index.text);
    assert_int_equal(count_files(target.text, "*"), 5);
    assert_error(tess_file_add_virtual_datasets(FIXTURES "v1-full.h5", NULL), TESS_ERR_ARGUMENT,
                 "not the index");
}

/* Makes a rank's file with a hole for its payload, but for a first element that is its rank. */
static void write_hollow_shard(const tess_manifest *manifest, int32_t rank) {
    tess_contents contents;
    tess_skeleton skeleton;
    tess_io_file file;
    assert_ok(tess_manifest_contents(manifest, rank, INT64_MAX, &contents));
    assert_ok(tess_skeleton_shard(manifest, rank, &contents, &skeleton));
    assert_true(skeleton.image_bytes < 1 << 16);
    assert_ok(
        tess_io_open_output(target.text, tess_shard_name(manifest->id, rank).text, true, &file));
    assert_ok(tess_skeleton_write(&skeleton, NULL, &file));
    assert_ok(tess_io_write(&file, &rank, sizeof rank, skeleton.header.regions[TESS_I32].offset));
    tess_io_close(&file);
    tess_skeleton_free(&skeleton);
    free(contents.places);
}

static void indices_may_pass_two_to_the_31st(void **state) {
    const tess_layout layout = {TESS_SHAPE(19345706, 128), {TESS_SHARD(0)}};
    const tess_shape mesh = TESS_SHAPE(8);
    tess_catalog catalog = {0};
    tess_manifest manifest;
    tess_stored_box boxes[8];
    for (int64_t rank = 0; rank < 8; rank++) {
        boxes[rank].rank = rank;
        assert_ok(tess_layout_shard(&layout, &mesh, &rank, NULL, &boxes[rank].box, NULL));
    }
    assert_ok(tess_catalog_set_mesh(&catalog, &mesh, NULL));
    assert_ok(tess_catalog_add_tensor(&catalog, "w", TESS_I32, &layout.shape));
    assert_ok(tess_manifest_describe(&manifest, &catalog));
    assert_ok(tess_manifest_add_tiling(&manifest, &catalog.tensors[0], boxes, 8));

    tess_folder save;
    tess_skeleton index;
    disk_start((disk_plan){.plain = true}); /* which reserves no space */
    assert_ok(tess_folder_begin(target.text, manifest.id, false, &save));
    for (int32_t rank = 0; rank < 8; rank++) write_hollow_shard(&manifest, rank);
    assert_ok(tess_skeleton_index(&manifest, true, &index));
    assert_ok(tess_skeleton_write_index(&index, &manifest, save.index));
    assert_ok(tess_folder_publish(&save, &manifest));
    tess_folder_close(&save, true);
    tess_skeleton_free(&index);
    tess_manifest_free(&manifest);
    tess_catalog_clear(&catalog);

    tess_reader *reader;
    int32_t found[3];
    const tess_reader_opts opts = TESS_READER_OPTS(.skip_checksums = true);
    assert_ok(tess_reader_create(target.text, &opts, &reader));
    assert_ok(tess_reader_read_range(reader, "w", TESS_I32, 2166719744 - 1, 3, found));
    assert_true(found[0] == 0 && found[1] == 7 && found[2] == 0);
    tess_reader_release(&reader);
}

static void names_cannot_leave_a_folder(void **state) {
    const char *names[] = {"", "/etc", "..", "../x", "a/../../x", "a//.."};
    tess_io_file file;
    for (size_t i = 0; i < TESS_COUNT_OF(names); i++) {
        assert_error(tess_io_open(test_folder, names[i], &file), TESS_ERR_CORRUPT, "leads outside");
    }
    assert_error(tess_io_open(test_folder, "..x/y..", &file), TESS_ERR_NOT_FOUND, "..x/y..");
}

static int write_samples(const char *path) {
    const path_text later = path_in(path, "indexed-later");
    assert_ok(sample_write(path_in(path, "v1-sharded").text, TESS_FORMAT_SHARDED, 0));
    assert_ok(sample_write(path_in(path, "v1-full.h5").text, TESS_FORMAT_FULL, 0));
    assert_ok(sample_write(later.text, TESS_FORMAT_SHARDED, 0));
    rewrite_index(later.text, NULL);
    assert_ok(tess_file_add_virtual_datasets(later.text, NULL));
    return 0;
}

#define FOLDER_TEST(function) cmocka_unit_test_setup_teardown(function, make_folder, remove_folder)

int main(int argc, char **argv) {
    if (argc == 2) return write_samples(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_1_fixtures_open),
        cmocka_unit_test(checksums_are_xxh3_at_every_width),
        FOLDER_TEST(hdf5_reads_every_tensor),
        FOLDER_TEST(any_box_reads_back),
        FOLDER_TEST(more_shards_than_open_files),
        FOLDER_TEST(each_shard_is_opened_once),
        FOLDER_TEST(a_partial_read_is_verified),
        FOLDER_TEST(no_damage_gives_wrong_values),
        FOLDER_TEST(crafted_files_get_a_message),
        FOLDER_TEST(changes_by_other_programs_are_refused),
        FOLDER_TEST(boxes_that_overlap_are_refused),
        FOLDER_TEST(virtual_datasets_can_be_added_later),
        FOLDER_TEST(indices_may_pass_two_to_the_31st),
        FOLDER_TEST(names_cannot_leave_a_folder),
        FOLDER_TEST(an_offline_writer_may_fail_or_die_at_any_call),
        FOLDER_TEST(a_live_save_is_not_taken_for_a_leftover),
        FOLDER_TEST(skip_sync_publishes_without_syncing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
