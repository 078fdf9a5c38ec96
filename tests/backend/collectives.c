/* The streams, events and collectives of a back end. */
#include "tests/backend/cases.h"

#include <stdlib.h>

/* In elements of f32, more than one round of shared memory. */
#define LONG_NUMEL 70001

/* One operation with its buffers, and what its receive buffer must hold in the end. */
typedef struct planned {
    tess_collective op;
    buffer send, recv;
} planned;

static tess_group *world(void) {
    return tess_context_group(test_context());
}

/* Small whole numbers, so that sums are exact in every type and order. */
static double input(const tess_collective *op, int32_t member, int64_t i) {
    const int64_t value = (i * 7 + i / 251 + member * (5 + i % 3) + op->numel) % 17;
    if (op->dtype == TESS_BOOL) return value > 11;
    return (double)(op->dtype >= TESS_U8 ? value : value - 8);
}

static double reduced(const tess_collective *op, int32_t size, int64_t i) {
    double total = input(op, 0, i);
    for (int32_t member = 1; member < size; member++) {
        const double value = input(op, member, i);
        if (op->op == TESS_SUM) total += value;
        if (op->op == TESS_MAX) total = fmax(total, value);
        if (op->op == TESS_MIN) total = fmin(total, value);
    }
    return total;
}

static double output(const tess_collective *op, const tess_group *group, int64_t i) {
    const int32_t size = tess_group_size(group);
    switch (op->kind) {
    case TESS_ALL_GATHER: return input(op, (int32_t)(i / op->numel), i % op->numel);
    case TESS_REDUCE_SCATTER: return reduced(op, size, tess_group_rank(group) * op->numel + i);
    case TESS_ALL_REDUCE: return reduced(op, size, i);
    default: return input(op, op->peer, i);
    }
}

static planned plan(const tess_group *group, tess_collective op, bool in_place) {
    const int32_t rank = tess_group_rank(group);
    const int64_t send_numel =
        op.numel * (op.kind == TESS_REDUCE_SCATTER ? tess_group_size(group) : 1);
    const int64_t recv_numel = op.numel * (op.kind == TESS_ALL_GATHER ? tess_group_size(group) : 1);
    const int64_t send_at = in_place && op.kind == TESS_ALL_GATHER ? rank * op.numel : 0;
    const int64_t recv_at = in_place && op.kind == TESS_REDUCE_SCATTER ? rank * op.numel : 0;
    const int64_t numel = in_place ? tess_max(send_numel, recv_numel) : send_numel;
    double *values = test_host((size_t)numel * sizeof *values);
    for (int64_t i = 0; i < send_numel; i++) values[send_at + i] = input(&op, rank, i);

    planned p = {op, buffer_of(op.dtype, values, numel, rank % 2)};
    p.recv = in_place ? p.send : buffer_of(op.dtype, NULL, recv_numel, 1);
    p.op.send = tess_element(p.send.data, op.dtype, send_at);
    p.op.recv = tess_element(p.recv.data, op.dtype, recv_at);
    if (op.kind == TESS_BROADCAST && rank != op.peer && !in_place) p.op.send = NULL;
    for (int64_t i = 0; i < recv_numel; i++) p.recv.values[recv_at + i] = output(&op, group, i);
    return p;
}

static void expect_result(const planned *p) {
    const bool kept = p->send.data == p->recv.data || EXPECT_BUFFER(&p->send, p->send.values, 0, 0);
    EXPECT_THAT(EXPECT_BUFFER(&p->recv, p->recv.values, 0, 0) && kept, "in a %s of %" PRId64,
                tess_collective_name(p->op.kind), p->op.numel);
}

static void check(tess_group *group, tess_collective op, bool in_place) {
    const planned p = plan(group, op, in_place);
    EXPECT_OK(tess_group_run(group, test_stream(), &p.op, 1));
    expect_result(&p);
}

static void check_sizes(tess_collective_kind kind) {
    const int64_t long_numel = kind == TESS_ALL_REDUCE ? 3 * LONG_NUMEL + 2 : LONG_NUMEL;
    const int64_t sizes[] = {0, 1, 7, 2053, 16384, long_numel};
    for (int32_t i = 0; i < 2 * (int32_t)TESS_COUNT_OF(sizes); i++) {
        const tess_collective op = {kind, TESS_F32, .peer = i % test_size(), .numel = sizes[i / 2]};
        check(world(), op, i % 2);
    }
}

static void all_gather_in_and_out_of_place(void **state) {
    check_sizes(TESS_ALL_GATHER);
}

static void reduce_scatter_in_and_out_of_place(void **state) {
    check_sizes(TESS_REDUCE_SCATTER);
}

static void all_reduce_in_and_out_of_place(void **state) {
    check_sizes(TESS_ALL_REDUCE);
}

static void broadcast_in_and_out_of_place(void **state) {
    check_sizes(TESS_BROADCAST);
}

