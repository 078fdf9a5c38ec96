/* --plan: what a run would hold and move, worked out without starting it. */
#ifndef LLAMA_ESTIMATE_H
#define LLAMA_ESTIMATE_H

#include "network.h"
#include "report.h"

enum { LLAMA_DEVICE_BYTES = 5, LLAMA_HOST_BYTES, LLAMA_STAGING_BYTES, LLAMA_MEMORY_FIGURES };

/* What a rank holds, first by purpose, and what it receives in a step. */
typedef struct llama_estimate {
    int64_t bytes[LLAMA_MEMORY_FIGURES];
    llama_traffic traffic;
    int64_t param_numel;
} llama_estimate;

/* Prints each rank's memory and each axis's bytes a step. Needs no context. */
tess_status llama_estimate_print(const llama_options *options);

tess_status llama_estimate_rank(const llama_options *options, const llama_network *network,
                                int64_t rank, llama_estimate *out);

/* Adds the figures to `line`, prints it and frees it. */
tess_status llama_estimate_print_json(const llama_estimate *row, json_t *line);

/* --plan with --gpus: prints the layouts that fit. */
tess_status llama_layouts_print(const llama_options *options, const llama_config *config);

#endif
