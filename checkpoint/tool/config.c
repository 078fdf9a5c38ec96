/* A Hugging Face config must describe the weights that it is written with. */
#include "convert.h"

#include <fnmatch.h>
#include <limits.h>

/* Families that compute the same from the same config, and those whose shapes are known here. */
#define PLAIN_FAMILIES "llama mistral qwen2 phi3"
#define KNOWN_FAMILIES                                                                             \
    PLAIN_FAMILIES " qwen3 olmo2 granite smollm3 gemma gemma2 gemma3_text mixtral qwen3_moe gpt2"
#define TIED_FAMILIES "gemma gemma2 gemma3_text smollm3 gpt2"

/* Keys that the weights' shapes settle. */
#define SHAPE_KEYS "vocab_size hidden_size intermediate_size num_hidden_layers n_embd n_layer"
/* Keys of no consequence for what the model computes. */
static const char *const idle_keys[] = {"_*",
                                        "*token_id*",
                                        "*dropout*",
                                        "*pdrop",
                                        "*dtype",
                                        "transformers_*",
                                        "architectures",
                                        "auto_map",
                                        "use_cache",
                                        "initializer_range",
                                        "pretraining_tp",
                                        "*2id",
                                        "id2*",
                                        "output_*",
                                        "tie_word_embeddings",
                                        "*quantization*",
                                        "max_length",
                                        "task_specific_params",
                                        "return_dict",
                                        "transformers.js*",
                                        "unsloth*",
                                        "is_llama_config",
                                        "use_sliding_window"};
static const char *const arithmetic_keys[] = {"rope*",
                                              "*_rope*",
                                              "*rotary*",
                                              "*_eps",
                                              "*epsilon",
                                              "*_act",
                                              "*activation*",
                                              "*head*",
                                              "*bias*",
                                              "*window*",
                                              "layer_types",
                                              "*multiplier",
                                              "*scal*",
                                              "*softcap*",
                                              "*expert*",
                                              "*topk*",
                                              "*_size",
                                              "*layers",
                                              "n_*",
                                              "clip_qkv",
                                              "*causal",
                                              "*bidirectional*",
                                              "*norm*",
                                              "*parallel*",
                                              "alibi",
                                              "model_type",
                                              "*max_position_embeddings"};
/* What an absent key means in the plain families. */
#define DEFAULTS                                                                                   \
    "{\"rope_theta\": 10000, \"rope_type\": \"default\", \"hidden_act\": \"silu\", "               \
    "\"attention_bias\": false, \"mlp_bias\": false, \"partial_rotary_factor\": 1}"

bool is_listed(const char *word, const char *list) {
    const size_t length = strlen(word);
    for (const char *at = list; length && (at = strstr(at, word)); at++) {
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || !at[length])) return true;
    }
    return false;
}

static bool matches_any(const char *key, const char *const *patterns, size_t count) {
    while (count && fnmatch(patterns[count - 1], key, 0) != 0) count--;
    return count > 0;
}

bool is_set(const json_t *value) {
    if (json_is_array(value) || json_is_object(value))
        return json_array_size(value) + json_object_size(value) > 0;
    return value && !json_is_null(value) && !json_is_false(value);
}

tess_status parse_config(const char *text, json_t **config) {
    char *strict = NULL;
    TRY(tess_config_to_json(text, &strict));
    *config = json_loads(strict, 0, NULL);
    free(strict);
    return *config ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
}

json_t *config_of(const tess_reader *reader) {
    const tess_stored_value *text = tess_reader_find_value(reader, "config", TESS_EVERY_RANK);
    json_t *config = NULL;
    if (text && text->value.kind == TESS_VALUE_STRING)
        (void)parse_config(text->value.data, &config);
    return config;
}

