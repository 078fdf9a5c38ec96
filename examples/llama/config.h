/* A Llama's shape and constants, from a Hugging Face config.json. */
#ifndef LLAMA_CONFIG_H
#define LLAMA_CONFIG_H

#include <tessera/base.h>

typedef struct llama_config {
    int64_t hidden, ffn, layers, heads, kv_heads, head_dim, vocab;
    int64_t pad_token; /* its embedding gets no gradient from look-ups; -1 if there is none */
    double norm_eps, init_deviation;
    /* RoPE's frequencies are divided by `rope_factor`: all of them or, with Llama 3's scaling,
     * those that turn fewer than `rope_low` times in `rope_context` positions, and in part those
     * that turn up to `rope_high` times. */
    double rope_theta, rope_factor, rope_low, rope_high;
    double rope_context; /* 0 without Llama 3's scaling */
    bool tied;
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

/* Fills the table of llama_rope_args, in host memory. */
void llama_config_rope_table(const llama_config *config, int64_t seq, float *table);

#endif
