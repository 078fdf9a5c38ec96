/* The life of a context, and its one lasting failure. */
#include "dtensor/runtime/parts.h"

#include <stdlib.h>
#include <tessera/interop_mpi.h>

#define DEFAULT_TIMEOUT_SECONDS 600
#define STAGE_BYTES ((int64_t)64 << 20)

static const char *const creating = "creating the context";

tess_status tess_context_fail(tess_context *context, tess_status status) {
    pthread_mutex_lock(&context->failure_lock);
    if (status != TESS_OK && !tess_context_failed(context)) {
        tess_failure_capture(&context->failure, status);
        if (context->control.size > 1) context->failure.rank = context->control.rank;
        atomic_store_explicit(&context->failed, true, memory_order_release);
    }
    pthread_mutex_unlock(&context->failure_lock);
    return tess_context_status(context);
}

tess_status tess_context_status(tess_context *context) {
    return tess_context_failed(context) ? tess_failure_raise(&context->failure) : TESS_OK;
}

/* Makes a context that can do nothing yet but agree with its peers. */
static tess_status join(tess_context *context, MPI_Comm comm) {
    *context = (tess_context){.opts.timeout_seconds = DEFAULT_TIMEOUT_SECONDS,
                              .control = {context, 0, 1},
                              .mpi_threads = true,
                              .stage_bytes = STAGE_BYTES,
                              .roll.lock = PTHREAD_MUTEX_INITIALIZER,
                              .failure_lock = PTHREAD_MUTEX_INITIALIZER};
    tess_control *control = &context->control;
    if (comm == MPI_COMM_NULL) return TESS_OK;
    MPI_Comm_rank(comm, &control->rank);
    MPI_Comm_size(comm, &control->size);
    if (control->size == 1) return TESS_OK;
    int level;
    MPI_Query_thread(&level);
    context->mpi_threads = level == MPI_THREAD_MULTIPLE;
    tess_error_set_rank(control->rank);
    MPI_Comm own;
    return tess_control_connect(control, MPI_Comm_dup(comm, &own), &own, creating);
}

static tess_status open_backend(tess_context *context) {
    const tess_backend *backend = &tess_cpu_backend;
    if (context->opts.device == TESS_DEVICE_CUDA) TESS_TRY(tess_cuda_backend(&backend));
    context->backend = backend;
    const tess_status status = backend->open(context);
    if (status != TESS_OK) context->backend = NULL;
    TESS_TRY(status);
    return tess_stream_create(context, "compute", TESS_STREAM_COMPUTE, &context->compute);
}

static tess_status start(tess_context *context, const tess_context_opts *opts) {
    tess_status loaded = tess_settings_load(context, opts);
    if (loaded == TESS_OK) loaded = TESS_NEW(context->roll.members, context->control.size);
    const tess_context_opts *set = &context->opts;
    const int64_t shared[] = {set->device, set->check, set->trace_path != NULL};
    TESS_TRY(tess_control_agree(&context->control, loaded,
                                tess_digest_bytes(0, shared, sizeof shared),
                                "creating the context (device, check and trace settings)"));
    TESS_TRY(tess_topology_discover(context));
    TESS_TRY(tess_control_agree(&context->control, open_backend(context), 0, creating));
    TESS_TRY(tess_group_create_world(context));
    return set->trace_path ? tess_trace_open(context) : TESS_OK;
}

/* Frees whatever a started, or partly started, context holds. */
static void stop(tess_context *context, bool was_created) {
    if (context->backend) {
        while (context->streams) tess_stream_free(context->streams);
        tess_group_free_all(context);
        tess_memory_free_all(context);
        context->backend->close(context);
    }
    tess_control_free(&context->control);
    tess_launch_leave(context, was_created);
    free(context->batch);
    free(context->hosts);
    free(context->roll.members);
    free(context->delay_stream);
    free(context->trace_path);
}

