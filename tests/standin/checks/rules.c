/* The stand-in's own rules. It is evidence only so far as it notices what a GPU would, so each
 * scenario here does one right or wrong thing, in a process of its own. */
#include "tests/standin/checks/kernels.h"
#include "tests/support/offline.h"

#include <cublas_v2.h>
#include <math.h>
#include <signal.h>
#include <standin.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) check((condition), #condition)

static void check(bool holds, const char *text) {
    if (holds) return;
    fprintf(stderr, "not true: %s\n", text);
    _exit(1);
}

static void *device_copy(const void *host, size_t bytes) {
    void *device = NULL;
    CHECK(cudaMalloc(&device, bytes) == cudaSuccess);
    if (host) CHECK(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice) == cudaSuccess);
    return device;
}

static void *device_memory(size_t bytes) {
    return device_copy(NULL, bytes);
}

static const void *download(const void *device, size_t bytes, cudaStream_t stream) {
    static float host[1024];
    CHECK(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream) == cudaSuccess);
    return host;
}

static cudaStream_t new_stream(void) {
    cudaStream_t stream = NULL;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    return stream;
}

/* The runtime. */

static void host_reads_device_memory(void) {
    CHECK(*(volatile float *)device_memory(4) != 0);
}

static void host_reads_device_memory_without_keys(void) {
    setenv("STANDIN_KEYS", "0", 1);
    const float *device = device_copy(&(float){1}, 4);
    CHECK(*(const float *)download(device, 4, NULL) == 1);
    CHECK(*(const volatile float *)device == 1);
}

static void clear_int(void *pointer) {
    *(volatile int *)pointer = 0;
}

static void host_function_writes_device_memory(void) {
    cudaLaunchHostFunc(NULL, clear_int, device_memory(4));
    cudaDeviceSynchronize();
}

static void synchronize(void *unused) {
    cudaDeviceSynchronize();
}

static void host_function_calls_cuda(void) {
    cudaLaunchHostFunc(NULL, synchronize, NULL);
    cudaDeviceSynchronize();
}

static void copy_passes_the_end(void) {
    download(device_memory(8), 12, NULL);
}

static void freed_memory_is_used(void) {
    void *device = device_memory(8);
    cudaFree(device);
    cudaMemset(device, 0, 8);
}

static void only_an_event_orders_streams(void) {
    standin_set_lazy(true);
    cudaStream_t writer = new_stream();
    cudaStream_t reader = new_stream();
    cudaEvent_t written = NULL;
    float *value = device_memory(4);
    cudaEventCreate(&written);
    bool stale = false;
    /* An idle device gets round to all work in the end, so a descheduled host may try again. */
    for (int attempt = 0; attempt < 20 && !stale; attempt++) {
        cudaMemsetAsync(value, 0xFF, 4, writer);
        cudaStreamSynchronize(writer);
        cudaMemsetAsync(value, 0, 4, writer);
        cudaEventRecord(written, writer);
        stale = isnan(*(const float *)download(value, 4, reader));
    }
    CHECK(stale);
    cudaStreamWaitEvent(reader, written, 0);
    CHECK(*(const float *)download(value, 4, reader) == 0);
}

static void unasked_work_runs_in_the_end(void) {
    static volatile int pending = 1;
    cudaLaunchHostFunc(new_stream(), clear_int, (void *)&pending);
    while (pending) usleep(1000);
}

static void only_pinned_sources_are_read_late(void) {
    cudaStream_t stream = new_stream();
    int *device = device_memory(8);
    int *pinned = NULL;
    static int pageable = 7;
    cudaMallocHost((void **)&pinned, 4);
    *pinned = 7;
    cudaLaunchHostFunc(stream, clear_int, pinned);
    cudaMemcpyAsync(device, pinned, 4, cudaMemcpyHostToDevice, stream);
    cudaMemcpyAsync(device + 1, &pageable, 4, cudaMemcpyHostToDevice, stream);
    pageable = 0;
    CHECK(standin_count().host_waits == 0);
    const int *found = download(device, 8, stream);
    CHECK(found[0] == 0 && found[1] == 7 && standin_count().host_waits == 1);
}

/* The kernel harness. */

static void every_thread_runs(void) {
    int *out = device_memory(NUMBERED_THREADS * sizeof *out);
    launch_numbering(out, 5);
    const int *found = download(out, NUMBERED_THREADS * sizeof *out, NULL);
    for (int i = 0; i < NUMBERED_THREADS; i++) CHECK(found[i] == i);
    launch_numbering(out, 100);
    CHECK(cudaGetLastError() == cudaErrorInvalidConfiguration);
}

