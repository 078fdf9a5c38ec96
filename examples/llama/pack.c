/* Packs documents into samples by best fit, the longest first. */
#include "samples.h"

#include <stdlib.h>

/* Documents and samples are numbered from 1, so that 0 ends a list. */
typedef struct packer {
    int64_t seq, count;
    int64_t *starts;                 /* document d is tokens [starts[d - 1], starts[d]) */
    int64_t *of_length, *next_alike; /* lists of the documents of each length */
    int64_t *with_room, *next_open;  /* lists of the samples with each amount of room */
    int64_t *sample_of;              /* of each document; 0 if it is left out */
} packer;

static int64_t length_of(const packer *p, int64_t document) {
    return p->starts[document] - p->starts[document - 1];
}

static void list_documents(packer *p, llama_packing *out) {
    for (int64_t d = p->count; d > 0; d--) {
        const int64_t length = length_of(p, d);
        out->longest = max64(out->longest, length);
        if (length > p->seq) {
            out->too_long++;
            out->too_long_tokens += length;
        } else if (length > 1) { /* one token has no target */
            out->tokens += length;
            p->next_alike[d] = p->of_length[length];
            p->of_length[length] = d;
        }
    }
}

/* The tightest sample that takes one document of a length is also the tightest for the next. */
static void place_length(packer *p, int64_t length, int64_t *samples) {
    int64_t document = p->of_length[length];
    for (int64_t room = length; document;) {
        while (room < p->seq && !p->with_room[room]) room++;
        const int64_t sample = room < p->seq ? p->with_room[room] : ++*samples;
        if (room < p->seq) p->with_room[room] = p->next_open[sample];
        int64_t left = room;
        for (; document && left >= length; document = p->next_alike[document], left -= length) {
            p->sample_of[document] = sample;
        }
        p->next_open[sample] = p->with_room[left];
        p->with_room[left] = sample;
    }
}

/* Samples go in the order of their first documents, and not from long documents to short. */
static void write_table(packer *p, llama_packing *out) {
    int64_t *rank = p->next_open, ranked = 0;
    memset(rank, 0, (out->samples + 1) * sizeof *rank);
    for (int64_t d = 1; d <= p->count; d++) {
        const int64_t sample = p->sample_of[d];
        if (sample && !rank[sample]) rank[sample] = ++ranked;
        if (sample) out->ends[rank[sample]]++;
    }
    /* Each entry is now where a sample begins, and moves to its end as the sample is filled. */
    for (int64_t i = 1; i < out->samples; i++) out->ends[i] += out->ends[i - 1];
    for (int64_t d = 1; d <= p->count; d++) {
        if (!p->sample_of[d]) continue;
        out->documents[out->ends[rank[p->sample_of[d]] - 1]++] =
            (llama_range){p->starts[d - 1], length_of(p, d)};
    }
}

static tess_status pack(packer *p, const llama_data *data, llama_packing *out) {
    TRY(llama_dataset_read(&data->set, LLAMA_STARTS, 0, p->count, p->starts));
    p->starts[p->count] = data->tokens;
    list_documents(p, out);
    for (int64_t length = p->seq; length > 1; length--) place_length(p, length, &out->samples);
    out->documents = calloc(p->count, sizeof *out->documents);
    out->ends = calloc(out->samples + 1, sizeof *out->ends);
    if (!out->documents || !out->ends) return FAIL(TESS_ERR_MEMORY, "no memory for --pack");
    write_table(p, out);
    return TESS_OK;
}

tess_status llama_pack(const llama_data *data, llama_packing *packing) {
    const int64_t count = data->set.numel[LLAMA_STARTS], rows = count + 1, lengths = data->seq + 1;
    int64_t *memory = calloc(2 * rows + lengths, 2 * sizeof *memory);
    if (!memory) return FAIL(TESS_ERR_MEMORY, "no memory for --pack");
    packer p = {data->seq,
                count,
                .starts = memory,
                .next_alike = memory + rows,
                .next_open = memory + 2 * rows,
                .sample_of = memory + 3 * rows,
                .of_length = memory + 4 * rows,
                .with_room = memory + 4 * rows + lengths};
    const tess_status status = pack(&p, data, packing);
    free(memory);
    return status;
}
