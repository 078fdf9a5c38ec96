target_sources(tess_runtime_objects PRIVATE
               arena.c blueprint.c brackets.c estimate.c gather.c gradient.c optim.c param.c
               prefetch.c reduce.c root.c settings.c step.c summon.c unit.c)
add_subdirectory(state)
