/* The context (one rank's view of the job and its device), memory, streams and events. */
#ifndef TESSERA_CONTEXT_H
#define TESSERA_CONTEXT_H

#include <tessera/base.h>

TESS_BEGIN_DECLS

typedef struct tess_context tess_context;
typedef struct tess_stream tess_stream;
typedef struct tess_event tess_event;

typedef enum tess_device {
    TESS_DEVICE_CPU = 0, /* oneDNN; shared memory within a host and MPI between hosts */
    TESS_DEVICE_CUDA = 1 /* cuBLAS and NCCL; one GPU per rank */
} tess_device;

/* How the CPU back end runs streams. Results are bit-equal in every mode. */
typedef enum tess_stream_mode {
    TESS_STREAMS_AUTO = 0,    /* inline, but communication gets threads when the job spans hosts */
    TESS_STREAMS_INLINE = 1,  /* work runs inside the call that enqueues it */
    TESS_STREAMS_THREADS = 2, /* a thread per stream */
    TESS_STREAMS_DELAYED = 3  /* for checking: threads, seeded random delays and poisoned released
                                 buffers, so that a missing event wait gives a wrong number */
} tess_stream_mode;

/* The caller's allocator for device memory. `alloc` returns 256-byte aligned memory or NULL. */
typedef struct tess_allocator {
    void *(*alloc)(void *user, size_t bytes);
    void (*free)(void *user, void *pointer, size_t bytes);
    void *user;
} tess_allocator;

/* A field left at zero takes the environment variable named beside it, if that is set. */
typedef struct tess_context_opts {
    size_t struct_size;
    tess_device device;
    int32_t gpu; /* 1 + the CUDA device; default: the rank's number on its host, modulo GPUs */
    int32_t
        threads;   /* TESSERA_THREADS: CPU threads of this rank; default: its share of the cores */
    int32_t check; /* TESSERA_CHECK: compare each collective across its ranks before it runs */
    double timeout_seconds;       /* TESSERA_TIMEOUT: the longest wait for a peer; default 600 */
    tess_stream_mode stream_mode; /* TESSERA_STREAMS: auto, inline, threads or delayed */
    uint32_t delay_seed;          /* TESSERA_DELAY_SEED: seeds the delayed mode */
    const char *delay_stream;     /* TESSERA_DELAY_STREAM: hold back the stream of this name most */
    const char *trace_path;       /* TESSERA_TRACE: a Perfetto trace, written at destruction */
    tess_allocator allocator;     /* default: the back end's */
} tess_context_opts;
#define TESS_CONTEXT_OPTS(...) TESS_SIZED(tess_context_opts, __VA_ARGS__)

/* Joins the job. Collective over all launched ranks; without a launcher the job is this process.
 * Starts MPI unless the program has. See interop_mpi.h to use a communicator of your own. If the
 * options are refused, as CUDA is without a GPU, all ranks may call again with others. */
TESS_API tess_status tess_context_create(const tess_context_opts *opts, tess_context **out);

/* Waits for all streams, then frees communicators, and memory that is still allocated. Release
 * everything else made from the context first. Collective over the context, unless it has failed.
 * The last context ends MPI if Tessera started it. Returns the context's failure, if any. */
TESS_API tess_status tess_context_destroy(tess_context **context);

/* Ends every process of the job with `exit_code`. For a failure that other ranks cannot know of. */
TESS_API __attribute__((noreturn)) void tess_context_abort(tess_context *context, int exit_code);

/* TESS_OK, or the failure of enqueued work or of the transport that made the context unusable. */
TESS_API tess_status tess_context_status(tess_context *context);

/* This process's rank in the context, from 0. */
TESS_API int32_t tess_context_rank(const tess_context *context);

/* The number of ranks in the context. */
TESS_API int32_t tess_context_size(const tess_context *context);

/* The back end that the context runs on. */
TESS_API tess_device tess_context_device(const tess_context *context);

/* How many threads this rank's CPU kernels should use. */
TESS_API int32_t tess_context_threads(const tess_context *context);

/* One line on the device and the code paths chosen for it. */
TESS_API const char *tess_context_describe(const tess_context *context);

/* The stream on which the program computes, and on which results of library calls are ready. */
TESS_API tess_stream *tess_context_stream(tess_context *context);

/* Waits until every stream of the context is idle. */
TESS_API tess_status tess_context_sync(tess_context *context);

