/* Every buffer that a step needs beside the parameters, laid out in one allocation. */
#ifndef LLAMA_ACTIVATIONS_H
#define LLAMA_ACTIVATIONS_H

#include "kernels.h"
#include "options.h"
#include "params.h"

/* What one TP rank computes on. Counts of tokens are the most that any data-parallel rank gets. */
typedef struct llama_sizes {
    tess_dtype dtype;
    int64_t seq, hidden, head_dim, layers;
    int64_t heads, kv_heads, ffn, vocab, first_vocab; /* this rank's; any may be 0 */
    int64_t step_tokens;
    int64_t tokens;       /* of a micro-batch */
    int64_t outer_tokens; /* of those, this rank's share of the residual stream */
    int64_t logit_tokens; /* logits exist for this many at a time */
    bool recompute;
} llama_sizes;

tess_status llama_sizes_of_rank(llama_sizes *sizes, const llama_config *config,
                                const llama_options *options, const tess_tp_plan *plan,
                                int64_t tp_rank);

/* The shape of parameter number `index` of params.h on one of `tp` ranks. Fills `boxes`, which has
 * room for three, with what it holds. */
tess_status llama_local_shape(const tess_tp_plan *plan, int64_t index, int64_t tp, int64_t tp_rank,
                              tess_shape *shape, tess_box *boxes);

/* What a layer's backward pass needs of its forward pass. The outputs of the norms and of SwiGLU
 * are not kept: computing them again costs about as much as reading them. With recomputation only
 * `input` is the layer's own, and the layers share the rest. */
typedef struct llama_saved {
    void *input, *middle; /* the residual stream before attention, and before the MLP */
    void *qkv, *attended, *gate_up;
    float *lse;
} llama_saved;

/* A step's token ids are this many arrays of `step_tokens`, one after another. */
enum {
    IDS_INPUT,
    IDS_TARGET,
    IDS_LEARNT, /* the inputs, with -1 for padding, whose embedding does not learn */
    IDS_COUNT
};

typedef struct llama_activations {
    llama_saved *saved; /* the caller's array, one for each layer; may be NULL */
    int32_t *ids;
    float *rope_table;
    void *output;      /* the residual stream after the last layer */
    void *normed;      /* a norm's output */
    void *delta;       /* what a block adds to the stream; in backward, the gradient of `normed` */
    void *stream_grad; /* the gradient of the residual stream */
    void *inner[2];    /* between a column and a row layer */
    void *logits;      /* overlaps `inner` */
    void *workspace;   /* of the kernels */
} llama_activations;

/* Points the buffers into `base`, unless that is NULL, and returns the bytes that they take. */
int64_t llama_activations_place(llama_activations *activations, const llama_sizes *sizes,
                                const llama_kernels *kernels, int32_t threads, void *base);

#endif
