/* What the CUDA back end has beyond the suites that it shares with the CPU's. Built twice: for a
 * GPU, and for the stand-in. */
#include "dtensor/backend/cuda/libraries.h"
#include "tests/gpu/own_context.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/interop_cuda.h>
#include <unistd.h>

static float read_float(tess_stream *stream, const float *device) {
    float value = 0;
    EXPECT_OK(tess_op_download(stream, &value, device, sizeof value));
    return value;
}

static tess_status nap(const void *microseconds) {
    usleep(*(const unsigned *)microseconds);
    return TESS_OK;
}

static tess_status hold_up(tess_stream *stream, unsigned microseconds) {
    return tess_stream_enqueue(stream, nap, &microseconds, sizeof microseconds);
}

/* The world in reverse, so a group with a communicator of its own. */
static tess_group *second_group(tess_context *context) {
    tess_group *group = NULL;
    ALL_OK(tess_group_get(context, (int32_t[]){1, 0}, 2, &group));
    return group;
}

static tess_status add_up(tess_group *group, tess_stream *stream, float *value) {
    return tess_group_all_reduce(group, stream, value, value, 1, TESS_F32, TESS_SUM);
}

static void running_out_of_memory_is_survived(void **state) {
    void *data = NULL;
    ALL_ERROR(tess_memory_alloc(test_context(), TESS_MEMORY_DEVICE, (size_t)1 << 46, &data),
              TESS_ERR_MEMORY, "out of memory on GPU");
    EXPECT(cudaGetLastError() == cudaSuccess);
    EXPECT(read_float(test_stream(), test_to_device(&(float){2}, sizeof(float))) == 2);
}

/* Square, so that no check of leading dimensions can stand in for the numbers. TF32 would drop the
 * 2^-16, and its kernels are chosen only for sizes like these. */
static void square_products_keep_f32_and_their_orientation(void **state) {
    enum { N = 128 };
    float *a = test_host(N * N * sizeof *a);
    float *b = test_host(N * N * sizeof *b);
    for (int i = 0; i < N * N; i++) a[i] = (float)(i % 61) + 0x1p-16F;
    for (int i = 0; i < N; i++) b[i * N + (i + 1) % N] = 1; /* moves each column to the right */
    const tess_gemm gemm =
        TESS_GEMM(.m = N, .n = N, .k = N, .a = {test_to_device(a, N * N * sizeof *a), TESS_F32},
                  .b = {test_to_device(b, N * N * sizeof *b), TESS_F32},
                  .c = {test_to_device(NULL, N * N * sizeof *a), TESS_F32});
    ALL_OK(tess_op_gemm(test_stream(), &gemm));
    const float *c = test_to_host(gemm.c.data, N * N * sizeof *c);
    int wrong = 0;
    for (int i = 0; i < N * N; i++) wrong += c[i / N * N + (i + 1) % N] != a[i];
    EXPECT_THAT(wrong == 0, "%d elements differ", wrong);
}

static tess_status set_to_five(const void *pointer) {
    usleep(50000);
    **(float *const *)pointer = 5;
    return TESS_OK;
}

static void a_pageable_source_is_read_in_stream_order(void **state) {
    float *host = test_host(sizeof *host);
    float *device = test_to_device(NULL, sizeof *device);
    EXPECT_OK(tess_stream_enqueue(test_stream(), set_to_five, (void *)&host, sizeof host));
    EXPECT_OK(tess_op_copy(test_stream(), device, host, sizeof *host));
    EXPECT(read_float(test_stream(), device) == 5);
}

