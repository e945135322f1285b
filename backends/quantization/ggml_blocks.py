"""Takes the blocks of a GGUF file apart into the same three fields, whatever their type."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from loaders.models.ggml_types import GGML_TYPES, GgmlType
from loaders.models.shard import Span


class Fields(NamedTuple):
    """The numbers of `GgmlType`'s formula. Each is [rows, count], and None if the type lacks it."""

    codes: Tensor  # uint8, or int32 in a grid type
    scales: Tensor | None = None  # with the min above the scale's bits
    factors: Tensor | None = None  # the bits of `d`, with those of `dmin` above them, repeated for each group


def unpack_blocks(kind: str, blocks: Tensor, columns: Span) -> Fields:
    """`blocks` is uint8 [rows, bytes of a row]. `columns` must not cut a group."""
    own = GGML_TYPES[kind]
    codes, scales, factors = _UNPACKERS[kind](blocks.reshape(-1, own.block_bytes))

    def select(numbers: Tensor) -> Tensor:
        shared_by = own.block_columns // numbers.shape[1]
        return numbers.reshape(len(blocks), -1)[:, columns.start // shared_by : columns.stop // shared_by]

    if factors is not None:
        factors = select(factors.expand(-1, own.block_columns // own.group_columns))
    return Fields(select(codes), None if scales is None else select(scales), factors)


def load_grid(kind: str, device: torch.device) -> Tensor | None:
    """Returns a grid type's magnitudes as int16 [points, 8 or 4]."""
    if not GGML_TYPES[kind].index_bits:
        return None
    from gguf import quants  # It takes a while to import, and few files need it.

    quantizer = getattr(quants, kind)
    quantizer.init_grid()
    return torch.tensor(quantizer.grid[0, 0], dtype=torch.int16, device=device)


def dequantize_fields(own: GgmlType, fields: Fields, grid: Tensor | None) -> Tensor:
    """Returns float32 [rows, columns]."""
    codes, scales, factors = fields
    if grid is not None:
        values = _grid_values(own, codes, grid)
    elif own.table:
        values = codes.new_tensor(own.table, dtype=torch.float32).index_select(0, codes.flatten().int())
    else:
        values = codes.float().sub_(own.zero)
    values = values.view(len(codes), -1, own.group_columns)
    if factors is None:
        assert scales is not None
        return values.mul_((scales.float() - 128).exp2_()[..., None]).flatten(1)
    d, dmin = factors[..., None].view(torch.float16).float().unbind(2)
    if scales is not None:
        d = d * ((scales & (1 << own.scale_bits) - 1) - own.scale_zero) * own.scale_step
        dmin = dmin * (scales >> own.scale_bits) if own.has_min else dmin
    values.mul_(d[..., None])
    return (values.sub_(dmin[..., None]) if own.has_min else values).flatten(1)


def _grid_values(own: GgmlType, codes: Tensor, grid: Tensor) -> Tensor:
    indices = _bit_fields(codes >> own.sign_bits, own.index_bits, 8 // own.point_columns)
    magnitudes = grid.index_select(0, indices.flatten()).view(-1, 8)
    negative = split_bytes(codes.to(torch.uint8), 1).view(-1, 8)
    if own.sign_bits == 7:
        negative[:, 7] = negative[:, :7].sum(1, dtype=torch.uint8) & 1
    return magnitudes.mul_(1 - 2 * negative.view(torch.int8)).float()


def split_bytes(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Splits bytes into numbers. Each `run` of bytes gives its lowest bits first, and then its next."""
    runs = data.view(len(data), -1, run)
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _bit_fields(words: Tensor, bits: int, count: int) -> Tensor:
    return torch.stack([words >> index * bits & (1 << bits) - 1 for index in range(count)], 2).flatten(1)


def _integers(data: Tensor, size: int) -> Tensor:
    """Reads each `size` bytes as a little-endian int32."""
    return torch.nn.functional.pad(data.view(len(data), -1, size), (0, 4 - size)).view(torch.int32)[..., 0]


def _q8_0(blocks: Tensor) -> Fields:
    d, codes = blocks.split_with_sizes([2, 32], 1)
    return Fields(codes ^ 128, None, _integers(d, 2))


def _q4_or_q5(blocks: Tensor, factor_bytes: int) -> Fields:
    """Reads the types whose block is `d`, perhaps a minimum, perhaps the fifth bits, and 32 nibbles."""
    high, codes = blocks[:, factor_bytes:-16], split_bytes(blocks[:, -16:], 4, 16)
    factors = _integers(blocks[:, :factor_bytes], factor_bytes)
    if factor_bytes == 4:  # These types add their minimum, so its sign is flipped.
        factors = factors ^ -(2**31)
    return Fields(codes | split_bytes(high, 1) << 4 if high.numel() else codes, None, factors)


def _q2_k(blocks: Tensor) -> Fields:
    scales, codes, factors = blocks.split_with_sizes([16, 64, 4], 1)
    return Fields(split_bytes(codes, 2, 32), scales, _integers(factors, 4))


def _q3_k(blocks: Tensor) -> Fields:
    high, low, low_scales, high_scales, d = blocks.split_with_sizes([32, 64, 8, 4, 2], 1)
    scales = split_bytes(low_scales, 4, 8) | split_bytes(high_scales, 2, 4) << 4
    return Fields(split_bytes(low, 2, 32) | split_bytes(high, 1, 32) << 2, scales, _integers(d, 2))


def _q4_k_or_q5_k(blocks: Tensor) -> Fields:
    factors, first_scales, first_mins, last = blocks[:, :16].chunk(4, 1)
    # The first four groups have six bits of a byte. The last four have a nibble, and the two spare bits.
    scales = torch.cat([first_scales & 63, last & 15 | first_scales >> 6 << 4], 1)
    mins = torch.cat([first_mins & 63, last >> 4 | first_mins >> 6 << 4], 1)
    high, codes = blocks[:, 16:-128], split_bytes(blocks[:, -128:], 4, 32)
    codes = codes | split_bytes(high, 1, 32) << 4 if high.numel() else codes
    return Fields(codes, scales | mins.int() << 8, _integers(factors, 4))


def _q6_k(blocks: Tensor) -> Fields:
    low, high, scales, d = blocks.split_with_sizes([128, 64, 16, 2], 1)
    return Fields(split_bytes(low, 4, 64) | split_bytes(high, 2, 32) << 4, scales ^ 128, _integers(d, 2))


def _iq4_xs(blocks: Tensor) -> Fields:
    d, high_scales, low_scales, codes = blocks.split_with_sizes([2, 2, 4, 128], 1)
    scales = split_bytes(low_scales, 4) | split_bytes(high_scales, 2) << 4
    return Fields(split_bytes(codes, 4, 16), scales, _integers(d, 2))


def _mxfp4(blocks: Tensor) -> Fields:
    exponents, codes = blocks.split_with_sizes([1, 16], 1)
    return Fields(split_bytes(codes, 4, 16), exponents, None)


def _iq2_xxs(blocks: Tensor) -> Fields:
    indices, words = blocks[:, 2:].view(-1, 8, 2, 4).unbind(2)
    return _xxs_fields(indices.flatten(1).int(), words.flatten(1), blocks[:, :2])


def _iq3_xxs(blocks: Tensor) -> Fields:
    d, indices, words = blocks.split_with_sizes([2, 64, 32], 1)
    return _xxs_fields(_integers(indices, 2), words, d)


def _xxs_fields(indices: Tensor, word_bytes: Tensor, d: Tensor) -> Fields:
    """A word has four sets of signs and a scale."""
    words = _integers(word_bytes, 4)
    return Fields(_bit_fields(words, 7, 4) | indices << 7, words >> 28 & 15, _integers(d, 2))


def _iq2_xs(blocks: Tensor) -> Fields:
    d, code_bytes, scales = blocks.split_with_sizes([2, 64, 8], 1)
    codes = _integers(code_bytes, 2)
    return Fields(codes >> 9 | (codes & 511) << 7, split_bytes(scales, 4), _integers(d, 2))


def _iq2_s(blocks: Tensor) -> Fields:
    d, low, signs, high, scales = blocks.split_with_sizes([2, 32, 32, 8, 8], 1)
    indices = low | split_bytes(high, 2).int() << 8
    return Fields(signs | indices << 8, split_bytes(scales, 4), _integers(d, 2))


def _iq3_s(blocks: Tensor) -> Fields:
    d, low, high, signs, scales = blocks.split_with_sizes([2, 64, 8, 32, 4], 1)
    indices = low | split_bytes(high, 1).int() << 8
    return Fields(
        signs | indices[:, 0::2] << 8 | indices[:, 1::2] << 17, split_bytes(scales, 4), _integers(d, 2)
    )


_UNPACKERS: Mapping[str, Callable[[Tensor], Fields]] = {
    "Q8_0": _q8_0,
    **dict.fromkeys(("Q4_0", "Q5_0", "IQ4_NL"), partial(_q4_or_q5, factor_bytes=2)),
    **dict.fromkeys(("Q4_1", "Q5_1"), partial(_q4_or_q5, factor_bytes=4)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    **dict.fromkeys(("Q4_K", "Q5_K"), _q4_k_or_q5_k),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
