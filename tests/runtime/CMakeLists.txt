tess_add_suite(runtime SOURCES main.c context.c group.c mesh.c RANKS 1 4 6 STANDIN_RANKS 2
               LIBRARIES tess_allocation_faults)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_executable(launch launch.c)
target_link_libraries(launch PRIVATE tessera)
foreach(choice retry give_up)
  tess_add_test(launch.${choice} RANKS 2 COMMAND $<TARGET_FILE:launch> ${choice})
endforeach()

add_executable(stuck_rank stuck_rank.c)
target_link_libraries(stuck_rank PRIVATE tessera)
tess_add_test(stuck_rank COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/stuck_rank.sh ${MPIEXEC_EXECUTABLE}
              $<TARGET_FILE:stuck_rank>)
