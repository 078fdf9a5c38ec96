/* The scheduling rules, asserted on recorded stream operations. Runs on four ranks with threads. */
#include "tests/shard/toy.h"
#include "tests/shard/trace.h"

#include <stdio.h>
#include <string.h>

#define CONFIG(...) ((toy_config){{__VA_ARGS__}})

/* Records the second step, which must neither allocate nor wait. */
static const trace *steady_step(toy_config config) {
    tess_stats before = TESS_STATS, after = TESS_STATS;
    toy *model = toy_create(test_context(), config, NULL);
    toy_step(model);
    tess_context_stats(test_context(), &before);
    trace *recorded = trace_start(test_context());
    toy_step(model);
    trace_stop(recorded);
    tess_context_stats(test_context(), &after);
    EXPECT(after.allocations == before.allocations && recorded->host_waits == 0);
    toy_release(model);
    return recorded;
}

static void each_strategy_makes_its_own_collectives(void **state) {
    static const struct {
        tess_strategy strategy;
        int32_t gathers, scatters, all_reduces, group_size;
    } rows[] = {{TESS_FULL_SHARD, 2, 1, 0, 4},
                {TESS_SHARD_GRAD_OP, 1, 1, 0, 4},
                {TESS_NO_SHARD, 0, 0, 1, 4},
                {TESS_HYBRID_SHARD, 2, 1, 1, 2},
                {TESS_HYBRID_ZERO2, 1, 1, 1, 2}};
    for (size_t i = 0; i < TESS_COUNT_OF(rows); i++) {
        const trace *t = steady_step(CONFIG([STRATEGY] = rows[i].strategy, [FLAT] = i % 2));
        EXPECT(trace_count(t, "all-gather layer2") == rows[i].gathers);
        EXPECT(trace_count(t, "reduce-scatter layer2") == rows[i].scatters);
        EXPECT(trace_count(t, "all-reduce layer2") == rows[i].all_reduces);
        EXPECT(tess_group_size(trace_find(t, 0, "all-* layer2")->group) == rows[i].group_size);
        /* The tied table travels once each way, and only after its last use. */
        EXPECT(trace_count(t, "all-gather embed") == (rows[i].gathers > 0));
        EXPECT(trace_count(t, "reduce-scatter embed") == rows[i].scatters);
        EXPECT(trace_follows(
            trace_find(t, 0, "%s embed", rows[i].scatters ? "reduce-scatter" : "all-reduce"),
            trace_find(t, 0, "backward embed")));
    }
}

static void reshard_settings_decide_what_is_gathered_again(void **state) {
    const trace *t = steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [RESHARD] = 3));
    EXPECT(tess_group_size(trace_find(t, 0, "all-gather layer1")->group) == 4);
    EXPECT(tess_group_size(trace_find(t, 1, "all-gather layer1")->group) == 2);

    t = steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [ACCUMULATION] = 1, [RESHARD] = 2));
    EXPECT(trace_count(t, "all-gather layer1") == 3);
    t = steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [ACCUMULATION] = 1 + TESS_SYNC_NONE,
                           [RESHARD] = 2, [KEEP_AFTER_BACKWARD] = 1));
    EXPECT(trace_count(t, "all-gather layer1") == 1 &&
           trace_count(t, "reduce-scatter layer1") == 1);
}

static void hybrid_accumulation_all_reduces_once(void **state) {
    for (int precision = 0; precision <= 2; precision += 2) {
        toy *model = toy_create(test_context(),
                                CONFIG([STRATEGY] = TESS_HYBRID_SHARD, [PRECISION] = precision,
                                       [ACCUMULATION] = 1 + TESS_SYNC_SHARDS),
                                NULL);
        toy_step(model);
        trace *t = trace_start(test_context());
        EXPECT_OK(tess_fsdp_set_grad_sync(model->fsdp, NULL, TESS_SYNC_SHARDS));
        toy_forward(model);
        toy_backward(model);
        toy_step(model);
        trace_stop(t);
        EXPECT(trace_count(t, "reduce-scatter layer0") == 4 &&
               trace_count(t, "all-reduce layer0") == 1);
        EXPECT(trace_follows(trace_find(t, 0, "all-reduce layer0"),
                             trace_find(t, 3, "reduce-scatter layer0")));
        toy_release(model);
    }
}

