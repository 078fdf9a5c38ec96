"""Check adapters and fused weights against PEFT and transformers, by their logits.

python merge.py TESSERA TESSERA_LLAMA
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config, Phi3Config

TINY = Path(__file__).resolve().parents[1] / "oracle" / "fixtures" / "tiny"
TOKENS = torch.arange(1, 25).reshape(2, 12)


def run(*command: object) -> None:
    words = [str(word) for word in command]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, timeout=120)


def convert(*words: object) -> None:
    run(sys.argv[1], "convert", *words, "--force")


def load(path: Path) -> torch.nn.Module:
    model, report = AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    loaded: torch.nn.Module = model
    return loaded


def distance(a: torch.nn.Module, b: torch.nn.Module) -> float:
    return float((a.eval()(TOKENS).logits - b.eval()(TOKENS).logits).abs().max().item())


def check_ours(scratch: Path) -> None:
    flags = "--lora 4 --lora-alpha 6 --steps 3 --seq 16 --batch 2 --lr 0.01 --dtype f32".split()
    run(sys.argv[2], "--model", TINY, "--data", TINY / "tokens.bin", "--save", scratch, *flags)
    convert(scratch / "step-3", scratch / "peft", "--to=peft")
    merge = ["--to=safetensors", "--dtype=f32", "--merge", scratch / "step-3"]
    convert(TINY, scratch / "merged", *merge)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # PEFT only warns of missing adapters
        adapted = PeftModel.from_pretrained(load(TINY), scratch / "peft")
    assert distance(adapted, load(TINY)) > 1e-2
    assert distance(adapted, load(scratch / "merged")) < 1e-4


def check_theirs(base: Path, scratch: Path, **settings: object) -> None:
    adapted = get_peft_model(load(base), LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += 0.05 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained(scratch / "theirs")
    convert(base, scratch / "merged", "--to=safetensors", "--merge", scratch / "theirs")
    assert distance(adapted, load(base)) > 1e-2
    assert distance(adapted, load(scratch / "merged")) < 1e-4, settings


def check_unfusing(scratch: Path) -> Path:
    sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, eos_token_id=0)
    fused, apart, config = scratch / "phi3", scratch / "llama", scratch / "llama.json"
    AutoModelForCausalLM.from_config(Phi3Config(**sizes)).save_pretrained(fused)
    config.write_text(json.dumps({"model_type": "llama", "rms_norm_eps": 1e-5, **sizes}))
    rules = ["--split=qkv_proj=q_proj:2,k_proj,v_proj", "--split=gate_up_proj=gate_proj,up_proj"]
    convert(fused, apart, "--to=safetensors", "--config", config, *rules)
    assert distance(load(fused), load(apart)) < 1e-5
    return apart


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        untied = check_unfusing(scratch)
        check_theirs(untied, scratch, use_rslora=True, rank_pattern={"v_proj": 300})
        check_theirs(untied, scratch, target_modules=["embed_tokens", "lm_head", "up_proj"])
        check_theirs(untied, scratch, modules_to_save=["lm_head", "input_layernorm"])
        gpt2 = GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, n_positions=16)
        gpt2.bos_token_id = gpt2.eos_token_id = 0
        AutoModelForCausalLM.from_config(gpt2).save_pretrained(scratch / "gpt2")
        check_theirs(scratch / "gpt2", scratch, target_modules="all-linear", bias="all")
        check_ours(scratch)


if __name__ == "__main__":
    main()