static void the_programs_streams_are_used_and_left_to_it(void **state) {
    tess_context *context = own_context();
    tess_stream *compute = tess_context_stream(context);
    float *values = own_floats(context, 2, 3);
    const tess_gemm square = TESS_GEMM(.m = 1, .n = 1, .k = 1, .a = {values, TESS_F32},
                                       .b = {values, TESS_F32}, .c = {values + 1, TESS_F32});
    cudaStream_t natives[2] = {NULL, NULL};
    tess_stream *side = NULL;
    tess_event *filled = NULL;
    for (int i = 0; i < 2; i++) ALL_TRUE(cudaStreamCreate(&natives[i]) == cudaSuccess);
    ALL_OK(tess_stream_create_on_cuda(context, "side", TESS_STREAM_COMPUTE, natives[1], &side));
    ALL_OK(tess_event_create(context, &filled));
    ALL_OK(tess_op_gemm(compute, &square)); /* binds cuBLAS to the stream that is then replaced */

    for (int round = 0; round < 2; round++) {
        cudaStream_t native = round == 0 ? natives[0] : NULL;
        ALL_OK(tess_context_use_cuda_stream(context, native));
        EXPECT(tess_stream_native(compute) == native && tess_stream_native(side) == natives[1]);
        EXPECT_OK(hold_up(side, 100000));
        EXPECT_OK(tess_op_fill(side, values, TESS_F32, 1, 4 + round));
        EXPECT_OK(tess_event_record(filled, side));
        EXPECT_OK(tess_stream_wait(compute, filled));
        EXPECT_OK(tess_op_gemm(compute, &square));
        float found = 0;
        cudaMemcpyAsync(&found, values + 1, sizeof found, cudaMemcpyDeviceToHost, native);
        EXPECT(cudaStreamSynchronize(native) == cudaSuccess);
        EXPECT_NEAR(found, (4 + round) * (4 + round), 0);
    }
    tess_event_release(&filled);
    tess_stream_release(&side);
    ALL_OK(tess_context_destroy(&context));
    for (int i = 0; i < 2; i++) EXPECT(cudaStreamDestroy(natives[i]) == cudaSuccess);
}

static void the_per_thread_stream_is_refused(void **state) {
    tess_stream *stream = NULL;
    EXPECT_ERROR(tess_context_use_cuda_stream(test_context(), cudaStreamPerThread),
                 TESS_ERR_ARGUMENT, "cudaStreamPerThread");
    EXPECT_ERROR(tess_stream_create_on_cuda(test_context(), "s", TESS_STREAM_COMPUTE,
                                            cudaStreamPerThread, &stream),
                 TESS_ERR_ARGUMENT, "cudaStreamPerThread");
}

static void interop_needs_the_cuda_back_end(void **state) {
    tess_context *context = NULL;
    tess_stream *stream = NULL;
    ALL_OK(tess_context_create(NULL, &context));
    EXPECT_ERROR(tess_context_use_cuda_stream(context, NULL), TESS_ERR_UNSUPPORTED, "on the CPU");
    EXPECT_ERROR(tess_stream_create_on_cuda(context, "s", TESS_STREAM_COMPUTE, NULL, &stream),
                 TESS_ERR_UNSUPPORTED, "on the CPU");
    EXPECT_ERROR(tess_group_use_nccl_comm(tess_context_group(context), NULL), TESS_ERR_UNSUPPORTED,
                 "on the CPU");
    ALL_OK(tess_context_destroy(&context));
}

/* A blocking communicator of all ranks, as a program would make it. */
static ncclComm_t programs_comm(tess_nccl *nccl) {
    ncclUniqueId id;
    ncclComm_t comm = NULL;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ALL_OK(tess_nccl_load(nccl));
    ALL_TRUE(test_rank() > 0 || nccl->ncclGetUniqueId(&id) == ncclSuccess);
    ALL_OK(tess_group_host_broadcast(tess_context_group(test_context()), &id, sizeof id, 0));
    ALL_TRUE(nccl->ncclCommInitRankConfig(&comm, test_size(), id, test_rank(), &config) ==
             ncclSuccess);
    return comm;
}

static void the_programs_communicator_is_used_and_left_to_it(void **state) {
    NEED_RANKS(2);
    tess_nccl nccl;
    ncclComm_t comm = programs_comm(&nccl);
    tess_context *context = own_context();
    tess_group *world = tess_context_group(context);
    tess_stream *stream = tess_context_stream(context);
    float *value = own_floats(context, 1, 1 + test_rank());
    ALL_ERROR(tess_group_use_nccl_comm(second_group(context), comm), TESS_ERR_MISMATCH,
              "but the NCCL communicator has it as");
    ALL_ERROR(tess_group_use_nccl_comm(world, test_rank() ? NULL : comm), TESS_ERR_ARGUMENT,
              "NULL");
    ALL_OK(tess_group_use_nccl_comm(world, comm));

    /* Rank 0 goes through Tessera and rank 1 straight to NCCL, so both are on one communicator. */
    if (test_rank() == 0) {
        EXPECT_OK(add_up(world, stream, value));
    } else {
        EXPECT(nccl.ncclAllReduce(value, value, 1, ncclFloat32, ncclSum, comm,
                                  tess_stream_native(stream)) == ncclSuccess);
    }
    EXPECT(read_float(stream, value) == 3);
    ALL_OK(tess_context_destroy(&context));
    EXPECT(nccl.ncclCommDestroy(comm) == ncclSuccess);
}

