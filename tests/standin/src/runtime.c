/* Errors, devices, counters and NVTX. */
#include "internal.h"

#include <nvtx3/nvToolsExt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MAX_GPUS 64
#define MULTIPROCESSORS 2
#define BUILT_FOR_SM 80
#define MAX_OPEN_RANGES 256

standin_tally standin_counts;
_Thread_local int standin_current_device;
_Thread_local bool standin_in_host_function;
_Atomic cudaError_t standin_device_error;

static _Thread_local cudaError_t last_error;
static char open_ranges[MAX_OPEN_RANGES][128];

void standin_violation(const char *format, ...) {
    char text[512];
    va_list args;
    va_start(args, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): wrong after its first file of a run.
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    fprintf(stderr, "CUDA stand-in: %s\n", text);
    abort();
}

void *standin_new(size_t bytes) {
    void *memory = reallocarray(NULL, 1, bytes ? bytes : 1);
    if (!memory) standin_violation("out of host memory");
    return memset(memory, 0, bytes);
}

long standin_setting(const char *variable, long fallback) {
    const char *text = getenv(variable);
    return text && *text ? strtol(text, NULL, 10) : fallback;
}

double standin_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void standin_nap(void) {
    nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
}

standin_counters standin_count(void) {
    const standin_tally *t = &standin_counts;
    return (standin_counters){
        t->allocations, t->live,        t->host_waits,          t->kernels,
        t->products,    t->collectives, t->misaligned_products, t->float8_products};
}

__attribute__((destructor)) static void report(void) {
    if (!standin_setting("STANDIN_REPORT", 0)) return;
    const standin_counters c = standin_count();
    fprintf(stderr,
            "CUDA stand-in: allocations=%lld live=%lld host_waits=%lld kernels=%lld products=%lld "
            "collectives=%lld misaligned_products=%lld float8_products=%lld\n",
            (long long)c.allocations, (long long)c.live, (long long)c.host_waits,
            (long long)c.kernels, (long long)c.products, (long long)c.collectives,
            (long long)c.misaligned_products, (long long)c.float8_products);
}

void standin_break_device(cudaError_t error) {
    standin_device_error = error;
    if (error != cudaSuccess) standin_drain_all();
}

/* Even cudaErrorNotReady is kept, which some releases of the runtime do. */
cudaError_t standin_result(cudaError_t error) {
    if (error != cudaSuccess) last_error = error;
    return error;
}

cudaError_t standin_enter(const char *function) {
    if (standin_in_host_function) standin_violation("a host function called %s", function);
    return standin_result(standin_device_error);
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNoKernelImageForDevice: return "no kernel image is available";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    default: return "invalid argument";
    }
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = (int)standin_setting("STANDIN_DRIVER", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    if (standin_setting("STANDIN_DRIVER", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000) {
        return standin_result(cudaErrorInsufficientDriver);
    }
    *count = (int)standin_setting("STANDIN_GPUS", MAX_GPUS);
    return standin_result(*count > 0 ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device) {
    STANDIN_ENTER();
    *device = standin_current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    STANDIN_ENTER();
    if (device < 0 || device >= MAX_GPUS) return standin_result(cudaErrorInvalidDevice);
    standin_current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    (void)device;
    const int sm = (int)standin_setting("STANDIN_SM", BUILT_FOR_SM);
    *properties =
        (struct cudaDeviceProp){"host stand-in, not a GPU", 0, sm / 10, sm % 10, MULTIPROCESSORS};
    size_t free_bytes = 0;
    return cudaMemGetInfo(&free_bytes, &properties->totalGlobalMem);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    (void)kernel;
    STANDIN_ENTER();
    attributes->binaryVersion = BUILT_FOR_SM;
    const bool runs = standin_setting("STANDIN_SM", BUILT_FOR_SM) / 10 == BUILT_FOR_SM / 10;
    return standin_result(runs ? cudaSuccess : cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    (void)attribute, (void)device;
    STANDIN_ENTER();
    *value = MULTIPROCESSORS;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    STANDIN_ENTER();
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

nvtxRangeId_t nvtxRangeStartA(const char *message) {
    for (int id = 1; id < MAX_OPEN_RANGES; id++) {
        if (open_ranges[id][0]) continue;
        snprintf(open_ranges[id], sizeof open_ranges[id], ">%s", message);
        return (nvtxRangeId_t)id;
    }
    return 0;
}

void nvtxRangeEnd(nvtxRangeId_t id) {
    if (id != 0 && !open_ranges[id][0]) standin_violation("an NVTX range ended twice");
    open_ranges[id][0] = '\0';
}

bool standin_range_is_open(const char *name) {
    for (int id = 1; id < MAX_OPEN_RANGES; id++) {
        if (open_ranges[id][0] && strcmp(open_ranges[id] + 1, name) == 0) return true;
    }
    return false;
}
