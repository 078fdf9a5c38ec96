# Whole jobs of tessera-llama. Both scripts use options of Open MPI's launcher.
execute_process(COMMAND ${MPIEXEC_EXECUTABLE} --version OUTPUT_VARIABLE launcher ERROR_QUIET)
if(TARGET tessera-llama AND launcher MATCHES "OpenRTE|Open MPI")
  set(here ${CMAKE_CURRENT_SOURCE_DIR})
  tess_add_test(two_hosts LABELS matrix COMMAND ${here}/two_hosts.sh ${PROJECT_BINARY_DIR})
  tess_add_test(soak LABELS slow COMMAND ${here}/soak.sh ${PROJECT_BINARY_DIR})
endif()
