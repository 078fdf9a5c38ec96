set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
set(on_cuda TESSERA_TEST_DEVICE=cuda
            LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/failed_contexts.supp)

add_executable(test_standin_rules rules.c)
tess_add_standin_kernels(test_standin_rules kernels.cu)
target_link_libraries(test_standin_rules PRIVATE tess_test_settings tessera_standin)
tess_add_test(standin_rules LABELS standin COMMAND test_standin_rules)

# The CUDA suite of tests/gpu, and the faults that only the stand-in can produce.
add_library(test_cuda_standin_objects OBJECT ../../gpu/cuda.c)
add_library(test_cuda_faults_objects OBJECT faults.c)
foreach(suite cuda_standin cuda_faults)
  target_link_libraries(test_${suite}_objects PUBLIC tess_test_settings tessera_standin MPI::MPI_C)
  add_executable(test_${suite})
  target_link_libraries(test_${suite} PRIVATE test_${suite}_objects tess_test_harness)
endforeach()
target_link_options(test_cuda_faults PRIVATE LINKER:--wrap=cudaEventQuery)
foreach(ranks 1 2)
  tess_add_test(cuda.standin.${ranks} RANKS ${ranks} LABELS standin ENV ${on_cuda}
                COMMAND $<TARGET_FILE:test_cuda_standin>)
  tess_add_test(cuda_faults.standin.${ranks} RANKS ${ranks} LABELS standin ENV ${on_cuda}
                COMMAND $<TARGET_FILE:test_cuda_faults>)
endforeach()
foreach(setting NCCL_LAUNCH_ORDER_IMPLICIT=0 STANDIN_NCCL=22403)
  tess_add_test(cuda.standin.${setting} RANKS 2 LABELS standin
                ENV ${on_cuda} ${setting} TESSERA_TEST_FILTER=communicators_*
                COMMAND $<TARGET_FILE:test_cuda_standin>)
endforeach()
tess_add_test(cuda_faults.standin.3 RANKS 3 LABELS standin
              ENV ${on_cuda} TESSERA_TEST_FILTER=*_outside_the_group
              COMMAND $<TARGET_FILE:test_cuda_faults>)
tess_add_test(cuda_faults.standin.used_nccl RANKS 2 LABELS standin
              ENV TESSERA_TEST_DEVICE=cpu TESSERA_TEST_FILTER=*_has_used_*
              COMMAND $<TARGET_FILE:test_cuda_faults>)
tess_add_test(cuda_faults.standin.hung_abort RANKS 2 LABELS standin slow
              ENV ${on_cuda} TESSERA_TEST_FILTER=an_abort_* COMMAND $<TARGET_FILE:test_cuda_faults>)
tess_add_test(cuda_faults.standin.abandoned LABELS standin slow
              ENV ${on_cuda} TESSERA_TEST_FILTER=*_is_abandoned COMMAND test_cuda_faults)

add_executable(stuck_rank_standin ../../runtime/stuck_rank.c)
target_link_libraries(stuck_rank_standin PRIVATE tessera_standin)
tess_add_test(stuck_rank.standin LABELS standin ENV ${on_cuda}
              COMMAND ${PROJECT_SOURCE_DIR}/tests/runtime/stuck_rank.sh ${MPIEXEC_EXECUTABLE}
                      $<TARGET_FILE:stuck_rank_standin>)

# add_mutant(<name> <file> <text> <replacement> <objects> <ranks> <test> <output> [<name=value>...])
# Builds a suite with one of the back end's files spoiled. The test must then fail with <output>.
function(add_mutant name file text replacement objects ranks test output)
  set(original ${PROJECT_SOURCE_DIR}/dtensor/backend/cuda/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} source)
  string(REPLACE "${text}" "${replacement}" spoiled "${source}")
  if(spoiled STREQUAL source)
    message(FATAL_ERROR "${file} no longer contains `${text}`; update the mutant ${name}")
  endif()
  file(GENERATE OUTPUT ${name}.c CONTENT "${spoiled}")

  # The copy defines the original's symbols, so the linker leaves that in the archive.
  add_executable(mutant_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
  set_target_properties(mutant_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(mutant_${name} PRIVATE -w)
  target_link_libraries(mutant_${name} PRIVATE ${objects} tess_test_harness tessera_standin)
  tess_add_test(mutant.${name} RANKS ${ranks} LABELS standin
                ENV ${on_cuda} STANDIN_LAZY=1 TESSERA_TEST_FILTER=${test} ${ARGN}
                COMMAND $<TARGET_FILE:mutant_${name}>)
  set_tests_properties(mutant.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${output}")
endfunction()

add_mutant(swapped_transpose gemm.c "CUBLAS_OP_T : CUBLAS_OP_N" "CUBLAS_OP_N : CUBLAS_OP_T"
           test_cuda_standin_objects 1 square_products* "failed: [0-9]+ elements differ")
add_mutant(no_event_wait stream.c "cudaStreamWaitEvent(stream->native, state->native, 0)" cudaSuccess
           test_cuda_standin_objects 1 the_programs_streams* "failed: found")
add_mutant(no_wait_before_pageable_copy memory.c "tess_cuda_wait_stream(stream)" TESS_OK
           test_cuda_standin_objects 1 a_pageable_source* "failed: read_float")
add_mutant(unordered_communicators collectives.c "cudaStreamWaitEvent(stream->native, turn, 0)"
           cudaSuccess test_cuda_standin_objects 2 *_order "communicators run in no set order"
           NCCL_LAUNCH_ORDER_IMPLICIT=0)
add_mutant(uncleared_group comm.c "cuda->nccl.ncclCommCount(comm->handle, &size)" ncclSuccess
           test_cuda_standin_objects 2 *_after_a_collective "this NCCL crashes" STANDIN_NCCL=22403)
# Which rule an unsettled group breaks first depends on when the stand-in's streams wake.
add_mutant(unsettled_group collectives.c "tess_cuda_comm_settle(cuda, comm, result, label)" TESS_OK
           test_cuda_standin_objects 2 *_order
           "before the previous operation|run in no set order|failed: read_float")

if(TESSERA_EXAMPLES)
  set(steady ${CMAKE_CURRENT_SOURCE_DIR}/steady_trainer.sh
             ${PROJECT_SOURCE_DIR}/tests/oracle/fixtures/uneven
             ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:tessera-llama-standin>
             --dp 2 --tp 2)
  tess_add_test(steady_trainer.standin LABELS standin COMMAND ${steady})
  tess_add_test(steady_trainer.standin.offload LABELS standin matrix
                COMMAND ${steady} --storage flat --dtype bf16 --offload --accumulate 2)
  tess_add_test(trainer_paths.standin LABELS standin
                COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/trainer_paths.sh
                        ${PROJECT_SOURCE_DIR}/tests/oracle/fixtures
                        $<TARGET_FILE:tessera-llama-standin> ${MPIEXEC_EXECUTABLE}
                        ${MPIEXEC_NUMPROC_FLAG})
endif()
