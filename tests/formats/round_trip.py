"""A run goes PyTorch -> Tessera -> PyTorch with the losses of an unbroken one.

    python round_trip.py TESSERA TESSERA_LLAMA MPIEXEC

PyTorch trains two steps, tessera-llama two more, and PyTorch's FSDP2 + TP the last two, each on
another mesh. The trainer also starts from torch.save's files.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import LlamaForCausalLM

ORACLE = Path(__file__).resolve().parents[1] / "oracle"
sys.path.insert(0, str(ORACLE))
from torch_train import clip, make_optimizer, parallelize, read_batch  # noqa: E402

BATCH, SEQ, LR, TOLERANCE = 6, 9, 1e-2, 1e-4
TOOL, TRAINER, MPIEXEC = sys.argv[1:]


def run(*command: object, status: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == status, (command, done.stderr)
    return done


def trainer(source: Path, *flags: object) -> list[object]:
    common = f"--json --batch {BATCH} --seq {SEQ} --lr {LR} --dtype f32".split()
    return [TRAINER, "--data", source / "tokens.bin", *common, *flags]


def losses_of(done: subprocess.CompletedProcess[str]) -> list[float]:
    return [json.loads(line)["loss"] for line in done.stdout.splitlines()]


def expect(found: list[float], wanted: list[float], what: str) -> None:
    print(f"{what}: off by {np.abs(np.subtract(found, wanted)).max():.1e}")
    np.testing.assert_allclose(found, wanted, atol=TOLERANCE, rtol=0, err_msg=what)


def start(source: Path, dp: int = 1, tp: int = 1) -> tuple[Any, Any]:
    model = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32, use_cache=False)
    if dp * tp > 1:
        parallelize(model, dp, tp, "cpu", torch.float32)
    return model, make_optimizer(list(model.parameters()), LR, 0.1)


def train(
    source: Path, model: Any, optim: Any, steps: range, dp: int = 1, rank: int = 0
) -> list[float]:
    tokens = np.fromfile(source / "tokens.bin", "<u4").astype(np.int64)
    losses = []
    for step in steps:
        batch = read_batch(tokens, step * BATCH + rank * BATCH // dp, BATCH // dp, SEQ)
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        clip(list(model.parameters()), 1.0)
        optim.step()
        optim.zero_grad()
        losses.append(loss.item())
    return losses


def finish(rank: int, source: Path, scratch: Path, dp: int, tp: int, wanted: list[float]) -> None:
    store = f"file://{scratch}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=dp * tp)
    model, optim = start(source, dp, tp)
    weights: Any
    moments: Any
    weights, moments = get_state_dict(model, optim)
    state = {"model": weights, "optim": {"state": moments["state"]}, "step": 0}
    dcp.load(state, checkpoint_id=scratch / "back")
    set_state_dict(model, optim, model_state_dict=weights, optim_state_dict=moments)
    losses = torch.tensor(train(source, model, optim, range(state["step"], 6), dp, rank // tp))
    dist.all_reduce(losses)
    if rank == 0:
        expect((losses / (dp * tp)).tolist(), wanted, f"{source.name}, back on {dp}x{tp}")
    dist.destroy_process_group()


def check_settings_survive(source: Path, scratch: Path, wanted: list[float]) -> None:
    """What PyTorch saved comes back whole through one of our files, param_groups included."""
    run(TOOL, "convert", scratch / "first", scratch / "first.h5", "--to=full")
    run(TOOL, "convert", scratch / "first.h5", scratch / "again", "--to=dcp")
    model, optim = start(source)
    for group in optim.param_groups:
        group.update(lr=1.0, betas=(0.1, 0.1))
    state = dict(zip(("model", "optim"), get_state_dict(model, optim), strict=True))
    dcp.load(state, checkpoint_id=scratch / "again")
    set_state_dict(model, optim, model_state_dict=state["model"], optim_state_dict=state["optim"])
    assert train(source, model, optim, range(2, 4)) == wanted


def check_torch_save(source: Path, scratch: Path, expected: list[float]) -> None:
    weights = start(source)[0].state_dict()
    other = {name: weight * 2 for name, weight in weights.items()}
    folder = scratch / "pickled"
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    for name, state in (
        ("pytorch_model.bin", weights),
        ("last.ckpt", {"ema": {"model": other}, "state_dict": weights, "epoch": 1}),
        ("ckpt.pt", {"model": {f"_orig_mod.{key}": value for key, value in weights.items()}}),
    ):
        torch.save(state, folder / name)
        done = run(*trainer(source, "--model", folder, "--steps", 2))
        expect(losses_of(done), expected[:2], name)
        assert ("two models" in done.stderr) == ("ema" in state), done.stderr
        (folder / name).unlink()
    torch.save({"ema": other, "net": weights}, folder / "both.pth")
    assert "two models" in run(*trainer(source, "--model", folder), status=1).stderr
    dcp_to_torch_save(scratch / "back", scratch / "back.pt")
    done = run(*trainer(source, "--model", source, "--resume", scratch / "back.pt", "--steps", 6))
    expect(losses_of(done), expected[4:], "resumed from torch.save")


def check(source: Path, scratch: Path, dp: int, tp: int) -> None:
    model, optim = start(source)
    expected = train(source, model, optim, range(2))
    state = dict(zip(("model", "optim"), get_state_dict(model, optim), strict=True))
    dcp.save(state, checkpoint_id=scratch / "first")
    expected += train(source, model, optim, range(2, 6))

    files = ["--model", source, "--resume", scratch / "first", "--save", scratch / "run"]
    done = run(MPIEXEC, "-n", 2, *trainer(source, *files, "--tp", 2, "--steps", 4))
    expect(losses_of(done), expected[2:4], f"{source.name}, in Tessera")
    done = run(TOOL, "convert", scratch / "run/step-4", scratch / "back", "--to=dcp")
    assert "no param_groups" in done.stderr
    arguments = (source, scratch, dp, tp, expected[4:])
    torch.multiprocessing.start_processes(finish, arguments, dp * tp, start_method="fork")
    check_settings_survive(source, scratch, expected[2:4])
    check_torch_save(source, scratch, expected)


torch.set_num_threads(1)  # a thread pool would not survive the fork
for fixture, mesh in (("tiny", (2, 2)), ("uneven", (3, 1))):  # the second is tied
    with tempfile.TemporaryDirectory() as temporary:
        check(ORACLE / "fixtures" / fixture, Path(temporary), *mesh)
