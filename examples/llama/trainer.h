/* One rank's training job. All these calls are collective. */
#ifndef LLAMA_TRAINER_H
#define LLAMA_TRAINER_H

#include "common.h"
#include "network.h"
#include "samples.h"

#include <limits.h>
#include <tessera/checkpoint.h>
#include <tessera/optim.h>

typedef struct llama_trainer {
    const llama_options *options;
    tess_context *context;
    tess_group *everyone;
    llama_config config;
    char *weights; /* where those of --model are; NULL if it has none, or none are needed */
    int64_t base_fingerprint; /* of those, with --lora */
    llama_data data, val_data;
    llama_samples samples, val_samples;
    tess_mesh *mesh;
    tess_model *model;
    llama_batch batch; /* this rank's samples of a step */
    tess_optim *optim;
    int64_t step;     /* steps done */
    int64_t position; /* tokens of `data` used; counted so that --batch and --seq may change */
    int64_t skipped;  /* how many of the latest steps made no update */

    json_t *settings, *stored_settings; /* this run's, and those of `resumed` if it has any */
    tess_found_checkpoint *resumed;     /* NULL on a fresh start */
    tess_state_dict *state;
    tess_saver *saver;
    int64_t saving_step; /* of the save in flight; -1 if there is none */
    int64_t saved_step;  /* the latest step that is, or is about to be, in --save; or -1 */

    /* Set while a failure may be this rank's alone. At other times all ranks fail together. */
    bool unagreed;
} llama_trainer;

/* setup.c: builds everything, and gives the weights their values. Release after a failure too.
 * --stored-settings and --epochs change `options`. */
tess_status llama_trainer_create(llama_trainer *trainer, tess_context *context,
                                 llama_options *options);
void llama_trainer_release(llama_trainer *trainer);

/* weights.c */

/* Before the model is built: sets `weights`, and unties `config` if the stored head differs from
 * the stored embedding. */
tess_status llama_weights_find(llama_trainer *trainer);

/* Loads `weights`, or draws random ones if there are none. */
tess_status llama_weights_init(llama_trainer *trainer);

/* If `resumed` is another program's checkpoint, sets *foreign and takes its weights, optimizer and
 * step. */
tess_status llama_weights_resume_foreign(llama_trainer *trainer, bool *foreign);

/* settings.c */

/* These fail, naming the differences, unless all ranks have the same. `parsed` is the result of
 * reading this rank's flags. The last one sets `settings`. */
tess_status llama_settings_agree_on_flags(tess_group *everyone, const llama_options *options,
                                          tess_status parsed);
tess_status llama_settings_agree_on_config(const llama_trainer *trainer);
tess_status llama_settings_agree_on_data(llama_trainer *trainer);

/* Sets `stored_settings`, and applies --stored-settings. */
tess_status llama_settings_restore(llama_trainer *trainer, llama_options *options);

/* If there is a step to train: warns of what differs from `stored_settings`, and puts `settings`
 * in `state`. */
tess_status llama_settings_store(const llama_trainer *trainer);

/* lora.c */

/* Whether `resumed` suits --lora and the base in --model. Local. */
tess_status llama_lora_check_resumed(const llama_trainer *trainer);

/* Gives the adapters of a fresh start their values. */
tess_status llama_lora_init(llama_trainer *trainer);

/* Leaves in `dict` only the adapters and their optimizer state, or else only the rest. Local. */
tess_status llama_lora_keep(tess_state_dict *dict, bool adapters);

/* Puts what a checkpoint says of its adapters in `state`. Local. */
tess_status llama_lora_set_values(const llama_trainer *trainer);

/* checkpoints.c */

/* Claims the --save folder, and sets `resumed` as --resume says. */
tess_status llama_checkpoints_find(llama_trainer *trainer);

/* Makes `state` and, if there is a checkpoint to resume, loads it. */
tess_status llama_checkpoints_open(llama_trainer *trainer);

/* Between steps: reports a background save that has ended, and starts one if it is due. */
tess_status llama_checkpoints_tick(llama_trainer *trainer);

/* Returns when the present step is durable, if there is a --save. */
tess_status llama_checkpoints_finish(llama_trainer *trainer);

/* Fails a run that makes no more updates, saying which checkpoint to go back to. */
tess_status llama_checkpoints_give_up(llama_trainer *trainer);

/* train.c */

/* Makes SIGTERM and SIGUSR1 end llama_train after the next batch, instead of the process. Local. */
void llama_catch_stop_signals(void);

/* The step that --steps or --epochs ends on, from where the trainer is. Local. */
int64_t llama_last_step(const llama_trainer *trainer);

/* Trains until --steps or a signal, saves, and prints the sample if one is asked for. */
tess_status llama_train(llama_trainer *trainer);

/* sample.c */

/* Whether --sample and --prompt suit the model. Local. */
tess_status llama_sample_check(const llama_options *options, const llama_config *config);

tess_status llama_sample(llama_trainer *trainer);

#endif
