target_sources(tess_offline_objects PRIVATE core/util.c)
target_sources(tess_runtime_objects PRIVATE mesh.c)

add_subdirectory(backend/cpu)
add_subdirectory(backend/cuda)
add_subdirectory(tensor)
add_subdirectory(tp)
