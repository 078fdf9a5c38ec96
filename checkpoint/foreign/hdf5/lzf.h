/* LZF decompression: the filter that h5py offers as compression="lzf" and HDF5 itself lacks. */
#ifndef TESS_CHECKPOINT_FOREIGN_HDF5_LZF_H
#define TESS_CHECKPOINT_FOREIGN_HDF5_LZF_H

#include <tessera/base.h>

/* Returns the length of the result, or 0 if `in` is malformed. With `out` NULL it only measures;
 * otherwise `out` has room for what was measured. */
size_t tess_lzf_decode(const uint8_t *in, size_t in_bytes, uint8_t *out);

#endif
