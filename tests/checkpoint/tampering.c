/* Files that were damaged by chance, or crafted to pass the checksums. */
#include "checkpoint/native/checksum.h"
#include "checkpoint/native/manifest.h"
#include "tests/checkpoint/format.h"

#include <hdf5.h>
#include <stdio.h>
#include <unistd.h>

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

void no_damage_gives_wrong_values(void **state) {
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
    if (at >= (int64_t)sizeof header) header.structure_bytes = 0;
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
    for (size_t k = 0; k < TESS_COUNT_OF(words); k++) {
        craft(file, original, bytes, offsetof(tess_header, structure_bytes), words[k]);
        assert_int_equal(verify_all(path), words[k] ? TESS_ERR_CORRUPT : TESS_OK);
    }
    craft(file, original, bytes, offsetof(tess_header, version), 2);
    assert_error(verify_all(path), TESS_ERR_UNSUPPORTED, "format version 2");
    assert_true(write_file(file, original, bytes));
    test_free(original);
}

void crafted_files_get_a_message(void **state) {
    assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
    craft_each_word(target.text, path_in(target.text, "index.h5").text);
    craft_each_word(target.text, find_file(target.text, "shard-*0.h5").text);
    remove_tree(target.text);
    assert_ok(sample_write(target.text, TESS_FORMAT_FULL, 0));
    craft_each_word(target.text, target.text);
}

typedef enum hdf5_edit { ADD, DELETE, RENAME, SET_ATTRIBUTE, NOTHING } hdf5_edit;

static void edit_with_hdf5(const char *path, hdf5_edit edit) {
    const hid_t file = H5Fopen(path, H5F_ACC_RDWR, H5P_DEFAULT), scalar = H5Screate(H5S_SCALAR);
    const int64_t step = 5;
    hid_t made = H5I_INVALID_HID;
    if (edit == ADD) {
        made = H5Dcreate2(file, "model/new", H5T_STD_I64LE, scalar, H5P_DEFAULT, H5P_DEFAULT,
                          H5P_DEFAULT);
        assert_true(H5Dwrite(made, H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, &step) >= 0);
    } else if (edit == DELETE) {
        assert_true(H5Ldelete(file, "model/embed", H5P_DEFAULT) >= 0);
    } else if (edit == RENAME) {
        assert_true(H5Lmove(file, "model/embed", file, "model/e", H5P_DEFAULT, H5P_DEFAULT) >= 0);
    } else if (edit == SET_ATTRIBUTE) {
        made = H5Aopen(file, "step", H5P_DEFAULT);
        assert_true(H5Awrite(made, H5T_NATIVE_INT64, &step) >= 0);
    }
    assert_true(made < 0 || H5Idec_ref(made) >= 0);
    assert_true(H5Sclose(scalar) >= 0 && H5Fclose(file) >= 0);
}

static tess_status open_to_salvage(const char *path) {
    const tess_reader_opts opts = TESS_READER_OPTS(.skip_checksums = true);
    tess_reader *reader;
    const tess_status status = tess_reader_create(path, &opts, &reader);
    tess_reader_release(&reader);
    return status;
}

/* Newer HDF5 libraries cut a file to its superblock's end address when they open it for writing. */
static void assert_ends_where_hdf5_says(const char *path) {
    int64_t end = 0;
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    assert_int_equal(fseek(file, sizeof(tess_header) + 28, SEEK_SET), 0);
    assert_int_equal(fread(&end, sizeof end, 1, file), 1);
    assert_int_equal(fseek(file, 0, SEEK_END), 0);
    assert_int_equal(ftell(file), end);
    fclose(file);
}

void changes_by_other_programs_are_refused(void **state) {
    for (tess_format format = TESS_FORMAT_SHARDED; format <= TESS_FORMAT_FULL; format++) {
        const path_text file =
            format == TESS_FORMAT_FULL ? target : path_in(target.text, "index.h5");
        for (hdf5_edit edit = ADD; edit <= NOTHING; edit++) {
            remove_tree(target.text);
            assert_ok(sample_write(target.text, format, 0));
            assert_ends_where_hdf5_says(file.text);
            edit_with_hdf5(file.text, edit);
            if (edit == NOTHING) break;
            assert_error(sample_check(target.text, 0), TESS_ERR_CORRUPT, "another program");
            if (edit == ADD) assert_int_equal(open_to_salvage(target.text), TESS_ERR_CORRUPT);
        }
        assert_ok(sample_check(target.text, 0));
        assert_true(flip_bit(file.text, sizeof(tess_header) + 100));
        assert_error(sample_check(target.text, 0), TESS_ERR_CORRUPT, "structure is damaged");
        assert_ok(open_to_salvage(target.text));
    }
}
