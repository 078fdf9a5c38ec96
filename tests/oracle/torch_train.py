"""Train a Hugging Face Llama with PyTorch FSDP2 + TP: the reference for loss and speed.

    python torch_train.py --model DIR --data DIR/tokens.bin --steps 20
    torchrun --standalone --nproc-per-node 4 torch_train.py ... --dp 2 --tp 2

Sample i is tokens [i*seq, (i+1)*seq]; step s (from 1) takes samples
[(s-1)*batch, s*batch), modulo the number of whole samples. AdamW(0.9, 0.95,
eps 1e-8), decay on matrices only, gradients clipped by their global norm
(--clip 0: never). With --optimizer muon, Muon takes the blocks' matrices. The
rate is constant unless --warmup or --decay-steps is given. One JSON line a step.
"""

import argparse
import json
import math
import os
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def parallelize(model: Any, dp: int, tp: int, device: str, dtype: torch.dtype) -> Any:
    """Apply TP and FSDP2 to `model`, and return the mesh."""
    mesh = dist.init_device_mesh(device, (dp, tp), mesh_dim_names=("dp", "tp"))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    for layer in model.model.layers:
        if tp > 1:
            plan = {f"{name}_proj": ColwiseParallel() for name in columns}
            plan |= {f"{n}_proj": RowwiseParallel() for n in ("self_attn.o", "mlp.down")}
            parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    return mesh


def clip(params: Sequence[Any], limit: float) -> float:
    """clip_grad_norm_ for gradients that live on different meshes."""
    by_mesh: dict[Any, list[torch.Tensor]] = {}
    for p in params:
        by_mesh.setdefault(getattr(p.grad, "device_mesh", None), []).append(p.grad)
    norms = [torch.nn.utils.get_total_norm(grads) for grads in by_mesh.values()]
    norms = [n.full_tensor() if isinstance(n, DTensor) else n for n in norms]
    norm = float(torch.stack(norms).norm())
    if 0 < limit < norm:
        local = [p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in params]
        torch._foreach_mul_(local, limit / (norm + 1e-6))
    return norm


def make_optimizer(params: Sequence[Any], lr: float, weight_decay: float) -> torch.optim.AdamW:
    """AdamW with decay on matrices only, and a group for each mesh."""
    groups: dict[tuple[Any, bool], list[Any]] = {}
    for p in params:
        groups.setdefault((getattr(p, "device_mesh", None), p.ndim > 1), []).append(p)
    return torch.optim.AdamW(
        [
            {"params": members, "weight_decay": weight_decay * decays}
            for (_, decays), members in groups.items()
        ],
        lr=lr,
        betas=(0.9, 0.95),
        fused=True,
    )


def file_matrices(name: str, p: Any) -> list[Any]:
    """The matrices that a file holds of a parameter: of stacked experts, views of each."""
    if p.ndim == 2:
        return [p]
    p.grad = torch.zeros_like(p)
    count = len(p) * (2 if "gate_up" in name else 1)
    values, grads = (t.view(count, -1, p.shape[-1]).unbind() for t in (p.detach(), p.grad))
    for value, grad in zip(values, grads, strict=True):
        value.grad = grad
    return list(values)


def make_optimizers(model: Any, args: argparse.Namespace) -> list[torch.optim.Optimizer]:
    matrices: list[Any] = []
    rest: list[Any] = []
    for name, p in model.named_parameters():
        if not p.requires_grad:
            continue
        if args.optimizer == "muon" and ".layers." in name and p.ndim > 1:
            matrices += file_matrices(name, p)
        else:
            rest.append(p)
    made: list[torch.optim.Optimizer] = []
    if rest:
        made.append(make_optimizer(rest, args.lr, args.weight_decay))
    if matrices:
        made.append(
            torch.optim.Muon(matrices, args.lr, args.weight_decay, adjust_lr_fn="match_rms_adamw")
        )
    return made


def learning_rate(step: int, lr: float, warmup: int, decay_steps: int, min_lr: float) -> float:
    """Linear up to step `warmup`, then half a cosine down to `min_lr` at step `decay_steps`."""
    if step <= warmup:
        return lr * step / warmup
    if not decay_steps:
        return lr
    progress = min(1.0, (step - warmup) / (decay_steps - warmup))
    return min_lr + (lr - min_lr) * (1 + math.cos(math.pi * progress)) / 2


def read_batch(tokens: Any, first: int, count: int, seq: int) -> torch.Tensor:
    """Samples [first, first + count), each with the token that follows it."""
    samples = (len(tokens) - 1) // seq
    indices = np.arange(first, first + count) % samples
    return torch.from_numpy(np.stack([tokens[i * seq : (i + 1) * seq + 1] for i in indices]))


