/* Small inputs with known results: unused, frozen and accumulated gradients. */
#include "tests/shard/support.h"

#include <math.h>

static void a_parameter_unused_on_one_rank_averages_with_zeros(void **state) {
    NEED_RANKS(2);
    FOR_EACH_STORAGE(storage) {
        for (tess_strategy strategy = TESS_FULL_SHARD; strategy <= TESS_NO_SHARD; strategy++) {
            const tess_param_spec params[] = {plain_param("some", SHAPE(2), VALUES(1, 1)),
                                              plain_param("none", SHAPE(3), VALUES(1, 1, 1))};
            const tess_fsdp_opts opts = TESS_FSDP_OPTS(.strategy = strategy, .storage = storage);
            tess_fsdp *fsdp = one_unit_root(test_mesh(2, 1), &opts, params, 2);
            tess_optim *optim = make_adamw(fsdp, 0.1, 0.5, 0);
            RUN_PASS(fsdp, test_rank() == 0 ? VALUES(2, 4) : NULL, NULL);
            expect_grad(param_named(fsdp, "some"), VALUES(1, 2));
            EXPECT_NEAR(step_norm(optim), sqrt(5), 1e-6);
            expect_weights(param_named(fsdp, "some"), VALUES(0.85, 0.85), 1e-6);
            expect_weights(param_named(fsdp, "none"), VALUES(1, 1, 1), 0);
            EXPECT(adam_steps(optim, param_named(fsdp, "some")) == 1);
            EXPECT(adam_steps(optim, param_named(fsdp, "none")) == 0);

            /* Use in an earlier micro-batch counts, and use in an earlier step does not. */
            RUN_PASS(fsdp, NULL, test_rank() == 1 ? VALUES(2, 2, 2) : NULL);
            RUN_PASS(fsdp, NULL, NULL);
            EXPECT_NEAR(step_norm(optim), sqrt(3), 1e-6);
            expect_weights(param_named(fsdp, "some"), VALUES(0.85, 0.85), 1e-6);
            expect_weights(param_named(fsdp, "none"), VALUES(0.85, 0.85, 0.85), 1e-6);
            finish(&optim, &fsdp);
        }
    }
}

static void frozen_and_undecayed_parameters_share_a_unit(void **state) {
    FOR_EACH_STORAGE(storage) {
        tess_param_spec params[] = {plain_param("a", SHAPE(3), VALUES(1, 1, 1)),
                                    plain_param("b", SHAPE(2), VALUES(1, 1)),
                                    plain_param("c", SHAPE(2), VALUES(1, 1))};
        params[0].kind = TESS_PARAM_FROZEN;
        tess_fsdp *fsdp =
            one_unit_root(test_mesh(test_size(), 1),
                          &(tess_fsdp_opts)TESS_FSDP_OPTS(.storage = storage), params, 3);
        const tess_optim_group groups[] = {TESS_OPTIM_GROUP(.lr = 0.1, .pattern = "c"),
                                           TESS_OPTIM_GROUP(.lr = 0.1, .weight_decay = 0.5)};
        tess_optim *optim = NULL;
        ALL_OK(tess_optim_create(fsdp, groups, 2, NULL, &optim));
        RUN_PASS(fsdp, NULL, VALUES(0, 0), VALUES(0, 0));
        EXPECT(step_norm(optim) == 0);
        expect_weights(param_named(fsdp, "a"), VALUES(1, 1, 1), 0);
        expect_weights(param_named(fsdp, "b"), VALUES(0.95, 0.95), 1e-7);
        expect_weights(param_named(fsdp, "c"), VALUES(1, 1), 0);
        const tess_sharded_tensor *average = NULL;
        EXPECT_ERROR(tess_optim_state(optim, param_named(fsdp, "a"), "exp_avg", &average),
                     TESS_ERR_NOT_FOUND, "'a' has no optimizer state");
        finish(&optim, &fsdp);
    }
}

static void micro_batches_add_up_in_f32_under_bf16_compute(void **state) {
    FOR_EACH_STORAGE(storage) {
        for (tess_grad_sync sync = TESS_SYNC_ALL; sync <= TESS_SYNC_NONE; sync++) {
            const tess_param_spec param = plain_param("w", SHAPE(2), NULL);
            const tess_fsdp_opts opts =
                TESS_FSDP_OPTS(.storage = storage, .param_dtype = TESS_BF16);
            tess_fsdp *fsdp = one_unit_root(test_mesh(test_size(), 1), &opts, &param, 1);
            EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, sync));
            RUN_PASS(fsdp, VALUES(256, 256));
            RUN_PASS(fsdp, VALUES(1, 1));
            EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, TESS_SYNC_ALL));
            RUN_PASS(fsdp, VALUES(1, 1));
            expect_grad(param_named(fsdp, "w"), VALUES(258, 258));
            tess_fsdp_release(&fsdp);
        }
    }
}

