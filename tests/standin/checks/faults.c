/* What only the stand-in can show of the CUDA back end: missing pieces, failures of the device and
 * of NCCL, and how often it allocates and waits. */
#include "dtensor/backend/cuda/device.h"
#include "tests/gpu/own_context.h"

#include <standin.h>
#include <stdlib.h>
#include <unistd.h>

static void expect_refusal(const char *variable, const char *value, const char *text) {
    const int64_t live = standin_count().live;
    tess_context *context = NULL;
    /* On the last rank alone; all must hear of it. */
    if (test_rank() == test_size() - 1) setenv(variable, value, 1);
    EXPECT_ERROR(tess_context_create(&cuda_opts, &context), TESS_ERR_UNSUPPORTED, text);
    unsetenv(variable);
    ALL_TRUE(!context && standin_count().live == live);
}

static void each_missing_piece_is_named(void **state) {
    expect_refusal("STANDIN_DRIVER", "0", "the NVIDIA driver is missing: libcuda.so.1");
    expect_refusal("STANDIN_DRIVER", "12040", "supports CUDA 12.4, but this build needs CUDA 13");
    expect_refusal("STANDIN_GPUS", "0", "finds no GPU");
    expect_refusal("STANDIN_SM", "75",
                   "architectures 80-real (no kernel image is available); Tessera supports sm_80");
    expect_refusal("STANDIN_SM", "120", "is sm_120 and cannot run this build");
    expect_refusal("STANDIN_MISSING", "libcublas", "cuBLAS is missing (libcublas.so.13");
    expect_refusal("TESSERA_CUBLAS", "/nowhere.so", "cuBLAS from TESSERA_CUBLAS: /nowhere.so");
    expect_refusal("TESSERA_CUBLAS", "libnccl.so.2", "this cuBLAS has no cublasCreate_v2");
    if (test_size() == 1) return;
    expect_refusal("STANDIN_MISSING", "libnccl", "NCCL is missing (libnccl.so.2");
    expect_refusal("STANDIN_NCCL", "21805", "NCCL is version 2.18; 2.22 or newer");
}

static void one_rank_needs_no_nccl(void **state) {
    NEED_RANKS(1);
    setenv("STANDIN_MISSING", "libnccl", 1);
    tess_context *context = own_context();
    unsetenv("STANDIN_MISSING");
    ALL_OK(tess_context_destroy(&context));
}

static void each_rank_takes_its_own_gpu(void **state) {
    int device = -1;
    cudaGetDevice(&device);
    EXPECT(device == test_rank() && test_context()->opts.gpu == 1 + device);

    /* The program may turn to another GPU between calls. */
    float *value = test_to_device(NULL, sizeof *value);
    cudaSetDevice(device + 1);
    EXPECT_OK(tess_op_fill(test_stream(), value, TESS_F32, 1, 3));
    EXPECT(*(float *)test_to_host(value, sizeof *value) == 3);

    const tess_context_opts opts = TESS_CONTEXT_OPTS(.device = TESS_DEVICE_CUDA, .gpu = 99);
    tess_context *context = NULL;
    ALL_ERROR(tess_context_create(&opts, &context), TESS_ERR_ARGUMENT, "CUDA device 98");
}

static void ranks_that_share_a_gpu_get_nccls_reason(void **state) {
    NEED_RANKS(2);
    const int64_t live = standin_count().live;
    tess_context *context = NULL;
    setenv("STANDIN_GPUS", "1", 1);
    EXPECT_ERROR(tess_context_create(&cuda_opts, &context), TESS_ERR_TRANSPORT, "Duplicate GPU");
    unsetenv("STANDIN_GPUS");
    ALL_TRUE(standin_count().live == live);
}

static void a_failed_set_up_reaches_ranks_outside_the_group(void **state) {
    NEED_RANKS(3);
    const int64_t live = standin_count().live;
    tess_context *context = own_context();
    tess_group *group = NULL;
    context->opts.timeout_seconds = 25;
    if (test_rank() == 1) setenv("NCCL_NET", "absent", 1);
    EXPECT_ERROR(tess_group_split(tess_context_group(context), test_rank() / 2, &group),
                 TESS_ERR_TRANSPORT, "NCCL failed with \"invalid usage\": network not found");
    unsetenv("NCCL_NET");
    ALL_OK(tess_context_destroy(&context));
    ALL_TRUE(standin_count().live == live);
}

