/* The head's loss in exact mode. Each segment of the vocabulary has logits and softmax statistics
 * of its own, and no chunk of tokens crosses a sample. */
#ifndef TESS_DTENSOR_NN_EXACT_HEAD_H
#define TESS_DTENSOR_NN_EXACT_HEAD_H

#include "dtensor/nn/linear.h"

typedef struct tess_exact_head {
    int32_t segments;
    int64_t chunk_tokens;
    int64_t logits, stats, spare_loss; /* offsets in scratch memory */
} tess_exact_head;

void tess_exact_head_declare(tess_exact_head *head, tess_layer_setup *setup,
                             const tess_nn_linear *linear, int64_t most_tokens);

/* Adds the loss of `x`, which has every token. A backward pass also writes the gradients. */
tess_status tess_exact_head_run(const tess_exact_head *head, const tess_nn_linear *linear,
                                const tess_layer_pass *pass, tess_operand x);

#endif
