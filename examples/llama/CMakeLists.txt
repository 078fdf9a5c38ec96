# tessera-llama is llama_trainer, llama_cpu_kernels and llama_cuda_kernels on top of the library.
add_library(llama_headers INTERFACE)
target_include_directories(llama_headers
                           INTERFACE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

add_subdirectory(cuda)
if(NOT TESS_HAVE_CUDA)
  add_library(llama_cuda_kernels OBJECT no_cuda.c)
  target_link_libraries(llama_cuda_kernels PRIVATE llama_headers)
endif()

add_library(llama_cpu_kernels STATIC cpu/select.c)
tess_add_isa_variants(llama_cpu_kernels cpu/attention.c cpu/rows.c)
target_compile_options(llama_cpu_kernels PRIVATE -ffp-contract=fast)
target_link_libraries(llama_cpu_kernels PUBLIC llama_headers PRIVATE OpenMP::OpenMP_C m)

add_library(llama_trainer STATIC
  activations.c checkpoints.c config.c data.c estimate.c model.c options.c parallel.c
  params.c plan.c report.c sample.c setup.c train.c weights.c)
target_sources(llama_trainer PRIVATE data_open.c text.c)
target_link_libraries(llama_trainer PUBLIC tessera_cli llama_cpu_kernels tessera::jansson m)

add_executable(tessera-llama main.c)
target_link_libraries(tessera-llama PRIVATE llama_trainer llama_cuda_kernels Tessera::tessera)
