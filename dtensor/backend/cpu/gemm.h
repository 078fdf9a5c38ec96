/* Matrix products: oneDNN where it has a fast kernel, and otherwise a packed kernel of our own. */
#ifndef TESS_DTENSOR_BACKEND_CPU_GEMM_H
#define TESS_DTENSOR_BACKEND_CPU_GEMM_H

#include <tessera/ops.h>

typedef struct tess_onednn tess_onednn;

/* Which input types go to oneDNN. */
typedef struct tess_gemm_paths {
    bool onednn_f32, onednn_bf16;
    char description[160];
} tess_gemm_paths;

/* What one stream's products need, made at first use. Only the thread that runs them touches it. */
typedef struct tess_gemm_workspace {
    tess_onednn *onednn;
    void *blocks;
    size_t block_bytes;
} tess_gemm_workspace;

/* Reads TESSERA_GEMM, and checks oneDNN on small products before trusting it with a type. */
tess_status tess_gemm_choose_paths(tess_gemm_paths *paths);
void tess_gemm_workspace_free(tess_gemm_workspace *workspace);
tess_status tess_cpu_gemm(tess_stream *stream, const tess_gemm *gemm);

/* Widens blocks of its inputs to f32 as it packs them, so it takes every compute type. How `c` is
 * cut into calls changes no bit of the result. */
typedef struct tess_packed_gemm {
    int64_t tile_rows, tile_columns;
    size_t workspace_bytes;
    /* One product on the calling thread; `batch` is ignored. */
    void (*run)(const tess_gemm *gemm, float *workspace);
} tess_packed_gemm;

extern const tess_packed_gemm tess_packed_gemm_baseline, tess_packed_gemm_avx2,
    tess_packed_gemm_avx512;

/* Runs the product on oneDNN, creating *state if it is NULL. If oneDNN has only its reference code
 * for it, or none, *done is false and `c` is untouched. */
tess_status tess_onednn_gemm(tess_onednn **state, const tess_gemm *gemm, int32_t threads,
                             bool *done);
void tess_onednn_free(tess_onednn *state);

#endif
