/* XXH3 checksums of blocks, at the CPU's vector width. */
#ifndef TESS_CHECKPOINT_NATIVE_CHECKSUM_H
#define TESS_CHECKPOINT_NATIVE_CHECKSUM_H

#include <tessera/layout.h>

#define TESS_MIN_BLOCK_BYTES 512
#define TESS_MAX_BLOCK_BYTES 65536
#define TESS_MAX_WRITTEN_BLOCK_BYTES 8192

/* sums[i] = XXH3_64bits of block i of `data`. The last block may be short. */
typedef void tess_checksum_function(const void *data, int64_t bytes, int64_t block_bytes,
                                    uint64_t *sums);
tess_checksum_function tess_checksum_baseline, tess_checksum_avx2, tess_checksum_avx512;

/* The fastest of the three that this CPU runs. */
tess_checksum_function *tess_checksum_choose(void);

/* XXH3_64bits of any number of bytes. */
uint64_t tess_checksum(const void *data, int64_t bytes);

/* The block size that writers give a stored box. */
int64_t tess_checksum_block_bytes(const tess_box *box, tess_dtype dtype);

#endif
