"""Consolidate a sharded checkpoint into one file with Tessera and with PyTorch, turn about.

    python consolidate.py --build ../../build [--model bench] [--folder DIR]

DIR/tessera and DIR/dcp are the checkpoints that checkpoint.py leaves; missing ones are saved first.
Sources are in the page cache. Tessera's times are of the whole process, with checksums verified and
the result synced to disk, but for `--no-sync`. PyTorch's leave out its start-up, and it does not
sync. Figures are the median, with the least and the most, of all rounds. Prints a Markdown table.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from checkpoint import SIDES, command_line, run, spread

PYTORCH = """
import sys, time
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
start = time.perf_counter()
dcp_to_torch_save(*sys.argv[1:])
print(time.perf_counter() - start)
"""


def warm(folder: Path) -> None:
    for file in folder.iterdir():
        with file.open("rb", buffering=0) as opened:
            while opened.read(1 << 20):
                pass


def measure(command: list[str], source: Path, output: Path) -> tuple[float, float]:
    """Seconds, which the command may print itself, and peak MiB."""
    warm(source)
    os.sync()
    start = time.perf_counter()
    with subprocess.Popen([*command, source, output], stdout=subprocess.PIPE, text=True) as job:
        _, status, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - start
        printed = job.communicate()[0]
    if status != 0:
        sys.exit(f"{command[0]} failed on {source}")
    output.unlink()
    return float(printed or seconds), usage.ru_maxrss / 1024


def compare(args: argparse.Namespace) -> None:
    convert = [str(args.build / "bin" / "tessera"), "convert", "--quiet"]
    rows = {
        "PyTorch `dcp_to_torch_save`": ([sys.executable, "-c", PYTORCH], "dcp", "out.pt"),
        "Tessera, sharded to full": ([*convert, "--to=full"], "tessera", "out.h5"),
        "Tessera, sharded to full, `--no-sync`": (
            [*convert, "--to=full", "--no-sync"],
            "tessera",
            "out.h5",
        ),
        "Tessera, sharded to safetensors": (
            [*convert, "--to=safetensors"],
            "tessera",
            "out.safetensors",
        ),
        "Tessera, DCP to full": ([*convert, "--to=full"], "dcp", "out.h5"),
    }
    results: dict[str, list[tuple[float, float]]] = {label: [] for label in rows}
    for _ in range(args.rounds):
        for label, (command, source, output) in rows.items():
            print(label, file=sys.stderr)
            results[label].append(measure(command, args.folder / source, args.folder / output))

    gib = sum(file.stat().st_size for file in (args.folder / "dcp").iterdir()) / 2**30
    print(f"Consolidating {gib:.2f} GiB, saved on 2x2\n")
    print("| | s | times faster | peak MiB |\n| --- | --- | --- | --- |")
    baseline = None
    for label, figures in results.items():
        seconds = [figure[0] for figure in figures]
        baseline = baseline or statistics.median(seconds)
        ratio = baseline / statistics.median(seconds)
        peak = max(figure[1] for figure in figures)
        print(f"| {label} | {spread(seconds)} | {ratio:.1f} | {peak:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--model", default="large", help="a shape of make_llama.py")
    parser.add_argument("--folder", type=Path, help="default: a temporary one in the build folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save-only", action="store_true", help="make the checkpoints and stop")
    args = parser.parse_args(namespace=argparse.Namespace(repeats=1))
    with tempfile.TemporaryDirectory(dir=args.build) as temporary:
        args.folder = args.folder or Path(temporary)
        missing = [side for side in SIDES if not (args.folder / side).exists()]
        if args.save_only:
            for side in missing:
                run(command_line(side, "write", "2x2", args))
            return
        # Saving imports PyTorch, and a child's peak memory counts from that of its parent.
        if missing:
            again = [sys.executable, *sys.argv, "--folder", args.folder, "--save-only"]
            subprocess.run(again, check=True)
        compare(args)


if __name__ == "__main__":
    main()
