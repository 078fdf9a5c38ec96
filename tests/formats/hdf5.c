#include "tests/formats/suite.h"

#include <hdf5.h>

static void reads_every_layout_that_h5py_writes(void **state) {
    tess_reader *reader = open_checkpoint(FIXTURE("plain.h5"));
    assert_int_equal(tess_reader_info(reader)->format, TESS_FORMAT_HDF5);
    assert_int_equal(tess_reader_info(reader)->skipped_count, 0);
    static const struct {
        const char *name;
        tess_dtype dtype;
    } grids[] = {
        {"contiguous", TESS_F32},    {"chunked", TESS_F32},       {"gzip", TESS_F32},
        {"half", TESS_F16},          {"mask", TESS_BOOL},         {"big_endian/f2", TESS_F16},
        {"big_endian/f4", TESS_F32}, {"big_endian/f8", TESS_F64}, {"big_endian/i2", TESS_I16},
        {"big_endian/u4", TESS_U32}, {"big_endian/i8", TESS_I64}};
    for (size_t i = 0; i < sizeof grids / sizeof *grids; i++) {
        assert_pattern(reader, grids[i].name, grids[i].dtype, "[9, 13]");
        assert_boxes_match_whole(reader, grids[i].name);
    }
    assert_pattern(reader, "lzf", TESS_F32, "[40, 50]");
    assert_pattern(reader, "scalar", TESS_I32, "[]");
    assert_pattern(reader, "empty", TESS_F32, "[0, 3]");
}

static void links_are_aliases_and_attributes_are_values(void **state) {
    tess_reader *reader = open_checkpoint(FIXTURE("plain.h5"));
    assert_string_equal(tess_reader_find(reader, "hard")->name, "contiguous");
    assert_string_equal(tess_reader_find(reader, "big_endian/soft")->name, "big_endian/f4");
    assert_int_equal(value_of(reader, "step", TESS_VALUE_INT)->integer, 12);
    assert_true(value_of(reader, "rate", TESS_VALUE_FLOAT)->real == 0.25);
    assert_string_equal(value_of(reader, "title", TESS_VALUE_STRING)->data, "naïve");
    assert_string_equal(value_of(reader, "sizes", TESS_VALUE_STRING)->data, "[3,4]");
    assert_string_equal(value_of(reader, "gzip/unit", TESS_VALUE_STRING)->data, "volt");
    assert_string_equal(value_of(reader, "note", TESS_VALUE_STRING)->data, "some text");
}

static void nothing_leads_out_of_the_file(void **state) {
    tess_reader *reader = open_checkpoint(FIXTURE("unreadable.h5"));
    assert_int_equal(tess_reader_info(reader)->tensor_count, 1);
    assert_pattern(reader, "fine", TESS_F32, "[9, 13]");
    const char *text = "";
    const tess_skipped_entry *entry;
    for (int64_t i = 0; (entry = tess_reader_skipped(reader, i)); i++) {
        assert_int_equal(entry->status, TESS_ERR_UNSUPPORTED);
        text = printed("%s%s: %s\n", text, entry->name, entry->reason);
    }
    assert_string_equal(text, "compound: it is not an array of plain numbers\n"
                              "external: its data is in other files\n"
                              "link: it is a link to another file\n"
                              "nine_dimensions: it has 9 dimensions; the limit is 8\n"
                              "virtual: its data is in other files\n");
}

/* Element i is i % 11. Without `chunk` the dataset is contiguous. */
static void add_large_dataset(hid_t file, const char *name, const hsize_t *chunk, bool compressed) {
    const hsize_t dims[] = {700, 900};
    int32_t *data = scratch_memory(sizeof(int32_t[700][900]));
    for (int32_t i = 0; i < 700 * 900; i++) data[i] = i % 11;
    const hid_t space = H5Screate_simple(2, dims, NULL), properties = H5Pcreate(H5P_DATASET_CREATE);
    if (chunk) H5Pset_chunk(properties, 2, chunk);
    if (compressed) H5Pset_deflate(properties, 1);
    const hid_t dataset =
        H5Dcreate2(file, name, H5T_STD_I32BE, space, H5P_DEFAULT, properties, H5P_DEFAULT);
    assert_true(H5Dwrite(dataset, H5T_NATIVE_INT32, H5S_ALL, H5S_ALL, H5P_DEFAULT, data) >= 0);
    H5Dclose(dataset);
    H5Pclose(properties);
    H5Sclose(space);
}

static void large_datasets_are_read_in_steps(void **state) {
    const hid_t file = H5Fcreate("large.h5", H5F_ACC_EXCL, H5P_DEFAULT, H5P_DEFAULT);
    add_large_dataset(file, "contiguous", NULL, false);
    add_large_dataset(file, "small chunks", (hsize_t[]){33, 17}, false);
    add_large_dataset(file, "one chunk", (hsize_t[]){700, 900}, true);
    H5Fclose(file);
    tess_reader *reader = open_checkpoint("large.h5");
    for (int i = 0; i < 3; i++)
        assert_pattern(reader, tess_reader_tensor(reader, i)->name, TESS_I32, "[700, 900]");

    const tess_reader_opts opts = TESS_READER_OPTS(.max_chunk_bytes = 1 << 20);
    assert_ok(tess_reader_create("large.h5", &opts, &reader));
    assert_error(tess_reader_verify(reader, "one chunk"), TESS_ERR_MEMORY,
                 "chunks of 2520000 bytes");
    assert_ok(tess_reader_verify(reader, "contiguous"));
    tess_reader_release(&reader);
}

static void damage_is_reported(void **state) {
    size_t bytes = 0;
    const char *data = file_bytes(FIXTURE("plain.h5"), &bytes);
    put_file("cut.h5", data, bytes - 100);
    assert_refused("cut.h5", TESS_ERR_CORRUPT, "truncated");
    put_file("flipped.h5", data, bytes);
    assert_true(flip_bit_at("flipped.h5", "\x78\x5E", 2)); /* the start of a deflate stream */
    tess_reader *reader = open_checkpoint("flipped.h5");
    assert_error(tess_reader_verify(reader, "gzip"), TESS_ERR_CORRUPT, "checksum");
    assert_ok(tess_reader_verify(reader, "chunked"));
}

int run_hdf5_tests(void) {
    const struct CMUnitTest hdf5[] = {FOLDER_TEST(reads_every_layout_that_h5py_writes),
                                      FOLDER_TEST(links_are_aliases_and_attributes_are_values),
                                      FOLDER_TEST(nothing_leads_out_of_the_file),
                                      FOLDER_TEST(large_datasets_are_read_in_steps),
                                      FOLDER_TEST(damage_is_reported)};
    return cmocka_run_group_tests(hdf5, NULL, NULL);
}
