add_library(tess_shard_test_support OBJECT reference.c support.c toy.c trace.c)
target_compile_options(tess_shard_test_support PRIVATE -O1)
target_link_libraries(tess_shard_test_support PUBLIC tess_test_settings ${TESS_RUNTIME_DEPENDENCIES})
add_library(tess_shard_tests INTERFACE)
target_link_libraries(tess_shard_tests INTERFACE $<TARGET_OBJECTS:tess_shard_test_support>)
add_dependencies(tess_shard_tests tess_shard_test_support)

tess_add_suite(fsdp_training SOURCES training.c LIBRARIES tess_shard_tests RANKS 1 3 4
               DELAYED_RANKS 2 STANDIN_RANKS 4)
tess_add_suite(fsdp_cases SOURCES cases.c LIBRARIES tess_shard_tests RANKS 1 3 4 DELAYED_RANKS 2
               STANDIN_RANKS 2 3)
tess_add_suite(fsdp_over_tp SOURCES over_tp.c LIBRARIES tess_shard_tests RANKS 6 8 DELAYED_RANKS 4
               STANDIN_RANKS 4)
tess_add_suite(fsdp_calls SOURCES calls.c LIBRARIES tess_shard_tests RANKS 1 3 DELAYED_RANKS 4
               STANDIN_RANKS 4)
tess_add_suite(fsdp_optimizer SOURCES optimizer.c LIBRARIES tess_shard_tests RANKS 1
               DELAYED_RANKS 4 STANDIN_RANKS 4)
tess_add_suite(fsdp_matrices SOURCES matrices.c LIBRARIES tess_shard_tests RANKS 1 6
               DELAYED_RANKS 4 STANDIN_RANKS 2)
tess_add_suite(fsdp_summon SOURCES summon.c LIBRARIES tess_shard_tests RANKS 1 DELAYED_RANKS 3
               STANDIN_RANKS 2)
tess_add_suite(fsdp_memory SOURCES memory.c LIBRARIES tess_shard_tests RANKS 1 4)
tess_add_suite(fsdp_faults SOURCES faults.c LIBRARIES tess_shard_tests tess_allocation_faults
               RANKS 1 2)

tess_add_suite(fsdp_schedule SOURCES schedule.c LIBRARIES tess_shard_tests)
tess_add_test(fsdp_schedule.4 RANKS 4 LABELS threads ENV TESSERA_STREAMS=threads
              COMMAND $<TARGET_FILE:test_fsdp_schedule>)
tess_add_suite(pipeline SOURCES pipeline.c RANKS 1)
