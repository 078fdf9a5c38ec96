target_sources(tess_runtime_objects PRIVATE
  fsdp/arena.c fsdp/plan.c fsdp/estimate.c fsdp/gather.c fsdp/gradient.c fsdp/param.c
  fsdp/phases.c fsdp/prefetch.c fsdp/reduce.c fsdp/root.c fsdp/settings.c fsdp/summon.c fsdp/unit.c
  fsdp/statistics.c fsdp/stored.c fsdp/wire.c fsdp/wire_plan.c
  model/axes.c model/batch.c model/estimate.c model/load.c model/model.c model/passes.c
  model/pipeline.c model/plan.c model/stages.c model/step.c model/units.c
  optim/estimate.c optim/groups.c optim/matrices.c optim/muon.c optim/optim.c optim/routes.c
  optim/step.c optim/transfer.c
  pipeline/partition.c pipeline/schedule.c
  state/dict.c state/digest.c state/get.c state/items.c state/match.c state/rekey.c state/set.c
  state/tensors.c
  state/values.c)
