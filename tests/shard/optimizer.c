/* Skipped steps, own update rules, and one optimizer over several roots. */
#include "dtensor/runtime/kernels.h"
#include "tests/shard/support.h"

#include <math.h>

static void a_norm_that_is_not_finite_skips_the_step_on_every_rank(void **state) {
    for (int choice = 0; choice < 8; choice++) {
        const tess_param_spec spec = plain_param("w", SHAPE(4), VALUES(1, 1, 1, 1));
        const tess_fsdp_opts opts = TESS_FSDP_OPTS(.offload = choice & 1 ? TESS_OFFLOAD_PINNED : 0);
        tess_fsdp *fsdp = one_unit_root(all_ranks(), &opts, &spec, 1);
        tess_optim *optim = NULL;
        bool skipped = false;
        ALL_OK(tess_optim_create(
            fsdp, &(tess_optim_group)TESS_OPTIM_GROUP(.lr = 0.5, .weight_decay = 0.5), 1,
            &(tess_optim_opts)TESS_OPTIM_OPTS(.norm_p = choice & 2 ? INFINITY : 0), &optim));
        RUN_PASS(fsdp, VALUES(1, 1, 1, test_rank() > 0 ? 1 : choice & 4 ? NAN : INFINITY));
        EXPECT(!isfinite(step_norm(optim)));
        EXPECT(tess_optim_result(optim, NULL, &skipped) == TESS_OK && skipped);
        expect_weights(param_named(fsdp, "w"), VALUES(1, 1, 1, 1), 0);

        /* The next step is a first step: the moments and the count were left alone too. */
        RUN_PASS(fsdp, VALUES(1, 1, -1, -1));
        EXPECT(isfinite(step_norm(optim)));
        EXPECT(tess_optim_result(optim, NULL, &skipped) == TESS_OK && !skipped);
        expect_weights(param_named(fsdp, "w"), VALUES(0.25, 0.25, 1.25, 1.25), 1e-6);
        finish(&optim, &fsdp);
    }
}

/* SGD with momentum 0.5, and a count of its steps. */
static tess_status momentum_rule(void *user, tess_stream *stream, const tess_update *update) {
    const tess_kernel_ops *kernels = tess_kernels(stream, update->memory);
    void *velocity = update->states[0];
    const tess_cast_args steps[] = {
        {velocity, velocity, TESS_F32, TESS_F32, update->numel, 0.5},
        {velocity, update->grad, TESS_F32, TESS_F32, update->numel, 1, update->grad_scale, true},
        {update->weights, velocity, TESS_F32, TESS_F32, update->numel, -update->lr, NULL, true},
        {update->states[1], update->used, TESS_F64, TESS_F32, 1, 1.0 / test_size(), NULL, true}};
    for (size_t i = 0; i < TESS_COUNT_OF(steps); i++) TESS_TRY(kernels->cast(stream, &steps[i]));
    return TESS_OK;
}

