/* Rules that need whole matrices, states of their own shape, and Muon. */
#include "dtensor/runtime/kernels.h"
#include "tests/shard/support.h"

#include <math.h>
#include <tessera/state_dict.h>

enum { ROWS = 12, COLUMNS = 5, NUMEL = ROWS * COLUMNS };

static tess_status copy_shard(tess_stream *stream, const tess_update *update, void *to,
                              const void *from) {
    const tess_cast_args copy = {to, from, TESS_F32, TESS_F32, update->numel, 1};
    return tess_kernels(stream, update->memory)->cast(stream, &copy);
}

static tess_status send_weights(void *user, tess_stream *stream, const tess_update *update) {
    EXPECT(update->shard->shape.dims[0] == ROWS && !update->states[0]);
    return copy_shard(stream, update, update->carried, update->weights);
}

/* G += X^T X, and X = X G: every element depends on all others. */
static tess_status cube(void *user, tess_stream *stream, const tess_matrix_update *update) {
    const int64_t rows = update->matrix.shape.dims[0];
    const tess_matrix x = {update->workspace, TESS_F32}, transposed = {x.data, TESS_F32, true};
    const tess_matrix g = {update->states[0], TESS_F32}, result = {update->matrix.data, TESS_F32};
    *(double *)user += (double)rows;
    TESS_TRY(tess_op_copy(stream, x.data, result.data, (size_t)rows * COLUMNS * sizeof(float)));
    TESS_TRY(tess_op_gemm(
        stream, &(tess_gemm)TESS_GEMM(COLUMNS, COLUMNS, rows, transposed, x, g, .accumulate = 1)));
    return tess_op_gemm(stream, &(tess_gemm)TESS_GEMM(rows, COLUMNS, COLUMNS, x, g, result));
}

static tess_status take_weights(void *user, tess_stream *stream, const tess_update *update) {
    return copy_shard(stream, update, update->weights, update->carried);
}

static void needs(void *user, const tess_shape *shape, int64_t *workspace_bytes, double *cost) {
    *workspace_bytes = tess_shape_numel(shape) * (int64_t)sizeof(float);
    *cost = (double)shape->dims[0];
}

static void square(void *user, tess_shape *shape) {
    shape->dims[0] = shape->dims[1];
}

static const tess_part parts[] = {{"q", 8, 2, 2}, {"k", 2, 1, 2, true}, {"v", 2, 1, 2, true}};
static const char *const names[] = {"qkv", "by_columns", "whole"};

static double *pattern(void) {
    double *values = count_up(NUMEL);
    for (int i = 0; i < NUMEL; i++) values[i] = (i * i + i / 7) % 5 - 2;
    return values;
}

/* What `cube` does to rows [first, end). Returns G. */
static double *cube_rows(double *values, int first, int end) {
    const double *x = pattern();
    double *g = test_host(sizeof *g * COLUMNS * COLUMNS);
    for (int i = 0; i < COLUMNS * COLUMNS; i++)
        for (int row = first; row < end; row++)
            g[i] += x[row * COLUMNS + i / COLUMNS] * x[row * COLUMNS + i % COLUMNS];
    for (int i = first * COLUMNS; i < end * COLUMNS; i++) {
        values[i] = 0;
        for (int k = 0; k < COLUMNS; k++)
            values[i] += x[i - i % COLUMNS + k] * g[k * COLUMNS + i % COLUMNS];
    }
    return g;
}

typedef struct job {
    tess_fsdp *fsdp;
    tess_optim *optim;
    double rows_owned;
} job;

