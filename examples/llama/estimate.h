/* --plan: what a run would hold and move, worked out without starting it. */
#ifndef LLAMA_ESTIMATE_H
#define LLAMA_ESTIMATE_H

#include "options.h"

/* Prints each rank's memory and each axis's bytes a step. Needs no context. */
tess_status llama_estimate_print(const llama_options *options);

#endif
