target_sources(tess_runtime_objects PRIVATE
  fsdp/arena.c fsdp/plan.c fsdp/estimate.c fsdp/gather.c fsdp/gradient.c fsdp/param.c
  fsdp/phases.c fsdp/prefetch.c fsdp/reduce.c fsdp/root.c fsdp/settings.c fsdp/summon.c fsdp/unit.c
  fsdp/statistics.c fsdp/stored.c fsdp/wire.c fsdp/wire_plan.c
  model/estimate.c model/load.c model/model.c model/plan.c model/step.c
  optim/estimate.c optim/groups.c optim/matrices.c optim/muon.c optim/optim.c optim/routes.c
  optim/step.c optim/transfer.c
  state/dict.c state/digest.c state/get.c state/items.c state/match.c state/rekey.c state/set.c
  state/tensors.c
  state/values.c)
