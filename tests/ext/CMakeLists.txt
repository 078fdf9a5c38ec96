set(examples ${PROJECT_SOURCE_DIR}/examples)

# The suite links Tessera statically, so its copy of the plug-in finds the library in the program.
add_library(test_zorder MODULE ${examples}/extensions/zorder.c)
target_include_directories(test_zorder PRIVATE ${PROJECT_SOURCE_DIR}/include)
add_library(tess_test_plugin INTERFACE)
target_compile_definitions(tess_test_plugin INTERFACE ZORDER_LIBRARY="$<TARGET_FILE:test_zorder>")
target_link_options(tess_test_plugin INTERFACE -rdynamic)
add_dependencies(tess_test_plugin test_zorder)

tess_add_suite(ext SOURCES main.c binding.c conformance.c lifetime.c recording.c storage.c
                           ${examples}/extensions/megatron.c
               LIBRARIES tess_allocation_faults tess_test_plugin
               RANKS 1 3 4 DELAYED_RANKS 4 STANDIN_RANKS 4)

tess_add_suite(wire SOURCES wire.c spoiled.c ${examples}/extensions/int4.c
               RANKS 1 4 DELAYED_RANKS 3)

# Its copy of nf4.so also finds the library in the program.
add_library(test_nf4_module MODULE ${PROJECT_SOURCE_DIR}/ext/nf4/module.c
            ${PROJECT_SOURCE_DIR}/ext/nf4/nf4.c ${PROJECT_SOURCE_DIR}/ext/nf4/absent.c)
target_include_directories(test_nf4_module PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(test_nf4_module PRIVATE OpenMP::OpenMP_C)
add_library(tess_test_nf4 INTERFACE)
target_compile_definitions(tess_test_nf4 INTERFACE NF4_LIBRARY="$<TARGET_FILE:test_nf4_module>"
                           FIXTURES="${PROJECT_SOURCE_DIR}/tests/oracle/fixtures")
target_link_options(tess_test_nf4 INTERFACE -rdynamic)
add_dependencies(tess_test_nf4 test_nf4_module)
tess_add_suite(nf4 SOURCES nf4.c LIBRARIES tess_test_nf4 RANKS 1 6 DELAYED_RANKS 4 STANDIN_RANKS 2)
set_property(TEST nf4.6 APPEND PROPERTY LABELS slow)

add_library(test_float8_module MODULE ${PROJECT_SOURCE_DIR}/ext/float8/module.c
                                      ${PROJECT_SOURCE_DIR}/ext/float8/float8.c)
target_include_directories(test_float8_module PRIVATE ${PROJECT_SOURCE_DIR}/include)
tess_add_suite(ext_float8 SOURCES float8.c LIBRARIES tess_dtensor_test_support tess_test_plugin
               RANKS 2 4 STANDIN_RANKS 2)
target_compile_definitions(test_ext_float8_objects
                           PRIVATE FLOAT8_LIBRARY="$<TARGET_FILE:test_float8_module>")
add_dependencies(tess_test_plugin test_float8_module)

if(NOT TESSERA_EXAMPLES)
  return()
endif()

# tess_add_example_test(<name> <program> <ranks> <tp> <program that resumes> <ranks> <tp> [cuda])
function(tess_add_example_test name first first_ranks first_tp second second_ranks second_tp)
  if(ARGN)
    set(labels standin)
  endif()
  tess_add_test(example.${name} LABELS ${labels}
                COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/examples.sh ${MPIEXEC_EXECUTABLE}
                        $<TARGET_FILE:mlp_2d> $<TARGET_FILE:${first}> ${first_ranks} ${first_tp}
                        $<TARGET_FILE:${second}> ${second_ranks} ${second_tp} ${ARGN})
endfunction()

tess_add_example_test(mlp_2d mlp_2d 4 2 mlp_2d 3 1)
tess_add_example_test(megatron mlp_megatron 4 2 mlp_megatron 3 3)
tess_add_example_test(zorder mlp_zorder 2 1 mlp_zorder 3 1)
tess_add_example_test(zorder_to_mlp_2d mlp_zorder 3 1 mlp_2d 2 2)

if(NOT TARGET tessera_standin)
  return()
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

add_executable(mlp_2d_standin ${examples}/mlp_2d.c)
add_executable(mlp_megatron_standin ${examples}/extensions/trainer.c
               ${examples}/extensions/megatron.c ${examples}/extensions/megatron_layers.c)
add_library(porting_engine_standin STATIC)
add_executable(porting_before_standin)
add_executable(porting_after_standin)
foreach(part engine before after)
  tess_add_standin_kernels(porting_${part}_standin ${examples}/porting/${part}.cu)
endforeach()
target_link_libraries(mlp_2d_standin PRIVATE tessera_standin)
target_link_libraries(mlp_megatron_standin PRIVATE tessera_standin)
target_link_libraries(porting_engine_standin PUBLIC tessera_standin)
target_link_libraries(porting_before_standin PRIVATE porting_engine_standin)
target_link_libraries(porting_after_standin PRIVATE porting_engine_standin)

tess_add_example_test(standin mlp_2d_standin 4 2 mlp_megatron_standin 3 1 cuda)
tess_add_test(example.porting.standin LABELS standin
              COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/porting.sh ${MPIEXEC_EXECUTABLE}
                      $<TARGET_FILE:porting_before_standin> $<TARGET_FILE:porting_after_standin>)