/* Each rank holds up a different stream, so left alone they would start in opposite orders. */
static void communicators_keep_one_order(void **state) {
    NEED_RANKS(2);
    tess_group *groups[] = {tess_context_group(test_context()), second_group(test_context())};
    tess_stream *streams[] = {test_stream(), NULL};
    float *values = test_to_device((float[]){1, 10}, 2 * sizeof *values);
    ALL_OK(tess_stream_create(test_context(), "side", TESS_STREAM_COMMUNICATION, &streams[1]));
    for (int round = 0; round < 3; round++) {
        EXPECT_OK(hold_up(streams[test_rank()], 30000));
        for (int i = 0; i < 2; i++) EXPECT_OK(add_up(groups[i], streams[i], values + i));
    }
    EXPECT(read_float(streams[1], values + 1) == 80 && read_float(streams[0], values) == 8);
    tess_stream_release(&streams[1]);
}

static void communicators_can_be_made_after_a_collective(void **state) {
    NEED_RANKS(2);
    tess_context *context = own_context();
    tess_stream *stream = tess_context_stream(context);
    float *value = own_floats(context, 1, 1);
    EXPECT_OK(add_up(tess_context_group(context), stream, value));
    EXPECT_OK(add_up(second_group(context), stream, value));
    EXPECT(read_float(stream, value) == 4);
    ALL_OK(tess_context_destroy(&context));
}

/* As the suite was started: before the first context has set its default. */
static bool overlap_is_declined;

/* Rank 0 waits for a message in one group, and then joins a sum in another. Rank 1 sends the
 * message only when the sum has ended, so unless both run at once they time out. */
static void communicators_overlap_where_nccl_orders_them(void **state) {
    NEED_RANKS(2);
    tess_nccl nccl;
    ALL_OK(tess_nccl_load(&nccl));
    if (nccl.version < 22600 || overlap_is_declined) {
        ALL_TRUE(!nccl.orders_launches);
        return;
    }
    tess_context *context = own_context();
    tess_group *world = tess_context_group(context), *other = second_group(context);
    tess_stream *stream = tess_context_stream(context), *side = NULL;
    float *values = own_floats(context, 2, 1 + test_rank());
    const tess_collective receive = {TESS_RECV, TESS_F32, .peer = 1, .recv = values + 1, 1};
    const tess_collective send = {TESS_SEND, TESS_F32, .peer = 0, .send = values + 1, .numel = 1};
    ALL_OK(tess_stream_create(context, "side", TESS_STREAM_COMMUNICATION, &side));
    /* NCCL connects at the first use, and that needs both ranks. */
    EXPECT_OK(tess_group_run(world, side, test_rank() == 0 ? &receive : &send, 1));
    EXPECT_OK(tess_op_fill(side, values + 1, TESS_F32, 1, 7 * test_rank()));
    EXPECT_OK(add_up(other, stream, values));
    ALL_OK(tess_context_sync(context));
    context->opts.timeout_seconds = 15;

    if (test_rank() == 0) EXPECT_OK(tess_group_run(world, side, &receive, 1));
    EXPECT_OK(add_up(other, stream, values));
    if (test_rank() == 1) {
        EXPECT_OK(tess_stream_sync(stream));
        EXPECT_OK(tess_group_run(world, side, &send, 1));
    }
    EXPECT(read_float(side, values + 1) == 7 && read_float(stream, values) == 6);
    tess_stream_release(&side);
    ALL_OK(tess_context_destroy(&context));
}

