/* The context's record of the memory that it has handed out. */
#include "dtensor/runtime/parts.h"

#include <search.h>
#include <stdlib.h>

typedef struct allocation {
    void *pointer;
    size_t bytes;
    tess_memory memory;
} allocation;

static int by_address(const void *a, const void *b) {
    const uintptr_t x = (uintptr_t)((const allocation *)a)->pointer;
    const uintptr_t y = (uintptr_t)((const allocation *)b)->pointer;
    return (x > y) - (x < y);
}

static void count_bytes(tess_stats *stats, tess_memory memory, int64_t change) {
    const bool device = memory == TESS_MEMORY_DEVICE;
    int64_t *held = device ? &stats->device_bytes : &stats->host_bytes;
    int64_t *peak = device ? &stats->device_peak_bytes : &stats->host_peak_bytes;
    *held += change;
    *peak = tess_max(*peak, *held);
}

static bool is_callers(const tess_context *context, const allocation *b) {
    return b->memory == TESS_MEMORY_DEVICE && context->opts.allocator.alloc;
}

static tess_status obtain(tess_context *context, allocation *b) {
    if (!is_callers(context, b)) {
        return context->backend->memory->alloc(context, b->memory, b->bytes, &b->pointer);
    }
    b->pointer = context->opts.allocator.alloc(context->opts.allocator.user, b->bytes);
    if (b->pointer) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY, "the program's allocator refused %zu bytes", b->bytes);
}

static void give_back(tess_context *context, const allocation *b) {
    if (is_callers(context, b)) {
        context->opts.allocator.free(context->opts.allocator.user, b->pointer, b->bytes);
    } else {
        context->backend->memory->free(context, b->memory, b->pointer, b->bytes);
    }
}

tess_status tess_memory_alloc(tess_context *context, tess_memory memory, size_t bytes, void **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(context);
    if ((uint32_t)memory > TESS_MEMORY_PINNED) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is not a kind of memory", (int)memory);
    }
    if (bytes > PTRDIFF_MAX) return TESS_FAIL(TESS_ERR_MEMORY, "cannot allocate %zu bytes", bytes);
    if (bytes == 0) return TESS_OK;
    allocation *b;
    TESS_TRY(TESS_NEW(b, 1));
    *b = (allocation){.bytes = bytes, .memory = memory};
    tess_status status = obtain(context, b);
    if (status == TESS_OK && !tsearch(b, &context->allocations, by_address)) {
        give_back(context, b);
        status = TESS_FAIL(TESS_ERR_MEMORY, "out of host memory for the record of an allocation");
    }
    if (status != TESS_OK) {
        free(b);
        return status;
    }
    count_bytes(&context->stats, memory, (int64_t)bytes);
    context->stats.allocations++;
    *out = b->pointer;
    return TESS_OK;
}

static void drop(tess_context *context, allocation *b) {
    tdelete(b, &context->allocations, by_address);
    count_bytes(&context->stats, b->memory, -(int64_t)b->bytes);
    give_back(context, b);
    free(b);
}

void tess_memory_free(tess_context *context, void *pointer) {
    if (!context || !pointer) return;
    const allocation key = {.pointer = pointer};
    allocation **found = tfind(&key, &context->allocations, by_address);
    if (!found) return;
    /* Clean-up paths come here with a message that must survive. A failed context's streams may
     * still be running, so its memory stays until they are destroyed with it. */
    tess_failure message;
    tess_failure_capture(&message, TESS_ERR_STATE);
    if (tess_context_sync(context) == TESS_OK) drop(context, *found);
    tess_failure_raise(&message);
}

void tess_memory_free_all(tess_context *context) {
    /* A tsearch node, the root included, starts with a pointer to its item. */
    while (context->allocations) drop(context, *(allocation **)context->allocations);
}