static void a_missing_barrier_shows(void) {
    int *out = device_memory(128 * sizeof *out);
    for (int run = 0; run < 4; run++) {
        const bool with_barrier = run < 2;
        launch_reversal(out, with_barrier);
        const int *found = download(out, 128 * sizeof *out, NULL);
        int right = 0;
        for (int i = 0; i < 128; i++) right += found[i] == 127 - i;
        CHECK(right == (with_barrier ? 128 : 64));
    }
}

static void warps_exchange_values(void) {
    int *out = device_memory(64 * 5 * sizeof *out);
    launch_warp_operations(out);
    const int *found = download(out, 64 * 5 * sizeof *out, NULL);
    for (int i = 0; i < 64; i++, found += 5) {
        const int upper = i % 32 == 16 ? i : i - 1;
        CHECK(found[0] == (i ^ 5));
        CHECK(found[1] == (i % 8 < 5 ? i + 3 : i));
        CHECK(found[2] == (i % 32 < 16 ? i / 32 * 32 + 2 : upper));
        CHECK(found[3] == 1 << i / 32 && found[4] == 22);
    }
}

static void a_warp_diverges_at_a_barrier(void) {
    launch_shuffle_against_barrier();
    cudaDeviceSynchronize();
}

static void a_wide_load_is_misaligned(void) {
    float *values = device_memory(64);
    launch_wide_copy(values, values + 5);
    cudaDeviceSynchronize();
}

static void a_kernel_writes_past_the_end(void) {
    float *small = device_memory(12);
    launch_wide_copy(small, device_copy((float[]){1, 2, 3, 4}, 16));
    cudaFree(small);
}

__attribute__((unused)) static void a_kernel_gets_pageable_memory(void) {
    _Alignas(16) float host[4] = {0};
    launch_wide_copy(device_memory(16), host);
}

/* cuBLAS. */

static cublasStatus_t multiply(cublasOperation_t op_a, int lda, cudaDataType c_type, float *c) {
    cublasHandle_t handle = NULL;
    cublasCreate(&handle);
    const float *a = device_copy((float[]){1, 2, 3, 4, 5, 6}, 24);
    const float *b = device_copy((float[]){1, 10, 100}, 12);
    return cublasGemmEx(handle, op_a, CUBLAS_OP_N, 2, 1, 3, &(float){1}, a, CUDA_R_32F, lda, b,
                        CUDA_R_32F, 3, &(float){0}, c, c_type, 2, CUBLAS_COMPUTE_32F,
                        CUBLAS_GEMM_DEFAULT);
}

static void products_are_column_major(void) {
    float *c = device_memory(8);
    CHECK(multiply(CUBLAS_OP_N, 2, CUDA_R_32F, c) == CUBLAS_STATUS_SUCCESS);
    const float *found = download(c, 8, NULL);
    CHECK(found[0] == 531 && found[1] == 642);
    CHECK(multiply(CUBLAS_OP_T, 3, CUDA_R_32F, c) == CUBLAS_STATUS_SUCCESS);
    found = download(c, 8, NULL);
    CHECK(found[0] == 321 && found[1] == 654);
    CHECK(multiply(CUBLAS_OP_T, 2, CUDA_R_32F, c) == CUBLAS_STATUS_INVALID_VALUE);
    CHECK(multiply(CUBLAS_OP_N, 2, CUDA_R_16BF, c) == CUBLAS_STATUS_NOT_SUPPORTED);
}

static void a_product_passes_the_end(void) {
    multiply(CUBLAS_OP_N, 3, CUDA_R_32F, device_memory(8));
}

/* NCCL. */

static ncclComm_t alone(int blocking) {
    ncclUniqueId id;
    ncclComm_t comm = NULL;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    ncclGetUniqueId(&id);
    CHECK(ncclCommInitRankConfig(&comm, 1, id, 0, &config) ==
          (blocking ? ncclSuccess : ncclInProgress));
    return comm;
}

/* Becomes two processes, and returns this one's rank. Rank 1 ends with rank 0. */
static int pair(ncclComm_t *comm, bool one_gpu) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    const int rank = fork() == 0;
    if (rank == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(60);
    cudaSetDevice(one_gpu ? 0 : rank);
    CHECK(ncclCommInitRank(comm, 2, id, rank) == (one_gpu ? ncclInvalidUsage : ncclSuccess));
    return rank;
}

static void ranks_share_a_gpu(void) {
    ncclComm_t comm = NULL;
    pair(&comm, true);
}

static void counts_differ(void) {
    ncclComm_t comm = NULL;
    const int rank = pair(&comm, false);
    float *values = device_memory(16);
    ncclAllReduce(values, values, 3 + (size_t)rank, ncclFloat32, ncclSum, comm, NULL);
    cudaDeviceSynchronize();
}

