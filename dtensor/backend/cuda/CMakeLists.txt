set(host_sources closer.c collectives.c comm.c device.c gemm.c host_tasks.c interop.c kernels.c
                 libraries.c memory.c monitor.c stream.c wait.c)
set(kernel_sources kernels/convert.cu kernels/float8.cu kernels/layers.cu kernels/loss.cu
                   kernels/optimizer.cu kernels/probe.cu kernels/product.cu kernels/random.cu)
list(TRANSFORM host_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)

# The stand-in builds these same sources, with or without a toolkit.
set_target_properties(tess_cuda_objects PROPERTIES TESS_HOST_SOURCES "${host_sources}"
                                                   TESS_KERNEL_SOURCES "${kernel_sources}")

if(NOT TESS_HAVE_CUDA)
  target_sources(tess_cuda_objects PRIVATE absent.c)
  return()
endif()

target_sources(tess_cuda_objects PRIVATE ${host_sources} ${kernel_sources})
target_link_libraries(tess_cuda_objects PRIVATE Tessera::cuda_runtime)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(tess_cuda_objects
                           PRIVATE TESS_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
target_compile_definitions(tess_cuda_objects
                           PRIVATE $<$<COMPILE_LANGUAGE:C>:TESS_CUDA_ARCHITECTURES="${architectures}">)
# These kernels wait for memory, not arithmetic; unfused, they round as they do in the harness.
target_compile_options(tess_cuda_objects PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
target_link_libraries(tessera PRIVATE ${TESS_CUDA_DEPENDENCIES})
target_link_libraries(tessera_static PRIVATE ${TESS_CUDA_DEPENDENCIES})
target_link_options(tessera PRIVATE LINKER:--exclude-libs,libcudart_static.a)
