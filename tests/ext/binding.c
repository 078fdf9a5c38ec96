/* What FSDP learns of a parameter from the defaults and from the DTensor extension. */
#include "ext/dispatch.h"
#include "tests/ext/suite.h"

static tess_status bind_dtensor(tess_mesh *mesh, const char *axis, const tess_layout *layout,
                                bool partial_grads, tess_ext_binding **out) {
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.partial_grads = partial_grads);
    tess_mesh *slice = NULL;
    tess_dtensor *param = NULL;
    ALL_OK(tess_mesh_slice(mesh, &axis, 1, &slice));
    ALL_OK(tess_dtensor_create_meta(slice, layout, TESS_F32, &opts, &param));
    const tess_status status =
        tess_ext_bind(tess_extension_dtensor(), &(tess_ext_site){mesh, 0, -1}, "w", param, out);
    tess_dtensor_release(&param);
    tess_mesh_release(&slice);
    return status;
}

void plain_tensors_are_replicated_over_the_other_axes(void **state) {
    tess_mesh *mesh = square_mesh();
    const int64_t tp = tess_mesh_shape(mesh)->dims[1];
    tess_tensor param = {NULL, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(3, 5)};
    tess_ext_binding *binding = NULL;
    tess_group *peers = NULL;
    ALL_OK(tess_mesh_axis_group(mesh, "tp", &peers));
    ALL_OK(tess_ext_bind(NULL, &(tess_ext_site){mesh, 0, -1}, "w", &param, &binding));
    ALL_OK(tess_ext_connect(binding));
    EXPECT(binding->call.note == NULL && !binding->layout.partial_gradients);
    EXPECT(binding->layout.box_count == 1 && tess_box_numel(binding->layout.boxes) == 15);
    EXPECT(binding->layout.boxes->replicas == tp);
    EXPECT(binding->layout.boxes->replica == tess_mesh_coordinate(mesh)[1]);
    EXPECT(binding->replica_group == (tp > 1 ? peers : NULL));

    void *view = NULL;
    ALL_OK(tess_ext_view(binding, TESS_VIEW_PARAM, &param, TESS_BF16, TESS_MEMORY_DEVICE, &view));
    const tess_tensor *tensor = view;
    EXPECT(tensor->data == &param && tensor->dtype == TESS_BF16);
    EXPECT(tess_shape_equal(&tensor->shape, &param.shape));
    tess_ext_unbind(&binding);
}

void dtensors_keep_uneven_and_empty_splits(void **state) {
    NEED_RANKS(4);
    const int64_t columns[] = {2, 2, 1, 0};
    const tess_layout layout = {TESS_SHAPE(3, 5), {TESS_SHARD(1)}};
    tess_ext_binding *binding = NULL;
    ALL_OK(bind_dtensor(test_mesh(1, 4), "tp", &layout, false, &binding));
    EXPECT(tess_shape_equal(&binding->layout.shape, &layout.shape));
    EXPECT(binding->local.shape.dims[1] == columns[test_rank()]);
    EXPECT(binding->layout.box_count == (test_rank() < 3) && binding->layout.replica_count == 0);
    if (test_rank() < 3) EXPECT(binding->layout.boxes->start[1] == 2 * test_rank());
    tess_ext_unbind(&binding);
}

void ranks_that_share_a_kv_head_form_its_replica_group(void **state) {
    NEED_RANKS_THAT(ranks >= 3);
    const tess_part parts[] = {{"q", 12, 1, 2, 0}, {"k", 2, 1, 2, 1}, {"v", 2, 1, 2, 1}};
    const tess_layout layout = {TESS_SHAPE(16, 3), {TESS_SHARD_PARTS}, parts, 3, 0};
    const int32_t head = test_rank() * 2 / test_size();
    const int32_t first_of_second = (test_size() + 1) / 2;
    const int32_t sharers = head == 0 ? first_of_second : test_size() - first_of_second;
    tess_ext_binding *binding = NULL;
    ALL_OK(bind_dtensor(test_mesh(1, test_size()), "tp", &layout, true, &binding));
    ALL_OK(tess_ext_connect(binding));
    const tess_box *boxes = binding->layout.boxes;
    ALL_TRUE(binding->layout.box_count == 3 && binding->layout.partial_gradients);
    EXPECT(boxes[0].replicas == 1 && boxes[1].replicas == sharers && boxes[2].replicas == sharers);
    EXPECT(boxes[1].start[0] == 12 + head && boxes[2].start[0] == 14 + head);
    EXPECT_THAT(sharers == 1
                    ? !binding->replica_group
                    : tess_group_size(binding->replica_group) == sharers &&
                          tess_group_ranks(binding->replica_group)[0] == head * first_of_second,
                "the group of head %d is wrong", head);
    tess_ext_unbind(&binding);
}

void dtensor_views_are_reused_and_follow_their_dtype(void **state) {
    const tess_layout layout = {TESS_SHAPE(4, 2), {TESS_SHARD(0)}};
    tess_ext_binding *binding = NULL;
    void *first = NULL, *wide = NULL, *grad = NULL, *again = NULL;
    float memory[3];
    ALL_OK(bind_dtensor(square_mesh(), "tp", &layout, false, &binding));
    ALL_OK(tess_ext_view(binding, TESS_VIEW_PARAM, memory, TESS_BF16, TESS_MEMORY_DEVICE, &first));
    ALL_OK(tess_ext_view(binding, TESS_VIEW_PARAM, memory, TESS_F32, TESS_MEMORY_HOST, &wide));
    ALL_OK(
        tess_ext_view(binding, TESS_VIEW_GRAD, memory + 1, TESS_BF16, TESS_MEMORY_DEVICE, &grad));
    ALL_OK(
        tess_ext_view(binding, TESS_VIEW_PARAM, memory + 2, TESS_BF16, TESS_MEMORY_DEVICE, &again));
    EXPECT(again == first && tess_dtensor_local(again)->data == memory + 2);
    EXPECT(tess_dtensor_local(grad)->data == memory + 1);
    EXPECT(tess_dtensor_local(wide)->dtype == TESS_F32);
    EXPECT(tess_dtensor_local(wide)->memory == TESS_MEMORY_HOST);
    tess_ext_unbind(&binding);
}

