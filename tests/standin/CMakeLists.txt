# tessera_standin is the library with its real CUDA back end, host code and kernels, over a host
# stand-in for the CUDA runtime, cuBLAS, cuDNN and NCCL. It needs no toolkit and is never installed.
get_target_property(host_sources tess_cuda_objects TESS_HOST_SOURCES)
get_target_property(kernel_sources tess_cuda_objects TESS_KERNEL_SOURCES)

add_library(tess_standin_settings INTERFACE)
target_include_directories(tess_standin_settings
                           INTERFACE include ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tess_standin_settings INTERFACE TESS_CUDA_LIBRARY_DIR="/standin"
  TESS_CUDA_ARCHITECTURES="80-real"
  dlopen=standin_dlopen dlsym=standin_dlsym dlclose=standin_dlclose dlerror=standin_dlerror)
target_link_libraries(tess_standin_settings INTERFACE ${TESS_RUNTIME_DEPENDENCIES})

add_library(tessera_standin STATIC ${host_sources} src/arena.c src/cublas.c src/cudnn.c
            src/harness.c src/loader.c src/memory.c src/nccl_calls.c src/nccl_transfer.c src/runtime.c src/scheduler.c
            src/streams.c $<TARGET_OBJECTS:tess_offline_objects>
            $<TARGET_OBJECTS:tess_runtime_objects>)
if(TESSERA_SANITIZE MATCHES address)
  target_compile_definitions(tessera_standin PUBLIC STANDIN_ASAN)
endif()
if(NOT TESSERA_SANITIZE MATCHES undefined)
  target_sources(tessera_standin PRIVATE src/alignment.c)
endif()
tess_add_standin_kernels(tessera_standin ${kernel_sources})
target_link_libraries(tessera_standin PRIVATE tess_standin_settings)
target_include_directories(tessera_standin BEFORE INTERFACE include ${PROJECT_SOURCE_DIR}/include)
# Products check their bounds up front, and the harness switches stacks.
set_source_files_properties(src/cublas.c src/cudnn.c src/harness.c
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-strict-aliasing;-fno-sanitize=all")

add_subdirectory(checks)
