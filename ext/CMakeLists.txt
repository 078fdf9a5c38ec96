target_sources(tess_runtime_objects PRIVATE binding.c check.c check_wires.c chunks.c defaults.c
               dtensor_extension.c extension.c form.c placements.c probes.c validate.c)
add_subdirectory(float8)
add_subdirectory(nf4)
