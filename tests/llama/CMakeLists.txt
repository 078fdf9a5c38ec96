if(NOT TARGET tessera-llama)
  return()
endif()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
if(TARGET tessera_standin)
  add_executable(tessera-llama-standin ${PROJECT_SOURCE_DIR}/examples/llama/main.c)
  target_link_libraries(tessera-llama-standin PRIVATE llama_trainer tessera_standin)
endif()

add_library(bad_disk MODULE bad_disk.c)
target_link_libraries(bad_disk PRIVATE ${CMAKE_DL_LIBS})

add_library(llama_launch STATIC launch.c)
add_dependencies(llama_launch bad_disk)
target_compile_definitions(llama_launch PRIVATE BAD_DISK_LIBRARY="$<TARGET_FILE:bad_disk>")
target_compile_definitions(llama_launch PRIVATE MPIEXEC="${MPIEXEC_EXECUTABLE}")
target_link_libraries(llama_launch PUBLIC tess_test_settings tessera_offline tessera::jansson m)

# Builds <name>.c, which launches the trainer, and registers its groups of tests. The `core` groups
# go through every part of the trainer; the `matrix` groups add meshes, options and inputs.
function(add_trainer_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "core;matrix;standin")
  add_executable(test_llama_${name} ${name}.c)
  target_link_libraries(test_llama_${name} PRIVATE llama_launch)
  add_dependencies(test_llama_${name} tessera-llama)
  foreach(label core matrix)
    foreach(group IN LISTS arg_${label})
      tess_add_test(llama_${name}.${group} LABELS ${label}
                    COMMAND test_llama_${name} $<TARGET_FILE:tessera-llama> cpu ${group})
    endforeach()
  endforeach()
  if(TARGET tessera-llama-standin)
    foreach(group IN LISTS arg_standin)
      tess_add_test(llama_${name}.${group}.standin LABELS standin
                    COMMAND test_llama_${name} $<TARGET_FILE:tessera-llama-standin> cuda ${group})
    endforeach()
  endif()
endfunction()

add_trainer_suite(parity core single meshes features families
                  matrix all_meshes all_features family_mesh family_meshes
                  standin meshes features families)
set_property(TEST llama_parity.family_meshes APPEND PROPERTY LABELS slow)
add_trainer_suite(parity_axes core experts expert_mesh cp pp
                  matrix expert_meshes all_cp all_pp combined
                  standin experts expert_mesh cp all_cp pp all_pp combined)
set_property(TEST llama_parity_axes.expert_meshes llama_parity_axes.all_cp llama_parity_axes.all_pp
             llama_parity_axes.combined APPEND PROPERTY LABELS slow)
add_trainer_suite(experts matrix round_trip rules)
set_property(TEST llama_experts.round_trip llama_experts.rules APPEND PROPERTY LABELS slow)
add_trainer_suite(lora core all)
add_trainer_suite(axes core round_trip matrix search rules stall standin tight stall)
set_property(TEST llama_axes.rules llama_axes.stall APPEND PROPERTY LABELS slow)
add_trainer_suite(resume core round_trip matrix rules standin round_trip)
add_trainer_suite(runs core history matrix cluster standin history)
add_trainer_suite(mishaps matrix soak)
set_tests_properties(llama_mishaps.soak PROPERTIES LABELS slow TIMEOUT 1800)
add_trainer_suite(float8 core round_trip matrix options text standin round_trip)
set_property(TEST llama_float8.options llama_float8.text APPEND PROPERTY LABELS slow)
add_trainer_suite(inputs core data refusals matrix models)
add_trainer_suite(datasets core masks matrix order standin masks)
target_link_libraries(test_llama_datasets PRIVATE HDF5::HDF5)
add_trainer_suite(exact core few matrix rules many standin few)
target_link_libraries(test_llama_exact PRIVATE HDF5::HDF5)
set_tests_properties(llama_exact.many PROPERTIES LABELS slow TIMEOUT 3000)
add_trainer_suite(output core plan sample matrix reports all_plans standin plan)
if(TARGET tessera-llama-standin)
  set_property(TEST llama_parity.features.standin APPEND PROPERTY LABELS matrix)
  foreach(test parity.families exact.few float8.round_trip axes.tight parity_axes.experts
               parity_axes.expert_mesh parity_axes.cp parity_axes.all_cp parity_axes.all_pp
               parity_axes.combined axes.stall)
    set_property(TEST llama_${test}.standin APPEND PROPERTY LABELS slow)
  endforeach()
  set_property(TEST llama_float8.round_trip.standin APPEND PROPERTY ENVIRONMENT STANDIN_SM=89)
endif()

tess_add_test(llama_from_pytorch LABELS python
              COMMAND sh -c [[test -n "$TESSERA_PYTHON" || exit 77 && "$TESSERA_PYTHON" "$@"]] sh
              ${CMAKE_CURRENT_SOURCE_DIR}/from_pytorch.py $<TARGET_FILE:tessera-llama>
              ${MPIEXEC_EXECUTABLE})
tess_add_test(llama_exact_error LABELS python
              COMMAND sh -c [[test -n "$TESSERA_PYTHON" || exit 77 && "$TESSERA_PYTHON" "$@"]] sh
              ${PROJECT_SOURCE_DIR}/tests/oracle/exact_error.py $<TARGET_FILE:tessera-llama>)