static void a_host_far_ahead_loses_nothing(void **state) {
    tess_stream *side = NULL;
    tess_event *event = NULL;
    float *values = test_to_device((float[]){0, 1}, 2 * sizeof *values);
    ALL_OK(tess_stream_create(test_context(), "side", TESS_STREAM_COMMUNICATION, &side));
    ALL_OK(tess_event_create(test_context(), &event));
    EXPECT_OK(hold_up(side, 50000));
    for (int i = 0; i < 2500; i++) {
        EXPECT_OK(tess_op_add(side, values, TESS_F32, values + 1, TESS_F32, 1, 1));
        EXPECT_OK(tess_event_record(event, side));
        EXPECT_OK(tess_stream_wait(test_stream(), event));
    }
    EXPECT(read_float(test_stream(), values) == 2500);
    tess_event_release(&event);
    tess_stream_release(&side);
}

static double exposed_seconds(void) {
    tess_stats stats = TESS_STATS;
    tess_context_stats(test_context(), &stats);
    return stats.exposed_seconds;
}

static tess_status await_release(const void *flag) {
    while (!atomic_load(*(atomic_bool *const *)flag)) usleep(1000);
    return TESS_OK;
}

static void waiting_for_communication_counts_as_exposed(void **state) {
    tess_stream *side = NULL;
    tess_event *event = NULL;
    atomic_bool released = false;
    atomic_bool *flag = &released;
    ALL_OK(tess_stream_create(test_context(), "side", TESS_STREAM_COMMUNICATION, &side));
    ALL_OK(tess_event_create(test_context(), &event));
    ALL_OK(tess_context_sync(test_context()));
    const double before = exposed_seconds();
    const double start = tess_clock_seconds();
    EXPECT_OK(tess_stream_enqueue(side, await_release, (void *)&flag, sizeof flag));
    EXPECT_OK(tess_event_record(event, side));
    EXPECT_OK(tess_stream_wait(test_stream(), event));
    EXPECT(exposed_seconds() == before); /* and it has not waited, or it would never return */
    usleep(300000);
    atomic_store(&released, true);
    EXPECT_OK(tess_context_sync(test_context()));
    const double exposed = exposed_seconds() - before;
    EXPECT_THAT(exposed > 0.05 && exposed <= tess_clock_seconds() - start, "%g s", exposed);
    tess_event_release(&event);
    tess_stream_release(&side);
}

/* Longer than the scratch memory in which they are widened. */
static void long_sums_of_16_bit_integers_wrap(void **state) {
    NEED_RANKS(2);
    enum { NUMEL = 70001 };
    uint16_t *terms = test_host(2 * NUMEL * sizeof *terms);
    for (int i = 0; i < 2 * NUMEL; i++) terms[i] = (uint16_t)(i + 30000 * test_rank());
    uint16_t *device = test_to_device(terms, 2 * NUMEL * sizeof *terms);
    uint16_t *own = device + test_rank() * NUMEL;
    ALL_OK(tess_group_reduce_scatter(tess_context_group(test_context()), test_stream(), device, own,
                                     NUMEL, TESS_I16, TESS_SUM));
    const uint16_t *sums = test_to_host(own, NUMEL * sizeof *sums);
    int wrong = 0;
    for (int i = 0; i < NUMEL; i++)
        wrong += sums[i] != (uint16_t)(2 * (test_rank() * NUMEL + i) + 30000);
    EXPECT_THAT(wrong == 0, "%d sums differ", wrong);
}

/* Runs one collective on each group, so that NCCL has connected, then shortens the time-out. */
static void become_impatient(tess_context *context, tess_group *other, float *value) {
    ALL_OK(add_up(tess_context_group(context), tess_context_stream(context), value));
    ALL_OK(add_up(other, tess_context_stream(context), value));
    ALL_OK(tess_context_sync(context));
    context->opts.timeout_seconds = 0.3;
}