static void prefetch_runs_exactly_the_set_depth_ahead(void **state) {
    static const int depths[] = {1, 2, 0};
    /* Units that keep their parameters have buffers of their own, and are bounded all the same. */
    for (int strategy = TESS_FULL_SHARD; strategy <= TESS_SHARD_GRAD_OP; strategy++) {
        for (int choice = 0; choice < 3; choice++) {
            const trace *t =
                steady_step(CONFIG([STRATEGY] = strategy, [DEPTH] = choice, [EXPERTS] = 1));
            for (int l = 0; l < LAYERS; l++) {
                const trace_op *gather = trace_find(t, 0, "all-gather layer%d", l);
                EXPECT(trace_follows(trace_find(t, 0, "forward layer%d", l), gather));
                for (int before = 0; before < l; before++)
                    EXPECT(trace_follows(gather, trace_find(t, 0, "forward layer%d", before)) ==
                           (l - before > depths[choice]));
            }
        }
    }
}

static void backward_prefetches_before_or_after_computing_or_not_at_all(void **state) {
    for (int when = TESS_BACKWARD_PRE; when <= TESS_BACKWARD_NONE; when++) {
        const trace *t =
            steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [BACKWARD_PREFETCH] = when));
        const trace_op *gather = trace_find(t, 1, "all-gather layer1");
        EXPECT(trace_follows(gather, trace_find(t, 0, "backward layer3")));
        EXPECT(trace_follows(gather, trace_find(t, 0, "backward layer2")) ==
               (when != TESS_BACKWARD_PRE));
        EXPECT((gather < trace_find(t, 0, "reduce-scatter layer2")) ==
               (when != TESS_BACKWARD_NONE));
    }
}

static void explicit_lists_replace_the_recorded_order_within_the_depth(void **state) {
    const trace *t = steady_step(CONFIG([STRATEGY] = TESS_SHARD_GRAD_OP, [EXPLICIT_PREFETCH] = 1));
    EXPECT(!trace_follows(trace_find(t, 0, "prefetch layer2"), trace_find(t, 0, "forward layer0")));
    EXPECT(trace_count(t, "unshard layer1") == 1);
    /* Layer 1 lists layer 3 while layer 2 is still ahead. */
    EXPECT(trace_count(t, "unshard layer3") == 1);
    t = steady_step(CONFIG([STRATEGY] = TESS_SHARD_GRAD_OP, [EXPLICIT_PREFETCH] = 1, [DEPTH] = 1));
    EXPECT(trace_count(t, "prefetch layer3") == 1);
}

static void recomputing_a_hook_group_gathers_nothing_twice(void **state) {
    for (int recompute = 1; recompute <= 2; recompute++) {
        const trace *t = steady_step(
            CONFIG([STRATEGY] = TESS_FULL_SHARD, [EXPERTS] = 1, [RECOMPUTE] = recompute));
        EXPECT(trace_count(t, recompute == 1 ? "recompute layer1" : "forward layer1") == recompute);
        EXPECT(trace_count(t, "all-gather layer?") == 2 * LAYERS);
        EXPECT(trace_count(t, "all-gather experts?") == 2 * LAYERS);
    }
}

static void members_of_a_hook_group_never_wait_for_each_others_buffers(void **state) {
    const trace *t = steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [EXPERTS] = 1));
    static const char *const members[] = {"layer", "experts"};
    for (int l = 0; l < LAYERS; l++) {
        for (int other = 0; other < LAYERS; other++) {
            EXPECT(trace_find(t, 0, "all-gather layer%d", l)->buffer !=
                   trace_find(t, 0, "all-gather experts%d", other)->buffer);
            EXPECT(trace_find(t, 0, "reduce-scatter layer%d", l)->buffer !=
                   trace_find(t, 0, "reduce-scatter experts%d", other)->buffer);
        }
        /* A hook group computes beside the reductions of the one before it, and reuses the buffers
         * of the one before that. */
        const trace_op *backward = trace_find(t, 0, "backward layer%d", l);
        for (int m = 0; m < 2; m++) {
            EXPECT(trace_follows(backward, trace_find(t, 1, "all-gather %s%d", members[m], l)));
            for (int done = l; done < LAYERS; done++)
                EXPECT(trace_follows(backward, trace_find(t, 0, "reduce-scatter %s%d", members[m],
                                                          done)) == (done >= l + 2));
        }
    }
}

