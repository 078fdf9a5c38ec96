/* --sample: text from a byte-level model. Each byte takes a forward pass over the last --seq bytes.
 * The first data-parallel rank and its TP peers compute; the others only lend their shards. */
#include "trainer.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BYTE_VALUES = 256 };

static const char *prompt_of(const llama_options *options) {
    return options->prompt ? options->prompt : "\n";
}

tess_status llama_sample_check(const llama_options *options, const llama_config *config) {
    if (!options->sample) return TESS_OK;
    if (config->vocab > BYTE_VALUES) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "--sample needs a byte-level model, but this one has a vocabulary of %lld; "
                    "export it with `tessera convert` and generate with transformers",
                    (long long)config->vocab);
    }
    for (const uint8_t *byte = (const uint8_t *)prompt_of(options); *byte; byte++) {
        if (*byte < config->vocab) continue;
        return FAIL(TESS_ERR_ARGUMENT, "--prompt has the byte %d, outside the vocabulary of %lld",
                    *byte, (long long)config->vocab);
    }
    return TESS_OK;
}

/* The largest logit after adding Gumbel noise is a draw from their softmax. */
static uint8_t draw(const double *logits, int64_t vocab, double temperature, unsigned short *rng) {
    int64_t best = 0;
    double best_score = -INFINITY;
    for (int64_t id = 0; id < vocab; id++) {
        const double score = logits[id] - temperature * log(-log(erand48(rng)));
        if (score > best_score) {
            best = id;
            best_score = score;
        }
    }
    return (uint8_t)best;
}

static tess_status generate(llama_trainer *t, uint8_t *text, int64_t length, int64_t total) {
    const llama_options *o = t->options;
    const tess_batch batch =
        TESS_BATCH(.samples = tess_model_share(t->model, 1, NULL), .ids = t->batch.inputs);
    unsigned short rng[3] = {0x330E, (unsigned short)o->seed, (unsigned short)(o->seed >> 16)};
    for (; length < total; length++) {
        const int64_t window = min64(length, o->seq);
        for (int64_t i = 0; i < window * batch.samples; i++)
            t->batch.inputs[i] = text[length - window + i];
        double logits[BYTE_VALUES] = {0};
        TRY(tess_model_predict(t->model, &batch, window - 1, logits));
        text[length] = draw(logits, t->config.vocab, o->temperature, rng);
    }
    return TESS_OK;
}

/* Replaces control characters, and bytes that are not UTF-8, with '?'. */
static void make_printable(uint8_t *text, int64_t length) {
    for (int64_t i = 0; i < length;) {
        const int64_t bytes = 1 + (text[i] >= 0xC0) + (text[i] >= 0xE0) + (text[i] >= 0xF0);
        json_t *character = json_stringn((const char *)text + i, min64(bytes, length - i));
        const bool control = (text[i] < ' ' && text[i] != '\n' && text[i] != '\t') ||
                             text[i] == 0x7F || (text[i] == 0xC2 && text[i + 1] < 0xA0);
        if (!character || control) text[i] = '?';
        i += character && !control ? bytes : 1;
        json_decref(character);
    }
}

static tess_status print_sample(const llama_options *options, const char *text) {
    if (!options->json) {
        printf("\n%s\n", text);
        return TESS_OK;
    }
    json_t *line = json_pack("{ss}", "sample", text);
    const bool printed = line && json_dumpf(line, stdout, 0) == 0 && putchar('\n') != EOF;
    json_decref(line);
    return printed ? TESS_OK : FAIL(TESS_ERR_IO, "cannot print the sample");
}

tess_status llama_sample(llama_trainer *t) {
    const char *prompt = prompt_of(t->options);
    const int64_t length = (int64_t)strlen(prompt), total = length + t->options->sample;
    t->unagreed = true;
    uint8_t *text = calloc(total + 1, 1);
    if (!text) return FAIL(TESS_ERR_MEMORY, "out of memory");
    memcpy(text, prompt, length + 1);
    tess_status status = generate(t, text, length, total);
    if (status == TESS_OK && tess_context_rank(t->context) == 0) {
        make_printable(text, total);
        status = print_sample(t->options, (const char *)text + !t->options->prompt);
    }
    free(text);
    t->unagreed = status != TESS_OK;
    return status;
}
