/* The rest of the interface: misuse, and other kinds of parameter. */
#include "tests/shard/support.h"

#include <math.h>

static void calls_out_of_order_name_the_unit_and_its_state(void **state) {
    const tess_param_spec spec = plain_param("w", SHAPE(2), VALUES(1, 2));
    const tess_status wrong = TESS_ERR_STATE;
    tess_fsdp *fsdp = NULL;
    tess_unit *unit = NULL;
    tess_view view;
    const tess_sharded_tensor *grad = NULL;
    ALL_OK(tess_fsdp_create(all_ranks(), "dp", NULL, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "mlp", &spec, 1, NULL, &unit));
    tess_param *w = tess_unit_param(unit, 0);
    EXPECT_ERROR(tess_unit_pre_forward(unit), wrong, "unit 'mlp' is not prepared");
    EXPECT_ERROR(tess_unit_unshard(unit, NULL), wrong, "unit 'mlp' is not prepared");
    EXPECT_ERROR(tess_unit_prefetch(unit), wrong, "call tess_fsdp_prepare first");
    ALL_OK(tess_fsdp_prepare(fsdp));
    ALL_ERROR(tess_fsdp_prepare(fsdp), wrong, "prepared already");
    ALL_ERROR(tess_fsdp_add_unit(fsdp, "late", NULL, 0, NULL, NULL), wrong, "prepared already");
    tess_optim *optim = make_adamw(fsdp, 0.5, 0, 0);

    EXPECT_ERROR(tess_optim_result(optim, NULL, NULL), wrong, "no step");
    EXPECT_ERROR(tess_unit_post_forward(unit), wrong, "unit 'mlp' is idle");
    EXPECT_ERROR(tess_unit_pre_backward(unit), wrong, "no forward since the last step");
    EXPECT_ERROR(tess_param_value(w, &view), wrong, "unit 'mlp' is idle");
    EXPECT_ERROR(tess_param_grad_shard(w, &grad), wrong, "no gradients");
    EXPECT_OK(tess_unit_pre_forward(unit));
    EXPECT_ERROR(tess_unit_pre_forward(unit), wrong, "unit 'mlp' is in forward");
    EXPECT_ERROR(tess_unit_leave(unit), wrong, "unit 'mlp' is in forward");
    EXPECT_ERROR(tess_unit_reshard(unit), wrong, "unit 'mlp' is in forward");
    EXPECT_ERROR(tess_param_grad(w, &view), wrong, "unit 'mlp' is in forward");
    EXPECT_ERROR(tess_optim_step(optim), wrong, "unit 'mlp' is in forward");
    EXPECT_OK(tess_unit_post_forward(unit));
    EXPECT_ERROR(tess_param_value(w, &view), wrong, "unit 'mlp' is idle");

    EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, unit, TESS_SYNC_NONE));
    EXPECT_OK(tess_unit_pre_backward(unit));
    give_grad(w, VALUES(1, -1));
    EXPECT_ERROR(tess_fsdp_end_backward(fsdp), wrong, "unit 'mlp' is in backward");
    EXPECT_OK(tess_unit_pre_forward(unit));
    EXPECT_ERROR(tess_unit_post_backward(unit), wrong, "unit 'mlp' is in recomputation");
    EXPECT_OK(tess_unit_post_forward(unit));
    EXPECT_OK(tess_unit_post_backward(unit));
    EXPECT_ERROR(tess_unit_post_backward(unit), wrong, "unit 'mlp' is idle");
    EXPECT_ERROR(tess_optim_step(optim), wrong, "tess_fsdp_end_backward");
    EXPECT_OK(tess_fsdp_end_backward(fsdp));
    EXPECT_ERROR(tess_optim_step(optim), wrong, "held back");

    EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, unit, TESS_SYNC_ALL));
    EXPECT_OK(tess_fsdp_end_backward(fsdp));

    /* None of that has changed anything. */
    EXPECT_NEAR(step_norm(optim), sqrt(2), 1e-6);
    expect_weights(w, VALUES(0.5, 2.5), 1e-6);
    EXPECT_ERROR(tess_unit_pre_backward(unit), wrong, "no forward since the last step");
    tess_optim *second = make_adamw(fsdp, 0.5, 0, 0);
    EXPECT_ERROR(tess_optim_step(second), wrong, "another optimizer");
    tess_optim_release(&second);
    tess_fsdp_release(&fsdp);
    tess_optim_release(&optim);
}

