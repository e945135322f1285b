"""Turns a config.json into a `ModelSpec`, by the config class of its `model_type`.

To add an architecture, subclass `LlamaConfig` in a new file here, list the class in `FAMILIES`, and add a
row to tests/support/families.py, which compares it with transformers. A new kind of layer also needs its
tensors in `loaders.models.tensors`, its forward pass in `backends.layers` and its memory in the planner.
"""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from msgspec.structs import fields

from loaders.models.families import cohere, gemma, llama, mistral, phi3, qwen
from loaders.models.spec import ModelSpec

FAMILIES: Mapping[str, type[llama.LlamaConfig]] = {
    "cohere": cohere.CohereConfig,
    "gemma2": gemma.Gemma2Config,
    "gemma3_text": gemma.Gemma3Config,
    "llama": llama.LlamaConfig,
    "mistral": mistral.MistralConfig,
    "mixtral": mistral.MixtralConfig,
    "phi3": phi3.Phi3Config,
    "qwen2": qwen.Qwen2Config,
    "qwen3": qwen.Qwen3Config,
    "qwen3_moe": qwen.Qwen3MoeConfig,
}
_TEXT_TYPES = {outer: name for name, config in FAMILIES.items() if (outer := config.family.multimodal_type)}


def spec_from_config(content: dict[str, Any]) -> ModelSpec:
    """Raises ValueError for a config that gpuloom would not compute exactly as transformers does."""
    model_type, known = content.get("model_type"), sorted([*FAMILIES, *_TEXT_TYPES])
    if model_type not in known:
        raise ValueError(f"gpuloom cannot run model_type {model_type!r}. It runs: {', '.join(known)}")
    if model_type in _TEXT_TYPES:
        outer = {key: content.get(key) for key in ("dtype", "torch_dtype")}
        content = outer | msgspec.convert(content.get("text_config"), dict[str, Any])
        content["model_type"] = _TEXT_TYPES[model_type]
    config_class = FAMILIES[content["model_type"]]
    # A null turns an optional feature off. For any other key it means the default.
    optional = {field.name for field in fields(config_class) if type(None) in get_args(field.type)}
    values = {key: value for key, value in content.items() if value is not None or key in optional}
    return msgspec.convert(values, config_class).to_spec()
