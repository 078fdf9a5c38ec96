/* Column-major matrix products, with cuBLAS's checks of their arguments. */
#include "dtensor/core/scalar.h"
#include "internal.h"

#include <cublasLt.h>
#include <stdlib.h>

struct cublasContext {
    cudaStream_t stream;
    void *workspace;
    size_t workspace_bytes;
    int device;
};

typedef struct operand {
    const char *data;
    cudaDataType type;
    bool transposed;
    int64_t rows, columns; /* after the transposition */
    int64_t leading, stride;
} operand;

typedef struct product {
    operand a, b, c;
    float alpha, beta;
    int batch;
    const float *scales[2]; /* of 8-bit operands */
} product;

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    *handle = standin_new(sizeof **handle);
    (*handle)->device = standin_current_device;
    standin_note_created();
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    standin_drain_all();
    free(handle);
    standin_counts.live--;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    handle->workspace = NULL;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    if ((uintptr_t)workspace % 256) return CUBLAS_STATUS_INVALID_VALUE;
    handle->workspace = workspace;
    handle->workspace_bytes = bytes;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    (void)handle;
    if (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) {
        standin_violation("cuBLAS math mode %d may round the inputs of f32 products", (int)mode);
    }
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "the operation completed successfully";
    case CUBLAS_STATUS_INVALID_VALUE: return "an unsupported value or parameter was passed";
    case CUBLAS_STATUS_NOT_SUPPORTED: return "the requested functionality is not supported";
    default: return "the function failed to launch on the GPU";
    }
}

static tess_dtype dtype_of(const operand *matrix) {
    if (matrix->type == CUDA_R_32F) return TESS_F32;
    if (matrix->type == CUDA_R_8F_E4M3) return TESS_F8_E4M3;
    if (matrix->type == CUDA_R_8F_E5M2) return TESS_F8_E5M2;
    return matrix->type == CUDA_R_16BF ? TESS_BF16 : TESS_F16;
}

static int64_t offset_of(const operand *matrix, int64_t index, int64_t row, int64_t column) {
    return index * matrix->stride +
           (matrix->transposed ? row * matrix->leading + column : column * matrix->leading + row);
}

static float element(const operand *matrix, int64_t index, int64_t row, int64_t column) {
    return (float)tess_scalar_load(matrix->data, dtype_of(matrix),
                                   offset_of(matrix, index, row, column));
}

static void add_scaled(float *restrict sums, const float *restrict column, float factor,
                       int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += column[i] * factor;
}

static void multiply_one(const product *p, int index, float *a, float *sums) {
    const int64_t m = p->c.rows;
    const int64_t k = p->a.columns;
    for (int64_t l = 0; l < k; l++) {
        for (int64_t i = 0; i < m; i++) a[l * m + i] = element(&p->a, index, i, l);
    }
    for (int64_t j = 0; j < p->c.columns; j++) {
        memset(sums, 0, (size_t)m * sizeof *sums);
        for (int64_t l = 0; l < k; l++) add_scaled(sums, a + l * m, element(&p->b, index, l, j), m);
        for (int64_t i = 0; i < m; i++) {
            float value = p->alpha * sums[i];
            /* cuBLAS's kernels for vectors round twice. */
            if ((m == 1 || p->c.columns == 1) && !p->scales[0]) {
                double narrow = 0;
                tess_scalar_store(&narrow, dtype_of(&p->c), 0, value);
                value = (float)tess_scalar_load(&narrow, dtype_of(&p->c), 0);
            }
            if (p->beta != 0) value += p->beta * element(&p->c, index, i, j);
            tess_scalar_store((void *)p->c.data, dtype_of(&p->c), offset_of(&p->c, index, i, j),
                              value);
        }
    }
}

static standin_progress run_product(void *payload) {
    product *p = payload;
    if (p->scales[0]) p->alpha *= *p->scales[0] * *p->scales[1];
    float *a = standin_new((size_t)(p->a.rows * (p->a.columns + 1)) * sizeof *a);
    for (int i = 0; i < p->batch; i++) multiply_one(p, i, a, a + p->a.rows * p->a.columns);
    free(a);
    return STANDIN_DONE;
}

static bool well_formed(const operand *matrix) {
    const int64_t stored_rows = matrix->transposed ? matrix->columns : matrix->rows;
    return matrix->rows >= 0 && matrix->columns >= 0 && matrix->leading >= 1 &&
           matrix->leading >= stored_rows &&
           (uintptr_t)matrix->data % tess_dtype_bytes(dtype_of(matrix)) == 0;
}

