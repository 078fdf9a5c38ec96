/* Summoning: what it covers, where it puts it, and what it leaves alone. */
#include "tests/shard/support.h"

static void overwrite(const tess_tensor *tensor, const double *values) {
    float narrow[6];
    EXPECT_OK(tess_host_cast(narrow, TESS_F32, values, TESS_F64, 6));
    EXPECT_OK(tess_op_upload(test_stream(), tensor->data, narrow, sizeof narrow));
}

static void summon_and_change(tess_fsdp *fsdp, tess_summon_opts opts) {
    const double *grads = VALUES(6, 5, 4, 3, 2, 1), *changed = VALUES(9, 8, 7, 6, 5, 4);
    tess_param *w = param_named(fsdp, "w");
    tess_summons *summons = NULL;
    tess_view value, grad;
    RUN_PASS(fsdp, NULL, grads);
    ALL_OK(
        tess_fsdp_summon(fsdp, opts.rank0_only ? NULL : tess_fsdp_unit(fsdp, 0), &opts, &summons));
    EXPECT_ERROR(tess_unit_pre_forward(tess_fsdp_unit(fsdp, 0)), TESS_ERR_STATE,
                 "unit 'unit' is summoned");
    ALL_OK(tess_summons_value(summons, w, &value));
    ALL_OK(tess_summons_grad(summons, w, &grad));
    if (opts.rank0_only && test_rank() != 0) {
        EXPECT(!value.object && !value.local.data && !grad.object);
    } else {
        EXPECT(value.local.dtype == TESS_F32);
        EXPECT(value.local.memory == (opts.offload_to_cpu ? TESS_MEMORY_HOST : TESS_MEMORY_DEVICE));
        expect_tensor(value.object, count_up(6));
        expect_tensor(grad.object, grads);
        overwrite(&value.local, changed);
        overwrite(&grad.local, changed);
    }
    ALL_OK(tess_summons_end(&summons));
    expect_weights(w, opts.writeback ? changed : count_up(6), 0);
    expect_grad(w, opts.writeback ? changed : grads);

    /* A copy that was gathered before the summons is not used after it. */
    ALL_OK(tess_unit_enter(tess_fsdp_unit(fsdp, 0)));
    ALL_OK(tess_param_value(w, &value));
    expect_tensor(&value.local, opts.writeback ? changed : count_up(6));
}

static void summoned_parameters_are_whole_and_can_be_written_back(void **state) {
    for (int choice = 0; choice < 36; choice++) {
        const int layout = choice % 3, mode = choice / 3 % 3;
        tess_param_spec specs[] = {plain_param("before", SHAPE(1), NULL),
                                   plain_param("w", SHAPE(2, 3), count_up(6))};
        specs[1].shard_dim = layout == 1;
        const tess_fsdp_opts opts =
            TESS_FSDP_OPTS(.storage = layout == 2 ? TESS_STORAGE_FLAT : 0, .param_dtype = TESS_BF16,
                           .offload = choice / 9 % 2 ? TESS_OFFLOAD_PINNED : 0,
                           .reshard_after_forward = TESS_RESHARD_NO);
        tess_fsdp *fsdp = one_unit_root(all_ranks(), &opts, specs, 2);
        EXPECT_OK(tess_fsdp_set_reshard_after_backward(fsdp, NULL, false));
        summon_and_change(fsdp, (tess_summon_opts)TESS_SUMMON_OPTS(.writeback = mode == 1,
                                                                   .rank0_only = mode == 2,
                                                                   .offload_to_cpu = choice / 18,
                                                                   .with_grads = true));
        tess_fsdp_release(&fsdp);
    }
    tess_summons *summons = NULL;
    tess_fsdp *fsdp = one_unit_root(all_ranks(), NULL, NULL, 0);
    ALL_ERROR(
        tess_fsdp_summon(fsdp, NULL,
                         &(tess_summon_opts)TESS_SUMMON_OPTS(.writeback = true, .rank0_only = true),
                         &summons),
        TESS_ERR_ARGUMENT, "on all ranks");
    tess_fsdp_release(&fsdp);
}

