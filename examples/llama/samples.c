#include "samples.h"

#include <stdlib.h>

enum { BLOCK = 1024, FEISTEL_ROUNDS = 8 };

tess_status llama_samples_create(llama_samples *s, const llama_data *data, const llama_options *o,
                                 bool for_validation) {
    *s = (llama_samples){data, .shuffled = o->shuffle && !for_validation, .seed = o->seed};
    if (!data->path) return TESS_OK;
    if (o->pack && llama_data_has(data, LLAMA_STARTS)) {
        TRY(llama_pack(data, &s->packing));
        s->count = s->packing.samples;
        if (s->count > 0) return TESS_OK;
        return FAIL(TESS_ERR_ARGUMENT,
                    "none of its documents fits --seq %lld; the longest has %lld",
                    (long long)data->seq, (long long)s->packing.longest);
    }
    if (o->pack && !for_validation) {
        return FAIL(TESS_ERR_ARGUMENT, "--pack needs document_starts, as tessera-prepare writes");
    }
    const bool with_tail = for_validation && o->val_all;
    s->count = with_tail ? ceil_div(data->tokens - 1, data->seq) : (data->tokens - 1) / data->seq;
    if (s->count > 0) return TESS_OK;
    return FAIL(TESS_ERR_ARGUMENT, "it holds %lld tokens, but one sample of --seq %lld needs %lld",
                (long long)data->tokens, (long long)data->seq, (long long)data->seq + 1);
}

void llama_samples_release(llama_samples *s) {
    free(s->packing.documents);
    free(s->packing.ends);
    *s = (llama_samples){0};
}

/* SplitMix64's step. */
static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* A Feistel network permutes the numbers below a power of four. Applied until the result is below
 * `count`, it permutes those, with no table. Resumed runs rely on its never changing. */
static int64_t permute(int64_t index, int64_t count, uint64_t key) {
    int half = 3;
    while (half < 31 && (int64_t)1 << 2 * half < count) half++;
    const uint64_t mask = ((uint64_t)1 << half) - 1;
    do {
        uint64_t left = (uint64_t)index >> half, right = index & mask;
        for (uint64_t round = 0; round < FEISTEL_ROUNDS; round++) {
            const uint64_t next = left ^ (mix(mix(key + round) ^ right) & mask);
            left = right;
            right = next;
        }
        index = (int64_t)(left << half | right);
    } while (index >= count);
    return index;
}

/* Appends `count` inputs from token `first` on. Tokens from `end` on are no targets. */
static tess_status append(const llama_data *data, int64_t first, int64_t count, int64_t end,
                          llama_batch *b) {
    int32_t *inputs = b->inputs + b->tokens, *targets = b->targets + b->tokens;
    b->tokens += count;
    TRY(llama_data_tokens(data, first, count, inputs));
    memcpy(targets, inputs + 1, (count - 1) * sizeof *targets);
    targets[count - 1] = TESS_IGNORE_INDEX;
    if (first + count < end) TRY(llama_data_tokens(data, first + count, 1, targets + count - 1));
    const int64_t masked = llama_data_has(data, LLAMA_MASK) ? min64(count, end - first - 1) : 0;
    for (int64_t done = 0; done < masked; done += BLOCK) {
        int64_t mask[BLOCK];
        const int64_t size = min64(BLOCK, masked - done);
        TRY(llama_dataset_read(&data->set, LLAMA_MASK, first + 1 + done, size, mask));
        for (int64_t i = 0; i < size; i++) {
            if (!mask[i]) targets[done + i] = TESS_IGNORE_INDEX;
        }
    }
    return TESS_OK;
}

/* The number of the first document that starts after `token`. */
static tess_status find_next(const llama_dataset *set, int64_t token, int64_t *next) {
    *next = 0;
    for (int64_t end = set->numel[LLAMA_STARTS]; *next < end;) {
        const int64_t middle = *next + (end - *next) / 2;
        int64_t start = 0;
        TRY(llama_dataset_read(set, LLAMA_STARTS, middle, 1, &start));
        if (start > token)
            end = middle;
        else
            *next = middle + 1;
    }
    return TESS_OK;
}

/* Marks the documents that start within the inputs, from token `first` on, that were just added. */
static tess_status mark_documents(const llama_dataset *set, int64_t first, int64_t count,
                                  llama_batch *b) {
    int64_t next = 0, latest = 0;
    TRY(find_next(set, first, &next));
    for (; next < set->numel[LLAMA_STARTS]; next += BLOCK) {
        int64_t starts[BLOCK];
        const int64_t size = min64(BLOCK, set->numel[LLAMA_STARTS] - next);
        TRY(llama_dataset_read(set, LLAMA_STARTS, next, size, starts));
        for (int64_t i = 0; i < size; i++) {
            const int64_t offset = starts[i] - first, at = b->tokens - count + offset;
            if (offset > count) return TESS_OK;
            if (offset <= latest) continue; /* after an empty document */
            latest = offset;
            b->targets[at - 1] = TESS_IGNORE_INDEX;
            if (offset < count) b->starts[b->documents++] = (int32_t)at;
        }
    }
    return TESS_OK;
}

static tess_status read_sample(const llama_samples *s, int64_t index, llama_batch *b) {
    const llama_data *data = s->data;
    const llama_packing *p = &s->packing;
    const int64_t end = b->tokens + data->seq;
    if (p->samples) {
        for (int64_t i = index ? p->ends[index - 1] : 0; i < p->ends[index]; i++) {
            const llama_range tokens = p->documents[i];
            b->starts[b->documents++] = (int32_t)b->tokens;
            TRY(append(data, tokens.first, tokens.count, tokens.first + tokens.count, b));
        }
        if (b->tokens < end) b->starts[b->documents++] = (int32_t)b->tokens;
    } else {
        const int64_t first = index * data->seq, count = min64(data->seq, data->tokens - first);
        TRY(append(data, first, count, data->tokens, b));
        TRY(mark_documents(&data->set, first, count, b));
    }
    for (; b->tokens < end; b->tokens++) {
        b->inputs[b->tokens] = 0;
        b->targets[b->tokens] = TESS_IGNORE_INDEX;
    }
    return TESS_OK;
}

tess_status llama_samples_read(const llama_samples *s, llama_range places, llama_batch *b) {
    b->tokens = b->documents = b->counted = 0;
    for (int64_t place = places.first; place < places.first + places.count; place++) {
        int64_t index = place % s->count;
        if (s->shuffled) index = permute(index, s->count, mix(mix(s->seed) + place / s->count));
        TRY(read_sample(s, index, b));
    }
    for (int64_t i = 0; i < b->tokens; i++) b->counted += b->targets[i] != TESS_IGNORE_INDEX;
    return TESS_OK;
}
