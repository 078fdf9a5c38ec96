/* Matrix products on cuBLAS. Each stream has its own handle and workspace: that is cuBLAS's
 * condition for giving the same bits from run to run, and it keeps allocation out of the calls. */
#include "dtensor/backend/cuda/device.h"

#include <limits.h>

static tess_status check(tess_cuda *cuda, cublasStatus_t result, const char *what) {
    if (result == CUBLAS_STATUS_SUCCESS) return TESS_OK;
    const tess_status status =
        result == CUBLAS_STATUS_ALLOC_FAILED ? TESS_ERR_MEMORY : TESS_ERR_DEVICE;
    tess_error_set(status, "GPU %d: %s, from %s", cuda->device,
                   cuda->cublas.cublasGetStatusString(result), what);
    return status == TESS_ERR_MEMORY ? status : tess_context_fail(cuda->context, status);
}

static tess_status create_handle(tess_stream *stream) {
    tess_cuda *cuda = tess_cuda_of(stream);
    const tess_cublas *cublas = &cuda->cublas;
    tess_cuda_stream *state = stream->impl;
    const size_t bytes = cuda->cublas_workspace_bytes;
    cublasHandle_t handle = NULL;
    TESS_TRY(tess_cuda_device_alloc(cuda, bytes, &state->cublas_workspace));
    TESS_TRY(check(cuda, cublas->cublasCreate_v2(&handle), "cublasCreate"));
    state->cublas = handle;
    /* In this order, since setting the stream drops the workspace. */
    TESS_TRY(check(cuda, cublas->cublasSetStream_v2(handle, stream->native), "cublasSetStream"));
    TESS_TRY(check(cuda, cublas->cublasSetWorkspace_v2(handle, state->cublas_workspace, bytes),
                   "cublasSetWorkspace"));
    /* The default mode keeps f32 products off TF32; the flag keeps split sums in f32 too. */
    const cublasMath_t mode =
        CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    return check(cuda, cublas->cublasSetMathMode(handle, mode), "cublasSetMathMode");
}

void tess_cuda_gemm_release(tess_stream *stream) {
    tess_cuda_stream *state = stream->impl;
    if (state->cublas) tess_cuda_of(stream)->cublas.cublasDestroy_v2(state->cublas);
    if (state->cublas_workspace) cudaFree(state->cublas_workspace);
    state->cublas = NULL;
    state->cublas_workspace = NULL;
}

static tess_status enter(tess_stream *stream) {
    const tess_cuda_stream *state = stream->impl;
    TESS_TRY(tess_cuda_enter(tess_cuda_of(stream)));
    const tess_status status = state->cublas ? TESS_OK : create_handle(stream);
    if (status == TESS_ERR_MEMORY) tess_cuda_gemm_release(stream);
    return status;
}

static cudaDataType type_of(const tess_matrix *matrix) {
    switch (matrix->dtype) {
    case TESS_F32: return CUDA_R_32F;
    case TESS_BF16: return CUDA_R_16BF;
    case TESS_F8_E4M3: return CUDA_R_8F_E4M3;
    case TESS_F8_E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_16F;
    }
}

