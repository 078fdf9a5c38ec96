/* Layers. */
#ifndef TESSERA_NN_H
#define TESSERA_NN_H

#include <tessera/base.h>

TESS_BEGIN_DECLS

typedef enum tess_activation { TESS_SILU, TESS_GELU, TESS_GELU_TANH } tess_activation;

TESS_END_DECLS
#endif
