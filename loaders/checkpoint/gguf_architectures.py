"""Translates a GGUF file's metadata into its family's config.json.

Where the metadata is silent, the values are those that llama.cpp assumes.
"""

from collections.abc import Callable, Mapping
from typing import Any

from loaders.checkpoint.gguf_file import ROPE_TENSORS, GgufModel
from loaders.checkpoint.gguf_keys import GgufKeys
from loaders.errors import ModelFolderError
from loaders.models.families.llama import FULL, SLIDING
from loaders.models.families.qwen3_5 import LINEAR
from loaders.models.rope import rotary_share

_Config = dict[str, Any]
FREQ_FACTORS, _SHORT_FACTORS, _LONG_FACTORS = ROPE_TENSORS


def common_config(model: GgufModel, keys: GgufKeys) -> _Config:
    if (embedding := model.tensors.get("token_embd.weight")) is None:
        raise ModelFolderError(f"{model.name} has no token_embd.weight, so it is not a whole model.")
    return {
        "num_hidden_layers": keys.num_layers,
        "hidden_size": keys.embedding_length,
        "intermediate_size": keys.feed_forward_length or None,
        "vocab_size": embedding[1].shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "num_attention_heads": keys.num_heads,
        "num_key_value_heads": keys.head_count_kv,
        "head_dim": keys.head_dim,
        "rms_norm_eps": keys.rms_epsilon,
        "max_position_embeddings": keys.context_length,
        "original_max_position_embeddings": keys.original_context,
        "rope_parameters": _rope_parameters(model, keys),
        "num_experts_per_tok": keys.expert_used_count,
    }


def _rope_parameters(model: GgufModel, keys: GgufKeys) -> _Config:
    rotary_dim, factor = keys.rotary_dim or keys.head_dim, keys.factor or keys.scale_linear
    parameters = {
        "rope_theta": keys.freq_base or 1e4,
        "partial_rotary_factor": rotary_share(rotary_dim, keys.head_dim),
        "llama_4_scaling_beta": keys.temperature_scale,
    }
    if _LONG_FACTORS in model.rope_factors:
        return parameters | {
            "rope_type": "longrope",
            "long_factor": model.rope_factors[_LONG_FACTORS],
            "short_factor": model.rope_factors.get(_SHORT_FACTORS),
            "attention_factor": keys.attn_factor,
        }
    if keys.attn_factor != 1:
        raise ValueError("rope.scaling.attn_factor is supported only with longrope")
    if keys.scaling == "none" or not factor:
        return parameters
    return parameters | {
        "rope_type": keys.scaling,
        "factor": factor,
        "attention_factor": keys.yarn_attn_factor,
        "beta_fast": keys.yarn_beta_fast,
        "beta_slow": keys.yarn_beta_slow,
        "truncate": keys.yarn_truncate,
        "mscale": 1.0 if keys.yarn_log_multiplier else 0.0,
        "mscale_all_dim": keys.yarn_log_multiplier,
    }


def _sliding_layers(keys: GgufKeys, default_period: int, begins_full: bool = False) -> _Config:
    pattern = keys.sliding_pattern or default_period
    if isinstance(pattern, int):
        pattern = [index % pattern != (0 if begins_full else pattern - 1) for index in range(keys.num_layers)]
    return {
        "sliding_window": keys.sliding_window,
        "layer_types": [SLIDING if own else FULL for own in pattern],
    }


def _llama(model: GgufModel, keys: GgufKeys) -> _Config:
    """The converter also files Mistral and Mixtral under this name, without their sliding window."""
    if keys.expert_count:
        return {"model_type": "mixtral", "num_local_experts": keys.expert_count}
    return {"model_type": "llama"}


def _qwen3_moe(model: GgufModel, keys: GgufKeys) -> _Config:
    return {
        "model_type": "qwen3_moe",
        "num_experts": keys.expert_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
        "norm_topk_prob": True,
    }


def _qwen2_moe(model: GgufModel, keys: GgufKeys) -> _Config:
    return _qwen3_moe(model, keys) | {
        "model_type": "qwen2_moe",
        "shared_expert_intermediate_size": keys.expert_shared_feed_forward_length or keys.feed_forward_length,
        "norm_topk_prob": False,
    }


