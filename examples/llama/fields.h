/* Reading the fields of a config.json. */
#ifndef LLAMA_FIELDS_H
#define LLAMA_FIELDS_H

#include "config.h"

#include <jansson.h>

/* NULL if the field is absent or null. */
json_t *llama_field(const json_t *object, const char *key);

/* Fails with the field's name and value, and then `why`. */
tess_status llama_refuse(tess_status status, const json_t *object, const char *key,
                         const char *why);

/* An absent field leaves *out, which is its default, or else must be 0. */
tess_status llama_read_extent(const json_t *object, const char *key, int64_t *out);
tess_status llama_read_positive(const json_t *object, const char *key, double *out);

/* An absent field is false. */
tess_status llama_read_switch(const json_t *object, const char *key, bool *out);

/* Whether the field is this string, in either case. */
bool llama_field_is(const json_t *object, const char *key, const char *word);

/* Whether the field is absent, false or 0. */
bool llama_field_is_off(const json_t *object, const char *key);

/* experts.c: sets config->experts, and marks the layers that have them. */
tess_status llama_read_experts(llama_config *config, const json_t *root);

/* rope.c: sets config->rope, given the family and head_dim. */
tess_status llama_read_rope(llama_config *config, const json_t *root);

#endif