static cublasOperation_t operation_of(const tess_matrix *matrix) {
    return matrix->transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* cuBLAS is column-major, so it reads each of our matrices as its transpose, and we ask it for
 * c^T = b^T a^T. */
static cublasStatus_t multiply(const tess_cublas *cublas, cublasHandle_t handle,
                               const tess_gemm *gemm) {
    const tess_matrix *a = &gemm->a;
    const tess_matrix *b = &gemm->b;
    const tess_matrix *c = &gemm->c;
    const float beta = gemm->accumulate ? 1.0F : 0.0F;
    if (gemm->batch == 1) {
        return cublas->cublasGemmEx(handle, operation_of(b), operation_of(a), (int)gemm->n,
                                    (int)gemm->m, (int)gemm->k, &gemm->alpha, b->data, type_of(b),
                                    (int)b->row_stride, a->data, type_of(a), (int)a->row_stride,
                                    &beta, c->data, type_of(c), (int)c->row_stride,
                                    CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    }
    return cublas->cublasGemmStridedBatchedEx(
        handle, operation_of(b), operation_of(a), (int)gemm->n, (int)gemm->m, (int)gemm->k,
        &gemm->alpha, b->data, type_of(b), (int)b->row_stride, b->batch_stride, a->data, type_of(a),
        (int)a->row_stride, a->batch_stride, &beta, c->data, type_of(c), (int)c->row_stride,
        c->batch_stride, (int)gemm->batch, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

/* The largest power of two, up to 256, on which all rows start. */
static uint32_t alignment_of(const tess_matrix *matrix) {
    const size_t row_bytes = (size_t)matrix->row_stride * tess_dtype_bytes(matrix->dtype);
    return 1U << __builtin_ctzll((uintptr_t)matrix->data | row_bytes | 256U);
}

/* cuBLASLt's descriptors of c^T = b^T a^T. They are initialised in place, as its header's inline
 * functions do it, so a product allocates nothing. */
typedef struct lt_product {
    cublasLtMatmulDescOpaque_t op;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    cublasLtMatmulPreferenceOpaque_t wish;
} lt_product;

#define LT_TRY(function, ...)                                                                      \
    TESS_TRY(check(cuda, cuda->cublas.cublasLt##function(__VA_ARGS__), "cublasLt" #function))
#define SET(attribute, type, value)                                                                \
    LT_TRY(MatmulDescSetAttribute, &lt->op, CUBLASLT_MATMUL_DESC_##attribute,                      \
           (const void *)&(type){value}, sizeof(type))
#define PREFER(attribute, type, value)                                                             \
    LT_TRY(MatmulPreferenceSetAttribute, &lt->wish, CUBLASLT_MATMUL_PREF_##attribute,              \
           &(type){value}, sizeof(type))

static tess_status lay_out(tess_cuda *cuda, cublasLtMatrixLayoutOpaque_t *layout,
                           const tess_matrix *matrix, int64_t rows, int64_t columns) {
    const bool flipped = matrix->transposed;
    LT_TRY(MatrixLayoutInit_internal, layout, sizeof *layout, type_of(matrix),
           flipped ? rows : columns, flipped ? columns : rows, matrix->row_stride);
    return TESS_OK;
}

/* Without scales it is a 16-bit product. */
static tess_status describe(tess_cuda *cuda, const tess_float8_gemm *product, lt_product *lt) {
    const tess_gemm *g = &product->gemm;
    TESS_TRY(lay_out(cuda, &lt->a, &g->a, g->m, g->k));
    TESS_TRY(lay_out(cuda, &lt->b, &g->b, g->k, g->n));
    TESS_TRY(lay_out(cuda, &lt->c, &g->c, g->m, g->n));
    LT_TRY(MatmulDescInit_internal, &lt->op, sizeof lt->op, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    SET(TRANSA, int32_t, operation_of(&g->b));
    SET(TRANSB, int32_t, operation_of(&g->a));
    if (product->a_scale) {
        SET(A_SCALE_POINTER, const float *, product->b_scale);
        SET(B_SCALE_POINTER, const float *, product->a_scale);
        SET(FAST_ACCUM, int8_t, product->fast);
    }
    LT_TRY(MatmulPreferenceInit_internal, &lt->wish, sizeof lt->wish);
    PREFER(MAX_WORKSPACE_BYTES, uint64_t, cuda->cublas_workspace_bytes);
    PREFER(REDUCTION_SCHEME_MASK, uint32_t,
           g->order ? CUBLASLT_REDUCTION_SCHEME_NONE : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    PREFER(MIN_ALIGNMENT_A_BYTES, uint32_t, alignment_of(&g->b));
    PREFER(MIN_ALIGNMENT_B_BYTES, uint32_t, alignment_of(&g->a));
    PREFER(MIN_ALIGNMENT_C_BYTES, uint32_t, alignment_of(&g->c));
    PREFER(MIN_ALIGNMENT_D_BYTES, uint32_t, alignment_of(&g->c));
    return TESS_OK;
}

static tess_status multiply_with_lt(tess_stream *stream, const tess_float8_gemm *product,
                                    float alpha, bool *done) {
    tess_cuda *cuda = tess_cuda_of(stream);
    const tess_cuda_stream *state = stream->impl;
    const tess_gemm *g = &product->gemm;
    TESS_TRY(enter(stream));
    lt_product lt;
    TESS_TRY(describe(cuda, product, &lt));
    cublasLtHandle_t handle = (cublasLtHandle_t)state->cublas; /* as cuBLAS allows */
    cublasLtMatmulHeuristicResult_t best;
    int count = 0;
    const cublasStatus_t result = cuda->cublas.cublasLtMatmulAlgoGetHeuristic(
        handle, &lt.op, &lt.b, &lt.a, &lt.c, &lt.c, &lt.wish, 1, &best, &count);
    if (result == CUBLAS_STATUS_NOT_SUPPORTED) return TESS_OK;
    TESS_TRY(check(cuda, result, "cublasLtMatmulAlgoGetHeuristic"));
    if (count == 0) return TESS_OK;
    const float beta = g->accumulate ? 1.0F : 0.0F;
    *done = true;
    LT_TRY(Matmul, handle, &lt.op, &alpha, g->b.data, &lt.b, g->a.data, &lt.a, &beta, g->c.data,
           &lt.c, g->c.data, &lt.c, &best.algo, state->cublas_workspace,
           cuda->cublas_workspace_bytes, stream->native);
    return TESS_OK;
}

tess_status tess_cuda_float8_gemm(tess_stream *stream, const tess_float8_gemm *product,
                                  bool *done) {
    const tess_gemm *g = &product->gemm;
    const int64_t steps = alignment_of(&g->a) | alignment_of(&g->b) | alignment_of(&g->c) | g->k |
                          g->n * (int64_t)tess_dtype_bytes(g->c.dtype);
    if (!tess_cuda_of(stream)->multiplies_float8 || steps % TESS_FLOAT8_ROW_BYTES != 0)
        return TESS_OK;
    return multiply_with_lt(stream, product, 1, done);
}

TESS_CUDA_DEFINE_SLOT(ordered_gemm, tess_gemm)

/* Our kernel has other bits than cuBLASLt's, so it never stands in for those. */
static tess_status multiply_in_order(tess_stream *stream, const tess_gemm *g) {
    const uint32_t steps = alignment_of(&g->a) | alignment_of(&g->b) | alignment_of(&g->c);
    if (g->order == TESS_ORDER_FIXED || g->a.dtype != TESS_BF16 || g->batch > 1 || steps % 16) {
        return ordered_gemm_slot(stream, g);
    }
    bool done = false;
    TESS_TRY(multiply_with_lt(stream, &(tess_float8_gemm){.gemm = *g}, g->alpha, &done));
    if (done) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "cuBLASLt has no kernel that keeps k whole for %" PRId64 " x %" PRId64
                     " x %" PRId64,
                     g->m, g->n, g->k);
}

tess_status tess_cuda_gemm(tess_stream *stream, const tess_gemm *gemm) {
    if (gemm->order) return multiply_in_order(stream, gemm);
    const int64_t sizes[] = {
        gemm->m,           gemm->n, gemm->k, gemm->batch, gemm->a.row_stride, gemm->b.row_stride,
        gemm->c.row_stride};
    for (size_t i = 0; i < TESS_COUNT_OF(sizes); i++) {
        if (sizes[i] <= INT_MAX) continue;
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "cuBLAS takes extents and row strides below 2^31, not %" PRId64, sizes[i]);
    }
    tess_cuda *cuda = tess_cuda_of(stream);
    const tess_cuda_stream *state = stream->impl;
    TESS_TRY(enter(stream));
    return check(cuda, multiply(&cuda->cublas, state->cublas, gemm), "a matrix product");
}
