/* --save and --resume. A checkpoint has all that decides later steps: the f32 weights, AdamW's
 * state, the step, the position in the data, and the model's config. */
#include "report.h"
#include "trainer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tessera/state_dict.h>
#include <unistd.h>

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

/* To learn that the folder is unusable only at the first save could cost hours of training. Checks
 * the nearest folder on the path that exists. */
static tess_status check_writable(const char *folder) {
    path_text path;
    snprintf(path.text, sizeof path.text, "%s%s/", folder[0] == '/' ? "" : "./", folder);
    for (char *slash; (slash = strrchr(path.text, '/')); *slash = 0) {
        slash[1] = 0;
        if (access(path.text, W_OK | X_OK) == 0) return TESS_OK;
        if (errno != ENOENT) break;
    }
    return FAIL(TESS_ERR_IO, "--save: cannot write to %s: %s", folder, strerror(errno));
}

tess_status llama_checkpoints_find(llama_trainer *t) {
    const llama_options *o = t->options;
    if (o->save) TRY(tess_group_agree(t->everyone, check_writable(o->save)));
    if (!o->resume) return TESS_OK;
    const bool automatic = strcmp(o->resume, "auto") == 0;
    const char *folder = automatic ? o->save : o->resume;
    const tess_status status = tess_checkpoint_find(t->mesh, folder, NULL, &t->resumed);
    if (status != TESS_OK && !(automatic && status == TESS_ERR_NOT_FOUND)) {
        return tess_error_wrap(status, "--resume");
    }
    for (int64_t i = 0; i < t->resumed->passed_over_count; i++) {
        llama_warn(t, "passing over %s", t->resumed->passed_over[i]);
    }
    if (status == TESS_OK) return TESS_OK;
    llama_warn(t, "%s has no checkpoint to resume: starting at step 1", folder);
    tess_found_checkpoint_release(&t->resumed);
    return TESS_OK;
}

static tess_status set_values(const llama_trainer *t) {
    TRY(tess_state_dict_set_int(t->state, "step", t->step, TESS_SCOPE_REPLICATED));
    TRY(tess_state_dict_set_int(t->state, "data_position", t->position, TESS_SCOPE_REPLICATED));
    return tess_state_dict_set_string(t->state, "config", t->config.text, TESS_SCOPE_REPLICATED);
}

/* The dict holds live views of the shards, so it is made once for all loads and saves. */
static tess_status list_state(llama_trainer *t) {
    TRY(tess_state_dict_create(t->context, NULL, &t->state));
    TRY(tess_fsdp_get_state_dict(tess_model_fsdp(t->model), t->state));
    TRY(tess_optim_get_state_dict(t->optim, t->state));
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
    TRY(tess_fsdp_set_state_dict(tess_model_fsdp(t->model), t->state, NULL));
    TRY(tess_optim_set_state_dict(t->optim, t->state, NULL));
    TRY(tess_state_dict_get_int(t->state, "step", &t->step));
    TRY(tess_state_dict_get_int(t->state, "data_position", &t->position));
    if (t->step < 0 || t->position < 0 || t->position > INT64_MAX / 2) {
        return FAIL(TESS_ERR_CORRUPT, "%s has an impossible step or data position", path);
    }
    llama_note(t, "resumed from %s at step %lld", path, (long long)t->step);

    double in_place = t->options->save && same_file(path, step_path(t, t->step).text);
    TRY(tess_group_host_all_reduce(t->everyone, &in_place, 1, TESS_MIN));
    if (in_place) t->saved_step = t->step;
    return TESS_OK;
}

/* A later --resume takes the highest step, which might then be another run's. */
static tess_status warn_of_later_steps(const llama_trainer *t) {
    const tess_find_opts opts = TESS_FIND_OPTS(.skip_payload = true);
    tess_found_checkpoint *found = NULL;
    const tess_status status = tess_checkpoint_find(t->mesh, t->options->save, &opts, &found);
    if (status == TESS_OK && found->step > t->step) {
        llama_warn(t, "%s is from an earlier run; this one replaces the steps that it saves again",
                   found->path);
    }
    tess_found_checkpoint_release(&found);
    return tess_context_status(t->context);
}

tess_status llama_checkpoints_open(llama_trainer *t) {
    if (!t->resumed && !t->options->save) return TESS_OK;
    TRY(tess_group_agree(t->everyone, list_state(t)));
    if (t->resumed) TRY(resume(t));
    if (t->options->save && t->saved_step < 0) TRY(warn_of_later_steps(t));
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
