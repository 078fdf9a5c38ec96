#include "options.h"

#include "common.h"
#include "flags.h"

#include <stdlib.h>
#include <string.h>

#define AT(field) offsetof(llama_options, field)

// clang-format off
static const flag flags[] = {
    {.name = "Model and data"},
    {"model", TEXT, AT(model), "DIR", NULL, "a Hugging Face folder; without weights, random ones"},
    {"data", TEXT, AT(data), "FILE", NULL, "an HDF5 dataset, .npy, .bin or text"},
    {"data-format", CHOICE, AT(data_format), "auto|text|uint8|uint16|uint32|int64", "auto",
     "of files with no header; auto is text or uint32"},
    {"seed", LONG_WHOLE, AT(seed), "N", "0", "of random weights, shuffling and sampling"},
    {"pack", SWITCH, AT(pack), "", NULL, "fill samples with whole documents"},
    {"shuffle", SWITCH, AT(shuffle), "", NULL, "take the samples in a new order each epoch"},
    {.name = "Training"},
    {"steps", WHOLE, AT(steps), "N", NULL, "the step to stop after, also on resume [20]"},
    {"epochs", POSITIVE, AT(epochs), "N", NULL, "or stop when the data has been seen N times"},
    {"batch", POSITIVE, AT(batch), "N", "4", "samples in a step, over all ranks"},
    {"seq", POSITIVE, AT(seq), "N", "256", "tokens in a sample"},
    {"accumulate", POSITIVE, AT(accumulate), "N", "1", "cut each rank's samples in N micro-batches"},
    {"optimizer", CHOICE, AT(optimizer), "adamw|muon", "adamw",
     "muon takes the blocks' matrices, and leaves AdamW the rest"},
    {"lr", REAL, AT(lr), "X", "1e-3", "the learning rate"},
    {"warmup", WHOLE, AT(warmup), "N", "0", "raise the rate linearly over the first N steps"},
    {"decay-steps", WHOLE, AT(decay_steps), "N", NULL, "then lower it on a cosine until step N"},
    {"min-lr", REAL, AT(min_lr), "X", "0", "the rate at which the cosine ends"},
    {"weight-decay", REAL, AT(weight_decay), "X", "0.1", "of matrices; norms and biases have none"},
    {"beta1", REAL, AT(beta1), "X", "0.9", "AdamW's decay of the mean gradient"},
    {"beta2", REAL, AT(beta2), "X", "0.95", "and of the mean square"},
    {"eps", REAL, AT(eps), "X", "1e-8", "added to the root of that"},
    {"clip", REAL, AT(clip), "X", "1", "the largest gradient norm; 0 never clips"},
    {"balance", REAL, AT(balance), "X", NULL, "the weight of the routers' balancing loss; default: the config's"},
    {"max-skipped", WHOLE, AT(max_skipped), "N", "20",
     "fail if N updates in a row are skipped; 0 never fails"},
    {"dtype", CHOICE, AT(dtype), "f32|bf16|fp8", "f32", "of compute; master weights stay f32"},
    {"device", CHOICE, AT(device), "cpu|cuda", "cpu", "the back end"},
    {"fast-attention", SWITCH, AT(fast_attention), "", NULL,
     "on CUDA, a faster backward that does not repeat bit for bit"},
    {"exact", SWITCH, AT(exact), "", NULL, "give the same bits on every mesh; overrides --fast-attention"},
    {"recompute", SWITCH, AT(recompute), "", NULL, "keep only each layer's input for backward"},
    {.name = "Fine-tuning"},
    {"freeze", TEXT, AT(freeze), "PATTERN,...", NULL, "do not train these parameters"},
    {"lora", WHOLE, AT(lora), "RANK", NULL, "train only low-rank adapters of the blocks"},
    {"lora-alpha", REAL, AT(lora_alpha), "X", NULL, "they count X / RANK times; default 2 x RANK"},
    {"lora-targets", TEXT, AT(lora_targets), "PATTERN,...", NULL, "adapt only these linear layers"},
    {"adapter", TEXT, AT(adapter), "DIR", NULL, "start from the adapters in this PEFT folder"},
    {"base-dtype", CHOICE, AT(base_dtype), "auto|f32|bf16|nf4", "auto",
     "of the weights that they adapt; auto is --dtype"},
    {.name = "Parallelism (ranks = pp x replicate x dp x cp x tp)"},
    {"dp", POSITIVE, AT(dp), "N", "1", "data-parallel ranks that shard the model"},
    {"tp", POSITIVE, AT(tp), "N", "1", "tensor-parallel ranks"},
    {"replicate", POSITIVE, AT(replicate), "N", "1", "copies of the sharded model: hybrid sharding"},
    {"ep", POSITIVE, AT(ep), "N", "1", "split the experts over N of the dp ranks"},
    {"cp", POSITIVE, AT(cp), "N", "1", "context-parallel ranks, which split each sample"},
    {"pp", POSITIVE, AT(pp), "N", "1", "pipeline ranks; --accumulate is the number of micro-batches"},
    {"interleave", POSITIVE, AT(interleave), "N", "1", "pipeline stages on each rank"},
    {"pp-reshard", SWITCH, AT(pp_reshard), "", NULL,
     "gather for each micro-batch, even if whole stages would fit"},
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
    {"val-all", SWITCH, AT(val_all), "", NULL, "instead, all of it counts once"},
    {.name = "Checkpoints"},
    {"save", TEXT, AT(save), "DIR", NULL, "write DIR/step-N at the end, or on SIGTERM or SIGUSR1"},
    {"save-every", POSITIVE, AT(save_every), "N", NULL, "and in the background every N steps"},
    {"keep", POSITIVE, AT(keep), "N", NULL, "delete all but the last N"},
    {"resume", TEXT, AT(resume), "DIR|auto", NULL,
     "a series, one step's folder, or the --save folder"},
    {"stored-settings", SWITCH, AT(stored_settings), "", NULL,
     "resume with the checkpoint's training flags, unless given"},
    {.name = "Output"},
    {"json", SWITCH, AT(json), "", NULL, "print one JSON object a step"},
    {"digest", SWITCH, AT(digest), "", NULL, "add a hash of the weights and optimizer state"},
    {"log", TEXT, AT(log), "FILE", NULL, "append those objects to FILE, with or without --json"},
    {"log-every", POSITIVE, AT(log_every), "N", "1", "print only the first, last and every Nth step"},
    {"sample", POSITIVE, AT(sample), "N", NULL, "at the end, print N bytes of a byte-level model"},
    {"prompt", TEXT, AT(prompt), "TEXT", NULL, "that continue TEXT"},
    {"temperature", REAL, AT(temperature), "X", "0.8", "0 takes the likeliest byte"},
    {"plan", SWITCH, AT(plan), "", NULL, "print memory and traffic instead of running"},
    {"gpus", POSITIVE, AT(gpus), "N", NULL, "with --plan, list the layouts of N GPUs that fit"},
    {"gpu-memory", REAL, AT(gpu_memory), "GB", NULL, "the memory of each, in 10^9 bytes"},
    {"help", SWITCH, AT(help), "", NULL, "print this text"},
    {"version", SWITCH, AT(version), "", NULL, "print the version"},
};
// clang-format on

