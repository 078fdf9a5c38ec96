/* Whole training runs against the unsharded reference, and against each other bit for bit. */
#include "tests/shard/toy.h"

enum { MAX_CHOICES = 6, CANDIDATES = 200 };

static const int choices[FACTORS] = {[STRATEGY] = 6,
                                     [FLAT] = 2,
                                     [REPLICAS] = 3,
                                     [PRECISION] = 5,
                                     [OFFLOAD] = 4,
                                     [RESHARD] = 4,
                                     [KEEP_AFTER_BACKWARD] = 2,
                                     [ACCUMULATION] = 4,
                                     [DEFER_JOIN] = 2,
                                     [DEPTH] = 3,
                                     [BACKWARD_PREFETCH] = 3,
                                     [EXPLICIT_PREFETCH] = 4,
                                     [NESTED] = 2,
                                     [RECOMPUTE] = 3,
                                     [HOOK] = 3,
                                     [EXPERTS] = 3,
                                     [EXPERT_DEPTH] = 2,
                                     [FORCED_SUM] = 2,
                                     [SHARDED_IN_BACKWARD] = 2,
                                     [NORM] = 3,
                                     [EVALUATE] = 2};

/* Hands out configurations until every two choices have met in one. */
typedef struct pairing {
    bool met[FACTORS][MAX_CHOICES][FACTORS][MAX_CHOICES];
    uint64_t random;
} pairing;

static int count_new_pairs(pairing *pairs, const toy_config *config, bool mark) {
    int count = 0;
    for (int a = 0; a < FACTORS; a++) {
        for (int b = 0; b < a; b++) {
            bool *met = &pairs->met[a][config->choice[a]][b][config->choice[b]];
            count += !*met;
            *met = *met || mark;
        }
    }
    return count;
}

static bool find_unmet_pair(const pairing *pairs, int *a, int *i, int *b, int *j) {
    for (*a = 0; *a < FACTORS; ++*a)
        for (*b = 0; *b < *a; ++*b)
            for (*i = 0; *i < choices[*a]; ++*i)
                for (*j = 0; *j < choices[*b]; ++*j)
                    if (!pairs->met[*a][*i][*b][*j]) return true;
    return false;
}

static bool next_config(pairing *pairs, toy_config *best) {
    int a, i, b, j, most = 0;
    if (!find_unmet_pair(pairs, &a, &i, &b, &j)) return false;
    for (int candidate = 0; candidate < CANDIDATES; candidate++) {
        toy_config config;
        for (int factor = 0; factor < FACTORS; factor++) {
            pairs->random = tess_digest_int(pairs->random, factor);
            config.choice[factor] = (int)(pairs->random % (uint64_t)choices[factor]);
        }
        config.choice[a] = i;
        config.choice[b] = j;
        const int count = count_new_pairs(pairs, &config, false);
        if (count > most) *best = config;
        most = (int)tess_max(most, count);
    }
    count_new_pairs(pairs, best, true);
    return true;
}

static uint64_t train(tess_context *context, toy_config config) {
    toy *model = toy_create(context, config, NULL);
    toy_train_and_compare(model);
    const uint64_t digest = toy_digest(model);
    toy_release(model);
    return digest;
}

static tess_context *context_with(tess_stream_mode mode, const char *held_back, uint32_t seed) {
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.stream_mode = mode, .delay_seed = seed, .delay_stream = held_back);
    tess_context *context = NULL;
    ALL_OK(tess_context_create(&opts, &context));
    return context;
}

static void every_pair_of_policies_trains_to_the_reference(void **state) {
    pairing *pairs = test_host(sizeof *pairs);
    pairs->random = (uint64_t)test_size();
    for (toy_config config = {{0}}; next_config(pairs, &config);) train(test_context(), config);
}

/* Only in f32 is the comparison tight, and the ways to accumulate differ with all three. */
static void every_strategy_accumulates_in_both_storages(void **state) {
    for (int strategy = 0; strategy < choices[STRATEGY]; strategy++)
        for (int accumulation = 1; accumulation < choices[ACCUMULATION]; accumulation++)
            train(test_context(), (toy_config){{[STRATEGY] = strategy,
                                                [ACCUMULATION] = accumulation,
                                                [FLAT] = (strategy + accumulation) % 2}});
}

static void a_hook_group_with_two_experts_trains_to_the_reference(void **state) {
    NEED_RANKS_THAT(ranks % 2 == 0);
    for (int flat = 0; flat < 2; flat++)
        train(test_context(),
              (toy_config){
                  {[STRATEGY] = TESS_FULL_SHARD, [FLAT] = flat, [RECOMPUTE] = 1, [EXPERTS] = 1}});
}