static tess_status fail_once(void *user, tess_unit *unit, tess_stream *stream,
                             const tess_tensor *shard) {
    return (*(int *)user)++ == 0 ? tess_error_set(TESS_ERR_IO, "the link is down") : TESS_OK;
}

static void a_step_can_be_abandoned_and_run_again(void **state) {
    const tess_param_spec spec = plain_param("w", SHAPE(2), NULL);
    tess_fsdp *fsdp = NULL;
    tess_unit *unit = NULL;
    int calls = 0;
    ALL_OK(tess_fsdp_create(all_ranks(), "dp", NULL, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "mlp", &spec, 1, NULL, &unit));
    ALL_OK(tess_fsdp_set_all_reduce_hook(fsdp, unit, fail_once, &calls, NULL));
    ALL_OK(tess_fsdp_prepare(fsdp));
    for (int attempt = 0; attempt < 2; attempt++) {
        run_forward(unit);
        EXPECT_OK(tess_unit_pre_backward(unit));
        give_grad(tess_unit_param(unit, 0), VALUES(100, 100));
        if (attempt == 0)
            EXPECT_ERROR(tess_unit_post_backward(unit), TESS_ERR_IO,
                         "hook of unit 'mlp': the link is down");
        else
            EXPECT_OK(tess_unit_pre_forward(unit));
        EXPECT_OK(tess_fsdp_reset(fsdp));
    }
    RUN_PASS(fsdp, VALUES(1, 2));
    expect_grad(tess_unit_param(unit, 0), VALUES(1, 2));
    tess_fsdp_release(&fsdp);
}

static void expect_refusal(tess_fsdp *fsdp, tess_param_spec spec, tess_unit_opts opts,
                           tess_status status, const char *text) {
    const tess_param_spec specs[] = {plain_param("fine", SHAPE(2), NULL), spec};
    tess_unit *unit = NULL;
    opts.struct_size = sizeof opts;
    ALL_ERROR(tess_fsdp_add_unit(fsdp, "bad", specs, 2, &opts, &unit), status, text);
    EXPECT(!unit && !tess_fsdp_unit(fsdp, 0));
}

