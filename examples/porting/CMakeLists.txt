if(NOT TESS_HAVE_CUDA OR NOT TARGET CUDA::cublas)
  return()
endif()

add_library(porting_engine OBJECT engine.cu)
target_link_libraries(porting_engine PUBLIC Tessera::cuda_runtime CUDA::cublas m)

add_executable(porting_before before.cu)
target_link_libraries(porting_before PRIVATE porting_engine)

add_executable(porting_after after.cu)
target_link_libraries(porting_after PRIVATE porting_engine Tessera::tessera)
# Option macros leave fields out on purpose.
target_compile_options(porting_after PRIVATE -Xcompiler=-Wno-missing-field-initializers)
