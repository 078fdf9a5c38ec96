/* Builds an HDF5 file in memory, with room for datasets that are never given to HDF5. */
#ifndef TESS_CHECKPOINT_NATIVE_HDF5_IMAGE_H
#define TESS_CHECKPOINT_NATIVE_HDF5_IMAGE_H

#include "checkpoint/native/skeleton.h"

#include <hdf5.h>

/* The group of everything that is not a tensor under its own name. */
#define TESS_HDF5_GROUP ".tessera"

typedef struct tess_image {
    hid_t file;
    hid_t links; /* creates missing groups */
    hid_t contiguous;
    hid_t types[TESS_REGION_COUNT]; /* by dtype; made on demand */
} tess_image;

typedef tess_status tess_image_function(tess_image *image, void *user);

/* Runs `populate` and sets the skeleton's image and file size. With `large` it runs twice, so that
 * all metadata can be put before the datasets and their size costs no memory. */
tess_status tess_image_build(tess_image_function *populate, void *user, bool large,
                             tess_skeleton *skeleton);

/* Fails with HDF5's own account if `result`, which an HDF5 call just gave, is negative. */
tess_status tess_hdf5_check(int64_t result);

tess_status tess_image_type(tess_image *image, tess_dtype dtype, hid_t *type);
tess_status tess_image_space(const tess_shape *shape, hid_t *space);

/* Adds a dataset with these creation properties. `offset`, if not NULL, receives the place of a
 * contiguous one in the file, or 0 if it is empty. */
tess_status tess_image_dataset(tess_image *image, const char *path, tess_dtype dtype,
                               const tess_shape *shape, hid_t properties, int64_t *offset);

/* Adds a value to `object` as an attribute. */
tess_status tess_image_attribute(hid_t object, const char *name, const tess_value *value);

#endif