void dtensors_that_fsdp_cannot_shard_are_refused(void **state) {
    NEED_RANKS(4);
    const tess_layout rows = {TESS_SHAPE(4, 2), {TESS_SHARD(0)}};
    const tess_layout partial = {TESS_SHAPE(4, 2), {TESS_PARTIAL(TESS_SUM)}};
    tess_mesh *mesh = test_mesh(2, 2);
    tess_ext_binding *binding = NULL;
    ALL_ERROR(bind_dtensor(mesh, "dp", &rows, false, &binding), TESS_ERR_ARGUMENT,
              "pre_flatten_transform of extension \"DTensor\" for w: the DTensor is already cut");
    ALL_ERROR(bind_dtensor(mesh, "tp", &partial, false, &binding), TESS_ERR_ARGUMENT, "Partial");

    tess_dtensor *param = NULL;
    ALL_OK(tess_dtensor_create_meta(mesh, &rows, TESS_F32, NULL, &param));
    EXPECT_ERROR(tess_ext_bind(tess_extension_dtensor(), &(tess_ext_site){test_mesh(4, 1), 0, -1},
                               "w", param, &binding),
                 TESS_ERR_ARGUMENT, "is not an axis of the unit's mesh");
    EXPECT(binding == NULL);
    tess_dtensor_release(&param);
}

/* The parameter is the layout to give, for a local tensor of 2 x 3. */
static tess_status give_layout(void *self, const tess_ext_call *call, void *param,
                               tess_tensor *local, void **note) {
    *local = (tess_tensor){NULL, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(2, 3)};
    return tess_ext_set_layout(call, param);
}

static void expect_refusal(tess_mesh *mesh, tess_ext_layout layout, tess_box box,
                           const char *text) {
    const tess_ext_hooks hooks = TESS_EXT_HOOKS(.pre_flatten_transform = give_layout);
    tess_extension *extension = NULL;
    tess_ext_binding *binding = NULL;
    layout.struct_size = sizeof layout;
    layout.shape = (tess_shape)TESS_SHAPE(4, 3);
    layout.boxes = &box;
    layout.box_count = 1;
    ALL_OK(tess_extension_create(&hooks, &extension));
    EXPECT_ERROR(tess_ext_bind(extension, &(tess_ext_site){mesh, 0, -1}, "w", &layout, &binding),
                 layout.reserved ? TESS_ERR_UNSUPPORTED : TESS_ERR_ARGUMENT, text);
    tess_extension_release(&extension);
}

void malformed_layouts_are_refused(void **state) {
    tess_mesh *mesh = square_mesh();
    const tess_ext_layout plain = {0};
    const tess_box good = {2, .size = {2, 3}, .stride = {3, 1}};
    const tess_part halves[] = {{"a", 1}, {"b", 3}}, nameless[] = {{"a", 2}, {NULL, 2}};
    const int32_t stranger = test_size();
    expect_refusal(mesh, plain, (tess_box){1, .size = {6}, .stride = {1}}, "1 dimensions");
    expect_refusal(mesh, plain, (tess_box){2, .start = {3}, .size = {2, 3}, .stride = {3, 1}},
                   "outside [0, 4)");
    expect_refusal(mesh, plain, (tess_box){2, .size = {2, 3}, .stride = {4, 1}}, "does not fit");
    expect_refusal(mesh, plain, (tess_box){2, .size = {2, 3}}, "does not fit");
    expect_refusal(mesh, plain, (tess_box){2, .replicas = 2, .size = {2, 3}, .stride = {3, 1}},
                   "replica_count is 0");
    expect_refusal(mesh, (tess_ext_layout){.reserved = 1}, good, "reserved");
    expect_refusal(mesh, (tess_ext_layout){.opaque = 1}, good, "opaque layout has boxes");
    expect_refusal(mesh, (tess_ext_layout){.parts = halves, .part_count = 2}, good,
                   "outside [0, 1)");
    expect_refusal(mesh, (tess_ext_layout){.parts = halves, .part_count = 1}, good,
                   "do not add up");
    expect_refusal(mesh, (tess_ext_layout){.parts = nameless, .part_count = 2}, good,
                   "has no name");
    expect_refusal(mesh, (tess_ext_layout){.replica_ranks = &stranger, .replica_count = 1}, good,
                   "is not in a context");
}

void builders_work_only_inside_their_hooks(void **state) {
    tess_tensor param = {NULL, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(3)};
    tess_ext_binding *binding = NULL;
    tess_piece shard;
    ALL_OK(tess_ext_bind(NULL, &(tess_ext_site){square_mesh(), 0, -1}, "w", &param, &binding));
    EXPECT_ERROR(tess_ext_set_layout(&binding->call, &binding->layout), TESS_ERR_STATE,
                 "only for pre_flatten_transform");
    EXPECT_ERROR(tess_ext_add_shard(&binding->call, binding->layout.boxes, &shard), TESS_ERR_STATE,
                 "only for chunk_tensor");
    tess_ext_unbind(&binding);
}
