target_sources(tess_runtime_objects PRIVATE dict.c get.c items.c match.c rekey.c set.c tensors.c
                                            transfer.c values.c)
