"""Reads a model's config.json."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from loaders.checkpoint.finder import choose_files, stored_values
from loaders.checkpoint.unsupported import refuse_foreign_folder
from loaders.checkpoint.weight_files import read_floats
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object
from loaders.models.families import FAMILIES, TEXT_TYPES, Family
from loaders.models.quantization_config import quantization_config_of, read_weight_format, with_side_file
from loaders.models.rope import Count, Positive, Rope, read_rope
from loaders.models.spec import Activation, Experts, ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, TensorInfo
from loaders.models.tensors import EMBEDDING, LM_HEAD

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_FULL, _WINDOWED = "full_attention", "sliding_attention"

Few = Annotated[int, msgspec.Meta(gt=0, le=1024)]


class _Config(msgspec.Struct):
    """The keys that we read, with transformers' defaults for Llama."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Few
    num_attention_heads: Few
    vocab_size: Count
    num_key_value_heads: Few | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None

    rms_norm_eps: Positive = 1e-6
    layer_norm_eps: Positive | None = None
    hidden_act: str = "silu"
    hidden_activation: str | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    use_qk_norm: bool = True
    use_bidirectional_attention: bool = False
    is_causal: bool = True
    query_pre_attn_scalar: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    logit_scale: Positive = 1.0

    rope_theta: Positive = 10000.0
    rope_local_base_freq: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None

    sliding_window: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    use_sliding_window: bool = True
    sliding_window_pattern: Count = 1
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    num_local_experts: Few | None = None
    num_experts: Few = 1
    num_experts_per_tok: Few = 1
    moe_intermediate_size: Count | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] = []


def read_model_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    refuse_foreign_folder(folder)
    try:
        content = with_side_file(read_json_object(path), folder)
        spec = parse_model_spec(content)
    except msgspec.ValidationError as error:
        raise ModelFolderError(f"{path}: {error}. Download the file again.") from None
    except ValueError as error:
        raise ModelFolderError(f"{path}: {error}.") from None
    return with_stored_head(folder, spec, content.get("architectures"))


def parse_model_spec(content: dict[str, Any]) -> ModelSpec:
    """Raises ValueError for anything that would make us compute another model than the file describes."""
    model_type, quantization = content.get("model_type"), quantization_config_of(content)
    if not isinstance(model_type, str) or model_type not in (*FAMILIES, *TEXT_TYPES):
        known = ", ".join(sorted([*FAMILIES, *TEXT_TYPES]))
        raise ValueError(f"gpuloom cannot run model_type {model_type!r}. It runs: {known}")
    if model_type in TEXT_TYPES:
        outer = {key: content.get(key) for key in ("dtype", "torch_dtype")}
        content = outer | msgspec.convert(content.get("text_config"), dict[str, Any])
        model_type = TEXT_TYPES[model_type]
    family = FAMILIES[model_type]
    # A null switches a feature off, where a key that is absent takes the family's default.
    given = {key: value for key, value in {**family.defaults, **content}.items() if value is not None}
    config = msgspec.convert(given, _Config)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    _refuse_what_cannot_run(config, head_dim)
    rope, windowed_rope = _read_ropes(config, head_dim)
    windowed_layers = _windowed_layers(config, family)
    spec = ModelSpec(
        model_type=model_type,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        intermediate_size=(family.expert_names and config.moe_intermediate_size) or config.intermediate_size,
        vocab_size=config.vocab_size,
        max_position_embeddings=max(config.max_position_embeddings, rope.extended_context),
        tie_word_embeddings=config.tie_word_embeddings,
        checkpoint_dtype=config.dtype or config.torch_dtype or "bfloat16",
        norm_eps=(family.norm == "layer" and config.layer_norm_eps) or config.rms_norm_eps,
        hidden_act=_ACTIVATIONS[config.hidden_activation or config.hidden_act],
        experts=_read_experts(config) if family.expert_names else None,
        qk_norm=family.head_norm if config.use_qk_norm else None,
        qkv_bias=family.query_key_value_bias or config.attention_bias,
        o_proj_bias=config.attention_bias and not family.query_key_value_bias,
        query_pre_attn_scalar=config.query_pre_attn_scalar,
        attn_logit_softcapping=config.attn_logit_softcapping or 0.0,
        final_logit_softcapping=config.final_logit_softcapping or 0.0,
        logit_scale=config.logit_scale,
        rope=rope,
        sliding_window=config.sliding_window if windowed_layers else 0,
        sliding_layers=windowed_layers,
        sliding_rope=windowed_rope,
    )
    return msgspec.structs.replace(spec, weight_format=read_weight_format(quantization, spec))