static void units_on_their_own_mesh_do_not_queue_behind_the_others(void **state) {
    const trace *t = steady_step(CONFIG([STRATEGY] = TESS_HYBRID_SHARD, [EXPERTS] = 1));
    static const char *const kinds[] = {"all-gather", "reduce-scatter"};
    for (int k = 0; k < 2; k++) {
        const trace_op *dense = trace_find(t, 0, "%s layer1", kinds[k]);
        const trace_op *experts = trace_find(t, 0, "%s experts1", kinds[k]);
        EXPECT(!trace_follows(dense, experts) && !trace_follows(experts, dense));
        EXPECT(experts->stream == trace_find(t, 0, "%s experts2", kinds[k])->stream);
    }
}

static void work_on_the_dense_weights_hides_the_gather_of_the_experts(void **state) {
    toy *model =
        toy_create(test_context(), CONFIG([STRATEGY] = TESS_FULL_SHARD, [EXPERTS] = 1), NULL);
    trace *t = trace_start(test_context());
    EXPECT_OK(tess_unit_pre_forward(model->layers[0]));
    for (int experts = 0; experts < 2; experts++) {
        tess_view view;
        EXPECT_OK(tess_param_value(model->params[experts ? EXPERT_A : DENSE_A], &view));
        tess_stream_range_begin(model->stream, "work", NULL);
        tess_stream_range_end(model->stream);
    }
    EXPECT_OK(tess_unit_post_forward(model->layers[0]));
    trace_stop(t);
    const trace_op *gather = trace_find(t, 0, "all-gather experts0");
    EXPECT(!trace_follows(trace_find(t, 0, "work -"), gather));
    EXPECT(trace_follows(trace_find(t, 1, "work -"), gather));
    toy_release(model);
}

static void a_unit_may_be_prefetched_less_far_and_then_takes_fewer_buffers(void **state) {
    for (int choice = 0; choice < 2; choice++) {
        const trace *t = steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [EXPERTS] = 1,
                                            [DEPTH] = choice, [EXPERT_DEPTH] = 1));
        static const char *const members[] = {"layer", "experts"};
        for (int m = 0; m < 2; m++) {
            const int depth = 1 + choice - m;
            const trace_op *gather = trace_find(t, 0, "all-gather %s3", members[m]);
            for (int l = 0; l < 3; l++) {
                EXPECT(trace_follows(gather, trace_find(t, 0, "forward layer%d", l)) ==
                       (3 - l > depth));
                EXPECT((gather->buffer ==
                        trace_find(t, 0, "all-gather %s%d", members[m], l)->buffer) ==
                       ((3 - l) % (depth + 1) == 0));
            }
        }
    }
}

static void one_member_of_a_hook_group_can_be_prefetched_alone(void **state) {
    const trace *t =
        steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [EXPERTS] = 1, [EXPLICIT_PREFETCH] = 3));
    const trace_op *before = trace_find(t, 0, "forward layer1");
    EXPECT(!trace_follows(trace_find(t, 0, "all-gather layer2"), before));
    EXPECT(trace_follows(trace_find(t, 0, "all-gather experts2"), before));
    EXPECT(trace_count(t, "all-gather layer2") == 2);
}

static void a_root_prefetches_for_another_within_the_depth(void **state) {
    const toy_config config = CONFIG([STRATEGY] = TESS_FULL_SHARD);
    toy *first = toy_create(test_context(), config, NULL);
    toy *second = toy_create(test_context(), config, first);
    trace *t = trace_start(test_context());
    EXPECT_OK(tess_unit_pre_forward(first->layers[3]));
    for (int l = 0; l < 2; l++) EXPECT_OK(tess_unit_prefetch(second->layers[l]));
    EXPECT_OK(tess_unit_post_forward(first->layers[3]));
    run_forward(second->layers[0]);
    trace_stop(t);
    EXPECT(trace_count(t, "all-gather layer0") == 1 && trace_count(t, "all-gather layer1") == 0);
    EXPECT(
        !trace_follows(trace_find(t, 0, "all-gather layer0"), trace_find(t, 0, "forward layer3")));
    toy_release(first);
    toy_release(second);
}

