"""Gives a file from Ollama's own converter the keys and tensor names that llama.cpp's converter writes.

The values of the tensors are the same in both. Any other file's header comes back as it is.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from loaders.checkpoint.gguf_header import Header
from loaders.errors import ModelFolderError

_Metadata = dict[str, Any]
_ARCHITECTURE = "general.architecture"
_PRE_TOKENIZER, _TEMPLATE = "tokenizer.ggml.pre", "tokenizer.chat_template"
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_LAYER_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
_LAYER_TENSOR = re.compile(r"(blk\.[0-9]+\.)(.*)")
# The same file also holds the image and audio encoders, and the MTP head in transformers' layout.
_OTHER_PARTS = ("v.", "a.", "mm.", "mtp.", "vision_tower.", "model.vision_tower.")
# Gemma 3 has no system role, so its instructions begin the first turn.
_GEMMA3_TEMPLATE = r"""{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{{- bos_token -}}
{% for message in (messages[1:] if system else messages) %}
  {{- '<start_of_turn>' ~ ('model' if message.role == 'assistant' else message.role) ~ '\n' -}}
  {{- (system if loop.first else '') ~ message.content | trim ~ '<end_of_turn>\n' -}}
{% endfor %}
{% if add_generation_prompt %}
  {{- '<start_of_turn>model\n' -}}
{% endif %}
"""


def standard_header(name: str, header: Header) -> Header:
    """`name` stands for the file in errors."""
    stored = header.metadata.get(_ARCHITECTURE)
    if not isinstance(stored, str) or stored not in _ARCHITECTURES:
        return header
    if stored == "gptoss" and "blk.0.ffn_gate_up_exps.weight" in header.tensors:
        raise ModelFolderError(f"{name} is from an early version of Ollama. Pull the model again.")
    own: _Metadata = {}
    other: _Metadata = {}
    for key, value in header.metadata.items():
        if not key.startswith(f"{stored}."):
            other[key] = value
        elif not (key.startswith(f"{stored}.rope.") and _is_unset(value)):
            key = key.removeprefix(f"{stored}.")
            own[_KEYS.get(key, key)] = value
    _ARCHITECTURES[stored](own, other, header)
    tensors = {
        _tensor_name(key): entry for key, entry in header.tensors.items() if not key.startswith(_OTHER_PARTS)
    }
    metadata = other | {f"{other[_ARCHITECTURE]}.{key}": value for key, value in own.items()}
    return Header(metadata, header.arrays, tensors)


def _is_unset(value: object) -> bool:
    """Ollama writes these for the RoPE parameters that a config lacks."""
    return value is not False and value in (0, "", "default")


def _tensor_name(name: str) -> str:
    match = _LAYER_TENSOR.fullmatch(name)
    return match[1] + _LAYER_TENSORS.get(match[2], match[2]) if match else name


def _default_pre_tokenizer(other: _Metadata, name: str) -> None:
    if other.get(_PRE_TOKENIZER, "default") == "default":
        other[_PRE_TOKENIZER] = name


def _llama(own: _Metadata, other: _Metadata, header: Header) -> None:
    if "<|start_header_id|>" in str(other.get(_TEMPLATE)):
        _default_pre_tokenizer(other, "llama-bpe")


def _mistral3(own: _Metadata, other: _Metadata, header: Header) -> None:
    _default_pre_tokenizer(other, "tekken")


def _gemma3(own: _Metadata, other: _Metadata, header: Header) -> None:
    """Ollama has these values in its code. Only the sizes with a long context scale RoPE."""
    if "tokenizer.ggml.add_space_prefix" in other:  # Only llama.cpp's converter writes this.
        return
    other["tokenizer.ggml.add_space_prefix"] = False
    other.setdefault(_TEMPLATE, _GEMMA3_TEMPLATE)
    own.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    own.setdefault("rope.freq_base", 1e6)
    if own.get("context_length") == 131072:
        own.setdefault("rope.scaling.factor", 8.0)


def _gemma4(own: _Metadata, other: _Metadata, header: Header) -> None:
    if other.get(_PRE_TOKENIZER) == "gemma4":
        other["tokenizer.ggml.model"] = "gemma4"


def _gpt_oss(own: _Metadata, other: _Metadata, header: Header) -> None:
    other |= {_ARCHITECTURE: "gpt-oss", _PRE_TOKENIZER: "gpt-4o"}
    own.setdefault("expert_feed_forward_length", own.get("feed_forward_length"))
    own.setdefault("rope.scaling.type", "yarn")


def _delta_net(own: _Metadata, other: _Metadata, header: Header) -> None:
    """Ollama counts the KV heads of each layer, with 0 for DeltaNet, and files Qwen3-Next as Qwen3.5."""
    kv_heads = own.get("attention.head_count_kv")
    if not (isinstance(kv_heads, list) and kv_heads):
        return
    own["attention.head_count_kv"] = max(kv_heads)
    own["attention.recurrent_layers"] = [count == 0 for count in kv_heads]
    if "blk.0.ssm_ba.weight" in header.tensors and not own.get("ssm.v_head_reordered"):
        other[_ARCHITECTURE] = "qwen3next"


# Each function mends the keys of the architecture, which it gets without their prefix, and the other keys.
_ARCHITECTURES: Mapping[str, Callable[[_Metadata, _Metadata, Header], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "llama": _llama,
    "mistral3": _mistral3,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _delta_net),
}
