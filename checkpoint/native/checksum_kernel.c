/* Compiled once for each instruction set; xxHash picks its vector code from the compiler's flags.
 */
#include "checkpoint/native/checksum.h"

#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

__attribute__((flatten)) void TESS_ISA_NAME(tess_checksum)(const void *data, int64_t bytes,
                                                           int64_t block_bytes, uint64_t *sums) {
    const char *at = data, *end = at + bytes;
    /* With a constant length the smallest blocks hash without a loop or a branch. */
    if (block_bytes == TESS_MIN_BLOCK_BYTES) {
        for (; end - at >= TESS_MIN_BLOCK_BYTES; at += TESS_MIN_BLOCK_BYTES) {
            *sums++ = XXH3_64bits(at, TESS_MIN_BLOCK_BYTES);
        }
    }
    while (at < end) {
        const int64_t length = end - at < block_bytes ? end - at : block_bytes;
        *sums++ = XXH3_64bits(at, (size_t)length);
        at += length;
    }
}
