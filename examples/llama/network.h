/* The model that a config describes, and how the flags cut it: all that tess_model_create needs. */
#ifndef LLAMA_NETWORK_H
#define LLAMA_NETWORK_H

#include "config.h"
#include "options.h"

#include <tessera/model.h>

#define LLAMA_EMBEDDING_NAME "model.embed_tokens.weight"
#define LLAMA_HEAD_NAME "lm_head.weight"

/* Points into itself and into the config, so neither may move. */
typedef struct llama_network {
    tess_layer *layers;
    int32_t count;
    tess_model_opts opts;

    char (*scopes)[32];
    tess_fsdp_opts fsdp;
    tess_optim_group groups[4];
    tess_norm_opts norms[4], q_norm, k_norm, last_norm;
    tess_embedding_opts embedding;
    tess_attention_opts attention[LLAMA_ATTENTION_KINDS];
    tess_mlp_opts mlp, expert;
    tess_experts_opts experts;
    tess_head_opts head;
} llama_network;

/* Release `network` after a failure too. */
tess_status llama_network_create(llama_network *network, const llama_config *config,
                                 const llama_options *options);
void llama_network_release(llama_network *network);

/* Fills the optimizer's groups, and returns their number. */
int32_t llama_network_groups(const llama_config *config, const llama_options *options,
                             tess_optim_group groups[4]);

/* Fills the mesh's axes, and returns their number. */
int32_t llama_network_axes(const llama_options *options, tess_axis axes[5]);

#endif
