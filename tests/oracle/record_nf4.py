"""Record bitsandbytes' NF4 on a few matrices for tests/ext/nf4.c.

    python record_nf4.py

Rows of "even" are whole blocks, those of "odd" are not, and "q" and "k" are parts of one parameter.
"""

from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import save_file

SHAPES = {"even": (5, 192), "odd": (13, 27), "q": (8, 20), "k": (4, 20), "tiny": (1, 1)}


def main() -> None:
    torch.manual_seed(0)
    tensors = {}
    for name, shape in SHAPES.items():
        weight = torch.randn(shape) * torch.logspace(-6, 1, shape[0])[:, None]
        if name == "even":
            weight[2, :64] = 0
        codes, state = quantize_4bit(weight, blocksize=64, quant_type="nf4")
        tensors[name] = weight
        tensors[f"values.{name}"] = dequantize_4bit(codes, state).reshape(shape)
        if name == "even":
            tensors["bytes.even.codes"] = codes.reshape(shape[0], -1)
            tensors["bytes.even.scales"] = state.absmax.reshape(shape[0], -1)
    save_file(tensors, Path(__file__).parent / "fixtures" / "nf4.safetensors")


if __name__ == "__main__":
    main()
