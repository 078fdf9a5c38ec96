#include "common.h"
#include "fields.h"

#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <tessera/files.h>
#include <unistd.h>

enum { MAX_LAYERS = 1 << 16 };

static tess_status find_family(llama_config *c, const json_t *root) {
    char known[256] = "but the families are";
    for (c->family = llama_families; c->family->model_type; c->family++) {
        const char *type = c->family->model_type;
        if (!llama_field(root, "model_type") || llama_field_is(root, "model_type", type)) break;
        snprintf(known + strlen(known), sizeof known - strlen(known), " %s", type);
    }
    if (!c->family->model_type)
        return llama_refuse(TESS_ERR_UNSUPPORTED, root, "model_type", known);
    const json_t *class_name = json_array_get(llama_field(root, "architectures"), 0);
    const char *name = json_string_value(class_name);
    if (!class_name || (name && strcasecmp(name, c->family->architecture) == 0)) return TESS_OK;
    snprintf(known, sizeof known, "but only %s is supported", c->family->architecture);
    return llama_refuse(TESS_ERR_UNSUPPORTED, root, "architectures", known);
}

/* A field that is null stays so, since there it often means "none". */
static tess_status add_defaults(json_t *root, const llama_family *family) {
    char text[512];
    snprintf(text, sizeof text, "%s", family->defaults);
    for (char *quote = text; (quote = strchr(quote, '\''));) *quote = '"';
    if (json_object_update_missing_new(root, json_loads(text, 0, NULL)) == 0) return TESS_OK;
    return FAIL(TESS_ERR_CORRUPT, "the defaults of %s cannot be added", family->model_type);
}

static tess_status check_supported(const llama_config *c, const json_t *root) {
    static const char *const features[] = {"attention_dropout",
                                           "resid_pdrop",
                                           "embd_pdrop",
                                           "attn_logit_softcapping",
                                           "final_logit_softcapping",
                                           "rope_interleaved",
                                           "quantization_config",
                                           "router_jitter_noise",
                                           "sliding_window"};
    for (int i = 0; i < COUNT(features) - (c->family->windows != LLAMA_NO_WINDOWS); i++) {
        if (llama_field_is_off(root, features[i])) continue;
        return llama_refuse(TESS_ERR_UNSUPPORTED, root, features[i], "which is not supported");
    }
    return TESS_OK;
}

static tess_status read_shape(llama_config *c, const json_t *root) {
    TRY(llama_read_extent(root, "hidden_size", &c->hidden));
    TRY(llama_read_extent(root, "intermediate_size", &c->ffn));
    TRY(llama_read_extent(root, "num_hidden_layers", &c->layers));
    TRY(llama_read_extent(root, "num_attention_heads", &c->heads));
    TRY(llama_read_extent(root, "vocab_size", &c->vocab));
    c->kv_heads = c->heads;
    TRY(llama_read_extent(root, "num_key_value_heads", &c->kv_heads));
    c->head_dim = c->hidden % c->heads ? 0 : c->hidden / c->heads;
    if (!c->head_dim && !llama_field(root, "head_dim")) {
        return llama_refuse(TESS_ERR_CORRUPT, root, "num_attention_heads",
                            "which does not divide \"hidden_size\"");
    }
    TRY(llama_read_extent(root, "head_dim", &c->head_dim));
    if (c->heads % c->kv_heads) {
        return llama_refuse(TESS_ERR_CORRUPT, root, "num_key_value_heads",
                            "which does not divide \"num_attention_heads\"");
    }
    if (c->head_dim % 2 || c->heads * c->head_dim > LLAMA_MAX_EXTENT) {
        return FAIL(TESS_ERR_UNSUPPORTED,
                    "\"head_dim\" is %lld, but must be even, and all heads at most 2^24 wide",
                    (long long)c->head_dim);
    }
    if (c->layers <= MAX_LAYERS) return TESS_OK;
    return llama_refuse(TESS_ERR_UNSUPPORTED, root, "num_hidden_layers",
                        "but must be at most 65536");
}

static tess_status read_embedding(llama_config *c, const json_t *root) {
    TRY(llama_read_switch(root, "tie_word_embeddings", &c->tied));
    const json_t *pad = llama_field(root, "pad_token_id");
    if (!pad) return TESS_OK;
    const double id = json_number_value(pad);
    if (!json_is_number(pad) || id != floor(id) || id < -(double)c->vocab ||
        id >= (double)c->vocab) {
        return llama_refuse(TESS_ERR_CORRUPT, root, "pad_token_id",
                            "which is not in the vocabulary");
    }
    c->pad_token = ((int64_t)id + c->vocab) % c->vocab;
    return TESS_OK;
}