/* Needs a process that has had no CUDA context. Only rank 1 has used NCCL, but both must know. */
static void nccl_that_the_program_has_used_is_not_trusted_with_the_order(void **state) {
    if (test_device() == TESS_DEVICE_CUDA) test_skip(__FILE__, __LINE__);
    if (test_rank() == 1) {
        ncclUniqueId id;
        ncclComm_t comm = NULL;
        void *value = NULL;
        ncclGetUniqueId(&id);
        ncclCommInitRank(&comm, 1, id, 0);
        cudaMalloc(&value, 1);
        EXPECT(ncclAllGather(value, value, 1, ncclUint8, comm, NULL) == ncclSuccess);
        ncclCommDestroy(comm);
        cudaFree(value);
    }
    tess_context *context = own_context();
    EXPECT(!((const tess_cuda *)context->impl)->nccl.orders_launches);
    EXPECT(!getenv("NCCL_LAUNCH_ORDER_IMPLICIT") == (test_rank() == 1));
    ALL_OK(tess_context_destroy(&context));
}

/* What a context abandons by design, so that it does not count as a leak. */
static tess_cuda *volatile abandoned[2];

static ncclResult_t never_return(ncclComm_t comm) {
    const volatile ncclComm_t held = comm;
    while (held) pause();
    return ncclSuccess;
}

static ncclResult_t finalize_impatiently(ncclComm_t comm) {
    abandoned[0]->context->opts.timeout_seconds = 0.2;
    return ncclCommFinalize(comm);
}

/* Rank 1 stalls in its own call, and rank 0's waits for it. */
static void a_destroy_that_hangs_times_out(void **state) {
    NEED_RANKS(2);
    tess_context *context = own_context();
    abandoned[0] = context->impl;
    if (test_rank() == 1) abandoned[0]->nccl.ncclCommDestroy = never_return;
    abandoned[0]->nccl.ncclCommFinalize = finalize_impatiently;
    ALL_ERROR(tess_context_destroy(&context), TESS_ERR_TIMEOUT, "closing a group: timed out");
}

/* Takes the whole grace period, so it runs only when it is asked for. */
static void an_abort_that_hangs_does_not_hide_the_cause(void **state) {
    if (!getenv("TESSERA_TEST_FILTER")) test_skip(__FILE__, __LINE__);
    tess_context *context = own_context();
    tess_group *group = NULL;
    abandoned[1] = context->impl;
    abandoned[1]->nccl.ncclCommAbort = never_return;
    if (test_rank() == 1) setenv("NCCL_NET", "absent", 1);
    EXPECT_ERROR(tess_group_get(context, (int32_t[]){1, 0}, 2, &group), TESS_ERR_TRANSPORT,
                 "network not found");
    unsetenv("NCCL_NET");
    ALL_OK(tess_context_destroy(&context));
}

static void an_asynchronous_nccl_error_ends_the_wait(void **state) {
    NEED_RANKS(2);
    const int64_t live = standin_count().live;
    tess_context *context = own_context();
    tess_stream *stream = tess_context_stream(context);
    float *value = own_floats(context, 1, 1);
    /* Each waits for a message that the other never sends, so only the error can end it. */
    const tess_collective receive = {TESS_RECV, TESS_F32, .peer = 1 - test_rank(), .recv = value,
                                     1};
    tess_stream_range_begin(stream, "backward", "layer.7");
    ALL_OK(tess_group_run(tess_context_group(context), stream, &receive, 1));
    tess_stream_range_end(stream);

    standin_break_nccl(ncclRemoteError);
    EXPECT_ERROR(tess_stream_sync(stream), TESS_ERR_TRANSPORT,
                 "exchange in 'backward layer.7': NCCL failed with \"remote process exited");
    EXPECT_ERROR(tess_context_destroy(&context), TESS_ERR_TRANSPORT, "NCCL failed");
    standin_break_nccl(ncclSuccess);
    ALL_TRUE(standin_count().live == live);
}

