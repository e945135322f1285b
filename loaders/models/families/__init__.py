"""Turns a config.json into a `ModelSpec`, by the config class of its `model_type`.

To add an architecture, subclass `LlamaConfig` in a new file here, list the class in `FAMILIES`, and add a
row to tests/support/families.py, which compares it with transformers. A new kind of sublayer also needs its
statement in `loaders.models.mixers` or `loaders.models.ffn`, and its forward pass in `backends.layers`.
"""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from msgspec.structs import fields, replace

from loaders.models.families import (
    cohere,
    deepseek_v3,
    gemma,
    gemma4,
    glm4,
    gpt_oss,
    laguna,
    llama,
    minimax,
    mistral,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen,
    qwen3_5,
    qwen4,
    qwen_vl,
    smollm3,
)
from loaders.models.spec import ModelSpec

FAMILIES: Mapping[str, type[llama.LlamaConfig]] = {
    "cohere": cohere.CohereConfig,
    "cohere2": cohere.Cohere2Config,
    "deepseek_v3": deepseek_v3.DeepseekV3Config,
    "gemma2": gemma.Gemma2Config,
    "gemma3_text": gemma.Gemma3Config,
    "gemma4_text": gemma4.Gemma4Config,
    "gemma4_unified_text": gemma4.Gemma4UnifiedConfig,
    "glm4": glm4.Glm4Config,
    "glm4_moe": glm4.Glm4MoeConfig,
    "glm4_moe_lite": deepseek_v3.Glm4MoeLiteConfig,
    "gpt_oss": gpt_oss.GptOssConfig,
    "laguna": laguna.LagunaConfig,
    "llama": llama.LlamaConfig,
    "minimax_m2": minimax.MiniMaxM2Config,
    "ministral3": mistral.Ministral3Config,
    "mistral": mistral.MistralConfig,
    "mistral4": deepseek_v3.Mistral4Config,
    "mixtral": mistral.MixtralConfig,
    "muse_glimmer_text": muse_glimmer.MuseGlimmerConfig,
    "nemotron_h": nemotron_h.NemotronHConfig,
    "phi3": phi3.Phi3Config,
    "qwen2": qwen.Qwen2Config,
    "qwen2_5_vl_text": qwen_vl.Qwen25VlConfig,
    "qwen2_moe": qwen.Qwen2MoeConfig,
    "qwen3": qwen.Qwen3Config,
    "qwen3_5_moe_text": qwen3_5.Qwen35MoeConfig,
    "qwen3_5_text": qwen3_5.Qwen35Config,
    "qwen3_moe": qwen.Qwen3MoeConfig,
    "qwen3_next": qwen3_5.Qwen3NextConfig,
    "qwen3_vl_moe_text": qwen_vl.Qwen3VlMoeConfig,
    "qwen3_vl_text": qwen_vl.Qwen3VlConfig,
    "qwen4_exp_text": qwen4.Qwen4ExpConfig,
    "qwen4_moe_text": qwen4.Qwen4MoeConfig,
    "qwen4_text": qwen4.Qwen4Config,
    "smollm3": smollm3.SmolLM3Config,
}
# The families that each multimodal model_type may have as its text_config. The first is the default.
_TEXT_FAMILIES: Mapping[str, Mapping[str, type[llama.LlamaConfig]]] = {
    **{
        outer: {name: config} for name, config in FAMILIES.items() if (outer := config.family.multimodal_type)
    },
    "idefics3": {"llama": llama.LlamaConfig},
    "mistral3": {
        "mistral": mistral.Mistral3Config,
        "ministral3": mistral.Ministral3Config,
        "mistral4": deepseek_v3.Mistral4Config,
    },
}


def spec_from_config(content: dict[str, Any], with_mtp: bool = False) -> ModelSpec:
    """Raises ValueError for a config that gpuloom would not compute exactly as transformers does."""
    model_type, known = content.get("model_type"), sorted([*FAMILIES, *_TEXT_FAMILIES])
    if model_type not in known:
        raise ValueError(f"gpuloom cannot run model_type {model_type!r}. It runs: {', '.join(known)}")
    if model_type in _TEXT_FAMILIES:
        content = _text_config(content)
    config_class = _TEXT_FAMILIES.get(model_type, FAMILIES)[content["model_type"]]
    # A null turns an optional feature off. For any other key it means the default.
    optional = {field.name for field in fields(config_class) if type(None) in get_args(field.type)}
    values = {key: value for key, value in content.items() if value is not None or key in optional}
    config = msgspec.convert(values, config_class)
    return replace(config.to_spec(), mtp=config.mtp_layer() if with_mtp else None)


def _text_config(content: dict[str, Any]) -> dict[str, Any]:
    outer_type = content["model_type"]
    families = _TEXT_FAMILIES[outer_type]
    top_level = content if any(config.may_lack_text_config for config in families.values()) else None
    text = msgspec.convert(content.get("text_config", top_level), dict[str, Any])
    text_types, text_type = list(families), text.get("model_type")
    if text_type not in text_types:
        if len(text_types) > 1 and text_type is not None:
            raise ValueError(
                f"gpuloom cannot run a {outer_type} whose text_config has model_type {text_type!r}"
            )
        text_type = text_types[0]
    inherited = {key: content.get(key) for key in ("dtype", "torch_dtype", "tie_word_embeddings")}
    tied = {"tie_word_embeddings": True} if content.get("tie_word_embeddings") is True else {}
    return inherited | text | tied | {"model_type": text_type}
