target_sources(tess_runtime_objects PRIVATE embedding.c linear.c loss.c plan.c tp.c)