static void only_the_last_backward_waits_for_every_slot(void **state) {
    for (int last = 0; last < 2; last++) {
        toy *model = toy_create(
            test_context(),
            CONFIG([STRATEGY] = TESS_HYBRID_SHARD, [EXPERTS] = 1, [OFFLOAD] = 3, [HOOK] = 2), NULL);
        EXPECT_OK(tess_fsdp_set_last_backward(model->fsdp, last));
        trace *t = trace_start(test_context());
        toy_forward(model);
        toy_backward(model);
        tess_stream_range_begin(model->stream, "after", "backward");
        tess_stream_range_end(model->stream);
        EXPECT_OK(tess_optim_step(model->optim));
        trace_stop(t);
        static const char *const finals[] = {"reduce experts0", "replicate layer0",
                                             "replicate embed", "offload layer1"};
        for (size_t i = 0; i < TESS_COUNT_OF(finals); i++) {
            const trace_op *op = trace_find(t, 0, "%s", finals[i]);
            EXPECT(trace_follows(trace_find(t, 0, "after backward"), op) == last);
            EXPECT(trace_follows(trace_find(t, 0, "optimizer -"), op));
        }
        toy_release(model);
    }
}

static void a_units_next_reduction_follows_its_last_without_the_join(void **state) {
    const trace *t =
        steady_step(CONFIG([STRATEGY] = TESS_HYBRID_SHARD, [ACCUMULATION] = 1, [DEFER_JOIN] = 1));
    EXPECT(
        !trace_follows(trace_find(t, 1, "forward layer3"), trace_find(t, 0, "replicate layer3")));
    EXPECT(trace_follows(trace_find(t, 1, "reduce-scatter layer3"),
                         trace_find(t, 0, "replicate layer3")));

    /* Here the program itself writes where the all-reduce does. */
    t = steady_step(CONFIG([STRATEGY] = TESS_NO_SHARD, [ACCUMULATION] = 1, [DEFER_JOIN] = 1));
    EXPECT(
        trace_follows(trace_find(t, 1, "backward layer3"), trace_find(t, 0, "replicate layer3")));
}

static void shards_change_only_after_a_prefetch_that_was_never_used(void **state) {
    toy *model = toy_create(test_context(), CONFIG([STRATEGY] = TESS_FULL_SHARD), NULL);
    toy_step(model);
    trace *t = trace_start(test_context());
    run_forward(model->embed);
    EXPECT_OK(tess_optim_step(model->optim));
    trace_stop(t);
    EXPECT(trace_follows(trace_find(t, 0, "optimizer -"), trace_find(t, 0, "prefetch layer0")));
    toy_release(model);
}

static void the_unit_that_ends_forward_is_not_gathered_again(void **state) {
    toy *model = toy_create(test_context(), CONFIG([STRATEGY] = TESS_FULL_SHARD), NULL);
    trace *t = trace_start(test_context());
    for (int l = 0; l < 2; l++) run_forward(model->layers[l]);
    for (int l = 1; l >= 0; l--) {
        EXPECT_OK(tess_unit_pre_backward(model->layers[l]));
        EXPECT_OK(tess_unit_post_backward(model->layers[l]));
    }
    trace_stop(t);
    EXPECT(trace_count(t, "all-gather layer0") == 2 && trace_count(t, "all-gather layer1") == 1);
    toy_release(model);
}

static void evaluation_prefetches_by_its_own_order(void **state) {
    const trace *t = steady_step(CONFIG([STRATEGY] = TESS_FULL_SHARD, [EVALUATE] = 1));
    EXPECT(trace_count(t, "evaluate layer?") == LAYERS);
    EXPECT(trace_count(t, "prefetch layer?") == 3 * LAYERS &&
           trace_count(t, "unshard layer?") == 0);
}

static void summoning_takes_idle_slots_on_the_compute_stream_and_never_waits(void **state) {
    tess_stats before = TESS_STATS, after = TESS_STATS;
    toy *model = toy_create(test_context(), CONFIG([STRATEGY] = TESS_FULL_SHARD), NULL);
    toy_step(model);
    tess_context_stats(test_context(), &before);

    tess_summons *outer = NULL, *inner = NULL;
    trace *t = trace_start(test_context());
    EXPECT_OK(tess_fsdp_summon(model->fsdp, model->layers[0],
                               &(tess_summon_opts)TESS_SUMMON_OPTS(.writeback = true), &outer));
    EXPECT_OK(tess_fsdp_summon(model->fsdp, model->layers[1], NULL, &inner));
    EXPECT_OK(tess_summons_end(&inner));
    EXPECT_OK(tess_summons_end(&outer));
    trace_stop(t);
    tess_context_stats(test_context(), &after);
    EXPECT(after.allocations == before.allocations && t->host_waits == 0);
    EXPECT(trace_count(t, "gather p*") == 2 * 3);
    for (int32_t i = 0; i < t->count; i++) EXPECT(t->ops[i].stream == model->stream);

    EXPECT_OK(tess_fsdp_summon(model->fsdp, NULL, NULL, &outer));
    EXPECT_OK(tess_summons_end(&outer));
    tess_context_stats(test_context(), &after);
    EXPECT(after.device_bytes == before.device_bytes);
    toy_release(model);
}

