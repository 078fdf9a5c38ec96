"""Time PyTorch Distributed Checkpoint on a Llama's weights and two Adam moments.

    torchrun --standalone --nproc-per-node 4 checkpoint_torch.py write PATH --tp 2
    torchrun --standalone --nproc-per-node 3 checkpoint_torch.py read PATH

The counterpart of bench_checkpoint, with the same actions and the same JSON. DCP syncs what it
saves. checkpoint.py runs it, with tests/oracle on the module path.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from make_llama import SHAPES, llama_config
from torch_train import parallelize
from transformers import LlamaForCausalLM


def training_state(name: str, tp: int) -> dict[str, Any]:
    with torch.device("meta"):
        model: Any = LlamaForCausalLM(llama_config(SHAPES[name]))
    parallelize(model, dist.get_world_size() // tp, tp, "cpu", torch.float32)
    model.to_empty(device="cpu")
    weights = model.state_dict()
    for weight in weights.values():
        weight.to_local().uniform_()
    return {
        "model": weights,
        "exp_avg": {key: w * 0.1 for key, w in weights.items()},
        "exp_avg_sq": {key: w * w for key, w in weights.items()},
    }


def clear(path: Path) -> None:
    """Every write goes to an empty folder, on a disk that has caught up."""
    if dist.get_rank() == 0:
        for file in [*path.glob("*.distcp"), *path.glob(".metadata")]:
            file.unlink()
        os.sync()


def timed(action: Callable[..., Any], state: dict[str, Any], path: Path, group: Any) -> float:
    """Seconds for which the training loop is held up."""
    dist.barrier(group=group)
    start = time.perf_counter()
    pending = action(state, checkpoint_id=path)
    dist.barrier(group=group)
    seconds = time.perf_counter() - start
    if action is dcp.async_save:
        pending.result()
    dist.barrier(group=group)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "read"))
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", choices=SHAPES, default="large")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    group = dist.new_group()  # a background save uses the default one
    state = training_state(args.model, args.tp)
    later = args.repeats
    steps: list[tuple[str, Callable[..., Any]]] = [("first_load", dcp.load)]
    steps += [("load", dcp.load)] * later
    if args.action == "write":
        steps = [("save", dcp.save)] * later
        steps += [("first_stall", dcp.async_save)] + [("stall", dcp.async_save)] * later
    figures: dict[str, list[float]] = {}
    for name, action in steps:
        if args.action == "write":
            clear(args.path)
        figures.setdefault(name, []).append(timed(action, state, args.path, group))
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