def _qwen3_5(model: GgufModel, keys: GgufKeys) -> _Config:
    return {
        "model_type": "qwen3_5_text",
        "layer_types": keys.recurrent_layers and [LINEAR if own else FULL for own in keys.recurrent_layers],
        "full_attention_interval": keys.full_attention_interval,
        "linear_num_key_heads": keys.group_count,
        "linear_num_value_heads": keys.time_step_rank,
        "linear_key_head_dim": keys.state_size,
        "linear_value_head_dim": keys.inner_size // keys.time_step_rank,
        "linear_conv_kernel_dim": keys.conv_kernel,
    }


def _qwen3_5_moe(model: GgufModel, keys: GgufKeys) -> _Config:
    shared = {"shared_expert_intermediate_size": keys.expert_shared_feed_forward_length}
    return _qwen3_5(model, keys) | _qwen3_moe(model, keys) | shared | {"model_type": "qwen3_5_moe_text"}


def _qwen4_exp(model: GgufModel, keys: GgufKeys) -> _Config:
    config = _qwen3_5_moe(model, keys) | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": keys.lane_count,
        "hc_lowrank": keys.lane_rank,
        "indexer_n_heads": keys.indexer_heads,
        "indexer_head_dim": keys.indexer_key_length,
        "indexer_budget": keys.indexer_top_k,
    }
    # Beside transformers 5.17, llama.cpp's converter writes only zeros. The family's default then applies.
    if any(keys.compress_ratios):
        config["indexer_compress_ratio"] = max(keys.compress_ratios)
    if not keys.ngram_layers:
        return config
    if len(keys.ngram_layers) > 1 or not (table := model.tensors.get("per_layer_token_embd.weight")):
        raise ValueError("it must have one layer in ple.layers, and its per_layer_token_embd.weight")
    return config | {
        "ple_layer_ids": [keys.ngram_layers[0] + 1],
        "ple_embed_dim": len(keys.ngram_head_rows) * keys.embedding_length_per_layer_input,
        "ple_conv_kernel_size": keys.ngram_conv_kernel,
        "ngram_size": len(keys.ngram_multipliers),
        "heads_per_ngram": keys.heads_per_ngram,
        "ngram_vocab_size_base": min(keys.ngram_head_rows, default=0),
        "make_ngram_vocab_size_divisible_by": table[1].shape[0],
        "eos_token_id": keys.ngram_end_token,
    }


def _command_r(model: GgufModel, keys: GgufKeys) -> _Config:
    return {
        "model_type": "cohere",
        "logit_scale": keys.logit_scale,
        "layer_norm_eps": keys.layer_norm_epsilon,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in model.tensors,
    }


def _cohere2(model: GgufModel, keys: GgufKeys) -> _Config:
    return _command_r(model, keys) | _sliding_layers(keys, 4) | {"model_type": "cohere2"}


def _query_scalar(keys: GgufKeys, layers_of_27b: int) -> int:
    """No key holds it. It is the head size, except in the 27B models."""
    return keys.embedding_length // keys.num_heads if keys.num_layers == layers_of_27b else keys.head_dim


def _gemma2(model: GgufModel, keys: GgufKeys) -> _Config:
    return _sliding_layers(keys, 2) | {
        "model_type": "gemma2",
        "sliding_window": keys.sliding_window or 4096,
        "query_pre_attn_scalar": _query_scalar(keys, 46),
        "attn_logit_softcapping": keys.attn_logit_softcapping,
        "final_logit_softcapping": keys.final_logit_softcapping or 30.0,
    }


def _gemma3(model: GgufModel, keys: GgufKeys) -> _Config:
    return _sliding_layers(keys, 6) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _query_scalar(keys, 62),
        "final_logit_softcapping": keys.final_logit_softcapping or None,
        "rope_local_base_freq": keys.freq_base_swa,
    }


