"""Experts that were trained on different ranks export as a model that transformers loads.

to_transformers.py TRAINER TOOL MPIEXEC
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

FAMILIES = Path(__file__).parent.parent / "oracle/fixtures/families"
TRAINER, TOOL, MPIEXEC = sys.argv[1:]
BATCH, SEQ, SAVED = 2, 9, 2


def run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def check(source: Path, scratch: Path) -> None:
    flags: list[object] = ["--model", source, "--data", source / "tokens.bin", "--json"]
    flags += ["--batch", BATCH, "--seq", SEQ, "--steps", SAVED + 1, "--lr", 1e-2]
    flags += ["--dp", 2, "--ep", 2, "--save", scratch, "--save-every", SAVED]
    last = json.loads(run(MPIEXEC, "-n", 2, TRAINER, *flags).splitlines()[-1])
    saved, export = scratch / f"step-{SAVED}", scratch / "export"
    run(TOOL, "convert", saved, export, "--to", "safetensors", "--only", "model")
    model, report = AutoModelForCausalLM.from_pretrained(
        export,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    ids = torch.from_numpy(np.fromfile(source / "tokens.bin", "<u4").astype(np.int64))
    batch = ids.unfold(0, SEQ + 1, SEQ).split(BATCH)[SAVED].contiguous()
    np.testing.assert_allclose(model(batch, labels=batch).loss.item(), last["loss"], atol=1e-4)


for family in ("mixtral", "qwen3_moe"):
    with tempfile.TemporaryDirectory() as folder:
        check(FAMILIES / family, Path(folder))
