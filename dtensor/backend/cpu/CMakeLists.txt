target_sources(tess_runtime_objects PRIVATE
  backend.c queue.c stream.c parallel.c
  group.c rounds.c direct.c shared.c messages.c
  kernels.c elementwise.c float8.c optimizer.c layers.c
  gemm.c onednn.c)
tess_add_isa_variants(tess_runtime_objects simd.c packed_gemm.c)
