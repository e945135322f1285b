"""Generates a random Llama model in GGUF's block types, and writes it as one file."""

from math import log2

import torch
from torch import Tensor

from backends.quantization.ggml_blocks import dequantize_fields, load_grid, unpack_blocks
from loaders.models.ggml_types import GGML_TYPES
from loaders.models.shard import Span

_D_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}  # Other types' blocks begin with `d`.
_SAMPLED_BLOCKS = 256


def random_blocks(kind: str, rows: int, columns: int, deviation: float, generator: torch.Generator) -> Tensor:
    """Returns uint8 [rows, bytes of a row]. Every bit is random, except that `d` gives the deviation."""
    own, device = GGML_TYPES[kind], generator.device
    sample = _blocks(kind, _SAMPLED_BLOCKS, 1.0, generator)
    fields = unpack_blocks(kind, sample, Span(0, own.block_columns))
    d = deviation / dequantize_fields(own, fields, load_grid(kind, device)).std().item()
    return _blocks(kind, rows * columns // own.block_columns, d, generator).view(rows, -1)


def _blocks(kind: str, count: int, d: float, generator: torch.Generator) -> Tensor:
    own, device = GGML_TYPES[kind], generator.device
    blocks = torch.randint(
        256, (count, own.block_bytes), dtype=torch.uint8, device=device, generator=generator
    )
    spread, sign = torch.rand(2, count, 1, device=device, generator=generator)
    if own.exponent_scale:
        blocks[:, :1] = spread + (128 + log2(d))
        return blocks
    # Blocks of both signs keep the weights' mean at 0. Any other would add up along a row.
    factors = (0.75 + spread / 2) * torch.where(sign < 0.5, d, -d)
    if own.has_min:  # K-quants subtract their minimum, and the others add it.
        middle = (2**own.code_bits - 1) / 2
        factors = torch.cat([factors, factors * (middle if own.scale_bits else -middle)], 1)
    stored = factors.half().view(torch.uint8)
    blocks.narrow(1, _D_OFFSETS.get(kind, 0), stored.shape[1]).copy_(stored)
    return blocks
