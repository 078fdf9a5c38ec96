"""Write a randomly initialised Hugging Face Llama folder and a token file for it.

    python make_llama.py bench OUT      # OUT/config.json, model.safetensors, tokens.bin

tokens.bin is raw little-endian uint32 ids, drawn from a noisy Markov chain so
that the loss can fall.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

# hidden, intermediate, layers, heads, kv heads, vocabulary, tied embeddings
Shape = tuple[int, int, int, int, int, int, bool]
SHAPES: dict[str, Shape] = {
    "tiny": (64, 176, 2, 4, 2, 256, False),
    "uneven": (72, 101, 3, 6, 2, 211, True),
    "bench": (512, 1408, 8, 8, 4, 8192, False),
    "large": (1024, 2816, 20, 16, 4, 32000, False),
}


def llama_config(shape: Shape, **overrides: Any) -> Any:
    hidden, ffn, layers, heads, kv_heads, vocab, tied = shape
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        tie_word_embeddings=tied,
        max_position_embeddings=4096,
        # Large enough that attention is not uniform, so a wrong RoPE or mask shows in the loss.
        initializer_range=hidden**-0.5,
        **overrides,
    )


def write_llama(
    shape: Shape,
    out: Path,
    seed: int,
    tokens: int = 1 << 18,
    dtype: torch.dtype = torch.float32,
    **overrides: Any,
) -> None:
    """Write the folder, with weights stored as `dtype`. `overrides` go to LlamaConfig."""
    torch.manual_seed(seed)
    config = llama_config(shape, **overrides)
    model = LlamaForCausalLM(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, mean=1.0, std=0.1)
    model.to(dtype).save_pretrained(out)
    write_tokens(out, config.vocab_size, seed, tokens)


def write_tokens(out: Path, vocabulary: int, seed: int, tokens: int) -> None:
    rng = np.random.default_rng(seed)
    successor = rng.permutation(vocabulary)
    ids = rng.integers(vocabulary, size=tokens)
    for i in np.flatnonzero(rng.random(tokens) < 0.8):
        ids[i] = successor[ids[i - 1]]
    ids.astype("<u4").tofile(out / "tokens.bin")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_llama(SHAPES[args.shape], args.out, args.seed)
