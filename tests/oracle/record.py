"""Make the small models in fixtures/, and record what single-process PyTorch does with them.

    python record.py

The suites in tests/llama replay each recording with tessera-llama, so they need no Python.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import record_layers
import torch
import transformers
from families import ADAPTERS, FAMILIES, VARIANTS, write_adapters, write_family
from make_llama import SHAPES, write_llama
from torch_train import parse_args, train

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = 2000  # fewer than 20 steps take, so the data wraps around


class Recording(NamedTuple):
    model: str
    flags: str  # both trainers take these; paths are relative to fixtures/
    config: dict[str, Any] = {}  # noqa: RUF012 (fields that replace those of the model's config)


USUAL = "--steps 20 --batch 4 --seq 33"
SHORT = "--steps 6 --batch 3 --seq 19"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.5}
RECORDINGS = {
    "tiny": Recording("tiny", USUAL),
    "uneven": Recording("uneven", USUAL),
    "tiny-bf16": Recording("tiny", f"{USUAL} --dtype bf16"),
    "uneven-bf16": Recording("uneven", f"{USUAL} --dtype bf16"),
    "tiny-short": Recording("tiny", SHORT),
    "uneven-short": Recording("uneven", SHORT),
    "one-token": Recording("uneven", "--steps 4 --batch 1 --seq 1"),
    "long": Recording("uneven", "--steps 3 --batch 5 --seq 131"),
    "llama3-rope": Recording("tiny", SHORT, {"rope_parameters": LLAMA3_ROPE}),
    "linear-rope": Recording("tiny", SHORT, {"rope_parameters": LINEAR_ROPE}),
    "three-kv-heads": Recording("three-kv-heads", SHORT),
    "four-kv-heads": Recording("four-kv-heads", SHORT),
    "scant": Recording("scant", SHORT),
    "padding": Recording("scant", SHORT, {"pad_token_id": 2, "rms_norm_eps": 0.01}),
    "schedule": Recording(
        "tiny",
        "--steps 10 --batch 3 --seq 19 --lr 1e-2 --warmup 3 --decay-steps 8 --min-lr 2e-3",
    ),
    "unclipped": Recording("tiny", f"{SHORT} --lr 5e-3 --clip 0 --weight-decay 2"),
    "validation": Recording("uneven", f"{SHORT} --val-data scant/tokens.bin --val-batches 3"),
}
RECORDINGS |= {name: Recording(f"families/{name}", SHORT) for name in FAMILIES}
RECORDINGS |= {
    f"{name}-lora": Recording(
        f"families/{name}", f"{SHORT} --lr 1e-2 --adapter adapters/{name} --lora 3 {flags}".strip()
    )
    for name, (_, flags) in ADAPTERS.items()
}
MUON = "--optimizer muon --steps 20 --batch 3 --seq 19 --lr 5e-3"
RECORDINGS |= {
    "muon": Recording("uneven", MUON),
    "muon-fused": Recording("families/phi3", f"{MUON} --warmup 3 --weight-decay 1"),
    "muon-lora": Recording("families/llama", f"{MUON} --adapter adapters/llama --lora 3"),
}
RECORDINGS |= {
    "mixtral-bf16": Recording("families/mixtral", f"{SHORT} --dtype bf16"),
    "mixtral-muon": Recording("families/mixtral", f"{SHORT} --optimizer muon --lr 5e-3"),
    "mixtral-one-token": Recording("families/mixtral", "--steps 4 --batch 1 --seq 1"),
    "qwen3_moe-balanced": Recording(
        "families/qwen3_moe",
        "--steps 6 --batch 4 --seq 19 --balance 0.3 --accumulate 2 "
        "--val-data families/mixtral/tokens.bin --val-batches 2",
    ),
}
RECORDINGS["frozen"] = Recording(
    "families/llama", f"{SHORT} --freeze embed_tokens,layers.0,gate_proj,up_proj,norm,o_proj.weight"
)
RECORDINGS |= {
    name: Recording(f"families/{family}", SHORT, config)
    for name, (family, config) in VARIANTS.items()
}


def make_models() -> None:
    """Between them the folders have each stored type, and one has several files."""
    write_llama(SHAPES["tiny"], FIXTURES / "tiny", 0, TOKENS, torch.bfloat16)
    write_llama(SHAPES["uneven"], FIXTURES / "uneven", 0, TOKENS, torch.float16)
    write_llama((16, 24, 1, 4, 4, 40, True), FIXTURES / "four-kv-heads", 0, 400)
    # On four TP ranks, some get no query head, no MLP feature or no vocabulary row.
    write_llama((18, 5, 2, 3, 3, 5, False), FIXTURES / "scant", 0, 400, head_dim=10)
    split = FIXTURES / "three-kv-heads"
    write_llama((24, 20, 2, 6, 3, 50, False), split, 0, 400)
    model = transformers.AutoModelForCausalLM.from_pretrained(split)
    (split / "model.safetensors").unlink()
    model.save_pretrained(split, max_shard_size="20KB")
    for name in FAMILIES:
        write_family(name, FIXTURES / "families" / name)
    for name in ADAPTERS:
        write_adapters(name, FIXTURES / "families" / name, FIXTURES / "adapters" / name)
    for path in FIXTURES.glob("**/generation_config.json"):
        path.unlink()


def record(recording: Recording) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(FIXTURES / recording.model, Path(scratch) / "model"))
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | recording.config))
        flags = [str(FIXTURES / w) if "/" in w else w for w in recording.flags.split()]
        args = parse_args(["--model", str(folder), "--data", str(folder / "tokens.bin"), *flags])
        steps = list(train(args))
    keys = [key for key in ("loss", "grad_norm", "val_loss", "imbalance") if key in steps[0]]
    return recording._asdict() | {key: [round(step[key], 7) for step in steps] for key in keys}


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    make_models()
    record_layers.main()
    results = {"made with": f"torch {torch.__version__}, transformers {transformers.__version__}"}
    entries = results | {name: record(recording) for name, recording in RECORDINGS.items()}
    lines = [f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    (FIXTURES / "recordings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