static void a_bad_unit_is_refused_on_every_rank_and_leaves_no_trace(void **state) {
    const tess_status bad = TESS_ERR_ARGUMENT;
    const tess_param_spec good = plain_param("w", SHAPE(2, 2), NULL);
    tess_param_spec spec = good;
    tess_fsdp *fsdp = NULL;
    EXPECT(tess_fsdp_create(all_ranks(), "data", NULL, &fsdp) != TESS_OK && !fsdp);
    ALL_ERROR(tess_fsdp_create(all_ranks(), "dp",
                               &(tess_fsdp_opts)TESS_FSDP_OPTS(.replicate_axis = "dp"), &fsdp),
              bad, "both shard and replicate");
    ALL_ERROR(tess_fsdp_create(all_ranks(), "dp",
                               &(tess_fsdp_opts)TESS_FSDP_OPTS(.gradient_buffers = -1), &fsdp),
              bad, "gradient_buffers is -1");
    ALL_OK(tess_fsdp_create(all_ranks(), "dp", NULL, &fsdp));

    expect_refusal(fsdp, good, (tess_unit_opts){.strategy = TESS_HYBRID_SHARD}, bad,
                   "needs a replicate_axis");
    expect_refusal(fsdp, good, (tess_unit_opts){.param_dtype = TESS_I8}, bad, "param_dtype");
    expect_refusal(fsdp, good, (tess_unit_opts){.prefetch_depth = 2}, bad,
                   "its prefetch_depth is 2, and the root's 1");
    expect_refusal(fsdp, good, (tess_unit_opts){.reserved = 1}, TESS_ERR_UNSUPPORTED, "reserved");
    expect_refusal(fsdp, good, (tess_unit_opts){.mesh = all_ranks()}, bad, "needs a shard_axis");
    expect_refusal(fsdp, plain_param("fine", SHAPE(1), NULL), (tess_unit_opts){0}, TESS_ERR_EXISTS,
                   "'fine'");
    expect_refusal(fsdp, (tess_param_spec)TESS_PARAM_SPEC(.name = "t", .tied_to = "lost"),
                   (tess_unit_opts){0}, TESS_ERR_NOT_FOUND, "'lost'");
    expect_refusal(fsdp, (tess_param_spec)TESS_PARAM_SPEC(.name = "t", .tied_to = "t"),
                   (tess_unit_opts){0}, bad, "itself");
    spec.shard_dim = test_rank() == test_size() - 1 ? 2 : 0;
    expect_refusal(fsdp, spec, (tess_unit_opts){0}, bad,
                   "parameter 'w': shape [2, 2] has no shard_dim 2");
    spec = plain_param("ids", SHAPE(2), NULL);
    ((tess_tensor *)spec.param)->dtype = TESS_I32;
    expect_refusal(fsdp, spec, (tess_unit_opts){0}, bad, "floating-point");
    if (test_size() > 1) {
        expect_refusal(fsdp, plain_param("w", SHAPE(2 + test_rank()), NULL), (tess_unit_opts){0},
                       TESS_ERR_MISMATCH, "unit 'bad'");
        expect_refusal(fsdp, good, (tess_unit_opts){.reshard_after_forward = 5}, bad,
                       "does not divide");
    }
    const tess_param_spec specs[] = {plain_param("fine", SHAPE(2), NULL),
                                     TESS_PARAM_SPEC(.name = "again", .tied_to = "fine")};
    ALL_OK(tess_fsdp_add_unit(fsdp, "good", specs, 2, NULL, NULL));
    EXPECT(param_named(fsdp, "again") == param_named(fsdp, "fine"));
    tess_fsdp_release(&fsdp);
}

static void hybrid_units_of_one_root_may_have_different_groups(void **state) {
    NEED_RANKS(4);
    const tess_unit_opts opts[] = {
        TESS_UNIT_OPTS(.replicate_axis = "tp"), TESS_UNIT_OPTS(.strategy = TESS_FULL_SHARD),
        TESS_UNIT_OPTS(.replicate_axis = "dp", .shard_axis = "tp", .storage = TESS_STORAGE_FLAT)};
    static const char *const names[] = {"hybrid", "full", "crossed"};
    tess_fsdp *fsdp = NULL;
    ALL_OK(tess_fsdp_create(test_mesh(2, 2), "dp",
                            &(tess_fsdp_opts)TESS_FSDP_OPTS(.replicate_axis = "tp"), &fsdp));
    for (int32_t i = 0; i < 3; i++) {
        const tess_param_spec spec = plain_param(names[i], SHAPE(3), NULL);
        ALL_OK(tess_fsdp_add_unit(fsdp, names[i], &spec, 1, &opts[i], NULL));
    }
    ALL_OK(tess_fsdp_prepare(fsdp));
    tess_optim *optim = make_adamw(fsdp, 0, 0, 0);
    for (int32_t i = 0; i < 3; i++) run_forward(tess_fsdp_unit(fsdp, i));
    for (int32_t i = 2; i >= 0; i--) {
        EXPECT_OK(tess_unit_pre_backward(tess_fsdp_unit(fsdp, i)));
        give_grad(param_named(fsdp, names[i]), VALUES(2 * test_rank(), 0, 4));
        EXPECT_OK(tess_unit_post_backward(tess_fsdp_unit(fsdp, i)));
    }
    EXPECT_OK(tess_fsdp_end_backward(fsdp));
    for (int32_t i = 0; i < 3; i++) expect_grad(param_named(fsdp, names[i]), VALUES(3, 0, 4));
    EXPECT_NEAR(step_norm(optim), sqrt(3 * 25), 1e-6);
    finish(&optim, &fsdp);
}

