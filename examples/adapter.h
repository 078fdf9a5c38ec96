/* A layer of one's own: the low-rank adapter y = x + x * down^T * up^T. */
#ifndef ADAPTER_H
#define ADAPTER_H

#include <tessera/nn.h>

/* Its options are an int64_t, the rank. */
extern const tess_layer_ops adapter_layer;

#endif
