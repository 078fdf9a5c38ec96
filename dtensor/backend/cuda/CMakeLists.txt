target_sources(tess_cuda_objects PRIVATE absent.c)
