/* The tests that are not in the file of their suite's main, as lists for X(name). */
#ifndef TESS_TESTS_BACKEND_CASES_H
#define TESS_TESTS_BACKEND_CASES_H

#include "tests/backend/buffers.h"

#define ELEMENTWISE_TESTS(X)                                                                       \
    X(copies_bytes_between_all_kinds_of_memory)                                                    \
    X(fills_every_type)                                                                            \
    X(casts_between_all_types)                                                                     \
    X(scales_and_accumulates)                                                                      \
    X(scales_in_place_by_a_device_scalar)                                                          \
    X(scales_wide_types_in_f64)                                                                    \
    X(copies_strided_boxes)                                                                        \
    X(philox_gives_the_published_blocks)                                                           \
    X(random_values_depend_on_the_global_index_alone)                                              \
    X(normal_values_follow_box_muller)                                                             \
    X(random_values_have_their_distribution)

#define OPTIMIZER_TESTS(X)                                                                         \
    X(adamw_follows_the_reference)                                                                 \
    X(adamw_skips_unused_items_and_a_nan_scale)                                                    \
    X(host_kernels_run_in_stream_order)                                                            \
    X(norms_follow_the_reference)                                                                  \
    X(norms_keep_nan_and_huge_values)                                                              \
    X(blends_scale_round_and_skip)                                                                 \
    X(clip_gives_the_norm_and_scale)

#define LAYER_TESTS(X)                                                                             \
    X(embedding_looks_up_its_own_rows)                                                             \
    X(embedding_adds_repeated_tokens)                                                              \
    X(bias_is_added_to_every_row)                                                                  \
    X(bias_gradient_sums_rows_in_f32)                                                              \
    X(counts_targets)                                                                              \
    X(cross_entropy_follows_the_reference)                                                         \
    X(cross_entropy_takes_huge_and_masked_logits)                                                  \
    X(cross_entropy_marks_bad_targets)                                                             \
    X(cross_entropy_of_no_tokens_is_zero)

#define GEMM_TESTS(X)                                                                              \
    X(gemm_in_every_type_and_transpose)                                                            \
    X(gemm_of_vectors_and_single_elements)                                                         \
    X(gemm_across_cache_blocks)                                                                    \
    X(gemm_in_batches)                                                                             \
    X(gemm_with_no_depth_clears_or_keeps)

#define STREAM_TESTS(X)                                                                            \
    X(functions_run_in_order_on_copies_of_their_arguments)                                         \
    X(events_order_streams)                                                                        \
    X(a_wait_keeps_the_record_that_it_saw)                                                         \
    X(events_outlive_their_stream)                                                                 \
    X(timed_events_measure_the_work_between_them)                                                  \
    X(a_failing_function_fails_the_context)

#define CPU_STREAM_TESTS(X)                                                                        \
    X(threads_leave_the_host_free)                                                                 \
    X(a_held_stream_shows_a_missing_wait)                                                          \
    X(communication_gets_a_thread_between_hosts)                                                   \
    X(streams_stay_inline_without_mpi_threads)                                                     \
    X(only_waits_for_communication_are_exposed)                                                    \
    X(a_steady_step_allocates_nothing)

#define CPU_GEMM_TESTS(X)                                                                          \
    X(onednn_primitives_are_cached)                                                                \
    X(onednn_is_right_in_every_form)                                                               \
    X(onednn_is_right_when_openmp_withholds_threads)                                               \
    X(vectors_stay_away_from_onednn)                                                               \
    X(a_wrong_onednn_is_not_used)                                                                  \
    X(an_unknown_gemm_setting_is_refused)                                                          \
    X(the_thread_count_changes_no_bit)

#define DECLARE_TEST(name) void name(void **state);
#define LIST_TEST(name) RANK_TEST(name),

ELEMENTWISE_TESTS(DECLARE_TEST)
OPTIMIZER_TESTS(DECLARE_TEST)
LAYER_TESTS(DECLARE_TEST)
GEMM_TESTS(DECLARE_TEST)
STREAM_TESTS(DECLARE_TEST)
CPU_STREAM_TESTS(DECLARE_TEST)
CPU_GEMM_TESTS(DECLARE_TEST)

#endif
