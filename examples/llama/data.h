/* Token files: an HDF5 dataset, raw little-endian ids, llm.c's or Megatron's .bin, NumPy's .npy, or
 * text as bytes. */
#ifndef LLAMA_DATA_H
#define LLAMA_DATA_H

#include "dataset.h"
#include "options.h"
#include "text.h"

#include <stdio.h>
#include <tessera/base.h>

#define LLAMA_WIDTH_HINT "; --data-format names another width, such as uint16"

typedef struct llama_data {
    const char *path;
    const char *format; /* for people */
    FILE *file;
    llama_text *text;  /* if not NULL, the tokens are these bytes instead of the file's */
    llama_dataset set; /* of an HDF5 file */
    int64_t offset, tokens, seq, vocab;
    int32_t width; /* bytes in a token */
    bool is_signed, big_endian;
    char warning[512]; /* for the user, if not empty */
} llama_data;

static inline bool llama_data_has(const llama_data *data, llama_array array) {
    return data->set.readers[array] != NULL;
}

static inline uint64_t decode(const uint8_t *bytes, int32_t width, bool big_endian) {
    uint64_t value = 0;
    for (int32_t i = 0; i < width; i++) value = value << 8 | bytes[big_endian ? i : width - 1 - i];
    return value;
}

/* Opens the file at `path`, which it borrows. Close `data` after a failure too. */
tess_status llama_data_open(llama_data *data, const char *path, const llama_options *options,
                            int64_t vocab);

void llama_data_close(llama_data *data);

/* Looks for tokens outside the vocabulary in one of `shares` equal parts of the file's first 2^28,
 * so that a wrong file fails before training and a huge one does not delay it. */
tess_status llama_data_check(const llama_data *data, int64_t share, int64_t shares);

/* Reads `count` tokens from number `first` on, checking each. */
tess_status llama_data_tokens(const llama_data *data, int64_t first, int64_t count, int32_t *out);

#endif
