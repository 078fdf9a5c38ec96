#include "config.h"

#include "common.h"

#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <tessera/files.h>
#include <unistd.h>

/* No extent may pass this, so products of a few extents stay far below 2^63. */
enum { MAX_EXTENT = 1 << 24, MAX_LAYERS = 1 << 16 };

/* As in transformers, null means the same as absent. */
static json_t *field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static tess_status refuse(tess_status status, const char *key, const json_t *value,
                          const char *why) {
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    tess_error_set(status, "\"%s\" is %.80s, %s", key, text ? text : "missing", why);
    free(text);
    return status;
}

/* An absent field leaves *out, which is its default, or else must be 0. */
static tess_status read_extent(const json_t *object, const char *key, int64_t *out) {
    const json_t *value = field(object, key);
    if (!value && *out > 0) return TESS_OK;
    const double number = json_number_value(value);
    if (number < 1 || number > MAX_EXTENT || number != floor(number)) {
        return refuse(TESS_ERR_CORRUPT, key, value, "but must be a whole number from 1 to 2^24");
    }
    *out = (int64_t)number;
    return TESS_OK;
}

static tess_status read_positive(const json_t *object, const char *key, double *out) {
    const json_t *value = field(object, key);
    if (!value && *out > 0) return TESS_OK;
    *out = json_number_value(value);
    if (*out > 0) return TESS_OK;
    return refuse(TESS_ERR_CORRUPT, key, value, "but must be a number above 0");
}

static bool is_word(const json_t *value, const char *word) {
    return json_is_string(value) && strcasecmp(json_string_value(value), word) == 0;
}

static bool is_off(const json_t *value) {
    return !value || json_is_false(value) || (json_is_number(value) && !json_number_value(value));
}

static tess_status check_supported(const json_t *root) {
    static const char *const features[] = {
        "attention_bias",      "mlp_bias",          "attention_dropout", "rope_interleaved",
        "quantization_config", "num_local_experts", "sliding_window"};
    const json_t *type = field(root, "model_type"), *act = field(root, "hidden_act");
    const json_t *classes = field(root, "architectures");
    if (type && !is_word(type, "llama")) {
        return refuse(TESS_ERR_UNSUPPORTED, "model_type", type, "but only \"llama\" is supported");
    }
    if (json_array_size(classes) && !is_word(json_array_get(classes, 0), "LlamaForCausalLM")) {
        return refuse(TESS_ERR_UNSUPPORTED, "architectures", classes,
                      "but only LlamaForCausalLM is supported");
    }
    if (act && !is_word(act, "silu") && !is_word(act, "swish")) {
        return refuse(TESS_ERR_UNSUPPORTED, "hidden_act", act, "but only \"silu\" is supported");
    }
    for (int i = 0; i < COUNT(features); i++) {
        const json_t *value = field(root, features[i]);
        if (is_off(value)) continue;
        return refuse(TESS_ERR_UNSUPPORTED, features[i], value, "which is not supported");
    }
    return TESS_OK;
}

static tess_status read_shape(llama_config *c, const json_t *root) {
    TRY(read_extent(root, "hidden_size", &c->hidden));
    TRY(read_extent(root, "intermediate_size", &c->ffn));
    TRY(read_extent(root, "num_hidden_layers", &c->layers));
    TRY(read_extent(root, "num_attention_heads", &c->heads));
    TRY(read_extent(root, "vocab_size", &c->vocab));
    c->kv_heads = c->heads;
    TRY(read_extent(root, "num_key_value_heads", &c->kv_heads));
    c->head_dim = c->hidden % c->heads ? 0 : c->hidden / c->heads;
    if (!c->head_dim && !field(root, "head_dim")) {
        return refuse(TESS_ERR_CORRUPT, "num_attention_heads", field(root, "num_attention_heads"),
                      "which does not divide \"hidden_size\"");
    }
    TRY(read_extent(root, "head_dim", &c->head_dim));
    if (c->heads % c->kv_heads) {
        return refuse(TESS_ERR_CORRUPT, "num_key_value_heads", field(root, "num_key_value_heads"),
                      "which does not divide \"num_attention_heads\"");
    }
    if (c->head_dim % 2 || c->heads * c->head_dim > MAX_EXTENT) {
        return FAIL(TESS_ERR_UNSUPPORTED,
                    "\"head_dim\" is %lld, but must be even, and all heads at most 2^24 wide",
                    (long long)c->head_dim);
    }
    if (c->layers <= MAX_LAYERS) return TESS_OK;
    return refuse(TESS_ERR_UNSUPPORTED, "num_hidden_layers", field(root, "num_hidden_layers"),
                  "but must be at most 65536");
}

