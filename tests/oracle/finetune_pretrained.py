"""Fine-tune a pretrained Llama on real text with tessera-llama on 2 x 2 ranks and with PyTorch.

    python finetune_pretrained.py --build build

Downloads the model (270 MB by default), prints both trainers' steps, and fails unless the loss is
within 1e-4 and the gradient norm within 1e-3, relatively, at each.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

HERE = Path(__file__).parent
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


def run(*command: str | Path) -> list[str]:
    done = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=MPI_SETTINGS | dict(os.environ)
    )
    return done.stdout.splitlines()


def compare(ours: list[str], theirs: list[str]) -> bool:
    print("| step | loss | PyTorch | difference | norm | PyTorch | relative difference |")
    print("| --- " * 7 + "|")
    close = bool(ours)
    for a, b in zip(map(json.loads, ours), map(json.loads, theirs), strict=True):
        loss_gap = abs(a["loss"] - b["loss"])
        norm_gap = abs(a["grad_norm"] / b["grad_norm"] - 1)
        close &= loss_gap <= 1e-4 and norm_gap <= 1e-3
        print(
            f"| {a['step']} | {a['loss']:.6f} | {b['loss']:.6f} | {loss_gap:.1e} "
            f"| {a['grad_norm']:.5f} | {b['grad_norm']:.5f} | {norm_gap:.1e} |"
        )
    return close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--steps", default="10")
    args = parser.parse_args()
    model = args.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "merges.txt"])

    with tempfile.TemporaryDirectory() as scratch:
        tokens = Path(scratch) / "tokens.bin"
        tokenizer = HERE / "../../examples/llama/tokenize_text.py"
        run(sys.executable, tokenizer, "--model", model, "--out", tokens, args.text)
        flags = ["--model", model, "--data", str(tokens), "--steps", args.steps]
        flags += ["--batch", "4", "--seq", "64", "--lr", "1e-4"]
        trainer = args.build / "bin/tessera-llama"
        ours = run("mpirun", "-n", "4", trainer, *flags, "--dp", "2", "--tp", "2", "--json")
        theirs = run(sys.executable, HERE / "torch_train.py", *flags)
    if not compare(ours, theirs):
        sys.exit("tessera-llama does not follow PyTorch")


if __name__ == "__main__":
    main()
