/* Collectives and kernels on more than 2^31 elements, in one buffer of 2 GiB on each of two ranks.
 */
#include "dtensor/core/util.h"
#include "tests/support/harness.h"

#define NUMEL (((int64_t)1 << 31) + 8)
#define HALF (NUMEL / 2)

static const int64_t marks[] = {0, HALF - 1, HALF, INT32_MAX, (int64_t)1 << 31, NUMEL - 1};

static void set_marks(uint8_t *data) {
    for (size_t i = 0; i < TESS_COUNT_OF(marks); i++) {
        EXPECT_OK(tess_op_fill(test_stream(), data + marks[i], TESS_U8, 1,
                               (double)i + 10.0 * (test_rank() + 1)));
    }
}

/* Mark `i` of rank `r` is i + 10 * (r + 1); -1 stands for the sum over both ranks. */
static void expect_marks(const uint8_t *data, int first_half_from, int second_half_from) {
    for (int i = 0; i < (int)TESS_COUNT_OF(marks); i++) {
        const int from = marks[i] < HALF ? first_half_from : second_half_from;
        const int found = *(const uint8_t *)test_to_host(data + marks[i], 1);
        EXPECT_THAT(found == (from < 0 ? 2 * i + 30 : i + 10 * (from + 1)), "mark %d is %d", i,
                    found);
    }
}

static void markers_survive_every_collective(void **state) {
    NEED_RANKS(2);
    tess_group *world = tess_context_group(test_context());
    const int32_t rank = test_rank();
    void *memory;
    ALL_OK(tess_memory_alloc(test_context(), TESS_MEMORY_DEVICE, (size_t)NUMEL, &memory));
    uint8_t *data = memory;
    uint8_t *own = data + rank * HALF;
    EXPECT_OK(tess_op_fill(test_stream(), data, TESS_U8, NUMEL, 1));
    EXPECT(*(const uint8_t *)test_to_host(data + NUMEL - 1, 1) == 1);

    const struct {
        tess_collective op;
        int first_half_from, second_half_from;
    } cases[] = {
        {{TESS_ALL_GATHER, TESS_U8, TESS_SUM, 0, own, data, HALF}, 0, 1},
        {{TESS_REDUCE_SCATTER, TESS_U8, TESS_SUM, 0, data, own, HALF},
         rank ? 1 : -1,
         rank ? -1 : 0},
        {{TESS_ALL_REDUCE, TESS_U8, TESS_SUM, 0, data, data, NUMEL}, -1, -1},
        {{TESS_BROADCAST, TESS_U8, TESS_SUM, 1, data, data, NUMEL}, 1, 1},
        {{rank ? TESS_RECV : TESS_SEND, TESS_U8, TESS_SUM, 1 - rank, data, data, NUMEL}, 0, 0},
    };
    for (size_t i = 0; i < TESS_COUNT_OF(cases); i++) {
        set_marks(data);
        ALL_OK(tess_group_run(world, test_stream(), &cases[i].op, 1));
        expect_marks(data, cases[i].first_half_from, cases[i].second_half_from);
    }
    tess_memory_free(test_context(), data);
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(markers_survive_every_collective)};
    return RUN_RANK_TESTS(tests);
}