static void matrices_travel_while_their_owners_work(void **state) {
    enum { ROUNDS = 3, COUNT = 4 * ROUNDS };
    char names[COUNT][4];
    tess_param_spec specs[COUNT];
    for (int i = 0; i < COUNT; i++) {
        (void)snprintf(names[i], sizeof names[i], "w%x", i);
        specs[i] = plain_param(names[i], SHAPE(4, 4), count_up(16));
    }
    tess_fsdp *fsdp = one_unit_root(all_ranks(), NULL, specs, COUNT);
    tess_optim *optim = NULL;
    ALL_OK(tess_optim_create(fsdp, &(tess_optim_group)TESS_OPTIM_GROUP(.algorithm = TESS_MUON), 1,
                             NULL, &optim));
    RUN_PASS(fsdp, count_up(16));
    trace *t = trace_start(test_context());
    EXPECT_OK(tess_optim_step(optim));
    trace_stop(t);
    EXPECT(t->host_waits == 0 && trace_count(t, "matrix w*") == ROUNDS);
    const trace_op *work = trace_find(t, 1, "matrix w*");
    const trace_op *beside[] = {trace_find(t, 0, "from owners -"), trace_find(t, 2, "to owners -")};
    for (int i = 0; i < 2; i++)
        EXPECT(!trace_follows(work, beside[i]) && !trace_follows(beside[i], work));
    EXPECT(trace_follows(work, trace_find(t, 1, "to owners -")));
    EXPECT(trace_follows(trace_find(t, 1, "from owners -"), work));
    finish(&optim, &fsdp);
}

static void gathers_in_different_orders_are_an_error_that_names_both_units(void **state) {
    tess_context *checked = NULL;
    ALL_OK(tess_context_create(&(tess_context_opts)TESS_CONTEXT_OPTS(.check = true), &checked));
    toy *model = toy_create(checked, CONFIG([STRATEGY] = TESS_FULL_SHARD), NULL);
    /* The two layers have equal sizes. */
    EXPECT_ERROR(tess_unit_pre_forward(model->layers[test_rank() == 1 ? 0 : 2]), TESS_ERR_MISMATCH,
                 "layer0");
    EXPECT(strstr(tess_error_message(), "layer2") != NULL);
    toy_release(model);
    (void)tess_context_destroy(&checked);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(each_strategy_makes_its_own_collectives),
        RANK_TEST(reshard_settings_decide_what_is_gathered_again),
        RANK_TEST(hybrid_accumulation_all_reduces_once),
        RANK_TEST(prefetch_runs_exactly_the_set_depth_ahead),
        RANK_TEST(backward_prefetches_before_or_after_computing_or_not_at_all),
        RANK_TEST(explicit_lists_replace_the_recorded_order_within_the_depth),
        RANK_TEST(recomputing_a_hook_group_gathers_nothing_twice),
        RANK_TEST(members_of_a_hook_group_never_wait_for_each_others_buffers),
        RANK_TEST(units_on_their_own_mesh_do_not_queue_behind_the_others),
        RANK_TEST(work_on_the_dense_weights_hides_the_gather_of_the_experts),
        RANK_TEST(a_unit_may_be_prefetched_less_far_and_then_takes_fewer_buffers),
        RANK_TEST(one_member_of_a_hook_group_can_be_prefetched_alone),
        RANK_TEST(a_root_prefetches_for_another_within_the_depth),
        RANK_TEST(only_the_last_backward_waits_for_every_slot),
        RANK_TEST(a_units_next_reduction_follows_its_last_without_the_join),
        RANK_TEST(shards_change_only_after_a_prefetch_that_was_never_used),
        RANK_TEST(the_unit_that_ends_forward_is_not_gathered_again),
        RANK_TEST(evaluation_prefetches_by_its_own_order),
        RANK_TEST(summoning_takes_idle_slots_on_the_compute_stream_and_never_waits),
        RANK_TEST(matrices_travel_while_their_owners_work),
        RANK_TEST(gathers_in_different_orders_are_an_error_that_names_both_units),
    };
    return RUN_RANK_TESTS(tests);
}
