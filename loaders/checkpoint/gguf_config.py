"""Derives a `ModelSpec` from a GGUF file, by translating its metadata into the family's config.json.

Where the metadata is silent, the values are those that llama.cpp assumes.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import field
from msgspec.structs import replace

from loaders.checkpoint.gguf_file import ROPE_TENSORS, GgufModel
from loaders.checkpoint.gguf_tensors import GgufTensors
from loaders.errors import ModelFolderError
from loaders.models.families import spec_from_config
from loaders.models.families.llama import FULL, SLIDING, SmallCount, Window
from loaders.models.families.qwen3_5 import LINEAR
from loaders.models.mixers import Attention, GatedDeltaNet
from loaders.models.rope import Count, Positive
from loaders.models.spec import LayerSpec, ModelSpec

_Config = dict[str, Any]
_FREQ_FACTORS, _SHORT_FACTORS, _LONG_FACTORS = ROPE_TENSORS
_OLLAMA_KEYS = (
    *("rope.global.freq_base", "rope.local.freq_base", "rope.scaling.beta_fast", "rope.scaling_beta"),
    *("rope.scaling.mscale_all_dim", "rope.mrope_interleaved", "ssm.v_head_reordered", "mm.tokens_per_image"),
)


class _Keys(msgspec.Struct, kw_only=True):
    """The metadata under the architecture's name. A list has a value for each layer."""

    block_count: SmallCount
    context_length: Count
    embedding_length: Count
    feed_forward_length: Window | list[Count] = 0
    nextn_predict_layers: Window = 0
    pooling_type: int = 0
    logit_scale: Positive = 1.0
    attn_logit_softcapping: float = 50.0
    final_logit_softcapping: float | None = None
    embedding_length_per_layer_input: Window = 0
    full_attention_interval: Count = 4
    expert_count: Window = 0
    expert_used_count: Window = 0
    expert_feed_forward_length: Window = 0
    expert_shared_feed_forward_length: Window = 0

    head_count: SmallCount = field(name="attention.head_count")
    head_count_kv: SmallCount | list[SmallCount] | None = field(name="attention.head_count_kv", default=None)
    key_length: Count | None = field(name="attention.key_length", default=None)
    key_length_swa: Count | None = field(name="attention.key_length_swa", default=None)
    rms_epsilon: Positive | None = field(name="attention.layer_norm_rms_epsilon", default=None)
    layer_norm_epsilon: Positive | None = field(name="attention.layer_norm_epsilon", default=None)
    causal: bool = field(name="attention.causal", default=True)
    sliding_window: Window | None = field(name="attention.sliding_window", default=None)
    sliding_pattern: Count | list[bool] | None = field(name="attention.sliding_window_pattern", default=None)
    shared_kv_layers: Window = field(name="attention.shared_kv_layers", default=0)
    recurrent_layers: list[bool] | None = field(name="attention.recurrent_layers", default=None)
    temperature_scale: float = field(name="attention.temperature_scale", default=0.0)

    rotary_dim: Count | None = field(name="rope.dimension_count", default=None)
    freq_base: Positive | None = field(name="rope.freq_base", default=None)
    freq_base_swa: Positive = field(name="rope.freq_base_swa", default=1e4)
    scale_linear: float = field(name="rope.scale_linear", default=0.0)  # the old name of the factor
    scaling: Literal["none", "linear", "yarn", "longrope"] = field(name="rope.scaling.type", default="linear")
    factor: float = field(name="rope.scaling.factor", default=0.0)
    original_context: Count | None = field(name="rope.scaling.original_context_length", default=None)
    attn_factor: Positive = field(name="rope.scaling.attn_factor", default=1.0)
    yarn_attn_factor: Positive | None = field(name="rope.scaling.yarn_attn_factor", default=None)
    yarn_beta_fast: Positive | None = field(name="rope.scaling.yarn_beta_fast", default=None)
    yarn_beta_slow: Positive | None = field(name="rope.scaling.yarn_beta_slow", default=None)
    yarn_log_multiplier: float = field(name="rope.scaling.yarn_log_multiplier", default=0.0)
    yarn_truncate: bool | None = field(name="rope.scaling.yarn_truncate", default=None)

    conv_kernel: Window = field(name="ssm.conv_kernel", default=0)
    state_size: Window = field(name="ssm.state_size", default=0)
    group_count: Window = field(name="ssm.group_count", default=0)
    time_step_rank: Count = field(name="ssm.time_step_rank", default=1)
    inner_size: Window = field(name="ssm.inner_size", default=0)

    @property
    def num_layers(self) -> int:
        return self.block_count - self.nextn_predict_layers

    @property
    def head_dim(self) -> int:
        return self.key_length or max(1, self.embedding_length // self.head_count)


def read_gguf_spec(model: GgufModel, with_mtp: bool = False) -> ModelSpec:
    architecture = _read_architecture(model)
    keys = model.read_keys(f"{architecture}.", _Keys)
    if keys.pooling_type or not keys.causal:
        raise ModelFolderError(
            f"{model.name} is an embedding model or a reranker, which gpuloom does not read from GGUF. "
            "Name its Hugging Face repository."
        )
    try:
        if not (keys.rms_epsilon or keys.layer_norm_epsilon):
            raise ValueError("it lacks attention.layer_norm_rms_epsilon")
        config = _common_config(model, keys) | _ARCHITECTURES[architecture](model, keys)
        spec = spec_from_config(config, with_mtp and keys.nextn_predict_layers > 0)
        if spec.rope.rope_type != "proportional":
            spec = _with_freq_factors(spec, model.rope_factors.get(_FREQ_FACTORS, ()))
    except ValueError as error:
        raise ModelFolderError(f"{model.name} has metadata that gpuloom cannot run: {error}.") from None
    if spec.family.norm == "rms_plus_one":  # The converter has added the 1.
        spec = replace(spec, family=replace(spec.family, norm="rms"))
    spec = spec.map_layers(lambda layer: _as_stored(model, layer))
    return GgufTensors(model, spec).with_stored_formats()


def _read_architecture(model: GgufModel) -> str:
    architecture, kind = model.metadata.get("general.architecture"), model.metadata.get("general.type")
    if architecture == "clip" or kind in ("mmproj", "adapter", "imatrix"):
        what = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix"}.get(
            str(kind), "an image encoder"
        )
        raise ModelFolderError(
            f"{model.name} is {what}, and not a language model. Name the model's own file."
        )
    if _is_ollamas_own(model, architecture):
        raise ModelFolderError(
            f"{model.name} is in the layout of Ollama's own converter, which gpuloom does not read. Use a "
            "GGUF version of the model from the Hugging Face hub, as in model_name: OWNER/REPO:Q4_K_M."
        )
    if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
        raise ModelFolderError(
            f"{model.name} has the architecture {architecture!r:.100}, which gpuloom cannot run. "
            f"From GGUF it runs: {', '.join(sorted(_ARCHITECTURES))}."
        )
    if "prism.hadamard.version" in model.metadata:
        raise ModelFolderError(f"{model.name} has Hadamard-rotated weights, which gpuloom does not read.")
    return architecture