enum { EMBED, BLOCK, MEMBER, CHILD, HEAD, UNITS };

/* Each unit has one parameter of its own name, and the head is also tied to the embedding's. */
static tess_fsdp *five_units(tess_fsdp *share) {
    static const char *const names[UNITS] = {"embed", "block", "member", "child", "head"};
    tess_fsdp *fsdp = NULL;
    ALL_OK(tess_fsdp_create(all_ranks(), "dp", &(tess_fsdp_opts)TESS_FSDP_OPTS(.share = share),
                            &fsdp));
    for (int i = 0; i < UNITS; i++) {
        tess_param_spec specs[] = {plain_param(names[i], SHAPE(2, 3), count_up(6)),
                                   TESS_PARAM_SPEC(.name = "tied", .tied_to = "embed")};
        specs[0].shard_dim = i == BLOCK;
        tess_unit *block = tess_fsdp_unit(fsdp, BLOCK);
        const tess_unit_opts opts = TESS_UNIT_OPTS(.parent = i == CHILD ? block : NULL,
                                                   .block = i == MEMBER ? block : NULL);
        ALL_OK(tess_fsdp_add_unit(fsdp, names[i], specs, 1 + (i == HEAD), &opts, NULL));
    }
    ALL_OK(tess_fsdp_prepare(fsdp));
    return fsdp;
}

static tess_summons *summon(tess_fsdp *fsdp, int unit, tess_summon_opts opts) {
    tess_summons *summons = NULL;
    ALL_OK(tess_fsdp_summon(fsdp, tess_fsdp_unit(fsdp, unit), &opts, &summons));
    return summons;
}
#define SUMMON(fsdp, unit, ...) summon(fsdp, unit, (tess_summon_opts)TESS_SUMMON_OPTS(__VA_ARGS__))

static tess_param *param_of(const tess_fsdp *fsdp, int unit) {
    return tess_unit_param(tess_fsdp_unit(fsdp, unit), 0);
}

static tess_tensor value_of(tess_summons *summons, tess_param *param, const double *expected) {
    tess_view view;
    ALL_OK(tess_summons_value(summons, param, &view));
    expect_tensor(&view.local, expected);
    return view.local;
}

/* `units` has a bit for each. Ends the summons. */
static void expect_summoned(const tess_fsdp *fsdp, tess_summons *summons, unsigned units) {
    tess_view view;
    for (int i = 0; i < UNITS; i++) {
        if (units >> i & 1)
            value_of(summons, param_of(fsdp, i), count_up(6));
        else
            EXPECT_ERROR(tess_summons_value(summons, param_of(fsdp, i), &view), TESS_ERR_NOT_FOUND,
                         "was not summoned");
    }
    ALL_OK(tess_summons_end(&summons));
}

static void a_summons_covers_any_set_of_units(void **state) {
    tess_fsdp *fsdp = five_units(NULL);
    tess_unit *const more[] = {tess_fsdp_unit(fsdp, CHILD), tess_fsdp_unit(fsdp, EMBED), NULL};
    expect_summoned(fsdp, SUMMON(fsdp, BLOCK), 1 << BLOCK);
    expect_summoned(fsdp, SUMMON(fsdp, HEAD), 1 << HEAD | 1 << EMBED);
    expect_summoned(fsdp, SUMMON(fsdp, MEMBER, .whole_blocks = true),
                    1 << BLOCK | 1 << MEMBER | 1 << CHILD);
    expect_summoned(fsdp, SUMMON(fsdp, UNITS, .units = more, .unit_count = 2),
                    1 << CHILD | 1 << EMBED);
    expect_summoned(fsdp, SUMMON(fsdp, BLOCK, .units = more, .unit_count = 1),
                    1 << BLOCK | 1 << CHILD);
    tess_summons *summons = NULL;
    const tess_summon_opts opts = TESS_SUMMON_OPTS(.units = more, .unit_count = 3);
    ALL_ERROR(tess_fsdp_summon(fsdp, NULL, &opts, &summons), TESS_ERR_ARGUMENT, "units[2] is NULL");
    tess_fsdp_release(&fsdp);
}

