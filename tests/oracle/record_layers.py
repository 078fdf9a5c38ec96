"""Record the loss, logits and gradients of three small models for tests/nn/model.c.

    python record_layers.py

"gpt2" is transformers' GPT-2 on each document alone. "vit" has the other layers, and "moe"
the experts, in plain PyTorch.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

SAMPLES, LENGTH, WIDTH, HEADS, HIDDEN, CLASSES, PATCH = 3, 7, 15, 3, 13, 11, 9
DOCUMENT_STARTS = [0, 3, 7, 14, 15, 19, SAMPLES * LENGTH]


class Vit(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.patch, self.position = nn.Linear(PATCH, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.block = nn.ModuleDict(
            {
                "norm1": nn.LayerNorm(WIDTH),
                "qkv": nn.Linear(WIDTH, 3 * WIDTH),
                "proj": nn.Linear(WIDTH, WIDTH),
                "fc1": nn.Linear(WIDTH, HIDDEN),
                "fc2": nn.Linear(HIDDEN, WIDTH),
                "norm2": nn.LayerNorm(WIDTH),
                "adapter": nn.ParameterDict(
                    {"down": torch.empty(4, WIDTH), "up": torch.empty(WIDTH, 4)}
                ),
            }
        )
        self.neck = nn.ModuleDict(
            {
                "column": nn.Linear(WIDTH, 5),
                "row": nn.Linear(5, 6),
                "norm": nn.LayerNorm(6, bias=False),
            }
        )
        self.head = nn.Linear(6, CLASSES)

    def forward(self, patches: Tensor) -> Tensor:
        b, neck = self.block, self.neck
        x = self.patch(patches) + self.position.weight
        q, k, v = b["qkv"](b["norm1"](x)).view(SAMPLES, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + b["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x = x + 0.5 * b["norm2"](b["fc2"](F.gelu(b["fc1"](x))))
        x = x + x @ b["adapter"].get_parameter("down").T @ b["adapter"].get_parameter("up").T
        logits: Tensor = self.head(neck["norm"](neck["row"](neck["column"](x))))
        return logits


class Moe(nn.Module):  # type: ignore[misc, unused-ignore]
    """In "a" all tokens take expert 1. In "b" none takes expert 3, and all a shared one."""

    def __init__(self) -> None:
        super().__init__()

        def mlp(up: tuple[int, int], down: tuple[int, int]) -> nn.Module:
            return nn.ModuleDict({"up": nn.Linear(*up, False), "down": nn.Linear(*down, False)})

        def block(experts: list[nn.Module]) -> nn.ModuleDict:
            router = nn.Linear(WIDTH, len(experts), bias=False)
            return nn.ModuleDict({"router": router, "experts": nn.ModuleList(experts)})

        self.patch, self.head = nn.Linear(PATCH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.a: Any = block([mlp((HIDDEN, WIDTH), (WIDTH, HIDDEN)) for _ in range(3)])
        self.b: Any = block([mlp((WIDTH, 2 * 3), (3, WIDTH)) for _ in range(5)])
        self.b.update({"norm1": nn.LayerNorm(WIDTH), "norm2": nn.LayerNorm(WIDTH)})
        self.b["shared"] = mlp((WIDTH, 2 * 6), (6, WIDTH))

    def skew(self) -> None:
        """Steers the routers by a large first feature, which the logits hardly see."""
        self.patch.bias.data[0] = 8
        self.head.weight.data[:, 0] /= 8
        self.a.router.weight.data *= 0.2
        self.a.router.weight.data[1, 0] = 0.4
        self.b.router.weight.data[:, 0] = torch.tensor([0, 0, 0, -3, 0])

    def forward(self, patches: Tensor) -> Tensor:
        def gated(expert: Any, x: Tensor) -> Tensor:
            gate, up = expert.up(x).chunk(2, -1)
            return F.linear(F.silu(gate) * up, expert.down.weight)

        a, b, x = self.a, self.b, self.patch(patches)
        weight, chosen = a.router(x).softmax(-1).topk(1)
        assert (chosen == 1).all()
        every = torch.stack([F.gelu(x @ e.up.weight) @ e.down.weight for e in a.experts], -1)
        x = x + 0.5 * weight * every[..., 1]

        h = b.norm1(x)
        logits, chosen = b.router(h).topk(2)
        assert chosen.unique().tolist() == [0, 1, 2, 4]
        every = torch.stack([gated(e, h) for e in b.experts], -1)
        mixed = every.take_along_dim(chosen[..., None, :], -1) @ logits.softmax(-1)[..., None]
        result: Tensor = self.head(x + b.norm2(mixed[..., 0] + gated(b.shared, h)))
        return result


def randomised(model: nn.Module) -> nn.Module:
    for name, weight in model.named_parameters():
        scales = weight.ndim == 1 and name.endswith("weight")
        nn.init.normal_(weight, mean=float(scales), std=0.3)
    return model.double().eval()


def results(name: str, model: nn.Module, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    loss = F.cross_entropy(logits.flatten(0, -2), targets)
    torch.autograd.backward(loss)
    found = {"loss": loss[None], "logits": logits.view(SAMPLES, LENGTH, -1)[:, 2]}
    for key, weight in model.named_parameters():
        assert weight.grad is not None
        key = key.removeprefix("transformer.")
        found |= {key: weight, f"grad.{key}": weight.grad}
    found = {key: value.detach().float().contiguous() for key, value in found.items()}
    return {f"{name}.{key}": value for key, value in (found | {"targets": targets.int()}).items()}


def main() -> None:
    torch.manual_seed(0)
    ids, targets = torch.randint(CLASSES, (2, SAMPLES * LENGTH))
    config = GPT2Config(
        vocab_size=CLASSES, n_positions=8, n_embd=WIDTH, n_layer=1, n_head=HEADS, n_inner=HIDDEN
    )
    gpt2 = randomised(GPT2LMHeadModel(config))
    spans = zip(DOCUMENT_STARTS, DOCUMENT_STARTS[1:], strict=False)
    logits = torch.cat([gpt2(ids[None, a:b]).logits[0] for a, b in spans])
    tensors = results("gpt2", gpt2, logits, targets) | {"gpt2.ids": ids.int()}

    vit, patches = randomised(Vit()), torch.randn(SAMPLES, LENGTH, PATCH)
    targets = targets.where(torch.arange(SAMPLES * LENGTH) % LENGTH == 0, -100)
    tensors |= results("vit", vit, vit(patches.double()), targets) | {"vit.patches": patches}

    moe, patches = Moe(), torch.randn(SAMPLES, LENGTH, PATCH)
    randomised(moe)
    moe.skew()
    targets = torch.randint(CLASSES, (SAMPLES * LENGTH,))
    tensors |= results("moe", moe, moe(patches.double()), targets) | {"moe.patches": patches}
    save_file(tensors, Path(__file__).parent / "fixtures" / "layers.safetensors")


if __name__ == "__main__":
    main()
