# Looks for the CUDA toolkit and NCCL, and sets TESS_HAVE_CUDA. With them, any target may list .cu
# sources, and links Tessera::cuda_runtime for the toolkit's headers and the static CUDA runtime.
# cuBLAS and NCCL are needed only as headers: the back end loads them when a context asks for a GPU.
set(TESS_HAVE_CUDA OFF)

if(TESSERA_TESTS)
  enable_language(CXX)
  include(${PROJECT_SOURCE_DIR}/tests/standin/Standin.cmake)
endif()
if(NOT TESSERA_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cudart_static)
  message(STATUS "CUDA back end: off (no CUDA toolkit 12.0 or newer; set CUDAToolkit_ROOT)")
  return()
endif()
find_path(TESS_CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(TESS_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(TESS_NCCL_INCLUDE_DIR nccl.h PATH_SUFFIXES include
          HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS})
foreach(part CUBLAS NVTX NCCL)
  if(NOT TESS_${part}_INCLUDE_DIR)
    message(STATUS "CUDA back end: off (no ${part} headers; set TESS_${part}_INCLUDE_DIR)")
    return()
  endif()
endforeach()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "CUDA compiler")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Other GPUs after sm_90 compile its PTX when they load it.
  set(architectures 80-real 89-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures")
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

# Without exceptions and guarded statics, launchers need no C++ runtime, so C programs can link them.
set(cuda_flags -Xcompiler=-Wall,-Wextra,-fno-exceptions,-fno-threadsafe-statics -lineinfo)
if(TESSERA_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

# This target is older than the settings above.
target_compile_options(tess_cuda_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
foreach(name ARCHITECTURES RUNTIME_LIBRARY STANDARD VISIBILITY_PRESET)
  set_property(TARGET tess_cuda_objects PROPERTY CUDA_${name} ${CMAKE_CUDA_${name}})
endforeach()

get_target_property(TESS_CUDART_LIBRARY CUDA::cudart_static IMPORTED_LOCATION)
set(TESS_CUDA_DEPENDENCIES ${TESS_CUDART_LIBRARY} ${CMAKE_DL_LIBS} rt Threads::Threads)

# Fused attention needs cuDNN's headers and those of its C++ front end, which ./run fetches.
find_path(TESS_CUDNN_INCLUDE_DIR cudnn.h PATH_SUFFIXES include
          HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT ${CUDAToolkit_INCLUDE_DIRS})
find_path(TESS_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h PATH_SUFFIXES include
          HINTS ${CUDNN_FRONTEND_ROOT} ENV CUDNN_FRONTEND_ROOT ${PROJECT_BINARY_DIR}/cudnn-frontend)
set(TESS_HAVE_CUDNN ON)
foreach(part CUDNN CUDNN_FRONTEND)
  if(NOT TESS_${part}_INCLUDE_DIR)
    string(TOLOWER ${part}.h header)
    message(NOTICE "Fused attention: off (no ${header}; set ${part}_ROOT)")
    set(TESS_HAVE_CUDNN OFF)
  endif()
endforeach()
if(TESS_HAVE_CUDNN)
  enable_language(CXX)
  set(TESS_CXX_RUNTIME -lstdc++)
  target_link_libraries(tessera PRIVATE stdc++)
  target_link_libraries(tessera_static PRIVATE stdc++)
endif()

add_library(Tessera::cuda_runtime INTERFACE IMPORTED)
target_link_libraries(Tessera::cuda_runtime INTERFACE ${TESS_CUDA_DEPENDENCIES})
target_include_directories(Tessera::cuda_runtime INTERFACE ${CUDAToolkit_INCLUDE_DIRS}
  ${TESS_CUBLAS_INCLUDE_DIR} ${TESS_NVTX_INCLUDE_DIR} ${TESS_NCCL_INCLUDE_DIR})

set(TESS_HAVE_CUDA ON)
message(STATUS "CUDA back end: CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