static void unequal_token_counts_give_the_mean_over_all_tokens(void **state) {
    NEED_RANKS(3);
    FOR_EACH_STORAGE(storage) {
        /* The loss is w times these sums. The last rank has no tokens, and so no gradient. */
        const double sums[] = {3, 3, 0};
        double tokens = VALUES(1, 3, 0)[test_rank()];
        const bool idle = tokens == 0;
        ALL_OK(
            tess_group_host_all_reduce(tess_context_group(test_context()), &tokens, 1, TESS_SUM));
        const tess_param_spec param = plain_param("w", (tess_shape){0}, VALUES(1));
        tess_fsdp *fsdp = one_unit_root(
            test_mesh(3, 1), &(tess_fsdp_opts)TESS_FSDP_OPTS(.storage = storage), &param, 1);
        tess_optim *optim = make_adamw(fsdp, 0, 0, 0);
        EXPECT_OK(tess_fsdp_set_grad_divisor(fsdp, NULL, tokens));
        RUN_PASS(fsdp, idle ? NULL : &sums[test_rank()]);
        expect_grad(param_named(fsdp, "w"), VALUES(1.5));
        EXPECT_NEAR(step_norm(optim), 1.5, 0);
        finish(&optim, &fsdp);
    }
}

static void a_shard_group_of_one_still_reduces_over_its_replicas(void **state) {
    NEED_RANKS(2);
    tess_mesh *mesh = hybrid_mesh(test_context(), 2);
    FOR_EACH_STORAGE(storage) {
        const tess_param_spec param = plain_param("w", SHAPE(1), NULL);
        const tess_fsdp_opts opts =
            TESS_FSDP_OPTS(.storage = storage, .replicate_axis = "replicate");
        tess_fsdp *fsdp = one_unit_root(mesh, &opts, &param, 1);
        RUN_PASS(fsdp, VALUES(1 + 2 * test_rank()));
        EXPECT(tess_param_shard(param_named(fsdp, "w"))->piece_count == 1);
        expect_grad(param_named(fsdp, "w"), VALUES(2));
        /* Looking at a gradient does not disturb what is added to it afterwards. */
        RUN_PASS(fsdp, VALUES(10 + 20 * test_rank()));
        expect_grad(param_named(fsdp, "w"), VALUES(22));
        expect_covered(tess_param_shard(param_named(fsdp, "w")));
        tess_fsdp_release(&fsdp);
    }
    tess_mesh_release(&mesh);
}

static void held_back_gradients_are_reduced_though_their_unit_sits_out(void **state) {
    tess_mesh *mesh = hybrid_mesh(test_context(), 2 - test_size() % 2);
    for (tess_grad_sync sync = TESS_SYNC_SHARDS; sync <= TESS_SYNC_NONE; sync++) {
        for (tess_dtype dtype = TESS_F32; dtype <= TESS_BF16; dtype++) {
            const tess_param_spec param = plain_param("w", SHAPE(3), NULL);
            const tess_fsdp_opts opts =
                TESS_FSDP_OPTS(.reduce_dtype = dtype, .replicate_axis = "replicate");
            tess_fsdp *fsdp = one_unit_root(mesh, &opts, &param, 1);
            EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, sync));
            RUN_PASS(fsdp, VALUES(1, 2, 2 * test_rank()));
            EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, TESS_SYNC_ALL));
            EXPECT_OK(tess_fsdp_end_backward(fsdp));
            expect_grad(param_named(fsdp, "w"), VALUES(1, 2, test_size() - 1));
            tess_fsdp_release(&fsdp);
        }
    }
    tess_mesh_release(&mesh);
}

