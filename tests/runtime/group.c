/* Agreement, host exchanges, and what the runtime adds to a back end's collectives. */
#include "dtensor/runtime/runtime.h"
#include "tests/runtime/suite.h"

#include <stdlib.h>
#include <string.h>

static tess_group *world(void) {
    return tess_context_group(test_context());
}

void one_ranks_failure_reaches_all(void **state) {
    NEED_RANKS(4);
    EXPECT_OK(tess_group_agree(world(), TESS_OK));
    tess_status mine = TESS_OK;
    if (test_rank() >= 2) mine = tess_error_set(TESS_ERR_IO, "disk %d is full", test_rank());
    mine = tess_group_agree(world(), mine);
    EXPECT_ERROR(mine, TESS_ERR_IO, "rank 2 (and 1 more): disk 2 is full");
    EXPECT_ERROR(tess_group_agree(world(), mine), TESS_ERR_IO, "rank 2 (and 1 more): disk 2");
    EXPECT_ERROR(tess_control_agree(&world()->control, TESS_OK, test_rank() == 3, "saving"),
                 TESS_ERR_MISMATCH, "saving: rank 0 and rank 3 passed different arguments");
}

void host_exchanges_move_the_right_bytes(void **state) {
    const int32_t rank = test_rank(), size = test_size();
    int32_t ranks[8], shared = rank;
    double values[] = {rank, rank};
    EXPECT_OK(tess_group_host_all_gather(world(), &rank, ranks, sizeof rank));
    EXPECT_OK(tess_group_host_broadcast(world(), &shared, sizeof shared, size - 1));
    EXPECT_OK(tess_group_host_all_reduce(world(), &values[0], 1, TESS_AVG));
    EXPECT_OK(tess_group_host_all_reduce(world(), &values[1], 1, TESS_MAX));
    for (int32_t i = 0; i < size; i++) EXPECT(ranks[i] == i);
    EXPECT(shared == size - 1 && values[0] == (size - 1) / 2.0 && values[1] == size - 1);

    void *text;
    size_t *offsets;
    ALL_OK(
        tess_control_gather(&world()->control, "abcdefgh", (size_t)rank, 0, &text, &offsets, "x"));
    EXPECT(!text == (rank != 0));
    if (text) {
        EXPECT(offsets[size] == (size_t)(size * (size - 1) / 2));
        EXPECT(memcmp(text, "aababcabcdabcde", offsets[size]) == 0);
    }
    free(text);
    free(offsets);

    tess_group *parity;
    ALL_OK(tess_group_split(world(), rank % 2, &parity));
    EXPECT(tess_group_rank(parity) == rank / 2 && tess_group_ranks(parity)[0] == rank % 2);
}

void all_to_all_takes_any_counts(void **state) {
    const int32_t rank = test_rank(), size = test_size();
    int64_t send_numels[8], recv_numels[8], sent = 0, from_others = 0;
    int32_t values[32] = {0};
    for (int32_t peer = 0; peer < size; peer++) {
        send_numels[peer] = (rank + 2 * peer + 1) % 4;
        recv_numels[peer] = (peer + 2 * rank + 1) % 4;
        if (peer != rank) from_others += recv_numels[peer];
        for (int32_t i = 0; i < send_numels[peer]; i++) values[sent++] = 100 * rank + 10 * peer + i;
    }
    void *recv = test_to_device(NULL, sizeof values);
    const int64_t before = tess_group_received_bytes(world());
    ALL_OK(tess_group_all_to_all(world(), test_stream(), test_to_device(values, sizeof values),
                                 send_numels, recv, recv_numels, TESS_I32));
    const int32_t *found = test_to_host(recv, sizeof values);
    for (int32_t peer = 0; peer < size; peer++) {
        for (int32_t i = 0; i < recv_numels[peer]; i++)
            EXPECT(*found++ == 100 * peer + 10 * rank + i);
    }
    EXPECT(*found == -1);
    EXPECT(tess_group_received_bytes(world()) - before == 4 * from_others);
}

void bad_collectives_are_refused(void **state) {
    void *data = test_to_device(NULL, 8);
    tess_stream *stream = test_stream();
    EXPECT_ERROR(tess_group_all_reduce(world(), stream, data, data, 1, TESS_I32, TESS_AVG),
                 TESS_ERR_ARGUMENT, "average of i32");
    EXPECT_ERROR(tess_group_broadcast(world(), stream, data, 1, TESS_F32, 9), TESS_ERR_ARGUMENT,
                 "peer 9");
    EXPECT_ERROR(tess_group_all_gather(world(), stream, data, data, INT64_MAX, TESS_F32),
                 TESS_ERR_ARGUMENT, "overflows");
    EXPECT_ERROR(tess_group_all_gather(world(), stream, NULL, data, 1, TESS_F32), TESS_ERR_ARGUMENT,
                 "NULL");
}

void the_checking_mode_names_what_each_rank_is_at(void **state) {
    NEED_RANKS(4);
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.check = true);
    tess_context *context;
    ALL_OK(tess_context_create(&opts, &context));
    tess_group *group = tess_context_group(context);
    tess_stream *stream = tess_context_stream(context);
    const int32_t rank = test_rank();
    float data[4] = {1, 1, 1, 1};

    tess_stream_range_begin(stream, "forward", rank == 2 ? "B" : "A");
    EXPECT_ERROR(tess_group_all_gather(group, stream, data + rank, data, 1, TESS_F32),
                 TESS_ERR_MISMATCH,
                 "rank 0 is at all-gather in 'forward A' (1 f32), but rank 2 is at all-gather in "
                 "'forward B'");
    tess_stream_range_end(stream);
    const tess_status skipped = rank == 1
                                    ? tess_group_agree(group, TESS_OK)
                                    : tess_group_broadcast(group, stream, data, 4, TESS_F32, 0);
    EXPECT_ERROR(skipped, TESS_ERR_MISMATCH, "rank 1 is at tess_group_agree");
    const tess_collective unmet = {TESS_SEND, TESS_F32, TESS_SUM, 1, data, NULL, 4};
    EXPECT_ERROR(tess_group_run(group, stream, &unmet, rank == 0), TESS_ERR_MISMATCH,
                 "do not match");

    EXPECT_OK(tess_group_all_reduce(group, stream, data, data, 4, TESS_F32, TESS_SUM));
    EXPECT_OK(tess_context_destroy(&context));
    EXPECT(data[3] == 4);
}