/* With the fewest digits that keep every number. */
tess_status set_config(conversion *c, const json_t *config) {
    bool same = false;
    for (int digits = 15; digits <= 17 && !same; digits++) {
        free(c->config);
        c->config = json_dumps(config, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
        json_t *again = c->config ? json_loads(c->config, 0, NULL) : NULL;
        same = json_equal(config, again);
        json_decref(again);
    }
    return same ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
}

tess_status read_configs(conversion *c) {
    c->stored_config = config_of(c->reader);
    const char *given = c->opts->config;
    if (!given) return TESS_OK;
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s%s", given, is_folder(given) ? "/config.json" : "");
    TRY(tess_error_wrap(tess_file_read_text(path, &c->config), "--config"));
    const tess_status status = parse_config(c->config, &c->given_config);
    return writes_hugging_face_folder(c->opts) ? tess_error_wrap(status, "%s", path) : TESS_OK;
}

static const char *family_of(const json_t *config) {
    return *text_at(config, "model_type") ? text_at(config, "model_type") : "llama";
}

static int64_t number_at(const json_t *config, const char *key, int64_t fallback) {
    const double value = json_number_value(json_object_get(config, key));
    return value >= 1 && value <= 1 << 30 ? (int64_t)value : fallback;
}

/* Extents that the config gives; 0 where it does not. */
typedef struct extents {
    int64_t vocabulary, hidden, ffn, layers, heads, kv_heads, head;
} extents;

static extents extents_of(const json_t *config) {
    const char *family = family_of(config);
    extents e = {number_at(config, "vocab_size", 0),
                 number_at(config, "hidden_size", number_at(config, "n_embd", 0))};
    if (!is_listed(family, KNOWN_FAMILIES)) return e;
    e.ffn = number_at(config, "intermediate_size", 0);
    e.layers = number_at(config, "num_hidden_layers", number_at(config, "n_layer", 0));
    e.heads = number_at(config, "num_attention_heads", 0);
    const bool own_kv = is_listed(family, "llama phi3 olmo2 granite");
    const bool own_head = e.heads && !is_listed(family, "qwen3 gemma gemma2 gemma3_text");
    e.kv_heads = number_at(config, "num_key_value_heads", own_kv ? e.heads : 0);
    e.head = number_at(config, "head_dim", own_head ? e.hidden / e.heads : 0);
    return e;
}

static tess_status check_shape(const extents *e, const output *out) {
    const int64_t q = e->heads * e->head, kv = e->kv_heads * e->head;
    const struct {
        const char *pattern;
        int64_t rows, columns;
    } expected[] = {{"model.embed_tokens.weight", e->vocabulary, e->hidden},
                    {"transformer.wte.weight", e->vocabulary, e->hidden},
                    {"wte.weight", e->vocabulary, e->hidden},
                    {"lm_head.weight", e->vocabulary, e->layers ? e->hidden : 0},
                    {"*.self_attn.q_proj.weight", q, e->layers ? e->hidden : 0},
                    {"*.self_attn.[kv]_proj.weight", kv},
                    {"*.self_attn.qkv_proj.weight", kv ? q + 2 * kv : 0},
                    {"*.self_attn.o_proj.weight", 0, q},
                    {"*.mlp.gate_proj.weight", e->ffn},
                    {"*.mlp.up_proj.weight", e->ffn},
                    {"*.mlp.gate_up_proj.weight", 2 * e->ffn},
                    {"*.mlp.down_proj.weight", 0, e->ffn}};
    const tess_shape *shape = &out->tensor->shape;
    if (shape->ndim != 2 || !tess_dtype_is_float(out->tensor->dtype)) return TESS_OK;
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        const tess_shape wanted =
            TESS_SHAPE(expected[i].rows ? expected[i].rows : shape->dims[0],
                       expected[i].columns ? expected[i].columns : shape->dims[1]);
        if (tess_shape_equal(shape, &wanted) || !matches(expected[i].pattern, out->name)) continue;
        return FAIL(TESS_ERR_ARGUMENT, "it makes '%s' %s, but that is %s", out->name,
                    tess_shape_format(&wanted).text, tess_shape_format(shape).text);
    }
    return TESS_OK;
}

/* One more than the number of the layer that a weight is in; 0 if it is in none. */
static int64_t depth_of(const char *name) {
    static const char *const stacks[] = {"model/model.layers.", "model/layers.",
                                         "model/transformer.h.", "model/h."};
    for (size_t i = 0; i < COUNT_OF(stacks); i++) {
        if (starts_with(name, stacks[i]))
            return smaller(strtoll(name + strlen(stacks[i]), NULL, 10), INT32_MAX) + 1;
    }
    return 0;
}

static tess_status are_equal(const view *a, const view *b, bool *equal) {
    float x[4096], y[4096];
    const int64_t numel = tess_shape_numel(&a->shape), step = COUNT_OF(x);
    *equal = tess_shape_equal(&a->shape, &b->shape);
    for (int64_t at = 0; a != b && *equal && at < numel; at += step) {
        const int64_t count = smaller(step, numel - at);
        TRY(view_read_range(a, TESS_F32, at, count, x));
        TRY(view_read_range(b, TESS_F32, at, count, y));
        *equal = memcmp((const char *)x, (const char *)y, (size_t)count * sizeof *x) == 0;
    }
    return TESS_OK;
}