/* The flags that decide what is learned. Checkpoints store them. */
static const char *const stored_flags[] = {
    "batch",        "seq",        "lr",        "warmup", "decay-steps", "min-lr",
    "weight-decay", "clip",       "dtype",     "freeze", "lora",        "lora-alpha",
    "lora-targets", "base-dtype", "beta1",     "beta2",  "eps",         "pack",
    "shuffle",      "seed",       "optimizer", "exact",  "balance"};

#define USAGE(...) FAIL(TESS_ERR_ARGUMENT, __VA_ARGS__)

static tess_status check_stored_flags(const llama_options *o) {
    if (!o->decay_steps && o->min_lr > 0) return USAGE("--min-lr needs --decay-steps");
    if (!o->lora && (o->lora_alpha || o->lora_targets || o->adapter)) {
        return USAGE("--lora-alpha, --lora-targets and --adapter need --lora");
    }
    if (!o->lora && o->base_dtype != LLAMA_BASE_AUTO) return USAGE("--base-dtype needs --lora");
    if (o->dtype == LLAMA_FP8 && o->base_dtype == LLAMA_BASE_NF4) {
        return USAGE("--dtype fp8 and --base-dtype nf4 would both quantise the blocks' weights");
    }
    if (o->beta1 >= 1 || o->beta2 >= 1) return USAGE("--beta1 and --beta2 must be below 1");
    if (o->exact && o->optimizer == LLAMA_MUON) {
        return USAGE(
            "--exact cannot hold with Muon, whose products are not summed in a fixed order");
    }
    if (o->min_lr > o->lr) return USAGE("--min-lr is above --lr");
    if (o->decay_steps && o->decay_steps <= o->warmup) {
        return USAGE("--decay-steps counts from the first step, so it must be above --warmup");
    }
    if (o->accumulate > o->batch) return USAGE("--accumulate is above --batch, which it divides");
    if (o->batch * o->seq > INT32_MAX) return USAGE("--batch x --seq is above 2^31 tokens");
    return TESS_OK;
}

