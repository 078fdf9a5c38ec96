"""Save and load a Llama with Adam moments with Tessera and with PyTorch DCP, turn about.

    python checkpoint.py --build ../../build [--model bench] [--folder DIR]

Each side saves on 2x2 into an empty folder, durably, and loads on 2x2 and on 3x1. Tessera's
checksums are on. A cold load follows dropping the files from the page cache. Figures are the
median, with the least and the most, of all rounds. With --folder the last checkpoints stay, as
DIR/tessera and DIR/dcp. Prints Markdown tables.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
ORACLE = HERE.parent / "oracle"
SIDES = ("dcp", "tessera")

Figures = defaultdict[str, list[float]]


def run(command: list[str]) -> dict[str, list[float]]:
    environment = os.environ | {"PYTHONPATH": str(ORACLE), "OMP_NUM_THREADS": "1"}
    job = subprocess.run(command, env=environment, text=True, capture_output=True, check=False)
    if job.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{job.stderr[-4000:]}")
    figures: dict[str, list[float]] = json.loads(job.stdout.splitlines()[-1])
    return figures


def shape_flags(model: str) -> list[str]:
    sys.path.insert(0, str(ORACLE))
    from make_llama import SHAPES

    if model not in SHAPES:
        sys.exit(f"--model is one of {', '.join(SHAPES)}")
    hidden, ffn, layers, heads, kv_heads, vocabulary, _ = SHAPES[model]
    sizes = {"hidden": hidden, "ffn": ffn, "layers": layers, "vocabulary": vocabulary}
    sizes["kv-rows"] = hidden // heads * kv_heads
    return [word for flag, size in sizes.items() for word in (f"--{flag}", str(size))]


def command_line(side: str, action: str, mesh: str, args: argparse.Namespace) -> list[str]:
    dp, tp = (int(size) for size in mesh.split("x"))
    words = [action, str(args.folder / side), "--tp", str(tp), "--repeats", str(args.repeats)]
    if side == "tessera":
        program = args.build / "tests" / "bin" / "bench_checkpoint"
        return ["mpirun", "-n", str(dp * tp), str(program), *words, *shape_flags(args.model)]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(dp * tp)]
    script = [str(HERE / "checkpoint_torch.py"), *words, "--model", args.model]
    return [sys.executable, *launcher, *script]


def drop_from_cache(folder: Path) -> None:
    for file in folder.iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(args: argparse.Namespace) -> dict[str, Figures]:
    results: dict[str, Figures] = {side: defaultdict(list) for side in SIDES}
    planner = args.build / "tests" / "bin" / "bench_checkpoint_plan"
    for _ in range(args.rounds):
        for action, mesh in (("write", "2x2"), ("read", "2x2"), ("read", "3x1")):
            for side in SIDES:
                print(f"{action} {mesh}: {side}", file=sys.stderr)
                if action == "read":
                    drop_from_cache(args.folder / side)
                for name, values in run(command_line(side, action, mesh, args)).items():
                    results[side][f"{name} {mesh}"] += values
        for name, values in run([str(planner), str(args.folder / "plan")]).items():
            results["tessera"][name] += values
    return results


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def report(results: dict[str, Figures], model: str) -> None:
    dcp, ours = results["dcp"], results["tessera"]
    gib = ours["bytes 2x2"][0] / 2**30
    print(f"Checkpoints of `{model}` with Adam moments, {gib:.2f} GiB, saved on 2x2\n")
    print("| | PyTorch DCP, s | Tessera, s | times faster |\n| --- | --- | --- | --- |")
    rows = {
        "save 2x2": "durable save",
        "stall 2x2": "training held up by a background save",
        "first_stall 2x2": "the same, the first time",
        "load 2x2": "load on 2x2, warm cache",
        "load 3x1": "load on 3x1, warm cache",
        "first_load 2x2": "load on 2x2, cold cache",
        "first_load 3x1": "load on 3x1, cold cache",
    }
    for key, label in rows.items():
        ratio = statistics.median(dcp[key]) / statistics.median(ours[key])
        print(f"| {label} | {spread(dcp[key])} | {spread(ours[key])} | {ratio:.1f} |")
    ratio = statistics.median(ours["save 2x2"]) / statistics.median(ours["raw 2x2"])
    print(f"\nA raw direct write of the same bytes took {spread(ours['raw 2x2'])} s;", end=" ")
    print(f"Tessera's save took {ratio:.2f} times that.\n")

    ranks, tensors, boxes = (int(ours[name][0]) for name in ("ranks", "tensors", "boxes"))
    print(f"| Llama 3 70B on {ranks:,} simulated ranks: {tensors:,} tensors, {boxes:,} boxes | |")
    print("| --- | --- |")
    print(f"| planning a save and writing its index, s | {spread(ours['plan_save'])} |")
    print(f"| one rank planning its load on another mesh, s | {spread(ours['plan_load'])} |")
    print(f"| size of the index, KiB | {ours['index_bytes'][0] / 1024:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--model", default="large", help="a shape of make_llama.py")
    parser.add_argument("--folder", type=Path, help="default: a temporary one in the build folder")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2, help="of each action in a round")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.build) as temporary:
        args.folder = args.folder or Path(temporary)
        report(measure(args), args.model)


if __name__ == "__main__":
    main()
