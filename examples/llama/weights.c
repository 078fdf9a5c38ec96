/* Weights that the trainer did not save itself: those of --model, random ones, or a PyTorch run's.
 * Each rank reads, or draws, only its own shards. */
#include "report.h"
#include "trainer.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/state_dict.h>

#define STORED(name) "model/" name

static bool matches_any(const char *name, const char *const *patterns, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    }
    return false;
}

/* What a checkpoint has under the embedding's and the head's names. */
typedef struct stored_ends {
    char prefix[TESS_FILE_MAX_NAME_BYTES + 1]; /* of every weight's name */
    const tess_stored_tensor *embedding, *head;
    const char *chosen, *rival; /* names in two copies of the model, such as a moving average */
} stored_ends;

static bool in_model(const char *name) {
    return strncmp(name, STORED(""), strlen(STORED(""))) == 0;
}

/* Sets `prefix` to what precedes `weight` in a name that ends so, by preference in "model/". */
static void find_prefix(const tess_reader *reader, const char *weight, stored_ends *ends) {
    const char *chosen = NULL, *rival = NULL;
    const tess_stored_tensor *t;
    for (int64_t i = 0; (t = tess_reader_tensor(reader, i)); i++) {
        const char *found = NULL;
        for (int32_t a = -1; a < t->alias_count; a++) {
            const char *name = a < 0 ? t->name : t->aliases[a];
            const size_t length = strlen(name);
            if (length < strlen(weight) || strcmp(name + length - strlen(weight), weight) != 0)
                continue;
            if (!found || in_model(name) > in_model(found)) found = name;
        }
        if (!found) continue;
        const bool better = !chosen || in_model(found) > in_model(chosen);
        if (better || !rival || in_model(found)) rival = better ? chosen : found;
        if (better) chosen = found;
    }
    if (!chosen) return;
    ends->chosen = chosen;
    ends->rival = rival;
    snprintf(ends->prefix, sizeof ends->prefix, "%.*s", (int)(strlen(chosen) - strlen(weight)),
             chosen);
}

static tess_status check_rival(const llama_trainer *t, const char *path, const stored_ends *ends) {
    if (!ends->rival) return TESS_OK;
    if (in_model(ends->chosen) == in_model(ends->rival)) {
        return FAIL(TESS_ERR_MISMATCH,
                    "%s has two models, with %s and %s; take one out with "
                    "`tessera convert --include 'PREFIX*'`",
                    path, ends->chosen, ends->rival);
    }
    llama_warn(t, "%s has two models: taking that of %s, not of %s", path, ends->chosen,
               ends->rival);
    return TESS_OK;
}

/* Weights are under "model/", or under a wrapper such as "state_dict/" or torch.compile's. */
static stored_ends find_ends(const tess_reader *reader) {
    stored_ends ends = {.prefix = STORED("")};
    find_prefix(reader, LLAMA_HEAD_NAME, &ends);
    find_prefix(reader, LLAMA_EMBEDDING_NAME, &ends);
    char name[2 * sizeof ends.prefix];
    snprintf(name, sizeof name, "%s%s", ends.prefix, LLAMA_EMBEDDING_NAME);
    ends.embedding = tess_reader_find(reader, name);
    snprintf(name, sizeof name, "%s%s", ends.prefix, LLAMA_HEAD_NAME);
    ends.head = tess_reader_find(reader, name);
    return ends;
}

/* Compares this rank's share of the head and the embedding, if both are stored. */
static tess_status compare_ends(const llama_trainer *t, tess_reader *reader, double *differ) {
    enum { STEP = 1 << 14 };
    const stored_ends ends = find_ends(reader);
    if (!ends.embedding || !ends.head || ends.embedding == ends.head) return TESS_OK;
    *differ = !tess_shape_equal(&ends.embedding->shape, &ends.head->shape);
    const llama_range mine =
        even_share(tess_shape_numel(&ends.head->shape), tess_context_size(t->context),
                   tess_context_rank(t->context));
    for (int64_t done = 0; done < mine.count && !*differ; done += STEP) {
        uint32_t a[STEP], b[STEP];
        const int64_t at = mine.first + done, count = min64(STEP, mine.count - done);
        TRY(tess_reader_read_range(reader, ends.embedding->name, TESS_F32, at, count, a));
        TRY(tess_reader_read_range(reader, ends.head->name, TESS_F32, at, count, b));
        *differ = memcmp(a, b, count * sizeof *a) != 0;
    }
    return TESS_OK;
}

