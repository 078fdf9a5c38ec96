# Each folder adds its sources to one of three object libraries:
#   tess_offline_objects  box arithmetic and file formats; no MPI, oneDNN or CUDA
#   tess_runtime_objects  everything else but the CUDA back end
#   tess_cuda_objects     the CUDA back end, or the message that this build has none
# They make up the three libraries that programs link.
set(public_headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
foreach(layer offline runtime cuda)
  add_library(tess_${layer}_objects OBJECT)
  target_include_directories(tess_${layer}_objects PRIVATE ${public_headers} ${PROJECT_SOURCE_DIR})
endforeach()
target_link_libraries(tess_offline_objects PRIVATE ${TESS_OFFLINE_DEPENDENCIES})
target_link_libraries(tess_runtime_objects PRIVATE ${TESS_RUNTIME_DEPENDENCIES})
target_link_libraries(tess_cuda_objects PRIVATE ${TESS_RUNTIME_DEPENDENCIES})

set(all_objects $<TARGET_OBJECTS:tess_offline_objects> $<TARGET_OBJECTS:tess_runtime_objects>
                $<TARGET_OBJECTS:tess_cuda_objects>)
add_library(tessera SHARED ${all_objects})
add_library(tessera_static STATIC ${all_objects})
add_library(tessera_offline STATIC $<TARGET_OBJECTS:tess_offline_objects>)
target_link_libraries(tessera PRIVATE ${TESS_RUNTIME_DEPENDENCIES})
target_link_libraries(tessera_static PRIVATE ${TESS_RUNTIME_DEPENDENCIES})
target_link_libraries(tessera_offline PRIVATE ${TESS_OFFLINE_DEPENDENCIES})
target_link_options(tessera PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(tessera PROPERTIES VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(tessera_static PROPERTIES OUTPUT_NAME tessera)

foreach(library tessera tessera_static tessera_offline)
  target_include_directories(${library} INTERFACE ${public_headers})
  set_target_properties(${library} PROPERTIES LINKER_LANGUAGE C)
  add_library(Tessera::${library} ALIAS ${library})
endforeach()

# What the Python package loads.
add_library(tessera_reader MODULE $<TARGET_OBJECTS:tess_offline_objects>)
target_link_libraries(tessera_reader PRIVATE ${TESS_OFFLINE_DEPENDENCIES})
set_target_properties(tessera_reader PROPERTIES LINKER_LANGUAGE C)
