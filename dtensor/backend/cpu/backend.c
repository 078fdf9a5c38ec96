/* The CPU back end's table, its start-up and its memory. */
#include "dtensor/backend/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ALIGNMENT_BYTES 256
#define HUGE_PAGE_BYTES ((size_t)2 << 20)

static bool is_mapped(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    return bytes > (size_t)1 << 30; /* the sanitizer guards only the heap */
#else
    return bytes >= HUGE_PAGE_BYTES;
#endif
}

/* The start is aligned to a huge page and the end is not, so the tail gets small pages and a buffer
 * is never more resident than its size. */
static void *map_pages(size_t bytes) {
    const size_t length = (size_t)tess_round_up((int64_t)bytes, sysconf(_SC_PAGESIZE));
    char *base = mmap(NULL, length + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return NULL;
    const size_t lead = -(uintptr_t)base % HUGE_PAGE_BYTES;
    if (lead) munmap(base, lead);
    munmap(base + lead + length, HUGE_PAGE_BYTES - lead);
    madvise(base + lead, length, MADV_HUGEPAGE);
    return base + lead;
}

tess_status tess_cpu_pages_alloc(size_t bytes, void **out) {
    *out = NULL;
    if (!is_mapped(bytes)) {
        if (posix_memalign(out, ALIGNMENT_BYTES, bytes) != 0) *out = NULL;
    } else if (bytes < INT64_MAX / 2) {
        *out = map_pages(bytes);
    }
    if (!*out) return TESS_FAIL(TESS_ERR_MEMORY, "out of host memory allocating %zu bytes", bytes);
    return TESS_OK;
}

void tess_cpu_pages_free(void *pointer, size_t bytes) {
    if (pointer && is_mapped(bytes)) {
        munmap(pointer, bytes);
    } else {
        free(pointer);
    }
}

static tess_status memory_alloc(tess_context *context, tess_memory memory, size_t bytes,
                                void **out) {
    (void)memory;
    TESS_TRY(tess_cpu_pages_alloc(bytes, out));
    /* Fresh pages are zero, which would hide a read of memory that nothing has written yet. */
    if (context->opts.stream_mode == TESS_STREAMS_DELAYED) memset(*out, 0xFF, bytes);
    return TESS_OK;
}

static void memory_free(tess_context *context, tess_memory memory, void *pointer, size_t bytes) {
    (void)context;
    (void)memory;
    tess_cpu_pages_free(pointer, bytes);
}

static tess_status memory_copy(tess_stream *stream, void *dst, const void *src, size_t bytes) {
    const tess_cast_args args = {.dst = dst,
                                 .src = src,
                                 .dst_dtype = TESS_U8,
                                 .src_dtype = TESS_U8,
                                 .numel = (int64_t)bytes,
                                 .scale = 1};
    return tess_cpu_kernels.cast(stream, &args);
}

static tess_status choose_mode(const tess_context *context, tess_stream_mode *mode) {
    const bool threads_allowed = context->control.size == 1 || context->mpi_threads;
    *mode = context->opts.stream_mode;
    if (*mode == TESS_STREAMS_AUTO && (context->host_count <= 1 || !threads_allowed)) {
        *mode = TESS_STREAMS_INLINE;
    }
    if (*mode == TESS_STREAMS_INLINE || threads_allowed) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "streams with threads need MPI_THREAD_MULTIPLE, which MPI was not started "
                     "with; use MPI_Init_thread, or the auto or inline stream mode");
}

static tess_status choose_sharing(const tess_context *context, tess_sharing *sharing) {
    static const char *const names[] = {"0", "window", "direct"};
    const char *setting = getenv("TESSERA_SHM");
    if (!setting || !*setting || strcmp(setting, "1") == 0) {
        *sharing = context->oversubscribed ? TESS_SHARING_WINDOW : TESS_SHARING_DIRECT;
        return TESS_OK;
    }
    for (*sharing = TESS_SHARING_NONE; *sharing <= TESS_SHARING_DIRECT; ++*sharing) {
        if (strcmp(setting, names[*sharing]) == 0) return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_ARGUMENT, "TESSERA_SHM is '%s', not 0, 1, window or direct", setting);
}

static tess_status cpu_open(tess_context *context) {
    static const char *const isas[] = {"baseline", "avx2", "avx512"};
    static const char *const modes[] = {"threads for communication", "inline", "threads",
                                        "delayed"};
    tess_stream_mode mode;
    TESS_TRY(choose_mode(context, &mode));
    tess_sharing sharing;
    TESS_TRY(choose_sharing(context, &sharing));
    tess_gemm_paths gemm_paths;
    TESS_TRY(tess_gemm_choose_paths(&gemm_paths));
    tess_cpu *cpu;
    TESS_TRY(TESS_NEW(cpu, 1));
    cpu->mode = mode;
    cpu->sharing = sharing;
    cpu->gemm_paths = gemm_paths;
    context->impl = cpu;

    const int32_t threads = context->opts.threads;
    snprintf(context->description, sizeof context->description,
             "CPU: %s, %d thread%s; GEMM: %s; streams: %s", isas[tess_cpu_best_isa()], threads,
             threads == 1 ? "" : "s", cpu->gemm_paths.description, modes[mode]);
    return TESS_OK;
}

static void cpu_close(tess_context *context) {
    tess_cpu *cpu = context->impl;
    tess_queue_pool_free(&cpu->queues);
    free(cpu);
    context->impl = NULL;
}

void tess_cpu_add_exposed(tess_context *context, double start_seconds) {
    tess_cpu *cpu = context->impl;
    const int64_t nanoseconds = (int64_t)((tess_clock_seconds() - start_seconds) * 1e9);
    atomic_fetch_add_explicit(&cpu->exposed_nanoseconds, nanoseconds, memory_order_relaxed);
}

static double exposed_seconds(tess_context *context) {
    tess_cpu *cpu = context->impl;
    return 1e-9 * (double)atomic_load_explicit(&cpu->exposed_nanoseconds, memory_order_relaxed);
}

static const tess_memory_ops memory_ops = {
    .alloc = memory_alloc, .free = memory_free, .copy = memory_copy};

const tess_backend tess_cpu_backend = {
    .open = cpu_open,
    .close = cpu_close,
    .exposed_seconds = exposed_seconds,
    .memory = &memory_ops,
    .streams = &tess_cpu_streams,
    .groups = &tess_cpu_groups,
    .kernels = &tess_cpu_kernels,
};
