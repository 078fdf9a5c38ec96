#ifndef TESS_TESTS_RUNTIME_SUITE_H
#define TESS_TESTS_RUNTIME_SUITE_H

#include "tests/support/harness.h"

// clang-format off
#define RUNTIME_TESTS(X)                                                                           \
    X(bad_settings_on_one_rank_fail_all)                                                           \
    X(a_context_lives_on_the_callers_communicator)                                                 \
    X(memory_is_counted_and_can_be_the_callers)                                                    \
    X(a_failed_host_function_fails_the_context)                                                    \
    X(the_trace_shows_every_stream_of_every_rank)                                                  \
    X(failing_any_allocation_fails_all_ranks)                                                      \
    X(one_ranks_failure_reaches_all)                                                               \
    X(host_exchanges_move_the_right_bytes)                                                         \
    X(all_to_all_takes_any_counts)                                                                 \
    X(bad_collectives_are_refused)                                                                 \
    X(the_checking_mode_names_what_each_rank_is_at)                                                \
    X(a_mesh_infers_a_size_and_finds_its_groups)                                                   \
    X(a_mesh_takes_an_explicit_list_of_ranks)                                                      \
    X(slices_and_flattened_axes_know_their_parent)                                                 \
    X(bad_meshes_are_named_on_every_rank)
// clang-format on

#define DECLARE(name) void name(void **state);
RUNTIME_TESTS(DECLARE)

#endif
