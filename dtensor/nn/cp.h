/* Attention over samples whose tokens are split along "cp". */
#ifndef TESS_DTENSOR_NN_CP_H
#define TESS_DTENSOR_NN_CP_H

#include "dtensor/nn/layer.h"

/* What the layers of a model share, since they run one at a time. Empty in an estimate. */
typedef struct tess_cp_carrier {
    tess_stream *stream;
    tess_event *gathered, *handoff;
    int32_t *starts; /* of the documents in one run */
} tess_cp_carrier;

tess_status tess_cp_carrier_create(tess_cp_carrier *carrier, const tess_layer_setup *setup);
void tess_cp_carrier_release(tess_cp_carrier *carrier);

typedef struct tess_cp_plan {
    const tess_cp_carrier *carrier;
    tess_attention_shape largest; /* of a run: one sample, and the heads of one round */
    int64_t whole_length;
    /* Offsets in scratch memory. Pairs take turns between the rounds. */
    int64_t in_order[2], sums[2], grads, padded[4];
    int64_t lse_numel; /* of all rounds */
} tess_cp_plan;

/* Takes its scratch memory and counts its traffic. `whole` is the attention of whole samples. */
tess_cp_plan tess_cp_declare(tess_layer_setup *setup, const tess_cp_carrier *carrier,
                             const tess_attention_shape *whole);

/* `own` has this rank's rows, and `path` was made for plan->largest. */
tess_status tess_cp_attend(const tess_cp_plan *plan, tess_attention *path,
                           const tess_layer_pass *pass, const tess_attention_args *own);

#endif