def _is_ollamas_own(model: GgufModel, architecture: object) -> bool:
    """For some families Ollama writes other keys and tensors than llama.cpp, under the same architecture."""
    metadata = model.metadata
    return (
        architecture == "gptoss"
        or any(f"{architecture}.{key}" in metadata for key in _OLLAMA_KEYS)
        or any(
            name.startswith(("v.", "a.", "mm.", "mtp.")) or name.endswith(".ssm_dt") for name in model.tensors
        )
        or (architecture == "gemma3" and "tokenizer.ggml.add_padding_token" in metadata)
        or (architecture == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama")
    )


def _as_stored(model: GgufModel, layer: LayerSpec) -> LayerSpec:
    """Only the tensors tell of biases, and of whether Qwen3-Next's input projections were taken apart."""

    def has(tensor: str) -> bool:
        return f"blk.0.{tensor}" in model.tensors

    if isinstance(layer.mixer, Attention):
        qkv_bias, o_proj_bias = has("attn_q.bias") or has("attn_qkv.bias"), has("attn_output.bias")
        return replace(layer, mixer=replace(layer.mixer, qkv_bias=qkv_bias, o_proj_bias=o_proj_bias))
    if isinstance(layer.mixer, GatedDeltaNet):
        return replace(layer, mixer=replace(layer.mixer, fused_on_disk=has("ssm_in.weight")))
    return layer


def _with_freq_factors(spec: ModelSpec, factors: tuple[float, ...]) -> ModelSpec:
    """Llama 3's RoPE scaling is stored only as its result."""
    count = spec.rope.rotary_dim(spec.attention.head_dim) // 2
    if factors and (len(factors) != count or not all(factor > 0 for factor in factors)):
        raise ValueError(f"{_FREQ_FACTORS} must have {count} positive numbers")
    return replace(spec, rope=replace(spec.rope, freq_factors=factors))


def _common_config(model: GgufModel, keys: _Keys) -> _Config:
    if (embedding := model.tensors.get("token_embd.weight")) is None:
        raise ModelFolderError(f"{model.name} has no token_embd.weight, so it is not a whole model.")
    return {
        "num_hidden_layers": keys.num_layers,
        "hidden_size": keys.embedding_length,
        "intermediate_size": keys.feed_forward_length or None,
        "vocab_size": embedding[1].shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "num_attention_heads": keys.head_count,
        "num_key_value_heads": keys.head_count_kv,
        "head_dim": keys.head_dim,
        "rms_norm_eps": keys.rms_epsilon,
        "max_position_embeddings": keys.context_length,
        "original_max_position_embeddings": keys.original_context,
        "rope_parameters": _rope_parameters(model, keys),
        "num_experts_per_tok": keys.expert_used_count,
    }


def _rope_parameters(model: GgufModel, keys: _Keys) -> _Config:
    rotary_dim, factor = keys.rotary_dim or keys.head_dim, keys.factor or keys.scale_linear
    parameters = {
        "rope_theta": keys.freq_base or 1e4,
        # The product with the head size is rounded down, and must not fall short by a rounding error.
        "partial_rotary_factor": min(1.0, rotary_dim / keys.head_dim + 1e-9),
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


def _sliding_layers(keys: _Keys, default_period: int) -> _Config:
    pattern = keys.sliding_pattern or default_period
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern > 0 for index in range(keys.num_layers)]
    return {
        "sliding_window": keys.sliding_window,
        "layer_types": [SLIDING if own else FULL for own in pattern],
    }


def _llama(model: GgufModel, keys: _Keys) -> _Config:
    """The converter also files Mistral and Mixtral under this name, without their sliding window."""
    if keys.expert_count:
        return {"model_type": "mixtral", "num_local_experts": keys.expert_count}
    return {"model_type": "llama"}


def _qwen3_moe(model: GgufModel, keys: _Keys) -> _Config:
    return {
        "model_type": "qwen3_moe",
        "num_experts": keys.expert_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
        "norm_topk_prob": True,
    }


def _qwen3_5(model: GgufModel, keys: _Keys) -> _Config:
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


def _qwen3_5_moe(model: GgufModel, keys: _Keys) -> _Config:
    shared = {"shared_expert_intermediate_size": keys.expert_shared_feed_forward_length}
    return _qwen3_5(model, keys) | _qwen3_moe(model, keys) | shared | {"model_type": "qwen3_5_moe_text"}


def _command_r(model: GgufModel, keys: _Keys) -> _Config:
    return {
        "model_type": "cohere",
        "logit_scale": keys.logit_scale,
        "layer_norm_eps": keys.layer_norm_epsilon,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in model.tensors,
    }


def _query_scalar(keys: _Keys, layers_of_27b: int) -> int:
    """No key holds it. It is the head size, except in the 27B models."""
    return keys.embedding_length // keys.head_count if keys.num_layers == layers_of_27b else keys.head_dim


def _gemma2(model: GgufModel, keys: _Keys) -> _Config:
    return _sliding_layers(keys, 2) | {
        "model_type": "gemma2",
        "sliding_window": keys.sliding_window or 4096,
        "query_pre_attn_scalar": _query_scalar(keys, 46),
        "attn_logit_softcapping": keys.attn_logit_softcapping,
        "final_logit_softcapping": keys.final_logit_softcapping or 30.0,
    }


def _gemma3(model: GgufModel, keys: _Keys) -> _Config:
    return _sliding_layers(keys, 6) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _query_scalar(keys, 62),
        "final_logit_softcapping": keys.final_logit_softcapping or None,
        "rope_local_base_freq": keys.freq_base_swa,
    }


