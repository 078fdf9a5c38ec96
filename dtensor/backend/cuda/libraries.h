/* cuBLAS, NCCL and cuDNN, loaded at run time so that a host without them still runs the CPU back
 * end. */
#ifndef TESS_DTENSOR_BACKEND_CUDA_LIBRARIES_H
#define TESS_DTENSOR_BACKEND_CUDA_LIBRARIES_H

#include <cublasLt.h>
#include <cublas_v2.h>
#include <nccl.h>
#include <tessera/base.h>

/* cuBLAS links cuBLASLt, so its handle finds both. */
#define TESS_CUBLAS_FUNCTIONS(X)                                                                   \
    X(cublasCreate_v2)                                                                             \
    X(cublasDestroy_v2)                                                                            \
    X(cublasGemmEx)                                                                                \
    X(cublasGemmStridedBatchedEx)                                                                  \
    X(cublasGetStatusString)                                                                       \
    X(cublasLtMatmul)                                                                              \
    X(cublasLtMatmulAlgoGetHeuristic)                                                              \
    X(cublasLtMatmulDescInit_internal)                                                             \
    X(cublasLtMatmulDescSetAttribute)                                                              \
    X(cublasLtMatmulPreferenceInit_internal)                                                       \
    X(cublasLtMatmulPreferenceSetAttribute)                                                        \
    X(cublasLtMatrixLayoutInit_internal)                                                           \
    X(cublasSetMathMode)                                                                           \
    X(cublasSetStream_v2)                                                                          \
    X(cublasSetWorkspace_v2)

#define TESS_NCCL_FUNCTIONS(X)                                                                     \
    X(ncclAllGather)                                                                               \
    X(ncclAllReduce)                                                                               \
    X(ncclBroadcast)                                                                               \
    X(ncclCommAbort)                                                                               \
    X(ncclCommCount)                                                                               \
    X(ncclCommCuDevice)                                                                            \
    X(ncclCommDestroy)                                                                             \
    X(ncclCommFinalize)                                                                            \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommUserRank)                                                                            \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclGetVersion)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclGroupStart)                                                                              \
    X(ncclRecv)                                                                                    \
    X(ncclReduceScatter)                                                                           \
    X(ncclSend)

#define TESS_FUNCTION_POINTER(name) __typeof__(name) *(name);

typedef struct tess_cublas {
    TESS_CUBLAS_FUNCTIONS(TESS_FUNCTION_POINTER)
} tess_cublas;

typedef struct tess_nccl {
    TESS_NCCL_FUNCTIONS(TESS_FUNCTION_POINTER)
    int version;
    bool orders_launches; /* those of all communicators start in the order of their issue */
} tess_nccl;

/* Each looks at the file that TESSERA_CUBLAS, TESSERA_NCCL or TESSERA_CUDNN names; without that, on
 * the loader's path and then in the toolkit that built Tessera. A library stays loaded until the
 * process ends.
 */
tess_status tess_cublas_load(tess_cublas *cublas);
tess_status tess_nccl_load(tess_nccl *nccl);
tess_status tess_cudnn_load(void **handle);

#endif
