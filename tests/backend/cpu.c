/* What only the CPU back end promises. This file has the transports and their failures. */
#include "tests/backend/cases.h"
#include "tests/backend/wrappers.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

/* The windows that this process has mapped, none of which may have a name to leave behind. */
static int count_windows(void) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[1024];
    int count = 0;
    while (maps && fgets(line, sizeof line, maps)) {
        count += strstr(line, "/memfd:tessera-window (deleted)") != NULL;
    }
    if (maps) fclose(maps);
    return count;
}

static void expect_transport(bool shared) {
    const int before = count_windows();
    tess_context *context = new_context((tess_context_opts){0});
    EXPECT(count_windows() == before + shared);
    faked.mpi_sends = 0;
    check_all_reduce(context, tess_context_stream(context));
    EXPECT((faked.mpi_sends == 0) == shared);
    ALL_OK(tess_context_destroy(&context));
    EXPECT(count_windows() == before);
}

static void one_host_shares_memory_that_has_no_name(void **state) {
    expect_transport(true);
}

static void all_ranks_fall_back_to_mpi_if_one_cannot_share(void **state) {
    faked.no_shared_pages = true;
    expect_transport(false);
    faked.no_shared_pages = false;
    faked.no_shared_mapping = test_rank() == 2;
    expect_transport(false);
    faked.no_shared_mapping = false;
    if (test_rank() == 1) setenv("TESSERA_SHM", "0", 1);
    expect_transport(false);
}

static void a_file_size_limit_means_mpi_and_no_signal(void **state) {
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, before.rlim_max});
    expect_transport(false);
    setrlimit(RLIMIT_FSIZE, &before);
}

static void small_operations_share_a_round(void **state) {
    enum { COUNT = 200 };
    setenv("TESSERA_SHM", "0", 1);
    tess_context *context = new_context((tess_context_opts){0});
    float values[COUNT];
    tess_collective batch[COUNT];
    for (int i = 0; i < COUNT; i++) {
        values[i] = (float)i;
        batch[i] =
            (tess_collective){TESS_ALL_REDUCE, TESS_F32, TESS_SUM, 0, &values[i], &values[i], 1};
    }
    faked.mpi_sends = 0;
    EXPECT_OK(
        tess_group_run(tess_context_group(context), tess_context_stream(context), batch, COUNT));
    EXPECT(faked.mpi_sends == test_size() - 1 &&
           values[COUNT - 1] == (float)((COUNT - 1) * test_size()));
    ALL_OK(tess_context_destroy(&context));
}

static void maximum_and_minimum_keep_nan(void **state) {
    for (tess_reduce_op op = TESS_MAX; op <= TESS_MIN; op++) {
        const double values[] = {test_rank() == 0 ? NAN : 1, test_rank() == 1 ? NAN : 1, 2};
        const buffer x = buffer_of(TESS_BF16, values, 3, 0);
        EXPECT_OK(tess_group_all_reduce(tess_context_group(test_context()), test_stream(), x.data,
                                        x.data, 3, TESS_BF16, op));
        EXPECT_BUFFER(&x, ((double[]){NAN, NAN, 2}), 0, 0);
    }
}

/* Runs one all-gather of `numel` bytes to its end. */
static tess_status gather(tess_context *context, int64_t numel) {
    char *data = test_host((size_t)(numel * test_size()));
    tess_stream *stream = tess_context_stream(context);
    tess_stream_range_begin(stream, "forward", "layer.3");
    const tess_status status = tess_group_all_gather(
        tess_context_group(context), stream, data + test_rank() * numel, data, numel, TESS_U8);
    tess_stream_range_end(stream);
    return status == TESS_OK ? tess_stream_sync(stream) : status;
}

/* Once the context has failed on every rank, its destruction waits for nobody. */
static void abandon(tess_context **context) {
    test_share_verdict(__FILE__, __LINE__);
    tess_context_fail(*context, tess_error_set(TESS_ERR_STATE, "the test is over"));
    EXPECT(tess_context_destroy(context) != TESS_OK);
}