/* On four ranks the dense weights lie on 2 x 2, and each expert on 2 x 1. */
static void hybrid_experts_train_beside_hybrid_and_other_dense_weights(void **state) {
    NEED_RANKS(4);
    static const int strategies[] = {TESS_HYBRID_SHARD, TESS_FULL_SHARD, 0};
    for (int i = 0; i < 6; i++)
        train(test_context(), (toy_config){{[STRATEGY] = strategies[i % 3],
                                            [FLAT] = i / 3,
                                            [ACCUMULATION] = i % 4,
                                            [EXPERTS] = 2}});
}

static void delayed_streams_give_the_bits_of_inline_ones(void **state) {
    NEED_CPU();
    NEED_RANKS(4);
    static const char *const streams[] = {"compute",      "all-gather",  "reduce-scatter",
                                          "all-reduce",   "offload",     "hook",
                                          "all-gather 2", "all-reduce 2"};
    static const toy_config configs[] = {{{[STRATEGY] = TESS_HYBRID_SHARD,
                                           [OFFLOAD] = 1,
                                           [ACCUMULATION] = 1,
                                           [DEFER_JOIN] = 1,
                                           [PRECISION] = 2,
                                           [HOOK] = 2}},
                                         {{[STRATEGY] = 0,
                                           [FLAT] = 1,
                                           [ACCUMULATION] = 1,
                                           [DEFER_JOIN] = 1,
                                           [EXPERTS] = 1,
                                           [RESHARD] = 3,
                                           [DEPTH] = 1,
                                           [EXPLICIT_PREFETCH] = 1}},
                                         {{[STRATEGY] = TESS_HYBRID_SHARD,
                                           [ACCUMULATION] = 1,
                                           [DEFER_JOIN] = 1,
                                           [PRECISION] = 2,
                                           [EXPERTS] = 2,
                                           [EXPLICIT_PREFETCH] = 3}}};
    uint64_t digests[TESS_COUNT_OF(configs)];
    tess_context *context = context_with(TESS_STREAMS_INLINE, NULL, 0);
    for (size_t i = 0; i < TESS_COUNT_OF(configs); i++) digests[i] = train(context, configs[i]);
    ALL_OK(tess_context_destroy(&context));

    for (uint32_t s = 0; s < TESS_COUNT_OF(streams); s++) {
        context = context_with(TESS_STREAMS_DELAYED, streams[s], s + 1);
        for (size_t i = 0; i < TESS_COUNT_OF(configs); i++)
            EXPECT_THAT(train(context, configs[i]) == digests[i],
                        "configuration %zu differs with the %s stream held back", i, streams[s]);
        ALL_OK(tess_context_destroy(&context));
    }
}

static void roots_share_streams_and_arena(void **state) {
    const toy_config config = {{[STRATEGY] = TESS_FULL_SHARD, [PRECISION] = 2, [DEFER_JOIN] = 1}};
    tess_stats before = TESS_STATS, alone = TESS_STATS, shared = TESS_STATS;
    tess_context_stats(test_context(), &before);
    toy *first = toy_create(test_context(), config, NULL);
    tess_context_stats(test_context(), &alone);
    toy *second = toy_create(test_context(), config, first);
    tess_context_stats(test_context(), &shared);
    EXPECT(shared.device_bytes - alone.device_bytes < alone.device_bytes - before.device_bytes);

    /* Interleaved like two chunks of a pipeline, each ends as it would have alone. */
    for (int step = 0; step < TOY_STEPS; step++) {
        toy_forward(first);
        toy_forward(second);
        toy_backward(second);
        toy_backward(first);
        EXPECT_OK(tess_optim_step(first->optim));
        EXPECT_OK(tess_optim_step(second->optim));
    }
    const uint64_t expected = train(test_context(), config);
    EXPECT(toy_digest(first) == expected && toy_digest(second) == expected);
    toy_release(first);
    toy_step(second);
    toy_release(second);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(every_pair_of_policies_trains_to_the_reference),
        RANK_TEST(every_strategy_accumulates_in_both_storages),
        RANK_TEST(a_hook_group_with_two_experts_trains_to_the_reference),
        RANK_TEST(hybrid_experts_train_beside_hybrid_and_other_dense_weights),
        RANK_TEST(delayed_streams_give_the_bits_of_inline_ones),
        RANK_TEST(roots_share_streams_and_arena),
    };
    return RUN_RANK_TESTS(tests);
}
