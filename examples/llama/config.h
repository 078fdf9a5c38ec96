/* A model's shape and constants, from a Hugging Face config.json. */
#ifndef LLAMA_CONFIG_H
#define LLAMA_CONFIG_H

#include "families.h"

#include <tessera/nn.h>

/* No extent may pass this, so products of a few extents stay far below 2^63. */
enum { LLAMA_MAX_EXTENT = 1 << 24 };

/* The kind of a layer is a sum of these. The first two make the kinds of attention. */
enum { LLAMA_WINDOWED = 1, LLAMA_UNROTATED = 2, LLAMA_ATTENTION_KINDS = 4, LLAMA_SPARSE = 4 };

/* What a sparse layer has in place of the MLP. */
typedef struct llama_experts {
    int64_t count, top_k, width;
    double balance;
    bool renormalise;
} llama_experts;

typedef struct llama_config {
    const llama_family *family;
    int64_t hidden, ffn, layers, heads, kv_heads, head_dim, vocab;
    int64_t pad_token; /* its embedding gets no gradient from look-ups; -1 if there is none */
    int64_t window;    /* 0 if no layer has one */
    uint8_t *kinds;    /* of each layer */
    double norm_eps, init_deviation;
    double embedding_scale, residual_scale, attention_scale, logit_divisor;
    llama_experts experts;
    tess_activation activation;
    tess_rope_opts rope[2]; /* the second is the windowed layers', if its struct_size is set */
    bool tied, attention_bias, mlp_bias, bidirectional;
    char *text; /* the JSON, which checkpoints carry along */
} llama_config;

/* Reads the config of `model`: a folder's config.json, a checkpoint's own, or the one
 * beside a file of weights. A field that would change the model and is not implemented is an error.
 * Release `config` after a failure too. */
tess_status llama_config_read(llama_config *config, const char *model);

/* The same for the config that is stored in a checkpoint. */
tess_status llama_config_load(llama_config *config, const char *checkpoint);

/* Gives the model a head of its own, in `text` too. */
tess_status llama_config_untie(llama_config *config);

void llama_config_release(llama_config *config);

/* The name of a field in which the two describe different models, or NULL. */
const char *llama_config_difference(const llama_config *a, const llama_config *b);

#endif
