"""Record the loss, logits and gradients of two small models for tests/nn/model.c.

    python record_layers.py

"gpt2" is transformers' GPT-2 on each document alone. "vit" has the other layers, in plain PyTorch.
"""

from pathlib import Path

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
    save_file(tensors, Path(__file__).parent / "fixtures" / "layers.safetensors")


if __name__ == "__main__":
    main()
