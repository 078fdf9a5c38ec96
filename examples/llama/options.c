#include "options.h"

#include "common.h"
#include "flags.h"

#include <string.h>

#define AT(field) offsetof(llama_options, field)

// clang-format off
static const flag flags[] = {
    {.name = "Model and data"},
    {"model", TEXT, AT(model), "DIR", NULL, "a Hugging Face folder; without weights, random ones"},
    {"data", TEXT, AT(data), "FILE", NULL, "raw ids, llm.c or Megatron .bin, .npy, or text"},
    {"data-format", CHOICE, AT(data_format), "auto|text|uint8|uint16|uint32|int64", "auto",
     "of files with no header; auto is text or uint32"},
    {"seed", LONG_WHOLE, AT(seed), "N", "0", "of random weights and of sampling"},
    {.name = "Training"},
    {"steps", WHOLE, AT(steps), "N", "20", "the step to stop after, also on resume"},
    {"batch", POSITIVE, AT(batch), "N", "4", "samples in a step, over all ranks"},
    {"seq", POSITIVE, AT(seq), "N", "256", "tokens in a sample"},
    {"accumulate", POSITIVE, AT(accumulate), "N", "1", "cut each rank's samples in N micro-batches"},
    {"lr", REAL, AT(lr), "X", "1e-3", "AdamW's learning rate"},
    {"warmup", WHOLE, AT(warmup), "N", "0", "raise the rate linearly over the first N steps"},
    {"decay-steps", WHOLE, AT(decay_steps), "N", NULL, "then lower it on a cosine until step N"},
    {"min-lr", REAL, AT(min_lr), "X", "0", "the rate at which the cosine ends"},
    {"weight-decay", REAL, AT(weight_decay), "X", "0.1", "of matrices; norms and biases have none"},
    {"clip", REAL, AT(clip), "X", "1", "the largest gradient norm; 0 never clips"},
    {"dtype", CHOICE, AT(dtype), "f32|bf16", "f32", "of compute; master weights stay f32"},
    {"device", CHOICE, AT(device), "cpu|cuda", "cpu", "the back end"},
    {"fast-attention", SWITCH, AT(fast_attention), "", NULL,
     "on CUDA, a faster backward that does not repeat bit for bit"},
    {"recompute", SWITCH, AT(recompute), "", NULL, "keep only each layer's input for backward"},
    {.name = "Parallelism (ranks = replicate x dp x tp)"},
    {"dp", POSITIVE, AT(dp), "N", "1", "data-parallel ranks that shard the model"},
    {"tp", POSITIVE, AT(tp), "N", "1", "tensor-parallel ranks"},
    {"replicate", POSITIVE, AT(replicate), "N", "1", "copies of the sharded model: hybrid sharding"},
    {"sequence-parallel", SWITCH, AT(sequence_parallel), "", NULL,
     "cut the residual stream by tokens over the TP ranks"},
    {"storage", CHOICE, AT(storage), "per-param|flat", "per-param", "as FSDP2 or as FSDP1"},
    {"strategy", CHOICE, AT(strategy), "full-shard|shard-grad-op|no-shard", "full-shard",
     "what the dp ranks shard"},
    {"prefetch", WHOLE, AT(prefetch), "N", "1", "layers to gather ahead"},
    {"offload", SWITCH, AT(offload), "", NULL, "keep shards and the optimizer in host memory"},
    {.name = "Validation"},
    {"val-data", TEXT, AT(val_data), "FILE", NULL, "report the loss on it after the last step"},
    {"val-every", POSITIVE, AT(val_every), "N", NULL, "and after every Nth"},
    {"val-batches", POSITIVE, AT(val_batches), "N", "8", "how many of its batches count"},
    {.name = "Checkpoints"},
    {"save", TEXT, AT(save), "DIR", NULL, "write DIR/step-N at the end, or on SIGTERM or SIGUSR1"},
    {"save-every", POSITIVE, AT(save_every), "N", NULL, "and in the background every N steps"},
    {"keep", POSITIVE, AT(keep), "N", NULL, "delete all but the last N"},
    {"resume", TEXT, AT(resume), "DIR|auto", NULL,
     "a series, one step's folder, or the --save folder"},
    {.name = "Output"},
    {"json", SWITCH, AT(json), "", NULL, "print one JSON object a step"},
    {"log-every", POSITIVE, AT(log_every), "N", "1", "print only the first, last and every Nth step"},
    {"sample", POSITIVE, AT(sample), "N", NULL, "at the end, print N bytes of a byte-level model"},
    {"prompt", TEXT, AT(prompt), "TEXT", NULL, "that continue TEXT"},
    {"temperature", REAL, AT(temperature), "X", "0.8", "0 takes the likeliest byte"},
    {"plan", SWITCH, AT(plan), "", NULL, "print memory and traffic instead of running"},
    {"help", SWITCH, AT(help), "", NULL, "print this text"},
    {"version", SWITCH, AT(version), "", NULL, "print the version"},
};
// clang-format on

#define USAGE(...) FAIL(TESS_ERR_ARGUMENT, __VA_ARGS__)

static tess_status check_combination(const llama_options *o) {
    const bool resume_auto = o->resume && strcmp(o->resume, "auto") == 0;
    if (!o->model && (!o->resume || resume_auto || o->plan)) return USAGE("--model is required");
    if (!o->data && !o->plan && o->steps > 0) return USAGE("--data is required");
    if (!o->save && resume_auto) return USAGE("--resume auto needs --save");
    if (!o->save && o->save_every) return USAGE("--save-every needs --save");
    if (!o->save && o->keep) return USAGE("--keep needs --save");
    if (!o->val_data && o->val_every) return USAGE("--val-every needs --val-data");
    if (!o->sample && o->prompt) return USAGE("--prompt needs --sample");
    if (!o->decay_steps && o->min_lr > 0) return USAGE("--min-lr needs --decay-steps");
    if (o->min_lr > o->lr) return USAGE("--min-lr is above --lr");
    if (o->decay_steps && o->decay_steps <= o->warmup) {
        return USAGE("--decay-steps counts from the first step, so it must be above --warmup");
    }
    if (o->accumulate > o->batch) return USAGE("--accumulate is above --batch, which it divides");
    if (o->batch * o->seq > INT32_MAX) return USAGE("--batch x --seq is above 2^31 tokens");
    if ((double)o->replicate * (double)o->dp * (double)o->tp > 1 << 24) {
        return USAGE("--replicate x --dp x --tp is above 2^24 ranks");
    }
    return TESS_OK;
}

tess_status llama_options_parse(llama_options *options, int argc, char **argv) {
    *options = (llama_options){0};
    TRY(flags_parse(&(command_line){flags, COUNT(flags)}, argv + (argc > 0), options));
    return options->help || options->version ? TESS_OK : check_combination(options);
}

void llama_options_help(FILE *out) {
    fputs("Usage: [mpirun -n RANKS] tessera-llama --model DIR --data FILE [OPTION...]\n"
          "Trains a Llama, or a model of a related family, with FSDP and tensor parallelism.\n",
          out);
    flags_print_help(flags, COUNT(flags), out);
    fputs("\nExit status: 0 success, 1 failure, 2 wrong usage.\n", out);
}
