# The programs that check.sh runs besides the shared suites, and the tests of the real CUDA build
# that need no GPU.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

foreach(name bandwidth layers)
  add_executable(bench_${name} ${name}.c)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(bench_${name} PRIVATE tessera_static ${TESS_RUNTIME_DEPENDENCIES})
endforeach()

if(NOT TESS_HAVE_CUDA)
  return()
endif()

add_executable(test_cuda cuda.c)
target_link_libraries(test_cuda PRIVATE tess_test_harness tessera_static Tessera::cuda_runtime)

if(TARGET CUDA::cupti)
  add_library(kernel_times MODULE kernel_times.c)
  target_link_libraries(kernel_times PRIVATE CUDA::cupti)
  set_target_properties(kernel_times PROPERTIES PREFIX ""
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()

add_executable(test_no_gpu no_gpu.c)
target_link_libraries(test_no_gpu PRIVATE tess_test_settings tessera_static Tessera::cuda_runtime)
tess_add_test(no_gpu COMMAND test_no_gpu)

# Skipped, and reported so, on a host without a GPU.
tess_add_test(gpu LABELS gpu slow
              COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${PROJECT_BINARY_DIR} --only suite)
set_tests_properties(gpu PROPERTIES TIMEOUT 600)
