/* From the command line to a trainer that is ready for its next step. What one rank may get wrong
 * alone, it does locally and then agrees on, so that all ranks stop with the same message. */
#include "report.h"
#include "trainer.h"

#include <tessera/state_dict.h>

static tess_status read_config(llama_trainer *t) {
    if (!t->options->model) return llama_config_load(&t->config, t->resumed->path);
    TRY(llama_config_read(&t->config, t->options->model));
    if (!t->resumed) return TESS_OK;
    llama_config saved = {0};
    const tess_status status = llama_config_load(&saved, t->resumed->path);
    llama_config_release(&saved);
    TRY(status);
    const char *difference = llama_config_difference(&t->config, &saved);
    if (!difference) return TESS_OK;
    return FAIL(TESS_ERR_MISMATCH, "%s is of another model than %s: their \"%s\" differ",
                t->resumed->path, t->options->model, difference);
}

static tess_status open_data(const llama_trainer *t, llama_data *data, const char *path) {
    if (!path) return TESS_OK;
    TRY(llama_data_open(data, path, t->options->seq, t->config.vocab));
    return llama_data_check(data, tess_context_rank(t->context), tess_context_size(t->context));
}

static tess_status read_inputs(llama_trainer *t) {
    TRY(read_config(t));
    TRY(llama_sample_check(t->options, &t->config));
    TRY(tess_error_wrap(open_data(t, &t->data, t->options->data), "--data"));
    return tess_error_wrap(open_data(t, &t->val_data, t->options->val_data), "--val-data");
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
    TRY(tess_group_agree(t->everyone, read_inputs(t)));

    TRY(llama_parallel_shard(&t->parallel, &t->config, options));
    TRY(tess_group_agree(t->everyone,
                         llama_model_create(&t->model, &t->config, &t->parallel, kernels)));
    TRY(create_optimizer(t));
    if (!t->resumed) TRY(llama_weights_init(t));
    TRY(llama_checkpoints_open(t));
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
}
