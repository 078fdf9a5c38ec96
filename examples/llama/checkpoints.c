/* --save and --resume. A checkpoint has all that decides later steps: the f32 weights, AdamW's
 * state, the step, the position in the data, the model's config and the settings. */
#include "report.h"
#include "trainer.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tessera/state_dict.h>

typedef struct path_text {
    char text[PATH_MAX + 32];
} path_text;

static path_text step_path(const llama_trainer *t, int64_t step) {
    const char *folder = t->options->save;
    const int length = (int)strlen(folder);
    path_text path;
    snprintf(path.text, sizeof path.text, "%.*s/step-%lld", length - (folder[length - 1] == '/'),
             folder, (long long)step);
    return path;
}

static const char *const *abandoned_in(const tess_found_checkpoint *found) {
    return found->passed_over + found->passed_over_count - found->abandoned_count;
}

static void warn_of_abandoned(const llama_trainer *t, const tess_found_checkpoint *found) {
    if (found->abandoned_count == 0) return;
    char list[PATH_MAX] = "";
    int64_t named = 0;
    for (size_t used = 0; named < found->abandoned_count && used < sizeof list / 2; named++) {
        const char *entry = abandoned_in(found)[named];
        snprintf(list + used, sizeof list - used, "%s%.*s", named ? ", " : "",
                 (int)(strrchr(entry, ':') - entry), entry);
        used = strlen(list);
    }
    llama_warn(t,
               "%s%s %s from an earlier run, and abandoned by this one: kept, renamed to "
               "step-N.old-ID if in the way, and resumed only by name",
               list, named < found->abandoned_count ? " and more" : "", named > 1 ? "are" : "is");
}

tess_status llama_checkpoints_find(llama_trainer *t) {
    const llama_options *o = t->options;
    /* To learn only at the first save that the folder is unusable could cost hours of training. */
    if (o->save) {
        TRY(tess_error_wrap(tess_checkpoint_claim(t->mesh, o->save), "--save: cannot write to %s",
                            o->save));
    }
    if (!o->resume) return TESS_OK;
    const bool automatic = strcmp(o->resume, "auto") == 0;
    const char *folder = automatic ? o->save : o->resume;
    const tess_status status = tess_checkpoint_find(t->mesh, folder, NULL, &t->resumed);
    if (status != TESS_OK && !(automatic && status == TESS_ERR_NOT_FOUND)) {
        return tess_error_wrap(status, "--resume");
    }
    for (int64_t i = 0; i < t->resumed->passed_over_count - t->resumed->abandoned_count; i++) {
        llama_warn(t, "passing over %s", t->resumed->passed_over[i]);
    }
    warn_of_abandoned(t, t->resumed);
    if (status == TESS_OK) return TESS_OK;
    llama_warn(t, "%s has no checkpoint to resume: starting at step 1", folder);
    tess_found_checkpoint_release(&t->resumed);
    return TESS_OK;
}

static tess_status set_values(const llama_trainer *t) {
    TRY(tess_state_dict_set_int(t->state, "step", t->step, TESS_SCOPE_REPLICATED));
    TRY(tess_state_dict_set_int(t->state, "data_position", t->position, TESS_SCOPE_REPLICATED));
    TRY(llama_lora_set_values(t));
    return tess_state_dict_set_string(t->state, "config", t->config.text, TESS_SCOPE_REPLICATED);
}

/* The dict holds live views of the shards, so it is made once for all loads and saves. */
static tess_status list_state(llama_trainer *t) {
    TRY(tess_state_dict_create(t->context, NULL, &t->state));
    TRY(tess_fsdp_get_state_dict(tess_model_fsdp(t->model), t->state));
    TRY(tess_optim_get_state_dict(t->optim, t->state));
    if (t->options->lora) TRY(llama_lora_keep(t->state, true));
    return set_values(t);
}

static bool same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static tess_status resume(llama_trainer *t) {
    const char *path = t->resumed->path;
    bool foreign = false;
    TRY(tess_error_wrap(llama_weights_resume_foreign(t, &foreign),
                        "--resume (to start from weights alone, use --model)"));
    if (foreign) return TESS_OK;
    TRY(tess_error_wrap(tess_checkpoint_load(t->mesh, t->state, path, NULL, NULL),
                        "--resume (to start from weights alone, use --model)"));
    const tess_set_state_opts base_stays =
        TESS_SET_STATE_OPTS(.allow_missing = t->options->lora > 0);
    TRY(tess_fsdp_set_state_dict(tess_model_fsdp(t->model), t->state, &base_stays));
    TRY(tess_optim_set_state_dict(t->optim, t->state, NULL));
    TRY(tess_state_dict_get_int(t->state, "step", &t->step));
    TRY(tess_state_dict_get_int(t->state, "data_position", &t->position));
    (void)tess_state_dict_get_int(t->state, "skipped_in_a_row", &t->skipped); /* it may have none */
    if (t->step < 0 || t->skipped < 0 || t->skipped > t->step || t->position < 0 ||
        t->position > INT64_MAX / 2) {
        return FAIL(TESS_ERR_CORRUPT, "%s has an impossible step or data position", path);
    }
    llama_note(t, "resumed from %s at step %lld", path, (long long)t->step);

    if (t->skipped > 0) {
        llama_warn(t, "%s was saved after %lld skipped updates", path, (long long)t->skipped);
    }

    /* Only rank 0 looks, since NFS would remember on other hosts that the step was missing. */
    bool in_place = t->options->save && tess_context_rank(t->context) == 0 &&
                    same_file(path, step_path(t, t->step).text);
    TRY(tess_group_host_broadcast(t->everyone, &in_place, sizeof in_place, 0));
    if (in_place) t->saved_step = t->step;
    return TESS_OK;
}