static void the_divisor_can_be_chosen_until_the_reduction(void **state) {
    tess_mesh *mesh = hybrid_mesh(test_context(), 2 - test_size() % 2);
    const tess_param_spec param = plain_param("w", SHAPE(1), NULL);
    tess_fsdp *fsdp = one_unit_root(
        mesh, &(tess_fsdp_opts)TESS_FSDP_OPTS(.replicate_axis = "replicate"), &param, 1);
    EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, TESS_SYNC_NONE));
    RUN_PASS(fsdp, VALUES(4));
    EXPECT_OK(tess_fsdp_set_grad_divisor(fsdp, NULL, 4 * test_size()));
    EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, TESS_SYNC_ALL));
    RUN_PASS(fsdp, VALUES(8));

    /* What has been reduced keeps its divisor. */
    EXPECT_OK(tess_fsdp_set_grad_divisor(fsdp, NULL, 0));
    EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, TESS_SYNC_NONE));
    RUN_PASS(fsdp, VALUES(1));
    EXPECT_ERROR(tess_fsdp_set_grad_divisor(fsdp, NULL, 5), TESS_ERR_STATE, "unit 'unit'");
    EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, TESS_SYNC_ALL));
    EXPECT_OK(tess_fsdp_end_backward(fsdp));
    expect_grad(param_named(fsdp, "w"), VALUES(4));
    tess_fsdp_release(&fsdp);
    tess_mesh_release(&mesh);
}

static void f16_gradients_near_its_limit_do_not_overflow_in_their_sum(void **state) {
    NEED_RANKS(2);
    const tess_param_spec param = plain_param("w", SHAPE(2), NULL);
    tess_fsdp *fsdp = one_unit_root(
        test_mesh(2, 1), &(tess_fsdp_opts)TESS_FSDP_OPTS(.reduce_dtype = TESS_F16), &param, 1);
    RUN_PASS(fsdp, VALUES(49152, -49152));
    expect_grad(param_named(fsdp, "w"), VALUES(49152, -49152));
    tess_fsdp_release(&fsdp);
}

/* The second mesh has the ranks in reverse, so two communicators run on two sets of streams. */
static void a_hook_group_gathers_and_reduces_on_two_meshes(void **state) {
    NEED_RANKS(2);
    tess_mesh *reversed = NULL;
    const tess_mesh_opts order = TESS_MESH_OPTS(.ranks = (int32_t[]){1, 0}, .rank_count = 2);
    ALL_OK(tess_mesh_create(test_context(), &(tess_axis){"back", 2}, 1, &order, &reversed));
    const double values[2][3] = {{1, 2, 3}, {4, 5, 6}};
    const tess_param_spec specs[] = {plain_param("dense", SHAPE(3), values[0]),
                                     plain_param("expert", SHAPE(3), values[1])};
    tess_fsdp *fsdp = NULL;
    tess_unit *layer = NULL;
    ALL_OK(tess_fsdp_create(all_ranks(), "dp", NULL, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "layer", &specs[0], 1, NULL, &layer));
    const tess_unit_opts opts =
        TESS_UNIT_OPTS(.mesh = reversed, .shard_axis = "back", .block = layer);
    ALL_OK(tess_fsdp_add_unit(fsdp, "experts", &specs[1], 1, &opts, NULL));
    ALL_OK(tess_fsdp_prepare(fsdp));
    EXPECT_OK(tess_unit_prefetch(tess_fsdp_unit(fsdp, 1)));
    run_forward(layer);
    EXPECT_OK(tess_unit_reshard(layer));
    EXPECT_OK(tess_unit_pre_backward(layer));
    for (int i = 0; i < 2; i++) {
        tess_view view;
        if (EXPECT_OK(tess_param_value(param_named(fsdp, specs[i].name), &view)))
            expect_tensor(&view.local, values[i]);
        give_grad(param_named(fsdp, specs[i].name), VALUES(2 * test_rank(), i, 4));
    }
    EXPECT_OK(tess_unit_post_backward(layer));
    EXPECT_OK(tess_fsdp_end_backward(fsdp));
    for (int i = 0; i < 2; i++) expect_grad(param_named(fsdp, specs[i].name), VALUES(1, i, 4));
    tess_fsdp_release(&fsdp);
    tess_mesh_release(&reversed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(a_parameter_unused_on_one_rank_averages_with_zeros),
        RANK_TEST(frozen_and_undecayed_parameters_share_a_unit),
        RANK_TEST(micro_batches_add_up_in_f32_under_bf16_compute),
        RANK_TEST(unequal_token_counts_give_the_mean_over_all_tokens),
        RANK_TEST(a_shard_group_of_one_still_reduces_over_its_replicas),
        RANK_TEST(held_back_gradients_are_reduced_though_their_unit_sits_out),
        RANK_TEST(the_divisor_can_be_chosen_until_the_reduction),
        RANK_TEST(f16_gradients_near_its_limit_do_not_overflow_in_their_sum),
        RANK_TEST(a_hook_group_gathers_and_reduces_on_two_meshes),
    };
    return RUN_RANK_TESTS(tests);
}