/* As while another thread holds the driver's lock, and waits inside CUDA for a collective. */
static atomic_bool queries_block;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
cudaError_t __real_cudaEventQuery(cudaEvent_t event);
cudaError_t __wrap_cudaEventQuery(cudaEvent_t event);

cudaError_t __wrap_cudaEventQuery(cudaEvent_t event) {
    while (atomic_load(&queries_block)) usleep(1000);
    return __real_cudaEventQuery(event);
}
// NOLINTEND(bugprone-reserved-identifier)

static void a_stall_times_out_while_cuda_answers_no_query(void **state) {
    NEED_RANKS(2);
    const int64_t live = standin_count().live;
    tess_context *context = own_context();
    tess_stream *stream = tess_context_stream(context);
    const tess_collective receive = {TESS_RECV, TESS_F32, .peer = 1 - test_rank(),
                                     .recv = own_floats(context, 1, 1), 1};
    atomic_store(&queries_block, true);
    tess_stream_range_begin(stream, "forward", "layer.0");
    EXPECT_OK(tess_group_run(tess_context_group(context), stream, &receive, 1));
    tess_stream_range_end(stream);
    context->opts.timeout_seconds = 0.1;

    /* Only an abort ends this wait. */
    EXPECT(cudaStreamSynchronize(tess_stream_native(stream)) == cudaSuccess);
    atomic_store(&queries_block, false);
    EXPECT_ERROR(tess_context_destroy(&context), TESS_ERR_TIMEOUT,
                 "exchange in 'forward layer.0': timed out after 0.1 s");
    ALL_TRUE(standin_count().live == live);
}

static void a_device_error_fails_the_context(void **state) {
    NEED_RANKS(1);
    const int64_t live = standin_count().live;
    tess_context *context = own_context();
    tess_stream *stream = tess_context_stream(context);
    float *value = own_floats(context, 1, 1);
    standin_break_device(cudaErrorIllegalAddress);
    EXPECT_ERROR(tess_stream_sync(stream), TESS_ERR_DEVICE, "GPU 0: an illegal memory access");
    EXPECT_ERROR(tess_op_fill(stream, value, TESS_F32, 1, 2), TESS_ERR_DEVICE, "illegal memory");
    EXPECT_ERROR(tess_context_destroy(&context), TESS_ERR_DEVICE, "illegal memory");
    standin_break_device(cudaSuccess);
    cudaGetLastError();
    ALL_TRUE(standin_count().live == live);
}

static atomic_bool hanging;

static tess_status hang(const void *args) {
    atomic_store(&hanging, true);
    for (;;) pause();
    return TESS_OK;
}

/* Takes the whole grace period, leaks by design and stops host functions for good, so it runs only
 * when it is asked for, and last. */
static void a_context_whose_work_never_ends_is_abandoned(void **state) {
    if (!getenv("TESSERA_TEST_FILTER")) test_skip(__FILE__, __LINE__);
    tess_context *context = own_context();
    own_floats(context, 1, 1);
    ALL_OK(tess_stream_enqueue(tess_context_stream(context), hang, NULL, 0));
    while (!atomic_load(&hanging)) usleep(1000);
    tess_context_fail(context, tess_error_set(TESS_ERR_TIMEOUT, "given up"));
    ALL_ERROR(tess_context_destroy(&context), TESS_ERR_TIMEOUT, "given up");
    _Exit(0); /* freeing the suite's memory would wait for the device */
}

static tess_status do_nothing(const void *args) {
    return TESS_OK;
}

