/* FSDP over tensor parallelism, through the DTensor extension. */
#include "tests/shard/support.h"

#include <jansson.h>
#include <math.h>

/* Gives a unit one DTensor, called "w". */
static tess_fsdp *dtensor_root(tess_mesh *mesh, tess_storage storage, const tess_layout *layout,
                               const double *values, bool partial_grads) {
    tess_dtensor *dtensor = make_dtensor(mesh, layout, values, partial_grads);
    const tess_param_spec param = TESS_PARAM_SPEC(.name = "w", .param = dtensor);
    const tess_fsdp_opts opts =
        TESS_FSDP_OPTS(.storage = storage, .extension = tess_extension_dtensor());
    tess_fsdp *fsdp = one_unit_root(mesh, &opts, &param, 1);
    tess_dtensor_release(&dtensor);
    return fsdp;
}

static void fsdp_cuts_the_piece_that_tp_left(void **state) {
    NEED_RANKS(4);
    static const int64_t firsts[] = {0, 3, 2, 5}, counts[] = {2, 2, 1, 1};
    FOR_EACH_STORAGE(storage) {
        const tess_layout layout = {TESS_SHAPE(6), {TESS_REPLICATE, TESS_SHARD(0)}};
        tess_fsdp *fsdp = dtensor_root(test_mesh(2, 2), storage, &layout, count_up(6), false);
        tess_param *w = param_named(fsdp, "w");
        const held mine = read_shard(test_context(), tess_param_shard(w));
        EXPECT(mine.count == counts[test_rank()] && mine.values[0] == (double)firsts[test_rank()]);
        expect_weights(w, count_up(6), 0);

        tess_view view;
        const tess_tensor whole = {test_host(6 * sizeof(float)), TESS_F32, TESS_MEMORY_HOST,
                                   TESS_SHAPE(6)};
        ALL_OK(tess_unit_pre_forward(tess_fsdp_unit(fsdp, 0)));
        ALL_OK(tess_param_value(w, &view));
        ALL_OK(tess_dtensor_full_tensor(view.object, TESS_EVERY_RANK, &whole));
        expect_tensor(&whole, count_up(6));
        tess_fsdp_release(&fsdp);
    }
}

static void expect_recorded_layout(const json_t *row, tess_mesh *mesh) {
    const char *style = json_string_value(json_object_get(row, "fsdp2_over_tp"));
    tess_layout layout = {.shape.ndim = 2};
    for (size_t d = 0; d < 2; d++)
        layout.shape.dims[d] = json_integer_value(json_array_get(json_object_get(row, "shape"), d));
    if (style[0] == 'S') layout.placements[1] = (tess_placement)TESS_SHARD(style[1] - '0');
    const double *values = count_up(tess_shape_numel(&layout.shape));
    const json_t *expected = json_array_get(json_object_get(row, "ranks"), (size_t)test_rank());

    FOR_EACH_STORAGE(storage) {
        tess_fsdp *fsdp = dtensor_root(mesh, storage, &layout, values, false);
        const tess_sharded_tensor *shard = tess_param_shard(param_named(fsdp, "w"));
        expect_weights(param_named(fsdp, "w"), values, 0);
        expect_covered(shard);
        const held mine = read_shard(test_context(), shard);
        if (storage == TESS_STORAGE_PER_PARAM &&
            EXPECT((size_t)mine.count == json_array_size(expected)))
            for (int64_t i = 0; i < mine.count; i++)
                EXPECT(mine.indices[i] == json_integer_value(json_array_get(expected, (size_t)i)));
        tess_fsdp_release(&fsdp);
    }
}

static void shards_over_tp_are_those_of_pytorch(void **state) {
    NEED_RANKS_THAT(ranks == 4 || ranks == 6);
    FILE *file = fopen(TESTS_DIR "/core/layouts.jsonl", "r");
    ALL_TRUE(file != NULL);
    int matched = 0;
    for (json_t *row; (row = json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL)); json_decref(row)) {
        const int64_t dp = json_integer_value(json_array_get(json_object_get(row, "mesh"), 0));
        const int64_t tp = json_integer_value(json_array_get(json_object_get(row, "mesh"), 1));
        if (!json_object_get(row, "fsdp2_over_tp") || dp * tp != test_size()) continue;
        expect_recorded_layout(row, test_mesh(dp, tp));
        matched++;
    }
    EXPECT(fclose(file) == 0);
    EXPECT(matched == (test_size() == 4 ? 15 : 30));
}

