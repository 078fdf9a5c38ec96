/* The command line of tessera-llama. */
#ifndef LLAMA_OPTIONS_H
#define LLAMA_OPTIONS_H

#include <jansson.h>
#include <stdio.h>
#include <tessera/base.h>

enum { LLAMA_F32, LLAMA_BF16, LLAMA_FP8 };
enum { LLAMA_BASE_AUTO, LLAMA_BASE_F32, LLAMA_BASE_BF16, LLAMA_BASE_NF4 };
enum { LLAMA_ADAMW, LLAMA_MUON };
enum { LLAMA_CPU, LLAMA_CUDA };
enum { LLAMA_DATA_AUTO, LLAMA_DATA_TEXT, LLAMA_DATA_UINT8 /* then twice as wide each */ };
enum { LLAMA_PER_PARAM, LLAMA_FLAT };
enum { LLAMA_FULL_SHARD, LLAMA_SHARD_GRAD_OP, LLAMA_NO_SHARD };

/* One field for each flag; options.c describes them. Strings point into argv. */
typedef struct llama_options {
    const char *model, *data, *val_data, *save, *resume, *log, *prompt;
    const char *freeze, *lora_targets, *adapter;
    int64_t lora;
    double lora_alpha;
    int base_dtype;
    int64_t pp, replicate, dp, cp, tp, ep, interleave, prefetch;
    bool pp_reshard;
    int64_t gpus;
    double gpu_memory, balance;
    int64_t steps, batch, seq, accumulate, warmup, decay_steps, seed;
    int64_t epochs; /* with it, `steps` is only a limit until the data is open */
    int64_t val_every, val_batches, save_every, keep, log_every, sample, max_skipped;
    double beta1, beta2, eps;
    bool pack, shuffle, val_all;
    double lr, min_lr, weight_decay, clip, temperature;
    int data_format, optimizer, dtype, device, storage, strategy; /* of the enums above */
    bool sequence_parallel, fast_attention, exact, digest, recompute, offload, stored_settings,
        json, plan, help, version;
    char **words; /* argv, after the program's name */
} llama_options;

/* Fills all of `options`, also on failure, when the message says what is wrong with the usage. */
tess_status llama_options_parse(llama_options *options, int argc, char **argv);

/* Whether the command line has the flag `word`, such as "--tp". */
bool llama_options_given(const llama_options *options, const char *word);

/* A new object from "--name" to the value as it would be typed: of all flags, or only of those that
 * checkpoints store. NULL if memory runs out. */
json_t *llama_options_describe(const llama_options *options, bool only_stored);

/* Gives the flags that are not on the command line their values in `stored`, which may be NULL. */
tess_status llama_options_restore(llama_options *options, const json_t *stored);

void llama_options_help(FILE *out);

static inline int64_t llama_ranks(const llama_options *o) {
    return o->pp * o->replicate * o->dp * o->cp * o->tp;
}

static inline tess_dtype llama_compute_dtype(const llama_options *options) {
    return options->dtype == LLAMA_F32 ? TESS_F32 : TESS_BF16;
}

static inline const char *llama_dtype_name(const llama_options *options) {
    return options->dtype == LLAMA_FP8 ? "fp8" : tess_dtype_name(llama_compute_dtype(options));
}

#endif