static tess_status untie_if_stored_apart(llama_trainer *t, const char *path) {
    tess_reader *reader = NULL;
    double differ = 0;
    tess_status status = tess_reader_create(path, NULL, &reader);
    if (status == TESS_OK) status = compare_ends(t, reader, &differ);
    tess_reader_release(&reader);
    TRY(tess_group_agree(t->everyone, status));
    TRY(tess_group_host_all_reduce(t->everyone, &differ, 1, TESS_MAX));
    if (!differ) return TESS_OK;
    llama_warn(t,
               "the config has \"tie_word_embeddings\", but the " LLAMA_HEAD_NAME " in %s differs "
               "from the embedding: like transformers, this run keeps both and does not tie them",
               path);
    return tess_group_agree(t->everyone, llama_config_untie(&t->config));
}

static tess_status look_for_weights(llama_trainer *t) {
    const llama_options *o = t->options;
    const bool own_steps = o->save && (o->resume || strcmp(o->save, o->model) != 0);
    const char *const others[] = {o->data, o->val_data, own_steps ? o->save : NULL};
    const tess_status status = tess_file_find_weights(o->model, others, COUNT(others), &t->weights);
    if (!is_folder(o->model)) return tess_error_wrap(status, "--model");
    return tess_error_wrap(status,
                           "--model (for random weights, copy its config.json to an empty folder)");
}

static tess_status take_fingerprint(llama_trainer *t) {
    if (tess_context_rank(t->context) > 0) return TESS_OK;
    tess_reader *reader = NULL;
    TRY(tess_reader_create(t->weights, NULL, &reader));
    const stored_ends ends = find_ends(reader);
    const tess_status status = tess_reader_fingerprint(reader, ends.prefix, &t->base_fingerprint);
    tess_reader_release(&reader);
    return status;
}

tess_status llama_weights_find(llama_trainer *t) {
    const bool needed = !t->resumed || (t->options->lora && t->options->model);
    if (needed) {
        TRY(tess_group_agree(t->everyone, look_for_weights(t)));
        double ranks = t->weights != NULL;
        TRY(tess_group_host_all_reduce(t->everyone, &ranks, 1, TESS_SUM));
        if (ranks > 0 && ranks < tess_context_size(t->context)) {
            return FAIL(TESS_ERR_MISMATCH, "only %.0f of the ranks see weights in %s", ranks,
                        t->options->model);
        }
    }
    if (t->weights && t->options->lora) {
        TRY(tess_group_agree(t->everyone, take_fingerprint(t)));
        TRY(tess_group_host_broadcast(t->everyone, &t->base_fingerprint, sizeof(int64_t), 0));
    }
    TRY(tess_group_agree(t->everyone, llama_lora_check_resumed(t)));
    const char *path = needed ? t->weights : t->resumed->path;
    return path && t->config.tied ? untie_if_stored_apart(t, path) : TESS_OK;
}

static tess_status list_state(const llama_trainer *t, const char *path, bool with_optimizer,
                              stored_ends *ends, tess_state_dict **dict) {
    tess_reader *reader = NULL;
    TRY(tess_reader_create(path, NULL, &reader));
    *ends = find_ends(reader);
    const bool only_head = ends->head && !ends->embedding;
    const tess_status status = check_rival(t, path, ends);
    tess_reader_release(&reader);
    TRY(status);
    TRY(tess_state_dict_create(t->context, NULL, dict));
    TRY(tess_fsdp_get_state_dict(tess_model_fsdp(t->model), *dict));
    if (with_optimizer) TRY(tess_optim_get_state_dict(t->optim, *dict));
    TRY(llama_lora_keep(*dict, false));
    if (!t->config.tied) return TESS_OK;
    /* Tied weights are stored under either name, or both. Keeps one that is there. */
    if (tess_state_dict_find(*dict, STORED(LLAMA_HEAD_NAME)))
        TRY(tess_state_dict_remove(*dict, STORED(LLAMA_HEAD_NAME)));
    if (!only_head || !tess_state_dict_find(*dict, STORED(LLAMA_EMBEDDING_NAME))) return TESS_OK;
    return tess_state_dict_rename(*dict, STORED(LLAMA_EMBEDDING_NAME), STORED(LLAMA_HEAD_NAME));
}

/* A tensor that the model has no place for means that config.json describes another model. */
static tess_status check_leftovers(const char *path, const tess_load_report *report) {
    static const char *const harmless[] = {"*.rotary_emb.*", STORED(LLAMA_HEAD_NAME),
                                           "optim/" LLAMA_HEAD_NAME "/*"};
    for (int64_t i = 0; i < report->key_count; i++) {
        const char *name = report->keys[i].name;
        if (matches_any(name, harmless, COUNT(harmless))) continue;
        return FAIL(TESS_ERR_MISMATCH, "%s has the tensor %s, but %s", path, strchr(name, '/') + 1,
                    *name == 'm' ? "its config.json has no such weight"
                                 : "this --optimizer has no such state");
    }
    return TESS_OK;
}

