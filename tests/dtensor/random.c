/* Random fills on four ranks: independent of the layout, and of the right distribution. */
#include "tests/dtensor/support.h"

#include <math.h>
#include <tessera/random.h>

enum { UNIFORM, NORMAL, DROPOUT, DRAW_COUNT };

/* One draw of each kind from one generator, gathered. */
static void draw_all(tess_mesh *mesh, const tess_layout *layout, tess_memory memory, uint64_t seed,
                     const double **draws) {
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.memory = memory);
    const tess_tensor whole = device_tensor(layout->shape, TESS_F32, NULL);
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_create(mesh, layout, TESS_F32, &opts, &dtensor));
    const tess_sharded_tensor *shard = tess_dtensor_sharded(dtensor);
    tess_rng rng = {.seed = seed};
    for (int kind = 0; kind < DRAW_COUNT; kind++) {
        if (kind == UNIFORM) EXPECT_OK(tess_random_uniform(test_stream(), &rng, shard, -1, 3));
        if (kind == NORMAL) EXPECT_OK(tess_random_normal(test_stream(), &rng, shard, 5, 2));
        if (kind == DROPOUT) EXPECT_OK(tess_random_dropout_mask(test_stream(), &rng, shard, 0.75F));
        ALL_OK(tess_dtensor_full_tensor(dtensor, TESS_EVERY_RANK, &whole));
        draws[kind] = read_values(&whole);
    }
    EXPECT(rng.seed == seed && rng.draw == DRAW_COUNT);
    tess_dtensor_release(&dtensor);
}

static int64_t count_equal(const double *a, const double *b, int64_t numel) {
    int64_t equal = 0;
    for (int64_t i = 0; i < numel; i++) equal += a[i] == b[i];
    return equal;
}

static void one_seed_gives_the_same_bits_on_any_layout(void **state) {
    const tess_shape shape = TESS_SHAPE(5, 7);
    const tess_part parts[] = {{"a", 3}, {"b", 4, 0, 2, true}};
    const tess_layout layouts[] = {{shape, {TESS_SHARD(0), TESS_SHARD(1)}},
                                   {shape, {TESS_SHARD(1), TESS_REPLICATE}},
                                   {shape, {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(0)}},
                                   {shape, {TESS_SHARD(0), TESS_SHARD_PARTS}, parts, 2, 1}};
    tess_mesh *meshes[] = {test_mesh(2, 2), test_mesh(4, 1), test_mesh(1, 4)};
    const double *expected[DRAW_COUNT], *found[DRAW_COUNT];
    draw_all(meshes[0], &(tess_layout){shape}, TESS_MEMORY_DEVICE, 7, expected);
    for (size_t m = 0; m < TESS_COUNT_OF(meshes); m++) {
        for (size_t i = 0; i < TESS_COUNT_OF(layouts); i++) {
            draw_all(meshes[m], &layouts[i], (tess_memory)((m + i) % 3), 7, found);
            for (int kind = 0; kind < DRAW_COUNT; kind++) {
                EXPECT(count_equal(found[kind], expected[kind], 35) == 35);
            }
        }
    }
    draw_all(meshes[0], &layouts[0], TESS_MEMORY_DEVICE, 8, found);
    EXPECT(count_equal(found[UNIFORM], expected[UNIFORM], 35) == 0);
}

/* Allows five standard errors in the mean, and a twentieth in the deviation. */
static void expect_moments(const double *items, int64_t numel, double mean, double deviation) {
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < numel; i++) {
        sum += items[i];
        squares += (items[i] - mean) * (items[i] - mean);
    }
    EXPECT_NEAR(sum / (double)numel, mean, 5 * deviation / sqrt((double)numel));
    EXPECT_NEAR(sqrt(squares / (double)numel), deviation, deviation / 20);
}

