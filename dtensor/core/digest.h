/* The digest of a set of tensors is the sum of a hash of each element with its tensor's name and
 * its global index. So it does not depend on sharding, or on the order of reading. */
#ifndef TESS_DTENSOR_CORE_DIGEST_H
#define TESS_DTENSOR_CORE_DIGEST_H

#include <tessera/layout.h>

/* The share of a box, whose buffer `data` is in host memory. */
uint64_t tess_digest_box(const char *name, const tess_shape *shape, tess_dtype dtype,
                         const tess_box *box, const void *data);

#endif