static tess_status read_embedding(llama_config *c, const json_t *root) {
    const json_t *tied = field(root, "tie_word_embeddings"), *pad = field(root, "pad_token_id");
    c->tied = json_is_true(tied);
    if (!c->tied && !is_off(tied)) {
        return refuse(TESS_ERR_CORRUPT, "tie_word_embeddings", tied, "but must be true or false");
    }
    if (!pad) return TESS_OK;
    const double id = json_number_value(pad);
    if (!json_is_number(pad) || id != floor(id) || id < -(double)c->vocab ||
        id >= (double)c->vocab) {
        return refuse(TESS_ERR_CORRUPT, "pad_token_id", pad, "which is not in the vocabulary");
    }
    c->pad_token = ((int64_t)id + c->vocab) % c->vocab;
    return TESS_OK;
}

static tess_status read_rope_scaling(llama_config *c, const json_t *root, const json_t *rope) {
    const char *key = field(rope, "rope_type") ? "rope_type" : "type";
    const json_t *type = field(rope, key);
    if (is_word(type, "default") || (!type && !field(rope, "factor"))) return TESS_OK;
    if (!is_word(type, "linear") && !is_word(type, "llama3")) {
        return refuse(TESS_ERR_UNSUPPORTED, key, type,
                      "but only \"default\", \"linear\" and \"llama3\" are supported");
    }
    c->rope_factor = 0;
    TRY(read_positive(rope, "factor", &c->rope_factor));
    if (is_word(type, "linear")) return TESS_OK;
    c->rope_context = json_number_value(field(root, "max_position_embeddings"));
    const char *original = "original_max_position_embeddings";
    TRY(read_positive(field(root, original) ? root : rope, original, &c->rope_context));
    TRY(read_positive(rope, "low_freq_factor", &c->rope_low));
    TRY(read_positive(rope, "high_freq_factor", &c->rope_high));
    if (c->rope_high > c->rope_low) return TESS_OK;
    return FAIL(TESS_ERR_CORRUPT, "\"high_freq_factor\" must be above \"low_freq_factor\"");
}

/* transformers 4 writes "rope_theta" beside "rope_scaling"; 5 puts all in "rope_parameters", and
 * passes over that where "rope_scaling" has anything in it. */
static tess_status read_rope(llama_config *c, const json_t *root) {
    const json_t *older = field(root, "rope_scaling"), *newer = field(root, "rope_parameters");
    const bool scaled = json_is_object(older) ? json_object_size(older) > 0 : older != NULL;
    const char *key = scaled ? "rope_scaling" : "rope_parameters", *name;
    json_t *rope = field(root, key), *value;
    if (rope && !json_is_object(rope)) {
        return refuse(TESS_ERR_CORRUPT, key, rope, "but must be an object or null");
    }
    json_object_foreach(rope, name, value) {
        if (!field(value, "rope_theta") && !field(value, "rope_type")) continue;
        return FAIL(TESS_ERR_UNSUPPORTED, "\"%s\" is given by layer type (\"%s\")", key, name);
    }
    const json_t *const places[] = {root, rope};
    for (int i = 0; i < COUNT(places); i++) {
        TRY(read_positive(places[i], "rope_theta", &c->rope_theta));
        const json_t *partial = field(places[i], "partial_rotary_factor");
        if (partial && json_number_value(partial) != 1) {
            return refuse(TESS_ERR_UNSUPPORTED, "partial_rotary_factor", partial,
                          "but only 1 is supported");
        }
    }
    const json_t *theta = field(newer, "rope_theta");
    if (theta && json_number_value(theta) != c->rope_theta) {
        return FAIL(TESS_ERR_CORRUPT,
                    "\"rope_parameters\" has a \"rope_theta\" of %g, but beside \"rope_scaling\" "
                    "transformers takes %g; put all in \"rope_parameters\"",
                    json_number_value(theta), c->rope_theta);
    }
    return tess_error_wrap(read_rope_scaling(c, root, rope), "in \"%s\"", key);
}

static tess_status read_fields(llama_config *c, const json_t *root) {
    TRY(check_supported(root));
    TRY(read_shape(c, root));
    TRY(read_embedding(c, root));
    TRY(read_positive(root, "rms_norm_eps", &c->norm_eps));
    TRY(read_positive(root, "initializer_range", &c->init_deviation));
    return read_rope(c, root);
}

static tess_status load_json(const char *text, json_t **root) {
    char *strict = NULL;
    TRY(tess_config_to_json(text, &strict));
    *root = json_loads(strict, 0, NULL);
    free(strict);
    return *root ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
}

