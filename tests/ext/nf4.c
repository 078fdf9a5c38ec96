/* NF4 against bitsandbytes' recording, on every mesh. */
#include "tests/support/harness.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/tessera.h>

enum { EVEN, ODD, FUSED, TINY, PARAMS };

static const char *const names[PARAMS] = {"even", "odd", "qk", "tiny"};
static const char *const stored_names[] = {"even", "odd", "q", "k", "tiny"};
static const tess_shape shapes[PARAMS] = {TESS_SHAPE(5, 192), TESS_SHAPE(13, 27),
                                          TESS_SHAPE(12, 20), TESS_SHAPE(1, 1)};
static const tess_part parts[] = {{"q", 8, 2, 2, 0}, {"k", 4, 2, 2, 1}};

static const char *recording(void) {
    static char path[4096];
    const char *folder = getenv("TESSERA_FIXTURES");
    snprintf(path, sizeof path, "%s/nf4.safetensors", folder ? folder : FIXTURES);
    return path;
}

static void read_into(const char *path, const char *prefix, const char *name, tess_dtype dtype,
                      void *out) {
    char key[64];
    tess_reader *reader = NULL;
    snprintf(key, sizeof key, "%s%s", prefix, name);
    ALL_OK(tess_reader_create(path, NULL, &reader));
    const tess_stored_tensor *tensor = tess_reader_find(reader, key);
    if (EXPECT_THAT(tensor, "%s has no %s", path, key))
        EXPECT_OK(
            tess_reader_read_range(reader, key, dtype, 0, tess_shape_numel(&tensor->shape), out));
    tess_reader_release(&reader);
}

static float *recorded(const char *prefix, int p) {
    float *values = test_host(sizeof(float) * (size_t)tess_shape_numel(&shapes[p]));
    read_into(recording(), prefix, p == FUSED ? "q" : names[p], TESS_F32, values);
    if (p == FUSED) read_into(recording(), prefix, "k", TESS_F32, values + parts[0].size * 20);
    return values;
}

typedef struct setup {
    int64_t tp;
    int32_t cut; /* the dimension that TP cuts */
    bool given;  /* the parameters are declared with their values */
    tess_fsdp_opts opts;
} setup;

typedef struct model {
    tess_mesh *mesh;
    tess_fsdp *fsdp;
    tess_unit *unit;
    tess_dtype dtype;
} model;

