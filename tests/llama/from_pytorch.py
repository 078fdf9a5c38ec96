"""A PyTorch run's DCP goes on in tessera-llama as it does in PyTorch.

from_pytorch.py TRAINER MPIEXEC
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import LlamaForCausalLM

FIXTURES = Path(__file__).parent.parent / "oracle/fixtures"
BATCH, SEQ, SAVED, STEPS = 2, 9, 2, 5

# How programs nest what they save.
NESTINGS: dict[str, Callable[[Any, Any], dict[str, Any]]] = {
    "plain": lambda model, optim: {"model": model, "optimizer": optim, "step": SAVED},
    "tutorial": lambda model, optim: {"app": {"model": model, "optim": optim}},
    "flat": lambda model, optim: {
        **model,
        "optimizer": optim,
        "train_state": {"step": torch.tensor(SAVED)},
    },
}


def train_in_pytorch(source: Path, scratch: Path) -> list[float]:
    model = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((1, 0.0), (2, 0.1))
    ]
    optim = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    ids = torch.from_numpy(np.fromfile(source / "tokens.bin", "<u4").astype(np.int64))
    losses = []
    for step, batch in enumerate(ids.unfold(0, SEQ + 1, SEQ).split(BATCH)[:STEPS], 1):
        loss = model(batch, labels=batch.contiguous()).loss
        optim.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optim.step()
        losses.append(loss.item())
        if step != SAVED:
            continue
        for name, nest in NESTINGS.items():
            dcp.save(nest(*get_state_dict(model, optim)), checkpoint_id=scratch / name)
        numbered = {"model": model.state_dict(), "optimizer": optim.state_dict()}
        dcp.save(numbered, checkpoint_id=scratch / "numbered")
    return losses


def resume(source: Path, checkpoint: Path, *flags: object) -> subprocess.CompletedProcess[str]:
    command: list[object] = [sys.argv[2], "-n", 4] if "--dp" in flags else []
    command += [sys.argv[1], "--model", source, "--data", source / "tokens.bin", "--json"]
    command += ["--batch", BATCH, "--seq", SEQ, "--steps", STEPS, "--lr", 1e-2]
    command += ["--resume", checkpoint, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def check(source: Path, scratch: Path) -> None:
    expected = train_in_pytorch(source, scratch)[SAVED:]
    for name in NESTINGS:
        for flags in ([], ["--dp", 2, "--tp", 2, "--storage", "flat"]):
            done = resume(source, scratch / name, *flags)
            assert done.returncode == 0, (source.name, name, done.stderr)
            found = [json.loads(line)["loss"] for line in done.stdout.splitlines()]
            np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0, err_msg=name)
    refused = resume(source, scratch / "numbered")
    assert refused.returncode == 1, refused.stderr
    assert "get_state_dict" in refused.stderr, refused.stderr


for fixture in ("tiny", "uneven"):  # the second is tied
    with tempfile.TemporaryDirectory() as folder:
        check(FIXTURES / fixture, Path(folder))
