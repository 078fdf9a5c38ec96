/* Finding the rank's GPU, and opening and closing the back end. */
#include "dtensor/backend/cuda/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Enough blocks to even out the last wave, and few enough that each does a fair amount. */
#define BLOCKS_PER_MULTIPROCESSOR 32

tess_status tess_cuda_check(tess_cuda *cuda, cudaError_t error, const char *what) {
    if (error == cudaSuccess) return TESS_OK;
    cudaGetLastError(); /* or the program would meet it after its own next launch */
    const tess_status status =
        error == cudaErrorMemoryAllocation ? TESS_ERR_MEMORY : TESS_ERR_DEVICE;
    tess_error_set(status, "GPU %d: %s, from %.*s", cuda->device, cudaGetErrorString(error),
                   (int)strcspn(what, "("), what);
    return status == TESS_ERR_MEMORY ? status : tess_context_fail(cuda->context, status);
}

tess_status tess_cuda_enter(tess_cuda *cuda) {
    return tess_cuda_check(cuda, cudaSetDevice(cuda->device), "cudaSetDevice");
}

static tess_status count_gpus(int *count) {
    const cudaError_t error = cudaGetDeviceCount(count);
    if (error == cudaSuccess && *count > 0) return TESS_OK;
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaGetLastError();

    if (error == cudaErrorStubLibrary) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "libcuda.so.1 is the toolkit's stub, not the NVIDIA "
                                               "driver; take its folder off LD_LIBRARY_PATH");
    }
    if (error == cudaErrorInsufficientDriver && driver == 0) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "the NVIDIA driver is missing: libcuda.so.1 cannot be loaded");
    }
    if (error == cudaErrorInsufficientDriver) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    }
    if (error != cudaSuccess && error != cudaErrorNoDevice) {
        return TESS_FAIL(TESS_ERR_DEVICE, "CUDA cannot start: %s", cudaGetErrorString(error));
    }
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return TESS_FAIL(TESS_ERR_UNSUPPORTED, "the NVIDIA driver finds no GPU");
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "the NVIDIA driver finds no GPU with CUDA_VISIBLE_DEVICES=\"%s\"", visible);
}

static tess_status choose_gpu(const tess_context *context, int *device) {
    int count = 0;
    TESS_TRY(count_gpus(&count));
    *device = context->opts.gpu ? context->opts.gpu - 1 : context->local_rank % count;
    if (*device >= 0 && *device < count) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "gpu = %d asks for CUDA device %d, but this host has %d",
                     context->opts.gpu, *device, count);
}

/* Without this, the first kernel of the first step would find out. */
static tess_status require_kernels(tess_cuda *cuda, const struct cudaDeviceProp *gpu) {
    const cudaError_t error = tess_cuda_probe_kernels();
    if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorInvalidDeviceFunction &&
        error != cudaErrorUnsupportedPtxVersion && error != cudaErrorJitCompilerNotFound &&
        error != cudaErrorJitCompilationDisabled) {
        return tess_cuda_check(cuda, error, "loading the kernels");
    }
    cudaGetLastError();
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "GPU %d, %s, is sm_%d%d and cannot run this build, which is for the "
                     "architectures " TESS_CUDA_ARCHITECTURES " (%s); %s",
                     cuda->device, gpu->name, gpu->major, gpu->minor, cudaGetErrorString(error),
                     gpu->major < 8 ? "Tessera supports sm_80 and newer"
                                    : "add it to CMAKE_CUDA_ARCHITECTURES");
}

static tess_status inspect_gpu(tess_cuda *cuda) {
    struct cudaDeviceProp gpu;
    int low_priority = 0;
    TESS_CUDA_TRY(cuda, cudaGetDeviceProperties(&gpu, cuda->device));
    TESS_TRY(require_kernels(cuda, &gpu));
    TESS_CUDA_TRY(cuda, cudaDeviceGetStreamPriorityRange(&low_priority, &cuda->high_priority));
    cuda->multiprocessors = gpu.multiProcessorCount;
    cuda->max_blocks = gpu.multiProcessorCount * BLOCKS_PER_MULTIPROCESSOR;
    cuda->multiplies_float8 = 10 * gpu.major + gpu.minor >= 89;
    cuda->cublas_workspace_bytes = (size_t)(gpu.major >= 9 ? 32 : 4) << 20; /* as cuBLAS advises */

    char nccl[48] = "";
    const int version = cuda->nccl.version;
    if (version) {
        snprintf(nccl, sizeof nccl, ", NCCL %d.%d.%d", version / 10000, version / 100 % 100,
                 version % 100);
    }
    snprintf(cuda->context->description, sizeof cuda->context->description,
             "cuda: GPU %d, %s (sm_%d%d, %.0f GiB), CUDA %d.%d, cuBLAS%s", cuda->device, gpu.name,
             gpu.major, gpu.minor, (double)gpu.totalGlobalMem / (1 << 30), CUDART_VERSION / 1000,
             CUDART_VERSION % 1000 / 10, nccl);
    return TESS_OK;
}

static tess_status start(tess_cuda *cuda) {
    TESS_TRY(choose_gpu(cuda->context, &cuda->device));
    cuda->context->opts.gpu = 1 + cuda->device;
    TESS_TRY(tess_cublas_load(&cuda->cublas));
    if (cuda->context->control.size > 1) TESS_TRY(tess_nccl_load(&cuda->nccl));

    TESS_TRY(tess_cuda_enter(cuda));
    TESS_TRY(inspect_gpu(cuda));
    TESS_CUDA_TRY(cuda, cudaEventCreateWithFlags(&cuda->turn, cudaEventDisableTiming));
    TESS_TRY(tess_cuda_tasks_reserve(cuda));
    return tess_cuda_monitor_start(cuda);
}

static void close_device(tess_context *context) {
    tess_cuda *cuda = context->impl;
    tess_cuda_monitor_stop(cuda);
    tess_cuda_comms_free(cuda);
    context->impl = NULL;
    if (atomic_load(&cuda->stuck)) return; /* enqueued host functions still point here */
    tess_cuda_tasks_free(cuda);
    if (cuda->turn) cudaEventDestroy(cuda->turn);
    pthread_mutex_destroy(&cuda->nccl_lock);
    pthread_mutex_destroy(&cuda->task_lock);
    free(cuda);
}

static tess_status open_device(tess_context *context) {
    tess_cuda *cuda = NULL;
    TESS_TRY(TESS_NEW(cuda, 1));
    cuda->context = context;
    pthread_mutex_init(&cuda->nccl_lock, NULL);
    pthread_mutex_init(&cuda->task_lock, NULL);
    context->impl = cuda;
    const tess_status status = start(cuda);
    if (status != TESS_OK) close_device(context);
    return status;
}

tess_status tess_cuda_backend(const tess_backend **out) {
    static const tess_backend backend = {
        .open = open_device,
        .close = close_device,
        .exposed_seconds = tess_cuda_exposed_seconds,
        .memory = &tess_cuda_memory,
        .streams = &tess_cuda_streams,
        .groups = &tess_cuda_groups,
        .kernels = &tess_cuda_kernels,
    };
    *out = &backend;
    return TESS_OK;
}
