/* From the command line to a trainer that is ready for its next step. What one rank may get wrong
 * alone, it does locally and then agrees on, so that all ranks stop with the same message. */
#include "estimate.h"
#include "report.h"
#include "trainer.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/state_dict.h>
#include <unistd.h>

/* Only the weights will tell whether a config that says tied is right. */
static tess_status compare_configs(const llama_trainer *t, bool with_tying) {
    if (!t->resumed || !t->options->model) return TESS_OK;
    llama_config saved = {0};
    const tess_status status = llama_config_load(&saved, t->resumed->path);
    llama_config_release(&saved);
    if (status == TESS_ERR_NOT_FOUND) return TESS_OK; /* PyTorch stores none */
    TRY(status);
    if (!with_tying) saved.tied = t->config.tied;
    const char *difference = llama_config_difference(&t->config, &saved);
    if (!difference) return TESS_OK;
    return FAIL(TESS_ERR_MISMATCH, "%s is of another model than %s: their \"%s\" differ",
                t->resumed->path, t->options->model, difference);
}

static tess_status read_config(llama_trainer *t) {
    if (t->options->model) {
        TRY(llama_config_read(&t->config, t->options->model));
        return compare_configs(t, false);
    }
    const tess_status status = llama_config_load(&t->config, t->resumed->path);
    return status == TESS_ERR_NOT_FOUND ? tess_error_wrap(status, "--model is required") : status;
}

static tess_status open_data(const llama_trainer *t, llama_data *data, const char *path) {
    if (!path) return TESS_OK;
    TRY(llama_data_open(data, path, t->options, t->config.vocab));
    if (*data->warning) llama_warn(t, "%s: %s", path, data->warning);
    return llama_data_check(data, tess_context_rank(t->context), tess_context_size(t->context));
}

static tess_status read_inputs(llama_trainer *t) {
    TRY(compare_configs(t, true));
    TRY(llama_sample_check(t->options, &t->config));
    TRY(tess_error_wrap(open_data(t, &t->data, t->options->data), "--data"));
    return tess_error_wrap(open_data(t, &t->val_data, t->options->val_data), "--val-data");
}

static bool model_has_file(const llama_options *o, const char *name) {
    if (!o->model) return false;
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", o->model, name);
    return access(path, F_OK) == 0;
}

static void warn_of_untokenized(const llama_trainer *t, const llama_data *data) {
    if (!data->path || strcmp(data->format, "text") != 0 || t->config.vocab <= 256) return;
    if (model_has_file(t->options, "tokenizer.json") ||
        model_has_file(t->options, "tokenizer.model")) {
        llama_warn(
            t, "%s is read as bytes, not with the model's tokenizer; tokenize_text.py does that",
            data->path);
    }
}

/* Files in the model's folder that the user may expect to take effect. */
static void warn_of_unused_files(const llama_trainer *t) {
    warn_of_untokenized(t, &t->data);
    warn_of_untokenized(t, &t->val_data);
    if (!t->resumed && model_has_file(t->options, "adapter_config.json")) {
        llama_warn(t, "the adapter in %s is not applied; merge it into the weights first",
                   t->options->model);
    }
}

static tess_status check_memory(const llama_trainer *t) {
    int64_t device = 0, host = 0;
    const int64_t tp_rank = tess_group_rank(t->parallel.tp_group);
    TRY(tess_group_agree(t->everyone,
                         llama_estimate_memory(t->options, &t->config, tp_rank, &device, &host)));
    return tess_error_wrap(tess_memory_check(t->context, device, host),
                           "the model does not fit (see --plan)");
}

static tess_status create_optimizer(llama_trainer *t) {
    const llama_options *o = t->options;
    const tess_optim_group groups[] = {
        TESS_OPTIM_GROUP(.lr = o->lr, .beta2 = 0.95, .pattern = "*norm.weight"),
        TESS_OPTIM_GROUP(.lr = o->lr, .weight_decay = o->weight_decay, .beta2 = 0.95)};
    const tess_optim_opts opts = TESS_OPTIM_OPTS(.max_norm = o->clip);
    return tess_optim_create(t->parallel.fsdp, groups, COUNT(groups), &opts, &t->optim);
}

tess_status llama_trainer_create(llama_trainer *t, tess_context *context,
                                 const llama_options *options) {
    *t = (llama_trainer){options, context, tess_context_group(context), .saving_step = -1,
                         .saved_step = -1};
    const llama_kernels *kernels = llama_kernels_for(options);
    if (!kernels) return FAIL(TESS_ERR_UNSUPPORTED, "this build has no CUDA kernels");
    TRY(llama_parallel_join(&t->parallel, context, options));
    TRY(llama_checkpoints_find(t));
    TRY(tess_group_agree(t->everyone, read_config(t)));
    TRY(llama_weights_find(t));
    TRY(tess_group_agree(t->everyone, read_inputs(t)));
    TRY(check_memory(t));

    TRY(llama_parallel_shard(&t->parallel, &t->config, options));
    TRY(tess_group_agree(t->everyone,
                         llama_model_create(&t->model, &t->config, &t->parallel, kernels)));
    TRY(create_optimizer(t));
    if (!t->resumed) TRY(llama_weights_init(t));
    TRY(llama_checkpoints_open(t));
    warn_of_unused_files(t);
    llama_report_start(t);
    return TESS_OK;
}

void llama_trainer_release(llama_trainer *t) {
    tess_saver_release(&t->saver);
    tess_state_dict_release(&t->state);
    tess_found_checkpoint_release(&t->resumed);
    tess_optim_release(&t->optim);
    llama_model_release(&t->model);
    llama_parallel_release(&t->parallel);
    llama_data_close(&t->val_data);
    llama_data_close(&t->data);
    llama_config_release(&t->config);
    free(t->weights);
}
