"""Write the files in fixtures/ with the programs whose formats they are.

    python make_fixtures.py fixtures

Unless it comes from training, element i of a tensor is i % 11 (a bool: i % 2), rounded to its type.
"""

import argparse
import json
import os
import pickle
import shutil
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f64": torch.float64,
    "f8_e4m3": torch.float8_e4m3fn,
    "f8_e5m2": torch.float8_e5m2,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "bool": torch.bool,
}


def pattern(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    count = int(np.prod(shape))
    return (torch.arange(count) % (2 if dtype == torch.bool else 11)).reshape(shape).to(dtype)


def write_safetensors(out: Path) -> None:
    """Random bits in every type: NaN payloads and subnormals must survive too."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, dtype in DTYPES.items():
        top = 2 if dtype == torch.bool else 256
        bits = torch.randint(top, (7, 5 * dtype.itemsize), generator=generator, dtype=torch.uint8)
        tensors[name] = bits.view(dtype)
    tensors["nans"] = torch.tensor([0x7F800001, 0x7FC12345, -1], dtype=torch.int32).view(
        torch.float32
    )
    tensors["scalar"] = torch.tensor(2.5)
    tensors["empty"] = torch.empty(0, 3)
    save_file(tensors, out / "dtypes.safetensors", metadata={"format": "pt"})


def write_hdf5(out: Path) -> None:
    grid = pattern(9, 13).numpy()
    with h5py.File(out / "plain.h5", "w", userblock_size=512) as file:
        file["contiguous"] = grid
        file.create_dataset("chunked", data=grid, chunks=(4, 5))
        file.create_dataset(
            "gzip", data=grid, chunks=(4, 5), compression="gzip", shuffle=True, fletcher32=True
        )
        file.create_dataset("lzf", data=pattern(40, 50).numpy(), chunks=(32, 32), compression="lzf")
        for code in ("f2", "f4", "f8", "i2", "u4", "i8"):
            file[f"big_endian/{code}"] = grid.astype(">" + code)
        file["half"] = grid.astype("f2")
        file["mask"] = pattern(9, 13, dtype=torch.bool).numpy()
        file["scalar"] = np.int32(0)
        file["empty"] = np.zeros((0, 3), "f4")
        file["hard"] = file["contiguous"]
        file["big_endian/soft"] = h5py.SoftLink("f4")
        file["note"] = "some text"
        file.attrs.update(step=12, rate=0.25, title="naïve", sizes=[3, 4])
        file["gzip"].attrs["unit"] = np.bytes_("volt")
    with h5py.File(out / "unreadable.h5", "w", libver=("v110", "v110")) as file:
        file["fine"] = grid
        file["compound"] = np.zeros(3, [("a", "f4"), ("b", "i2")])
        file["nine_dimensions"] = np.zeros((1,) * 9, "f4")
        file["link"] = h5py.ExternalLink("plain.h5", "/contiguous")
        file.create_dataset("external", (4,), "u1", external=[("plain.h5", 0, 4)])
        layout = h5py.VirtualLayout(grid.shape, "f4")
        layout[:] = h5py.VirtualSource("plain.h5", "contiguous", grid.shape)
        file.create_virtual_dataset("virtual", layout)


def write_dcp_oddities(out: Path) -> None:
    """One process, and everything wrapped in "app" as in PyTorch's tutorial."""
    model = {name: pattern(3, 4, dtype=dtype) for name, dtype in DTYPES.items()}
    model["transposed"] = pattern(5, 7).t().contiguous().t()
    model["channels_last"] = pattern(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    model["scalar"] = pattern()
    model["empty"] = pattern(0, 3)
    model["complex"] = torch.zeros(2, dtype=torch.complex64)
    values = {
        "step": 2**40,
        "negative": -3,
        "rate": 0.25,
        "title": "naïve",
        "raw": b"\x00\xff",
        "flag": True,
        "betas": (0.5, None, "x"),
        "opaque": Path("data"),
    }
    dcp.save({"app": {"model": model, **values}}, checkpoint_id=out / "dcp_oddities", no_dist=True)


def write_opaque_types(out: Path) -> None:
    names = (
        "complex64",
        "float8_e8m0fnu",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
        "float4_e2m1fn_x2",
    )
    tensors = {name: pattern(3, 8, dtype=torch.uint8).view(getattr(torch, name)) for name in names}
    save_file(tensors | {"plain": pattern(2)}, out / "opaque.safetensors", {"format": "pt"})
    bits = pattern(3, 4, dtype=torch.bfloat16).view(torch.int16).numpy().view("V2")
    with h5py.File(out / "keras.h5", "w", libver=("v108", "v110")) as file:
        file.create_dataset("layers/dense/vars/0", data=bits).attrs["dtype"] = "bfloat16"
        file["unlabelled"] = bits
        file["complex"] = np.ones(2, np.complex64)


class Call:
    """Unpickling it makes a folder."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.mkdir, ("made",)


def write_torch_save(out: Path) -> None:
    weight = pattern(9, 13)
    module = nn.Sequential(nn.Module())
    module[0].weight = nn.Parameter(pattern(2))
    module[0].register_buffer("cache", pattern(2), persistent=False)
    state = {
        "state_dict": {
            "embed.weight": weight,
            "head.weight": nn.Parameter(weight),
            "slice": weight.flatten()[11:110].view(9, 11)[::5],
            "transposed": pattern(5, 7, dtype=torch.bfloat16).t().contiguous().t(),
            "expanded": pattern(11, dtype=torch.int64).expand(3, 11),
            "empty": pattern(0, 3),
        },
        "ema": {"model": {"embed.weight": weight + 20}},
        "optimizer": {"state": {0: {"exp_avg": pattern(4)}}, "param_groups": [{"params": [0]}]},
        "module": module,
        "history": ["start", pattern()],
        "epoch": 3,
        "args": argparse.Namespace(lr=0.25),
        "counts": defaultdict(int, a=2),
        "seed": 2**100,
        "call": Call(),
        "sparse": torch.eye(2).to_sparse(),
        "complex": torch.ones(2, dtype=torch.complex128),
    }
    torch.save(state, out / "torch.pt")
    del state["module"]  # the old format would embed its source code
    torch.save(state, out / "torch_old.pt", _use_new_zipfile_serialization=False)
    with h5py.File(out / "dcp_gathered.h5") as file:
        gathered = {name: torch.from_numpy(data[()]) for name, data in file["model"].items()}
    torch.save(gathered, out / "torch_gathered.pt")

    folder = out / "torch_folder"
    folder.mkdir(exist_ok=True)
    files = {f"model.{key}": f"pytorch_model-0000{n}-of-00002.bin" for n, key in enumerate("ab", 1)}
    for size, (key, name) in enumerate(files.items(), 3):
        torch.save({key: pattern(size)}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    with (
        zipfile.ZipFile(folder / files["model.a"]) as plain,
        zipfile.ZipFile(out / "torch_deflated.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))


class OwnMetadata:
    """A class of its own that also keeps the save plans, as Megatron-core has."""


def write_dcp_variants(out: Path) -> None:
    state = {"decoder.weight": pattern(3, 4)}
    dcp.save(state, checkpoint_id=out / "dcp_subclassed", no_dist=True)
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(state, is_coordinator=True)
    path, metadata = out / "dcp_subclassed/.metadata", OwnMetadata()
    vars(metadata).update(
        vars(pickle.loads(path.read_bytes())),
        storage_meta=None,
        all_local_plans=[planner.create_local_plan()],
    )
    path.write_bytes(pickle.dumps(metadata))
    writer = dcp.FileSystemWriter(
        out / "dcp_serialized", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(state, storage_writer=writer, no_dist=True)


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    """Seven rows and three elements, so that FSDP's shards are uneven."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(7)
        self.up = nn.Linear(7, 6, bias=False)
        self.down = nn.Linear(6, 7, bias=False)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x: torch.Tensor) -> Any:
        return self.down(self.up(self.norm(x)).relu()) * self.gain


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).contiguous()


