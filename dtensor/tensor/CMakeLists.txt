find_path(dlpack_INCLUDE_DIR dlpack/dlpack.h)
if(NOT dlpack_INCLUDE_DIR)
  message(FATAL_ERROR "dlpack/dlpack.h is missing (on Debian: libdlpack-dev)")
endif()
target_include_directories(tess_runtime_objects SYSTEM PRIVATE ${dlpack_INCLUDE_DIR})

target_sources(tess_offline_objects PRIVATE picture.c shards.c)
target_sources(tess_runtime_objects PRIVATE dlpack.c draw.c dtensor.c exchange.c pieces.c plan.c
                                            program.c random.c redistribute.c replicas.c)
