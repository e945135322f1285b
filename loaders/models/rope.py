"""Rotary position embedding, under the names that config.json uses."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

ROPE_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class Rope(msgspec.Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Count = 8192  # the context before it was stretched
    low_freq_factor: Positive = 1.0  # these two for llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # these five for yarn
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    attention_factor: Positive | None = None  # for yarn and longrope
    short_factor: tuple[Positive, ...] = ()  # these two for longrope
    long_factor: tuple[Positive, ...] = ()
    position_divisor: Positive = 1.0  # the config's rope_scale and rope_alpha, which apply on top of any kind
    alpha: Positive = 1.0

    def rotary_dim(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    @property
    def depends_on_length(self) -> bool:
        return self.rope_type in ("dynamic", "longrope")

    @property
    def extended_context(self) -> int:
        """The context that it was set up to reach, for kinds whose models often leave that unsaid."""
        return int(self.original_max_position_embeddings * self.factor) if self.rope_type == "yarn" else 0


def check_rope_keys(given: Mapping[str, Any]) -> None:
    """For a user's override, where a misspelt key must not pass unnoticed. Raises ValueError."""
    known = [key for key in Rope.__struct_fields__ if key not in ("position_divisor", "alpha")]
    if unknown := sorted(given.keys() - {"type", *known}):
        raise ValueError(f"{unknown[0]} is not one of its keys: {', '.join(known)}")
    if given:
        if _kind_of(given) == "default" and given.keys() - {"type", "rope_type", "rope_theta"}:
            raise ValueError(f"add a rope_type, one of {', '.join(ROPE_KINDS[1:])}")
        msgspec.convert({key: value for key, value in given.items() if value is not None}, Rope)


def _kind_of(given: Mapping[str, Any]) -> str:
    kind = str(given.get("rope_type") or given.get("type") or "default").lower()
    kind = "longrope" if kind == "su" or (kind == "yarn" and "long_factor" in given) else kind
    if kind not in ROPE_KINDS:
        raise ValueError(f"RoPE kind {kind!r} is not supported. Known: {', '.join(ROPE_KINDS)}")
    return kind


def read_rope(given: Mapping[str, Any], context_tokens: int, head_dim: int) -> Rope:
    """Raises ValueError."""
    values = {key: value for key, value in given.items() if value is not None}
    kind = _kind_of(values)
    if kind == "dynamic":
        values["original_max_position_embeddings"] = context_tokens
    values.setdefault("original_max_position_embeddings", context_tokens)
    rope = msgspec.convert(values | {"rope_type": kind, "position_divisor": 1, "alpha": 1}, Rope)
    if "factor" not in values and kind in ("yarn", "longrope"):
        rope = msgspec.structs.replace(rope, factor=context_tokens / rope.original_max_position_embeddings)
    elif "factor" not in values and kind != "default":
        raise ValueError(f"RoPE kind {kind!r} needs a factor")

    channels = rope.rotary_dim(head_dim)
    if channels % 2 or channels < 4:
        raise ValueError(f"RoPE would turn {channels} channels of a head; that must be even, and 4 or more")
    if kind == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {channels // 2}:
        raise ValueError(f"longrope needs a short_factor and a long_factor of {channels // 2} numbers each")
    if kind == "llama3" and rope.high_freq_factor <= rope.low_freq_factor:
        raise ValueError("llama3 RoPE needs a high_freq_factor above its low_freq_factor")
    if rope.rope_theta <= 1:
        raise ValueError("rope_theta must be above 1")
    return rope
