/* LoRA adapters: "<module>.lora_A.weight" [rank, in] and "<module>.lora_B.weight" [out, rank] add
 * alpha / rank x B A to "<module>.weight". PEFT puts "base_model.model." before the module. */
#include "convert.h"

#include <limits.h>
#include <math.h>

#define PEFT_PREFIX "model/base_model.model."
#define A_SUFFIX ".lora_A.weight"

/* What adapter_config.json may set and still mean that sum. */
#define PLAIN_KEYS                                                                                 \
    "peft_type peft_version task_type auto_mapping base_model_name_or_path revision "              \
    "inference_mode r rank_pattern lora_alpha use_rslora lora_dropout fan_in_fan_out bias "        \
    "target_modules exclude_modules modules_to_save layers_to_transform layers_pattern "           \
    "init_lora_weights eva_config megatron_core qalora_group_size ensure_weight_tying "            \
    "runtime_config"

struct adapters {
    tess_reader *reader;
    json_t *peft;    /* adapter_config.json; NULL for our checkpoints */
    json_t *targets; /* a base tensor's name -> that of its lora_A, or of what replaces it */
    double alpha;
    bool conv1d; /* GPT-2's layers store their weights as [in, out] */
};

static const tess_value *value_of(const tess_reader *reader, const char *name,
                                  tess_value_kind kind) {
    const tess_stored_value *found = tess_reader_find_value(reader, name, TESS_EVERY_RANK);
    return found && found->value.kind == kind ? &found->value : NULL;
}

static bool holds_adapters(const tess_reader *reader) {
    const tess_stored_tensor *t;
    for (int64_t i = 0;
         value_of(reader, "lora_alpha", TESS_VALUE_FLOAT) && (t = tess_reader_tensor(reader, i));
         i++) {
        if (ends_with(t->name, A_SUFFIX)) return true;
    }
    return false;
}

/* Leaves *config NULL unless `path` is a PEFT folder or a file in one. */
static tess_status read_peft_config(const char *path, json_t **config) {
    const char *slash = strrchr(path, '/');
    char file[PATH_MAX + 32], *text = NULL;
    const bool folder = is_folder(path);
    snprintf(file, sizeof file, "%.*s%sadapter_config.json",
             (int)(folder  ? (ptrdiff_t)strlen(path)
                   : slash ? slash + 1 - path
                           : 0),
             path, folder ? "/" : "");
    tess_status status = tess_file_read_text(file, &text);
    if (status == TESS_ERR_NOT_FOUND) return TESS_OK;
    if (status == TESS_OK) status = tess_error_wrap(parse_config(text, config), "%s", file);
    free(text);
    return status;
}

static tess_status check_peft_config(adapters *a) {
    if (strcmp(text_at(a->peft, "peft_type"), "LORA") != 0) {
        return FAIL(TESS_ERR_UNSUPPORTED, "its peft_type is '%s', and only LORA can be merged",
                    text_at(a->peft, "peft_type"));
    }
    const char *key, *start = text_at(a->peft, "init_lora_weights");
    if (*start && !is_listed(start, "gaussian eva orthogonal")) {
        return FAIL(TESS_ERR_UNSUPPORTED,
                    "init_lora_weights '%s' changes the base, so the adapters "
                    "cannot be added to the original",
                    start);
    }
    json_t *value;
    json_object_foreach(a->peft, key, value) {
        if (!is_set(value) || is_listed(key, PLAIN_KEYS)) continue;
        return FAIL(TESS_ERR_UNSUPPORTED,
                    "it sets %s, and only plain LoRA can be merged; PEFT's "
                    "merge_and_unload does the rest",
                    key);
    }
    value = json_object_get(a->peft, "lora_alpha");
    a->alpha = json_number_value(value);
    return json_is_number(value) ? TESS_OK : FAIL(TESS_ERR_CORRUPT, "it has no lora_alpha");
}

static tess_status check_base(const conversion *c, const adapters *a) {
    const tess_value *wanted = value_of(a->reader, "base_fingerprint", TESS_VALUE_INT);
    if (!wanted) {
        complain("warning: %s was trained on a random base, or does not say on which",
                 c->opts->merge);
        return TESS_OK;
    }
    int64_t found = 0;
    TRY(tess_reader_fingerprint(c->reader, "model/", &found));
    if (found == wanted->integer) return TESS_OK;
    const tess_value *base = value_of(a->reader, "base", TESS_VALUE_STRING);
    return FAIL(TESS_ERR_ARGUMENT,
                "the adapters were trained on other weights (%s) than those of "
                "%s; a PEFT folder, which --to peft makes, is merged unchecked",
                base ? (const char *)base->data : "unnamed", c->opts->paths[0]);
}

