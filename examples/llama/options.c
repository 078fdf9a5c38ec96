#include "options.h"

#include "common.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum flag_kind { HEADING, SWITCH, TEXT, CHOICE, WHOLE, POSITIVE, REAL } flag_kind;

typedef struct flag {
    const char *name;
    flag_kind kind;
    size_t offset;
    const char *value;    /* as --help shows it; for a CHOICE, the words in the enum's order */
    const char *fallback; /* the default, as it would be typed */
    const char *help;
} flag;

#define AT(field) offsetof(llama_options, field)

// clang-format off
static const flag flags[] = {
    {.name = "Model and data"},
    {"model", TEXT, AT(model), "DIR", NULL, "a Hugging Face folder; without weights, random ones"},
    {"data", TEXT, AT(data), "FILE", NULL, "raw ids, llm.c or Megatron .bin, .npy, or text"},
    {"data-format", CHOICE, AT(data_format), "auto|text|uint8|uint16|uint32|int64", "auto",
     "of files with no header; auto is text or uint32"},
    {"seed", WHOLE, AT(seed), "N", "0", "of random weights and of sampling"},
    {.name = "Training"},
    {"steps", WHOLE, AT(steps), "N", "20", "the step to stop after, also on resume"},
    {"batch", POSITIVE, AT(batch), "N", "4", "samples in a step, over all ranks"},
    {"seq", POSITIVE, AT(seq), "N", "256", "tokens in a sample"},
    {"accumulate", POSITIVE, AT(accumulate), "N", "1", "cut each rank's samples in N micro-batches"},
    {"lr", REAL, AT(lr), "X", "1e-3", "AdamW's learning rate"},
    {"warmup", WHOLE, AT(warmup), "N", "0", "raise the rate linearly over the first N steps"},
    {"decay-steps", WHOLE, AT(decay_steps), "N", NULL, "then lower it on a cosine until step N"},
    {"min-lr", REAL, AT(min_lr), "X", "0", "the rate at which the cosine ends"},
    {"weight-decay", REAL, AT(weight_decay), "X", "0.1", "of matrices; norm weights have none"},
    {"clip", REAL, AT(clip), "X", "1", "the largest gradient norm; 0 never clips"},
    {"dtype", CHOICE, AT(dtype), "f32|bf16", "f32", "of compute; master weights stay f32"},
    {"device", CHOICE, AT(device), "cpu|cuda", "cpu", "the back end"},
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

static tess_status parse_choice(const flag *f, const char *text, int *out) {
    const char *word = f->value;
    for (int index = 0; *word; index++) {
        const size_t length = strcspn(word, "|");
        if (strlen(text) == length && strncmp(text, word, length) == 0) {
            *out = index;
            return TESS_OK;
        }
        word += length + (word[length] == '|');
    }
    return USAGE("--%s takes %s, not '%s'", f->name, f->value, text);
}

static tess_status parse_integer(const flag *f, const char *text, int64_t *out) {
    const long long least = f->kind == POSITIVE;
    const long long most = f->offset == AT(seed) ? INT64_MAX : INT32_MAX;
    char *end = NULL;
    errno = 0;
    const long long value = strtoll(text, &end, 10);
    if (end == text || *end || errno || value < least || value > most) {
        return USAGE("--%s takes a whole number from %lld to %lld, not '%s'", f->name, least, most,
                     text);
    }
    *out = value;
    return TESS_OK;
}

static tess_status parse_real(const flag *f, const char *text, double *out) {
    char *end = NULL;
    *out = strtod(text, &end);
    if (end != text && !*end && isfinite(*out) && *out >= 0) return TESS_OK;
    return USAGE("--%s takes a number that is 0 or more, not '%s'", f->name, text);
}

static tess_status set_flag(llama_options *options, const flag *f, const char *text) {
    void *field = (char *)options + f->offset;
    switch (f->kind) {
    case CHOICE: return parse_choice(f, text, field);
    case REAL: return parse_real(f, text, field);
    case TEXT:
        *(const char **)field = text;
        return *text ? TESS_OK : USAGE("--%s is empty", f->name);
    case SWITCH:
        *(bool *)field = true;
        return text ? USAGE("--%s takes no value", f->name) : TESS_OK;
    default: return parse_integer(f, text, field);
    }
}

/* The flag that `word` names, as "--name" or "--name=value". */
static const flag *find_flag(const char *word) {
    if (strcmp(word, "-h") == 0) word = "--help";
    if (strncmp(word, "--", 2) != 0) return NULL;
    const size_t length = strcspn(word + 2, "=");
    for (const flag *f = flags; f < flags + COUNT(flags); f++) {
        if (f->kind != HEADING && strlen(f->name) == length &&
            !strncmp(word + 2, f->name, length)) {
            return f;
        }
    }
    return NULL;
}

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
    for (const flag *f = flags; f < flags + COUNT(flags); f++) {
        if (f->fallback) TRY(set_flag(options, f, f->fallback));
    }
    for (int i = 1; i < argc; i++) {
        const flag *f = find_flag(argv[i]);
        if (!f) return USAGE("unknown option '%s'", argv[i]);
        const char *equals = strchr(argv[i], '='), *text = equals ? equals + 1 : NULL;
        if (!text && f->kind != SWITCH) {
            if (i + 1 == argc || find_flag(argv[i + 1])) {
                return USAGE("--%s needs a value: %s", f->name, f->value);
            }
            text = argv[++i];
        }
        TRY(set_flag(options, f, text));
    }
    return options->help || options->version ? TESS_OK : check_combination(options);
}

void llama_options_help(FILE *out) {
    enum { HELP_COLUMN = 28 };
    fputs("Usage: [mpirun -n RANKS] tessera-llama --model DIR --data FILE [OPTION...]\n"
          "Trains a Llama with FSDP and tensor parallelism.\n",
          out);
    for (const flag *f = flags; f < flags + COUNT(flags); f++) {
        if (f->kind == HEADING) {
            fprintf(out, "\n%s:\n", f->name);
            continue;
        }
        int column = fprintf(out, "  --%s %s", f->name, f->value);
        if (column >= HELP_COLUMN) column = fprintf(out, "\n") - 1;
        fprintf(out, "%*s%s", HELP_COLUMN - column, "", f->help);
        if (f->fallback) fprintf(out, " [%s]", f->fallback);
        fputc('\n', out);
    }
    fputs("\nExit status: 0 success, 1 failure, 2 wrong usage.\n", out);
}