static tess_status parse(llama_config *config, const char *text) {
    *config = (llama_config){.pad_token = -1,
                             .norm_eps = 1e-6,
                             .init_deviation = 0.02,
                             .rope_theta = 10000,
                             .rope_factor = 1,
                             .text = strdup(text)};
    if (!config->text) return FAIL(TESS_ERR_MEMORY, "out of memory");
    json_t *root = NULL;
    TRY(load_json(text, &root));
    const tess_status status = read_fields(config, root);
    json_decref(root);
    return status;
}

tess_status llama_config_load(llama_config *config, const char *checkpoint) {
    *config = (llama_config){0};
    tess_reader *reader = NULL;
    TRY(tess_reader_create(checkpoint, NULL, &reader));
    const tess_stored_value *text = tess_reader_find_value(reader, "config", TESS_EVERY_RANK);
    const tess_status status = text && text->value.kind == TESS_VALUE_STRING
                                   ? parse(config, text->value.data)
                                   : FAIL(TESS_ERR_NOT_FOUND, "it holds no model config");
    tess_reader_release(&reader);
    return tess_error_wrap(status, "%s", checkpoint);
}

static tess_status read_file(llama_config *config, const char *path) {
    char *text = NULL;
    TRY(tess_error_wrap(tess_file_read_text(path, &text), "--model needs a Hugging Face folder"));
    const tess_status status = parse(config, text);
    free(text);
    return tess_error_wrap(status, "%s", path);
}

tess_status llama_config_read(llama_config *config, const char *model) {
    *config = (llama_config){0};
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/config.json", model);
    if (access(path, F_OK) == 0 || access(model, F_OK) != 0) return read_file(config, path);
    const tess_status status = llama_config_load(config, model);
    if (status != TESS_ERR_NOT_FOUND) {
        return tess_error_wrap(status, "--model needs a Hugging Face folder or a checkpoint");
    }
    if (!is_folder(model)) {
        const char *slash = strrchr(model, '/');
        snprintf(path, sizeof path, "%.*sconfig.json", slash ? (int)(slash + 1 - model) : 0, model);
    }
    return read_file(config, path);
}

tess_status llama_config_untie(llama_config *config) {
    json_t *root = NULL;
    TRY(load_json(config->text, &root));
    const bool set = json_object_set_new(root, "tie_word_embeddings", json_false()) == 0;
    free(config->text);
    config->text = set ? json_dumps(root, JSON_INDENT(2)) : NULL;
    config->tied = false;
    json_decref(root);
    return config->text ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
}

void llama_config_release(llama_config *config) {
    free(config->text);
    config->text = NULL;
}

const char *llama_config_difference(const llama_config *a, const llama_config *b) {
    if (a->hidden != b->hidden) return "hidden_size";
    if (a->ffn != b->ffn) return "intermediate_size";
    if (a->layers != b->layers) return "num_hidden_layers";
    if (a->heads != b->heads) return "num_attention_heads";
    if (a->kv_heads != b->kv_heads) return "num_key_value_heads";
    if (a->head_dim != b->head_dim) return "head_dim";
    if (a->vocab != b->vocab) return "vocab_size";
    if (a->tied != b->tied) return "tie_word_embeddings";
    if (a->pad_token != b->pad_token) return "pad_token_id";
    if (a->norm_eps != b->norm_eps) return "rms_norm_eps";
    if (a->rope_theta != b->rope_theta) return "rope_theta";
    const bool same_scaling = a->rope_factor == b->rope_factor && a->rope_low == b->rope_low &&
                              a->rope_high == b->rope_high && a->rope_context == b->rope_context;
    return same_scaling ? NULL : "rope_scaling";
}

static double rope_frequency(const llama_config *c, int64_t pair) {
    const double plain = pow(c->rope_theta, -2.0 * (double)pair / (double)c->head_dim);
    if (c->rope_context == 0) return plain / c->rope_factor;
    const double turns = c->rope_context * plain / (2 * M_PI);
    const double kept = fmin(1, fmax(0, (turns - c->rope_low) / (c->rope_high - c->rope_low)));
    return plain * (kept + (1 - kept) / c->rope_factor);
}

void llama_config_rope_table(const llama_config *config, int64_t seq, float *table) {
    const int64_t half = config->head_dim / 2;
    for (int64_t pair = 0; pair < half; pair++) {
        /* Angles are rounded to f32, as they were when the model was pretrained. */
        const float frequency = (float)rope_frequency(config, pair);
        for (int64_t t = 0; t < seq; t++) {
            table[2 * half * t + pair] = cosf((float)t * frequency);
            table[2 * half * t + half + pair] = sinf((float)t * frequency);
        }
    }
}
