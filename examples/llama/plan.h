/* The parallel plan: how TP cuts each weight, and how FSDP shards what TP leaves. It needs no
 * context, so `--plan` predicts from the same plan that a run follows. */
#ifndef LLAMA_PLAN_H
#define LLAMA_PLAN_H

#include "options.h"
#include "params.h"

#include <tessera/fsdp.h>

/* Fills in the mesh's axes, outermost first, and returns their number. */
int32_t llama_plan_axes(const llama_options *options, tess_axis axes[3]);

tess_status llama_plan_tp(const llama_config *config, const llama_params *params,
                          tess_tp_plan **out);

/* Every block of params.h is one unit with these options. */
tess_fsdp_opts llama_plan_fsdp(const llama_options *options);

/* What the embedding's unit adds to them. */
tess_unit_opts llama_plan_embedding(const llama_config *config);

#endif
