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

static cudaDataType type_of(const tess_matrix *matrix) {
    if (matrix->dtype == TESS_F32) return CUDA_R_32F;
    return matrix->dtype == TESS_BF16 ? CUDA_R_16BF : CUDA_R_16F;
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

tess_status tess_cuda_gemm(tess_stream *stream, const tess_gemm *gemm) {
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
    TESS_TRY(tess_cuda_enter(cuda));
    const tess_status status = state->cublas ? TESS_OK : create_handle(stream);
    if (status == TESS_ERR_MEMORY) tess_cuda_gemm_release(stream);
    TESS_TRY(status);
    return check(cuda, multiply(&cuda->cublas, state->cublas, gemm), "a matrix product");
}
