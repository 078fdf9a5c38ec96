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

static int64_t samples_left(const llama_trainer *t) {
    const llama_options *o = t->options;
    int64_t total = 0;
    if (!o->epochs || __builtin_mul_overflow(o->epochs, t->samples.count, &total)) {
        return INT64_MAX / 2;
    }
    return max64(0, total - ceil_div(t->position, o->seq));
}

int64_t llama_last_step(const llama_trainer *t) {
    const llama_options *o = t->options;
    return t->step + min64(o->steps - t->step, ceil_div(samples_left(t), o->batch));
}

/* Reads this rank's share of those samples, and counts all ranks' targets. */
static tess_status read_batch(llama_trainer *t, const llama_samples *samples, llama_range places,
                              tess_batch *batch, int64_t *targets) {
    llama_batch *b = &t->batch;
    llama_range mine = {0};
    mine.count = tess_model_share(t->model, places.count, &mine.first);
    mine.first += places.first;
    TRY(tess_group_agree(t->everyone, llama_samples_read(samples, mine, b)));
    *batch = (tess_batch)TESS_BATCH(.samples = mine.count, .ids = b->inputs, .targets = b->targets,
                                    .document_starts = b->starts, .document_count = b->documents);
    double counted = (double)b->counted;
    TRY(tess_group_host_all_reduce(t->everyone, &counted, 1, TESS_SUM));
    *targets = (int64_t)counted / (t->options->pp * t->options->cp * t->options->tp);
    return TESS_OK;
}

static tess_status train_step(llama_trainer *t, llama_record *record) {
    const llama_options *o = t->options;
    const llama_range places = {ceil_div(t->position, o->seq), min64(o->batch, samples_left(t))};
    tess_batch batch;
    TRY(read_batch(t, &t->samples, places, &batch, &record->targets));
    t->position = (places.first + places.count) * o->seq;
    record->step = ++t->step;
    record->lr = learning_rate(o, t->step);
    record->tokens = places.count * o->seq;
    record->epoch = (double)(places.first + places.count) / (double)t->samples.count;
    /* With nothing to learn from, momentum and weight decay must not move the weights either. */
    record->skipped = record->targets == 0;
    if (record->skipped) return TESS_OK;

    t->unagreed = true;
    TRY(tess_model_train(t->model, &batch));
    TRY(tess_optim_set_lr(t->optim, TESS_ALL_GROUPS, record->lr));
    const llama_traffic before = llama_traffic_so_far(t);
    TRY(tess_optim_step(t->optim));
    if (o->optimizer == LLAMA_MUON) record->muon = llama_traffic_since(t, &before);
    /* The whole step is enqueued; only here does the host wait for the device. */
    TRY(tess_model_loss(t->model, &record->loss, NULL));
    TRY(tess_optim_result(t->optim, &record->grad_norm, &record->skipped));
    TRY(tess_model_imbalance(t->model, &record->imbalance));
    t->unagreed = false;
    t->skipped = record->skipped ? t->skipped + 1 : 0;
    return TESS_OK;
}

/* Gives up between two batches if a signal comes. */
static tess_status validate(llama_trainer *t, llama_record *record) {
    const llama_options *o = t->options;
    const int64_t total = o->val_all ? t->val_samples.count : o->val_batches * o->batch;
    double sum = 0, counted = 0;
    for (int64_t first = 0; first < total; first += o->batch) {
        double loss = 0, stopping = stop_requested;
        TRY(tess_group_host_all_reduce(t->everyone, &stopping, 1, TESS_MAX));
        record->stopping |= stopping > 0;
        if (record->stopping) return TESS_OK;
        tess_batch samples;
        int64_t targets = 0;
        TRY(read_batch(t, &t->val_samples, (llama_range){first, min64(o->batch, total - first)},
                       &samples, &targets));
        t->unagreed = true;
        TRY(tess_model_evaluate(t->model, &samples));
        TRY(tess_model_loss(t->model, &loss, NULL));
        t->unagreed = false;
        sum += loss * (double)targets;
        counted += (double)targets;
    }
    record->val_loss = counted > 0 ? sum / counted : NAN;
    record->validated = true;
    return TESS_OK;
}

static bool validation_due(const llama_options *o, int64_t step) {
    return o->val_data && (step == o->steps || (o->val_every && step % o->val_every == 0));
}

static tess_status take_digest(const llama_trainer *t, llama_record *record) {
    uint64_t digest = 0;
    TRY(tess_state_dict_digest(t->mesh, t->state, &digest));
    snprintf(record->digest, sizeof record->digest, "%016llx", (unsigned long long)digest);
    return TESS_OK;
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
        if (o->digest && llama_report_due(o, &record)) TRY(take_digest(t, &record));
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
