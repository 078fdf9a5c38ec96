/* The weights of a fresh start: each rank reads, or draws, only its own shards. */
#include "report.h"
#include "trainer.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <tessera/random.h>
#include <tessera/state_dict.h>

#define STORED(name) "model/" name

static bool matches_any(const char *name, const char *const *patterns, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    }
    return false;
}

/* Sets *found if the folder has weights. Those in a format that we cannot read are an error: to
 * pass over them would train from random weights by mistake. */
static tess_status look_for_weights(const char *folder, double *found) {
    static const char *const readable[] = {"*.safetensors*", "index.h5"};
    static const char *const foreign[] = {"pytorch_model*", "*.pth",       "*.gguf",
                                          "*.msgpack",      "tf_model.h5", "consolidated*"};
    DIR *listing = opendir(folder);
    if (!listing) {
        *found = errno == ENOTDIR; /* a checkpoint in one file */
        return *found ? TESS_OK : FAIL(TESS_ERR_IO, "cannot list %s: %s", folder, strerror(errno));
    }
    tess_status status = TESS_OK;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (matches_any(entry->d_name, readable, COUNT(readable))) *found = 1;
        if (matches_any(entry->d_name, foreign, COUNT(foreign))) {
            status = FAIL(TESS_ERR_UNSUPPORTED,
                          "%s has its weights in %s; save them as safetensors, as transformers' "
                          "save_pretrained does",
                          folder, entry->d_name);
        }
    }
    closedir(listing);
    return *found ? TESS_OK : status;
}

static tess_status draw_weights(const llama_trainer *t) {
    const llama_params *params = &t->parallel.params;
    tess_rng rng = {.seed = (uint64_t)t->options->seed};
    for (int64_t i = 0; i < params->count - t->config.tied; i++) {
        const bool norm = params->list[i].shape.ndim == 1;
        tess_param *param = NULL;
        TRY(tess_fsdp_find_param(t->parallel.fsdp, params->list[i].name, &param));
        TRY(tess_random_normal(t->model.stream, &rng, tess_param_shard(param), norm ? 1.0F : 0.0F,
                               norm ? 0.0F : (float)t->config.init_deviation));
    }
    return TESS_OK;
}

/* A folder stores tied weights under either name, or both. Keeps in `dict` one that it has. */
static tess_status choose_tied_name(const llama_trainer *t, tess_state_dict *dict) {
    tess_reader *reader = NULL;
    TRY(tess_reader_create(t->options->model, NULL, &reader));
    const bool only_head = tess_reader_find(reader, STORED(LLAMA_HEAD_NAME)) &&
                           !tess_reader_find(reader, STORED(LLAMA_EMBEDDING_NAME));
    tess_reader_release(&reader);
    TRY(tess_state_dict_remove(dict, STORED(LLAMA_HEAD_NAME)));
    if (!only_head) return TESS_OK;
    return tess_state_dict_rename(dict, STORED(LLAMA_EMBEDDING_NAME), STORED(LLAMA_HEAD_NAME));
}

static tess_status list_weights(const llama_trainer *t, tess_state_dict **dict) {
    TRY(tess_state_dict_create(t->context, NULL, dict));
    TRY(tess_fsdp_get_state_dict(t->parallel.fsdp, *dict));
    return t->config.tied ? choose_tied_name(t, *dict) : TESS_OK;
}

/* A tensor that the model has no place for means that config.json describes another model. */
static tess_status check_leftovers(const llama_trainer *t, const tess_load_report *report) {
    static const char *const harmless[] = {"*.rotary_emb.*", STORED(LLAMA_HEAD_NAME)};
    for (int64_t i = 0; i < report->key_count; i++) {
        if (matches_any(report->keys[i].name, harmless, COUNT(harmless))) continue;
        return FAIL(TESS_ERR_MISMATCH,
                    "%s has the tensor %s, but its config.json has no such weight",
                    t->options->model, report->keys[i].name + strlen(STORED("")));
    }
    return TESS_OK;
}

static tess_status load_weights(const llama_trainer *t) {
    static const char *const only[] = {STORED("*")};
    const tess_load_opts opts =
        TESS_LOAD_OPTS(.allow = TESS_KEY_UNEXPECTED, .only = only, .only_count = COUNT(only));
    tess_state_dict *dict = NULL;
    tess_load_report *report = NULL;
    tess_status status = tess_group_agree(t->everyone, list_weights(t, &dict));
    if (status == TESS_OK) {
        status = tess_checkpoint_load(t->parallel.mesh, dict, t->options->model, &opts, &report);
    }
    if (status == TESS_OK) status = check_leftovers(t, report);
    tess_load_report_release(&report);
    tess_state_dict_release(&dict);
    return status;
}

tess_status llama_weights_init(llama_trainer *t) {
    double found = 0;
    TRY(tess_group_agree(t->everyone, look_for_weights(t->options->model, &found)));
    TRY(tess_group_host_all_reduce(t->everyone, &found, 1, TESS_MAX));
    if (found) return load_weights(t);
    llama_note(t, "%s has no weights: starting from random ones (--seed %lld)", t->options->model,
               (long long)t->options->seed);
    return tess_group_agree(t->everyone, draw_weights(t));
}