/* Several rounds of the larger slots that MPI has. */
static void collectives_of_megabytes(void **state) {
    const char *sharing = getenv("TESSERA_SHM");
    if (!sharing || strcmp(sharing, "0") != 0) test_skip(__FILE__, __LINE__);
    const int64_t numel = (5 << 20) / 8 / test_size() + 3;
    for (tess_collective_kind kind = TESS_ALL_GATHER; kind <= TESS_BROADCAST; kind++) {
        const int64_t count = kind == TESS_ALL_REDUCE ? numel * test_size() : numel;
        check(world(), (tess_collective){kind, TESS_F64, .numel = count}, true);
    }
}

static void every_type_is_moved(void **state) {
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        check(world(), (tess_collective){TESS_ALL_GATHER, dtype, .numel = 37}, dtype % 2);
        check(world(), (tess_collective){TESS_BROADCAST, dtype, .numel = 37}, dtype % 2);
    }
}

static void reductions_in_every_type(void **state) {
    const tess_reduce_op ops[] = {TESS_SUM, TESS_MAX, TESS_MIN};
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        if (dtype == TESS_F8_E4M3 || dtype == TESS_F8_E5M2) continue;
        for (size_t i = dtype == TESS_BOOL; i < TESS_COUNT_OF(ops); i++) {
            check(world(), (tess_collective){TESS_ALL_REDUCE, dtype, ops[i], .numel = 1061}, i % 2);
            check(world(), (tess_collective){TESS_REDUCE_SCATTER, dtype, ops[i], .numel = 37},
                  i % 2);
        }
    }
}

static void every_rank_gets_the_same_bits_every_time(void **state) {
    for (int i = 0; i < COMPUTE_TYPES; i++) {
        const int64_t numel = i == 0 ? 50021 : 5003;
        const tess_dtype dtype = compute_types[i];
        const buffer x = buffer_of_noise(dtype, (uint64_t)test_rank(), numel, 0);
        const buffer sums[] = {buffer_of(dtype, NULL, numel, 0), buffer_of(dtype, NULL, numel, 0)};
        for (int run = 0; run < 2; run++) {
            EXPECT_OK(tess_group_all_reduce(world(), test_stream(), x.data, sums[run].data, numel,
                                            dtype, TESS_SUM));
        }
        double *first = buffer_read(&sums[0]);
        ALL_OK(tess_group_host_broadcast(world(), first, (size_t)numel * sizeof *first, 0));
        EXPECT_BUFFER(&sums[1], first, 0, 0);
        if (test_device() != TESS_DEVICE_CPU) continue;
        /* The CPU promises more: rank order, in f32, rounded once. */
        for (int64_t j = 0; j < numel; j++) {
            float sum = 0;
            for (int32_t rank = 0; rank < test_size(); rank++) {
                sum += (float)rounded(dtype, noise((uint64_t)rank, j));
            }
            first[j] = rounded(dtype, sum);
        }
        EXPECT_BUFFER(&sums[0], first, 0, 0);
    }
}

static void a_batch_mixes_kinds_types_and_sizes(void **state) {
    enum { COUNT = 330 };
    const tess_dtype types[] = {TESS_F32, TESS_U8, TESS_BF16, TESS_F64, TESS_I32};
    planned *plans = test_host(COUNT * sizeof *plans);
    tess_collective *batch = test_host(COUNT * sizeof *batch);
    for (int i = 0; i < COUNT; i++) {
        const tess_collective op = {i < 60 ? (tess_collective_kind)(i % 4) : TESS_ALL_GATHER,
                                    types[i % 5], .peer = i % 7 % test_size(),
                                    .numel = i < 60 && i % 7 == 2 ? 9001 + i : i % 23};
        plans[i] = plan(world(), op, i % 3 == 0);
        batch[i] = plans[i].op;
    }
    EXPECT_OK(tess_group_run(world(), test_stream(), batch, COUNT));
    memset(batch, 0, COUNT * sizeof *batch); /* the back end has its own copy */
    for (int i = 0; i < COUNT; i++) expect_result(&plans[i]);
}

static void a_batch_holds_many_large_operations(void **state) {
    enum { COUNT = 130, NUMEL = 4099 };
    NEED_RANKS_THAT(ranks <= 2);
    planned *plans = test_host(COUNT * sizeof *plans);
    tess_collective batch[COUNT];
    for (int i = 0; i < COUNT; i++) {
        plans[i] =
            plan(world(), (tess_collective){TESS_ALL_GATHER, TESS_F64, .numel = NUMEL + i}, true);
        batch[i] = plans[i].op;
    }
    EXPECT_OK(tess_group_run(world(), test_stream(), batch, COUNT));
    for (int i = 0; i < COUNT; i++) expect_result(&plans[i]);
}

static int64_t message_numel(int32_t from, int32_t to, int32_t number) {
    return from == 0 && number == 1 ? LONG_NUMEL : (from + 2 * to + number) % 4 * 5;
}

static uint64_t message_seed(uint64_t from, uint64_t to, uint64_t number) {
    return number + 10 * from + 100 * to;
}

