"""Check that transformers loads what tessera-llama trained and `tessera convert` exported.

    python export.py TESSERA TESSERA_LLAMA MPIEXEC

Training on 2x2 saves after step 3 and goes on. The export of that checkpoint must have no missing
or unexpected key, and give the loss of step 4 on that step's batch.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from transformers import AutoModelForCausalLM

ORACLE = Path(__file__).resolve().parents[1] / "oracle"
sys.path.insert(0, str(ORACLE))
from families import FAMILIES  # noqa: E402
from torch_train import read_batch  # noqa: E402

BATCH, SEQ, SAVED_STEP = 4, 16, 3


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout


def check(name: str, convert_flags: list[str], scratch: Path) -> None:
    tessera, trainer, mpiexec = sys.argv[1:]
    source, saved, export = ORACLE / "fixtures" / name, scratch / name, scratch / f"{name}-export"
    flags = f"--dp 2 --tp 2 --batch {BATCH} --seq {SEQ} --lr 0.01 --dtype f32 --json"
    flags += f" --steps {SAVED_STEP + 1} --save-every {SAVED_STEP}"
    has_experts = "experts" in (source / "config.json").read_text()
    flags += " --ep 2" * has_experts
    files = ["--model", source, "--data", source / "tokens.bin", "--save", saved]
    output = run(mpiexec, "-n", 4, trainer, *files, *flags.split())
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    ours = next(record["loss"] for record in records if record.get("step") == SAVED_STEP + 1)

    checkpoint = saved / f"step-{SAVED_STEP}"
    run(tessera, "convert", checkpoint, export, "--to=safetensors", "--only=model", *convert_flags)
    # The default product for experts refuses odd sizes.
    model, report = AutoModelForCausalLM.from_pretrained(
        export, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert tied == model.config.tie_word_embeddings

    tokens = np.fromfile(source / "tokens.bin", "<u4").astype(np.int64)
    batch = read_batch(tokens, SAVED_STEP * BATCH, BATCH, SEQ)
    logits = model(batch[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).item()
    print(f"{name}: transformers {loss:.7f}, tessera-llama {ours:.7f}")
    assert abs(loss - ours) < 1e-5

    full = scratch / f"{name}.h5"
    run(tessera, "convert", export, full, "--to=full")
    with h5py.File(full) as file:
        for key, weight in model.named_parameters():
            if has_experts and ".mlp." in key:
                continue  # transformers stacks and renames these as it loads them
            assert np.array_equal(file[f"model/{key}"][:], weight.detach().numpy()), key


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        check("tiny", ["--max-file-size=100KB"], Path(scratch))
        check("uneven", [], Path(scratch))
        for family in FAMILIES:
            check(f"families/{family}", [], Path(scratch))


if __name__ == "__main__":
    main()
