target_sources(tess_runtime_objects PRIVATE binding.c chunks.c defaults.c dtensor_extension.c
                                            extension.c placements.c validate.c)