static void the_window_carries_everything_if_one_rank_cannot_read_its_peers(void **state) {
    setenv("TESSERA_SHM", "direct", 1);
    faked.no_reading_peers = test_rank() == 2;
    tess_context *context = new_context((tess_context_opts){0});
    faked.peer_reads = faked.mpi_sends = 0;
    EXPECT_OK(gather(context, 1 << 20));
    EXPECT(faked.peer_reads == 0 && faked.mpi_sends == 0);
    ALL_OK(tess_context_destroy(&context));
}

static void a_read_that_fails_later_is_an_error(void **state) {
    setenv("TESSERA_SHM", "direct", 1);
    tess_context *context = new_context((tess_context_opts){0});
    faked.peer_reads = 0;
    EXPECT_OK(gather(context, 1 << 20));
    if (faked.peer_reads == 0) { /* this machine forbids such reads */
        ALL_OK(tess_context_destroy(&context));
        test_skip(__FILE__, __LINE__);
    }
    faked.no_reading_peers = true;
    EXPECT_ERROR(gather(context, 1 << 20), TESS_ERR_TRANSPORT, "cannot read the buffer of rank");
    abandon(&context);
}

static void an_unknown_sharing_setting_is_refused(void **state) {
    setenv("TESSERA_SHM", "off", 1);
    tess_context *context;
    ALL_ERROR(tess_context_create(NULL, &context), TESS_ERR_ARGUMENT, "TESSERA_SHM is 'off'");
}

static void a_time_out_names_the_collective_and_the_missing_rank(void **state) {
    for (int variant = 0; variant < 4; variant++) {
        setenv("TESSERA_SHM", variant % 2 ? "0" : "1", 1);
        const tess_stream_mode mode = variant / 2 ? TESS_STREAMS_THREADS : TESS_STREAMS_INLINE;
        tess_context *context = new_context((tess_context_opts){.stream_mode = mode});
        context->opts.timeout_seconds = 0.05; /* too short for creating the context */
        /* Rank 0 comes first, rank 2 after that has given up, and rank 1 never. */
        for (int32_t rank = 0; rank <= 2; rank += 2) {
            if (test_rank() == rank) {
                EXPECT_ERROR(
                    gather(context, 4), TESS_ERR_TIMEOUT,
                    "all-gather in 'forward layer.3': timed out after 0.05 s waiting for rank 1");
                EXPECT(tess_context_status(context) == TESS_ERR_TIMEOUT);
            }
            test_share_verdict(__FILE__, __LINE__);
        }
        abandon(&context);
    }
}

static void a_rank_that_comes_after_the_time_out_names_itself(void **state) {
    tess_context *context = new_context((tess_context_opts){.stream_mode = TESS_STREAMS_INLINE});
    context->opts.timeout_seconds = 0.2;
    /* Each waits for a message that never comes, once the one before it has given up. */
    float value;
    const tess_collective receive = {TESS_RECV, TESS_F32, .peer = (test_rank() + 1) % 3,
                                     .recv = &value, 1};
    for (int32_t rank = 0; rank < 3; rank++) {
        if (test_rank() == rank)
            EXPECT_ERROR(tess_group_run(tess_context_group(context), tess_context_stream(context),
                                        &receive, 1),
                         TESS_ERR_TIMEOUT,
                         rank < 2 ? "; rank 1, rank 2 have stalled" : "; rank 2 has stalled");
        test_share_verdict(__FILE__, __LINE__);
    }
    abandon(&context);
}