/* Files of a bare model lack the first component of the names that PEFT knows. */
static const tess_stored_tensor *find_in_base(const conversion *c, const char *module,
                                              size_t length, const char *ending) {
    const tess_stored_tensor *found = NULL;
    const size_t skips[] = {0, starts_with(module, "model.") || starts_with(module, "transformer.")
                                   ? strcspn(module, ".") + 1
                                   : 0};
    for (size_t i = 0; i < COUNT_OF(skips) && !found && skips[i] < length; i++) {
        name_text name;
        snprintf(name.text, sizeof name.text, "model/%.*s%s", (int)(length - skips[i]),
                 module + skips[i], ending);
        found = tess_reader_find(c->reader, name.text);
    }
    return found;
}

/* The lora_B of a lora_A or the reverse, with the same for PEFT's lora_embedding_A; or NULL. */
static const tess_stored_tensor *partner_of(const tess_reader *reader, const char *name) {
    name_text other;
    snprintf(other.text, sizeof other.text, "%s", name);
    char *letter =
        other.text + strlen(name) - (ends_with(name, ".weight") ? strlen("A.weight") : 1);
    *letter = *letter == 'A' ? 'B' : 'A';
    return tess_reader_find(reader, other.text);
}

static tess_status find_target(const conversion *c, adapters *a, const char *name) {
    static const char *const halves[] = {A_SUFFIX, ".lora_embedding_A", ".lora_B.weight",
                                         ".lora_embedding_B"};
    const char *module = name + strlen(starts_with(name, PEFT_PREFIX) ? PEFT_PREFIX : "model/");
    size_t half = 0;
    while (half < COUNT_OF(halves) && !ends_with(module, halves[half])) half++;
    const bool is_half = half < COUNT_OF(halves);
    if (is_half && !partner_of(a->reader, name))
        return FAIL(TESS_ERR_CORRUPT, "'%s' is only half of an adapter", name);
    if (is_half && half > 1) return TESS_OK;
    /* Anything else was saved whole, by modules_to_save or as a trained bias. */
    const char *inner = strstr(module, ".base_layer.");
    const tess_stored_tensor *base =
        is_half ? find_in_base(c, module, strlen(module) - strlen(halves[half]), ".weight")
        : inner ? find_in_base(c, module, (size_t)(inner - module), inner + strlen(".base_layer"))
                : find_in_base(c, module, strlen(module), "");
    if (!base)
        return FAIL(TESS_ERR_NOT_FOUND, "%s has no weight for '%s'", c->opts->paths[0], name);
    const bool tied = is_set(json_object_get(c->stored_config, "tie_word_embeddings")) &&
                      (strstr(base->name, "embed_tokens") || strstr(base->name, "lm_head"));
    if (base->alias_count || tied || (a->conv1d && ends_with(base->name, "wte.weight")))
        return FAIL(TESS_ERR_UNSUPPORTED, "'%s' is tied, so '%s' would change two layers",
                    base->name, name);
    json_t *target = json_object_get(a->targets, base->name);
    if (!target) json_object_set_new_nocheck(a->targets, base->name, target = json_object());
    if (json_object_set_new(target, is_half ? "adapter" : "whole", json_string_nocheck(name)) == 0)
        return TESS_OK;
    return FAIL(TESS_ERR_MEMORY, "out of memory");
}

static tess_status read_adapters(conversion *c, adapters *a) {
    const bool ours = holds_adapters(a->reader);
    if (!ours) TRY(read_peft_config(c->opts->merge, &a->peft));
    if (!ours && !a->peft)
        return FAIL(TESS_ERR_ARGUMENT,
                    "it is not from a run with --lora, and has no adapter_config.json");
    if (ours) a->alpha = value_of(a->reader, "lora_alpha", TESS_VALUE_FLOAT)->real;
    TRY(ours ? check_base(c, a) : check_peft_config(a));
    json_t *config = config_of(a->reader);
    a->conv1d =
        is_set(json_object_get(a->peft, "fan_in_fan_out")) ||
        strcmp(text_at(c->stored_config ? c->stored_config : config, "model_type"), "gpt2") == 0;
    json_decref(config);
    const tess_skipped_entry *entry = tess_reader_skipped(a->reader, 0);
    if (entry) return FAIL(entry->status, "cannot read '%s': %s", entry->name, entry->reason);
    const tess_stored_tensor *t;
    for (int64_t i = 0; (t = tess_reader_tensor(a->reader, i)); i++) {
        for (int32_t n = 0; n <= t->alias_count; n++) {
            if (starts_with(name_at(t, n), "model/")) TRY(find_target(c, a, name_at(t, n)));
        }
    }
    return json_object_size(a->targets) ? TESS_OK : FAIL(TESS_ERR_NOT_FOUND, "it holds no adapter");
}

