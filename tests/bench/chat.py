"""Fine-tune SmolLM2-135M-Instruct on conversations, beside transformers and PEFT.

    python chat.py --build ../../build

Each side is one process with all the cores, in f32. Every step is on the same conversations: ours
packs them, and theirs pads them to the longest, as Trainer does. Padding counts as no tokens.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
from huggingface_hub import snapshot_download
from train import CORES, print_table

ROOT = Path(__file__).resolve().parents[2]
ANSWERS = (2, 3, 5, 6)  # in each conversation; the first and last fill a sample, as do the others
LR = 1e-4


def write_dataset(model: str, data: Path) -> list[int]:
    """Returns the conversations' lengths."""
    lines = (ROOT / "tests/python/pirate.jsonl").read_text().splitlines()
    pairs = (json.loads(line)["messages"] for line in lines)
    chats = [{"messages": [m for _ in range(count) for m in next(pairs)]} for count in ANSWERS]
    data.with_suffix(".json").write_text(json.dumps(chats))
    words = ["--model", model, "--out", str(data), str(data.with_suffix(".json"))]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "checkpoint/python")}
    subprocess.check_output([sys.executable, "-m", "tessera.prepare", *words], env=environment)
    with h5py.File(data) as file:
        edges = [*file["document_starts"][:].tolist(), len(file["tokens"])]
    return [end - start for start, end in zip(edges, edges[1:], strict=False)]


def train_peer(args: argparse.Namespace) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    with h5py.File(args.data) as file:
        ids, mask = (torch.tensor(file[name][:].astype(int)) for name in ("tokens", "loss_mask"))
        cuts = file["document_starts"][1:].tolist()
    columns = {
        "input_ids": (ids, 0),
        "attention_mask": (torch.ones_like(ids), 0),
        "labels": (ids.masked_fill(mask == 0, -100), -100),
    }
    batch = {
        name: pad_sequence(values.tensor_split(cuts), True, padding)
        for name, (values, padding) in columns.items()
    }
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    if args.lora:
        config = LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
        model = get_peft_model(model, config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(trained, LR, (0.9, 0.95), weight_decay=0.1, fused=True)
    for _ in range(args.steps):
        start = time.perf_counter()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        adamw.step()
        adamw.zero_grad()
        seconds = time.perf_counter() - start
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(json.dumps({"loss": loss.item(), "seconds": seconds, "peak_rss_mb": peak_mb}))


def measure(words: list[str]) -> tuple[float, float, int]:
    """The first loss, the median time of the later steps, and the peak memory."""
    threads = {"OMP_NUM_THREADS": str(CORES), "TESSERA_THREADS": str(CORES)}
    printed = subprocess.check_output(words, env=os.environ | threads)
    steps = [json.loads(line) for line in printed.splitlines()]
    seconds = statistics.median(step["seconds"] for step in steps[1:])
    return steps[0]["loss"], seconds, steps[-1]["peak_rss_mb"]


def compare(args: argparse.Namespace, data: Path) -> None:
    model = snapshot_download(args.model, allow_patterns=["*.json", "model.safetensors"])
    lengths = write_dataset(model, data)
    tokens, seq = sum(lengths), max(lengths[0] + lengths[3], lengths[1] + lengths[2])
    trainer = [str(args.build / "bin/tessera-llama"), "--json", "--pack", f"--lr={LR}"]
    trainer += [f"--seq={seq}", "--batch=2"]
    rows = []
    for name, lora in (("in full", []), ("LoRA, rank 16", ["--lora=16"])):
        common = [f"--model={model}", f"--data={data}", f"--steps={args.steps}", *lora]
        ours, theirs = measure(trainer + common), measure([sys.executable, __file__, *common])
        if abs(ours[0] - theirs[0]) > 1e-4:
            sys.exit(f"the sides do not compute the same: first losses {ours[0]}, {theirs[0]}")
        rates = [f"{tokens / side[1]:.0f}" for side in (ours, theirs)]
        rows.append([name, *rates, f"{theirs[1] / ours[1]:.1f}x", f"{ours[2]:,}", f"{theirs[2]:,}"])
    header = [f"{tokens} tokens a step", "Tessera, tokens/s", "transformers", "speed-up"]
    print_table([*header, "Tessera, MiB", "transformers"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--data", help=argparse.SUPPRESS)  # these two are for the peer's process
    parser.add_argument("--lora", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.data:
        return train_peer(args)
    with tempfile.TemporaryDirectory() as scratch:
        compare(args, Path(scratch, "data.h5"))


if __name__ == "__main__":
    main()
