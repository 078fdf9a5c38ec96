/* What other HDF5 programs see of a checkpoint: a dataset for each tensor, a link for each alias
 * and an attribute for each small value. Tessera itself reads none of it. */
#ifndef TESS_CHECKPOINT_NATIVE_HDF5_VIEW_H
#define TESS_CHECKPOINT_NATIVE_HDF5_VIEW_H

#include "checkpoint/native/hdf5_image.h"

/* Contiguous datasets, whose offsets it enters in the manifest. */
tess_status tess_view_add_plain(tess_image *image, tess_manifest *manifest);

/* Virtual datasets over the shard files. */
tess_status tess_view_add_virtual(tess_image *image, const tess_manifest *manifest);

/* Attributes of the root for the numbers and short strings that all ranks share. */
tess_status tess_view_add_values(tess_image *image, const tess_manifest *manifest);

/* The dataset of a shard file that holds its elements of one type. */
tess_file_name tess_view_payload_path(tess_dtype dtype);

#endif
