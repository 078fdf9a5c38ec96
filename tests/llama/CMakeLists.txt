if(NOT TARGET tessera-llama)
  return()
endif()

set(standin_ranks "")
if(TARGET tessera_standin AND TARGET llama_cuda_kernels_standin)
  set(standin_ranks 1)
endif()

tess_add_suite(llama_kernels SOURCES kernels.c RANKS 1 DELAYED_RANKS 1
               STANDIN_RANKS ${standin_ranks} LIBRARIES llama_cpu_kernels)
target_link_libraries(test_llama_kernels PRIVATE llama_cuda_kernels)
if(standin_ranks)
  target_link_libraries(test_llama_kernels_standin PRIVATE llama_cuda_kernels_standin)
endif()
