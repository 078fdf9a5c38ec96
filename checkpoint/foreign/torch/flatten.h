/* The leaves of a pickled checkpoint, cut as DCP cuts a state dict: dicts are opened, and so are
 * lists that hold more than plain values. A pickled nn.Module gives its state dict. */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_FLATTEN_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_FLATTEN_H

#include "checkpoint/foreign/torch/pickle.h"

typedef struct tess_leaf {
    char *path; /* its keys joined by "/" */
    const tess_pickled *node;
    int32_t depth;
    bool holds_tensors; /* is one, or an object with some inside */
} tess_leaf;

typedef struct tess_leaves {
    tess_leaf *items;
    size_t count, capacity;
    int64_t budget; /* of further work: shared nodes must not multiply it without bound */
} tess_leaves;

/* Clear the leaves after a failure too. */
tess_status tess_pickle_flatten(const tess_pickle *pickle, tess_leaves *leaves);
void tess_leaves_clear(tess_leaves *leaves);

#endif
