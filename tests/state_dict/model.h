/* A small model with every kind of parameter, whose values follow from their stored names.
 *
 *   root:   embed [5, 3] by rows; norm [3] and the scalar gain, replicated; the i64 buffer
 *           positions [4]; ignored [2]
 *   block:  q [8, 3], k [4, 3] and v [4, 3] with two KV heads, fused or not; out [3, 7] by columns;
 *           frozen [5, 2] by rows
 *   head:   head, tied to embed
 *
 * AdamW updates all that is trainable but norm, which has a registered bf16 state and a count. */
#ifndef TESS_TESTS_STATE_DICT_MODEL_H
#define TESS_TESTS_STATE_DICT_MODEL_H

#include "tests/support/harness.h"

#include <tessera/tessera.h>

#define MODEL_TENSORS 10
#define OPTIM_TENSORS (6 * 3 + 2)

typedef struct model_opts {
    int64_t ranks;         /* the first so many take part; 0 is all */
    int64_t replicate, tp; /* 0 is 1; dp takes the remaining ranks */
    bool fused;
    tess_storage storage;
    tess_strategy strategy;
    tess_offload offload;
    tess_dtype param_dtype;
} model_opts;

typedef struct model {
    tess_mesh *mesh;
    tess_fsdp *fsdp;
    tess_optim *optim;
    tess_state_dict *live; /* LOCAL, of both */
    tess_dtensor *ignored;
} model;

/* Builds the model from DTensors that hold pattern 0. Collective. */
model model_create(model_opts opts);
void model_release(model *m);

/* One step on gradients that depend on `step` and an element's global index. Collective. */
void model_step(const model *m, int step);

/* A dict of the model's and the optimizer's state. Collective. */
tess_state_dict *model_get(const model *m, tess_state_dict_opts opts);

/* Sets both from `dict`, strictly. Collective. */
void model_set(const model *m, const tess_state_dict *dict);

/* Several ways to lay the model out over this job's ranks; false past the last. */
bool model_variant(int index, model_opts *out);

/* Writes pattern number `salt` to every tensor of the dict, or checks that they hold it. */
void fill_pattern(const tess_state_dict *dict, int salt);
void expect_pattern(const tess_state_dict *dict, int salt);

/* The same for one tensor. */
void expect_tensor_pattern(const tess_state_dict *dict, const char *name, int salt);

/* Checks that the pieces of `dict` have the same bits as the tensors of `whole`, a FULL dict in
 * host memory. */
void expect_same_bits(const tess_state_dict *dict, const tess_state_dict *whole);

/* Checks that the ranks' pieces of each tensor have each element once for each replica. Collective.
 */
void expect_coverage(const tess_state_dict *dict);

#endif
