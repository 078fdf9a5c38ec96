/* Units whose parameters differ in their storage, wire and compute types, through training steps.
 */
#include "tests/ext/wire.h"

#include "shard/fsdp/internal.h"

#include <math.h>
#include <stdio.h>

enum { ROWS = 7, COLUMNS = 22, NUMEL = ROWS * COLUMNS };
enum { CAST, WIDE, BY_COLUMNS, INT4, SCALED, FROZEN, IDS, PARAMS };

static const char *const names[PARAMS] = {"cast",   "wide",   "columns", "int4",
                                          "scaled", "frozen", "ids"};

typedef struct scaled_job {
    tess_ext_blocks blocks;
    float *largest;
} scaled_job;

static tess_status find_largest(const void *args) {
    const scaled_job *job = args;
    for (int64_t i = 0; i < job->blocks.count; i++)
        *job->largest = fmaxf(*job->largest, fabsf(((float *)job->blocks.values)[i]));
    return TESS_OK;
}

static tess_status round_scaled(const void *args) {
    const scaled_job *job = args;
    for (int64_t i = 0; i < job->blocks.count; i++)
        ((int8_t *)job->blocks.wires[0])[i] =
            (int8_t)lrintf(((float *)job->blocks.values)[i] / *job->largest * 127);
    return TESS_OK;
}

static tess_status describe_scaled(void *self, tess_ext_form *form) {
    form->wires[0] = (tess_ext_wire){"codes", TESS_I8, 1};
    form->wire_count = form->statistic_count = 1;
    form->compute_dtype = TESS_I8;
    return TESS_OK;
}

static tess_status measure(void *self, const tess_ext_call *call, const tess_ext_blocks *blocks) {
    const scaled_job job = {*blocks, call->statistics};
    return tess_stream_enqueue(call->stream, find_largest, &job, sizeof job);
}

static tess_status pack(void *self, const tess_ext_call *call, const tess_ext_blocks *blocks) {
    const scaled_job job = {*blocks, call->statistics};
    return tess_stream_enqueue(call->stream, round_scaled, &job, sizeof job);
}

tess_ext_hooks scaled_hooks(void) {
    return (tess_ext_hooks)TESS_EXT_HOOKS(.inner = tess_extension_dtensor(),
                                          .describe = describe_scaled, .statistics = measure,
                                          .pre_gather = pack);
}

typedef struct model {
    tess_mesh *mesh;
    tess_fsdp *fsdp;
    tess_unit *units[2];
    tess_optim *optim;
    tess_fsdp_costs costs;
} model;

static tess_status draw(void *seed, const tess_sharded_tensor *values) {
    tess_rng rng = {*(int *)seed};
    if (values->dtype == TESS_U8)
        return tess_random_dropout_mask(test_stream(), &rng, values, 0.5F);
    return tess_random_normal(test_stream(), &rng, values, 0, 1);
}

static void set_all(const model *m, int seed) {
    ALL_OK(tess_fsdp_reshard(m->fsdp));
    for (int i = 0; i < 2 * PARAMS; i++, seed++)
        ALL_OK(tess_param_fill(tess_unit_param(m->units[i / PARAMS], i % PARAMS), draw, &seed));
}

/* Two units of the same parameters. */
static model build(tess_fsdp_opts opts) {
    model m = {test_mesh(test_size(), 1), .costs = TESS_FSDP_COSTS};
    const tess_layout layout = {TESS_SHAPE(ROWS, COLUMNS)};
    const tess_ext_hooks scaled = scaled_hooks();
    tess_param_spec specs[PARAMS];
    tess_param_outline outlines[PARAMS];
    for (int p = 0; p < PARAMS; p++) {
        const tess_dtype dtype = p == IDS ? TESS_U8 : p == FROZEN ? TESS_BF16 : TESS_F32;
        outlines[p] = (tess_param_outline){layout.shape, p >= FROZEN, p == BY_COLUMNS};
        specs[p] =
            (tess_param_spec)TESS_PARAM_SPEC(.kind = outlines[p].kind, .shard_dim = p == BY_COLUMNS,
                                             .param_dtype =
                                                 p == WIDE || p == FROZEN ? TESS_F32 : 0);
        ALL_OK(tess_dtensor_create_meta(m.mesh, &layout, dtype, NULL,
                                        (tess_dtensor **)&specs[p].param));
    }
    ALL_OK(tess_extension_init(NULL, &specs[INT4].extension));
    ALL_OK(tess_extension_create(&scaled, &specs[SCALED].extension));
    opts.struct_size = sizeof opts;
    opts.param_dtype = TESS_BF16;
    opts.extension = tess_extension_dtensor();
    ALL_OK(tess_fsdp_create(m.mesh, "dp", &opts, &m.fsdp));
    for (int u = 0; u < 2; u++) {
        char texts[PARAMS][16];
        for (int p = 0; p < PARAMS; p++) {
            snprintf(texts[p], sizeof texts[p], "%d.%s", u, names[p]);
            specs[p].name = texts[p];
        }
        specs[FROZEN].storage_dtype = TESS_BF16;
        ALL_OK(tess_fsdp_add_unit(m.fsdp, u ? "1" : "0", specs, PARAMS, NULL, &m.units[u]));
    }
    const tess_optim_group group = TESS_OPTIM_GROUP(.lr = 0.5);
    ALL_OK(tess_fsdp_prepare(m.fsdp));
    ALL_OK(tess_optim_create(m.fsdp, &group, 1, NULL, &m.optim));

    const tess_unit_outline unit = TESS_UNIT_OUTLINE(.params = outlines, .param_count = PARAMS,
                                                     .shard_ranks = test_size(), .specs = specs);
    specs[IDS].storage_dtype = TESS_U8;
    ALL_OK(tess_fsdp_estimate((tess_unit_outline[]){unit, unit}, 2, &opts, &m.costs));
    for (int p = 0; p < PARAMS; p++) {
        tess_dtensor_release((tess_dtensor **)&specs[p].param);
        tess_extension_release(&specs[p].extension);
    }
    set_all(&m, 1);
    return m;
}