def _gemma4(model: GgufModel, keys: GgufKeys) -> _Config:
    config, count = _gemma3(model, keys), keys.num_layers
    kv_heads, widths = (
        value if isinstance(value, list) else [value or 0] * count
        for value in (keys.head_count_kv, keys.feed_forward_length)
    )
    if not len(kv_heads) == len(widths) == len(config["layer_types"]) == count > 0:
        raise ValueError(f"each of its lists must have a value for each of {count} layers")
    full_layers = [index for index, kind in enumerate(config["layer_types"]) if kind == FULL]
    # The frequencies that do not rotate are divided by 1e30.
    factors = model.rope_factors.get(FREQ_FACTORS, (1.0,))
    rope = {"rope_type": "proportional", "partial_rotary_factor": factors.count(1.0) / len(factors)}
    values = {f"blk.{index}.attn_{name}.weight" for index in full_layers for name in ("v", "qkv")}
    return config | {
        "model_type": "gemma4_text",
        "rope_parameters": {FULL: _rope_parameters(model, keys) | rope},
        "head_dim": keys.key_length_swa,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"num_key_value_heads": heads}
            | ({"head_dim": keys.head_dim} if index in full_layers else {})
            for index, heads in enumerate(kv_heads)
        },
        "attention_k_eq_v": values.isdisjoint(model.tensors),
        "num_kv_shared_layers": keys.shared_kv_layers,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": model.tensors["token_embd.weight"][1].shape[0],
        "enable_moe_block": keys.expert_count > 0,
        "num_experts": keys.expert_count or None,
        "top_k_experts": keys.expert_used_count or None,
        "moe_intermediate_size": keys.expert_feed_forward_length or None,
    }


def _gpt_oss(model: GgufModel, keys: GgufKeys) -> _Config:
    return _sliding_layers(keys, 2) | {
        "model_type": "gpt_oss",
        "num_local_experts": keys.expert_count,
        "intermediate_size": keys.expert_feed_forward_length,
        # The published files are older than the key, and the model was trained without truncation.
        "rope_parameters": _rope_parameters(model, keys) | {"truncate": bool(keys.yarn_truncate)},
    }


def _glm4(model: GgufModel, keys: GgufKeys) -> _Config:
    if any(keys.rope_sections):  # The converter reorders the channels of such a model's heads.
        raise ValueError("rope.dimension_sections marks a GLM-4.1V")
    return {"model_type": "glm4"}


def _deepseek_moe(keys: GgufKeys) -> _Config:
    return {
        "n_routed_experts": keys.expert_count,
        "n_shared_experts": keys.expert_shared_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
        "n_group": keys.expert_group_count or 1,
        "topk_group": keys.expert_group_used_count or 1,
        "norm_topk_prob": keys.expert_weights_norm,
        "routed_scaling_factor": keys.expert_weights_scale or 1.0,
        "first_k_dense_replace": keys.leading_dense_block_count,
    }


def _glm4_moe(model: GgufModel, keys: GgufKeys) -> _Config:
    return _deepseek_moe(keys) | {
        "model_type": "glm4_moe",
        "use_qk_norm": "blk.0.attn_q_norm.weight" in model.tensors,
        "attention_bias": "blk.0.attn_q.bias" in model.tensors,
    }


def _mla(model: GgufModel, keys: GgufKeys) -> _Config:
    """Files from before the keys that end in _mla give a head's sizes under the plain ones."""
    mscale, rope_dim = 10 * keys.yarn_log_multiplier, keys.rotary_dim or 0
    return _deepseek_moe(keys) | {
        "q_lora_rank": keys.q_lora_rank or None,
        "kv_lora_rank": keys.kv_lora_rank,
        "qk_nope_head_dim": (keys.key_length_mla or keys.head_dim) - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": keys.value_length_mla or keys.value_length,
        "rope_parameters": _rope_parameters(model, keys) | {"mscale": mscale, "mscale_all_dim": mscale},
    }


def _deepseek2(model: GgufModel, keys: GgufKeys) -> _Config:
    """The converter also files GLM-4.7-Flash under this name, and only its tokenizer tells it apart."""
    if not any(name.endswith(".exp_probs_b.bias") for name in model.tensors):
        raise ValueError("its router has no correction bias, so it is older than DeepSeek-V3")
    is_glm = model.metadata.get("tokenizer.ggml.pre") == "glm4"
    return _mla(model, keys) | {"model_type": "glm4_moe_lite" if is_glm else "deepseek_v3"}


def _laguna(model: GgufModel, keys: GgufKeys) -> _Config:
    layers, gate = range(keys.num_layers), model.tensors.get("blk.0.attn_gate.weight")
    share = rotary_share(keys.rotary_dim_swa or keys.head_dim, keys.head_dim)
    return _sliding_layers(keys, 4, begins_full=True) | {
        "model_type": "laguna",
        "swa_rope_parameters": {"rope_theta": keys.freq_base_swa, "partial_rotary_factor": share},
        "num_attention_heads_per_layer": keys.head_count if isinstance(keys.head_count, list) else None,
        "gating": "per-element" if gate and gate[1].shape[0] > keys.num_heads else "per-head",
        "mlp_layer_types": [
            "dense" if index < keys.leading_dense_block_count else "sparse" for index in layers
        ],
        "num_experts": keys.expert_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
        "shared_expert_intermediate_size": keys.expert_shared_feed_forward_length,
        "norm_topk_prob": keys.expert_weights_norm,
        "moe_routed_scaling_factor": keys.expert_weights_scale or 1.0,
    }


