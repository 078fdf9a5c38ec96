"""The rival on one GPU: a Llama as a careful PyTorch user writes it.

    python gpu_torch.py MODEL --batch 4 --seq 4096 --steps 15

MODEL is a folder with config.json; weights and tokens are random. Fused q|k|v and gate|up,
cuDNN attention, compiled blocks, a compiled head and loss, bf16 compute on f32 masters, fused
AdamW and clipping. Prints a JSON object for each step, with tessera-llama's keys.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1).to(x.dtype)


def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), 1e-5)


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, c: dict[str, Any]) -> None:
        super().__init__()
        width, ffn = c["hidden_size"], c["intermediate_size"]
        self.heads = [c["num_attention_heads"], *[c["num_key_value_heads"]] * 2]
        self.norm1, self.norm2 = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.qkv = nn.Linear(width, sum(self.heads) * width // self.heads[0], bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * ffn, bias=False)
        self.down = nn.Linear(ffn, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(norm(x, self.norm1)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, 2)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(norm(x, self.norm2)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


@torch.compile  # type: ignore[untyped-decorator, unused-ignore]
def head_loss(
    x: torch.Tensor, scale: torch.Tensor, head: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    return F.cross_entropy(F.linear(norm(x, scale), head).flatten(0, 1).float(), targets.flatten())


class Llama(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, c: dict[str, Any]) -> None:
        super().__init__()
        shape = c["vocab_size"], c["hidden_size"]
        self.table = nn.Parameter(torch.randn(shape) * 0.02)
        self.head = None if c["tie_word_embeddings"] else nn.Parameter(torch.randn(shape) * 0.02)
        self.blocks = nn.ModuleList(Block(c) for _ in range(c["num_hidden_layers"]))
        self.norm = nn.Parameter(torch.ones(shape[1]))

    def forward(self, ids: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x = F.embedding(ids[:, :-1], self.table).bfloat16()
        for block in self.blocks:
            x = block(x, cos, sin)
        return head_loss(x, self.norm, self.table if self.head is None else self.head, ids[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    for flag, default in {"batch": 8, "seq": 1024, "steps": 15}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()
    config = json.loads((args.model / "config.json").read_text())
    with torch.device("cuda"):
        model = Llama(config)
        half = config["hidden_size"] // config["num_attention_heads"] // 2
        angles = torch.outer(torch.arange(args.seq), 10000 ** (-torch.arange(half) / half))[:, None]
    cos, sin = angles.cos(), angles.sin()
    for block in model.blocks:
        block.compile()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), fused=True)
    for _ in range(args.steps):
        start = time.perf_counter()
        ids = torch.randint(config["vocab_size"], (args.batch, args.seq + 1), device="cuda")
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, cos, sin)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        record = {"loss": loss.item(), "device_bytes": torch.cuda.max_memory_allocated()}
        print(json.dumps(record | {"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
