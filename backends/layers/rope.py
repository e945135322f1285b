"""Rotary position embedding (RoPE) and its scaling methods. Angles are float32, as in training."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from backends.kernels.interface import RopeTable
from loaders.models.rope import Rope


class RotaryEmbedding:
    def __init__(self, rope: Rope, head_dim: int, interleaved: bool, device: torch.device) -> None:
        self._rotary_dim = rotary_dim = rope.rotary_dim(head_dim)
        self._interleaved = interleaved
        ntk_theta = rope.rope_theta * rope.alpha ** (rotary_dim / (rotary_dim - 2))
        self._rope = rope = replace(rope, rope_theta=ntk_theta)
        padding = (0, (head_dim - rotary_dim) // 2)  # with partial RoPE, the other pairs get an angle of 0

        def on_device(frequencies: Tensor) -> Tensor:
            return pad(frequencies / rope.position_divisor, padding).to(device)

        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        inv_freq = 1.0 / rope.rope_theta**exponents / torch.tensor(rope.freq_factors or (1.0,))
        self._exponents = pad(exponents, padding).to(device)
        self._inv_freq = on_device(_scale_frequencies(rope, inv_freq, rotary_dim))
        self._long_inv_freq = on_device(inv_freq / torch.tensor(rope.long_factor or (1.0,)))
        mscales = pad(torch.full_like(inv_freq, _attention_factor(rope)), padding, value=1.0).repeat(2)
        self._mscales = mscales.to(device) if _attention_factor(rope) != 1 else None

    def table(self, positions: Tensor, min_lengths: Tensor, offsets: Tensor | None = None) -> RopeTable:
        """Dynamic and longrope scaling depend on the sequence's length, which is at least `min_lengths`.

        M-RoPE adds `offsets`, [tokens, frequencies], to the positions.
        """
        rope, frequencies, rotary_dim = self._rope, self._inv_freq, self._rotary_dim
        if rope.depends_on_length:
            seq_lens = torch.maximum(min_lengths, positions + 1)
            ratio = seq_lens[:, None] / rope.original_max_position_embeddings
            if rope.rope_type == "longrope":
                frequencies = torch.where(ratio > 1, self._long_inv_freq, frequencies)
            else:
                growth = rope.factor * (ratio.clamp(min=1) - 1) + 1
                frequencies = frequencies / growth ** (self._exponents * rotary_dim / (rotary_dim - 2))
        coordinates = positions[:, None]
        if offsets is not None:
            coordinates = coordinates + pad(offsets, (0, frequencies.shape[-1] - offsets.shape[1]))
        angles = coordinates * frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        table = table if self._mscales is None else table * self._mscales
        query_scales = None
        if beta := rope.llama_4_scaling_beta:
            query_scales = 1 + beta * (positions // rope.original_max_position_embeddings).log1p()
        return RopeTable(table, rotary_dim, self._interleaved, query_scales)


def _scale_frequencies(rope: Rope, inv_freq: Tensor, rotary_dim: int) -> Tensor:
    """Llama 3 and YaRN keep the high frequencies, interpolate the low ones, and blend in between."""
    original = rope.original_max_position_embeddings
    match rope.rope_type:
        case "linear":
            return inv_freq / rope.factor
        case "proportional":
            num_rotated = int(rope.partial_rotary_factor * rotary_dim // 2)
            return inv_freq.masked_fill(torch.arange(len(inv_freq)) >= num_rotated, 0) / rope.factor
        case "longrope":
            return inv_freq / torch.tensor(rope.short_factor)
        case "llama3":
            rotations = original * inv_freq / (2 * math.pi)
            extrapolation = (rotations - rope.low_freq_factor) / (
                rope.high_freq_factor - rope.low_freq_factor
            )
        case "yarn":
            low, high = (
                rotary_dim * math.log(original / (2 * math.pi * rotations)) / (2 * math.log(rope.rope_theta))
                for rotations in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, rotary_dim - 1)
            extrapolation = 1 - (torch.arange(len(inv_freq)) - low) / (high - low or 0.001)
        case _:
            return inv_freq
    extrapolation = extrapolation.clamp(0, 1)
    return extrapolation * inv_freq + (1 - extrapolation) * inv_freq / rope.factor


def _attention_factor(rope: Rope) -> float:
    """A longer context flattens attention, which YaRN and longrope make up for by scaling cos and sin."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    log_factor = math.log(max(rope.factor, 1))
    if rope.rope_type == "longrope":
        return math.sqrt(1 + log_factor / math.log(max(rope.original_max_position_embeddings, 2)))
    if rope.mscale and rope.mscale_all_dim:
        return rope.yarn_mscale(rope.mscale) / rope.yarn_mscale(rope.mscale_all_dim)
    return rope.yarn_mscale()