static void buffers_and_ignored_parameters_are_whole_and_never_trained(void **state) {
    const int32_t ids[] = {7, 8, 9};
    tess_tensor positions = {test_to_device(ids, sizeof ids), TESS_I32, TESS_MEMORY_DEVICE,
                             TESS_SHAPE(3)};
    tess_param_spec specs[] = {plain_param("w", SHAPE(2), VALUES(1, 2)),
                               plain_param("scale", SHAPE(2), VALUES(0.5, 257)),
                               TESS_PARAM_SPEC(.name = "positions", .param = &positions),
                               plain_param("own", SHAPE(1), VALUES(3))};
    specs[1].kind = specs[2].kind = TESS_PARAM_BUFFER;
    specs[3].kind = TESS_PARAM_IGNORED;
    tess_fsdp *fsdp = one_unit_root(
        all_ranks(), &(tess_fsdp_opts)TESS_FSDP_OPTS(.buffer_dtype = TESS_BF16), specs, 4);
    tess_optim *optim = make_adamw(fsdp, 0.1, 1, 0);
    RUN_PASS(fsdp, VALUES(3, 4));
    EXPECT_NEAR(step_norm(optim), 5, 1e-6);

    tess_view view;
    ALL_OK(tess_param_value(param_named(fsdp, "scale"), &view));
    EXPECT(view.local.dtype == TESS_BF16 && ((tess_tensor *)view.object)->data == view.local.data);
    expect_tensor(&view.local, VALUES(0.5, 256));
    ALL_OK(tess_param_value(param_named(fsdp, "positions"), &view));
    EXPECT(view.local.dtype == TESS_I32 && view.local.data != positions.data);
    expect_tensor(&view.local, VALUES(7, 8, 9));
    ALL_OK(tess_param_value(param_named(fsdp, "own"), &view));
    EXPECT(view.local.data == ((tess_tensor *)specs[3].param)->data);
    EXPECT_ERROR(tess_param_grad(param_named(fsdp, "own"), &view), TESS_ERR_ARGUMENT,
                 "not trainable");
    for (int32_t i = 0; i < 4; i++)
        expect_covered(tess_param_shard(tess_unit_param(tess_fsdp_unit(fsdp, 0), i)));
    finish(&optim, &fsdp);
}

static void inputs_and_outputs_are_cast_to_the_units_dtypes(void **state) {
    const tess_fsdp_opts opts = TESS_FSDP_OPTS(.param_dtype = TESS_BF16, .output_dtype = TESS_F16);
    tess_fsdp *fsdp = one_unit_root(all_ranks(), &opts, NULL, 0);
    tess_unit *unit = tess_fsdp_unit(fsdp, 0);
    const float values[] = {1, 257};
    tess_tensor given = {test_to_device(values, sizeof values), TESS_F32, TESS_MEMORY_DEVICE,
                         TESS_SHAPE(2)},
                cast;
    ALL_OK(tess_unit_cast_input(unit, &given, test_to_device(NULL, 4), &cast));
    EXPECT(cast.dtype == TESS_BF16);
    expect_tensor(&cast, VALUES(1, 256));
    ALL_OK(tess_unit_cast_output(unit, &given, test_to_device(NULL, 4), &cast));
    EXPECT(cast.dtype == TESS_F16);
    expect_tensor(&cast, VALUES(1, 257));
    EXPECT_ERROR(tess_unit_cast_input(unit, &given, NULL, &cast), TESS_ERR_ARGUMENT, "storage");
    given.dtype = TESS_I32;
    EXPECT(tess_unit_cast_input(unit, &given, NULL, &cast) == TESS_OK && cast.data == given.data);
    tess_fsdp_release(&fsdp);
}

