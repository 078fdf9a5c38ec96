/* One small checkpoint with everything that the format has. The fixtures are this, as version 1
 * first wrote it; read_format.py knows its contents too. */
#ifndef TESS_TESTS_CHECKPOINT_SAMPLE_H
#define TESS_TESTS_CHECKPOINT_SAMPLE_H

#include <tessera/files.h>

/* Writes it for a 2x2 mesh. `seed` shifts the tensors' values; the fixtures have 0. */
tess_status sample_write(const char *path, tess_format format, int seed);

/* Opens it and compares everything. A difference is TESS_ERR_MISMATCH. */
tess_status sample_check(const char *path, int seed);

#endif
