"""Check that --exact is at least as close to an f64 gradient as the default mode.

    python exact_error.py TESSERA_LLAMA

With --beta1 0 and no clipping, AdamW's first moment after one step is the gradient.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from make_llama import write_llama
from torch_train import read_batch
from transformers import AutoModelForCausalLM

BATCH, SEQ = 8, 128
# In bf16 both modes have the error of the stored activations, which is noise around one level.
NOISE = {"f32": 1.0, "bf16": 1.01}


def error(folder: Path, flags: str, expected: dict[str, torch.Tensor]) -> float:
    saved = folder.parent / flags.replace(" ", "")
    words = f"--steps 1 --batch {BATCH} --seq {SEQ} --beta1 0 --clip 0 {flags}".split()
    files = ["--model", folder, "--data", folder / "tokens.bin", "--save", saved]
    subprocess.run([sys.argv[1], *words, *map(str, files)], check=True, stdout=subprocess.DEVNULL)
    with h5py.File(saved / "step-1" / "index.h5") as file:
        squares = [
            float((torch.from_numpy(file[f"optim/{name}/exp_avg"][:]) - grad).square().sum())
            for name, grad in expected.items()
        ]
    return float((sum(squares) / sum(grad.square().sum() for grad in expected.values())) ** 0.5)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        write_llama((256, 704, 2, 8, 4, 1000, False), folder, 0, 4000)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        batch = read_batch(
            np.fromfile(folder / "tokens.bin", "<u4").astype(np.int64), 0, BATCH, SEQ
        )
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        torch.autograd.backward(loss)
        expected = {name: weight.grad for name, weight in model.named_parameters()}
        worse = False
        for dtype, noise in NOISE.items():
            usual, exact = (
                error(folder, f"--dtype {dtype}{m}", expected) for m in ("", " --exact")
            )
            print(f"{dtype}: relative error {usual:.3e} by default, {exact:.3e} with --exact")
            worse |= exact > usual * noise
    return int(worse)


if __name__ == "__main__":
    sys.exit(main())