static void deferred_parameters_are_filled_shard_by_shard(void **state) {
    const tess_shape shape = TESS_SHAPE(3, 5, 2);
    const tess_box whole = tess_box_whole(&shape);
    const double *source = test_to_device(count_up(30), 30 * sizeof(double));
    for (int32_t dim = -1; dim < 3; dim++) {
        tess_param_spec spec = plain_param("w", shape, NULL);
        spec.shard_dim = dim;
        const tess_fsdp_opts opts =
            TESS_FSDP_OPTS(.storage = dim < 0 ? TESS_STORAGE_FLAT : 0, .param_dtype = TESS_BF16);
        tess_fsdp *fsdp = one_unit_root(all_ranks(), &opts, &spec, 1);
        tess_param *w = param_named(fsdp, "w");
        const tess_sharded_tensor *shard = tess_param_shard(w);
        expect_covered(shard);
        for (const tess_piece *piece = shard->pieces;
             piece && piece < shard->pieces + shard->piece_count; piece++) {
            EXPECT(dim < 0 || piece->box.size[dim] <= tess_ceil_div(shape.dims[dim], test_size()));
            EXPECT_OK(tess_op_copy_box(test_stream(), piece->data, TESS_F32, &piece->box, source,
                                       TESS_F64, &whole));
        }

        tess_view view;
        tess_event *ready = NULL;
        ALL_OK(tess_event_create(test_context(), &ready));
        ALL_OK(tess_unit_unshard(tess_fsdp_unit(fsdp, 0), ready));
        ALL_OK(tess_event_sync(ready));
        ALL_OK(tess_param_value(w, &view));
        expect_tensor(&view.local, count_up(30));
        ALL_OK(tess_unit_reshard(tess_fsdp_unit(fsdp, 0)));
        EXPECT_ERROR(tess_param_value(w, &view), TESS_ERR_STATE, "unshard it");
        tess_event_release(&ready);
        tess_fsdp_release(&fsdp);
    }
}

static void resharding_can_change_between_passes(void **state) {
    NEED_RANKS(4);
    static const int32_t settings[] = {TESS_RESHARD_NO, 2, TESS_RESHARD_YES, 2, 0};
    static const int64_t regathers[] = {0, 1, 1, 1, 1};
    const tess_param_spec specs[] = {plain_param("w", SHAPE(5), count_up(5)),
                                     plain_param("next", SHAPE(1), NULL)};
    tess_fsdp *fsdp = NULL;
    tess_unit *unit = NULL, *next = NULL;
    ALL_OK(tess_fsdp_create(all_ranks(), "dp",
                            &(tess_fsdp_opts)TESS_FSDP_OPTS(.prefetch_depth = TESS_PREFETCH_OFF),
                            &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "unit", &specs[0], 1, NULL, &unit));
    ALL_OK(tess_fsdp_add_unit(fsdp, "next", &specs[1], 1, NULL, &next));
    ALL_OK(tess_fsdp_prepare(fsdp));
    EXPECT_ERROR(tess_fsdp_set_reshard_after_forward(fsdp, unit, 3), TESS_ERR_ARGUMENT,
                 "does not divide");
    for (size_t i = 0; i < TESS_COUNT_OF(settings); i++) {
        tess_stats before = TESS_STATS, after = TESS_STATS;
        tess_view view;
        ALL_OK(tess_fsdp_set_reshard_after_forward(fsdp, unit, settings[i]));
        run_forward(unit);
        run_forward(next);
        tess_context_stats(test_context(), &before);
        ALL_OK(tess_unit_pre_backward(unit));
        tess_context_stats(test_context(), &after);
        EXPECT(after.collectives - before.collectives == regathers[i]);
        ALL_OK(tess_param_value(tess_unit_param(unit, 0), &view));
        expect_tensor(&view.local, count_up(5));
        ALL_OK(tess_unit_post_backward(unit));
        ALL_OK(tess_fsdp_end_backward(fsdp));
    }
    tess_fsdp_release(&fsdp);
}

static void recomputing_gathers_what_backward_left_sharded(void **state) {
    const tess_param_spec spec = plain_param("table", SHAPE(5), count_up(5));
    const tess_unit_opts opts = TESS_UNIT_OPTS(.sharded_in_backward = true);
    tess_fsdp *fsdp = NULL;
    tess_unit *unit = NULL;
    tess_view view;
    ALL_OK(tess_fsdp_create(all_ranks(), "dp", NULL, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "embed", &spec, 1, &opts, &unit));
    ALL_OK(tess_fsdp_prepare(fsdp));
    tess_param *table = tess_unit_param(unit, 0);
    run_forward(unit);
    ALL_OK(tess_unit_reshard(unit));
    ALL_OK(tess_unit_pre_backward(unit));
    ALL_OK(tess_unit_pre_forward(unit));
    ALL_OK(tess_param_value(table, &view));
    expect_tensor(&view.local, count_up(5));
    ALL_OK(tess_unit_post_forward(unit));
    EXPECT_ERROR(tess_param_value(table, &view), TESS_ERR_STATE, "in backward");
    ALL_OK(tess_unit_pre_forward(unit));
    ALL_OK(tess_fsdp_reset(fsdp));
    EXPECT_ERROR(tess_param_value(table, &view), TESS_ERR_STATE, "idle");
    tess_fsdp_release(&fsdp);
}