def routing(model: Any, logits: Sequence[Any], args: argparse.Namespace) -> tuple[Any, float]:
    """The balancing loss and the imbalance, from each layer's router logits."""
    config = model.config
    experts, top_k = config.num_experts, config.num_experts_per_tok
    weight = config.router_aux_loss_coef * config.output_router_logits
    balancing = sys.modules[type(model).__module__].load_balancing_loss_func
    micro_batches = zip(*(layer.chunk(args.accumulate) for layer in logits), strict=True)
    loss = sum(balancing(layers, experts, top_k) for layers in micro_batches) / args.accumulate
    loads = [layer.topk(top_k).indices.flatten().bincount() for layer in logits]
    imbalance = max(float(load.max() * experts / load.sum()) for load in loads)
    return loss * (weight if args.balance is None else args.balance), imbalance


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    counts = {"dp": 1, "tp": 1, "steps": 20, "batch": 4, "seq": 256, "warmup": 0, "decay-steps": 0}
    for flag, count in counts.items():
        parser.add_argument(f"--{flag}", type=int, default=count)
    for flag, value in {"lr": 1e-3, "min-lr": 0.0, "weight-decay": 0.1, "clip": 1.0}.items():
        parser.add_argument(f"--{flag}", type=float, default=value)
    parser.add_argument("--val-data", help="report the loss on its first batches at every step")
    parser.add_argument("--val-batches", type=int, default=8)
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--optimizer", choices=("adamw", "muon"), default="adamw")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--balance", type=float, help="the weight of the routers' balancing loss")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches of that loss")
    parser.add_argument("--freeze", help="modules, with commas between them")
    parser.add_argument("--adapter", help="train only this PEFT folder's adapters")
    for flag in ("lora", "lora-alpha", "lora-targets"):
        parser.add_argument(f"--{flag}", help="passed over: the folder says")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args(argv)
    if args.batch % args.dp:
        parser.error("--batch must divide by --dp; use one process as the reference instead")
    return args


def train(args: argparse.Namespace) -> Iterator[dict[str, float]]:
    """Yield one record a step. Under torchrun, the process group must exist."""
    dtype = DTYPES[args.dtype]
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, experts_implementation="eager"
    )
    model.to(args.device).train()
    model.config.use_cache = False
    for name, weight in model.named_parameters():
        if args.freeze and any(f".{part}." in f".{name}." for part in args.freeze.split(",")):
            weight.requires_grad = False
    if args.adapter:
        from peft import PeftModel  # noqa: PLC0415 (only this needs it)

        PeftModel.from_pretrained(model, args.adapter, is_trainable=True)
    if args.compile:
        for layer in model.model.layers:
            layer.compile()
    mesh = None
    if dist.is_initialized():
        mesh = parallelize(model, args.dp, args.tp, args.device, dtype)
    local_batch = args.batch // args.dp
    local_first = local_batch * (0 if mesh is None else mesh.get_local_rank("dp"))

    sparse = {"output_router_logits": True} if hasattr(model.config, "num_experts") else {}
    loads: dict[str, float] = {}

    def local_loss(tokens: Any, index: int) -> torch.Tensor:
        first = index * args.batch + local_first
        batch = read_batch(tokens, first, local_batch, args.seq).to(args.device)
        with torch.autocast(args.device, dtype, enabled=mesh is None and args.dtype != "f32"):
            output = model(batch[:, :-1], **sparse)
        loss = torch.nn.functional.cross_entropy(
            output.logits.flatten(0, 1).float(), batch[:, 1:].flatten()
        )
        if sparse and torch.is_grad_enabled():
            balancing, loads["imbalance"] = routing(model, output.router_logits, args)
            loss = loss + balancing
        return loss

    def global_mean(loss: torch.Tensor) -> float:
        if mesh is not None:
            dist.all_reduce(loss, group=mesh.get_group("dp"))
        return float(loss.item() / args.dp)

    params = [p for p in model.parameters() if p.requires_grad]
    optimizers = make_optimizers(model, args)
    tokens = np.fromfile(args.data, "<u4").astype(np.int64)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        loss = local_loss(tokens, step - 1)
        loss.backward()
        norm = clip(params, args.clip)
        rate = learning_rate(step, args.lr, args.warmup, args.decay_steps, args.min_lr)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad(set_to_none=args.optimizer != "muon")  # views keep theirs
        record = {
            "step": step,
            "loss": global_mean(loss.detach()),
            "grad_norm": norm,
            "seconds": time.perf_counter() - start,
            "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        } | loads
        if args.val_data:
            held_out = np.fromfile(args.val_data, "<u4").astype(np.int64)
            with torch.no_grad():
                losses = [local_loss(held_out, i) for i in range(args.val_batches)]
            record["val_loss"] = global_mean(torch.stack(losses).mean())
        yield record


def main() -> None:
    args = parse_args()
    sharded = "RANK" in os.environ
    if sharded:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    for record in train(args):
        if not sharded or dist.get_rank() == 0:
            print(json.dumps(record), flush=True)
    if sharded:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