static tess_status check_combination(const llama_options *o) {
    const bool resume_auto = o->resume && strcmp(o->resume, "auto") == 0;
    if (!o->model && (!o->resume || resume_auto || o->plan)) return USAGE("--model is required");
    if (!o->data && !o->plan && o->steps > 0) return USAGE("--data is required");
    if (!o->save && resume_auto) return USAGE("--resume auto needs --save");
    if (!o->save && o->save_every) return USAGE("--save-every needs --save");
    if (!o->save && o->keep) return USAGE("--keep needs --save");
    if (!o->val_data && o->val_every) return USAGE("--val-every needs --val-data");
    if (!o->val_data && o->val_all) return USAGE("--val-all needs --val-data");
    if (!o->sample && o->prompt) return USAGE("--prompt needs --sample");
    if (!o->resume && o->stored_settings) return USAGE("--stored-settings needs --resume");
    if ((double)o->pp * (double)o->replicate * (double)o->dp * (double)o->cp * (double)o->tp >
        1 << 24) {
        return USAGE("--pp x --replicate x --dp x --cp x --tp is above 2^24 ranks");
    }
    if (o->dp % o->ep && !o->gpus)
        return USAGE("--ep must divide --dp, whose ranks hold the experts");
    if (o->pp == 1 && (o->interleave > 1 || o->pp_reshard)) {
        return USAGE("--interleave and --pp-reshard need --pp");
    }
    if ((o->gpus || o->gpu_memory) && !(o->plan && o->gpus && o->gpu_memory))
        return USAGE("--gpus and --gpu-memory need each other, and --plan");
    if (o->gpus > 1 << 24) return USAGE("--gpus is above 2^24");
    return o->stored_settings ? TESS_OK : check_stored_flags(o);
}

tess_status llama_options_parse(llama_options *options, int argc, char **argv) {
    *options = (llama_options){.steps = -1, .balance = -1, .words = argv + (argc > 0)};
    TRY(flags_parse(&(command_line){flags, COUNT(flags)}, options->words, options));
    if (options->steps < 0) options->steps = options->epochs ? INT32_MAX : 20;
    return options->help || options->version ? TESS_OK : check_combination(options);
}

bool llama_options_given(const llama_options *options, const char *word) {
    for (char **at = options->words; *at; at++) {
        if (strcspn(*at, "=") == strlen(word) && strncmp(*at, word, strlen(word)) == 0) return true;
    }
    return false;
}

static bool is_stored(const flag *f) {
    for (int i = 0; i < COUNT(stored_flags); i++) {
        if (strcmp(f->name, stored_flags[i]) == 0) return true;
    }
    return false;
}

/* Each host may have its own copy of an input, so those are compared by their contents. */
static json_t *describe_text(const flag *f, const char *text) {
    const bool input = f->offset == AT(model) || f->offset == AT(data) || f->offset == AT(val_data);
    if (!text || input) return json_string(text ? "given" : "not given");
    char shown[2048];
    size_t used = 0;
    for (; *text && used + 5 < sizeof shown; text++) { /* JSON takes only UTF-8 */
        used += snprintf(shown + used, 5, *text >= ' ' && *text <= '~' ? "%c" : "\\x%02x",
                         (uint8_t)*text);
    }
    return json_stringn(shown, used);
}

static json_t *describe(const llama_options *options, const flag *f) {
    const void *field = (const char *)options + f->offset;
    const char *word = f->value;
    char number[32];
    switch (f->kind) {
    case TEXT: return describe_text(f, *(const char *const *)field);
    case SWITCH: return json_string(*(const bool *)field ? "on" : "off");
    case CHOICE:
        for (int i = 0; i < *(const int *)field; i++) word += strcspn(word, "|") + 1;
        return json_stringn(word, strcspn(word, "|"));
    case REAL:
        if (*(const double *)field < 0) return json_string("not given");
        snprintf(number, sizeof number, "%.15g", *(const double *)field);
        if (strtod(number, NULL) == *(const double *)field) return json_string(number);
        return json_sprintf("%.17g", *(const double *)field);
    default: return json_sprintf("%lld", (long long)*(const int64_t *)field);
    }
}

json_t *llama_options_describe(const llama_options *options, bool only_stored) {
    json_t *all = json_object();
    for (const flag *f = flags; f < flags + COUNT(flags); f++) {
        if (f->kind == HEADING || (only_stored && !is_stored(f))) continue;
        char name[64];
        snprintf(name, sizeof name, "--%s", f->name);
        if (json_object_set_new(all, name, describe(options, f)) == 0) continue;
        json_decref(all);
        return NULL;
    }
    return all;
}

/* Parses again, with the stored values as the defaults. */
tess_status llama_options_restore(llama_options *options, const json_t *stored) {
    flag changed[COUNT(flags)];
    for (int i = 0; i < COUNT(flags); i++) {
        char name[64];
        snprintf(name, sizeof name, "--%s", flags[i].name);
        const char *text = json_string_value(json_object_get(stored, name));
        changed[i] = flags[i];
        if (!text || !is_stored(&flags[i]) || strcmp(text, "not given") == 0) continue;
        if (flags[i].kind == SWITCH) {
            *((bool *)((char *)options + flags[i].offset)) = strcmp(text, "on") == 0;
        } else {
            changed[i].fallback = text;
        }
    }
    TRY(flags_parse(&(command_line){changed, COUNT(changed)}, options->words, options));
    return check_stored_flags(options);
}

void llama_options_help(FILE *out) {
    fputs("Usage: [mpirun -n RANKS] tessera-llama --model DIR --data FILE [OPTION...]\n"
          "Trains a Llama, or a model of a related family, with FSDP and tensor parallelism.\n",
          out);
    flags_print_help(flags, COUNT(flags), out);
    fputs("\nExit status: 0 success, 1 failure, 2 wrong usage.\n", out);
}
