#include "examples/extensions/megatron.h"
#include "tests/ext/suite.h"

tess_mesh *square_mesh(void) {
    const int64_t tp = test_size() % 2 == 0 ? 2 : 1;
    return test_mesh(test_size() / tp, tp);
}

static tess_status make_weight(void *tp, const tess_shape *shape, void **param) {
    static megatron_weight weight;
    weight = megatron_partition(tp, shape, 0);
    *param = &weight;
    return TESS_OK;
}

static void *weight_data(void *tp, void *view) {
    return ((megatron_weight *)view)->local.data;
}

tess_ext_samples megatron_samples(tess_mesh *mesh) {
    tess_group *tp = NULL;
    ALL_OK(tess_mesh_axis_group(mesh, "tp", &tp));
    return (tess_ext_samples)TESS_EXT_SAMPLES(.make = make_weight, .view_data = weight_data,
                                              .user = tp);
}

tess_state_dict *make_dict(tess_state_kind kind) {
    const tess_state_dict_opts opts = TESS_STATE_DICT_OPTS(.kind = kind);
    tess_state_dict *dict = NULL;
    ALL_OK(tess_state_dict_create(test_context(), &opts, &dict));
    return dict;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(plain_tensors_are_replicated_over_the_other_axes),
        RANK_TEST(dtensors_keep_uneven_and_empty_splits),
        RANK_TEST(ranks_that_share_a_kv_head_form_its_replica_group),
        RANK_TEST(dtensor_views_are_reused_and_follow_their_dtype),
        RANK_TEST(dtensors_that_fsdp_cannot_shard_are_refused),
        RANK_TEST(malformed_layouts_are_refused),
        RANK_TEST(builders_work_only_inside_their_hooks),
        RANK_TEST(older_and_newer_vtables_are_understood),
        RANK_TEST(a_context_and_its_units_keep_an_extension_alive),
        RANK_TEST(extensions_load_from_shared_objects),
        RANK_TEST(every_failed_allocation_in_a_hook_is_reported),
        RANK_TEST(the_built_in_extensions_conform),
        RANK_TEST(the_example_extensions_conform),
        RANK_TEST(the_check_names_the_hook_and_the_rule),
        RANK_TEST(the_check_sees_notes_that_nobody_frees),
        RANK_TEST(opaque_storage_has_ordinary_tensors_in_its_state_dicts),
        RANK_TEST(partial_gradients_are_summed_over_the_layouts_replicas),
        RANK_TEST(replicated_kv_heads_count_once_in_the_norm),
        RANK_TEST(units_on_different_meshes_share_a_state_dict),
        RANK_TEST(training_calls_only_the_two_flatten_hooks),
        RANK_TEST(each_kind_of_state_dict_calls_its_own_hooks),
        RANK_TEST(a_hook_that_fails_on_one_rank_fails_on_all),
        RANK_TEST(a_unit_may_override_the_context_extension),
    };
    return RUN_RANK_TESTS(tests);
}