static void a_stalled_peer_times_out_and_frees_the_stream(void **state) {
    NEED_RANKS(2);
    tess_context *context = own_context();
    tess_stream *stream = tess_context_stream(context);
    tess_group *other = second_group(context);
    float *value = own_floats(context, 1, 1);
    tess_mesh *mesh = NULL;
    ALL_OK(tess_mesh_create(context, &(tess_axis){"pp", 2}, 1, NULL, &mesh));
    tess_mesh_release(&mesh);
    become_impatient(context, other, value);
    if (test_rank() == 0) {
        tess_stream_range_begin(stream, "backward", "layer.3");
        EXPECT_OK(add_up(tess_context_group(context), stream, value));
        tess_stream_range_end(stream);
        add_up(other, stream, value); /* a second communicator to abort, unless it is too late */
        EXPECT_ERROR(tess_stream_sync(stream), TESS_ERR_TIMEOUT,
                     "all-reduce in 'backward layer.3': timed out after 0.3 s waiting for the "
                     "other ranks; rank 1 (pipeline stage 1) has stalled");
    }
    ALL_TRUE(true);
    /* NCCL's abort may wait for the other ranks of the host to abort too. */
    if (test_rank() == 1) tess_context_fail(context, tess_error_set(TESS_ERR_TIMEOUT, "stalled"));
    EXPECT(cudaStreamSynchronize(tess_stream_native(stream)) == cudaSuccess);
    ALL_TRUE(tess_context_destroy(&context) != TESS_OK);
}

static void a_stall_on_the_programs_communicator_is_left_to_it(void **state) {
    NEED_RANKS(2);
    tess_nccl nccl;
    ncclComm_t comm = programs_comm(&nccl);
    tess_context *context = own_context();
    tess_group *world = tess_context_group(context);
    float *value = own_floats(context, 1, 1);
    ALL_OK(tess_group_use_nccl_comm(world, comm));
    become_impatient(context, world, value);
    if (test_rank() == 0) {
        EXPECT_OK(add_up(world, tess_context_stream(context), value));
        EXPECT_ERROR(tess_context_sync(context), TESS_ERR_TIMEOUT, "all-reduce: timed out");
    }
    ALL_TRUE(true);
    EXPECT(nccl.ncclCommAbort(comm) == ncclSuccess);
    ALL_ERROR(tess_context_destroy(&context), TESS_ERR_TIMEOUT, "0.3 s");
}

/* Rank 1 asks for a network that does not exist, and rank 0 would wait for it to connect. */
static void a_set_up_that_fails_on_one_rank_ends_on_all(void **state) {
    NEED_RANKS(2);
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device = TESS_DEVICE_CUDA, .timeout_seconds = 25);
    tess_context *context = NULL;
    char *network = getenv("NCCL_NET") ? strdup(getenv("NCCL_NET")) : NULL;
    if (test_rank() == 1) setenv("NCCL_NET", "absent", 1);
    EXPECT_ERROR(tess_context_create(&opts, &context), TESS_ERR_TRANSPORT,
                 "rank 1: setting up a group: NCCL failed with");
    EXPECT((network ? setenv("NCCL_NET", network, 1) : unsetenv("NCCL_NET")) == 0);
    free(network);
    ALL_OK(tess_context_destroy(&context));
}

int main(void) {
    const char *implicit = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    overlap_is_declined = implicit && strcmp(implicit, "0") == 0;
    const struct CMUnitTest tests[] = {
        RANK_TEST(running_out_of_memory_is_survived),
        RANK_TEST(square_products_keep_f32_and_their_orientation),
        RANK_TEST(a_pageable_source_is_read_in_stream_order),
        RANK_TEST(the_programs_streams_are_used_and_left_to_it),
        RANK_TEST(the_per_thread_stream_is_refused),
        RANK_TEST(interop_needs_the_cuda_back_end),
        RANK_TEST(the_programs_communicator_is_used_and_left_to_it),
        RANK_TEST(communicators_keep_one_order),
        RANK_TEST(communicators_can_be_made_after_a_collective),
        RANK_TEST(communicators_overlap_where_nccl_orders_them),
        RANK_TEST(a_host_far_ahead_loses_nothing),
        RANK_TEST(waiting_for_communication_counts_as_exposed),
        RANK_TEST(long_sums_of_16_bit_integers_wrap),
        RANK_TEST(a_stalled_peer_times_out_and_frees_the_stream),
        RANK_TEST(a_stall_on_the_programs_communicator_is_left_to_it),
        RANK_TEST(a_set_up_that_fails_on_one_rank_ends_on_all),
    };
    return RUN_RANK_TESTS(tests);
}
