/* The tests of the extension suite, by file. */
#ifndef TESS_TESTS_EXT_SUITE_H
#define TESS_TESTS_EXT_SUITE_H

#include "tests/support/harness.h"

#include <tessera/tessera.h>

/* As square a "dp" x "tp" mesh as the ranks allow. */
tess_mesh *square_mesh(void);

/* Megatron-style samples, cut by rows on the "tp" axis of `mesh`. */
tess_ext_samples megatron_samples(tess_mesh *mesh);

/* An empty dict. Collective. */
tess_state_dict *make_dict(tess_state_kind kind);

/* binding.c */
void plain_tensors_are_replicated_over_the_other_axes(void **state);
void dtensors_keep_uneven_and_empty_splits(void **state);
void ranks_that_share_a_kv_head_form_its_replica_group(void **state);
void dtensor_views_are_reused_and_follow_their_dtype(void **state);
void dtensors_that_fsdp_cannot_shard_are_refused(void **state);
void malformed_layouts_are_refused(void **state);
void builders_work_only_inside_their_hooks(void **state);

/* lifetime.c */
void older_and_newer_vtables_are_understood(void **state);
void a_context_and_its_units_keep_an_extension_alive(void **state);
void extensions_load_from_shared_objects(void **state);
void every_failed_allocation_in_a_hook_is_reported(void **state);

/* conformance.c */
void the_built_in_extensions_conform(void **state);
void the_example_extensions_conform(void **state);
void the_check_names_the_hook_and_the_rule(void **state);
void the_check_sees_notes_that_nobody_frees(void **state);

/* storage.c */
void opaque_storage_has_ordinary_tensors_in_its_state_dicts(void **state);
void partial_gradients_are_summed_over_the_layouts_replicas(void **state);
void replicated_kv_heads_count_once_in_the_norm(void **state);
void units_on_different_meshes_share_a_state_dict(void **state);

/* recording.c */
void training_calls_only_the_two_flatten_hooks(void **state);
void each_kind_of_state_dict_calls_its_own_hooks(void **state);
void a_hook_that_fails_on_one_rank_fails_on_all(void **state);
void a_unit_may_override_the_context_extension(void **state);

#endif
