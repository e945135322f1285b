"""A small random model of each architecture, made and saved by transformers."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault("mistral4", "Mistral4ForCausalLM")  # transformers 5.17 omits it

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
_DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_SHARED_EXPERT = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
_NEMOTRON_H = {
    "layers_block_type": ["mamba", "moe", "mamba", "attention", "mlp", "moe"],
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 24,
    "n_groups": 3,
    "ssm_state_size": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 80,
    "moe_latent_size": 64,
    # transformers takes time_step_min for a floor at run time, unlike NVIDIA's code. Both seed dt_bias.
    "time_step_min": 1e-9,
    "time_step_floor": 0.1,
}
# A query attends to at most 43 keys. With fewer heads, the indexer's scores would often be tied at 0.
_QWEN_4 = {
    "partial_rotary_factor": 0.5,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 40,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}
_GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 4.0,
    **_WINDOW,
}
_DEEPSEEK_MOE = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
_LAGUNA_ROPES = {
    "full_attention": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "partial_rotary_factor": 0.5}
    | {"original_max_position_embeddings": 64},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
}
# The tests' prompts are longer than this original context.
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
_MLA = {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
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
    "ministral3": {"head_dim": 32, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "gpt_oss": {
        "head_dim": 16,
        "num_local_experts": 6,
        "rope_parameters": _YARN | {"truncate": False},
        **_WINDOW,
    },
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [2]},
    "qwen2_moe": _SHARED_EXPERT | _WINDOW | {"use_sliding_window": True, "mlp_only_layers": [1]},
    "cohere2": {"logit_scale": 0.8, "sliding_window_pattern": 2, **_WINDOW},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, **_WINDOW},
    "glm4": {"head_dim": 32},
    "glm4_moe": _DEEPSEEK_MOE | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {
        "head_dim": 32,
        # Sigmoid weights are nearly equal. With few, one choice that bfloat16 flips outweighs all else.
        "num_local_experts": 12,
        "num_experts_per_tok": 8,
        "partial_rotary_factor": 0.5,
    },
    "laguna": _SHARED_EXPERT
    | _WINDOW
    | {"head_dim": 32, "rope_parameters": _LAGUNA_ROPES, "num_attention_heads_per_layer": [6, 9, 9]}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
    | {"moe_routed_scaling_factor": 1.5, "moe_router_logit_softcapping": 2.0},
    "muse_glimmer_text": {"head_dim": 32, "qk_scale_factor": 2.0, "output_multiplier": 0.8, **_WINDOW}
    | {"final_logit_softcapping": 4.0, "post_norm_eps": 0.1},
    "deepseek_v3": _MLA
    | {"first_k_dense_replace": 1, "attention_bias": True, "rope_interleave": False}
    | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": _MLA | {"v_head_dim": 40},
    "mistral4": _MLA | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3, "mscale_all_dim": 1.0}},
    "nemotron_h": _NEMOTRON_H,
    "qwen4_exp_text": _DELTA_NET | _SHARED_EXPERT | _QWEN_4,
    "gemma4_unified_text": _GEMMA_4,
    "gemma4_text": _GEMMA_4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1024}
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
}


def model_class(config):
    return (
        AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    )


# The pinned transformers lacks these, and so does llama.cpp.
NEWER_FAMILIES = {"qwen4_text", "qwen4_moe_text"}


def random_model(model_type, **changes):
    config = AutoConfig.for_model(model_type, **SIZES | changes)
    if model_type == "muse_glimmer_text":  # Only the class with the image encoder has an lm_head.
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        sizes = {"out_hidden_size": 64, "projector_hidden_size": 16}
        config = AutoConfig.for_model("muse_glimmer", text_config=config, vision_config=vision, **sizes)
    model = model_class(config).from_config(config)
    randomize(model)
    return model


def save_model(
    folder: Path,
    model_type: str = "llama",
    tokenizer_from: Path | None = None,
    bare: bool = False,
    **changes: Any,
) -> Path:
    torch.manual_seed(0)
    model = random_model(model_type, **changes)
    (model.base_model if bare else model).save_pretrained(folder, max_shard_size="1MB")
    for path in tokenizer_from.glob("tokenizer*") if tokenizer_from else ():
        shutil.copy(path, folder)
    return folder


def randomize(model: torch.nn.Module) -> None:
    saved = "layer_scalar", "e_score_correction_bias"
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(saved)]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *scalars]:
            if name.endswith("A_log"):  # from heads that forget within a few tokens to heads that never do
                weight.uniform_(-6, 0)
            elif name.endswith("sinks"):
                weight.normal_(2, 1)
            elif "norm" in name or "bias" in name or weight.dim() == 1:
                weight += 0.2 * torch.randn_like(weight)
            else:
                weight.normal_(std=1.5 * weight.shape[-1] ** -0.5)
