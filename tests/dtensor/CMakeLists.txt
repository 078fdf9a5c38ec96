add_library(tess_dtensor_test_support STATIC matrix.c support.c)
target_link_libraries(tess_dtensor_test_support PUBLIC tess_test_settings)
target_include_directories(tess_dtensor_test_support SYSTEM PUBLIC ${dlpack_INCLUDE_DIR})
set(support LIBRARIES tess_dtensor_test_support)

tess_add_suite(dtensor SOURCES tensor.c ${support} RANKS 4 STANDIN_RANKS 4)
tess_add_suite(dtensor_random SOURCES random.c ${support} RANKS 4 STANDIN_RANKS 4)
tess_add_suite(dtensor_redistribute SOURCES redistribute.c ${support}
               RANKS 4 DELAYED_RANKS 4 STANDIN_RANKS 4)
tess_add_suite(dtensor_property SOURCES property.c ${support}
               RANKS 1 2 3 4 6 DELAYED_RANKS 4 STANDIN_RANKS 4)
tess_add_suite(dtensor_allocation SOURCES allocation.c ${support} RANKS 4)
target_link_options(test_dtensor_allocation PRIVATE
                    LINKER:--wrap=calloc,--wrap=realloc,--wrap=tess_memory_alloc)
tess_add_suite(dtensor_large SOURCES large.c ${support} RANKS 2 LABELS slow)
tess_add_suite(tp SOURCES tp.c ${support} RANKS 4 STANDIN_RANKS 4)
tess_add_suite(tp_layers SOURCES layers.c ${support} RANKS 1 2 3 4 DELAYED_RANKS 2 STANDIN_RANKS 3)
tess_add_suite(tp_linear SOURCES linear.c ${support} RANKS 1 3 4 DELAYED_RANKS 2 STANDIN_RANKS 3)
if(TARGET test_tp_linear_standin)
  set_property(TEST tp_linear.standin.3 APPEND PROPERTY ENVIRONMENT STANDIN_SM=89)
endif()
tess_add_suite(tp_overlap SOURCES overlap.c RANKS 4 STANDIN_RANKS 4)
if(TARGET test_tp_overlap_standin)
  # Without NCCL's implicit order the sum does wait for the prefetch, and the test must notice.
  tess_add_test(tp_overlap.standin.chained RANKS 4 LABELS standin slow
                ENV TESSERA_TEST_DEVICE=cuda NCCL_LAUNCH_ORDER_IMPLICIT=0 TESSERA_TIMEOUT=5
                    TESSERA_TEST_FILTER=*_prefetch COMMAND $<TARGET_FILE:test_tp_overlap_standin>)
  set_tests_properties(tp_overlap.standin.chained PROPERTIES
                       PASS_REGULAR_EXPRESSION "rank 0 of 4: failed: tess_stream_sync"
                       FAIL_REGULAR_EXPRESSION "rank 0 of 4: failed: tess_tp_row_forward")
endif()

# Python cannot load a library that was built with sanitizers.
if(NOT TESSERA_SANITIZE)
  tess_add_test(dtensor_dlpack LABELS python
                COMMAND sh -c [[test -n "$TESSERA_PYTHON" || exit 77 && "$TESSERA_PYTHON" "$@"]] sh
                        ${CMAKE_CURRENT_SOURCE_DIR}/dlpack.py $<TARGET_FILE:tessera>)
endif()