static void a_tied_weight_sums_both_uses_and_has_one_state(void **state) {
    const int64_t tp = 2 - test_size() % 2;
    tess_mesh *mesh = test_mesh(test_size() / tp, tp);
    FOR_EACH_STORAGE(storage) {
        const tess_layout layout = {TESS_SHAPE(5, 2), {TESS_REPLICATE, TESS_SHARD(0)}};
        tess_dtensor *table = make_dtensor(mesh, &layout, NULL, false);
        const int64_t first = 2 * tess_dtensor_sharded(table)->pieces[0].box.start[0];
        const tess_param_spec owner = TESS_PARAM_SPEC(.name = "embedding", .param = table);
        const tess_param_spec user = TESS_PARAM_SPEC(.name = "head", .tied_to = "embedding");
        const tess_fsdp_opts opts =
            TESS_FSDP_OPTS(.storage = storage, .extension = tess_extension_dtensor());
        tess_fsdp *fsdp = NULL;
        tess_unit *units[2];
        ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &fsdp));
        ALL_OK(tess_fsdp_add_unit(fsdp, "first", &owner, 1, NULL, &units[0]));
        ALL_OK(tess_fsdp_add_unit(fsdp, "last", &user, 1, NULL, &units[1]));
        ALL_OK(tess_fsdp_prepare(fsdp));
        tess_optim *optim = make_adamw(fsdp, 0.1, 0, 0);
        tess_param *w = param_named(fsdp, "head");
        EXPECT(w == param_named(fsdp, "embedding") && w == tess_unit_param(units[1], 0));

        const double *grads[] = {VALUES(0, 0, 1, 1, 0, 0, 0, 0, 0, 0),
                                 VALUES(1, 2, 1, 2, 1, 2, 1, 2, 1, 2)};
        for (int i = 0; i < 2; i++) run_forward(units[i]);
        for (int i = 1; i >= 0; i--) {
            EXPECT_OK(tess_unit_pre_backward(units[i]));
            give_grad(w, grads[i] + first);
            EXPECT_OK(tess_unit_post_backward(units[i]));
        }
        EXPECT_OK(tess_fsdp_end_backward(fsdp));
        expect_grad(w, VALUES(1, 2, 2, 3, 1, 2, 1, 2, 1, 2));
        EXPECT_NEAR(step_norm(optim), sqrt(33), 1e-6);
        EXPECT(adam_steps(optim, w) == 1);
        finish(&optim, &fsdp);
        tess_dtensor_release(&table);
    }
}

static void replicated_kv_heads_sum_their_gradients_and_count_once(void **state) {
    NEED_RANKS(4);
    FOR_EACH_STORAGE(storage) {
        const tess_part heads = {NULL, 2, 1, 2, true};
        const tess_layout layout = {TESS_SHAPE(2), {TESS_REPLICATE, TESS_SHARD_PARTS}, &heads, 1};
        tess_fsdp *fsdp = dtensor_root(test_mesh(1, 4), storage, &layout, count_up(2), true);
        tess_optim *optim = make_adamw(fsdp, 0, 0, 0);
        tess_param *w = param_named(fsdp, "w");
        EXPECT(read_shard(test_context(), tess_param_shard(w)).indices[0] == test_rank() / 2);
        expect_covered(tess_param_shard(w));
        RUN_PASS(fsdp, VALUES(1 + test_rank()));
        expect_grad(w, VALUES(3, 7));
        EXPECT_NEAR(step_norm(optim), sqrt(58), 1e-6);
        /* What an earlier micro-batch has summed is not summed again. */
        for (int pass = 0; pass < 2; pass++) RUN_PASS(fsdp, VALUES(1 + test_rank()));
        expect_grad(w, VALUES(6, 14));
        finish(&optim, &fsdp);
    }
}