static void start(job *j, int64_t tp, tess_fsdp_opts opts, int32_t shard_dim) {
    tess_mesh *mesh = test_mesh(test_size() / tp, tp);
    const tess_layout layouts[] = {
        {TESS_SHAPE(ROWS, COLUMNS), {TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 3},
        {TESS_SHAPE(ROWS, COLUMNS), {TESS_REPLICATE, TESS_SHARD(1)}},
        {TESS_SHAPE(ROWS, COLUMNS)}};
    tess_dtensor *tensors[3];
    tess_param_spec specs[3];
    for (int i = 0; i < 3; i++) {
        tensors[i] = make_dtensor(mesh, &layouts[i], pattern(), false);
        specs[i] = (tess_param_spec)TESS_PARAM_SPEC(names[i], tensors[i], .shard_dim = shard_dim);
    }
    opts.extension = tess_extension_dtensor();
    *j = (job){one_unit_root(mesh, &opts, specs, 3)};
    for (int i = 0; i < 3; i++) tess_dtensor_release(&tensors[i]);
    const tess_optim_state_spec gram = TESS_OPTIM_STATE_SPEC("gram", TESS_F32, .shape = square);
    const tess_optim_group group =
        TESS_OPTIM_GROUP(.state_count = 1, .states = &gram, .rule = send_weights,
                         .user = &j->rows_owned, .matrix_rule = cube, .finish_rule = take_weights,
                         .matrix_needs = needs);
    ALL_OK(tess_optim_create(j->fsdp, &group, 1, NULL, &j->optim));
}

static void step(job *j) {
    tess_stats before = TESS_STATS, after = TESS_STATS;
    RUN_PASS(j->fsdp, pattern(), pattern(), pattern());
    tess_context_stats(test_context(), &before);
    ALL_OK(tess_optim_step(j->optim));
    tess_context_stats(test_context(), &after);
    EXPECT(after.allocations == before.allocations);
}

static void expect_gram(const job *j, const char *param, const char *name, int first, int end) {
    const tess_sharded_tensor *gram = NULL;
    ALL_OK(tess_optim_state(j->optim, param_named(j->fsdp, param), name, &gram));
    expect_shard(test_context(), gram, cube_rows(pattern(), first, end), 0, name);
    expect_covered(gram);
}

static void a_matrix_rule_sees_each_matrix_whole_and_once(void **state) {
    double *fused = pattern(), *plain = pattern();
    cube_rows(fused, 0, 8);
    cube_rows(fused, 8, 10);
    cube_rows(fused, 10, ROWS);
    cube_rows(plain, 0, ROWS);
    for (int choice = 0; choice < 8 * test_size(); choice++) {
        const int tp = 1 + choice / 8, layout = choice % 4;
        if (test_size() % tp != 0) continue;
        job j;
        start(&j, tp,
              (tess_fsdp_opts)TESS_FSDP_OPTS(.strategy = layout == 3 ? TESS_NO_SHARD : 0,
                                             .storage = layout == 2 ? TESS_STORAGE_FLAT : 0,
                                             .offload = choice & 4 ? TESS_OFFLOAD_PINNED : 0),
              layout == 1);
        step(&j);
        for (int i = 0; i < 3; i++)
            expect_weights(param_named(j.fsdp, names[i]), i ? plain : fused, 0);
        expect_gram(&j, "qkv", "k/gram", 8, 10);
        expect_gram(&j, "whole", "gram", 0, ROWS);

        /* The costs are 12, 12, 8, 2 and 2. */
        double total = j.rows_owned, most = j.rows_owned;
        ALL_OK(tess_group_host_all_reduce(tess_context_group(test_context()), &total, 1, TESS_SUM));
        ALL_OK(tess_group_host_all_reduce(tess_context_group(test_context()), &most, 1, TESS_MAX));
        EXPECT(total == 36 && most == (test_size() == 1 ? 36 : test_size() == 2 ? 20 : 12));
        finish(&j.optim, &j.fsdp);
    }
}

static void an_owners_state_moves_to_another_mesh(void **state) {
    for (tess_state_kind kind = TESS_STATE_LOCAL; kind <= TESS_STATE_FULL; kind++) {
        job from, to;
        tess_state_dict *dict = NULL;
        start(&from, 1, (tess_fsdp_opts)TESS_FSDP_OPTS(.storage = TESS_STORAGE_FLAT), 0);
        start(&to, test_size(), (tess_fsdp_opts)TESS_FSDP_OPTS(), 0);
        step(&from);
        ALL_OK(tess_state_dict_create(test_context(),
                                      &(tess_state_dict_opts)TESS_STATE_DICT_OPTS(kind), &dict));
        ALL_OK(tess_optim_get_state_dict(from.optim, dict));
        EXPECT(tess_state_dict_count(dict) == 5 && tess_state_dict_find(dict, "optim/v/gram"));
        ALL_OK(tess_optim_set_state_dict(to.optim, dict, NULL));
        expect_gram(&to, "qkv", "q/gram", 0, 8);
        expect_gram(&to, "qkv", "v/gram", 10, ROWS);
        tess_state_dict_release(&dict);
        finish(&from.optim, &from.fsdp);
        finish(&to.optim, &to.fsdp);
    }
}

static void one_for_each_row(void *user, tess_shape *shape) {
    shape->ndim = 1;
}

/* Counts the elements of each row, from the boxes. */
static tess_status count_rows(void *user, tess_stream *stream, const tess_update *update) {
    double counts[3] = {0};
    for (int64_t i = 0; i < update->shard->piece_count; i++) {
        const tess_box *box = &update->shard->pieces[i].box;
        for (int64_t row = 0; row < box->size[0]; row++)
            counts[box->start[0] + row] += (double)box->size[1];
    }
    return tess_group_all_reduce(user, stream, test_to_device(counts, sizeof counts),
                                 update->states[0], 3, TESS_F64, TESS_SUM);
}

static void a_shards_rule_has_its_boxes_and_a_whole_state(void **state) {
    const tess_param_spec spec = plain_param("w", SHAPE(3, 7), NULL);
    tess_fsdp *fsdp = one_unit_root(
        all_ranks(), &(tess_fsdp_opts)TESS_FSDP_OPTS(.storage = TESS_STORAGE_FLAT), &spec, 1);
    const tess_optim_state_spec rows =
        TESS_OPTIM_STATE_SPEC("rows", TESS_F64, .shape = one_for_each_row);
    const tess_optim_group group =
        TESS_OPTIM_GROUP(.state_count = 1, .states = &rows, .rule = count_rows,
                         .user = tess_context_group(test_context()));
    tess_optim *optim = NULL;
    const tess_sharded_tensor *kept = NULL;
    ALL_OK(tess_optim_create(fsdp, &group, 1, NULL, &optim));
    RUN_PASS(fsdp, count_up(21));
    ALL_OK(tess_optim_step(optim));
    ALL_OK(tess_optim_state(optim, param_named(fsdp, "w"), "rows", &kept));
    EXPECT(kept->shape.ndim == 1 && kept->piece_count == 1);
    expect_shard(test_context(), kept, VALUES(7, 7, 7), 0, "rows");
    expect_covered(kept);
    finish(&optim, &fsdp);
}

/* Muon leaves singular vectors alone, and takes each value through its polynomial. */
static double singular_value(double value, double norm) {
    double s = value / norm;
    for (int i = 0; i < 5; i++) s = 3.4445 * s - 4.775 * pow(s, 3) + 2.0315 * pow(s, 5);
    return s;
}

static void muon_orthogonalizes_and_skips_like_adamw(void **state) {
    const double *ones = VALUES(1, 1, 1, 1, 1, 1);
    const tess_param_spec specs[] = {plain_param("tall", SHAPE(3, 2), ones),
                                     plain_param("wide", SHAPE(2, 3), ones),
                                     plain_param("unused", SHAPE(2, 3), ones)};
    const double a = singular_value(3, 5), b = singular_value(4, 5);
    for (int choice = 0; choice < 4; choice++) {
        const tess_fsdp_opts opts = TESS_FSDP_OPTS(.offload = choice & 1 ? TESS_OFFLOAD_PINNED : 0);
        const bool rms = choice & 2;
        tess_fsdp *fsdp = one_unit_root(all_ranks(), &opts, specs, 3);
        const tess_optim_group group =
            TESS_OPTIM_GROUP(1, 0.5, .algorithm = rms ? TESS_MUON_MATCH_RMS : TESS_MUON);
        tess_optim *optim = NULL;
        const tess_sharded_tensor *momentum = NULL;
        ALL_OK(tess_optim_create(fsdp, &group, 1, NULL, &optim));
        RUN_PASS(fsdp, ones, VALUES(1, 1, 1, 1, 1, test_rank() ? 1 : NAN));
        EXPECT(isnan(step_norm(optim)));
        RUN_PASS(fsdp, VALUES(0, 3, 0, 0, -4, 0), VALUES(0, 3, 0, 0, 0, -4));
        EXPECT_NEAR(step_norm(optim), sqrt(50), 1e-5);

        /* The iteration is in bf16, and this reference is not. */
        const double tall = rms ? 0.2 * sqrt(3) : sqrt(1.5), wide = rms ? tall : 1;
        expect_weights(param_named(fsdp, "tall"),
                       VALUES(0.5, 0.5 - tall * a, 0.5, 0.5, 0.5 + tall * b, 0.5), 0.05 * tall);
        expect_weights(param_named(fsdp, "wide"),
                       VALUES(0.5, 0.5 - wide * a, 0.5, 0.5, 0.5, 0.5 + wide * b), 0.05 * wide);
        expect_weights(param_named(fsdp, "unused"), ones, 0);
        ALL_OK(tess_optim_state(optim, param_named(fsdp, "tall"), "momentum_buffer", &momentum));
        expect_shard(test_context(), momentum, VALUES(0, 0.15, 0, 0, -0.2, 0), 1e-6, "momentum");
        finish(&optim, &fsdp);
    }
}

static void groups_that_cannot_work_are_refused(void **state) {
    const tess_param_spec specs[] = {plain_param("w", SHAPE(2, 2), NULL),
                                     plain_param("bias", SHAPE(2), NULL)};
    tess_fsdp *fsdp = one_unit_root(all_ranks(), NULL, specs, 2);
    tess_optim *optim = NULL;
    tess_optim_group group = TESS_OPTIM_GROUP(.algorithm = TESS_MUON);
    ALL_ERROR(tess_optim_create(fsdp, &group, 1, NULL, &optim), TESS_ERR_ARGUMENT,
              "'bias': Muon takes matrices");
    group = (tess_optim_group)TESS_OPTIM_GROUP(.rule = send_weights, .matrix_rule = cube);
    ALL_ERROR(tess_optim_create(fsdp, &group, 1, NULL, &optim), TESS_ERR_ARGUMENT, "finish_rule");
    group = (tess_optim_group)TESS_OPTIM_GROUP(.pattern = "w",
                                               .algorithm = test_rank() ? TESS_MUON : TESS_ADAMW);
    if (test_size() > 1)
        ALL_ERROR(tess_optim_create(fsdp, &group, 1, NULL, &optim), TESS_ERR_MISMATCH, "different");
    tess_fsdp_release(&fsdp);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(a_matrix_rule_sees_each_matrix_whole_and_once),
        RANK_TEST(an_owners_state_moves_to_another_mesh),
        RANK_TEST(a_shards_rule_has_its_boxes_and_a_whole_state),
        RANK_TEST(muon_orthogonalizes_and_skips_like_adamw),
        RANK_TEST(groups_that_cannot_work_are_refused),
    };
    return RUN_RANK_TESTS(tests);
}
