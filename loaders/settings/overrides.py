"""Applies a model's settings to its spec: RoPE scaling, top-k experts, and the weight and cache formats."""

import re
from collections.abc import Callable
from itertools import chain

import msgspec
from msgspec.structs import replace

from loaders.errors import GpuloomError
from loaders.models.ffn import MoE
from loaders.models.mixers import AnyAttention, Attention
from loaders.models.quantization_config import quantized_on_load, weight_kinds
from loaders.models.rope import read_rope
from loaders.models.spec import CacheFormat, ModelSpec
from loaders.models.weight_format import WeightFormat
from loaders.models.weights import ANY_EXPERT
from loaders.settings.model import ModelSettings

INT4_GROUP_SIZE = 128
_FP8_BLOCK_COLUMNS = 128

_CACHE_FORMATS: dict[str, CacheFormat] = {"FP16": "FP16", "FP8": "FP8", "Q8": "Q8", "Q4": "Q4"}
_DRAFT_KEYS = re.compile("(?=rope_scale|rope_alpha|cache_mode)")  # A draft's keys are these with a prefix.
# These belong to the trained model, whatever its context length, so `rope_scaling` need not repeat them.
_TRAINED_ROPE_KEYS = (
    *("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta"),
    *("mscale", "mscale_all_dim", "truncate"),
)

_Note = Callable[[str], None]


def apply_overrides(spec: ModelSpec, settings: ModelSettings) -> tuple[ModelSpec, tuple[str, ...]]:
    """Returns the spec as it will run, and a note wherever that differs from config.json or the settings."""
    notes: list[str] = []
    if spec.untied_by_checkpoint:
        notes.append("The checkpoint has a different lm_head despite tie_word_embeddings, and it is used.")
    if not spec.has_lm_head:
        notes.append("The checkpoint has no lm_head, so the model serves embeddings and cannot generate.")
    for override in (_with_rope, _with_experts, _with_weight_format, _with_activations, _with_cache_format):
        spec = override(spec, settings, notes.append)
    if spec.draft:
        if not spec.draft.has_lm_head:
            raise GpuloomError(f"The draft model of {settings.served_id} has no lm_head, so it cannot draft.")
        draft, draft_notes = apply_overrides(spec.draft, _draft_settings(settings))
        spec = replace(spec, draft=draft)
        notes += [f"For the draft: {_DRAFT_KEYS.sub('draft_', note)}" for note in draft_notes]
    return spec, tuple(notes)


def _draft_settings(settings: ModelSettings) -> ModelSettings:
    """The draft model inherits only max_seq_len. Its weights keep the format of its checkpoint."""
    draft = settings.draft_model
    return ModelSettings.model_construct(
        max_seq_len=settings.max_seq_len,
        rope_scale=draft.draft_rope_scale,
        rope_alpha=draft.draft_rope_alpha,
        cache_mode=draft.draft_cache_mode,
    )


