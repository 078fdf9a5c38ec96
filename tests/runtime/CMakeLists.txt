tess_add_suite(runtime SOURCES main.c context.c group.c mesh.c RANKS 1 4 6 STANDIN_RANKS 2
               LIBRARIES tess_allocation_faults)

add_executable(stuck_rank stuck_rank.c)
target_link_libraries(stuck_rank PRIVATE tessera)
set_target_properties(stuck_rank PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
tess_add_test(stuck_rank COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/stuck_rank.sh ${MPIEXEC_EXECUTABLE}
              $<TARGET_FILE:stuck_rank>)