def _gemma4(model: GgufModel, keys: _Keys) -> _Config:
    config, count = _gemma3(model, keys), keys.num_layers
    kv_heads, widths = (
        value if isinstance(value, list) else [value or 0] * count
        for value in (keys.head_count_kv, keys.feed_forward_length)
    )
    if not len(kv_heads) == len(widths) == len(config["layer_types"]) == count > 0:
        raise ValueError(f"each of its lists must have a value for each of {count} layers")
    full_layers = [index for index, kind in enumerate(config["layer_types"]) if kind == FULL]
    # The frequencies that do not rotate are divided by 1e30.
    factors = model.rope_factors.get(_FREQ_FACTORS, (1.0,))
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


def _gpt_oss(model: GgufModel, keys: _Keys) -> _Config:
    return _sliding_layers(keys, 2) | {
        "model_type": "gpt_oss",
        "num_local_experts": keys.expert_count,
        "intermediate_size": keys.expert_feed_forward_length,
        # The published files are older than the key, and the model was trained without truncation.
        "rope_parameters": _rope_parameters(model, keys) | {"truncate": bool(keys.yarn_truncate)},
    }


# Each value of general.architecture has a function that returns what its config.json adds to the common keys.
_ARCHITECTURES: Mapping[str, Callable[[GgufModel, _Keys], _Config]] = {
    "command-r": _command_r,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "mistral3": lambda model, keys: {"model_type": "ministral3"},
    "phi3": lambda model, keys: {"model_type": "phi3", "sliding_window": keys.sliding_window},
    "qwen2": lambda model, keys: {"model_type": "qwen2"},
    "qwen3": lambda model, keys: {"model_type": "qwen3"},
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": lambda model, keys: _qwen3_5_moe(model, keys) | {"model_type": "qwen3_next"},
}
