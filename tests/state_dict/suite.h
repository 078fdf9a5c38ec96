/* The tests of the state-dict suite, by file. */
#ifndef TESS_TESTS_STATE_DICT_SUITE_H
#define TESS_TESTS_STATE_DICT_SUITE_H

#include "tests/state_dict/model.h"

/* container.c */
void settings_are_checked_and_read_back(void **state);
void small_values_keep_their_type(void **state);
void names_are_unique_and_can_change(void **state);
void plain_tensors_are_replicated_or_stacked_by_rank(void **state);
void fused_dtensors_are_added_part_by_part(void **state);
void malformed_tensors_are_refused(void **state);

/* kinds.c */
void a_local_dict_is_live_and_needs_no_communication(void **state);
void every_kind_has_the_models_values(void **state);
void every_kind_sets_a_model_on_another_mesh(void **state);
void a_full_dict_spans_the_tensor_parallel_axis(void **state);
void the_dtensor_form_lies_on_the_whole_mesh(void **state);
void rank0_only_copies_live_on_one_host_and_are_broadcast(void **state);
void setting_drops_gathered_weights(void **state);
void every_failed_allocation_is_reported(void **state);

/* keys.c */
void strict_setting_names_what_does_not_fit_and_changes_nothing(void **state);
void lenient_setting_reports_and_keeps_the_rest(void **state);
void a_tied_weight_is_found_under_either_name(void **state);
void the_parts_of_a_tied_fused_weight_have_aliases(void **state);
void optimizer_state_is_keyed_by_index_and_rekeyed(void **state);
void prefixes_keep_two_models_apart(void **state);
void an_incomplete_tensor_is_refused(void **state);

/* files.c */
void every_kind_loads_what_the_others_saved(void **state);
void adam_resumes_bit_for_bit_on_another_mesh_and_storage(void **state);
void tied_fused_and_replicated_weights_are_stored_once(void **state);
void the_callers_own_state_travels_too(void **state);

/* stored_whole.c */
void weights_that_a_file_fuses_or_transposes_are_saved_as_they_came(void **state);
void a_weight_with_unnamed_parts_has_one_index(void **state);

#endif
