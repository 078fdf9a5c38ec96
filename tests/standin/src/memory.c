/* Device and pinned memory, and copies. Fresh memory is full of NaN, and so is a guard after each
 * device allocation. */
#include "internal.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef STANDIN_ASAN
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

#define ALIGNMENT 256
#define GUARD_BYTES 256
#define MOST_POISONED_BYTES ((size_t)16 << 20)
#define POISON 0xFF

typedef struct block {
    char *start;
    size_t bytes;
    struct block *next;
} block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block *device_blocks; /* by address */
static block *pinned_blocks;

static size_t round_up(size_t n, size_t multiple) {
    return (n + multiple - 1) / multiple * multiple;
}

static size_t footprint(size_t bytes) {
    return round_up(bytes, ALIGNMENT) + GUARD_BYTES;
}

static void poison(char *start, size_t bytes) {
    memset(start, POISON, bytes < MOST_POISONED_BYTES ? bytes : MOST_POISONED_BYTES);
}

static void add_block(block **link, char *start, size_t bytes) {
    block *fresh = standin_new(sizeof *fresh);
    *fresh = (block){start, bytes, *link};
    *link = fresh;
    standin_note_created();
}

/* The size of the block that starts at `pointer`, or 0 if there is none. */
static size_t remove_block(block **link, const void *pointer) {
    while (*link && (*link)->start != pointer) link = &(*link)->next;
    block *found = *link;
    if (!found) return 0;
    const size_t bytes = found->bytes;
    *link = found->next;
    free(found);
    standin_counts.live--;
    return bytes;
}

static char *carve(size_t bytes) {
    char *arena = standin_arena();
    if (bytes > STANDIN_DEVICE_BYTES) return NULL;
    char *start = arena;
    block **link = &device_blocks;
    for (; *link && (size_t)((*link)->start - start) < footprint(bytes); link = &(*link)->next) {
        start = (*link)->start + footprint((*link)->bytes);
    }
    const size_t end = (size_t)(start - arena) + footprint(bytes);
    if (end > STANDIN_DEVICE_BYTES || (long)end > standin_setting("STANDIN_MEMORY", LONG_MAX))
        return NULL;
    add_block(link, start, bytes);
    standin_arena_grow(end);
    standin_memory_open();
    ASAN_UNPOISON_MEMORY_REGION(start, footprint(bytes));
    poison(start, bytes);
    poison(start + bytes, footprint(bytes) - bytes);
    ASAN_POISON_MEMORY_REGION(start + bytes, footprint(bytes) - bytes);
    standin_memory_close();
    return start;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    STANDIN_ENTER();
    pthread_mutex_lock(&lock);
    *pointer = bytes ? carve(bytes) : NULL;
    pthread_mutex_unlock(&lock);
    return standin_result(*pointer || !bytes ? cudaSuccess : cudaErrorMemoryAllocation);
}

static void retire(char *start, size_t bytes) {
    standin_memory_open();
    ASAN_UNPOISON_MEMORY_REGION(start, footprint(bytes));
    for (size_t i = bytes; i < footprint(bytes); i++) {
        if ((unsigned char)start[i] == POISON) continue;
        standin_violation("byte %zu of a device allocation of %zu was written", i, bytes);
    }
    ASAN_POISON_MEMORY_REGION(start, footprint(bytes));
    standin_memory_close();
    if (bytes <= MOST_POISONED_BYTES) return;
    const size_t page = (size_t)getpagesize();
    madvise(start + (page - (uintptr_t)start % page), (bytes / page - 1) * page, MADV_DONTNEED);
}

/* Unlike the other calls, the two that free also work on a broken device, as a process's end does.
 */