static tess_status load_state(const llama_trainer *t, const char *path, bool with_optimizer) {
    static const char *const only[] = {STORED("*"), "optim/*/*exp_avg*", "optim/*/step",
                                       "optim/*/momentum_buffer"};
    const int64_t used = with_optimizer ? COUNT(only) - (t->options->optimizer != LLAMA_MUON) : 1;
    stored_ends ends = {0};
    char optim[sizeof "optim/" + sizeof ends.prefix];
    const tess_rename renames[] = {
        {optim, "optim/"}, {"optim/", "optim/"}, {ends.prefix, STORED("")}};
    const tess_load_opts opts =
        TESS_LOAD_OPTS(.allow = TESS_KEY_UNEXPECTED, .only = only, .only_count = used,
                       .renames = renames, .rename_count = COUNT(renames));
    const tess_set_state_opts lax = TESS_SET_STATE_OPTS(.allow_unexpected = true);
    tess_state_dict *dict = NULL;
    tess_load_report *report = NULL;
    tess_status status =
        tess_group_agree(t->everyone, list_state(t, path, with_optimizer, &ends, &dict));
    const char *slash = strrchr(ends.prefix, '/');
    snprintf(optim, sizeof optim, "optim/%s", slash ? slash + 1 : ends.prefix);
    if (status == TESS_OK) status = tess_checkpoint_load(t->mesh, dict, path, &opts, &report);
    if (status == TESS_OK) status = check_leftovers(path, report);
    if (status == TESS_OK && with_optimizer)
        status = tess_optim_set_state_dict(t->optim, dict, &lax);
    tess_load_report_release(&report);
    tess_state_dict_release(&dict);
    return status;
}

tess_status llama_weights_init(llama_trainer *t) {
    if (t->weights) return load_state(t, t->weights, false);
    llama_note(t, "%s has no weights: starting from random ones (--seed %lld)", t->options->model,
               (long long)t->options->seed);
    return tess_group_agree(t->everyone, tess_model_init(t->model, (uint64_t)t->options->seed));
}

/* Reads the count called `name`, which PyTorch programs keep as a number or as a tensor. */
static bool read_count(tess_reader *reader, const char *name, int64_t *count) {
    const tess_stored_value *value = tess_reader_find_value(reader, name, 0);
    const tess_stored_tensor *tensor = tess_reader_find(reader, name);
    if (value && value->value.kind == TESS_VALUE_INT) {
        *count = value->value.integer;
        return true;
    }
    return tensor && tess_shape_numel(&tensor->shape) == 1 &&
           tess_reader_read_range(reader, name, TESS_I64, 0, 1, count) == TESS_OK;
}

/* The run's own count of steps or, failing that, AdamW's. */
static tess_status read_step(tess_reader *reader, int64_t *step) {
    static const char *const names[] = {
        "step", "global_step", "train_state/step", "app/step", "iteration", "iter_num", "steps"};
    const tess_stored_tensor *t = NULL;
    for (int64_t i = 0; (t = tess_reader_tensor(reader, i)); i++) {
        if (fnmatch("optim/*/step", t->name, 0) == 0) break;
    }
    if (!t) return FAIL(TESS_ERR_MISMATCH, "it has no state of AdamW");
    if (fnmatch("optim/[0-9]*", t->name, 0) == 0) {
        return FAIL(TESS_ERR_UNSUPPORTED,
                    "its optimizer numbers the parameters, which does not say which is which; save "
                    "what torch.distributed.checkpoint.state_dict.get_state_dict returns");
    }
    for (int i = 0; i < COUNT(names); i++) {
        if (read_count(reader, names[i], step)) return TESS_OK;
    }
    return tess_reader_read_range(reader, t->name, TESS_I64, 0, 1, step);
}

tess_status llama_weights_resume_foreign(llama_trainer *t, bool *foreign) {
    const llama_options *o = t->options;
    const char *path = t->resumed->path;
    tess_reader *reader = NULL;
    tess_status status = tess_reader_create(path, NULL, &reader);
    *foreign = !tess_reader_find_value(reader, "data_position", 0);
    if (status == TESS_OK && *foreign) {
        status = tess_error_wrap(read_step(reader, &t->step), "%s", path);
    }
    tess_reader_release(&reader);
    TRY(tess_group_agree(t->everyone, status));
    if (!*foreign) return TESS_OK;
    if (t->step < 0 || t->step > INT32_MAX) {
        return FAIL(TESS_ERR_CORRUPT, "%s has an impossible step", path);
    }
    TRY(load_state(t, path, true));
    t->position = t->step * o->batch * o->seq;
    llama_warn(t,
               "%s is another program's: this run takes AdamW's settings from its own flags, and "
               "the data from token %lld (step x --batch x --seq)",
               path, (long long)t->position);
    llama_note(t, "resumed from %s at step %lld", path, (long long)t->step);
    return TESS_OK;
}
