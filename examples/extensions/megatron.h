/* An extension for programs in the style of Megatron-LM, whose tensor-parallel weights are plain
 * local buffers that carry a few attributes. */
#ifndef EXAMPLES_EXTENSIONS_MEGATRON_H
#define EXAMPLES_EXTENSIONS_MEGATRON_H

#include <tessera/ext.h>

#define MEGATRON_REPLICATED (-1)

/* A parameter, or a view of one, as the program sees it. */
typedef struct megatron_weight {
    tess_tensor local;
    int64_t full_size;      /* the extent of partition_dim over all ranks */
    int32_t partition_dim;  /* or MEGATRON_REPLICATED */
    bool sequence_parallel; /* a replicated weight whose gradient is a sum over the ranks */
} megatron_weight;

/* This rank's part, without storage, of a weight of `shape` that is cut over `tp`. */
megatron_weight megatron_partition(const tess_group *tp, const tess_shape *shape,
                                   int32_t partition_dim);

/* The extension, for meshes whose tensor-parallel axis is called "tp". */
tess_status megatron_extension_create(tess_extension **out);

#endif
