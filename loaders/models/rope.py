"""Reads and validates the parameters of rotary position embedding (RoPE), named as in config.json."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_NOT_IN_CONFIGS: dict[str, Any] = {"freq_factors": (), "position_divisor": 1, "alpha": 1}

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class Rope(msgspec.Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Count = 8192  # the context length before scaling
    low_freq_factor: Positive = 1.0  # llama3 only, like the next
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn only, like the next four
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    attention_factor: Positive | None = None  # yarn and longrope
    short_factor: tuple[Positive, ...] = ()  # longrope only, like the next
    long_factor: tuple[Positive, ...] = ()
    llama_4_scaling_beta: float = 0.0  # Queries grow with the log of the original contexts before them.
    freq_factors: tuple[float, ...] = ()  # A GGUF file may give a divisor for each frequency.
    position_divisor: Positive = 1.0  # the rope_scale setting, which applies on top of any rope_type
    alpha: Positive = 1.0  # the rope_alpha setting, likewise

    def rotary_dim(self, head_dim: int) -> int:
        """Proportional RoPE pairs up the whole head, and gives the pairs past its share a frequency of 0."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)

    @property
    def depends_on_length(self) -> bool:
        return self.rope_type in ("dynamic", "longrope")

    def yarn_mscale(self, weight: float = 1.0) -> float:
        """A longer context flattens attention, which this factor on queries and keys makes up for."""
        return 1.0 if self.rope_type == "default" else 1 + 0.1 * weight * math.log(max(self.factor, 1))

    @property
    def extended_context(self) -> int:
        """The context length that YaRN reaches, which max_position_embeddings often omits. Otherwise 0."""
        return int(self.original_max_position_embeddings * self.factor) if self.rope_type == "yarn" else 0


NO_ROPE = Rope("proportional", partial_rotary_factor=0.0)  # Every pair is rotated by an angle of 0.


def rotary_share(rotary_dim: int, head_dim: int) -> float:
    """Returns a partial_rotary_factor. Its product with the head size is rounded down, so it errs upwards."""
    return min(1.0, rotary_dim / head_dim + 1e-9)


def check_rope_keys(given: Mapping[str, Any]) -> None:
    """Validates the rope_scaling setting, where an unknown key is a typo. Raises ValueError."""
    known = [key for key in Rope.__struct_fields__ if key not in _NOT_IN_CONFIGS]
    if unknown := sorted(given.keys() - {"type", *known}):
        raise ValueError(f"{unknown[0]} is not one of its keys: {', '.join(known)}")
    if _rope_type(given) == "default" and given.keys() - {"type", "rope_type", "rope_theta"}:
        raise ValueError(f"add a rope_type, one of {', '.join(ROPE_TYPES[1:])}")
    msgspec.convert({key: value for key, value in given.items() if value is not None}, Rope)


def _rope_type(given: Mapping[str, Any]) -> str:
    kind = str(given.get("rope_type") or given.get("type") or "default").lower()
    kind = "longrope" if kind == "su" or (kind == "yarn" and "long_factor" in given) else kind
    if kind == "extended":
        raise ValueError(
            "rope_type 'extended' was a workaround for Llama 3.1 in an old vLLM. Remove rope_scaling, and "
            "keep the model's own config.json, where it is called llama3"
        )
    if kind not in ROPE_TYPES:
        raise ValueError(f"rope_type {kind!r} is not supported. Known: {', '.join(ROPE_TYPES)}")
    return kind


def read_rope(given: Mapping[str, Any], max_positions: int, head_dim: int) -> Rope:
    values = {key: value for key, value in given.items() if value is not None}
    kind = _rope_type(values)
    if kind == "dynamic":
        values["original_max_position_embeddings"] = max_positions
    values.setdefault("original_max_position_embeddings", max_positions)
    rope = msgspec.convert(values | {"rope_type": kind} | _NOT_IN_CONFIGS, Rope)
    if "factor" not in values and kind in ("yarn", "longrope"):
        rope = msgspec.structs.replace(rope, factor=max_positions / rope.original_max_position_embeddings)
    elif "factor" not in values and kind not in ("default", "proportional"):
        raise ValueError(f"rope_type {kind!r} needs a factor")

    dim = rope.rotary_dim(head_dim)
    if dim % 2 or dim < 4:
        raise ValueError(f"RoPE would rotate {dim} channels; that must be even, and 4 or more")
    if kind == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {dim // 2}:
        raise ValueError(f"longrope needs a short_factor and a long_factor of {dim // 2} numbers each")
    if kind == "llama3" and rope.high_freq_factor <= rope.low_freq_factor:
        raise ValueError("llama3 RoPE needs a high_freq_factor above its low_freq_factor")
    if rope.rope_theta <= 1:
        raise ValueError("rope_theta must be above 1")
    return rope
