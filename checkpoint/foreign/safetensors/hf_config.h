/* The two fields of a Hugging Face config.json that depend on how the weights are written. */
#ifndef TESS_CHECKPOINT_FOREIGN_SAFETENSORS_HF_CONFIG_H
#define TESS_CHECKPOINT_FOREIGN_SAFETENSORS_HF_CONFIG_H

#include <tessera/base.h>

/* Fails as tess_config_to_json does. `untied`: whether it sets tie_word_embeddings to false. */
tess_status tess_hf_config_check(const char *config, bool *untied);

/* A copy of `config` for free(), in which any "dtype" or "torch_dtype" names `dtype`, as
 * transformers loads the weights in that type. All else stays byte for byte. */
tess_status tess_hf_config_with_dtype(const char *config, tess_dtype dtype, char **out);

#endif