cudaError_t cudaFree(void *pointer) {
    const cudaError_t error = standin_enter(__func__);
    if (!pointer) return error;
    standin_drain_all();
    pthread_mutex_lock(&lock);
    const size_t bytes = remove_block(&device_blocks, pointer);
    if (!bytes) standin_violation("cudaFree of %p, which cudaMalloc did not give", pointer);
    retire(pointer, bytes);
    pthread_mutex_unlock(&lock);
    return error;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    (void)flags;
    STANDIN_ENTER();
    *pointer = NULL;
    if (!bytes) return cudaSuccess;
    if (bytes > STANDIN_DEVICE_BYTES || posix_memalign(pointer, ALIGNMENT, bytes) != 0) {
        return standin_result(cudaErrorMemoryAllocation);
    }
    poison(*pointer, bytes);
    pthread_mutex_lock(&lock);
    add_block(&pinned_blocks, *pointer, bytes);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
    return cudaHostAlloc(pointer, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *pointer) {
    const cudaError_t error = standin_enter(__func__);
    if (!pointer) return error;
    standin_drain_all();
    pthread_mutex_lock(&lock);
    const size_t bytes = remove_block(&pinned_blocks, pointer);
    pthread_mutex_unlock(&lock);
    if (!bytes) standin_violation("cudaFreeHost of %p, which is not pinned memory", pointer);
    free(pointer);
    return error;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    STANDIN_ENTER();
    *free_bytes = *total_bytes = STANDIN_DEVICE_BYTES;
    pthread_mutex_lock(&lock);
    for (const block *b = device_blocks; b; b = b->next) *free_bytes -= footprint(b->bytes);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

static bool holds(block *const *list, const void *pointer, size_t bytes) {
    bool found = false;
    pthread_mutex_lock(&lock);
    for (const block *b = *list; b && !found; b = b->next) {
        const size_t offset = (uintptr_t)pointer - (uintptr_t)b->start;
        found = offset <= b->bytes && bytes <= b->bytes - offset;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

enum cudaMemoryType standin_memory_type(const void *pointer) {
    if (standin_in_arena(pointer)) return cudaMemoryTypeDevice;
    return holds(&pinned_blocks, pointer, 0) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
}

void standin_require_reachable(const void *pointer, size_t bytes, const char *what) {
    if (holds(standin_in_arena(pointer) ? &device_blocks : &pinned_blocks, pointer, bytes)) return;
    standin_violation("%s: %zu bytes at %p are not inside one device or pinned allocation", what,
                      bytes, pointer);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes,
                                     const void *pointer) {
    STANDIN_ENTER();
    *attributes =
        (struct cudaPointerAttributes){standin_memory_type(pointer), standin_current_device};
    return cudaSuccess;
}

typedef struct transfer {
    void *dst;
    const void *src; /* NULL fills with `value` */
    size_t bytes;
    int value;
    char staged[];
} transfer;

static standin_progress run_transfer(void *payload) {
    const transfer *t = payload;
    if (t->src) {
        memcpy(t->dst, t->src, t->bytes);
    } else {
        memset(t->dst, t->value, t->bytes);
    }
    return STANDIN_DONE;
}

/* Of the behaviours that CUDA allows for pageable memory, this takes the least convenient: a source
 * is read at once, whatever the stream has yet to write to it, and a destination blocks. */
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    STANDIN_ENTER();
    if (!bytes) return cudaSuccess;
    const enum cudaMemoryType to = standin_memory_type(dst);
    const enum cudaMemoryType from = standin_memory_type(src);
    const int direction = (from == cudaMemoryTypeDevice) * 2 + (to == cudaMemoryTypeDevice);
    if (!dst || !src || (kind != cudaMemcpyDefault && (int)kind != direction)) {
        return standin_result(cudaErrorInvalidValue);
    }
    if (to != cudaMemoryTypeUnregistered) standin_require_reachable(dst, bytes, "a copy's result");
    if (from != cudaMemoryTypeUnregistered)
        standin_require_reachable(src, bytes, "a copy's source");
    if ((uintptr_t)dst - (uintptr_t)src < bytes || (uintptr_t)src - (uintptr_t)dst < bytes) {
        standin_violation("a copy overlaps itself");
    }

    const bool staged = from == cudaMemoryTypeUnregistered;
    transfer *t = standin_new(sizeof *t + (staged ? bytes : 0));
    *t = (transfer){.dst = dst, .src = staged ? t->staged : src, .bytes = bytes};
    if (staged) memcpy(t->staged, src, bytes);
    standin_enqueue(stream, run_transfer, t);
    if (to == cudaMemoryTypeUnregistered || direction == cudaMemcpyHostToHost)
        standin_drain(stream);
    return cudaSuccess;
}

/* Only a copy to the host, or from pinned memory, is sure to have finished on return. */
cudaError_t cudaMemcpy(void *dst, const void *src, size_t bytes, enum cudaMemcpyKind kind) {
    STANDIN_ENTER();
    if (standin_memory_type(src) == cudaMemoryTypeUnregistered) standin_drain(NULL);
    const cudaError_t error = cudaMemcpyAsync(dst, src, bytes, kind, NULL);
    if (standin_memory_type(dst) == cudaMemoryTypeHost ||
        standin_memory_type(src) == cudaMemoryTypeHost) {
        standin_drain(NULL);
    }
    return error;
}

cudaError_t cudaMemsetAsync(void *dst, int value, size_t bytes, cudaStream_t stream) {
    STANDIN_ENTER();
    if (!bytes) return cudaSuccess;
    standin_require_reachable(dst, bytes, "cudaMemset");
    transfer *t = standin_new(sizeof *t);
    *t = (transfer){.dst = dst, .bytes = bytes, .value = value};
    standin_enqueue(stream, run_transfer, t);
    return cudaSuccess;
}

cudaError_t cudaMemset(void *dst, int value, size_t bytes) {
    return cudaMemsetAsync(dst, value, bytes, NULL);
}
