/* Hashes of stored tensors. */
#include "dtensor/core/digest.h"
#include "dtensor/core/util.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/files.h>

enum { SAMPLE_NUMEL = 1024, CHUNK_NUMEL = 1 << 19 };

tess_status tess_reader_digest(tess_reader *reader, const char *name, uint64_t *digest) {
    TESS_REQUIRE(reader);
    TESS_REQUIRE(name);
    TESS_REQUIRE(digest);
    const tess_stored_tensor *tensor = tess_reader_find(reader, name);
    if (!tensor) return TESS_FAIL(TESS_ERR_NOT_FOUND, "there is no tensor \"%s\"", name);
    const tess_box whole = tess_box_whole(&tensor->shape);
    const int64_t numel = tess_box_numel(&whole);
    tess_status status = TESS_OK;
    uint64_t *chunk = NULL;
    TESS_TRY(TESS_NEW(chunk, tess_min(numel, CHUNK_NUMEL)));
    *digest = 0;
    for (int64_t at = 0; at < numel; at += CHUNK_NUMEL) {
        const int64_t count = tess_min(CHUNK_NUMEL, numel - at);
        TESS_TRY_GOTO(tess_reader_read_range(reader, name, tensor->dtype, at, count, chunk));
        tess_box boxes[TESS_MAX_SLICE_BOXES];
        const int32_t box_count = tess_box_slice(&whole, at, at + count, boxes);
        for (int32_t i = 0; i < box_count; i++) {
            *digest +=
                tess_digest_box(tensor->name, &tensor->shape, tensor->dtype, &boxes[i], chunk);
        }
    }
cleanup:
    free(chunk);
    return status;
}

/* Training changes nearly every element, so a sample tells models apart at little cost. */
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