static void release(model *m) {
    tess_optim_release(&m->optim);
    tess_fsdp_release(&m->fsdp);
}

/* What the program should see of these masters. */
static void predict(int p, float *x) {
    const int block = p == INT4 ? 32 : NUMEL;
    for (int first = 0; first < NUMEL && (p == INT4 || p == SCALED); first += block) {
        const int end = first + block < NUMEL ? first + block : NUMEL;
        float largest = 0;
        for (int i = first; i < end; i++) largest = fmaxf(largest, fabsf(x[i]));
        for (int i = first; i < end; i++)
            x[i] = p == INT4 ? rintf(x[i] / (largest / 7)) * (largest / 7)
                             : rintf(x[i] / largest * 127);
    }
    uint16_t narrow[NUMEL];
    if (p == WIDE) return;
    EXPECT_OK(tess_host_cast(narrow, TESS_BF16, x, TESS_F32, NUMEL));
    EXPECT_OK(tess_host_cast(x, TESS_F32, narrow, TESS_BF16, NUMEL));
}

static void to_floats(float *out, const void *device, tess_dtype dtype) {
    const void *host = test_to_host(device, NUMEL * tess_dtype_bytes(dtype));
    EXPECT_OK(tess_host_cast(out, TESS_F32, host, dtype, NUMEL));
}

static void expect_views(const model *m, int u, const tess_state_dict *masters) {
    static const tess_dtype seen[PARAMS] = {TESS_BF16, TESS_F32, TESS_BF16, TESS_BF16,
                                            TESS_I8,   TESS_F32, TESS_U8};
    for (int p = 0; p < PARAMS; p++) {
        char name[32];
        float found[NUMEL], expected[NUMEL];
        tess_view view;
        snprintf(name, sizeof name, "model/%d.%s", u, names[p]);
        const tess_sharded_tensor *master = tess_state_dict_find(masters, name);
        ALL_OK(tess_param_value(tess_unit_param(m->units[u], p), &view));
        ALL_TRUE(tess_dtensor_local(view.object)->dtype == seen[p]);
        EXPECT(master->dtype == (p == IDS ? TESS_U8 : p == FROZEN ? TESS_BF16 : TESS_F32));
        to_floats(found, view.local.data, seen[p]);
        to_floats(expected, master->pieces[0].data, master->dtype);
        predict(p, expected);
        int wrong = 0;
        for (int i = 0; i < NUMEL; i++) wrong += found[i] != expected[i];
        EXPECT_THAT(wrong == 0, "%d values of %s are wrong", wrong, name);
    }
}

/* A step with these gradients that checks every view. Gives the bytes that it received. */
static int64_t step(const model *m, double gradient) {
    const tess_state_dict_opts opts = TESS_STATE_DICT_OPTS(.kind = TESS_STATE_FULL);
    tess_state_dict *masters = NULL;
    tess_group *dp = NULL;
    ALL_OK(tess_mesh_axis_group(m->mesh, "dp", &dp));
    ALL_OK(tess_state_dict_create(test_context(), &opts, &masters));
    ALL_OK(tess_fsdp_get_state_dict(m->fsdp, masters));
    int64_t received = -tess_group_received_bytes(dp);
    for (int u = 0; u < 2; u++) {
        ALL_OK(tess_unit_pre_forward(m->units[u]));
        expect_views(m, u, masters);
        ALL_OK(tess_unit_post_forward(m->units[u]));
    }
    for (int u = 1; u >= 0; u--) {
        ALL_OK(tess_unit_pre_backward(m->units[u]));
        expect_views(m, u, masters);
        for (int p = 0; p < FROZEN; p++) {
            tess_view grad;
            ALL_OK(tess_param_grad(tess_unit_param(m->units[u], p), &grad));
            ALL_OK(tess_op_fill(test_stream(), grad.local.data, TESS_F32, NUMEL, gradient));
        }
        ALL_OK(tess_unit_post_backward(m->units[u]));
    }
    ALL_OK(tess_fsdp_end_backward(m->fsdp));
    received += tess_group_received_bytes(dp);
    ALL_OK(tess_optim_step(m->optim));
    tess_state_dict_release(&masters);
    return received;
}

