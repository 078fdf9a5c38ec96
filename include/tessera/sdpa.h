/* Scaled dot-product attention for a program's own layers, with context parallelism built in. */
#ifndef TESSERA_SDPA_H
#define TESSERA_SDPA_H

#include <tessera/nn.h>

TESS_BEGIN_DECLS

typedef struct tess_sdpa tess_sdpa;

/* As in tess_attention_opts, but the heads are those on this rank. */
typedef struct tess_sdpa_opts {
    size_t struct_size;
    int64_t heads, head_dim;
    int64_t kv_heads; /* default: heads */
    int64_t window;   /* default: all */
    double scale;     /* default: 1 / sqrt(head_dim) */
    int32_t causal;
    int32_t reserved;
} tess_sdpa_opts;
#define TESS_SDPA_OPTS(...) TESS_SIZED(tess_sdpa_opts, __VA_ARGS__)

/* Declares it as a part of a layer, with the same options along "cp". Its memory is appended to the
 * layer's saved_bytes and scratch_bytes, which must not shrink afterwards. The model owns *out. */
TESS_API tess_status tess_layer_add_sdpa(tess_layer_setup *setup, const tess_sdpa_opts *opts,
                                         tess_sdpa **out);

/* Each has the model's type and a row for each of the pass's tokens, with the heads side by side.
 * For cuDNN, rows start on 16 bytes. */
typedef struct tess_sdpa_args {
    size_t struct_size;
    tess_matrix q, k, v, out;
    tess_matrix out_grad, q_grad, k_grad, v_grad; /* for a backward pass */
} tess_sdpa_args;
#define TESS_SDPA_ARGS(...) TESS_SIZED(tess_sdpa_args, __VA_ARGS__)

/* Attends within each document of the whole samples. A forward pass writes `out`. A backward pass
 * reads that and the inputs again, and writes their gradients. Collective along "cp", so a rank
 * without tokens calls it too. */
TESS_API tess_status tess_layer_sdpa(const tess_layer_pass *pass, const tess_sdpa *sdpa,
                                     const tess_sdpa_args *args);

TESS_END_DECLS
#endif
