"""A small model of each family that tessera-llama knows, in sizes that no mesh divides."""

from pathlib import Path
from typing import Any

import torch
from make_llama import write_tokens
from transformers import AutoConfig, AutoModelForCausalLM

Config = dict[str, Any]

SIZES: Config = {
    "hidden_size": 18,
    "intermediate_size": 13,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "vocab_size": 37,
    "max_position_embeddings": 64,
    "initializer_range": 0.25,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 3,
}
BIASES: Config = {"attention_bias": True, "mlp_bias": True}
YARN: Config = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0}
FACTORS: Config = {"short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
FAMILIES: dict[str, Config] = {
    "llama": BIASES | {"rope_parameters": YARN | {"original_max_position_embeddings": 16}},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "gemma3_text": {"sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9},
    "phi3": {
        "hidden_size": 36,
        "sliding_window": 11,
        "original_max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.7} | FACTORS,
    },
    "olmo2": {"attention_bias": True},
    "granite": BIASES
    | {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.3,
        "logits_scaling": 2.5,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    "mixtral": {"num_hidden_layers": 2, "num_local_experts": 5, "sliding_window": 9},
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 5,
        "mlp_only_layers": [1],
    },
}

# Other values and older spellings, each laid over a family's saved config.
SLIDING, FULL = "sliding_attention", "full_attention"
VARIANTS: dict[str, tuple[str, Config]] = {
    "yarn-mscale": (
        "llama",
        {
            "hidden_act": "gelu",
            "rope_parameters": YARN
            | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4, "truncate": False},
        },
    ),
    "qwen2-older": (
        "qwen2",
        {
            "layer_types": None,
            "max_window_layers": 2,
            "rope_parameters": None,
            "rope_theta": 30.0,
            "rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 1.3},
        },
    ),
    "qwen3-layer-types": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 3, "layer_types": [SLIDING, FULL, SLIDING]},
    ),
    "gemma3-older": (
        "gemma3_text",
        {
            "layer_types": None,
            "sliding_window_pattern": 3,
            "rope_parameters": None,
            "rope_theta": 300.0,
            "rope_local_base_freq": 7.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma3-bidirectional": (
        "gemma3_text",
        {"use_bidirectional_attention": True, "sliding_window": 9},
    ),
    "mistral-bidirectional": ("mistral", {"is_causal": False}),
    "phi3-short": (
        "phi3",
        {
            "sliding_window": None,
            "original_max_position_embeddings": 32,
            "partial_rotary_factor": 0.7,
            "rope_parameters": None,
            "rope_scaling": {"type": "longrope"} | FACTORS,
        },
    ),
    "smollm3-listed": ("smollm3", {"no_rope_layers": [0, 1, 0], "layer_types": None}),
    "mixtral-balanced": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "qwen3_moe-renormalised": (
        "qwen3_moe",
        {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 4},
    ),
}

# PEFT's settings beside a rank of 3, and the flags that say the same.
ADAPTERS: dict[str, tuple[Config, str]] = {
    "llama": ({"target_modules": "all-linear", "lora_alpha": 6}, ""),
    "phi3": ({"target_modules": "all-linear", "lora_alpha": 5}, "--lora-alpha 5"),
    "gemma3_text": (
        {"target_modules": ["v_proj", "up_proj", "down_proj"], "lora_alpha": 6},
        "--lora-targets v_proj,up_proj,down_proj",
    ),
    "mixtral": ({"target_modules": ["q_proj"], "lora_alpha": 6}, "--lora-targets q_proj"),
}


def write_adapters(name: str, base: Path, out: Path) -> None:
    from peft import LoraConfig, get_peft_model  # noqa: PLC0415 (only this needs it)

    torch.manual_seed(0)
    config = LoraConfig(r=3, init_lora_weights=False, **ADAPTERS[name][0])
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(str(out))
    (out / "README.md").unlink()
    saved = out / "adapter_config.json"
    saved.write_text(saved.read_text().replace(str(base), name))


def write_family(name: str, out: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES | FAMILIES[name]))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(out)
    write_tokens(out, SIZES["vocab_size"], 0, 400)