/* One of everything that a training step asks of the back end. */
static tess_status step(tess_stream *side, tess_event *event, float *device, float *pinned) {
    tess_stream *stream = test_stream();
    const tess_kernel_ops *kernels = tess_kernels(stream, TESS_MEMORY_DEVICE);
    const tess_matrix a = {device, TESS_F32};
    const tess_gemm gemm =
        TESS_GEMM(.m = 2, .n = 2, .k = 2, .a = a, .b = a, .c = {device + 4, TESS_F32});
    const tess_norm_item gradient = {device + 4, 4};
    const tess_adamw_item item = {
        device,    device + 8,   device + 12,  device + 4, 4, (int64_t *)(device + 16),
        .lr = 0.1, .beta1 = 0.9, .beta2 = 0.9, .eps = 1e-8};
    tess_stats stats = TESS_STATS;
    TESS_TRY(tess_op_copy(stream, device, pinned, 4 * sizeof *device));
    TESS_TRY(tess_op_gemm(stream, &gemm));
    TESS_TRY(tess_event_record(event, stream));
    TESS_TRY(tess_stream_wait(side, event));
    TESS_TRY(tess_group_all_reduce(tess_context_group(test_context()), side, device + 4, device + 4,
                                   4, TESS_F32, TESS_AVG));
    TESS_TRY(tess_event_record(event, side));
    TESS_TRY(tess_stream_wait(stream, event));
    TESS_TRY(kernels->norm(stream, &(tess_norm_args){&gradient, 1, 2, (double *)(device + 18)}));
    TESS_TRY(kernels->adamw(stream, &(tess_adamw_args){&item, 1}));
    TESS_TRY(tess_op_copy(stream, pinned + 4, device, 4 * sizeof *device));
    TESS_TRY(tess_op_copy(stream, pinned, pinned + 4, 4 * sizeof *device));
    tess_context_stats(test_context(), &stats);
    return tess_stream_enqueue(stream, do_nothing, NULL, 0);
}

static void a_steady_step_neither_allocates_nor_waits(void **state) {
    tess_context *context = test_context();
    tess_stream *side = NULL;
    tess_event *event = NULL;
    void *pinned = NULL;
    float *device = test_to_device(test_host(20 * sizeof *device), 20 * sizeof *device);
    ALL_OK(tess_stream_create(context, "side", TESS_STREAM_COMMUNICATION, &side));
    ALL_OK(tess_event_create(context, &event));
    ALL_OK(tess_memory_alloc(context, TESS_MEMORY_PINNED, 8 * sizeof *device, &pinned));
    ALL_OK(step(side, event, device, pinned));

    const standin_counters before = standin_count();
    for (int i = 0; i < 10; i++) EXPECT_OK(step(side, event, device, pinned));
    const standin_counters after = standin_count();
    EXPECT(after.products == before.products + 10 && after.kernels >= before.kernels + 40);
    EXPECT(after.allocations == before.allocations && after.host_waits == before.host_waits);
    EXPECT_OK(tess_stream_sync(test_stream()));
    EXPECT(standin_count().host_waits == before.host_waits + 1);
    tess_memory_free(context, pinned);
    tess_event_release(&event);
    tess_stream_release(&side);
}

static void ranges_of_streams_reach_nvtx(void **state) {
    tess_stream *side = NULL;
    ALL_OK(tess_stream_create(test_context(), "side", TESS_STREAM_COMMUNICATION, &side));
    tess_stream_range_begin(test_stream(), "forward", "layer.3");
    tess_stream_range_begin(side, "prefetch", NULL);
    EXPECT(standin_range_is_open("forward layer.3"));
    tess_stream_range_end(test_stream());
    EXPECT(!standin_range_is_open("forward layer.3") && standin_range_is_open("prefetch"));
    tess_stream_range_end(side);
    EXPECT(!standin_range_is_open("prefetch"));
    tess_stream_release(&side);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(each_missing_piece_is_named),
        RANK_TEST(one_rank_needs_no_nccl),
        RANK_TEST(each_rank_takes_its_own_gpu),
        RANK_TEST(ranks_that_share_a_gpu_get_nccls_reason),
        RANK_TEST(a_failed_set_up_reaches_ranks_outside_the_group),
        RANK_TEST(nccl_that_the_program_has_used_is_not_trusted_with_the_order),
        RANK_TEST(a_destroy_that_hangs_times_out),
        RANK_TEST(an_abort_that_hangs_does_not_hide_the_cause),
        RANK_TEST(an_asynchronous_nccl_error_ends_the_wait),
        RANK_TEST(a_stall_times_out_while_cuda_answers_no_query),
        RANK_TEST(a_device_error_fails_the_context),
        RANK_TEST(a_steady_step_neither_allocates_nor_waits),
        RANK_TEST(ranges_of_streams_reach_nvtx),
        RANK_TEST(a_context_whose_work_never_ends_is_abandoned),
    };
    return RUN_RANK_TESTS(tests);
}
