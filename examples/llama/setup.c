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
    if (!with_tying) saved.tied = t->config.tied;
    const char *difference = status == TESS_OK ? llama_config_difference(&t->config, &saved) : NULL;
    llama_config_release(&saved);
    if (status == TESS_ERR_NOT_FOUND) return TESS_OK; /* PyTorch stores none */
    TRY(status);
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

static tess_status open_data(const llama_trainer *t, const char *path, llama_data *data,
                             llama_samples *samples) {
    const llama_options *o = t->options;
    if (!path) return TESS_OK;
    TRY(llama_data_open(data, path, o, t->config.vocab));
    if (*data->warning) llama_warn(t, "%s: %s", path, data->warning);
    if (o->model && tess_context_rank(t->context) == 0 &&
        llama_dataset_check_tokenizer(&data->set, o->model) != TESS_OK) {
        llama_warn(t, "%s: %s", path, tess_error_message());
    }
    TRY(tess_error_wrap(llama_samples_create(samples, data, o, data == &t->val_data), "%s", path));
    return llama_data_check(data, tess_context_rank(t->context), tess_context_size(t->context));
}

static tess_status read_inputs(llama_trainer *t) {
    const llama_options *o = t->options;
    TRY(compare_configs(t, true));
    TRY(llama_sample_check(o, &t->config));
    TRY(tess_error_wrap(llama_report_open_log(t), "--log"));
    TRY(tess_error_wrap(open_data(t, o->data, &t->data, &t->samples), "--data"));
    return tess_error_wrap(open_data(t, o->val_data, &t->val_data, &t->val_samples), "--val-data");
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
        llama_warn(t,
                   "%s is read as bytes, not with the model's tokenizer; tessera-prepare does that",
                   data->path);
    }
}

/* Files in the model's folder that the user may expect to take effect. */
static void warn_of_unused_files(const llama_trainer *t) {
    warn_of_untokenized(t, &t->data);
    warn_of_untokenized(t, &t->val_data);
    if (!t->resumed && !t->options->adapter && model_has_file(t->options, "adapter_config.json")) {
        llama_warn(t, "the adapter in %s is not applied; merge it into the weights first",
                   t->options->model);
    }
}

static tess_status create_mesh(llama_trainer *t) {
    const llama_options *o = t->options;
    const int64_t ranks = llama_ranks(o);
    if (ranks != tess_context_size(t->context)) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "the mesh of %s has %lld ranks, but the job has %d; change those flags, or "
                    "launch with mpirun -n %lld",
                    llama_format_mesh(o, "--").text, (long long)ranks,
                    tess_context_size(t->context), (long long)ranks);
    }
    tess_axis axes[5];
    const int32_t axis_count = llama_network_axes(o, axes);
    return tess_mesh_create(t->context, axes, axis_count, NULL, &t->mesh);
}

static tess_status build_model(llama_trainer *t, llama_network *network) {
    const llama_options *o = t->options;
    TRY(tess_group_agree(t->everyone, llama_network_create(network, &t->config, o)));
    network->opts.documents |=
        llama_data_has(&t->data, LLAMA_STARTS) || llama_data_has(&t->val_data, LLAMA_STARTS);
    llama_estimate e = {0};
    TRY(tess_group_agree(t->everyone,
                         llama_estimate_rank(o, network, tess_context_rank(t->context), &e)));
    const int64_t host = e.bytes[LLAMA_HOST_BYTES] + e.bytes[LLAMA_STAGING_BYTES];
    TRY(tess_error_wrap(tess_memory_check(t->context, e.bytes[LLAMA_DEVICE_BYTES], host),
                        "the model does not fit (see --plan)"));
    TRY(tess_model_create(t->mesh, network->layers, network->count, &network->opts, &t->model));
    tess_model_info info = TESS_MODEL_INFO;
    tess_model_describe(t->model, &info);
    if (!info.trained_numel) return FAIL(TESS_ERR_ARGUMENT, "--freeze leaves nothing to train");
    const int64_t tokens = tess_model_share(t->model, o->batch, NULL) * o->seq;
    int32_t *room = calloc(3 * tokens + 1, sizeof *room);
    if (room)
        t->batch =
            (llama_batch){.inputs = room, .targets = room + tokens, .starts = room + 2 * tokens};
    return tess_group_agree(t->everyone, room ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory"));
}

static tess_status create_model(llama_trainer *t) {
    llama_network network = {0};
    const tess_status status = build_model(t, &network);
    llama_network_release(&network);
    return status;
}

static tess_status create_optimizer(llama_trainer *t) {
    tess_optim_group groups[4];
    const int32_t count = llama_network_groups(&t->config, t->options, groups);
    const tess_optim_opts opts = TESS_OPTIM_OPTS(.max_norm = t->options->clip);
    return tess_optim_create(tess_model_fsdp(t->model), groups, count, &opts, &t->optim);
}

static tess_status create_both(llama_trainer *t) {
    TRY(create_model(t));
    return create_optimizer(t);
}

/* A GPU tells whether whole stages fit only by refusing them. */
static tess_status create_what_fits(llama_trainer *t, llama_options *o) {
    const tess_status status = create_both(t);
    if (status != TESS_ERR_MEMORY || o->pp == 1 || o->pp_reshard) return status;
    tess_model_release(&t->model);
    free(t->batch.inputs);
    t->batch.inputs = NULL;
    o->pp_reshard = true;
    TRY(create_both(t));
    llama_warn(t, "whole stages do not fit: running as with --pp-reshard");
    return TESS_OK;
}

tess_status llama_trainer_create(llama_trainer *t, tess_context *context, llama_options *options) {
    *t = (llama_trainer){options, context, tess_context_group(context), .saving_step = -1,
                         .saved_step = -1};
    TRY(create_mesh(t));
    TRY(llama_checkpoints_find(t));
    TRY(llama_settings_restore(t, options));
    TRY(tess_group_agree(t->everyone, read_config(t)));
    TRY(llama_settings_agree_on_config(t));
    TRY(llama_weights_find(t));
    TRY(tess_group_agree(t->everyone, read_inputs(t)));
    TRY(llama_settings_agree_on_data(t));

    TRY(create_what_fits(t, options));
    if (!t->resumed || options->lora) TRY(llama_weights_init(t));
    TRY(llama_lora_init(t));
    TRY(llama_checkpoints_open(t));
    options->steps = llama_last_step(t);
    warn_of_unused_files(t);
    llama_report_start(t);
    return TESS_OK;
}

void llama_trainer_release(llama_trainer *t) {
    tess_saver_release(&t->saver);
    tess_state_dict_release(&t->state);
    tess_found_checkpoint_release(&t->resumed);
    json_decref(t->settings);
    json_decref(t->stored_settings);
    tess_optim_release(&t->optim);
    tess_model_release(&t->model);
    tess_mesh_release(&t->mesh);
    free(t->batch.inputs);
    llama_samples_release(&t->val_samples);
    llama_samples_release(&t->samples);
    llama_data_close(&t->val_data);
    llama_data_close(&t->data);
    llama_config_release(&t->config);
    free(t->weights);
}