static tess_status create(MPI_Comm comm, bool holds_mpi, const tess_context_opts *opts,
                          tess_context **out) {
    /* A rank with no memory for its context must still tell the others. */
    tess_context spare, *allocated = NULL;
    const tess_status made = TESS_NEW(allocated, 1);
    tess_context *context = allocated ? allocated : &spare;
    tess_status status = join(context, comm);
    context->holds_mpi = holds_mpi;
    if (status == TESS_OK) status = tess_control_agree(&context->control, made, 0, creating);
    if (status == TESS_OK) status = start(context, opts);
    if (status == TESS_OK) {
        *out = allocated;
        return TESS_OK;
    }
    tess_failure failure;
    tess_failure_capture(&failure, status);
    stop(context, false);
    free(allocated);
    return tess_failure_raise(&failure);
}

tess_status tess_context_create(const tess_context_opts *opts, tess_context **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    MPI_Comm comm;
    bool held;
    TESS_TRY(tess_launch_join(&comm, &held));
    return create(comm, held, opts, out);
}

tess_status tess_context_create_on_comm(MPI_Comm comm, const tess_context_opts *opts,
                                        tess_context **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    int started = 0, ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (!started || ended) return TESS_FAIL(TESS_ERR_STATE, "MPI is not running");
    if (comm == MPI_COMM_NULL) return TESS_FAIL(TESS_ERR_ARGUMENT, "the communicator is null");
    return create(comm, false, opts, out);
}

tess_status tess_context_destroy(tess_context **handle) {
    if (!handle || !*handle) return TESS_OK;
    tess_context *context = *handle;
    *handle = NULL;
    if (context->extension.release) context->extension.release(context->extension.data);
    if (context->journal.release) context->journal.release(context->journal.data);
    tess_status status = tess_context_fail(context, tess_context_sync(context));
    /* Freeing communicators blocks, so first meet under the time-out. Ranks that are elsewhere
     * would never come to free them. */
    status = tess_control_agree(&context->control, status, 0, "destroying the context");
    tess_context_fail(context, status);
    const tess_status traced = tess_trace_close(context);
    tess_failure failure;
    tess_failure_capture(&failure, traced);
    stop(context, true); /* which can fail too, waiting for the other ranks to close a group */
    if (tess_context_failed(context)) failure = context->failure;
    free(context);
    return tess_failure_raise(&failure);
}

void tess_context_abort(tess_context *context, int exit_code) {
    if (context && context->control.connected)
        MPI_Abort(tess_control_comm(&context->control), exit_code);
    _Exit(exit_code);
}

int32_t tess_context_rank(const tess_context *context) {
    return context->control.rank;
}

int32_t tess_context_size(const tess_context *context) {
    return context->control.size;
}

tess_device tess_context_device(const tess_context *context) {
    return context->opts.device;
}

int32_t tess_context_threads(const tess_context *context) {
    return context->opts.threads;
}

const char *tess_context_describe(const tess_context *context) {
    return context->description;
}

tess_stream *tess_context_stream(tess_context *context) {
    return context->compute;
}

tess_status tess_context_sync(tess_context *context) {
    TESS_REQUIRE(context);
    for (tess_stream *stream = context->streams; stream; stream = stream->next) {
        TESS_TRY(tess_stream_sync(stream));
    }
    return tess_context_status(context);
}

void tess_context_stats(tess_context *context, tess_stats *stats) {
    context->stats.exposed_seconds = context->backend->exposed_seconds(context);
    tess_opts_export(stats, &context->stats, sizeof context->stats);
}

void tess_context_reset_peaks(tess_context *context) {
    context->stats.device_peak_bytes = context->stats.device_bytes;
    context->stats.host_peak_bytes = context->stats.host_bytes;
}

bool tess_context_failed(const tess_context *context) {
    return atomic_load_explicit(&context->failed, memory_order_acquire);
}

const tess_context_opts *tess_context_options(const tess_context *context) {
    return &context->opts;
}

bool tess_context_allows_threads(const tess_context *context) {
    return context->mpi_threads;
}

tess_attachment *tess_context_journal(tess_context *context) {
    return &context->journal;
}

struct tess_optim **tess_context_stepped(tess_context *context) {
    return &context->stepped;
}

tess_attachment *tess_context_extension(tess_context *context) {
    return &context->extension;
}
