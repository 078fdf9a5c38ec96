set(host_sources attention.c table.c)
set(kernel_sources attention_kernels.cu elementwise.cu norm.cu)

if(TESS_HAVE_CUDA)
  add_library(llama_cuda_kernels OBJECT ${host_sources} ${kernel_sources})
  target_link_libraries(llama_cuda_kernels PUBLIC llama_headers Tessera::cuda_runtime)
endif()

if(TESSERA_TESTS)
  add_library(llama_cuda_kernels_standin OBJECT ${host_sources})
  target_link_libraries(llama_cuda_kernels_standin PUBLIC llama_headers)
  tess_add_standin_kernels(llama_cuda_kernels_standin ${kernel_sources})
endif()
