/* Device, pinned and pageable memory, and copies between them in stream order. */
#include "dtensor/backend/cuda/device.h"

#include <stdlib.h>
#include <string.h>

#define HOST_ALIGNMENT 256

tess_status tess_cuda_device_alloc(tess_cuda *cuda, size_t bytes, void **out) {
    *out = NULL;
    TESS_TRY(tess_cuda_wait_collectives(cuda));
    const tess_status status = tess_cuda_check(cuda, cudaMalloc(out, bytes), "cudaMalloc");
    if (status != TESS_ERR_MEMORY) return status;
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    TESS_CUDA_TRY(cuda, cudaMemGetInfo(&free_bytes, &total_bytes));
    return TESS_FAIL(TESS_ERR_MEMORY,
                     "out of memory on GPU %d: cannot allocate %zu bytes with %zu of %zu MiB free",
                     cuda->device, bytes, free_bytes >> 20, total_bytes >> 20);
}

static tess_status alloc_pinned(tess_cuda *cuda, size_t bytes, void **out) {
    TESS_TRY(tess_cuda_wait_collectives(cuda));
    const tess_status status =
        tess_cuda_check(cuda, cudaHostAlloc(out, bytes, cudaHostAllocDefault), "cudaHostAlloc");
    if (status != TESS_ERR_MEMORY) return status;
    return TESS_FAIL(TESS_ERR_MEMORY, "out of memory: cannot pin %zu bytes on the host", bytes);
}

static tess_status alloc(tess_context *context, tess_memory memory, size_t bytes, void **out) {
    if (memory == TESS_MEMORY_DEVICE) return tess_cuda_device_alloc(context->impl, bytes, out);
    if (memory == TESS_MEMORY_PINNED) return alloc_pinned(context->impl, bytes, out);
    if (posix_memalign(out, HOST_ALIGNMENT, bytes) == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY, "out of memory: cannot allocate %zu bytes on the host",
                     bytes);
}

static void release(tess_context *context, tess_memory memory, void *pointer, size_t bytes) {
    (void)bytes;
    if (!tess_cuda_may_free(context->impl, NULL)) return;
    switch (memory) {
    case TESS_MEMORY_DEVICE: cudaFree(pointer); break;
    case TESS_MEMORY_PINNED: cudaFreeHost(pointer); break;
    default: free(pointer); break;
    }
}

static tess_status locate(tess_cuda *cuda, const void *pointer, tess_memory *memory) {
    struct cudaPointerAttributes attributes;
    TESS_CUDA_TRY(cuda, cudaPointerGetAttributes(&attributes, pointer));
    switch (attributes.type) {
    case cudaMemoryTypeUnregistered: *memory = TESS_MEMORY_HOST; break;
    case cudaMemoryTypeHost: *memory = TESS_MEMORY_PINNED; break;
    default: *memory = TESS_MEMORY_DEVICE; break;
    }
    return TESS_OK;
}

typedef struct host_copy {
    void *dst;
    const void *src;
    size_t bytes;
} host_copy;

static tess_status copy_on_host(const void *args) {
    const host_copy *copy = args;
    memmove(copy->dst, copy->src, copy->bytes);
    return TESS_OK;
}

static tess_status copy(tess_stream *stream, void *dst, const void *src, size_t bytes) {
    if (dst == src) return TESS_OK;
    tess_cuda *cuda = tess_cuda_of(stream);
    tess_memory to = TESS_MEMORY_DEVICE;
    tess_memory from = TESS_MEMORY_DEVICE;
    TESS_TRY(tess_cuda_enter(cuda));
    TESS_TRY(locate(cuda, dst, &to));
    TESS_TRY(locate(cuda, src, &from));

    /* CUDA would block the caller for a copy within the host, pinned or not. */
    if (to != TESS_MEMORY_DEVICE && from != TESS_MEMORY_DEVICE) {
        const host_copy args = {dst, src, bytes};
        return tess_cuda_enqueue(stream, copy_on_host, &args, sizeof args);
    }
    /* CUDA may read a pageable source during the call, before earlier work has written it, and it
     * waits for a pageable destination with no way out. */
    if (to == TESS_MEMORY_HOST || from == TESS_MEMORY_HOST) TESS_TRY(tess_cuda_wait_stream(stream));
    TESS_CUDA_TRY(cuda, cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, stream->native));
    return TESS_OK;
}

const tess_memory_ops tess_cuda_memory = {.alloc = alloc, .free = release, .copy = copy};