static void a_gather_is_in_the_wrong_slot(void) {
    ncclComm_t comm = NULL;
    const int rank = pair(&comm, false);
    float *values = device_memory(8);
    ncclAllGather(values + (1 - rank), values, 1, ncclFloat32, comm, NULL);
}

static void a_non_blocking_call_must_be_followed(void) {
    ncclComm_t comm = alone(0);
    ncclResult_t state = ncclInProgress;
    float *values = device_copy((float[]){1, 2}, 8);
    CHECK(ncclAllGather(values, values + 1, 1, ncclFloat32, comm, NULL) == ncclInvalidArgument);
    while (state == ncclInProgress) ncclCommGetAsyncError(comm, &state);
    state = ncclAllGather(values, values + 1, 1, ncclFloat32, comm, NULL);
    CHECK(*(const float *)download(values + 1, 4, NULL) == 2);
    while (state == ncclInProgress) ncclCommGetAsyncError(comm, &state);
    CHECK(*(const float *)download(values + 1, 4, NULL) == 1);
}

static void communicators_have_no_order(void) {
    float *values = device_memory(8);
    cudaStream_t first = new_stream();
    cudaStream_t second = new_stream();
    ncclRecv(values, 1, ncclFloat32, 0, alone(1), first); /* never answered */
    ncclAllReduce(values + 1, values + 1, 1, ncclFloat32, ncclSum, alone(1), second);
    cudaStreamSynchronize(second);
}

typedef struct scenario {
    const char *name;
    void (*play)(void);
    const char *complaint; /* NULL if it must succeed */
} scenario;

static void play_in_child(void **state) {
    const scenario *s = *state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    const pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        signal(SIGSEGV, SIG_DFL);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(60);
        s->play();
        _exit(0);
    }
    close(ends[1]);
    char output[8192] = "";
    FILE *from_child = fdopen(ends[0], "r");
    assert_true(fread(output, 1, sizeof output - 1, from_child) < sizeof output);
    fclose(from_child);
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    const bool as_expected =
        s->complaint ? status != 0 && strstr(output, s->complaint) : status == 0 && !*output;
    if (!as_expected) fail_msg("status %#x, with the output:\n%s", status, output);
}

#ifdef STANDIN_ASAN
#define PAST_THE_END "use-after-poison"
#else
#define PAST_THE_END "byte 12 of a device allocation of 12 was written"
#endif

#define SCENARIO(function, complaint)                                                              \
    { #function, function, complaint }

static const scenario scenarios[] = {
    SCENARIO(host_reads_device_memory, "host code touched device memory"),
    SCENARIO(host_reads_device_memory_without_keys, "host code touched device memory"),
    SCENARIO(host_function_writes_device_memory, "host code touched device memory"),
    SCENARIO(host_function_calls_cuda, "a host function called cudaDeviceSynchronize"),
    SCENARIO(copy_passes_the_end, "not inside one device or pinned allocation"),
    SCENARIO(freed_memory_is_used, "not inside one device or pinned allocation"),
    SCENARIO(only_an_event_orders_streams, NULL),
    SCENARIO(unasked_work_runs_in_the_end, NULL),
    SCENARIO(only_pinned_sources_are_read_late, NULL),
    SCENARIO(every_thread_runs, NULL),
    SCENARIO(a_missing_barrier_shows, NULL),
    SCENARIO(warps_exchange_values, NULL),
    SCENARIO(a_warp_diverges_at_a_barrier, "waits for lanes that are at __syncthreads"),
    SCENARIO(a_wide_load_is_misaligned, "misaligned address"),
    SCENARIO(a_kernel_writes_past_the_end, PAST_THE_END),
#ifndef __clang__ /* which cannot clear padding */
    SCENARIO(a_kernel_gets_pageable_memory, "points to pageable memory"),
#endif
    SCENARIO(products_are_column_major, NULL),
    SCENARIO(a_product_passes_the_end, "cuBLAS's A"),
    SCENARIO(ranks_share_a_gpu, NULL),
    SCENARIO(counts_differ, "NCCL ranks disagree"),
    SCENARIO(a_gather_is_in_the_wrong_slot, "not as in an in-place operation"),
    SCENARIO(a_non_blocking_call_must_be_followed, NULL),
    SCENARIO(communicators_have_no_order, "two NCCL communicators run in no set order"),
};

int main(void) {
    struct CMUnitTest tests[sizeof scenarios / sizeof *scenarios];
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
        tests[i] = (struct CMUnitTest){.name = scenarios[i].name,
                                       .test_func = play_in_child,
                                       .initial_state = (void *)&scenarios[i]};
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