def _muse_glimmer(model: GgufModel, keys: GgufKeys) -> _Config:
    config, theta = _sliding_layers(keys, 4), keys.freq_base or 1e4
    return config | {
        "model_type": "muse_glimmer_text",
        "layer_rope_theta": [theta if kind == SLIDING else 0 for kind in config["layer_types"]],
        "qk_scale_factor": 1.0,  # The converter stores it as the weight of a norm of the queries.
        "output_multiplier": keys.logit_scale,
        "final_logit_softcapping": keys.final_logit_softcapping,
    }


def _nemotron_h(model: GgufModel, keys: GgufKeys) -> _Config:
    """The tensors tell each layer's type. The lists in the metadata have 0 for the layers of other types."""
    layers = [f"blk.{index}." for index in range(keys.num_layers)]

    def find(name: str) -> list[str]:
        return [layer for layer in layers if layer + name in model.tensors]

    types = {"ssm_in": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}
    by_layer = {layer: kind for module, kind in types.items() for layer in find(f"{module}.weight")}
    widths = [model.tensors[f"{layer}ffn_up.weight"][1].shape[0] for layer in find("ffn_up.weight")]
    kv_heads, moe = keys.head_count_kv, _deepseek_moe(keys) if keys.expert_count else {}
    return moe | {
        "model_type": "nemotron_h",
        "layers_block_type": [by_layer.get(layer, "mlp") for layer in layers],
        "intermediate_size": max(widths, default=None),
        "num_key_value_heads": max(kv_heads, default=0) if isinstance(kv_heads, list) else kv_heads,
        "layer_norm_epsilon": keys.rms_epsilon or keys.layer_norm_epsilon,
        "mamba_num_heads": keys.time_step_rank,
        "mamba_head_dim": keys.inner_size // keys.time_step_rank,
        "n_groups": keys.group_count,
        "ssm_state_size": keys.state_size,
        "conv_kernel": keys.conv_kernel,
        "use_conv_bias": bool(find("ssm_conv1d.bias")),
        "num_experts_per_tok": keys.expert_used_count or None,
        "moe_shared_expert_intermediate_size": keys.expert_shared_feed_forward_length or None,
        "num_nextn_predict_layers": keys.nextn_predict_layers,
        "moe_latent_size": keys.moe_latent_size or None,
    }


# Each value of general.architecture has a function that returns what its config.json adds to the common keys.
ARCHITECTURES: Mapping[str, Callable[[GgufModel, GgufKeys], _Config]] = {
    "cohere2": _cohere2,
    "command-r": _command_r,
    "deepseek2": _deepseek2,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4": _glm4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "laguna": _laguna,
    "llama": _llama,
    "minimax-m2": lambda model, keys: {"model_type": "minimax_m2", "num_local_experts": keys.expert_count},
    "mistral3": lambda model, keys: {"model_type": "ministral3"},
    "mistral4": lambda model, keys: _mla(model, keys) | {"model_type": "mistral4"},
    "muse-glimmer": _muse_glimmer,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "phi3": lambda model, keys: {"model_type": "phi3", "sliding_window": keys.sliding_window},
    "qwen2": lambda model, keys: {"model_type": "qwen2"},
    "qwen2moe": _qwen2_moe,
    # Without images, M-RoPE is plain RoPE, so Qwen-VL's language models are Qwen's.
    "qwen2vl": lambda model, keys: {"model_type": "qwen2"},
    "qwen3vl": lambda model, keys: {"model_type": "qwen3"},
    "qwen3vlmoe": _qwen3_moe,
    "qwen3": lambda model, keys: {"model_type": "qwen3"},
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": lambda model, keys: _qwen3_5_moe(model, keys) | {"model_type": "qwen3_next"},
    "qwen4exp": _qwen4_exp,
    "smollm3": lambda model, keys: {"model_type": "smollm3"},
}
