/* A Llama's parameters, in the order of the forward pass and under their Hugging Face names.
 *
 * They come in blocks: the embedding, each layer, and the head with the norm before it. */
#ifndef LLAMA_PARAMS_H
#define LLAMA_PARAMS_H

#include "common.h"
#include "config.h"

#include <tessera/tp.h>

#define LLAMA_EMBEDDING_NAME "model.embed_tokens.weight"
#define LLAMA_HEAD_NAME "lm_head.weight"

/* Positions within a block. */
enum { EMBEDDING_TABLE };
enum { ATTENTION_NORM, QKV, ATTENTION_OUTPUT, MLP_NORM, GATE_UP, DOWN, LAYER_PARAMS };
enum { HEAD_NORM, HEAD_OUTPUT, HEAD_PARAMS };

typedef struct llama_params {
    tess_tp_param *list; /* a tied head is listed too, as the last */
    char (*names)[64];
    int64_t count, blocks;
} llama_params;

/* Release `params` after a failure too. */
tess_status llama_params_create(llama_params *params, const llama_config *config);

void llama_params_release(llama_params *params);

/* The stretch of the list that is block number `block`. */
llama_range llama_params_block(const llama_params *params, int64_t block);

#endif