static void require_reachable(const operand *matrix, int batch, const char *what) {
    if (matrix->rows == 0 || matrix->columns == 0) return;
    const int64_t last = offset_of(matrix, batch - 1, matrix->rows - 1, matrix->columns - 1);
    standin_require_reachable(matrix->data, (size_t)(last + 1) * tess_dtype_bytes(dtype_of(matrix)),
                              what);
}

static bool is_aligned(const operand *matrix, int batch) {
    const int64_t steps = matrix->leading | (batch > 1 ? matrix->stride : 0);
    return ((uintptr_t)matrix->data | (size_t)steps * tess_dtype_bytes(dtype_of(matrix))) % 16 == 0;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a,
                                          cublasOperation_t op_b, int m, int n, int k,
                                          const void *alpha, const void *a, cudaDataType a_type,
                                          int lda, long long stride_a, const void *b,
                                          cudaDataType b_type, int ldb, long long stride_b,
                                          const void *beta, void *c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batch,
                                          cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    const product p = {{a, a_type, op_a == CUBLAS_OP_T, m, k, lda, stride_a},
                       {b, b_type, op_b == CUBLAS_OP_T, k, n, ldb, stride_b},
                       {c, c_type, false, m, n, ldc, stride_c},
                       *(const float *)alpha,
                       *(const float *)beta,
                       batch,
                       {NULL}};
    if (!well_formed(&p.a) || !well_formed(&p.b) || !well_formed(&p.c) || batch < 0) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    if (a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F) ||
        compute != CUBLAS_COMPUTE_32F || algorithm != CUBLAS_GEMM_DEFAULT) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (standin_enter(__func__) != cudaSuccess || handle->device != standin_current_device) {
        return CUBLAS_STATUS_EXECUTION_FAILED;
    }
    if (m == 0 || n == 0 || batch == 0) return CUBLAS_STATUS_SUCCESS;
    if (batch > 1 && stride_c == 0) standin_violation("the results of a batch of products overlap");
    require_reachable(&p.a, batch, "cuBLAS's A");
    require_reachable(&p.b, batch, "cuBLAS's B");
    require_reachable(&p.c, batch, "cuBLAS's C");
    if (handle->workspace) {
        standin_require_reachable(handle->workspace, handle->workspace_bytes, "cuBLAS's workspace");
    } else {
        standin_counts.allocations++; /* as cuBLAS may */
    }

    product *copy = standin_new(sizeof *copy);
    *copy = p;
    standin_counts.products++;
    standin_counts.misaligned_products +=
        !is_aligned(&p.a, batch) || !is_aligned(&p.b, batch) || !is_aligned(&p.c, batch);
    standin_enqueue(handle->stream, run_product, copy);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void *alpha, const void *a,
                            cudaDataType a_type, int lda, const void *b, cudaDataType b_type,
                            int ldb, const void *beta, void *c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                      b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute,
                                      algorithm);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                           int m, int n, int k, const float *alpha, const float *a, int lda,
                           const float *b, int ldb, const float *beta, float *c, int ldc) {
    return cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, CUDA_R_32F, lda, b, CUDA_R_32F, ldb,
                        beta, c, CUDA_R_32F, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

/* cuBLASLt, with the limits of fp8 on sm_89 and sm_90. */

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t size,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t leading) {
    *layout = (cublasLtMatrixLayoutOpaque_t){type, (int64_t)rows, (int64_t)columns, leading};
    return size < sizeof *layout ? CUBLAS_STATUS_ALLOC_FAILED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t op, size_t size,
                                               cublasComputeType_t compute, cudaDataType scale) {
    *op = (cublasLtMatmulDescOpaque_t){0};
    if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_INVALID_VALUE;
    return size < sizeof *op ? CUBLAS_STATUS_ALLOC_FAILED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t wish, size_t size) {
    *wish = (cublasLtMatmulPreferenceOpaque_t){0, ~0U, {256, 256, 256, 256}};
    return size < sizeof *wish ? CUBLAS_STATUS_ALLOC_FAILED : CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t set_field(void *field, size_t field_bytes, const void *value, size_t bytes) {
    if (bytes != field_bytes) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}
#define SET_FIELD(field) set_field((void *)&(field), sizeof(field), value, bytes)

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t op,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t bytes) {
    switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return SET_FIELD(op->op_a);
    case CUBLASLT_MATMUL_DESC_TRANSB: return SET_FIELD(op->op_b);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return SET_FIELD(op->a_scale);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return SET_FIELD(op->b_scale);
    default: return SET_FIELD(op->fast);
    }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wish,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
    switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return SET_FIELD(wish->workspace_bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return SET_FIELD(wish->reductions);
    default:
        return SET_FIELD(wish->alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES]);
    }
}

