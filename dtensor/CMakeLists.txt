target_sources(tess_offline_objects PRIVATE core/box.c core/cast.c core/digest.c core/dtype.c core/error.c
               core/isa.c core/layout.c core/shape.c core/strided.c core/util.c)
tess_add_isa_variants(tess_offline_objects core/cast_run.c)
target_sources(tess_runtime_objects PRIVATE mesh/mesh.c runtime/collectives.c runtime/context.c
               runtime/control.c runtime/group.c runtime/launch.c runtime/memory.c runtime/ops.c
               runtime/settings.c runtime/stream.c runtime/topology.c runtime/trace.c
               runtime/capacity.c runtime/float8.c runtime/stall.c)

add_subdirectory(backend/cpu)
add_subdirectory(backend/cuda)
add_subdirectory(nn)
add_subdirectory(tensor)
add_subdirectory(tp)
