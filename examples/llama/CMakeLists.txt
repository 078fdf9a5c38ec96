# tessera-llama is llama_trainer, llama_cpu_kernels and llama_cuda_kernels on top of the library.
add_library(llama_headers INTERFACE)
target_include_directories(llama_headers
                           INTERFACE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

if(TESS_HAVE_CUDA AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cuda/CMakeLists.txt)
  add_subdirectory(cuda)
else()
  add_library(llama_cuda_kernels OBJECT no_cuda.c)
  target_link_libraries(llama_cuda_kernels PRIVATE llama_headers)
endif()
