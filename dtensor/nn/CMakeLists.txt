target_sources(tess_runtime_objects PRIVATE attend.c blocked.c cp.c fused.c sdpa.c)
target_sources(tess_runtime_objects PRIVATE attention.c embedding.c head.c layer.c linear.c lora.c
               mlp.c norm.c patterns.c residual.c rope.c)
target_sources(tess_runtime_objects PRIVATE exact.c exact_head.c exact_linear.c)
target_sources(tess_runtime_objects PRIVATE experts.c router.c)
tess_add_isa_variants(tess_runtime_objects cpu/attention.c cpu/elementwise.c cpu/norm.c cpu/routing.c
                      cpu/terms.c OPTIONS -ffp-contract=fast)
add_subdirectory(cuda)