static void draws_have_their_distributions(void **state) {
    enum { NUMEL = 10000 };
    const double *draws[DRAW_COUNT];
    draw_all(test_mesh(4, 1), &(tess_layout){TESS_SHAPE(NUMEL), {TESS_SHARD(0)}},
             TESS_MEMORY_DEVICE, 1, draws);
    expect_moments(draws[UNIFORM], NUMEL, 1, 4 / sqrt(12));
    expect_moments(draws[NORMAL], NUMEL, 5, 2);
    expect_moments(draws[DROPOUT], NUMEL, 1, sqrt(3));
    for (int64_t i = 0; i < NUMEL; i++) {
        EXPECT(draws[UNIFORM][i] >= -1 && draws[UNIFORM][i] < 3);
        EXPECT(draws[DROPOUT][i] == 0 || draws[DROPOUT][i] == 4);
    }
}

static void the_next_draw_differs_and_a_copied_state_replays(void **state) {
    tess_dtensor *mask =
        counting_dtensor(test_mesh(4, 1), &(tess_layout){TESS_SHAPE(200)}, TESS_BOOL);
    tess_rng rng = {.seed = 3}, saved = rng;
    tess_rng *const generators[] = {&rng, &rng, &saved};
    const double *masks[3];
    for (int i = 0; i < 3; i++) {
        EXPECT_OK(tess_random_dropout_mask(test_stream(), generators[i], tess_dtensor_sharded(mask),
                                           0.5F));
        masks[i] = read_values(tess_dtensor_local(mask));
    }
    EXPECT(count_equal(masks[0], masks[1], 200) < 140);
    EXPECT(count_equal(masks[0], masks[2], 200) == 200);
    tess_dtensor_release(&mask);
}

static void limits_are_exact_and_bad_arguments_draw_nothing(void **state) {
    tess_mesh *mesh = test_mesh(4, 1);
    const tess_layout layout = {TESS_SHAPE(3)};
    tess_dtensor *floats = counting_dtensor(mesh, &layout, TESS_BF16);
    tess_dtensor *integers = counting_dtensor(mesh, &layout, TESS_I32), *meta = NULL;
    ALL_OK(tess_dtensor_create_meta(mesh, &layout, TESS_F32, NULL, &meta));
    const tess_sharded_tensor *shard = tess_dtensor_sharded(floats);
    tess_stream *stream = test_stream();
    tess_rng rng = {0};
    EXPECT_ERROR(tess_random_uniform(stream, &rng, shard, 2, 1), TESS_ERR_ARGUMENT, "[2, 1)");
    EXPECT_ERROR(tess_random_normal(stream, &rng, shard, 0, -1), TESS_ERR_ARGUMENT, "deviation -1");
    EXPECT_ERROR(tess_random_dropout_mask(stream, &rng, shard, NAN), TESS_ERR_ARGUMENT, "[0, 1]");
    EXPECT_ERROR(tess_random_normal(stream, &rng, tess_dtensor_sharded(integers), 0, 1),
                 TESS_ERR_ARGUMENT, "not i32");
    EXPECT_ERROR(tess_random_normal(stream, &rng, tess_dtensor_sharded(meta), 0, 1), TESS_ERR_STATE,
                 "no storage");
    EXPECT(rng.draw == 0);

    EXPECT_OK(tess_random_normal(stream, &rng, shard, 2, 0));
    expect_values(tess_dtensor_local(floats), VALUES(2, 2, 2));
    EXPECT_OK(tess_random_dropout_mask(stream, &rng, shard, 0));
    expect_values(tess_dtensor_local(floats), VALUES(1, 1, 1));
    EXPECT_OK(tess_random_dropout_mask(stream, &rng, shard, 1));
    expect_values(tess_dtensor_local(floats), VALUES(0, 0, 0));
    tess_dtensor_release(&floats);
    tess_dtensor_release(&integers);
    tess_dtensor_release(&meta);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(one_seed_gives_the_same_bits_on_any_layout),
        RANK_TEST(draws_have_their_distributions),
        RANK_TEST(the_next_draw_differs_and_a_copied_state_replays),
        RANK_TEST(limits_are_exact_and_bad_arguments_draw_nothing),
    };
    return RUN_RANK_TESTS(tests);
}
