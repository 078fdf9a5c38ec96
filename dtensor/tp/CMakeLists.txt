target_sources(tess_runtime_objects PRIVATE embedding.c float8.c linear.c linear_check.c loss.c plan.c
                                            residual.c tp.c)
