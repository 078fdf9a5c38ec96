/* Writes pickles and torch.save's archives into memory. Start from zeros. The calls cannot fail:
 * look at `status` before using the bytes. */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_PICKLER_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_PICKLER_H

#include "checkpoint/foreign/torch/opcodes.h"
#include "checkpoint/foreign/torch/pickle.h"
#include <jansson.h>

#define TESS_PICKLER_MEMO 64

typedef struct tess_pickler {
    uint8_t *data; /* for free() */
    size_t bytes, capacity;
    tess_status status;
    const char *memo[TESS_PICKLER_MEMO];
    int memo_count;
} tess_pickler;

void tess_put_raw(tess_pickler *p, const void *data, size_t bytes);
/* An unsigned little-endian integer. */
void tess_put_number(tess_pickler *p, uint64_t value, size_t bytes);

/* Empties it and starts a pickle. */
void tess_put_start(tess_pickler *p, int protocol);
void tess_put_op(tess_pickler *p, int operation);
void tess_put_int(tess_pickler *p, int64_t value);
void tess_put_text(tess_pickler *p, int operation, const void *data, size_t bytes);
/* A static string, or a global given as "module\nname\n", that is written only once. */
void tess_put_word(tess_pickler *p, const char *word);
void tess_put_tuple(tess_pickler *p, const tess_shape *numbers);
void tess_put_dtype(tess_pickler *p, const tess_torch_type *type);

/* Whole pickles: a row-major tensor over the storage "0", and a small value. */
void tess_pickle_tensor(tess_pickler *p, const tess_torch_type *type, const tess_shape *shape,
                        int64_t bytes);
void tess_pickle_value(tess_pickler *p, const char *name, const tess_value *value);

/* An archive is its head, the bytes of its one storage, and its tail. Each call empties `p` first.
 */
void tess_archive_head(tess_pickler *p, const tess_pickler *pickle);
void tess_archive_tail(tess_pickler *p, const tess_pickler *pickle, int64_t storage_bytes,
                       uint32_t storage_crc);

#endif
