/* A real tensor of 2^31 + 8 bytes on two ranks, whose counts and offsets overflow an int. */
#include "tests/dtensor/support.h"

#define NUMEL ((1LL << 31) + 8)

static const int64_t marked[] = {0, NUMEL / 2 - 1, NUMEL / 2, INT32_MAX, 1LL << 31, NUMEL - 1};

/* Writes the markers that lie in this rank's one box, or checks them. */
static void visit_markers(const tess_dtensor *dtensor, bool write) {
    const tess_sharded_tensor *shard = tess_dtensor_sharded(dtensor);
    for (size_t i = 0; i < TESS_COUNT_OF(marked) && shard->piece_count > 0; i++) {
        const int64_t index = marked[i] - shard->pieces->box.start[0];
        if (index < 0 || index >= shard->pieces->box.size[0]) continue;
        const tess_tensor one = {tess_element(shard->pieces->data, TESS_U8, index), TESS_U8};
        const values marker = VALUES((double)i + 1);
        if (write) write_values(&one, marker.items);
        expect_values(&one, marker);
    }
}

static void gather_markers(int64_t granule) {
    const tess_layout layout = {TESS_SHAPE(NUMEL), {TESS_SHARD_GRANULES(0, granule)}};
    tess_dtensor *shards = NULL, *whole = NULL;
    ALL_OK(tess_dtensor_create(test_mesh(2, 1), &layout, TESS_U8, NULL, &shards));
    visit_markers(shards, true);
    ALL_OK(tess_dtensor_redistribute(shards, NULL, &(tess_layout){layout.shape}, &whole));
    EXPECT(local_numel(whole) == NUMEL);
    visit_markers(whole, false);
    tess_dtensor_release(&shards);
    tess_dtensor_release(&whole);
}

static void markers_survive_an_all_gather(void **state) {
    gather_markers(1);
}

static void markers_survive_as_one_message(void **state) {
    gather_markers(NUMEL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(markers_survive_an_all_gather),
        RANK_TEST(markers_survive_as_one_message),
    };
    return RUN_RANK_TESTS(tests);
}