/* Counters of one rank since its context was created. */
typedef struct tess_stats {
    size_t struct_size;
    int64_t device_bytes; /* held now through tess_memory_alloc, which the library uses too */
    int64_t device_peak_bytes;
    int64_t host_bytes; /* the same for host and pinned memory */
    int64_t host_peak_bytes;
    int64_t allocations;
    int64_t collectives;
    double exposed_seconds; /* finished time that the compute stream lost to communication */
} tess_stats;
#define TESS_STATS TESS_SIZED(tess_stats, )

/* Fills `stats`, which was initialised with TESS_STATS. Does not wait for the device. */
TESS_API void tess_context_stats(tess_context *context, tess_stats *stats);

/* Restarts both peaks from the bytes held now. */
TESS_API void tess_context_reset_peaks(tess_context *context);

/* Allocates uninitialised memory aligned to 256 bytes; 0 bytes give NULL. May wait for the device,
 * so allocate before the training loop. */
TESS_API tess_status tess_memory_alloc(tess_context *context, tess_memory memory, size_t bytes,
                                       void **out);

/* Fails with MEMORY unless every host, within its cgroup and ulimit, has room for what its ranks
 * are about to allocate, so that a job is refused instead of killed. Device memory counts only on
 * the CPU back end, as a GPU refuses by itself. Collective. */
TESS_API tess_status tess_memory_check(tess_context *context, int64_t device_bytes,
                                       int64_t host_bytes);

/* Frees what tess_memory_alloc gave, after waiting for all enqueued work. Accepts NULL. */
TESS_API void tess_memory_free(tess_context *context, void *pointer);

typedef enum tess_stream_role {
    TESS_STREAM_COMPUTE = 0,
    TESS_STREAM_COMMUNICATION = 1 /* higher priority on a GPU; a thread between hosts on the CPU */
} tess_stream_role;

/* Makes an in-order queue of work. Streams are ordered against each other only by events. */
TESS_API tess_status tess_stream_create(tess_context *context, const char *name,
                                        tess_stream_role role, tess_stream **out);

/* Waits for the stream's work, then frees it. */
TESS_API void tess_stream_release(tess_stream **stream);

/* The context that the stream belongs to. */
TESS_API tess_context *tess_stream_context(const tess_stream *stream);

/* The cudaStream_t, to launch kernels on; NULL on the CPU back end. */
TESS_API void *tess_stream_native(const tess_stream *stream);

/* Runs `function` on the host in stream order, with a copy of the `args_bytes` at `args`. This is
 * how a program runs its own CPU kernels. The function may run on another thread; it must not use
 * the context or call CUDA. A failure that it returns fails the context. */
typedef tess_status (*tess_host_function)(const void *args);
TESS_API tess_status tess_stream_enqueue(tess_stream *stream, tess_host_function function,
                                         const void *args, size_t args_bytes);

/* Waits until the work enqueued so far has finished. */
TESS_API tess_status tess_stream_sync(tess_stream *stream);

/* Opens a named range, "<phase> <subject>", around the work enqueued until the matching end. Ranges
 * nest, and appear in traces, in NVTX and in errors about collectives. `subject` may be NULL; both
 * strings must live until the range ends. */
TESS_API void tess_stream_range_begin(tess_stream *stream, const char *phase, const char *subject);

/* Closes the stream's innermost range. */
TESS_API void tess_stream_range_end(tess_stream *stream);

/* Makes an event. One that was never recorded counts as reached. */
TESS_API tess_status tess_event_create(tess_context *context, tess_event **out);

/* Frees the event. Records and waits that are already enqueued still take effect. */
TESS_API void tess_event_release(tess_event **event);

/* Points the event at the end of the work now in `stream`. Earlier waits keep their own point. */
TESS_API tess_status tess_event_record(tess_event *event, tess_stream *stream);

/* Makes later work in `stream` wait for the event's latest record. */
TESS_API tess_status tess_stream_wait(tess_stream *stream, tess_event *event);

/* Tells, without waiting, whether the event's latest record has been reached. */
TESS_API tess_status tess_event_query(tess_event *event, bool *reached);

/* Waits on the host for the event's latest record. */
TESS_API tess_status tess_event_sync(tess_event *event);

typedef enum tess_cpu_isa {
    TESS_ISA_BASELINE = 0,
    TESS_ISA_AVX2 = 1,  /* x86-64-v3 */
    TESS_ISA_AVX512 = 2 /* x86-64-v4 */
} tess_cpu_isa;

/* The widest vector code that this CPU runs, capped by TESSERA_ISA (baseline, avx2 or avx512). */
TESS_API tess_cpu_isa tess_cpu_best_isa(void);

TESS_END_DECLS
#endif