static operand operand_of(const void *data, cublasLtMatrixLayout_t layout, bool transposed) {
    return (operand){data,
                     layout->type,
                     transposed,
                     transposed ? layout->columns : layout->rows,
                     transposed ? layout->rows : layout->columns,
                     layout->leading,
                     0};
}

static bool is_float8(cudaDataType type) {
    return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2;
}

/* STANDIN_FLOAT8=0 finds no kernel even within the limits. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t op,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wish, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results,
                                              int *count) {
    const operand all[] = {operand_of(NULL, a, op->op_a == CUBLAS_OP_T),
                           operand_of(NULL, b, op->op_b == CUBLAS_OP_T), operand_of(NULL, c, false),
                           operand_of(NULL, d, false)};
    *count = 0;
    if (!handle || wanted < 1 || all[0].columns != all[1].rows || all[0].rows != c->rows ||
        all[1].columns != c->columns || c != d) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    bool runs = standin_setting("STANDIN_SM", 80) >= 89 && standin_setting("STANDIN_FLOAT8", 1) &&
                all[0].transposed && !all[1].transposed && is_float8(a->type) &&
                is_float8(b->type) && (a->type == CUDA_R_8F_E4M3 || b->type == CUDA_R_8F_E4M3) &&
                !is_float8(c->type) && a->rows % 16 == 0 &&
                c->rows * tess_dtype_bytes(dtype_of(&all[2])) % 16 == 0;
    runs |= a->type == CUDA_R_16BF && b->type == CUDA_R_16BF && !op->a_scale && !wish->reductions;
    for (int i = 0; i < 4; i++) {
        if (!well_formed(&all[i])) return CUBLAS_STATUS_INVALID_VALUE;
        runs &= is_aligned(&all[i], 1) && wish->alignments[i] >= 16;
    }
    if (wish->reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) {
        standin_violation("cuBLASLt may sum the pieces of a product in the result's type");
    }
    results->algo = *wish;
    *count = runs;
    return runs ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t op, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    cublasLtMatmulPreferenceOpaque_t wish = *algo;
    cublasLtMatmulHeuristicResult_t found;
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, op, a_layout, b_layout, c_layout, d_layout, &wish, 1, &found, &count);
    if (status != CUBLAS_STATUS_SUCCESS) return status;
    if (c != d || workspace_bytes < algo->workspace_bytes) return CUBLAS_STATUS_INVALID_VALUE;
    if (((uintptr_t)op->a_scale | (uintptr_t)op->b_scale) % 16) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (standin_enter(__func__) != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
    product *p = standin_new(sizeof *p);
    *p = (product){operand_of(a, a_layout, op->op_a == CUBLAS_OP_T),
                   operand_of(b, b_layout, op->op_b == CUBLAS_OP_T),
                   operand_of(d, d_layout, false),
                   *(const float *)alpha,
                   *(const float *)beta,
                   1,
                   {op->a_scale, op->b_scale}};
    const operand *const all[] = {&p->a, &p->b, &p->c, &p->c};
    for (int i = 0; i < 4; i++) {
        require_reachable(all[i], 1, "an operand of cuBLASLt");
        if ((uintptr_t)all[i]->data % algo->alignments[i] == 0) continue;
        standin_violation("an operand of cuBLASLt is less aligned than its kernel was told");
    }
    if (is_float8(a_layout->type)) {
        standin_require_reachable(op->a_scale, sizeof(float), "cuBLASLt's scale of A");
        standin_require_reachable(op->b_scale, sizeof(float), "cuBLASLt's scale of B");
        standin_counts.float8_products++;
    }
    standin_require_reachable(workspace, workspace_bytes, "cuBLASLt's workspace");
    standin_counts.products++;
    standin_enqueue(stream, run_product, p);
    return CUBLAS_STATUS_SUCCESS;
}
