/* From the keys of a PyTorch state dict to Tessera's names.
 *
 * DCP flattens nested dicts by joining their keys with dots. A key is given here as a path whose
 * levels are joined by "/" where the checkpoint still knows them. */
#ifndef TESS_CHECKPOINT_FORMAT_TORCH_NAMES_H
#define TESS_CHECKPOINT_FORMAT_TORCH_NAMES_H

#include <tessera/base.h>

/* What the keys of one checkpoint show about its nesting. Start from zeros. */
typedef struct tess_torch_names {
    const char *wrapper; /* a path that starts with the levels around "model", such as "app/" */
    size_t wrapper_bytes;
    bool has_model_level;
    bool has_model_key; /* a top-level key starts with "model." */
    bool has_bare_key;  /* a top-level key is one that only a model's own state dict would have */
    bool has_nested_key;
} tess_torch_names;

/* Shows it one tensor's path, which must outlive `names`. Survey them all before mapping any. */
void tess_torch_names_survey(tess_torch_names *names, const char *path);

/* The name, for free(), of a tensor or a small value. */
tess_status tess_torch_names_map(const tess_torch_names *names, const char *path, bool is_tensor,
                                 char **name);

#endif