/* The query part is uneven, so FSDP cuts the shared part in another place on each TP rank. */
static void a_fused_weight_sums_only_its_replicated_part(void **state) {
    NEED_RANKS_THAT(ranks % 2 == 0);
    const tess_part parts[] = {{"q", 3, 1, 1, false}, {"k", 2, 1, 1, true}};
    const double mine = 1 + test_rank() % 2;
    FOR_EACH_STORAGE(storage) {
        for (int32_t dim = 0; dim < 2; dim++) {
            tess_layout layout = {
                TESS_SHAPE(2, 2), {TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 2, dim};
            layout.shape.dims[dim] = 5;
            tess_fsdp *fsdp =
                dtensor_root(test_mesh(test_size() / 2, 2), storage, &layout, NULL, true);
            tess_optim *optim = make_adamw(fsdp, 0, 0, 0);
            RUN_PASS(fsdp, VALUES(mine, mine, mine, mine, mine, mine, mine, mine));
            expect_grad(param_named(fsdp, "w"), dim == 0 ? VALUES(1, 1, 1, 1, 2, 2, 3, 3, 3, 3)
                                                         : VALUES(1, 1, 2, 3, 3, 1, 1, 2, 3, 3));
            EXPECT_NEAR(step_norm(optim), sqrt(48), 1e-6);
            expect_covered(tess_param_shard(param_named(fsdp, "w")));
            finish(&optim, &fsdp);
        }
    }
}

static void the_norm_counts_each_element_once_across_layouts(void **state) {
    NEED_RANKS(4);
    tess_mesh *mesh = test_mesh(2, 2);
    const double orders[] = {2, 1, INFINITY}, norms[] = {5, 11, 3};
    FOR_EACH_STORAGE(storage) {
        const tess_layout layout = {TESS_SHAPE(4), {TESS_REPLICATE, TESS_SHARD(0)}};
        tess_dtensor *split = make_dtensor(mesh, &layout, NULL, false);
        const tess_param_spec params[] = {TESS_PARAM_SPEC(.name = "split", .param = split),
                                          plain_param("whole", SHAPE(1), NULL)};
        const tess_unit_opts with_tp = TESS_UNIT_OPTS(.extension = tess_extension_dtensor());
        tess_fsdp *fsdp = NULL;
        tess_unit *first = NULL;
        ALL_OK(tess_fsdp_create(mesh, "dp", &(tess_fsdp_opts)TESS_FSDP_OPTS(.storage = storage),
                                &fsdp));
        ALL_OK(tess_fsdp_add_unit(fsdp, "split", &params[0], 1, &with_tp, &first));
        ALL_OK(tess_fsdp_add_unit(fsdp, "whole", &params[1], 1,
                                  &(tess_unit_opts)TESS_UNIT_OPTS(.block = first), NULL));
        ALL_OK(tess_fsdp_prepare(fsdp));
        for (size_t i = 0; i < TESS_COUNT_OF(orders); i++) {
            tess_optim *optim = NULL;
            ALL_OK(tess_optim_create(
                fsdp, &(tess_optim_group)TESS_OPTIM_GROUP(.lr = 0), 1,
                &(tess_optim_opts)TESS_OPTIM_OPTS(.max_norm = 1, .norm_p = orders[i]), &optim));
            run_forward(first);
            EXPECT_OK(tess_unit_pre_backward(first));
            give_grad(param_named(fsdp, "split"), VALUES(2, 2));
            give_grad(param_named(fsdp, "whole"), VALUES(3));
            EXPECT_OK(tess_unit_post_backward(first));
            EXPECT_OK(tess_fsdp_end_backward(fsdp));
            EXPECT_NEAR(step_norm(optim), norms[i], 1e-6);
            const tess_sharded_tensor *average = NULL;
            ALL_OK(tess_optim_state(optim, param_named(fsdp, "whole"), "exp_avg", &average));
            expect_shard(test_context(), average, VALUES(0.1 * 3 / norms[i]), 1e-6,
                         "the clipped moment");
            tess_optim_release(&optim);
        }
        tess_fsdp_release(&fsdp);
        tess_dtensor_release(&split);
    }
}

static void sequence_parallel_norm_weights_stay_bit_equal(void **state) {
    NEED_RANKS_THAT(ranks % 2 == 0);
    tess_mesh *mesh = test_mesh(test_size() / 2, 2);
    tess_group *tp = NULL;
    ALL_OK(tess_mesh_axis_group(mesh, "tp", &tp));
    FOR_EACH_STORAGE(storage) {
        const tess_layout layout = {TESS_SHAPE(2)};
        tess_fsdp *fsdp = dtensor_root(mesh, storage, &layout, VALUES(1, 1), true);
        tess_optim *optim = make_adamw(fsdp, 0.01, 0.1, 1);
        tess_param *w = param_named(fsdp, "w");
        RUN_PASS(fsdp, test_rank() % 2 ? VALUES(3, 4) : VALUES(1, 2));
        expect_grad(w, VALUES(4, 6));
        EXPECT_NEAR(step_norm(optim), sqrt(52), 1e-6);
        for (int step = 1; step < 10; step++) {
            /* Every third step leaves one TP rank without tokens. */
            const bool idle = step % 3 == 0 && test_rank() % 2;
            RUN_PASS(fsdp, idle ? NULL : VALUES(sin(step + test_rank()), cos(step * test_rank())));
            EXPECT_OK(tess_optim_step(optim));
        }
        const held mine = read_shard(test_context(), tess_param_shard(w));
        uint64_t digests[2],
            digest = tess_digest_bytes(0, mine.values, (size_t)mine.count * sizeof(double));
        ALL_OK(tess_group_host_all_gather(tp, &digest, digests, sizeof digest));
        EXPECT(digests[0] == digests[1] && adam_steps(optim, w) == 10);
        finish(&optim, &fsdp);
    }
}

static void hybrid_sharding_with_tp_is_a_three_dimensional_mesh(void **state) {
    NEED_RANKS_THAT(ranks % 4 == 0);
    const tess_axis axes[] = {{"replicate", 2}, {"dp", TESS_INFER}, {"tp", 2}};
    const tess_part parts[] = {{"q", 2, 1, 1, false}, {"k", 1, 1, 1, true}};
    const tess_layout layout = {
        TESS_SHAPE(3), {TESS_REPLICATE, TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 2};
    /* Rank r gives r. The even ranks' mean is this, and the odd ranks' one more. */
    const double mean = test_size() / 2.0 - 1, sums[] = {2 * mean, 2 * mean + 2, 4 * mean + 2};
    tess_mesh *mesh = NULL;
    ALL_OK(tess_mesh_create(test_context(), axes, 3, NULL, &mesh));
    tess_dtensor *fused = make_dtensor(mesh, &layout, NULL, true);
    const tess_param_spec param = TESS_PARAM_SPEC(.name = "w", .param = fused);
    for (int choice = 0; choice < 5 * 3; choice++) {
        const tess_fsdp_opts opts =
            TESS_FSDP_OPTS(.strategy = 1 + choice % 5, .storage = 1 + choice % 2,
                           .replicate_axis = "replicate", .extension = tess_extension_dtensor());
        tess_fsdp *fsdp = one_unit_root(mesh, &opts, &param, 1);
        tess_optim *optim = make_adamw(fsdp, 0, 0, 0);
        for (int last = 0; last < 2; last++) {
            EXPECT_OK(tess_fsdp_set_grad_sync(fsdp, NULL, last ? TESS_SYNC_ALL : choice % 3));
            RUN_PASS(fsdp, VALUES(test_rank(), test_rank()));
        }
        expect_grad(param_named(fsdp, "w"), sums);
        expect_covered(tess_param_shard(param_named(fsdp, "w")));
        EXPECT_NEAR(step_norm(optim), hypot(hypot(sums[0], sums[1]), sums[2]), 1e-5);
        finish(&optim, &fsdp);
    }
    tess_dtensor_release(&fused);
    tess_mesh_release(&mesh);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(fsdp_cuts_the_piece_that_tp_left),
        RANK_TEST(shards_over_tp_are_those_of_pytorch),
        RANK_TEST(a_tied_weight_sums_both_uses_and_has_one_state),
        RANK_TEST(replicated_kv_heads_sum_their_gradients_and_count_once),
        RANK_TEST(a_fused_weight_sums_only_its_replicated_part),
        RANK_TEST(the_norm_counts_each_element_once_across_layouts),
        RANK_TEST(sequence_parallel_norm_weights_stay_bit_equal),
        RANK_TEST(hybrid_sharding_with_tp_is_a_three_dimensional_mesh),
    };
    return RUN_RANK_TESTS(tests);
}