static void an_own_rule_keeps_sharded_state_beside_adamw(void **state) {
    const tess_param_spec specs[] = {plain_param("adam", SHAPE(1), VALUES(1)),
                                     plain_param("sgd", SHAPE(3), VALUES(1, 1, 1)),
                                     plain_param("left", SHAPE(1), VALUES(1))};
    tess_fsdp *fsdp = one_unit_root(all_ranks(), NULL, specs, 3);
    tess_param *sgd = param_named(fsdp, "sgd");
    const tess_optim_state_spec states[] = {
        TESS_OPTIM_STATE_SPEC(.name = "velocity", .dtype = TESS_F32),
        TESS_OPTIM_STATE_SPEC(.name = "count", .dtype = TESS_F64, .scalar = true)};
    tess_optim_group groups[] = {
        TESS_OPTIM_GROUP(.lr = 0.25, .params = &sgd, .param_count = 1, .state_count = 2,
                         .states = states, .rule = momentum_rule),
        TESS_OPTIM_GROUP(.lr = 0.1, .beta1 = TESS_OPTIM_ZERO, .pattern = "x*")};
    tess_optim *optim = NULL;
    ALL_ERROR(tess_optim_create(fsdp, groups, 2, NULL, &optim), TESS_ERR_NOT_FOUND, "matches 'x*'");
    groups[1].pattern = "[as]*";
    groups[1].beta2 = 1;
    ALL_ERROR(tess_optim_create(fsdp, groups, 2, NULL, &optim), TESS_ERR_ARGUMENT,
              "group 1: beta2");
    groups[1].beta2 = 0;
    ALL_OK(tess_optim_create(fsdp, groups, 2, NULL, &optim));

    RUN_PASS(fsdp, VALUES(4), VALUES(1, 2, 2), VALUES(100));
    EXPECT_NEAR(step_norm(optim), 5, 1e-6);
    EXPECT_OK(tess_optim_set_lr(optim, 0, 1));
    EXPECT_ERROR(tess_optim_set_lr(optim, 2, 1), TESS_ERR_ARGUMENT, "no group 2");
    RUN_PASS(fsdp, VALUES(-4), VALUES(1, 0, 0), VALUES(100));
    EXPECT_OK(tess_optim_step(optim));
    expect_weights(sgd, VALUES(-0.75, -0.5, -0.5), 1e-6);
    expect_weights(param_named(fsdp, "adam"), VALUES(1), 1e-6);
    expect_weights(param_named(fsdp, "left"), VALUES(1), 0);
    for (int i = 0; i < 2; i++) {
        const tess_sharded_tensor *kept = NULL;
        ALL_OK(tess_optim_state(optim, sgd, states[i].name, &kept));
        expect_shard(test_context(), kept, i ? VALUES(2) : VALUES(1.5, 1, 1), 1e-6, states[i].name);
        expect_covered(kept);
    }
    finish(&optim, &fsdp);
}

/* Two stages on different ranks, each with two chunks whose divisors differ. */
static void pipeline_stages_and_chunks_share_one_norm(void **state) {
    NEED_RANKS(4);
    const int32_t stage = test_rank() % 2;
    const char *const dp = "dp";
    tess_mesh *mesh = NULL;
    ALL_OK(tess_mesh_slice(test_mesh(2, 2), &dp, 1, &mesh));
    const tess_param_spec spec = plain_param(stage ? "late" : "early", SHAPE(1 + stage), NULL);
    tess_fsdp *first = one_unit_root(mesh, NULL, &spec, 1);
    tess_fsdp *second =
        one_unit_root(mesh, &(tess_fsdp_opts)TESS_FSDP_OPTS(.share = first), &spec, 1);
    const tess_optim_opts opts = TESS_OPTIM_OPTS(.more_roots = &second, .more_root_count = 1,
                                                 .norm_group = tess_context_group(test_context()));
    tess_optim *optim = NULL;
    ALL_OK(
        tess_optim_create(first, &(tess_optim_group)TESS_OPTIM_GROUP(.lr = 1), 1, &opts, &optim));
    EXPECT_OK(tess_fsdp_set_grad_divisor(second, NULL, 1));
    RUN_PASS(first, VALUES(100, 100));
    EXPECT_OK(tess_fsdp_zero_grad(first));
    RUN_PASS(first, VALUES(1, 2));
    RUN_PASS(second, VALUES(1, 2));
    EXPECT_NEAR(step_norm(optim), sqrt((1 + 4) * (1 + 1 + 4)), 1e-6);
    expect_weights(tess_unit_param(tess_fsdp_unit(second, 0), 0), VALUES(-1, -1), 1e-6);
    tess_optim_release(&optim);
    tess_fsdp_release(&first);
    tess_fsdp_release(&second);
    tess_mesh_release(&mesh);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(a_norm_that_is_not_finite_skips_the_step_on_every_rank),
        RANK_TEST(an_own_rule_keeps_sharded_state_beside_adamw),
        RANK_TEST(pipeline_stages_and_chunks_share_one_norm),
    };
    return RUN_RANK_TESTS(tests);
}
