"""What each `model_type` implies that its config.json does not say. A new architecture is a row here."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace


class Family(msgspec.Struct, frozen=True):
    """The defaults are Llama's."""

    # `rms_plus_one` stores each weight less 1. `layer` subtracts the mean first.
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    # `sandwich` norms the results of attention and MLP too. `parallel` gives both the same input.
    block: Literal["sequential", "sandwich", "parallel"] = "sequential"
    head_norm: Literal["shared", "per_head"] | None = None  # of queries and keys, before RoPE
    query_key_value_bias: bool = False
    interleaved_rope: bool = False  # pairs are neighbours, not half a head apart
    scaled_embeddings: bool = False  # by the root of the hidden size
    # Which layers use `sliding_window`. `layer_types` overrides the last three.
    windowed_layers: Literal["none", "all", "by_default", "from_max_window_layers", "by_pattern"] = "none"
    overflows_float16: bool = False  # its activations do
    fused_on_disk: bool = False  # as qkv_proj and gate_up_proj
    # The module that holds the router, and an expert's gate, up and down matrices.
    expert_names: tuple[str, str, str, str] | None = None
    defaults: Mapping[str, Any] = {}  # transformers' values for keys that config.json leaves out


_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_GEMMA = Family(
    norm="rms_plus_one",
    block="sandwich",
    scaled_embeddings=True,
    windowed_layers="by_pattern",
    overflows_float16=True,
    defaults={
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "sliding_window": 4096,
    },
)

FAMILIES: Mapping[str, Family] = {
    "llama": Family(),
    "mistral": Family(windowed_layers="by_default", defaults=_MISTRAL | {"sliding_window": 4096}),
    "mixtral": Family(
        windowed_layers="all",
        expert_names=("block_sparse_moe", "w1", "w3", "w2"),
        defaults=_MISTRAL
        | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2": Family(query_key_value_bias=True, windowed_layers="from_max_window_layers", defaults=_QWEN),
    "qwen3": Family(
        head_norm="shared", windowed_layers="from_max_window_layers", defaults=_QWEN | {"head_dim": 128}
    ),
    "qwen3_moe": Family(
        head_norm="shared",
        windowed_layers="all",
        expert_names=("mlp", "gate_proj", "up_proj", "down_proj"),
        defaults=_QWEN
        | {"num_key_value_heads": 4, "moe_intermediate_size": 768, "norm_topk_prob": False}
        | {"num_experts": 128, "num_experts_per_tok": 8},
    ),
    "cohere": Family(
        norm="layer",
        block="parallel",
        head_norm="per_head",
        interleaved_rope=True,
        defaults={"max_position_embeddings": 8192, "rope_theta": 5e5, "layer_norm_eps": 1e-5}
        | {"tie_word_embeddings": True, "logit_scale": 0.0625, "use_qk_norm": False},
    ),
    "gemma2": replace(
        _GEMMA,
        defaults={**_GEMMA.defaults, "max_position_embeddings": 8192, "sliding_window_pattern": 2}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3_text": replace(
        _GEMMA,
        head_norm="shared",
        defaults={**_GEMMA.defaults, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
        | {"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    ),
    "phi3": Family(
        windowed_layers="all",
        fused_on_disk=True,
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5},
    ),
}

# Models with an image encoder, of which the language model under `text_config` is served.
TEXT_TYPES: Mapping[str, str] = {"gemma3": "gemma3_text"}
