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

static void add_attribute(hid_t file, const char *path, const char *name, hid_t type,
                          const void *data) {
    const hid_t space = H5Screate(H5S_SCALAR);
    const hid_t attribute =
        H5Acreate_by_name(file, path, name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    assert_true(H5Awrite(attribute, type, data) >= 0);
    H5Aclose(attribute);
    H5Sclose(space);
}

static void every_link_and_attribute_is_kept_exactly_or_listed(void **state) {
    const hid_t file = H5Fcreate("odd.h5", H5F_ACC_EXCL, H5P_DEFAULT, H5P_DEFAULT);
    const char *groups[] = {"a", "empty", "noted", "\xFF"};
    for (int i = 0; i < 4; i++)
        H5Gclose(H5Gcreate2(file, groups[i], H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
    add_large_dataset(file, "a/w", NULL, false);
    H5Lcreate_hard(file, "a", file, "twin", H5P_DEFAULT, H5P_DEFAULT);
    H5Lcreate_hard(file, "/", file, "a/root", H5P_DEFAULT, H5P_DEFAULT);
    const hid_t text = H5Tcopy(H5T_C_S1), colours = H5Tenum_create(H5T_NATIVE_INT);
    H5Tset_size(text, 5);
    H5Tset_strpad(text, H5T_STR_NULLPAD);
    H5Tenum_insert(colours, "red", &(int){4});
    add_attribute(file, "noted", "key", text, "a\0b\0");
    add_attribute(file, "noted", "colour", colours, &(int){4});
    add_attribute(file, "noted", "seed", H5T_NATIVE_UINT64, &(uint64_t){UINT64_MAX});
    add_attribute(file, "noted", "top", H5T_NATIVE_UINT64, &(uint64_t){INT64_MAX});
    add_attribute(file, "noted", "x/y", H5T_NATIVE_INT, &(int){1});
    add_attribute(file, "noted", "\xFE", H5T_NATIVE_INT, &(int){1});
    H5Gclose(H5Gcreate2(file, "noted/x", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
    add_attribute(file, "noted/x", "y", H5T_NATIVE_INT, &(int){2});
    H5Tcommit2(file, "type", colours, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    H5Tclose(colours);
    H5Tclose(text);
    H5Fclose(file);
    tess_reader *reader = open_checkpoint("odd.h5");
    const char *skipped = "";
    for (int64_t i = 0; i < tess_reader_info(reader)->skipped_count; i++)
        skipped = printed("%s%s, ", skipped, tess_reader_skipped(reader, i)->name);
    assert_string_equal(skipped, "empty, noted/colour (labels), noted/seed, noted/\xFE, noted/x/y, "
                                 "type, \xFF, a/root, twin, ");
    assert_int_equal(value_of(reader, "noted/key", TESS_VALUE_BYTES)->bytes, 3);
    assert_int_equal(value_of(reader, "noted/top", TESS_VALUE_INT)->integer, INT64_MAX);
    assert_int_equal(value_of(reader, "noted/colour", TESS_VALUE_INT)->integer, 4);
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
    const struct CMUnitTest hdf5[] = {
        FOLDER_TEST(reads_every_layout_that_h5py_writes),
        FOLDER_TEST(links_are_aliases_and_attributes_are_values),
        FOLDER_TEST(nothing_leads_out_of_the_file),
        FOLDER_TEST(large_datasets_are_read_in_steps),
        FOLDER_TEST(every_link_and_attribute_is_kept_exactly_or_listed),
        FOLDER_TEST(damage_is_reported)};
    return cmocka_run_group_tests(hdf5, NULL, NULL);
}