static void each_parameter_has_its_own_types_in_every_step(void **state) {
    const tess_fsdp_opts choices[] = {{0},
                                      {.storage = TESS_STORAGE_FLAT},
                                      {.offload = TESS_OFFLOAD_PINNED},
                                      {.reshard_after_forward = test_size() == 4 ? 2 : 0},
                                      {.strategy = TESS_NO_SHARD, .storage = TESS_STORAGE_FLAT}};
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        tess_stats before = TESS_STATS, after = TESS_STATS;
        tess_context_stats(test_context(), &before);
        model m = build(choices[i]);
        tess_context_stats(test_context(), &after);
        const tess_fsdp_costs *c = &m.costs;
        if (test_rank() == 0)
            EXPECT_NEAR(after.device_bytes - before.device_bytes,
                        c->weight_bytes + c->gradient_bytes + c->optimizer_bytes + c->arena_bytes -
                            c->host_bytes,
                        64);
        const int64_t received = step(&m, 1);
        /* One reduction of two statistics comes on top. */
        if (i < 3) EXPECT_NEAR(received, c->all_gather_bytes + c->reduce_scatter_bytes, 16);
        step(&m, -3);
        release(&m);
    }
}

static void kept_casts_follow_every_change_of_the_masters(void **state) {
    const char *path = test_path("saved");
    for (tess_storage storage = TESS_STORAGE_PER_PARAM; storage <= TESS_STORAGE_FLAT; storage++) {
        model m = build((tess_fsdp_opts){.strategy = TESS_SHARD_GRAD_OP, .storage = storage});
        tess_state_dict *live = NULL;
        ALL_OK(tess_state_dict_create(test_context(), NULL, &live));
        ALL_OK(tess_fsdp_get_state_dict(m.fsdp, live));
        ALL_OK(tess_checkpoint_save(m.mesh, live, path, NULL));
        step(&m, 1);
        EXPECT_THAT(m.units[0]->weights.placed[0], "AdamW left the cast to the next gather");
        step(&m, NAN);
        step(&m, 1);
        ALL_OK(tess_checkpoint_load(m.mesh, live, path, NULL, NULL));
        step(&m, 1);
        set_all(&m, 100);
        step(&m, 1);
        const tess_sharded_tensor *shard = tess_param_shard(tess_unit_param(m.units[0], CAST));
        for (int seed = 200; seed < 202; seed++) {
            ALL_OK(draw(&seed, shard));
            step(&m, 1);
        }
        tess_state_dict_release(&live);
        release(&m);
    }
}

static void expect_refusal(tess_param_spec spec, tess_status status, const char *text) {
    tess_fsdp *fsdp = NULL;
    spec.struct_size = sizeof spec;
    spec.name = "w";
    ALL_OK(tess_fsdp_create(test_mesh(test_size(), 1), "dp", NULL, &fsdp));
    EXPECT_ERROR(tess_fsdp_add_unit(fsdp, "u", &spec, 1, NULL, NULL), status, text);
    tess_fsdp_release(&fsdp);
}

static void impossible_choices_are_refused(void **state) {
    const tess_layout layout = {TESS_SHAPE(4, 4)};
    tess_tensor plain = {NULL, TESS_F32, TESS_MEMORY_DEVICE, layout.shape};
    tess_dtensor *dtensor = NULL;
    tess_extension *int4 = NULL;
    ALL_OK(tess_dtensor_create_meta(test_mesh(test_size(), 1), &layout, TESS_F32, NULL, &dtensor));
    ALL_OK(tess_extension_init(NULL, &int4));
    const tess_status bad = TESS_ERR_ARGUMENT;
    expect_refusal((tess_param_spec){.param = dtensor}, bad, "is a DTensor");
    expect_refusal((tess_param_spec){.param = &plain, .extension = int4}, bad, "not a DTensor");
    expect_refusal((tess_param_spec){.param = &plain, .storage_dtype = TESS_BF16}, bad,
                   "trainable shards are f32");
    expect_refusal(
        (tess_param_spec){.param = &plain, .kind = TESS_PARAM_FROZEN, .storage_dtype = TESS_U8},
        bad, "cannot be stored as u8");
    expect_refusal((tess_param_spec){.param = dtensor, .shard_dim = 1, .extension = int4},
                   TESS_ERR_UNSUPPORTED, "shard_dim 0");
    tess_extension_release(&int4);
    tess_dtensor_release(&dtensor);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(each_parameter_has_its_own_types_in_every_step),
        RANK_TEST(kept_casts_follow_every_change_of_the_masters),
        RANK_TEST(impossible_choices_are_refused),
        RANK_TEST(the_check_names_each_broken_rule_of_the_gather),
        RANK_TEST(wrappers_take_over_or_respect_the_inner_self),
        RANK_TEST(programs_built_before_the_gather_slots_work_as_they_did)};
    return RUN_RANK_TESTS(tests);
}
