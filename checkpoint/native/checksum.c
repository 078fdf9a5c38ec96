#include "checkpoint/native/checksum.h"

#include <tessera/context.h>
#include <xxhash.h>

tess_checksum_function *tess_checksum_choose(void) {
    switch (tess_cpu_best_isa()) {
    case TESS_ISA_AVX512: return tess_checksum_avx512;
    case TESS_ISA_AVX2: return tess_checksum_avx2;
    default: return tess_checksum_baseline;
    }
}

uint64_t tess_checksum(const void *data, int64_t bytes) {
    return XXH3_64bits(bytes ? data : "", (size_t)bytes);
}

/* A reader verifies whole blocks, so one that wants an eighth of every row should find blocks no
 * longer than that. Rows too short to be worth cutting get long blocks, and so fewer checksums. */
int64_t tess_checksum_block_bytes(const tess_box *box, tess_dtype dtype) {
    int64_t row_bytes = (int64_t)tess_dtype_bytes(dtype);
    for (int32_t d = 1; d < box->ndim; d++) row_bytes *= box->size[d];
    if (row_bytes < 2 * TESS_MIN_BLOCK_BYTES) return TESS_MAX_WRITTEN_BLOCK_BYTES / 2;
    int64_t block_bytes = TESS_MIN_BLOCK_BYTES;
    while (block_bytes < TESS_MAX_WRITTEN_BLOCK_BYTES && 2 * block_bytes <= row_bytes / 8) {
        block_bytes *= 2;
    }
    return block_bytes;
}
