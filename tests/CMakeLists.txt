include(Suites.cmake)
tess_find_library(cmocka cmocka.h libcmocka-dev)

add_library(tess_test_settings INTERFACE)
target_include_directories(tess_test_settings
                           INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tess_test_settings INTERFACE TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_options(tess_test_settings INTERFACE $<$<COMPILE_LANGUAGE:C>:-Wno-unused-parameter>)
target_link_libraries(tess_test_settings INTERFACE tessera::cmocka)

add_library(tess_test_harness OBJECT support/harness.c)
target_link_libraries(tess_test_harness PUBLIC tess_test_settings MPI::MPI_C)

add_library(tess_allocation_faults STATIC support/allocation_faults.c)
target_link_libraries(tess_allocation_faults PUBLIC tess_test_settings)
target_link_options(tess_allocation_faults INTERFACE LINKER:--wrap=calloc,--wrap=realloc)

# The stand-in comes first: the suites after it link against it.
foreach(folder standin core runtime backend dtensor nn ext shard state_dict checkpoint formats llama
               python gpu api system bench)
  add_subdirectory(${folder})
endforeach()
