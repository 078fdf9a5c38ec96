/* Measured memory and traffic, against their bound and against tess_fsdp_estimate. */
#include "tests/shard/support.h"

#include <stdio.h>

enum { LAYERS = 6, UNITS = 1 + LAYERS, SIDE = 96, ROOT_ROWS = 250 };

/* The first unit holds a table, and the others two matrices and a vector. */
static const tess_param_outline table[] = {{TESS_SHAPE(ROOT_ROWS, SIDE)}};
static const tess_param_outline layer[] = {
    {TESS_SHAPE(SIDE + 5, SIDE)}, {TESS_SHAPE(SIDE, SIDE + 5)}, {TESS_SHAPE(SIDE)}};

static const tess_unit_opts embedding = TESS_UNIT_OPTS(.sharded_in_backward = true);

typedef struct measured {
    int64_t device_peak, host_peak, allocations, received_bytes;
    tess_fsdp_costs predicted;
} measured;

static void add_unit(tess_fsdp *fsdp, int number, const tess_unit_outline *outline) {
    char names[4][16];
    tess_param_spec specs[3];
    for (int i = 0; i < outline->param_count; i++) {
        (void)snprintf(names[i], sizeof names[i], "p%d.%d", number, i);
        specs[i] = plain_param(names[i], outline->params[i].shape, NULL);
    }
    (void)snprintf(names[3], sizeof names[3], "unit%d", number);
    const tess_unit_opts opts = TESS_UNIT_OPTS(.parent = tess_fsdp_unit(fsdp, outline->parent - 1),
                                               .sharded_in_backward = outline->opts != NULL);
    ALL_OK(tess_fsdp_add_unit(fsdp, names[3], specs, outline->param_count, &opts, NULL));
}

static void use_gradients(tess_unit *unit) {
    tess_view view;
    for (int32_t i = 0; tess_unit_param(unit, i); i++)
        EXPECT_OK(tess_param_grad_zeroed(tess_unit_param(unit, i), &view));
}

static void train_step(tess_fsdp *fsdp, tess_optim *optim, bool nested) {
    tess_unit *root = tess_fsdp_unit(fsdp, 0);
    if (nested) EXPECT_OK(tess_unit_pre_forward(root));
    for (int i = nested; i < UNITS; i++) run_forward(tess_fsdp_unit(fsdp, i));
    if (nested) EXPECT_OK(tess_unit_post_forward(root));
    if (nested) EXPECT_OK(tess_unit_pre_backward(root));
    for (int i = UNITS - 1; i >= 0; i--) {
        if (i > 0 || !nested) EXPECT_OK(tess_unit_pre_backward(tess_fsdp_unit(fsdp, i)));
        use_gradients(tess_fsdp_unit(fsdp, i));
        EXPECT_OK(tess_unit_post_backward(tess_fsdp_unit(fsdp, i)));
    }
    EXPECT_OK(tess_fsdp_end_backward(fsdp));
    EXPECT_OK(tess_optim_step(optim));
}

/* Over all groups that the mesh's units can use, each counted once. */
static int64_t received_bytes(const tess_mesh *mesh) {
    tess_group *all = tess_mesh_group(mesh), *shards = NULL, *replicas = NULL;
    EXPECT_OK(tess_mesh_axis_group(mesh, "dp", &shards));
    EXPECT_OK(tess_mesh_axis_group(mesh, "replicate", &replicas));
    return tess_group_received_bytes(all) +
           (shards != all ? tess_group_received_bytes(shards) : 0) +
           (replicas != all ? tess_group_received_bytes(replicas) : 0);
}

static measured measure(tess_fsdp_opts opts, int32_t replicas, bool nested) {
    tess_stats start = TESS_STATS, prepared = TESS_STATS, end = TESS_STATS;
    tess_mesh *mesh = hybrid_mesh(test_context(), replicas);
    tess_context_reset_peaks(test_context());
    tess_context_stats(test_context(), &start);

    tess_fsdp *fsdp = NULL;
    tess_unit_outline outlines[UNITS];
    opts.replicate_axis = "replicate";
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &fsdp));
    for (int i = 0; i < UNITS; i++) {
        outlines[i] = (tess_unit_outline)TESS_UNIT_OUTLINE(.params = i ? layer : table,
                                                           .param_count = i ? 3 : 1,
                                                           .shard_ranks = test_size() / replicas,
                                                           .replicate_ranks = replicas,
                                                           .parent = nested && i > 0,
                                                           .opts = i ? NULL : &embedding);
        add_unit(fsdp, i, &outlines[i]);
    }
    ALL_OK(tess_fsdp_prepare(fsdp));
    tess_optim *optim = make_adamw(fsdp, 0.1, 0, 1);
    tess_context_stats(test_context(), &prepared);
    const int64_t received = received_bytes(mesh);
    for (int step = 0; step < 2; step++) train_step(fsdp, optim, nested);
    tess_context_stats(test_context(), &end);

    measured result = {end.device_peak_bytes - start.device_bytes,
                       end.host_peak_bytes - start.host_bytes,
                       end.allocations - prepared.allocations,
                       (received_bytes(mesh) - received) / 2, TESS_FSDP_COSTS};
    EXPECT_OK(tess_fsdp_estimate(outlines, UNITS, &opts, &result.predicted));
    tess_optim_release(&optim);
    tess_fsdp_release(&fsdp);
    tess_mesh_release(&mesh);
    return result;
}