def _refuse_what_cannot_run(config: _Config, head_dim: int) -> None:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads or 1
    if (activation := config.hidden_activation or config.hidden_act) not in _ACTIVATIONS:
        raise ValueError(f"the activation {activation!r} is not supported. Known: {', '.join(_ACTIVATIONS)}")
    if config.mlp_bias:
        raise ValueError("mlp_bias is not supported")
    if config.use_bidirectional_attention or not config.is_causal:
        key = "use_bidirectional_attention" if config.is_causal else "is_causal: false"
        raise ValueError(f"{key} makes this an encoder. Load it as embeddings.embedding_model_name")
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    if head_dim % 2 or not 4 <= head_dim <= 256:
        raise ValueError(f"the head size is {head_dim}; it must be even, and from 4 to 256")


def _read_ropes(config: _Config, head_dim: int) -> tuple[Rope, Rope | None]:
    def read(theta: float, stated: object) -> Rope:
        given = {"rope_theta": theta, "partial_rotary_factor": config.partial_rotary_factor}
        given |= msgspec.convert(stated or {}, dict[str, Any])
        if config.original_max_position_embeddings:
            given["original_max_position_embeddings"] = config.original_max_position_embeddings
        return read_rope(given, config.max_position_embeddings, head_dim)

    parameters = config.rope_parameters or {}
    by_kind = parameters if _FULL in parameters or _WINDOWED in parameters else {_FULL: parameters}
    full = msgspec.convert(by_kind.get(_FULL) or {}, dict[str, Any])
    rope = read(full.get("rope_theta", config.rope_theta), config.rope_scaling or full)
    local_theta = config.rope_local_base_freq
    return rope, read(local_theta, by_kind.get(_WINDOWED)) if local_theta else None


def _windowed_layers(config: _Config, family: Family) -> frozenset[int]:
    layers = range(config.num_hidden_layers)
    if family.windowed_layers == "none" or not (config.sliding_window and config.use_sliding_window):
        return frozenset()
    if family.windowed_layers == "all":
        return frozenset(layers)
    if (kinds := config.layer_types) is not None:
        if len(kinds) < len(layers) or not set(kinds) <= {_FULL, _WINDOWED}:
            raise ValueError(f"layer_types must have {_FULL} or {_WINDOWED} for each of {len(layers)} layers")
        return frozenset(layer for layer in layers if kinds[layer] == _WINDOWED)
    if family.windowed_layers == "by_default":
        return frozenset(layers)
    if family.windowed_layers == "by_pattern":
        return frozenset(layer for layer in layers if (layer + 1) % config.sliding_window_pattern)
    return frozenset(layer for layer in layers if layer >= config.max_window_layers)


def _read_experts(config: _Config) -> Experts:
    if config.decoder_sparse_step != 1 or config.mlp_only_layers:
        raise ValueError("layers without experts (decoder_sparse_step, mlp_only_layers) are not supported")
    experts = Experts(
        config.num_local_experts or config.num_experts, config.num_experts_per_tok, config.norm_topk_prob
    )
    if experts.top_k > experts.num_experts:
        raise ValueError(f"num_experts_per_tok is {experts.top_k}, of only {experts.num_experts} experts")
    return experts


_COMPARED_ROWS = 256


def with_stored_head(folder: Path, spec: ModelSpec, class_names: object) -> ModelSpec:
    """`class_names` is what config.json has under `architectures`."""
    try:
        index = choose_files(folder, spec)
    except ModelFolderError:
        return spec  # A plan needs no weights, and a load reports what is wrong with them.
    embedding, head = (stored_values(index, spec, name) for name in (EMBEDDING, LM_HEAD))
    if spec.tie_word_embeddings and embedding and head and not _are_equal(embedding, head):
        return replace(spec, tie_word_embeddings=False, untied_by_checkpoint=True)
    # A causal LM's last shard often holds only the head, so its absence alone does not make a bare decoder.
    saved_bare = index.prefix.split(".")[-2:] != ["model", ""] or _names_base_model(class_names)
    if saved_bare and embedding and not (head or spec.tie_word_embeddings or index.damage):
        return replace(spec, tie_word_embeddings=True, has_lm_head=False)
    return spec


def _names_base_model(class_names: object) -> bool:
    return isinstance(class_names, list) and any(str(name).endswith("Model") for name in class_names)


@lru_cache(maxsize=64)  # Every reload asks again. A Place includes its file's size and mtime.
def _are_equal(first: TensorInfo, second: TensorInfo) -> bool:
    """Compares every value, because a fine-tune may have changed only the rows of a few added tokens."""
    if replace(first, name=second.name) == second:  # torch.save stores tied tensors once
        return True
    is_comparable = first.shape == second.shape and len(first.shape) == 2
    if not is_comparable or not {first.dtype, second.dtype} <= set(FLOAT_DTYPES):
        return False
    rows = first.shape[0]
    for start in range(0, rows, _COMPARED_ROWS):
        stop = min(start + _COMPARED_ROWS, rows)
        ours, theirs = (read_floats(place.sliced(0, start, stop)) for place in (first, second))
        if not np.array_equal(ours, theirs):
            return False
    return True