static tess_status read_activation(llama_config *c, const json_t *root) {
    static const struct {
        const char *name;
        tess_activation function;
    } known[] = {{"silu", TESS_SILU},           {"swish", TESS_SILU},
                 {"gelu", TESS_GELU},           {"gelu_python", TESS_GELU},
                 {"gelu_new", TESS_GELU_TANH},  {"gelu_pytorch_tanh", TESS_GELU_TANH},
                 {"gelu_fast", TESS_GELU_TANH}, {"gelu_accurate", TESS_GELU_TANH}};
    const char *key = c->family->reads & LLAMA_READS_GEMMA ? "hidden_activation" : "hidden_act";
    for (int i = 0; i < COUNT(known); i++) {
        c->activation = known[i].function;
        if (!llama_field(root, key) || llama_field_is(root, key, known[i].name)) return TESS_OK;
    }
    return llama_refuse(TESS_ERR_UNSUPPORTED, root, key,
                        "but only SiLU, GELU and its tanh form are supported");
}

static tess_status read_family_keys(llama_config *c, const json_t *root) {
    const unsigned reads = c->family->reads;
    c->attention_scale = 1 / sqrt((double)c->head_dim);
    if (reads & LLAMA_READS_ATTENTION_BIAS) {
        TRY(llama_read_switch(root, "attention_bias", &c->attention_bias));
    }
    if (reads & LLAMA_READS_MLP_BIAS) TRY(llama_read_switch(root, "mlp_bias", &c->mlp_bias));
    if (reads & LLAMA_READS_MULTIPLIERS) {
        TRY(llama_read_positive(root, "embedding_multiplier", &c->embedding_scale));
        TRY(llama_read_positive(root, "residual_multiplier", &c->residual_scale));
        TRY(llama_read_positive(root, "attention_multiplier", &c->attention_scale));
        TRY(llama_read_positive(root, "logits_scaling", &c->logit_divisor));
    }
    if (reads & LLAMA_READS_GEMMA) {
        double scalar = 0;
        TRY(llama_read_positive(root, "query_pre_attn_scalar", &scalar));
        TRY(llama_read_switch(root, "use_bidirectional_attention", &c->bidirectional));
        c->attention_scale = 1 / sqrt(scalar);
        c->embedding_scale = sqrt((double)c->hidden);
    }
    c->bidirectional |= json_is_false(llama_field(root, "is_causal"));
    return TESS_OK;
}

static tess_status read_unrotated(llama_config *c, const json_t *root) {
    if (!(c->family->reads & LLAMA_READS_NO_ROPE_LAYERS)) return TESS_OK;
    const json_t *list = llama_field(root, "no_rope_layers");
    int64_t interval = 0;
    if (!list) TRY(llama_read_extent(root, "no_rope_layer_interval", &interval));
    for (int64_t i = 0; i < c->layers; i++) {
        const json_t *rotates = json_array_get(list, i);
        if (list && !json_is_number(rotates) && !json_is_boolean(rotates)) {
            return llama_refuse(TESS_ERR_CORRUPT, root, "no_rope_layers",
                                "but must list 0 or 1 for each layer");
        }
        const bool plain =
            list ? !json_is_true(rotates) && !json_number_value(rotates) : (i + 1) % interval == 0;
        if (plain) c->kinds[i] |= LLAMA_UNROTATED;
    }
    return TESS_OK;
}

static tess_status read_layer_types(llama_config *c, const json_t *root) {
    const json_t *list = llama_field(root, "layer_types");
    bool good = json_array_size(list) == (size_t)c->layers;
    for (int64_t i = 0; good && i < c->layers; i++) {
        const char *type = json_string_value(json_array_get(list, i));
        if (type && strcmp(type, "sliding_attention") == 0) c->kinds[i] |= LLAMA_WINDOWED;
        good = c->kinds[i] & LLAMA_WINDOWED || (type && strcmp(type, "full_attention") == 0);
    }
    if (good) return TESS_OK;
    return llama_refuse(TESS_ERR_UNSUPPORTED, root, "layer_types",
                        "but must list \"full_attention\" or \"sliding_attention\" for each layer");
}

static tess_status choose_windowed(llama_config *c, const json_t *root, bool used) {
    const llama_windows rule = c->family->windows;
    if (rule >= LLAMA_LATE_WINDOWS && llama_field(root, "layer_types")) {
        return read_layer_types(c, root);
    }
    int64_t number = 0;
    if (rule == LLAMA_PATTERN_WINDOWS) {
        TRY(llama_read_extent(root, "sliding_window_pattern", &number));
    } else if (rule == LLAMA_LATE_WINDOWS && !llama_field_is_off(root, "max_window_layers")) {
        TRY(llama_read_extent(root, "max_window_layers", &number));
    }
    for (int64_t i = 0; i < c->layers; i++) {
        const bool windowed = rule == LLAMA_PATTERN_WINDOWS     ? (i + 1) % number
                              : rule == LLAMA_UNROTATED_WINDOWS ? used && c->kinds[i]
                                                                : used && i >= number;
        if (windowed) c->kinds[i] |= LLAMA_WINDOWED;
    }
    return TESS_OK;
}