static tess_status check_tie(const conversion *c, const view *embedding, const view *head) {
    const json_t *config = c->given_config, *key = json_object_get(config, "tie_word_embeddings");
    const char *family = family_of(config);
    if (!embedding || (!key && !is_listed(family, KNOWN_FAMILIES))) return TESS_OK;
    const bool tied = key ? is_set(key) : is_listed(family, TIED_FAMILIES);
    bool equal = true;
    if (tied && head) TRY(are_equal(embedding, head, &equal));
    if (!equal) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "it ties lm_head to the embedding (tie_word_embeddings), but "
                    "their weights differ");
    }
    const char *class_name =
        json_string_value(json_array_get(json_object_get(config, "architectures"), 0));
    const bool needs_head = !class_name || strstr(class_name, "LM");
    if (!tied && !head && needs_head && !tess_reader_find(c->reader, "model/lm_head.weight")) {
        return FAIL(TESS_ERR_ARGUMENT, "it does not tie lm_head to the embedding "
                                       "(tie_word_embeddings), but there is no lm_head.weight");
    }
    if (!tied && head == embedding)
        complain("warning: --config unties lm_head from the embedding, so each gets a copy");
    return TESS_OK;
}

/* `sized` becomes true if the weights have confirmed the keys that give their shapes. */
static tess_status check_weights(const conversion *c, bool *sized) {
    const json_t *config = c->given_config;
    const extents e = extents_of(config);
    const view *embedding = NULL, *head = NULL;
    int64_t layers = 0;
    for (const output *out = c->outputs; out < c->outputs + c->output_count; out++) {
        if (!starts_with(out->name, "model/")) continue;
        TRY(check_shape(&e, out));
        const char *name = out->name + strlen("model/");
        if (is_listed(name, "model.embed_tokens.weight transformer.wte.weight wte.weight"))
            embedding = out->tensor;
        if (strcmp(name, "lm_head.weight") == 0) head = out->tensor;
        if (depth_of(out->name) > layers) layers = depth_of(out->name);
    }
    bool picked = false; /* filters may have left layers out on purpose */
    for (const filter *f = c->opts->filters; f < c->opts->filters + c->opts->filter_count; f++)
        picked |= f->kind == INCLUDE || f->kind == EXCLUDE;
    *sized = e.layers && layers;
    if (*sized && (layers > e.layers || (layers < e.layers && !picked))) {
        return FAIL(TESS_ERR_ARGUMENT, "it has %s, but the weights have %" PRId64,
                    format_count(e.layers, "layer").text, layers);
    }
    return check_tie(c, embedding, head);
}

static void lift_rope(json_t *flat, json_t *rope) {
    const char *key;
    json_t *value;
    json_object_foreach(rope, key, value) {
        name_text name;
        const bool plain = starts_with(key, "rope_") ||
                           is_listed(key, "partial_rotary_factor original_max_position_embeddings");
        snprintf(name.text, sizeof name.text, "%s%s", plain ? "" : "rope_", key);
        if (!json_is_null(value)) json_object_set(flat, name.text, value);
    }
}

/* A copy in which the spellings of transformers 4 and 5 agree, and known defaults are filled in. */
static json_t *normalised(const json_t *config) {
    json_t *flat = json_deep_copy(config);
    const char *family = family_of(config);
    lift_rope(flat, json_object_get(config, "rope_scaling"));
    lift_rope(flat, json_object_get(config, "rope_parameters"));
    json_object_del(flat, "rope_scaling");
    json_object_del(flat, "rope_parameters");
    const extents e = extents_of(config);
    if (e.kv_heads) json_object_set_new(flat, "num_key_value_heads", json_integer(e.kv_heads));
    if (e.head) json_object_set_new(flat, "head_dim", json_integer(e.head));
    if (is_listed(family, PLAIN_FAMILIES " qwen3 olmo2 granite")) {
        json_object_update_missing_new(flat, json_loads(DEFAULTS, 0, NULL));
        const double epsilon = is_listed(family, "phi3 olmo2") ? 1e-5 : 1e-6;
        json_object_update_missing_new(flat, json_pack("{sf}", "rms_norm_eps", epsilon));
    }
    if (is_listed(family, PLAIN_FAMILIES)) family = "llama";
    json_object_set_new(flat, "model_type", json_string(family));
    /* The longest sequence enters only the formulas of some scaled rotations. */
    if (!is_listed(text_at(flat, "rope_type"), "dynamic longrope su"))
        json_object_del(flat, "max_position_embeddings");
    if (json_is_false(json_object_get(flat, "use_sliding_window"))) {
        json_object_set_new(flat, "sliding_window", json_null());
        json_object_del(flat, "max_window_layers");
        json_object_del(flat, "layer_types");
    }
    return flat;
}

