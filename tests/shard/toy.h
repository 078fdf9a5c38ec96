/* The model of reference.h under FSDP, with every policy to choose from. Its units are "embed",
 * "layer0" to "layer3", perhaps "experts0" to "experts3" in their hook groups, and "head". */
#ifndef TESS_TESTS_SHARD_TOY_H
#define TESS_TESTS_SHARD_TOY_H

#include "tests/shard/reference.h"
#include "tests/shard/support.h"

typedef enum toy_factor {
    STRATEGY,  /* a tess_strategy; 0: each layer has another */
    FLAT,      /* 0 or 1, like all that are not explained */
    REPLICAS,  /* along the replicate axis: 2 where possible, 1, or all ranks */
    PRECISION, /* parameters and reduction: f32/f32, bf16/f32, bf16/bf16, f16/f16, f32/bf16 */
    OFFLOAD,   /* none, pinned, pageable, or every other layer */
    RESHARD,   /* after forward: default, yes, no, or to two ranks */
    KEEP_AFTER_BACKWARD,
    ACCUMULATION, /* 0: one micro-batch; else three, the first two with tess_grad_sync this - 1 */
    DEFER_JOIN,
    DEPTH,             /* 1, 2 or off */
    BACKWARD_PREFETCH, /* a tess_backward_prefetch */
    EXPLICIT_PREFETCH, /* no, by lists, by tess_unit_unshard, or the dense weights alone */
    NESTED,            /* the others run inside "embed" */
    RECOMPUTE,         /* no, inside the backward phase, or just before it */
    HOOK,              /* that doubles the gradients: none, on the library's stream, on its own */
    EXPERTS,           /* none, fully sharded, or hybrid with two replicas where possible */
    EXPERT_DEPTH,      /* the root's, or one less */
    FORCED_SUM,
    SHARDED_IN_BACKWARD, /* of "embed" */
    NORM,                /* p is 2, infinity or 1.5 */
    EVALUATE,            /* a pass without backward precedes each step */
    FACTORS
} toy_factor;

typedef struct toy_config {
    int choice[FACTORS];
} toy_config;

enum { TOY_STEPS = 3, TOY_PASSES = 3 * TOY_STEPS };

typedef struct toy {
    toy_config config;
    tess_context *context;
    tess_stream *stream, *hook_stream;
    tess_mesh *mesh, *expert_mesh;
    tess_fsdp *fsdp;
    tess_optim *optim;
    tess_unit *embed, *layers[LAYERS], *head;
    tess_param *params[PARAMS];
    struct toy_memory *memory; /* on the device */
    reference *reference;
    int32_t passes;
} toy;

/* Collective, like the others. `share` may be NULL. */
toy *toy_create(tess_context *context, toy_config config, const toy *share);
void toy_release(toy *model);

/* The parts of a step. They only enqueue. */
void toy_forward(toy *model);
void toy_backward(toy *model);
void toy_step(toy *model);

/* Trains for TOY_STEPS, and expects the reference's norms and weights. */
void toy_train_and_compare(toy *model);

/* Of the bits of this rank's weights and optimizer state. */
uint64_t toy_digest(toy *model);

#endif