/* Names the steps in --save that this run does not continue, unless its search has done so. */
static tess_status warn_of_other_lines(const llama_trainer *t) {
    const tess_find_opts opts = TESS_FIND_OPTS(.skip_payload = true, .own_line = true);
    tess_found_checkpoint *found = NULL;
    const tess_status status = tess_checkpoint_find(t->mesh, t->options->save, &opts, &found);
    if (!found) return tess_error_wrap(status, "--save");
    const int64_t count = found->abandoned_count;
    const bool told = count > 0 && t->resumed && t->resumed->abandoned_count == count &&
                      strcmp(*abandoned_in(t->resumed), *abandoned_in(found)) == 0;
    if (!told) warn_of_abandoned(t, found);
    tess_found_checkpoint_release(&found);
    return TESS_OK;
}

tess_status llama_checkpoints_open(llama_trainer *t) {
    if (!t->resumed && !t->options->save && !t->options->digest) return TESS_OK;
    TRY(tess_group_agree(t->everyone, list_state(t)));
    if (t->resumed) TRY(resume(t));
    TRY(llama_settings_store(t));
    if (t->options->save) TRY(warn_of_other_lines(t));
    return t->options->save_every ? tess_saver_create(t->mesh, &t->saver) : TESS_OK;
}

static tess_status collect_save(llama_trainer *t, bool wait) {
    if (t->saving_step < 0) return TESS_OK;
    bool done = true;
    TRY(wait ? tess_saver_wait(t->saver) : tess_saver_poll(t->saver, &done));
    if (!done) return TESS_OK;
    llama_note(t, "saved %s", step_path(t, t->saving_step).text);
    t->saving_step = -1;
    return TESS_OK;
}

static tess_status save(llama_trainer *t, bool background) {
    const tess_save_opts opts = TESS_SAVE_OPTS(.keep = t->options->keep);
    const path_text path = step_path(t, t->step);
    TRY(tess_group_agree(t->everyone, set_values(t)));
    TRY(tess_group_agree(t->everyone, tess_state_dict_set_int(t->state, "skipped_in_a_row",
                                                              t->skipped, TESS_SCOPE_REPLICATED)));
    if (background) {
        TRY(tess_saver_start(t->saver, t->state, path.text, &opts));
        t->saving_step = t->step;
    } else {
        TRY(tess_checkpoint_save(t->mesh, t->state, path.text, &opts));
        llama_note(t, "saved %s", path.text);
    }
    t->saved_step = t->step;
    return TESS_OK;
}

tess_status llama_checkpoints_tick(llama_trainer *t) {
    const bool due = t->options->save_every && t->step % t->options->save_every == 0;
    TRY(collect_save(t, due));
    return due ? save(t, true) : TESS_OK;
}

tess_status llama_checkpoints_finish(llama_trainer *t) {
    TRY(collect_save(t, true));
    return t->options->save && t->saved_step != t->step ? save(t, false) : TESS_OK;
}

/* The weights of the last update are those that fail, so an earlier checkpoint is the better. */
tess_status llama_checkpoints_give_up(llama_trainer *t) {
    TRY(collect_save(t, true));
    const int64_t updated = t->step - t->skipped;
    const char *back = NULL;
    tess_found_checkpoint *found = NULL;
    for (int64_t before = max64(1, updated); t->options->save && !back && before <= updated + 1;
         before++) {
        const tess_find_opts opts = TESS_FIND_OPTS(.own_line = true, .before_step = before);
        tess_found_checkpoint_release(&found);
        (void)tess_checkpoint_find(t->mesh, t->options->save, &opts, &found);
        if (found) back = found->path;
    }
    if (!back && t->resumed && t->resumed->step <= updated) back = t->resumed->path;
    tess_error_set(TESS_ERR_STATE,
                   "%lld updates in a row were skipped, from step %lld on (--max-skipped); %s%s",
                   (long long)t->skipped, (long long)updated + 1,
                   back ? "go back with --resume " : "there is no earlier checkpoint to go back to",
                   back ? back : "");
    tess_found_checkpoint_release(&found);
    return TESS_ERR_STATE;
}
