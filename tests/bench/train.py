"""Train one model with Tessera and with PyTorch FSDP2 + TP, turn about, and compare.

    python train.py --build ../../build [--meshes 2x1 --dtypes bf16] [--chart chart.svg]

Both sides get the same ranks and the same threads for each. A step time is the median, with
the least and the most, of all rounds' steps after the first `--warm` of each run. PyTorch's is
that of the faster of eager and compiled. Prints Markdown tables.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

ORACLE = Path(__file__).resolve().parents[1] / "oracle"
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Case:
    model: Path
    mesh: str
    dtype: str

    @property
    def dp(self) -> int:
        return int(self.mesh.split("x")[0])

    @property
    def tp(self) -> int:
        return int(self.mesh.split("x")[1])


@dataclass
class Samples:
    """What all runs of one side on one case gave."""

    seconds: list[float] = field(default_factory=list)
    startups: list[float] = field(default_factory=list)
    peak_mb: float = 0.0
    first_loss: float = 0.0
    traffic_bytes: float = 0.0

    @property
    def step(self) -> float:
        return statistics.median(self.seconds)

    def describe(self) -> str:
        if not self.seconds:
            return "-"
        return f"{self.step:.3f} ({min(self.seconds):.3f}-{max(self.seconds):.3f})"


Results = dict[str, Samples]  # by side: "eager", "compiled" or one of OURS
OURS = ("tessera", "packed", "exact", "baseline")


def command_line(side: str, case: Case, steps: int, args: argparse.Namespace) -> list[str]:
    ranks = str(case.dp * case.tp)
    flags = {
        "model": case.model,
        "data": case.model / "tokens.bin",
        "dp": case.dp,
        "tp": case.tp,
        "dtype": case.dtype,
        "device": args.device,
        "batch": args.batch,
        "seq": args.seq,
        "steps": steps,
    }
    words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    if side in OURS:
        launcher = ["mpirun", "-n", ranks] if ranks != "1" else []
        program = (args.baseline if side == "baseline" else args.build) / "bin" / "tessera-llama"
        return [*launcher, str(program), *words, "--json"] + ["--exact"] * (side == "exact")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks]
    script = [str(ORACLE / "torch_train.py"), *words] + ["--compile"] * (side == "compiled")
    return [sys.executable, *(launcher if ranks != "1" else []), *script]


def run(side: str, case: Case, steps: int, into: Samples, args: argparse.Namespace) -> None:
    """Add one run's figures. It is ended once its steps, compiling apart, pass --run-seconds."""
    threads = str(max(1, CORES // (case.dp * case.tp)))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "TESSERA_THREADS": threads}
    if side == "packed":
        environment["TESSERA_GEMM"] = "packed"
    start = time.perf_counter()
    seconds: list[float] = []
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command_line(side, case, steps, args),
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as job,
    ):
        assert job.stdout is not None
        for record in (json.loads(line) for line in job.stdout if line.startswith('{"step"')):
            elapsed = time.perf_counter() - start
            seconds.append(record["seconds"])
            into.peak_mb = max(into.peak_mb, record["peak_rss_mb"])
            into.traffic_bytes = record.get("dp_bytes", 0) + record.get("tp_bytes", 0)
            if len(seconds) == 1:
                into.startups.append(elapsed)
                into.first_loss = record["loss"]
            if len(seconds) < steps and sum(seconds[side == "compiled" :]) > args.run_seconds:
                job.send_signal(signal.SIGTERM)
                break
        else:
            if job.wait() != 0 or len(seconds) < steps:
                errors.seek(0)
                sys.exit(f"{side} failed on {case.mesh} in {case.dtype}:\n{errors.read()[-4000:]}")
    into.seconds += seconds[min(args.warm, len(seconds) - 1) :]


def compare(case: Case, sides: list[str], steps: int, args: argparse.Namespace) -> Results:
    results = {side: Samples() for side in sides}
    for _ in range(args.rounds):
        for side in sides:
            print(f"{case.model.name} {case.mesh} {case.dtype}: {side}", file=sys.stderr)
            run(side, case, steps, results[side], args)
    losses = [samples.first_loss for samples in results.values()]
    if max(losses) - min(losses) > (1e-4 if case.dtype == "f32" else 2e-2):
        sys.exit(f"the sides do not compute the same on {case.mesh}: first losses {losses}")
    return results


def best_pytorch(results: Results) -> Samples:
    return min((s for side, s in results.items() if side != "tessera"), key=lambda s: s.step)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def print_steps(table: dict[Case, Results], args: argparse.Namespace) -> None:
    rows = []
    for case, results in table.items():
        ours, theirs = results["tessera"], best_pytorch(results)
        times = [results.get(side, Samples()).describe() for side in ("eager", "compiled")]
        rows.append(
            [
                case.mesh,
                case.dtype,
                ours.describe(),
                *times,
                f"{theirs.step / ours.step:.2f}x",
                f"{args.batch * args.seq / ours.step:.0f}",
                f"{ours.peak_mb:.0f}",
                f"{theirs.peak_mb:.0f}",
            ]
        )
    print_table(
        [
            "mesh",
            "dtype",
            "Tessera, s",
            "eager, s",
            "compiled, s",
            "speed-up",
            "Tessera, tokens/s",
            "Tessera, MiB",
            "PyTorch, MiB",
        ],
        rows,
    )


def print_variants(
    cases: list[Case], side: str, others: list[str], args: argparse.Namespace
) -> None:
    """One way of running Tessera, as a multiple of others. Memory and traffic are the first's."""
    rows = []
    for case in cases:
        results = compare(case, [side, *others], args.steps, args)
        ours, first = results[side], results[others[0]]
        ratios = [ours.step / results[other].step for other in others]
        ratios += [ours.peak_mb / first.peak_mb, ours.traffic_bytes / max(first.traffic_bytes, 1)]
        rows.append([case.mesh, case.dtype, ours.describe(), *(f"{r:.2f}" for r in ratios)])
    times = [f"/ {other}" for other in others]
    print_table(["mesh", "dtype", f"{side}, s", *times, "memory", "traffic"], rows)


def step_gflop(model: Path, args: argparse.Namespace) -> float:
    """The matrix products of a step, forward and backward, without masked attention."""
    config = json.loads((model / "config.json").read_text())
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    keys = hidden // heads * config["num_key_value_heads"]
    layer = hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"] + args.seq)
    weights = config["num_hidden_layers"] * layer + hidden * config["vocab_size"]
    return float(6 * weights * args.batch * args.seq / 1e9)


def print_limits(cases: list[Case], args: argparse.Namespace) -> None:
    """2x1 against the time of its matrix products alone, and against one unsharded process."""
    rows, rates = [], onednn_gflops(args)
    for case in (case for case in cases if case.mesh == "2x1"):
        alone, sharded = Samples(), Samples()
        for _ in range(args.rounds):
            run("tessera", Case(case.model, "1x1", case.dtype), args.steps, alone, args)
            run("tessera", case, args.steps, sharded, args)
        floor = step_gflop(case.model, args) / rates[case.dtype]
        rows.append(
            [
                case.dtype,
                sharded.describe(),
                f"{floor:.3f}",
                f"{sharded.step / floor:.2f}x",
                alone.describe(),
                f"{sharded.step / alone.step - 1:+.1%}",
            ]
        )
    print_table(
        ["dtype", "2x1, s", "GEMM floor, s", "2x1 / floor", "1x1, s", "cost of sharding"], rows
    )


def onednn_gflops(args: argparse.Namespace) -> dict[str, float]:
    """By dtype: plain oneDNN's rate on one core over a step's products, times the cores."""
    program = args.build / "tests" / "bin" / "bench_gemm"
    output = subprocess.check_output([program, "--threads", "1"], text=True)
    records = [json.loads(line) for line in output.splitlines()]
    return {r["dtype"]: r["onednn_gflops"] * CORES for r in records if r["product"] == "step"}


def print_overheads(table: dict[Case, Results], tiny: Path, args: argparse.Namespace) -> None:
    """Start-up, and memory above that of a run with next to no model, on 2x2."""
    small = compare(Case(tiny, "2x2", "f32"), ["tessera", "eager"], 1, args)
    starts = [statistics.median(samples.startups) for samples in small.values()]
    rows = [
        ["launch to the end of the first step of `tiny`, s", *(f"{s:.2f}" for s in starts)],
        ["peak of `tiny`, MiB", *(f"{s.peak_mb:.0f}" for s in small.values())],
    ]
    for case, results in table.items():
        pairs = zip((results["tessera"], best_pytorch(results)), small.values(), strict=True)
        above = [large.peak_mb - samples.peak_mb for large, samples in pairs]
        rows.append([f"above that, {case.mesh} {case.dtype}, MiB", *(f"{a:.0f}" for a in above)])
    print_table(["", "Tessera", "PyTorch"], rows)


def draw(table: dict[Case, Results], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, (speed, memory) = plt.subplots(1, 2, figsize=(9, 0.9 + 0.5 * len(table)), sharey=True)
    sides = {
        "Tessera": ([r["tessera"] for r in table.values()], -0.2, "#1f6fb2"),
        "PyTorch": ([best_pytorch(r) for r in table.values()], 0.2, "#b0b0b0"),
    }
    for name, (samples, shift, color) in sides.items():
        places = [row + shift for row in range(len(table))]
        bars = speed.barh(places, [s.step for s in samples], 0.38, color=color, label=name)
        speed.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        bars = memory.barh(places, [s.peak_mb for s in samples], 0.38, color=color)
        memory.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    speed.set_yticks(range(len(table)), [f"{case.mesh} {case.dtype}" for case in table])
    speed.invert_yaxis()
    figure.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    for axes, title in ((speed, "seconds a step"), (memory, "peak MiB of a rank")):
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(
        path, bbox_inches="tight", metadata={"Date": None} if path.suffix == ".svg" else None
    )


def make_model(name: str, args: argparse.Namespace) -> Path:
    folder: Path = args.build / "models" / name
    if not (folder / "tokens.bin").exists():
        subprocess.run([sys.executable, ORACLE / "make_llama.py", name, folder], check=True)
    return folder


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--model", default="bench")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--meshes", nargs="+", default=["2x1", "1x2", "2x2"], help="dp x tp")
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "f32"])
    parser.add_argument(
        "--peers", nargs="+", choices=("eager", "compiled"), default=["eager", "compiled"]
    )
    for flag, count in {"batch": 4, "seq": 256, "rounds": 2, "steps": 7, "warm": 2}.items():
        parser.add_argument(f"--{flag}", type=int, default=count)
    parser.add_argument("--run-seconds", type=float, default=30, help="cut slower runs short")
    parser.add_argument(
        "--only", choices=("steps", "limits", "exact"), help="print that table alone"
    )
    parser.add_argument("--baseline", type=Path, help="compare only with this other build")
    parser.add_argument("--chart", type=Path, help="draw the first table into this file")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    model = make_model(args.model, args)
    cases = [Case(model, mesh, dtype) for dtype in args.dtypes for mesh in args.meshes]
    print(f"`{args.model}`, batch {args.batch} x {args.seq}, {args.device}, {CORES} cores\n")
    if args.baseline:
        print_variants(cases, "tessera", ["baseline"], args)
        return
    if args.only in (None, "steps"):
        table = {case: compare(case, ["tessera", *args.peers], args.steps, args) for case in cases}
        print_steps(table, args)
        if args.chart:
            draw(table, args.chart)
        if args.device == "cpu" and not args.only:
            print_overheads(table, make_model("tiny", args), args)
    if args.device == "cpu" and args.only in (None, "limits"):
        print_limits(cases, args)
    if args.device == "cpu" and args.only in (None, "exact"):
        print_variants(cases, "exact", ["packed", "tessera"], args)


if __name__ == "__main__":
    main()
