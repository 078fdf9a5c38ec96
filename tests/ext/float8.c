/* The float8 extension under FSDP over TP. */
#include "tests/dtensor/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <tessera/tessera.h>

enum { ROWS = 46, COLUMNS = 24 };

/* Multiples of 1/16 up to 1, and one element of `peak`, which a single rank holds. */
static matrix weight_with(double peak) {
    const matrix w = seeded(1, ROWS, COLUMNS);
    *at(w, ROWS - 1, 3) = peak;
    return w;
}

typedef struct fixture {
    tess_tp *tp;
    tess_dtensor *params[2];
    tess_fsdp *fsdp;
    tess_unit *unit;
} fixture;

/* A column layer's weight and bias. */
static fixture open_fixture(int32_t tp, tess_fsdp_opts opts, tess_param_kind kind) {
    fixture f = {0};
    tess_mesh *mesh = test_mesh(test_size() / tp, tp);
    const tess_tp_param named[] = {{"l.weight", TESS_SHAPE(ROWS, COLUMNS)},
                                   {"l.bias", TESS_SHAPE(ROWS)}};
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_tp_create(mesh, "tp", NULL, &f.tp));
    ALL_OK(tess_tp_plan_create(&(tess_tp_rule){"l", TESS_TP_COLUMN}, 1, named, 2, &plan));
    f.params[0] = planned_param(plan, 0, f.tp, TESS_F32, weight_with(-7));
    f.params[1] = planned_param(plan, 1, f.tp, TESS_F32, seeded(2, 1, ROWS));
    tess_tp_plan_release(&plan);
    const tess_param_spec specs[] = {
        TESS_PARAM_SPEC(.name = "l.weight", .param = f.params[0], .kind = kind),
        TESS_PARAM_SPEC(.name = "l.bias", .param = f.params[1])};
    opts.param_dtype = TESS_BF16;
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &f.fsdp));
    ALL_OK(tess_fsdp_add_unit(f.fsdp, "l", specs, 2, NULL, &f.unit));
    ALL_OK(tess_fsdp_prepare(f.fsdp));
    return f;
}

static void close_fixture(fixture *f) {
    tess_fsdp_release(&f->fsdp);
    for (int i = 0; i < 2; i++) tess_dtensor_release(&f->params[i]);
    tess_tp_release(&f->tp);
}

static void expect_codes(const fixture *f, double peak, double scale) {
    const matrix codes = param_share(f->params[0], weight_with(peak));
    for (int64_t i = 0; i < codes.rows * codes.columns; i++) codes.items[i] /= scale;
    tess_view weight, bias;
    ALL_OK(tess_unit_enter(f->unit));
    ALL_OK(tess_param_value(tess_unit_param(f->unit, 0), &weight));
    ALL_OK(tess_param_value(tess_unit_param(f->unit, 1), &bias));
    EXPECT(weight.local.dtype == TESS_F8_E4M3 && bias.local.dtype == TESS_BF16);
    expect_matrix(tess_dtensor_local(weight.object), codes, 0, "the codes");
    ALL_OK(tess_unit_leave(f->unit));
}

static void set_peak(const fixture *f, float peak) {
    const tess_box one = {.ndim = 2, .start = {ROWS - 1, 3}, .size = {1, 1}, .stride = {1, 1}};
    ALL_OK(tess_fsdp_reshard(f->fsdp));
    const tess_sharded_tensor *shard = tess_param_shard(tess_unit_param(f->unit, 0));
    for (const tess_piece *p = shard->pieces; p < shard->pieces + shard->piece_count; p++) {
        EXPECT_OK(tess_op_copy_box(test_stream(), p->data, TESS_F32, &p->box,
                                   test_to_device(&peak, sizeof peak), TESS_F32, &one));
    }
}

static void a_weights_scale_does_not_depend_on_the_mesh(void **state) {
    tess_extension *extension = NULL;
    ALL_ERROR(tess_extension_load(FLOAT8_LIBRARY, "rowwise", &extension), TESS_ERR_ARGUMENT,
              "takes no config");
    ALL_OK(tess_extension_load(FLOAT8_LIBRARY, NULL, &extension));
    for (int32_t tp = 1; tp <= test_size(); tp++) {
        for (int form = 0; form < 3 && test_size() % tp == 0; form++) {
            const tess_fsdp_opts opts =
                TESS_FSDP_OPTS(.extension = extension,
                               .storage = form & 1 ? TESS_STORAGE_FLAT : TESS_STORAGE_PER_PARAM);
            fixture f = open_fixture(tp, opts, form & 2 ? TESS_PARAM_FROZEN : TESS_PARAM_TRAINABLE);
            expect_codes(&f, -7, 0x1p-6);
            set_peak(&f, 30);
            expect_codes(&f, 30, 0x1p-3);
            set_peak(&f, 0);
            expect_codes(&f, 0, 0x1p-8);
            close_fixture(&f);
        }
    }
    tess_extension_release(&extension);
}

static void gathered_bytes_halve(void **state) {
    NEED_RANKS(2);
    tess_extension *extensions[] = {tess_extension_dtensor(), NULL};
    int64_t bytes[2];
    ALL_OK(tess_float8_create(&extensions[1]));
    for (int i = 0; i < 2; i++) {
        fixture f = open_fixture(1, (tess_fsdp_opts)TESS_FSDP_OPTS(.extension = extensions[i]),
                                 TESS_PARAM_TRAINABLE);
        tess_group *group = tess_mesh_group(test_mesh(2, 1));
        for (int pass = 0; pass < 2; pass++) { /* the first also reduces the statistic */
            bytes[i] = -tess_group_received_bytes(group);
            ALL_OK(tess_unit_enter(f.unit));
            ALL_OK(tess_unit_leave(f.unit));
            ALL_OK(tess_fsdp_reshard(f.fsdp));
            bytes[i] += tess_group_received_bytes(group);
        }
        close_fixture(&f);
    }
    /* Each receives half of the weight, and half of the bias in bf16. */
    EXPECT_NEAR(bytes[0], ROWS * COLUMNS + ROWS, 16);
    EXPECT_NEAR(bytes[1], ROWS * COLUMNS / 2.0 + ROWS, 16);
    tess_extension_release(&extensions[1]);
}

static tess_status make_sample(void *mesh, const tess_shape *shape, void **param) {
    const tess_layout layout = {.shape = *shape,
                                .placements = {{TESS_PLACE_REPLICATE}, {TESS_PLACE_SHARD}}};
    return tess_dtensor_create_meta(mesh, &layout, TESS_F32, NULL, (tess_dtensor **)param);
}

static void release_sample(void *mesh, void *param) {
    tess_dtensor_release(&(tess_dtensor *){param});
}

static void the_extension_passes_the_check(void **state) {
    tess_mesh *mesh = test_mesh(2, test_size() / 2);
    const tess_ext_samples samples =
        TESS_EXT_SAMPLES(.make = make_sample, .release = release_sample, .user = mesh);
    tess_extension *extension = NULL;
    ALL_OK(tess_float8_create(&extension));
    EXPECT_OK(tess_ext_check(extension, mesh, "dp", &samples));
    tess_extension_release(&extension);
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(a_weights_scale_does_not_depend_on_the_mesh),
                                       RANK_TEST(gathered_bytes_halve),
                                       RANK_TEST(the_extension_passes_the_check)};
    return RUN_RANK_TESTS(tests);
}