def _with_rope(spec: ModelSpec, settings: ModelSettings, note: _Note) -> ModelSpec:
    rope, base_len = spec.rope, settings.override_base_seq_len or spec.max_position_embeddings
    mixers = (layer.mixer for layer in spec.layers if isinstance(layer.mixer, AnyAttention))
    if all(isinstance(mixer, Attention) and not mixer.uses_rope for mixer in mixers):
        if keys := [key for key in ("rope_scaling", "rope_scale", "rope_alpha") if getattr(settings, key)]:
            note(f"{' and '.join(keys)} cannot apply, as this model has no RoPE.")
        return replace(spec, max_position_embeddings=base_len)
    if settings.rope_scaling:
        kept = {key: getattr(rope, key) for key in _TRAINED_ROPE_KEYS}
        if rope.rope_type == "proportional":
            raise GpuloomError(f"rope_scaling cannot replace the proportional RoPE of {settings.served_id}.")
        trained_len = rope.original_max_position_embeddings if rope.extended_context else base_len
        try:
            rope = read_rope(kept | settings.rope_scaling, trained_len, spec.attention.head_dim)
        except (ValueError, msgspec.ValidationError) as error:
            raise GpuloomError(f"rope_scaling of {settings.served_id}: {error}.") from None
        base_len = settings.override_base_seq_len or rope.extended_context or trained_len
        note(f"rope_scaling sets {rope.rope_type} RoPE, factor {rope.factor:g}, theta {rope.rope_theta:g}.")
    if scale := settings.rope_scale:
        is_linear = rope.rope_type == "linear"
        rope = replace(rope, factor=scale) if is_linear else replace(rope, position_divisor=scale)
        note(f"rope_scale divides every position by {scale:g}.")

    alpha, ratio = settings.rope_alpha, (settings.max_seq_len or base_len) / base_len
    is_scaled = settings.rope_scaling or rope.rope_type in ("dynamic", "yarn", "longrope")
    if alpha is None and ratio > 1 and not is_scaled:
        alpha = 0.28833 * ratio**2 + 0.80541 * ratio - 0.13436  # TabbyAPI's fit for NTK scaling
        note(
            f"max_seq_len is {ratio:g} times the model's {base_len:,}, so rope_alpha is {alpha:.5f}. "
            "Set it to 1 for no such scaling."
        )
    elif alpha not in (None, 1):
        note(f"rope_alpha applies NTK scaling by {alpha:g} to RoPE.")
    return replace(spec, rope=replace(rope, alpha=alpha or 1.0), max_position_embeddings=base_len)


def _with_experts(spec: ModelSpec, settings: ModelSettings, note: _Note) -> ModelSpec:
    experts, top_k = spec.moe, settings.num_experts_per_token
    if top_k is None:
        return spec
    if experts is None:
        note("num_experts_per_token has no effect, as this model has no experts.")
        return spec
    if top_k > experts.max_top_k:
        count = f"{experts.max_top_k} experts" + " in a token's groups" * experts.scoring.is_grouped
        raise GpuloomError(f"num_experts_per_token is {top_k}, but {settings.served_id} has {count}.")
    if top_k != experts.top_k:
        note(f"Each token goes to {top_k} experts, where the model was trained with {experts.top_k}.")
    return spec.map_layers(
        lambda layer: (
            replace(layer, ffn=replace(layer.ffn, top_k=top_k)) if isinstance(layer.ffn, MoE) else layer
        )
    )


def _with_weight_format(spec: ModelSpec, settings: ModelSettings, note: _Note) -> ModelSpec:
    stored, kind = weight_kinds(spec), settings.quantization
    if stored and kind != "none" and stored != {kind}:
        kinds = " and ".join(sorted(stored))
        note(f"quantization: {kind} has no effect, as the checkpoint is {kinds} already.")
    if stored or kind == "none":
        return spec
    grouped = kind == "int4"
    return quantized_on_load(spec, WeightFormat(kind, INT4_GROUP_SIZE * grouped, has_zeros=grouped))


def _with_activations(spec: ModelSpec, settings: ModelSettings, note: _Note) -> ModelSpec:
    applies = any(_has_fp8_operands(model) for model in (spec, spec.draft) if model)
    if settings.fp8_activations and not applies:
        note(
            "fp8_activations has no effect, as this model has no FP8 weights that take them: those outside "
            f"its experts, with a scale for each tensor, row or {_FP8_BLOCK_COLUMNS} columns."
        )
    return replace(spec, fp8_activations=applies and settings.fp8_activations is not False)


def _has_fp8_operands(spec: ModelSpec) -> bool:
    formats = chain(spec.formats, *(layer.formats for layer in set(spec.layers)))
    return any(
        own.kind == "fp8" and own.group_size in (0, _FP8_BLOCK_COLUMNS) and ANY_EXPERT not in module
        for module, own in formats
    )


def _with_cache_format(spec: ModelSpec, settings: ModelSettings, note: _Note) -> ModelSpec:
    mode = settings.cache_mode
    if (cache_format := _CACHE_FORMATS.get(mode)) is None:
        bits = [int(width) for width in mode.removeprefix("Q").split(",")]
        cache_format = "Q4" if max(bits) <= 4 else "Q8"
        if set(bits) not in ({4}, {8}):
            note(f"cache_mode {mode} is rounded up to {cache_format}.")
    return replace(spec, cache_format=cache_format)
