/* Writes the arrays of an HDF5 dataset. */
#ifndef TESS_TESTS_LLAMA_ARRAYS_H
#define TESS_TESTS_LLAMA_ARRAYS_H

#include "tests/llama/launch.h"

#include <hdf5.h>

static inline void put_array(hid_t file, const char *name, hid_t type, const int64_t *data,
                             int64_t count) {
    if (H5Lexists(file, name, H5P_DEFAULT) > 0) H5Ldelete(file, name, H5P_DEFAULT);
    const hid_t space = H5Screate_simple(1, &(hsize_t){count}, NULL);
    const hid_t array = H5Dcreate2(file, name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    assert_true(H5Dwrite(array, H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, data) >= 0);
    H5Dclose(array);
    H5Sclose(space);
}

#endif
