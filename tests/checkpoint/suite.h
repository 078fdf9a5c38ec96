/* The tests of the program test_checkpoint, by the file that they are in. */
#ifndef TESS_TESTS_CHECKPOINT_SUITE_H
#define TESS_TESTS_CHECKPOINT_SUITE_H

#include "tests/checkpoint/states.h"

#include <string.h>

#define CHECKPOINT_TESTS(X)                                                                        \
    /* round_trip.c */                                                                             \
    X(any_layout_loads_as_any_other)                                                               \
    X(every_type_keeps_its_bits)                                                                   \
    X(floats_load_as_any_float)                                                                    \
    X(empty_shards_load_on_fewer_ranks)                                                            \
    X(fused_parts_and_shared_heads_are_stored_once)                                                \
    X(flat_slices_and_transposed_pieces_reshard)                                                   \
    X(tensors_larger_than_the_staging_pass_through_it)                                             \
    X(ranks_may_hold_different_entries)                                                            \
    X(replicas_are_written_once_by_all_ranks)                                                      \
    X(differing_replicas_are_detected)                                                             \
    X(experts_are_never_taken_for_replicas)                                                        \
    X(per_rank_state_returns_to_its_rank)                                                          \
    X(a_load_reads_only_its_share)                                                                 \
    X(other_formats_load_into_shards)                                                              \
    X(large_indexes_go_without_virtual_datasets)                                                   \
    X(background_saves_reuse_their_buffer)                                                         \
    /* keys.c */                                                                                   \
    X(a_strict_load_reports_every_problem)                                                         \
    X(a_lenient_load_fills_the_rest)                                                               \
    X(subsets_and_renames_select_entries)                                                          \
    X(tied_weights_are_stored_once_and_stay_tied)                                                  \
    X(small_values_travel)                                                                         \
    X(bad_arguments_fail_on_every_rank)                                                            \
    X(a_save_needs_exact_coverage)                                                                 \
    /* safety.c */                                                                                 \
    X(a_flipped_bit_fails_every_rank)                                                              \
    X(a_lost_or_foreign_file_touches_nothing)                                                      \
    X(a_save_replaces_only_a_checkpoint)                                                           \
    X(a_search_passes_over_damage_and_says_why)                                                    \
    X(a_search_tells_no_checkpoint_from_no_whole_one)                                              \
    X(a_search_does_not_take_hidden_checkpoints_for_none)                                          \
    X(keep_clears_killed_full_saves)                                                               \
    X(keep_counts_only_whole_earlier_checkpoints)

#define DECLARE_TEST(name) void name(void **state);
CHECKPOINT_TESTS(DECLARE_TEST)

/* Runs the next statement for the sharded and for the full format. */
#define FOR_EACH_FORMAT(format)                                                                    \
    for (tess_format format = TESS_FORMAT_SHARDED; (format) <= TESS_FORMAT_FULL; (format)++)

/* A path of this test that differs by format. */
static inline const char *path_for(tess_format format) {
    return test_path(format == TESS_FORMAT_FULL ? "full.h5" : "sharded");
}

#endif
