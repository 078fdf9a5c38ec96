#include "tests/runtime/suite.h"

#include <string.h>

static bool has_ranks(const tess_group *group, int32_t count, const int32_t *ranks) {
    return group && tess_group_size(group) == count &&
           memcmp(tess_group_ranks(group), ranks, (size_t)count * sizeof *ranks) == 0;
}

static tess_group *along(const tess_mesh *mesh, const char *axis) {
    tess_group *group;
    EXPECT_OK(tess_mesh_axis_group(mesh, axis, &group));
    return group;
}

void a_mesh_infers_a_size_and_finds_its_groups(void **state) {
    NEED_RANKS(6);
    const int32_t rank = test_rank(), dp = rank / 2, tp = rank % 2;
    const tess_axis axes[] = {{"pp", 1}, {"dp", TESS_INFER}, {"cp", 1}, {"tp", 2}};
    tess_mesh *mesh;
    ALL_OK(tess_mesh_create(test_context(), axes, 4, NULL, &mesh));
    EXPECT(tess_shape_equal(tess_mesh_shape(mesh), &(tess_shape)TESS_SHAPE(1, 3, 1, 2)));
    EXPECT(tess_mesh_coordinate(mesh)[1] == dp && tess_mesh_coordinate(mesh)[3] == tp);
    EXPECT(strcmp(tess_mesh_axis_name(mesh, 2), "cp") == 0 && !tess_mesh_axis_name(mesh, 4));
    EXPECT(has_ranks(along(mesh, "dp"), 3, (int32_t[]){tp, tp + 2, tp + 4}));
    EXPECT(has_ranks(along(mesh, "tp"), 2, (int32_t[]){2 * dp, 2 * dp + 1}));
    EXPECT(has_ranks(along(mesh, "pp"), 1, &rank));

    float *sum = test_to_device(&(float){(float)rank}, sizeof *sum);
    EXPECT_OK(
        tess_group_all_reduce(along(mesh, "dp"), test_stream(), sum, sum, 1, TESS_F32, TESS_SUM));
    EXPECT(*(float *)test_to_host(sum, sizeof *sum) == (float)(3 * tp + 6));
    tess_mesh_release(&mesh);
    EXPECT(mesh == NULL);
}

void a_mesh_takes_an_explicit_list_of_ranks(void **state) {
    NEED_RANKS(6);
    const int32_t rank = test_rank(), first[] = {5, 0, 3, 1}, second[] = {4, 2};
    const bool in_second = rank == 2 || rank == 4;
    const tess_mesh_opts opts =
        TESS_MESH_OPTS(.ranks = in_second ? second : first, .rank_count = in_second ? 2 : 4);
    tess_mesh *mesh;
    ALL_OK(tess_mesh_create(test_context(), (tess_axis[]){{"dp", TESS_INFER}, {"tp", 2}}, 2, &opts,
                            &mesh));
    const int32_t *row = rank == 3 || rank == 1 ? first + 2 : opts.ranks;
    EXPECT(has_ranks(along(mesh, "tp"), 2, row));
    EXPECT(tess_mesh_coordinate(mesh)[1] == (rank == row[1]));
    tess_mesh_release(&mesh);
}

void slices_and_flattened_axes_know_their_parent(void **state) {
    NEED_RANKS(6);
    const int32_t rank = test_rank(), dp = rank / 3;
    const tess_axis axes[] = {{"dp", 2}, {"cp", 1}, {"tp", 3}};
    tess_mesh *mesh, *row, *turned, *flat;
    ALL_OK(tess_mesh_create(test_context(), axes, 3, NULL, &mesh));
    ALL_OK(tess_mesh_slice(mesh, (const char *[]){"tp"}, 1, &row));
    ALL_OK(tess_mesh_slice(mesh, (const char *[]){"tp", "dp"}, 2, &turned));
    ALL_OK(tess_mesh_flatten(mesh, (const char *[]){"tp", "dp"}, 2, "all", &flat));
    EXPECT(tess_mesh_parent(row) == mesh && tess_mesh_parent(flat) == mesh &&
           !tess_mesh_parent(mesh));
    EXPECT(tess_mesh_group(row) == along(mesh, "tp"));
    tess_mesh_release(&mesh);

    EXPECT(tess_mesh_shape(tess_mesh_parent(row))->ndim == 3);
    EXPECT(has_ranks(tess_mesh_group(row), 3, (int32_t[]){3 * dp, 3 * dp + 1, 3 * dp + 2}));
    EXPECT(tess_mesh_coordinate(turned)[0] == rank % 3 && tess_mesh_coordinate(turned)[1] == dp);
    EXPECT(tess_shape_equal(tess_mesh_shape(flat), &(tess_shape)TESS_SHAPE(6, 1)));
    EXPECT(has_ranks(along(flat, "all"), 6, (int32_t[]){0, 3, 1, 4, 2, 5}));
    tess_mesh_release(&row);
    tess_mesh_release(&turned);
    tess_mesh_release(&flat);
}

static tess_status try_mesh(const char *first, int64_t rows, int64_t columns) {
    tess_mesh *mesh;
    const tess_axis axes[] = {{first, rows}, {"tp", columns}};
    const tess_status status = tess_mesh_create(test_context(), axes, 2, NULL, &mesh);
    EXPECT(!mesh == (status != TESS_OK));
    tess_mesh_release(&mesh);
    return status;
}

void bad_meshes_are_named_on_every_rank(void **state) {
    NEED_RANKS(4);
    const bool odd_one = test_rank() == 3;
    EXPECT_ERROR(try_mesh("dp", 3, 2), TESS_ERR_ARGUMENT, "dp=3 x tp=2 needs 6 ranks, but has 4");
    EXPECT_ERROR(try_mesh("dp", TESS_INFER, 3), TESS_ERR_ARGUMENT, "a multiple of 3");
    EXPECT_ERROR(try_mesh("dp", TESS_INFER, TESS_INFER), TESS_ERR_ARGUMENT, "more than one");
    EXPECT_ERROR(try_mesh("dp", INT64_MAX, 2), TESS_ERR_ARGUMENT, "'dp' cannot have size");
    EXPECT_ERROR(try_mesh(odd_one ? "tp" : "dp", 2, 2), TESS_ERR_ARGUMENT,
                 "rank 3: two mesh axes are called 'tp'");
    EXPECT_ERROR(try_mesh("dp", odd_one ? 4 : 2, TESS_INFER), TESS_ERR_MISMATCH,
                 "rank 3 is at creating mesh dp=4 x tp=1");

    tess_mesh *mesh = test_mesh(2, 2), *other;
    EXPECT_ERROR(tess_mesh_slice(mesh, (const char *[]){odd_one ? "pp" : "tp"}, 1, &other),
                 TESS_ERR_NOT_FOUND, "mesh dp=2 x tp=2 has no axis 'pp'");
    const tess_mesh_opts twice = TESS_MESH_OPTS(.ranks = (int32_t[]){0, 1, 2, 1}, .rank_count = 4);
    EXPECT_ERROR(tess_mesh_create(test_context(), &(tess_axis){"dp", 4}, 1, &twice, &other),
                 TESS_ERR_ARGUMENT, "rank 1 is listed twice");
}