tess_status open_adapters(conversion *c) {
    const options *opts = c->opts;
    if (opts->writer.format == TESS_FORMAT_SAFETENSORS && !opts->writer.adapter &&
        holds_adapters(c->reader)) {
        const tess_value *base = value_of(c->reader, "base", TESS_VALUE_STRING);
        return FAIL(TESS_ERR_ARGUMENT,
                    "%s holds LoRA adapters, not a model. `--to peft` writes them for PEFT, and "
                    "`tessera convert %s %s --to safetensors --merge %s` adds them to their base",
                    opts->paths[0], base ? (const char *)base->data : "BASE", opts->paths[1],
                    opts->paths[0]);
    }
    if (!opts->merge) return TESS_OK;
    if (c->quantised && !c->dequantising)
        return FAIL(TESS_ERR_UNSUPPORTED, "the base is quantised, so --merge needs --dtype");
    adapters *a = c->adapters = calloc(1, sizeof *a);
    if (!a) return FAIL(TESS_ERR_MEMORY, "out of memory");
    a->targets = json_object();
    TRY(tess_error_wrap(open_reader(opts, opts->merge, &a->reader), "--merge"));
    return tess_error_wrap(read_adapters(c, a), "--merge %s", opts->merge);
}

static tess_status add_product(conversion *c, const char *weight, const char *name, view **tensor) {
    const adapters *a = c->adapters;
    view *right = NULL, *left = NULL;
    TRY(view_stored(c, a->reader, tess_reader_find(a->reader, name), &right));
    TRY(view_stored(c, a->reader, partner_of(a->reader, name), &left));
    const int64_t rank = right->shape.dims[0];
    if (left->shape.ndim != 2 || right->shape.ndim != 2 || left->shape.dims[1] != rank || !rank)
        return FAIL(TESS_ERR_UNSUPPORTED, "'%s' and its partner are not matrices of one rank",
                    name);
    if (!ends_with(name, A_SUFFIX) ||
        (a->conv1d && (strstr(name, ".c_") || strstr(name, ".q_attn.")))) {
        view *first = right;
        right = left;
        left = first;
        TRY(view_transpose(c, &left));
        TRY(view_transpose(c, &right));
    }
    const tess_shape shape = TESS_SHAPE(left->shape.dims[0], right->shape.dims[1]);
    const tess_dtype dtype = (*tensor)->dtype;
    if (!tess_shape_equal(&shape, &(*tensor)->shape)) {
        return FAIL(TESS_ERR_ARGUMENT, "'%s' is %s, but its adapter is for %s", weight,
                    tess_shape_format(&(*tensor)->shape).text, tess_shape_format(&shape).text);
    }
    const bool widened = tess_dtype_is_float(dtype) && tess_dtype_bytes(c->opts->dtype) > 1;
    if (dtype != TESS_F32 && dtype != TESS_BF16 && dtype != TESS_F16 && !widened)
        return FAIL(TESS_ERR_UNSUPPORTED, "'%s' is %s, so --merge needs --dtype", weight,
                    tess_dtype_name(dtype));
    TRY(view_derive(c, ADAPTED, *tensor, tensor));
    (*tensor)->left = left;
    (*tensor)->right = right;
    const bool stabilised = is_set(json_object_get(a->peft, "use_rslora"));
    (*tensor)->factor = a->alpha / (stabilised ? sqrt((double)rank) : (double)rank);
    return TESS_OK;
}

tess_status merge_adapter(conversion *c, const tess_stored_tensor *stored, view **tensor) {
    if (!c->adapters) return TESS_OK;
    const json_t *target = json_object_get(c->adapters->targets, stored->name);
    const char *whole = text_at(target, "whole"), *adapter = text_at(target, "adapter");
    if (*whole) {
        const tess_stored_tensor *saved = tess_reader_find(c->adapters->reader, whole);
        if (!tess_shape_equal(&saved->shape, &stored->shape) ||
            !tess_dtype_is_float(stored->dtype)) {
            return FAIL(TESS_ERR_ARGUMENT,
                        "'%s' is %s %s, and cannot take the adapters' copy of %s", stored->name,
                        tess_dtype_name(stored->dtype), tess_shape_format(&stored->shape).text,
                        tess_shape_format(&saved->shape).text);
        }
        TRY(view_stored(c, c->adapters->reader, saved, tensor));
        (*tensor)->computed = saved->dtype != stored->dtype;
        (*tensor)->dtype = stored->dtype;
    }
    return *adapter ? add_product(c, stored->name, adapter, tensor) : TESS_OK;
}

void close_adapters(adapters *a) {
    if (!a) return;
    tess_reader_release(&a->reader);
    json_decref(a->peft);
    json_decref(a->targets);
    free(a);
}

