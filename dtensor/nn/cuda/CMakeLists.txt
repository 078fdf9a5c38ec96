set(kernel_sources activations.cu norms.cu routing.cu softmax.cu terms.cu)
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(TARGET tess_cuda_objects APPEND PROPERTY TESS_KERNEL_SOURCES ${kernel_sources})
set_property(TARGET tess_cuda_objects APPEND
             PROPERTY TESS_HOST_SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/slots.c)

if(NOT TESS_HAVE_CUDA)
  target_sources(tess_cuda_objects PRIVATE absent.c)
  return()
endif()
target_sources(tess_cuda_objects PRIVATE slots.c ${kernel_sources})

if(NOT TESS_HAVE_CUDNN)
  target_sources(tess_cuda_objects PRIVATE no_frontend.c)
  return()
endif()
target_sources(tess_cuda_objects PRIVATE frontend.cpp)
# The front end only describes graphs, and optimising it would take longer than all the rest.
set(flags -std=c++17 -O0 -g0 -fvisibility=hidden -fvisibility-inlines-hidden -Wall -Wextra
          -isystem${TESS_CUDNN_INCLUDE_DIR} -isystem${TESS_CUDNN_FRONTEND_INCLUDE_DIR})
if(TESSERA_WERROR)
  list(APPEND flags -Werror)
endif()
set_source_files_properties(frontend.cpp TARGET_DIRECTORY tess_cuda_objects
                            PROPERTIES COMPILE_OPTIONS "${flags}")
