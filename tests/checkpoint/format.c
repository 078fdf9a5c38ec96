/* The format in one process: fixtures, partial reads, damaged and crafted files, and publishing.
 * With a folder as its argument it writes the sample there instead, for read_sample.py. */
#include "checkpoint/io/draft.h"
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/dense.h"
#include "checkpoint/native/folder.h"
#include "checkpoint/native/skeleton.h"
#include "tests/checkpoint/disk.h"
#include "tests/checkpoint/files.h"
#include "tests/checkpoint/sample.h"
#include "tests/support/offline.h"

#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <tessera/context.h>
#include <unistd.h>
#include <xxhash.h>

#define FIXTURES TESTS_DIR "/checkpoint/fixtures/"

static char folder[256];
static path_text target; /* in the folder */

static int make_folder(void **state) {
    const char *root = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/tessera-test-XXXXXX", root ? root : "/tmp");
    if (!mkdtemp(folder)) return -1;
    target = path_in(folder, "c");
    return 0;
}

static int remove_folder(void **state) {
    disk_stop();
    remove_tree(folder);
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

static void damage_is_noticed_or_harmless(const char *path, const char *file) {
    const int64_t bytes = file_bytes(file);
    int noticed = 0;
    for (int64_t at = 0; at < bytes; at += at < 80 ? 3 : 61) {
        assert_true(flip_bit(file, at));
        const tess_status status = sample_check(path, 0);
        if (status != TESS_OK && status != TESS_ERR_CORRUPT) fail_msg("%s", tess_error_message());
        noticed += status != TESS_OK;
        assert_true(flip_bit(file, at));
    }
    assert_true(noticed > 50);
    for (int64_t left = bytes - 1; left > 0; left = left * 3 / 4) {
        assert_int_equal(truncate(file, left), 0);
        assert_int_equal(sample_check(path, 0), TESS_ERR_CORRUPT);
    }
}

static void no_damage_gives_wrong_values(void **state) {
    assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
    damage_is_noticed_or_harmless(target.text, path_in(target.text, "index.h5").text);
    assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
    damage_is_noticed_or_harmless(target.text, find_file(target.text, "shard-*0.h5").text);
    remove_tree(target.text);
    assert_ok(sample_write(target.text, TESS_FORMAT_FULL, 0));
    damage_is_noticed_or_harmless(target.text, target.text);
}

/* Writes a file with one word changed, and the checksums that would give that away put right. */
static void craft(const char *file, const char *original, int64_t bytes, int64_t at, int64_t word) {
    char *copy = memcpy(test_malloc((size_t)bytes), original, (size_t)bytes);
    memcpy(copy + at, &word, sizeof word);
    tess_header header;
    memcpy(&header, copy, sizeof header);
    for (int i = 0; header.kind != TESS_HEADER_SHARD && i < TESS_TABLE_COUNT; i++) {
        tess_region *region = &header.regions[i];
        if (region->offset < 0 || region->bytes < 0 || region->bytes > bytes - region->offset)
            continue;
        region->checksum = tess_checksum(copy + region->offset, region->bytes);
    }
    header.checksum = tess_checksum(&header, offsetof(tess_header, checksum));
    memcpy(copy, &header, sizeof header);
    assert_true(write_file(file, copy, bytes));
    test_free(copy);
}

static tess_status verify_all(const char *path) {
    tess_reader *reader;
    TESS_TRY(tess_reader_create(path, NULL, &reader));
    tess_status status = TESS_OK;
    const tess_stored_tensor *tensor;
    for (int64_t t = 0; status == TESS_OK && (tensor = tess_reader_tensor(reader, t)); t++) {
        status = tess_reader_verify(reader, tensor->name);
    }
    tess_reader_release(&reader);
    return status;
}

static void craft_each_word(const char *path, const char *file) {
    static const int64_t words[] = {-1, 0, 9, 1 << 20, INT64_C(1) << 40, INT64_MAX, INT64_MIN};
    const int64_t bytes = file_bytes(file);
    char *original = test_malloc((size_t)bytes);
    assert_true(read_file(file, original, bytes));
    tess_header header;
    memcpy(&header, original, sizeof header);
    int refused = 0;
    for (int i = -1; i < (header.kind == TESS_HEADER_SHARD ? 0 : TESS_TABLE_COUNT); i++) {
        /* The header, and each table's first rows. */
        const tess_region region = i < 0 ? (tess_region){16, 240} : header.regions[i];
        for (int64_t at = 0; at + 8 <= tess_min(region.bytes, 240); at += 8) {
            for (size_t k = 0; k < TESS_COUNT_OF(words); k++) {
                craft(file, original, bytes, region.offset + at, words[k]);
                const tess_status status = verify_all(path);
                if (status != TESS_OK && status != TESS_ERR_CORRUPT)
                    fail_msg("%s", tess_error_message());
                refused += status != TESS_OK;
            }
        }
    }
    assert_true(refused > 50);
    craft(file, original, bytes, offsetof(tess_header, version), 2);
    assert_error(verify_all(path), TESS_ERR_UNSUPPORTED, "format version 2");
    assert_true(write_file(file, original, bytes));
    test_free(original);
}

static void crafted_files_get_a_message(void **state) {
    assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
    craft_each_word(target.text, path_in(target.text, "index.h5").text);
    craft_each_word(target.text, find_file(target.text, "shard-*0.h5").text);
    remove_tree(target.text);
    assert_ok(sample_write(target.text, TESS_FORMAT_FULL, 0));
    craft_each_word(target.text, target.text);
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
    assert_ok(tess_manifest_read(&file, &header, &manifest));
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
    assert_ok(sample_check(target.text, 0));
    assert_int_equal(count_files(target.text, "*"), 5);
    assert_error(tess_file_add_virtual_datasets(FIXTURES "v1-full.h5", NULL), TESS_ERR_ARGUMENT,
                 "not the index");
}

static void names_cannot_leave_a_folder(void **state) {
    const char *names[] = {"", "/etc", "..", "../x", "a/../../x", "a//.."};
    tess_io_file file;
    for (size_t i = 0; i < TESS_COUNT_OF(names); i++) {
        assert_error(tess_io_open(folder, names[i], &file), TESS_ERR_CORRUPT, "leads outside");
    }
    assert_error(tess_io_open(folder, "..x/y..", &file), TESS_ERR_NOT_FOUND, "..x/y..");
}

/* Makes version `version` of what is at the target. */
typedef tess_status publisher(int version);

static tess_status publish_sharded(int version) {
    return sample_write(target.text, TESS_FORMAT_SHARDED, version);
}

static tess_status publish_full(int version) {
    return sample_write(target.text, TESS_FORMAT_FULL, version);
}

/* A whole folder in place of another, as the other formats publish. Version 0 only clears up. */
static tess_status publish_draft(int version) {
    tess_draft draft;
    tess_status status = tess_draft_begin(target.text, true, true, &draft);
    if (status == TESS_OK && version > 0) {
        status = sample_write(path_in(draft.temporary, "inner").text, TESS_FORMAT_FULL, version);
        if (status == TESS_OK) status = tess_draft_publish(&draft);
    }
    tess_draft_close(&draft);
    return status;
}

/* Returns whether the call came. */
static bool strike(publisher *publish, disk_plan plan) {
    if (plan.fault != DISK_KILLS) {
        disk_start(plan);
        const tess_status status = publish(2);
        const disk_record record = disk_stop();
        assert_true(!record.published_unsynced && (status != TESS_OK || !record.left_unsynced));
        assert_true((status == TESS_OK) == (!record.struck || record.struck_removal));
        return record.struck;
    }
    const pid_t child = fork();
    if (child == 0) {
        disk_start(plan);
        _exit(publish(2) != TESS_OK);
    }
    int result;
    assert_true(child > 0 && waitpid(child, &result, 0) == child);
    assert_true(WIFSIGNALED(result) ? WTERMSIG(result) == SIGKILL : WEXITSTATUS(result) == 0);
    return WIFSIGNALED(result);
}

static void strike_each_call(publisher *publish, disk_plan plan) {
    remove_tree(target.text);
    assert_ok(publish(1));
    for (plan.call = 0; strike(publish, plan); plan.call++) {
        if (publish == publish_draft && plan.plain) assert_ok(publish(0));
        const path_text path = publish == publish_draft ? path_in(target.text, "inner") : target;
        if (sample_check(path.text, 1) != TESS_OK) assert_ok(sample_check(path.text, 2));
        assert_ok(publish(1));
        assert_int_equal(count_files(folder, "*"), 1);
        assert_int_equal(count_files(path.text, "*"), publish == publish_sharded ? 5 : 0);
    }
    assert_true(plan.call > 10);
}

static void an_offline_writer_may_fail_or_die_at_any_call(void **state) {
    strike_each_call(publish_full, (disk_plan){DISK_FAILS_ONCE, .error = ENOSPC});
    strike_each_call(publish_full, (disk_plan){DISK_KILLS, .plain = true});
    strike_each_call(publish_sharded, (disk_plan){DISK_FAILS_ONCE, .error = EIO, .plain = true});
    strike_each_call(publish_draft, (disk_plan){DISK_KILLS});
    strike_each_call(publish_draft, (disk_plan){DISK_KILLS, .plain = true});
}

static void a_live_save_is_not_taken_for_a_leftover(void **state) {
    for (int plain = 0; plain < 2; plain++) {
        tess_folder live;
        disk_start((disk_plan){.plain = plain});
        assert_ok(tess_folder_begin(target.text, 7, true, &live));
        const path_text shard = path_in(target.text, tess_shard_name(7, 0).text);
        assert_true(write_file(shard.text, "x", 1));
        assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
        /* Without locks it cannot be told from one, but then it can no longer publish. */
        assert_int_equal(file_bytes(shard.text), plain ? -1 : 1);
        if (plain)
            assert_error(tess_folder_publish(&live, &(tess_manifest){7}), TESS_ERR_NOT_FOUND,
                         "publish");
        tess_folder_close(&live, true);
        assert_ok(sample_check(target.text, 0));
        assert_int_equal(count_files(target.text, "*"), 5);
    }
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
        FOLDER_TEST(any_box_reads_back),
        FOLDER_TEST(more_shards_than_open_files),
        FOLDER_TEST(a_partial_read_is_verified),
        FOLDER_TEST(no_damage_gives_wrong_values),
        FOLDER_TEST(crafted_files_get_a_message),
        FOLDER_TEST(boxes_that_overlap_are_refused),
        FOLDER_TEST(virtual_datasets_can_be_added_later),
        FOLDER_TEST(names_cannot_leave_a_folder),
        FOLDER_TEST(an_offline_writer_may_fail_or_die_at_any_call),
        FOLDER_TEST(a_live_save_is_not_taken_for_a_leftover),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
