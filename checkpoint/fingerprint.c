/* tess_reader_fingerprint. Training changes nearly every element, so a sample of each tensor tells
 * models apart at little cost. */
#include "dtensor/core/util.h"

#include <string.h>
#include <tessera/files.h>

enum { SAMPLE_NUMEL = 1024 };

static tess_status digest_tensor(tess_reader *reader, const tess_stored_tensor *tensor,
                                 uint64_t *digest) {
    const int64_t numel = tess_shape_numel(&tensor->shape), count = tess_min(numel, SAMPLE_NUMEL);
    uint16_t values[SAMPLE_NUMEL];
    TESS_TRY(tess_reader_read_range(reader, tensor->name, TESS_BF16, (numel - count) / 2, count,
                                    values));
    *digest = tess_digest_shape(*digest, &tensor->shape);
    *digest = tess_digest_bytes(*digest, values, (size_t)count * sizeof *values);
    return TESS_OK;
}

tess_status tess_reader_fingerprint(tess_reader *reader, const char *prefix, int64_t *out) {
    TESS_REQUIRE(reader);
    TESS_REQUIRE(prefix);
    TESS_REQUIRE(out);
    uint64_t digest = 0;
    const tess_stored_tensor *tensor;
    for (int64_t i = 0; (tensor = tess_reader_tensor(reader, i)); i++) {
        if (strncmp(tensor->name, prefix, strlen(prefix)) != 0) continue;
        digest = tess_digest_string(digest, tensor->name + strlen(prefix));
        TESS_TRY(digest_tensor(reader, tensor, &digest));
    }
    *out = (int64_t)(digest >> 1);
    return TESS_OK;
}