/* Renames an output for PEFT, and adds a lora_A's module to the list under its last component. */
static tess_status name_for_peft(output *out, json_t *modules, int64_t *rank) {
    const char *module = out->name + strlen("model/");
    const bool is_a = ends_with(module, A_SUFFIX);
    const tess_shape *shape = &out->tensor->shape;
    if (!*rank) *rank = shape->dims[!is_a];
    if ((!is_a && !ends_with(module, ".lora_B.weight")) || shape->ndim != 2 ||
        shape->dims[!is_a] != *rank)
        return FAIL(TESS_ERR_UNSUPPORTED, "'%s' is not an adapter of rank %" PRId64, out->name,
                    *rank);
    const char *outer = starts_with(module, "h.")        ? "transformer."
                        : starts_with(module, "layers.") ? "model."
                                                         : "";
    char *name = NULL;
    if (asprintf(&name, PEFT_PREFIX "%s%s", outer, module) < 0)
        return FAIL(TESS_ERR_MEMORY, "out of memory");
    free(out->name);
    out->name = name;
    if (!is_a) return TESS_OK;
    name_text full;
    name += strlen(PEFT_PREFIX);
    snprintf(full.text, sizeof full.text, "%.*s", (int)(strlen(name) - strlen(A_SUFFIX)), name);
    const char *leaf = strrchr(full.text, '.') ? strrchr(full.text, '.') + 1 : full.text;
    if (!json_object_get(modules, leaf)) json_object_set_new(modules, leaf, json_array());
    if (json_array_append_new(json_object_get(modules, leaf), json_string(full.text)) == 0)
        return TESS_OK;
    return FAIL(TESS_ERR_ARGUMENT, "PEFT needs UTF-8 names, which '%s' is not", out->name);
}

/* PEFT adapts every module that ends in a target, so "q_proj" will do only if all layers have it.
 */
static json_t *list_targets(json_t *modules, const json_t *model) {
    const json_t *depth = json_object_get(model, "num_hidden_layers");
    const json_int_t layers = json_integer_value(depth ? depth : json_object_get(model, "n_layer"));
    json_t *targets = json_array(), *names;
    const char *leaf;
    json_object_foreach(modules, leaf, names) {
        const size_t in_layer = strcmp(leaf, "c_proj") == 0 ? 2 : 1;
        if (json_array_size(names) == (size_t)layers * in_layer) {
            targets = appended(targets, json_string(leaf));
        } else if (json_array_extend(targets, names) != 0) {
            json_decref(targets);
            return NULL;
        }
    }
    return targets;
}

static tess_status describe_for_peft(conversion *c, json_t *modules, json_t **config) {
    int64_t rank = 0, kept = 0;
    for (int64_t i = 0; i < c->output_count; i++) {
        if (starts_with(c->outputs[i].name, "model/")) {
            c->outputs[kept++] = c->outputs[i];
        } else {
            free(c->outputs[i].name);
        }
    }
    c->output_count = kept;
    for (int64_t i = 0; i < kept; i++) TRY(name_for_peft(&c->outputs[i], modules, &rank));
    const json_t *model = c->given_config ? c->given_config : c->stored_config;
    const tess_value *base = value_of(c->reader, "base", TESS_VALUE_STRING);
    const double alpha = value_of(c->reader, "lora_alpha", TESS_VALUE_FLOAT)->real;
    const bool whole = alpha == floor(alpha) && fabs(alpha) < INT32_MAX;
    *config = json_pack(
        "{ss ss so? sI so sf ss so sb sb}", "peft_type", "LORA", "task_type", "CAUSAL_LM",
        "base_model_name_or_path", base ? as_json_text(base->data) : NULL, "r", (json_int_t)rank,
        "lora_alpha", whole ? json_integer((json_int_t)alpha) : json_real(alpha), "lora_dropout",
        0.0, "bias", "none", "target_modules", list_targets(modules, model), "fan_in_fan_out",
        strcmp(text_at(model, "model_type"), "gpt2") == 0, "inference_mode", true);
    return *config ? TESS_OK
                   : FAIL(TESS_ERR_CORRUPT, "lora_alpha is not finite, or memory is short");
}

tess_status prepare_for_peft(conversion *c) {
    json_t *modules = json_object(), *config = NULL;
    tess_status status = holds_adapters(c->reader) ? describe_for_peft(c, modules, &config)
                                                   : read_peft_config(c->opts->paths[0], &config);
    if (status == TESS_OK && !config) {
        status = FAIL(TESS_ERR_ARGUMENT, "%s holds no adapters; --to peft is for a run with --lora",
                      c->opts->paths[0]);
    }
    if (status == TESS_OK) status = set_config(c, config);
    json_decref(modules);
    json_decref(config);
    return status;
}
