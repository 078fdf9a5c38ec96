#include "tests/state_dict/suite.h"

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(settings_are_checked_and_read_back),
        RANK_TEST(small_values_keep_their_type),
        RANK_TEST(names_are_unique_and_can_change),
        RANK_TEST(plain_tensors_are_replicated_or_stacked_by_rank),
        RANK_TEST(fused_dtensors_are_added_part_by_part),
        RANK_TEST(malformed_tensors_are_refused),
        RANK_TEST(a_local_dict_is_live_and_needs_no_communication),
        RANK_TEST(every_kind_has_the_models_values),
        RANK_TEST(every_kind_sets_a_model_on_another_mesh),
        RANK_TEST(a_full_dict_spans_the_tensor_parallel_axis),
        RANK_TEST(the_dtensor_form_lies_on_the_whole_mesh),
        RANK_TEST(rank0_only_copies_live_on_one_host_and_are_broadcast),
        RANK_TEST(setting_drops_gathered_weights),
        RANK_TEST(every_failed_allocation_is_reported),
        RANK_TEST(strict_setting_names_what_does_not_fit_and_changes_nothing),
        RANK_TEST(lenient_setting_reports_and_keeps_the_rest),
        RANK_TEST(a_tied_weight_is_found_under_either_name),
        RANK_TEST(the_parts_of_a_tied_fused_weight_have_aliases),
        RANK_TEST(optimizer_state_is_keyed_by_index_and_rekeyed),
        RANK_TEST(prefixes_keep_two_models_apart),
        RANK_TEST(an_incomplete_tensor_is_refused),
        RANK_TEST(every_kind_loads_what_the_others_saved),
        RANK_TEST(adam_resumes_bit_for_bit_on_another_mesh_and_storage),
        RANK_TEST(tied_fused_and_replicated_weights_are_stored_once),
        RANK_TEST(the_callers_own_state_travels_too),
        RANK_TEST(weights_that_a_file_fuses_or_transposes_are_saved_as_they_came),
        RANK_TEST(a_weight_with_unnamed_parts_has_one_index),
    };
    return RUN_RANK_TESTS(tests);
}
