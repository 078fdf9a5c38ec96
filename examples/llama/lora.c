/* --lora. A checkpoint holds the adapters, and only a fingerprint of the base that they adapt. */
#include "fields.h"
#include "report.h"
#include "trainer.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/state_dict.h>

static double alpha_of(const llama_options *o) {
    return o->lora_alpha ? o->lora_alpha : 2 * (double)o->lora;
}

tess_status llama_lora_keep(tess_state_dict *dict, bool adapters) {
    for (int64_t i = tess_state_dict_count(dict) - 1; i >= 0; i--) {
        const char *name = tess_state_dict_name(dict, i);
        if (!strstr(name, ".lora_") == adapters) TRY(tess_state_dict_remove(dict, name));
    }
    return TESS_OK;
}

tess_status llama_lora_set_values(const llama_trainer *t) {
    const llama_options *o = t->options;
    if (!o->lora) return TESS_OK;
    TRY(tess_state_dict_set_float(t->state, "lora_alpha", alpha_of(o), TESS_SCOPE_REPLICATED));
    TRY(tess_state_dict_set_string(t->state, "base", o->model, TESS_SCOPE_REPLICATED));
    return tess_state_dict_set_int(t->state, t->weights ? "base_fingerprint" : "base_seed",
                                   t->weights ? t->base_fingerprint : o->seed,
                                   TESS_SCOPE_REPLICATED);
}

static tess_status check_stored(const llama_trainer *t, const tess_reader *reader) {
    const llama_options *o = t->options;
    const char *path = t->resumed->path;
    const bool adapted = tess_reader_find_value(reader, "lora_alpha", 0);
    if (!adapted && !o->lora) return TESS_OK;
    if (!adapted) {
        return FAIL(TESS_ERR_MISMATCH, "%s has no adapters; to adapt it, pass it as --model", path);
    }
    if (!o->lora || !o->model) {
        return FAIL(TESS_ERR_MISMATCH,
                    "%s holds LoRA adapters alone: resume it with --lora, and its base as --model",
                    path);
    }
    const tess_stored_value *base =
        tess_reader_find_value(reader, t->weights ? "base_fingerprint" : "base_seed", 0);
    if (base && base->value.integer == (t->weights ? t->base_fingerprint : o->seed)) return TESS_OK;
    return FAIL(TESS_ERR_MISMATCH, "%s adapts other weights than %s%s", path, o->model,
                t->weights ? " has" : " and --seed give");
}

tess_status llama_lora_check_resumed(const llama_trainer *t) {
    if (!t->resumed) return TESS_OK;
    tess_reader *reader = NULL;
    TRY(tess_reader_create(t->resumed->path, NULL, &reader));
    const tess_status status = check_stored(t, reader);
    tess_reader_release(&reader);
    return status;
}

static tess_status check_adapter_fields(const llama_options *o, const json_t *config) {
    static const char *const features[] = {"use_rslora", "use_dora"};
    for (int i = 0; i < COUNT(features); i++) {
        if (llama_field_is_off(config, features[i])) continue;
        return llama_refuse(TESS_ERR_UNSUPPORTED, config, features[i], "which is not supported");
    }
    if (json_object_size(llama_field(config, "alpha_pattern"))) {
        return llama_refuse(TESS_ERR_UNSUPPORTED, config, "alpha_pattern",
                            "which is not supported");
    }
    if (json_number_value(llama_field(config, "lora_alpha")) == alpha_of(o)) return TESS_OK;
    return llama_refuse(TESS_ERR_MISMATCH, config, "lora_alpha", "but --lora-alpha is not");
}

static tess_status list_adapters(const llama_trainer *t, tess_state_dict **dict) {
    char path[PATH_MAX + 32], *text = NULL;
    snprintf(path, sizeof path, "%s/adapter_config.json", t->options->adapter);
    TRY(tess_file_read_text(path, &text));
    json_t *config = json_loads(text, 0, NULL);
    const tess_status status = config ? check_adapter_fields(t->options, config)
                                      : FAIL(TESS_ERR_CORRUPT, "it is not JSON");
    json_decref(config);
    free(text);
    TRY(tess_error_wrap(status, "%s", path));
    TRY(tess_state_dict_create(t->context, NULL, dict));
    TRY(tess_fsdp_get_state_dict(tess_model_fsdp(t->model), *dict));
    return llama_lora_keep(*dict, true);
}

tess_status llama_lora_init(llama_trainer *t) {
    const llama_options *o = t->options;
    if (!o->lora || t->resumed) return TESS_OK;
    if (!o->adapter) return tess_model_init_adapters(t->model, (uint64_t)o->seed);
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/adapter_model.safetensors", o->adapter);
    const tess_rename rename = {"model/base_model.model.", "model/"};
    const tess_load_opts opts = TESS_LOAD_OPTS(.renames = &rename, .rename_count = 1);
    tess_state_dict *dict = NULL;
    tess_status status = tess_group_agree(t->everyone, list_adapters(t, &dict));
    if (status == TESS_OK) status = tess_checkpoint_load(t->mesh, dict, path, &opts, NULL);
    tess_state_dict_release(&dict);
    return tess_error_wrap(status, "--adapter (--lora and --lora-targets must be its own)");
}
