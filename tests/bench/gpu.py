"""A training step on one GPU, against compiled PyTorch in bf16.

    python gpu.py TESSERA_LLAMA 291M|1B|3B [--dtype fp8] [--odd] [--alone] [--profiler LIBRARY]

Weights are random, and Tessera's tokens follow Zipf's law. A time is the median of 10 steps after
5. The last line of the output sums it up.
"""

import argparse
import array
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

STEPS, WARM_STEPS = 15, 5
# Dense bf16 TFLOP/s, by part of the name in the driver.
PEAKS = {"H100 80GB HBM3": 989, "H200": 989, "A100": 312}


class Shape(NamedTuple):
    width: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool
    batch: int
    seq: int

    def flops(self) -> float:
        """Of a step, without the scores that the causal mask hides."""
        qkv_and_output = 2 * self.width + 2 * self.kv_heads * self.width // self.heads
        layer = qkv_and_output + 3 * self.ffn + self.seq
        return 6 * self.batch * self.seq * self.width * (self.layers * layer + self.vocabulary)


SHAPES = {
    "tiny": Shape(64, 176, 2, 4, 2, 256, False, 2, 32),
    "291M": Shape(1024, 2816, 20, 16, 4, 32000, False, 8, 1024),
    "1B": Shape(2048, 8192, 16, 32, 8, 128256, True, 4, 4096),
    "3B": Shape(3072, 8192, 28, 24, 8, 128256, True, 2, 4096),
}
Steps = list[dict[str, Any]]


def write_model(shape: Shape, folder: Path) -> None:
    config = {
        "model_type": "llama",
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": shape.seq,
    }
    (folder / "config.json").write_text(json.dumps(config))
    draw = random.Random(0).random
    ids = (int(shape.vocabulary ** draw()) - 1 for _ in range(STEPS * shape.batch * shape.seq + 1))
    (folder / "tokens.bin").write_bytes(array.array("I", ids).tobytes())


def run(command: list[Any], shape: Shape, steps: int = STEPS, **variables: str) -> Steps:
    sizes = ["--batch", shape.batch, "--seq", shape.seq, "--steps", steps]
    words = [str(word) for word in command + sizes]
    output = subprocess.check_output(words, env=os.environ | variables, text=True)
    return [json.loads(line) for line in output.splitlines()]


def seconds(steps: Steps) -> float:
    return float(statistics.median(step["seconds"] for step in steps[WARM_STEPS:]))


def peak_flops(device: str) -> float | None:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    name = subprocess.check_output(query, text=True) if device == "cuda" else ""
    return next((1e12 * peak for part, peak in PEAKS.items() if part in name), None)


def describe(name: str, steps: Steps, shape: Shape, peak: float | None) -> str:
    rate = shape.flops() / seconds(steps)
    usage = f"MFU {rate / peak:.1%}" if peak else f"{rate / 1e12:.3g} TFLOP/s"
    memory = max(step["device_bytes"] for step in steps) / 2**30
    text = f"{name} {1e3 * seconds(steps):.1f} ms, {usage}, {memory:.1f} GiB"
    print(text)
    return text


def compare(args: argparse.Namespace, trainer: list[Any], folder: Path) -> str:
    shape, peak = SHAPES[args.shape], peak_flops(args.device)
    write_model(shape, folder)
    runs = {"default": run(trainer, shape), "fast": run([*trainer, "--fast-attention"], shape)}
    profiler = {"CUDA_INJECTION64_PATH": args.profiler} if args.profiler else {}
    for first, again in zip(runs["default"], run(trainer, shape, 4, **profiler), strict=False):
        if first["loss"] is None or any(first[key] != again[key] for key in ("loss", "grad_norm")):
            sys.exit(f"error: the run does not repeat bit for bit: {first} and then {again}")
    notes = [describe(name, steps, shape, peak) for name, steps in runs.items()]
    if not args.alone:
        rival = run([sys.executable, Path(__file__).with_name("gpu_torch.py"), folder], shape)
        ratios = " and ".join(f"{seconds(rival) / seconds(steps):.2f}" for steps in runs.values())
        notes += [describe("PyTorch", rival, shape, peak), f"{ratios} times its speed"]
    return "; ".join(notes)


def odd_sizes(trainer: list[Any], folder: Path, even: Shape) -> str:
    times = {}
    for name, shape in {
        "even": even,
        "vocabulary": even._replace(vocabulary=even.vocabulary + 1),
        "MLP width": even._replace(ffn=even.ffn - 1),
    }.items():
        write_model(shape, folder)
        times[name] = seconds(run(trainer, shape))
    base = times.pop("even")
    costs = (f"an odd {name} costs {time / base - 1:.1%}" for name, time in times.items())
    return f"on {1e3 * base:.1f} ms, {' and '.join(costs)} (goal: 5%)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--dtype", choices=("bf16", "fp8"), default="bf16")
    parser.add_argument("--odd", action="store_true", help="compare with odd sizes instead")
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    parser.add_argument("--profiler", help="the library that prints a step's time by kernel")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trainer = [args.program, "--model", folder, "--data", folder / "tokens.bin", "--json"]
        trainer += ["--device", args.device, "--dtype", args.dtype]
        if args.odd:
            print(odd_sizes(trainer, folder, SHAPES[args.shape]))
        else:
            print(compare(args, trainer, folder))


if __name__ == "__main__":
    main()