static void full_shard_stays_within_its_bound(void **state) {
    const double root = ROOT_ROWS * SIDE, unit = 2 * (SIDE + 5) * SIDE + SIDE;
    /* Weights, gradients and two moments in f32. */
    const double shards = 16 * (root + LAYERS * unit) / test_size();
    for (int choice = 0; choice < 12; choice++) {
        const int depth = choice % 3;
        const tess_dtype dtype = choice / 3 % 2 ? TESS_BF16 : TESS_F32;
        const tess_fsdp_opts opts =
            TESS_FSDP_OPTS(.strategy = TESS_FULL_SHARD, .storage = 1 + choice / 6,
                           .param_dtype = dtype,
                           .prefetch_depth = depth ? depth : TESS_PREFETCH_OFF);
        /* The root unit counts with its gradient, which lives through all of backward. */
        const double bytes = (double)tess_dtype_bytes(dtype);
        const double bound =
            shards + root * (bytes + 4) + (1 + depth) * unit * bytes + 2 * unit * 4;
        const measured found = measure(opts, 1, true);
        EXPECT_THAT((double)found.device_peak <= 1.02 * bound &&
                        (double)found.device_peak >= shards,
                    "choice %d: the peak is %" PRId64 " bytes, and the bound %.0f", choice,
                    found.device_peak, bound);
        /* Here the bound also holds with that gradient as one of only two buffers. */
        EXPECT((double)found.device_peak <= 1.1 * (bound + 4 * (root - 2 * unit)));
        EXPECT(found.allocations == 0);

        /* With one buffer for the layers it holds on the narrowest reading too: the root unit
         * without its gradient, and two gradient buffers of a layer's size. */
        tess_fsdp_opts frugal = opts;
        frugal.gradient_buffers = 1;
        const measured less = measure(frugal, 1, true);
        EXPECT((double)less.device_peak <= 1.1 * (bound - root * 4) && less.allocations == 0);
        if (test_size() > 1)
            EXPECT_NEAR((double)(found.device_peak - less.device_peak), unit * 4, 0.05 * unit * 4);

        /* Without nesting the table is simply the largest unit. */
        EXPECT((double)measure(opts, 1, false).device_peak <=
               1.02 * (shards + (1 + depth) * root * bytes + 2 * root * 4));
    }
}

static void one_rank_in_f32_needs_no_buffers(void **state) {
    const measured found =
        measure((tess_fsdp_opts)TESS_FSDP_OPTS(.strategy = TESS_NO_SHARD), 1, false);
    const double shards = 16.0 * (ROOT_ROWS * SIDE + LAYERS * (2 * (SIDE + 5) * SIDE + SIDE));
    EXPECT(found.predicted.arena_bytes == 0 && (double)found.device_peak < 1.002 * shards);
}

static void the_estimate_predicts_memory_and_traffic(void **state) {
    for (int choice = 0; choice < 20; choice++) {
        const tess_fsdp_opts opts =
            TESS_FSDP_OPTS(.strategy = 1 + choice % 5, .storage = 1 + choice % 2,
                           .param_dtype = choice % 3 ? TESS_BF16 : TESS_F32,
                           .reduce_dtype = choice % 3 == 2 ? TESS_BF16 : TESS_F32,
                           .gradient_buffers = choice % 4,
                           .offload = choice % 7 == 3 ? TESS_OFFLOAD_PINNED : 0);
        const measured found = measure(opts, 2 - test_size() % 2, choice >= 10);
        const tess_fsdp_costs *costs = &found.predicted;
        const int64_t memory = costs->weight_bytes + costs->gradient_bytes +
                               costs->optimizer_bytes + costs->arena_bytes;
        const int64_t traffic =
            costs->all_gather_bytes + costs->reduce_scatter_bytes + costs->all_reduce_bytes;
        /* It is of the first rank, as later ones may be short, and leaves out the norm's bytes. */
        if (test_rank() == 0) {
            EXPECT_NEAR((double)found.device_peak, (double)(memory - costs->host_bytes), 512);
            EXPECT_NEAR((double)found.host_peak, (double)costs->host_bytes, 512);
        }
        EXPECT((double)(found.device_peak + found.host_peak) <= 1.01 * (double)memory);
        EXPECT_NEAR((double)found.received_bytes, (double)traffic, 32);
        EXPECT(found.allocations == 0);
    }
}

static void the_estimate_refuses_what_a_root_would(void **state) {
    tess_fsdp_costs costs = TESS_FSDP_COSTS;
    tess_param_outline param = {TESS_SHAPE(INT64_C(1) << 57)};
    tess_unit_outline unit = TESS_UNIT_OUTLINE(.params = &param, .param_count = 1);
    EXPECT_ERROR(tess_fsdp_estimate(&unit, 1, NULL, &costs), TESS_ERR_ARGUMENT, "too large");
    param = (tess_param_outline){TESS_SHAPE(19345706, 128), .shard_dim = 2};
    EXPECT_ERROR(tess_fsdp_estimate(&unit, 1, NULL, &costs), TESS_ERR_ARGUMENT, "no shard_dim 2");
    param.shard_dim = 0;
    unit.parent = 1;
    EXPECT_ERROR(tess_fsdp_estimate(&unit, 1, NULL, &costs), TESS_ERR_ARGUMENT, "earlier outline");
    unit.parent = 0;
    unit.shard_ranks = 8;
    EXPECT_OK(tess_fsdp_estimate(&unit, 1, NULL, &costs));
    EXPECT(costs.weight_bytes == INT64_C(2418214) * 128 * 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(full_shard_stays_within_its_bound),
        RANK_TEST(one_rank_in_f32_needs_no_buffers),
        RANK_TEST(the_estimate_predicts_memory_and_traffic),
        RANK_TEST(the_estimate_refuses_what_a_root_would),
    };
    return RUN_RANK_TESTS(tests);
}