static void messages_of_a_pair_match_in_order(void **state) {
    enum { MESSAGES = 3 };
    const int32_t count = MESSAGES * test_size();
    tess_collective *batch = test_host(2 * (size_t)count * sizeof *batch);
    buffer *received = test_host((size_t)count * sizeof *received);
    for (int32_t i = 0; i < count; i++) {
        const int32_t peer = i % test_size();
        const int32_t number = i / test_size();
        const int64_t sent = message_numel(test_rank(), peer, number);
        const buffer out =
            buffer_of_noise(TESS_BF16, message_seed(test_rank(), peer, number), sent, 1);
        received[i] = buffer_of(TESS_BF16, NULL, message_numel(peer, test_rank(), number), 1);
        for (int64_t j = 0; j < received[i].numel; j++) {
            received[i].values[j] =
                rounded(TESS_BF16, noise(message_seed(peer, test_rank(), number), j));
        }
        batch[i] =
            (tess_collective){TESS_SEND, TESS_BF16, .peer = peer, .send = out.data, .numel = sent};
        batch[count + i] = (tess_collective){TESS_RECV, TESS_BF16, .peer = peer,
                                             .recv = received[i].data, .numel = received[i].numel};
    }
    EXPECT_OK(tess_group_run(world(), test_stream(), batch, 2 * count));
    for (int32_t i = 0; i < count; i++) EXPECT_BUFFER(&received[i], received[i].values, 0, 0);
}

static void ranks_with_no_messages_pass_an_empty_batch(void **state) {
    NEED_RANKS_THAT(ranks >= 2);
    const int32_t last = test_size() - 1;
    const buffer x = buffer_of_one(TESS_I64, test_rank());
    const tess_collective op = {test_rank() == last ? TESS_SEND : TESS_RECV,
                                TESS_I64,
                                .peer = last - test_rank(),
                                x.data,
                                x.data,
                                1};
    EXPECT_OK(tess_group_run(world(), test_stream(), &op, test_rank() == 0 || test_rank() == last));
    EXPECT_BUFFER(&x, (double[]){test_rank() == 0 ? last : test_rank()}, 0, 0);
    check(world(), (tess_collective){TESS_ALL_REDUCE, TESS_F32, .numel = 5}, true);
}

static void groups_follow_their_own_order_of_ranks(void **state) {
    int32_t *ranks = test_host((size_t)test_size() * sizeof *ranks);
    for (int32_t i = 0; i < test_size(); i++) ranks[i] = test_size() - 1 - i;
    tess_group *groups[2];
    ALL_OK(tess_group_get(test_context(), ranks, test_size(), &groups[0]));
    ALL_OK(tess_group_split(groups[0], test_rank() % 2, &groups[1]));
    for (int i = 0; i < 8; i++) {
        check(groups[i % 2],
              (tess_collective){(tess_collective_kind)(i / 2), TESS_F32, .numel = 3001}, false);
    }
}

/* Each all-reduce needs the one before it, and only the group's order says so. */
static void a_group_keeps_its_order_across_streams(void **state) {
    NEED_RANKS_THAT(ranks >= 2);
    enum { STREAMS = 3, CALLS = 9, NUMEL = 1500 };
    const buffer x = buffer_of(TESS_F64, noise_array(1, NUMEL, 1), NUMEL, 0);
    ALL_OK(tess_stream_sync(test_stream()));
    tess_stream *streams[STREAMS];
    for (int i = 0; i < STREAMS; i++) {
        ALL_OK(tess_stream_create(test_context(), "side", TESS_STREAM_COMMUNICATION, &streams[i]));
    }
    for (int call = 0; call < CALLS; call++) {
        EXPECT_OK(tess_group_all_reduce(world(), streams[(call + test_rank()) % STREAMS], x.data,
                                        x.data, NUMEL, TESS_F64, TESS_SUM));
    }
    for (int i = 0; i < STREAMS; i++) tess_stream_release(&streams[i]);
    for (int64_t i = 0; i < NUMEL; i++) x.values[i] *= pow(test_size(), CALLS);
    EXPECT_BUFFER(&x, x.values, 1e-14, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(all_gather_in_and_out_of_place),
                                       RANK_TEST(reduce_scatter_in_and_out_of_place),
                                       RANK_TEST(all_reduce_in_and_out_of_place),
                                       RANK_TEST(broadcast_in_and_out_of_place),
                                       RANK_TEST(collectives_of_megabytes),
                                       RANK_TEST(every_type_is_moved),
                                       RANK_TEST(reductions_in_every_type),
                                       RANK_TEST(every_rank_gets_the_same_bits_every_time),
                                       RANK_TEST(a_batch_mixes_kinds_types_and_sizes),
                                       RANK_TEST(a_batch_holds_many_large_operations),
                                       RANK_TEST(messages_of_a_pair_match_in_order),
                                       RANK_TEST(ranks_with_no_messages_pass_an_empty_batch),
                                       RANK_TEST(groups_follow_their_own_order_of_ranks),
                                       RANK_TEST(a_group_keeps_its_order_across_streams),
                                       STREAM_TESTS(LIST_TEST)};
    return RUN_RANK_TESTS(tests);
}
