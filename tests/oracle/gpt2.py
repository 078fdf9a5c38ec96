"""Compare gpt2_2d on the real GPT-2 with transformers, on 2x2, on 1x3 and across a resume.

    python gpt2.py GPT2_2D MPIEXEC

Downloads openai-community/gpt2, and skips (exit 77) where that fails.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, BATCH, LENGTH, TOLERANCE = 10, 4, 64, 1e-4
TEXT = Path(__file__).resolve().parents[2] / "docs" / "fsdp.md"


def reference(folder: str, ids: torch.Tensor) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(folder).eval()  # no dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, weight_decay=0.01, fused=True)
    losses = []
    for step in range(STEPS):
        tokens = ids[step * BATCH * LENGTH :][: BATCH * LENGTH + 1]
        logits = model(tokens[:-1].view(BATCH, LENGTH)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:])
        torch.autograd.backward(loss)
        # In f32, PyTorch's norm of so many elements loses digits.
        norm = sum(p.grad.double().square().sum() for p in model.parameters()) ** 0.5
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm.float())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def ours(dp: int, tp: int, steps: int, folder: str, scratch: Path) -> list[float]:
    program, mpiexec = sys.argv[1:]
    words = [mpiexec, "-n", dp * tp, program, tp, steps, folder, scratch / "ids", scratch / "saved"]
    output = subprocess.check_output([str(word) for word in words], text=True)
    return [float(line.split()[-1]) for line in output.splitlines()]


def main() -> int:
    try:
        wanted = ["model.safetensors", "config.json", "tokenizer.json"]
        folder = snapshot_download("openai-community/gpt2", allow_patterns=wanted)
    except OSError as error:
        print(f"skipped: {error}")
        return 77
    ids = 4 * AutoTokenizer.from_pretrained(folder)(TEXT.read_text(), verbose=False)["input_ids"]
    expected = np.array(reference(folder, torch.tensor(ids)))
    runs = {
        "2x2": [(2, 2, STEPS)],
        "1x3": [(1, 3, STEPS)],
        "1x2, resumed on 3x1": [(1, 2, 4), (3, 1, STEPS)],
    }
    gaps = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        np.array(ids, "<u4").tofile(scratch / "ids")
        for title, legs in runs.items():
            losses = [loss for leg in legs for loss in ours(*leg, folder, scratch)]
            shutil.rmtree(scratch / "saved")
            gaps.append(np.abs(expected - losses).max())
            print(f"{title}: loss {losses[0]:.4f} to {losses[-1]:.4f}, largest gap {gaps[-1]:.1e}")
    return int(not all(gap < TOLERANCE for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