typedef struct relay {
    int gathers, scatters, all_reduces;
    bool broken;
} relay;

/* Reduces by maximum, which shows in the result. */
static tess_status take_maxima(void *user, tess_unit *unit, tess_group *group, tess_stream *stream,
                               const tess_collective *batch, int32_t count) {
    relay *seen = user;
    if (seen->broken) return tess_error_set(TESS_ERR_IO, "the link is down");
    seen->gathers += batch->kind == TESS_ALL_GATHER;
    seen->scatters += batch->kind == TESS_REDUCE_SCATTER;
    seen->all_reduces += batch->kind == TESS_ALL_REDUCE;
    for (int32_t i = 0; i < count; i++) {
        tess_collective changed = batch[i];
        if (changed.kind != TESS_ALL_GATHER) changed.op = TESS_MAX;
        TESS_TRY(tess_group_run(group, stream, &changed, 1));
    }
    return TESS_OK;
}

static void a_collective_hook_replaces_the_units_communication(void **state) {
    const int replicas = test_size() == 4 ? 2 : 1;
    const bool sharded = test_size() > 1;
    const double mine = (test_rank() + 1) * test_size();
    const tess_param_spec spec = plain_param("w", SHAPE(3), count_up(3));
    const tess_fsdp_opts opts = TESS_FSDP_OPTS(.replicate_axis = "replicate");
    tess_mesh *mesh = hybrid_mesh(test_context(), replicas);
    tess_fsdp *fsdp = one_unit_root(mesh, &opts, &spec, 1);
    tess_unit *unit = tess_fsdp_unit(fsdp, 0);
    tess_stats before = TESS_STATS, after = TESS_STATS;
    tess_view view;
    relay seen = {.broken = true};
    ALL_OK(tess_fsdp_set_collective_hook(fsdp, NULL, take_maxima, &seen));
    tess_context_stats(test_context(), &before);
    for (int attempt = 0; attempt < 2 && sharded; attempt++)
        EXPECT_ERROR(tess_unit_enter(unit), TESS_ERR_IO, "hook of unit 'unit': the link is down");
    seen.broken = false;
    ALL_OK(tess_unit_enter(unit));
    tess_context_stats(test_context(), &after);
    EXPECT(after.allocations == before.allocations);
    ALL_OK(tess_param_value(tess_unit_param(unit, 0), &view));
    expect_tensor(&view.local, count_up(3));
    ALL_OK(tess_unit_leave(unit));

    RUN_PASS(fsdp, VALUES(mine, -mine, 0));
    expect_grad(tess_unit_param(unit, 0), VALUES(test_size(), -1, 0));
    EXPECT(seen.gathers == 2 * sharded && seen.scatters == sharded &&
           seen.all_reduces == replicas - 1);
    tess_fsdp_release(&fsdp);
    tess_mesh_release(&mesh);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(calls_out_of_order_name_the_unit_and_its_state),
        RANK_TEST(a_step_can_be_abandoned_and_run_again),
        RANK_TEST(a_bad_unit_is_refused_on_every_rank_and_leaves_no_trace),
        RANK_TEST(hybrid_units_of_one_root_may_have_different_groups),
        RANK_TEST(buffers_and_ignored_parameters_are_whole_and_never_trained),
        RANK_TEST(inputs_and_outputs_are_cast_to_the_units_dtypes),
        RANK_TEST(deferred_parameters_are_filled_shard_by_shard),
        RANK_TEST(resharding_can_change_between_passes),
        RANK_TEST(recomputing_gathers_what_backward_left_sharded),
        RANK_TEST(a_collective_hook_replaces_the_units_communication),
    };
    return RUN_RANK_TESTS(tests);
}
