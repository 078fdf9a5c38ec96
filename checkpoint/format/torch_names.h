/* From the keys of a PyTorch state dict to Tessera's names.
 *
 * DCP flattens nested dicts by joining their keys with dots. A key is given here as a path whose
 * levels are joined by "/" where the checkpoint still knows them. */
#ifndef TESS_CHECKPOINT_FORMAT_TORCH_NAMES_H
#define TESS_CHECKPOINT_FORMAT_TORCH_NAMES_H

#include <tessera/base.h>

/* What the keys of one checkpoint show about its nesting. Start from zeros. */
typedef struct tess_torch_names {
    bool exact; /* set by the caller: a dot never stands for a level, as in torch.save's files */
    const char *wrapper; /* a path that starts with the levels around "model", such as "app/" */
    size_t wrapper_bytes;
    bool has_model_level;
    bool has_rival;     /* of the wrapper's model, outside the wrapper */
    bool has_model_key; /* a top-level key starts with "model." */
    bool has_bare_key;  /* a top-level key is one that only a model's own state dict would have */
    bool has_nested_key;
    bool has_levels;
} tess_torch_names;

/* Shows it one tensor's path, which must outlive `names`. Survey them all, then show them all to
 * tess_torch_names_check_rival, before mapping any. */
void tess_torch_names_survey(tess_torch_names *names, const char *path);

/* A wrapper is dropped only if nothing outside it might be the model too, as an EMA copy might. */
void tess_torch_names_check_rival(tess_torch_names *names, const char *path);

/* The name, for free(), of a tensor or a small value. */
tess_status tess_torch_names_map(const tess_torch_names *names, const char *path, bool is_tensor,
                                 char **name);

#endif
