#include "dtensor/core/digest.h"

#include "dtensor/core/strided.h"
#include "dtensor/core/util.h"

#include <string.h>

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9;
    return x ^ x >> 32;
}

uint64_t tess_digest_box(const char *name, const tess_shape *shape, tess_dtype dtype,
                         const tess_box *box, const void *data) {
    const uint64_t key = tess_digest_shape(tess_digest_string(dtype, name), shape);
    const tess_box whole = tess_box_whole(shape);
    const size_t bytes = tess_dtype_bytes(dtype);
    tess_strided walk;
    if (!tess_strided_plan(&whole, box, &walk)) return 0;
    const int64_t last = walk.ndim - 1;
    uint64_t sum = 0;
    for (int64_t row = 0; row < tess_strided_rows(&walk); row++) {
        int64_t index = 0, at = 0;
        tess_strided_row(&walk, row, &index, &at);
        for (int64_t i = 0; i < walk.size[last]; i++) {
            const char *element = (const char *)data + (at + i * walk.src_stride[last]) * bytes;
            uint64_t bits = 0;
            if (bytes == sizeof(float)) {
                memcpy(&bits, element, sizeof(float)); /* without a call */
            } else {
                memcpy(&bits, element, bytes);
            }
            sum += mix(mix(key + (uint64_t)(index + i * walk.dst_stride[last])) + bits);
        }
    }
    return sum;
}