static bool are_same(const json_t *a, const json_t *b) {
    if (json_is_number(a) && json_is_number(b)) return json_number_value(a) == json_number_value(b);
    if (json_is_array(a) && json_is_array(b) && json_array_size(a) == json_array_size(b)) {
        size_t i = 0;
        while (i < json_array_size(a) && are_same(json_array_get(a, i), json_array_get(b, i))) i++;
        return i == json_array_size(a);
    }
    return json_equal(a, b) || (!is_set(a) && !is_set(b));
}

static short_text shown(const json_t *value) {
    short_text out = {"absent"};
    if (!value) return out;
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(12));
    snprintf(out.text, sizeof out.text, "%s", text ? text : "?");
    free(text);
    return out;
}

static tess_status compare_configs(const json_t *stored, const json_t *given, bool sized);

/* A key that one side lacks may have the other's value as its default, so it is only a warning. */
static tess_status compare_key(const char *key, const json_t *stored, const json_t *given) {
    if (are_same(stored, given) || matches_any(key, idle_keys, COUNT_OF(idle_keys))) return TESS_OK;
    if (json_is_object(stored) && json_is_object(given))
        return tess_error_wrap(compare_configs(stored, given, false), "in \"%s\"", key);
    const bool counts = matches_any(key, arithmetic_keys, COUNT_OF(arithmetic_keys));
    if (counts && stored && given) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "its \"%s\" is %s, but the checkpoint's is %s; if that is meant, --exclude "
                    "config sets the checkpoint's aside",
                    key, shown(given).text, shown(stored).text);
    }
    if (counts || (stored && given)) {
        complain("warning: \"%s\" is %s in --config, but %s in the checkpoint's", key,
                 shown(given).text, shown(stored).text);
    }
    return TESS_OK;
}

static tess_status compare_configs(const json_t *stored, const json_t *given, bool sized) {
    json_t *a = normalised(stored), *b = normalised(given), *keys = json_copy(a), *unused;
    tess_status status =
        json_object_update(keys, b) == 0 ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
    const char *key;
    json_object_foreach(keys, key, unused) {
        if (status != TESS_OK || (sized && is_listed(key, SHAPE_KEYS))) continue;
        status = compare_key(key, json_object_get(a, key), json_object_get(b, key));
    }
    json_decref(keys);
    json_decref(a);
    json_decref(b);
    return status;
}

static tess_status check_given(const conversion *c, bool keeps_stored) {
    bool sized = false;
    TRY(check_weights(c, &sized));
    const json_t *given = json_object_get(c->given_config, "quantization_config"),
                 *stored = json_object_get(c->stored_config, "quantization_config");
    if (!c->dequantising && is_set(given) && !c->quantised)
        return FAIL(TESS_ERR_ARGUMENT, "it has a quantization_config, but the weights are plain");
    if (!c->stored_config || !keeps_stored) return TESS_OK;
    if (!c->dequantising && is_set(stored) && !json_equal(stored, given))
        return FAIL(TESS_ERR_ARGUMENT, "it lacks the checkpoint's quantization_config");
    return compare_configs(c->stored_config, c->given_config, sized);
}

tess_status settle_config(conversion *c) {
    char *name = NULL;
    bool keeps_stored = c->stored_config && is_selected(c->opts, "config");
    const tess_status status =
        keeps_stored ? apply_renames(c->opts, "config", false, &name) : TESS_OK;
    keeps_stored &= name && strcmp(name, "config") == 0;
    free(name);
    TRY(status);
    if (c->given_config) {
        TRY(tess_error_wrap(check_given(c, keeps_stored), "--config %s does not fit %s",
                            c->opts->config, c->opts->paths[0]));
    }
    json_t *config = c->opts->config ? c->given_config : keeps_stored ? c->stored_config : NULL;
    /* transformers would look for the weights in the file that the first of these names. */
    bool changed = json_object_del(config, "transformers_weights") == 0;
    changed |= json_object_del(config, "gguf_file") == 0;
    if (c->dequantising) {
        changed |= json_object_del(config, "quantization_config") == 0;
        changed |=
            json_object_del(json_object_get(config, "text_config"), "quantization_config") == 0;
    }
    return changed ? set_config(c, config) : TESS_OK;
}
