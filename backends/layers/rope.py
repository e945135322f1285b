"""The angles of rotary position embedding. In float32, as the models were trained."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from loaders.models.rope import Rope


class Rotary:
    def __init__(self, rope: Rope, head_dim: int, device: torch.device) -> None:
        self.channels = channels = rope.rotary_dim(head_dim)
        self._rope = rope = replace(
            rope, rope_theta=rope.rope_theta * rope.alpha ** (channels / (channels - 2))
        )
        unturned = (0, (head_dim - channels) // 2)

        def on_device(frequencies: Tensor) -> Tensor:
            return pad(frequencies / rope.position_divisor, unturned).to(device)

        exponents = torch.arange(0, channels, 2).float() / channels
        plain = 1.0 / rope.rope_theta**exponents
        self._exponents = pad(exponents, unturned).to(device)
        self._frequencies = on_device(_scaled(rope, plain, channels))
        self._long_frequencies = on_device(plain / torch.tensor(rope.long_factor or (1.0,)))
        amplitudes = pad(torch.full_like(plain, _amplitude(rope)), unturned, value=1.0).repeat(2)
        self._amplitudes = amplitudes.to(device) if _amplitude(rope) != 1 else None

    def table(self, positions: Tensor, least_lengths: Tensor) -> Tensor:
        """[rows, cosines then sines]. A row's sequence is `least_lengths` long, or ends with it."""
        rope, frequencies = self._rope, self._frequencies
        if rope.depends_on_length:
            excess = (
                torch.maximum(least_lengths, positions + 1)[:, None] / rope.original_max_position_embeddings
            )
            if rope.rope_type == "longrope":
                frequencies = torch.where(excess > 1, self._long_frequencies, frequencies)
            else:
                growth = rope.factor * (excess.clamp(min=1) - 1) + 1
                frequencies = frequencies / growth ** (self._exponents * self.channels / (self.channels - 2))
        angles = positions[:, None] * frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        return table if self._amplitudes is None else table * self._amplitudes


def _scaled(rope: Rope, plain: Tensor, channels: int) -> Tensor:
    """Radians per position for each pair of channels. Fast waves are kept, and slow ones stretched."""
    original = rope.original_max_position_embeddings
    match rope.rope_type:
        case "linear":
            return plain / rope.factor
        case "longrope":
            return plain / torch.tensor(rope.short_factor)
        case "llama3":
            turns = original * plain / (2 * math.pi)
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        case "yarn":
            first, last = (
                channels * math.log(original / (2 * math.pi * turns)) / (2 * math.log(rope.rope_theta))
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, channels - 1)
            kept = 1 - (torch.arange(len(plain)) - first) / (last - first or 0.001)
        case _:
            return plain
    kept = kept.clamp(0, 1)
    return kept * plain + (1 - kept) * plain / rope.factor


def _amplitude(rope: Rope) -> float:
    """A stretched context spreads attention thin, which these two kinds make up for."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    stretch = math.log(max(rope.factor, 1))
    if rope.rope_type == "longrope":
        return math.sqrt(1 + stretch / math.log(max(rope.original_max_position_embeddings, 2)))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + 0.1 * rope.mscale * stretch) / (1 + 0.1 * rope.mscale_all_dim * stretch)
    return 1 + 0.1 * stretch
