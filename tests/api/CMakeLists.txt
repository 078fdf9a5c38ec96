set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_executable(api_client consumer/client.c)
target_link_libraries(api_client PRIVATE tessera)
tess_add_test(api.client RANKS 2 COMMAND $<TARGET_FILE:api_client> ${CMAKE_CURRENT_BINARY_DIR}/saved)

if(NOT TESSERA_SANITIZE)
  set(here ${CMAKE_CURRENT_SOURCE_DIR})
  tess_add_test(api.headers COMMAND ${here}/headers.sh ${CMAKE_C_COMPILER} ${CMAKE_CXX_COMPILER}
                ${PROJECT_SOURCE_DIR}/include ${MPI_C_INCLUDE_DIRS})
  tess_add_test(api.layering COMMAND ${here}/layering.sh)
  tess_add_test(api.symbols COMMAND ${here}/symbols.sh $<TARGET_FILE:tessera>)
  tess_add_test(api.installed
                COMMAND ${here}/consume.sh installed ${PROJECT_BINARY_DIR} ${MPIEXEC_EXECUTABLE})
  tess_add_test(api.fetched LABELS slow
                COMMAND ${here}/consume.sh fetched ${PROJECT_BINARY_DIR} ${MPIEXEC_EXECUTABLE})
endif()