def write_dcp_trained(rank: int, out: Path, store: str) -> None:
    """Two steps of FSDP2 + TP on 2x2, saved both ways, beside the gathered tensors."""
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = Block()
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.125, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(5, 7)).square().mean().backward()
        optimizer.step()
    weights: Any
    optim: Any
    weights, optim = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": optim, "step": 2}, checkpoint_id=out / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(out / "dcp_safetensors"), save_distributed=True)
    dcp.save(weights, storage_writer=writer)
    gathered = {f"model/{name}": whole(weight) for name, weight in weights.items()}
    for name, state in optim["state"].items():
        gathered |= {f"optim/{name}/{key}": whole(value) for key, value in state.items()}
    if rank == 0:
        with h5py.File(out / "dcp_gathered.h5", "w", libver=("v108", "v110")) as file:
            for name, tensor in gathered.items():
                file[name] = tensor.numpy()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    out.mkdir(exist_ok=True)
    for name in ("dcp", "dcp_oddities", "dcp_safetensors", "dcp_serialized", "dcp_subclassed"):
        shutil.rmtree(out / name, ignore_errors=True)
    write_safetensors(out)
    write_hdf5(out)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            write_dcp_trained, (out, f"{scratch}/store"), nprocs=4, start_method="fork"
        )
    write_dcp_oddities(out)
    write_dcp_variants(out)
    write_opaque_types(out)
    write_torch_save(out)


if __name__ == "__main__":
    main()
