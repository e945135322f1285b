"""A small random model of each architecture, made and saved by transformers."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 1024,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOW = {"sliding_window": 40}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, **_WINDOW}
_LOCAL_AND_GLOBAL = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}

# Every feature of a family is on, with values for which ignoring it would change the logits.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True},
    "mistral": {"head_dim": 32, **_WINDOW},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True, **_WINDOW},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.8},
    "gemma2": {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, **_GEMMA},
    "gemma3_text": {"sliding_window_pattern": 2, "rope_parameters": _LOCAL_AND_GLOBAL, **_GEMMA},
    "phi3": {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 512, **_WINDOW},
}


def save_model(
    folder: Path,
    model_type: str = "llama",
    tokenizer_from: Path | None = None,
    bare: bool = False,
    **changes: Any,
) -> Path:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "bias" in name:
                weight += 0.2 * torch.randn_like(weight)
            else:
                weight.normal_(std=1.5 * weight.shape[-1] ** -0.5)
    (model.base_model if bare else model).save_pretrained(folder, max_shard_size="2MB")
    for path in tokenizer_from.glob("tokenizer*") if tokenizer_from else ():
        shutil.copy(path, folder)
    return folder
