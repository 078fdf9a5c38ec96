"""Record which elements PyTorch puts on each rank, for uneven and empty shards.

    for n in 4 6; do torchrun --standalone --nproc-per-node $n record_layouts.py; done

prints layouts.jsonl. The tensor is arange(numel); meshes are row-major; "ranks" lists each
rank's local values. "placements" rows come from distribute_tensor, "fsdp2_over_tp" rows from
fully_shard on a parameter that TP (the last mesh axis) has already split.
"""

import itertools
import json
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

SHAPES = [(1, 2), (5, 3), (6, 1), (7, 5), (12, 4)]
PLACEMENTS = {"R": Replicate(), "S0": Shard(0), "S1": Shard(1)}


def emit(local: torch.Tensor, **case: object) -> None:
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, local.flatten().int().tolist())
    if dist.get_rank() == 0:
        print(json.dumps({**case, "ranks": ranks}, separators=(",", ":")))


def record(mesh: DeviceMesh, shape: tuple[int, ...]) -> None:
    full = torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)
    for names in itertools.product(PLACEMENTS, repeat=2):
        tensor = distribute_tensor(full, mesh, [PLACEMENTS[n] for n in names])
        emit(tensor.to_local(), mesh=mesh.shape, shape=shape, placements=names)
    for name, placement in PLACEMENTS.items():
        module = torch.nn.Linear(1, 1, bias=False)
        module.weight = torch.nn.Parameter(distribute_tensor(full, mesh["tp"], [placement]))
        fully_shard(module, mesh=mesh["dp"])
        emit(module.weight.to_local().detach(), mesh=mesh.shape, shape=shape, fsdp2_over_tp=name)


def main() -> None:
    dist.init_process_group("gloo")
    world = dist.get_world_size()
    for dims in [(dp, world // dp) for dp in range(2, world) if world % dp == 0]:
        mesh = dist.init_device_mesh("cpu", dims, mesh_dim_names=("dp", "tp"))
        for shape in SHAPES:
            record(mesh, shape)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