static void a_rank_that_leaves_ends_the_wait_at_once(void **state) {
    tess_context *context = new_context((tess_context_opts){0});
    if (test_rank() == 1) {
        tess_context_fail(context, tess_error_set(TESS_ERR_IO, "disk on fire"));
        EXPECT_ERROR(tess_context_destroy(&context), TESS_ERR_IO, "disk on fire");
    } else {
        EXPECT_ERROR(gather(context, 4), TESS_ERR_TRANSPORT, "rank 1 left the job");
    }
    test_share_verdict(__FILE__, __LINE__);
    EXPECT((tess_context_destroy(&context) == TESS_OK) == (test_rank() == 1));
}

static void collectives_of_different_sizes_are_an_error(void **state) {
    setenv("TESSERA_SHM", "direct", 1);
    for (int64_t numel = 4; numel < 1000000; numel *= 20000) {
        tess_context *context = new_context((tess_context_opts){0});
        EXPECT_ERROR(gather(context, numel + (test_rank() == 1)), TESS_ERR_MISMATCH,
                     "another kind or size");
        abandon(&context);
    }
}

static void a_short_message_is_an_error(void **state) {
    tess_context *context = new_context((tess_context_opts){0});
    char data[8] = {0};
    const tess_collective ops[] = {{TESS_SEND, TESS_U8, .peer = 1, .send = data, .numel = 5},
                                   {TESS_RECV, TESS_U8, .peer = 0, .recv = data, .numel = 8}};
    const tess_status status =
        tess_group_run(tess_context_group(context), tess_context_stream(context),
                       &ops[test_rank() % 2], test_rank() < 2);
    EXPECT_ERROR(status, test_rank() == 1 ? TESS_ERR_MISMATCH : TESS_OK,
                 test_rank() == 1 ? "rank 0 sent 5 bytes where 8 were expected" : NULL);
    abandon(&context);
}

static void each_failed_allocation_is_an_error_on_every_rank(void **state) {
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.stream_mode = TESS_STREAMS_THREADS);
    for (int hosts = 1; hosts <= 2; hosts++) {
        faked.two_hosts = hosts == 2;
        tess_context *context = NULL;
        int failures = 0;
        for (; !context; failures++) {
            faked.allocations = 0;
            faked.failing_allocation = test_rank() == 1 ? failures + 1 : 0;
            const tess_status status = tess_context_create(&opts, &context);
            if (test_rank() == 1) EXPECT((status == TESS_OK) == (faked.allocations <= failures));
            faked.failing_allocation = 0;
            ALL_TRUE(status == (context ? TESS_OK : TESS_ERR_MEMORY));
        }
        EXPECT(failures > 10);
        ALL_OK(tess_context_destroy(&context));
    }
}

#define LIST_CPU_TEST(name) CPU_TEST(name),

int main(void) {
    const struct CMUnitTest tests[] = {
        CPU_TEST(one_host_shares_memory_that_has_no_name),
        CPU_TEST(all_ranks_fall_back_to_mpi_if_one_cannot_share),
        CPU_TEST(a_file_size_limit_means_mpi_and_no_signal),
        CPU_TEST(small_operations_share_a_round),
        CPU_TEST(maximum_and_minimum_keep_nan),
        CPU_TEST(the_window_carries_everything_if_one_rank_cannot_read_its_peers),
        CPU_TEST(a_read_that_fails_later_is_an_error),
        CPU_TEST(an_unknown_sharing_setting_is_refused),
        CPU_TEST(a_time_out_names_the_collective_and_the_missing_rank),
        CPU_TEST(a_rank_that_comes_after_the_time_out_names_itself),
        CPU_TEST(a_rank_that_leaves_ends_the_wait_at_once),
        CPU_TEST(collectives_of_different_sizes_are_an_error),
        CPU_TEST(a_short_message_is_an_error),
        CPU_TEST(each_failed_allocation_is_an_error_on_every_rank),
        CPU_STREAM_TESTS(LIST_CPU_TEST) CPU_GEMM_TESTS(LIST_CPU_TEST)};
    return RUN_RANK_TESTS(tests);
}