static tess_status read_windows(llama_config *c, const json_t *root) {
    const llama_windows rule = c->family->windows;
    bool allowed = true;
    if (rule >= LLAMA_SWITCHED_WINDOWS && rule <= LLAMA_UNROTATED_WINDOWS) {
        TRY(llama_read_switch(root, "use_sliding_window", &allowed));
    }
    TRY(choose_windowed(c, root, allowed && !llama_field_is_off(root, "sliding_window")));
    bool any = false;
    for (int64_t i = 0; i < c->layers; i++) any |= c->kinds[i] & LLAMA_WINDOWED;
    if (!any) return TESS_OK;
    if (!allowed && rule == LLAMA_LATE_WINDOWS) {
        return FAIL(TESS_ERR_CORRUPT,
                    "\"layer_types\" has sliding layers, but \"use_sliding_window\" is not set");
    }
    TRY(llama_read_extent(root, "sliding_window", &c->window));
    /* Each of transformers' two ways to look ahead has its own idea of the window. */
    if (json_is_true(llama_field(root, "use_bidirectional_attention")) && c->bidirectional) {
        c->window = c->window / 2 + 1;
    } else if (c->bidirectional) {
        c->window++;
    }
    return TESS_OK;
}

static tess_status read_fields(llama_config *c, json_t *root) {
    TRY(find_family(c, root));
    TRY(add_defaults(root, c->family));
    TRY(check_supported(c, root));
    TRY(read_shape(c, root));
    TRY(read_embedding(c, root));
    TRY(read_activation(c, root));
    TRY(read_family_keys(c, root));
    TRY(llama_read_positive(root, "rms_norm_eps", &c->norm_eps));
    TRY(llama_read_positive(root, "initializer_range", &c->init_deviation));
    c->kinds = calloc(c->layers, sizeof *c->kinds);
    if (!c->kinds) return FAIL(TESS_ERR_MEMORY, "out of memory");
    TRY(read_unrotated(c, root));
    TRY(read_windows(c, root));
    TRY(llama_read_experts(c, root));
    return llama_read_rope(c, root);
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
                             .embedding_scale = 1,
                             .residual_scale = 1,
                             .logit_divisor = 1,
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
    for (int i = 0; i < COUNT(config->rope); i++) {
        free((void *)config->rope[i].short_factors);
        free((void *)config->rope[i].long_factors);
    }
    free(config->kinds);
    free(config->text);
    *config = (llama_config){0};
}

static bool same_scaling(const tess_rope_opts *a, const tess_rope_opts *b) {
    if (memcmp(a, b, offsetof(tess_rope_opts, short_factors)) != 0) return false;
    const size_t bytes = a->dims / 2 * sizeof(double);
    return !a->short_factors || (memcmp(a->short_factors, b->short_factors, bytes) == 0 &&
                                 memcmp(a->long_factors, b->long_factors, bytes) == 0);
}

const char *llama_config_difference(const llama_config *a, const llama_config *b) {
    if (a->family != b->family) return "model_type";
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
    if (a->activation != b->activation) return "hidden_act";
    if (a->attention_bias != b->attention_bias) return "attention_bias";
    if (a->mlp_bias != b->mlp_bias) return "mlp_bias";
    if (a->bidirectional != b->bidirectional) return "is_causal";
    if (a->window != b->window) return "sliding_window";
    for (int64_t i = 0; i < a->layers; i++) {
        const int kinds = a->kinds[i] ^ b->kinds[i];
        if (kinds & LLAMA_SPARSE) return "mlp_only_layers";
        if (kinds) return kinds & LLAMA_UNROTATED ? "no_rope_layers" : "layer_types";
    }
    if (a->experts.count != b->experts.count) return "num_local_experts";
    if (a->experts.top_k != b->experts.top_k) return "num_experts_per_tok";
    if (a->experts.width != b->experts.width) return "moe_intermediate_size";
    if (a->experts.renormalise != b->experts.renormalise) return "norm_topk_prob";
    if (a->embedding_scale != b->embedding_scale) return "embedding_multiplier";
    if (a->residual_scale != b->residual_scale) return "residual_multiplier";
    if (a->logit_divisor != b->logit_divisor) return "logits_scaling";
    if (a->attention_scale != b->attention_scale) {
        return a->family->reads & LLAMA_READS_GEMMA ? "query_pre_attn_scalar"
                                                    : "attention_multiplier";
    }
    for (int i = 0; i < COUNT(a->rope); i++) {
        if (a->rope[i].theta != b->rope[i].theta) return "rope_theta";
        if (!same_scaling(&a->rope[i], &b->rope[i])) return "rope_scaling";
    }
    return NULL;
}
