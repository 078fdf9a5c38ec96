/* Makes samples of a token file, and puts them in order.
 *
 * Sample i is tokens [i * seq, (i + 1) * seq]: its inputs and, one further on, its targets. With
 * --pack it is whole documents and padding instead. An epoch has each sample once. */
#ifndef LLAMA_SAMPLES_H
#define LLAMA_SAMPLES_H

#include "common.h"
#include "data.h"

#include <tessera/model.h>

typedef struct llama_packing {
    llama_range *documents; /* the tokens of each, sample by sample */
    int64_t *ends;          /* of each sample, in `documents` */
    int64_t samples, tokens;
    int64_t too_long, too_long_tokens, longest; /* the documents that are left out */
} llama_packing;

typedef struct llama_samples {
    const llama_data *data;
    int64_t count; /* in an epoch */
    bool shuffled;
    uint64_t seed;
    llama_packing packing; /* zeros unless it is packed */
} llama_samples;

/* A rank's share of a batch, with room for that many tokens in each array. */
typedef struct llama_batch {
    int32_t *inputs, *targets, *starts;
    int64_t tokens, documents, counted; /* how many of each it has */
} llama_batch;

/* Borrows `data`, which may be unopened. Release `samples` after a failure too. */
tess_status llama_samples_create(llama_samples *samples, const llama_data *data,
                                 const llama_options *options, bool for_validation);

void llama_samples_release(llama_samples *samples);

/* Fills `batch` with the samples at these places of the run, which goes on from epoch to epoch. */
tess_status llama_samples_read(const llama_samples *samples, llama_range places,
                               llama_batch *batch);

/* pack.c: gives every document of at most data->seq tokens a place. */
tess_status llama_pack(const llama_data *data, llama_packing *packing);

#endif