static model build(setup s) {
    model m = {test_mesh(test_size() / s.tp, s.tp), .dtype = s.opts.param_dtype};
    tess_dtensor *tensors[PARAMS];
    tess_param_spec specs[PARAMS];
    tess_extension *nf4 = NULL;
    ALL_OK(tess_nf4_create(NULL, &nf4));
    for (int p = 0; p < PARAMS; p++) {
        tess_layout layout = {shapes[p], {TESS_REPLICATE, TESS_SHARD(s.cut)}};
        if (p == FUSED)
            layout = (tess_layout){shapes[p], {TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 2};
        ALL_OK((s.given ? tess_dtensor_create : tess_dtensor_create_meta)(m.mesh, &layout, TESS_F32,
                                                                          NULL, &tensors[p]));
        if (s.given) {
            const tess_tensor whole = {recorded("model/", p), TESS_F32, TESS_MEMORY_HOST,
                                       shapes[p]};
            ALL_OK(tess_dtensor_distribute(tensors[p], TESS_EVERY_RANK, &whole));
        }
        specs[p] = (tess_param_spec)TESS_PARAM_SPEC(.name = names[p], .param = tensors[p],
                                                    .kind = TESS_PARAM_FROZEN, .extension = nf4);
    }
    s.opts.struct_size = sizeof s.opts;
    ALL_OK(tess_fsdp_create(m.mesh, "dp", &s.opts, &m.fsdp));
    ALL_OK(tess_fsdp_add_unit(m.fsdp, "all", specs, PARAMS, NULL, &m.unit));
    ALL_OK(tess_fsdp_prepare(m.fsdp));
    for (int p = 0; p < PARAMS; p++) tess_dtensor_release(&tensors[p]);
    tess_extension_release(&nf4);
    return m;
}

static void expect_view(const tess_view *view, int p, tess_dtype dtype) {
    const tess_sharded_tensor *held = tess_dtensor_sharded(view->object);
    const size_t bytes = (size_t)tess_shape_numel(&view->local.shape) * tess_dtype_bytes(dtype);
    const tess_box whole = tess_box_whole(&shapes[p]);
    const float *values = recorded("model/values.", p);
    void *expected = test_host(bytes + 1);
    ALL_TRUE(held->dtype == dtype);
    for (int64_t i = 0; i < held->piece_count; i++)
        EXPECT_OK(
            tess_host_copy_box(expected, dtype, &held->pieces[i].box, values, TESS_F32, &whole));
    EXPECT_THAT(bytes == 0 || memcmp(test_to_host(view->local.data, bytes), expected, bytes) == 0,
                "%s differs from the recording in %s", names[p], tess_dtype_name(dtype));
}

/* In forward, and again in backward. */
static void expect_recorded_values(const model *m) {
    for (int backward = 0; backward < 2; backward++) {
        ALL_OK((backward ? tess_unit_pre_backward : tess_unit_pre_forward)(m->unit));
        for (int p = 0; p < PARAMS; p++) {
            tess_view view;
            ALL_OK(tess_param_value(tess_unit_param(m->unit, p), &view));
            expect_view(&view, p, m->dtype ? m->dtype : TESS_F32);
        }
        ALL_OK((backward ? tess_unit_post_backward : tess_unit_post_forward)(m->unit));
    }
    ALL_OK(tess_fsdp_end_backward(m->fsdp));
}

static tess_state_dict *state_of(const model *m, tess_state_kind kind) {
    const tess_state_dict_opts opts = TESS_STATE_DICT_OPTS(.kind = kind);
    tess_state_dict *dict = NULL;
    ALL_OK(tess_state_dict_create(test_context(), &opts, &dict));
    ALL_OK(tess_fsdp_get_state_dict(m->fsdp, dict));
    return dict;
}

static void load(const model *m, const char *path, tess_state_kind kind, int32_t allow) {
    const tess_load_opts opts =
        TESS_LOAD_OPTS(.allow = allow, .verify_first = kind == TESS_STATE_LOCAL);
    tess_state_dict *dict = state_of(m, kind);
    ALL_OK(tess_checkpoint_load(m->mesh, dict, path, &opts, NULL));
    ALL_OK(tess_fsdp_set_state_dict(m->fsdp, dict, NULL));
    tess_state_dict_release(&dict);
}

static void values_equal_the_recording_on_every_mesh(void **state) {
    const tess_fsdp_opts choices[] = {{.param_dtype = TESS_BF16},
                                      {.storage = TESS_STORAGE_FLAT},
                                      {.param_dtype = TESS_F16, .offload = TESS_OFFLOAD_PINNED},
                                      {.strategy = TESS_NO_SHARD}};
    for (int64_t tp = 1; tp <= test_size(); tp++) {
        for (int i = 0; i < 4 && test_size() % tp == 0; i++) {
            model m = build((setup){tp, i % 2, i / 2, choices[(i + tp) % 4]});
            if (i / 2 == 0) load(&m, recording(), TESS_STATE_LOCAL, TESS_KEY_UNEXPECTED);
            expect_recorded_values(&m);
            tess_fsdp_release(&m.fsdp);
        }
    }
}

static void expect_recorded_bytes(const char *path) {
    enum { BLOCKS = 15 };
    uint8_t codes[2][BLOCKS * 32] = {0};
    uint8_t scales[2][BLOCKS * sizeof(float)] = {0};
    for (int i = 0; i < 2; i++) {
        read_into(i ? path : recording(), i ? "model/" : "model/bytes.", "even.codes", TESS_U8,
                  codes[i]);
        read_into(i ? path : recording(), i ? "model/" : "model/bytes.", "even.scales", TESS_F32,
                  scales[i]);
    }
    EXPECT(memcmp(codes[0], codes[1], sizeof codes[0]) == 0);
    EXPECT(memcmp(scales[0], scales[1], sizeof scales[0]) == 0);
}

static void codes_and_scales_save_and_load_on_another_mesh(void **state) {
    const tess_save_opts opts = TESS_SAVE_OPTS(.check_replicas = true);
    const char *path = test_path("saved");
    for (int64_t tp = 1; tp <= test_size(); tp++) {
        for (int32_t cut = 0; cut < 2 && test_size() % tp == 0; cut++) {
            const tess_fsdp_opts fsdp = {.strategy = cut && tp == 2 ? TESS_NO_SHARD : 0};
            model from = build((setup){tp, cut, true, fsdp});
            model to = build((setup){test_size() / tp, !cut});
            model moved = build((setup){test_size() / tp, cut});
            tess_state_dict *dict = state_of(&from, TESS_STATE_LOCAL);
            ALL_OK(tess_checkpoint_save(from.mesh, dict, path, &opts));
            expect_recorded_bytes(path);
            load(&to, path, TESS_STATE_LOCAL, 0);
            expect_recorded_values(&to);
            ALL_OK(tess_fsdp_set_state_dict(moved.fsdp, dict, NULL));
            expect_recorded_values(&moved);
            tess_state_dict_release(&dict);
            tess_fsdp_release(&from.fsdp);
            tess_fsdp_release(&to.fsdp);
            tess_fsdp_release(&moved.fsdp);
        }
    }
}

static void other_state_dicts_and_summons_hold_values(void **state) {
    const int64_t tp = test_size() % 2 == 0 ? 2 : 1;
    const char *path = test_path("exported");
    for (tess_state_kind kind = TESS_STATE_SHARD_LIST; kind <= TESS_STATE_FULL; kind++) {
        model m = build((setup){tp, kind != TESS_STATE_DTENSOR, false, {.param_dtype = TESS_BF16}});
        load(&m, recording(), kind, TESS_KEY_UNEXPECTED);
        expect_recorded_values(&m);
        tess_state_dict *dict = state_of(&m, kind);
        ALL_OK(tess_checkpoint_save(m.mesh, dict, path, NULL));
        for (size_t i = 0; i < sizeof stored_names / sizeof *stored_names; i++) {
            uint8_t values[2][sizeof(float) * 5 * 192] = {0};
            read_into(path, "model/", stored_names[i], TESS_F32, values[0]);
            read_into(recording(), "model/values.", stored_names[i], TESS_F32, values[1]);
            EXPECT(memcmp(values[0], values[1], sizeof values[0]) == 0);
        }
        tess_summons *summons = NULL;
        tess_view view;
        ALL_OK(tess_fsdp_summon(m.fsdp, NULL, NULL, &summons));
        ALL_OK(tess_summons_value(summons, tess_unit_param(m.unit, ODD), &view));
        expect_view(&view, ODD, TESS_F32);
        ALL_OK(tess_summons_end(&summons));
        tess_state_dict_release(&dict);
        tess_fsdp_release(&m.fsdp);
    }
}

static tess_status draw(void *user, const tess_sharded_tensor *values) {
    return tess_random_normal(test_stream(), &(tess_rng){.seed = 5}, values, 0, 1);
}

static int64_t device_bytes(void) {
    tess_stats stats = TESS_STATS;
    tess_context_stats(test_context(), &stats);
    return stats.device_bytes;
}

static void it_takes_under_three_tenths_of_bf16_as_estimated(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_tensor weight = {NULL, TESS_BF16, TESS_MEMORY_DEVICE, TESS_SHAPE(96, 256)};
    const double bf16_bytes = 2.0 * 96 * 256 / test_size();
    const tess_fsdp_opts opts = TESS_FSDP_OPTS(.param_dtype = TESS_BF16);
    tess_param_spec spec =
        TESS_PARAM_SPEC(.name = "w", .param = &weight, .kind = TESS_PARAM_FROZEN);
    tess_fsdp *fsdp = NULL;
    tess_unit *unit = NULL;
    tess_group *dp = NULL;
    tess_view view;
    ALL_OK(test_device() == TESS_DEVICE_CPU
               ? tess_extension_load(NF4_LIBRARY, "plain", &spec.extension)
               : tess_nf4_create(tess_extension_plain(), &spec.extension));
    ALL_OK(tess_mesh_axis_group(mesh, "dp", &dp));
    const int64_t before = device_bytes();
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "u", &spec, 1, NULL, &unit));
    const int64_t stored = device_bytes() - before;
    ALL_OK(tess_fsdp_prepare(fsdp));
    EXPECT(!tess_param_shard(tess_unit_param(unit, 0)));
    ALL_OK(tess_param_fill(tess_unit_param(unit, 0), draw, NULL));
    int64_t received = -tess_group_received_bytes(dp);
    ALL_OK(tess_unit_enter(unit));
    ALL_OK(tess_param_value(tess_unit_param(unit, 0), &view));
    received += tess_group_received_bytes(dp);
    EXPECT(stored <= 0.3 * bf16_bytes && received <= 0.3 * bf16_bytes * (test_size() - 1));

    float values[256], sum = 0;
    ALL_OK(tess_host_cast(values, TESS_F32, test_to_host(view.local.data, 512), TESS_BF16, 256));
    for (int i = 0; i < 256; i++) sum += values[i] * values[i];
    EXPECT_NEAR(sqrtf(sum / 256), 1, 0.15);

    const tess_param_outline outline = {weight.shape, TESS_PARAM_FROZEN};
    const tess_unit_outline sketch = TESS_UNIT_OUTLINE(.params = &outline, .param_count = 1,
                                                       .shard_ranks = test_size(), .specs = &spec);
    tess_fsdp_costs costs = TESS_FSDP_COSTS;
    ALL_OK(tess_fsdp_estimate(&sketch, 1, &opts, &costs));
    EXPECT(costs.weight_bytes == stored && costs.optimizer_bytes == 0);
    EXPECT(costs.weight_bytes + costs.arena_bytes == device_bytes() - before);
    EXPECT(costs.all_gather_bytes == received);
    tess_fsdp_release(&fsdp);
    tess_extension_release(&spec.extension);
}

static tess_status make_tensor(void *user, const tess_shape *shape, void **param) {
    *(tess_tensor *)user = (tess_tensor){NULL, TESS_F32, TESS_MEMORY_DEVICE, *shape};
    *param = user;
    return TESS_OK;
}

static void it_conforms(void **state) {
    tess_tensor tensor;
    const tess_ext_samples samples = TESS_EXT_SAMPLES(.make = make_tensor, .user = &tensor);
    tess_extension *nf4 = NULL;
    ALL_OK(tess_nf4_create(tess_extension_plain(), &nf4));
    EXPECT_OK(tess_ext_check(nf4, test_mesh(test_size(), 1), "dp", &samples));
    tess_extension_release(&nf4);
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(values_equal_the_recording_on_every_mesh),
                                       RANK_TEST(codes_and_scales_save_and_load_on_another_mesh),
                                       RANK_TEST(other_state_dicts_and_summons_hold_values),
                                       RANK_TEST(it_takes_under_three_tenths_of_bf16_as_estimated),
                                       RANK_TEST(it_conforms)};
    return RUN_RANK_TESTS(tests);
}
