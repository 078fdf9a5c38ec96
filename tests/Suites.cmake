# Registers test programs with CTest.

# Lets Open MPI run as root, with more ranks than cores, and without probing for fabrics.
set(TESS_TEST_ENVIRONMENT
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
    OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1
    OMPI_MCA_btl=^tcp,ofi,openib,uct,usnic OMPI_MCA_osc=sm OMPI_MCA_oob_tcp_if_include=lo
    OMPI_MCA_odls_base_sigkill_timeout=0 HWLOC_PLUGINS_PATH=/nonexistent TESSERA_TIMEOUT=120
    OMPI_MCA_plm_rsh_agent=false PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    PRTE_MCA_hwloc_default_binding_policy=none OMP_WAIT_POLICY=passive
    ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
    TSAN_OPTIONS=history_size=7:suppressions=${CMAKE_CURRENT_LIST_DIR}/support/tsan.supp)

# tess_add_test(<name> [RANKS <n>] [LABELS <label>...] [ENV <name=value>...] COMMAND <word>...)
# With more than one rank the command runs under mpiexec. Exit status 77 is a skip. Tests labelled
# `slow` are outside the quick suite, and those labelled `python` need the oracle's packages.
function(tess_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" RANKS "LABELS;ENV;COMMAND")
  if(arg_RANKS GREATER 1)
    list(PREPEND arg_COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${arg_RANKS})
  endif()
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}"
                       ENVIRONMENT "${TESS_TEST_ENVIRONMENT};${arg_ENV}")
endfunction()

# Sets <variable> to the setting that tells NEED_RANKS at which sizes a back end runs a suite.
function(tess_sizes_setting variable)
  set(bits 0)
  foreach(n IN LISTS ARGN)
    math(EXPR bits "${bits} | 1 << ${n}")
  endforeach()
  set(${variable} TESSERA_TEST_SIZES=${bits} PARENT_SCOPE)
endfunction()

# tess_add_suite(<name> SOURCES <file>... [OFFLINE] [RANKS <n>...] [DELAYED_RANKS <n>...]
#                [STANDIN_RANKS <n>...] [LIBRARIES <library>...] [LABELS <label>...])
# Builds the CMocka program test_<name>, which may use internal headers. An OFFLINE suite is plain
# CMocka in one process. Any other uses support/harness.h, and runs on the CPU at each of RANKS, with
# delayed streams at each of DELAYED_RANKS, and on the CUDA stand-in at each of STANDIN_RANKS.
function(tess_add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg OFFLINE ""
                        "SOURCES;RANKS;DELAYED_RANKS;STANDIN_RANKS;LIBRARIES;LABELS")
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  set(program test_${name})
  add_library(${program}_objects OBJECT ${arg_SOURCES})
  target_compile_options(${program}_objects PRIVATE $<$<COMPILE_LANGUAGE:C>:-O1>)
  target_link_libraries(${program}_objects PUBLIC tess_test_settings ${arg_LIBRARIES})
  add_executable(${program})
  if(arg_OFFLINE)
    target_link_libraries(${program}_objects PUBLIC ${TESS_OFFLINE_DEPENDENCIES})
    target_link_libraries(${program} PRIVATE ${program}_objects tessera_offline)
    tess_add_test(${name} LABELS ${arg_LABELS} COMMAND $<TARGET_FILE:${program}>)
    return()
  endif()

  target_link_libraries(${program}_objects PUBLIC ${TESS_RUNTIME_DEPENDENCIES})
  target_link_libraries(${program} PRIVATE ${program}_objects tess_test_harness tessera_static)
  tess_sizes_setting(sizes ${arg_RANKS} ${arg_DELAYED_RANKS})
  foreach(n IN LISTS arg_RANKS)
    tess_add_test(${name}.${n} RANKS ${n} LABELS ${arg_LABELS} ENV ${sizes}
                  COMMAND $<TARGET_FILE:${program}>)
  endforeach()
  foreach(n IN LISTS arg_DELAYED_RANKS)
    tess_add_test(${name}.delayed.${n} RANKS ${n} LABELS threads ${arg_LABELS}
                  ENV ${sizes} TESSERA_STREAMS=delayed COMMAND $<TARGET_FILE:${program}>)
  endforeach()
  if(arg_STANDIN_RANKS AND TARGET tessera_standin)
    add_executable(${program}_standin)
    target_link_libraries(${program}_standin
                          PRIVATE ${program}_objects tess_test_harness tessera_standin)
    tess_sizes_setting(sizes ${arg_STANDIN_RANKS})
    foreach(n IN LISTS arg_STANDIN_RANKS)
      tess_add_test(${name}.standin.${n} RANKS ${n} LABELS standin ${arg_LABELS}
                    ENV ${sizes} TESSERA_TEST_DEVICE=cuda COMMAND $<TARGET_FILE:${program}_standin>)
    endforeach()
  endif()
endfunction()
