/* The Llama itself: forward and backward, written out, for one rank's share of everything. */
#ifndef LLAMA_MODEL_H
#define LLAMA_MODEL_H

#include "parallel.h"

#include <tessera/ops.h>

typedef struct llama_model {
    const llama_config *config;
    const llama_parallel *parallel;
    const llama_kernels *kernels;
    tess_context *context;
    tess_stream *stream;
    llama_activations buffers;
    void *memory; /* behind `buffers` */
    /* For the caller to fill, in pinned memory: the samples of a step and their targets. */
    int32_t *inputs, *targets;
} llama_model;

/* The kernels for `options`' device, or NULL if this build has none. */
const llama_kernels *llama_kernels_for(const llama_options *options);

/* Allocates all that steps need. Borrows its arguments. Release `model` after a failure too. */
tess_status llama_model_create(llama_model *model, const llama_config *config,
                               const llama_parallel *parallel, const llama_kernels *kernels);

void llama_model_release(llama_model *model);

/* The calls below are collective, and only enqueue. A rank may have no samples. */

/* Sends `inputs` and `targets` to the device. Leave them alone until the stream has got there. */
tess_status llama_model_upload(llama_model *model);

/* The targets of the first `samples` uploaded samples. */
tess_tensor llama_model_targets(const llama_model *model, int64_t samples);

/* Adds the loss of some of the uploaded samples to the step's, and their gradients to FSDP's. */
tess_status llama_model_learn(llama_model *model, llama_range samples);

/* Adds only their loss. */
tess_status llama_model_evaluate(llama_model *model, llama_range samples);

/* Runs the first `samples` (0 or 1) uploaded samples. If there is one, leaves this rank's logits of
 * the token after `position` at the start of buffers.logits. */
tess_status llama_model_predict(llama_model *model, int64_t samples, int64_t position);

#endif
