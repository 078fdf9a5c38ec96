# NF4 is part of the library, and also a shared object that sees nothing but the public headers.
set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/nf4_kernels.cu)
set_property(TARGET tess_cuda_objects APPEND PROPERTY TESS_KERNEL_SOURCES ${kernels})
if(NOT TESS_HAVE_CUDA)
  set(kernels absent.c)
endif()
target_sources(tess_runtime_objects PRIVATE nf4.c)
target_sources(tess_cuda_objects PRIVATE ${kernels})

add_library(tessera_nf4 MODULE module.c nf4.c ${kernels})
target_link_libraries(tessera_nf4 PRIVATE tessera OpenMP::OpenMP_C)
if(TESS_HAVE_CUDA)
  target_link_libraries(tessera_nf4 PRIVATE Tessera::cuda_runtime)
  target_link_options(tessera_nf4 PRIVATE LINKER:--exclude-libs,libcudart_static.a)
endif()
set_target_properties(tessera_nf4 PROPERTIES PREFIX "" OUTPUT_NAME nf4 LINKER_LANGUAGE C
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tessera
                      INSTALL_RPATH "$ORIGIN/..")
