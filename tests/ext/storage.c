/* What FSDP and state dicts make of the layouts that extensions give. */
#include "examples/extensions/megatron.h"
#include "examples/extensions/zorder.h"
#include "tests/ext/suite.h"

#include <math.h>

/* A prepared root with the one parameter "w". Releases `extension`. */
static tess_fsdp *single_weight(tess_mesh *mesh, tess_extension *extension, void *param) {
    const tess_fsdp_opts opts = TESS_FSDP_OPTS(.extension = extension);
    const tess_param_spec spec = TESS_PARAM_SPEC(.name = "w", .param = param);
    tess_fsdp *fsdp = NULL;
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "unit", &spec, 1, NULL, NULL));
    ALL_OK(tess_fsdp_prepare(fsdp));
    tess_extension_release(&extension);
    return fsdp;
}

/* Checks that the FULL state of `name` is first, first + 1, and so on. */
static void expect_whole(tess_fsdp *fsdp, const char *name, int64_t numel, float first) {
    tess_state_dict *dict = make_dict(TESS_STATE_FULL);
    ALL_OK(tess_fsdp_get_state_dict(fsdp, dict));
    const tess_sharded_tensor *whole = tess_state_dict_find(dict, name);
    ALL_TRUE(tess_shape_numel(&whole->shape) == numel);
    const float *found = test_to_host(whole->pieces->data, numel * sizeof *found);
    for (int64_t i = 0; i < numel; i++) EXPECT_NEAR(found[i], first + (float)i, 0);
    tess_state_dict_release(&dict);
}

void opaque_storage_has_ordinary_tensors_in_its_state_dicts(void **state) {
    enum { ROWS = 11, COLUMNS = 9 };
    NEED_CPU();
    zorder_matrix matrix = {NULL, ROWS, COLUMNS};
    float *tiles = matrix.data = test_host(zorder_numel(&matrix) * sizeof(float));
    float plain[ROWS * COLUMNS];
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        tiles[zorder_offset(&matrix, i / COLUMNS, i % COLUMNS)] = (float)i;
        plain[i] = (float)(500 + i);
    }
    tess_extension *extension = NULL;
    ALL_OK(tess_extension_load(ZORDER_LIBRARY, NULL, &extension));
    tess_fsdp *fsdp = single_weight(test_mesh(test_size(), 1), extension, &matrix);
    expect_whole(fsdp, "model/w", ROWS * COLUMNS, 0);

    tess_state_dict *local = make_dict(TESS_STATE_LOCAL), *dtensors = make_dict(TESS_STATE_DTENSOR);
    ALL_ERROR(tess_fsdp_get_state_dict(fsdp, local), TESS_ERR_UNSUPPORTED,
              "use TESS_STATE_SHARD_LIST");
    ALL_ERROR(tess_fsdp_get_state_dict(fsdp, dtensors), TESS_ERR_UNSUPPORTED, "chunk_dtensor");
    const tess_tensor given = {plain, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(ROWS, COLUMNS)};
    ALL_OK(tess_state_dict_add_tensor(local, "model/w", &given, TESS_SCOPE_REPLICATED));
    ALL_OK(tess_fsdp_set_state_dict(fsdp, local, NULL));
    expect_whole(fsdp, "model/w", ROWS * COLUMNS, 500);
    tess_state_dict_release(&dtensors);
    tess_state_dict_release(&local);
    tess_fsdp_release(&fsdp);
}

/* Runs a pass in which this rank's gradient of "w" is `gradient`, and returns the first element of
 * its reduced shard. */
static float reduce_gradient(tess_fsdp *fsdp, const float *gradient) {
    tess_unit *unit = tess_fsdp_unit(fsdp, 0);
    const tess_sharded_tensor *shard = NULL;
    tess_view grad;
    ALL_OK(tess_unit_pre_forward(unit));
    ALL_OK(tess_unit_post_forward(unit));
    ALL_OK(tess_unit_pre_backward(unit));
    ALL_OK(tess_param_grad(tess_unit_param(unit, 0), &grad));
    ALL_OK(tess_op_upload(test_stream(), grad.local.data, gradient,
                          tess_shape_numel(&grad.local.shape) * sizeof *gradient));
    ALL_OK(tess_unit_post_backward(unit));
    ALL_OK(tess_fsdp_end_backward(fsdp));
    ALL_OK(tess_param_grad_shard(tess_unit_param(unit, 0), &shard));
    return *(float *)test_to_host((float *)shard->pieces->data + shard->pieces->box.offset,
                                  sizeof(float));
}

