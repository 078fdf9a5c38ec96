/* Checkpoints as the HDF5 library reads them. Tessera itself reads by offsets, so no other test in
 * C would notice a dataset with the wrong type, address or mapping. */
#include "dtensor/core/util.h"
#include "tests/checkpoint/format.h"

#include <hdf5.h>

static const char *dataset_path(const char *name) {
    static const char *const escaped[][2] = {
        {"w", ".tessera/escaped/w"},
        {"/../a//.", ".tessera/escaped/%2F..%2Fa%2F%2F."},
        {".tessera/names", ".tessera/escaped/%2Etessera%2Fnames"}};
    for (size_t i = 0; i < TESS_COUNT_OF(escaped); i++) {
        if (strcmp(name, escaped[i][0]) == 0) return escaped[i][1];
    }
    return name;
}

static void assert_shape(hid_t dataset, const tess_shape *shape) {
    hsize_t dims[H5S_MAX_RANK];
    const hid_t space = H5Dget_space(dataset);
    assert_int_equal(H5Sget_simple_extent_dims(space, dims, NULL), shape->ndim);
    for (int d = 0; d < shape->ndim; d++) assert_int_equal(dims[d], shape->dims[d]);
    H5Sclose(space);
}

/* HDF5 converts to f64 by the stored type's description, except the two that are only bytes to it.
 */
static void assert_dataset(hid_t file, const char *name, tess_reader *reader) {
    const tess_stored_tensor *tensor = tess_reader_find(reader, name);
    const int64_t numel = tess_shape_numel(&tensor->shape);
    const bool raw = tensor->dtype == TESS_F8_E4M3 || tensor->dtype == TESS_BOOL;
    double *stored = test_calloc((size_t)numel + 1, 3 * sizeof *stored);
    double *expected = stored + numel, *found = expected + numel;
    assert_ok(tess_reader_read_range(reader, name, tensor->dtype, 0, numel, stored));
    assert_ok(
        tess_host_cast(expected, raw ? tensor->dtype : TESS_F64, stored, tensor->dtype, numel));

    const hid_t dataset = H5Dopen2(file, dataset_path(name), H5P_DEFAULT);
    if (dataset < 0) fail_msg("HDF5 finds no dataset for %s", name);
    const hid_t type = H5Dget_type(dataset);
    assert_shape(dataset, &tensor->shape);
    assert_int_equal(H5Tget_size(type), tess_dtype_bytes(tensor->dtype));
    assert_true(H5Dread(dataset, raw ? type : H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT,
                        found) >= 0);
    if (memcmp(found, expected, (size_t)numel * sizeof *found) != 0) {
        fail_msg("HDF5 reads other values for %s", name);
    }
    H5Tclose(type);
    H5Dclose(dataset);
    test_free(stored);
}

void assert_hdf5_reads_sample(const char *path) {
    tess_reader *reader;
    assert_ok(sample_check(path, 0));
    assert_ok(tess_reader_create(path, NULL, &reader));
    const hid_t file = H5Fopen(path, H5F_ACC_RDONLY, H5P_DEFAULT);
    assert_true(file >= 0);
    for (int64_t i = 0; i < tess_reader_info(reader)->tensor_count; i++) {
        assert_dataset(file, tess_reader_tensor(reader, i)->name, reader);
    }
    assert_dataset(file, "model/head", reader);
    H5Fclose(file);
    tess_reader_release(&reader);
}

void hdf5_reads_every_tensor(void **state) {
    const path_text full = path_in(test_folder, "full.h5"), moved = path_in(test_folder, "100% b");
    assert_ok(sample_write(full.text, TESS_FORMAT_FULL, 0));
    assert_hdf5_reads_sample(full.text);
    assert_ok(sample_write(target.text, TESS_FORMAT_SHARDED, 0));
    assert_int_equal(rename(target.text, moved.text), 0);
    assert_hdf5_reads_sample(path_in(moved.text, "index.h5").text);
}
