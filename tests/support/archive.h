/* Builds what torch.save would around any pickle. */
#ifndef TESS_TESTS_SUPPORT_ARCHIVE_H
#define TESS_TESTS_SUPPORT_ARCHIVE_H

#include <stddef.h>
#include <stdint.h>

#define ARCHIVE_OVERHEAD_BYTES 1024
#define ARCHIVE_STORAGE_NUMEL 12

/* A zip64 archive without checksums, in which every size and offset is in a 64-bit field. It holds
 * the pickle and the storage "0": the floats 0 to 11. Returns its length. */
size_t build_archive(uint8_t *out, const void *pickle, size_t pickle_bytes);

#endif