static void nested_summonses_lose_no_change(void **state) {
    const double *first = VALUES(9, 8, 7, 6, 5, 4), *second = VALUES(1, 1, 2, 3, 5, 8);
    for (int choice = 0; choice < 4; choice++) {
        tess_fsdp *fsdp = five_units(NULL);
        tess_param *w = param_of(fsdp, BLOCK);
        tess_summons *outer = SUMMON(fsdp, UNITS, .writeback = true, .offload_to_cpu = choice & 1);
        tess_tensor value = value_of(outer, w, count_up(6));
        overwrite(&value, first);
        tess_summons *inner = SUMMON(fsdp, BLOCK, .writeback = true, .offload_to_cpu = choice & 2);
        value = value_of(inner, w, first);
        overwrite(&value, second);
        ALL_OK(tess_summons_end(&inner));
        value_of(outer, w, second);

        /* They need not end in order. */
        inner = SUMMON(fsdp, BLOCK);
        ALL_OK(tess_summons_end(&outer));
        EXPECT_ERROR(tess_fsdp_reshard(fsdp), TESS_ERR_STATE, "tess_summons_end");
        value_of(inner, w, second);
        ALL_OK(tess_summons_end(&inner));
        expect_weights(w, second, 0);
        run_forward(tess_fsdp_unit(fsdp, BLOCK));
        tess_fsdp_release(&fsdp);
    }
}

static void explicit_gathers_outlast_a_summons(void **state) {
    tess_fsdp *fsdp = five_units(NULL);
    tess_view view;
    ALL_OK(tess_unit_unshard(tess_fsdp_unit(fsdp, BLOCK), NULL));
    expect_summoned(fsdp, SUMMON(fsdp, HEAD, .writeback = true), 1 << HEAD | 1 << EMBED);
    expect_summoned(fsdp, SUMMON(fsdp, UNITS), (1 << UNITS) - 1);
    ALL_OK(tess_param_value(param_of(fsdp, BLOCK), &view));
    expect_tensor(&view.local, count_up(6));
    tess_fsdp_release(&fsdp);
}

static int64_t allocations(void) {
    tess_stats stats = TESS_STATS;
    tess_context_stats(test_context(), &stats);
    return stats.allocations;
}

static void a_root_that_shares_the_arena_keeps_its_slots(void **state) {
    tess_fsdp *fsdp = five_units(NULL), *other = five_units(fsdp);
    tess_summons *summons = SUMMON(fsdp, UNITS);
    const int64_t before = allocations();
    run_forward(tess_fsdp_unit(other, BLOCK));
    EXPECT(allocations() == before);
    expect_summoned(fsdp, summons, (1 << UNITS) - 1);
    tess_fsdp_release(&other);
    tess_fsdp_release(&fsdp);
}

static void ranks_that_disagree_are_refused(void **state) {
    NEED_RANKS_THAT(ranks > 1);
    static const char *const names[] = {"writeback", "rank0_only", "offload_to_cpu", "with_grads",
                                        "different arguments"};
    tess_fsdp *fsdp = five_units(NULL);
    for (int i = 0; i < 5; i++) {
        const int odd = test_rank() == 1 ? i : -1;
        const tess_summon_opts opts =
            TESS_SUMMON_OPTS(odd == 0, odd == 1, odd == 2, odd == 3, .whole_blocks = odd == 4);
        tess_summons *summons = NULL;
        ALL_ERROR(tess_fsdp_summon(fsdp, tess_fsdp_unit(fsdp, BLOCK), &opts, &summons),
                  TESS_ERR_MISMATCH, names[i]);
    }
    run_forward(tess_fsdp_unit(fsdp, BLOCK));
    tess_fsdp_release(&fsdp);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(summoned_parameters_are_whole_and_can_be_written_back),
        RANK_TEST(a_summons_covers_any_set_of_units),
        RANK_TEST(nested_summonses_lose_no_change),
        RANK_TEST(explicit_gathers_outlast_a_summons),
        RANK_TEST(a_root_that_shares_the_arena_keeps_its_slots),
        RANK_TEST(ranks_that_disagree_are_refused),
    };
    return RUN_RANK_TESTS(tests);
}
