/* --plan: what a run would hold and move, worked out without starting it. */
#ifndef LLAMA_ESTIMATE_H
#define LLAMA_ESTIMATE_H

#include "network.h"

/* Prints each rank's memory and each axis's bytes a step. Needs no context. */
tess_status llama_estimate_print(const llama_options *options);

/* What a rank at `tp_rank` will allocate. */
tess_status llama_estimate_memory(const llama_options *options, const llama_network *network,
                                  int64_t tp_rank, int64_t *device_bytes, int64_t *host_bytes);

#endif
