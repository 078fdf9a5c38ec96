tess_add_suite(runtime SOURCES main.c context.c group.c mesh.c RANKS 1 4 6 STANDIN_RANKS 4 6
               LIBRARIES tess_allocation_faults)

# The harness fails a run that would pass by testing nothing.
function(add_empty_run name program output)
  tess_add_test(harness.${name} ENV ${ARGN}
                COMMAND sh -c [[out=$("$1" 2>&1); test $? = 1 && echo "$out" | grep "$2"]] sh
                        $<TARGET_FILE:${program}> ${output})
endfunction()
tess_sizes_setting(two_only 2)
add_empty_run(unmatched_filter test_runtime "matches no test" TESSERA_TEST_FILTER=no_such_test)
add_empty_run(unmatched_offline test_formats "matches no test" TESSERA_TEST_FILTER=no_such_test)
add_empty_run(always_skipped test_runtime "has the ranks for it" ${two_only}
              TESSERA_TEST_FILTER=one_ranks_*)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_executable(launch launch.c)
target_link_libraries(launch PRIVATE tessera MPI::MPI_C)
foreach(choice retry give_up)
  tess_add_test(launch.${choice} RANKS 2 COMMAND $<TARGET_FILE:launch> ${choice})
endforeach()
tess_add_test(launch.srun_shell COMMAND $<TARGET_FILE:launch>
              ENV SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1)
tess_add_test(launch.srun_one_task COMMAND $<TARGET_FILE:launch>
              ENV SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0)
tess_add_test(launch.torchrun ENV RANK=0 WORLD_SIZE=4
              COMMAND sh -c [["$1" 2>&1 | grep "mpirun -n 4"]] sh $<TARGET_FILE:launch>)
tess_add_test(launch.torchrun_variables RANKS 2 ENV RANK=0 WORLD_SIZE=2
              COMMAND $<TARGET_FILE:launch> retry)

add_executable(stuck_rank stuck_rank.c)
target_link_libraries(stuck_rank PRIVATE tessera)
tess_add_test(stuck_rank COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/stuck_rank.sh ${MPIEXEC_EXECUTABLE}
              $<TARGET_FILE:stuck_rank>)
