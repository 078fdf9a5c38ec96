/* HDF5 files of other programs: datasets are tensors under their paths, and attributes are values
 * named "<path>/<attribute>". Call these with HDF5's own error printing turned off. */
#ifndef TESS_CHECKPOINT_FOREIGN_HDF5_PLAIN_HDF5_H
#define TESS_CHECKPOINT_FOREIGN_HDF5_PLAIN_HDF5_H

#include "checkpoint/format/catalog.h"
#include <hdf5.h>

/* Fills the catalog. It never follows a link, a mapping or storage out of the file. */
tess_status tess_plain_hdf5_scan(hid_t file, tess_catalog *catalog);

/* Our type for an HDF5 type, or DEFAULT. `memory`, unless NULL, receives a type to read it as and
 * to close. */
tess_dtype tess_plain_hdf5_dtype(hid_t type, hid_t *memory);

/* The same for a dataset, which may also be complex, or raw bytes whose type an attribute names. */
tess_foreign_type tess_plain_hdf5_dataset_type(hid_t dataset, hid_t type, hid_t *memory);

/* Fails with CORRUPT (UNSUPPORTED if the file is too new), `what` and the innermost cause of HDF5's
 * latest failure. */
tess_status tess_plain_hdf5_fail(const char *what);

/* Closes an identifier of any kind, if it is one. */
void tess_plain_hdf5_close(hid_t id);

#endif
