/* The training loop. */
#include "report.h"
#include "trainer.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>

static atomic_int stop_requested;

static void request_stop(int signal_number) {
    (void)signal_number;
    stop_requested = 1;
}

void llama_catch_stop_signals(void) {
    const struct sigaction action = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
}

/* A function of the step alone, so that a run that is cut short and resumed has the same rates. */
static double learning_rate(const llama_options *o, int64_t step) {
    if (step <= o->warmup) return o->lr * (double)step / (double)o->warmup;
    if (o->decay_steps == 0) return o->lr;
    const double progress =
        fmin(1, (double)(step - o->warmup) / (double)(o->decay_steps - o->warmup));
    return o->min_lr + (o->lr - o->min_lr) * (1 + cos(M_PI * progress)) / 2;
}

/* Reads this rank's share of the batch that starts at `first_sample`. */
static tess_status read_batch(llama_trainer *t, const llama_data *data, int64_t first_sample,
                              tess_batch *batch) {
    int64_t first = 0;
    const int64_t samples = tess_model_share(t->model, t->options->batch, &first);
    *batch = (tess_batch)TESS_BATCH(.samples = samples, .ids = t->inputs, .targets = t->targets);
    return tess_group_agree(
        t->everyone, llama_data_read(data, first_sample + first, samples, t->inputs, t->targets));
}

static tess_status train_step(llama_trainer *t, llama_record *record) {
    const llama_options *o = t->options;
    const int64_t first_sample = ceil_div(t->position, o->seq);
    tess_batch batch;
    TRY(read_batch(t, &t->data, first_sample, &batch));
    t->position = (first_sample + o->batch) * o->seq;
    record->step = ++t->step;
    record->lr = learning_rate(o, t->step);

    t->unagreed = true;
    TRY(tess_model_train(t->model, &batch));
    TRY(tess_optim_set_lr(t->optim, TESS_ALL_GROUPS, record->lr));
    TRY(tess_optim_step(t->optim));
    /* The whole step is enqueued; only here does the host wait for the device. */
    TRY(tess_model_loss(t->model, &record->loss, NULL));
    TRY(tess_optim_result(t->optim, &record->grad_norm, &record->skipped));
    t->unagreed = false;
    t->skipped = record->skipped ? t->skipped + 1 : 0;
    return TESS_OK;
}

/* Gives up between two batches if a signal comes. */
static tess_status validate(llama_trainer *t, llama_record *record) {
    const llama_options *o = t->options;
    for (int64_t batch = 0; batch < o->val_batches; batch++) {
        double loss = 0, stopping = stop_requested;
        TRY(tess_group_host_all_reduce(t->everyone, &stopping, 1, TESS_MAX));
        record->stopping |= stopping > 0;
        if (record->stopping) return TESS_OK;
        tess_batch samples;
        TRY(read_batch(t, &t->val_data, batch * o->batch, &samples));
        t->unagreed = true;
        TRY(tess_model_evaluate(t->model, &samples));
        TRY(tess_model_loss(t->model, &loss, NULL));
        t->unagreed = false;
        record->val_loss += loss / (double)o->val_batches;
    }
    record->validated = true;
    return TESS_OK;
}

static bool validation_due(const llama_options *o, int64_t step) {
    return o->val_data && (step == o->steps || (o->val_every && step % o->val_every == 0));
}

tess_status llama_train(llama_trainer *t) {
    const llama_options *o = t->options;
    llama_meter meter = llama_meter_start(t);
    llama_record record = {.step = t->step};
    if (t->step >= o->steps && o->val_data) {
        TRY(validate(t, &record));
        if (record.validated) llama_report_validation(t, &record);
    }
    while (t->step < o->steps && !record.stopping) {
        record = (llama_record){0};
        llama_meter_begin_step(&meter, t);
        TRY(train_step(t, &record));
        record.stopping = stop_requested || llama_report_flush() != TESS_OK;
        TRY(llama_meter_end_step(&meter, t, &record));
        if (validation_due(o, t->step)) TRY(validate(t, &record));
        llama_report_step(t, &record);
        if (o->max_skipped && t->skipped >= o->max_skipped) return llama_checkpoints_give_up(t);
        if (t->step < o->steps && !record.stopping) TRY(llama_checkpoints_tick(t));
    }
    if (record.stopping && llama_report_flush() == TESS_OK) {
        llama_note(t, "stopping after step %lld on a signal", (long long)t->step);
    }
    TRY(llama_checkpoints_finish(t));
    if (o->sample && !record.stopping) TRY(llama_sample(t));
    return tess_group_agree(t->everyone, llama_report_flush());
}
