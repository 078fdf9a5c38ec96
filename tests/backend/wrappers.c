#include "tests/backend/wrappers.h"

#include <dnnl.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>

/* A context that has failed keeps its communicators, since freeing them could block. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#define IGNORING_LEAKS(statement)                                                                  \
    __lsan_disable();                                                                              \
    statement;                                                                                     \
    __lsan_enable()
#else
#define IGNORING_LEAKS(statement) statement
#endif

surroundings faked;

static bool allocation_fails(void) {
    return ++faked.allocations == faked.failing_allocation;
}

#define WRAP(type, name, parameters)                                                               \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
WRAP(void *, calloc, (size_t count, size_t bytes)) {
    return allocation_fails() ? NULL : __real_calloc(count, bytes);
}

WRAP(int, posix_memalign, (void **out, size_t alignment, size_t bytes)) {
    return allocation_fails() ? ENOMEM : __real_posix_memalign(out, alignment, bytes);
}

WRAP(void *, mmap, (void *at, size_t bytes, int access, int flags, int file, off_t offset)) {
    if (flags & MAP_SHARED ? faked.no_shared_mapping : allocation_fails()) return MAP_FAILED;
    return __real_mmap(at, bytes, access, flags, file, offset);
}

WRAP(int, posix_fallocate, (int file, off_t offset, off_t bytes)) {
    return faked.no_shared_pages ? ENOSPC : __real_posix_fallocate(file, offset, bytes);
}

/* Their names where a dependency turns on 64-bit file offsets. */
WRAP(void *, mmap64, (void *at, size_t bytes, int access, int flags, int file, off_t offset)) {
    return __wrap_mmap(at, bytes, access, flags, file, offset);
}

WRAP(int, posix_fallocate64, (int file, off_t offset, off_t bytes)) {
    return __wrap_posix_fallocate(file, offset, bytes);
}

WRAP(ssize_t, process_vm_readv,
     (pid_t pid, const struct iovec *local, unsigned long local_count, const struct iovec *remote,
      unsigned long remote_count, unsigned long flags)) {
    faked.peer_reads++;
    errno = EPERM;
    if (faked.no_reading_peers) return -1;
    return __real_process_vm_readv(pid, local, local_count, remote, remote_count, flags);
}

WRAP(int, pthread_create,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument)) {
    return allocation_fails() ? EAGAIN : __real_pthread_create(thread, attributes, run, argument);
}

WRAP(int, MPI_Comm_split_type, (MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *out)) {
    if (faked.two_hosts) return MPI_Comm_split(comm, test_rank() % 2, key, out);
    return __real_MPI_Comm_split_type(comm, type, key, info, out);
}

WRAP(int, MPI_Comm_dup, (MPI_Comm comm, MPI_Comm *out)) {
    IGNORING_LEAKS(const int code = __real_MPI_Comm_dup(comm, out));
    return code;
}

WRAP(int, MPI_Query_thread, (int *level)) {
    *level = MPI_THREAD_FUNNELED;
    return faked.no_mpi_threads ? MPI_SUCCESS : __real_MPI_Query_thread(level);
}

WRAP(int, MPI_Isend,
     (const void *data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
      MPI_Request *request)) {
    faked.mpi_sends++;
    return __real_MPI_Isend(data, count, type, peer, tag, comm, request);
}

WRAP(dnnl_status_t, dnnl_primitive_create,
     (dnnl_primitive_t * out, const_dnnl_primitive_desc_t kernel)) {
    faked.onednn_primitives++;
    return __real_dnnl_primitive_create(out, kernel);
}

WRAP(dnnl_status_t, dnnl_primitive_execute,
     (const_dnnl_primitive_t primitive, dnnl_stream_t stream, int count,
      const dnnl_exec_arg_t *args)) {
    faked.onednn_runs++;
    if (faked.onednn_does_nothing) return dnnl_success;
    return __real_dnnl_primitive_execute(primitive, stream, count, args);
}
// NOLINTEND(bugprone-reserved-identifier)

int reset_surroundings(void **state) {
    faked = (surroundings){0};
    unsetenv("TESSERA_SHM");
    unsetenv("TESSERA_GEMM");
    unsetenv("TESSERA_STREAMS");
    unsetenv("TESSERA_CHECK");
    return 0;
}

int end_test(void **state) {
    reset_surroundings(state);
    return test_teardown(state);
}

tess_context *new_context(tess_context_opts opts) {
    opts.struct_size = sizeof opts;
    tess_context *context;
    ALL_OK(tess_context_create(&opts, &context));
    return context;
}

void check_all_reduce(tess_context *context, tess_stream *stream) {
    int64_t sum = test_rank() + 1;
    EXPECT_OK(tess_group_all_reduce(tess_context_group(context), stream, &sum, &sum, 1, TESS_I64,
                                    TESS_SUM));
    EXPECT_OK(tess_stream_sync(stream));
    EXPECT(sum == test_size() * (test_size() + 1) / 2);
}

void sleep_milliseconds(int milliseconds) {
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000L}, NULL);
}
