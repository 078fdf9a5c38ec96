/* An HDF5 dataset: `tokens`, and optionally `loss_mask` and `document_starts`. */
#ifndef LLAMA_DATASET_H
#define LLAMA_DATASET_H

#include <tessera/files.h>

typedef enum llama_array { LLAMA_TOKENS, LLAMA_MASK, LLAMA_STARTS, LLAMA_ARRAYS } llama_array;

typedef struct llama_dataset {
    /* NULL for an array that is not there. A reader keeps the latest chunks of only one. */
    tess_reader *readers[LLAMA_ARRAYS];
    int64_t numel[LLAMA_ARRAYS];
} llama_dataset;

/* Puts what the user should know in `warning`. Close `set` after a failure too. */
tess_status llama_dataset_open(llama_dataset *set, const char *path, char *warning, size_t bytes);

void llama_dataset_close(llama_dataset *set);

/* Document starts are checked as they are read. */
tess_status llama_dataset_read(const llama_dataset *set, llama_array array, int64_t first,
                               int64_t count, int64_t *out);

/* Fails if the set says that another tokenizer made it than the one in the folder `model`. */
tess_status llama_dataset_check_tokenizer(const llama_dataset *set, const char *model);

#endif