void partial_gradients_are_summed_over_the_layouts_replicas(void **state) {
    NEED_RANKS(4);
    tess_mesh *mesh = test_mesh(2, 2);
    const float gradients[2][2] = {{1, 2}, {3, 4}}, sum[] = {4, 6};
    megatron_weight norm = {{NULL, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(2)},
                            .partition_dim = MEGATRON_REPLICATED,
                            .sequence_parallel = true};
    tess_extension *extension = NULL;
    ALL_OK(megatron_extension_create(&extension));
    tess_fsdp *fsdp = single_weight(mesh, extension, &norm);
    const float found = reduce_gradient(fsdp, gradients[tess_mesh_coordinate(mesh)[1]]);
    EXPECT_NEAR(found, sum[tess_mesh_coordinate(mesh)[0]], 0);
    tess_fsdp_release(&fsdp);
}

void replicated_kv_heads_count_once_in_the_norm(void **state) {
    NEED_RANKS(4);
    const tess_part heads = {NULL, 2, 1, 2, 1};
    const tess_layout layout = {TESS_SHAPE(2), {TESS_REPLICATE, TESS_SHARD_PARTS}, &heads, 1};
    const tess_dtensor_opts partial = TESS_DTENSOR_OPTS(.partial_grads = 1);
    const tess_optim_group group = TESS_OPTIM_GROUP(.lr = 1);
    const float gradient = (float)test_rank() + 1;
    tess_mesh *mesh = test_mesh(1, 4);
    tess_dtensor *weight = NULL;
    tess_optim *optim = NULL;
    double norm = 0;
    ALL_OK(tess_dtensor_create_meta(mesh, &layout, TESS_F32, &partial, &weight));
    tess_fsdp *fsdp = single_weight(mesh, tess_extension_dtensor(), weight);
    ALL_OK(tess_optim_create(fsdp, &group, 1, NULL, &optim));
    const float found = reduce_gradient(fsdp, &gradient);
    EXPECT_NEAR(found, test_rank() < 2 ? 3 : 7, 0);
    ALL_OK(tess_optim_step(optim));
    ALL_OK(tess_optim_result(optim, &norm, NULL));
    EXPECT_NEAR(norm, sqrt(58), 1e-6);
    tess_optim_release(&optim);
    tess_fsdp_release(&fsdp);
    tess_dtensor_release(&weight);
}

/* A dense weight over all four ranks, and an expert for each pair of them. */
void units_on_different_meshes_share_a_state_dict(void **state) {
    NEED_RANKS(4);
    tess_mesh *grid = test_mesh(2, 2), *pair = NULL;
    const bool second = tess_mesh_coordinate(grid)[1] == 1;
    const char *expert = second ? "model/expert1" : "model/expert0";
    float dense_data[] = {0, 1, 2, 3, 4};
    float expert_data[2][3] = {{10, 11, 12}, {20, 21, 22}};
    tess_tensor tensors[] = {{dense_data, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(5)},
                             {expert_data[second], TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(3)}};
    const tess_param_spec specs[] = {
        TESS_PARAM_SPEC(.name = "dense", .param = &tensors[0]),
        TESS_PARAM_SPEC(.name = expert + sizeof "model", .param = &tensors[1])};
    tess_fsdp *fsdp = NULL;
    ALL_OK(tess_mesh_slice(grid, (const char *[]){"dp"}, 1, &pair));
    const tess_unit_opts on_pair = TESS_UNIT_OPTS(.mesh = pair, .shard_axis = "dp");
    ALL_OK(tess_fsdp_create(test_mesh(4, 1), "dp", NULL, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "experts", &specs[1], 1, &on_pair, NULL));
    ALL_OK(tess_fsdp_add_unit(fsdp, "dense", &specs[0], 1, NULL, NULL));
    for (tess_state_kind kind = TESS_STATE_LOCAL; kind <= TESS_STATE_FULL; kind++) {
        tess_state_dict *dict = make_dict(kind);
        ALL_OK(tess_fsdp_get_state_dict(fsdp, dict));
        ALL_OK(tess_checkpoint_save(grid, dict, test_path("experts"), NULL));
        ALL_OK(tess_checkpoint_load(grid, dict, test_path("experts"), NULL, NULL));
        ALL_OK(tess_fsdp_set_state_dict(fsdp, dict, NULL));
        if (second) EXPECT_OK(tess_state_dict_remove(dict, expert));
        ALL_ERROR(tess_fsdp_set_state_dict(fsdp, dict, NULL), TESS_ERR_MISMATCH,
                  "1 missing: model/expert1");
        tess_state_dict_release(&dict);
        expect_whole(fsdp, "model/dense", 5, 0);
        expect_whole(fsdp, expert, 3, expert_data[second][0]);
    }
    tess_fsdp_release(&fsdp);
    tess_mesh_release(&pair);
}
